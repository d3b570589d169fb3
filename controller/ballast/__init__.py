"""Ballast assigns Argo CD's clusters to application-controller shards."""

__version__ = "0.2.0"
