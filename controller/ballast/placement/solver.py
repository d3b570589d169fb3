"""Where every cluster belongs. docs/internals/algorithm.md has the reasoning and guarantees."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from ballast.model.placement import Bounds, Item, Placement, Priority, Reason, Slot
from ballast.placement.arrivals import obey_rules, place_unplaced
from ballast.placement.assignment import Assignment
from ballast.placement.capacity import packed, past_capacity, relieve_full, unfitting
from ballast.placement.improve import (
    cut_peaks,
    fill_new,
    new_shards,
    relieve_overloaded,
    shed,
    spread_groups,
    top_up,
)
from ballast.placement.second import relieve_second
from ballast.placement.shares import Lineup, Measure, Shares, line_up, pour

# Seating a giant changes the shares again. Two rounds are usual.
MOST_ROUNDS = 8
# A giant changes shards only if that leaves its shard with at most this part of the load.
RESEAT_BELOW = 0.95
# Moving a syncing or lately moved cluster counts as moving this many times its load.
RELUCTANCE = 1.5

# Holding back what does not fit changes the plan for the rest. One more round is usual.
MOST_REPLANS = 4
_LOAD = attrgetter("load")
_EXCHANGED = {Reason.OVERLOAD: Reason.MEMORY, Reason.MEMORY: Reason.OVERLOAD}
# These moves are due whatever the balance, so one that does not fit is worth telling.
_DUE = (Reason.SHARD_CRITICAL, Reason.OUT_OF_MEMORY, Reason.DRAIN, Reason.PIN, Reason.NOT_ALLOWED)


def _bounds(
    assignment: Assignment,
    slots: Sequence[Slot],
    percent: int,
    shares: Shares,
    sizes: Sequence[int],
    total: Mapping[int, int],
) -> Bounds:
    items, weight = assignment.items, assignment.weight
    # A shard of weight 0 keeps what it has, so whatever it has is within its bound.
    kept = {slot.shard: 0.0 if slot.emptying else float(total[slot.shard]) for slot in slots}
    bound = kept | dict(shares.bound)
    # A giant shrinks the others' shares. A load that is over its bound only for that reason, and
    # would fit an even split, counts as within bounds.
    level = sum(total[s] for s in shares.fair) / (sum(weight[s] for s in shares.fair) or 1)
    even = {shard: round(level * weight[shard] * percent / 100, 6) for shard in shares.fair}
    for shard, most in even.items():
        if bound[shard] < total[shard] <= most and shares.seats.keys() >= {
            *assignment.unpinned(shard)
        }:
            bound[shard] = most
    widest = max((*shares.bound.values(), *even.values()), default=float("inf"))
    giants = {items[i].key for i in shares.seats if sizes[i] > bound[assignment.at[i]]}
    if max(sizes, default=0) > widest:
        giants.update(item.key for item, size in zip(items, sizes, strict=True) if size > widest)
    return Bounds(dict.fromkeys(kept, 0.0) | dict(shares.fair), bound, frozenset(giants))


def outcome(
    assignment: Assignment, slots: Sequence[Slot], reasons: Mapping[int, Reason], percent: int
) -> Placement:
    """The first measure stands as the load, and the second as memory."""
    items, second = assignment.items, assignment.second
    first = _bounds(
        assignment, slots, percent, assignment.shares, assignment.loads, assignment.total
    )
    return Placement(
        shards={item.key: assignment.at[index] for index, item in enumerate(items)},
        reasons={
            items[i].key: why for i, why in sorted(reasons.items()) if assignment.has_moved(i)
        },
        fair_share=first.fair_share,
        bound=first.bound,
        giants=first.giants,
        memory=_bounds(assignment, slots, percent, second.shares, second.sizes, second.total)
        if second
        else None,
    )


def solve(
    items: Sequence[Item],
    slots: Sequence[Slot],
    percent: int,
    first: Measure,
    second: Measure | None = None,
) -> Placement:
    """Bounds the first measure and, as far as that allows, the second."""
    lineup, slots = line_up(items, first, second), sorted(slots, key=attrgetter("shard"))
    if any(slot.intake is not None and slot.intake < slot.weight for slot in slots):
        # A lowered intake steers the moves that are due anyway. It must not start any.
        unhindered = _place(lineup, [replace(s, intake=None) for s in slots], percent)
        if not unhindered.reasons:
            return unhindered
    return _place(lineup, slots, percent)


def _place(lineup: Lineup, slots: Sequence[Slot], percent: int) -> Placement:
    """Plan as if nothing were syncing. Go around what is only for little cost and no worse peak."""
    direct, reasons = _solve(lineup, slots, percent)
    if any(lineup.items[index].reluctant and direct.has_moved(index) for index in reasons):
        detour, its_reasons = _solve(lineup, slots, percent, sparing=True)
        if _cost(detour) <= _cost(direct) and detour.peak_over_bound() <= direct.peak_over_bound():
            return outcome(detour, slots, its_reasons, percent)
    return outcome(direct, slots, reasons, percent)


def _cost(assignment: Assignment) -> float:
    return sum(
        load * (RELUCTANCE if assignment.items[index].reluctant else 1)
        for index, load in enumerate(assignment.loads)
        if assignment.has_moved(index)
    )


def _solve(
    lineup: Lineup, slots: Sequence[Slot], percent: int, sparing: bool = False
) -> tuple[Assignment, dict[int, Reason]]:
    """With `sparing`, a first round holds the reluctant clusters where they are."""
    at, reasons = obey_rules(lineup, slots)
    shares_at = partial(pour, lineup, lineup.loads, slots=slots, percent=percent)
    if sparing:
        held = {i for i, item in enumerate(lineup.items) if item.reluctant and at[i] is not None}
        staying = Assignment(lineup, at, slots, shares_at(at, reseat=False), percent, held)
        at = _balance(staying, reasons).positions()
    shares = shares_at(at)
    for _ in range(MOST_ROUNDS):
        tried = dict(reasons)
        assignment = _balance(Assignment(lineup, at, slots, shares, percent), tried)
        if _reseated_in_vain(assignment, at):
            tried, shares = reasons, shares_at(at, reseat=False)
            assignment = _balance(Assignment(lineup, at, slots, shares, percent), tried)
        before, at, reasons = at, assignment.positions(), tried
        if at == before:
            break
        shares = shares_at(at)
        if shares == assignment.shares and not _reseated(shares, at):
            break
    return assignment, reasons


def _reseated(shares: Shares, at: Sequence[int | None]) -> dict[int, int]:
    """The giants that these shares take off a shard, each with that shard."""
    return {
        index: here
        for index, seat in shares.seats.items()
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
    for index in assignment.shares.seats:
        reasons.setdefault(index, Reason.OVERLOAD)
    place_unplaced(assignment)
    _settle(assignment, reasons)
    if _recall(assignment, reasons):
        _settle(assignment, reasons)
    return assignment


def _settle(assignment: Assignment, reasons: dict[int, Reason]) -> None:
    """Repair until a whole pass finds nothing to do, which is why a plan of a plan is empty."""

    def changes(repair: Callable[[Assignment], None], reason: Reason) -> bool:
        mark = assignment.mark()
        repair(assignment)
        for index, _ in assignment.since(mark):
            reasons.setdefault(index, reason)
        return assignment.mark() > mark

    while True:
        new = new_shards(assignment)
        changed = changes(relieve_full, Reason.OVER_CAPACITY)
        changed |= changes(partial(spread_groups, new=new), Reason.SPREAD)
        changed |= changes(partial(fill_new, new=new), Reason.FILL)
        changed |= changes(_relieve_within_both, Reason.OVERLOAD)
        changed |= changes(relieve_overloaded, Reason.OVERLOAD)
        changed |= changes(top_up, Reason.FILL)
        changed = changed or changes(cut_peaks, Reason.OVERLOAD)
        if not changed and not changes(relieve_second, Reason.MEMORY):
            return


def _relieve_within_both(assignment: Assignment) -> None:
    if assignment.second:
        assignment.minds_second = True
        for shard in filter(assignment.overloaded, assignment.fair):
            shed(assignment, shard, lambda _: True)
        assignment.minds_second = False


def _recall(assignment: Assignment, reasons: Mapping[int, Reason]) -> bool:
    """Cancel the moves off overloaded shards that later moves made needless."""
    start, assignment.minds_second = assignment.mark(), True
    for index in sorted(reasons, reverse=True):
        origin, here = assignment.items[index].shard, assignment.at[index]
        if (
            reasons[index] is Reason.OVERLOAD
            and origin is not None
            and origin in assignment.fair
            and index in assignment.movable.get(here, ())
            and assignment.may_go(index, origin)
            and assignment.total[origin] + assignment.loads[index] <= assignment.shed_target[origin]
        ):
            assignment.move(index, origin)
    assignment.minds_second = False
    return assignment.mark() > start


def place(
    items: Sequence[Item],
    slots: Sequence[Slot],
    max_load_percent: int = 110,
    priority: Priority = Priority.LOAD_ALONE,
) -> Placement:
    """Give every item one of the slots, of which there must be at least one."""
    items = _keeping_largest(items, slots)
    if all(slot.capacity is None for slot in slots):
        return _by_priority(items, slots, max_load_percent, priority)
    placement = _within_capacity(items, slots, max_load_percent, priority)
    if not (lack := lacking(items, slots, placement)):
        return placement
    # Balance gives way where it would leave a cluster behind, or a pod past its capacity.
    for other in _rescues(items, slots, max_load_percent, priority):
        if (its_lack := lacking(items, slots, other)) < lack / 2:
            placement, lack = other, its_lack
    for _ in range(MOST_REPLANS):
        # The room that was kept for what stays after all may suit a smaller cluster.
        moved = [replace(item, shard=placement.shards[item.key]) for item in items]
        again = _within_capacity(moved, slots, max_load_percent, priority)
        if not again.reasons or unfitting(items, slots, again.shards):
            stranded = placement.stranded if again.reasons else again.stranded
            return replace(
                again, shards=placement.shards, reasons=placement.reasons, stranded=stranded
            )
        reasons = {**again.reasons, **placement.reasons}
        changed = (item.key for item in items if again.shards[item.key] != item.shard)
        placement = replace(again, reasons={key: reasons[key] for key in changed})
    return placement


def lacking(items: Sequence[Item], slots: Sequence[Slot], placement: Placement) -> int:
    """A measure of the memory that is missing, which is 0 only if none is."""
    used = Counter[int]()
    for item in items:
        used[placement.shards[item.key]] += item.memory
    return sum(past_capacity(slots, used).values()) + sum(placement.stranded.values())


def _rescues(
    items: Sequence[Item], slots: Sequence[Slot], percent: int, priority: Priority
) -> Iterator[Placement]:
    if seats := packed(items, slots):
        steered = [
            replace(i, allowed=frozenset([seats[i.key]])) if i.key in seats else i for i in items
        ]
        yield _within_capacity(steered, slots, percent, priority)
    # The capacity only holds back moves here, since it would keep some from making room.
    level = _by_priority(
        items, [replace(s, capacity=None) for s in slots], 100, Priority.MEMORY_FIRST
    )
    if not unfitting(items, slots, level.shards):
        reasons = {
            key: Reason.OVER_CAPACITY if why.rebalances else why
            for key, why in level.reasons.items()
        }
        yield replace(level, reasons=reasons)


def _keeping_largest(items: Sequence[Item], slots: Sequence[Slot]) -> Sequence[Item]:
    if not (keeping := {slot.shard for slot in slots if slot.keeps_largest}):
        return items
    there = sorted(
        (i for i in items if i.shard in keeping), key=attrgetter("memory", "load", "key")
    )
    largest = {item.key for item in {item.shard: item for item in there}.values()}
    return [
        replace(item, pin=item.shard) if item.key in largest and item.pin is None else item
        for item in items
    ]


def _within_capacity(
    items: Sequence[Item], slots: Sequence[Slot], percent: int, priority: Priority
) -> Placement:
    origin, stranded = {item.key: item.shard for item in items}, dict[str, int]()
    for _ in range(MOST_REPLANS):
        placement = _by_priority(items, slots, percent, priority)
        if not placement.reasons or not (stuck := unfitting(items, slots, placement.shards)):
            return replace(placement, stranded=stranded)
        due = {key: lack for key, lack in stuck.items() if placement.reasons[key] in _DUE}
        stranded |= due
        held: Mapping[str, int] = due or stuck
        items = [replace(item, pin=item.shard) if item.key in held else item for item in items]
    staying = {key: shard for key in stuck if (shard := origin[key]) is not None}
    reasons = {key: why for key, why in placement.reasons.items() if key not in stuck}
    return replace(
        placement, shards={**placement.shards, **staying}, reasons=reasons, stranded=stranded
    )


def _by_priority(
    items: Sequence[Item], slots: Sequence[Slot], percent: int, priority: Priority
) -> Placement:
    if priority is Priority.LOAD_ALONE:
        return solve(items, slots, percent, _LOAD)
    if priority is Priority.LOAD_FIRST:
        return solve(items, slots, percent, lambda item: item.load or 1, attrgetter("memory"))
    solved = solve(items, slots, percent, lambda item: item.memory or 1, _LOAD)
    assert solved.memory
    return Placement(
        shards=solved.shards,
        reasons={key: _EXCHANGED.get(why, why) for key, why in solved.reasons.items()},
        fair_share=solved.memory.fair_share,
        bound=solved.memory.bound,
        giants=solved.memory.giants,
        memory=Bounds(solved.fair_share, solved.bound, solved.giants),
    )
