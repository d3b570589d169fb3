"""How much of one measure each shard should carry. No share depends on where movable clusters are.

A level is an amount for each unit of weight, and a shard's share is the level times its weight.
There are two levels, which are the same unless some clusters are large, pinned or confined:

- The *floor* is one that the busiest shard must reach, however the clusters are placed.
- The *fair* level is what is left for the other shards. It is found by water-filling. A shard that
  pins or a giant fill past its bound leaves the sum, with that amount. This lowers the level, which
  may put another shard past its bound, so the step is repeated.
"""

import math
from collections.abc import Mapping, Sequence

from ballast.model.placement import Slot

# A shard that sheds aims this far from its share towards its bound, so that a little growth does
# not overload it again.
_TARGET = 0.6
# With more clusters than this on each shard, they can be split so evenly that the floor is hardly
# above the mean.
_MOST_CROWDED = 16


def has_share(slot: Slot) -> bool:
    """Return whether the shard is meant to carry a part of the fleet."""
    return slot.weight > 0 and slot.emptying is None


def takes_work(slot: Slot) -> bool:
    """Return whether the shard takes on clusters that it does not have yet."""
    return has_share(slot) and slot.intake != 0


def bound_of(share: float, percent: int) -> float:
    """Return the bound for a share. Sizes are whole, so it is at least the share rounded up."""
    return max(round(share * percent / 100, 6), math.ceil(round(share, 6)))


def target_of(share: float, percent: int) -> float:
    """Return what a shard with this share sheds down to, once it is over its bound."""
    return max(share + _TARGET * (bound_of(share, percent) - share), bound_of(share, 100))


def floor_level(
    movable: Sequence[int],
    pinned: Mapping[int, int],
    confined: Mapping[frozenset[int], int],
    weights: Mapping[int, int],
) -> float:
    """Return a level that some shard must reach.

    `movable` has the movable clusters' sizes, the largest first, and `pinned` the sum of the others
    on each shard that has a weight. `confined` has the sum that is allowed on each set of shards.
    """
    count = len(weights)
    # Of the k * count + 1 largest clusters, some shard gets k + 1.
    rounds = min(len(movable) // count, _MOST_CROWDED)
    crowded = (sum(movable[k * count - k : k * count + 1]) for k in range(rounds + 1))
    return max(
        (sum(movable) + sum(pinned.values())) / sum(weights.values()),
        max(crowded) / max(weights.values()),
        *(pinned[shard] / weight for shard, weight in weights.items()),
        *(
            size / weight
            for allowed, size in confined.items()
            if (weight := sum(weights[shard] for shard in allowed & weights.keys()))
        ),
    )


def fair_level(
    movable: Sequence[int], pinned: Mapping[int, int], weights: Mapping[int, int], percent: int
) -> float:
    """Return the level once giants and full pins are set aside. See `floor_level` for the input."""
    pool = dict(weights)
    left = sum(movable) + sum(pinned.values())
    giants = iter(movable)
    while True:
        level = left / sum(pool.values())
        shard = max(pool, key=lambda each: pinned[each] / pool[each])
        giant = 0
        if pinned[shard] <= bound_of(level * pool[shard], percent):
            shard = max(pool, key=lambda each: (pool[each], -pinned[each]))
            if (giant := next(giants, 0)) <= bound_of(level * pool[shard], percent):
                return level
        left -= pinned[shard] + giant
        if not left:
            # There are more shards than there is work for, so the last giant sets the level. Pins
            # must not set it, or a fleet that is all pinned to one shard would count as balanced.
            return (pinned[shard] + giant) / pool[shard] if giant else level
        del pool[shard]
