"""The hash ring. Its points are fixed for good: a change would alter where new clusters land."""

from bisect import bisect_right
from collections.abc import Iterable

import mmh3

POINTS_PER_SHARD = 64


def point(text: str) -> int:
    return mmh3.hash64(text.encode(errors="surrogatepass"), signed=False)[0]


class Ring:
    def __init__(self, shards: Iterable[int]) -> None:
        points = sorted(
            (point(f"shard-{shard}/{replica}"), shard)
            for shard in shards
            for replica in range(POINTS_PER_SHARD)
        )
        self._points = [position for position, _ in points]
        self._owners = [shard for _, shard in points]

    def nearest(self, key: str, count: int) -> list[int]:
        """The first `count` different shards clockwise from the key, or all if there are fewer."""
        size = len(self._owners)
        count = min(count, size // POINTS_PER_SHARD)
        at = bisect_right(self._points, point(key))
        found: list[int] = []
        while len(found) < count:
            shard = self._owners[at % size]
            if shard not in found:
                found.append(shard)
            at += 1
        return found
