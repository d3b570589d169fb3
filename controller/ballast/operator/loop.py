"""The one loop of the operator.

Where one cluster belongs depends on all the others, and they share one budget of moves. So there
is no reconciler for each Secret. A reflector for each kind (`kube/reflector.py`) keeps a small
record of every object in an inventory, and tells `ChangeFilter` of each change. This loop decides
for the whole fleet whenever a record that matters has changed:

1. Wait until a decision is due and changes have paused (`wakeup.py`).
2. Take a snapshot of the inventory.
3. Decide, with the pure function `decide`. It runs in a thread, so that the watches, the Lease
   and the probes go on meanwhile.
4. Check the decision against what changed while it was made (`revalidate.py`).
5. Save the state, which names each write before it is sent. After a crash, the next leader can
   then tell from the Secrets which writes landed.
6. Hand the report to the publisher (`publisher.py`). That works beside the loop, so no write waits
   for it, and a write that hangs hides nothing from people.
7. Write: patch the Secrets, each on the condition that it is still as it was seen (`applier.py`).

The loop never retries a step. Whatever fails or is left out, the next turn decides again from what
is true by then. A standby runs steps 1 to 3 too, so that it can serve its report and take over.

Every write needs the Lease. One that carries out a decision also needs a whole view of the fleet,
since an outage or an unfinished list must never be taken for an empty fleet. Without a whole view
the loop stands still, and its last report stays up, marked as stale.
"""

import asyncio
import contextlib
import logging
import math
import time

from msgspec.structs import replace

from ballast.decide import decide
from ballast.decide.clusters import Cache
from ballast.decide.report import halted
from ballast.discovery import inventory as kinds
from ballast.discovery.inventory import in_force
from ballast.kube.api import DEADLINE_SECONDS, Api, ApiError
from ballast.kube.crd_check import CrdCheck
from ballast.kube.lease import Lease
from ballast.kube.tasks import in_thread
from ballast.kube.watches import Watches
from ballast.kube.writes import NotAllowed, Writer
from ballast.model import names
from ballast.model.decision import Decision
from ballast.model.objects import Ref, Route
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.report import Report
from ballast.model.snapshot import Snapshot
from ballast.operator import troubles
from ballast.operator.applier import Applier, Versions
from ballast.operator.events import EventLog
from ballast.operator.freshness import STARTING, Freshness, ReportSource
from ballast.operator.http import LatestReport
from ballast.operator.metrics import Metrics
from ballast.operator.publisher import Publisher
from ballast.operator.revalidate import revalidate
from ballast.operator.scraper import Scraper
from ballast.operator.wakeup import ChangeFilter, Wakeup

log = logging.getLogger("ballast")

# The wait after a failure that may pass by itself, and after one that will not.
_RETRY_SECONDS = 1
_SLOW_RETRY_SECONDS = 5
# How long a clean stop waits for the writes under way.
_FINISH_SECONDS = 5


class Loop:
    """Runs the loop, and the tasks beside it."""

    def __init__(
        self, api: Api, latest: LatestReport, metrics: Metrics, identity: str, lease_seconds: int
    ) -> None:
        self._api = api
        self._latest = latest
        self._metrics = metrics
        self._lease_seconds = lease_seconds
        self._wakeup = Wakeup()
        wake = self._wakeup.changed
        self._freshness = freshness = Freshness(self._state_version)
        self._changes = ChangeFilter(self._wakeup, freshness.note_change, self._server_of)
        self._watches = watches = Watches(api, self._changes.on_record, wake)
        self._lease = Lease(
            api,
            identity,
            lease_seconds,
            wake,
            watches.rewound,
            watches.failing,
            freshness.annotations,
        )
        freshness.on_news = self._lease.renew_now
        self._scraper = Scraper(wake)
        self._crd = CrdCheck(api, wake)
        as_leader = Writer(api, self._send_as_leader)
        self._publisher = Publisher(watches, as_leader, freshness, self._crd, wake)
        self._applier = Applier(watches, Writer(api, self._send_from_whole_view), metrics)
        self._events = EventLog(self._publisher.announce)
        self._cache = Cache()
        # Held from the saving of a state to the end of its writes.
        self._writing = asyncio.Lock()
        self._policy_seen: tuple[Ref, int, PolicySpec] | None = None
        self._asks_pods = False
        # Why the loop stands still, so that the log tells of each cause once.
        self._standstill: Cause | None = None
        # Since when saves have failed while other requests work.
        self._unsaved_since = math.inf
        latest.leading = lambda: self._lease.remaining > 0
        latest.last_leader = lambda: self._lease.is_last_holder

    # The loop

    async def run(self) -> None:
        """Run until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for part in (self._lease, self._publisher, self._scraper, self._crd):
                tasks.create_task(part.run())
            self._wakeup.within(0)
            while True:
                await self._wakeup.wait()
                with self._latest.turn():
                    try:
                        self._watches.adjust(tasks)
                        await self._turn()
                    except Exception as error:
                        self._on_bug(error)

    async def _turn(self) -> None:
        """Take a snapshot, decide, check, save, publish and write."""
        if trouble := self._trouble():
            return self._stand_still(trouble)
        source = self._freshness.start_decision()
        snapshot = self._snapshot()
        versions = self._applier.versions()

        with self._metrics.loop_seconds.time():
            decided = await in_thread(lambda: decide(snapshot, source.at, self._cache))
        self._watch_for(decided)
        if trouble := self._trouble():
            return self._stand_still(trouble)
        if not self._lease.remaining:
            return self._stand_by(decided)

        decision = revalidate(decided, snapshot, self._watches.inventory.snapshot(), time.time())
        if decision is None:
            return self._wakeup.changed()
        async with self._writing:
            if await self._save(decision, versions):
                self._publish(decision, source)
                await self._write(decision, versions, source.at)
        return None

    # Its steps

    def _snapshot(self) -> Snapshot:
        """Return the inventory's snapshot, with what only this process knows.

        Another thread reads it, so it shares nothing that changes later.
        """
        snapshot = self._watches.inventory.snapshot()
        self._changes.snapshot_taken(bool(snapshot.spec.load.resources))
        self._scraper.aim(snapshot, self._asks_pods)
        policy = snapshot.policy
        # A spec can change with no new generation, if an older CRD hides a part of it.
        if policy and self._policy_seen != (policy.ref, policy.generation, policy.spec):
            self._policy_seen = policy.ref, policy.generation, policy.spec
            log.info("%s is at generation %d", policy.ref, policy.generation)
            self._crd.doubt()
        own_problems = (*self._crd.problems, *self._publisher.problems, *self._applier.problems)
        return replace(
            self._applier.with_answers(snapshot),
            problems=(*own_problems, *snapshot.problems),
            scrapes=dict(self._scraper.scrapes),
            claims_pending=self._scraper.claims_pending,
            pods_unasked=self._scraper.pods_unasked,
            crd_in_doubt=self._crd.in_doubt or bool(self._crd.problems),
        )

    def _watch_for(self, decision: Decision) -> None:
        """Look out for what the decision waits for: Applications' status, and the pods' answers."""
        self._changes.watch(decision.watched)
        if decision.asks_pods and not self._asks_pods:
            # The next snapshot sets the scraper going.
            self._wakeup.within(0)
        self._asks_pods = decision.asks_pods

    def _stand_by(self, decision: Decision) -> None:
        """Serve the decision's report, and carry nothing out."""
        self._publisher.step_down()
        self._show(decision.report)
        # A standby saves and writes nothing, so its decision could stay due at once for ever.
        self._wakeup.within(max(decision.wake_at - time.time(), _RETRY_SECONDS))

    async def _save(self, decision: Decision, versions: Versions) -> bool:
        """Save the decision's state, and return whether that worked."""
        try:
            await self._applier.save(decision, versions)
        except ApiError as error:
            now = time.monotonic()
            self._unsaved_since = math.inf if self._trouble() else min(self._unsaved_since, now)
            if error.code not in (404, 409):
                lasting = now > self._unsaved_since + self._lease_seconds
                self._stand_still(troubles.of_save(error, lasting))
            wait = _SLOW_RETRY_SECONDS if error.refusal else max(_RETRY_SECONDS, error.retry_after)
            self._wakeup.within(wait)
            return False
        self._unsaved_since = math.inf
        return True

    async def _write(self, decision: Decision, versions: Versions, decided_at: float) -> None:
        """Send the decision's patches and nudges, and ask for the next decision."""
        try:
            if not await self._applier.write(decision, versions, decided_at):
                # Until the watch brings the changed object, the same patch would fail again.
                self._wakeup.within(_RETRY_SECONDS)
            elif decision.acts:
                # The next decision reports what landed and what was refused.
                self._wakeup.changed()
            else:
                self._wakeup.within(decision.wake_at - time.time())
            self._wakeup.within(await self._applier.nudge(self._watches.inventory.spec()))
        except ApiError as error:
            log.debug("Writing stopped: %s", error)
            self._wakeup.within(max(_RETRY_SECONDS, error.retry_after))

    def _publish(self, decision: Decision, source: ReportSource) -> None:
        """Count and log what has happened, and hand the report to everything that shows it."""
        self._metrics.count(decision)
        self._events.news(decision)
        self._events.problems(decision.report)
        self._show(decision.report)
        self._publisher.offer(decision.report, source)

    def _show(self, report: Report) -> None:
        """Serve the report over HTTP and DNS, which ends any standstill."""
        if self._standstill not in (None, Cause.INTERNAL_ERROR):
            log.info("The API server answers again", extra={"reason": "Recovered"})
        self._standstill = None
        self._latest.show(report)

    def _server_of(self, route: Route) -> str:
        return self._watches.inventory.server_of(route)

    def _state_version(self) -> str:
        if kinds.CONFIGMAP not in self._watches:
            return ""
        return self._watches[kinds.CONFIGMAP].versions.get(names.STATE_CONFIGMAP, "")

    # The guards on writes

    def _trouble(self) -> Problem | None:
        """Return why the view of the fleet is not whole, or why the Lease is out of reach."""
        trouble = self._watches.trouble()
        error = self._lease.error
        if error is None or (trouble and trouble.reason.lasting):
            return trouble
        return troubles.of_lease(error)

    async def _send_as_leader(
        self, method: str, path: str, body: object, form: str | None
    ) -> bytes:
        """Send a request that cannot outlast the Lease. Every write but the Lease's passes here."""
        trouble = self._trouble()
        if not (remaining := self._lease.remaining):
            raise NotAllowed("the Lease is not held")
        if trouble and not trouble.reason.lasting and not self._lease.blind:
            raise NotAllowed(str(trouble))
        return await self._api.send(method, path, body, form, min(remaining, DEADLINE_SECONDS))

    async def _send_from_whole_view(
        self, method: str, path: str, body: object, form: str | None
    ) -> bytes:
        """Send a request that carries out a decision, which also takes a whole view."""
        if trouble := self._trouble():
            raise NotAllowed(str(trouble))
        return await self._send_as_leader(method, path, body, form)

    # When no decision can be made

    def _stand_still(self, trouble: Problem) -> None:
        """Mark the last report as stale, and say why wherever that can still be said."""
        policy, _ = in_force(self._watches.inventory.policies.values())
        halt = halted(Snapshot(self._api.namespace, policy), trouble)
        self._serve_stale(halt, trouble.reason.lasting)
        self._publisher.withdraw()
        if self._trouble():
            # A save that fails during an outage says nothing of the state's own ConfigMap.
            self._unsaved_since = math.inf

        if not self._lease.remaining:
            self._publisher.step_down()
        elif trouble.reason.lasting:
            # Someone must act, and the API server works, so the report itself can tell them.
            self._events.problems(halt)
            self._publisher.offer(replace(halt, stale=True), self._freshness.start_decision())
            return
        elif self._lease.blind:
            # The watches have failed for long while the Lease works, so the status may work too.
            self._publisher.offer(halt, None)
        starting = trouble.reason is Cause.LISTING and not self._latest.fleet
        self._freshness.behind(STARTING if starting else str(trouble))
        if trouble.reason not in (Cause.LISTING, self._standstill):
            self._standstill = trouble.reason
            log.warning("Nothing is written: %s", trouble, extra={"reason": trouble.reason})

    def _serve_stale(self, halt: Report, lasting: bool) -> None:
        """Go on serving the last known fleet. Only a lasting trouble makes this replica unready."""
        last = self._latest.fleet
        if last and lasting:
            last = replace(last, conditions=halt.conditions, problems=halt.problems)
        self._latest.show(replace(last or halt, stale=True))

    def _on_bug(self, error: Exception) -> None:
        """Report an exception and try again later. A restart would only meet the same input."""
        bug = troubles.of_bug(error, self._api.namespace, "writes nothing")
        if self._standstill is not Cause.INTERNAL_ERROR:
            self._standstill = Cause.INTERNAL_ERROR
            log.error("%s", bug, exc_info=error, extra={"reason": bug.reason})
        # The exception may have left either of these half changed.
        self._cache = Cache()
        self._watches.inventory.reset_router()
        self._stand_still(bug)
        self._wakeup.within(_SLOW_RETRY_SECONDS)

    # Stopping

    async def pause(self) -> None:
        """Wait for the writes under way, and start no more.

        To stop among them could leave two Secrets of one server with different shards.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FINISH_SECONDS):
                await self._writing.acquire()

    async def leave(self) -> None:
        """Publish the last report and free the Lease, once `run` has been cancelled."""
        await self._publisher.flush()
        await self._lease.release()
