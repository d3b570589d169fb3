"""Long computations, beside the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def sleep_unless(event: asyncio.Event, seconds: float) -> None:
    """Ends early once the event is set, and leaves it set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike with asyncio.to_thread, the process can exit without waiting for it."""
    future = Future[T]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
