"""No client can make the HTTP server hold much memory, or keep the probes out."""

import asyncio
import contextlib
import tracemalloc

from prometheus_client import CollectorRegistry

from ballast.demo.processes import LOOPBACK, free_port
from ballast.operator.http import MAX_CONNECTIONS, LatestReport, serve_http

START = b"GET /metrics HTTP/1.1\r\nHost: ballast\r\n"


def headers(count):
    return b"".join(b"X-%d: %b\r\n" % (n, b"x" * 8000) for n in range(count))


def with_server(talk):
    """`talk` gets `send(data)`, which opens one more connection and returns its reader."""
    port, writers = free_port(), []

    async def send(data):
        reader, writer = await asyncio.open_connection(LOOPBACK, port)
        writers.append(writer)
        with contextlib.suppress(ConnectionError):
            writer.write(data)
            await writer.drain()
        return reader

    async def main():
        server = serve_http(LatestReport(), CollectorRegistry(), LOOPBACK, port)
        async with asyncio.timeout(120), server:
            try:
                return await talk(send)
            finally:
                for writer in writers:
                    writer.close()

    return asyncio.run(main())


def test_unfinished_headers_take_bounded_memory():
    async def talk(send):
        for request in (START + headers(120), START + headers(8)):
            for _ in range(200):
                await send(request)
        assert (await (await send(START + b"\r\n")).read()).startswith(b"HTTP/1.1 200")
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        assert with_server(talk) < 32 * 2**20
    finally:
        tracemalloc.stop()


def test_the_oldest_connection_makes_room_for_a_probe():
    async def talk(send):
        oldest, second, *_ = [await send(b"") for _ in range(MAX_CONNECTIONS)]
        assert (await (await send(START + b"\r\n")).read()).startswith(b"HTTP/1.1 200")
        assert await oldest.read() == b"" and not second.at_eof()

    with_server(talk)


def test_large_cookies_pass_and_a_request_over_the_limit_is_told_so():
    async def talk(send):
        return [await (await send(START + headers(n) + b"\r\n")).read(12) for n in (8, 9)]

    assert with_server(talk) == [b"HTTP/1.1 200", b"HTTP/1.1 431"]
