"""Leader election by Lease. Holding it is a deadline on this process's own clock."""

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
from ballast.kube.api import Api, ApiError, resource_path
from ballast.kube.tasks import sleep_unless
from ballast.model import names

log = logging.getLogger(__name__)

# As fractions of the duration. A leader stops well before anyone else may start.
RENEW_EVERY = 1 / 5
POLL_EVERY = 1 / 15
REQUEST_WITHIN = 1 / 3
LEAD_FOR = 2 / 3
# A replica whose watches fail leaves a free Lease to the others for this long. If it gets the
# Lease all the same, it keeps it for a while, so that someone says what is wrong.
DEFER_FOR = 1 / 5
KEEP_FOR = 4

RELEASE_SECONDS = 3

# What the holder says of ballast-report. The Lease is written anyway, so this costs no request.
# When the report was last known to be current, and the version of ballast-state that it knew:
REPORT_AS_OF = f"{names.PREFIX}report-as-of"
REPORT_STATE = f"{names.PREFIX}report-state"
# Why it is not being kept current, or else empty:
REPORT_BEHIND = f"{names.PREFIX}report-behind"


class LeaseSpec(Struct, rename="camel"):
    holder_identity: str | None = None
    lease_duration_seconds: int = 0
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int = 0


class _Metadata(Identity):
    annotations: dict[str, str] = {}


class LeaseRecord(Struct):
    metadata: _Metadata
    spec: LeaseSpec = field(default_factory=LeaseSpec)

    def running_holder(self, now: float) -> str | None:
        """By the wall clock, so for telling people only: an election trusts no other clock."""
        spec = self.spec
        renewed = datetime.fromisoformat(spec.renew_time).timestamp() if spec.renew_time else 0
        return spec.holder_identity if now < renewed + 2 * spec.lease_duration_seconds else None


_decode = msgspec.json.Decoder(LeaseRecord).decode


def _path(api: Api, name: str = "") -> str:
    return resource_path("coordination.k8s.io/v1", "leases", api.namespace, name)


async def read_lease(api: Api, deadline: float = 10) -> LeaseRecord | None:
    raw = await api.find(_path(api, names.LEASE), deadline)
    return at_any_depth(_decode, raw) if raw else None


class Lease:
    def __init__(
        self,
        api: Api,
        identity: str,
        seconds: int,
        on_change: Callable[[], None],
        on_rewind: Callable[[], None],
        watches_fail: Callable[[], bool] = bool,
        annotations: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        self._api, self.identity, self._seconds, self._on_change = api, identity, seconds, on_change
        self._record: LeaseRecord | None = None
        self._free_at = self._lead_until = 0.0
        self._on_rewind, self._version = on_rewind, 0
        self.error: ApiError | None = None
        self._watches_fail, self._annotations = watches_fail, annotations
        # The watches have failed for a whole duration in which the Lease worked.
        self.blind = False
        self._failing_since: float | None = None
        self._keep_until = 0.0
        self._hurry = asyncio.Event()

    def renew_now(self) -> None:
        """The annotations have news."""
        if self.remaining and not self.error:
            self._hurry.set()

    @property
    def remaining(self) -> float:
        """Seconds for which writing is safe. Time that the process spent frozen counts."""
        return max(0, self._lead_until - time.monotonic())

    @property
    def last_holder(self) -> bool:
        """No other holder has been seen since this one led."""
        return self._record is not None and self._record.spec.holder_identity == self.identity

    def _observe(self, record: LeaseRecord | None) -> None:
        if record:
            # It changes every few seconds, so it is the first to show that etcd went back in time.
            before, self._version = self._version, int(record.metadata.resource_version)
            if self._version < before:
                self._on_rewind()
        # Deleting the Lease does not stop its holder, so the wait for that one goes on.
        if record and record != self._record:
            held = record.spec.holder_identity not in (None, "", self.identity)
            self._free_at = time.monotonic() + record.spec.lease_duration_seconds * held
        self._record = record
        if not self.last_holder:
            self._lead_until = 0

    async def _write(self, holder: str | None) -> None:
        record, started = self._record, time.monotonic()
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = LeaseSpec(holder, self._seconds, now, now)
        metadata: dict[str, Any] = {"name": names.LEASE, "labels": names.MANAGED_BY}
        earlier = record.metadata.annotations if record else {}
        metadata["annotations"] = {**earlier, **self._annotations()}
        if record:
            metadata["resourceVersion"] = record.metadata.resource_version
            spec.lease_transitions = record.spec.lease_transitions + (not self.last_holder)
            spec.acquire_time = record.spec.acquire_time if self.last_holder else now
        raw = await self._api.send(
            "PUT" if record else "POST",
            _path(self._api, names.LEASE if record else ""),
            {"metadata": metadata, "spec": msgspec.to_builtins(spec)},
            deadline=self._seconds * REQUEST_WITHIN,
        )
        # Counted from before the request, since the answer may have been slow.
        self._lead_until = started + self._seconds * LEAD_FOR
        self._observe(at_any_depth(_decode, raw))

    def _check_watches(self) -> None:
        now = time.monotonic()
        if self.error or not self._watches_fail():
            self._failing_since = None
        elif self._failing_since is None:
            self._failing_since = now
        if self.blind != (blind := now > (self._failing_since or now) + self._seconds):
            self.blind = blind
            # Time to say so in the policy's status.
            self._keep_until = max(self._keep_until, now + self._seconds * POLL_EVERY)
            self._on_change()

    async def _contend(self) -> None:
        self._check_watches()
        if not self.remaining or self.error:
            self._observe(await read_lease(self._api, self._seconds * REQUEST_WITHIN))
        now = time.monotonic()
        if not self.remaining:
            self._keep_until = now + self._seconds * KEEP_FOR * self.blind
        elif self.blind and now > self._keep_until:
            log.warning("%s gives way, since its watches fail", self.identity)
            await self.release()
            return
        defers = self._failing_since is not None and not self.last_holder
        if now >= self._free_at + self._seconds * DEFER_FOR * defers:
            try:
                await self._write(self.identity)
            except ApiError as error:
                if error.code not in (404, 409):
                    raise
                self._lead_until = 0

    async def run(self) -> None:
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
                    # What swallowed this request has likely swallowed the watches too.
                    await self._api.reset()
            if leading != bool(self.remaining):
                leading = not leading
                log.info("%s is %s", self.identity, "the leader" if leading else "on standby")
                self._on_change()
            elif failed_with != (self.error and self.error.code) or (leading and lapsed):
                self._on_change()
            pause = self._seconds * (RENEW_EVERY if leading and not self.error else POLL_EVERY)
            retry_after = self.error.retry_after if self.error else 0
            await sleep_unless(self._hurry, max(pause, retry_after))
            self._hurry.clear()

    async def release(self) -> None:
        """Let the standby take over at once."""
        self._lead_until = 0
        # A renewal that was cancelled in flight may land between the read and the write.
        for _ in range(2):
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(RELEASE_SECONDS):
                    self._observe(await read_lease(self._api))
                    if self.last_holder:
                        await self._write(None)
                    return
