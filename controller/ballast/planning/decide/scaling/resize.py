"""Carries out a change of the shard count, in the one order that orphans no cluster.

Up: record every cluster's shard, change replicas and the variable together, wait for the rollout.
At a ceiling the variable stays, so no pod restarts.
Down: drain the departing shards and confirm each handover first. Each step is saved before it is
taken and is checked against the cluster afterwards, so a crash resumes or backs out.
"""

import math

from msgspec.structs import replace

from ballast.model.conditions import Resizing
from ballast.model.decision import Scale
from ballast.model.findings import notice, problem, wake_at, watch
from ballast.model.policy import ScalingMode
from ballast.model.problems import Cause
from ballast.model.snapshot import RESIZE, Controller
from ballast.model.state import Phase, Resize
from ballast.model.words import counted, timestamp
from ballast.planning.decide.clusters.assess import Clusters
from ballast.planning.decide.clusters.handover import Handovers
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.scaling import preconditions
from ballast.planning.decide.scaling.ceiling import ceiling_obstacle, explain_ceiling
from ballast.planning.decide.scaling.follow import after_the_patch
from ballast.planning.decide.scaling.recommend import Sizing, next_pending, window
from ballast.planning.decide.scaling.step import (
    BEFORE_PATCH,
    ResizeStep,
    Scene,
    described,
    in_flight_until,
    is_at_rest,
    only_sheds_unready_pods,
    patched_object,
    restarts_pods,
)
from ballast.planning.decide.shards.health import Shards
from ballast.planning.decide.shards.topology import Topology
from ballast.planning.decide.split.units import Units
from ballast.planning.decide.targets import Targets


def advance_resize(
    inputs: Inputs,
    topology: Topology,
    shards: Shards,
    clusters: Clusters,
    handovers: Handovers,
    targets: Targets,
    units: Units,
    sizing: Sizing,
) -> ResizeStep:
    obstacle = ceiling_obstacle(inputs, clusters)
    scene = Scene(inputs, topology, shards, clusters, handovers, targets, units, sizing, obstacle)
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
        return _blocked(scene, step, preconditions.workload_obstacle(controller))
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
    if cause := preconditions.workload_obstacle(controller, held, restarts or not wish.ceiling):
        return cause
    if wish.source == wish.to and not restarts:
        return ""
    if scene.ceiling_obstacle and (restarts or controller.resource):
        return scene.ceiling_obstacle
    if scene.sizing.asked and wish.to < min(wish.source, scene.sizing.least):
        least = counted(scene.sizing.least, "shard")
        return f"the clusters' memory takes {least}. Raise the pods' limit first"
    return preconditions.cluster_obstacle(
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
    if refusal := inputs.snapshot.refusals.get(RESIZE):
        message = f"the resize failed ({refusal.message}), and is tried again."
        if refusal.definite:
            message += " Check any admission policy, and that Ballast may patch it."
        step = step.finding(problem(Cause.RESIZE_REFUSED, patched.ref, message))
        step = step.saying(Resizing.REFUSED, f"{patched.ref}: {message}")
        if inputs.now < refusal.due(inputs.now):
            return step.finding(wake_at(refusal.retry_at))
    if _rolling(scene, controller, resize):
        return step.saying(Resizing.PREPARING, f"Before {shards}: another rollout must end.")
    if first := preconditions.unfinished(
        inputs, scene.shards, scene.clusters, scene.handovers, scene.units, resize.to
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
