"""`ballast sidecar`: a proxy between a controller pod and its API server, for shared clusters.

Argo CD gives a whole cluster to one pod. The sidecar tells each member's pod that the cluster is
its own, and that the other members' Applications are to be skipped. Start with proxy.py.
"""
