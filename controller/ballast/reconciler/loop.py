"""Wakes when a record that matters has changed, and leaves one report for every view."""

import asyncio
import contextlib
import logging
import time
from typing import Any

from msgspec.structs import replace

from ballast.discovery import inventory as kinds
from ballast.discovery.inventory import Kind
from ballast.discovery.policies import in_force
from ballast.kube.api import DEADLINE_SECONDS, Api, ApiError
from ballast.kube.lease import Lease
from ballast.kube.watches import Watches
from ballast.kube.writes import NotAllowed, Writer
from ballast.model import names
from ballast.model.decision import Decision, Notice
from ballast.model.objects import App, Ref
from ballast.model.problems import Cause, Problem
from ballast.model.report import Report
from ballast.model.snapshot import Snapshot
from ballast.model.state import Change
from ballast.model.words import some
from ballast.planning.decide import Cache, decide
from ballast.planning.decide.report import halted
from ballast.reconciler.applier import Applier
from ballast.reconciler.crd_check import CrdCheck
from ballast.reconciler.publisher import Publisher
from ballast.reconciler.wakeup import Wakeup
from ballast.scrape.scraper import Scraper
from ballast.serve.latest import LatestReport
from ballast.serve.metrics import Metrics

log = logging.getLogger("ballast")

HEARTBEAT_SECONDS = 5
RETRY_SECONDS = 1
# A decision that takes longer has hung, and the liveness probe may say so.
LONGEST_DECISION_SECONDS = 600
# How soon a status that someone is waiting for is looked at.
WATCHED_SECONDS = 0.5
# While writes follow one another, the report is published this often.
PUBLISH_SECONDS = 2
# How long a clean stop waits for the writes under way.
FINISH_SECONDS = 5


class Reconciler:
    def __init__(
        self, api: Api, latest: LatestReport, metrics: Metrics, identity: str, lease: int
    ) -> None:
        self._api, self._latest, self._metrics = api, latest, metrics
        self._wakeup = Wakeup()
        wake = self._wakeup.within
        self._watches = Watches(api, self._on_record, wake)
        self._lease = Lease(api, identity, lease, wake, self._watches.rewound)
        self._scraper = Scraper(wake)
        self._crd = CrdCheck(api, wake)
        self._publisher = Publisher(self._watches, Writer(api, self._send_as_leader))
        self._applier = Applier(self._watches, Writer(api, self._send_from_whole_view), metrics)
        self._cache = Cache()
        self._policy: tuple[Ref, int] | None = None
        self._watched: frozenset[str] = frozenset()
        # While a decision is made: the servers whose Applications' status it has missed.
        self._touched: set[str] | None = None
        self._weighs_resources = False
        self._told: set[Problem | str] = set()
        self._standing_for = ""
        self._offered_at = 0.0
        self._turning = asyncio.Lock()
        latest.leading = lambda: self._lease.remaining > 0
        latest.last_leader = lambda: self._lease.last_holder

    def _on_record(self, kind: Kind, before: Any, after: Any) -> None:
        if kind is kinds.APPLICATION:
            self._on_application(before, after)
        elif kind is kinds.CONFIGMAP and (before or after).digest:
            # Published ConfigMaps change in runs, mostly by Ballast's own hand, and decide nothing.
            self._wakeup.after_lull()
        else:
            self._wakeup.within()

    def _on_application(self, before: App | None, after: App | None) -> None:
        """A change of status alone wakes the loop only if a decision is waiting for one."""
        if before is None or after is None or before.route != after.route:
            return self._wakeup.after_lull()
        server = self._watches.inventory.server_of.get(after.route, "")
        if self._touched is not None:
            self._touched.add(server)
        if server in self._watched:
            self._wakeup.within(WATCHED_SECONDS)
        elif self._weighs_resources and after.resources != before.resources:
            self._wakeup.after_lull()
        return None

    async def _send_as_leader(
        self, method: str, path: str, body: object, form: str | None
    ) -> bytes:
        """Every write passes here, and none outlasts the Lease."""
        trouble = self._trouble()
        if not (remaining := self._lease.remaining):
            raise NotAllowed("the Lease is not held")
        if trouble and not trouble.reason.lasting:
            raise NotAllowed(str(trouble))
        self._latest.beat()
        return await self._api.send(method, path, body, form, min(remaining, DEADLINE_SECONDS))

    async def _send_from_whole_view(
        self, method: str, path: str, body: object, form: str | None
    ) -> bytes:
        if trouble := self._trouble():
            raise NotAllowed(str(trouble))
        return await self._send_as_leader(method, path, body, form)

    def _trouble(self) -> Problem | None:
        trouble, error = self._watches.trouble(), self._lease.error
        if error is None or (trouble and trouble.reason.lasting):
            return trouble
        about = Ref("Lease", names.LEASE)
        if error.code == 403:
            return Problem(
                Cause.FORBIDDEN, about, "it is forbidden. Grant get, create and update on it."
            )
        return Problem(Cause.API_UNAVAILABLE, about, str(error))

    def _tell(self, notice: Notice) -> None:
        level = logging.WARNING if notice.warning else logging.INFO
        log.log(level, "%s", notice.message, extra={"reason": notice.reason})
        self._publisher.announce(notice)

    def _tell_problems(self, report: Report) -> None:
        """Each once, for as long as it lasts. Advice is not repeated when its figures change."""
        current = {f"{p.reason} {p.about}" if p.advice else p: p for p in report.problems}
        for key, problem in current.items():
            if key not in self._told:
                self._tell(Notice(problem.reason, str(problem), problem.about, not problem.advice))
        self._told = set(current)

    def _stand_still(self, trouble: Problem) -> None:
        """No decision can be made. The last report stays up, marked stale."""
        latest, lasting = self._latest, trouble.reason.lasting
        policy, _ = in_force(self._watches.inventory.policies.values())
        halt = halted(Snapshot(self._api.namespace, policy), trouble)
        last = latest.report
        if last and last.shards and lasting:
            last = replace(last, conditions=halt.conditions, problems=halt.problems)
        latest.show(replace(last if last and last.shards else halt, stale=True))
        self._publisher.withdraw()
        if lasting and self._lease.remaining:
            self._tell_problems(halt)
            self._publisher.offer(replace(halt, stale=True))
        elif trouble.reason not in (Cause.LISTING, self._standing_for):
            self._standing_for = trouble.reason
            log.warning("Nothing is written: %s", trouble, extra={"reason": trouble.reason})

    def _show(self, report: Report) -> None:
        if self._standing_for:
            self._standing_for = ""
            log.info("The API server answers again", extra={"reason": "Recovered"})
        self._latest.show(report)

    def _snapshot(self) -> Snapshot:
        """Nothing in it changes afterwards, since another thread reads it."""
        snapshot = self._watches.inventory.snapshot()
        self._scraper.aim(snapshot)
        policy = snapshot.policy
        if policy and self._policy != (policy.ref, policy.generation):
            self._policy = policy.ref, policy.generation
            log.info("%s is at generation %d", *self._policy)
            self._crd.again.set()
        self._weighs_resources = bool(policy and policy.spec.load.resources)
        return replace(
            snapshot,
            problems=(*self._crd.problems, *snapshot.problems),
            scrapes=dict(self._scraper.scrapes),
            refusals=dict(self._applier.refusals),
            written=dict(self._applier.written),
        )

    async def _decide(self, snapshot: Snapshot, now: float) -> Decision:
        """In a thread, so that the Lease, the watches and the probes go on meanwhile."""
        self._touched = touched = set[str]()
        with self._metrics.loop_seconds.time():
            deciding = asyncio.create_task(asyncio.to_thread(decide, snapshot, now, self._cache))
            hung_at = time.monotonic() + LONGEST_DECISION_SECONDS
            while not (await asyncio.wait([deciding], timeout=HEARTBEAT_SECONDS))[0]:
                if time.monotonic() < hung_at:
                    self._latest.beat()
        decision = deciding.result()
        self._touched, self._watched = None, decision.watched
        if not touched.isdisjoint(decision.watched):
            self._wakeup.within(WATCHED_SECONDS)
        return decision

    def _overtaken(self, snapshot: Snapshot) -> bool:
        """While it was deciding, someone changed what Ballast may do or how many shards exist."""
        inventory = self._watches.inventory
        workload = snapshot.controller.workload if snapshot.controller else None
        spec = snapshot.policy.spec if snapshot.policy else None
        policy, _ = in_force(inventory.policies.values())
        return (policy and policy.spec, inventory.workload()[0]) != (spec, workload)

    def _record(self, decision: Decision) -> None:
        self._metrics.count(decision)
        for notice in decision.notices:
            self._tell(notice)
        if pinned := [each.name for each in decision.landed if each.intent.change is Change.RECORD]:
            log.info("Recorded the present shard of %s", some(pinned), extra={"reason": "Pinned"})
        self._tell_problems(decision.report)

    async def _turn(self) -> None:
        if trouble := self._trouble():
            return self._stand_still(trouble)
        now, snapshot, versions = time.time(), self._snapshot(), self._applier.versions()
        decision = await self._decide(snapshot, now)
        if trouble := self._trouble():
            return self._stand_still(trouble)
        if self._overtaken(snapshot):
            return self._wakeup.within(0)
        leading = self._lease.remaining > 0
        self._wakeup.within(max(decision.wake_at - time.time(), 0 if leading else RETRY_SECONDS))
        if not leading:
            self._publisher.withdraw()
            return self._show(decision.report)
        try:
            await self._applier.save(decision, versions, now)
        except ApiError as error:
            return self._not_saved(error)
        self._record(decision)
        self._show(decision.report)
        acts = bool(decision.writes or decision.scale)
        if not acts or time.monotonic() > self._offered_at + PUBLISH_SECONDS:
            self._publisher.offer(decision.report)
            self._offered_at = time.monotonic()
        try:
            current = await self._applier.write(decision, versions, now)
            if acts:
                self._wakeup.within(0 if current else RETRY_SECONDS)
            spec = self._watches.inventory.spec()
            await self._applier.nudge(allowed=spec.writes and spec.moves.nudge)
        except ApiError as error:
            log.debug("Writing stopped: %s", error)
            self._wakeup.within(max(RETRY_SECONDS, error.retry_after))
        return None

    def _not_saved(self, error: ApiError) -> None:
        about, cause = Ref("ConfigMap", names.STATE_CONFIGMAP), f"it cannot be saved ({error})."
        wait: float = HEARTBEAT_SECONDS
        if error.transient:
            wait = max(RETRY_SECONDS, error.retry_after)
            self._stand_still(Problem(Cause.API_UNAVAILABLE, about, str(error)))
        elif error.code in (404, 409):
            wait = RETRY_SECONDS
        elif error.code in (413, 422):
            remedy = "A ConfigMap holds 1 MiB: use fewer clusters, or shorter server URLs."
            self._stand_still(Problem(Cause.STATE_TOO_LARGE, about, f"{cause} {remedy}"))
        else:
            remedy = "Check Ballast's RBAC and any quota."
            self._stand_still(Problem(Cause.FORBIDDEN, about, f"{cause} {remedy}"))
        self._wakeup.within(wait)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self._lease, self._publisher, self._scraper, self._crd):
                tasks.create_task(part.run())
            self._wakeup.within(0)
            while True:
                self._latest.beat()
                if await self._wakeup.rings(HEARTBEAT_SECONDS):
                    self._watches.adjust(tasks)
                    async with self._turning:
                        await self._turn()

    async def pause(self) -> None:
        """Starts no more turns. Stopping in one could leave a server's Secrets disagreeing."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FINISH_SECONDS):
                await self._turning.acquire()

    async def leave(self) -> None:
        """After `run` has been cancelled."""
        await self._publisher.flush()
        await self._lease.release()
