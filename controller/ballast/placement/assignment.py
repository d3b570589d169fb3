"""The solver's working state: where each cluster is, and what that adds up to on each shard.

Every step of the solver reads and changes one Assignment. It keeps its sums up to date with each
move, and a journal of the moves, so that a search can try some and take them back.
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

from msgspec import Struct

from ballast.model.placement import Item, Reason, Slot
from ballast.placement.shares import (
    bound_of,
    fair_level,
    floor_level,
    has_share,
    takes_work,
    target_of,
)

# A move that could wait leaves this part of a pod's capacity free, or noise would undo the move.
SPARE_CAPACITY = 0.05
# The bulk of an average shard's fair share. Bulks are whole numbers, so that their sums are exact.
SHARE = 10**12
# A shard with less than this part of its share of the bulk is nearly empty.
_NEARLY_EMPTY = 0.5
# The shard of a cluster that has yet to be placed.
_NOWHERE = -1

# A cluster's index, and the shard that it goes to.
Step = tuple[int, int]
# A shard's clusters are filed by kind: whether the plan has moved them already, which makes another
# move nearly free, and the shards that they are allowed on.
Kind = tuple[bool, frozenset[int] | None]


class Measure(Struct, frozen=True):
    """Each cluster's size by index, each shard's total, and what the shards should carry."""

    sizes: Sequence[int]
    total: dict[int, int]
    # These three cover only the shards that have a share.
    share: Mapping[int, float]
    bound: Mapping[int, float]
    target: Mapping[int, float]
    # The reason that a move gets if it relieves a shard in this measure.
    reason: Reason

    def fullness(self, shard: int) -> float:
        """Return the shard's total as a multiple of its share."""
        return self.total[shard] / (self.share[shard] or 1)


class Assignment:
    """Clusters on shards. `at` gives each of the `items` its shard, or None if it needs one."""

    def __init__(
        self, items: Sequence[Item], at: Sequence[int | None], slots: Sequence[Slot], percent: int
    ) -> None:
        self.weight = {slot.shard: slot.weight for slot in slots if has_share(slot)}
        # The part of its weight that each shard offers to new work, for those that offer any.
        self.intake = {
            slot.shard: min(1.0, (slot.intake or slot.weight) / slot.weight)
            for slot in slots
            if takes_work(slot)
        }
        self.capacity = {slot.shard: slot.room() for slot in slots}
        self._percent = percent

        # Most clusters have no rule and stay where they are, and the loops below pass those by.
        special = [
            n
            for n, (item, shard) in enumerate(zip(items, at, strict=True))
            if item.fixed_shard is not None
            or item.allowed is not None
            or item.group is not None
            or item.shard != shard
            or shard not in self.weight
        ]
        sizes = {Reason.OVERLOAD: [item.load for item in items]}
        if any(mib := [item.memory for item in items]):
            sizes[Reason.MEMORY] = mib
        levels = {why: self._levels(each, items, at, special) for why, each in sizes.items()}
        mean_weight = sum(self.weight.values()) / len(self.weight) if self.weight else 1
        self.bulk_share = {shard: SHARE * w / mean_weight for shard, w in self.weight.items()}
        bulk = [1] * len(items)
        for why, (fair, _) in levels.items():
            rate = round(SHARE / len(sizes) / mean_weight / (fair or 1))
            bulk = [so_far + rate * size for so_far, size in zip(bulk, sizes[why], strict=True)]
        order = sorted(range(len(items)), key=bulk.__getitem__)

        self.items = [items[n] for n in order]
        # Where each cluster was when this round began.
        self.origin: Sequence[int | None] = [item.shard for item in self.items]
        self.at = [_NOWHERE if (shard := at[n]) is None else shard for n in order]
        on: dict[int, list[int]] = {shard: [] for shard in (_NOWHERE, *self.capacity)}
        for index, shard in enumerate(self.at):
            on[shard].append(index)
        # The clusters that needed a shard at the start, lightest first.
        self.arrivals = on.pop(_NOWHERE)

        # Each kind of size by index, with its total by shard.
        self._ledgers: list[tuple[list[int], dict[int, int]]] = []
        for unsorted in (bulk, *sizes.values()):
            each = [unsorted[n] for n in order]
            totals = {shard: sum([each[index] for index in there]) for shard, there in on.items()}
            self._ledgers.append((each, totals))
        self.bulk, self.bulk_total = self._ledgers[0]
        self.mib, self.used = self._ledgers[-1] if any(mib) else (mib, dict.fromkeys(on, 0))
        # Each measure is kept twice: with shares by the fair level, and with shares by the floor.
        self.measures, self.floors = list[Measure](), list[Measure]()
        for ledger, (why, (fair, floor)) in zip(self._ledgers[1:], levels.items(), strict=True):
            self.measures.append(self._measure(*ledger, fair, why))
            self.floors.append(self._measure(*ledger, floor, why))

        # The movable clusters on each shard that has a share, by their kind and lightest first.
        self.movable = {shard: defaultdict[Kind, list[int]](list) for shard in self.weight}
        # For each group, how many of its members each shard has.
        self.members: defaultdict[str, Counter[int]] = defaultdict(Counter)
        mixed = {at[n] for n in special}
        for shard, there in on.items():
            if shard in mixed:
                self._sort_into_kinds(shard, there)
            elif there:
                self.movable[shard][False, None] = there
        # Each move, as a cluster's index, the shard that it left and the shard that it went to.
        self._journal: list[tuple[int, int, int]] = []

    def _levels(
        self,
        sizes: Sequence[int],
        items: Sequence[Item],
        at: Sequence[int | None],
        special: Iterable[int],
    ) -> tuple[float, float]:
        """Return the fair level and the floor of one measure."""
        if not (weights := self.weight):
            return 0, 0
        movable, pinned = list(sizes), dict.fromkeys(weights, 0)
        confined = defaultdict[frozenset[int], int](int)
        for n in special:
            item, shard = items[n], at[n]
            if shard is not None and (item.fixed_shard is not None or shard not in weights):
                movable[n] = 0
                if shard in weights:
                    pinned[shard] += sizes[n]
            elif item.allowed:
                confined[item.allowed] += sizes[n]
        movable.sort(reverse=True)
        floor = floor_level(movable, pinned, confined, weights)
        return min(floor, fair_level(movable, pinned, weights, self._percent)), floor

    def _measure(
        self, sizes: Sequence[int], total: dict[int, int], level: float, reason: Reason
    ) -> Measure:
        share = {shard: level * weight for shard, weight in self.weight.items()}
        bound = {shard: bound_of(each, self._percent) for shard, each in share.items()}
        target = {shard: target_of(each, self._percent) for shard, each in share.items()}
        return Measure(sizes, total, share, bound, target, reason)

    def _sort_into_kinds(self, shard: int, there: Iterable[int]) -> None:
        """Enter the shard's clusters in `members` and `movable`."""
        for index in there:
            item = self.items[index]
            if item.group is not None:
                self.members[item.group][shard] += 1
            if item.fixed_shard is None and shard in self.weight:
                self.movable[shard][item.shard != shard, item.allowed].append(index)

    # How full the shards are.

    def room(self, shard: int) -> float:
        """Return the MiB that the shard's pod has left."""
        return self.capacity[shard] - self.used[shard]

    def holds(self, shard: int, mib: int, spare: float = 0) -> bool:
        """Return whether `mib` more fit, with the fraction `spare` of the capacity left free."""
        return mib <= 0 or self.used[shard] + mib <= (1 - spare) * self.capacity[shard]

    def offered(self, shard: int) -> float:
        """Return the shard's share of the bulk, scaled down if its intake is lowered."""
        return self.bulk_share[shard] * self.intake.get(shard, 0)

    def nearly_empty(self, shard: int) -> bool:
        return self.bulk_total[shard] < _NEARLY_EMPTY * self.offered(shard)

    def fullness_with(self, index: int, shards: Sequence[int]) -> list[float]:
        """Return how full each of these shards would be with the cluster."""
        parts = (
            [(each.total[shard] + each.sizes[index]) / (each.share[shard] or 1) for shard in shards]
            for each in self.measures
        )
        return reduce(lambda one, other: list(map(max, one, other)), parts)

    # Where the clusters are, and where they may go.

    def has_moved(self, index: int) -> bool:
        """Return whether the plan already moves this cluster, so that another move is free."""
        return self.at[index] != self.origin[index]

    def movable_on(self, shard: int) -> list[int]:
        """Return all of the shard's movable clusters, lightest first."""
        return sorted(index for each in self.movable[shard].values() for index in each)

    def peers(self, index: int, shard: int) -> int:
        """Return how many members of the cluster's group the shard has, counting the cluster."""
        group = self.items[index].group
        return 0 if group is None else self.members[group][shard]

    def allows(self, index: int, shard: int) -> bool:
        """Return whether the shard is among the cluster's allowed shards."""
        allowed = self.items[index].allowed
        return allowed is None or shard in allowed

    def rules_allow(self, index: int, shard: int) -> bool:
        """Return whether a placed cluster is allowed there, and would crowd its group no more."""
        item, here = self.items[index], self.at[index]
        if shard == here or not self.allows(index, shard):
            return False
        return item.group is None or self.peers(index, shard) < self.peers(index, here)

    def least_bad(self, index: int, shards: Sequence[int]) -> int:
        """Return the best of these shards for a cluster that has to go to one of them.

        Fitting the pod comes first, then the group's spread, the bounds, and the fullness.
        """
        if mib := self.mib[index]:
            fitting = [shard for shard in shards if self.used[shard] + mib <= self.capacity[shard]]
            shards = fitting or [max(shards, key=self.room)]
        if (group := self.items[index].group) is not None:
            count = self.members[group]
            fewest = min([count[shard] for shard in shards])
            shards = [shard for shard in shards if count[shard] == fewest]
        most, intake = self._percent / 100, self.intake
        each = zip(self.fullness_with(index, shards), shards, strict=True)
        return min([(full > most, full / intake[shard], shard) for full, shard in each])[-1]

    # Making moves, and taking them back.

    def put(self, index: int, shard: int) -> None:
        """Place a cluster that is on no shard. The journal does not record this."""
        self.at[index] = shard
        insort(self._count(index, shard, 1), index)

    def move(self, index: int, shard: int) -> None:
        """Move a placed cluster, and record that in the journal. No rule is checked."""
        self._journal.append((index, self.at[index], shard))
        self._relocate(index, shard)

    def mark(self) -> int:
        """Return the present position in the journal, for `since` and `rewind`."""
        return len(self._journal)

    def since(self, mark: int) -> list[Step]:
        """Return the moves made since the mark."""
        return [(index, shard) for index, _, shard in self._journal[mark:]]

    def sources(self, mark: int) -> dict[int, int]:
        """Return the shard that each cluster had at the mark, for those that have moved since."""
        return {index: source for index, source, _ in reversed(self._journal[mark:])}

    def touched(self, mark: int) -> list[int]:
        """Return the shards that a move since the mark has left or reached."""
        return sorted({shard for _, *ends in self._journal[mark:] for shard in ends})

    def rewind(self, mark: int) -> list[Step]:
        """Take back the moves made since the mark, and return them."""
        steps = self.since(mark)
        while len(self._journal) > mark:
            index, source, _ = self._journal.pop()
            self._relocate(index, source)
        return steps

    def start_afresh(self) -> bool:
        """Make the present shards the origins of a new round. Return whether any cluster moved."""
        if self.at == self.origin:
            return False
        self.origin = self.at.copy()
        for kinds in self.movable.values():
            for moved, allowed in [kind for kind in kinds if kind[0]]:
                kinds[False, allowed] = sorted(kinds[False, allowed] + kinds.pop((moved, allowed)))
        return True

    def _relocate(self, index: int, shard: int) -> None:
        there = self._count(index, self.at[index], -1)
        del there[bisect_left(there, index)]
        self.put(index, shard)

    def _count(self, index: int, shard: int, sign: int) -> list[int]:
        """Add the cluster to the shard's sums, or subtract it. Return the list of its kind."""
        item = self.items[index]
        for sizes, total in self._ledgers:
            total[shard] += sign * sizes[index]
        if item.group is not None:
            self.members[item.group][shard] += sign
        return self.movable[shard][self.origin[index] != shard, item.allowed]
