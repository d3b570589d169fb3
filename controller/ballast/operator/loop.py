"""Wakes when a record that matters has changed, and leaves one report for every view."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from msgspec.structs import replace

from ballast.decide import Cache, choose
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
from ballast.model.decision import Choice
from ballast.model.objects import Ref, Route
from ballast.model.problems import Cause, Problem
from ballast.model.report import Report
from ballast.model.snapshot import Snapshot
from ballast.operator import revalidate, troubles
from ballast.operator.applier import Applier, Versions
from ballast.operator.events import EventLog
from ballast.operator.http import LatestReport
from ballast.operator.metrics import Metrics
from ballast.operator.publisher import STARTING, Freshness, Publisher, ReportSource, in_turn
from ballast.operator.scraper import Scraper
from ballast.operator.wakeup import Echoes, Triage, Wakeup

T = TypeVar("T")

HEARTBEAT_SECONDS = 5
# Work that takes longer has hung, and the liveness probe may say so.
LONGEST_DECISION_SECONDS = 600

log = logging.getLogger("ballast")

RETRY_SECONDS = 1
# Past this, the report is built beside the writes, so that one that hangs hides nothing.
REPORT_WAITS_SECONDS = 1
# How long a clean stop waits for the writes under way.
FINISH_SECONDS = 5
# The intents of a decision that took longer get the time of their saving.
SLOW_SECONDS = 1


class DecisionThread:
    def __init__(self, beat: Callable[[], None], observe: Callable[[float], None]) -> None:
        self._beat, self._observe = beat, observe
        self._seconds: list[float] = []

    async def run(self, work: Callable[[], T]) -> T:
        started, working = time.monotonic(), in_thread(work)
        while not (await asyncio.wait([working], timeout=HEARTBEAT_SECONDS))[0]:
            if time.monotonic() < started + LONGEST_DECISION_SECONDS:
                self._beat()
        self._seconds.append(time.monotonic() - started)
        return working.result()

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """What runs inside counts as one decision, without the writes between its parts."""
        self._seconds = []
        try:
            yield
        finally:
            if self._seconds:
                self._observe(sum(self._seconds))


class Reconciler:
    def __init__(
        self, api: Api, latest: LatestReport, metrics: Metrics, identity: str, lease: int
    ) -> None:
        self._api, self._latest, self._metrics = api, latest, metrics
        self._wakeup, self._echoes = Wakeup(), Echoes()
        wake = self._wakeup.within
        self._freshness = fresh = Freshness(self._state_version)
        self._triage = Triage(self._wakeup, self._echoes, fresh.note_change, self._server_of)
        self._watches = watches = Watches(api, self._triage.on_record, wake)
        self._lease = Lease(
            api, identity, lease, wake, watches.rewound, watches.failing, fresh.annotations
        )
        fresh.on_news = self._lease.renew_now
        self._scraper = Scraper(wake)
        self._crd = CrdCheck(api, wake)
        self._publisher = Publisher(
            watches, Writer(api, self._send_as_leader), fresh, wake, self._on_bug
        )
        self._applier = Applier(self._watches, Writer(api, self._send_from_whole_view), metrics)
        self._cache, self._thinker = (
            Cache(),
            DecisionThread(latest.beat, metrics.loop_seconds.observe),
        )
        self._policy: tuple[Ref, int] | None = None
        self._review = revalidate.Review()
        # Until a report has been rendered, and again after a failure, nothing is written.
        self._renders = False
        self._bug: Problem | None = None
        self._asks_pods = False
        self._teller = EventLog(self._publisher.announce)
        self._standing_for = ""
        self._lease_seconds, self._unsaved_since = lease, math.inf
        self._turning = asyncio.Lock()
        latest.leading = lambda: self._lease.remaining > 0
        latest.last_leader = lambda: self._lease.last_holder

    def _server_of(self, route: Route) -> str:
        return self._watches.inventory.server_of.get(route, "")

    def _state_version(self) -> str:
        versions = (
            self._watches[kinds.CONFIGMAP].versions if kinds.CONFIGMAP in self._watches else {}
        )
        return versions.get(names.STATE_CONFIGMAP, "")

    def _on_bug(self, error: Exception) -> None:
        """The process lives on, since a restart would meet the same input."""
        before, bug = self._bug, troubles.of_bug(error, self._api.namespace)
        self._bug, self._renders = bug, False
        # They may be half changed.
        self._cache = Cache()
        self._watches.inventory.start_routing_afresh()
        self._wakeup.within(HEARTBEAT_SECONDS)
        if before is None:
            log.error("%s", bug, exc_info=error, extra={"reason": bug.reason})
            self._stand_still(bug)

    async def _send_as_leader(
        self, method: str, path: str, body: object, form: str | None
    ) -> bytes:
        """Every write passes here, and none outlasts the Lease."""
        trouble = self._trouble()
        if not (remaining := self._lease.remaining):
            raise NotAllowed("the Lease is not held")
        if trouble and not trouble.reason.lasting and not self._lease.blind:
            raise NotAllowed(str(trouble))
        self._latest.beat()
        return await self._api.send(method, path, body, form, min(remaining, DEADLINE_SECONDS))

    async def _send_from_whole_view(
        self, method: str, path: str, body: object, form: str | None
    ) -> bytes:
        if trouble := self._trouble() or self._bug:
            raise NotAllowed(str(trouble))
        return await self._send_as_leader(method, path, body, form)

    def _trouble(self) -> Problem | None:
        trouble, error = self._watches.trouble(), self._lease.error
        if error is None or (trouble and trouble.reason.lasting):
            return trouble
        return troubles.of_lease(error)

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
            self._teller.problems(halt)
            self._publisher.offer(replace(halt, stale=True), self._freshness.basis())
            return
        if not self._lease.remaining:
            self._publisher.step_down()
        elif self._lease.blind:
            self._publisher.offer(halt, None)
        starting = trouble.reason is Cause.LISTING and not latest.fleet
        self._freshness.behind(STARTING if starting else str(trouble))
        if trouble.reason not in (Cause.LISTING, self._standing_for):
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
        self._scraper.aim(snapshot, self._asks_pods)
        policy = snapshot.policy
        if policy and self._policy != (policy.ref, policy.generation):
            self._policy = policy.ref, policy.generation
            log.info("%s is at generation %d", *self._policy)
            self._crd.again.set()
        self._triage.weighs_resources = bool(policy and policy.spec.load.resources)
        nudge = filter(None, [self._applier.nudge_problem])
        return replace(
            snapshot,
            problems=(*self._crd.problems, *self._publisher.problems, *nudge, *snapshot.problems),
            scrapes=dict(self._scraper.scrapes),
            claims_pending=self._scraper.claims_pending,
            pods_unasked=self._scraper.pods_unasked,
            refusals=dict(self._applier.refusals),
            written=dict(self._applier.written),
        )

    async def _choose(self, snapshot: Snapshot, now: float) -> Choice:
        self._triage.decision_began()
        cache = self._cache
        choice = await self._thinker.run(lambda: choose(snapshot, now, cache))
        if not self._renders:
            await self._publisher.rehearse(await self._thinker.run(choice.report), snapshot.policy)
            self._renders, self._bug = True, None
        self._triage.decision_made(choice.watched)
        if choice.asks_pods and not self._asks_pods:
            self._wakeup.within(0)
        self._asks_pods = choice.asks_pods
        return choice

    async def _turn(self) -> None:
        if trouble := self._trouble():
            self._unsaved_since = math.inf
            return self._stand_still(trouble)
        basis, snapshot, versions = (
            self._freshness.basis(),
            self._snapshot(),
            self._applier.versions(),
        )
        chosen = await self._choose(snapshot, basis.at)
        if trouble := self._trouble():
            return self._stand_still(trouble)
        self._wakeup.decision_took(took := time.time() - basis.at)
        # A stale report is replaced at the first chance.
        next_is_due = self._wakeup.due and not self._latest.stale
        if self._review.makes_way(chosen, took, next_is_due):
            return None
        choice = self._review.of(chosen, snapshot, self._watches.inventory, self._triage.syncs)
        if choice is not chosen:
            self._wakeup.within(0)
        if choice is None:
            return None
        leading = self._lease.remaining > 0
        self._wakeup.within(max(choice.wake_at - time.time(), 0 if leading else RETRY_SECONDS))
        if not leading:
            self._publisher.step_down()
            return await self._report(choice, None)
        async with self._turning:
            return await self._carry_out(choice, versions, basis)

    async def _carry_out(self, choice: Choice, versions: Versions, basis: ReportSource) -> None:
        decided_at = intended_at = basis.at
        if (now := time.time()) > decided_at + SLOW_SECONDS:
            choice, intended_at = revalidate.restamped(choice, now), now
        self._echoes.expect(choice, took=now - decided_at)
        try:
            await self._applier.save(choice, versions)
        except ApiError as error:
            return self._not_saved(error)
        self._unsaved_since = math.inf
        self._metrics.count(choice)
        self._teller.news(choice)
        return await in_turn(
            self._write(choice, versions, decided_at, intended_at),
            lambda: self._report(choice, basis),
            patience=REPORT_WAITS_SECONDS,
        )

    async def _write(
        self, choice: Choice, versions: Versions, decided_at: float, intended_at: float
    ) -> None:
        try:
            current = await self._applier.write(choice, versions, decided_at, intended_at)
            if choice.acts:
                self._wakeup.within(self._echoes.wait if current else RETRY_SECONDS)
            await self._nudge()
        except ApiError as error:
            log.debug("Writing stopped: %s", error)
            self._wakeup.within(max(RETRY_SECONDS, error.retry_after))

    async def _report(self, choice: Choice, basis: ReportSource | None) -> None:
        """Without a basis the choice was not carried out, and its report is only served."""
        decision = await self._thinker.run(choice.reported)
        if trouble := self._trouble() or self._bug:
            return self._stand_still(trouble)
        self._show(decision.report)
        if basis and self._lease.remaining:
            self._applier.forget_refusals(decision, basis.at)
            self._teller.problems(decision.report)
            if self._publisher.cadence.admits(time.monotonic(), interim=decision.acts):
                self._publisher.offer(decision.report, basis)
        return None

    async def _nudge(self) -> None:
        spec, applier = self._watches.inventory.spec(), self._applier
        before = applier.nudge_problem
        await applier.nudge(allowed=spec.writes and spec.moves.nudge)
        if applier.nudge_problem != before:
            self._wakeup.within()
        elif applier.nudge_problem:
            self._wakeup.within(applier.nudge_again_at - time.monotonic())

    def _not_saved(self, error: ApiError) -> None:
        now = time.monotonic()
        self._unsaved_since = math.inf if self._trouble() else min(self._unsaved_since, now)
        if self._bug or error.code not in (404, 409):
            lasting = now > self._unsaved_since + self._lease_seconds
            self._stand_still(self._bug or troubles.of_save(error, lasting))
        wait = HEARTBEAT_SECONDS if error.refusal else max(RETRY_SECONDS, error.retry_after)
        self._wakeup.within(wait)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self._lease, self._publisher, self._scraper, self._crd):
                tasks.create_task(part.run())
            self._wakeup.within(0)
            while True:
                self._latest.beat()
                if await self._wakeup.rings(HEARTBEAT_SECONDS):
                    try:
                        self._watches.adjust(tasks)
                        with self._publisher.precedence.taken(), self._thinker.timed():
                            await self._turn()
                    except Exception as error:
                        self._on_bug(error)
                        self._triage.decision_failed()
                        self._stand_still(troubles.of_bug(error, self._api.namespace))

    async def pause(self) -> None:
        """Starts no more writes. Stopping among them could leave a server's Secrets disagreeing."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FINISH_SECONDS):
                await self._turning.acquire()

    async def leave(self) -> None:
        """After `run` has been cancelled."""
        await self._publisher.flush()
        await self._lease.release()
