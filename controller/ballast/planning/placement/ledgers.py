"""What an assignment tracks beside the first measure: the second one, and the pods' capacity."""

import math
from collections.abc import Mapping, Sequence

from ballast.model.placement import Item, Slot
from ballast.planning.placement.shares import Shares

# A move that could wait leaves this part of a pod's capacity free, or noise would undo it.
SPARE = 0.05


def totals(sizes: Sequence[int], on: Mapping[int, Sequence[int]]) -> dict[int, int]:
    """`on` has the clusters of each shard."""
    return {shard: sum(map(sizes.__getitem__, there)) for shard, there in on.items()}


class Ledger:
    def __init__(self, sizes: Sequence[int], on: Mapping[int, Sequence[int]]) -> None:
        self.sizes, self.total = sizes, totals(sizes, on)


class Capacity(Ledger):
    def __init__(
        self, items: Sequence[Item], on: Mapping[int, Sequence[int]], slots: Sequence[Slot]
    ) -> None:
        super().__init__([item.memory for item in items], on)
        self.most = {s.shard: math.inf if s.capacity is None else s.capacity for s in slots}

    def room(self, shard: int) -> float:
        return self.most[shard] - self.total[shard]

    def holds(self, shard: int, extra: int) -> bool:
        return extra <= 0 or extra <= self.room(shard)

    def spares(self, shard: int, extra: int) -> bool:
        return extra <= 0 or self.total[shard] + extra <= (1 - SPARE) * self.most[shard]


class Second(Ledger):
    def __init__(
        self, sizes: Sequence[int], on: Mapping[int, Sequence[int]], shares: Shares, percent: int
    ) -> None:
        super().__init__(sizes, on)
        self.shares, self.fair, self.bound = shares, shares.fair, shares.bound
        self.percent = percent

    def holds(self, shard: int, extra: int) -> bool:
        return extra <= 0 or self.total[shard] + extra <= self.bound[shard]

    def fullness(self, shard: int, extra: float = 0) -> float:
        return (self.total[shard] + extra) / (self.fair[shard] or 1)
