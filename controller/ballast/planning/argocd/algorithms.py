"""Where Argo CD's own algorithms put clusters whose Secrets name no shard."""

import hashlib
import math
import struct
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import product

from ballast.model.placement import Algorithm, Registration

_POINTS_PER_SHARD = 1000
_LOAD_FACTOR = 1.25


def assign(
    algorithm: Algorithm, registrations: Sequence[Registration], shards: int
) -> dict[str, int]:
    """The shard of each server. Clusters that name one belong here too: they hold ranks."""
    if shards <= 1:
        return {each.server: 0 for each in registrations}
    ranked = sorted(registrations, key=lambda each: (each.uid, each.server))
    if algorithm is Algorithm.LEGACY:
        return {each.server: _fnv1a(each.uid) % shards if each.uid else 0 for each in ranked}
    if algorithm is Algorithm.ROUND_ROBIN:
        return {each.server: rank % shards for rank, each in enumerate(ranked)}
    return _bounded_load_hashing(ranked, shards)


def _fnv1a(text: str) -> int:
    digest = 2166136261
    for byte in text.encode():
        digest = (digest ^ byte) * 16777619 % 2**32
    return digest


def _position(key: str) -> int:
    (position,) = struct.unpack_from("<Q", hashlib.blake2b(key.encode()).digest())
    return int(position)


@lru_cache(maxsize=3)
def _ring(shards: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    # Argo CD joins the two numbers with nothing between, so some collide. The last one wins.
    points = product(range(shards), range(_POINTS_PER_SHARD))
    circle = sorted({_position(f"{shard}{point}"): shard for shard, point in points}.items())
    positions, owners = zip(*circle, strict=True)
    return positions, owners


def _bounded_load_hashing(ranked: Sequence[Registration], shards: int) -> dict[str, int]:
    positions, owners = _ring(shards)
    booked = [0] * shards
    booked_in_all = 0
    placed = {}
    for each in ranked:
        # Argo CD asks whether a shard is full now, not whether this cluster would fit.
        limit = math.ceil(((booked_in_all + 1) // shards or 1) * _LOAD_FACTOR)
        start = bisect_right(positions, _position(each.uid))
        clockwise = (owners[at % len(owners)] for at in range(start, start + len(owners)))
        shard = next(shard for shard in clockwise if booked[shard] < limit)
        placed[each.server] = shard
        booked[shard] += each.apps
        booked_in_all += each.apps
    return placed
