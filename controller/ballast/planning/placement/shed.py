"""Moves single clusters off a shard, to shards that have room for them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cache, partial

from ballast.planning.placement.assignment import Assignment, Step

# One cluster may be this many times the load to shed before several smaller ones go instead.
OVERSHOOT = 1.5

Eligible = Callable[[int], bool]


def shed(assignment: Assignment, shard: int, eligible: Eligible) -> None:
    if not can_shed(assignment, shard):
        return
    candidates = _Candidates(assignment, shard, eligible)
    while assignment.total[shard] > assignment.shed_target[shard]:
        step = _next_to_shed(assignment, shard, candidates)
        if step is None:
            return
        candidates.move(*step)


def can_shed(assignment: Assignment, shard: int) -> bool:
    """False if no shard that its clusters are allowed has room even for the lightest of them."""
    there = assignment.movable[shard]
    return bool(there) and any(
        _most_room(assignment, shard, allowed) >= assignment.loads[there[0]]
        for allowed in assignment.allowed_sets(shard)
    )


def _most_room(assignment: Assignment, shard: int, allowed: frozenset[int] | None) -> float:
    others = (s for s in assignment.roomiest() if s != shard and (allowed is None or s in allowed))
    return next(map(assignment.room, others), 0)


class _Candidates:
    """Room elsewhere only shrinks, so a cluster that has nowhere to go is looked at once."""

    def __init__(self, assignment: Assignment, shard: int, eligible: Eligible) -> None:
        self._assignment, self._shard, self._eligible = assignment, shard, eligible
        self._load = assignment.loads.__getitem__
        self._left = assignment.movable[shard].copy()
        self._room = cache(partial(_most_room, assignment, shard))

    def heaviest_up_to(self, load: float) -> Step | None:
        end = bisect_right(self._left, min(load, self._room(None)), key=self._load)
        for position in reversed(range(end)):
            if step := self._step(self._left[position]):
                return step
            del self._left[position]
        return None

    def lightest_from(self, load: float) -> Step | None:
        start = bisect_left(self._left, load, key=self._load)
        while start < len(self._left) and self._load(self._left[start]) <= self._room(None):
            if step := self._step(self._left[start]):
                return step
            del self._left[start]
        return None

    def total_up_to(self, load: float) -> int:
        light = self._left[: bisect_right(self._left, load, key=self._load)]
        return sum(map(self._load, filter(self._eligible, light)))

    def move(self, index: int, shard: int) -> None:
        del self._left[bisect_left(self._left, index)]
        self._assignment.move(index, shard)
        self._room.cache_clear()

    def _step(self, index: int) -> Step | None:
        assignment, load = self._assignment, self._load(index)
        if load <= self._room(assignment.items[index].allowed) and self._eligible(index):
            for shard in assignment.roomiest():
                if assignment.room(shard) < load:
                    break
                if assignment.may_go(index, shard):
                    return index, shard
        return None


def _next_to_shed(assignment: Assignment, shard: int, candidates: _Candidates) -> Step | None:
    wanted = assignment.total[shard] - assignment.shed_target[shard]
    excess = assignment.total[shard] - assignment.limit[shard]
    lighter = candidates.heaviest_up_to(wanted)
    if excess <= 0:
        # The bound is met, so going on is only worth it if no other shard gets near its own.
        if lighter is None:
            return None
        index, target = lighter
        after = assignment.total[target] + assignment.loads[index]
        return lighter if after <= assignment.shed_target[target] else None
    if lighter and assignment.loads[lighter[0]] >= excess:
        return lighter
    enough = candidates.lightest_from(excess)
    if lighter is None or enough is None:
        return lighter or enough
    if assignment.loads[enough[0]] <= OVERSHOOT * wanted or candidates.total_up_to(wanted) < excess:
        return enough
    return lighter
