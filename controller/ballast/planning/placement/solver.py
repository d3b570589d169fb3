"""Where every cluster belongs. docs/internals/algorithm.md has the reasoning and guarantees."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from ballast.model.placement import Item, Placement, Reason, Slot
from ballast.planning.placement.arrivals import obey_rules, place_unplaced
from ballast.planning.placement.assignment import Assignment
from ballast.planning.placement.capacity import relieve_full
from ballast.planning.placement.fill import fill_new, new_shards, top_up
from ballast.planning.placement.lineup import Lineup, Measure, line_up
from ballast.planning.placement.outcome import outcome
from ballast.planning.placement.peaks import cut_peaks
from ballast.planning.placement.rebalance import relieve_overloaded
from ballast.planning.placement.second import relieve_second
from ballast.planning.placement.shares import Shares, pour
from ballast.planning.placement.shed import shed
from ballast.planning.placement.spread import spread_groups

# Seating a giant changes the shares again. Two rounds are usual.
MOST_ROUNDS = 8
# A giant changes shards only if that leaves its shard with at most this part of the load.
RESEAT_BELOW = 0.95
# Moving a syncing or lately moved cluster counts as moving this many times its load.
RELUCTANCE = 1.5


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
