"""What one pod is shown of Applications and cluster Secrets, and what it may not write back."""

import base64
import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct, field

from ballast.discovery.wire import at_any_depth
from ballast.model.names import SECRET_TYPE_LABEL, SKIP_RECONCILE
from ballast.model.sharing import MASKED, OWNER, Sharing

_PATH = re.compile(
    r"/(?:apis/argoproj\.io/[^/]+|api/v1)(?P<watch>/watch)?(?:/namespaces/[^/]+)?"
    r"/(?P<plural>applications|secrets)(?:/(?P<name>[^/]+)(?:/status)?)?/?"
)
_MARK = MASKED.rpartition("/")[2].encode()
# As a key of an object, or as the end of a JSON Patch's path.
_CARRIED = re.compile(rb'"%b"\s*:\s*"|~1%b"' % (re.escape(MASKED.encode()), _MARK))


class Plural(StrEnum):
    APPLICATIONS = "applications"
    SECRETS = "secrets"


class Subject(NamedTuple):
    plural: Plural
    # "" for a collection.
    name: str
    watch: bool


def subject_of(path: str) -> Subject | None:
    """None for all that passes through unread."""
    found = _PATH.fullmatch(path)
    if not found or (found["plural"] == Plural.SECRETS) != path.startswith("/api/"):
        return None
    return Subject(Plural(found["plural"]), found["name"] or "", bool(found["watch"]))


class _Marks(Struct):
    owner: str | None = field(default=None, name=OWNER)


class _Labels(Struct):
    kind: str | None = field(default=None, name=SECRET_TYPE_LABEL)


class _Metadata(Struct):
    annotations: _Marks | None = None
    labels: _Labels | None = None


class _Destination(Struct):
    server: str | None = None
    name: str | None = None


class _Spec(Struct):
    destination: _Destination | None = None


class _Application(Struct):
    metadata: _Metadata
    spec: _Spec | None = None


class _Data(Struct):
    server: bytes | None = None
    name: bytes | None = None
    shard: bytes | None = None


class _Secret(Struct):
    metadata: _Metadata
    data: _Data | None = None


class _Event(Struct):
    type: str
    object: Raw


_application = msgspec.json.Decoder(_Application).decode
_secret = msgspec.json.Decoder(_Secret).decode
_event = msgspec.json.Decoder(_Event).decode
_members = msgspec.json.Decoder(dict[str, Raw] | None).decode


def _with(raw: bytes | Raw, path: Sequence[str], entries: dict[str, str]) -> bytes:
    """The object with these entries in the map at that path. Nothing else of it is decoded."""
    members: dict[str, Raw | str] = dict(_members(raw) or {})
    if path:
        inner = members.get(path[0], Raw(b"null"))
        assert isinstance(inner, Raw)
        members[path[0]] = Raw(_with(inner, path[1:], entries))
    return msgspec.json.encode(members if path else members | entries)


def carries_mask(body: bytes) -> bool:
    return _MARK in body and bool(_CARRIED.search(body))


class Masks:
    """Each method raises msgspec.DecodeError for what it cannot read, so nothing slips past."""

    def __init__(self, sharings: Sequence[Sharing], shard: int) -> None:
        self._shard = shard
        self._by_server = {each.server: each for each in sharings}
        self._by_name = {each.name: each for each in sharings if each.name}

    def is_foreign(self, raw: bytes) -> bool:
        application = at_any_depth(_application, raw)
        to = (application.spec and application.spec.destination) or _Destination()
        by_server = self._by_server.get((to.server or "").rstrip("/"))
        if sharing := by_server if to.server else self._by_name.get(to.name or ""):
            marks = application.metadata.annotations
            return sharing.owner(marks.owner if marks else None) != self._shard
        return False

    def _is_shared_here(self, raw: bytes) -> bool:
        """The name counts too, or an Application that goes by a new name would have many owners."""
        secret = at_any_depth(_secret, raw)
        labels, data = secret.metadata.labels, secret.data or _Data()
        sharing = self._by_server.get((data.server or b"").decode(errors="replace").rstrip("/"))
        return (
            sharing is not None
            and self._shard in sharing.shards
            and labels is not None
            and labels.kind == "cluster"
            and (data.name or b"") == sharing.name.encode()
        )

    def shown(self, plural: Plural, raw: bytes) -> bytes:
        """The very same bytes, unless this pod is to see something else."""
        marks = {MASKED: "true"}
        if plural is Plural.APPLICATIONS and self.is_foreign(raw):
            marks[SKIP_RECONCILE] = "true"
        elif plural is Plural.SECRETS and self._is_shared_here(raw):
            raw = _with(raw, ["data"], {"shard": base64.b64encode(b"%d" % self._shard).decode()})
        else:
            return raw
        return at_any_depth(lambda each: _with(each, ["metadata", "annotations"], marks), raw)

    def shown_event(self, plural: Plural, line: bytes) -> bytes:
        event = at_any_depth(_event, line)
        if event.type in ("BOOKMARK", "ERROR"):
            return line
        raw = bytes(event.object)
        shown = self.shown(plural, raw)
        return line if shown is raw else msgspec.json.encode(_Event(event.type, Raw(shown)))

    def would_store_our_shard(self, body: bytes) -> bool:
        """A Secret that is rebuilt from what this pod saw may keep the shard and not the marker."""
        try:
            return self._is_shared_here(body)
        except msgspec.ValidationError:
            # A patch, which names no whole Secret.
            return False
