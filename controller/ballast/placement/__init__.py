"""The solver: clusters and shards in, a shard for each cluster out. It knows no Kubernetes.

Start with solver.py. docs/internals/algorithm.md has the reasoning and the guarantees.

These words are used throughout:

    first measure   What is balanced above all. The solver calls it "load", though it is memory
                    when memory comes first. The second measure is the other of the two.
    index           A cluster's position among all of them, sorted by load. A sorted list of
                    indexes therefore runs from light to heavy.
    slack           The gap between a shard's fair share and its bound.
    pressure        A shard's load for each unit of its weight.
    giant           A cluster too large for any shard's bound. Its seat is the shard that it gets
                    to itself.
    pinned          Of a cluster: `Item.fixed_shard` is set, for whatever cause.
    movable         Of a cluster: neither pinned nor a giant with a seat.
    confined        Of a cluster: it is allowed on only some shards.
"""

from ballast.placement.solver import place

__all__ = ["place"]
