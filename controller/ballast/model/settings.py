"""The settings that a cluster's owner can give it. `decide/settings.py` reads them."""

import functools
import itertools
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta
from msgspec.structs import force_setattr

from ballast.model.placement import MAX_SHARDS
from ballast.model.policy import Record

# More shards than this are kept as ranges.
MAX_LISTED = 100
_Shard = Annotated[int, Meta(ge=0, lt=MAX_SHARDS)]


class ShardRanges(Record, frozen=True, cache_hash=True):
    """Many shards, stored as ranges. Iterating over it gives their numbers."""

    # The first and the last shard of each range.
    ranges: tuple[tuple[_Shard, _Shard], ...]

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(range(low, high + 1) for low, high in self.ranges)

    def __len__(self) -> int:
        return sum(high + 1 - low for low, high in self.ranges)

    def __str__(self) -> str:
        return ",".join(f"{low}-{high}" if low < high else str(low) for low, high in self.ranges)


Shards = tuple[int, ...] | ShardRanges


@functools.lru_cache(maxsize=256)
def compact(shards: Shards) -> Shards:
    """Return the shards as ranges if there are too many to list."""
    if isinstance(shards, ShardRanges) or len(shards) <= MAX_LISTED:
        return shards
    runs = [list(run) for _, run in itertools.groupby(enumerate(shards), lambda e: e[1] - e[0])]
    return ShardRanges(tuple((run[0][1], run[-1][1]) for run in runs))


@functools.lru_cache(maxsize=1024)
def _as_set(shards: Shards) -> frozenset[int]:
    return frozenset(shards)


class Settings(Record, frozen=True, omit_defaults=True):
    """One cluster's settings. None stands for one that is not set."""

    enabled: bool | None = None
    load: int | None = None
    pin: int | None = None
    allowed_shards: Shards | None = None
    group: str | None = None
    hold_until: float | None = None
    # Where each value came from, by its key as users write it.
    sources: dict[str, str] = {}

    def __post_init__(self) -> None:
        # Version 1 of the stored formats spells every list out, once for each cluster.
        if type(self.allowed_shards) is tuple and len(self.allowed_shards) > MAX_LISTED:
            force_setattr(self, "allowed_shards", compact(self.allowed_shards))

    @property
    def allowed(self) -> frozenset[int] | None:
        """The allowed shards as a set, which all clusters with the same shards share."""
        return _as_set(self.allowed_shards) if self.allowed_shards else None


class Override(Record, frozen=True):
    """One setting that `ballast override` has given a cluster for a while."""

    server: str
    key: str
    value: str
    expires_at: float
    reason: str = ""
