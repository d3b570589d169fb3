"""Brings shards under their second bound, with moves that take no shard over its first.

The search is greedy. At each step it rates a sample of options by their return, which is their gain
divided by their cost, and takes the best. It tries single moves, then swaps if no move returns
much, and then trades of one cluster for several.
"""

from collections.abc import Iterator, Sequence
from heapq import nlargest, nsmallest
from itertools import chain, islice

from ballast.placement.assignment import NEARLY_EMPTY, SHED_TARGET, Assignment, SecondMeasure, Step
from ballast.placement.improve import LEAST_GAIN, PARTNERS

# Of each shard, this many clusters are tried for a move, and for a swap.
_SAMPLE = 8
# A trade gives or takes up to this many clusters for one.
_MOST_IN_A_TRADE = 3
# Relief that ends short of the limit must have this return in all.
_LEAST_RETURN = 0.1
# Every option must have this return, even one that reaches the limit, since the next reading of the
# loads could undo a small gain.
_LEAST_STEP_RETURN = 0.04
# The cost of a cluster that moves anyway, and of a reluctant one, as multiples of its size.
_MOVES_ANYWAY = 0.05
_RELUCTANCE = 1.5

# The return of some steps, and the steps.
_Option = tuple[float, list[Step]]


def relieve_second(assignment: Assignment) -> None:
    """Relieve each shard that is over its second bound, the fullest first."""
    if second := assignment.second:
        over = [shard for shard, bound in second.bound.items() if second.total[shard] > bound]
        for shard in sorted(over, key=second.fullness, reverse=True):
            _Relief(assignment, second, shard).run()


class _Relief:
    """The search for one shard. Its limit and its target are in the second measure."""

    def __init__(self, assignment: Assignment, second: SecondMeasure, shard: int) -> None:
        self._assignment = assignment
        self._second = second
        self._shard = shard
        fair, bound = second.fair[shard], second.bound[shard]
        there = [second.sizes[index] for index in assignment.movable[shard]]
        # If what cannot leave, or a single cluster, is over the bound by itself, then it takes the
        # place of the fair share and gets the same slack.
        fixed = max([second.total[shard] - sum(there), *there])
        floor = max(fair, fixed if fixed > bound else 0)
        self._limit = max(bound, floor * second.percent / 100)
        self._target = floor + SHED_TARGET * (self._limit - floor)
        # One unit of the first measure is worth this much of the second.
        self._rate = fair / (assignment.fair[shard] or 1)

    def run(self) -> None:
        """Take the best option until the shard is within its limit, or none is good enough.

        If the shard ends over its limit and has gained little, everything is taken back.
        """
        assignment = self._assignment
        shard = self._shard
        total = self._second.total
        start = assignment.mark()
        before = total[shard]
        cost = 0.0
        while total[shard] > self._limit:
            partners = self._partners()
            best = max(self._moves(partners), default=None)
            if best is None or best[0] < _LEAST_RETURN * 2:
                best = max(chain([best] if best else [], self._swaps(partners)), default=None)
            if best is None or best[0] < _LEAST_STEP_RETURN:
                best = max(self._trades(partners), default=None)
            if best is None or best[0] < _LEAST_STEP_RETURN:
                break
            cost += sum(self._cost(index) for index, _ in best[1])
            assignment.play(best[1])
        least = max(LEAST_GAIN * self._second.fair[shard], _LEAST_RETURN * cost)
        if total[shard] > self._limit and before - total[shard] < least:
            assignment.rewind(start)

    def _cost(self, index: int) -> float:
        """Return what moving the cluster costs, from the mean of its two measures."""
        assignment = self._assignment
        size = (self._second.sizes[index] + self._rate * assignment.loads[index]) / 2
        if assignment.has_moved(index):
            return _MOVES_ANYWAY * size
        return _RELUCTANCE * size if assignment.items[index].reluctant else size

    def _partners(self) -> list[int]:
        """Return the shards to try, all of which have a full intake and are emptier than this one.

        They are the emptiest in the second measure, and then those with most room in the first.
        """
        assignment = self._assignment
        fullness = self._second.fullness
        own = fullness(self._shard)
        roomy = (
            s for s in assignment.roomiest() if assignment.intake[s] == 1 and fullness(s) < own
        )
        near = list(islice(roomy, 4 * PARTNERS))
        emptiest = nsmallest(PARTNERS, near, key=fullness)
        return list(dict.fromkeys(emptiest + near[: PARTNERS // 2]))

    def _gain(self, partner: int, shift: int) -> float:
        """Return the worth of shifting this much of the second measure to the partner.

        That is how much nearer its target the shard gets, less half of what the partner gets
        beyond its own. It is 0 if the partner would pass its bound and be no better off than this
        shard is halfway through the shift.
        """
        second = self._second
        shard = self._shard
        after = second.total[partner] + shift
        levels = second.fullness(partner, shift) < second.fullness(shard, -shift / 2)
        if shift <= 0 or (after > second.bound[partner] and not levels):
            return 0
        fair = second.fair[partner]
        its_target = fair + SHED_TARGET * (second.bound[partner] - fair)
        overshoot = max(0, after - max(second.total[partner], its_target))
        return min(shift, second.total[shard] - self._target) - overshoot / 2

    def _first_holds(self, partner: int, shift: int) -> bool:
        """Return whether this much of the first measure may shift to the partner.

        A negative shift comes back. The taker must have room, and the giver not end nearly empty.
        """
        assignment = self._assignment
        giver, taker = (self._shard, partner) if shift > 0 else (partner, self._shard)
        left = assignment.total[giver] - abs(shift)
        return shift == 0 or (
            abs(shift) <= assignment.room(taker) and left >= NEARLY_EMPTY * assignment.fair[giver]
        )

    def _leavers(self) -> list[int]:
        """Return the shard's clusters that would free the most for their cost."""
        sizes = self._second.sizes
        wanted = self._second.total[self._shard] - self._target
        return nlargest(
            _SAMPLE,
            self._assignment.movable[self._shard],
            key=lambda index: (min(sizes[index], wanted) / self._cost(index), sizes[index]),
        )

    def _moves(self, partners: Sequence[int]) -> Iterator[_Option]:
        """Yield a move for each of the best leavers, and for the two lightest clusters."""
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

    def _swaps(self, partners: Sequence[int]) -> Iterator[_Option]:
        """Yield swaps of the best leavers and the largest clusters for one of a partner's."""
        assignment = self._assignment
        shard = self._shard
        if assignment.intake.get(shard) != 1:
            return
        loads, sizes = assignment.loads, self._second.sizes
        here = assignment.movable[shard]
        leavers = {*self._leavers(), *nlargest(_SAMPLE, here, key=sizes.__getitem__)}
        for partner in partners:
            there = assignment.movable[partner]
            for index in sorted(leavers):
                fitting = assignment.up_from(there, loads[index] - assignment.room(partner))
                for other in islice(fitting, _SAMPLE):
                    if (
                        (gain := self._gain(partner, sizes[index] - sizes[other])) > 0
                        and self._first_holds(partner, loads[index] - loads[other])
                        and assignment.may_swap(index, other)
                    ):
                        cost = self._cost(index) + self._cost(other)
                        yield gain / cost, [(index, partner), (other, shard)]

    def _trades(self, partners: Sequence[int]) -> Iterator[_Option]:
        """Yield trades of one cluster for several small ones, either way.

        A trade makes many moves, so it must bring the shard within its limit.
        """
        assignment = self._assignment
        shard = self._shard
        second = self._second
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
        """Yield the clusters that could go out to the partner, with those that could come back."""
        size = self._second.sizes.__getitem__
        here, there = self._assignment.movable[self._shard], self._assignment.movable[partner]
        for count in range(2, _MOST_IN_A_TRADE + 1):
            small = nsmallest(count, there, key=size)
            yield from (([index], small) for index in nlargest(_SAMPLE, here, key=size))
            yield from ((here[:count], [other]) for other in there[-_SAMPLE:])

    def _allowed(self, steps: Sequence[Step]) -> bool:
        """Return whether the rules and the pods' capacity allow each step in its turn."""
        assignment = self._assignment
        start = assignment.mark()
        for step in steps:
            if assignment.may_go(*step):
                assignment.move(*step)
        return len(assignment.rewind(start)) == len(steps)


def _net(sizes: Sequence[int], out: Sequence[int], back: Sequence[int]) -> int:
    """Return the size of the clusters that go `out`, less that of those that come `back`."""
    return sum(sizes[index] for index in out) - sum(sizes[index] for index in back)
