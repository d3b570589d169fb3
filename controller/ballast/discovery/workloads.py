"""The application controller's workload and Pods, its Nodes, and argocd-operator's resource."""

from datetime import datetime

import msgspec
from msgspec import field

from ballast.discovery.container import PodSpec, controller_container, runs_controller
from ballast.discovery.wire import Identity, Metadata, Wire, seconds
from ballast.model.objects import ArgoResource, Pod, Ref, Workload
from ballast.model.placement import Algorithm

# Two crashes within this time are a loop.
SHORT_RUN_SECONDS = 1800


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
