"""Which controller pods claim a cluster, modelled on Argo CD. It imports nothing of Ballast."""

import re


def _fnv1a(text):
    value = 2166136261
    for byte in text.encode():
        value = (value ^ byte) * 16777619 % 2**32
    return value


def claims(ordinal, replicas, shard_text, uid):
    """Whether a StatefulSet pod that started with that count takes the cluster (legacy hashing)."""
    if replicas <= 1:
        identity, replicas = 0, 1
    else:
        identity = 0 if ordinal > replicas else ordinal
    if shard_text is not None and re.fullmatch(r"[+-]?[0-9]+", shard_text):
        owner = int(shard_text) if int(shard_text) < replicas else 0
    else:
        owner = _fnv1a(uid) % replicas if uid else 0
    return owner == identity


def owners(believed, shard_text, uid):
    """The ordinals that claim it. `believed` maps each running pod's ordinal to its count."""
    return [n for n, replicas in sorted(believed.items()) if claims(n, replicas, shard_text, uid)]


def where_argo_cd_runs(world, name, shards=3):
    uid = world.inventory.secrets[name].uid
    (owner,) = owners(dict.fromkeys(range(shards), shards), None, uid)
    return owner
