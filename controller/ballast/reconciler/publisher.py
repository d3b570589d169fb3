"""Writes the newest report and the Events, beside the loop so that no move waits for them."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Awaitable

import msgspec

from ballast.discovery import inventory as kinds
from ballast.discovery.configmaps import digest
from ballast.discovery.policies import in_force
from ballast.kube.api import ApiError
from ballast.kube.watches import Watches
from ballast.kube.writes import Writer
from ballast.model.decision import Notice
from ballast.model.objects import Ref
from ballast.model.report import Report
from ballast.views.configmaps import ListingMemo, published
from ballast.views.status import duplicate_status, policy_status
from ballast.views.text import printable

log = logging.getLogger(__name__)

RETRY_SECONDS = 2
MAX_QUEUED_EVENTS = 10_000
# Events take turns with reports, so that a flood of them does not hold status back.
EVENTS_AT_ONCE = 50


class Publisher:
    def __init__(self, watches: Watches, writer: Writer) -> None:
        self._watches, self._writer = watches, writer
        self._report: Report | None = None
        self._events: deque[tuple[Notice, int]] = deque(maxlen=MAX_QUEUED_EVENTS)
        self._listings = ListingMemo()
        self._work = asyncio.Event()
        self._complaints: set[str] = set()

    def offer(self, report: Report) -> None:
        self._report = report
        self._work.set()

    def announce(self, notice: Notice) -> None:
        self._events.append((notice, time.time_ns()))
        self._work.set()

    def withdraw(self) -> None:
        self._report = None

    async def _attempt(self, what: str, write: Awaitable[None]) -> bool:
        """One refused write does not keep the others from being tried."""
        try:
            await write
        except ApiError as error:
            if error.transient:
                raise
            if error.code not in (404, 409) and what not in self._complaints:
                self._complaints.add(what)
                log.warning("Cannot write %s: %s. Check Ballast's RBAC.", what, error)
            return False
        self._complaints.discard(what)
        return True

    async def _configmaps(self, report: Report, owner: Ref) -> None:
        reflector, known = self._watches[kinds.CONFIGMAP], self._watches.inventory.configmaps
        # A stale report has no shards. It tells `ballast status` why, and the rest stays.
        leftover = {name for name, each in known.items() if each.digest and not report.stale}
        for name, labels, content in published(report, self._listings):
            leftover.discard(name)
            entries = {key: text for part in content.values() for key, text in part.items()}
            if name not in known or known[name].digest != digest(entries):
                version = reflector.versions.get(name)
                reflector.assume(
                    await self._writer.configmap(name, version, content, labels, owner)
                )
            # Rendering a large fleet must not hold up probes or the Lease.
            await asyncio.sleep(0)
        for name in sorted(leftover & reflector.versions.keys()):
            await self._writer.delete_configmap(name, reflector.versions.get(name, ""))

    async def _statuses(self, report: Report) -> None:
        reflector, policies = self._watches[kinds.POLICY], self._watches.inventory.policies
        _, duplicates = in_force(policies.values())
        ignored = {problem.about.name: problem for problem in duplicates}
        for name, policy in list(policies.items()):
            if name in ignored:
                status = duplicate_status(policy, ignored[name], time.time())
            else:
                status = policy_status(policy, report, time.time())
            if status != policy.status and (version := reflector.versions.get(name)):
                body = msgspec.to_builtins(status)
                reflector.assume(await self._writer.status(name, version, body))

    async def _post_events(self, policy: Ref | None) -> None:
        for _ in range(min(len(self._events), EVENTS_AT_ONCE)):
            notice, stamp = self._events[0]
            about = notice.about if notice.about and notice.about.kind == "Secret" else policy
            if about:
                notice = msgspec.structs.replace(notice, message=printable(notice.message))
                # A fixed name makes a retry harmless.
                name = f"ballast.{stamp:x}"
                await self._attempt("Events", self._writer.event(notice, about, stamp / 1e9, name))
            self._events.popleft()

    async def _publish(self) -> bool:
        policy, _ = in_force(self._watches.inventory.policies.values())
        report, done, posted = self._report, True, True
        try:
            await self._post_events(policy.ref if policy else None)
        except ApiError as error:
            # Events often have an etcd of their own, which can fail alone.
            log.debug("Events wait: %s", error)
            posted = False
        if report and policy:
            # Status goes last, so whoever waits for a condition finds ConfigMaps that agree.
            if self._watches[kinds.CONFIGMAP].listed:
                done = await self._attempt("ConfigMaps", self._configmaps(report, policy.ref))
            done &= await self._attempt("the ShardPolicy's status", self._statuses(report))
        if done and self._report is report:
            self._report = None
        return done and posted

    async def flush(self) -> None:
        """One last try, before a clean stop."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(RETRY_SECONDS):
                await self._publish()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            try:
                done = await self._publish()
            except ApiError as error:
                log.debug("Publishing waits: %s", error)
                done = False
            if not done:
                await asyncio.sleep(RETRY_SECONDS)
            if self._report or self._events:
                self._work.set()
