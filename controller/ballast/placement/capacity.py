"""No move takes a pod past its capacity, and a pod that is past it sheds."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ballast.model.placement import Item, Slot
from ballast.placement.assignment import SPARE, Assignment, Capacity, Step
from ballast.placement.shares import takes


def relieve_full(assignment: Assignment) -> None:
    if capacity := assignment.capacity:
        for shard in sorted(assignment.fair, key=capacity.room):
            while capacity.room(shard) < 0 and (step := _next_to_go(assignment, capacity, shard)):
                assignment.move(*step)


def _next_to_go(assignment: Assignment, capacity: Capacity, shard: int) -> Step | None:
    """The smallest cluster that is enough, or else the largest. One that moves anyway is free."""
    takers = sorted(assignment.intake, key=capacity.room, reverse=True)
    most, excess = capacity.room(takers[0]) if takers else 0, -capacity.room(shard)
    wanted = excess + SPARE * capacity.most[shard] / 2

    def drawback(index: int) -> tuple[bool, bool, bool, float]:
        size = capacity.sizes[index]
        moved, reluctant = assignment.has_moved(index), assignment.items[index].reluctant
        return not moved, reluctant, size < excess, abs(size - wanted)

    fitting = (index for index in assignment.unpinned(shard) if 0 < capacity.sizes[index] <= most)
    for index in sorted(fitting, key=drawback):
        size = capacity.sizes[index]
        if to := [
            s for s in takers if capacity.holds(s, size) and assignment.rules_allow(index, s)
        ]:
            return index, assignment.least_bad(index, to)
    return None


def unfitting(
    items: Sequence[Item], slots: Sequence[Slot], targets: Mapping[str, int]
) -> dict[str, int]:
    """The moves that never find room, made one at a time, each with the MiB that it lacks.

    A cluster that has no valid shard goes whatever it finds.
    """
    room = {s.shard: math.inf if s.capacity is None else s.capacity for s in slots}
    used, waiting = Counter[int](), []
    for item in items:
        here = item.shard if item.shard in room else None
        used[targets[item.key] if here is None else here] += item.memory
        if here is not None and here != targets[item.key] and item.memory:
            waiting.append((item, here, targets[item.key]))
    waiting.sort(key=lambda move: (-move[0].memory, move[0].key))
    while True:
        left = []
        for item, here, to in waiting:
            if used[to] + item.memory <= room[to]:
                used[to] += item.memory
                used[here] -= item.memory
            else:
                left.append((item, here, to))
        if len(left) == len(waiting):
            return {item.key: int(used[to] + item.memory - room[to]) for item, _, to in left}
        waiting = left


def _roomiest(item: Item, room: Mapping[int, float]) -> int | None:
    fitting = (n for n in room if item.memory <= room[n] and n in (item.allowed or room))
    return max(fitting, key=room.__getitem__, default=None)


def _room_now(items: Sequence[Item], slots: Sequence[Slot]) -> dict[int, float]:
    room = {s.shard: math.inf if s.capacity is None else s.capacity for s in slots if takes(s)}
    for item in items:
        if item.shard in room:
            room[item.shard] -= item.memory
    return room


def _largest_first(items: Iterable[Item]) -> list[Item]:
    return sorted(items, key=lambda item: (-item.memory, item.key))


def seat_arrivals(
    items: Sequence[Item], slots: Sequence[Slot], targets: Mapping[str, int]
) -> dict[str, int]:
    """Shards for the clusters that have none, unless their targets will do.

    They go at once, so they cannot count on the room that paced moves will make.
    """
    room, seats = _room_now(items, slots), {}
    for item in _largest_first(item for item in items if item.shard is None):
        shard = targets[item.key]
        if item.pin is None and item.memory > room.get(shard, math.inf):
            shard = shard if (other := _roomiest(item, room)) is None else other
        seats[item.key] = shard
        if shard in room:
            room[shard] -= item.memory
    return seats if any(targets[key] != shard for key, shard in seats.items()) else {}


def packed(items: Sequence[Item], slots: Sequence[Slot]) -> dict[str, int]:
    """Shards for all that must leave theirs, by memory alone. Empty unless every one fits."""
    room, emptying, seats = _room_now(items, slots), {s.shard for s in slots if s.emptying}, {}
    for item in _largest_first(i for i in items if i.shard in emptying and i.pin is None):
        if (shard := _roomiest(item, room)) is None:
            return {}
        seats[item.key] = shard
        room[shard] -= item.memory
    return seats


def past_capacity(slots: Iterable[Slot], used: Mapping[int, int]) -> dict[int, int]:
    """By how many MiB, for each shard that is."""
    return {
        slot.shard: used[slot.shard] - slot.capacity
        for slot in slots
        if slot.capacity is not None and used[slot.shard] > max(0, slot.capacity)
    }
