"""A shard's health, and what a scrape of its pod found."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct


class Health(StrEnum):
    PASSING = "passing"
    WARNING = "warning"
    CRITICAL = "critical"


class PodSymptom(StrEnum):
    """The worst thing that can be seen of a shard's pod."""

    WELL = "well"
    PROBE_FAILING = "probe failing"
    CRASHED = "crashed"
    UNREADY = "unready"
    DOWN = "down"


class Sample(Struct, frozen=True):
    """One page of a controller pod's metrics, by server URL."""

    objects: Mapping[str, float] = {}
    reconcile_totals: Mapping[str, float] = {}
    # The pod accepts these clusters' Applications now, and holds a synced cache of these.
    claimed: frozenset[str] = frozenset()
    cached: frozenset[str] = frozenset()
    unreachable: frozenset[str] = frozenset()
    kinds: Mapping[str, float] = {}
    cache_ages: Mapping[str, float] = {}
    # The process's resident memory, less what Go has freed and not yet given back.
    memory_mib: float | None = None
    resident_mib: float | None = None
    # The Applications that wait for a refresh or a sync.
    queued: float | None = None


class Usage(Struct, frozen=True):
    """What a pod's memory comes back to between bursts."""

    # None until there are enough readings.
    mib: float | None
    outlasts_a_burst: bool
    # The time of the container's first reading, and the recent ones with their times.
    since: float
    readings: tuple[tuple[float, float], ...]


class Scrape(Struct, frozen=True):
    """The last good sample of a pod, and the failures since."""

    sample: Sample = Sample()
    at: float = 0
    failures: int = 0
    error: str = ""
    # Smoothed over time and over moves, for the clusters that this pod claims.
    objects: Mapping[str, float] = {}
    reconcile_seconds: Mapping[str, float] = {}
    # None if the page does not tell of memory.
    usage: Usage | None = None
