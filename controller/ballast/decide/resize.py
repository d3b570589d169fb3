"""Carries out a change of the shard count, in the one order that orphans no cluster.

Up: record every cluster's shard, change replicas and the variable together, wait for the rollout.
At a ceiling the variable stays, so no pod restarts.
Down: drain the departing shards and confirm each handover first. Each step is saved before it is
taken and is checked against the cluster afterwards, so a crash resumes or backs out.
"""

import math

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide import resize_checks
from ballast.decide.applications import ApplicationPlan
from ballast.decide.assessment import Assessment
from ballast.decide.clusters import Clusters
from ballast.decide.handover import Handovers
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.resize_checks import ceiling_obstacle, explain_ceiling
from ballast.decide.sizing import Sizing, next_pending, window
from ballast.decide.targets import Targets
from ballast.decide.topology import Topology
from ballast.model.decision import Findings, Scale, notice, problem, wake_at, watch
from ballast.model.messages import counted, timestamp
from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.objects import ArgoResource, Workload
from ballast.model.policy import ScalingMode
from ballast.model.problems import Cause
from ballast.model.report import Condition, Resizing, condition
from ballast.model.snapshot import Controller
from ballast.model.state import PendingResize, Phase, Resize

# A patch with no answer may land until the API server's own request timeout.
IN_FLIGHT_SECONDS = 60
BEFORE_PATCH = (Phase.PREPARING, Phase.WAITING_FOR_SYNCS)

BACK_OFF_SECONDS = 24 * 3600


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


class Scene(Struct, frozen=True):
    inputs: Inputs
    topology: Topology
    shards: Shards
    clusters: Clusters
    handovers: Handovers
    targets: Targets
    application_plan: ApplicationPlan
    sizing: Sizing
    ceiling_obstacle: str


def patched_object(controller: Controller) -> ArgoResource | Workload:
    return controller.resource or controller.workload


def _asked(controller: Controller) -> tuple[int | None, int | None]:
    """The replicas and the variable that the patched object asks for."""
    if controller.resource:
        return controller.resource.shards, controller.resource.shards
    return controller.workload.replicas, controller.count


def is_patched(controller: Controller, resize: Resize) -> bool:
    return _asked(controller) == (resize.to, resize.variable)


def is_at_rest(scene: Scene, controller: Controller) -> bool:
    """It asks for the count that there is, and does not contradict itself."""
    topology = scene.topology
    return _asked(controller) == (topology.desired, topology.ceiling or topology.desired)


def restarts_pods(controller: Controller, resize: Resize) -> bool:
    return controller.count != resize.variable


def described(resize: Resize, resizing: str, setting: str) -> str:
    if resize.source == resize.to:
        return f"{setting} {REPLICAS_VARIABLE} to {resize.variable}"
    return f"{resizing} from {resize.source} to {counted(resize.to, 'shard')}"


def in_flight_until(inputs: Inputs, resize: Resize | None) -> float:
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


def only_sheds_unready_pods(scene: Scene, controller: Controller, to: int, variable: int) -> bool:
    """Going to that count undoes a scale-up that has not finished, and restarts no other pod."""
    ready = {member.shard: member.count for member in controller.pods if member.pod.ready}
    return (
        is_at_rest(scene, controller)
        and all(ready.get(shard) == variable for shard in range(to))
        and any(shard not in ready for shard in range(to, scene.topology.desired))
    )


def after_the_patch(scene: Scene, step: ResizeStep, controller: Controller) -> ResizeStep:
    """It leaves the condition unset where there is no patch to follow any more."""
    inputs, resize, now = scene.inputs, step.resize, scene.inputs.now
    if resize is None or resize.phase in BEFORE_PATCH:
        return step
    if resize.phase is Phase.PATCHING:
        refusal = inputs.snapshot.resize_refusal
        refused = refusal is not None and refusal.definite
        if not _landed(inputs, resize, controller, refused):
            if not refused and now < (until := in_flight_until(inputs, resize)):
                return step.finding(wake_at(until))
            return step.at(resize.entering(Phase.PREPARING, now))
        resize, step = resize.entering(Phase.ROLLING_OUT, now), step.wanting(None)
    if resize.phase is Phase.REVERTED and is_patched(controller, resize):
        resize, step = resize.entering(Phase.ROLLING_OUT, now), step.wanting(None)
    elif resize.phase is not Phase.REVERTED and not is_patched(controller, resize):
        variable = resize.ceiling or controller.workload.replicas
        if resize.source == resize.to and controller.count == variable:
            # Only the variable was Ballast's doing, and it has not been undone.
            return step.at(None)
        resize = resize.entering(Phase.REVERTED, now, inputs.generation)
    if resize.phase is Phase.ROLLING_OUT:
        return _await_rollout(scene, step.at(resize), resize, controller)
    if resize.phase is Phase.REVERTED:
        return _back_off(scene, step.at(resize).wanting(None), resize, controller)
    return step


def _landed(inputs: Inputs, resize: Resize, controller: Controller, refused: bool) -> bool:
    if is_patched(controller, resize) or inputs.snapshot.resized_at == resize.since:
        return True
    # Patched and reverted while Ballast was down, or the fight would never be seen.
    return not refused and patched_object(controller).generation >= resize.generation + 2


def _back_off(scene: Scene, step: ResizeStep, resize: Resize, controller: Controller) -> ResizeStep:
    until, about = resize.since + BACK_OFF_SECONDS, patched_object(controller).ref
    if resize.generation != scene.inputs.generation or scene.inputs.now >= until:
        return step.at(None)
    step = step.finding(wake_at(until))
    as_wished = scene.topology.ceiling == (scene.inputs.spec.scaling.ceiling or 0)
    if not scene.sizing.wanted and as_wished and is_at_rest(scene, controller):
        return step
    fields = f"spec.replicas and {REPLICAS_VARIABLE}"
    cause = (
        f"the resize to {counted(resize.to, 'shard')} was reverted, most likely by Helm or "
        f"Git. Set {resize.to} there, or have Argo CD leave "
        f"{'spec.controller.sharding' if controller.resource else fields} alone with "
        "ignoreDifferences and RespectIgnoreDifferences=true"
    )
    if resize.ceiling and controller.count != resize.ceiling:
        cause = (
            f"{REPLICAS_VARIABLE} was reset from the ceiling, {resize.ceiling}, most likely by "
            "Helm or Git. docs/guides/scaling.md has a recipe for each that keeps it"
        )
    message = (
        f"{cause}. Ballast backs off until {timestamp(until)}, or until the ShardPolicy changes."
    )
    step = step.finding(problem(Cause.RESIZE_REVERTED, about, message))
    return step.saying(Resizing.REVERTED, f"{about}: {message}")


def _await_rollout(
    scene: Scene, step: ResizeStep, resize: Resize, controller: Controller
) -> ResizeStep:
    inputs, topology, workload = scene.inputs, scene.topology, controller.workload
    shards = counted(resize.to, "shard")
    there = topology.count == resize.to and all(each.ready for each in scene.shards.each)
    if there and not topology.rollout.active:
        resized = notice("Resized", described(resize, "Resized", "Set"))
        return step.at(resize.entering(Phase.DONE, inputs.now)).finding(resized)
    asked = scene.sizing.asked
    if asked and only_sheds_unready_pods(scene, controller, asked, resize.ceiling or asked):
        return step.at(None)
    births = (member.pod.created_at for member in controller.pods)
    progress_at = max(resize.since, topology.rollout.since, *births)
    if inputs.now < (stuck_at := progress_at + inputs.spec.moves.rollout_wait_seconds):
        message = f"Waiting for every pod to know {shards}."
        message = (
            f"Waiting for {counted(resize.to, 'ready pod')}."
            if topology.agreed and resize.ceiling
            else message
        )
        return step.finding(wake_at(stuck_at)).saying(Resizing.ROLLING_OUT, message)
    passed_on = workload.replicas == resize.to
    cause = "its pods do not become ready" if passed_on else "argocd-operator has not changed it"
    message = (
        f"the rollout to {shards} is stuck, and no other resize starts. Find out why {cause}, or "
        "set the old count again."
    )
    step = step.finding(problem(Cause.RESIZE_STUCK, workload.ref, message))
    return step.saying(Resizing.ROLLOUT_STUCK, f"{workload.ref}: {message}")


def advance_resize(
    assessment: Assessment, application_plan: ApplicationPlan, sizing: Sizing
) -> ResizeStep:
    inputs, topology, shards = assessment.inputs, assessment.topology, assessment.shards
    clusters, handovers, targets = assessment.clusters, assessment.handovers, assessment.targets
    obstacle = ceiling_obstacle(inputs, clusters)
    scene = Scene(
        inputs, topology, shards, clusters, handovers, targets, application_plan, sizing, obstacle
    )
    previous, controller = inputs.previous, inputs.snapshot.controller
    told = explain_ceiling(inputs, topology, obstacle)
    step = ResizeStep(
        sizing.recommended, previous.pending_resize, previous.resize, None, None, False, told
    )
    auto = inputs.spec.scaling.mode is ScalingMode.AUTO
    if not auto or not inputs.spec.writes:
        step = _back_out(inputs, step).wanting(None)
        step = step if step.resize and step.resize.draining else step.at(None)
        paused = step.saying(Resizing.PAUSED, "Observe mode and suspend stop any resize.")
        return paused if auto else _outside_auto(scene, step)
    if controller is None:
        return _blocked(scene, step, "there is no controller workload to scale")
    if controller.workload.owner and controller.resource is None:
        # Nothing tells how far a resize has come.
        return _blocked(scene, step, resize_checks.workload_obstacle(controller))
    step = after_the_patch(scene, step, controller)
    return step if step.condition else _before_the_patch(scene, step, controller)


def _outside_auto(scene: Scene, step: ResizeStep) -> ResizeStep:
    if not scene.sizing.asked or not scene.sizing.wanted:
        return step
    message = (
        f"spec.scaling.shards asks for {scene.inputs.spec.scaling.shards}, and nothing happens, "
        "since spec.scaling.mode is not Auto. Set that, or remove the field."
    )
    ignored = problem(Cause.SCALE_IGNORED, scene.inputs.policy, message, advice=True)
    return step.finding(ignored).saying(Resizing.NOT_AUTO, message)


def _rolling(scene: Scene, controller: Controller, wish: Resize) -> bool:
    if only_sheds_unready_pods(scene, controller, wish.to, wish.variable):
        return False
    # argocd-operator may have yet to pass a count on.
    return scene.topology.rollout.active or not is_at_rest(scene, controller)


def _back_out(inputs: Inputs, step: ResizeStep) -> ResizeStep:
    resize = step.resize
    if resize is None or not resize.draining:
        return step
    if inputs.now < (until := in_flight_until(inputs, resize)):
        return step.finding(wake_at(until))
    if resize.phase in BEFORE_PATCH:
        message = f"{described(resize, 'The resize', 'Setting')} is called off"
        step = step.finding(notice("ResizeCancelled", message))
    return step.at(None).replanning()


def _blocked(scene: Scene, step: ResizeStep, cause: str) -> ResizeStep:
    inputs, sizing = scene.inputs, scene.sizing
    message = f"Ballast only recommends {counted(sizing.recommended, 'shard')}: {cause}."
    if sizing.asked:
        wish = (
            f"resize to {counted(sizing.asked, 'shard')}"
            if sizing.wanted
            else "change the controller"
        )
        message = f"Ballast cannot {wish}: {cause}."
    blocked = problem(Cause.RESIZE_BLOCKED, inputs.policy, message, advice=not sizing.wanted)
    return _back_out(inputs, step).finding(blocked).saying(Resizing.BLOCKED, message)


def _obstacle(scene: Scene, wish: Resize, controller: Controller) -> str:
    restarts, held = restarts_pods(controller, wish), bool(scene.topology.ceiling)
    if cause := resize_checks.workload_obstacle(controller, held, restarts or not wish.ceiling):
        return cause
    if wish.source == wish.to and not restarts:
        return ""
    if scene.ceiling_obstacle and (restarts or controller.resource):
        return scene.ceiling_obstacle
    if scene.sizing.asked and wish.to < min(wish.source, scene.sizing.least):
        least = counted(scene.sizing.least, "shard")
        return f"the clusters' memory takes {least}. Raise the pods' limit first"
    return resize_checks.cluster_obstacle(
        scene.inputs, scene.shards, scene.clusters, scene.targets, wish, restarts
    )


def _right_size(scene: Scene, step: ResizeStep) -> ResizeStep:
    inputs, count = scene.inputs, scene.topology.desired
    asked, shards = inputs.spec.scaling.shards, counted(count, "shard")
    if scene.sizing.lost:
        message = (
            f"spec.scaling.shards was lost with an earlier ShardPolicy, so Ballast keeps {shards}. "
            f"Run `kubectl scale shardpolicy/{inputs.policy.name} --replicas={count}`. Remove the "
            "field after that to follow the recommendation."
        )
    elif asked is None:
        return step.saying(
            Resizing.RIGHT_SIZE, f"The load gives no clear reason to leave {shards}."
        )
    elif asked == scene.sizing.asked:
        return step.saying(Resizing.RIGHT_SIZE, f"spec.scaling.shards asks for {asked}.")
    else:
        message = f"spec.scaling.shards asks for {asked}, and its limits allow {shards}."
    unheeded = problem(Cause.SCALE_IGNORED, inputs.policy, message, advice=True)
    return step.finding(unheeded).saying(Resizing.RIGHT_SIZE, message)


def _before_the_patch(scene: Scene, step: ResizeStep, controller: Controller) -> ResizeStep:
    inputs, current, resize = scene.inputs, scene.topology.desired, step.resize
    pending = next_pending(inputs, scene.sizing, current, step.pending, resize)
    step, ceiling = step.wanting(pending), inputs.spec.scaling.ceiling or 0
    # With no change of the count, it only takes the variable to the ceiling or back.
    staying = Resize(current, current, Phase.PREPARING, inputs.now, ceiling=ceiling)
    wish = replace(staying, to=pending.shards) if pending else staying
    if cause := _obstacle(scene, wish, controller):
        return _blocked(scene, step, cause)
    due = pending.since + window(pending.grow, inputs.spec.scaling) if pending else math.inf
    if pending and not scene.sizing.urgent and inputs.now < due:
        step, wish = step.finding(wake_at(due)), staying
        if not restarts_pods(controller, wish) or _obstacle(scene, wish, controller):
            message = (
                f"Resizes to {pending.shards} at {timestamp(due)} if the need holds until then."
            )
            return _back_out(inputs, step).saying(Resizing.STABILIZING, message)
    elif not pending and not restarts_pods(controller, wish):
        return _right_size(scene, _back_out(inputs, step))

    under_way = resize and resize.phase in (*BEFORE_PATCH, Phase.PATCHING)
    if resize and under_way and resize.entering(wish.phase, wish.since) == wish:
        return _patch_when_safe(scene, step, resize, controller)
    if _rolling(scene, controller, wish) or inputs.now < in_flight_until(inputs, resize):
        message = "Another rollout must end first."
        return _back_out(inputs, step).saying(Resizing.ROLLOUT_IN_PROGRESS, message)
    message = described(wish, "Resizing", "Setting")
    step = step.at(wish).replanning().finding(notice("Resizing", message))
    return step.saying(Resizing.PREPARING, f"{message}.")


def _patch_when_safe(
    scene: Scene, step: ResizeStep, resize: Resize, controller: Controller
) -> ResizeStep:
    inputs, patched, shards = scene.inputs, patched_object(controller), counted(resize.to, "shard")
    step = step.saying(Resizing.PATCHING, f"Asking for {shards}.")
    if refusal := inputs.snapshot.resize_refusal:
        message = f"the resize failed ({refusal.message}), and is tried again."
        if refusal.definite:
            message += " Check any admission policy, and that Ballast may patch it."
        step = step.finding(problem(Cause.RESIZE_REFUSED, patched.ref, message))
        step = step.saying(Resizing.REFUSED, f"{patched.ref}: {message}")
        if inputs.now < refusal.due(inputs.now):
            return step.finding(wake_at(refusal.retry_at))
    if _rolling(scene, controller, resize):
        return step.saying(Resizing.PREPARING, f"Before {shards}: another rollout must end.")
    if first := resize_checks.unfinished(
        inputs, scene.shards, scene.clusters, scene.handovers, scene.application_plan, resize.to
    ):
        return step.saying(Resizing.PREPARING, f"Before {shards}: {first}.")
    syncing = [each.cluster.server for each in scene.clusters if each.cluster.tally.busy]
    if syncing and resize.phase is not Phase.PATCHING and restarts_pods(controller, resize):
        if resize.phase is Phase.PREPARING:
            resize = resize.entering(Phase.WAITING_FOR_SYNCS, inputs.now)
        if inputs.now < (limit := resize.since + inputs.spec.moves.sync_wait_seconds):
            message = f"Waiting for running syncs, until {timestamp(limit)} at most."
            step = step.at(resize).finding(wake_at(limit) + watch(*syncing))
            return step.saying(Resizing.WAITING_FOR_SYNCS, message)
    step = step.at(resize.entering(Phase.PATCHING, inputs.now, patched.generation))
    return replace(step, scale=Scale(controller, resize.to, resize.ceiling))
