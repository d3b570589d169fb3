"""After the patch of a resize: did it land, was it reverted, and has its rollout ended."""

from ballast.model.conditions import Resizing
from ballast.model.findings import notice, problem, wake_at
from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.problems import Cause
from ballast.model.snapshot import RESIZE, Controller
from ballast.model.state import Phase, Resize
from ballast.model.words import counted, timestamp
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.scaling.step import (
    BEFORE_PATCH,
    ResizeStep,
    Scene,
    described,
    in_flight_until,
    is_at_rest,
    is_patched,
    only_sheds_unready_pods,
    patched_object,
)

BACK_OFF_SECONDS = 24 * 3600


def after_the_patch(scene: Scene, step: ResizeStep, controller: Controller) -> ResizeStep:
    """It leaves the condition unset where there is no patch to follow any more."""
    inputs, resize, now = scene.inputs, step.resize, scene.inputs.now
    if resize is None or resize.phase in BEFORE_PATCH:
        return step
    if resize.phase is Phase.PATCHING:
        refusal = inputs.snapshot.refusals.get(RESIZE)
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
    if is_patched(controller, resize) or inputs.snapshot.written.get(RESIZE) == resize.since:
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
