"""Turns scrapes of the controller pods into steady figures for each cluster."""

from collections.abc import Collection

from msgspec import Struct

from ballast.model.health import Sample, Scrape
from ballast.scrape.meter import metered

# A few readings are too noisy to plan from. At the default interval, ten also cover Argo CD's
# reconciliation period, so a quiet minute is not taken for a quiet cluster.
ENOUGH_READINGS = 10
# These will do once they span a half-life.
LEAST_READINGS = 3


class _Average(Struct, frozen=True):
    value: float = 0
    readings: int = 0
    seconds: float = 0

    def plus(self, value: float, seconds: float, half_life: float) -> "_Average":
        """Only measured time counts, so the first reading after a gap is worth no more."""
        decay = 1 - 0.5 ** (seconds / half_life) if half_life else 1
        # The plain mean at first, so that the first reading does not outweigh the next ones.
        weight = max(decay, 1 / (self.readings + 1))
        mean = self.value + weight * (value - self.value)
        return _Average(mean, self.readings + 1, self.seconds + seconds)

    def trusted(self, half_life: float) -> bool:
        return self.readings >= (LEAST_READINGS if self.seconds >= half_life else ENOUGH_READINGS)


def _owned(sample: Sample) -> frozenset[str]:
    """Series linger on the old owner after a move, and a cache that is filling looks small."""
    return sample.claimed & sample.cached


class Smoother:
    """Averages are kept by cluster, not by pod, so they follow a cluster through a move."""

    def __init__(self) -> None:
        self._objects: dict[str, _Average] = {}
        self._reconcile: dict[str, _Average] = {}

    def absorb(self, before: Scrape, sample: Sample, now: float, half_life: float) -> Scrape:
        """`before` is the same pod's last scrape. A reading takes two good ones in a row."""
        owned, seconds = _owned(sample), now - before.at

        def add(averages: dict[str, _Average], server: str, value: float) -> None:
            averages[server] = averages.get(server, _Average()).plus(value, seconds, half_life)

        def trusted(averages: dict[str, _Average]) -> dict[str, float]:
            known = owned & averages.keys()
            return {s: averages[s].value for s in known if averages[s].trusted(half_life)}

        unbroken = seconds > 0 and not before.failures
        for server in owned & _owned(before.sample) if unbroken else ():
            if objects := sample.objects.get(server):
                add(self._objects, server, objects)
            total = sample.reconcile_totals.get(server)
            earlier = before.sample.reconcile_totals.get(server)
            # A counter that fell was reset, and says nothing about this interval.
            if total is not None and earlier is not None and earlier <= total:
                add(self._reconcile, server, 60 * (total - earlier) / seconds)
        return Scrape(
            sample=sample,
            at=now,
            objects=trusted(self._objects),
            reconcile_seconds=trusted(self._reconcile),
            usage=metered(before.usage, before.sample, sample, now),
        )

    def keep_only(self, servers: Collection[str]) -> None:
        for averages in (self._objects, self._reconcile):
            for server in averages.keys() - servers:
                del averages[server]
