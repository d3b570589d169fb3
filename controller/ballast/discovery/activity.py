"""Turns the counters on a pod's metrics page into rates, for the pod and for each of its clusters.

The intervals between scrapes are gathered into periods of two minutes, and the figures change only
when a period ends. Even then they stay as they were unless they differ plainly, because each change
is a write of the report.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from operator import add, sub
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ballast.model.signals import Activity, Signals
from ballast.model.snapshot import ByKind, Sample, Scrape

_PERIOD_SECONDS = 120
# A pod's first period ends after this many intervals, so that there are figures soon.
FIRST_INTERVALS = 2
_BUSIEST_KINDS = 3
_NO_EVENTS = ByKind()
# A figure differs plainly if by over a fifth, and by more than its entry here.
_PLAIN_PART = 0.2
_NOISE = {
    "applications": 0,
    "cached_objects": 5,
    "reconcile_seconds": 0.3,
    "reconciles": 2,
    "events": 0.5,
    "least_reconciles": 5,
    "least_events": 0.5,
}


class Interval(NamedTuple):
    """What a pod did for one cluster between two scrapes."""

    seconds: float
    reconcile_seconds: float
    reconciles: float
    events: ByKind


def intervals_between(earlier: Sample, later: Sample, seconds: float) -> dict[str, Interval]:
    """Return the interval of each cluster that the pod ran at both scrapes, by server.

    Argo CD shows a counter only once it has counted something, so a missing one is 0. One that fell
    was reset, and says nothing about this interval.
    """
    intervals = {}
    for server in earlier.claimed & later.claimed:
        spent = later.reconcile_totals.get(server, 0) - earlier.reconcile_totals.get(server, 0)
        count = later.reconcile_counts.get(server, 0) - earlier.reconcile_counts.get(server, 0)
        after = later.events.get(server, _NO_EVENTS)
        before = earlier.events.get(server, _NO_EVENTS).ordered_as(after.kinds)
        events = ByKind.of(after.kinds, map(sub, after.numbers, before))
        if min(spent, count, *events.numbers) >= 0:
            intervals[server] = Interval(seconds, spent, count, events)
    return intervals


class _Sums(Struct, gc=False):
    """The intervals of one cluster, added up."""

    seconds: float = 0
    reconcile_seconds: float = 0
    reconciles: float = 0
    events: ByKind = _NO_EVENTS
    # The lowest rates in any one interval.
    least_reconciles: float = math.inf
    least_events: ByKind = _NO_EVENTS

    def add(self, each: Interval) -> None:
        kinds, counts = each.events.kinds, each.events.numbers
        rates = [count / each.seconds for count in counts]
        least = self.least_events.ordered_as(kinds) if self.seconds else rates
        self.least_events = ByKind.of(kinds, map(min, least, rates))
        self.least_reconciles = min(self.least_reconciles, each.reconciles / each.seconds)
        self.events = ByKind.of(kinds, map(add, self.events.ordered_as(kinds), counts))
        self.seconds += each.seconds
        self.reconcile_seconds += each.reconcile_seconds
        self.reconciles += each.reconciles


def _signals(
    clusters: Collection[_Sums], seconds: float, apps: int, objects: float | None
) -> Signals:
    """Return the rates of one cluster over so many seconds, or of all a pod's clusters together."""
    events = defaultdict[str, float](float)
    for each in clusters:
        for kind, count in each.events.items():
            events[kind] += count
    # Ties go by name.
    busiest = sorted(sorted(events), key=events.__getitem__, reverse=True)[:_BUSIEST_KINDS]
    rates = {kind: round(events[kind] / seconds, 1) for kind in busiest}
    least = (rate for each in clusters for rate in each.least_events.ordered_as(tuple(busiest[:1])))
    return Signals(
        applications=apps,
        cached_objects=objects,
        reconcile_seconds=round(60 * sum(each.reconcile_seconds for each in clusters) / seconds, 2),
        reconciles=round(60 * sum(each.reconciles for each in clusters) / seconds, 1),
        events=round(sum(events.values()) / seconds, 1),
        busiest_kinds={kind: rate for kind, rate in rates.items() if rate},
        least_reconciles=round(60 * sum(each.least_reconciles for each in clusters), 1),
        least_events=round(sum(least), 1),
    )


def _alike(old: float | None, new: float | None, noise: float) -> bool:
    if old is None or new is None:
        return old is new
    return abs(new - old) <= max(noise, _PLAIN_PART * old)


def _steadied(old: Signals | None, new: Signals) -> Signals:
    """Return the old figures if none of the new ones differs plainly, and otherwise the new."""
    if old is None:
        return new
    pairs = [(getattr(old, name), getattr(new, name), noise) for name, noise in _NOISE.items()]
    pairs += [
        (old.busiest_kinds.get(k, 0), n, _NOISE["events"]) for k, n in new.busiest_kinds.items()
    ]
    return old if all(_alike(*pair) for pair in pairs) else new


class RatePeriod:
    """Gathers one pod's intervals, from the scrape `first` on."""

    def __init__(self, first: Sample) -> None:
        self._first_cpu = first.cpu_seconds
        self._first_reconciles = sum(first.reconcile_counts.values())
        self._seconds = 0.0
        self._clusters = defaultdict[str, _Sums](_Sums)
        self._least_queued = first.queued
        self._intervals = 0

    def add(self, intervals: Mapping[str, Interval], sample: Sample, seconds: float) -> None:
        """Take in the intervals that end with this sample."""
        self._intervals += 1
        self._seconds += seconds
        for server, each in intervals.items():
            self._clusters[server].add(each)
        if self._least_queued is not None and sample.queued is not None:
            self._least_queued = min(self._least_queued, sample.queued)

    def is_over(self, before: Scrape) -> bool:
        """Return whether the period is long enough to replace the figures of `before`."""
        first = before.activity is None and self._intervals >= FIRST_INTERVALS
        return first or self._seconds >= _PERIOD_SECONDS

    def figures(self, before: Scrape, last: Sample) -> tuple[Activity, dict[str, Signals]]:
        """Return the pod's activity and its clusters' signals, up to the sample `last`."""
        objects = {server: last.objects.get(server) for server in last.claimed & last.cached}
        by_server = {
            s: _steadied(before.signals.get(s), _signals([sums], sums.seconds, 0, objects.get(s)))
            for s, sums in self._clusters.items()
        }
        seconds, old, cached = self._seconds, before.activity, sum(filter(None, objects.values()))
        total = _signals(self._clusters.values(), seconds, last.applications, cached)
        # Some releases of Argo CD do not name every cluster of a pod. Its work on those counts too.
        done = sum(last.reconcile_counts.values()) - self._first_reconciles
        total = replace(total, reconciles=max(total.reconciles or 0, round(60 * done / seconds, 1)))
        cpu = None
        if self._first_cpu is not None and last.cpu_seconds is not None:
            cpu = round(max(0, last.cpu_seconds - self._first_cpu) / seconds, 3)
        new = Activity(total, cpu, round(seconds), last.queued, self._least_queued)
        same = (
            old
            and _steadied(old.signals, total) is old.signals
            and _alike(old.cpu, cpu, 0.01)
            and _alike(old.queued, new.queued, 5)
            and _alike(old.least_queued, new.least_queued, 0)
            and old.hung == new.hung
        )
        return old if old and same else new, by_server
