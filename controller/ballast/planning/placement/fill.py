"""Fills a new or nearly empty shard, which an upper bound alone would leave idle."""

from bisect import insort
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, takewhile

from ballast.planning.placement.assignment import NEARLY_EMPTY, Assignment, Step
from ballast.planning.placement.rebalance import LEAST_RETURN

# Parts of the fair share. A new shard was added to take load. One that has lost a large cluster
# only needs to get clear of being nearly empty, since later arrivals fill it for nothing.
NEW_SHARD_AIM = 0.86
TOP_UP_AIM = 0.6
# This close to the aim, a shard takes only what others have to spare.
NEAR_ENOUGH = 0.06


def new_shards(assignment: Assignment) -> list[int]:
    """Those that are nearly empty, and have nothing but what this plan has given them."""
    return [
        shard
        for shard in assignment.intake
        if assignment.nearly_empty(shard)
        and all(map(assignment.has_moved, assignment.movable[shard]))
    ]


def fill_new(assignment: Assignment, new: Iterable[int]) -> None:
    for shard in new:
        _fill(assignment, shard, NEW_SHARD_AIM)


def top_up(assignment: Assignment) -> None:
    for shard in assignment.intake:
        if assignment.nearly_empty(shard):
            _fill(assignment, shard, TOP_UP_AIM)


def _fill(assignment: Assignment, shard: int, aim: float) -> None:
    share = assignment.fair[shard] * assignment.intake[shard]

    @cache
    def offer(donor: int) -> Sequence[int]:
        there = assignment.movable[donor]
        if not assignment.confined_load(donor):
            return there
        return [index for index in there if assignment.allows(index, shard)]

    donors = [each for each, clusters in assignment.movable.items() if clusters and each != shard]
    donors.sort(key=assignment.pressure)
    while donors and (wanted := aim * share - assignment.total[shard]) > 0:
        donor = donors.pop()
        if wanted > NEAR_ENOUGH * share or assignment.overloaded(donor):
            most = assignment.room(shard)
        else:
            most = wanted if assignment.total[donor] > assignment.fair[donor] else 0
        most = min(most, assignment.total[donor] - NEARLY_EMPTY * assignment.fair[donor])
        steps = _donation(assignment, offer(donor), donor, shard, wanted, most)
        if steps := steps or _trade(assignment, donor, shard, wanted, most):
            assignment.play(steps)
            insort(donors, donor, key=assignment.pressure)


def _donation(
    assignment: Assignment, offer: Sequence[int], donor: int, shard: int, wanted: float, most: float
) -> list[Step]:
    """The heaviest cluster that the donor can spare, or failing that its lightest."""
    ideal = min(wanted, most, assignment.total[donor] - assignment.fair[donor])
    for index in chain(
        assignment.down_from(offer, ideal),
        takewhile(lambda index: assignment.loads[index] <= most, assignment.up_from(offer, ideal)),
    ):
        load = assignment.loads[index]
        if assignment.may_go(index, shard) and _evens_out(assignment, donor, shard, load):
            return [(index, shard)]
    return []


def _trade(
    assignment: Assignment, donor: int, shard: int, wanted: float, most: float
) -> list[Step]:
    """Where the shard has its part of a group, it gives a light member for a heavier one."""
    if not assignment.members:
        return []
    items, loads = assignment.items, assignment.loads
    lightest = {
        items[index].group: index
        for index in reversed(assignment.movable[shard])
        if items[index].group is not None and assignment.allows(index, donor)
    }
    trades = [
        (abs(gain - wanted), index, back)
        for index in (assignment.movable[donor] if donor in assignment.intake else ())
        if (back := lightest.get(items[index].group)) is not None
        and (gain := loads[index] - loads[back]) <= most
        and gain >= LEAST_RETURN * (loads[index] + loads[back])
        and _evens_out(assignment, donor, shard, gain)
        and assignment.allows(index, shard)
        and assignment.affords_swap(index, back)
    ]
    if not trades:
        return []
    _, index, back = min(trades)
    return [(index, shard), (back, donor)]


def _evens_out(assignment: Assignment, donor: int, shard: int, load: int) -> bool:
    return assignment.pressure(donor, -load / 2) > assignment.pressure(shard, load / 2) + 1e-9
