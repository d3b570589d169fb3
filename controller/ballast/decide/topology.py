"""How many shards can be used: those that every running pod knows."""

from collections.abc import Iterator

from msgspec import Struct

from ballast.decide.inputs import Halt, Inputs
from ballast.model.decision import NOTHING, Findings, merged, problem, wake_at
from ballast.model.messages import counted, dotted, some
from ballast.model.names import DYNAMIC_VARIABLE, REPLICAS_VARIABLE
from ballast.model.objects import Ref
from ballast.model.placement import MAX_SHARDS
from ballast.model.policy import ScalingMode
from ballast.model.problems import Cause
from ballast.model.snapshot import Controller, ControllerPod

# In 2.10.0 every pod of a StatefulSet takes itself for shard 0.
OLDEST_VERSION = (2, 10, 1)


class Rollout(Struct, frozen=True):
    active: bool
    stuck: bool
    # How far it has come, and when it last came further.
    progress: str
    since: float

    @property
    def advancing(self) -> bool:
        return self.active and not self.stuck


class Topology(Struct, frozen=True):
    # Shards below this have exactly one owner.
    count: int
    count_since: float
    # What the count will be once every pod has restarted.
    desired: int
    # The lowest count that a pod believes. It sends any higher shard to shard 0.
    believed: int
    # Every pod believes the same count, so they agree on clusters that have no shard.
    agreed: bool
    # The count that each running container read, where its spec does not show it.
    pod_counts: dict[str, int]
    rollout: Rollout
    findings: Findings
    # The variable is held at this, by the policy's wish now or earlier. Otherwise 0.
    ceiling: int = 0


def read_topology(inputs: Inputs) -> Topology:
    """Raises Halt where no count can be trusted."""
    controller, declared, previous = inputs.snapshot.controller, inputs.spec.shards, inputs.previous
    if controller:
        return _of_controller(inputs, controller)
    if not declared:
        raise Halt(
            Cause.NO_SHARD_COUNT,
            Ref("Namespace", inputs.snapshot.namespace),
            "it has no Argo CD application controller, so the shard count is unknown. Run "
            "Ballast in Argo CD's namespace, or set spec.shards in the ShardPolicy.",
        )
    if previous.discovered and declared != previous.count:
        raise Halt(
            Cause.NO_SHARD_COUNT,
            inputs.policy,
            f"the application controller is gone, and had {counted(previous.count, 'shard')}. "
            f"If it will not return, set spec.shards to {previous.count} before any other count.",
        )
    return assumed_topology(inputs, declared)


def assumed_topology(inputs: Inputs, count: int) -> Topology:
    previous, since = inputs.previous, _count_since(inputs, count)
    rollout = Rollout(False, False, previous.rollout, previous.rollout_since)
    return Topology(count, since, count, count, True, previous.pod_counts, rollout, NOTHING)


def _count_since(inputs: Inputs, count: int) -> float:
    if count == inputs.previous.count:
        return inputs.previous.count_since
    # The count found at the first start is no change.
    return inputs.now if inputs.previous.count else 0


def _template_count(inputs: Inputs, controller: Controller) -> int:
    workload = controller.workload
    count = inputs.spec.shards if controller.count is None else controller.count
    if not workload.replicas:
        message = "it is scaled to 0. Ballast resumes with it."
        raise Halt(Cause.SCALED_TO_ZERO, workload.ref, message)
    containers = (workload.container, *(member.pod.container for member in controller.pods))
    oldest = min((each.version for each in containers if each.version), default=OLDEST_VERSION)
    if oldest < OLDEST_VERSION:
        raise Halt(
            Cause.UNSUPPORTED_VERSION,
            workload.ref,
            f"its image is tagged Argo CD {'.'.join(map(str, oldest))}, whose pods do not reliably "
            f"run the shard that a Secret names. Upgrade to {dotted(OLDEST_VERSION)} "
            "or later.",
        )
    if count is None:
        raise Halt(
            Cause.NO_SHARD_COUNT,
            workload.ref,
            f"Ballast cannot read the source of {REPLICAS_VARIABLE}. Make it a literal, or set "
            "spec.shards in the ShardPolicy to the same number.",
        )
    if controller.one_identity and (workload.replicas > 1 or count > 1):
        remedy = "Remove ARGOCD_CONTROLLER_SHARD from its pod template"
        if workload.ref.kind == "Deployment":
            remedy = f"Set {DYNAMIC_VARIABLE}=true in its pod template, or use a StatefulSet"
        raise Halt(
            Cause.SHARDING_NOT_IN_EFFECT,
            workload.ref,
            f"sharding is not in effect: every pod takes itself for the same shard. {remedy}.",
        )
    if count == 1 and workload.replicas > 1:
        raise Halt(
            Cause.SHARDING_NOT_IN_EFFECT,
            workload.ref,
            f"sharding is not in effect: each of its {workload.replicas} pods handles every "
            f"cluster. Set {REPLICAS_VARIABLE}={workload.replicas} in its pod template.",
        )
    if min(count, workload.replicas) > MAX_SHARDS:
        message = f"it has more than {MAX_SHARDS} shards, Ballast's limit. Scale it down."
        raise Halt(Cause.TOO_MANY_SHARDS, workload.ref, message)
    return count


def _run(member: ControllerPod) -> str:
    return f"{member.pod.uid}@{member.pod.started_at:.0f}"


def _of_controller(inputs: Inputs, controller: Controller) -> Topology:
    workload, pods = controller.workload, controller.pods
    template = _template_count(inputs, controller)
    desired = min(template, workload.replicas)
    # Where a pod's spec does not show its count, it is the count when the pod was first seen.
    stored = inputs.previous.pod_counts
    unseen = {_run(m): stored.get(_run(m), template) for m in pods if m.count is None}
    counts = {m.pod.name: unseen[_run(m)] if m.count is None else m.count for m in pods}
    unsharded = [m.pod.name for m in pods if m.shard and counts[m.pod.name] == 1]
    if unsharded and desired > 1:
        # No shard number would take a cluster away from such a pod.
        raise Halt(
            Cause.SHARDING_NOT_IN_EFFECT,
            workload.ref,
            "sharding is not in effect: a pod that started without a shard count handles every "
            f"cluster. Restart {some(unsharded)}, or let the rollout finish.",
        )
    believed = min([template, *counts.values()])
    count = min(desired, believed)
    old = [name for name, each in counts.items() if each != template]
    rollout = _follow_rollout(inputs, controller, template, desired)
    before = inputs.previous
    ceilings = (
        inputs.spec.scaling.ceiling,
        before.ceiling,
        before.resize and before.resize.ceiling,
    )
    held = template in ceilings and workload.replicas <= template and not controller.dynamic
    findings = merged(
        [
            _explain_rollout(inputs, workload.ref, rollout, count, desired),
            _explain_mismatch(inputs, controller, template, held),
            *_explain_counts(inputs, controller, template, count, old),
        ]
    )
    since = _count_since(inputs, count)
    return Topology(
        count, since, desired, believed, not old, unseen, rollout, findings, template if held else 0
    )


def _follow_rollout(inputs: Inputs, controller: Controller, template: int, desired: int) -> Rollout:
    workload, pods, previous = controller.workload, controller.pods, inputs.previous
    behind = sum(m.outdated or m.count not in (None, template) for m in pods)
    leaving = sum((m.shard or 0) >= workload.replicas for m in pods)
    # A rollout ends when its last pod is ready, not when the last old one is gone.
    ready = sum(m.pod.ready for m in pods)
    growing = template > desired > previous.count > 0
    ending = (bool(previous.rollout) or growing) and ready < desired
    active = workload.rolling or bool(behind or leaving) or ending
    progress = f"{workload.generation}/{behind}/{leaving}/{ready}" if active else ""
    since = previous.rollout_since if progress == previous.rollout else inputs.now if active else 0
    stuck = active and inputs.now >= since + inputs.spec.moves.rollout_wait_seconds
    return Rollout(active, stuck, progress, since)


def _explain_rollout(
    inputs: Inputs, workload: Ref, rollout: Rollout, count: int, desired: int
) -> Findings:
    if rollout.stuck:
        return problem(
            Cause.ROLLOUT_STUCK,
            workload,
            "its rollout makes no progress. Finish it or roll it back. Meanwhile Ballast uses "
            f"the {counted(count, 'shard')} that every pod knows.",
        )
    if not rollout.active:
        return NOTHING
    message = (
        f"it is rolling out {counted(desired, 'shard')}. Ballast uses the {count} that every pod "
        "knows."
    )
    stuck_at = rollout.since + inputs.spec.moves.rollout_wait_seconds
    return problem(Cause.ROLLING_OUT, workload, message, advice=True) + wake_at(stuck_at)


def _explain_mismatch(
    inputs: Inputs, controller: Controller, template: int, held: bool
) -> Findings:
    workload, scaling = controller.workload, inputs.spec.scaling
    mended = scaling.mode is ScalingMode.AUTO and inputs.spec.writes
    if template == workload.replicas or (held and (scaling.ceiling or mended)):
        return NOTHING
    message = _mismatch(template, workload.replicas)
    if scaling.ceiling and workload.replicas <= scaling.ceiling:
        message += f" For spec.scaling.ceiling, set the variable to {scaling.ceiling}."
    return problem(Cause.REPLICA_MISMATCH, workload.ref, message)


def _explain_counts(
    inputs: Inputs, controller: Controller, template: int, count: int, old: list[str]
) -> Iterator[Findings]:
    ref, replicas = controller.workload.ref, controller.workload.replicas
    if old and not controller.literal:
        variable = f"{REPLICAS_VARIABLE} from valueFrom"
        yield problem(
            Cause.RESTART_NEEDED,
            ref,
            f"with {'dynamic distribution' if controller.dynamic else variable}, a pod keeps the "
            f"shard count that it started with, and {some(old)} started with another. Ballast "
            f"uses {counted(count, 'shard')} until you restart them: kubectl rollout restart "
            f"{ref.kind.lower()}/{ref.name} -n {inputs.snapshot.namespace}",
        )
    if template == replicas == 1 and inputs.spec.scaling.mode is not ScalingMode.AUTO:
        message = (
            "it has one pod, which runs every cluster, so there is nothing to balance. To turn "
            f"sharding on, set its replicas and {REPLICAS_VARIABLE} to the same higher number."
        )
        yield problem(Cause.ONE_SHARD, ref, message, advice=True)
    desired = min(template, replicas)
    if inputs.spec.shards not in (None, desired) and controller.count is not None:
        message = f"spec.shards is ignored, since {ref} has {counted(desired, 'shard')}."
        yield problem(Cause.SHARDS_IGNORED, inputs.policy, message, advice=True)


def _mismatch(variable: int, replicas: int) -> str:
    if variable > replicas:
        effect = "Argo CD can put a cluster without a shard on a pod that does not exist"
    elif replicas == variable + 1:
        effect = "the last pod is idle"
    else:
        effect = f"pod {variable} is idle and every later one acts as a second shard 0"
    return (
        f"replica count mismatch: {REPLICAS_VARIABLE} is {variable} but it has "
        f"{counted(replicas, 'replica')}, so {effect}. Ballast uses "
        f"{counted(min(variable, replicas), 'shard')}. Set both to one number."
    )
