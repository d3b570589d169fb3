"""The solver's working state: where each cluster is, and what that adds up to on each shard.

Every step of the solver reads and changes one Assignment. It keeps its sums up to date with each
move, and a journal of the moves, so that a search can try some and take them back.

Three levels of load matter to a shard, besides its fair share:

    bound        The most that it should carry. Its `room` is measured up to this.
    limit        The most that it may keep: the bound, or what cannot leave it if that is more.
    shed target  What it sheds down to, once it is over its limit.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from ballast.model.placement import Item, Slot
from ballast.placement.shares import Positions, Shares, SortedItems, fair_shares, takes_work

# A move that could wait leaves this part of a pod's capacity free, or noise would undo the move.
SPARE_CAPACITY = 0.05
# The shed target lies this far from the fair share towards the bound, so that a little growth
# does not overload the shard again.
SHED_TARGET = 0.75
# A shard with less than this part of its fair share is nearly empty.
NEARLY_EMPTY = 0.5

# A cluster's index, and the shard that it goes to.
Step = tuple[int, int]
# The indexes of the clusters on each shard.
_ByShard = Mapping[int, Sequence[int]]


def _totals(sizes: Sequence[int], on: _ByShard) -> dict[int, int]:
    return {shard: sum(map(sizes.__getitem__, there)) for shard, there in on.items()}


class _Ledger:
    """Each cluster's size and each shard's total, in something other than the first measure."""

    def __init__(self, sizes: Sequence[int], on: _ByShard) -> None:
        self.sizes = sizes
        self.total = _totals(sizes, on)


class Capacity(_Ledger):
    """The pods' memory against their capacities, in MiB."""

    def __init__(self, items: Sequence[Item], on: _ByShard, slots: Sequence[Slot]) -> None:
        super().__init__([item.memory for item in items], on)
        # Each empty pod's room is looked up once, since the searches ask for it all the time.
        self.most = {slot.shard: slot.room() for slot in slots}

    def room(self, shard: int) -> float:
        return self.most[shard] - self.total[shard]

    def holds(self, shard: int, extra: int) -> bool:
        """Return whether `extra` more MiB fit. A change that adds nothing always does."""
        return extra <= 0 or extra <= self.room(shard)

    def holds_with_spare(self, shard: int, extra: int) -> bool:
        """Return whether `extra` more MiB fit, and leave SPARE of the capacity free."""
        return extra <= 0 or self.total[shard] + extra <= (1 - SPARE_CAPACITY) * self.most[shard]


class SecondMeasure(_Ledger):
    """The shards' totals in the second measure, against their shares and bounds of it."""

    def __init__(self, sizes: Sequence[int], on: _ByShard, shares: Shares, percent: int) -> None:
        super().__init__(sizes, on)
        self.shares = shares
        self.fair = shares.fair
        self.bound = shares.bound
        self.percent = percent

    def holds(self, shard: int, extra: int) -> bool:
        """Return whether `extra` more is within the bound. A change that adds nothing always is."""
        return extra <= 0 or self.total[shard] + extra <= self.bound[shard]

    def fullness(self, shard: int, extra: float = 0) -> float:
        """Return the shard's total, with `extra`, as a multiple of its fair share."""
        return (self.total[shard] + extra) / (self.fair[shard] or 1)


class Assignment:
    """Clusters on shards, under one fixed set of shares."""

    def __init__(
        self,
        clusters: SortedItems,
        at: Positions,
        slots: Sequence[Slot],
        shares: Shares,
        percent: int,
        held: Set[int] = frozenset(),
    ) -> None:
        """Start from `at`, with the giants on their seats. The `held` clusters count as pinned."""
        self.items = clusters.items
        self.loads = clusters.loads
        self.shares = shares
        self.fair = shares.fair
        self.bound = shares.bound
        self.weight = {slot.shard: slot.weight for slot in slots}
        self.top_weight = max(self.weight.values())

        # The shard of each cluster that has one, and the load on each shard.
        self.at = {index: shard for index, shard in enumerate(at) if shard is not None}
        self.at.update(shares.seats)
        on: dict[int, list[int]] = {shard: [] for shard in self.weight}
        for index, shard in self.at.items():
            on[shard].append(index)
        self.total = _totals(self.loads, on)

        self.second: SecondMeasure | None = None
        if (sizes := clusters.second) is not None:
            second_shares = fair_shares(clusters, sizes, at, slots, percent, reseat=False)
            self.second = SecondMeasure(sizes, on, second_shares, percent)
        # While this is set, no move may take a shard over its second bound.
        self.enforces_second = False
        limited = any(slot.capacity is not None for slot in slots)
        self.capacity = Capacity(self.items, on, slots) if limited else None
        self._ledgers = [each for each in (self.second, self.capacity) if each]

        # The clusters on each shard that has a share, lightest first. The pinned are in neither.
        self.movable = {shard: on[shard] for shard in self.fair}
        self.giants: dict[int, list[int]] = {shard: [] for shard in self.fair}
        # For each group, how many of its members each shard has.
        self.members: defaultdict[str, Counter[int]] = defaultdict(Counter)
        # For each shard, the load of its confined movable clusters, by their allowed shards.
        self._confined: defaultdict[int, Counter[frozenset[int]]] = defaultdict(Counter)
        self._pinned_load = dict.fromkeys(self.fair, 0)
        special = self.at.keys() & {*clusters.with_rules, *shares.seats, *held}
        self._classify(sorted(special), held)

        self.limit: dict[int, float] = {}
        self.shed_target: dict[int, float] = {}
        for shard in self.fair:
            self._set_limits(shard)
        # The part of its weight that each shard offers to new work. A shard that takes no new
        # work is absent.
        self.intake = {
            slot.shard: min(1.0, (slot.intake or slot.weight) / slot.weight)
            for slot in slots
            if takes_work(slot)
        }
        self._by_room = sorted((-self.room(shard), shard) for shard in self.intake)
        # Each move, as a cluster's index, the shard that it left and the shard that it went to.
        self._journal: list[tuple[int, int, int]] = []

    def _classify(self, indexes: Iterable[int], held: Set[int]) -> None:
        """Count these clusters' groups and rules, and take pins and giants out of `movable`."""
        fixed = defaultdict(set)
        for index in indexes:
            item, shard = self.items[index], self.at[index]
            if item.group is not None:
                self.members[item.group][shard] += 1
            if shard not in self.fair:
                continue
            if item.fixed_shard is not None or index in held:
                self._pinned_load[shard] += self.loads[index]
                fixed[shard].add(index)
            elif index in self.shares.seats:
                self.giants[shard].append(index)
                fixed[shard].add(index)
            elif item.allowed is not None:
                self._confined[shard][item.allowed] += self.loads[index]
        for shard, there in fixed.items():
            self.movable[shard] = [index for index in self.movable[shard] if index not in there]

    def _set_limits(self, shard: int) -> None:
        """Set the shard's limit and shed target. Neither is under the load that must stay."""
        fixed = self._fixed_load(shard)
        share, bound = self.fair[shard], self.bound[shard]
        self.limit[shard] = max(bound, fixed)
        self.shed_target[shard] = max(share + SHED_TARGET * (bound - share), fixed)

    # How full the shards are.

    def room(self, shard: int) -> float:
        """Return the load that the shard can still take: up to its bound, scaled by its intake."""
        return self.bound[shard] * self.intake[shard] - self.total[shard]

    def roomiest(self) -> Iterator[int]:
        """Yield the shards that take work, most room first. Move nothing while iterating."""
        return (shard for _, shard in self._by_room)

    def pressure(self, shard: int, extra: float = 0) -> float:
        """Return the shard's load, with `extra`, for each unit of its weight."""
        return (self.total[shard] + extra) / self.weight[shard]

    def peak_over_bound(self) -> float:
        """Return the highest pressure on a shard that is over its bound, or 0 if none is."""
        over = (shard for shard, bound in self.bound.items() if self.total[shard] > bound)
        return max(map(self.pressure, over), default=0)

    def _fixed_load(self, shard: int) -> int:
        return self._pinned_load[shard] + sum(self.loads[index] for index in self.giants[shard])

    def movable_load(self, shard: int) -> int:
        return self.total[shard] - self._fixed_load(shard)

    def confined_load(self, shard: int) -> int:
        return self._confined[shard].total()

    def overloaded(self, shard: int) -> bool:
        """Return whether the shard is over its bound, and has movable load."""
        return self.total[shard] > self.limit[shard]

    def confined_overload(self, shard: int) -> bool:
        """Return whether the shard's confined clusters overload it by themselves."""
        return self.confined_load(shard) > self.limit[shard]

    def nearly_empty(self, shard: int) -> bool:
        return self.total[shard] < NEARLY_EMPTY * self.fair[shard] * self.intake.get(shard, 0)

    # Where the clusters are.

    def positions(self) -> list[int | None]:
        """Return each cluster's shard, by index. Every cluster must have been placed."""
        return list(map(self.at.__getitem__, range(len(self.items))))

    def has_moved(self, index: int) -> bool:
        """Return whether the plan already moves this cluster, so that another move is free."""
        return self.at[index] != self.items[index].shard

    def disruption(self, steps: Sequence[Step]) -> int:
        """Return how much more load the plan would move after these steps.

        A cluster that moves anyway adds nothing, and one that goes back counts negative.
        """
        return sum(
            self.loads[index] * ((to != self.items[index].shard) - self.has_moved(index))
            for index, to in dict(steps).items()
        )

    def unpinned(self, shard: int) -> list[int]:
        """Return the shard's movable clusters and its giants, lightest first."""
        giants = self.giants[shard]
        return sorted(self.movable[shard] + giants) if giants else self.movable[shard]

    def up_from(self, clusters: Sequence[int], load: float) -> Iterator[int]:
        """Yield those of the sorted clusters that have at least this load, lightest first."""
        start = bisect_left(clusters, bisect_left(self.loads, load))
        return (clusters[position] for position in range(start, len(clusters)))

    def down_from(self, clusters: Sequence[int], load: float) -> Iterator[int]:
        """Yield those of the sorted clusters that have at most this load, heaviest first."""
        end = bisect_left(clusters, bisect_right(self.loads, load))
        return (clusters[position] for position in reversed(range(end)))

    # Where a cluster may go. Room under the first bound is left to the caller.

    def peers(self, index: int, shard: int) -> int:
        """Return how many members of the cluster's group the shard has, counting the cluster."""
        group = self.items[index].group
        return 0 if group is None else self.members[group][shard]

    def allows(self, index: int, shard: int) -> bool:
        """Return whether the shard is among the cluster's allowed shards."""
        allowed = self.items[index].allowed
        return allowed is None or shard in allowed

    def is_unconfined(self, index: int) -> bool:
        return self.items[index].allowed is None

    def allowed_sets(self, shard: int) -> Iterator[frozenset[int] | None]:
        """Yield each value of `allowed` among the shard's movable clusters."""
        if self.confined_load(shard) < self.movable_load(shard):
            yield None
        yield from (allowed for allowed, load in self._confined[shard].items() if load)

    def rules_allow(self, index: int, shard: int) -> bool:
        """Return whether a placed cluster is allowed there, and would crowd its group no more."""
        item, here = self.items[index], self.at[index]
        if shard == here or not self.allows(index, shard):
            return False
        return item.group is None or self.peers(index, shard) < self.peers(index, here)

    def affords(self, index: int, shard: int) -> bool:
        """Return whether the cluster fits the pod, and the second bound while that is enforced."""
        capacity = self.capacity
        if capacity and not capacity.holds_with_spare(shard, capacity.sizes[index]):
            return False
        second = self.second if self.enforces_second else None
        return not second or second.holds(shard, second.sizes[index])

    def affords_swap(self, one: int, other: int) -> bool:
        """Return whether both shards can afford these two clusters' trading places."""
        here, there = self.at[one], self.at[other]
        if self.enforces_second and (second := self.second):
            shift = second.sizes[one] - second.sizes[other]
            if not (second.holds(there, shift) and second.holds(here, -shift)):
                return False
        if not (capacity := self.capacity):
            return True
        mib = capacity.sizes
        return (
            capacity.holds_with_spare(there, mib[one] - mib[other])
            and capacity.holds_with_spare(here, mib[other] - mib[one])
            # One of the two moves first, so one of the pods must hold both for a while.
            and (capacity.holds(there, mib[one]) or capacity.holds(here, mib[other]))
        )

    def may_go(self, index: int, shard: int) -> bool:
        """Return whether the rules allow this move, and the shard can afford it."""
        return self.rules_allow(index, shard) and (not self._ledgers or self.affords(index, shard))

    def may_swap(self, one: int, other: int) -> bool:
        """Return whether the rules allow this swap, and the shards can afford it.

        Two members of one group may trade places even where neither could move alone.
        """
        group = self.items[one].group
        same_group = group is not None and group == self.items[other].group
        may = self.allows if same_group else self.rules_allow
        allowed = may(one, self.at[other]) and may(other, self.at[one])
        return allowed and (not self._ledgers or self.affords_swap(one, other))

    def least_bad(self, index: int, shards: Iterable[int]) -> int:
        """Return the best of these shards for a cluster that has to go to one of them.

        Fitting the pod comes first, then the group's spread, the bounds, and the pressure.
        """
        load = self.loads[index]
        second = self.second
        if capacity := self.capacity:
            size = capacity.sizes[index]
            choices = list(shards)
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

    # Making moves, and taking them back.

    def put(self, index: int, shard: int) -> None:
        """Place a cluster that is on no shard. The journal does not record this."""
        self.at[index] = shard
        insort(self._lists_for(index)[shard], index)
        self._update_sums(index, shard, 1)

    def move(self, index: int, shard: int) -> None:
        """Move a placed cluster, and record that in the journal. No rule is checked."""
        self._journal.append((index, self.at[index], shard))
        self._remove(index)
        self.put(index, shard)

    def play(self, steps: Sequence[Step]) -> None:
        """Make these moves, in order."""
        for index, shard in steps:
            self.move(index, shard)

    def mark(self) -> int:
        """Return the present position in the journal, for `since` and `rewind`."""
        return len(self._journal)

    def since(self, mark: int) -> list[Step]:
        """Return the moves made since the mark."""
        return [(index, shard) for index, _, shard in self._journal[mark:]]

    def rewind(self, mark: int) -> list[Step]:
        """Take back the moves made since the mark, and return them."""
        steps = self.since(mark)
        while len(self._journal) > mark:
            index, source, _ = self._journal.pop()
            self._remove(index)
            self.put(index, source)
        return steps

    def _remove(self, index: int) -> None:
        shard = self.at[index]
        there = self._lists_for(index)[shard]
        del there[bisect_left(there, index)]
        self._update_sums(index, shard, -1)

    def _lists_for(self, index: int) -> dict[int, list[int]]:
        return self.giants if index in self.shares.seats else self.movable

    def _update_sums(self, index: int, shard: int, sign: int) -> None:
        """Add the cluster to all of the shard's sums, or with a `sign` of -1 subtract it."""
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
