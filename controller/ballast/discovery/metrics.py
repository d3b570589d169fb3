"""Reads the controller pods' /metrics pages, and smooths their figures over time.

`read_page` turns one page into a Sample. The Smoother turns a pod's successive Samples into a
Scrape, with steady figures for its memory and for each of its clusters.
"""

import functools
import math
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from operator import itemgetter

from msgspec import Struct

from ballast.discovery.activity import RatePeriod, intervals_between
from ballast.discovery.credentials import server_url
from ballast.model.capacity import GoSettings
from ballast.model.memory import MIB, Costs
from ballast.model.names import kind_name
from ballast.model.snapshot import ByKind, Sample, Scrape, Usage

# Reading one page

# No count or total is this large, and sums of larger ones could overflow.
_LARGEST = 1e15
_GO_DEFAULTS = GoSettings()
_NAME = (
    rb"^argocd_(app_info|app_reconcile_(?:sum|count)|app_sync_total"
    rb"|cluster_(?:api_resource(?:_object)?s|cache_age_seconds|connection_status))\{"
)
# A page has a line for every Application. A general parser would build all their labels.
# No quantifier is possessive, since Python 3.11.2 gets those wrong.
_SERIES = re.compile(
    _NAME + rb'(?:\w+="[^"\n]*",){0,100}?(?:dest_)?server="([^"\n]*)"[^\n]*\} (\S+)', re.MULTILINE
)
_PROCESS = re.compile(
    rb"\n(?:process_|go_memstats_|go_gc_)"
    rb"(resident_memory|next_gc|sys|heap_(?:sys|released|alloc|live)|gomemlimit|gogc)"
    rb"_(?:bytes|percent) ([0-9]+(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)(?!\S)"
)
_QUEUE = re.compile(
    rb'\nworkqueue_depth\{[^\n]{0,200}?name="app_(?:reconciliation|operation_processing)_queue"'
    rb"[^\n]{0,200}?\} ([0-9]{1,15})(?!\S)"
)
_CPU = re.compile(rb"\nprocess_cpu_seconds_total ([0-9]{1,15}(?:\.[0-9]+)?(?:e\+?0?[0-9])?)(?!\S)")
# Go's client library writes labels in the order of their names.
_EVENTS = re.compile(
    rb'\nargocd_cluster_events_total\{group="([a-z0-9.-]{0,253}",kind="[\w-]{1,63})",'
    rb'server="([^"\n]+)"\} ([0-9]{1,15}(?:\.[0-9]+)?(?:e\+?[01]?[0-9])?)(?!\S)'
)
_ANY_SERIES = re.compile(rb"^[a-z]+_[\w:]*(?:\{[^\n]*\})? (?:[-+0-9]|NaN)", re.MULTILINE)


def _hide_escapes(page: bytes) -> bytes:
    """Return the page with its escaped quotes and backslashes hidden, so every quote ends a value.

    They are replaced by bytes that UTF-8 never uses.
    """
    return page.replace(rb"\\", b"\xfe").replace(rb"\"", b"\xff")


def _label_text(label: bytes) -> str:
    """Return the text of a label's value from a page whose escapes are hidden."""
    text = label.replace(rb"\n", b"\n").replace(b"\xfe", b"\\").replace(b"\xff", b'"')
    return text.decode(errors="replace")


@functools.lru_cache(maxsize=1024)
def _kind_names(labels: tuple[bytes, ...]) -> tuple[str, ...]:
    """Return the kinds that _EVENTS has found. The cache lets clusters share one tuple."""
    return tuple(sys.intern(kind_name(*each.decode().split('",kind="'))) for each in labels)


def page_defect(page: bytes) -> str:
    """Return why a page cannot serve as evidence, or "" if it can.

    Even a pod that has no clusters shows Go's own series.
    """
    if not _ANY_SERIES.search(page):
        return "the page holds no metrics"
    if re.search(_NAME, page, re.MULTILINE) and not _SERIES.search(_hide_escapes(page)):
        return "the page's argocd_ series cannot be read"
    return ""


def _go_settings(found: Mapping[str, float], declared: GoSettings) -> GoSettings:
    """Return the settings that the page shows. Older releases of Argo CD show none."""
    if "gogc" not in found or "gomemlimit" not in found:
        return declared
    # GOGC=off is -1, which Go shows as an unsigned number.
    percent = int(found["gogc"]) if found["gogc"] < _LARGEST else GoSettings.OFF
    return GoSettings.of(percent, found["gomemlimit"])


def _live_heap(found: Mapping[str, float], go: GoSettings) -> float | None:
    """Return the bytes of heap that were in use at the last collection, or else a bound on them.

    The next collection's goal is that figure times a factor that GOGC sets, unless GOMEMLIMIT
    holds the goal down. What is allocated now is then the best that an older release shows, and
    the least of several such readings comes close.
    """
    goal = found.get("next_gc", 0)
    if not goal or go.holds_down(goal / MIB):
        return found.get("heap_live") or found.get("heap_alloc")
    return goal / (1 + go.gc_percent / 100)


def _memory_mib(found: Mapping[str, float], go: GoSettings) -> float | None:
    """Return what the process would hold under Go's defaults, or None if the page does not tell.

    That is what is resident outside the heap, and twice the live heap. The resident size itself
    would mislead: it includes garbage that Go will give back, and follows GOMEMLIMIT.
    """
    if not 0 < (resident := found.get("resident_memory", 0)) < _LARGEST:
        return None
    if not 0 < (live := _live_heap(found, go) or 0) < _LARGEST:
        return resident / MIB if go == GoSettings() else None
    held = found.get("heap_sys", 0) - found.get("heap_released", 0)
    # Without the heap's figures, an idle pod stands in for what is outside it.
    outside = resident - held if 0 < held < resident else min(resident, Costs().base * MIB)
    return (outside + 2 * live) / MIB


def _peak_mib(found: Mapping[str, float], go: GoSettings) -> float | None:
    """Return the most that the process has held since it started, or None if that is not told.

    Go never gives back address space, so what it has mapped is within a few percent of its peak.
    Under GOMEMLIMIT it maps more than it ever holds, since it frees pages as it goes.
    """
    if not 0 < (mapped := found.get("sys", 0)) < _LARGEST:
        return None
    held = mapped - found.get("heap_released", 0)
    return max(held / MIB, min(mapped / MIB, go.limit_mib or math.inf))


def read_page(
    page: bytes, declared: GoSettings = _GO_DEFAULTS, stand_ins: Mapping[str, str] | None = None
) -> Sample:
    """Return what a page says of the pod and its clusters. Impossible values are skipped.

    `declared` are the Go settings in the pod's spec, and `stand_ins` are the snapshot's.
    """
    sums: dict[bytes, dict[bytes, float]] = defaultdict(lambda: defaultdict(float))
    page = b"\n" + _hide_escapes(page)
    for series in _SERIES.finditer(page):
        name, server, text = series.groups()
        try:
            value = float(text)
        except ValueError:
            continue
        # An invalid destination has no server. A cache's age is -1 until it has been filled.
        if server and 0 <= value < _LARGEST:
            sums[name][server] += value

    @functools.cache
    def server_of(label: bytes) -> str:
        url = server_url(_label_text(label))
        return stand_ins.get(url, url) if stand_ins else url

    def by_server(name: bytes) -> dict[str, float]:
        by_url: dict[str, float] = defaultdict(float)
        for label, value in sums[name].items():
            by_url[server_of(label)] += value
        return dict(by_url)

    events: dict[bytes, dict[bytes, bytes]] = defaultdict(dict)
    for kind, label, text in _EVENTS.findall(page):
        events[label][kind] = text
    cpu = _CPU.search(page)

    # A cache that failed to fill has an age too, and only some of its objects.
    unreachable = {
        server for server, up in by_server(b"cluster_connection_status").items() if not up
    }
    ages = by_server(b"cluster_cache_age_seconds")
    process = {name.decode(): float(text) for name, text in _PROCESS.findall(page)}
    go = _go_settings(process, declared)
    memory = _memory_mib(process, go)
    depths = _QUEUE.findall(page)
    return Sample(
        objects=by_server(b"cluster_api_resource_objects"),
        reconcile_totals=by_server(b"app_reconcile_sum"),
        claimed=frozenset(by_server(b"app_info")),
        cached=frozenset(ages.keys() - unreachable),
        unreachable=frozenset(unreachable),
        kinds=by_server(b"cluster_api_resources"),
        cache_ages=ages,
        memory_mib=memory,
        resident_mib=memory and process["resident_memory"] / MIB,
        peak_mib=memory and _peak_mib(process, go),
        go=go,
        applications=round(sum(sums[b"app_info"].values())),
        syncs=round(sum(sums[b"app_sync_total"].values())),
        queued=sum(map(int, depths)) if depths else None,
        reconcile_counts=by_server(b"app_reconcile_count"),
        events={
            server_of(label): ByKind.of(_kind_names(tuple(counts)), map(float, counts.values()))
            for label, counts in events.items()
        },
        cpu_seconds=float(cpu[1]) if cpu else None,
    )


# A pod's memory between bursts

# Go collects garbage at least every two minutes, so this window holds two collections.
_WINDOW_SECONDS = 300
_LEAST_MEMORY_READINGS = 2
# When more than this part of a pod's caches are new, its earlier readings are of another load.
_NEW_CACHES = 0.05
# Syncs that end between two scrapes at most this far apart are taken to have run together.
_CLOSE_SECONDS = 45


def _usage(before: Usage | None, earlier: Sample, sample: Sample, now: float) -> Usage | None:
    """Return the pod's memory between bursts, which is the least of its recent readings.

    `before` and `earlier` are from the last good scrape of the same container.
    """
    if sample.memory_mib is None:
        return None
    grown = len(sample.cached - earlier.cached) > _NEW_CACHES * len(sample.cached)
    kept = before.readings if before and not grown else ()
    past = [(at, mib) for at, mib in kept if at < now]
    # The last reading always stays, so that a long interval still gives two.
    recent = [each for each in past if each[0] > now - _WINDOW_SECONDS] or past[-1:]
    readings = (*recent, (now, sample.memory_mib))
    most_syncs = (before.most_syncs, before.most_syncs_at) if before else (0, 0.0)
    if before and now - before.readings[-1][0] <= _CLOSE_SECONDS:
        most_syncs = max(most_syncs, (sample.syncs - earlier.syncs, now), key=itemgetter(0))
    return Usage(
        mib=min(mib for _, mib in readings) if len(readings) >= _LEAST_MEMORY_READINGS else None,
        outlasts_a_burst=now - readings[0][0] >= _WINDOW_SECONDS / 2,
        since=min(before.since, now) if before else now,
        readings=readings,
        most_syncs=most_syncs[0],
        most_syncs_at=most_syncs[1],
    )


# Averages for each cluster

# A few readings are too noisy to plan from. At the default interval, ten also cover Argo CD's
# reconciliation period, so a quiet minute is not taken for a quiet cluster.
ENOUGH_READINGS = 10
# This many are enough if they span a half-life.
_LEAST_READINGS = 3


class _Average(Struct, frozen=True):
    """An exponentially weighted moving average, with the readings and seconds that it covers."""

    value: float = 0
    readings: int = 0
    seconds: float = 0

    def plus(self, value: float, seconds: float, half_life: float) -> "_Average":
        """Return the average with one more reading, which covers `seconds`.

        Only measured time counts, so the first reading after a gap weighs no more than another.
        """
        decay = 1 - 0.5 ** (seconds / half_life) if half_life else 1
        # The first few readings get a plain mean, so that the very first does not outweigh them.
        weight = max(decay, 1 / (self.readings + 1))
        mean = self.value + weight * (value - self.value)
        return _Average(mean, self.readings + 1, self.seconds + seconds)

    def trusted(self, half_life: float) -> bool:
        return self.readings >= (_LEAST_READINGS if self.seconds >= half_life else ENOUGH_READINGS)


def _owned(sample: Sample) -> frozenset[str]:
    """Return the clusters that a pod both claims and has fully cached.

    Only their figures are sound: series linger on the old owner after a move, and a cache that is
    filling looks small.
    """
    return sample.claimed & sample.cached


class Smoother:
    """Averages each cluster's cached objects and reconciliation time.

    The averages are kept by cluster and not by pod, so they follow a cluster through a move.
    """

    def __init__(self) -> None:
        self._objects: dict[str, _Average] = {}
        self._reconcile: dict[str, _Average] = {}

    def absorb(self, before: Scrape, sample: Sample, now: float, half_life: float) -> Scrape:
        """Add a pod's sample to the averages, and return its new Scrape.

        `before` is the same pod's last scrape. A reading for the averages takes two good scrapes in
        a row. The rates go on across a failed one, or a flaky pod would keep its old ones for ever.
        """
        owned = _owned(sample)
        seconds = now - before.at

        def add(averages: dict[str, _Average], server: str, value: float) -> None:
            averages[server] = averages.get(server, _Average()).plus(value, seconds, half_life)

        def trusted(averages: dict[str, _Average]) -> dict[str, float]:
            known = owned & averages.keys()
            return {s: averages[s].value for s in known if averages[s].trusted(half_life)}

        follows = bool(before.at) and seconds > 0
        intervals = intervals_between(before.sample, sample, seconds) if follows else {}
        for server in owned & _owned(before.sample) if follows and not before.failures else ():
            if objects := sample.objects.get(server):
                add(self._objects, server, objects)
            if server in intervals and server in before.sample.reconcile_totals:
                add(self._reconcile, server, 60 * intervals[server].reconcile_seconds / seconds)
        period = (
            before.period
            if follows and isinstance(before.period, RatePeriod)
            else RatePeriod(sample)
        )
        activity, signals = before.activity, before.signals
        if follows:
            period.add(intervals, sample, seconds)
            if period.is_over(before):
                activity, signals = period.figures(before, sample)
                period = RatePeriod(sample)
        return Scrape(
            sample=sample,
            at=now,
            objects=trusted(self._objects),
            reconcile_seconds=trusted(self._reconcile),
            usage=_usage(before.usage, before.sample, sample, now),
            activity=activity,
            signals=signals,
            period=period,
        )

    def keep_only(self, servers: Collection[str]) -> None:
        """Forget the averages of every cluster but these."""
        for averages in (self._objects, self._reconcile):
            for server in averages.keys() - servers:
                del averages[server]
