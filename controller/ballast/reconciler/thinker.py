"""Runs a decision's parts in a thread, so that the Lease, the watches and the probes go on."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ballast.kube.threads import in_thread

T = TypeVar("T")

HEARTBEAT_SECONDS = 5
# Work that takes longer has hung, and the liveness probe may say so.
LONGEST_DECISION_SECONDS = 600


class Thinker:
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
