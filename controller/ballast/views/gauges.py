"""The fleet's Prometheus gauges, each a function of one report.

They are computed at each scrape, so no series outlives its shard or cluster. `GAUGES` lists them,
and is also the source of the metrics reference. The functions above it each build one kind of
gauge, or sample a gauge that is the only one of its kind.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum

from msgspec import Struct

from ballast.model.memory import MIB, MemoryForecast, ShardMemory
from ballast.model.placement import Reason
from ballast.model.problems import Cause
from ballast.model.report import ClusterReport, Part, Report, Restriction, ShardReport, Vitals, Wait
from ballast.model.signals import Activity
from ballast.model.state import Health
from ballast.views.report import mode_name, shard_number
from ballast.views.tables import spread

_Labels = tuple[object, ...]
_Samples = Iterable[tuple[_Labels, float]]

# A fleet can have thousands of clusters, so no gauge has a series for every one.
_MAX_LISTED_CLUSTERS = 100
_MAX_STALLED_CLUSTERS = 20


class Gauge(Struct, frozen=True):
    """One metric. `samples` gives the label values and the value of each of its series."""

    name: str
    help: str
    labels: tuple[str, ...]
    samples: Callable[[Report], _Samples]


def _known(name: str, values: Iterable[tuple[_Labels, float | None]]) -> _Samples:
    """Return the samples that have a value, turning a report's MiB into bytes if the name asks."""
    unit = MIB if name.endswith("_bytes") else 1
    return [(labels, unit * value) for labels, value in values if value is not None]


def _member_rows(report: Report) -> Iterator[ClusterReport]:
    """Return the clusters, with a shared one as a row for each shard that shares it."""
    return (row for cluster in report.clusters for row in cluster.by_member())


def _single(name: str, text: str, value: Callable[[Report], float]) -> Gauge:
    return Gauge(name, text, (), lambda report: [((), value(report))])


def _of_forecast(name: str, text: str, value: Callable[[MemoryForecast], float | None]) -> Gauge:
    def samples(report: Report) -> _Samples:
        return _known(name, [((), value(report.memory))]) if report.memory else []

    return Gauge(name, text, (), samples)


def _by_shard(name: str, text: str, value: Callable[[ShardReport], float]) -> Gauge:
    return Gauge(name, text, ("shard",), lambda r: [((s.shard,), value(s)) for s in r.shards])


def _pod_memory(name: str, text: str, value: Callable[[ShardMemory], float | None]) -> Gauge:
    def samples(report: Report) -> _Samples:
        return _known(name, (((s.shard,), value(s.memory)) for s in report.shards if s.memory))

    return Gauge(name, text, ("shard",), samples)


def _pod_vital(name: str, text: str, value: Callable[[Vitals], float | None]) -> Gauge:
    def samples(report: Report) -> _Samples:
        return _known(name, (((pod.shard,), value(pod)) for pod in report.vitals))

    return Gauge(name, text, ("shard",), samples)


def _of_largest(
    name: str, text: str, value: Callable[[ClusterReport], float | None], by_value: bool = False
) -> Gauge:
    """Return a gauge of the largest clusters: `by_value`, or else by memory and then load."""

    def size(cluster: ClusterReport) -> tuple[float, int]:
        return (value(cluster) if by_value else cluster.memory_mib) or 0, cluster.load

    def samples(report: Report) -> _Samples:
        in_use = (c for c in report.clusters if c.signals.applications)
        rows = in_use if by_value else _member_rows(report)
        largest = heapq.nlargest(_MAX_LISTED_CLUSTERS, rows, size)
        values = (((c.name, shard_number(c.applied)), value(c)) for c in largest)
        # Clusters may share a name, but two series may not share their labels.
        sums: dict[_Labels, float] = defaultdict(float)
        for labels, amount in _known(name, values):
            sums[labels] += amount
        return sums.items()

    return Gauge(name, text, ("name", "shard"), samples)


def _by_part(name: str, text: str, value: Callable[[Part], float]) -> Gauge:
    """Return a gauge with a series for each shard's part of each shared cluster."""

    def samples(report: Report) -> _Samples:
        return {(c.name, p.shard): value(p) for c in report.clusters for p in c.parts}.items()

    return Gauge(name, text, ("name", "shard"), samples)


def _count(name: str, text: str, test: Callable[[ClusterReport], object]) -> Gauge:
    """Return a gauge that counts the clusters that pass the test."""
    return _single(name, text, lambda report: sum(bool(test(c)) for c in report.clusters))


def _count_by_reason(
    name: str, text: str, reasons: type[StrEnum], reason_of: Callable[[ClusterReport], object]
) -> Gauge:
    """Return a gauge that counts clusters by reason. A reason that none has gets a 0."""

    def samples(report: Report) -> _Samples:
        counts = Counter(map(reason_of, report.clusters))
        return [((reason,), counts[reason]) for reason in reasons]

    return Gauge(name, text, ("reason",), samples)


def _condition_reason(name: str, text: str, kind: str) -> Gauge:
    """Return a gauge that is 1, and whose label is the reason of one of the conditions."""

    def samples(report: Report) -> _Samples:
        return [((each.reason,), 1) for each in report.conditions if each.type == kind]

    return Gauge(name, text, ("reason",), samples)


def _latest_moves(report: Report) -> _Samples:
    moves = ((c.name, c.handover) for c in report.clusters if c.handover)
    moves = (each for each in moves if each[1].reason is not Reason.NEW_CLUSTER)
    latest = heapq.nlargest(_MAX_LISTED_CLUSTERS, moves, lambda move: move[1].at)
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
    busiest = heapq.nlargest(_MAX_LISTED_CLUSTERS, rates)
    return {(name, kind): rate for rate, name, kind in reversed(busiest)}.items()


def _pod_activity(name: str, text: str, value: Callable[[Activity], float | None]) -> Gauge:
    def samples(report: Report) -> _Samples:
        return _known(name, (((s.shard,), value(s.activity)) for s in report.shards if s.activity))

    return Gauge(name, text, ("shard",), samples)


def _problems(report: Report) -> _Samples:
    counts = Counter(problem.reason for problem in report.problems if not problem.advice)
    return [((reason,), count) for reason, count in counts.items()]


def _stalled(report: Report) -> _Samples:
    stalled = sorted((c for c in report.clusters if c.stalled), key=lambda c: -c.load)
    return [((name,), 1) for name in {c.name for c in stalled[:_MAX_STALLED_CLUSTERS]}]


GAUGES = (
    _single("shards", "Shards that every running pod knows.", lambda r: len(r.shards)),
    _single(
        "recommended_shards",
        "Shards that load and memory need.",
        lambda r: r.recommended_shards or 0,
    ),
    _single(
        "imbalance_ratio",
        "The busiest shard's load divided by its part of an even split.",
        lambda r: round(r.peak, 4),
    ),
    _single("balanced", "1 if the Balanced condition is true.", lambda r: r.holds("Balanced")),
    _single("observing", "1 in Observe mode.", lambda r: r.mode == "Observe"),
    Gauge(
        "mode_info",
        "1 for Apply, Observe or Suspended.",
        ("mode",),
        lambda r: [((mode_name(r),), 1)],
    ),
    _single(
        "frozen",
        "1 while half or more of the shards look critical.",
        lambda r: any(problem.reason == Cause.FROZEN for problem in r.problems),
    ),
    _by_shard("shard_applications", "Applications on a shard.", lambda s: s.apps),
    _by_shard("shard_clusters", "Clusters on a shard.", lambda s: s.clusters),
    _by_shard("shard_weight", "A shard's effective weight.", lambda s: s.weight),
    _by_shard("shard_load", "The load on a shard.", lambda s: s.load),
    _by_shard("shard_target_load", "A shard's load after the plan.", lambda s: s.target_load),
    _by_shard("shard_bound", "The most load that a shard should have.", lambda s: s.bound),
    _by_shard("shard_draining", "1 while a shard is drained.", lambda s: s.draining),
    _pod_memory("shard_memory_bytes", "What a pod needs between bursts.", lambda m: m.mib),
    _pod_memory(
        "shard_memory_peak_bytes",
        "The most that a pod is known to have used.",
        lambda m: m.peak_mib,
    ),
    _pod_memory(
        "shard_target_memory_bytes",
        "What it needs between bursts after the plan.",
        lambda m: m.target_mib,
    ),
    _pod_memory(
        "shard_memory_bound_bytes", "The most that a pod should use.", lambda m: m.bound_mib
    ),
    _pod_memory(
        "shard_memory_capacity_bytes", "No move takes a pod past this.", lambda m: m.capacity_mib
    ),
    _pod_memory("shard_memory_limit_bytes", "A pod's memory limit.", lambda m: m.limit_mib),
    _pod_memory("shard_memory_measured", "1 if measured, 0 if estimated.", lambda m: m.measured),
    _pod_vital(
        "shard_resident_memory_bytes",
        "What a pod used at its last scrape.",
        lambda v: v.resident_mib,
    ),
    _pod_vital(
        "shard_queue_depth", "Applications that wait for a refresh or a sync.", lambda v: v.queued
    ),
    _pod_vital(
        "shard_restarts",
        "Restarts of the controller in a shard's present Pod.",
        lambda v: v.restarts,
    ),
    _pod_vital(
        "shard_crash_looping", "1 while a pod crashes again and again.", lambda v: v.crash_looping
    ),
    _of_largest(
        "cluster_load",
        f"The load of the {_MAX_LISTED_CLUSTERS} largest clusters.",
        lambda c: c.load,
    ),
    _of_largest(
        "cluster_memory_bytes", "What each of those adds to its pod.", lambda c: c.memory_mib
    ),
    _of_largest(
        "cluster_cached_objects",
        f"The objects in the {_MAX_LISTED_CLUSTERS} largest caches.",
        lambda c: c.signals.cached_objects,
        by_value=True,
    ),
    _of_largest(
        "cluster_reconcile_seconds_per_minute",
        f"The workers' time, for the {_MAX_LISTED_CLUSTERS} clusters that take most.",
        lambda c: c.signals.reconcile_seconds,
        by_value=True,
    ),
    _of_largest(
        "cluster_events_per_second",
        f"Watch events, for the {_MAX_LISTED_CLUSTERS} clusters that send most.",
        lambda c: c.signals.events,
        by_value=True,
    ),
    _of_largest(
        "cluster_unreachable",
        f"1 for up to {_MAX_LISTED_CLUSTERS} clusters that their pods cannot connect to.",
        lambda c: c.signals.reachable is False or None,
        by_value=True,
    ),
    Gauge(
        "kind_events_per_second",
        f"The {_MAX_LISTED_CLUSTERS} busiest kinds, of at most three for each cluster.",
        ("name", "kind"),
        _busiest_kinds,
    ),
    _pod_activity("shard_cpu_cores", "The CPU that a pod uses.", lambda a: a.cpu),
    _pod_activity("shard_events_per_second", "A pod's watch events.", lambda a: a.signals.events),
    Gauge(
        "move_timestamp_seconds",
        f"The last move of each of the {_MAX_LISTED_CLUSTERS} clusters that moved last.",
        ("name", "from", "to", "reason"),
        _latest_moves,
    ),
    _of_forecast(
        "memory_missing_bytes",
        "What the pods lack to hold their clusters.",
        lambda m: m.missing_mib,
    ),
    _of_forecast(
        "memory_needed_limit_bytes",
        "The limit that survives a restart and a burst.",
        lambda m: m.needed_limit_mib,
    ),
    _of_forecast(
        "memory_failover_limit_bytes",
        "The same with any one shard lost.",
        lambda m: m.failover_limit_mib,
    ),
    _of_forecast(
        "survives_shard_loss",
        "1 if the other pods can take any one shard's clusters.",
        lambda m: m.survives_shard_loss,
    ),
    Gauge("shard_health", "1 for the state that a shard is in.", ("shard", "state"), _health),
    Gauge("shard_signal", "A shard's sum of each load signal.", ("shard", "signal"), _signals),
    _by_part("split_applications", "A member's part of a shared cluster.", lambda p: p.apps),
    _by_part("split_target_applications", "The same after the plan.", lambda p: p.target_apps),
    _count("moves_pending", "Clusters that are not at their target.", lambda c: c.pending),
    _count_by_reason(
        "moves_waiting",
        "Clusters whose move or other write waits, by what for.",
        Wait,
        lambda c: c.waiting and c.waiting.reason,
    ),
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
    _count_by_reason(
        "clusters_held",
        "Clusters that Ballast may not move, by why.",
        Restriction,
        lambda c: c.hold,
    ),
    Gauge(
        "stalled_cluster_info",
        f"1 for each of the {_MAX_STALLED_CLUSTERS} largest stalled clusters.",
        ("name",),
        _stalled,
    ),
    Gauge("problems", "Problems in the policy's status, by reason.", ("reason",), _problems),
    _condition_reason("balance_info", "1 for the Balanced condition's reason.", "Balanced"),
    _condition_reason("resize_info", "1 for the Resizing condition's reason, in Auto.", "Resizing"),
)
