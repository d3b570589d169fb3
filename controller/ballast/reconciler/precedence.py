"""Lets a decision and its writes go ahead of reporting and publishing, but not for ever."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator

from ballast.kube.sleep import sleep_unless


async def in_turn(
    first: Awaitable[None], then: Callable[[], Awaitable[None]], patience: float
) -> None:
    """The second waits at most so many seconds for the first, which its failure does not stop."""
    ended = asyncio.Event()

    async def follow() -> None:
        await sleep_unless(ended, patience)
        await then()

    following = asyncio.create_task(follow())
    try:
        await first
        ended.set()
        await following
    finally:
        following.cancel()


class Precedence:
    """Publishing beside a decision would take half of its time."""

    def __init__(self) -> None:
        self._free = asyncio.Event()
        self._free.set()

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        self._free.clear()
        try:
            yield
        finally:
            self._free.set()

    async def give_way(self, until: float) -> None:
        """Past that monotonic time it only lets other tasks run, so that nothing starves."""
        await asyncio.sleep(0)
        if not self._free.is_set() and (patience := until - time.monotonic()) > 0:
            await sleep_unless(self._free, patience)
