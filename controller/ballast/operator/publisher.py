"""Publishes the newest report as ConfigMaps and the policy's status, with Events and the history.

It runs beside the loop, so that no move waits for it. Each round renders the newest report and
writes only the objects that differ from it. A report that a newer one replaces before its round is
never published. After a round the publisher rests in proportion to the time that it took, which
leaves most of the CPU and the API server to the decisions, however fast they follow one another.

No failure here stops a move. An object that cannot be written, or an exception while rendering,
becomes one of `Publisher.problems`, which the next decision reports, and is tried again.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ballast.discovery import inventory as kinds
from ballast.discovery.configmaps import ABSENT, ConfigMap, digest
from ballast.discovery.inventory import in_force
from ballast.kube.api import ApiError, Status
from ballast.kube.crd_check import CrdCheck
from ballast.kube.tasks import sleep_unless
from ballast.kube.watches import Watches
from ballast.kube.writes import NotAllowed, Writer
from ballast.model import names
from ballast.model.decision import Notice
from ballast.model.history import History
from ballast.model.messages import some
from ballast.model.objects import Policy, Ref
from ballast.model.problems import Cause, Problem
from ballast.model.report import Report
from ballast.model.status import PolicyStatus
from ballast.model.stored import HISTORY, STATE
from ballast.operator import troubles
from ballast.operator.applier import back_off
from ballast.operator.freshness import Freshness, ReportSource
from ballast.views.configmaps import Content, published
from ballast.views.status import duplicate_status, policy_status
from ballast.views.text import printable

log = logging.getLogger(__name__)

# The rest after a round is this many times as long as the round, up to a limit.
_REST_FACTOR = 4
LONGEST_REST_SECONDS = 3
_RETRY_SECONDS = 2
_MAX_QUEUED_EVENTS = 10_000
# Events take turns with reports, so that a flood of them does not hold the status back.
_EVENTS_PER_ROUND = 50
_REPORT = Ref("ConfigMap", names.REPORT_CONFIGMAP)


class _Offer(Struct, frozen=True):
    report: Report
    source: ReportSource | None


class _Failure(Struct, frozen=True):
    """The failed attempts in a row to write one object."""

    code: int
    message: str
    attempts: int
    retry_at: float
    # False after a single transient error, which is not worth reporting.
    lasting: bool


class Publisher:
    """`on_change` is called when something that a decision reads has changed here."""

    def __init__(
        self,
        watches: Watches,
        writer: Writer,
        freshness: Freshness,
        crd: CrdCheck,
        on_change: Callable[[], None],
    ) -> None:
        self._watches = watches
        self._writer = writer
        self._freshness = freshness
        self._crd = crd
        self._on_change = on_change
        self._work = asyncio.Event()
        # The newest report, until all of it is published.
        self._offer: _Offer | None = None
        # The objects that the present round has failed to bring up to date.
        self._unwritten = set[Ref]()
        self._failures: dict[Ref, _Failure] = {}
        self._bug: Problem | None = None
        self.problems: tuple[Problem, ...] = ()
        # Each notice with its time in nanoseconds.
        self._events: deque[tuple[Notice, int]] = deque(maxlen=_MAX_QUEUED_EVENTS)
        self._events_refused = False

    def offer(self, report: Report, source: ReportSource | None) -> None:
        """Have the report published. Without a source, only the policy's status is written."""
        self._offer = _Offer(report, source)
        self._work.set()

    def announce(self, notice: Notice) -> None:
        """Have the notice posted as an Event."""
        self._events.append((notice, time.time_ns()))
        self._work.set()

    def withdraw(self) -> None:
        """Drop the report that waits to be published."""
        self._offer = None

    def step_down(self) -> None:
        """Drop the report and all failures, since this replica does not lead."""
        self.withdraw()
        self._failures.clear()
        self._bug = None
        self.problems = ()
        self._freshness.step_down()

    # Rounds

    async def run(self) -> None:
        """Publish until cancelled."""
        while True:
            await sleep_unless(self._work, self._seconds_to_retry())
            self._work.clear()
            started = time.monotonic()
            try:
                await self._round()
                rest = min(LONGEST_REST_SECONDS, _REST_FACTOR * (time.monotonic() - started))
            except ApiError as error:
                log.debug("Publishing waits: %s", error)
                self._work.set()
                rest = _RETRY_SECONDS
            await asyncio.sleep(rest)

    async def flush(self) -> None:
        """Make one last round, before a clean stop."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RETRY_SECONDS):
                await self._round()

    def _seconds_to_retry(self) -> float:
        """Return how long what the last round left undone waits, unless new work comes first."""
        if self._events:
            return _RETRY_SECONDS
        if self._offer is None:
            return math.inf
        due = min((each.retry_at for each in self._failures.values()), default=0)
        return max(_RETRY_SECONDS, due - time.monotonic())

    async def _round(self) -> None:
        """Post some Events and publish the offer. Raise an ApiError if no write can work now."""
        policy, _ = in_force(self._watches.inventory.policies.values())
        await self._post_events(policy.ref if policy else None)
        if (offer := self._offer) is None:
            return
        self._unwritten.clear()
        if policy:
            # The status goes last, so whoever waits for a condition finds ConfigMaps that agree.
            bug = await _bug_in(self._publish_configmaps(offer, policy.ref))
            if status_bug := await _bug_in(self._publish_statuses(offer.report)):
                # The status of a report without shards has no figures, and may still tell of it.
                await _bug_in(self._publish_statuses(replace(offer.report, shards=())))
            self._note_bug(bug or status_bug)
            self._note_problems()
        else:
            # The ConfigMaps need a policy as their owner.
            self._freshness.behind(offer.report.conditions[0].message)
        if self._offer is offer and not self._unwritten and not self._bug:
            self._offer = None

    # ConfigMaps and statuses

    async def _publish_configmaps(self, offer: _Offer, owner: Ref) -> None:
        """Write the ConfigMaps that differ from the report, and delete those of former shards."""
        reflector = self._watches[kinds.CONFIGMAP]
        if offer.source is None:
            return
        if not reflector.listed:
            self._freshness.behind(offer.report.conditions[0].message)
            return
        known = self._watches.inventory.configmaps
        await self._copy_history(known)
        # A stale report has no shards. It only tells `ballast status` why, so theirs must stay.
        leftover = {name for name, each in known.items() if each.digest and not offer.report.stale}
        for name, labels, content in published(offer.report):
            leftover.discard(name)
            entries = {key: text for part in content.values() for key, text in part.items()}
            if name not in known or known[name].digest != digest(entries):
                put = partial(self._put_configmap, name, labels, content, owner)
                await self._attempt(Ref("ConfigMap", name), put)
            # Rendering a large fleet must not hold up a decision, the probes or the Lease.
            await asyncio.sleep(0)

        if _REPORT not in self._unwritten:
            # The loop may have come to a standstill meanwhile, and withdrawn the offer.
            if self._offer and self._offer.source and not self._bug:
                self._freshness.published(offer.source)
        elif (failure := self._failures.get(_REPORT)) and failure.lasting:
            self._freshness.behind(f"{_REPORT}: {failure.message}")

        for name in sorted(leftover):
            if version := reflector.versions.get(name):
                delete = partial(self._writer.delete_configmap, name, version)
                await self._attempt(Ref("ConfigMap", name), delete)

    async def _copy_history(self, known: Mapping[str, ConfigMap]) -> None:
        """Add the saved state's entries to the history. One that cannot be read is left alone."""
        state = known.get(STATE.configmap, ABSENT).state
        stored = known.get(HISTORY.configmap, ABSENT)
        history, entries = stored.history or History(), state.entries if state else ()
        if entries and entries[-1].serial > history.serial and not stored.defect:
            content = HISTORY.encode(history.plus(entries))
            # It has no owner, so that it outlives an uninstall.
            put = partial(self._put_configmap, HISTORY.configmap, {}, content, None)
            await self._attempt(Ref("ConfigMap", HISTORY.configmap), put)

    async def _put_configmap(
        self, name: str, labels: dict[str, str], content: Content, owner: Ref | None
    ) -> None:
        reflector = self._watches[kinds.CONFIGMAP]
        version = reflector.versions.get(name)
        reflector.assume(await self._writer.configmap(name, version, content, labels, owner))

    async def _publish_statuses(self, report: Report) -> None:
        """Write the status of the policy in force, and tell any other that it is ignored."""
        policies = self._watches.inventory.policies
        _, duplicates = in_force(policies.values())
        ignored = {problem.about.name: problem for problem in duplicates}
        for name, policy in list(policies.items()):
            if name in ignored:
                status = duplicate_status(policy, ignored[name], time.time())
            else:
                status = policy_status(policy, report, time.time())
            version = self._watches[kinds.POLICY].versions.get(name)
            if version and status != policy.status:
                put = partial(self._put_status, policy, version, status)
                await self._attempt(Ref("The status of", str(policy.ref)), put)

    async def _put_status(self, policy: Policy, version: str, status: PolicyStatus) -> None:
        """Write the status, unless the CRD has just been replaced by one that would prune it."""
        if self._crd.problems:
            return
        if (await self._writer.read_afresh(kinds.POLICY, policy.ref.name))[1].spec != policy.spec:
            self._crd.doubt()
            raise ApiError(Status(409, "Conflict", "it has changed"))
        patch = msgspec.to_builtins(status)
        same_admission = status.admission == policy.status.admission
        if same_admission:
            # It is by far the largest part of the status, and seldom changes.
            patch.pop("admission", None)
        raw = await self._writer.status(policy.ref.name, version, patch)
        self._watches[kinds.POLICY].assume(raw)
        if not same_admission:
            # A resize waits until admission no longer offers the departing shards.
            self._on_change()

    # Failures

    async def _attempt(self, about: Ref, write: Callable[[], Awaitable[None]]) -> None:
        """Write one object, unless it is backing off. Only a failure that affects all is raised."""
        self._unwritten.add(about)
        before = self._failures.get(about)
        if before and time.monotonic() < before.retry_at:
            return
        try:
            await write()
            self._unwritten.remove(about)
        except ApiError as error:
            if isinstance(error, NotAllowed) or error.code in (401, 429):
                raise
            if error.code in (404, 409):
                # The object has changed, and the watch is about to bring that change.
                return
            advice = troubles.remedy(error)
            message = f"it cannot be written ({error}), so it is out of date. {advice}"
            if before and before.code == error.code:
                # The wording can change with each try, as a quota's figures do. That is no news.
                message = before.message
            attempts = before.attempts + 1 if before else 1
            retry_at = time.monotonic() + back_off(attempts)
            lasting = attempts > 1 or not error.transient
            self._failures[about] = _Failure(error.code, message, attempts, retry_at, lasting)

    def _note_bug(self, error: Exception | None) -> None:
        """Take note of a round's exception, or of none. Only the first in a row is logged."""
        if error is None:
            self._bug = None
            return
        if self._bug is None:
            namespace = self._watches.inventory.namespace
            self._bug = troubles.of_bug(error, namespace, "its report is out of date")
            log.error("%s", self._bug, exc_info=error, extra={"reason": self._bug.reason})
        self._freshness.behind(str(self._bug))

    def _note_problems(self) -> None:
        """Bring `problems` up to date, with one for all objects of a kind that get one answer."""
        self._failures = {k: each for k, each in self._failures.items() if k in self._unwritten}
        by_answer: dict[tuple[str, int], list[Ref]] = {}
        for about, failure in self._failures.items():
            if failure.lasting:
                by_answer.setdefault((about.kind, failure.code), []).append(about)
        problems = [self._bug] if self._bug else []
        for first, *others in by_answer.values():
            also = f" The same goes for {some([each.name for each in others])}." if others else ""
            message = self._failures[first].message + also
            problems.append(Problem(Cause.PUBLISH_REFUSED, first, message))
        if self.problems != tuple(problems):
            self.problems = tuple(problems)
            self._on_change()

    # Events

    async def _post_events(self, policy: Ref | None) -> None:
        """Post the oldest Events, each on its Secret or else on the policy.

        After a transient error the Event stays queued. After any other it is dropped.
        """
        for _ in range(min(len(self._events), _EVENTS_PER_ROUND)):
            notice, stamp = self._events[0]
            about = notice.about if notice.about and notice.about.kind == "Secret" else policy
            try:
                if about:
                    notice = replace(notice, message=printable(notice.message))
                    # A fixed name makes a retry harmless.
                    await self._writer.event(notice, about, stamp / 1e9, f"ballast.{stamp:x}")
                    self._events_refused = False
            except ApiError as error:
                if error.transient:
                    # Events often have an etcd of their own, so the report may still get through.
                    log.debug("Events wait: %s", error)
                    return
                if error.refusal and not self._events_refused:
                    self._events_refused = True
                    log.warning("Cannot write Events: %s. %s", error, troubles.remedy(error))
            except Exception:
                log.exception("An Event with the reason %s is lost", notice.reason)
            self._events.popleft()
        if self._events:
            self._work.set()


async def _bug_in(work: Awaitable[None]) -> Exception | None:
    """Await `work`, and return what it raised, if anything. An ApiError is no bug, and goes on."""
    try:
        await work
    except ApiError:
        raise
    except Exception as error:
        return error
    return None
