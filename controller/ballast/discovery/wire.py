"""The parts of the wire format that every kind shares. Unnamed fields are skipped unread."""

import hashlib
import re
from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

from msgspec import Struct

T = TypeVar("T")

# The API server allows 10,000. No field that Ballast reads is deeper than ten.
MAX_DEPTH = 200
# White space to a decoder, and something that no JSON string can hold.
CUT = b"\t"
_TOKEN = re.compile(rb'([\[{])|([\]}])|"[^"\\]*(?:\\.[^"\\]*)*"')
_OPENS, _CLOSES = 1, 2

_GO_INTEGER = re.compile(r"[+-]?[0-9]+")
_REDACTED = re.compile(r"redacted-(?:[0-9a-f]{4}|[0-9a-f]{12})")
_SCHEME = re.compile(r"(?:[^/@]*://)?")
_USERINFO = re.compile(r"^[^/]*(?=@)")
# After a host's colon comes a port. Anything else starts a password, which may hold a slash.
_SLASHED_USERINFO = re.compile(r"^[^:/?#\[]*:(?![0-9]+[/?#])[^/]*/.*(?=@)", re.DOTALL)
_NAMED_LOGIN = re.compile(r"[^:/@\s]+:[^:\s]+@")
_SECRET_PARAMETER = re.compile(
    r"([?&#;](?:key|(?:[\w.-]*[_.-])?(?:auth|sig|pass|pwd)|[\w.-]*(?:token|secret|passw(?:or)?d"
    r"|credentials?|signature|authorization|jwt|bearer|(?:api|access|auth|secret|private)[_-]?key"
    r"))=)([^&#]+)",
    re.IGNORECASE,
)


def shallow(raw: bytes | bytearray) -> bytes:
    """The same document, with CUT for the content of whatever lies below MAX_DEPTH."""
    kept, view, start, depth = bytearray(), memoryview(raw), 0, 0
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
    try:
        return decode(raw)
    except RecursionError:
        return decode(shallow(raw))


class Wire(Struct, rename="camel", gc=False):
    pass


class Identity(Wire):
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


def seconds(moment: datetime | None) -> float:
    return max(0, moment.timestamp()) if moment else 0


def go_integer(text: str | None) -> int | None:
    """As Go's Atoi, which is stricter than int(): no spaces, underscores or other digits."""
    if text is None or len(text) > 1000 or not _GO_INTEGER.fullmatch(text):
        return None
    number = int(text)
    return number if -(2**63) <= number < 2**63 else None


def go_true(text: str | None) -> bool:
    return text in ("1", "t", "T", "true", "True", "TRUE")


def _digest(credential: str, digits: int = 12) -> str:
    if _REDACTED.fullmatch(credential):
        return credential
    digest = hashlib.sha256(credential.encode(errors="surrogatepass")).hexdigest()
    return f"redacted-{digest[:digits]}"


def _without_secret_parameters(text: str) -> str:
    return _SECRET_PARAMETER.sub(lambda found: found[1] + _digest(found[2]), text)


def _without_userinfo(address: str) -> str:
    address = _SLASHED_USERINFO.sub(lambda found: _digest(found[0]), address)
    # Stored states know these clusters by four digits.
    return _USERINFO.sub(lambda found: _digest(found[0], 4), address, count=1)


def server_url(text: str) -> str:
    """A cluster's identity. A digest stands for each credential in it, and the rest stays."""
    url = text.rstrip("/")
    if "=" in url:
        url = _without_secret_parameters(url)
    if "@" not in url:
        return url
    _, address = _SCHEME.split(url, maxsplit=1)
    return url.removesuffix(address) + _without_userinfo(address)


def cluster_name(text: str) -> str:
    """A name is often a URL. But one like admin@prod is a kubeconfig context's, and no secret."""
    name = _without_secret_parameters(text)
    before, separator, address = name.partition("://")
    if separator:
        return before + separator + _without_userinfo(address)
    return _without_userinfo(name) if _NAMED_LOGIN.match(name) else name
