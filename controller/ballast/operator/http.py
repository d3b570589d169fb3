"""The read-only HTTP server: the probes, the metrics, and where each cluster runs.

Every answer comes from the `LatestReport`, so none costs a request to the API server. The server
asks for no login, so the connections and the memory that clients can take have limits.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from ballast.model.messages import some
from ballast.model.report import Report
from ballast.views.text import printable

# A turn of the loop that takes longer has hung, and the liveness probe says so.
_DEAD_AFTER_SECONDS = 600


class LatestReport:
    """What the loop leaves for HTTP, DNS and the metrics: its last report, and its own health."""

    def __init__(self) -> None:
        self.report: Report | None = None
        self.leading: Callable[[], bool] = lambda: False
        # Unlike `leading`, this stays true of a leader that is cut off and knows of no successor.
        self.last_leader: Callable[[], bool] = lambda: False
        self._fresh_until = time.monotonic()
        self._dead_at = math.inf

    def show(self, report: Report) -> None:
        """Serve this report from now on."""
        if not self.stale:
            self._fresh_until = time.monotonic()
        self.report = report

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Enclose one turn of the loop, so that one that hangs fails the liveness probe."""
        self._dead_at = time.monotonic() + _DEAD_AFTER_SECONDS
        yield
        self._dead_at = math.inf

    @property
    def alive(self) -> bool:
        return time.monotonic() < self._dead_at

    @property
    def ready(self) -> bool:
        return self.report is not None and self.report.holds("Ready")

    @property
    def stale(self) -> bool:
        return self.report is None or self.report.stale

    @property
    def stale_seconds(self) -> float:
        """How long the report has been stale, or 0 if it is not."""
        return time.monotonic() - self._fresh_until if self.stale else 0

    @property
    def fleet(self) -> Report | None:
        """The report, if it has a plan. One without must not be served as an empty fleet."""
        return self.report if self.report and self.report.shards else None


MAX_CONNECTIONS = 100
_MAX_REQUEST_BYTES = 64 * 1024
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\n\r\n"


class _Bounded(asyncio.Protocol):
    """Limits the connections, and the bytes of each. aiohttp takes any number, at 2 MiB each."""

    def __init__(self, inner: asyncio.Protocol, connections: list[asyncio.Transport]) -> None:
        self._inner = inner
        self._connections = connections
        self._received = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.append(self._transport)
        # The oldest connection goes. To refuse the newest would let idle clients keep probes out.
        if len(self._connections) > MAX_CONNECTIONS:
            self._connections.pop(0).abort()
        self._inner.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._received <= _MAX_REQUEST_BYTES:
            self._inner.data_received(data)
        else:
            self._transport.write(_TOO_LARGE)
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        with contextlib.suppress(ValueError):
            self._connections.remove(self._transport)
        self._inner.connection_lost(exc)


@web.middleware
async def _one_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Close each connection after one request, since the limit on bytes is for a connection."""
    try:
        response = await handler(request)
    except web.HTTPException as refusal:
        refusal.force_close()
        raise
    response.force_close()
    return response


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Return False for a malformed request or a lost client, which are not worth a traceback."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)


def _application(latest: LatestReport, registry: CollectorRegistry) -> web.Application:
    """Return the routes."""
    routes = web.RouteTableDef()

    def why_not_ready() -> str:
        ready = latest.report and latest.report.condition("Ready")
        return ready.message if ready else "Ballast is still reading the fleet."

    def answer(body: dict[str, object]) -> web.Response:
        age = {"Age": str(round(latest.stale_seconds))}
        return web.json_response({**body, "stale": latest.stale}, headers=age)

    def error(status: int, message: str) -> web.Response:
        return web.json_response({"error": message}, status=status)

    @routes.get("/metrics")
    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(registry), headers=headers)

    @routes.get("/healthz")
    async def healthz(_: web.Request) -> web.Response:
        if latest.alive:
            return web.Response(text="ok\n")
        return web.Response(status=503, text="the loop has stopped\n")

    @routes.get("/readyz")
    async def readyz(_: web.Request) -> web.Response:
        if latest.ready:
            return web.Response(text="ok, but stale\n" if latest.stale else "ok\n")
        return web.Response(status=503, text=f"{printable(why_not_ready())}\n")

    @routes.get("/v1/shards")
    async def shards(_: web.Request) -> web.Response:
        if not (report := latest.fleet):
            return error(503, why_not_ready())
        keys = ("shard", "health", "weight", "load", "bound", "clusters", "apps", "draining")
        rows = [{key: getattr(shard, key) for key in (*keys, "detail")} for shard in report.shards]
        return answer({"shards": rows})

    @routes.get("/v1/clusters/{name:.+}")
    async def cluster(request: web.Request) -> web.Response:
        if not (report := latest.fleet):
            return error(503, why_not_ready())
        match candidates := report.clusters_named(request.match_info["name"]):
            case []:
                return error(404, "No cluster has that name, server or Secret.")
            case [found]:
                named = {"name": found.name, "server": found.server}
                return answer({**named, "shard": found.applied, "target": found.target})
        servers = some([each.server for each in candidates])
        return error(409, f"Several clusters have that name. Use a server: {servers}")

    application = web.Application(middlewares=[_one_request])
    application.add_routes(routes)
    return application


@contextlib.asynccontextmanager
async def serve_http(
    latest: LatestReport, registry: CollectorRegistry, host: str, port: int
) -> AsyncIterator[None]:
    """Serve HTTP on a port inside the `async with`. No host means every address."""
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    runner = web.AppRunner(
        _application(latest, registry), access_log=None, shutdown_timeout=1, auto_decompress=False
    )
    await runner.setup()
    handlers = cast(web.Server, runner.server)
    connections: list[asyncio.Transport] = []
    try:
        listener = await asyncio.get_running_loop().create_server(
            lambda: _Bounded(handlers(), connections), host or None, port
        )
        with contextlib.closing(listener):
            yield
    finally:
        await runner.cleanup()
