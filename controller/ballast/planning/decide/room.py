"""An order for a plan's moves in which no shard is overloaded on the way."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct


class Move(Struct, frozen=True, gc=False):
    server: str
    source: int | None
    to: int
    load: int
    # A failover or a pin waits for memory, but not for room under the bound.
    pressing: bool = False
    mib: int = 0


class Room:
    """Each shard's load while moves are taken one by one."""

    def __init__(
        self,
        settled: Mapping[int, int],
        moves: Iterable[Move],
        bound: Mapping[int, float],
        free: Mapping[int, int],
    ) -> None:
        """`settled` is the load of each shard that none of the moves concerns.

        `free` is the MiB that each pod with a limit has left now.
        """
        self._free = dict[int | None, int](free.items())
        self._load, final = Counter[int | None](dict(settled.items())), Counter(settled)
        for move in moves:
            self._load[move.source] += move.load
            final[move.to] += move.load
        # Where the plan itself ends over the bound, its end is the limit.
        self._limit = {shard: max(bound[shard], final[shard], 1) for shard in bound}

    def _strain(self, move: Move) -> float:
        return (self._load[move.to] + move.load) / self._limit[move.to]

    def _holds(self, move: Move) -> bool:
        return not move.mib or move.mib <= self._free.get(move.to, move.mib)

    def fits(self, move: Move) -> bool:
        if move.source == move.to:
            return True
        return self._holds(move) and (move.pressing or self._strain(move) <= 1)

    def take(self, move: Move) -> None:
        self._load[move.source] -= move.load
        self._load[move.to] += move.load
        # Its source has the memory back only once the write has landed.
        if move.to in self._free and move.source != move.to:
            self._free[move.to] -= move.mib

    def exchange(self, blocked: Sequence[Move], delayed: Iterable[Move]) -> list[Move]:
        """Moves that each wait only for another of them, the least harmful first."""
        awaiting = {move.source for move in delayed if move.source != move.to}
        while more := {move.source for move in blocked if move.to in awaiting} - awaiting:
            awaiting |= more
        leaving = {move.source: move for move in reversed(blocked) if move.to not in awaiting}
        # Every shard that is in the way has such a move of its own, so any walk ends in a circle.
        path: dict[int | None, Move] = {}
        move = next(reversed(leaving.values()), None)
        while move and move.source not in path:
            path[move.source], move = move, leaving.get(move.to)
        circle = [*path.values()][[*path].index(move.source) :] if move else []
        # No exchange may start past a capacity, so another move may have to make way for it.
        if circle and not any(map(self._holds, circle)):
            circle = list(filter(self._holds, blocked))[:1]
        return sorted(circle, key=lambda each: (not self._holds(each), self._strain(each)))
