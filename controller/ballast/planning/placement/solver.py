"""Where every cluster belongs. docs/algorithm.md gives the reasoning and the guarantees."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from operator import attrgetter

from msgspec.structs import replace

from ballast.model.placement import Item, Placement, Reason, Slot
from ballast.planning.placement.assignment import Assignment
from ballast.planning.placement.fill import fill_new, new_shards, top_up
from ballast.planning.placement.peaks import cut_peaks
from ballast.planning.placement.rebalance import relieve_overloaded
from ballast.planning.placement.ring import Ring
from ballast.planning.placement.shares import Shares, divide, takes
from ballast.planning.placement.spread import spread_groups

RING_CHOICES = 4
# Dedicating a shard to an oversized cluster changes the shares again. Two rounds are usual.
MOST_ROUNDS = 8
# A giant changes shards only if that leaves its shard with at most this part of the load.
RESEAT_BELOW = 0.95
# Moving a syncing or lately moved cluster counts as moving this many times its load.
RELUCTANCE = 1.5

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
    """Plan as if nothing were syncing, and go around what is only if that costs little more."""
    direct = _solve(items, slots, percent)
    if not direct.reasons or not any(i.reluctant and i.key in direct.reasons for i in items):
        return direct

    def cost(placement: Placement) -> float:
        moved = (item for item in items if item.key in placement.reasons)
        return sum(item.load * (RELUCTANCE if item.reluctant else 1) for item in moved)

    return min(_solve(items, slots, percent, sparing=True), direct, key=cost)


def _solve(
    items: Sequence[Item], slots: Sequence[Slot], percent: int, sparing: bool = False
) -> Placement:
    at, reasons = _start(items, slots)
    shares = divide(items, at, slots, percent)
    if sparing:
        held = [
            replace(item, pin=shard) if item.reluctant and shard is not None else item
            for item, shard in zip(items, at, strict=True)
        ]
        staying = divide(items, at, slots, percent, reseat=False)
        at = _balance(Assignment(held, at, slots, staying), reasons).positions()
        shares = divide(items, at, slots, percent)
    for _ in range(MOST_ROUNDS):
        tried = dict(reasons)
        assignment = _balance(Assignment(items, at, slots, shares), tried)
        if _reseated_in_vain(assignment, at):
            tried, shares = reasons, divide(items, at, slots, percent, reseat=False)
            assignment = _balance(Assignment(items, at, slots, shares), tried)
        before, at, reasons = at, assignment.positions(), tried
        if at == before:
            break
        shares = divide(items, at, slots, percent)
        if shares == assignment.shares and not _reseated(shares, at):
            break
    return _outcome(assignment, slots, reasons, percent)


def _reseated(shares: Shares, at: Sequence[int | None]) -> dict[int, int]:
    """The giants that these shares take off a shard, each with that shard."""
    return {
        index: here
        for index, seat in shares.dedicated.items()
        if (here := at[index]) is not None and here != seat
    }


def _reseated_in_vain(assignment: Assignment, before: Sequence[int | None]) -> bool:
    """A giant's seat is chosen on the hope that others make way, which their rules may forbid."""
    if not (left := _reseated(assignment.shares, before)):
        return False
    total: Counter[int | None] = Counter()
    for load, shard in zip(assignment.loads, before, strict=True):
        total[shard] += load
    was = max(total[shard] / assignment.weight[shard] for shard in left.values())
    return max(assignment.pressure(assignment.at[index]) for index in left) > RESEAT_BELOW * was


def _balance(assignment: Assignment, reasons: dict[int, Reason]) -> Assignment:
    """Carry out every step under one set of shares, and add the reason for each move."""
    for index in assignment.shares.dedicated:
        reasons.setdefault(index, Reason.OVERLOAD)
    _place_unplaced(assignment)
    _settle(assignment, reasons)
    if _recall(assignment, reasons):
        _settle(assignment, reasons)
    return assignment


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


def _place_unplaced(assignment: Assignment) -> None:
    """Heaviest first, each to the least loaded of its first few shards on the ring."""
    unplaced = [index for index in range(len(assignment.items)) if index not in assignment.at]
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
            shard = assignment.least_bad(index, allowed or assignment.intake)
        assignment.put(index, shard)
        if not assignment.nearly_empty(shard):
            nearly_empty.discard(shard)


def _settle(assignment: Assignment, reasons: dict[int, Reason]) -> None:
    """Repair until a whole pass finds nothing to do, which is why a plan of a plan is empty."""
    while True:
        start, new = assignment.mark(), new_shards(assignment)
        for repair, reason in (
            (partial(spread_groups, new=new), Reason.SPREAD),
            (partial(fill_new, new=new), Reason.FILL),
            (relieve_overloaded, Reason.OVERLOAD),
            (top_up, Reason.FILL),
        ):
            mark = assignment.mark()
            repair(assignment)
            for index, _ in assignment.since(mark):
                reasons.setdefault(index, reason)
        if assignment.mark() == start:
            cut_peaks(assignment)
            for index, _ in assignment.since(start):
                reasons.setdefault(index, Reason.OVERLOAD)
        if assignment.mark() == start:
            return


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
    assignment: Assignment, slots: Sequence[Slot], reasons: Mapping[int, Reason], percent: int
) -> Placement:
    items, shares = assignment.items, assignment.shares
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
        items[i].key for i in shares.dedicated if items[i].load > bound[assignment.at[i]]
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
