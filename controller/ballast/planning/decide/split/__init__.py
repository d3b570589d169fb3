"""Clusters whose Applications are shared among shards."""
