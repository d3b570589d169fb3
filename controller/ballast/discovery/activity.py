"""Turns the counters on a pod's metrics page into rates, for the pod and for each of its clusters.

The intervals between scrapes are gathered into periods of two minutes, and the figures change only
when a period ends. Even then they stay as they were unless they differ plainly, because each change
is a write of the report.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import NamedTuple

from ballast.model.signals import Activity, Signals
from ballast.model.snapshot import Sample, Scrape

_PERIOD_SECONDS = 120
# A pod's first period ends after this many intervals, so that there are figures soon.
FIRST_INTERVALS = 2
_BUSIEST_KINDS = 3
# Only this many kinds are added up through a period, since all kinds of all clusters would take
# much memory. A kind that drops out and comes back is counted from its return.
_FOLLOWED_KINDS = 5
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
    # By kind, for those that had any.
    events: Mapping[str, float]


def intervals_between(earlier: Sample, later: Sample, seconds: float) -> dict[str, Interval]:
    """Return the interval of each cluster that the pod ran at both scrapes, by server.

    Argo CD shows a counter only once it has counted something, so a missing one is 0. One that fell
    was reset, and says nothing about this interval.
    """
    intervals = {}
    for server in earlier.claimed & later.claimed:
        spent = later.reconcile_totals.get(server, 0) - earlier.reconcile_totals.get(server, 0)
        count = later.reconcile_counts.get(server, 0) - earlier.reconcile_counts.get(server, 0)
        before, after = earlier.events.get(server, {}), later.events.get(server, {})
        events = {kind: n - before.get(kind, 0) for kind, n in after.items() - before.items()}
        if min(spent, count, *events.values()) >= 0:
            intervals[server] = Interval(seconds, spent, count, events)
    return intervals


def _busiest(events: Mapping[str, float], most: int) -> dict[str, float]:
    """Return the kinds with the most events, the busiest first. Ties go by name."""
    return dict(sorted(sorted(events.items()), key=itemgetter(1), reverse=True)[:most])


class _Sums:
    """The intervals of one cluster, or of a whole pod, added up."""

    def __init__(self) -> None:
        self.seconds = self.reconcile_seconds = self.reconciles = self.all_events = 0.0
        self.events: dict[str, float] = {}
        self.least_reconciles = float("inf")
        # The lowest rate of each of those kinds that has had events in every interval.
        self.least_events: dict[str, float] | None = None

    def add(self, each: Interval) -> None:
        self.seconds += each.seconds
        self.reconcile_seconds += each.reconcile_seconds
        self.reconciles += each.reconciles
        self.all_events += sum(each.events.values())
        sums = self.events | {k: self.events.get(k, 0) + n for k, n in each.events.items()}
        self.events = _busiest(sums, _FOLLOWED_KINDS)
        self.least_reconciles = min(self.least_reconciles, each.reconciles / each.seconds)
        rates = {k: each.events[k] / each.seconds for k in self.events if k in each.events}
        least = rates if self.least_events is None else self.least_events
        self.least_events = {kind: min(least[kind], rates[kind]) for kind in least.keys() & rates}

    def signals(self, applications: int, objects: float | None) -> Signals:
        busiest = list(_busiest(self.events, _BUSIEST_KINDS).items())
        rates = ((kind, round(count / self.seconds, 1)) for kind, count in busiest)
        return Signals(
            applications=applications,
            cached_objects=objects,
            reconcile_seconds=round(60 * self.reconcile_seconds / self.seconds, 2),
            reconciles=round(60 * self.reconciles / self.seconds, 1),
            events=round(self.all_events / self.seconds, 1),
            busiest_kinds={kind: rate for kind, rate in rates if rate},
            least_reconciles=round(60 * self.least_reconciles, 1),
            least_events=round((self.least_events or {}).get(busiest[0][0], 0), 1)
            if busiest
            else 0,
        )


def _together(intervals: Iterable[Interval], seconds: float) -> Interval:
    """Return the intervals of a pod's clusters as one."""
    spent, count, events = 0.0, 0.0, Counter[str]()
    for each in intervals:
        spent += each.reconcile_seconds
        count += each.reconciles
        events.update(each.events)
    return Interval(seconds, spent, count, events)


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
        self._pod = _Sums()
        self._clusters: dict[str, _Sums] = {}
        self._least_queued = first.queued
        self._intervals = 0

    def add(self, intervals: Mapping[str, Interval], sample: Sample, seconds: float) -> None:
        """Take in the intervals that end with this sample."""
        self._intervals += 1
        self._pod.add(_together(intervals.values(), seconds))
        for server, each in intervals.items():
            self._clusters.setdefault(server, _Sums()).add(each)
        if self._least_queued is not None and sample.queued is not None:
            self._least_queued = min(self._least_queued, sample.queued)

    def is_over(self, before: Scrape) -> bool:
        """Return whether the period is long enough to replace the figures of `before`."""
        first = before.activity is None and self._intervals >= FIRST_INTERVALS
        return first or self._pod.seconds >= _PERIOD_SECONDS

    def figures(self, before: Scrape, last: Sample) -> tuple[Activity, dict[str, Signals]]:
        """Return the pod's activity and its clusters' signals, up to the sample `last`."""
        objects = {server: last.objects.get(server) for server in last.claimed & last.cached}
        by_server = {
            server: _steadied(before.signals.get(server), sums.signals(0, objects.get(server)))
            for server, sums in self._clusters.items()
        }
        seconds, old = self._pod.seconds, before.activity
        total = self._pod.signals(last.applications, sum(filter(None, objects.values())))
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
