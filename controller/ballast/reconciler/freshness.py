"""How current the published report is. The Lease carries this to the report's readers."""

import time
from collections.abc import Callable

from msgspec import Struct

from ballast.kube.lease import REPORT_AS_OF, REPORT_BEHIND, REPORT_STATE
from ballast.model.words import timestamp
from ballast.views.text import clipped

STARTING = "Ballast is starting: its leader has yet to publish a report."
MAX_CAUSE = 1000


class Basis(Struct, frozen=True):
    """What a report was made from."""

    at: float
    # The resourceVersion of ballast-state.
    state: str
    changes: int


class Freshness:
    def __init__(self, state_version: Callable[[], str]) -> None:
        self._state_version = state_version
        self._changes = 0
        self._published: Basis | None = None
        self._behind = STARTING
        self.on_news: Callable[[], None] = lambda: None

    def note_change(self) -> None:
        self._changes += 1

    def basis(self) -> Basis:
        self.note_change()
        return Basis(time.time(), self._state_version(), self._changes)

    def published(self, basis: Basis) -> None:
        self._published = basis
        self.behind("")

    def behind(self, cause: str) -> None:
        news = bool(cause) != bool(self._behind)
        self._behind = clipped(cause, MAX_CAUSE)
        if news:
            self.on_news()

    def not_leading(self) -> None:
        """What this replica once published says nothing of what is there now."""
        self._published = None
        self.behind(STARTING)

    def _extended(self, basis: Basis) -> Basis:
        """If nothing has happened since, it still holds."""
        if basis.changes != self._changes or self._behind:
            return basis
        return Basis(time.time(), self._state_version(), basis.changes)

    def annotations(self) -> dict[str, str]:
        notes = {REPORT_BEHIND: self._behind}
        if self._published:
            self._published = basis = self._extended(self._published)
            notes |= {REPORT_AS_OF: timestamp(basis.at), REPORT_STATE: basis.state}
        return notes
