"""What the decoders of all kinds share: metadata, Go's parsing rules and a safeguard.

Each decoder declares Wire structs with only the fields that it needs, and msgspec skips the rest
without building it. The safeguard is `shallow`, for objects that are nested too deeply to decode.
"""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from msgspec import Struct, field

T = TypeVar("T")


class Wire(Struct, rename="camel", gc=False):
    """Base of the structs that mirror the API server's JSON, with its camelCase keys."""


class Identity(Wire):
    """The part of the metadata that a watch needs to file an object and to resume after it."""

    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class Named(Wire):
    """All that is read of an object that cannot be decoded."""

    metadata: Identity


class OwnerReference(Wire):
    kind: str = ""
    name: str = ""


class Metadata(Identity):
    uid: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] | None = None
    owner_references: list[OwnerReference] | None = None


class Described(Wire):
    """An object of which all the metadata is read."""

    metadata: Metadata


class _ManagedFields(Wire):
    data: dict[str, Any] | None = field(default=None, name="f:data")
    # Only a server-side apply of a Secret leaves this. The API server stores those keys under data.
    string_data: dict[str, Any] | None = field(default=None, name="f:stringData")


class FieldManager(Wire):
    """An entry of metadata.managedFields: which keys one writer owns, and when it last wrote."""

    manager: str = ""
    operation: str = ""
    time: datetime | None = None
    fields_v1: _ManagedFields = field(default_factory=_ManagedFields)


class ManagedMetadata(Metadata):
    managed_fields: list[FieldManager] | None = None


def seconds(moment: datetime | None) -> float:
    """Return the Unix time, or 0 for a time that is missing or before 1970."""
    return max(0, moment.timestamp()) if moment else 0


# Text as Argo CD's Go code reads it

_GO_INTEGER = re.compile(r"[+-]?[0-9]+")


def go_integer(text: str | None) -> int | None:
    """Return the integer as Go's Atoi reads it, or None if Atoi fails.

    Unlike int(), Atoi allows no spaces, underscores or digits outside ASCII.
    """
    if text is None or len(text) > 1000 or not _GO_INTEGER.fullmatch(text):
        return None
    number = int(text)
    return number if -(2**63) <= number < 2**63 else None


def go_true(text: str | None) -> bool:
    """Return whether Go's ParseBool reads the text as true."""
    return text in ("1", "t", "T", "true", "True", "TRUE")


# Deeply nested objects

# The API server allows 10,000 levels, which overflows a decoder's stack. No field that Ballast
# reads is deeper than ten.
MAX_DEPTH = 200
# Marks where content was left out. A decoder takes a tab for white space, and no JSON string can
# hold one.
CUT = b"\t"
# Matches an opening bracket, a closing bracket or a whole string, whose brackets do not count.
_TOKEN = re.compile(rb'([\[{])|([\]}])|"[^"\\]*(?:\\.[^"\\]*)*"')
_OPENS, _CLOSES = 1, 2


def shallow(raw: bytes | bytearray) -> bytes:
    """Return the JSON with CUT in place of whatever is nested below MAX_DEPTH."""
    kept = bytearray()
    view = memoryview(raw)
    start = depth = 0
    for token in _TOKEN.finditer(view):
        if token.lastindex == _OPENS:
            depth += 1
            if depth == MAX_DEPTH:
                kept += view[start : token.end()]
                kept += CUT
        elif token.lastindex == _CLOSES:
            if depth == MAX_DEPTH:
                start = token.start()
            depth -= 1
    if depth < MAX_DEPTH:
        kept += view[start:]
    return bytes(kept)


def at_any_depth(decode: Callable[[bytes], T], raw: bytes) -> T:
    """Return `decode(raw)`, without the deepest levels if they overflow the stack."""
    try:
        return decode(raw)
    except RecursionError:
        return decode(shallow(raw))
