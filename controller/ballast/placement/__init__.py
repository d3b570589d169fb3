"""The solver: clusters and shards in, a shard for each cluster out. It knows no Kubernetes."""

from ballast.placement.solver import place

__all__ = ["place"]
