"""Finds the clusters that have no shard or must leave theirs, and gives each one."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import mmh3

from ballast.model.placement import Reason, Slot
from ballast.placement.assignment import Assignment
from ballast.placement.shares import Lineup, takes

POINTS_PER_SHARD = 64

RING_CHOICES = 4


def point(text: str) -> int:
    return mmh3.hash64(text.encode(errors="surrogatepass"), signed=False)[0]


class Ring:
    def __init__(self, shards: Iterable[int]) -> None:
        points = sorted(
            (point(f"shard-{shard}/{replica}"), shard)
            for shard in shards
            for replica in range(POINTS_PER_SHARD)
        )
        self._points = [position for position, _ in points]
        self._owners = [shard for _, shard in points]

    def nearest(self, key: str, count: int) -> list[int]:
        """The first `count` different shards clockwise from the key, or all if there are fewer."""
        size = len(self._owners)
        count = min(count, size // POINTS_PER_SHARD)
        at = bisect_right(self._points, point(key))
        found: list[int] = []
        while len(found) < count:
            shard = self._owners[at % size]
            if shard not in found:
                found.append(shard)
            at += 1
        return found


_ring = lru_cache(maxsize=2)(Ring)


def obey_rules(lineup: Lineup, slots: Sequence[Slot]) -> tuple[list[int | None], dict[int, Reason]]:
    """Where each cluster is once pins are obeyed, or None if it needs a shard, and why."""
    emptying = {slot.shard: slot.emptying for slot in slots}
    takers = {slot.shard for slot in slots if takes(slot)}
    keepers = {slot.shard for slot in slots if not slot.emptying}
    at = [item.shard for item in lineup.items]
    homeless = [index for index, shard in enumerate(at) if shard not in keepers]
    reasons = {}
    for index in sorted({*lineup.ruled, *homeless}):
        item = lineup.items[index]
        reason = None
        if item.pin is not None:
            reason = Reason.PIN
        elif item.shard is None:
            reason = Reason.NEW_CLUSTER
        elif item.shard not in emptying:
            reason = Reason.SHARD_GONE if item.shard >= 0 else Reason.INVALID_SHARD
        elif item.allowed is None:
            reason = emptying[item.shard] if takers else None
        elif item.allowed & takers:
            barred = item.shard not in item.allowed
            reason = emptying[item.shard] or (Reason.NOT_ALLOWED if barred else None)
        if reason:
            at[index], reasons[index] = item.pin, reason
    if not takers:
        _place_anywhere(lineup.loads, at, slots)
    return at, reasons


def _place_anywhere(loads: Sequence[int], at: list[int | None], slots: Sequence[Slot]) -> None:
    """No shard wants work, but a cluster without an owner is worse than one on a poor shard."""
    total: Counter[int | None] = Counter()
    for load, shard in zip(loads, at, strict=True):
        total[shard] += load

    def drawback(slot: Slot) -> tuple[bool, bool, int]:
        return slot.emptying is Reason.SHARD_CRITICAL, bool(slot.emptying), total[slot.shard]

    for index in reversed(range(len(loads))):
        if at[index] is None:
            at[index] = min(slots, key=drawback).shard
            total[at[index]] += loads[index]


def place_unplaced(assignment: Assignment) -> None:
    """Heaviest first, each to the least loaded of its first few shards on the ring."""
    unplaced = [index for index in range(len(assignment.items)) if index not in assignment.at]
    if not unplaced:
        return
    ring = _ring(tuple(assignment.weight))
    nearly_empty = set(filter(assignment.nearly_empty, assignment.intake))
    assignment.minds_second = True
    for index in reversed(unplaced):
        load = assignment.loads[index]
        near = [
            shard
            for shard in ring.nearest(assignment.items[index].key, RING_CHOICES)
            if shard in (nearly_empty or assignment.intake)
            and assignment.total[shard] + load <= assignment.fair[shard] * assignment.intake[shard]
            and assignment.allows(index, shard)
            and not assignment.peers(index, shard)
            and assignment.affords(index, shard)
        ]
        if near:
            shard = min(near, key=assignment.pressure)
        else:
            allowed = [shard for shard in assignment.intake if assignment.allows(index, shard)]
            shard = assignment.least_bad(index, allowed or assignment.intake)
        assignment.put(index, shard)
        if not assignment.nearly_empty(shard):
            nearly_empty.discard(shard)
    assignment.minds_second = False
