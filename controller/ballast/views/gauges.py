"""The fleet's Prometheus gauges, each a function of one report.

They are computed at each scrape, so no series outlives its shard or cluster. `GAUGES` lists them,
and is also the source of the metrics reference. Most gauges read one value from each of some
rows of the report, such as its shards. The functions above the list give those rows.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

from msgspec import Struct

from ballast.model.memory import MIB
from ballast.model.placement import Reason
from ballast.model.problems import Cause
from ballast.model.report import ClusterReport, Report, Restriction, Wait
from ballast.model.signals import Signals
from ballast.model.state import Health
from ballast.views.report import mode_name, shard_number
from ballast.views.tables import spread

_Labels = tuple[object, ...]
_Samples = Iterable[tuple[_Labels, float]]
_Rows = Iterable[tuple[_Labels, Any]]
# The name of a row's attribute, or a function of the row.
_Value = str | Callable[[Any], float | None]

# A fleet can have thousands of clusters, so no gauge has a series for every one.
_MOST = 100
_MAX_STALLED_CLUSTERS = 20


class Gauge(Struct, frozen=True):
    """One metric. `samples` gives the label values and the value of each of its series."""

    name: str
    help: str
    labels: tuple[str, ...]
    samples: Callable[[Report], _Samples]


def _gauge(
    labels: tuple[str, ...], rows: Callable[[Report], _Rows], name: str, text: str, value: _Value
) -> Gauge:
    """Return a gauge with a series for each row that has a value, in bytes if the name says so."""
    read = attrgetter(value) if isinstance(value, str) else value
    unit = MIB if name.endswith("_bytes") else 1

    def samples(report: Report) -> _Samples:
        # Clusters may share a name, but two series may not share their labels.
        sums = defaultdict[_Labels, float](float)
        for key, row in rows(report):
            if row is not None and (amount := read(row)) is not None:
                sums[key] += unit * amount
        return sums.items()

    return Gauge(name, text, labels, samples)


_single = partial(_gauge, (), lambda report: [((), report)])
_forecast = partial(_gauge, (), lambda report: [((), report.memory)])
_shard = partial(_gauge, ("shard",), lambda r: (((s.shard,), s) for s in r.shards))
_memory = partial(_gauge, ("shard",), lambda r: (((s.shard,), s.memory) for s in r.shards))
_activity = partial(_gauge, ("shard",), lambda r: (((s.shard,), s.activity) for s in r.shards))
_vital = partial(_gauge, ("shard",), lambda r: (((pod.shard,), pod) for pod in r.vitals))


def _parts(report: Report) -> _Rows:
    return (((each.name, part.shard), part) for each in report.clusters for part in each.parts)


_part = partial(_gauge, ("name", "shard"), _parts)


def _member_rows(report: Report) -> Iterator[ClusterReport]:
    """Return the clusters, with a shared one as a row for each shard that shares it."""
    return (row for cluster in report.clusters for row in cluster.by_member())


def _first(clusters: Iterable[ClusterReport], size: Callable[[ClusterReport], Any]) -> _Rows:
    """Return the rows of the largest clusters, by this size and then by load."""
    largest = heapq.nlargest(_MOST, clusters, lambda each: (size(each) or 0, each.load))
    return (((each.name, shard_number(each.applied)), each) for each in largest)


_largest = partial(
    _gauge, ("name", "shard"), lambda report: _first(_member_rows(report), attrgetter("memory_mib"))
)


def _highest(name: str, text: str, value: Callable[[Signals], float | None]) -> Gauge:
    """Return a gauge of a signal, for the clusters in use that have most of it."""

    def rows(report: Report) -> _Rows:
        in_use = (each for each in report.clusters if each.signals.applications)
        return _first(in_use, lambda each: value(each.signals))

    return _gauge(("name", "shard"), rows, name, text, lambda each: value(each.signals))


def _count(name: str, text: str, test: Callable[[ClusterReport], object]) -> Gauge:
    """Return a gauge that counts the clusters that pass the test."""
    return _single(name, text, lambda report: sum(bool(test(c)) for c in report.clusters))


def _by_reason(
    name: str, text: str, reasons: Callable[[Report], Iterable[str]], *zero: str
) -> Gauge:
    """Return a gauge that counts each reason. Those in `zero` have a series even with a 0."""

    def samples(report: Report) -> _Samples:
        counts = Counter(reasons(report))
        return [((reason,), counts[reason]) for reason in zero or counts]

    return Gauge(name, text, ("reason",), samples)


def _condition(name: str, text: str, kind: str) -> Gauge:
    return _by_reason(name, text, lambda r: (c.reason for c in r.conditions if c.type == kind))


def _latest_moves(report: Report) -> _Samples:
    moves = ((c.name, c.handover) for c in report.clusters if c.handover)
    moves = (each for each in moves if each[1].reason is not Reason.NEW_CLUSTER)
    latest = heapq.nlargest(_MOST, moves, lambda move: move[1].at)
    # Oldest first, so that the newer move wins where two have the same labels.
    return {
        (name, shard_number(move.source), move.to, move.reason): move.at
        for name, move in reversed(latest)
    }.items()


def _health(report: Report) -> _Samples:
    return [((s.shard, state), s.health is state) for s in report.shards for state in Health]


def _signals(report: Report) -> _Samples:
    rows = [(c.applied, c.signals) for c in _member_rows(report) if c.applied is not None]
    for each in spread(rows, (shard.shard for shard in report.shards)):
        yield from (((shard, each.signal), total) for shard, total in each.by_shard.items())


def _busiest_kinds(report: Report) -> _Samples:
    rates = (
        (r, c.name, kind) for c in report.clusters for kind, r in c.signals.busiest_kinds.items()
    )
    busiest = heapq.nlargest(_MOST, rates)
    return {(name, kind): rate for rate, name, kind in reversed(busiest)}.items()


def _stalled(report: Report) -> _Samples:
    stalled = sorted((c for c in report.clusters if c.stalled), key=lambda c: -c.load)
    return [((name,), 1) for name in {c.name for c in stalled[:_MAX_STALLED_CLUSTERS]}]


def _mode(report: Report) -> _Samples:
    return [((mode_name(report),), 1)]


def _waits(report: Report) -> Iterator[str]:
    return (each.waiting.reason for each in report.clusters if each.waiting)


def _holds(report: Report) -> Iterator[str]:
    return (each.hold for each in report.clusters if each.hold)


def _faults(report: Report) -> Iterator[str]:
    return (each.reason for each in report.problems if not each.advice)


GAUGES = (
    _single("shards", "Shards that every running pod knows.", lambda r: len(r.shards)),
    _single("recommended_shards", "Shards that load and memory need.", "recommended_shards"),
    _single(
        "imbalance_ratio",
        "The busiest shard's load divided by its part of an even split.",
        lambda r: round(r.peak, 4),
    ),
    _single("balanced", "1 if the Balanced condition is true.", lambda r: r.holds("Balanced")),
    _single("observing", "1 in Observe mode.", lambda r: r.mode == "Observe"),
    Gauge("mode_info", "1 for Apply, Observe or Suspended.", ("mode",), _mode),
    _single(
        "frozen",
        "1 while half or more of the shards look critical.",
        lambda r: Cause.FROZEN in _faults(r),
    ),
    _shard("shard_applications", "Applications on a shard.", "apps"),
    _shard("shard_clusters", "Clusters on a shard.", "clusters"),
    _shard("shard_weight", "A shard's effective weight.", "weight"),
    _shard("shard_load", "The load on a shard.", "load"),
    _shard("shard_target_load", "A shard's load after the plan.", "target_load"),
    _shard("shard_bound", "The most load that a shard should have.", "bound"),
    _shard("shard_draining", "1 while a shard is drained.", "draining"),
    _memory("shard_memory_bytes", "What a pod needs between bursts.", "mib"),
    _memory("shard_memory_peak_bytes", "The most that a pod is known to have used.", "peak_mib"),
    _memory("shard_target_memory_bytes", "A pod's need at rest after the plan.", "target_mib"),
    _memory("shard_memory_bound_bytes", "The most that a pod should use.", "bound_mib"),
    _memory("shard_memory_capacity_bytes", "No move takes a pod past this.", "capacity_mib"),
    _memory("shard_memory_limit_bytes", "A pod's memory limit.", "limit_mib"),
    _memory("shard_memory_measured", "1 if measured, 0 if estimated.", "measured"),
    _vital("shard_resident_memory_bytes", "What a pod used at its last scrape.", "resident_mib"),
    _vital("shard_queue_depth", "Applications that wait for a refresh or a sync.", "queued"),
    _vital("shard_restarts", "Restarts of the controller in a shard's present Pod.", "restarts"),
    _vital("shard_crash_looping", "1 while a pod crashes again and again.", "crash_looping"),
    _largest("cluster_load", f"The load of the {_MOST} largest clusters.", "load"),
    _largest("cluster_memory_bytes", "What each of those adds to its pod.", "memory_mib"),
    _highest(
        "cluster_cached_objects",
        f"The objects in the {_MOST} largest caches.",
        lambda s: s.cached_objects,
    ),
    _highest(
        "cluster_reconcile_seconds_per_minute",
        f"The workers' time, for the {_MOST} clusters that take most.",
        lambda s: s.reconcile_seconds,
    ),
    _highest(
        "cluster_events_per_second", f"Watch events of the {_MOST} busiest.", lambda s: s.events
    ),
    _highest(
        "cluster_unreachable",
        f"1 for up to {_MOST} clusters that their pods cannot connect to.",
        lambda s: s.reachable is False or None,
    ),
    Gauge(
        "kind_events_per_second",
        f"The {_MOST} busiest kinds, of at most three for each cluster.",
        ("name", "kind"),
        _busiest_kinds,
    ),
    _activity("shard_cpu_cores", "The CPU that a pod uses.", "cpu"),
    _activity("shard_events_per_second", "A pod's watch events.", "signals.events"),
    Gauge(
        "move_timestamp_seconds",
        f"The last move of each of the {_MOST} clusters that moved last.",
        ("name", "from", "to", "reason"),
        _latest_moves,
    ),
    _forecast("memory_missing_bytes", "What the pods lack to hold their clusters.", "missing_mib"),
    _forecast(
        "memory_needed_limit_bytes",
        "The limit that survives a restart and a burst.",
        "needed_limit_mib",
    ),
    _forecast("memory_failover_limit_bytes", "The same with one shard lost.", "failover_limit_mib"),
    _forecast(
        "survives_shard_loss",
        "1 if the other pods can take any one shard's clusters.",
        "survives_shard_loss",
    ),
    Gauge("shard_health", "1 for the state that a shard is in.", ("shard", "state"), _health),
    Gauge("shard_signal", "A shard's sum of each load signal.", ("shard", "signal"), _signals),
    _part("split_applications", "A member's part of a shared cluster.", "apps"),
    _part("split_target_applications", "The same after the plan.", "target_apps"),
    _count("moves_pending", "Clusters that are not at their target.", lambda c: c.pending),
    _by_reason("moves_waiting", "Clusters whose move or other write waits, by why.", _waits, *Wait),
    _count("handovers_unconfirmed", "Moves not yet confirmed.", lambda c: c.unconfirmed),
    _count("handovers_overdue", "Moves unconfirmed past the deadline.", lambda c: c.overdue),
    _count("clusters_stalled", "Clusters that nobody reconciles.", lambda c: c.stalled),
    _count(
        "clusters_contested",
        "Clusters whose shard another tool keeps undoing.",
        lambda c: c.hold is Restriction.CONTESTED,
    ),
    _count("clusters_oversized", "Clusters too large for any shard.", lambda c: c.oversized),
    _count(
        "clusters_misclaimed",
        "Clusters that two pods claim, or none.",
        lambda c: c.claimed_by is not None or c.target is None,
    ),
    _by_reason("clusters_held", "Clusters that may not be moved, by why.", _holds, *Restriction),
    Gauge(
        "stalled_cluster_info",
        f"1 for each of the {_MAX_STALLED_CLUSTERS} largest stalled clusters.",
        ("name",),
        _stalled,
    ),
    _by_reason("problems", "Problems in the policy's status, by reason.", _faults),
    _condition("balance_info", "1 for the Balanced condition's reason.", "Balanced"),
    _condition("resize_info", "1 for the Resizing condition's reason, in Auto.", "Resizing"),
)
