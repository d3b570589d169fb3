"""Finds the clusters that have no shard or must leave theirs, and gives each one a shard.

The choice is consistent hashing with bounded loads: a cluster's key picks a few shards on a hash
ring, and the least loaded of those that have room gets the cluster.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache

import mmh3

from ballast.model.placement import Reason, Slot
from ballast.placement.assignment import Assignment
from ballast.placement.shares import SortedItems, takes_work, totals_at

_POINTS_PER_SHARD = 64
# A cluster chooses among this many shards, the next ones on the ring.
_RING_CHOICES = 4


def obey_rules(
    clusters: SortedItems, slots: Sequence[Slot]
) -> tuple[list[int | None], dict[int, Reason]]:
    """Return each cluster's shard once the rules are obeyed, and the reason for each change.

    A pinned cluster is on its pin. One that is new or must leave its shard has None, unless no
    shard takes work. A cluster stays on a shard that exists if it has nowhere else to go.
    """
    emptying = {slot.shard: slot.emptying for slot in slots}
    takers = {slot.shard for slot in slots if takes_work(slot)}
    keepers = {slot.shard for slot in slots if not slot.emptying}
    at = [item.shard for item in clusters.items]
    displaced = [index for index, shard in enumerate(at) if shard not in keepers]
    reasons = {}
    for index in sorted({*clusters.with_rules, *displaced}):
        item = clusters.items[index]
        reason = None
        if item.fixed_shard is not None:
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
            at[index] = item.fixed_shard
            reasons[index] = reason
    if not takers:
        _place_anywhere(clusters.loads, at, slots)
    return at, reasons


def _place_anywhere(loads: Sequence[int], at: list[int | None], slots: Sequence[Slot]) -> None:
    """Fill the gaps in `at` although no shard takes work, since a poor owner beats none."""
    total = totals_at(loads, at)

    def drawback(slot: Slot) -> tuple[bool, bool, int]:
        return slot.emptying is Reason.SHARD_CRITICAL, bool(slot.emptying), total[slot.shard]

    for index in reversed(range(len(loads))):
        if at[index] is None:
            at[index] = min(slots, key=drawback).shard
            total[at[index]] += loads[index]


def place_unplaced(assignment: Assignment) -> None:
    """Give a shard to each cluster that has none, heaviest first.

    A cluster goes to the least loaded of its next few shards on the ring that it suits and that
    stay within their fair shares. While any shard is nearly empty, only such shards count. If none
    of the few will do, the cluster goes to the least bad of all shards.
    """
    unplaced = [index for index in range(len(assignment.items)) if index not in assignment.at]
    if not unplaced:
        return
    ring = _cached_ring(tuple(assignment.weight))
    nearly_empty = set(filter(assignment.nearly_empty, assignment.intake))
    assignment.enforces_second = True
    for index in reversed(unplaced):
        load = assignment.loads[index]
        near = [
            shard
            for shard in ring.nearest(assignment.items[index].key, _RING_CHOICES)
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
    assignment.enforces_second = False


def point(text: str) -> int:
    """Return the text's position on the ring, which is the same in every process."""
    return mmh3.hash64(text.encode(errors="surrogatepass"), signed=False)[0]


class Ring:
    """A consistent-hashing ring of shards."""

    def __init__(self, shards: Iterable[int]) -> None:
        points = sorted(
            (point(f"shard-{shard}/{replica}"), shard)
            for shard in shards
            for replica in range(_POINTS_PER_SHARD)
        )
        self._points = [position for position, _ in points]
        self._owners = [shard for _, shard in points]

    def nearest(self, key: str, count: int) -> list[int]:
        """Return the first `count` different shards clockwise from the key, or all if fewer."""
        size = len(self._owners)
        count = min(count, size // _POINTS_PER_SHARD)
        at = bisect_right(self._points, point(key))
        found: list[int] = []
        while len(found) < count:
            shard = self._owners[at % size]
            if shard not in found:
                found.append(shard)
            at += 1
        return found


_cached_ring = lru_cache(maxsize=2)(Ring)
