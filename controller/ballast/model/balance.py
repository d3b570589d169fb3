"""What "balanced" means. The operator's condition and a Plan's summary both come from here."""

from collections.abc import Collection, Container, Iterable, Set

from msgspec import Struct

from ballast.model.memory import ShardMemory
from ballast.model.messages import some

# A pod's memory wanders by more than this from one reading to the next.
_MEMORY_NOISE = 1.02


class Balance(Struct, frozen=True):
    """The shards that are over each of their two bounds. A fleet with none is balanced."""

    by_load: frozenset[int]
    by_memory: frozenset[int]

    @property
    def over(self) -> frozenset[int]:
        return self.by_load | self.by_memory

    def without(self, shards: Set[int]) -> "Balance":
        return Balance(self.by_load - shards, self.by_memory - shards)

    @property
    def conflict(self) -> str:
        """The sentence that explains why a shard is over its bound of memory, or "" if none is."""
        if not self.by_memory:
            return ""
        return "No move meets both bounds, so the worse excess is kept as small as it can be."

    def __str__(self) -> str:
        """Name the bound and the shards that are over it, as in "the bound of memory: shard 2"."""
        which = " of load or memory" if self.by_load else " of memory"
        shards = some([str(shard) for shard in self.over])
        return f"the bound{which if self.by_memory else ''}: shard {shards}"


def judge_balance(
    shards: Iterable[tuple[int, int, float, ShardMemory | None]],
    with_whole_clusters: Container[int | None],
) -> Balance:
    """Return the shards that are over a bound, even if an oversized cluster is the cause.

    Each shard is given as its number, its load, its bound and its memory. Memory is judged only on
    the shards in `with_whole_clusters`. The others run only parts of shared clusters, whose caches
    no move can take away.
    """
    by_load, by_memory = set(), set()
    for shard, load, bound, memory in shards:
        if load > bound:
            by_load.add(shard)
        if (
            memory
            and memory.mib > _MEMORY_NOISE * (memory.bound_mib or memory.mib)
            and shard in with_whole_clusters
        ):
            by_memory.add(shard)
    return Balance(frozenset(by_load), frozenset(by_memory))


def peak(shares: Collection[tuple[int, float]]) -> float:
    """Return the busiest shard's load, as a multiple of its part of an even split.

    Each pair is a shard's load, and a weight that says how large its part is. A shard that has
    no part, but still has load, is measured against the average part.
    """
    total = sum(load for load, _ in shares)
    if not total:
        return 0
    weights = [weight for _, weight in shares if weight] or [1] * len(shares)
    average = sum(weights) / len(weights)
    return max(load / (weight or average) for load, weight in shares) * sum(weights) / total
