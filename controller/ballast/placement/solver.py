"""Decides where every cluster belongs, by running the other modules' steps in order.

The file reads from the outside in. Each of these functions calls the next, often more than once:

    place              Tries other plans if the first leaves memory missing.
    _within_capacity   Holds back the moves that would not fit at their turn.
    _solve             Keeps a lowered intake from starting moves.
    _run_rounds        Obeys the rules, places new clusters, and improves until nothing changes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from operator import attrgetter, ne

from msgspec.structs import replace

from ballast.model.placement import Bounds, Item, Placement, Reason, Slot
from ballast.placement.arrivals import obey_rules, place_unplaced, spread_groups
from ballast.placement.assignment import Assignment, Measure
from ballast.placement.capacity import (
    mib_as_placed,
    moves_without_room,
    pack_leavers,
    past_capacity,
    relieve_full,
)
from ballast.placement.improve import improve

# Keeping within the pods' capacity.

# Holding back what does not fit changes the plan for the rest. One more plan is usually enough.
_MOST_REPLANS = 4
# These moves are due whatever the balance, so one that does not fit is reported as stranded.
_DUE = (Reason.SHARD_CRITICAL, Reason.OUT_OF_MEMORY, Reason.DRAIN, Reason.PIN, Reason.NOT_ALLOWED)


def place(items: Sequence[Item], slots: Sequence[Slot], max_load_percent: int = 110) -> Placement:
    """Give every item one of the slots, of which there must be at least one.

    An item stays where it is unless a rule, a bound, a capacity or a nearly empty shard calls for
    a move. A shard's bound is `max_load_percent` of its fair share, of load and of memory.
    """
    if all(slot.capacity is None for slot in slots):
        return _solve(items, slots, max_load_percent)
    placement = _within_capacity(items, slots, max_load_percent)
    lack = missing_capacity(items, slots, placement)
    if lack <= 2 * _lack_of_any_plan(items, slots):
        return placement
    # Balance gives way where it would strand a cluster, or leave a pod past its capacity.
    for other in _fallback_plans(items, slots, max_load_percent):
        if (its_lack := missing_capacity(items, slots, other)) < lack / 2:
            placement = other
            lack = its_lack
    for _ in range(_MOST_REPLANS):
        # Plan again from the result: the room that was kept for a cluster which stays after all
        # may suit a smaller one.
        moved = [replace(item, shard=placement.shards[item.key]) for item in items]
        again = _within_capacity(moved, slots, max_load_percent)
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
    items: Sequence[Item], slots: Sequence[Slot], percent: int
) -> Iterator[Placement]:
    """Yield up to two plans that put fitting the pods before balance.

    The first packs the clusters of emptying shards by memory. The second levels all memory.
    """
    if packed := pack_leavers(items, slots):
        steered = [
            replace(i, allowed=frozenset([packed[i.key]])) if i.key in packed else i for i in items
        ]
        yield _within_capacity(steered, slots, percent)
    level = level_memory(items, slots)
    if not moves_without_room(items, slots, level.shards):
        reasons = {
            key: Reason.OVER_CAPACITY if why.rebalances else why
            for key, why in level.reasons.items()
        }
        moved = [replace(item, fixed_shard=level.shards[item.key]) for item in items]
        yield replace(_solve(moved, slots, percent), reasons=reasons)


def level_memory(items: Sequence[Item], slots: Sequence[Slot]) -> Placement:
    """Return the plan that evens out memory alone, whatever the load and the capacities.

    The capacities are left out, since they would forbid some of the moves that make room.
    """
    by_memory = [replace(item, load=item.memory, memory=0) for item in items]
    return _solve(by_memory, [replace(slot, capacity=None) for slot in slots], 100)


def _within_capacity(items: Sequence[Item], slots: Sequence[Slot], percent: int) -> Placement:
    """Return a plan without the moves that would not fit at their turn.

    A cluster whose move does not fit is pinned where it is, and the rest are planned again. While
    any due move does not fit, only the due moves are held back.
    """
    origin = {item.key: item.shard for item in items}
    stranded: dict[str, int] = {}
    for _ in range(_MOST_REPLANS):
        placement = _solve(items, slots, percent)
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


# Making one plan.


def _solve(items: Sequence[Item], slots: Sequence[Slot], percent: int) -> Placement:
    """Return a plan that does not depend on the order of the items or of the slots."""
    items, slots = sorted(items, key=attrgetter("key")), sorted(slots, key=attrgetter("shard"))
    if any(slot.intake is not None and slot.intake < slot.weight for slot in slots):
        # A lowered intake steers the moves that are due anyway. It must not start any.
        unhindered = _run_rounds(items, [replace(slot, intake=None) for slot in slots], percent)
        if not unhindered.reasons:
            return unhindered
    return _run_rounds(items, slots, percent)


def _run_rounds(items: Sequence[Item], slots: Sequence[Slot], percent: int) -> Placement:
    """Run the steps in rounds, until one moves nothing.

    Each round sees the result of the last as where the clusters are now. So the last round is the
    very same as planning again from the result, which is why a plan of a plan is empty. A cluster
    keeps the reason of the first step that moved it.
    """
    at, reasons = obey_rules(items, slots)
    assignment = Assignment(items, at, slots, percent)
    began = assignment.origin
    place_unplaced(assignment)

    def run(step: Callable[[Assignment], None], reason: Reason) -> None:
        mark = assignment.mark()
        step(assignment)
        for index, _ in assignment.since(mark):
            reasons.setdefault(assignment.items[index].key, reason)

    while True:
        run(relieve_full, Reason.OVER_CAPACITY)
        run(spread_groups, Reason.SPREAD)
        for index, reason in improve(assignment):
            reasons.setdefault(assignment.items[index].key, reason)
        if not assignment.start_afresh():
            break
    keys = [item.key for item in assignment.items]
    shards = dict(zip(keys, assignment.at, strict=True))
    moved = sorted(compress(keys, map(ne, assignment.at, began)))
    if Reason.OVER_CAPACITY in reasons.values():
        _relabel_substitutes(items, shards, reasons)
    load, *memory = (_bounds(assignment, slots, percent, each) for each in assignment.measures)
    return Placement(
        shards=shards,
        reasons={key: reasons[key] for key in moved},
        fair_share=load.fair_share,
        bound=load.bound,
        giants=load.giants,
        memory=memory[0] if memory else None,
    )


def _relabel_substitutes(
    items: Sequence[Item], shards: Mapping[str, int], reasons: dict[str, Reason]
) -> None:
    """Give the reason OVER_CAPACITY to the balancing moves that now relieve a full pod.

    The search may send back a cluster that left a pod for its capacity, and move others instead.
    Those moves are then urgent, and must not wait as moves for balance do.
    """
    full = (item for item in items if reasons.get(item.key) is Reason.OVER_CAPACITY)
    relieved = {item.shard for item in full if shards[item.key] == item.shard}
    for item in items:
        if item.shard in relieved and item.key in reasons and reasons[item.key].only_balances:
            reasons[item.key] = Reason.OVER_CAPACITY


def _bounds(
    assignment: Assignment, slots: Sequence[Slot], percent: int, measure: Measure
) -> Bounds:
    """Return the shares, bounds and giants of one measure, for every shard, as users see them."""
    sizes, total, weight = measure.sizes, measure.total, assignment.weight
    # A shard of weight 0 keeps what it has, so whatever it has is within its bound.
    kept = {slot.shard: 0.0 if slot.emptying else float(total[slot.shard]) for slot in slots}
    bound = kept | dict(measure.bound)
    widest = max(measure.bound.values(), default=float("inf"))
    if measure.reason is Reason.MEMORY and (largest := max(sizes)) <= widest:
        # A bound of load is rounded up to a whole Application. Memory comes in whole clusters, so
        # its bound is raised to the floor, but to no more than the share plus the largest cluster.
        for shard, floor in assignment.floors[-1].share.items():
            bound[shard] = max(bound[shard], round(min(floor, measure.share[shard] + largest), 6))
    # A giant shrinks the other shards' shares, which can put one of them over its bound. If that
    # shard has nothing to shed, and is within the bound of an even split, it gets that bound.
    level = sum(total[shard] for shard in weight) / (sum(weight.values()) or 1)
    for shard, its_weight in weight.items():
        even = round(level * its_weight * percent / 100, 6)
        within_even_split = bound[shard] < total[shard] <= even
        if within_even_split and all(sizes[i] > widest for i in assignment.movable_on(shard)):
            bound[shard] = even
    giants = (
        assignment.items[index].key
        for index, size in enumerate(sizes if max(sizes, default=0) > widest else ())
        if size > widest and size > bound[assignment.at[index]]
    )
    return Bounds(dict.fromkeys(kept, 0.0) | dict(measure.share), bound, frozenset(giants))
