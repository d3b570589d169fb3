"""Fills a new or nearly empty shard, which an upper bound alone would leave idle."""

from bisect import insort
from itertools import chain, takewhile

from ballast.planning.placement.assignment import NEARLY_EMPTY, Assignment, Eligible

# Parts of the fair share. A new shard was added to take load. One that has lost a large cluster
# only needs to get clear of being nearly empty, since later arrivals fill it for nothing.
NEW_SHARD_AIM = 0.86
TOP_UP_AIM = 0.6
# This close to the aim, a shard takes only what others have to spare.
NEAR_ENOUGH = 0.06


def fill_new(assignment: Assignment) -> None:
    for shard in assignment.intake:
        if assignment.nearly_empty(shard) and all(
            map(assignment.has_moved, assignment.movable[shard])
        ):
            _fill(assignment, shard, NEW_SHARD_AIM)


def top_up(assignment: Assignment) -> None:
    for shard in assignment.intake:
        if assignment.nearly_empty(shard):
            _fill(assignment, shard, TOP_UP_AIM)


def _fill(assignment: Assignment, shard: int, aim: float) -> None:
    _fill_from(assignment, shard, aim, assignment.cheap_to_move)
    if assignment.any_costly and assignment.nearly_empty(shard):
        _fill_from(assignment, shard, aim, lambda _: True)


def _fill_from(assignment: Assignment, shard: int, aim: float, eligible: Eligible) -> None:
    share = assignment.fair[shard] * assignment.intake[shard]
    donors = [each for each, clusters in assignment.movable.items() if clusters and each != shard]
    donors.sort(key=assignment.pressure)
    while donors and (wanted := aim * share - assignment.total[shard]) > 0:
        donor = donors.pop()
        if wanted > NEAR_ENOUGH * share or assignment.overloaded(donor):
            most = assignment.room(shard)
        else:
            most = wanted if assignment.total[donor] > assignment.fair[donor] else 0
        index = _donation(assignment, donor, shard, wanted, most, eligible)
        if index is not None:
            assignment.move(index, shard)
            insort(donors, donor, key=assignment.pressure)


def _donation(
    assignment: Assignment, donor: int, shard: int, wanted: float, most: float, eligible: Eligible
) -> int | None:
    """The heaviest cluster that the donor can spare, or failing that its lightest."""
    most = min(most, assignment.total[donor] - NEARLY_EMPTY * assignment.fair[donor])
    ideal = min(wanted, most, assignment.total[donor] - assignment.fair[donor])
    for index in chain(
        assignment.down_from(donor, ideal),
        takewhile(lambda index: assignment.loads[index] <= most, assignment.up_from(donor, ideal)),
    ):
        half = assignment.loads[index] / 2
        evens_out = assignment.pressure(donor, -half) > assignment.pressure(shard, half) + 1e-9
        if evens_out and eligible(index) and assignment.may_go(index, shard):
            return index
    return None
