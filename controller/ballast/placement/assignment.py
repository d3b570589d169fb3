"""The planner's scratch pad: who is where, with moves that can be tried and taken back."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from ballast.model.placement import Item, Slot
from ballast.placement.shares import Lineup, Shares, pour, takes

# A move that could wait leaves this part of a pod's capacity free, or noise would undo it.
SPARE = 0.05

# Shedding aims this far from the fair share towards the bound, so as not to trip again at once.
SHED_TARGET = 0.75
NEARLY_EMPTY = 0.5

# Clusters are known by their index in the lineup, so a sorted list of them is sorted by load.
Step = tuple[int, int]  # a cluster, and where it goes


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


class Assignment:
    def __init__(
        self,
        lineup: Lineup,
        at: Sequence[int | None],
        slots: Sequence[Slot],
        shares: Shares,
        percent: int,
        held: Set[int] = frozenset(),
    ) -> None:
        """The `held` clusters stay where they are, as if they were pinned."""
        self.items, self.loads = lineup.items, lineup.loads
        self.shares = shares
        self.fair = shares.fair
        self.bound = shares.bound
        self.weight = {slot.shard: slot.weight for slot in slots}
        self.top_weight = max(self.weight.values())
        self.at = {index: shard for index, shard in enumerate(at) if shard is not None}
        self.at.update(shares.seats)
        on: dict[int, list[int]] = {shard: [] for shard in self.weight}
        for index, shard in self.at.items():
            on[shard].append(index)
        self.total = totals(self.loads, on)
        self.second: Second | None = None
        if (sizes := lineup.second) is not None:
            its_shares = pour(lineup, sizes, at, slots, percent, reseat=False)
            self.second = Second(sizes, on, its_shares, percent)
        limited = any(slot.capacity is not None for slot in slots)
        self.capacity = Capacity(self.items, on, slots) if limited else None
        self._ledgers = [each for each in (self.second, self.capacity) if each]
        self.movable = {shard: on[shard] for shard in self.fair}
        self.giants: dict[int, list[int]] = {shard: [] for shard in self.fair}
        self.members: defaultdict[str, Counter[int]] = defaultdict(Counter)
        # The movable load on each shard, by the shards that it is allowed.
        self._confined: defaultdict[int, Counter[frozenset[int]]] = defaultdict(Counter)
        self._pinned = dict.fromkeys(self.fair, 0)
        self._apply_rules(sorted(self.at.keys() & {*lineup.ruled, *shares.seats, *held}), held)
        self.limit: dict[int, float] = {}
        self.shed_target: dict[int, float] = {}
        for shard in self.fair:
            self._set_limits(shard)
        # The part of its weight that each shard offers to new work. Absent: it takes none.
        self.intake = {
            slot.shard: min(1.0, (slot.intake or slot.weight) / slot.weight)
            for slot in slots
            if takes(slot)
        }
        self._by_room = sorted((-self.room(shard), shard) for shard in self.intake)
        self._journal: list[tuple[int, int, int]] = []
        # While this is set, no move may take a shard over its second bound.
        self.minds_second = False

    def _apply_rules(self, placed: Iterable[int], held: Set[int]) -> None:
        """For the giants and the ruled or held clusters. The others are simply movable."""
        fixed = defaultdict(set)
        for index in placed:
            item, shard = self.items[index], self.at[index]
            if item.group is not None:
                self.members[item.group][shard] += 1
            if shard not in self.fair:
                continue
            if item.pin is not None or index in held:
                self._pinned[shard] += self.loads[index]
                fixed[shard].add(index)
            elif index in self.shares.seats:
                self.giants[shard].append(index)
                fixed[shard].add(index)
            elif item.allowed is not None:
                self._confined[shard][item.allowed] += self.loads[index]
        for shard, there in fixed.items():
            self.movable[shard] = [index for index in self.movable[shard] if index not in there]

    def positions(self) -> list[int | None]:
        return list(map(self.at.__getitem__, range(len(self.items))))

    def room(self, shard: int) -> float:
        return self.bound[shard] * self.intake[shard] - self.total[shard]

    def roomiest(self) -> Iterator[int]:
        """The shards that take work, most room first. Move nothing while reading it."""
        return (shard for _, shard in self._by_room)

    def pressure(self, shard: int, extra: float = 0) -> float:
        """Load for each unit of weight."""
        return (self.total[shard] + extra) / self.weight[shard]

    def peak_over_bound(self) -> float:
        """The highest pressure on a shard that is over its bound, or 0."""
        over = (shard for shard, bound in self.bound.items() if self.total[shard] > bound)
        return max(map(self.pressure, over), default=0)

    def movable_load(self, shard: int) -> int:
        return self.total[shard] - self._fixed_load(shard)

    def confined_load(self, shard: int) -> int:
        return self._confined[shard].total()

    def overloaded(self, shard: int) -> bool:
        """Over its bound, with something on it that relief may move."""
        return self.total[shard] > self.limit[shard]

    def confined_overload(self, shard: int) -> bool:
        """Whether the clusters with allowed shards overload it by themselves."""
        return self.confined_load(shard) > self.limit[shard]

    def nearly_empty(self, shard: int) -> bool:
        return self.total[shard] < NEARLY_EMPTY * self.fair[shard] * self.intake.get(shard, 0)

    def has_moved(self, index: int) -> bool:
        """Whether this plan moves it anyway, so that sending it elsewhere costs nothing."""
        return self.at[index] != self.items[index].shard

    def disruption(self, steps: Sequence[Step]) -> int:
        """The load that steps add to the plan. What moves anyway is free, and going back a gain."""
        return sum(
            self.loads[index] * ((to != self.items[index].shard) - self.has_moved(index))
            for index, to in dict(steps).items()
        )

    def peers(self, index: int, shard: int) -> int:
        group = self.items[index].group
        return 0 if group is None else self.members[group][shard]

    def allows(self, index: int, shard: int) -> bool:
        allowed = self.items[index].allowed
        return allowed is None or shard in allowed

    def allowed_sets(self, shard: int) -> Iterator[frozenset[int] | None]:
        """Each value of `allowed` among the shard's movable clusters."""
        if self.confined_load(shard) < self.movable_load(shard):
            yield None
        yield from (allowed for allowed, load in self._confined[shard].items() if load)

    def may_go_anywhere(self, index: int) -> bool:
        return self.items[index].allowed is None

    def affords(self, index: int, shard: int) -> bool:
        """Whether the shard can take it in all but the first measure."""
        capacity, second = self.capacity, self.minds_second and self.second
        return (not capacity or capacity.spares(shard, capacity.sizes[index])) and (
            not second or second.holds(shard, second.sizes[index])
        )

    def affords_swap(self, one: int, other: int) -> bool:
        """One of the two goes first, so a pod must hold both for a while."""
        capacity, second = self.capacity, self.minds_second and self.second
        ways = ((one, other, self.at[other]), (other, one, self.at[one]))
        if second and not all(
            second.holds(to, second.sizes[comes] - second.sizes[goes]) for comes, goes, to in ways
        ):
            return False
        return not capacity or (
            all(capacity.spares(to, capacity.sizes[c] - capacity.sizes[g]) for c, g, to in ways)
            and any(capacity.holds(to, capacity.sizes[comes]) for comes, _, to in ways)
        )

    def may_go(self, index: int, shard: int) -> bool:
        """Room under the first bound is not considered."""
        return self.rules_allow(index, shard) and (not self._ledgers or self.affords(index, shard))

    def rules_allow(self, index: int, shard: int) -> bool:
        """Whether a placed cluster's own rules let it move there."""
        item, here = self.items[index], self.at[index]
        if shard == here or not self.allows(index, shard):
            return False
        return item.group is None or self.peers(index, shard) < self.peers(index, here)

    def may_swap(self, one: int, other: int) -> bool:
        """Two members of one group may trade places where neither could go alone."""
        group = self.items[one].group
        alike = group is not None and group == self.items[other].group
        may = self.allows if alike else self.rules_allow
        allowed = may(one, self.at[other]) and may(other, self.at[one])
        return allowed and (not self._ledgers or self.affords_swap(one, other))

    def least_bad(self, index: int, shards: Iterable[int]) -> int:
        """The best of these shards for a cluster that has to go to one of them."""
        load, capacity, second = self.loads[index], self.capacity, self.second
        if capacity:
            size, choices = capacity.sizes[index], list(shards)
            fitting = [shard for shard in choices if capacity.holds(shard, size)]
            shards = fitting or [max(choices, key=capacity.room)]

        def drawback(shard: int) -> tuple[int, bool, bool, bool, float]:
            after = self.total[shard] + load
            return (
                self.peers(index, shard),
                after > self.bound[shard],
                load > self.room(shard),
                second is not None and not second.holds(shard, second.sizes[index]),
                after / self.weight[shard] / self.intake[shard],
            )

        return min(shards, key=drawback)

    def unpinned(self, shard: int) -> list[int]:
        """The shard's movable clusters and its giants, lightest first."""
        giants = self.giants[shard]
        return sorted(self.movable[shard] + giants) if giants else self.movable[shard]

    def up_from(self, clusters: Sequence[int], load: float) -> Iterator[int]:
        """Those of the sorted clusters that have at least this load, lightest first."""
        start = bisect_left(clusters, bisect_left(self.loads, load))
        return (clusters[position] for position in range(start, len(clusters)))

    def down_from(self, clusters: Sequence[int], load: float) -> Iterator[int]:
        """Those of the sorted clusters that have at most this load, heaviest first."""
        end = bisect_left(clusters, bisect_right(self.loads, load))
        return (clusters[position] for position in reversed(range(end)))

    def put(self, index: int, shard: int) -> None:
        self.at[index] = shard
        insort(self._lists_for(index)[shard], index)
        self._book(index, shard, 1)

    def move(self, index: int, shard: int) -> None:
        self._journal.append((index, self.at[index], shard))
        self._lift(index)
        self.put(index, shard)

    def mark(self) -> int:
        return len(self._journal)

    def since(self, mark: int) -> list[Step]:
        return [(index, shard) for index, _, shard in self._journal[mark:]]

    def rewind(self, mark: int) -> list[Step]:
        """Take back the moves made since the mark, and return them."""
        steps = self.since(mark)
        while len(self._journal) > mark:
            index, source, _ = self._journal.pop()
            self._lift(index)
            self.put(index, source)
        return steps

    def play(self, steps: Sequence[Step]) -> None:
        for index, shard in steps:
            self.move(index, shard)

    def _lift(self, index: int) -> None:
        shard = self.at[index]
        there = self._lists_for(index)[shard]
        del there[bisect_left(there, index)]
        self._book(index, shard, -1)

    def _lists_for(self, index: int) -> dict[int, list[int]]:
        return self.giants if index in self.shares.seats else self.movable

    def _fixed_load(self, shard: int) -> int:
        return self._pinned[shard] + sum(self.loads[index] for index in self.giants[shard])

    def _set_limits(self, shard: int) -> None:
        """What a shard may keep, and what it sheds down to. Neither is under what must stay."""
        fixed = self._fixed_load(shard)
        share, bound = self.fair[shard], self.bound[shard]
        self.limit[shard] = max(bound, fixed)
        self.shed_target[shard] = max(share + SHED_TARGET * (bound - share), fixed)

    def _book(self, index: int, shard: int, sign: int) -> None:
        item, load = self.items[index], self.loads[index]
        if shard in self.intake:
            del self._by_room[bisect_left(self._by_room, (-self.room(shard), shard))]
        self.total[shard] += sign * load
        if shard in self.intake:
            insort(self._by_room, (-self.room(shard), shard))
        for ledger in self._ledgers:
            ledger.total[shard] += sign * ledger.sizes[index]
        if item.group is not None:
            self.members[item.group][shard] += sign
        if index in self.shares.seats:
            self._set_limits(shard)
        elif item.allowed is not None:
            self._confined[shard][item.allowed] += sign * load
