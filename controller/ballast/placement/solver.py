"""Decides where every cluster belongs, by running the other modules' steps in order.

The file reads from the outside in. Each of these functions calls the next, often more than once:

    place              Tries other plans if the first leaves memory missing.
    _within_capacity   Holds back the moves that would not fit at their turn.
    _by_priority       Chooses which of load and memory is the first measure.
    _solve             Keeps a lowered intake from starting moves.
    _spare_reluctant   Compares the plan with one that leaves reluctant clusters alone.
    _run_rounds        Obeys the rules, and balances until the shares stop changing.
    _balance           Places the clusters that have no shard, and repairs until nothing changes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from ballast.model.placement import Bounds, Item, Placement, Priority, Reason, Slot
from ballast.placement.arrivals import obey_rules, place_unplaced
from ballast.placement.assignment import Assignment
from ballast.placement.capacity import (
    mib_as_placed,
    moves_without_room,
    pack_leavers,
    past_capacity,
    relieve_full,
)
from ballast.placement.improve import (
    cut_peaks,
    fill_new,
    new_shards,
    relieve_overloaded,
    relieve_within_both,
    spread_groups,
    top_up,
)
from ballast.placement.second import relieve_second
from ballast.placement.shares import (
    Measure,
    Positions,
    Shares,
    SortedItems,
    fair_shares,
    sort_items,
    totals_at,
)

# Keeping within the pods' capacity.

# Holding back what does not fit changes the plan for the rest. One more plan is usually enough.
_MOST_REPLANS = 4
# These moves are due whatever the balance, so one that does not fit is reported as stranded.
_DUE = (Reason.SHARD_CRITICAL, Reason.OUT_OF_MEMORY, Reason.DRAIN, Reason.PIN, Reason.NOT_ALLOWED)


def place(
    items: Sequence[Item],
    slots: Sequence[Slot],
    max_load_percent: int = 110,
    priority: Priority = Priority.LOAD_ALONE,
) -> Placement:
    """Give every item one of the slots, of which there must be at least one.

    An item stays where it is unless a rule, a bound, a capacity or a nearly empty shard calls for
    a move. A shard's bound is `max_load_percent` of its fair share.
    """
    if all(slot.capacity is None for slot in slots):
        return _by_priority(items, slots, max_load_percent, priority)
    placement = _within_capacity(items, slots, max_load_percent, priority)
    lack = missing_capacity(items, slots, placement)
    if lack <= 2 * _lack_of_any_plan(items, slots):
        return placement
    # Balance gives way where it would strand a cluster, or leave a pod past its capacity.
    for other in _fallback_plans(items, slots, max_load_percent, priority):
        if (its_lack := missing_capacity(items, slots, other)) < lack / 2:
            placement = other
            lack = its_lack
    for _ in range(_MOST_REPLANS):
        # Plan again from the result: the room that was kept for a cluster which stays after all
        # may suit a smaller one.
        moved = [replace(item, shard=placement.shards[item.key]) for item in items]
        again = _within_capacity(moved, slots, max_load_percent, priority)
        if not again.reasons or moves_without_room(items, slots, again.shards):
            stranded = placement.stranded if again.reasons else again.stranded
            return replace(
                again, shards=placement.shards, reasons=placement.reasons, stranded=stranded
            )
        reasons = {**again.reasons, **placement.reasons}
        changed = (item.key for item in items if again.shards[item.key] != item.shard)
        placement = replace(again, reasons={key: reasons[key] for key in changed})
    return placement


def missing_capacity(items: Sequence[Item], slots: Sequence[Slot], placement: Placement) -> int:
    """Return a rough sum of the MiB that a placement lacks, which is 0 only if it lacks none.

    The sum is of the pods' excess over their capacity, and of what stranded clusters lack.
    """
    used = mib_as_placed(items, placement.shards)
    return sum(past_capacity(slots, used).values()) + sum(placement.stranded.values())


def _lack_of_any_plan(items: Sequence[Item], slots: Sequence[Slot]) -> float:
    """Return the MiB by which the clusters outgrow all the pods together, which no plan mends."""
    return max(0, sum(item.memory for item in items) - sum(max(0, s.room()) for s in slots))


def _fallback_plans(
    items: Sequence[Item], slots: Sequence[Slot], percent: int, priority: Priority
) -> Iterator[Placement]:
    """Yield up to two plans that put fitting the pods before balance.

    The first packs the clusters of emptying shards by memory. The second levels all memory.
    """
    if packed := pack_leavers(items, slots):
        steered = [
            replace(i, allowed=frozenset([packed[i.key]])) if i.key in packed else i for i in items
        ]
        yield _within_capacity(steered, slots, percent, priority)
    # The capacities are checked only afterwards. In the search, they would forbid some of the
    # moves that make room.
    unlimited = [replace(slot, capacity=None) for slot in slots]
    level = _by_priority(items, unlimited, 100, Priority.MEMORY_FIRST)
    if not moves_without_room(items, slots, level.shards):
        reasons = {
            key: Reason.OVER_CAPACITY if why.rebalances else why
            for key, why in level.reasons.items()
        }
        yield replace(level, reasons=reasons)


def _within_capacity(
    items: Sequence[Item], slots: Sequence[Slot], percent: int, priority: Priority
) -> Placement:
    """Return a plan without the moves that would not fit at their turn.

    A cluster whose move does not fit is pinned where it is, and the rest are planned again. While
    any due move does not fit, only the due moves are held back.
    """
    origin = {item.key: item.shard for item in items}
    stranded: dict[str, int] = {}
    for _ in range(_MOST_REPLANS):
        placement = _by_priority(items, slots, percent, priority)
        if not placement.reasons or not (
            stuck := moves_without_room(items, slots, placement.shards)
        ):
            return replace(placement, stranded=stranded)
        due = {key: lack for key, lack in stuck.items() if placement.reasons[key] in _DUE}
        stranded |= due
        held: Mapping[str, int] = due or stuck
        items = [
            replace(item, fixed_shard=item.shard) if item.key in held else item for item in items
        ]
    staying = {key: shard for key in stuck if (shard := origin[key]) is not None}
    reasons = {key: why for key, why in placement.reasons.items() if key not in stuck}
    return replace(
        placement, shards={**placement.shards, **staying}, reasons=reasons, stranded=stranded
    )


# Choosing the measures, and choosing among plans.

_LOAD = attrgetter("load")
_SWAPPED_REASONS = {Reason.OVERLOAD: Reason.MEMORY, Reason.MEMORY: Reason.OVERLOAD}
# Moving a reluctant cluster counts as moving this many times its load.
_RELUCTANCE = 1.5


def _by_priority(
    items: Sequence[Item], slots: Sequence[Slot], percent: int, priority: Priority
) -> Placement:
    """Solve with the measures in the order that the priority gives them."""
    if priority is Priority.LOAD_ALONE:
        return _solve(items, slots, percent, _LOAD)
    if priority is Priority.LOAD_FIRST:
        return _solve(items, slots, percent, lambda item: item.load or 1, attrgetter("memory"))
    solved = _solve(items, slots, percent, lambda item: item.memory or 1, _LOAD)
    # `_solve` has reported memory as load and load as memory, so swap them back.
    assert solved.memory
    return Placement(
        shards=solved.shards,
        reasons={key: _SWAPPED_REASONS.get(why, why) for key, why in solved.reasons.items()},
        fair_share=solved.memory.fair_share,
        bound=solved.memory.bound,
        giants=solved.memory.giants,
        memory=Bounds(solved.fair_share, solved.bound, solved.giants),
    )


def _solve(
    items: Sequence[Item],
    slots: Sequence[Slot],
    percent: int,
    first: Measure,
    second: Measure | None = None,
) -> Placement:
    """Return a plan that bounds the first measure and, as far as that allows, the second.

    The result reports the first measure as load and the second as memory, whichever they are.
    """
    clusters = sort_items(items, first, second)
    slots = sorted(slots, key=attrgetter("shard"))
    if any(slot.intake is not None and slot.intake < slot.weight for slot in slots):
        # A lowered intake steers the moves that are due anyway. It must not start any.
        unhindered = _spare_reluctant(clusters, [replace(s, intake=None) for s in slots], percent)
        if not unhindered.reasons:
            return unhindered
    return _spare_reluctant(clusters, slots, percent)


def _spare_reluctant(clusters: SortedItems, slots: Sequence[Slot], percent: int) -> Placement:
    """Plan as if no cluster were reluctant. If that moves one, plan again to avoid moving them.

    The second plan wins only if it costs no more and leaves no higher peak.
    """
    direct, reasons = _run_rounds(clusters, slots, percent)
    if any(clusters.items[index].reluctant and direct.has_moved(index) for index in reasons):
        detour, its_reasons = _run_rounds(clusters, slots, percent, hold_reluctant=True)
        if _cost(detour) <= _cost(direct) and detour.peak_over_bound() <= direct.peak_over_bound():
            return _as_placement(detour, slots, its_reasons, percent)
    return _as_placement(direct, slots, reasons, percent)


def _cost(assignment: Assignment) -> float:
    """Return the load that the plan moves, in which reluctant clusters count for more."""
    return sum(
        load * (_RELUCTANCE if assignment.items[index].reluctant else 1)
        for index, load in enumerate(assignment.loads)
        if assignment.has_moved(index)
    )


# Making one plan.

# Seating a giant changes the shares again. Two rounds are usually enough.
_MOST_ROUNDS = 8
# A giant changes shards only if its new shard has at most this part of the old one's pressure.
_RESEAT_BELOW = 0.95


def _run_rounds(
    clusters: SortedItems, slots: Sequence[Slot], percent: int, hold_reluctant: bool = False
) -> tuple[Assignment, dict[int, Reason]]:
    """Compute the shares and balance under them, in rounds, until the shares stop changing.

    Return the result and the reasons by index, which may include clusters that end where they
    began. With `hold_reluctant`, an extra first round leaves reluctant clusters where they are.
    """
    at, reasons = obey_rules(clusters, slots)
    shares_at = partial(fair_shares, clusters, clusters.loads, slots=slots, percent=percent)
    if hold_reluctant:
        held = {i for i, item in enumerate(clusters.items) if item.reluctant and at[i] is not None}
        staying = Assignment(clusters, at, slots, shares_at(at, reseat=False), percent, held)
        at = _balance(staying, reasons).positions()
    shares = shares_at(at)
    for _ in range(_MOST_ROUNDS):
        trial_reasons = dict(reasons)
        assignment = _balance(Assignment(clusters, at, slots, shares, percent), trial_reasons)
        if _reseated_in_vain(assignment, at):
            shares = shares_at(at, reseat=False)
            assignment = _balance(Assignment(clusters, at, slots, shares, percent), reasons)
        else:
            reasons = trial_reasons
        before, at = at, assignment.positions()
        if at == before:
            break
        shares = shares_at(at)
        if shares == assignment.shares and not _reseated(shares, at):
            break
    return assignment, reasons


def _reseated(shares: Shares, at: Positions) -> dict[int, int]:
    """Return the giants that these shares move, each with the shard that it leaves."""
    return {
        index: here
        for index, seat in shares.seats.items()
        if (here := at[index]) is not None and here != seat
    }


def _reseated_in_vain(assignment: Assignment, before: Positions) -> bool:
    """Return whether giants have changed shards for too small a gain.

    A seat is chosen in the hope that other clusters make way, which their rules may forbid.
    """
    if not (left := _reseated(assignment.shares, before)):
        return False
    total = totals_at(assignment.loads, before)
    was = max(total[shard] / assignment.weight[shard] for shard in left.values())
    return max(assignment.pressure(assignment.at[index]) for index in left) > _RESEAT_BELOW * was


def _balance(assignment: Assignment, reasons: dict[int, Reason]) -> Assignment:
    """Carry out every step under one set of shares, and add each move's reason to `reasons`."""
    for index in assignment.shares.seats:
        reasons.setdefault(index, Reason.OVERLOAD)
    place_unplaced(assignment)
    _repair(assignment, reasons)
    if _undo_needless_relief(assignment, reasons):
        _repair(assignment, reasons)
    return assignment


def _repair(assignment: Assignment, reasons: dict[int, Reason]) -> None:
    """Run the repairs until a whole pass moves nothing, so that planning again finds no move.

    A cluster keeps the reason of the first repair that moved it.
    """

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
        changed |= changes(relieve_within_both, Reason.OVERLOAD)
        changed |= changes(relieve_overloaded, Reason.OVERLOAD)
        changed |= changes(top_up, Reason.FILL)
        # Each of the last two repairs runs only once all before it have nothing left to do.
        changed = changed or changes(cut_peaks, Reason.OVERLOAD)
        changed = changed or changes(relieve_second, Reason.MEMORY)
        if not changed:
            return


def _undo_needless_relief(assignment: Assignment, reasons: Mapping[int, Reason]) -> bool:
    """Send clusters back to overloaded shards that have room again. Return whether any went."""
    start = assignment.mark()
    assignment.enforces_second = True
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
    assignment.enforces_second = False
    return assignment.mark() > start


# Reporting the result.


def _as_placement(
    assignment: Assignment, slots: Sequence[Slot], reasons: Mapping[int, Reason], percent: int
) -> Placement:
    """Return the assignment by key, with its first measure as load and its second as memory."""
    items = assignment.items
    bounds = partial(_reported_bounds, assignment, slots, percent)
    first = bounds(assignment.shares, assignment.loads, assignment.total)
    second = assignment.second
    return Placement(
        shards={item.key: assignment.at[index] for index, item in enumerate(items)},
        reasons={
            items[i].key: why for i, why in sorted(reasons.items()) if assignment.has_moved(i)
        },
        fair_share=first.fair_share,
        bound=first.bound,
        giants=first.giants,
        memory=bounds(second.shares, second.sizes, second.total) if second else None,
    )


def _reported_bounds(
    assignment: Assignment,
    slots: Sequence[Slot],
    percent: int,
    shares: Shares,
    sizes: Sequence[int],
    total: Mapping[int, int],
) -> Bounds:
    """Return the shares, bounds and giants of one measure, for every shard, as users see them."""
    items = assignment.items
    weight = assignment.weight
    # A shard of weight 0 keeps what it has, so whatever it has is within its bound.
    kept = {slot.shard: 0.0 if slot.emptying else float(total[slot.shard]) for slot in slots}
    bound = kept | dict(shares.bound)
    # A giant shrinks the others' shares. A shard that is over its bound only for that reason, has
    # nothing to shed and would be within the bound of an even split is given that bound.
    level = sum(total[s] for s in shares.fair) / (sum(weight[s] for s in shares.fair) or 1)
    even = {shard: round(level * weight[shard] * percent / 100, 6) for shard in shares.fair}
    for shard, most in even.items():
        within_even_split = bound[shard] < total[shard] <= most
        if within_even_split and all(i in shares.seats for i in assignment.unpinned(shard)):
            bound[shard] = most
    widest = max((*shares.bound.values(), *even.values()), default=float("inf"))
    giants = {items[i].key for i in shares.seats if sizes[i] > bound[assignment.at[i]]}
    if max(sizes, default=0) > widest:
        giants.update(item.key for item, size in zip(items, sizes, strict=True) if size > widest)
    return Bounds(dict.fromkeys(kept, 0.0) | dict(shares.fair), bound, frozenset(giants))
