"""The namespace's ConfigMaps: Argo CD's settings, and what Ballast stored or published."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import mmh3
import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from ballast.discovery.wire import Identity, Metadata, Wire, seconds, server_url
from ballast.model import names
from ballast.model.memo import Memo
from ballast.model.messages import BallastError
from ballast.model.settings import Override
from ballast.model.state import State
from ballast.model.stored import OVERRIDES, STATE

SHARD_MAP = "argocd-app-controller-shard-cm"
# No setting that Ballast reads is longer; scripts, certificates and dashboards are.
LONGEST_SETTING = 16_384


class ConfigMap(Struct, frozen=True):
    data: Mapping[str, str] = {}
    # Of a ConfigMap that Ballast publishes, to tell whether it must be written.
    digest: bytes | None = None
    state: State | None = None
    overrides: tuple[Override, ...] = ()
    # Dynamic distribution's record of which pod runs which shard.
    shard_of_pod: Mapping[str, int] | None = None
    defect: str = ""
    # For each key, the last time at which it may have changed.
    edited_at: Mapping[str, float] = {}


ABSENT = ConfigMap()


class _ManagedData(Wire):
    keys: dict[str, Any] | None = field(default=None, name="f:data")


class _Manager(Wire):
    time: datetime | None = None
    fields_v1: _ManagedData = field(default_factory=_ManagedData)


class _Metadata(Metadata):
    managed_fields: list[_Manager] | None = None


class _ConfigMap(Wire):
    metadata: _Metadata
    data: dict[str, str] | None = None
    binary_data: dict[str, str] | None = None


class _Slot(Struct):
    shard: int = field(name="ShardNumber")
    pod: str = field(default="", name="ControllerName")


def digest(entries: Mapping[str, str]) -> bytes:
    return mmh3.hash_bytes(msgspec.json.encode(entries, order="deterministic"))


# Each save comes back twice, as its answer and through the watch.
_last_state = Memo[dict[str, str], State]()


def content_of(state: State) -> dict[str, dict[str, str]]:
    """To be saved. It reads back as this very object, so unchanged records compare at once."""
    content = STATE.encode(state)
    _last_state.put(None, content["data"] | content["binaryData"], state)
    return content


def _state(entries: dict[str, str]) -> State:
    state = STATE.decode(entries)
    return replace(state, clusters={_rekeyed(key): each for key, each in state.clusters.items()})


def _rekeyed(server: str) -> str:
    """The first release left some credentials in a server's URL."""
    return server_url(server) if "=" in server or "@" in server else server


def rekeyed(overrides: Iterable[Override]) -> tuple[Override, ...]:
    return tuple(replace(each, server=_rekeyed(each.server)) for each in overrides)


def _edited_at(metadata: _Metadata) -> dict[str, float]:
    """A manager has one time for all of its keys. Whoever changes a value is its only manager."""
    managers = sorted(metadata.managed_fields or (), key=lambda each: -seconds(each.time))
    return {
        key.removeprefix("f:"): seconds(each.time)
        for each in managers
        for key in each.fields_v1.keys or ()
    }


def _trimmed(metadata: _Metadata, entries: dict[str, str]) -> ConfigMap:
    name, shard = metadata.name, (metadata.labels or {}).get(names.SHARD_LABEL, "")
    if name == STATE.configmap:
        return ConfigMap(state=_last_state.get(None, entries, _state))
    if name == OVERRIDES.configmap:
        return ConfigMap(overrides=rekeyed(OVERRIDES.decode(entries)))
    if name == names.REPORT_CONFIGMAP or (
        shard.isdecimal() and name == names.shard_configmap(int(shard))
    ):
        return ConfigMap(digest=digest(entries))
    if name == SHARD_MAP:
        # The heartbeat is left out, or it would wake the loop every few seconds.
        slots = msgspec.json.decode(entries.get("shardControllerMapping", ""), type=list[_Slot])
        return ConfigMap(shard_of_pod={slot.pod: slot.shard for slot in slots if slot.pod})
    data = {key: text for key, text in entries.items() if len(text) <= LONGEST_SETTING}
    return ConfigMap(data, edited_at=_edited_at(metadata))


def decode_configmap(raw: bytes) -> tuple[Identity, ConfigMap]:
    wire = msgspec.json.decode(raw, type=_ConfigMap)
    try:
        return wire.metadata, _trimmed(wire.metadata, (wire.data or {}) | (wire.binary_data or {}))
    except (BallastError, msgspec.DecodeError) as error:
        return wire.metadata, ConfigMap(defect=str(error))
    except RecursionError:
        return wire.metadata, ConfigMap(defect="its data is nested too deeply")
