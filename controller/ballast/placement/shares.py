"""Each shard's fair share and bound, once the load that cannot be spread is set aside.

The method is water-filling. The level is the load to be spread, divided by the sum of the weights,
and a shard's fair share is the level times its weight. A shard that pins or a giant fill past its
bound leaves the sum, with that load. This lowers the level for the other shards, which may put
another one past its bound, so the step is repeated.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from operator import attrgetter

from msgspec import Struct

from ballast.model.placement import Item, Slot

Measure = Callable[[Item], int]
# The shard of each cluster, by index. None stands for a cluster that needs one.
Positions = Sequence[int | None]


class SortedItems(Struct, frozen=True):
    """The clusters from light to heavy. The solver knows a cluster by its index in these lists."""

    items: Sequence[Item]
    # By the first measure, which need not be the items' own `load`.
    loads: Sequence[int]
    # By the second measure, if there is one.
    second: Sequence[int] | None
    # The indexes of the clusters that have a pin, allowed shards or a group.
    with_rules: Sequence[int]


def sort_items(items: Iterable[Item], first: Measure, second: Measure | None) -> SortedItems:
    """Sort by the first measure and then by key, so that the input's order does not matter."""
    ordered = sorted(items, key=attrgetter("key"))
    ordered.sort(key=first)
    sizes = list(map(second, ordered)) if second else None
    with_rules = [
        index
        for index, item in enumerate(ordered)
        if item.fixed_shard is not None or item.allowed is not None or item.group is not None
    ]
    return SortedItems(ordered, list(map(first, ordered)), sizes, with_rules)


def totals_at(sizes: Sequence[int], at: Positions) -> Counter[int | None]:
    """Return the sum of the clusters' sizes on each shard."""
    total: Counter[int | None] = Counter()
    for size, shard in zip(sizes, at, strict=True):
        total[shard] += size
    return total


def has_share(slot: Slot) -> bool:
    """Return whether the shard is meant to carry a part of the fleet."""
    return slot.weight > 0 and slot.emptying is None


def takes_work(slot: Slot) -> bool:
    """Return whether the shard takes on clusters that it does not have yet."""
    return has_share(slot) and slot.intake != 0


class Shares(Struct, frozen=True):
    """What each shard should carry in one measure."""

    # These two cover only the shards that have a weight and are not being emptied.
    fair: Mapping[int, float]
    bound: Mapping[int, float]
    # The shard that each unpinned giant gets to itself, by the giant's index.
    seats: Mapping[int, int]


def fair_shares(
    clusters: SortedItems,
    sizes: Sequence[int],
    at: Positions,
    slots: Sequence[Slot],
    percent: int,
    reseat: bool = True,
) -> Shares:
    """Return the shards' fair shares and bounds of `sizes`, and a seat for each giant.

    `sizes` may be in either measure, and a bound is `percent` of a fair share.
    Without `reseat`, a giant that has a shard is given no other.
    """
    items = clusters.items
    weight = {slot.shard: slot.weight for slot in slots if has_share(slot)}
    takers = {slot.shard for slot in slots if takes_work(slot)}
    shareless = {slot.shard for slot in slots} - weight.keys()
    # The clusters that cannot be spread: those on a shard without a share, and the pinned.
    aside = {index for index, shard in enumerate(at) if shard in shareless} if shareless else set()
    # The shards that are still in the sum, with their weights, and the load that they share.
    pool = dict(weight)
    pool_load = sum(sizes) - sum(sizes[index] for index in aside)
    pinned = dict.fromkeys(weight, 0)
    confined: Counter[frozenset[int]] = Counter()
    for index in [index for index in clusters.with_rules if index not in aside]:
        item, shard = items[index], at[index]
        if shard is not None and item.fixed_shard is not None:
            pinned[shard] += sizes[index]
            aside.add(index)
        elif item.allowed:
            confined[item.allowed] += sizes[index]

    # These two are computed on demand, since only a fleet with a giant needs them.
    @cache
    def movable() -> list[int]:
        return sorted((i for i in range(len(sizes)) if i not in aside), key=sizes.__getitem__)

    @cache
    def present() -> Counter[int | None]:
        return totals_at(sizes, at)

    def bound_of(share: float) -> float:
        # Loads are whole numbers, so a bound under the share rounded up could not be met.
        return max(round(share * percent / 100, 6), math.ceil(round(share, 6)))

    def seat_for(index: int) -> int | None:
        """Return the shard where a giant would bring the least pressure, or None if none will do.

        A giant keeps its own shard if the pressure there is within `percent` of the least.
        """
        item, here = items[index], at[index]
        if here is not None and not reseat:
            return here if here in pool else None
        trapped = _trapped_load(confined, {s: level * each for s, each in pool.items()})
        choices = [s for s in pool if s in takers and (item.allowed is None or s in item.allowed)]

        def pressure(shard: int) -> float:
            return (pinned[shard] + trapped[shard] + sizes[index]) / weight[shard]

        best = min(choices, key=lambda s: (pressure(s), present()[s], s), default=None)
        if here in pool and (best is None or pressure(here) <= pressure(best) * percent / 100):
            return here
        return best

    heaviest = max(sizes, default=0)
    seats = {}
    level = 0.0
    while pool:
        level = pool_load / sum(pool.values())
        shard = max(pool, key=lambda s: pinned[s] / weight[s])
        load = pinned[shard]
        if load <= bound_of(level * weight[shard]):
            # Pins fill no shard past its bound, so look for a giant.
            widest = bound_of(level * max(pool.values()))
            if heaviest <= widest or not movable() or sizes[movable()[-1]] <= widest:
                break
            giant = movable().pop()
            if allowed := items[giant].allowed:
                confined[allowed] -= sizes[giant]
            if (shard := seat_for(giant)) is None:
                continue
            seats[giant] = shard
            load = pinned[shard] + sizes[giant]
        if load == pool_load:
            # There are more shards than there is work for, so the last giant sets the level. Pins
            # that leave the other shards idle do not set it, or they would pass for balance.
            level = level if load == pinned[shard] else load / weight[shard]
            break
        pool_load -= load
        del pool[shard]
    fair = {shard: level * each for shard, each in weight.items()}
    return Shares(fair, {shard: bound_of(share) for shard, share in fair.items()}, seats)


def _trapped_load(
    confined: Mapping[frozenset[int], int], share: Mapping[int, float]
) -> dict[int, float]:
    """Return the confined load that each shard must carry, since the others have no room for it.

    `confined` has the load that is confined to each set of shards.
    """
    trapped = dict.fromkeys(share, 0.0)
    for allowed, load in confined.items():
        shards = sorted(allowed & share.keys())
        beyond = load - sum(share[shard] for shard in shards)
        for shard in shards:
            trapped[shard] += max(0, beyond + share[shard])
    return trapped
