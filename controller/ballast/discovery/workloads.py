"""The application controller's workload and Pods, its Nodes, and argocd-operator's resource."""

import itertools
import posixpath
import re
from collections.abc import Iterable
from datetime import datetime

import msgspec
from msgspec import field
from msgspec.structs import replace

from ballast.discovery.wire import (
    Identity,
    Metadata,
    Wire,
    cluster_name,
    go_integer,
    seconds,
    server_url,
)
from ballast.model.memory import MIB
from ballast.model.messages import BadInput
from ballast.model.names import DYNAMIC_VARIABLE, NAME_VARIABLE, REPLICAS_VARIABLE, SHARD_VARIABLE
from ballast.model.objects import ArgoResource, Container, Pod, Ref, Variable, Workload
from ballast.model.placement import Algorithm
from ballast.model.sharing import Sidecar, parse_sharings

PROGRAM = "argocd-application-controller"
# Only these are kept: other variables and flags may hold passwords.
VARIABLES = frozenset(
    {
        REPLICAS_VARIABLE,
        SHARD_VARIABLE,
        "ARGOCD_CONTROLLER_SHARDING_ALGORITHM",
        DYNAMIC_VARIABLE,
        NAME_VARIABLE,
        "ARGOCD_APPLICATION_NAMESPACES",
        "ARGOCD_RECONCILIATION_TIMEOUT",
        "ARGOCD_RECONCILIATION_JITTER",
        "GOGC",
    }
)
FLAGS = frozenset(
    {"sharding-method", "application-namespaces", "app-resync", "app-resync-jitter", "metrics-port"}
)
DYNAMIC_FLAG = "dynamic-cluster-distribution-enabled"
# Other images, such as a vendor's or a team's own, often carry a version of their own.
_IMAGE = re.compile(r"(?:^|/)argo-?cd:v?([0-9]{1,3})\.([0-9]{1,3})\.([0-9]{1,3})(?![0-9])")
_QUANTITY = re.compile(r"\+?([0-9]{1,20}(?:\.[0-9]*)?(?:[eE]\+?[0-9]{1,2})?)(?:([mkKMGTPE])(i)?)?")

# Two crashes within this time are a loop.
SHORT_RUN_SECONDS = 1800


def _values(words: list[str], flag: str) -> list[str]:
    return [
        following if word == flag else word.removeprefix(f"{flag}=")
        for word, following in itertools.pairwise([*words, ""])
        if word == flag or word.startswith(f"{flag}=")
    ]


def find_sidecar(commands: Iterable[list[str]], controller: list[str]) -> Sidecar | None:
    """Each of `commands` is one container's command and arguments."""
    words = next(
        (each for each in commands if "sidecar" in each and _values(each, "--split")), None
    )
    if words is None:
        return None
    try:
        typed = parse_sharings(text.replace("$$", "$") for text in _values(words, "--split"))
    except BadInput as error:
        return Sidecar((), defect=f"the sidecar's {error}")
    sharings = tuple(
        replace(s, server=server_url(s.server), name=cluster_name(s.name)) for s in typed
    )
    wanted, defect = posixpath.join(*_values(words, "--dir")[-1:], "kubeconfig"), ""
    if [*map(posixpath.normpath, _values(controller, "--kubeconfig")[-1:])] != [
        posixpath.normpath(wanted)
    ]:
        defect = f"the controller does not use the sidecar. Give it the flag --kubeconfig={wanted}"
    return Sidecar(sharings, next(reversed(_values(words, "--shard")), None), defect)


class _Key(Wire):
    name: str = ""
    key: str = ""


class _Source(Wire):
    config_map_key_ref: _Key | None = None


class _Variable(Wire):
    name: str
    value: str = ""
    value_from: _Source | None = None


class _Import(Wire):
    prefix: str = ""
    config_map_ref: _Key | None = None


class _Port(Wire):
    container_port: int
    name: str = ""


class _Limits(Wire):
    memory: str | float = ""


class _Resources(Wire):
    limits: _Limits | None = None


class _Container(Wire):
    name: str = ""
    image: str = ""
    command: list[str] = []
    args: list[str] = []
    env: list[_Variable] = []
    env_from: list[_Import] = []
    ports: list[_Port] = []
    resources: _Resources | None = None


class PodSpec(Wire):
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    node_name: str = ""
    resources: _Resources | None = None


def _flags(words: list[str]) -> dict[str, str]:
    flags: dict[str, str] = {}
    for word, following in itertools.pairwise([*words, ""]):
        name, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--"):
            continue
        if name == DYNAMIC_FLAG:
            flags[name] = value if equals else "true"
        elif name in FLAGS:
            value = value if equals else following
            adds_up = name == "application-namespaces" and name in flags
            flags[name] = f"{flags[name]},{value}" if adds_up else value
    return flags


def _variable(position: int, wire: _Variable) -> Variable:
    if not wire.value_from:
        # The kubelet fills $(NAME) in from variables that Ballast does not keep.
        return Variable(value=None if "$(" in wire.value else wire.value, position=position)
    key = wire.value_from.config_map_key_ref
    return Variable(None, key.name if key else None, key.key if key else "", position)


def runs_controller(container: _Container) -> bool:
    return container.name.endswith("application-controller") or any(
        word.rpartition("/")[2] == PROGRAM for word in (container.command + container.args)[:2]
    )


def _version(image: str) -> tuple[int, int, int] | None:
    if not (found := _IMAGE.search(image)):
        return None
    major, minor, patch = map(int, found.groups())
    return (major, minor, patch) if major >= 2 or "argoproj/" in image else None


def _scripted(words: list[str]) -> bool:
    if not words or words[0].startswith("-"):
        return False
    return not any(re.fullmatch(rf"(\S*/)?({PROGRAM}|argocd)", word) for word in words)


def _limit_mib(resources: _Resources | None) -> int | None:
    found = _QUANTITY.fullmatch(
        str(resources.limits.memory if resources and resources.limits else "")
    )
    if not found:
        return None
    number, prefix, binary = found.groups()
    power = -1 if prefix == "m" else " KMGTPE".index((prefix or " ").upper())
    return int(float(number) * (1024 if binary else 1000) ** power / MIB) or None


def controller_container(spec: PodSpec) -> Container:
    position = next((at for at, each in enumerate(spec.containers) if runs_controller(each)), 0)
    wire = spec.containers[position] if spec.containers else _Container()
    flags = _flags(wire.command + wire.args)
    named_port = next((port.container_port for port in wire.ports if port.name == "metrics"), 8082)
    env: dict[str, Variable] = {}
    for at, each in enumerate(wire.env):
        if each.name in VARIABLES:
            env[each.name] = replace(_variable(at, each), earlier=env.get(each.name))
    return Container(
        position=position,
        flags=flags,
        env=env,
        env_from=tuple(
            (i.config_map_ref.name if i.config_map_ref else None, i.prefix) for i in wire.env_from
        ),
        has_env=bool(wire.env),
        metrics_port=go_integer(flags.get("metrics-port")) or named_port,
        version=_version(wire.image),
        scripted=_scripted(wire.command + wire.args),
        memory_limit_mib=_limit_mib(wire.resources) or _limit_mib(spec.resources),
        sidecar=find_sidecar(
            (each.command + each.args for each in (*spec.init_containers, *spec.containers)),
            wire.command + wire.args,
        ),
    )


class _Template(Wire):
    spec: PodSpec = field(default_factory=PodSpec)


class _Selector(Wire):
    match_labels: dict[str, str] = {}


class _Partition(Wire):
    partition: int = 0


class _Strategy(Wire):
    type: str = ""
    rolling_update: _Partition = field(default_factory=_Partition)


class _WorkloadSpec(Wire):
    replicas: int = 1
    selector: _Selector = field(default_factory=_Selector)
    template: _Template = field(default_factory=_Template)
    update_strategy: _Strategy = field(default_factory=_Strategy)


class _WorkloadStatus(Wire):
    observed_generation: int | None = None
    replicas: int = 0
    updated_replicas: int = 0
    current_revision: str = ""
    update_revision: str = ""


class _Workload(Wire):
    metadata: Metadata
    spec: _WorkloadSpec = field(default_factory=_WorkloadSpec)
    status: _WorkloadStatus = field(default_factory=_WorkloadStatus)


def decode_workload(kind: str, raw: bytes) -> tuple[Identity, Workload | None]:
    """None for a workload that is not the application controller."""
    wire = msgspec.json.decode(raw, type=_Workload)
    metadata, spec, status = wire.metadata, wire.spec, wire.status
    labelled = (metadata.labels or {}).get("app.kubernetes.io/component") == (
        "application-controller"
    )
    if not labelled and not any(map(runs_controller, spec.template.spec.containers)):
        return metadata, None
    strategy = spec.update_strategy
    rolls_itself = strategy.type != "OnDelete" and not strategy.rolling_update.partition
    if status.observed_generation is None:
        rolling = False
    elif kind == "Deployment":
        rolling = status.updated_replicas < status.replicas
    else:
        # Otherwise the current revision lags for ever.
        rolling = rolls_itself and status.current_revision not in ("", status.update_revision)
    return metadata, Workload(
        ref=Ref(kind, metadata.name, metadata.uid),
        generation=metadata.generation,
        replicas=spec.replicas,
        selector=spec.selector.match_labels,
        container=controller_container(spec.template.spec),
        rolling=rolling or 0 < (status.observed_generation or 0) < metadata.generation,
        rolls_itself=rolls_itself,
        update_revision=status.update_revision,
        owner=next((o.name for o in metadata.owner_references or () if o.kind == "ArgoCD"), None),
    )


class _Run(Wire):
    started_at: datetime | None = None
    finished_at: datetime | None = None
    exit_code: int = 0
    reason: str = ""


class _RunState(Wire):
    waiting: _Run | None = None
    running: _Run | None = None
    terminated: _Run | None = None


class _ContainerStatus(Wire):
    name: str = ""
    restart_count: int = 0
    state: _RunState = field(default_factory=_RunState)
    last_state: _RunState = field(default_factory=_RunState)


class _PodCondition(Wire):
    type: str = ""
    status: str = ""
    last_transition_time: datetime | None = None


class _Address(Wire):
    ip: str


class _PodStatus(Wire):
    phase: str = ""
    addresses: list[_Address] = field(default_factory=list, name="podIPs")
    conditions: list[_PodCondition] = []
    container_statuses: list[_ContainerStatus] = []


class _Pod(Wire):
    metadata: Metadata
    spec: PodSpec = field(default_factory=PodSpec)
    status: _PodStatus = field(default_factory=_PodStatus)


def _is_looping(runs: _ContainerStatus, crash: _Run) -> bool:
    """The kubelet backs off, or the run that crashed had itself begun with a restart."""
    if runs.state.waiting and runs.state.waiting.reason == "CrashLoopBackOff":
        return True
    lasted = seconds(crash.finished_at) - seconds(crash.started_at)
    return runs.restart_count > 1 and lasted < SHORT_RUN_SECONDS


def decode_pod(raw: bytes) -> tuple[Identity, Pod | None]:
    """None for a Pod that will not run again."""
    wire = msgspec.json.decode(raw, type=_Pod)
    metadata, status = wire.metadata, wire.status
    if status.phase in ("Succeeded", "Failed") or not wire.spec.containers:
        return metadata, None
    container = controller_container(wire.spec)
    name = wire.spec.containers[container.position].name
    runs = next((c for c in status.container_statuses if c.name == name), _ContainerStatus())
    ended = runs.state.terminated or runs.last_state.terminated
    crash = ended if ended and (ended.exit_code or ended.reason == "OOMKilled") else None
    ready = next((c for c in status.conditions if c.type == "Ready"), _PodCondition())
    return metadata, Pod(
        name=metadata.name,
        uid=metadata.uid,
        labels=metadata.labels or {},
        container=container,
        node=wire.spec.node_name,
        addresses=tuple(each.ip for each in status.addresses),
        ready=ready.status == "True" and not metadata.deletion_timestamp,
        unready_at=None if ready.status == "True" else seconds(ready.last_transition_time) or None,
        created_at=seconds(metadata.creation_timestamp),
        started_at=seconds(runs.state.running.started_at) if runs.state.running else 0,
        # A pod that is being deleted is often killed, which is no crash.
        crashed_at=seconds(crash.finished_at)
        if crash and not metadata.deletion_timestamp
        else None,
        crash=(crash.reason or f"exit code {crash.exit_code}") if crash else "",
        restarts=runs.restart_count,
        looping=crash is not None and _is_looping(runs, crash),
    )


class _Node(Wire):
    metadata: Metadata


def decode_node(raw: bytes) -> tuple[Identity, dict[str, str]]:
    metadata = msgspec.json.decode(raw, type=_Node).metadata
    return metadata, metadata.labels or {}


class _Sharding(Wire):
    enabled: bool = False
    replicas: int = 1
    algorithm: str = ""
    dynamic_scaling_enabled: bool = False


class _ControllerSpec(Wire):
    sharding: _Sharding = field(default_factory=_Sharding)


class _ArgoSpec(Wire):
    controller: _ControllerSpec = field(default_factory=_ControllerSpec)


class _Argo(Wire):
    metadata: Metadata
    spec: _ArgoSpec = field(default_factory=_ArgoSpec)


def decode_argo_resource(raw: bytes) -> tuple[Identity, ArgoResource]:
    wire = msgspec.json.decode(raw, type=_Argo)
    metadata, sharding = wire.metadata, wire.spec.controller.sharding
    obstacle = ""
    if sharding.dynamic_scaling_enabled:
        obstacle = "spec.controller.sharding.dynamicScalingEnabled decides the count: turn it off"
    elif not sharding.enabled and sharding.algorithm == Algorithm.CONSISTENT_HASHING:
        obstacle = (
            "enabling sharding would also switch the algorithm: first set "
            "spec.controller.sharding.enabled to true"
        )
    shards = max(1, sharding.replicas) if sharding.enabled else 1
    ref = Ref("ArgoCD", metadata.name, metadata.uid)
    return metadata, ArgoResource(ref, metadata.generation, shards, obstacle)
