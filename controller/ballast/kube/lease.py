"""Leader election by a Kubernetes Lease.

No replica trusts another's clock. A standby waits until it has seen the Lease stay unchanged for
the Lease's whole duration, by its own monotonic clock, and then writes its name there. Each write
names the version that was read, so only one contender succeeds. The leader may write to the cluster
for two thirds of the duration, counted from before it sent its last successful renewal. So it stops
well before a standby can start, even if it was frozen or cut off and never learns of its loss.

A replica whose Lease requests work while its watches fail cannot decide anything. It lets the
others take a free Lease first. After a whole duration it counts as blind, and a blind leader frees
the Lease.

The Lease's annotations tell the commands how current the stored report is.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct, field

from ballast.discovery.wire import Identity, at_any_depth
from ballast.kube.api import DEADLINE_SECONDS, Api, ApiError, resource_path
from ballast.kube.tasks import sleep_unless
from ballast.model import names

log = logging.getLogger(__name__)

# These times are multiples of the Lease's duration.
RENEW_EVERY = 1 / 5
_POLL_EVERY = 1 / 15
_REQUEST_WITHIN = 1 / 3
_LEAD_FOR = 2 / 3
# A replica whose watches fail leaves a free Lease to the others for this long.
_DEFER_FOR = 1 / 5
# A blind replica that gets the Lease all the same keeps it for this long, so that someone reports
# what is wrong.
_BLIND_KEEPS_FOR = 4

_RELEASE_SECONDS = 3

# The holder's annotations about ballast-report. The Lease is written anyway, so they cost no
# request. The first says when the report was last known to be current.
REPORT_AS_OF = f"{names.PREFIX}report-as-of"
# The resourceVersion of the ballast-state that the report had seen by then.
REPORT_STATE = f"{names.PREFIX}report-state"
# Why the report is not being kept current. It is empty while the report is.
REPORT_BEHIND = f"{names.PREFIX}report-behind"


class _LeaseSpec(Struct, rename="camel"):
    holder_identity: str | None = None
    lease_duration_seconds: int = 0
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int = 0


class _Metadata(Identity):
    annotations: dict[str, str] = {}


class LeaseRecord(Struct):
    """The Lease as the API server stores it."""

    metadata: _Metadata
    spec: _LeaseSpec = field(default_factory=_LeaseSpec)

    def running_holder(self, now: float) -> str | None:
        """Return the holder, unless it has not renewed the Lease for twice the duration.

        This compares wall clocks, so it is only for telling people. The election never uses it.
        """
        spec = self.spec
        renewed = datetime.fromisoformat(spec.renew_time).timestamp() if spec.renew_time else 0
        return spec.holder_identity if now < renewed + 2 * spec.lease_duration_seconds else None


_decode = msgspec.json.Decoder(LeaseRecord).decode


def _path(api: Api, name: str = "") -> str:
    return resource_path("coordination.k8s.io/v1", "leases", api.namespace, name)


async def read_lease(api: Api, deadline: float = DEADLINE_SECONDS) -> LeaseRecord | None:
    """Return Ballast's Lease, or None if there is none."""
    raw = await api.find(_path(api, names.LEASE), deadline)
    return at_any_depth(_decode, raw) if raw else None


class Lease:
    """One replica's part in the election. `seconds` is the Lease's duration.

    `on_change` is called when leadership, `error` or `blind` changes, and `on_rewind` when
    resourceVersions go backwards. `annotations` gives those to store with each write.
    """

    def __init__(
        self,
        api: Api,
        identity: str,
        seconds: int,
        on_change: Callable[[], None],
        on_rewind: Callable[[], None],
        watches_fail: Callable[[], bool],
        annotations: Callable[[], Mapping[str, str]],
    ) -> None:
        self._api = api
        self._identity = identity
        self._seconds = seconds
        self._on_change = on_change
        self._on_rewind = on_rewind
        self._watches_fail = watches_fail
        self._annotations = annotations
        # Why the last attempt to read or write the Lease failed, if it did.
        self.error: ApiError | None = None
        # The watches have failed for a whole duration in which the Lease requests worked.
        self.blind = False
        self._record: LeaseRecord | None = None
        self._version = 0
        self._renew_early = asyncio.Event()
        # The rest are times on the monotonic clock. This one is when the Lease may be taken.
        self._free_at = 0.0
        self._lead_until = 0.0
        self._watches_fail_since: float | None = None
        # A blind leader frees the Lease after this time.
        self._keep_until = 0.0

    def renew_now(self) -> None:
        """Renew the Lease early if this replica leads, so that new annotations are stored."""
        if self.remaining and not self.error:
            self._renew_early.set()

    @property
    def remaining(self) -> float:
        """The seconds for which this replica may still write, or 0 if it does not lead.

        Time that the process spent frozen counts as time that has passed.
        """
        return max(0, self._lead_until - time.monotonic())

    @property
    def is_last_holder(self) -> bool:
        """Whether the Lease named this replica when last seen, even if it has lapsed since."""
        return self._record is not None and self._record.spec.holder_identity == self._identity

    def _observe(self, record: LeaseRecord | None) -> None:
        """Take in the Lease as it was just read or written. Any change restarts the wait for it."""
        if record:
            # The Lease changes every few seconds, so it is the first object to show that etcd was
            # restored from a backup.
            before = self._version
            self._version = int(record.metadata.resource_version)
            if self._version < before:
                self._on_rewind()
        # Deleting the Lease does not stop its holder, so a missing Lease does not shorten the wait.
        if record and record != self._record:
            self._free_at = time.monotonic()
            if record.spec.holder_identity not in (None, "", self._identity):
                self._free_at += record.spec.lease_duration_seconds
        self._record = record
        if not self.is_last_holder:
            self._lead_until = 0

    async def _write(self, holder: str | None) -> None:
        """Create, take or renew the Lease for `holder`. None frees it."""
        record = self._record
        started = time.monotonic()
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = _LeaseSpec(holder, self._seconds, now, now)
        metadata: dict[str, Any] = {"name": names.LEASE, "labels": names.MANAGED_BY}
        earlier = record.metadata.annotations if record else {}
        metadata["annotations"] = {**earlier, **self._annotations()}
        if record:
            metadata["resourceVersion"] = record.metadata.resource_version
            spec.lease_transitions = record.spec.lease_transitions + (not self.is_last_holder)
            spec.acquire_time = record.spec.acquire_time if self.is_last_holder else now
        raw = await self._api.send(
            "PUT" if record else "POST",
            _path(self._api, names.LEASE if record else ""),
            {"metadata": metadata, "spec": msgspec.to_builtins(spec)},
            deadline=self._seconds * _REQUEST_WITHIN,
        )
        # The time counts from before the request, since the answer may have been slow.
        self._lead_until = started + self._seconds * _LEAD_FOR
        self._observe(at_any_depth(_decode, raw))

    def _check_watches(self) -> None:
        """Bring `blind` up to date."""
        now = time.monotonic()
        if self.error or not self._watches_fail():
            self._watches_fail_since = None
        elif self._watches_fail_since is None:
            self._watches_fail_since = now
        blind = now > (self._watches_fail_since or now) + self._seconds
        if blind != self.blind:
            self.blind = blind
            # A leader keeps the Lease a moment longer, to report this in the policy's status.
            self._keep_until = max(self._keep_until, now + self._seconds * _POLL_EVERY)
            self._on_change()

    async def _contend(self) -> None:
        """Play one round of the election: renew the Lease, take it, give it up, or wait."""
        self._check_watches()
        if not self.remaining or self.error:
            self._observe(await read_lease(self._api, self._seconds * _REQUEST_WITHIN))
        now = time.monotonic()
        if not self.remaining:
            self._keep_until = now + self._seconds * _BLIND_KEEPS_FOR if self.blind else now
        elif self.blind and now > self._keep_until:
            log.warning("%s gives way, since its watches fail", self._identity)
            await self.release()
            return
        take_at = self._free_at
        if self._watches_fail_since is not None and not self.is_last_holder:
            take_at += self._seconds * _DEFER_FOR
        if now >= take_at:
            try:
                await self._write(self._identity)
            except ApiError as error:
                if error.code not in (404, 409):
                    raise
                # Someone else has changed or deleted the Lease since it was read.
                self._lead_until = 0

    async def run(self) -> None:
        """Take part in the election until cancelled."""
        leading = False
        while True:
            failed_with = self.error and self.error.code
            lapsed = not self.remaining
            try:
                await self._contend()
                self.error = None
            except ApiError as error:
                self.error = error
                if not error.code:
                    # Whatever left this request unanswered has likely cut the watches off too.
                    await self._api.reset()
            if leading != bool(self.remaining):
                leading = not leading
                log.info("%s is %s", self._identity, "the leader" if leading else "on standby")
                self._on_change()
            elif failed_with != (self.error and self.error.code) or (leading and lapsed):
                self._on_change()
            pause = self._seconds * (RENEW_EVERY if leading and not self.error else _POLL_EVERY)
            retry_after = self.error.retry_after if self.error else 0
            await sleep_unless(self._renew_early, max(pause, retry_after))
            self._renew_early.clear()

    async def release(self) -> None:
        """Stop leading and try to free the Lease, so that a standby can take over at once."""
        self._lead_until = 0
        # A renewal that was cancelled in flight may land between the read and the write.
        for _ in range(2):
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_RELEASE_SECONDS):
                    self._observe(await read_lease(self._api))
                    if self.is_last_holder:
                        await self._write(None)
                    return
