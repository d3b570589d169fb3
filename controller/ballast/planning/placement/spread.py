"""Keeps the members of a group on different shards, as far as there are shards."""

from bisect import bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from ballast.planning.placement.assignment import Assignment
from ballast.planning.placement.fill import NEW_SHARD_AIM


class _Crowd:
    """The members of one group on one shard that could leave it."""

    def __init__(self) -> None:
        # Both run from light to heavy.
        self.moving_anyway: list[int] = []
        self.others: list[int] = []

    def __bool__(self) -> bool:
        return bool(self.moving_anyway or self.others)

    def pop(self, loads: Sequence[int], ideal: float) -> int:
        """The heaviest of at most this load, or failing that the lightest."""
        members = self.moving_anyway or self.others
        return members.pop(max(0, bisect_right(members, ideal, key=loads.__getitem__) - 1))


def spread_groups(assignment: Assignment, new: Collection[int]) -> None:
    """Light members go, but a new shard gets ones that add up to its share."""
    if not assignment.members:
        return
    groups: defaultdict[str, defaultdict[int, _Crowd]] = defaultdict(lambda: defaultdict(_Crowd))
    for shard in assignment.fair:
        for index in assignment.unpinned(shard):
            group = assignment.items[index].group
            if group is not None and assignment.members[group][shard] > 1:
                free = assignment.has_moved(index) and index not in assignment.shares.seats
                crowd = groups[group][shard]
                (crowd.moving_anyway if free else crowd.others).append(index)
    due = Counter({shard: _members_due(assignment, groups, shard) for shard in new})
    for group, crowds in groups.items():
        _spread(assignment, assignment.members[group], crowds, due)


def _members_due(assignment: Assignment, groups: Iterable[str], shard: int) -> int:
    counts = (assignment.members[group] for group in groups)
    return sum(max(0, count.total() // len(assignment.fair) - count[shard]) for count in counts)


def _spread(
    assignment: Assignment, count: Counter[int], crowds: dict[int, _Crowd], due: Counter[int]
) -> None:
    def crowding(shard: int) -> tuple[int, float]:
        return count[shard], assignment.pressure(shard)

    sources = sorted(crowds, key=crowding)
    while sources:
        source = sources.pop()
        better = [shard for shard in assignment.intake if count[shard] < count[source] - 1]
        if not better:
            return
        ideal = _ideal_load(assignment, min(better, key=crowding), due)
        while crowds[source]:
            index = crowds[source].pop(assignment.loads, ideal)
            if allowed := [
                shard
                for shard in better
                if assignment.allows(index, shard) and assignment.affords(index, shard)
            ]:
                target = assignment.least_bad(index, allowed)
                assignment.move(index, target)
                due[target] -= 1
                insort(sources, source, key=crowding)
                break


def _ideal_load(assignment: Assignment, shard: int, due: Counter[int]) -> float:
    aim = NEW_SHARD_AIM * assignment.fair[shard] * assignment.intake[shard]
    return (aim - assignment.total[shard]) / due[shard] if due[shard] > 0 else 0
