"""Holds back a plan that only balances, until its gain has lasted.

A move costs a cache, and much imbalance passes by itself: a busy hour, the daily tide of work, a
cluster that is made for one test. The best guess at how long an imbalance will go on is how long it
has gone on. So each shard that a plan would relieve or fill has a clock, which starts again
whenever a decision finds no such move. The plan may begin once one of the clocks has run for long
enough, and the smaller the gain, the longer that is. Until then the plan is provisional.

Nothing waits for longer than Ballast had watched the fleet before, so what it finds at install is
mended at once, unless the pods have only just started. So is what follows from a change of the
shards or of the bound, or comes with a move that is due anyway. `moves.settleSeconds: 0` turns the
wait off.
"""

from collections.abc import Mapping

from msgspec import Struct

from ballast.decide.argocd import heard
from ballast.decide.calibration import SETTLE_SECONDS
from ballast.decide.inputs import Inputs
from ballast.decide.targets import Targets, layout_of, shard_totals
from ballast.model.decision import NOTHING, Findings, wake_at
from ballast.model.placement import Reason
from ballast.model.state import past

_HOUR = 3600
# A gain of a whole share must have lasted this long, and half of that gain twice as long.
_WAIT_FOR_A_SHARE = 3 * _HOUR
# The least outlasts a busy hour, and the most outlasts any daily cycle.
_LEAST_WAIT = 1.5 * _HOUR
_MOST_WAIT = 24 * _HOUR


class Lasting(Struct, frozen=True):
    """Whether the plan has earned its moves for balance."""

    # Since when Ballast has had the fleet's figures, or 0 if it has yet to get them.
    watched_since: float
    # The clocks: since when each shard has been in want of moves.
    uneven_since: dict[int, float] = {}
    # No move of the plan makes room for one that is due, so none is worth interrupting a sync.
    can_wait: bool = False
    # The plan may still change or go, since figures are missing or its gain has not lasted.
    provisional: bool = False
    # When the plan may begin, if that is still to come.
    due_at: float = 0

    @property
    def findings(self) -> Findings:
        return wake_at(self.due_at) if self.due_at else NOTHING


def judge_lasting(inputs: Inputs, targets: Targets, has_figures: bool) -> Lasting:
    """Return the clocks as they stand after this decision, and whether the plan must wait."""
    now, previous = inputs.now, inputs.previous
    watched_since = past(previous.watched_since, now) or (now if has_figures else 0)
    clocks = previous.uneven_since
    if layout_of(targets.question) != previous.layout:
        # A clock that has run for as long as Ballast has watched leaves nothing to wait for.
        clocks = dict.fromkeys(targets.placement.bound, watched_since)
    can_wait = all(
        why.only_balances or why is Reason.NEW_CLUSTER or server in inputs.snapshot.refusals
        for server, why in targets.reasons.items()
    )
    rebalances = any(why.rebalances for why in targets.kinds)
    if not has_figures:
        return Lasting(watched_since, clocks, can_wait, provisional=rebalances)

    gains = _gains(targets) if rebalances else {}
    clocks = {shard: past(clocks.get(shard, now), now) for shard in gains}
    ends = (since + min(_wait(gains[n]), since - watched_since) for n, since in clocks.items())
    due_at = max(min(ends), _settled_at(inputs, watched_since)) if clocks else now
    if now >= due_at or targets.resumed or not (can_wait and inputs.spec.moves.settle_seconds):
        return Lasting(watched_since, clocks, can_wait)
    return Lasting(watched_since, clocks, can_wait, provisional=True, due_at=due_at)


def _settled_at(inputs: Inputs, watched_since: float) -> float:
    """Return when the pods that Ballast first measured had been up for long enough to read true."""
    read = {shard for shard, scrape in heard(inputs.snapshot).items() if scrape.usage}
    starts = [each.pod.started_at for each in inputs.snapshot.pods if each.shard in read]
    starts = [at for at in starts if at <= watched_since]
    return max(starts) + SETTLE_SECONDS if starts and inputs.spec.memory.enabled else 0


def _wait(gain: float) -> float:
    """Return how long a gain of this part of a share must have lasted."""
    return min(max(_LEAST_WAIT, _WAIT_FOR_A_SHARE / gain), _MOST_WAIT)


def _gains(targets: Targets) -> Mapping[int, float]:
    """Return how much nearer its share the plan brings each shard that it relieves or fills.

    A gain is a part of that share, in the measure where it is largest.
    """
    placement = targets.placement
    filled = {placement.shards[key] for key, why in targets.reasons.items() if why is Reason.FILL}
    gains: dict[int, float] = {}
    for shard, now, after, share, bound in shard_totals(targets):
        if share and (shard in filled or now > bound):
            gain = min(abs(now - share), abs(now - after)) / share
            if gain > gains.get(shard, 0):
                gains[shard] = gain
    return gains
