"""Improves a placement by local search, under the one cost of cost.py.

Only a shard that is over a bound, or nearly empty, starts a search. The search makes the best move
or swap, again and again. When no such step helps, it forces a large cluster out and lets the
others make way. The result is kept only if it gains enough for the bulk that it moves.

A giant, or pins, can put the busiest shard's floor above the fair shares. The search then runs
twice: first with that floor as every shard's share, since the busiest pod is what sizes them all,
and then with the fair shares, for as much as can be had without raising a peak.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from heapq import nlargest
from itertools import chain

from ballast.model.placement import Reason
from ballast.placement.assignment import SHARE, Assignment, Measure, Step
from ballast.placement.cost import Costs, fare, root
from ballast.placement.steps import PARTNERS, ROUNDING, STEP_PRICE, Stepper

# A whole search must gain at least this, since a smaller gain could vanish with the next reading.
_LEAST_GAIN = 0.03
# It must gain more, the more bulk it moves. A lower peak lets every pod be smaller, so the first
# price is for moving the whole fleet. Any other gain helps only one shard, so the second price is
# for moving one share.
_PEAK_PRICE = 0.25
_SHARE_PRICE = 0.15

# A new shard was added to take load, so it is filled to this part of its share. One that has lost
# its clusters is only taken clear of being nearly empty, and later arrivals fill the rest.
_NEW_SHARD_AIM = 0.86
_TOP_UP_AIM = 0.6

# This many of the largest clusters are forced out in turn.
_FORCED = 4
# A cluster with less than this part of a share is not worth forcing out.
_LARGE = 0.1
# Forcing stops once this many trades have been weighed, which takes about a tenth of a second.
_MOST_EFFORT = 60_000


def improve(assignment: Assignment) -> Iterator[tuple[int, Reason]]:
    """Fill nearly empty shards and relieve overloaded ones. Yield each moved cluster and why."""
    measures, floors = assignment.measures, assignment.floors
    has_peak = any(floor.bound != fair.bound for floor, fair in zip(floors, measures, strict=True))
    peak_price = _PEAK_PRICE / (len(assignment.weight) or 1)
    aims = {
        shard: _aim(assignment, shard)
        for shard in assignment.intake
        if assignment.nearly_empty(shard)
    }
    # Without a peak, filling goes first, since it may leave nothing to relieve.
    if has_peak:
        yield from _Search(assignment, Costs(assignment, floors), peak_price).relieve(force=True)
    if aims:
        costs = Costs(assignment, measures, _NEW_SHARD_AIM)
        yield from _Search(assignment, costs, _SHARE_PRICE, kept=measures).fill(aims)
    price, kept = (_SHARE_PRICE, floors) if has_peak else (peak_price, [])
    yield from _Search(assignment, Costs(assignment, measures), price, kept).relieve(not has_peak)


def _aim(assignment: Assignment, shard: int) -> float:
    """Return the bulk that a nearly empty shard is filled to."""
    new = all(map(assignment.has_moved, assignment.movable_on(shard)))
    return (_NEW_SHARD_AIM if new else _TOP_UP_AIM) * assignment.offered(shard)


class _Search:
    """The search under one cost. No step takes a shard past its target in any of `kept`."""

    def __init__(
        self, assignment: Assignment, costs: Costs, price: float, kept: Sequence[Measure] = ()
    ) -> None:
        self._assignment = assignment
        self._costs = costs
        # What a search must gain for each share of bulk that it moves.
        self._price = price
        self._stepper = Stepper(assignment, costs, kept)

    def fill(self, aims: Mapping[int, float]) -> Iterator[tuple[int, Reason]]:
        """Fill each of these shards from the fullest ones, up to the bulk that it aims at."""
        for shard, aim in aims.items():
            for index, _ in self._if_worthwhile(partial(self._fill, shard, aim)):
                yield index, Reason.FILL

    def _fill(self, shard: int, aim: float) -> None:
        costs, total = self._costs, self._assignment.bulk_total

        def surplus(giver: int) -> float:
            return min(aim - total[shard], costs.beyond(giver, share=True))

        while total[shard] < aim:
            pairs = ((giver, shard) for giver in reversed(costs.emptiest_first))
            if not self._stepper.step(pairs, surplus):
                return

    def relieve(self, force: bool) -> Iterator[tuple[int, Reason]]:
        """Relieve each shard that is over a bound, the fullest first.

        With `force`, large clusters are forced out too. Forcing ends with the first shard that
        stays over its bound, since relieving a less full one can no longer lower the peak.
        """
        costs = self._costs
        for shard in filter(costs.over.__contains__, costs.emptiest_first[::-1]):
            reason = next(m.reason for m in costs.measures if m.total[shard] > m.bound[shard])
            for index, _ in self._if_worthwhile(partial(self._relieve, shard, force)):
                yield index, reason
            force = force and shard not in costs.over

    def _relieve(self, shard: int, force: bool) -> None:
        involved = self._descend({shard, *self._deal(shard)})
        while force and involved & self._costs.over:
            if not (steps := self._if_worthwhile(partial(self._force, involved))):
                return
            involved.update(to for _, to in steps)

    def _deal(self, giver: int) -> set[int]:
        """Deal out the clusters of a shard that has a whole share too much, and return the takers.

        So far from the target any move that fits is right, and weighing each would take too long.
        """
        assignment, costs = self._assignment, self._costs
        start = assignment.mark()
        while (surplus := costs.beyond(giver) - SHARE) > 0:
            mark = assignment.mark()
            for taker in costs.emptiest_first[: len(costs.emptiest_first) // 2 + 1]:
                if not (out := self._stepper.leavers(giver, taker)):
                    continue
                index = max([each[-1] for each in out])
                bulk = assignment.bulk[index]
                if (
                    bulk <= surplus
                    and self._stepper.fits(index, taker)
                    and self._stepper.may((index, None), giver, taker)
                ):
                    assignment.move(index, taker)
                    surplus -= bulk
            if assignment.mark() == mark:
                break
            costs.update(assignment.touched(mark))
        return set(assignment.touched(start))

    def _descend(self, involved: set[int], frozen: int | None = None) -> set[int]:
        """Take steps off the fullest of these shards, until all are at target or one is stuck.

        The `frozen` cluster is never moved. Each shard that a step changes is added to `involved`,
        which is also returned.
        """
        costs = self._costs
        waiting = set(involved)
        while waiting := {shard for shard in waiting if costs.of[shard]}:
            giver = max(waiting, key=costs.fullness.__getitem__)
            takers = filter(partial(costs.has_slope, giver), self._open_to(giver))
            pairs = ((giver, taker) for taker in takers)
            if costs.beyond(giver) > 0 and (
                pair := self._stepper.step(pairs, costs.beyond, frozen)
            ):
                involved.update(pair)
                waiting.update(pair)
            elif giver in costs.over:
                break
            else:
                waiting.remove(giver)
        return involved

    def _open_to(self, giver: int) -> Iterable[int]:
        """Return the shards that any of the giver's clusters is allowed on, the emptiest first."""
        kinds = self._assignment.movable[giver].items()
        sets = [allowed for (_, allowed), clusters in kinds if clusters]
        if None in sets:
            return self._costs.emptiest_first
        allowed = {shard for each in sets for shard in each or ()}
        return (shard for shard in self._costs.emptiest_first if shard in allowed)

    def _force(self, involved: set[int]) -> None:
        """Force each large cluster out in turn, let the others make way, and keep the best."""
        assignment, costs = self._assignment, self._costs
        worst = max(involved, key=costs.fullness.__getitem__)
        near = list(dict.fromkeys([*costs.emptiest_first[:PARTNERS], worst]))
        start, stop = assignment.mark(), self._stepper.effort + _MOST_EFFORT
        best, least = list[Step](), root(costs.of, near)
        for index in dict.fromkeys([*self._largest([worst]), *self._largest(near)]):
            here = assignment.at[index]
            for to in near:
                if self._stepper.effort < stop and self._stepper.may((index, None), here, to):
                    self._stepper.play([(index, to)])
                    self._descend({worst, to}, index)
                    cost = root(costs.of, near) + self._price * self._moved(start)
                    steps = self._stepper.rewind(start)
                    if cost < least:
                        best, least = steps, cost
        self._stepper.play(best)

    def _largest(self, shards: Iterable[int]) -> list[int]:
        """Return the few largest movable clusters on these shards that are worth forcing out."""
        assignment = self._assignment
        tails = (each[-_FORCED:] for shard in shards for each in assignment.movable[shard].values())
        largest = nlargest(_FORCED, chain.from_iterable(tails))
        return [index for index in largest if assignment.bulk[index] >= _LARGE * SHARE]

    def _if_worthwhile(self, search: Callable[[], None]) -> list[Step]:
        """Run a search. Keep and return its moves only if they gain enough and raise no peak."""
        assignment, costs = self._assignment, self._costs
        start, before, was = assignment.mark(), costs.of.copy(), costs.fullness.copy()
        search()
        self._send_home(start)
        if not (touched := assignment.touched(start)):
            return []
        moved = self._moved(start)
        least = _LEAST_GAIN + self._price * moved if moved > 0 else 0
        gain = root(before, touched) - root(costs.of, touched)
        drop = max(was[s][0] for s in touched) - max(costs.fullness[s][0] for s in touched)
        if (
            gain <= ROUNDING
            or max(gain, drop) <= least
            or (drop < 0 and costs.over.intersection(touched))
        ):
            self._stepper.rewind(start)
        return assignment.since(start)

    def _send_home(self, start: int) -> None:
        """Take back each move since the mark that later ones have left with too little gain."""
        assignment, costs = self._assignment, self._costs
        for index in sorted(dict(assignment.since(start)), reverse=True):
            here, home, trade = assignment.at[index], assignment.origin[index], (index, None)
            if (
                home is not None
                and home in assignment.intake
                and all(m.total[home] + m.sizes[index] <= m.bound[home] for m in costs.measures)
                and self._stepper.may(trade, here, home)
                and costs.gains([trade], here, home)[0]
                > STEP_PRICE * fare(assignment, index, here, home)
            ):
                self._stepper.play([(index, home)])

    def _moved(self, start: int) -> float:
        """Return how many more shares of bulk the plan moves than it did at the mark."""
        assignment = self._assignment
        sources = assignment.sources(start).items()
        return sum(fare(assignment, index, was, assignment.at[index]) for index, was in sources)
