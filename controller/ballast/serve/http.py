"""The read-only HTTP routes."""

import contextlib
import logging
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from ballast.model.words import some
from ballast.serve.latest import LatestReport

IDLE_SECONDS = 120


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A malformed request is the client's problem, and not worth a traceback."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)


def _application(latest: LatestReport, registry: CollectorRegistry) -> web.Application:
    routes = web.RouteTableDef()

    def why_not_ready() -> str:
        ready = latest.report and latest.report.condition("Ready")
        return ready.message if ready else "Ballast is still reading the fleet."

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
        return web.Response(status=503, text=f"{why_not_ready()}\n")

    @routes.get("/v1/shards")
    async def shards(_: web.Request) -> web.Response:
        if not (report := latest.fleet):
            return error(503, why_not_ready())
        keys = ("shard", "health", "weight", "load", "bound", "clusters", "apps", "draining")
        rows = [
            {**{key: getattr(shard, key) for key in keys}, "detail": shard.detail}
            for shard in report.shards
        ]
        return web.json_response({"shards": rows, "stale": report.stale})

    @routes.get("/v1/clusters/{name:.+}")
    async def cluster(request: web.Request) -> web.Response:
        if not (report := latest.fleet):
            return error(503, why_not_ready())
        match candidates := report.clusters_named(request.match_info["name"]):
            case []:
                return error(404, "No cluster has that name, server or Secret.")
            case [found]:
                where = {"shard": found.applied, "target": found.target}
                named = {"name": found.name, "server": found.server}
                return web.json_response({**named, **where, "stale": report.stale})
        servers = some([each.server for each in candidates])
        return error(409, f"Several clusters have that name. Use a server: {servers}")

    application = web.Application()
    application.add_routes(routes)
    return application


@contextlib.asynccontextmanager
async def serve_http(
    latest: LatestReport, registry: CollectorRegistry, host: str, port: int
) -> AsyncIterator[None]:
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    runner = web.AppRunner(
        _application(latest, registry),
        access_log=None,
        shutdown_timeout=1,
        keepalive_timeout=IDLE_SECONDS,
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host or None, port).start()
        yield
    finally:
        await runner.cleanup()
