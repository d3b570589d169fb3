"""Finds the best single move or swap between two shards. improve.py strings such steps together."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from ballast.placement.assignment import SPARE_CAPACITY, Assignment, Measure, Step
from ballast.placement.cost import Costs, Trade, fare, shifts_of

# What one step must gain for each share of bulk that it moves. A reluctant cluster counts twice.
STEP_PRICE = 0.05
_RELUCTANCE = 2
# No step counts as moving less than this part of a share, so that free ones rank by their gain.
_LEAST_FARE = 0.005
# A step is looked for with this many other shards, and among about this many clusters of each.
PARTNERS = 8
_SAMPLE = 12
# While at least this many more clusters of the same size must move, the next best of a sample is
# moved too, without weighing the sample again.
_MANY_MORE = 8

ROUNDING = 1e-9

# A giver, a taker, and the giver's clusters that are allowed there, as a list for each kind.
_Offer = tuple[int, int, list[list[int]]]


class _Choice(NamedTuple):
    """A trade between two shards, and how good it is."""

    score: float
    trade: Trade
    giver: int
    taker: int


class Stepper:
    """Takes steps under one cost. None takes a shard past its target in any of `kept`."""

    def __init__(self, assignment: Assignment, costs: Costs, kept: Sequence[Measure]) -> None:
        self._assignment = assignment
        self._costs = costs
        # Each is a measure and, by shard, a total that no step may exceed. Some shards have none.
        self._ceilings: list[tuple[Measure, Mapping[int, float]]] = [(m, m.target) for m in kept]
        if lowered := {shard: part for shard, part in assignment.intake.items() if part < 1}:
            self._ceilings += [
                (each, {shard: each.bound[shard] * part for shard, part in lowered.items()})
                for each in costs.measures
            ]
        # How many trades have been weighed.
        self.effort = 0

    def play(self, steps: Iterable[Step]) -> None:
        """Make these moves, and keep the costs up to date."""
        start = self._assignment.mark()
        for step in steps:
            self._assignment.move(*step)
        self._costs.update(self._assignment.touched(start))

    def rewind(self, start: int) -> list[Step]:
        """Take back the moves since the mark, keep the costs up to date, and return the moves."""
        touched = self._assignment.touched(start)
        steps = self._assignment.rewind(start)
        self._costs.update(touched)
        return steps

    def step(
        self,
        pairs: Iterable[tuple[int, int]],
        surplus: Callable[[int], float],
        frozen: int | None = None,
    ) -> tuple[int, int] | None:
        """Make the best step from a giver to a taker. Return those two, or None if no step gains.

        `surplus` gives the bulk that a giver can do without. Swaps are tried only if the best move
        takes its taker over a target.
        """
        offers = ((*pair, out) for pair in pairs if (out := self.leavers(*pair)))
        if not (first := next(offers, None)):
            return None
        if self._move_plainly(first, surplus(first[0]), frozen):
            return first[:2]
        open_offers = [first, *islice(offers, PARTNERS - 1)]
        best: _Choice | None = None
        for swapping in (False, True):
            for giver, taker, out in open_offers:
                trades = self._trades(out, giver, taker, surplus(giver), swapping)
                found = next(self._ranked(trades, giver, taker, frozen), None)
                if found and (not best or found.score > best.score):
                    best = found
            if best and not swapping and self.fits(best.trade[0], best.taker):
                break
        if not best:
            return None
        _, (index, back), giver, taker = best
        self.play([(index, taker)] if back is None else [(index, taker), (back, giver)])
        return giver, taker

    def _move_plainly(self, offer: _Offer, surplus: float, frozen: int | None) -> bool:
        """Make the obvious move, if there is one, and return whether there was.

        A move is obvious if it leaves the taker under its targets, and its cluster is at least half
        as large as the surplus or the giver's heaviest. Most moves in a large fleet are like that.
        """
        (giver, taker, out), bulk = offer, self._assignment.bulk
        least = min(surplus, max([bulk[each[-1]] for each in out])) / 2
        most = min(surplus, -self._costs.beyond(taker))
        near = (index for each in out for index in self._near(each, most, _SAMPLE // 3, 0))
        moves: list[Trade] = [(index, None) for index in near if bulk[index] >= least]
        start, least_score = self._assignment.mark(), 0.0
        for score, (index, _), _, _ in self._ranked(moves, giver, taker, frozen):
            if score < least_score or not self.fits(index, taker):
                break
            self._assignment.move(index, taker)
            most -= bulk[index]
            if most < _MANY_MORE * bulk[index]:
                break
            least_score = least_score or score / _RELUCTANCE
        if touched := self._assignment.touched(start):
            self._costs.update(touched)
        return bool(touched)

    def fits(self, index: int, shard: int) -> bool:
        """Return whether the shard would stay under all its targets with this cluster."""
        return all(m.total[shard] + m.sizes[index] <= m.target[shard] for m in self._costs.measures)

    def leavers(self, giver: int, taker: int) -> list[list[int]]:
        """Return the giver's clusters that are allowed on the taker, as a list for each kind."""
        assignment = self._assignment
        both_full = assignment.room(taker) < 0 and assignment.room(giver) < 0
        if giver == taker or taker not in assignment.intake or both_full:
            return []
        return [
            clusters
            for (_, allowed), clusters in assignment.movable[giver].items()
            if clusters and (allowed is None or taker in allowed)
        ]

    def _trades(
        self, out: Iterable[Sequence[int]], giver: int, taker: int, ideal: float, swapping: bool
    ) -> list[Trade]:
        """Return a sample of the moves, or of the swaps, that shift about the `ideal` bulk."""
        leaving = self._sample(out, ideal)
        if not swapping:
            return [(index, None) for index in leaving]
        bulk, back = self._assignment.bulk, self.leavers(taker, giver)
        return [(i, other) for i in leaving for other in self._sample(back, bulk[i] - ideal)]

    def _sample(self, kinds: Iterable[Sequence[int]], bulk: float) -> list[int]:
        """Sample each kind: all of a short list, or else its ends and those near `bulk`."""
        sample, side = set[int](), _SAMPLE // 3
        for each in kinds:
            few = len(each) <= _SAMPLE
            sample.update(
                each if few else (each[0], *self._near(each, bulk, side, side), *each[1 - side :])
            )
        return sorted(sample)

    def _near(self, clusters: Sequence[int], bulk: float, below: int, above: int) -> Sequence[int]:
        """Return so many of these sorted clusters from either side of this bulk."""
        at = bisect_right(clusters, bulk, key=self._assignment.bulk.__getitem__)
        return clusters[max(0, at - below) : at + above]

    def _ranked(
        self, trades: Sequence[Trade], giver: int, taker: int, frozen: int | None
    ) -> Iterator[_Choice]:
        """Yield the allowed trades that are worth their price, the best first.

        The score is the gain squared, divided by the bulk that moves. By the gain alone, two giants
        would swap for a slight advantage. By the gain for each share, only the smallest would move.
        """
        self.effort += len(trades)
        scored = []
        for trade, gain in zip(trades, self._costs.gains(trades, giver, taker), strict=True):
            if gain > ROUNDING and (frozen is None or frozen not in trade):
                moved = self._fare(trade[0], giver, taker) + self._fare(trade[1], taker, giver)
                if gain > STEP_PRICE * moved:
                    scored.append((gain * gain / max(moved, _LEAST_FARE), trade))
        for score, trade in sorted(scored, key=lambda each: (-each[0], each[1][0])):
            if self.may(trade, giver, taker):
                yield _Choice(score, trade, giver, taker)

    def _fare(self, index: int | None, source: int, to: int) -> float:
        if index is None:
            return 0
        reluctant = self._assignment.items[index].reluctant
        return fare(self._assignment, index, source, to) * (_RELUCTANCE if reluctant else 1)

    def may(self, trade: Trade, giver: int, taker: int) -> bool:
        """Return whether the rules, the pods' capacities and the ceilings allow the trade."""
        assignment, (index, back) = self._assignment, trade
        items, mib = assignment.items, assignment.mib
        if back is None:
            allowed = taker in assignment.intake and assignment.rules_allow(index, taker)
        else:
            # Two members of one group may trade places even where neither could move alone.
            allowed = items[index].group == items[back].group or (
                assignment.rules_allow(index, taker) and assignment.rules_allow(back, giver)
            )
            # One of the two moves first, so one of the pods must hold both for a while.
            allowed &= assignment.holds(taker, mib[index]) or assignment.holds(giver, mib[back])
        for measure, most in self._ceilings:
            (extra,) = shifts_of(measure.sizes, [trade])
            shard = taker if extra > 0 else giver
            if extra and measure.total[shard] + abs(extra) > most.get(shard, math.inf):
                return False
        (extra,) = shifts_of(mib, [trade])
        return allowed and assignment.holds(
            taker if extra > 0 else giver, abs(extra), SPARE_CAPACITY
        )
