"""The gates that a write must pass before it is sent, and the budget for moves.

A gate is a function that returns a Delay while the write must wait, and None once it may go. Gates
are chained with `or`, so the first one that is shut gives the reason that the user sees. Each
`delay_for_` gate checks one thing, and most serve both clusters (pacing.py) and the Applications of
shared clusters (applications.py). `why_write_waits` and `why_move_waits` are a cluster's chains.
"""

from collections.abc import Collection

from msgspec import Struct

from ballast.decide.assessment import Assessment
from ballast.decide.clusters import AssessedCluster
from ballast.decide.health import Shard
from ballast.decide.inputs import Inputs
from ballast.decide.targets import cooldown_ends
from ballast.model.decision import NOTHING, Findings, wake_at, watch
from ballast.model.messages import counted, timestamp
from ballast.model.placement import Reason
from ballast.model.policy import Approval, Mode
from ballast.model.report import Wait, Waiting
from ballast.model.snapshot import Refusal
from ballast.model.state import Change, PodSymptom


class Delay(Struct, frozen=True):
    """Why a write waits."""

    waiting: Waiting
    # When to decide again, and which clusters to watch, so that the end of the wait is noticed.
    findings: Findings


def delay(reason: Wait, message: str, findings: Findings = NOTHING) -> Delay:
    """Return a Delay. It needs no findings if its end will wake the loop anyway."""
    return Delay(Waiting(reason, message), findings)


# How many writes may go

# One decision writes at most this many clusters, and as many Applications. Its writes are then
# soon done, and the next decision is made from a fresh view.
BATCH_SIZE = 100
BATCH_IS_FULL = delay(Wait.RATE_LIMIT, "other writes go first")

# The longest time from a decision until its last patch lands. It covers the save of the state, the
# rest of the batch, and the request itself.
LANDING_SECONDS = 30


def counts_against_budget(inputs: Inputs, moved_at: float) -> bool:
    """Return whether a move that was made at this time still counts against the budget."""
    return inputs.now < moved_at + inputs.spec.moves.interval_seconds


class Allowance:
    """What is left of a budget of `limit` moves in any interval. Callers take theirs off `left`.

    `spent` has the time and the number of the moves that are in the window, and `noun` says what
    is moved.
    """

    def __init__(
        self, inputs: Inputs, limit: int, noun: str, spent: Collection[tuple[float, int]]
    ) -> None:
        interval = inputs.spec.moves.interval_seconds
        self.left = limit - sum(count for _, count in spent)
        grows_at = min((at for at, _ in spent), default=inputs.now) + interval
        message = f"the budget is {counted(limit, noun)} in {interval} s"
        # The Delay of a move for which too little is left.
        self.used_up = delay(Wait.BUDGET, message, wake_at(grows_at))


# Gates for clusters and Applications alike


def delay_for_policy(inputs: Inputs) -> Delay | None:
    """Return a Delay while the policy allows no writes."""
    if inputs.spec.mode is Mode.OBSERVE:
        return delay(Wait.OBSERVE, "the policy is in Observe mode")
    return delay(Wait.SUSPENDED, "the policy is suspended") if inputs.spec.suspend else None


def delay_for_refusal(
    inputs: Inputs, refusal: Refusal | None, not_before: float = 0
) -> Delay | None:
    """Return a Delay until a patch that failed may be sent again."""
    if refusal and inputs.now < (retry_at := max(refusal.due(inputs.now), not_before)):
        return delay(Wait.REFUSED, "the API server refused the last patch", wake_at(retry_at))
    return None


def delay_for_pod(to: Shard) -> Delay | None:
    """Return a Delay while the shard's pod is not ready. Writes of every kind wait for that."""
    return None if to.ready else delay(Wait.TARGET_UNREADY, f"shard {to.number} is not ready")


def delay_for_fleet(
    assessment: Assessment, despite_freeze: bool = False, despite_rollout: bool = False
) -> Delay | None:
    """Return a Delay while moves are frozen, or the controller is rolling out."""
    if assessment.shards.frozen and not despite_freeze:
        return delay(Wait.FROZEN, "half or more of the shards look critical")
    if assessment.topology.rollout.advancing and not despite_rollout:
        return delay(Wait.ROLLOUT, "the application controller is rolling out")
    return None


def delay_for_settling(
    assessment: Assessment, to: Shard, departure_at: float = 0, name_the_time: bool = True
) -> Delay | None:
    """Return a Delay for a while after the shard count changed, or the shard `to` came back.

    If `departure_at` is the time at which a cluster left the fleet, that is waited out too.
    """
    changed_at = max(assessment.topology.count_since, to.record.returned_at, departure_at)
    settled_at = changed_at + assessment.inputs.spec.moves.settle_seconds
    if not changed_at or assessment.inputs.now >= settled_at:
        return None
    until = f" until {timestamp(settled_at)}" if name_the_time else ""
    return delay(Wait.SETTLING, f"the fleet settles{until}", wake_at(settled_at))


# Gates for clusters

# A move with no answer holds a place in the budget. After this many failures, it is not sent again
# until it has lost that place, so that other moves get a turn.
_ATTEMPTS_BEFORE_GIVING_WAY = 3


def why_write_waits(inputs: Inputs, assessed: AssessedCluster) -> Delay | None:
    """Return why nothing at all may be written to the cluster's Secrets yet, if that is so."""
    refusal = inputs.snapshot.refusals.get(assessed.cluster.server)
    intent = assessed.record.intent
    not_before = 0.0
    if refusal and refusal.attempts >= _ATTEMPTS_BEFORE_GIVING_WAY and intent and intent.paced:
        not_before = intent.at + LANDING_SECONDS + inputs.spec.moves.interval_seconds
    if wait := delay_for_policy(inputs) or delay_for_refusal(inputs, refusal, not_before):
        return wait
    if assessed.required_write is Change.RECORD and inputs.snapshot.claims_pending:
        return delay(Wait.NO_DATA, "the pods are being asked which of them runs it")
    return None


def delay_for_review(assessment: Assessment, assessed: AssessedCluster) -> Delay | None:
    """Return a Delay for a move of a gated plan, until that is approved and a window is open."""
    review, plan, server = assessment.review, assessment.review.plan, assessed.cluster.server
    if assessment.inputs.snapshot.crd_in_doubt and assessment.targets.reasons[server].only_balances:
        return delay(Wait.NO_DATA, "an outdated CRD could hide an approval or a window")
    if server in assessment.targets.gated:
        if assessment.inputs.spec.rebalance.approval is Approval.MANUAL:
            if plan is None or server not in plan.moves:
                return delay(Wait.APPROVAL, "it is in no plan yet, and needs an approved one")
            if not plan.approved:
                return delay(Wait.APPROVAL, f"`ballast approve {plan.id}` lets it move")
    else:
        # A drain for a planned resize waits for a window too.
        drained = assessment.targets.reasons[server] is Reason.DRAIN
        asked_for = assessed.baseline in assessment.shards.drains.by_people
        if asked_for or not (drained and plan and plan.shards):
            return None
    if review.is_open or server in review.finishing:
        return None
    return delay(Wait.WINDOW, review.next_opening)


def why_move_waits(
    assessment: Assessment, assessed: AssessedCluster, departure_at: float
) -> Delay | None:
    """Return why the cluster may not move to its target yet, apart from syncs and the budget.

    `departure_at` is when a cluster last left the fleet.
    """
    shards, targets = assessment.shards, assessment.targets
    server = assessed.cluster.server
    reason = targets.reasons[server]
    to = shards.each[targets.placement.shards[server]]
    if lack := targets.stranded.get(server):
        return delay(Wait.ROOM, f"shard {to.number} lacks {lack:,} MiB for it")
    drained_by_people = reason is Reason.DRAIN and assessed.baseline in shards.drains.by_people
    asked_for = reason is Reason.PIN or drained_by_people
    # The target's pod cannot start until this move has relieved the killed one.
    awaits_this = to.blocked and reason is Reason.OUT_OF_MEMORY
    # A rollout stops at a pod that keeps being killed, so it is no use to wait for its end.
    rescue = reason in (Reason.OUT_OF_MEMORY, Reason.SHARD_CRITICAL) and targets.question.killed
    wait = delay_for_fleet(assessment, despite_freeze=asked_for, despite_rollout=bool(rescue))
    if wait := wait or (None if awaits_this else delay_for_pod(to)):
        return wait
    if is_pressing(assessment, assessed):
        return None

    if (trials := assessment.kills.trials) and reason.rebalances:
        until = wake_at(max(trials.values()))
        return delay(Wait.SETTLING, "clusters of a killed pod are on trial", until)
    if to.record.symptom is PodSymptom.CRASHED and to.number != assessed.applied:
        return delay(Wait.TARGET_UNREADY, f"shard {to.number} has lately crashed")
    settling = delay_for_settling(assessment, to, departure_at if reason.rebalances else 0)
    if settling and reason is not Reason.DRAIN:
        return settling
    if not assessment.loads.measured and reason.rebalances:
        return delay(Wait.NO_DATA, "a signal of spec.load has no data")
    if assessment.memory.measuring and (reason.rebalances or reason is Reason.SPREAD):
        return delay(Wait.NO_DATA, "the pods' memory is being measured")
    if (due_at := assessment.lasting.due_at) and reason.only_balances:
        return delay(Wait.SETTLING, f"it moves if the imbalance lasts until {timestamp(due_at)}")
    # Someone waits for a drain, and the other moves of its plan may be what makes room for it.
    cool_at = 0 if Reason.DRAIN in targets.kinds else cooldown_ends(assessment.inputs, assessed)
    if assessment.inputs.now < cool_at:
        return delay(Wait.COOLDOWN, f"it may move again at {timestamp(cool_at)}", wake_at(cool_at))
    return None


def is_pressing(assessment: Assessment, assessed: AssessedCluster) -> bool:
    """Return whether the cluster moves for a pin, or off a pod that is dead or out of memory."""
    reason = assessment.targets.reasons[assessed.cluster.server]
    return reason in (Reason.PIN, Reason.OUT_OF_MEMORY) or on_dead_shard(assessment, assessed)


def on_dead_shard(assessment: Assessment, assessed: AssessedCluster) -> bool:
    """Return whether the cluster is known to be on a dead shard, where not even its syncs run."""
    if assessed.applied is None or assessed.owner.guessed:
        return False
    shard = assessment.shards.each[assessed.applied]
    return shard.down or (shard.killed and not shard.ready)


def delay_for_trial(assessment: Assessment, to: int, taken: bool) -> Delay | None:
    """Return a Delay while the shard has a cluster on trial, so that a kill points to just one.

    `taken` says that this decision is about to send it one.
    """
    if (ends_at := assessment.kills.trials.get(to)) is None and not taken:
        return None
    message = f"another cluster is on trial on shard {to}"
    return delay(Wait.SETTLING, message, wake_at(ends_at) if ends_at else NOTHING)


def delay_for_sync(inputs: Inputs, server: str, since: float, can_wait: bool) -> Delay | None:
    """Return a Delay for a cluster that is syncing, unless its move is due and has waited enough.

    A move that `can_wait` never interrupts a sync.
    """
    limit = since + inputs.spec.moves.sync_wait_seconds
    findings = watch(server) + (wake_at(limit) if inputs.now < limit else NOTHING)
    if can_wait:
        return delay(Wait.SYNCING, "a sync is running", findings)
    if inputs.now >= limit:
        return None
    return delay(Wait.SYNCING, f"a sync is running; waits until {timestamp(limit)}", findings)
