"""Decodes the application controller's workload and Pods, Nodes, and argocd-operator's resource.

A workload's template and a running Pod have the same kind of spec, and both are trimmed to a
Container. That holds the settings as they are written: `argo_settings.py` works out their values.
"""

import itertools
import posixpath
import re
from datetime import datetime

import msgspec
from msgspec import field
from msgspec.structs import replace

from ballast.discovery.credentials import cluster_name, server_url
from ballast.discovery.wire import Described, Identity, ManagedMetadata, Wire, go_integer, seconds
from ballast.model.capacity import GoSettings
from ballast.model.memory import MIB
from ballast.model.messages import BadInput
from ballast.model.names import (
    DYNAMIC_FLAG,
    DYNAMIC_VARIABLE,
    NAME_VARIABLE,
    REPLICAS_VARIABLE,
    SHARD_VARIABLE,
)
from ballast.model.objects import ArgoResource, Container, Pod, Ref, Variable, Workload
from ballast.model.placement import Algorithm
from ballast.model.sharing import Sidecar, parse_sharings

# The controller's container

PROGRAM = "argocd-application-controller"
PROCESSORS_VARIABLE = "ARGOCD_APPLICATION_CONTROLLER_OPERATION_PROCESSORS"
PROCESSORS_FLAG = "operation-processors"
# Only these variables and flags are kept, since others may hold passwords.
_KEPT_VARIABLES = (
    REPLICAS_VARIABLE,
    SHARD_VARIABLE,
    "ARGOCD_CONTROLLER_SHARDING_ALGORITHM",
    DYNAMIC_VARIABLE,
    NAME_VARIABLE,
    "ARGOCD_APPLICATION_NAMESPACES",
    "ARGOCD_RECONCILIATION_TIMEOUT",
    "ARGOCD_RECONCILIATION_JITTER",
    PROCESSORS_VARIABLE,
)
_KEPT_FLAGS = (
    "sharding-method",
    "application-namespaces",
    "app-resync",
    "app-resync-jitter",
    "metrics-port",
    PROCESSORS_FLAG,
    DYNAMIC_FLAG,
)


class _ConfigMapRef(Wire):
    name: str = ""
    key: str = ""


class _ValueFrom(Wire):
    config_map_key_ref: _ConfigMapRef | None = None


class _EnvVar(Wire):
    name: str
    value: str = ""
    value_from: _ValueFrom | None = None


class _EnvFrom(Wire):
    prefix: str = ""
    config_map_ref: _ConfigMapRef | None = None


class _Port(Wire):
    container_port: int
    name: str = ""


class _Amounts(Wire):
    memory: str | float = ""


class _Resources(Wire):
    limits: _Amounts | None = None
    requests: _Amounts | None = None


class _Container(Wire):
    name: str = ""
    image: str = ""
    command: list[str] = []
    args: list[str] = []
    env: list[_EnvVar] = []
    env_from: list[_EnvFrom] = []
    ports: list[_Port] = []
    resources: _Resources | None = None

    @property
    def words(self) -> list[str]:
        """The whole command line."""
        return self.command + self.args


class PodSpec(Wire):
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    node_name: str = ""
    resources: _Resources | None = None


def _flags(words: list[str]) -> dict[str, list[str]]:
    """Return every value of each flag, given as `--flag value` or as `--flag=value`."""
    flags: dict[str, list[str]] = {}
    for word, following in itertools.pairwise([*words, ""]):
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            bare = "true" if name == DYNAMIC_FLAG else following
            flags.setdefault(name, []).append(value if equals else bare)
    return flags


def _variable(position: int, wire: _EnvVar) -> Variable:
    """Return where an entry of `env` takes its value from."""
    if not wire.value_from:
        # The kubelet fills $(NAME) in from variables that Ballast does not keep.
        return Variable(value=None if "$(" in wire.value else wire.value, position=position)
    key = wire.value_from.config_map_key_ref
    return Variable(None, key.name if key else None, key.key if key else "", position)


def _runs_controller(container: _Container) -> bool:
    return container.name.endswith("application-controller") or any(
        word.rpartition("/")[2] == PROGRAM for word in container.words[:2]
    )


# Only an image named argocd counts. A vendor's or a team's often carries a version of its own.
_IMAGE = re.compile(r"(?:^|/)argo-?cd:v?([0-9]{1,3})\.([0-9]{1,3})\.([0-9]{1,3})(?![0-9])")


def _version(image: str) -> tuple[int, int, int] | None:
    """Return Argo CD's version, if the image's tag tells it."""
    if not (found := _IMAGE.search(image)):
        return None
    major, minor, patch = map(int, found.groups())
    # A version below 2 on someone else's image is probably that image's own.
    return (major, minor, patch) if major >= 2 or "argoproj/" in image else None


def _is_scripted(words: list[str]) -> bool:
    """Return whether the command line starts something other than Argo CD, such as a shell."""
    if not words or words[0].startswith("-"):
        return False
    return not any(re.fullmatch(rf"(\S*/)?({PROGRAM}|argocd)", word) for word in words)


_QUANTITY = re.compile(r"\+?([0-9]{1,20}(?:\.[0-9]*)?(?:[eE]\+?[0-9]{1,2})?)(?:([mkKMGTPE])(i)?)?")


def _mib(amounts: _Amounts | None) -> int | None:
    """Return the memory in MiB, from a Kubernetes quantity such as 2Gi or 1e9."""
    if not (found := _QUANTITY.fullmatch(str(amounts.memory if amounts else ""))):
        return None
    number, prefix, binary = found.groups()
    power = -1 if prefix == "m" else " KMGTPE".index((prefix or " ").upper())
    return int(float(number) * (1024 if binary else 1000) ** power / MIB) or None


def _limit_mib(resources: _Resources | None) -> int | None:
    return _mib(resources.limits if resources else None)


_GO_BYTES = re.compile(r"([0-9]{1,19})(?:([KMGT])iB|B)?")


def _go_settings(env: list[_EnvVar]) -> GoSettings:
    """Return GOGC and GOMEMLIMIT as Go reads them. One that is no literal counts as unset."""
    values = {each.name: each.value for each in env}
    percent = go_integer(values.get("GOGC"))
    if values.get("GOGC") == "off" or (percent or 0) < 0:
        percent = GoSettings.OFF
    limit = None
    if found := _GO_BYTES.fullmatch(values.get("GOMEMLIMIT", "")):
        limit = int(found[1]) * 1024 ** " KMGT".index(found[2] or " ")
    return GoSettings.of(percent, limit)


def _find_sidecar(spec: PodSpec, controller: _Container) -> Sidecar | None:
    """Return the settings of Ballast's sidecar, if the pod has one, with any defect in them."""
    containers = (*spec.init_containers, *spec.containers)
    commands = (_flags(each.words) for each in containers if "sidecar" in each.words)
    if not (flags := next((each for each in commands if "split" in each), None)):
        return None
    # The kubelet turns $$ into $.
    splits = [text.replace("$$", "$") for text in flags["split"]]
    try:
        typed = parse_sharings(splits)
    except BadInput as error:
        return Sidecar((), defect=f"the sidecar's {error}")
    sharings = tuple(
        replace(s, server=server_url(s.server), name=cluster_name(s.name)) for s in typed
    )
    wanted = posixpath.join(flags.get("dir", [""])[-1], "kubeconfig")
    used = _flags(controller.words).get("kubeconfig", [""])[-1]
    defect = ""
    if posixpath.normpath(used) != posixpath.normpath(wanted):
        defect = f"the controller does not use the sidecar. Give it the flag --kubeconfig={wanted}"
    return Sidecar(sharings, flags.get("shard", [None])[-1], defect)


def controller_container(spec: PodSpec) -> Container:
    """Return the container that runs the controller, or the first if none is recognized."""
    position = next((at for at, each in enumerate(spec.containers) if _runs_controller(each)), 0)
    wire = spec.containers[position] if spec.containers else _Container()
    # One flag is a list that may be given in parts. Of any other, the last value wins.
    flags = {
        name: ",".join(values) if name == "application-namespaces" else values[-1]
        for name, values in _flags(wire.words).items()
        if name in _KEPT_FLAGS
    }
    named_port = next((port.container_port for port in wire.ports if port.name == "metrics"), 8082)
    env: dict[str, Variable] = {}
    for at, each in enumerate(wire.env):
        if each.name in _KEPT_VARIABLES:
            env[each.name] = replace(_variable(at, each), earlier=env.get(each.name))
    return Container(
        name=wire.name,
        position=position,
        flags=flags,
        env=env,
        env_from=tuple(
            (i.config_map_ref.name if i.config_map_ref else None, i.prefix) for i in wire.env_from
        ),
        has_env=bool(wire.env),
        metrics_port=go_integer(flags.get("metrics-port")) or named_port,
        version=_version(wire.image),
        scripted=_is_scripted(wire.words),
        memory_limit_mib=_limit_mib(wire.resources) or _limit_mib(spec.resources),
        memory_request_mib=_mib(wire.resources.requests if wire.resources else None),
        go=_go_settings(wire.env),
        sidecar=_find_sidecar(spec, wire),
    )


# StatefulSets and Deployments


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
    pod_management_policy: str = ""
    update_strategy: _Strategy = field(default_factory=_Strategy)


class _WorkloadStatus(Wire):
    observed_generation: int | None = None
    replicas: int = 0
    updated_replicas: int = 0
    current_revision: str = ""
    update_revision: str = ""


class _Workload(Wire):
    metadata: ManagedMetadata
    spec: _WorkloadSpec = field(default_factory=_WorkloadSpec)
    status: _WorkloadStatus = field(default_factory=_WorkloadStatus)


def decode_workload(kind: str, raw: bytes) -> tuple[Identity, Workload | None]:
    """Return the identity and record of a StatefulSet or Deployment.

    One that is not the application controller has no record.
    """
    wire = msgspec.json.decode(raw, type=_Workload, strict=False)
    metadata, spec, status = wire.metadata, wire.spec, wire.status
    component = (metadata.labels or {}).get("app.kubernetes.io/component")
    labelled = component == "application-controller"
    if not labelled and not any(map(_runs_controller, spec.template.spec.containers)):
        return metadata, None
    strategy = spec.update_strategy
    rolls_itself = strategy.type != "OnDelete" and not strategy.rolling_update.partition
    if status.observed_generation is None:
        rolling = False
    elif kind == "Deployment":
        rolling = status.updated_replicas < status.replicas
    else:
        # In a StatefulSet that does not roll by itself, the current revision lags for ever.
        rolling = rolls_itself and status.current_revision not in ("", status.update_revision)
    unobserved_edit = 0 < (status.observed_generation or 0) < metadata.generation
    managers = metadata.managed_fields or ()
    installers = (m.manager for m in managers if m.operation == "Apply" or m.manager == "helm")
    return metadata, Workload(
        ref=Ref(kind, metadata.name, metadata.uid),
        generation=metadata.generation,
        replicas=spec.replicas,
        selector=spec.selector.match_labels,
        container=controller_container(spec.template.spec),
        rolling=rolling or unobserved_edit,
        rolls_itself=rolls_itself,
        in_order=kind == "StatefulSet" and spec.pod_management_policy != "Parallel",
        update_revision=status.update_revision,
        owner=next((o.name for o in metadata.owner_references or () if o.kind == "ArgoCD"), None),
        installer=next(installers, ""),
    )


# Pods

# Two crashes within this time are a loop.
_SHORT_RUN_SECONDS = 1800
# The exit code after SIGKILL. containerd sometimes shows a kill for memory by this alone.
_SIGKILLED = 137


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
    resources: _Resources | None = None


class _PodCondition(Wire):
    type: str = ""
    status: str = ""
    last_transition_time: datetime | None = None


class _Address(Wire):
    ip: str


class _PodStatus(Wire):
    phase: str = ""
    reason: str = ""
    message: str = ""
    addresses: list[_Address] = field(default_factory=list, name="podIPs")
    conditions: list[_PodCondition] = []
    container_statuses: list[_ContainerStatus] = []
    init_container_statuses: list[_ContainerStatus] = []


class _Pod(Described):
    spec: PodSpec = field(default_factory=PodSpec)
    status: _PodStatus = field(default_factory=_PodStatus)


def _describe(crash: _Run) -> str:
    """Return why a run ended. The reason "Error" says less than the exit code does."""
    return f"exit code {crash.exit_code}" if crash.reason in ("", "Error") else crash.reason


def _lasted(run: _Run) -> float:
    return max(0, seconds(run.finished_at) - seconds(run.started_at))


def _crashes_often(runs: _ContainerStatus, crash: _Run) -> bool:
    """Return whether the kubelet backs off, or the run that crashed began with a recent restart."""
    if runs.state.waiting and runs.state.waiting.reason == "CrashLoopBackOff":
        return True
    return runs.restart_count > 1 and _lasted(crash) < _SHORT_RUN_SECONDS


def decode_pod(raw: bytes) -> tuple[Identity, Pod | None]:
    """Return a Pod's identity and record. One that has ended has none, unless it was evicted."""
    wire = msgspec.json.decode(raw, type=_Pod, strict=False)
    metadata = wire.metadata
    status = wire.status
    # The kubelet also evicts for lack of disk, and its message names the resource.
    evicted = status.reason == "Evicted" and "memory" in status.message.lower()
    if (status.phase in ("Succeeded", "Failed") and not evicted) or not wire.spec.containers:
        return metadata, None
    container = controller_container(wire.spec)
    statuses = (each for each in status.container_statuses if each.name == container.name)
    runs = next(statuses, _ContainerStatus())
    limits = filter(None, (container.memory_limit_mib, _limit_mib(runs.resources)))
    container = replace(container, memory_limit_mib=min(limits, default=None))
    ended = runs.state.terminated or runs.last_state.terminated
    crash = ended if ended and (ended.exit_code or ended.reason == "OOMKilled") else None
    restarts = [
        seconds(each.state.running.started_at)
        for each in (*status.init_container_statuses, *status.container_statuses)
        if each is not runs and each.restart_count and each.state.running
    ]
    ready = next((c for c in status.conditions if c.type == "Ready"), _PodCondition())
    # A pod that is being deleted is often killed, which is no crash.
    deleting = metadata.deletion_timestamp is not None
    return metadata, Pod(
        name=metadata.name,
        uid=metadata.uid,
        labels=metadata.labels or {},
        container=container,
        node=wire.spec.node_name,
        addresses=tuple(each.ip for each in status.addresses),
        ready=ready.status == "True" and not deleting,
        unready_at=None if ready.status == "True" else seconds(ready.last_transition_time) or None,
        created_at=seconds(metadata.creation_timestamp),
        started_at=seconds(runs.state.running.started_at) if runs.state.running else 0,
        sidecar_restarted_at=max(restarts, default=0),
        crashed_at=seconds(crash.finished_at) if crash and not deleting else None,
        crash=_describe(crash) if crash else "",
        killed=crash is not None and (crash.reason == "OOMKilled" or crash.exit_code == _SIGKILLED),
        run_seconds=_lasted(crash) if crash and crash.started_at else 0,
        restarts=runs.restart_count,
        crashes_often=crash is not None and _crashes_often(runs, crash),
        evicted=evicted,
    )


# Nodes


def decode_node(raw: bytes) -> tuple[Identity, dict[str, str]]:
    """Return a Node's identity and labels."""
    metadata = msgspec.json.decode(raw, type=Described).metadata
    return metadata, metadata.labels or {}


# argocd-operator's ArgoCD resource


class _Sharding(Wire):
    enabled: bool = False
    replicas: int = 1
    algorithm: str = ""
    dynamic_scaling_enabled: bool = False


class _ControllerSpec(Wire):
    sharding: _Sharding = field(default_factory=_Sharding)


class _ArgoSpec(Wire):
    controller: _ControllerSpec = field(default_factory=_ControllerSpec)


class _Argo(Described):
    spec: _ArgoSpec = field(default_factory=_ArgoSpec)


def decode_argo_resource(raw: bytes) -> tuple[Identity, ArgoResource]:
    """Return an ArgoCD resource's identity and record, with any obstacle to resizing it."""
    wire = msgspec.json.decode(raw, type=_Argo)
    metadata = wire.metadata
    sharding = wire.spec.controller.sharding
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
