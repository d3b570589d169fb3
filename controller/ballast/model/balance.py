"""How even a spread is. The operator's report and the CLI's Plan both ask here."""

from collections.abc import Collection


def peak(shares: Collection[tuple[int, float]]) -> float:
    """The busiest shard's load, as a multiple of its part of an even split.

    Each pair is a shard's load, and a weight that says how large its part is. A shard that has
    no part, but still has load, is measured against the average part.
    """
    total, weights = sum(load for load, _ in shares), [weight for _, weight in shares if weight]
    if not total:
        return 0
    weights = weights or [1] * len(shares)
    average = sum(weights) / len(weights)
    return max(load / (weight or average) for load, weight in shares) * sum(weights) / total


def over_the_bound(load: int, bound: float, oversized_load: int = 0) -> bool:
    """Given the load of an oversized cluster on the shard, that much is excused and no more."""
    return load > max(bound, oversized_load)
