"""The planner's scratch pad: who is where, with moves that can be tried and taken back."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from ballast.model.placement import Item, Slot
from ballast.planning.placement.shares import Shares, takes

# Shedding aims this far from the fair share towards the bound, so as not to trip again at once.
SHED_TARGET = 0.75
NEARLY_EMPTY = 0.5

# Clusters are known by their position in `items`, so a sorted list of them is sorted by load.
Eligible = Callable[[int], bool]
Step = tuple[int, int]  # a cluster, and where it goes


class Assignment:
    def __init__(
        self, items: Sequence[Item], at: Sequence[int | None], slots: Sequence[Slot], shares: Shares
    ) -> None:
        self.items = items
        self.loads = [item.load for item in items]
        self.any_costly = any(item.reluctant for item in items)
        self.fair = shares.fair
        self.bound = shares.bound
        self.weight = {slot.shard: slot.weight for slot in slots}
        self.at = {i: shard for i, shard in enumerate(at) if shard is not None} | dict(
            shares.dedicated
        )
        self.total = dict.fromkeys(self.weight, 0)
        self.movable: dict[int, list[int]] = {shard: [] for shard in self.fair}
        self.members: defaultdict[str, Counter[int]] = defaultdict(Counter)
        fixed = dict.fromkeys(self.weight, 0)
        for index, shard in sorted(self.at.items()):
            item = items[index]
            self.total[shard] += item.load
            if item.pin is None and shard in self.fair and index not in shares.dedicated:
                self.movable[shard].append(index)
            else:
                fixed[shard] += item.load
            if item.group is not None:
                self.members[item.group][shard] += 1
        # What a shard may keep, and what it sheds down to. Neither is under what cannot leave.
        self.limit = {shard: max(bound, fixed[shard]) for shard, bound in self.bound.items()}
        self.shed_target = {
            shard: max(share + SHED_TARGET * (self.bound[shard] - share), fixed[shard])
            for shard, share in self.fair.items()
        }
        # The part of its weight that each shard offers to new work. Absent: it takes none.
        self.intake = {
            slot.shard: min(1.0, (slot.intake or slot.weight) / slot.weight)
            for slot in slots
            if takes(slot)
        }
        self._by_room = sorted((-self.room(shard), shard) for shard in self.intake)
        self._journal: list[tuple[int, int, int]] = []

    def room(self, shard: int) -> float:
        return self.bound[shard] * self.intake[shard] - self.total[shard]

    def roomiest(self) -> Iterator[int]:
        """The shards that take work, most room first. Move nothing while reading it."""
        return (shard for _, shard in self._by_room)

    def pressure(self, shard: int, extra: float = 0) -> float:
        return (self.total[shard] + extra) / self.weight[shard]

    def overloaded(self, shard: int) -> bool:
        return self.total[shard] > self.limit[shard]

    def nearly_empty(self, shard: int) -> bool:
        return self.total[shard] < NEARLY_EMPTY * self.fair[shard] * self.intake.get(shard, 0)

    def has_moved(self, index: int) -> bool:
        """Whether this plan moves it anyway, so that sending it elsewhere costs nothing."""
        return self.at[index] != self.items[index].shard

    def cheap_to_move(self, index: int) -> bool:
        return not self.items[index].reluctant

    def peers(self, index: int, shard: int) -> int:
        group = self.items[index].group
        return 0 if group is None else self.members[group][shard]

    def allows(self, index: int, shard: int) -> bool:
        allowed = self.items[index].allowed
        return allowed is None or shard in allowed

    def may_go(self, index: int, shard: int) -> bool:
        """Whether a placed cluster's own rules let it move there. Room is not considered."""
        item, here = self.items[index], self.at[index]
        if shard == here or not self.allows(index, shard):
            return False
        return item.group is None or self.peers(index, shard) < self.peers(index, here)

    def up_from(self, shard: int, load: float) -> Iterator[int]:
        """The shard's movable clusters of at least this load, lightest first."""
        there = self.movable[shard]
        start = bisect_left(there, bisect_left(self.loads, load))
        return (there[position] for position in range(start, len(there)))

    def down_from(self, shard: int, load: float) -> Iterator[int]:
        """The shard's movable clusters of at most this load, heaviest first."""
        there = self.movable[shard]
        end = bisect_left(there, bisect_right(self.loads, load))
        return (there[position] for position in reversed(range(end)))

    def put(self, index: int, shard: int) -> None:
        self.at[index] = shard
        insort(self.movable[shard], index)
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
        del self.movable[shard][bisect_left(self.movable[shard], index)]
        self._book(index, shard, -1)

    def _book(self, index: int, shard: int, sign: int) -> None:
        item = self.items[index]
        if shard in self.intake:
            del self._by_room[bisect_left(self._by_room, (-self.room(shard), shard))]
        self.total[shard] += sign * item.load
        if shard in self.intake:
            insort(self._by_room, (-self.room(shard), shard))
        if item.group is not None:
            self.members[item.group][shard] += sign
