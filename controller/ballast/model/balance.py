"""How even a spread is. The operator's report and the CLI's Plan both ask here."""

from collections.abc import Collection


def peak(shares: Collection[tuple[int, float]], total: int) -> float:
    """The busiest shard's load, as a multiple of its part of `total`.

    Each pair is a shard's load, and a weight above 0 that says how large its part is.
    """
    if not shares or not total:
        return 0
    return max(load / weight for load, weight in shares) * sum(w for _, w in shares) / total


def over_the_bound(load: int, bound: float, oversized_load: int = 0) -> bool:
    """Given the load of an oversized cluster on the shard, that much is excused and no more."""
    return load > max(bound, oversized_load)
