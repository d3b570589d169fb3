"""The namespace's ConfigMaps: Argo CD's settings, and what Ballast stored or published."""

import functools
from collections.abc import Mapping

import mmh3
import msgspec
from msgspec import Struct, field

from ballast.discovery.wire import Identity, Metadata, Wire
from ballast.model import names
from ballast.model.errors import BallastError
from ballast.model.settings import Override
from ballast.model.state import State
from ballast.storage.formats import OVERRIDES, STATE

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


class _ConfigMap(Wire):
    metadata: Metadata
    data: dict[str, str] | None = None
    binary_data: dict[str, str] | None = None


class _Slot(Struct):
    shard: int = field(name="ShardNumber")
    pod: str = field(default="", name="ControllerName")


def digest(entries: Mapping[str, str]) -> bytes:
    return mmh3.hash_bytes(msgspec.json.encode(entries, order="deterministic"))


@functools.lru_cache(maxsize=1)
def _state(entries: tuple[tuple[str, str], ...]) -> State:
    """Cached, since each save comes back twice: as its answer, and through the watch."""
    return STATE.decode(dict(entries))


def _trimmed(metadata: Metadata, entries: dict[str, str]) -> ConfigMap:
    name, shard = metadata.name, (metadata.labels or {}).get(names.SHARD_LABEL, "")
    if name == STATE.configmap:
        return ConfigMap(state=_state(tuple(entries.items())))
    if name == OVERRIDES.configmap:
        return ConfigMap(overrides=OVERRIDES.decode(entries))
    if name == names.REPORT_CONFIGMAP or (
        shard.isdecimal() and name == names.shard_configmap(int(shard))
    ):
        return ConfigMap(digest=digest(entries))
    if name == SHARD_MAP:
        # The heartbeat is left out, or it would wake the loop every few seconds.
        slots = msgspec.json.decode(entries.get("shardControllerMapping", ""), type=list[_Slot])
        return ConfigMap(shard_of_pod={slot.pod: slot.shard for slot in slots if slot.pod})
    return ConfigMap({k: v for k, v in entries.items() if len(v) <= LONGEST_SETTING})


def decode_configmap(raw: bytes) -> tuple[Identity, ConfigMap]:
    wire = msgspec.json.decode(raw, type=_ConfigMap)
    try:
        return wire.metadata, _trimmed(wire.metadata, (wire.data or {}) | (wire.binary_data or {}))
    except (BallastError, msgspec.DecodeError) as error:
        return wire.metadata, ConfigMap(defect=str(error))
