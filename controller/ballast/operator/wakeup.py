"""When the loop next decides."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ballast.discovery import inventory as kinds
from ballast.discovery.configmaps import ConfigMap
from ballast.discovery.inventory import Kind
from ballast.kube.tasks import sleep_unless
from ballast.model.decision import Choice
from ballast.model.objects import App, ClusterSecret, Policy, Route
from ballast.model.state import State

# Long enough for the events of one kubectl apply to arrive together.
PROMPT_SECONDS = 0.02
# Applications come in bursts: wait for a lull, but not for ever.
LULL_SECONDS = 1
BURST_SECONDS = 5

# That look waits this many times as long as a decision takes, so that news can share it.
PATIENCE = 10
LONGEST_SECONDS = 1

# How soon a status that someone is waiting for is looked at.
WATCHED_SECONDS = 0.5


class Wakeup:
    def __init__(self) -> None:
        self._due = self._lull_ends = self._burst_ends = math.inf
        self._changed = asyncio.Event()
        # How long a change waits for others to share its decision.
        self.gathering = PROMPT_SECONDS

    def decision_took(self, seconds: float) -> None:
        """That counts towards the wait, since what arrives during one decision shares the next."""
        self.gathering = min(PROMPT_SECONDS, max(0, PROMPT_SECONDS - seconds))

    def within(self, seconds: float = PROMPT_SECONDS) -> None:
        if (due := time.monotonic() + seconds) < self._due:
            self._due = due
            self._changed.set()

    def after_lull(self) -> None:
        now = time.monotonic()
        self._lull_ends = now + LULL_SECONDS
        if self._burst_ends == math.inf:
            self._burst_ends = now + BURST_SECONDS
            self._changed.set()

    @property
    def due(self) -> bool:
        return self._rings_at <= time.monotonic()

    @property
    def _rings_at(self) -> float:
        return min(self._due, self._lull_ends, self._burst_ends)

    async def rings(self, longest: float) -> bool:
        """Waits for it, and says whether it rang. It may return early."""
        self._changed.clear()
        if (wait := self._rings_at - time.monotonic()) > 0:
            await sleep_unless(self._changed, min(wait, longest))
            return False
        self._due = self._lull_ends = self._burst_ends = math.inf
        await asyncio.sleep(0)
        return True


class Echoes:
    def __init__(self) -> None:
        self._state: State | None = None
        self._shards: dict[str, int | None] = {}
        self.wait = 0.0

    def expect(self, choice: Choice, took: float) -> None:
        self._state = choice.state
        self._shards = {name: write.shard for write in choice.writes for name in write.secrets}
        self.wait = min(LONGEST_SECONDS, PATIENCE * took)

    def heard(self, record: object, before: object = None) -> bool:
        """Each write counts once."""
        if isinstance(record, Policy) and isinstance(before, Policy):
            return replace(before, status=record.status) == record
        if isinstance(record, ClusterSecret) and record.name in self._shards:
            return self._shards.pop(record.name) == record.shard
        if isinstance(record, ConfigMap) and record.state and self._state:
            expected, self._state = self._state, None
            return expected == record.state
        return False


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
