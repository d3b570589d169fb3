"""Carries out a decision, and keeps the answers that the next decision must know."""

import time
from collections import Counter, deque
from collections.abc import Awaitable, Mapping

from ballast.discovery import inventory as kinds
from ballast.discovery.configmaps import content_of
from ballast.kube.api import ApiError
from ballast.kube.watches import Watches
from ballast.kube.writes import ADMISSION, NotAllowed, Writer
from ballast.model.decision import Choice, Decision, Scale, Write
from ballast.model.objects import Ref
from ballast.model.problems import Cause, Problem
from ballast.model.sharing import ApplicationMove
from ballast.model.snapshot import HANDOFFS, RESIZE, Refusal
from ballast.model.stored import STATE
from ballast.operator.metrics import Metrics

FIRST_RETRY_SECONDS = 1
MAX_RETRY_SECONDS = 60
# A nudge that fails this often with a passing error counts as refused.
NUDGE_TRIES = 3
# On a slow API server the rest of a batch is decided again, in case it is no longer wanted.
BATCH_SECONDS = 2
GUARDED = (kinds.SECRET, kinds.CONFIGMAP, kinds.STATEFULSET, kinds.ARGO_RESOURCE)

# Each object's resourceVersion, by kind and name.
Versions = Mapping[kinds.Kind, Mapping[str, str]]


def back_off(attempts: int) -> float:
    return min(MAX_RETRY_SECONDS, FIRST_RETRY_SECONDS * 2.0 ** min(attempts - 1, 10))


class Applier:
    def __init__(self, watches: Watches, writer: Writer, metrics: Metrics) -> None:
        self._watches, self._writer, self._metrics = watches, writer, metrics
        self.refusals: dict[str, Refusal] = {}
        self.written: dict[str, float] = {}
        # The state already calls these nudged, so no later decision asks for them again.
        self._nudges: deque[str] = deque()
        # The last one that was refused. It is tried again, to see when the cause has gone.
        self.nudge_problem: Problem | None = None
        self.nudge_again_at = 0.0
        self._nudge_refusals = 0
        self._nudge_failures = Counter[str]()

    def versions(self) -> Versions:
        """Taken with the snapshot, so that a write is refused if its object has changed."""
        return {
            kind: dict(self._watches[kind].versions) for kind in GUARDED if kind in self._watches
        }

    async def save(self, choice: Choice, versions: Versions) -> None:
        """The state goes first. Its precondition also stops a leader whose view is out of date."""
        if choice.state is not None:
            configmaps, content = self._watches[kinds.CONFIGMAP], content_of(choice.state)
            version = versions[kinds.CONFIGMAP].get(STATE.configmap)
            configmaps.assume(await self._writer.configmap(STATE.configmap, version, content))
        self.written = {}
        self._nudges.extend(choice.nudges)

    def forget_refusals(self, decision: Decision, decided_at: float) -> None:
        """Those of writes that are no longer wanted."""
        wanting = {c.server for c in decision.report.clusters if c.waiting}
        wanting.update((RESIZE, *(write.server for write in decision.writes)))
        if decision.application_moves or any(
            c.waiting and c.parts for c in decision.report.clusters
        ):
            wanting.update(key for key in self.refusals if key.startswith(HANDOFFS))
        # A decision that is out of date at once paces nothing, so nobody waits in it.
        if decision.wake_at > decided_at and not decision.scale:
            self.refusals = {key: each for key, each in self.refusals.items() if key in wanting}

    async def _resize(self, scale: Scale, versions: Versions) -> None:
        scaled = scale.controller.resource or scale.controller.workload
        kind = kinds.ARGO_RESOURCE if scale.controller.resource else kinds.STATEFULSET
        raw = await self._writer.scale(scale, versions[kind][scaled.ref.name])
        self._watches[kind].assume(raw)

    async def _set_shard(self, write: Write, versions: Versions) -> None:
        for secret in write.secrets:
            raw = await self._writer.shard(secret, versions[kinds.SECRET][secret], write.shard)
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
            retry_at = time.time() + max(back_off(attempts), error.retry_after)
            self.refusals[key] = Refusal(str(error), retry_at, not error.transient, attempts)
            self._metrics.write_errors.inc()
            if error.transient:
                raise
        else:
            self.refusals.pop(key, None)
            self.written[key] = decided_at
        return True

    async def _move_application(self, handoff: ApplicationMove, decided_at: float) -> bool:
        """A missing right stops every Application, and any other refusal only its own."""

        async def patch() -> None:
            self._watches[kinds.APPLICATION].assume(await self._writer.move_application(handoff))

        key = HANDOFFS + handoff.application
        if earlier := self.refusals.pop(HANDOFFS, None):
            self.refusals[key] = earlier
        current = await self._attempt(key, decided_at, patch())
        answer = self.refusals[key].message if key in self.refusals else ""
        if answer.startswith("403") and not ADMISSION.search(answer):
            self.refusals[HANDOFFS] = self.refusals.pop(key)
        return current

    async def write(
        self, choice: Choice, versions: Versions, decided_at: float, intended_at: float
    ) -> bool:
        """Whether every write was made against the newest version of its object."""
        current, ends_at = True, time.monotonic() + BATCH_SECONDS
        for write in choice.writes:
            current &= await self._attempt(
                write.server, intended_at, self._set_shard(write, versions)
            )
            if time.monotonic() > ends_at:
                break
        for handoff in choice.application_moves:
            current &= await self._move_application(handoff, decided_at)
            if HANDOFFS in self.refusals:
                break
        if scale := choice.scale:
            current &= await self._attempt(RESIZE, decided_at, self._resize(scale, versions))
        return current

    async def nudge(self, allowed: bool) -> None:
        """One that meets a transient error goes to the back of the queue."""
        if not allowed:
            self.nudge_problem, self._nudge_refusals = None, 0
        elif self.nudge_problem and not self._nudges and time.monotonic() >= self.nudge_again_at:
            self._nudges.append(self.nudge_problem.about.name)
        while allowed and self._nudges:
            application = self._nudges.popleft()
            try:
                await self._writer.nudge(application)
            except ApiError as error:
                self._nudge_failures[application] += not isinstance(error, NotAllowed)
                if error.transient and self._nudge_failures[application] < NUDGE_TRIES:
                    self._nudges.append(application)
                    raise
                if error.refusal or error.transient:
                    self._nudge_refused(application, error)
                    continue
            if self.nudge_problem and self.nudge_problem.about.name == application:
                self.nudge_problem, self._nudge_refusals = None, 0
        self._nudges.clear()
        if not self.nudge_problem:
            self._nudge_failures.clear()

    def _nudge_refused(self, application: str, error: ApiError) -> None:
        message = (
            f"it cannot be nudged ({error}), so handovers wait for Argo CD's timer. Check any "
            "admission policy, and Ballast's right to patch Applications: the chart grants it "
            "with policy.spec.moves.nudge=true."
        )
        self.nudge_problem = Problem(Cause.NUDGE_REFUSED, Ref("Application", application), message)
        self._nudge_refusals += 1
        self.nudge_again_at = time.monotonic() + back_off(self._nudge_refusals)
