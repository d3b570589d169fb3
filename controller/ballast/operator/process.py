"""The operator's process, from start-up to a clean stop.

kopf runs it and handles the signals. The loop is one task, which kopf's start-up handler creates
and its clean-up handler ends. Ballast reads and writes the API server with its own client.
"""

import asyncio
import contextlib
import gc
import logging
from typing import Any, cast

import dns.name
import kopf
from msgspec import Struct

from ballast import __version__
from ballast.kube.api import Api
from ballast.model.messages import BallastError
from ballast.model.names import Access
from ballast.operator.dns import Responder, serve_dns
from ballast.operator.http import LatestReport, serve_http
from ballast.operator.loop import Loop
from ballast.operator.metrics import Metrics

log = logging.getLogger(__name__)

Address = tuple[str, int]
# The garbage collector's first threshold. It is more objects than one decision has alive at once,
# so that no collection walks the fleet in the middle of a decision.
_YOUNG_OBJECTS = 20_000


class Options(Struct, frozen=True):
    """The flags of `ballast run`."""

    access: Access
    listen: Address
    dns_listen: Address | None
    dns_zone: dns.name.Name
    dns_weight_scale: int
    identity: str
    lease_seconds: int


async def _run_kopf(
    api: Api, loop: Loop, identity: str, sockets: contextlib.AsyncExitStack
) -> None:
    """Run the loop under kopf until a signal comes. If the loop fails, raise that."""
    registry = kopf.OperatorRegistry()
    stop = asyncio.Event()
    running: list[asyncio.Task[None]] = []
    ours = asyncio.all_tasks()

    @kopf.on.startup(registry=registry)
    async def start(**_: Any) -> None:
        running.append(asyncio.create_task(loop.run()))
        running[0].add_done_callback(lambda _: stop.set())

    @kopf.on.login(registry=registry)
    async def stay_offline(**_: Any) -> None:
        # kopf ends the process on answers that an outage brings, such as an error in a watch.
        # Until it is logged in it sends nothing, and Ballast's own watches read every kind.
        await asyncio.Event().wait()

    @kopf.on.cleanup(registry=registry)
    async def leave(**_: Any) -> None:
        log.info("Stopping")
        await loop.pause()
        running[0].cancel()
        await asyncio.wait(running)
        await loop.leave()
        # kopf waits five seconds for any task that is left, such as an idle connection's.
        await sockets.aclose()
        # That includes its own tasks, which are still waiting for a login.
        for task in asyncio.all_tasks() - ours - {asyncio.current_task()}:
            task.cancel()

    await kopf.operator(
        registry=registry,
        # Without an identity kopf looks the user up, which fails under a UID with no name.
        identity=cast(Any, identity),
        standalone=True,
        namespaces=[api.namespace],
        stop_flag=stop,
    )
    if running and not running[0].cancelled():
        running[0].result()


async def _listen(
    sockets: contextlib.AsyncExitStack, options: Options, latest: LatestReport, metrics: Metrics
) -> None:
    """Start the HTTP server and any DNS server. Closing `sockets` stops them."""
    servers = {"--listen": serve_http(latest, metrics.registry, *options.listen)}
    if options.dns_listen:
        responder = Responder(latest, options.dns_zone, options.dns_weight_scale)
        servers["--dns-listen"] = serve_dns(responder, *options.dns_listen)
    for flag, server in servers.items():
        try:
            await sockets.enter_async_context(server)
        except OSError as error:
            raise BallastError(f"cannot listen: {error}. Choose another {flag}.") from None


async def operate(options: Options) -> None:
    """Run the operator until it is told to stop."""
    # The garbage collector has little to find: the libraries' objects live for ever, and those of
    # a decision form no cycles.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    latest = LatestReport()
    metrics = Metrics(latest)
    async with Api(options.access) as api, contextlib.AsyncExitStack() as sockets:
        await _listen(sockets, options, latest, metrics)
        log.info("Ballast %s watches namespace %s", __version__, api.namespace)
        loop = Loop(api, latest, metrics, options.identity, options.lease_seconds)
        await _run_kopf(api, loop, options.identity, sockets)
