"""Turns Kubernetes objects into the Snapshot that a decision is made from. It does no I/O.

`inventory.py` is the way in, and describes the steps. Credentials are dropped as each object is
decoded: no record has a field that could hold one.
"""
