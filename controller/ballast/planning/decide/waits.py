"""Why a write may not be sent yet, the budget aside."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from ballast.model.findings import NOTHING, Findings, problem, wake_at, watch
from ballast.model.placement import Reason
from ballast.model.policy import Mode
from ballast.model.problems import Cause
from ballast.model.report import Wait, Waiting
from ballast.model.snapshot import Cluster
from ballast.model.words import timestamp
from ballast.planning.decide.clusters.assess import Assessed
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.shards.health import Shard
from ballast.planning.decide.targets import cooldown_ends

REBALANCING = (Reason.OVERLOAD, Reason.FILL)


class Delay(Struct, frozen=True):
    waiting: Waiting
    findings: Findings


class Climate(Struct, frozen=True):
    """What holds for every move of one decision."""

    frozen: bool
    rolling: bool
    measured: bool
    count_since: float
    departure_at: float


def delay(reason: Wait, message: str, findings: Findings = NOTHING) -> Delay:
    return Delay(Waiting(reason, message), findings)


def delay_of_any_write(inputs: Inputs, server: str) -> Delay | None:
    refusal = inputs.snapshot.refusals.get(server)
    if inputs.spec.mode is Mode.OBSERVE:
        return delay(Wait.OBSERVE, "the policy is in Observe mode")
    if inputs.spec.suspend:
        return delay(Wait.SUSPENDED, "the policy is suspended")
    if refusal and inputs.now < refusal.retry_at:
        message = "the API server refused the last patch"
        return delay(Wait.REFUSED, message, wake_at(refusal.retry_at))
    return None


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
    inputs: Inputs, climate: Climate, assessed: Assessed, reason: Reason, to: Shard
) -> Delay | None:
    """A running sync is asked about last, by `delay_for_sync`."""
    if climate.frozen:
        return delay(Wait.FROZEN, "half or more of the shards look critical")
    if climate.rolling:
        return delay(Wait.ROLLOUT, "the application controller is rolling out")
    if not to.ready:
        return delay(Wait.TARGET_UNREADY, f"shard {to.number} is not ready")
    if to.draining and reason is Reason.OPT_OUT:
        return delay(Wait.TARGET_UNREADY, f"Argo CD would put it on drained shard {to.number}")
    if reason in (Reason.SHARD_CRITICAL, Reason.PIN):
        return None
    changed_at = max(climate.count_since, to.record.returned_at)
    if reason in REBALANCING:
        changed_at = max(changed_at, climate.departure_at)
    settled_at = changed_at + inputs.spec.moves.settle_seconds
    if changed_at and reason is not Reason.DRAIN and inputs.now < settled_at:
        message = f"the fleet settles until {timestamp(settled_at)}"
        return delay(Wait.SETTLING, message, wake_at(settled_at))
    if not climate.measured and reason in REBALANCING:
        return delay(Wait.NO_DATA, "a signal of spec.load has no data")
    if inputs.now < (cool_at := cooldown_ends(inputs, assessed)):
        return delay(Wait.COOLDOWN, f"it may move again at {timestamp(cool_at)}", wake_at(cool_at))
    return None


def minds_syncs(assessed: Assessed, reason: Reason) -> bool:
    """Nothing works on a sync whose shard is dead."""
    return assessed.cluster.tally.busy > 0 and reason is not Reason.SHARD_CRITICAL


def delay_for_sync(inputs: Inputs, server: str, since: float) -> Delay | None:
    limit = since + inputs.spec.moves.sync_wait_seconds
    if inputs.now >= limit:
        return None
    message = f"a sync is running; waits until {timestamp(limit)}"
    return delay(Wait.SYNCING, message, wake_at(limit) + watch(server))
