"""Two helpers for asyncio: a sleep that an event ends, and work in a daemon thread."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def sleep_unless(event: asyncio.Event, seconds: float) -> None:
    """Sleep for `seconds`, or until the event is set. The event is not cleared."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Start `work` in a new thread, and return a future for its result.

    Unlike with `asyncio.to_thread`, the process can exit without waiting for the thread.
    """
    future = Future[T]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
