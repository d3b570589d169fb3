"""The sidecar's process: the proxy on loopback, and probes and metrics where they are asked for."""

import asyncio
import logging
import signal
import socket
from contextlib import AsyncExitStack
from pathlib import Path
from ssl import SSLContext

import aiohttp
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ballast.model.errors import BallastError
from ballast.sidecar.framing import MAX_OBJECT_BYTES
from ballast.sidecar.identity import LOOPBACK, Folder, Upstream
from ballast.sidecar.masks import Masks
from ballast.sidecar.proxy import Proxy

log = logging.getLogger("ballast")

CONNECT_SECONDS = 10
# Watches never end by themselves.
SHUTDOWN_SECONDS = 1
# A quiet watch looks like one whose server has vanished. These find that out within 45 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 45_000}


def watchful_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in _KEEPALIVE.keys() & dir(socket):
        opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])
    return opened


async def _listen(
    stack: AsyncExitStack, app: web.Application, host: str, port: int, tls: SSLContext | None = None
) -> int:
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=SHUTDOWN_SECONDS,
        # It would log a malformed request, credentials included.
        logger=logging.Logger("unheard", logging.CRITICAL),
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, host or None, port, ssl_context=tls).start()
    return int(runner.addresses[0][1])


def _probes(proxy: Proxy) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=generate_latest(proxy.registry), headers=headers)

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/metrics", metrics)])
    return app


async def serve(
    directory: Path, upstream: Upstream, masks: Masks, probes: tuple[str, int] | None
) -> None:
    stop = asyncio.Event()
    for each in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(each, stop.set)
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=upstream.tls, limit=0, socket_factory=watchful_socket),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )
    async with session, AsyncExitStack() as stack:
        proxy = Proxy(session, upstream.url, masks)
        app = web.Application(client_max_size=MAX_OBJECT_BYTES)
        app.router.add_route("*", "/{path:.*}", proxy.handle)
        try:
            folder = Folder(directory)
            port = await _listen(stack, app, LOOPBACK, folder.port, folder.tls())
            folder.write_kubeconfig(port, upstream)
            # Last, so that a pod's startup probe holds the controller back until it can connect.
            if probes:
                await _listen(stack, _probes(proxy), *probes)
        except OSError as error:
            raise BallastError(f"cannot start: {error}. Check --dir and --listen.") from None
        log.info("Wrote %s", directory / "kubeconfig")
        await stop.wait()
