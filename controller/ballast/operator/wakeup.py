"""When the loop next decides, and which changes make it do so."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ballast.discovery import inventory as kinds
from ballast.discovery.inventory import Kind
from ballast.kube.reflector import EVENT_PAUSE_SECONDS
from ballast.kube.tasks import sleep_unless
from ballast.model.objects import App, Route

# A decision starts only once changes have paused for this long. That is longer than the watch of
# Applications pauses between two reads, so a decision that sees a new Secret also sees the
# Applications that were made before it.
DEBOUNCE_SECONDS = 2 * EVENT_PAUSE_SECONDS
# Changes that never pause put a decision off for no longer than this. The very last of them may
# then come before its Applications, and is planned without them.
LONGEST_DEBOUNCE_SECONDS = 5 * DEBOUNCE_SECONDS
# The wait after a change that keeps no cluster from getting an owner, such as an Application's.
# Those come in thousands, and share one decision.
UNHURRIED_SECONDS = 1


class Wakeup:
    """The time of the next decision. Of all the times that are asked for, the earliest holds."""

    def __init__(self) -> None:
        self._due = math.inf
        self._quiet_at = 0.0
        self._due_sooner = asyncio.Event()

    def within(self, seconds: float) -> None:
        """Make a decision due in so many seconds. It still waits for changes to pause."""
        if (due := time.monotonic() + seconds) < self._due:
            self._due = due
            self._due_sooner.set()

    def changed(self) -> None:
        """Ask for a decision as soon as changes pause."""
        self._quiet_at = time.monotonic() + DEBOUNCE_SECONDS
        self.within(0)

    async def wait(self) -> None:
        """Return when a decision is due and changes have paused."""
        # Decisions that follow one another must leave the other tasks a turn.
        await asyncio.sleep(0)
        while (seconds := self._due - time.monotonic()) > 0:
            self._due_sooner.clear()
            await sleep_unless(self._due_sooner, seconds)
        latest = time.monotonic() + LONGEST_DEBOUNCE_SECONDS
        while (seconds := min(self._quiet_at, latest) - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(seconds)
        self._due = math.inf


class ChangeFilter:
    """Hears of every changed record, and wakes the loop for those that can change a decision.

    Nearly all changes are to an Application's status. These wake the loop only for the clusters
    that the last decision is waiting on, which is why a busy fleet at rest costs no decision.
    `on_change` is called for each change to a record of any other kind.
    """

    def __init__(
        self, wakeup: Wakeup, on_change: Callable[[], None], server_of: Callable[[Route], str]
    ) -> None:
        self._wakeup = wakeup
        self._on_change = on_change
        self._server_of = server_of
        self._watched: frozenset[str] = frozenset()
        self._weighs_resources = False
        # The clusters with an Application whose status is newer than the last snapshot.
        self._touched = set[str]()

    def snapshot_taken(self, weighs_resources: bool) -> None:
        """Start afresh. `weighs_resources` says whether Applications' resources count as load."""
        self._weighs_resources = weighs_resources
        self._touched.clear()

    def watch(self, servers: frozenset[str]) -> None:
        """Wake the loop for any new status of these clusters, back to the last snapshot."""
        self._watched = servers
        if not self._touched.isdisjoint(servers):
            self._wakeup.within(UNHURRIED_SECONDS)

    def on_record(self, kind: Kind, before: Any, after: Any) -> None:
        """Take note of a record that has come, changed or gone. None stands for no record."""
        if kind is kinds.APPLICATION:
            if self._matters(before, after):
                self._wakeup.within(UNHURRIED_SECONDS)
            return
        self._on_change()
        if _is_in_ballasts_output(kind, before, after):
            # This is nearly always the echo of Ballast's own write, which must not set off another.
            self._wakeup.within(UNHURRIED_SECONDS)
        else:
            self._wakeup.changed()

    def _matters(self, before: App | None, after: App | None) -> bool:
        """Return whether a change of an Application calls for a decision."""
        if before is None or after is None or before.route != after.route:
            return True
        self._touched.add(server := self._server_of(after.route))
        return (
            server in self._watched
            or after.traits.disowned != before.traits.disowned
            or after.traits.owner != before.traits.owner
            or after.traits.generated != before.traits.generated
            or (self._weighs_resources and after.resources != before.resources)
        )


def _is_in_ballasts_output(kind: Kind, before: Any, after: Any) -> bool:
    """Return whether a change is only to the state, a published ConfigMap or a policy's status."""
    if kind is kinds.POLICY and before and after:
        return bool(replace(before, status=after.status) == after)
    record = before or after
    return kind is kinds.CONFIGMAP and bool(record.digest or record.state or record.history)
