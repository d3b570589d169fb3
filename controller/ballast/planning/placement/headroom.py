"""What limit a placement needs, whether it outlasts the loss of a shard, and how many it takes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from heapq import heapify, heapreplace
from operator import attrgetter

from msgspec import Struct

from ballast.model.memory import Outlook
from ballast.model.placement import Item, Priority, Slot
from ballast.planning.placement.ledgers import SPARE
from ballast.planning.placement.shares import takes

# A plan that raises the busiest pod's memory by less than this part is no worse.
NOTICEABLE = 0.05


class Pods(Struct, frozen=True):
    """What is known of the pods' memory before any plan."""

    measured: bool
    priority: Priority
    base: int
    # By shard, where there is one.
    limits: Mapping[int, int]
    limit_percent: int


def _after_loss(
    lost: Sequence[Item], used: Mapping[int, int], room: Mapping[int, float]
) -> tuple[int, bool]:
    """The largest first, each where most room is left: the fullest pod, and whether all fit."""
    heap = [(used[shard] - most, shard) for shard, most in room.items()]
    heapify(heap)
    for item in lost:
        if item.allowed is None or item.allowed.isdisjoint(room):
            excess, shard = heap[0]
            heapreplace(heap, (excess + item.memory, shard))
        else:
            excess, shard = best = min(each for each in heap if each[1] in item.allowed)
            heap[heap.index(best)] = excess + item.memory, shard
            heapify(heap)
    return round(max(excess + room[shard] for excess, shard in heap)), max(heap)[0] <= 0


def outlook(
    items: Sequence[Item],
    slots: Sequence[Slot],
    shards: Mapping[str, int],
    stranded: Mapping[str, int],
    pods: Pods,
) -> Outlook:
    used, movable = dict.fromkeys((slot.shard for slot in slots), 0), defaultdict(list)
    for item in items:
        used[shard := shards[item.key]] += item.memory
        if item.pin is None and item.memory:
            movable[shard].append(item)
    working = [slot for slot in slots if takes(slot)]
    limited = any(slot.capacity is not None for slot in slots)
    widest = max((slot.capacity or 0 for slot in slots), default=0)
    room = {slot.shard: widest if slot.capacity is None else slot.capacity for slot in working}
    losses = [
        _after_loss(
            sorted(movable[lost], key=attrgetter("memory"), reverse=True),
            used,
            {shard: most for shard, most in room.items() if shard != lost},
        )
        for lost in (room if len(room) > 1 else ())
    ]
    waiting = [item for item in items if item.key in stranded] if stranded else []
    waiting.sort(key=attrgetter("memory"), reverse=True)
    peak = max(*used.values(), _after_loss(waiting, used, room)[0] if room else 0)

    def limit_for(mib: int) -> int:
        return math.ceil((pods.base + mib) * 100 / pods.limit_percent)

    return Outlook(
        measured=pods.measured,
        priority=pods.priority,
        base_mib=pods.base,
        limit_mib=min(pods.limits.values(), default=None),
        limit_percent=pods.limit_percent,
        needed_limit_mib=limit_for(peak),
        failover_limit_mib=limit_for(max(peak, *(mib for mib, _ in losses))) if losses else None,
        survives_shard_loss=bool(losses) and not waiting and all(fit for _, fit in losses)
        if limited
        else None,
        missing_mib=sum(past_capacity(slots, used).values())
        + _lacking(waiting, stranded, sum(max(0, most - used[n]) for n, most in room.items())),
    )


def _lacking(waiting: Sequence[Item], stranded: Mapping[str, int], free: int) -> int:
    return max(0, *stranded.values(), sum(item.memory for item in waiting) - free)


def past_capacity(slots: Iterable[Slot], used: Mapping[int, int]) -> dict[int, int]:
    """By how many MiB, for each shard that is."""
    return {
        slot.shard: used[slot.shard] - slot.capacity
        for slot in slots
        if slot.capacity is not None and used[slot.shard] > max(0, slot.capacity)
    }


def worsens(before: int, after: int) -> bool:
    return after > (1 + NOTICEABLE) * before


def shards_to_hold(sizes: Iterable[int], capacity: float) -> int:
    """A cluster over the capacity needs one shard, however large it is."""
    usable, small = (1 - SPARE) * capacity, 0.0
    rooms: list[float] = []
    for size in sorted(sizes, reverse=True):
        if size <= SPARE * capacity:
            small += size
        elif (at := next((n for n, room in enumerate(rooms) if size <= room), None)) is None:
            rooms.append(max(0, usable - size))
        else:
            rooms[at] -= size
    return len(rooms) + max(0, math.ceil((small - sum(rooms)) / usable))
