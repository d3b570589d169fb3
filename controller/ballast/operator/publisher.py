"""Writes the newest report and the Events, beside the loop so that no move waits for them."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Struct

from ballast.discovery import inventory as kinds
from ballast.discovery.configmaps import digest
from ballast.discovery.inventory import in_force
from ballast.kube.api import ApiError
from ballast.kube.lease import REPORT_AS_OF, REPORT_BEHIND, REPORT_STATE
from ballast.kube.tasks import sleep_unless
from ballast.kube.watches import Watches
from ballast.kube.writes import NotAllowed, Writer
from ballast.model import names
from ballast.model.decision import Notice
from ballast.model.messages import some, timestamp
from ballast.model.objects import Policy, Ref
from ballast.model.problems import Cause, Problem
from ballast.model.report import Report
from ballast.model.status import PolicyStatus
from ballast.operator.applier import back_off
from ballast.operator.troubles import remedy
from ballast.views.configmaps import Content, published
from ballast.views.status import duplicate_status, policy_status
from ballast.views.text import clipped, printable

STARTING = "Ballast is starting: its leader has yet to publish a report."
MAX_CAUSE = 1000

log = logging.getLogger(__name__)

RETRY_SECONDS = 2
MAX_QUEUED_EVENTS = 10_000
# Events take turns with reports, so that a flood of them does not hold status back.
EVENTS_AT_ONCE = 50
_REPORT = Ref("ConfigMap", names.REPORT_CONFIGMAP)


class ReportSource(Struct, frozen=True):
    """What a report was made from."""

    at: float
    # The resourceVersion of ballast-state.
    state: str
    changes: int


class Freshness:
    def __init__(self, state_version: Callable[[], str]) -> None:
        self._state_version = state_version
        self._changes = 0
        self._published: ReportSource | None = None
        self._behind = STARTING
        self.on_news: Callable[[], None] = lambda: None

    def note_change(self) -> None:
        self._changes += 1

    def basis(self) -> ReportSource:
        self.note_change()
        return ReportSource(time.time(), self._state_version(), self._changes)

    def published(self, basis: ReportSource) -> None:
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

    def _extended(self, basis: ReportSource) -> ReportSource:
        """If nothing has happened since, it still holds."""
        if basis.changes != self._changes or self._behind:
            return basis
        return ReportSource(time.time(), self._state_version(), basis.changes)

    def annotations(self) -> dict[str, str]:
        notes = {REPORT_BEHIND: self._behind}
        if self._published:
            self._published = basis = self._extended(self._published)
            notes |= {REPORT_AS_OF: timestamp(basis.at), REPORT_STATE: basis.state}
        return notes


class _Offer(Struct, frozen=True):
    report: Report
    # None: it is for the policy's status only.
    basis: ReportSource | None


class _Failure(Struct, frozen=True):
    code: int
    message: str
    attempts: int
    retry_at: float
    # One transient error is no news.
    lasting: bool


class Publisher:
    def __init__(
        self,
        watches: Watches,
        writer: Writer,
        freshness: Freshness,
        on_problems: Callable[[], None],
    ) -> None:
        self._watches, self._writer, self._freshness = watches, writer, freshness
        self._on_problems = on_problems
        self._offer: _Offer | None = None
        self._events: deque[tuple[Notice, int]] = deque(maxlen=MAX_QUEUED_EVENTS)
        self._work = asyncio.Event()
        self._failures: dict[Ref, _Failure] = {}
        self._events_refused = False
        self.problems: tuple[Problem, ...] = ()

    def offer(self, report: Report, basis: ReportSource | None) -> None:
        self._offer = _Offer(report, basis)
        self._work.set()

    def announce(self, notice: Notice) -> None:
        self._events.append((notice, time.time_ns()))
        self._work.set()

    def withdraw(self) -> None:
        """Whatever is published in its place is replaced at the first chance."""
        self._offer = None

    def step_down(self) -> None:
        self._offer, self._failures, self.problems = None, {}, ()
        self._freshness.not_leading()

    async def _attempt(self, about: Ref, write: Callable[[], Awaitable[None]]) -> bool:
        """One object that cannot be written does not keep the others from being tried."""
        before, started = self._failures.get(about), time.monotonic()
        if before and started < before.retry_at:
            return False
        try:
            await write()
        except ApiError as error:
            if isinstance(error, NotAllowed) or error.code in (401, 429):
                raise
            if error.code not in (404, 409):
                attempts = before.attempts + 1 if before else 1
                message = f"it cannot be written ({error}), so it is out of date. {remedy(error)}"
                # The wording can change with each try, as a quota's figures do.
                message = before.message if before and before.code == error.code else message
                retry_at = time.monotonic() + back_off(attempts)
                lasting = attempts > 1 or not error.transient
                self._failures[about] = _Failure(error.code, message, attempts, retry_at, lasting)
            return False
        self._failures.pop(about, None)
        return True

    def _note_problems(self) -> None:
        """One problem for each kind of answer, however many objects get it."""
        by_answer: dict[tuple[str, int], list[Ref]] = {}
        for about, failure in self._failures.items():
            if failure.lasting:
                by_answer.setdefault((about.kind, failure.code), []).append(about)
        problems = []
        for first, *others in by_answer.values():
            also = f" The same goes for {some([each.name for each in others])}." if others else ""
            message = self._failures[first].message + also
            problems.append(Problem(Cause.PUBLISH_REFUSED, first, message))
        if self.problems != tuple(problems):
            self.problems = tuple(problems)
            self._on_problems()

    async def _put(self, name: str, labels: dict[str, str], content: Content, owner: Ref) -> None:
        reflector = self._watches[kinds.CONFIGMAP]
        version = reflector.versions.get(name)
        reflector.assume(await self._writer.configmap(name, version, content, labels, owner))

    async def _configmaps(self, offer: _Offer, basis: ReportSource, owner: Ref) -> bool:
        reflector, known = self._watches[kinds.CONFIGMAP], self._watches.inventory.configmaps
        # A stale report has no shards. It tells `ballast status` why, and the rest stays.
        leftover = {name for name, each in known.items() if each.digest and not offer.report.stale}
        unwritten = set[Ref]()
        for name, labels, content in published(offer.report):
            leftover.discard(name)
            entries = {key: text for part in content.values() for key, text in part.items()}
            if name not in known or known[name].digest != digest(entries):
                put = functools.partial(self._put, name, labels, content, owner)
                if not await self._attempt(about := Ref("ConfigMap", name), put):
                    unwritten.add(about)
            # Rendering a large fleet must not hold up a decision, the probes or the Lease.
            await asyncio.sleep(0)
        if _REPORT not in unwritten:
            # Trouble may have withdrawn it meanwhile.
            if self._offer and self._offer.basis:
                self._freshness.published(basis)
        elif (failure := self._failures.get(_REPORT)) and failure.lasting:
            self._freshness.behind(f"{_REPORT}: {failure.message}")
        for name in sorted(leftover & reflector.versions.keys()):
            version = reflector.versions.get(name, "")
            delete = functools.partial(self._writer.delete_configmap, name, version)
            if not await self._attempt(about := Ref("ConfigMap", name), delete):
                unwritten.add(about)
        return self._forget_failures_but("ConfigMap", unwritten)

    def _forget_failures_but(self, kind: str, unwritten: set[Ref]) -> bool:
        """Whether every object of the kind is as it should be."""
        for about in [each for each in self._failures.keys() - unwritten if each.kind == kind]:
            del self._failures[about]
        return not unwritten

    async def _put_status(self, policy: Policy, version: str, status: PolicyStatus) -> None:
        patch = msgspec.to_builtins(status)
        if status.admission == policy.status.admission:
            # It is by far the largest part, and seldom changes.
            patch.pop("admission", None)
        raw = await self._writer.status(policy.ref.name, version, patch)
        self._watches[kinds.POLICY].assume(raw)

    async def _statuses(self, report: Report) -> bool:
        reflector, policies = self._watches[kinds.POLICY], self._watches.inventory.policies
        _, duplicates = in_force(policies.values())
        ignored = {problem.about.name: problem for problem in duplicates}
        unwritten = set[Ref]()
        for name, policy in list(policies.items()):
            if name in ignored:
                status = duplicate_status(policy, ignored[name], time.time())
            else:
                status = policy_status(policy, report, time.time())
            if status != policy.status and (version := reflector.versions.get(name)):
                put = functools.partial(self._put_status, policy, version, status)
                if not await self._attempt(about := Ref("The status of", str(policy.ref)), put):
                    unwritten.add(about)
        return self._forget_failures_but("The status of", unwritten)

    async def _post_events(self, policy: Ref | None) -> bool:
        for _ in range(min(len(self._events), EVENTS_AT_ONCE)):
            notice, stamp = self._events[0]
            about = notice.about if notice.about and notice.about.kind == "Secret" else policy
            try:
                if about:
                    notice = msgspec.structs.replace(notice, message=printable(notice.message))
                    # A fixed name makes a retry harmless.
                    await self._writer.event(notice, about, stamp / 1e9, f"ballast.{stamp:x}")
                    self._events_refused = False
            except ApiError as error:
                if error.transient:
                    # Events often have an etcd of their own, which can fail alone.
                    log.debug("Events wait: %s", error)
                    return False
                if error.refusal and not self._events_refused:
                    self._events_refused = True
                    log.warning("Cannot write Events: %s. %s", error, remedy(error))
            except Exception:
                log.exception("An Event with the reason %s is lost", notice.reason)
            self._events.popleft()
        return True

    async def _unless_bug(self, work: Awaitable[bool]) -> bool:
        """What cannot be rendered is given up, and the loop offers the reason in its place."""
        try:
            return await work
        except ApiError:
            raise
        except Exception as error:
            self._freshness.behind(f"Rendering it failed with {type(error).__name__}.")
            log.exception("The report cannot be rendered")
            return True

    async def _publish(self) -> bool:
        policy, _ = in_force(self._watches.inventory.policies.values())
        posted = await self._post_events(policy.ref if policy else None)
        offer, done = self._offer, True
        if offer and policy:
            # Status goes last, so whoever waits for a condition finds ConfigMaps that agree.
            if offer.basis and self._watches[kinds.CONFIGMAP].listed:
                done = await self._unless_bug(self._configmaps(offer, offer.basis, policy.ref))
            elif offer.basis:
                self._freshness.behind(offer.report.conditions[0].message)
            done &= await self._unless_bug(self._statuses(offer.report))
            self._note_problems()
        elif offer:
            # A report needs a policy as its owner.
            self._freshness.behind(offer.report.conditions[0].message)
        if done and self._offer is offer:
            self._offer = None
        return done and posted

    async def flush(self) -> None:
        """One last try, before a clean stop."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(RETRY_SECONDS):
                await self._publish()

    def _pause(self) -> float:
        due = min(each.retry_at for each in self._failures.values()) - time.monotonic()
        return RETRY_SECONDS if self._events else max(RETRY_SECONDS, due)

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            try:
                done = await self._publish()
            except ApiError as error:
                log.debug("Publishing waits: %s", error)
                await asyncio.sleep(RETRY_SECONDS)
                done = True
            if not done and self._failures:
                # Those objects wait for their own time, and a new report need not.
                await sleep_unless(self._work, self._pause())
            elif not done:
                await asyncio.sleep(RETRY_SECONDS)
            if self._offer or self._events:
                self._work.set()
