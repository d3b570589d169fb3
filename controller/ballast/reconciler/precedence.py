"""Lets a decision and its writes go ahead of publishing, which would take half of their time."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from ballast.kube.sleep import sleep_unless


class Precedence:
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
