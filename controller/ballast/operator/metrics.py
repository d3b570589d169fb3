"""Counters of what happened, and the report's gauges, for Prometheus."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ballast import __version__
from ballast.model.decision import Decision
from ballast.model.placement import Reason
from ballast.model.state import Change
from ballast.operator.http import LatestReport
from ballast.views.gauges import GAUGES

_HANDOVER_BUCKETS = (1, 2.5, 5, 10, 30, 60, 120, 180, 300, 600, 1800)
# The label `kind` of ballast_first_placements_total.
_FIRST_PLACEMENTS = {Change.PLACE: "new", Change.RECORD: "existing"}


class _Gauges(Collector):
    """Reads the gauges off the latest report whenever Prometheus asks."""

    def __init__(self, latest: LatestReport) -> None:
        self._latest = latest

    def collect(self) -> Iterator[Metric]:
        latest = self._latest
        for name, text, value in (
            ("leader", "1 on the replica that holds the Lease.", latest.leading()),
            ("ready", "1 if this replica's Ready condition is true.", latest.ready),
            ("report_stale", "1 while this replica's view is not current.", latest.stale),
            ("report_stale_seconds", "How long the view has been stale.", latest.stale_seconds),
        ):
            yield GaugeMetricFamily(f"ballast_{name}", text, float(value))
        # Only one replica speaks for the fleet, or every sum would be doubled.
        report = latest.fleet if latest.last_leader() else None
        for gauge in GAUGES:
            family = GaugeMetricFamily(f"ballast_{gauge.name}", gauge.help, labels=gauge.labels)
            for labels, value in gauge.samples(report) if report else ():
                family.add_metric([str(label) for label in labels], float(value))
            yield family


class Metrics:
    """The registry behind /metrics, and its counters and histograms."""

    def __init__(self, latest: LatestReport) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(_Gauges(latest))
        build = prometheus.Info("ballast_build", "The running release.", registry=registry)
        build.info({"version": __version__})

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"ballast_{name}", text, labels, registry=registry)

        self._moves = counter("reassignments", "Clusters moved to another shard.", "reason")
        self._apps = counter("reassigned_applications", "Applications moved with them.", "reason")
        self._first = counter(
            "first_placements",
            "Clusters given a first shard: new by the ring, existing where they ran.",
            "kind",
        )
        self._restores = counter("restores", "Shards put back after another writer undid them.")
        self.write_errors = counter("write_errors", "Secret patches and resizes that failed.")
        self._handovers = prometheus.Histogram(
            "ballast_handover_duration_seconds",
            "From a move until the new owner is seen to work.",
            buckets=_HANDOVER_BUCKETS,
            registry=registry,
        )
        self.loop_seconds = prometheus.Histogram(
            "ballast_loop_duration_seconds",
            "Time to make one decision. Its count is the number of plans.",
            registry=registry,
        )
        # Each series starts at 0, so that a rate shows its first increase.
        for reason in Reason:
            if reason is not Reason.NEW_CLUSTER:
                self._moves.labels(reason)
                self._apps.labels(reason)
        for kind in _FIRST_PLACEMENTS.values():
            self._first.labels(kind)

    def count(self, decision: Decision) -> None:
        """Count the writes that the decision saw land, and the handovers that it saw end."""
        for landed in decision.landed:
            intent = landed.intent
            if intent.moves:
                self._moves.labels(intent.reason).inc()
                self._apps.labels(intent.reason).inc(landed.apps)
            elif intent.change in _FIRST_PLACEMENTS:
                self._first.labels(_FIRST_PLACEMENTS[intent.change]).inc()
            elif intent.change is Change.RESTORE:
                self._restores.inc()
        for seconds in decision.handover_seconds:
            self._handovers.observe(seconds)
