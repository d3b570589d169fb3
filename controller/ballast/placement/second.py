"""Brings a shard under its second bound, with moves that take no shard over its first."""

from collections.abc import Iterator, Sequence
from heapq import nlargest, nsmallest

from ballast.placement.assignment import NEARLY_EMPTY, SHED_TARGET, Assignment, Second, Step
from ballast.placement.improve import LEAST_GAIN, PARTNERS

# Of each shard, this many clusters are tried for a move, and for a swap.
SAMPLE = 8
# Moves that end short of the bound must gain this part of what they move, both measures counted.
LEAST_RETURN = 0.1
# So must a cure, since the next reading of the loads could undo a small one.
LEAST_RETURN_OF_CURE = 0.04
# A cluster that moves anyway, or is syncing, counts for this many times its size.
FREE, RELUCTANT = 0.05, 1.5
# A trade gives or takes up to this many clusters for one.
MOST_IN_A_TRADE = 3


def relieve_second(assignment: Assignment) -> None:
    if second := assignment.second:
        over = [shard for shard, bound in second.bound.items() if second.total[shard] > bound]
        for shard in sorted(over, key=second.fullness, reverse=True):
            _Relief(assignment, second, shard).run()


def _net(sizes: Sequence[int], out: Sequence[int], back: Sequence[int]) -> int:
    return sum(sizes[index] for index in out) - sum(sizes[index] for index in back)


class _Relief:
    def __init__(self, assignment: Assignment, second: Second, shard: int) -> None:
        self._assignment, self._second, self._shard = assignment, second, shard
        fair, bound, sizes = second.fair[shard], second.bound[shard], second.sizes
        there = [sizes[index] for index in assignment.movable[shard]]
        # What cannot leave, or is too large for any shard, has slack like a fair share.
        fixed = max([second.total[shard] - sum(there), *there])
        floor = max(fair, fixed if fixed > bound else 0)
        self._limit = max(bound, floor * second.percent / 100)
        self._target = floor + SHED_TARGET * (self._limit - floor)
        # The second measure's worth of one unit of the first.
        self._rate = fair / (assignment.fair[shard] or 1)

    def run(self) -> None:
        assignment, total, shard = self._assignment, self._second.total, self._shard
        start, before, cost = assignment.mark(), total[shard], 0.0
        while total[shard] > self._limit:
            partners = self._partners()
            best = max(self._moves(partners), default=None)
            if best is None or best[0] < LEAST_RETURN * 2:
                best = max([*filter(None, [best]), *self._swaps(partners)], default=None)
            if best is None or best[0] < LEAST_RETURN_OF_CURE:
                best = max(self._trades(partners), default=None)
            if best is None or best[0] < LEAST_RETURN_OF_CURE:
                break
            cost += sum(self._cost(index) for index, _ in best[1])
            assignment.play(best[1])
        least = max(LEAST_GAIN * self._second.fair[shard], LEAST_RETURN * cost)
        if total[shard] > self._limit and before - total[shard] < least:
            assignment.rewind(start)

    def _cost(self, index: int) -> float:
        assignment = self._assignment
        size = (self._second.sizes[index] + self._rate * assignment.loads[index]) / 2
        if assignment.has_moved(index):
            return FREE * size
        return RELUCTANT * size if assignment.items[index].reluctant else size

    def _partners(self) -> list[int]:
        """The emptiest by the second measure, and those with room in the first."""
        assignment, fullness = self._assignment, self._second.fullness
        own, intake = fullness(self._shard), assignment.intake
        roomy = (
            each for each in assignment.roomiest() if intake[each] == 1 and fullness(each) < own
        )
        near = [each for each, _ in zip(roomy, range(4 * PARTNERS), strict=False)]
        return list(
            dict.fromkeys([*nsmallest(PARTNERS, near, key=fullness), *near[: PARTNERS // 2]])
        )

    def _gain(self, partner: int, shift: int) -> float:
        """How much nearer its target the shard gets, less what the partner gets beyond its own."""
        second, shard = self._second, self._shard
        after = second.total[partner] + shift
        levels = second.fullness(partner, shift) < second.fullness(shard, -shift / 2)
        if shift <= 0 or (after > second.bound[partner] and not levels):
            return 0
        fair = second.fair[partner]
        comfort = max(second.total[partner], fair + SHED_TARGET * (second.bound[partner] - fair))
        return min(shift, second.total[shard] - self._target) - max(0, after - comfort) / 2

    def _first_holds(self, partner: int, shift: int) -> bool:
        assignment = self._assignment
        giver, taker = (self._shard, partner) if shift > 0 else (partner, self._shard)
        left = assignment.total[giver] - abs(shift)
        return shift == 0 or (
            abs(shift) <= assignment.room(taker) and left >= NEARLY_EMPTY * assignment.fair[giver]
        )

    def _leavers(self) -> list[int]:
        sizes, wanted = self._second.sizes, self._second.total[self._shard] - self._target
        return nlargest(
            SAMPLE,
            self._assignment.movable[self._shard],
            key=lambda index: (min(sizes[index], wanted) / self._cost(index), sizes[index]),
        )

    def _moves(self, partners: Sequence[int]) -> Iterator[tuple[float, list[Step]]]:
        """Each with its gain for its cost."""
        assignment = self._assignment
        for index in dict.fromkeys([*self._leavers(), *assignment.movable[self._shard][:2]]):
            for partner in partners:
                if (
                    self._first_holds(partner, assignment.loads[index])
                    and (gain := self._gain(partner, self._second.sizes[index])) > 0
                    and assignment.may_go(index, partner)
                ):
                    yield gain / self._cost(index), [(index, partner)]
                    break

    def _swaps(self, partners: Sequence[int]) -> Iterator[tuple[float, list[Step]]]:
        assignment, shard, sizes = self._assignment, self._shard, self._second.sizes
        if assignment.intake.get(shard) != 1:
            return
        loads, here = assignment.loads, assignment.movable[shard]
        leavers = {*self._leavers(), *nlargest(SAMPLE, here, key=sizes.__getitem__)}
        for partner in partners:
            there = assignment.movable[partner]
            for index in sorted(leavers):
                fitting = assignment.up_from(there, loads[index] - assignment.room(partner))
                for other, _ in zip(fitting, range(SAMPLE), strict=False):
                    if (
                        (gain := self._gain(partner, sizes[index] - sizes[other])) > 0
                        and self._first_holds(partner, loads[index] - loads[other])
                        and assignment.may_swap(index, other)
                    ):
                        cost = self._cost(index) + self._cost(other)
                        yield gain / cost, [(index, partner), (other, shard)]

    def _trades(self, partners: Sequence[int]) -> Iterator[tuple[float, list[Step]]]:
        """One cluster for several small ones, either way. That is dear, so it must be a cure."""
        assignment, shard, second = self._assignment, self._shard, self._second
        if assignment.intake.get(shard) != 1:
            return
        for partner in partners:
            for out, back in self._bundles(partner):
                shift = _net(second.sizes, out, back)
                steps = [*((each, shard) for each in back), *((each, partner) for each in out)]
                if (
                    second.total[shard] - shift <= self._limit
                    and second.holds(partner, shift)
                    and self._first_holds(partner, _net(assignment.loads, out, back))
                    and self._allowed(steps)
                ):
                    cost = sum(self._cost(each) for each, _ in steps)
                    yield self._gain(partner, shift) / cost, steps

    def _bundles(self, partner: int) -> Iterator[tuple[list[int], list[int]]]:
        """What could go out, and what could come back for it."""
        size, movable = self._second.sizes.__getitem__, self._assignment.movable
        here, there = movable[self._shard], movable[partner]
        for count in range(2, MOST_IN_A_TRADE + 1):
            small = nsmallest(count, there, key=size)
            yield from (([index], small) for index in nlargest(SAMPLE, here, key=size))
            yield from ((here[:count], [other]) for other in there[-SAMPLE:])

    def _allowed(self, steps: Sequence[Step]) -> bool:
        """Whether the rules and the pods' capacity allow each step in its turn."""
        assignment, start = self._assignment, self._assignment.mark()
        for step in steps:
            if assignment.may_go(*step):
                assignment.move(*step)
        return len(assignment.rewind(start)) == len(steps)
