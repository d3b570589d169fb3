"""Which changes wake the loop, and how soon."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ballast.discovery import inventory as kinds
from ballast.discovery.inventory import Kind
from ballast.model.objects import App, Route
from ballast.reconciler.echoes import Echoes
from ballast.reconciler.wakeup import Wakeup

# How soon a status that someone is waiting for is looked at.
WATCHED_SECONDS = 0.5


class Triage:
    def __init__(
        self,
        wakeup: Wakeup,
        echoes: Echoes,
        on_change: Callable[[], None],
        server_of: Callable[[Route], str],
    ) -> None:
        self._wakeup, self._echoes = wakeup, echoes
        self._on_change, self._server_of = on_change, server_of
        self._watched: frozenset[str] = frozenset()
        self._deciding = self.weighs_resources = False
        # During the last decision: the servers whose Applications' status it missed, and the
        # change in their number of running syncs.
        self._touched, self.syncs = set[str](), Counter[str]()

    def decision_began(self) -> None:
        self._deciding, self._touched, self.syncs = True, set(), Counter()

    def decision_made(self, watched: frozenset[str]) -> None:
        self._deciding, self._watched = False, watched
        if not self._touched.isdisjoint(watched):
            self._wakeup.within(WATCHED_SECONDS)

    def decision_failed(self) -> None:
        self._deciding = False

    def on_record(self, kind: Kind, before: Any, after: Any) -> None:
        if kind is kinds.APPLICATION:
            self._on_application(before, after)
        elif kind is kinds.CONFIGMAP and (before or after).digest:
            # Published ConfigMaps change in runs, mostly by Ballast's own hand, and decide nothing.
            self._wakeup.after_lull()
        else:
            self._on_change()
            own = self._echoes.heard(after, before)
            self._wakeup.within(self._echoes.wait if own else self._wakeup.gathering)

    def _on_application(self, before: App | None, after: App | None) -> None:
        """A change of status alone wakes the loop only if a decision is waiting for one."""
        if self._deciding:
            for app, change in ((before, -1), (after, 1)):
                if app and app.busy:
                    self.syncs[self._server_of(app.route)] += change
        if before is None or after is None or before.route != after.route:
            return self._wakeup.after_lull()
        server = self._server_of(after.route)
        if self._deciding:
            self._touched.add(server)
        changed_hands = after.disowned != before.disowned or after.owner != before.owner
        if server in self._watched or changed_hands or after.generated != before.generated:
            self._wakeup.within(WATCHED_SECONDS)
        elif self.weighs_resources and after.resources != before.resources:
            self._wakeup.after_lull()
        return None
