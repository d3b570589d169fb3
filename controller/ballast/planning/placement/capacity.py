"""No move takes a pod past its capacity, and a pod that is past it sheds."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from ballast.model.placement import Item, Slot
from ballast.planning.placement.assignment import Assignment, Step
from ballast.planning.placement.ledgers import SPARE, Capacity


def relieve_full(assignment: Assignment) -> None:
    if capacity := assignment.capacity:
        for shard in sorted(assignment.fair, key=capacity.room):
            while capacity.room(shard) < 0 and (step := _next_to_go(assignment, capacity, shard)):
                assignment.move(*step)


def _next_to_go(assignment: Assignment, capacity: Capacity, shard: int) -> Step | None:
    """The smallest cluster that is enough, or else the largest. One that moves anyway is free."""
    takers = sorted(assignment.intake, key=capacity.room, reverse=True)
    most, excess = capacity.room(takers[0]) if takers else 0, -capacity.room(shard)
    wanted = excess + SPARE * capacity.most[shard] / 2

    def drawback(index: int) -> tuple[bool, bool, bool, float]:
        size = capacity.sizes[index]
        moved, reluctant = assignment.has_moved(index), assignment.items[index].reluctant
        return not moved, reluctant, size < excess, abs(size - wanted)

    fitting = (index for index in assignment.unpinned(shard) if 0 < capacity.sizes[index] <= most)
    for index in sorted(fitting, key=drawback):
        size = capacity.sizes[index]
        if to := [
            s for s in takers if capacity.holds(s, size) and assignment.rules_allow(index, s)
        ]:
            return index, assignment.least_bad(index, to)
    return None


def unfitting(
    items: Sequence[Item], slots: Sequence[Slot], targets: Mapping[str, int]
) -> dict[str, int]:
    """The moves that never find room, made one at a time, each with the MiB that it lacks.

    A cluster that has no valid shard goes whatever it finds.
    """
    room = {s.shard: math.inf if s.capacity is None else s.capacity for s in slots}
    used, waiting = Counter[int](), []
    for item in items:
        here = item.shard if item.shard in room else None
        used[targets[item.key] if here is None else here] += item.memory
        if here is not None and here != targets[item.key] and item.memory:
            waiting.append((item, here, targets[item.key]))
    waiting.sort(key=lambda move: (-move[0].memory, move[0].key))
    while True:
        left = []
        for item, here, to in waiting:
            if used[to] + item.memory <= room[to]:
                used[to] += item.memory
                used[here] -= item.memory
            else:
                left.append((item, here, to))
        if len(left) == len(waiting):
            return {item.key: int(used[to] + item.memory - room[to]) for item, _, to in left}
        waiting = left
