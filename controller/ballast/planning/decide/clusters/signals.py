"""What a cluster costs by each measure, steadied so that noise changes no plan."""

from ballast.model.cluster_record import ClusterRecord
from ballast.model.report import Signals
from ballast.planning.decide.clusters.facts import ClusterFacts

# A remembered signal follows the measured one only once it is this far off.
DEADBAND = 0.1


def _steadied(remembered: float | None, measured: float | None) -> float | None:
    if measured is None:
        return remembered
    measured = round(measured, 2)
    if remembered is not None and abs(measured - remembered) <= max(0.01, DEADBAND * remembered):
        return remembered
    return measured


def read_signals(
    facts: ClusterFacts, record: ClusterRecord, scraping: bool
) -> tuple[Signals, ClusterRecord]:
    tally = facts.cluster.tally
    measured = (
        _steadied(record.resources, tally.resources or None),
        _steadied(record.cached_objects, facts.cached_objects) if scraping else None,
        _steadied(record.reconcile_seconds, facts.reconcile_seconds) if scraping else None,
    )
    if tally.apps:
        return Signals(tally.apps, *measured), record.measured(*measured)
    # Argo CD builds no cache for a cluster without Applications: that is a true zero.
    return Signals(0, 0, 0, 0) if scraping else Signals(0, 0), record.measured(*measured)
