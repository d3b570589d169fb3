"""Each shard's fair share and bound, once the load that cannot be spread is set aside."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from operator import attrgetter

from msgspec import Struct

from ballast.model.placement import Item, Slot

Measure = Callable[[Item], int]


class Lineup(Struct, frozen=True):
    """From light to heavy. A cluster is known by its index in these lists."""

    items: Sequence[Item]
    # By the first measure, which need not be the items' own `load`.
    loads: Sequence[int]
    second: Sequence[int] | None
    # The clusters that have a pin, allowed shards or a group.
    ruled: Sequence[int]


def ruled_among(items: Sequence[Item]) -> list[int]:
    return [
        index
        for index, item in enumerate(items)
        if item.pin is not None or item.allowed is not None or item.group is not None
    ]


def line_up(items: Iterable[Item], first: Measure, second: Measure | None) -> Lineup:
    ordered = sorted(items, key=attrgetter("key"))
    ordered.sort(key=first)
    sizes = list(map(second, ordered)) if second else None
    return Lineup(ordered, list(map(first, ordered)), sizes, ruled_among(ordered))


class Shares(Struct, frozen=True):
    # Both for the shards that carry load: those with a weight that are not being emptied.
    fair: Mapping[int, float]
    bound: Mapping[int, float]
    # The shard that each unpinned giant gets to itself, by the giant's position.
    seats: Mapping[int, int]


def _carries(slot: Slot) -> bool:
    return slot.weight > 0 and slot.emptying is None


def takes(slot: Slot) -> bool:
    return _carries(slot) and slot.intake != 0


def pour(
    lineup: Lineup,
    sizes: Sequence[int],
    at: Sequence[int | None],
    slots: Sequence[Slot],
    percent: int,
    reseat: bool = True,
) -> Shares:
    """Pour the clusters' sizes, by either measure, over the shards like water.

    A shard that pins or a giant fill past the bound stands out of the water: it and
    its load leave the sum, which lowers the level for the others, and may uncover another.
    Without `reseat`, a giant that has a shard is given no other.
    """
    items = lineup.items
    weight = {slot.shard: slot.weight for slot in slots if _carries(slot)}
    takers = {slot.shard for slot in slots if takes(slot)}
    resting = {slot.shard for slot in slots} - weight.keys()
    # The clusters that are not poured: those on a resting shard, and the pinned.
    aside = {index for index, shard in enumerate(at) if shard in resting} if resting else set()
    left = sum(sizes) - sum(sizes[index] for index in aside)
    pinned = dict.fromkeys(weight, 0)
    confined: Counter[frozenset[int]] = Counter()
    for index in [index for index in lineup.ruled if index not in aside]:
        item, shard = items[index], at[index]
        if shard is not None and item.pin is not None:
            pinned[shard] += sizes[index]
            aside.add(index)
        elif item.allowed:
            confined[item.allowed] += sizes[index]

    # Only a fleet with a giant needs these two.
    @cache
    def movable() -> list[int]:
        return sorted((i for i in range(len(sizes)) if i not in aside), key=sizes.__getitem__)

    @cache
    def present() -> Counter[int | None]:
        total: Counter[int | None] = Counter()
        for shard, size in zip(at, sizes, strict=True):
            total[shard] += size
        return total

    def bound_of(share: float) -> float:
        # Loads are whole numbers, so a bound under the next one could not be met.
        return max(round(share * percent / 100, 6), math.ceil(round(share, 6)))

    def seat_for(index: int) -> int | None:
        item, here = items[index], at[index]
        if here is not None and not reseat:
            return here if here in pool else None
        trapped = _trapped_load(confined, {s: level * each for s, each in pool.items()})
        choices = [s for s in pool if s in takers and (item.allowed is None or s in item.allowed)]

        def strain(shard: int) -> float:
            return (pinned[shard] + trapped[shard] + sizes[index]) / weight[shard]

        best = min(choices, key=lambda s: (strain(s), present()[s], s), default=None)
        if here in pool and (best is None or strain(here) <= strain(best) * percent / 100):
            return here
        return best

    pool = dict(weight)
    heaviest = max(sizes, default=0)
    seats = {}
    level = 0.0
    while pool:
        level = left / sum(pool.values())
        shard = max(pool, key=lambda s: pinned[s] / weight[s])
        load = pinned[shard]
        if load <= bound_of(level * weight[shard]):
            widest = bound_of(level * max(pool.values()))
            if heaviest <= widest or not movable() or sizes[movable()[-1]] <= widest:
                break
            largest = movable().pop()
            if allowed := items[largest].allowed:
                confined[allowed] -= sizes[largest]
            if (shard := seat_for(largest)) is None:
                continue
            seats[largest] = shard
            load = pinned[shard] + sizes[largest]
        if load == left:
            # More shards than there is work for: the last cluster sets the share. Pins that
            # leave the other shards idle do not, or they would pass for balance.
            level = level if load == pinned[shard] else load / weight[shard]
            break
        left -= load
        del pool[shard]
    fair = {shard: level * each for shard, each in weight.items()}
    return Shares(fair, {shard: bound_of(share) for shard, share in fair.items()}, seats)


def _trapped_load(
    confined: Mapping[frozenset[int], int], share: Mapping[int, float]
) -> dict[int, float]:
    """The load on each shard that has no room on the other shards that it is allowed."""
    trapped = dict.fromkeys(share, 0.0)
    for allowed, load in confined.items():
        shards = sorted(allowed & share.keys())
        beyond = load - sum(share[shard] for shard in shards)
        for shard in shards:
            trapped[shard] += max(0, beyond + share[shard])
    return trapped
