"""Why a write may not be sent yet, the budget aside."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from ballast.decide.clusters import AssessedCluster
from ballast.decide.health import Shard, Shards
from ballast.decide.inputs import Inputs
from ballast.decide.targets import cooldown_ends
from ballast.model.decision import NOTHING, Findings, Landed, problem, wake_at, watch
from ballast.model.messages import timestamp
from ballast.model.placement import Reason
from ballast.model.policy import Mode
from ballast.model.problems import Cause
from ballast.model.report import Wait, Waiting
from ballast.model.snapshot import Cluster
from ballast.model.state import Change, Health, Intent, PodSymptom

# The longest from a decision until its last patch lands: the save, the batch, the request.
LANDING_SECONDS = 30

# After so many failures, a move that holds a place in the budget gives way to the others.
PERSISTENT_ATTEMPTS = 3
# Keeps one decision's writes short, so that the next is made from a fresh view.
BATCH = 100


class Budget(Struct, frozen=True):
    """The part that is stored."""

    # When moves landed.
    moves: tuple[float, ...]
    # When the next batch of present shards may be recorded.
    next_record_at: float


class Allowance(Struct, frozen=True):
    left: int
    # A request with no answer may yet land, so it holds its place. Sending it again is free.
    unanswered: frozenset[str]
    # When the oldest place is given back.
    grows_at: float


def charged(inputs: Inputs, landed: Iterable[Landed]) -> tuple[float, ...]:
    return (*inputs.previous.moves, *(inputs.now for each in landed if each.intent.paced))


def in_window(inputs: Inputs, moves: Iterable[float]) -> tuple[float, ...]:
    return tuple(at for at in moves if inputs.now < at + inputs.spec.moves.interval_seconds)


def held_until(inputs: Inputs, intent: Intent) -> float:
    return intent.at + LANDING_SECONDS + inputs.spec.moves.interval_seconds


def allowance(inputs: Inputs, moves: Iterable[float], intents: Mapping[str, Intent]) -> Allowance:
    policy = inputs.spec.moves
    unanswered = {
        server: intent.at + LANDING_SECONDS
        for server, intent in intents.items()
        if intent.paced and inputs.now < held_until(inputs, intent)
    }
    spent = [*in_window(inputs, moves), *unanswered.values()]
    grows_at = min(spent, default=inputs.now) + policy.interval_seconds
    return Allowance(policy.max_per_interval - len(spent), frozenset(unanswered), grows_at)


class Delay(Struct, frozen=True):
    waiting: Waiting
    findings: Findings


class MoveGates(Struct, frozen=True):
    """What holds for every move of one decision."""

    shards: Shards
    rolling: bool
    measured: bool
    measuring_memory: bool
    count_since: float
    departure_at: float


def delay(reason: Wait, message: str, findings: Findings = NOTHING) -> Delay:
    return Delay(Waiting(reason, message), findings)


FROZEN = delay(Wait.FROZEN, "half or more of the shards look critical")
ROLLOUT = delay(Wait.ROLLOUT, "the application controller is rolling out")
BATCH_IS_FULL = delay(Wait.RATE_LIMIT, "other writes go first")


def refused_until(retry_at: float) -> Delay:
    return delay(Wait.REFUSED, "the API server refused the last patch", wake_at(retry_at))


def delay_by_policy(inputs: Inputs) -> Delay | None:
    if inputs.spec.mode is Mode.OBSERVE:
        return delay(Wait.OBSERVE, "the policy is in Observe mode")
    return delay(Wait.SUSPENDED, "the policy is suspended") if inputs.spec.suspend else None


def delay_of_any_write(inputs: Inputs, assessed: AssessedCluster) -> Delay | None:
    refusal, intent = inputs.snapshot.refusals.get(assessed.cluster.server), assessed.record.intent
    if stopped := delay_by_policy(inputs):
        return stopped
    if refusal:
        retry_at = refusal.due(inputs.now)
        if refusal.attempts >= PERSISTENT_ATTEMPTS and intent and intent.paced:
            retry_at = max(retry_at, held_until(inputs, intent))
        if inputs.now < retry_at:
            return refused_until(retry_at)
    if assessed.required_write is Change.RECORD and inputs.snapshot.claims_pending:
        return delay(Wait.NO_DATA, "the pods are being asked which of them runs it")
    return None


def delay_for_pod(to: Shard) -> Delay | None:
    """No write of any kind names a shard that cannot run the cluster."""
    return None if to.ready else delay(Wait.TARGET_UNREADY, f"shard {to.number} is not ready")


def explain_refusals(inputs: Inputs, wanting: Iterable[Cluster]) -> Iterator[Findings]:
    """One problem for each cause, however many clusters it stops."""
    by_cause = defaultdict(list)
    for cluster in wanting if inputs.spec.writes else ():
        if refusal := inputs.snapshot.refusals.get(cluster.server):
            by_cause[refusal.message, refusal.definite].append(cluster)
    for (answer, definite), clusters in by_cause.items():
        how, remedy = "failed", "Check any admission webhook."
        if definite:
            how = "was refused"
            remedy = (
                "Check any admission policy, and Ballast's right to patch Secrets: the chart "
                "grants it only with policy.spec.mode=Apply."
            )
        message = f"patch {how} ({answer}), and is retried. {remedy}"
        yield Findings(remarks=tuple((cluster.server, f"its {message}") for cluster in clusters))
        if len(clusters) == 1:
            yield problem(Cause.WRITE_REFUSED, clusters[0].ref, f"its {message}")
        else:
            yield problem(Cause.WRITE_REFUSED, inputs.policy, f"more than one Secret's {message}")


def delay_of_move(
    inputs: Inputs, gates: MoveGates, assessed: AssessedCluster, reason: Reason, to: Shard
) -> Delay | None:
    """A running sync is asked about last, by `delay_for_sync`."""
    by_people = reason is Reason.PIN or (
        reason is Reason.DRAIN and assessed.baseline in gates.shards.drains.by_people
    )
    if gates.shards.frozen and not by_people:
        return FROZEN
    if gates.rolling:
        return ROLLOUT
    if not to.ready or reason is Reason.PIN or is_stranded(assessed, gates.shards):
        return delay_for_pod(to)
    if reason is Reason.OUT_OF_MEMORY:
        return None
    if to.record.symptom is PodSymptom.CRASHED and to.number != assessed.applied:
        return delay(Wait.TARGET_UNREADY, f"shard {to.number} has lately crashed")
    changed_at = max(gates.count_since, to.record.returned_at)
    if reason.rebalances:
        changed_at = max(changed_at, gates.departure_at)
    settled_at = changed_at + inputs.spec.moves.settle_seconds
    if changed_at and reason is not Reason.DRAIN and inputs.now < settled_at:
        message = f"the fleet settles until {timestamp(settled_at)}"
        return delay(Wait.SETTLING, message, wake_at(settled_at))
    if not gates.measured and reason.rebalances:
        return delay(Wait.NO_DATA, "a signal of spec.load has no data")
    if gates.measuring_memory and (reason.rebalances or reason is Reason.SPREAD):
        return delay(Wait.NO_DATA, "the pods' memory is being measured")
    if inputs.now < (cool_at := cooldown_ends(inputs, assessed)):
        return delay(Wait.COOLDOWN, f"it may move again at {timestamp(cool_at)}", wake_at(cool_at))
    return None


def is_stranded(assessed: AssessedCluster, shards: Shards) -> bool:
    """Nothing works on a cluster whose shard is dead, not even on its syncs."""
    shard = None if assessed.owner.guessed else assessed.applied
    if shard is None:
        return False
    there = shards.each[shard]
    return there.record.health is Health.CRITICAL or (there.killed and not there.ready)


def delay_for_sync(inputs: Inputs, server: str, since: float) -> Delay | None:
    limit = since + inputs.spec.moves.sync_wait_seconds
    if inputs.now >= limit:
        return None
    message = f"a sync is running; waits until {timestamp(limit)}"
    return delay(Wait.SYNCING, message, wake_at(limit) + watch(server))
