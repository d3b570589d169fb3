"""Where the loop leaves its report for the sockets to read."""

import time
from collections.abc import Callable

from ballast.model.report import Report

# No request that the loop waits for takes nearly this long.
DEAD_AFTER_SECONDS = 60


class LatestReport:
    def __init__(self) -> None:
        self.report: Report | None = None
        self.leading: Callable[[], bool] = lambda: False
        # Also true of a leader that is cut off, and so knows of no successor.
        self.last_leader: Callable[[], bool] = lambda: False
        self._beat_at = self._fresh_until = time.monotonic()

    def show(self, report: Report) -> None:
        if not self.stale:
            self._fresh_until = time.monotonic()
        self.report = report

    def beat(self) -> None:
        self._beat_at = time.monotonic()

    @property
    def alive(self) -> bool:
        return time.monotonic() < self._beat_at + DEAD_AFTER_SECONDS

    @property
    def ready(self) -> bool:
        return self.report is not None and self.report.holds("Ready")

    @property
    def stale(self) -> bool:
        return self.report is None or self.report.stale

    @property
    def stale_seconds(self) -> float:
        return time.monotonic() - self._fresh_until if self.stale else 0

    @property
    def fleet(self) -> Report | None:
        """The report, if it has a plan. No plan must not look like an empty fleet."""
        return self.report if self.report and self.report.shards else None
