"""Works out how many shards can be used, and whether the controller is rolling out.

Argo CD has no single shard count. There are the workload's replicas, the variable
ARGOCD_CONTROLLER_REPLICAS in its pod template, and the value of that variable that each running pod
read when it started. They differ during a rollout, under a ceiling, and by mistake.

A shard at or above the replicas has no pod. A pod takes a shard at or above its own count to mean
shard 0, so a cluster there could have two owners. Ballast therefore uses only the shards below the
lowest of all these numbers. Where even those are unsafe, it halts and writes nothing.
"""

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
from ballast.model.snapshot import Controller

# In 2.10.0 every pod of a StatefulSet takes itself for shard 0.
OLDEST_VERSION = (2, 10, 1)


class Rollout(Struct, frozen=True):
    """The replacement of the controller's pods, for a new count or for any other reason."""

    active: bool
    # It has made no progress for spec.moves.rolloutWaitSeconds.
    stuck: bool
    # A text that changes whenever the rollout makes progress, and when it last changed.
    progress: str
    since: float

    @property
    def advancing(self) -> bool:
        return self.active and not self.stuck


class Topology(Struct, frozen=True):
    """The shard counts that follow from the workload and its pods."""

    # The shards below this can be used, since each has exactly one owner.
    count: int
    count_since: float
    # What `count` will be once every pod has restarted.
    desired: int
    # The lowest value of the variable, among the pods and the template.
    believed: int
    # Every pod has the template's value, so they agree on the clusters that have no shard.
    agreed: bool
    # The count that each running container is taken to have read, where its spec does not show it.
    pod_counts: dict[str, int]
    rollout: Rollout
    # The ceiling that the variable is held at, which the policy may no longer name. Otherwise 0.
    ceiling: int
    findings: Findings


def read_topology(inputs: Inputs) -> Topology:
    """Return the controller's topology or, if there is no controller, that of spec.shards.

    Raise Halt where no count can be trusted.
    """
    if controller := inputs.snapshot.controller:
        return _of_controller(inputs, controller)
    declared, previous = inputs.spec.shards, inputs.previous
    if not declared:
        message = (
            "it has no Argo CD application controller, so the shard count is unknown. Run "
            "Ballast in Argo CD's namespace, or set spec.shards in the ShardPolicy."
        )
        raise Halt(Cause.NO_SHARD_COUNT, Ref("Namespace", inputs.snapshot.namespace), message)
    if previous.discovered and declared != previous.count:
        message = (
            f"the application controller is gone, and had {counted(previous.count, 'shard')}. "
            f"If it will not return, set spec.shards to {previous.count} before any other count."
        )
        raise Halt(Cause.NO_SHARD_COUNT, inputs.policy, message)
    return assumed_topology(inputs, declared)


def assumed_topology(inputs: Inputs, count: int) -> Topology:
    """Return the topology of a controller that has `count` shards and is not rolling out."""
    previous, since = inputs.previous, _count_since(inputs, count)
    rollout = Rollout(False, False, previous.rollout, previous.rollout_since)
    return Topology(count, since, count, count, True, previous.pod_counts, rollout, 0, NOTHING)


def _count_since(inputs: Inputs, count: int) -> float:
    """Return when the usable count became `count`. The count at the first start is no change."""
    if count == inputs.previous.count:
        return inputs.previous.count_since
    return inputs.now if inputs.previous.count else 0


def _of_controller(inputs: Inputs, controller: Controller) -> Topology:
    """Return the topology that the workload and its running pods show."""
    workload, previous = controller.workload, inputs.previous
    template = _template_count(inputs, controller)
    desired = min(template, workload.replicas)
    counts, hidden = {}, {}
    for member in controller.pods:
        value = member.count
        if value is None:
            # The spec does not show what this container read. It is taken to be what the template
            # gave when the container was first seen.
            key = f"{member.pod.uid}@{member.pod.started_at:.0f}"
            value = hidden[key] = previous.pod_counts.get(key, template)
        counts[member.pod.name] = value
    unsharded = [m.pod.name for m in controller.pods if m.shard and counts[m.pod.name] == 1]
    if unsharded and desired > 1:
        # No shard number would take a cluster away from such a pod.
        message = (
            "sharding is not in effect: a pod that started without a shard count handles every "
            f"cluster. Restart {some(unsharded)}, or let the rollout finish."
        )
        raise Halt(Cause.SHARDING_NOT_IN_EFFECT, workload.ref, message)
    believed = min([template, *counts.values()])
    count = min(desired, believed)
    old = [name for name, each in counts.items() if each != template]
    rollout = _follow_rollout(inputs, controller, template)
    # A ceiling that the policy has dropped still holds, until the variable is changed.
    resizing_to = previous.resize and previous.resize.ceiling
    is_ceiling = template in (inputs.spec.scaling.ceiling, previous.ceiling, resizing_to)
    held = is_ceiling and workload.replicas <= template and not controller.dynamic
    findings = merged(
        [
            _explain_rollout(inputs, workload.ref, rollout, count, desired),
            _explain_mismatch(inputs, controller, template, held),
            *_explain_counts(inputs, controller, template, count, old),
        ]
    )
    since = _count_since(inputs, count)
    ceiling = template if held else 0
    return Topology(count, since, desired, believed, not old, hidden, rollout, ceiling, findings)


def _template_count(inputs: Inputs, controller: Controller) -> int:
    """Return the count that a pod would read if it started now.

    Raise Halt where that is unknown, or where the pods would not obey the shard in a Secret.
    """
    workload = controller.workload
    count = inputs.spec.shards if controller.count is None else controller.count
    if not workload.replicas:
        message = "it is scaled to 0. Ballast resumes with it."
        raise Halt(Cause.SCALED_TO_ZERO, workload.ref, message)
    containers = (workload.container, *(member.pod.container for member in controller.pods))
    oldest = min((each.version for each in containers if each.version), default=OLDEST_VERSION)
    if oldest < OLDEST_VERSION:
        message = (
            f"its image is tagged Argo CD {dotted(oldest)}, whose pods do not reliably run the "
            f"shard that a Secret names. Upgrade to {dotted(OLDEST_VERSION)} or later."
        )
        raise Halt(Cause.UNSUPPORTED_VERSION, workload.ref, message)
    if count is None:
        message = (
            f"Ballast cannot read the source of {REPLICAS_VARIABLE}. Make it a literal, or set "
            "spec.shards in the ShardPolicy to the same number."
        )
        raise Halt(Cause.NO_SHARD_COUNT, workload.ref, message)
    if controller.one_identity and (workload.replicas > 1 or count > 1):
        remedy = "Remove ARGOCD_CONTROLLER_SHARD from its pod template"
        if workload.ref.kind == "Deployment":
            remedy = f"Set {DYNAMIC_VARIABLE}=true in its pod template, or use a StatefulSet"
        message = f"sharding is not in effect: every pod takes itself for the same shard. {remedy}."
        raise Halt(Cause.SHARDING_NOT_IN_EFFECT, workload.ref, message)
    if count == 1 and workload.replicas > 1:
        message = (
            f"sharding is not in effect: each of its {workload.replicas} pods handles every "
            f"cluster. Set {REPLICAS_VARIABLE}={workload.replicas} in its pod template."
        )
        raise Halt(Cause.SHARDING_NOT_IN_EFFECT, workload.ref, message)
    if min(count, workload.replicas) > MAX_SHARDS:
        message = f"it has more than {MAX_SHARDS} shards, Ballast's limit. Scale it down."
        raise Halt(Cause.TOO_MANY_SHARDS, workload.ref, message)
    return count


def _follow_rollout(inputs: Inputs, controller: Controller, template: int) -> Rollout:
    """Return whether pods are being replaced, added or removed, and when that last advanced."""
    workload, pods, previous = controller.workload, controller.pods, inputs.previous
    desired = min(template, workload.replicas)
    behind = sum(m.outdated or m.count not in (None, template) for m in pods)
    leaving = sum((m.shard or 0) >= workload.replicas for m in pods)
    ready = sum(m.pod.ready for m in pods)
    # A scale-up under a ceiling outdates no pod, and is a rollout all the same.
    growing = template > desired > previous.count > 0
    # A rollout ends when its last pod is ready, not when the last old one is gone.
    ending = (bool(previous.rollout) or growing) and ready < desired
    if not (workload.rolling or behind or leaving or ending):
        return Rollout(False, False, "", 0 if previous.rollout else previous.rollout_since)
    progress = f"{workload.generation}/{behind}/{leaving}/{ready}"
    since = previous.rollout_since if progress == previous.rollout else inputs.now
    stuck = inputs.now >= since + inputs.spec.moves.rollout_wait_seconds
    return Rollout(True, stuck, progress, since)


def _explain_rollout(
    inputs: Inputs, workload: Ref, rollout: Rollout, count: int, desired: int
) -> Findings:
    """Return a problem for a rollout that is stuck, or advice about one that is advancing."""
    if rollout.stuck:
        message = (
            "its rollout makes no progress. Finish it or roll it back. Meanwhile Ballast uses "
            f"the {counted(count, 'shard')} that every pod knows."
        )
        return problem(Cause.ROLLOUT_STUCK, workload, message)
    if not rollout.active:
        return NOTHING
    message = (
        f"it is rolling out {counted(desired, 'shard')}. Ballast uses the {count} that every pod "
        "knows."
    )
    stuck_at = rollout.since + inputs.spec.moves.rollout_wait_seconds
    return problem(Cause.ROLLING_OUT, workload, message, advice=True) + wake_at(stuck_at)


def _explain_mismatch(
    inputs: Inputs, controller: Controller, variable: int, held: bool
) -> Findings:
    """Return a problem if the variable and the replicas differ, other than by a ceiling."""
    replicas, scaling = controller.workload.replicas, inputs.spec.scaling
    # In Auto, Ballast itself takes the variable back from a ceiling that the policy has dropped.
    will_be_mended = scaling.mode is ScalingMode.AUTO and inputs.spec.writes
    if variable == replicas or (held and (scaling.ceiling or will_be_mended)):
        return NOTHING
    if variable > replicas:
        effect = "Argo CD can put a cluster without a shard on a pod that does not exist"
    elif replicas == variable + 1:
        effect = "the last pod is idle"
    else:
        effect = f"pod {variable} is idle and every later one acts as a second shard 0"
    message = (
        f"replica count mismatch: {REPLICAS_VARIABLE} is {variable} but it has "
        f"{counted(replicas, 'replica')}, so {effect}. Ballast uses "
        f"{counted(min(variable, replicas), 'shard')}. Set both to one number."
    )
    if scaling.ceiling and replicas <= scaling.ceiling:
        message += f" For spec.scaling.ceiling, set the variable to {scaling.ceiling}."
    return problem(Cause.REPLICA_MISMATCH, controller.workload.ref, message)


def _explain_counts(
    inputs: Inputs, controller: Controller, template: int, count: int, old: list[str]
) -> Iterator[Findings]:
    """Yield the other problems with the count. `old` names the pods that started with another."""
    ref, replicas = controller.workload.ref, controller.workload.replicas
    if old and not controller.literal:
        variable = f"{REPLICAS_VARIABLE} from valueFrom"
        message = (
            f"with {'dynamic distribution' if controller.dynamic else variable}, a pod keeps the "
            f"shard count that it started with, and {some(old)} started with another. Ballast "
            f"uses {counted(count, 'shard')} until you restart them: kubectl rollout restart "
            f"{ref.kind.lower()}/{ref.name} -n {inputs.snapshot.namespace}"
        )
        yield problem(Cause.RESTART_NEEDED, ref, message)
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
