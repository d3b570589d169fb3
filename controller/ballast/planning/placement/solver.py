"""Where every cluster belongs. docs/algorithm.md gives the reasoning and the guarantees."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter

from msgspec.structs import replace

from ballast.model.placement import Item, Placement, Reason, Slot
from ballast.planning.placement.assignment import Assignment
from ballast.planning.placement.fill import fill_new, top_up
from ballast.planning.placement.rebalance import rebalance
from ballast.planning.placement.ring import Ring
from ballast.planning.placement.shares import Shares, divide, takes

RING_CHOICES = 4
# Dedicating a shard to an oversized cluster changes the shares again. Two rounds are usual.
MOST_ROUNDS = 8

_ring = lru_cache(maxsize=2)(Ring)


def place(items: Sequence[Item], slots: Sequence[Slot], max_load_percent: int = 110) -> Placement:
    """Give every item one of the slots, of which there must be at least one."""
    items = sorted(items, key=attrgetter("key"))
    items.sort(key=attrgetter("load"))
    slots = sorted(slots, key=attrgetter("shard"))
    if any(slot.intake is not None and slot.intake < slot.weight for slot in slots):
        # A lowered intake steers the moves that are due anyway. It must not start any.
        unhindered = _place(items, [replace(s, intake=None) for s in slots], max_load_percent)
        if not unhindered.reasons:
            return unhindered
    return _place(items, slots, max_load_percent)


def _place(items: Sequence[Item], slots: Sequence[Slot], percent: int) -> Placement:
    at, reasons = _start(items, slots)
    shares = divide(items, at, slots, percent)
    for _ in range(MOST_ROUNDS):
        assignment = Assignment(items, at, slots, shares)
        for index in shares.dedicated:
            reasons.setdefault(index, Reason.OVERLOAD)
        _place_unplaced(
            assignment, [index for index in range(len(items)) if index not in assignment.at]
        )
        _settle(assignment, reasons)
        if _recall(assignment, reasons):
            _settle(assignment, reasons)
        before, at = at, [assignment.at[index] for index in range(len(items))]
        if at == before or (again := divide(items, at, slots, percent)) == shares:
            break
        shares = again
    return _outcome(assignment, slots, shares, reasons, percent)


def _start(
    items: Sequence[Item], slots: Sequence[Slot]
) -> tuple[list[int | None], dict[int, Reason]]:
    """Where each cluster is once pins are obeyed, or None if it needs a shard, and why."""
    emptying = {slot.shard: slot.emptying for slot in slots}
    takers = {slot.shard for slot in slots if takes(slot)}
    at: list[int | None] = []
    reasons = {}
    for index, item in enumerate(items):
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
        at.append(item.pin if reason else item.shard)
        if reason:
            reasons[index] = reason
    if not takers:
        _place_anywhere(items, at, slots)
    return at, reasons


def _place_anywhere(items: Sequence[Item], at: list[int | None], slots: Sequence[Slot]) -> None:
    """No shard wants work, but a cluster without an owner is worse than one on a poor shard."""
    total: Counter[int | None] = Counter()
    for item, shard in zip(items, at, strict=True):
        total[shard] += item.load

    def drawback(slot: Slot) -> tuple[bool, bool, int]:
        return slot.emptying is Reason.SHARD_CRITICAL, bool(slot.emptying), total[slot.shard]

    for index in reversed(range(len(items))):
        if at[index] is None:
            at[index] = min(slots, key=drawback).shard
            total[at[index]] += items[index].load


def _place_unplaced(assignment: Assignment, unplaced: Sequence[int]) -> None:
    """Heaviest first, each to the least loaded of its first few shards on the ring."""
    if not unplaced:
        return
    ring = _ring(tuple(assignment.weight))
    nearly_empty = set(filter(assignment.nearly_empty, assignment.intake))
    for index in reversed(unplaced):
        load = assignment.loads[index]
        near = [
            shard
            for shard in ring.nearest(assignment.items[index].key, RING_CHOICES)
            if shard in (nearly_empty or assignment.intake)
            and assignment.total[shard] + load <= assignment.fair[shard] * assignment.intake[shard]
            and assignment.allows(index, shard)
            and not assignment.peers(index, shard)
        ]
        if near:
            shard = min(near, key=assignment.pressure)
        else:
            allowed = [shard for shard in assignment.intake if assignment.allows(index, shard)]
            shard = _least_bad(assignment, index, allowed or assignment.intake)
        assignment.put(index, shard)
        if not assignment.nearly_empty(shard):
            nearly_empty.discard(shard)


def _least_bad(assignment: Assignment, index: int, shards: Iterable[int]) -> int:
    load = assignment.loads[index]

    def drawback(shard: int) -> tuple[int, bool, bool, float]:
        after = assignment.total[shard] + load
        return (
            assignment.peers(index, shard),
            after > assignment.bound[shard],
            load > assignment.room(shard),
            after / assignment.weight[shard] / assignment.intake[shard],
        )

    return min(shards, key=drawback)


def _settle(assignment: Assignment, reasons: dict[int, Reason]) -> None:
    """Repair until a whole pass finds nothing to do, which is why a plan of a plan is empty."""
    while True:
        start = assignment.mark()
        for repair, reason in (
            (_spread_groups, Reason.SPREAD),
            (fill_new, Reason.FILL),
            (_rebalance_shards, Reason.OVERLOAD),
            (top_up, Reason.FILL),
        ):
            mark = assignment.mark()
            repair(assignment)
            for index, _ in assignment.since(mark):
                reasons.setdefault(index, reason)
        if assignment.mark() == start:
            return


def _spread_groups(assignment: Assignment) -> None:
    if not assignment.members:
        return
    crowded = [
        index
        for shard, clusters in assignment.movable.items()
        for index in clusters
        if assignment.peers(index, shard) > 1
    ]
    for index in sorted(
        crowded, key=lambda i: (not assignment.has_moved(i), not assignment.cheap_to_move(i), i)
    ):
        others = assignment.peers(index, assignment.at[index]) - 1
        better = [
            shard
            for shard in assignment.intake
            if assignment.peers(index, shard) < others and assignment.allows(index, shard)
        ]
        if better:
            assignment.move(index, _least_bad(assignment, index, better))


def _rebalance_shards(assignment: Assignment) -> None:
    for shard in sorted(assignment.fair, key=assignment.pressure, reverse=True):
        if assignment.overloaded(shard):
            rebalance(assignment, shard)


def _recall(assignment: Assignment, reasons: Mapping[int, Reason]) -> bool:
    """Cancel the moves off overloaded shards that later moves made needless."""
    start = assignment.mark()
    for index in sorted(reasons, reverse=True):
        origin, here, load = (
            assignment.items[index].shard,
            assignment.at[index],
            assignment.loads[index],
        )
        if (
            reasons[index] is Reason.OVERLOAD
            and origin is not None
            and origin in assignment.fair
            and index in assignment.movable.get(here, ())
            and assignment.may_go(index, origin)
            and assignment.total[origin] + load <= assignment.shed_target[origin]
        ):
            assignment.move(index, origin)
    return assignment.mark() > start


def _outcome(
    assignment: Assignment,
    slots: Sequence[Slot],
    shares: Shares,
    reasons: Mapping[int, Reason],
    percent: int,
) -> Placement:
    items = assignment.items
    # A shard of weight 0 keeps what it has, so whatever it has is within its bound.
    kept = {
        slot.shard: 0.0 if slot.emptying else float(assignment.total[slot.shard]) for slot in slots
    }
    bound = kept | dict(shares.bound)
    # Beside an oversized cluster, the shares of the others shrink. A load that had to be set aside
    # only for that reason, and would fit an even split, is within bounds and not oversized.
    level = sum(assignment.total[s] for s in shares.fair) / (
        sum(assignment.weight[s] for s in shares.fair) or 1
    )
    even = {
        shard: round(level * assignment.weight[shard] * percent / 100, 6) for shard in shares.fair
    }
    for shard, most in even.items():
        if not assignment.movable[shard] and bound[shard] < assignment.total[shard] <= most:
            bound[shard] = most
    widest = max((*shares.bound.values(), *even.values()), default=float("inf"))
    oversized = {item.key for item in items if item.load > widest}
    oversized.update(
        items[i].key for i, shard in shares.dedicated.items() if items[i].load > bound[shard]
    )
    return Placement(
        shards={item.key: assignment.at[index] for index, item in enumerate(items)},
        reasons={
            items[i].key: why for i, why in sorted(reasons.items()) if assignment.has_moved(i)
        },
        fair_share=dict.fromkeys(kept, 0.0) | dict(shares.fair),
        bound=bound,
        giants=frozenset(oversized),
    )
