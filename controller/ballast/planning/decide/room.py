"""An order for a plan's moves in which no shard is overloaded on the way."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct


class Move(Struct, frozen=True, gc=False):
    server: str
    source: int | None
    to: int
    load: int
    # A failover or a pin does not wait for room.
    pressing: bool = False


class Room:
    """Each shard's load while moves are taken one by one."""

    def __init__(
        self, settled: Mapping[int, int], moves: Iterable[Move], bound: Mapping[int, float]
    ) -> None:
        """`settled` is the load of each shard that none of the moves concerns."""
        self._load, final = Counter[int | None](dict(settled.items())), Counter(settled)
        for move in moves:
            self._load[move.source] += move.load
            final[move.to] += move.load
        # Where the plan itself ends over the bound, its end is the limit.
        self._limit = {shard: max(bound[shard], final[shard], 1) for shard in bound}

    def _strain(self, move: Move) -> float:
        return (self._load[move.to] + move.load) / self._limit[move.to]

    def fits(self, move: Move) -> bool:
        return move.pressing or move.source == move.to or self._strain(move) <= 1

    def take(self, move: Move) -> None:
        self._load[move.source] -= move.load
        self._load[move.to] += move.load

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
        return sorted(circle, key=self._strain)
