"""Carries out a decision, and keeps the answers that the next decision must know."""

import logging
import time
from collections import deque
from collections.abc import Awaitable

from ballast.discovery import inventory as kinds
from ballast.kube.api import ApiError
from ballast.kube.reflector import Reflector
from ballast.kube.watches import Watches
from ballast.kube.writes import NotAllowed, Writer
from ballast.model.decision import Decision, Write
from ballast.model.snapshot import RESIZE, Refusal
from ballast.serve.metrics import Metrics
from ballast.storage.formats import STATE

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 1
MAX_RETRY_SECONDS = 60
# On a slow API server the rest of a batch is decided again, in case it is no longer wanted.
BATCH_SECONDS = 2


class Applier:
    def __init__(self, watches: Watches, writer: Writer, metrics: Metrics) -> None:
        self._watches, self._writer, self._metrics = watches, writer, metrics
        self.refusals: dict[str, Refusal] = {}
        self.written: dict[str, float] = {}
        self._versions: dict[str, str] = {}
        # The state already calls these nudged, so no later decision asks for them again.
        self._nudges: deque[str] = deque()

    async def save(self, decision: Decision) -> None:
        """The state goes first. Its precondition also stops a leader whose view is out of date."""
        secrets, scale = self._watches[kinds.SECRET].versions, decision.scale
        # Taken before any await, so that they are the versions that the decision saw.
        self._versions = {s: secrets[s] for write in decision.writes for s in write.secrets}
        if scale:
            scaled = scale.controller.resource or scale.controller.workload
            self._versions[RESIZE] = self._scaled(decision).versions[scaled.ref.name]
        if decision.state is not None:
            configmaps = self._watches[kinds.CONFIGMAP]
            version, content = (
                configmaps.versions.get(STATE.configmap),
                STATE.encode(decision.state),
            )
            configmaps.assume(await self._writer.configmap(STATE.configmap, version, content))
        self.written = {}
        self._nudges.extend(decision.nudges)
        wanting = {c.server for c in decision.report.clusters if c.waiting}
        wanting.update((RESIZE, *(write.server for write in decision.writes)))
        # A decision that is out of date at once paces nothing, so nobody waits in it.
        if decision.wake_at > time.time() and not scale:
            self.refusals = {key: each for key, each in self.refusals.items() if key in wanting}

    def _scaled(self, decision: Decision) -> Reflector:
        by_operator = decision.scale and decision.scale.controller.resource
        return self._watches[kinds.ARGO_RESOURCE if by_operator else kinds.STATEFULSET]

    async def _set_shard(self, write: Write) -> None:
        for secret in write.secrets:
            raw = await self._writer.shard(secret, self._versions[secret], write.shard)
            self._watches[kinds.SECRET].assume(raw)

    async def _attempt(self, key: str, decided_at: float, write: Awaitable[None]) -> bool:
        """False if the object had changed, so that the watch has yet to catch up."""
        try:
            await write
        except ApiError as error:
            if error.code in (404, 409):
                return False
            if isinstance(error, NotAllowed):
                raise
            attempts = self.refusals[key].attempts + 1 if key in self.refusals else 1
            wait = min(MAX_RETRY_SECONDS, FIRST_RETRY_SECONDS * 2 ** min(attempts - 1, 10))
            retry_at = time.time() + max(wait, error.retry_after)
            self.refusals[key] = Refusal(str(error), retry_at, not error.transient, attempts)
            self._metrics.write_errors.inc()
            if error.transient:
                raise
        else:
            self.refusals.pop(key, None)
            self.written[key] = decided_at
        return True

    async def write(self, decision: Decision, decided_at: float) -> bool:
        """Whether every write was made against the newest version of its object."""
        current, ends_at = True, time.monotonic() + BATCH_SECONDS
        for write in decision.writes:
            current &= await self._attempt(write.server, decided_at, self._set_shard(write))
            if time.monotonic() > ends_at:
                break
        if scale := decision.scale:

            async def resize() -> None:
                raw = await self._writer.scale(scale, self._versions[RESIZE])
                self._scaled(decision).assume(raw)

            current &= await self._attempt(RESIZE, decided_at, resize())
        return current

    async def nudge(self, allowed: bool) -> None:
        """One that meets a transient error goes to the back of the queue."""
        while allowed and self._nudges:
            application = self._nudges.popleft()
            try:
                await self._writer.nudge(application)
            except ApiError as error:
                if error.transient:
                    self._nudges.append(application)
                    raise
                log.warning(
                    "Cannot nudge Application %s: %s. Check Ballast's right to patch it.",
                    application,
                    error,
                )
        self._nudges.clear()
