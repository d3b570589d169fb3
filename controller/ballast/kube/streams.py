"""Reads a long answer in few, large pieces. Waking up for a piece costs more than reading it."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from socket import SO_RCVLOWAT, SOL_SOCKET

import aiohttp

GATHER_BYTES = 256 * 1024


def _wake_at(transport: asyncio.Transport | None, size: int) -> None:
    """Have the kernel keep quiet until this many bytes are waiting."""
    # Linux is known to look again at once when the mark is lowered.
    if sys.platform == "linux" and transport and not transport.is_closing():
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_RCVLOWAT, size)


async def chunks(response: aiohttp.ClientResponse, pause: float) -> AsyncGenerator[bytes, None]:
    """After each, lets more gather for `pause` seconds. The first after a silence comes at once."""
    async for chunk in response.content.iter_any():
        yield chunk
        if pause and response.connection:
            transport = response.connection.transport
            _wake_at(transport, GATHER_BYTES)
            try:
                await asyncio.sleep(pause)
            finally:
                _wake_at(transport, 1)


async def lines(parts: AsyncIterator[bytes]) -> AsyncIterator[list[bytes]]:
    rest = b""
    async for part in parts:
        *whole, rest = (rest + part).split(b"\n")
        yield whole
