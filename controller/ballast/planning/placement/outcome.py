"""A finished assignment as a Placement."""

from collections.abc import Mapping, Sequence

from ballast.model.placement import Bounds, Placement, Reason, Slot
from ballast.planning.placement.assignment import Assignment
from ballast.planning.placement.shares import Shares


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
