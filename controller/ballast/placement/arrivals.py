"""Finds the clusters that have no shard or that a rule moves, and gives each one a shard.

The choice is consistent hashing with bounded loads: a cluster's key picks a few shards on a hash
ring, and the least loaded of those that have room gets the cluster.
"""

from bisect import bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

import mmh3

from ballast.model.placement import Item, Reason, Slot
from ballast.placement.assignment import SPARE_CAPACITY, Assignment
from ballast.placement.shares import takes_work

_POINTS_PER_SHARD = 64
# A cluster chooses among this many shards, the next ones on the ring.
_RING_CHOICES = 4


def obey_rules(
    items: Sequence[Item], slots: Sequence[Slot]
) -> tuple[list[int | None], dict[str, Reason]]:
    """Return each cluster's shard once the rules are obeyed, and the reason for each change.

    A pinned cluster gets its pin. One that is new or must leave its shard gets None, to be placed
    later, or the least bad shard at once if none takes work. A cluster that has nowhere else to go
    stays on its shard, if that exists.
    """
    emptying = {slot.shard: slot.emptying for slot in slots}
    takers = {slot.shard for slot in slots if takes_work(slot)}
    keepers = {slot.shard for slot in slots if not slot.emptying}
    at = [item.shard for item in items]
    reasons = {}
    for index, item in enumerate(items):
        if item.shard in keepers and item.fixed_shard is None and item.allowed is None:
            continue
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
            reasons[item.key] = reason
    if not takers:
        _place_anywhere([item.load for item in items], at, slots)
    return at, reasons


def _place_anywhere(loads: Sequence[int], at: list[int | None], slots: Sequence[Slot]) -> None:
    """Fill the gaps in `at` although no shard takes work, since a poor owner beats none."""
    total = Counter[int | None]()
    for load, shard in zip(loads, at, strict=True):
        total[shard] += load

    def drawback(slot: Slot) -> tuple[bool, bool, int]:
        return slot.emptying is Reason.SHARD_CRITICAL, bool(slot.emptying), total[slot.shard]

    for index in sorted(range(len(loads)), key=loads.__getitem__, reverse=True):
        if at[index] is None:
            at[index] = min(slots, key=drawback).shard
            total[at[index]] += loads[index]


def place_unplaced(assignment: Assignment) -> None:
    """Give a shard to each cluster that has none, heaviest first.

    The candidates are the cluster's next few shards on the ring. While any shard is nearly empty,
    only nearly empty ones count. The cluster goes to the least full candidate that stays within its
    fair shares, is allowed, has no member of the cluster's group, and has the memory. If there is
    none, it goes to the least bad of all shards.
    """
    if not assignment.arrivals:
        return
    ring, intake = _cached_ring(tuple(assignment.capacity)), assignment.intake
    nearly_empty = set(filter(assignment.nearly_empty, intake))
    for index in reversed(assignment.arrivals):
        near = [
            (assignment.bulk_total[shard] / assignment.weight[shard], turn, shard)
            for turn, shard in enumerate(ring.nearest(assignment.items[index].key, _RING_CHOICES))
            if shard in (nearly_empty or intake)
        ]
        for _, _, shard in sorted(near):
            if (
                all(
                    m.total[shard] + m.sizes[index] <= m.share[shard] * intake[shard]
                    for m in assignment.measures
                )
                and assignment.allows(index, shard)
                and not assignment.peers(index, shard)
                and assignment.holds(shard, assignment.mib[index], SPARE_CAPACITY)
            ):
                break
        else:
            allowed = [shard for shard in intake if assignment.allows(index, shard)]
            shard = assignment.least_bad(index, allowed or list(intake))
        assignment.put(index, shard)
        if shard in nearly_empty and not assignment.nearly_empty(shard):
            nearly_empty.remove(shard)


def spread_groups(assignment: Assignment) -> None:
    """Even out each group's members over the shards, as far as rules and capacities allow."""
    crowded: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    uneven = {
        group
        for group, count in assignment.members.items()
        if (most := max(count.values())) > 1 and any(count[s] < most - 1 for s in assignment.intake)
    }
    for shard in assignment.weight if uneven else ():
        # The last in each list leaves first: one that moves anyway, or else the lightest.
        for index in sorted(
            assignment.movable_on(shard), key=lambda n: (assignment.has_moved(n), -n)
        ):
            if (group := assignment.items[index].group) in uneven:
                crowded[group][shard].append(index)
    for group, leavers in sorted(crowded.items()):
        _spread_group(assignment, assignment.members[group], leavers)


def _spread_group(
    assignment: Assignment, count: Counter[int], leavers: dict[int, list[int]]
) -> None:
    """Move one group's members from its most crowded shards to ones with at least two fewer.

    `count` is the assignment's own count of members by shard, so it follows each move.
    """
    sources = sorted(leavers, key=count.__getitem__)
    while sources:
        source = sources.pop()
        better = [shard for shard in assignment.intake if count[shard] < count[source] - 1]
        while better and leavers[source]:
            index = leavers[source].pop()
            mib = assignment.mib[index]
            if allowed := [
                shard
                for shard in better
                if assignment.allows(index, shard) and assignment.holds(shard, mib, SPARE_CAPACITY)
            ]:
                assignment.move(index, assignment.least_bad(index, allowed))
                insort(sources, source, key=count.__getitem__)
                break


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
