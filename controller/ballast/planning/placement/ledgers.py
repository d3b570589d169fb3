"""What an assignment tracks beside the first measure: the second one, and the pods' capacity."""

import math
from collections.abc import Mapping, Sequence

from ballast.model.placement import Item, Slot
from ballast.planning.placement.shares import Shares, divide

# A move that could wait leaves this part of a pod's capacity free, or noise would undo it.
SPARE = 0.05


class Ledger:
    def __init__(self, sizes: Sequence[int], at: Mapping[int, int], slots: Sequence[Slot]) -> None:
        self.sizes = sizes
        self.total = total = {slot.shard: 0 for slot in slots}
        for index, shard in at.items():
            total[shard] += sizes[index]


class Capacity(Ledger):
    def __init__(self, items: Sequence[Item], at: Mapping[int, int], slots: Sequence[Slot]) -> None:
        super().__init__([item.memory for item in items], at, slots)
        self.most = {s.shard: math.inf if s.capacity is None else s.capacity for s in slots}

    def room(self, shard: int) -> float:
        return self.most[shard] - self.total[shard]

    def holds(self, shard: int, extra: int) -> bool:
        return extra <= 0 or extra <= self.room(shard)

    def spares(self, shard: int, extra: int) -> bool:
        return extra <= 0 or self.total[shard] + extra <= (1 - SPARE) * self.most[shard]


class Measure:
    """The second measure of each cluster, in the order of the first."""

    def __init__(self, items: Sequence[Item], sizes: list[int], percent: int) -> None:
        self.items, self.sizes, self.percent = items, sizes, percent
        self._order = sorted(range(len(sizes)), key=sizes.__getitem__)

    def shares(self, at: Sequence[int | None], slots: Sequence[Slot]) -> Shares:
        order = self._order
        shares = divide(
            [self.items[index] for index in order],
            [at[index] for index in order],
            slots,
            self.percent,
            reseat=False,
            loads=[self.sizes[index] for index in order],
        )
        seats = {order[position]: shard for position, shard in shares.seats.items()}
        return Shares(shares.fair, shares.bound, seats)


class Second(Ledger):
    def __init__(
        self, measure: Measure, at: Mapping[int, int], slots: Sequence[Slot], shares: Shares
    ) -> None:
        super().__init__(measure.sizes, at, slots)
        self.shares, self.fair, self.bound = shares, shares.fair, shares.bound
        self.percent = measure.percent

    def holds(self, shard: int, extra: int) -> bool:
        return extra <= 0 or self.total[shard] + extra <= self.bound[shard]

    def fullness(self, shard: int, extra: float = 0) -> float:
        return (self.total[shard] + extra) / (self.fair[shard] or 1)
