"""The solver: clusters and shards in, a shard for each cluster out. It knows no Kubernetes.

Start with solver.py. docs/internals/algorithm.md has the reasoning and the guarantees.

These words are used throughout:

    measure    What is balanced: the load and, if any cluster has some, the memory.
    fullness   A shard's total as a multiple of its share, in the measure where that is highest.
    bulk       A cluster's size in all measures together, which is also the price of moving it.
    index      A cluster's position among all of them, sorted by bulk. A sorted list of indexes
               therefore runs from light to heavy.
    giant      A cluster too large for any shard's bound.
    pinned     Of a cluster: `Item.fixed_shard` is set, for whatever cause. Any other is movable.
"""

from ballast.placement.solver import place

__all__ = ["place"]
