"""Carries out a change of the shard count, in the one order that orphans no cluster.

Up: record every cluster's shard, change replicas and the variable together, wait for the rollout.
Down: drain the departing shards and confirm each handover first. Each step is saved before it is
taken and is checked against the cluster afterwards, so a crash resumes or backs out.
"""

import math

from msgspec import Struct
from msgspec.structs import replace

from ballast.model.conditions import Condition, Resizing, condition
from ballast.model.decision import Scale
from ballast.model.findings import NOTHING, Findings, notice, problem, wake_at, watch
from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.objects import ArgoResource, Workload
from ballast.model.policy import ScalingMode
from ballast.model.problems import Cause
from ballast.model.snapshot import RESIZE, Controller
from ballast.model.state import PendingResize, Phase, Resize
from ballast.model.words import counted, timestamp
from ballast.planning.decide.clusters.assess import Clusters
from ballast.planning.decide.clusters.handover import Handovers
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.scaling import preconditions
from ballast.planning.decide.scaling.recommend import Sizing, next_pending, window
from ballast.planning.decide.shards.health import Shards
from ballast.planning.decide.shards.topology import Topology
from ballast.planning.decide.targets import Targets

# A patch with no answer may land until the API server's own request timeout.
IN_FLIGHT_SECONDS = 60
BACK_OFF_SECONDS = 24 * 3600
BEFORE_PATCH = (Phase.PREPARING, Phase.WAITING_FOR_SYNCS)


class ResizeStep(Struct, frozen=True):
    recommended: int
    pending: PendingResize | None
    resize: Resize | None
    # None unless the policy asks for Auto.
    condition: Condition | None
    scale: Scale | None
    # A drain for the resize starts or ends, so the targets must be worked out again.
    plan_is_stale: bool
    findings: Findings

    def at(self, resize: Resize | None) -> "ResizeStep":
        return replace(self, resize=resize)

    def wanting(self, pending: PendingResize | None) -> "ResizeStep":
        return replace(self, pending=pending)

    def finding(self, findings: Findings) -> "ResizeStep":
        return replace(self, findings=self.findings + findings)

    def saying(self, reason: Resizing, message: str) -> "ResizeStep":
        return replace(self, condition=condition(reason, message))

    def replanning(self) -> "ResizeStep":
        return replace(self, plan_is_stale=True)


class _Scene(Struct, frozen=True):
    inputs: Inputs
    topology: Topology
    shards: Shards
    clusters: Clusters
    handovers: Handovers
    targets: Targets
    sizing: Sizing


def advance_resize(
    inputs: Inputs,
    topology: Topology,
    shards: Shards,
    clusters: Clusters,
    handovers: Handovers,
    targets: Targets,
    sizing: Sizing,
) -> ResizeStep:
    scene = _Scene(inputs, topology, shards, clusters, handovers, targets, sizing)
    previous, controller = inputs.previous, inputs.snapshot.controller
    step = ResizeStep(
        sizing.recommended, previous.pending_resize, previous.resize, None, None, False, NOTHING
    )
    auto = inputs.spec.scaling.mode is ScalingMode.AUTO
    if not auto or not inputs.spec.writes:
        step = _back_out(inputs, step).wanting(None)
        step = step if step.resize and step.resize.draining else step.at(None)
        paused = step.saying(Resizing.PAUSED, "Observe mode and suspend stop any resize.")
        return paused if auto else step
    if controller is None:
        return _blocked(scene, step, "there is no controller workload to scale")
    if controller.workload.owner and controller.resource is None:
        # Nothing tells how far a resize has come.
        return _blocked(scene, step, preconditions.workload_obstacle(controller))
    step = _after_the_patch(scene, step, controller)
    return step if step.condition else _before_the_patch(scene, step, controller)


def _patched(controller: Controller) -> ArgoResource | Workload:
    return controller.resource or controller.workload


def _asked(controller: Controller) -> int | None:
    """The count that the patched object asks for. None if it contradicts itself."""
    if controller.resource:
        return controller.resource.shards
    return controller.count if controller.count == controller.workload.replicas else None


def _rolling(scene: _Scene, controller: Controller) -> bool:
    # argocd-operator may have yet to pass a count on.
    return scene.topology.rollout.active or _asked(controller) != scene.topology.desired


def _in_flight_until(inputs: Inputs, resize: Resize | None) -> float:
    """Until then the count may be about to change, so the departing shards must stay empty."""
    controller = inputs.snapshot.controller
    if resize is None or resize.phase not in (Phase.PATCHING, Phase.ROLLING_OUT):
        return 0
    if resize.phase is Phase.ROLLING_OUT and controller and controller.workload.owner:
        # argocd-operator may pass the count on at any time.
        revoked = controller.resource and controller.resource.shards != resize.to
        if controller.workload.replicas == resize.source and not revoked:
            return math.inf
    return resize.since + IN_FLIGHT_SECONDS


def _back_out(inputs: Inputs, step: ResizeStep) -> ResizeStep:
    resize = step.resize
    if resize is None or not resize.draining:
        return step
    if inputs.now < (until := _in_flight_until(inputs, resize)):
        return step.finding(wake_at(until))
    if resize.phase in BEFORE_PATCH:
        message = f"The resize from {resize.source} to {resize.to} shards is called off"
        step = step.finding(notice("ResizeCancelled", message))
    return step.at(None).replanning()


def _blocked(scene: _Scene, step: ResizeStep, cause: str) -> ResizeStep:
    inputs, sizing = scene.inputs, scene.sizing
    message = f"Ballast only recommends {counted(sizing.recommended, 'shard')}: {cause}."
    blocked = problem(Cause.RESIZE_BLOCKED, inputs.policy, message, advice=not sizing.wanted)
    return _back_out(inputs, step).finding(blocked).saying(Resizing.BLOCKED, message)


def _before_the_patch(scene: _Scene, step: ResizeStep, controller: Controller) -> ResizeStep:
    inputs, sizing, current, resize = (
        scene.inputs,
        scene.sizing,
        scene.topology.desired,
        step.resize,
    )
    pending = next_pending(inputs, sizing, current, step.pending, resize)
    step = step.wanting(pending)
    if cause := preconditions.workload_obstacle(controller):
        return _blocked(scene, step, cause)
    if pending is None:
        message = f"The load gives no clear reason to leave {counted(current, 'shard')}."
        return _back_out(inputs, step).saying(Resizing.RIGHT_SIZE, message)
    if cause := preconditions.cluster_obstacle(
        inputs, scene.shards, scene.clusters, scene.targets, current, pending.shards
    ):
        return _blocked(scene, step, cause)
    due = pending.since + window(pending.grow, inputs.spec.scaling)
    if not sizing.urgent and inputs.now < due:
        message = f"Resizes to {pending.shards} at {timestamp(due)} if the need holds until then."
        return _back_out(inputs, step).finding(wake_at(due)).saying(Resizing.STABILIZING, message)

    under_way = resize and resize.phase in (*BEFORE_PATCH, Phase.PATCHING)
    if resize and under_way and (resize.source, resize.to) == (current, pending.shards):
        return _patch_when_safe(scene, step, resize, controller)
    if _rolling(scene, controller) or inputs.now < _in_flight_until(inputs, resize):
        message = "Another rollout must end first."
        return _back_out(inputs, step).saying(Resizing.ROLLOUT_IN_PROGRESS, message)
    message = f"Resizing from {current} to {counted(pending.shards, 'shard')}"
    step = step.at(Resize(current, pending.shards, Phase.PREPARING, inputs.now)).replanning()
    return step.finding(notice("Resizing", message)).saying(Resizing.PREPARING, f"{message}.")


def _patch_when_safe(
    scene: _Scene, step: ResizeStep, resize: Resize, controller: Controller
) -> ResizeStep:
    inputs, patched, shards = scene.inputs, _patched(controller), counted(resize.to, "shard")
    step = step.saying(Resizing.PATCHING, f"Asking for {shards}.")
    if refusal := inputs.snapshot.refusals.get(RESIZE):
        message = f"the resize failed ({refusal.message}), and is tried again."
        if refusal.definite:
            message += " Check any admission policy, and that Ballast may patch it."
        step = step.finding(problem(Cause.RESIZE_REFUSED, patched.ref, message))
        step = step.saying(Resizing.REFUSED, f"{patched.ref}: {message}")
        if inputs.now < refusal.due(inputs.now):
            return step.finding(wake_at(refusal.retry_at))
    if _rolling(scene, controller):
        return step.saying(Resizing.PREPARING, f"Before {shards}: another rollout must end.")
    if first := preconditions.unfinished(scene.shards, scene.clusters, scene.handovers, resize.to):
        return step.saying(Resizing.PREPARING, f"Before {shards}: {first}.")
    syncing = [each.cluster.server for each in scene.clusters if each.cluster.tally.busy]
    if syncing and resize.phase is not Phase.PATCHING:
        if resize.phase is Phase.PREPARING:
            resize = resize.entering(Phase.WAITING_FOR_SYNCS, inputs.now)
        if inputs.now < (limit := resize.since + inputs.spec.moves.sync_wait_seconds):
            message = f"Waiting for running syncs, until {timestamp(limit)} at most."
            step = step.at(resize).finding(wake_at(limit) + watch(*syncing))
            return step.saying(Resizing.WAITING_FOR_SYNCS, message)
    step = step.at(resize.entering(Phase.PATCHING, inputs.now, patched.generation))
    return replace(step, scale=Scale(controller, resize.to))


def _after_the_patch(scene: _Scene, step: ResizeStep, controller: Controller) -> ResizeStep:
    """It leaves the condition unset where there is no patch to follow any more."""
    inputs, resize, now = scene.inputs, step.resize, scene.inputs.now
    if resize is None or resize.phase in BEFORE_PATCH:
        return step
    if resize.phase is Phase.PATCHING:
        refusal = inputs.snapshot.refusals.get(RESIZE)
        refused = refusal is not None and refusal.definite
        if not _landed(inputs, resize, controller, refused):
            if not refused and now < (until := _in_flight_until(inputs, resize)):
                return step.finding(wake_at(until))
            return step.at(resize.entering(Phase.PREPARING, now))
        resize, step = resize.entering(Phase.ROLLING_OUT, now), step.wanting(None)
    if resize.phase is Phase.REVERTED and _asked(controller) == resize.to:
        resize, step = resize.entering(Phase.ROLLING_OUT, now), step.wanting(None)
    elif resize.phase is not Phase.REVERTED and _asked(controller) != resize.to:
        resize = resize.entering(Phase.REVERTED, now, inputs.generation)
    if resize.phase is Phase.ROLLING_OUT:
        return _await_rollout(scene, step.at(resize), resize, controller)
    if resize.phase is Phase.REVERTED:
        return _back_off(scene, step.at(resize).wanting(None), resize, controller)
    return step


def _landed(inputs: Inputs, resize: Resize, controller: Controller, refused: bool) -> bool:
    if _asked(controller) == resize.to or inputs.snapshot.written.get(RESIZE) == resize.since:
        return True
    # Patched and reverted while Ballast was down, or the fight would never be seen.
    return not refused and _patched(controller).generation >= resize.generation + 2


def _back_off(
    scene: _Scene, step: ResizeStep, resize: Resize, controller: Controller
) -> ResizeStep:
    until, about = resize.since + BACK_OFF_SECONDS, _patched(controller).ref
    if resize.generation != scene.inputs.generation or scene.inputs.now >= until:
        return step.at(None)
    step = step.finding(wake_at(until))
    if not scene.sizing.wanted and _asked(controller) is not None:
        return step
    fields = f"spec.replicas and {REPLICAS_VARIABLE}"
    message = (
        f"the resize to {counted(resize.to, 'shard')} was reverted, most likely by Helm or "
        f"Git. Set {resize.to} there, or have Argo CD leave "
        f"{'spec.controller.sharding' if controller.resource else fields} alone with "
        "ignoreDifferences and RespectIgnoreDifferences=true. Ballast backs off until "
        f"{timestamp(until)}, or until the ShardPolicy changes."
    )
    step = step.finding(problem(Cause.RESIZE_REVERTED, about, message))
    return step.saying(Resizing.REVERTED, f"{about}: {message}")


def _await_rollout(
    scene: _Scene, step: ResizeStep, resize: Resize, controller: Controller
) -> ResizeStep:
    inputs, topology, workload = scene.inputs, scene.topology, controller.workload
    shards = counted(resize.to, "shard")
    there = topology.count == resize.to and all(each.ready for each in scene.shards.each)
    if there and not topology.rollout.active:
        resized = notice("Resized", f"Resized from {resize.source} to {shards}")
        return step.at(resize.entering(Phase.DONE, inputs.now)).finding(resized)
    births = (member.pod.created_at for member in controller.pods)
    progress_at = max(resize.since, topology.rollout.since, *births)
    if inputs.now < (stuck_at := progress_at + inputs.spec.moves.rollout_wait_seconds):
        message = f"Waiting for every pod to know {shards}."
        return step.finding(wake_at(stuck_at)).saying(Resizing.ROLLING_OUT, message)
    passed_on = workload.replicas == resize.to
    cause = "its pods do not become ready" if passed_on else "argocd-operator has not changed it"
    message = (
        f"the rollout to {shards} is stuck, and no other resize starts. Find out why {cause}, or "
        "set the old count again."
    )
    step = step.finding(problem(Cause.RESIZE_STUCK, workload.ref, message))
    return step.saying(Resizing.ROLLOUT_STUCK, f"{workload.ref}: {message}")
