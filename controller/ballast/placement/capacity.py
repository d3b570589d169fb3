"""Keeps the pods within their capacity: no move takes one past it, and one that is past it sheds.

A bound is a goal, but a capacity is a hard limit, and it must hold after every single move and not
only at the end of a plan. `relieve_full` is a repair that works on an Assignment. The other
functions check or amend a finished plan, and work on its Items and Slots.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ballast.model.placement import Item, Slot
from ballast.placement.assignment import SPARE_CAPACITY, Assignment
from ballast.placement.shares import takes_work


def relieve_full(assignment: Assignment) -> None:
    """Move clusters off each pod that is past its capacity, until it is not or none can leave."""
    for shard in sorted(assignment.weight, key=assignment.room):
        while assignment.room(shard) < 0 and _shed_memory(assignment, shard):
            pass


def _shed_memory(assignment: Assignment, shard: int) -> bool:
    """Move the best cluster off a pod that is past its capacity, and return whether any could go.

    Clusters that move anyway are preferred, and then those that are not reluctant. Among equals,
    the choice is one that frees enough with a little to spare, or else the largest. More clusters
    follow in that order, up to the first that would free enough alone. The next call chooses anew.
    """
    start, sizes = assignment.mark(), assignment.mib
    most = max(map(assignment.room, assignment.intake), default=0)
    excess = -assignment.room(shard)
    wanted = excess + SPARE_CAPACITY * assignment.capacity[shard] / 2

    def drawback(index: int) -> tuple[bool, bool, bool, float]:
        size, reluctant = sizes[index], assignment.items[index].reluctant
        return not assignment.has_moved(index), reluctant, size < excess, abs(size - wanted)

    fitting = (index for index in assignment.movable_on(shard) if 0 < sizes[index] <= most)
    for index in sorted(fitting, key=drawback):
        if assignment.mark() > start and sizes[index] >= -assignment.room(shard):
            break
        roomy = (each for each in assignment.intake if assignment.holds(each, sizes[index]))
        if to := [each for each in roomy if assignment.rules_allow(index, each)]:
            assignment.move(index, assignment.least_bad(index, to))
    return assignment.mark() > start


def mib_by_shard(items: Iterable[Item]) -> Counter[int]:
    """Return the memory of the items that each shard has now."""
    used = Counter[int]()
    for item in items:
        if item.shard is not None:
            used[item.shard] += item.memory
    return used


def mib_as_placed(items: Iterable[Item], shards: Mapping[str, int]) -> Counter[int]:
    """Return the memory that each shard has with the items on these `shards`."""
    used = Counter[int]()
    for item in items:
        used[shards[item.key]] += item.memory
    return used


def past_capacity(slots: Iterable[Slot], used: Mapping[int, int]) -> dict[int, int]:
    """Return the excess in MiB of each pod that has clusters and is past its capacity."""
    return {
        slot.shard: int(-room)
        for slot in slots
        if (room := slot.room(used[slot.shard])) < 0 and used[slot.shard] > 0
    }


def moves_without_room(
    items: Sequence[Item], slots: Sequence[Slot], targets: Mapping[str, int]
) -> dict[str, int]:
    """Return the clusters whose moves never find room, each with the MiB that its target lacks.

    The moves to `targets` are tried one at a time, largest first, for as long as any succeeds.
    A cluster that has no valid shard goes to its target whether it fits or not.
    """
    slot_of = {slot.shard: slot for slot in slots}
    used = Counter[int]()
    waiting = []
    for item in items:
        here = item.shard if item.shard in slot_of else None
        used[targets[item.key] if here is None else here] += item.memory
        if here is not None and here != targets[item.key] and item.memory:
            waiting.append((item, here, targets[item.key]))
    waiting.sort(key=lambda move: (-move[0].memory, move[0].key))
    while True:
        left = []
        for item, here, to in waiting:
            if item.memory <= slot_of[to].room(used[to]):
                used[to] += item.memory
                used[here] -= item.memory
            else:
                left.append((item, here, to))
        if len(left) == len(waiting):
            return {i.key: int(i.memory - slot_of[to].room(used[to])) for i, _, to in left}
        waiting = left


def fit_new_clusters(
    items: Sequence[Item], slots: Sequence[Slot], targets: Mapping[str, int]
) -> dict[str, int]:
    """Return a shard for every new cluster, or {} if all can keep their `targets`.

    New clusters are placed at once, so they cannot count on the room that paced moves will make.
    One that does not fit its target now gets the roomiest pod that it does fit, or else the
    emptiest.
    """
    room, used = _room_now(items, slots), mib_by_shard(items)
    chosen = {}
    for item in _largest_first(item for item in items if item.shard is None):
        shard = targets[item.key]
        too_large = item.fixed_shard is None and item.memory > room.get(shard, math.inf)
        if too_large and (other := _roomiest(item, room)) is not None:
            shard = other
        elif too_large:
            allowed = (n for n in room if n in (item.allowed or room))
            shard = min(allowed, key=used.__getitem__, default=shard)
        chosen[item.key] = shard
        used[shard] += item.memory
        if shard in room:
            room[shard] -= item.memory
    return chosen if any(targets[key] != shard for key, shard in chosen.items()) else {}


def pack_leavers(items: Sequence[Item], slots: Sequence[Slot]) -> dict[str, int]:
    """Return a new shard for each movable cluster of an emptying shard, or {} if one has none.

    Only memory counts: the largest cluster goes first, and each goes to the roomiest pod.
    """
    room = _room_now(items, slots)
    emptying = {slot.shard for slot in slots if slot.emptying}
    chosen = {}
    for item in _largest_first(i for i in items if i.shard in emptying and i.fixed_shard is None):
        if (shard := _roomiest(item, room)) is None:
            return {}
        chosen[item.key] = shard
        room[shard] -= item.memory
    return chosen


def _room_now(items: Sequence[Item], slots: Sequence[Slot]) -> dict[int, float]:
    """Return the free MiB of each pod that takes work, before any move."""
    used = mib_by_shard(items)
    return {slot.shard: slot.room(used[slot.shard]) for slot in slots if takes_work(slot)}


def _roomiest(item: Item, room: Mapping[int, float]) -> int | None:
    """Return the allowed shard with the most room, or None if the cluster fits on none."""
    fitting = (n for n in room if item.memory <= room[n] and n in (item.allowed or room))
    return max(fitting, key=room.__getitem__, default=None)


def _largest_first(items: Iterable[Item]) -> list[Item]:
    return sorted(items, key=lambda item: (-item.memory, item.key))
