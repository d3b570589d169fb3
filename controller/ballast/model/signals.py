"""What clusters and pods cost, by each measure. These records are a part of the stored report."""

from ballast.model.policy import Record


class Signals(Record, frozen=True, omit_defaults=True):
    """What a cluster costs, or all those of a pod. None means no data, and never zero."""

    applications: int = 0
    resources: float | None = None
    cached_objects: float | None = None
    # The workers' seconds in a minute, and how many reconciliations they spent those on.
    reconcile_seconds: float | None = None
    reconciles: float | None = None
    # Watch events a second: in all, and of the busiest kinds, each named as in Pod or Job.batch.
    events: float | None = None
    busiest_kinds: dict[str, float] = {}
    # The reconciliations, and the busiest kind's events, in their quietest interval between two
    # scrapes. No burst raises these.
    least_reconciles: float | None = None
    least_events: float | None = None
    reachable: bool | None = None


class Activity(Record, frozen=True):
    """What one pod has lately been doing."""

    # The sum of its clusters.
    signals: Signals
    # The cores that it used. The rates are means over `seconds`.
    cpu: float | None
    seconds: int
    # The Applications that waited for a worker: at the last scrape, and at the emptiest.
    queued: float | None
    least_queued: float | None

    @property
    def hung(self) -> bool:
        """Whether Applications waited throughout a long time, and none was reconciled."""
        return bool(self.least_queued) and self.signals.reconciles == 0 and self.seconds >= 100
