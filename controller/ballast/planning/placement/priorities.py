"""Which measure the solver puts first, and what becomes of a move that does not fit."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

from msgspec.structs import replace

from ballast.model.placement import Bounds, Item, Placement, Priority, Reason, Slot
from ballast.planning.placement.capacity import packed, past_capacity, unfitting
from ballast.planning.placement.solver import solve

# Holding back what does not fit changes the plan for the rest. One more round is usual.
MOST_ROUNDS = 4
_LOAD = attrgetter("load")
_EXCHANGED = {Reason.OVERLOAD: Reason.MEMORY, Reason.MEMORY: Reason.OVERLOAD}
# These moves are due whatever the balance, so one that does not fit is worth telling.
_DUE = (Reason.SHARD_CRITICAL, Reason.OUT_OF_MEMORY, Reason.DRAIN, Reason.PIN, Reason.NOT_ALLOWED)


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
    for _ in range(MOST_ROUNDS):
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
    for _ in range(MOST_ROUNDS):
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
