"""How current the published report is, for the commands that read it.

The report is written only when its content changes, so its age does not tell a quiet fleet from a
leader that has stopped publishing. The leader therefore says in the Lease's annotations, which it
writes every few seconds anyway, up to when the report holds, or why it is behind.
"""

import time
from collections.abc import Callable

from msgspec import Struct

from ballast.kube.lease import REPORT_AS_OF, REPORT_BEHIND, REPORT_STATE
from ballast.model.messages import timestamp
from ballast.views.text import clipped

STARTING = "Ballast is starting: its leader has yet to publish a report."
_MAX_CAUSE_LENGTH = 1000


class ReportSource(Struct, frozen=True):
    """Identifies the snapshot that a report was made from."""

    at: float
    # The resourceVersion of ballast-state.
    state_version: str
    # How many changes `Freshness` had counted by then.
    changes: int


class Freshness:
    """Knows what the published report was made from, and whether anything has changed since."""

    def __init__(self, state_version: Callable[[], str]) -> None:
        self._state_version = state_version
        self._changes = 0
        self._published: ReportSource | None = None
        self._behind = STARTING
        # Called when the report falls behind or catches up.
        self.on_news: Callable[[], None] = lambda: None

    def note_change(self) -> None:
        """Take note that the published report may no longer hold."""
        self._changes += 1

    def start_decision(self) -> ReportSource:
        """Return the source of the report of a decision that starts now."""
        self.note_change()
        return ReportSource(time.time(), self._state_version(), self._changes)

    def published(self, source: ReportSource) -> None:
        """Take note that the stored report is now the one that was made from `source`."""
        self._published = source
        self.behind("")

    def behind(self, cause: str) -> None:
        """Take note of why the report is not being kept current. With no cause, it is."""
        news = bool(cause) != bool(self._behind)
        self._behind = clipped(cause, _MAX_CAUSE_LENGTH)
        if news:
            self.on_news()

    def step_down(self) -> None:
        """Forget what this replica published, since another leader may replace it."""
        self._published = None
        self.behind(STARTING)

    def annotations(self) -> dict[str, str]:
        """Return the annotations for the next write of the Lease."""
        notes = {REPORT_BEHIND: self._behind}
        if source := self._published:
            if source.changes == self._changes and not self._behind:
                # Nothing has happened since, so the report still holds.
                source = ReportSource(time.time(), self._state_version(), source.changes)
                self._published = source
            notes |= {REPORT_AS_OF: timestamp(source.at), REPORT_STATE: source.state_version}
        return notes
