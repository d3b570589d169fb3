"""What stock Argo CD would do: its algorithms, and the owner that a cluster gets from them."""

from ballast.planning.argocd.algorithms import assign

__all__ = ["assign"]
