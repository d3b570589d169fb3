"""Carries out a decision, and keeps the API server's answers for the next one."""

import math
import time
from collections import Counter, deque
from collections.abc import Awaitable, Mapping

from msgspec.structs import replace

from ballast.discovery import inventory as kinds
from ballast.discovery.configmaps import state_content
from ballast.kube.api import ApiError
from ballast.kube.watches import Watches
from ballast.kube.writes import ADMISSION, NotAllowed, Writer
from ballast.model.decision import Decision, Scale, Write
from ballast.model.objects import Ref
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.sharing import ApplicationMove
from ballast.model.snapshot import Refusal, Snapshot
from ballast.model.stored import STATE
from ballast.operator.metrics import Metrics

_FIRST_RETRY_SECONDS = 1
_MAX_RETRY_SECONDS = 60
# A nudge that fails this often with a transient error counts as refused.
_NUDGE_TRIES = 3
# On a slow API server the rest of a batch is decided again, in case it is no longer wanted.
_BATCH_SECONDS = 2
_NUDGING_SECONDS = 0.5
# The kinds whose writes are made on the condition that the object is as the snapshot had it.
_GUARDED = (kinds.SECRET, kinds.CONFIGMAP, kinds.STATEFULSET, kinds.ARGO_RESOURCE)
# There is only one shard count, so the refusal of any resize is kept under this key.
_RESIZE = "resize"

# Each object's resourceVersion, by kind and name.
Versions = Mapping[kinds.Kind, Mapping[str, str]]


def back_off(attempts: int) -> float:
    """Return the seconds to wait after so many failures in a row."""
    return min(_MAX_RETRY_SECONDS, _FIRST_RETRY_SECONDS * 2.0 ** min(attempts - 1, 10))


def _lacks_right(answer: str) -> bool:
    """Return whether a refusal is for want of a right, and so holds for a whole namespace."""
    return answer.startswith("403") and not ADMISSION.search(answer)


class Applier:
    """Sends a decision's writes. The answer to each goes into the inventory at once."""

    def __init__(self, watches: Watches, writer: Writer, metrics: Metrics) -> None:
        self._watches = watches
        self._writer = writer
        self._metrics = metrics
        # `with_answers` copies these six into the Snapshot, whose fields describe them.
        self._refusals: dict[str, Refusal] = {}
        self._written: dict[str, float] = {}
        self._resize_refusals: dict[str, Refusal] = {}
        self._resized_at: float | None = None
        self._application_refusals: dict[str, Refusal] = {}
        self._applications_forbidden: Refusal | None = None
        self._met_conflict = False
        # The Applications that wait for a nudge. They are kept here, since the state already counts
        # them as nudged, and a later decision would ask for them only once more.
        self._nudges: deque[str] = deque()
        # The last nudge that was refused. It is tried again, to see when the cause has gone.
        self._nudge_problem: Problem | None = None
        self._nudge_again_at = 0.0
        self._nudge_refusals = 0
        self._nudge_failures = Counter[str]()

    @property
    def problems(self) -> tuple[Problem, ...]:
        """The problems that only the applier knows of, for the next decision to report."""
        return (self._nudge_problem,) if self._nudge_problem else ()

    def with_answers(self, snapshot: Snapshot) -> Snapshot:
        """Return the snapshot with what became of the last writes."""
        return replace(
            snapshot,
            refusals=dict(self._refusals),
            written=dict(self._written),
            resize_refusal=self._resize_refusals.get(_RESIZE),
            resized_at=self._resized_at,
            application_refusals=dict(self._application_refusals),
            applications_forbidden=self._applications_forbidden,
        )

    def versions(self) -> Versions:
        """Return the objects' present versions. Take them together with the snapshot."""
        return {
            kind: dict(self._watches[kind].versions) for kind in _GUARDED if kind in self._watches
        }

    async def save(self, decision: Decision, versions: Versions) -> None:
        """Save the decision's state, which must come before any of its writes.

        The save fails if the stored state has changed, which stops a leader whose view is old.
        """
        if decision.state is not None:
            version = versions[kinds.CONFIGMAP].get(STATE.configmap)
            content = state_content(decision.state)
            raw = await self._writer.configmap(STATE.configmap, version, content)
            self._watches[kinds.CONFIGMAP].assume(raw)
        self._written = {}
        self._resized_at = None
        if decision.nudges:
            self._nudges = deque(dict.fromkeys([*self._nudges, *decision.nudges]))

    async def write(self, decision: Decision, versions: Versions, decided_at: float) -> bool:
        """Send the decision's patches in order. Return False if an object had changed meanwhile.

        A refusal of one is noted, and the others go on. An error that may pass ends them all.
        """
        self._forget_unwanted_refusals(decision, decided_at)
        self._met_conflict = False
        ends_at = time.monotonic() + _BATCH_SECONDS
        for write in decision.writes:
            assert decision.state, "a write comes with the state that holds its intent"
            intent = decision.state.clusters[write.server].intent
            if await self._attempt(self._refusals, write.server, self._set_shard(write, versions)):
                self._written[write.server] = intent.at if intent else decided_at
            if time.monotonic() > ends_at:
                break
        for move in decision.application_moves:
            await self._move_application(move)
            if self._applications_forbidden:
                break
        if decision.scale:
            await self._resize(decision.scale, versions, decided_at)
        return not self._met_conflict

    def _forget_unwanted_refusals(self, decision: Decision, decided_at: float) -> None:
        """Drop the refusals of writes that the decision neither makes nor waits to make."""
        # A decision that is out of date at once does not list all that waits.
        if decision.wake_at <= decided_at or decision.scale:
            return
        waiting = [cluster for cluster in decision.report.clusters if cluster.waiting]
        wanted = {each.server for each in waiting} | {write.server for write in decision.writes}
        self._refusals = {s: refusal for s, refusal in self._refusals.items() if s in wanted}
        if not decision.application_moves and not any(cluster.parts for cluster in waiting):
            self._application_refusals = {}
            self._applications_forbidden = None

    async def _attempt(
        self, refusals: dict[str, Refusal], key: str, write: Awaitable[None]
    ) -> bool:
        """Return whether the write went through, and keep any refusal in `refusals` under `key`."""
        try:
            await write
        except ApiError as error:
            if error.code in (404, 409):
                # The object has changed, and the watch is about to bring that change.
                self._met_conflict = True
                return False
            if isinstance(error, NotAllowed):
                raise
            attempts = refusals[key].attempts + 1 if key in refusals else 1
            retry_at = time.time() + max(back_off(attempts), error.retry_after)
            refusals[key] = Refusal(str(error), retry_at, not error.transient, attempts)
            self._metrics.write_errors.inc()
            if error.transient:
                raise
            return False
        refusals.pop(key, None)
        return True

    async def _set_shard(self, write: Write, versions: Versions) -> None:
        for secret in write.secrets:
            raw = await self._writer.shard(secret, versions[kinds.SECRET][secret], write.shard)
            self._watches[kinds.SECRET].assume(raw)

    async def _move_application(self, move: ApplicationMove) -> None:
        """Move one Application. A missing right stops them all, and another refusal only this."""

        async def patch() -> None:
            self._watches[kinds.APPLICATION].assume(await self._writer.move_application(move))

        refusals = self._application_refusals
        key = move.application
        if self._applications_forbidden:
            # This attempt goes on from the back-off that all Applications have shared.
            refusals[key] = self._applications_forbidden
            self._applications_forbidden = None
        await self._attempt(refusals, key, patch())
        if key in refusals and _lacks_right(refusals[key].message):
            self._applications_forbidden = refusals.pop(key)

    async def _resize(self, scale: Scale, versions: Versions, decided_at: float) -> None:
        """Patch the shard count, in the ArgoCD resource if there is one."""
        name = (scale.controller.resource or scale.controller.workload).ref.name
        kind = kinds.ARGO_RESOURCE if scale.controller.resource else kinds.STATEFULSET

        async def patch() -> None:
            self._watches[kind].assume(await self._writer.scale(scale, versions[kind][name]))

        if await self._attempt(self._resize_refusals, _RESIZE, patch()):
            self._resized_at = decided_at

    async def nudge(self, spec: PolicySpec) -> float:
        """Ask Argo CD to refresh the queued Applications, if the policy allows that.

        Return the seconds after which the loop should decide again on account of the nudges.
        """
        before = self._nudge_problem
        if not (spec.writes and spec.moves.nudge):
            self._nudges.clear()
            self._nudge_problem = None
        elif before and not self._nudges and time.monotonic() >= self._nudge_again_at:
            self._nudges.append(before.about.name)
        # A large cluster's nudges take turns with decisions, so that no new cluster waits for them.
        ends_at = time.monotonic() + _NUDGING_SECONDS
        while self._nudges and time.monotonic() < ends_at:
            await self._nudge(self._nudges.popleft())
        if not (self._nudges or self._nudge_problem):
            self._nudge_failures.clear()
        if self._nudges or self._nudge_problem != before:
            return 0
        return self._nudge_again_at - time.monotonic() if before else math.inf

    async def _nudge(self, application: str) -> None:
        """Send one nudge. After a conflict or a transient error, it goes to the back."""
        try:
            await self._writer.nudge(application)
        except ApiError as error:
            self._nudge_failures[application] += not isinstance(error, NotAllowed)
            again = error.transient or error.code == 409
            if again and self._nudge_failures[application] < _NUDGE_TRIES:
                self._nudges.append(application)
                if error.transient:
                    raise
                return
            if _lacks_right(str(error)):
                there = application.partition("/")[0] + "/"
                self._nudges = deque(key for key in self._nudges if not key.startswith(there))
            if error.refusal or error.transient:
                self._nudge_refused(application, error)
                return
        if self._nudge_problem and self._nudge_problem.about.name == application:
            self._nudge_problem = None

    def _nudge_refused(self, application: str, error: ApiError) -> None:
        message = (
            f"it cannot be nudged ({error}), so handovers wait for Argo CD's timer. Check any "
            "admission policy, and Ballast's right to patch Applications: the chart grants it "
            "unless policy.spec.moves.nudge is false."
        )
        self._nudge_refusals = self._nudge_refusals + 1 if self._nudge_problem else 1
        self._nudge_problem = Problem(Cause.NUDGE_REFUSED, Ref("Application", application), message)
        self._nudge_again_at = time.monotonic() + back_off(self._nudge_refusals)
