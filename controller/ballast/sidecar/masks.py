"""What one pod is shown of Applications and cluster Secrets, and what it may not write back.

A mask is a change to an object on its way to the pod. There are two:

- An Application that belongs to another shard gets Argo CD's annotation `skip-reconcile`.
- The Secret of a cluster that this shard is a member of gets this shard's number.

Both also add the annotation MASKED, by which a write that would store a mask is recognised.
"""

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


class Plural(StrEnum):
    """The resources that are masked, as a request's path names them."""

    APPLICATIONS = "applications"
    SECRETS = "secrets"


class Subject(NamedTuple):
    """What a request for Applications or Secrets is about."""

    plural: Plural
    # The name is empty for a collection.
    name: str
    # Whether the path itself asks for a watch. The query may ask for one too.
    watch: bool


def subject_of(path: str) -> Subject | None:
    """Return what a request's path is about, or None if the request passes through unread."""
    found = _PATH.fullmatch(path)
    # Secrets belong under /api/, and Applications under /apis/.
    if not found or (found["plural"] == Plural.SECRETS) != path.startswith("/api/"):
        return None
    return Subject(Plural(found["plural"]), found["name"] or "", bool(found["watch"]))


# These types name the only fields that are decoded.


class _Annotations(Struct):
    owner: str | None = field(default=None, name=OWNER)


class _Labels(Struct):
    kind: str | None = field(default=None, name=SECRET_TYPE_LABEL)


class _Metadata(Struct):
    annotations: _Annotations | None = None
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


_decode_application = msgspec.json.Decoder(_Application).decode
_decode_secret = msgspec.json.Decoder(_Secret).decode
_decode_event = msgspec.json.Decoder(_Event).decode
_decode_members = msgspec.json.Decoder(dict[str, Raw] | None).decode


def _with_entries(raw: bytes | Raw, path: Sequence[str], entries: dict[str, str]) -> bytes:
    """Return the JSON object with these entries added to the map at `path`, created if need be.

    Only the maps along the path are decoded.
    """
    members: dict[str, Raw | str] = dict(_decode_members(raw) or {})
    if path:
        inner = members.get(path[0], Raw(b"null"))
        assert isinstance(inner, Raw)
        members[path[0]] = Raw(_with_entries(inner, path[1:], entries))
    return msgspec.json.encode(members if path else members | entries)


_MASKED_NAME = MASKED.rpartition("/")[2].encode()
# Matches MASKED as a key with a string for its value, or as the end of a JSON Patch's path.
_SETS_MASKED = re.compile(rb'"%b"\s*:\s*"|~1%b"' % (re.escape(MASKED.encode()), _MASKED_NAME))
# In protobuf: a map's entry with the key "server", up to and including the length of its value.
_PROTOBUF_SERVER = re.compile(rb"\n\x06server\x12([\x80-\xff]{0,4}[\x00-\x7f])")


def carries_mask(body: bytes) -> bool:
    """Return whether the body of a write would store the annotation MASKED."""
    return _MASKED_NAME in body and bool(_SETS_MASKED.search(body))


class Masks:
    """The masks of one shard's pod.

    Each method raises msgspec.DecodeError for what it cannot read, so nothing passes unmasked.
    """

    def __init__(self, sharings: Sequence[Sharing], shard: int) -> None:
        self._shard = shard
        self._by_server = {each.server: each for each in sharings}
        self._by_name = {each.name: each for each in sharings if each.name}

    def is_foreign(self, raw: bytes) -> bool:
        """Return whether this Application is of a shared cluster, and belongs to another shard."""
        application = at_any_depth(_decode_application, raw)
        to = (application.spec and application.spec.destination) or _Destination()
        if to.server:
            sharing = self._by_server.get(to.server.rstrip("/"))
        else:
            sharing = self._by_name.get(to.name or "")
        if sharing is None:
            return False
        annotations = application.metadata.annotations
        return sharing.owner(annotations.owner if annotations else None) != self._shard

    def _is_shared_here(self, raw: bytes) -> bool:
        """Return whether this is the Secret of a shared cluster that this shard is a member of.

        The cluster's name must match too. Otherwise, after a rename, Applications that use the new
        name would be masked nowhere, and every member would run them.
        """
        secret = at_any_depth(_decode_secret, raw)
        labels = secret.metadata.labels
        data = secret.data or _Data()
        sharing = self._by_server.get((data.server or b"").decode(errors="replace").rstrip("/"))
        return (
            sharing is not None
            and self._shard in sharing.shards
            and labels is not None
            and labels.kind == "cluster"
            and (data.name or b"") == sharing.name.encode()
        )

    def shown(self, plural: Plural, raw: bytes) -> bytes:
        """Return the object as this pod is to see it. If that is no change, return `raw` itself."""
        marks = {MASKED: "true"}
        if plural is Plural.APPLICATIONS and self.is_foreign(raw):
            marks[SKIP_RECONCILE] = "true"
        elif plural is Plural.SECRETS and self._is_shared_here(raw):
            shard = base64.b64encode(b"%d" % self._shard).decode()
            raw = _with_entries(raw, ["data"], {"shard": shard})
        else:
            return raw
        return at_any_depth(
            lambda each: _with_entries(each, ["metadata", "annotations"], marks), raw
        )

    def shown_event(self, plural: Plural, line: bytes) -> bytes:
        """Return one line of a watch as this pod is to see it."""
        event = at_any_depth(_decode_event, line)
        if event.type in ("BOOKMARK", "ERROR"):
            return line
        raw = bytes(event.object)
        shown = self.shown(plural, raw)
        return line if shown is raw else msgspec.json.encode(_Event(event.type, Raw(shown)))

    def names_our_cluster(self, protobuf: bytes) -> bool:
        """Return whether a Secret in protobuf has the server of a cluster that this pod shares."""
        for found in _PROTOBUF_SERVER.finditer(protobuf):
            length = sum((byte & 0x7F) << 7 * n for n, byte in enumerate(found[1]))
            server = protobuf[found.end() : found.end() + length].decode(errors="replace")
            sharing = self._by_server.get(server.rstrip("/"))
            if sharing and self._shard in sharing.shards:
                return True
        return False

    def would_store_our_shard(self, body: bytes) -> bool:
        """Return whether this write is of a whole Secret whose shard is masked for this pod.

        A Secret that is rebuilt from what the pod saw may keep the false shard and lose MASKED, so
        `carries_mask` would miss it.
        """
        try:
            return self._is_shared_here(body)
        except msgspec.ValidationError:
            # The body is a patch, and not a whole Secret.
            return False
