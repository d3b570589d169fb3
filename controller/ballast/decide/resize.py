"""Changes the number of shards, in the one order that leaves every cluster with one owner.

Why a resize is dangerous
-------------------------
The shard count is two numbers: the StatefulSet's replicas, and the variable
ARGOCD_CONTROLLER_REPLICAS. Each pod reads the variable once, when it starts, and from then on
works out alone which clusters are its own:

- A cluster whose Secret names a shard below the count belongs to that shard.
- A cluster whose Secret names a higher shard belongs to shard 0.
- A cluster whose Secret names none is spread by Argo CD's algorithm, which depends on the count.

A change of the variable restarts the pods one by one, so for a while old and new pods go by
different counts. Take a resize from 3 shards to 4. A cluster without a shard may hash to 1 among
three and to 2 among four. If pod 2 has restarted and pod 1 has not, both run the cluster, and both
may sync it. If it hashes the other way round, neither does, and the cluster is an orphan. A cluster
that is given shard 3 too early has two owners as well: the new pod 3, and the old pod 0.

The safe order
--------------
All pods agree on a cluster whose Secret names a shard below both counts. So every cluster must be
such a cluster from before the first pod restarts until after the last one has.

    Up:    record each cluster's shard -> patch -> wait for the rollout -> fill the new shards
    Down:  record, and drain the departing shards -> confirm each handover -> patch -> wait

The patch sets the replicas and the variable in one request. Under argocd-operator it goes to the
ArgoCD resource, and argocd-operator passes the count on to the StatefulSet.

This module moves no cluster itself. The other stages record shards anyway, `health.py` drains the
shards that a stored resize is to remove, and `topology.py` keeps new shards out of use until every
pod knows them. This module holds the patch back until their work is done, which `resize_checks.py`
judges. `sizing.py` says which count to go to.

The ceiling
-----------
With spec.scaling.ceiling, the variable is held at a high number and only the replicas change. The
pods then never disagree, and a resize restarts none of them. The price is that Argo CD may hash a
cluster without a shard to a pod that does not exist, so every cluster must have its shard recorded
for as long as the ceiling holds. Taking the variable to the ceiling, or back, restarts the pods. It
runs through the same phases, as a resize from a count to the same count.

Why each phase is saved before it is acted on
---------------------------------------------
The operator may crash at any moment, and a request that got no answer may still land. So a decision
only returns the next phase. The loop saves that with the state, and only then sends the patch that
came with it. Whoever decides next finds `Patching` in the state, knows that the count may be about
to change, and keeps the departing shards empty. Had the patch gone first, a successor could refill
a shard whose pod is about to be removed.

A saved phase says what may have happened, and never that it has. So each decision compares the
phase with the workload. That is also how Ballast sees that Helm or Git has put the old count back.
It then backs off for a day, since a fight over the count would restart the pods again and again.

The phases
----------
    (no resize) -> Preparing -> [WaitingForSyncs] -> Patching -> RollingOut -> Done
                                                                      |          |
                                                                      +----------+--> Reverted

    Preparing        Shards are being recorded, and the departing ones drained.
    WaitingForSyncs  The patch would be safe, but would restart pods that are running syncs.
    Patching         The patch may have been sent, and has not been seen to land.
    RollingOut       The patch has landed. Some pod is not ready with the new count yet.
    Done             The resize is over. It is remembered so that a later revert is noticed.
    Reverted         Someone has undone the patch, and Ballast backs off.

The picture has only the main path. TRANSITIONS has every transition, and nothing else chooses a
phase: the code below works out which `Event` has happened, and `_Resizer._fire` looks it up. One
decision may fire several events.
"""

import math
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide import resize_checks
from ballast.decide.applications import ApplicationPlan
from ballast.decide.assessment import Assessment
from ballast.decide.resize_checks import restarts_pods
from ballast.decide.review import new_plan, with_approval, withdraw
from ballast.decide.sizing import Sizing, next_pending, stabilization_seconds, within_limits
from ballast.model.decision import Findings, Scale, notice, problem, wake_at, watch
from ballast.model.messages import counted, timestamp
from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.objects import ArgoResource, Workload
from ballast.model.policy import Approval, ScalingMode
from ballast.model.problems import Cause
from ballast.model.report import Condition, Resizing, condition
from ballast.model.snapshot import Controller
from ballast.model.state import PendingResize, Phase, PlanRecord, Resize, Withdrawal


class Event(Enum):
    # A new resize is due, and nothing stands in its way. It replaces one with another goal.
    DUE = auto()
    # All is prepared, but the patch would interrupt running syncs.
    SYNCS_RUNNING = auto()
    # The patch goes out with this decision, for the first time or again.
    SAFE_TO_PATCH = auto()
    # The patch was refused, or has been unanswered for so long that it can no longer land.
    PATCH_FAILED = auto()
    PATCH_LANDED = auto()
    # Every pod knows the new count, and is ready.
    ROLLED_OUT = auto()
    # The patched object no longer asks for what the patch set.
    PATCH_UNDONE = auto()
    # Someone changed the replicas after a patch that changed only the variable. That is no revert.
    SCALED_BY_HAND = auto()
    # spec.scaling.shards asks to give up the new pods of a scale-up, which are not all ready.
    GIVEN_UP = auto()
    # After a revert, someone has set what the patch had set.
    PATCH_REDONE = auto()
    # A day has passed since the revert, or the policy has changed.
    BACK_OFF_OVER = auto()
    # The resize is no longer wanted, allowed or safe, and no patch of it can still land.
    CALLED_OFF = auto()
    # Ballast may no longer resize, so a change of the count by others is no revert.
    AUTO_OFF = auto()


# From a phase and an event to the next phase. None stands for no resize. A pair that is not here
# cannot happen, and looking it up raises KeyError.
# fmt: off
TRANSITIONS: dict[tuple[Phase | None, Event], Phase | None] = {
    (None,                    Event.DUE):            Phase.PREPARING,

    (Phase.PREPARING,         Event.SYNCS_RUNNING):  Phase.WAITING_FOR_SYNCS,
    (Phase.PREPARING,         Event.SAFE_TO_PATCH):  Phase.PATCHING,
    (Phase.PREPARING,         Event.DUE):            Phase.PREPARING,
    (Phase.PREPARING,         Event.CALLED_OFF):     None,

    (Phase.WAITING_FOR_SYNCS, Event.SAFE_TO_PATCH):  Phase.PATCHING,
    (Phase.WAITING_FOR_SYNCS, Event.DUE):            Phase.PREPARING,
    (Phase.WAITING_FOR_SYNCS, Event.CALLED_OFF):     None,

    (Phase.PATCHING,          Event.PATCH_LANDED):   Phase.ROLLING_OUT,
    (Phase.PATCHING,          Event.PATCH_FAILED):   Phase.PREPARING,
    (Phase.PATCHING,          Event.SAFE_TO_PATCH):  Phase.PATCHING,
    (Phase.PATCHING,          Event.CALLED_OFF):     None,

    (Phase.ROLLING_OUT,       Event.ROLLED_OUT):     Phase.DONE,
    (Phase.ROLLING_OUT,       Event.PATCH_UNDONE):   Phase.REVERTED,
    (Phase.ROLLING_OUT,       Event.SCALED_BY_HAND): None,
    (Phase.ROLLING_OUT,       Event.GIVEN_UP):       None,
    (Phase.ROLLING_OUT,       Event.CALLED_OFF):     None,

    (Phase.DONE,              Event.DUE):            Phase.PREPARING,
    (Phase.DONE,              Event.PATCH_UNDONE):   Phase.REVERTED,
    (Phase.DONE,              Event.SCALED_BY_HAND): None,
    (Phase.DONE,              Event.AUTO_OFF):       None,

    (Phase.REVERTED,          Event.PATCH_REDONE):   Phase.ROLLING_OUT,
    (Phase.REVERTED,          Event.BACK_OFF_OVER):  None,
    (Phase.REVERTED,          Event.AUTO_OFF):       None,
}
# fmt: on

_BEFORE_PATCH = (Phase.PREPARING, Phase.WAITING_FOR_SYNCS)
# A patch with no answer may land until the API server's own request timeout.
_IN_FLIGHT_SECONDS = 60
_BACK_OFF_SECONDS = 24 * 3600


class ResizeStep(Struct, frozen=True):
    """What one decision does about the shard count."""

    # These two are saved: a need that is stabilizing, and the present or last resize.
    pending: PendingResize | None
    resize: Resize | None
    # The plan to save: that of a resize to the recommendation, or else the review's own.
    plan: PlanRecord | None
    withdrawn: Withdrawal | None
    # None unless the policy asks for Auto, or for a count.
    condition: Condition | None
    # The patch to send, once the state is saved.
    scale: Scale | None
    # A drain for the resize starts or ends, so the targets must be worked out again.
    plan_is_stale: bool
    findings: Findings


def advance_resize(
    assessment: Assessment, applications: ApplicationPlan, sizing: Sizing
) -> ResizeStep:
    """Take the stored resize as far as it can go now, or start one if `sizing` calls for it."""
    resizer = _Resizer(assessment, applications, sizing)
    resizing = resizer.advance()
    withdrawn = resizer.note_withdrawal(resizing)
    if resizing and (caution := resize_checks.manifest_caution(assessment)):
        resizer.findings += Findings((caution,))
        if resizing.status or resizing.reason == Resizing.STABILIZING:
            resizing = replace(resizing, message=f"{resizing.message} {caution}")
    return ResizeStep(
        pending=resizer.pending,
        resize=resizer.resize,
        plan=resizer.plan,
        withdrawn=withdrawn,
        condition=resizing,
        scale=resizer.scale,
        plan_is_stale=resizer.plan_is_stale,
        findings=resizer.findings,
    )


class _Resizer:
    """Runs the state machine for one decision, and collects the parts of its ResizeStep.

    A method that returns a Condition has ended the step, and the Condition says where the resize
    stands. A `goal` is the patch that a resize works towards.
    """

    def __init__(self, assessment: Assessment, applications: ApplicationPlan, sizing: Sizing):
        self._assessment = assessment
        self._applications = applications
        self._sizing = sizing
        self._inputs = assessment.inputs
        self._topology = assessment.topology
        self.pending = assessment.inputs.previous.pending_resize
        self.resize = assessment.inputs.previous.resize
        # A resize's plan lapses unless this decision finds that it is still wanted.
        plan = assessment.review.plan
        self.plan = None if plan and plan.shards else plan
        self.scale: Scale | None = None
        self.plan_is_stale = False
        self.findings = resize_checks.explain_ceiling(assessment)

    def _fire(self, event: Event, generation: int = 0, goal: Scale | None = None) -> None:
        """Enter the phase that TRANSITIONS gives for the event. A `goal` makes it a new resize.

        `generation` is kept with the phase: the patched object's in Patching, and the policy's in
        Reverted. Each of the two later asks whether its object has changed since.
        """
        phase = TRANSITIONS[self.resize.phase if self.resize else None, event]
        now, count = self._inputs.now, self._topology.desired
        if phase is None:
            self.resize = None
        elif goal:
            plan = self.plan.id if self.plan and self.plan.shards == goal.shards else ""
            self.resize = Resize(count, goal.shards, phase, now, ceiling=goal.ceiling, plan=plan)
        else:
            assert self.resize
            self.resize = replace(self.resize, phase=phase, since=now, generation=generation)

    def advance(self) -> Condition | None:
        """Fire the events that have happened, and return the condition `Resizing`."""
        spec, controller = self._inputs.spec, self._inputs.snapshot.controller
        if spec.scaling.mode is not ScalingMode.AUTO or not spec.writes:
            return self._switched_off()
        if controller is None:
            return self._blocked("there is no controller workload to scale")
        if controller.workload.owner and controller.resource is None:
            # Without the ArgoCD resource, nothing tells how far a resize has come.
            cause = resize_checks.workload_obstacle(controller, held=False, sets_variable=True)
            return self._blocked(cause)
        return self._follow_last_patch(controller) or self._pursue_goal(controller)

    def note_withdrawal(self, resizing: Condition | None) -> Withdrawal | None:
        """Return the last withdrawal, which is a new one if this step has ended a stored plan."""
        review, stored = self._assessment.review, self._inputs.previous.plan
        standing = (self.plan and self.plan.id, self.resize and self.resize.plan)
        if not (stored and review.plan and stored.id == review.plan.id) or stored.id in standing:
            return review.withdrawn
        cause = "a resize takes its place"
        if stored.shards:
            state = f" ({resizing.reason})" if resizing else ""
            cause = f"the resize to {counted(stored.shards, 'shard')} is no longer due{state}"
        withdrawn, told = withdraw(stored, cause)
        self.findings += told
        return withdrawn

    # Before the patch

    def _pursue_goal(self, controller: Controller) -> Condition:
        """Work out what the controller should become, and start, continue or call off a resize."""
        assessment, sizing, now = self._assessment, self._sizing, self._inputs.now
        scaling = self._inputs.spec.scaling
        pending = self.pending = next_pending(assessment, sizing, self.pending, self.resize)
        # Even if the count stays, the variable may have to go to the ceiling or back.
        same_count = Scale(controller, self._topology.desired, scaling.ceiling or 0)
        goal = replace(same_count, shards=pending.shards) if pending else same_count
        if pending and sizing.urgent and not sizing.asked and self._inputs.spec.rebalance.gated:
            # The limits ask only for the nearest count within them. Any more needs a plan.
            goal = replace(goal, shards=within_limits(self._topology.desired, scaling))
        if cause := resize_checks.find_obstacle(assessment, sizing, goal):
            return self._blocked(cause)
        if not pending and not restarts_pods(goal):
            self._call_off()
            return self._right_size()
        if pending and not sizing.urgent:
            shards, wait = self._recommended_count(pending)
            goal = replace(goal, shards=shards)
            if wait:
                # The new count must wait, but a change of the variable alone need not.
                goal = same_count
                if not restarts_pods(goal) or resize_checks.find_obstacle(assessment, sizing, goal):
                    self._call_off()
                    return wait

        resize, wanted = self.resize, (self._topology.desired, goal.shards, goal.ceiling)
        if resize and resize.draining and (resize.source, resize.to, resize.ceiling) == wanted:
            return self._patch_when_safe(resize, goal)
        if self._another_rollout_runs(goal) or now < self._in_flight_until():
            self._call_off()
            return condition(Resizing.ROLLOUT_IN_PROGRESS, "Another rollout must end first.")
        self._fire(Event.DUE, goal=goal)
        self.plan_is_stale = True
        message = self._describe("Resizing", "Setting")
        self.findings += notice("Resizing", message)
        return condition(Resizing.PREPARING, f"{message}.")

    def _recommended_count(self, pending: PendingResize) -> tuple[int, Condition | None]:
        """Return the count to go to for a recommendation, and why a resize must wait, if it must.

        In a gated fleet the count is a plan's, which stands for as long as it is a step towards the
        recommendation. It takes the place of a plan of moves, unless that is approved or begun.
        """
        inputs, review = self._inputs, self._assessment.review
        due = pending.since + stabilization_seconds(pending.grow, inputs.spec.scaling)
        if inputs.now < due:
            self.findings += wake_at(due)
            message = (
                f"Resizes to {pending.shards} at {timestamp(due)} if the need holds until then."
            )
            return pending.shards, condition(Resizing.STABILIZING, message)
        if not inputs.spec.rebalance.gated:
            return pending.shards, None
        if self.plan and self.plan.committed:
            message = f"A resize to {pending.shards} is proposed once plan {self.plan.id} is over."
            return pending.shards, condition(Resizing.STABILIZING, message)

        plan, count = review.plan, self._topology.desired
        low, high = sorted((count, pending.shards))
        if not (plan and low <= plan.shards <= high and plan.shards != count):
            plan = with_approval(inputs, new_plan(inputs.now, {}, pending.shards))
        self.plan = plan
        if inputs.spec.rebalance.approval is Approval.MANUAL and not plan.approved:
            message = f"`ballast approve {plan.id}` resizes to {counted(plan.shards, 'shard')}."
            return plan.shards, condition(Resizing.AWAITING_APPROVAL, message)
        begun = self.resize and self.resize.draining and self.resize.plan == plan.id
        return plan.shards, None if begun else self._window_wait()

    def _window_wait(self) -> Condition | None:
        """Return the condition of a resize that has a plan, while no window is open."""
        review = self._assessment.review
        if review.is_open or not (self.plan and self.plan.shards):
            return None
        message = f"Before {counted(self.plan.shards, 'shard')}: {review.next_opening}."
        return condition(Resizing.AWAITING_WINDOW, message)

    def _patch_when_safe(self, resize: Resize, goal: Scale) -> Condition:
        """Send the patch of the resize that is under way, or say what the patch waits for."""
        inputs, now = self._inputs, self._inputs.now
        patched, shards = _patched_object(goal.controller), counted(resize.to, "shard")
        patching = condition(Resizing.PATCHING, f"Asking for {shards}.")
        if refusal := inputs.snapshot.resize_refusal:
            message = f"the resize failed ({refusal.message}), and is tried again."
            if refusal.definite:
                message += " Check any admission policy, and that Ballast may patch it."
            self.findings += problem(Cause.RESIZE_REFUSED, patched.ref, message)
            patching = condition(Resizing.REFUSED, f"{patched.ref}: {message}")
            if now < refusal.due(now):
                self.findings += wake_at(refusal.retry_at)
                return patching
        if self._another_rollout_runs(goal):
            return condition(Resizing.PREPARING, f"Before {shards}: another rollout must end.")
        if unmet := resize_checks.unmet_precondition(self._assessment, self._applications, goal):
            return condition(Resizing.PREPARING, f"Before {shards}: {unmet}.")
        if resize.phase in _BEFORE_PATCH and (wait := self._window_wait()):
            return wait

        busy = [c.cluster.server for c in self._assessment.clusters if c.cluster.tally.busy]
        if busy and resize.phase in _BEFORE_PATCH and restarts_pods(goal):
            waiting_since = resize.since
            if resize.phase is Phase.PREPARING:
                self._fire(Event.SYNCS_RUNNING)
                waiting_since = now
            if now < (limit := waiting_since + inputs.spec.moves.sync_wait_seconds):
                self.findings += wake_at(limit) + watch(*busy)
                message = f"Waiting for running syncs, until {timestamp(limit)} at most."
                return condition(Resizing.WAITING_FOR_SYNCS, message)
        self._fire(Event.SAFE_TO_PATCH, patched.generation)
        self.scale = goal
        return patching

    # After the patch

    def _follow_last_patch(self, controller: Controller) -> Condition | None:
        """Compare the last patch with what the controller asks for now.

        Return None unless there is a rollout to wait for, or a revert to back off from.
        """
        resize = self.resize
        if resize is None or resize.phase in _BEFORE_PATCH:
            return None
        in_effect = _requested(controller) == (resize.to, resize.variable)
        if resize.phase is Phase.PATCHING and not self._settle_patch(resize, controller, in_effect):
            return None
        if resize.phase is Phase.REVERTED:
            self.pending = None
            if in_effect:
                self._fire(Event.PATCH_REDONE)
        elif not in_effect:
            variable_is_right = controller.count == (resize.ceiling or controller.workload.replicas)
            if resize.source == resize.to and variable_is_right:
                self._fire(Event.SCALED_BY_HAND)
            else:
                self._fire(Event.PATCH_UNDONE, self._inputs.generation)
                self.pending = None

        if self.resize and self.resize.phase is Phase.ROLLING_OUT:
            return self._await_rollout(self.resize, controller)
        if self.resize and self.resize.phase is Phase.REVERTED:
            return self._back_off(self.resize, controller)
        return None

    def _settle_patch(self, resize: Resize, controller: Controller, in_effect: bool) -> bool:
        """Fire the patch's outcome if that is known yet, and return whether it has landed."""
        snapshot = self._inputs.snapshot
        refused = snapshot.resize_refusal is not None and snapshot.resize_refusal.definite
        accepted = snapshot.resized_at == resize.since
        # Two changes mean that it was patched and reverted while Ballast was down. To take that
        # for a failed patch would hide the revert, and Ballast would patch again.
        changed_twice = _patched_object(controller).generation >= resize.generation + 2
        if in_effect or accepted or (changed_twice and not refused):
            self._fire(Event.PATCH_LANDED)
            self.pending = None
            return True
        if not refused and self._inputs.now < (until := self._in_flight_until()):
            self.findings += wake_at(until)
        else:
            self._fire(Event.PATCH_FAILED)
        return False

    def _await_rollout(self, resize: Resize, controller: Controller) -> Condition | None:
        """Say what the rollout waits for, or end the resize and return None."""
        inputs, topology, workload = self._inputs, self._topology, controller.workload
        all_ready = all(shard.ready for shard in self._assessment.shards.each)
        if topology.count == resize.to and all_ready and not topology.rollout.active:
            self.findings += notice("Resized", self._describe("Resized", "Set"))
            self._fire(Event.ROLLED_OUT)
            return None
        asked = self._sizing.asked
        if asked and self._undoes_scale_up(Scale(controller, asked, resize.ceiling)):
            self._fire(Event.GIVEN_UP)
            return None

        shards = counted(resize.to, "shard")
        pods_created_at = (member.pod.created_at for member in controller.pods)
        progress_at = max(resize.since, topology.rollout.since, *pods_created_at)
        if inputs.now < (stuck_at := progress_at + inputs.spec.moves.rollout_wait_seconds):
            self.findings += wake_at(stuck_at)
            awaited = f"every pod to know {shards}"
            if topology.agreed and resize.ceiling:
                awaited = counted(resize.to, "ready pod")
            return condition(Resizing.ROLLING_OUT, f"Waiting for {awaited}.")
        passed_on = workload.replicas == resize.to
        why = "its pods do not become ready" if passed_on else "argocd-operator has not changed it"
        message = (
            f"the rollout to {shards} is stuck, and no other resize starts. Find out why {why}, or "
            "set the old count again."
        )
        self.findings += problem(Cause.RESIZE_STUCK, workload.ref, message)
        return condition(Resizing.ROLLOUT_STUCK, f"{workload.ref}: {message}")

    def _back_off(self, resize: Resize, controller: Controller) -> Condition | None:
        """Report the revert. Return None once the back-off is over, or while it stops nothing."""
        inputs, until = self._inputs, resize.since + _BACK_OFF_SECONDS
        if resize.generation != inputs.generation or inputs.now >= until:
            self._fire(Event.BACK_OFF_OVER)
            return None
        self.findings += wake_at(until)
        ceiling_is_right = self._topology.ceiling == (inputs.spec.scaling.ceiling or 0)
        if not self._sizing.wanted and ceiling_is_right and self._is_at_rest(controller):
            return None
        if resize.ceiling and controller.count != resize.ceiling:
            cause = (
                f"{REPLICAS_VARIABLE} was reset from the ceiling, {resize.ceiling}, most likely by "
                "Helm or Git. docs/guides/scaling.md has a recipe for each that keeps it"
            )
        else:
            fields = f"spec.replicas and {REPLICAS_VARIABLE}"
            cause = (
                f"the resize to {counted(resize.to, 'shard')} was reverted, most likely by Helm or "
                f"Git. Set {resize.to} there, or have Argo CD leave "
                f"{'spec.controller.sharding' if controller.resource else fields} alone with "
                "ignoreDifferences and RespectIgnoreDifferences=true"
            )
        message = (
            f"{cause}. Ballast backs off until {timestamp(until)}, or until the ShardPolicy "
            "changes."
        )
        about = _patched_object(controller).ref
        self.findings += problem(Cause.RESIZE_REVERTED, about, message)
        return condition(Resizing.REVERTED, f"{about}: {message}")

    # When there is to be no resize

    def _call_off(self) -> None:
        """End the resize that is under way, if any, as soon as its patch can no longer land."""
        if self.resize is None or not self.resize.draining:
            return
        if self._inputs.now < (until := self._in_flight_until()):
            self.findings += wake_at(until)
            return
        if self.resize.phase in _BEFORE_PATCH:
            message = f"{self._describe('The resize', 'Setting')} is called off"
            self.findings += notice("ResizeCancelled", message)
        self._fire(Event.CALLED_OFF)
        self.plan_is_stale = True

    def _switched_off(self) -> Condition | None:
        """Drop any resize, since the mode is not Auto or Ballast may write nothing."""
        scaling = self._inputs.spec.scaling
        self.pending = None
        self._call_off()
        if self.resize and not self.resize.draining:
            self._fire(Event.AUTO_OFF)
        if scaling.mode is ScalingMode.AUTO:
            return condition(Resizing.PAUSED, "Observe mode and suspend stop any resize.")
        if not self._sizing.asked or not self._sizing.wanted:
            return None
        message = (
            f"spec.scaling.shards asks for {scaling.shards}, and nothing happens, since "
            "spec.scaling.mode is not Auto. Set that, or remove the field."
        )
        self.findings += problem(Cause.SCALE_IGNORED, self._inputs.policy, message, advice=True)
        return condition(Resizing.NOT_AUTO, message)

    def _blocked(self, cause: str) -> Condition:
        """Call off any resize and report the cause, as mere advice while no resize is needed."""
        sizing, policy = self._sizing, self._inputs.policy
        if not sizing.asked:
            message = f"Ballast only recommends {counted(sizing.recommended, 'shard')}: {cause}."
        elif sizing.wanted:
            message = f"Ballast cannot resize to {counted(sizing.asked, 'shard')}: {cause}."
        else:
            message = f"Ballast cannot change the controller: {cause}."
        self._call_off()
        self.findings += problem(Cause.RESIZE_BLOCKED, policy, message, advice=not sizing.wanted)
        return condition(Resizing.BLOCKED, message)

    def _right_size(self) -> Condition:
        """Say why the count stays, with advice if spec.scaling.shards is not being followed."""
        policy, count = self._inputs.policy, self._topology.desired
        asked, shards = self._inputs.spec.scaling.shards, counted(count, "shard")
        if self._sizing.lost:
            message = (
                "spec.scaling.shards was lost with an earlier ShardPolicy, so Ballast keeps "
                f"{shards}. Run `kubectl scale shardpolicy/{policy.name} --replicas={count}`. "
                "Remove the field after that to follow the recommendation."
            )
        elif asked is None:
            message = f"The load gives no clear reason to leave {shards}."
            return condition(Resizing.RIGHT_SIZE, message)
        elif asked == self._sizing.asked:
            return condition(Resizing.RIGHT_SIZE, f"spec.scaling.shards asks for {asked}.")
        else:
            message = f"spec.scaling.shards asks for {asked}, and its limits allow {shards}."
        self.findings += problem(Cause.SCALE_IGNORED, policy, message, advice=True)
        return condition(Resizing.RIGHT_SIZE, message)

    # Questions, which change nothing

    def _in_flight_until(self) -> float:
        """Return until when the last patch may still change the count, or 0 if there is none.

        The departing shards must stay empty for that long, whatever else has changed.
        """
        resize, controller = self.resize, self._inputs.snapshot.controller
        if resize is None or resize.phase not in (Phase.PATCHING, Phase.ROLLING_OUT):
            return 0
        if resize.phase is Phase.ROLLING_OUT and controller and controller.workload.owner:
            # argocd-operator may pass the count on at any time.
            revoked = controller.resource and controller.resource.shards != resize.to
            if controller.workload.replicas == resize.source and not revoked:
                return math.inf
        return resize.since + _IN_FLIGHT_SECONDS

    def _is_at_rest(self, controller: Controller) -> bool:
        """Return whether the patched object asks for the present count, with the right variable."""
        count = self._topology.desired
        return _requested(controller) == (count, self._topology.ceiling or count)

    def _undoes_scale_up(self, goal: Scale) -> bool:
        """Return whether the goal undoes an unfinished scale-up, and restarts no pod that stays."""
        ready = {member.shard: member.count for member in goal.controller.pods if member.pod.ready}
        return (
            self._is_at_rest(goal.controller)
            and all(ready.get(shard) == goal.variable for shard in range(goal.shards))
            and any(shard not in ready for shard in range(goal.shards, self._topology.desired))
        )

    def _another_rollout_runs(self, goal: Scale) -> bool:
        """Return whether a rollout must end before the goal may be pursued.

        A count that argocd-operator has yet to pass on is one. A scale-up that the goal undoes is
        not, since it may never end.
        """
        rolling = self._topology.rollout.active or not self._is_at_rest(goal.controller)
        return rolling and not self._undoes_scale_up(goal)

    def _describe(self, resizing: str, setting: str) -> str:
        """Describe the resize, after `setting` if only the variable changes, or else `resizing`."""
        assert self.resize
        if self.resize.source == self.resize.to:
            return f"{setting} {REPLICAS_VARIABLE} to {self.resize.variable}"
        return f"{resizing} from {self.resize.source} to {counted(self.resize.to, 'shard')}"


def _patched_object(controller: Controller) -> ArgoResource | Workload:
    return controller.resource or controller.workload


def _requested(controller: Controller) -> tuple[int, int | None]:
    """Return the replicas and the variable that the patched object asks for."""
    if controller.resource:
        return controller.resource.shards, controller.resource.shards
    return controller.workload.replicas, controller.count
