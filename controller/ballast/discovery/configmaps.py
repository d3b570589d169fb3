"""Decodes the namespace's ConfigMaps: Argo CD's settings, and what Ballast stored or published."""

from collections.abc import Iterable, Mapping

import mmh3
import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from ballast.discovery.credentials import server_url
from ballast.discovery.wire import Identity, ManagedMetadata, Wire, seconds
from ballast.model import names
from ballast.model.history import History
from ballast.model.messages import BallastError
from ballast.model.settings import Override
from ballast.model.state import State
from ballast.model.stored import HISTORY, OVERRIDES, STATE

# Under dynamic distribution, the controller's pods claim their shards in this ConfigMap.
SHARD_MAP = "argocd-app-controller-shard-cm"
# No setting that Ballast reads is longer; scripts, certificates and dashboards are.
_LONGEST_SETTING = 16_384


class ConfigMap(Struct, frozen=True):
    """The record of a ConfigMap. Its name decides which of the fields are filled in."""

    data: Mapping[str, str] = {}
    # For a ConfigMap that Ballast publishes. It tells whether new content must be written.
    digest: bytes | None = None
    state: State | None = None
    history: History | None = None
    overrides: tuple[Override, ...] = ()
    # Dynamic distribution's record of which pod runs which shard.
    shard_of_pod: Mapping[str, int] | None = None
    # Why its content cannot be read.
    defect: str = ""
    # For each key, the last time at which it may have changed.
    edited_at: Mapping[str, float] = {}


ABSENT = ConfigMap()


class _ConfigMap(Wire):
    metadata: ManagedMetadata
    data: dict[str, str] | None = None
    binary_data: dict[str, str] | None = None


class _Slot(Struct):
    """An entry of SHARD_MAP."""

    shard: int = field(name="ShardNumber")
    pod: str = field(default="", name="ControllerName")


def _edited_at(metadata: ManagedMetadata) -> dict[str, float]:
    """Return the latest time at which each key of `data` may have changed.

    A field manager has one time for all of its keys. Whoever changes a value becomes its only
    manager, so a key with several is no newer than the oldest of their times.
    """
    managers = sorted(metadata.managed_fields or (), key=lambda each: -seconds(each.time))
    return {
        key.removeprefix("f:"): seconds(each.time)
        for each in managers
        for key in each.fields_v1.data or ()
    }


def _trimmed(metadata: ManagedMetadata, entries: dict[str, str]) -> ConfigMap:
    """Return the record of a ConfigMap, with only what Ballast reads of one of that name."""
    name = metadata.name
    shard = (metadata.labels or {}).get(names.SHARD_LABEL, "")
    of_a_shard = shard.isdecimal() and name == names.shard_configmap(int(shard))
    if name == STATE.configmap:
        return ConfigMap(state=_decode_state(entries))
    if name == HISTORY.configmap:
        return ConfigMap(history=HISTORY.decode(entries))
    if name == OVERRIDES.configmap:
        return ConfigMap(overrides=with_masked_servers(OVERRIDES.decode(entries)))
    if name == names.REPORT_CONFIGMAP or of_a_shard:
        return ConfigMap(digest=digest(entries))
    if name == SHARD_MAP:
        # The heartbeat is left out, or it would wake the loop every few seconds.
        slots = msgspec.json.decode(entries.get("shardControllerMapping", ""), type=list[_Slot])
        return ConfigMap(shard_of_pod={slot.pod: slot.shard for slot in slots if slot.pod})
    data = {key: text for key, text in entries.items() if len(text) <= _LONGEST_SETTING}
    return ConfigMap(data, edited_at=_edited_at(metadata))


def decode_configmap(raw: bytes) -> tuple[Identity, ConfigMap]:
    """Return a ConfigMap's identity and record. Unreadable content becomes its `defect`."""
    wire = msgspec.json.decode(raw, type=_ConfigMap)
    try:
        return wire.metadata, _trimmed(wire.metadata, (wire.data or {}) | (wire.binary_data or {}))
    except (BallastError, msgspec.DecodeError) as error:
        return wire.metadata, ConfigMap(defect=str(error))
    except RecursionError:
        return wire.metadata, ConfigMap(defect="its data is nested too deeply")


# What Ballast itself stores and publishes


def digest(entries: Mapping[str, str]) -> bytes:
    """Return a hash of a ConfigMap's entries that does not depend on their order."""
    return mmh3.hash_bytes(msgspec.json.encode(entries, order="deterministic"))


# The last state that was saved or read, with its ConfigMap's entries. Each save comes back twice,
# as its answer and through the watch, and this spares decoding it.
_last_state: tuple[dict[str, str], State] | None = None


def state_content(state: State) -> dict[str, dict[str, str]]:
    """Return the `data` and `binaryData` that store a state.

    Decoding that content gives back this very State object, so that its unchanged records compare
    by identity, which is fast.
    """
    global _last_state
    content = STATE.encode(state)
    _last_state = content["data"] | content["binaryData"], state
    return content


def _decode_state(entries: dict[str, str]) -> State:
    global _last_state
    if _last_state is None or _last_state[0] != entries:
        state = STATE.decode(entries)
        clusters = {_masked(server): each for server, each in state.clusters.items()}
        _last_state = entries, replace(state, clusters=clusters)
    return _last_state[1]


def _masked(server: str) -> str:
    """Return a stored URL with its credentials masked. The first release stored some unmasked."""
    return server_url(server) if "=" in server or "@" in server else server


def with_masked_servers(overrides: Iterable[Override]) -> tuple[Override, ...]:
    """Return stored overrides under the URLs by which Ballast now knows their clusters."""
    return tuple(replace(each, server=_masked(each.server)) for each in overrides)
