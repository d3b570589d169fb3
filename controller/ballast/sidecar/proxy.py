"""The sidecar's server, which passes the controller's requests to the real API server.

Applications and Secrets are masked on their way back (masks.py), one object at a time (framing.py),
and a write that would store a mask is refused. Everything else passes through unread. A request
carries only the caller's credentials: the sidecar never adds any.
"""

import asyncio
import logging
import signal
import socket
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from ssl import SSLContext

import aiohttp
import msgspec
import prometheus_client as prometheus
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from ballast.model.messages import BallastError
from ballast.model.sharing import MASKED
from ballast.sidecar.framing import MAX_OBJECT_BYTES, Items, Lines, check_size
from ballast.sidecar.identity import LOOPBACK, Folder, Upstream
from ballast.sidecar.masks import Masks, Plural, Subject, carries_mask, subject_of

log = logging.getLogger("ballast")

_JSON = "application/json"
_PROTOBUF = "application/vnd.kubernetes.protobuf"
# These headers concern one connection, and are not passed on.
_HOP_BY_HOP = ("connection", "keep-alive", "transfer-encoding", "te", "upgrade", "host", "expect")
# The API server takes any other value of a boolean parameter as true.
_FALSE_VALUES = ("0", "false")

# A single object is held whole, and several times over, so only this many are in hand at once.
_MOST_OBJECTS_HELD = 12
_CONNECT_SECONDS = 10
# Open requests get little time at shutdown, since watches never end by themselves.
_SHUTDOWN_SECONDS = 1
# A quiet watch looks like one whose server has vanished. These options tell them apart within 45 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 45_000}


def _end_to_end(headers: CIMultiDictProxy[str], *also: str) -> CIMultiDict[str]:
    """Return the headers to pass on: all but the hop-by-hop ones, and those named in `also`."""
    dropped = (*_HOP_BY_HOP, *also)
    return CIMultiDict((key, text) for key, text in headers.items() if key.lower() not in dropped)


def _failure(code: int, reason: str, message: str) -> web.Response:
    """Return an error in the API server's own format, which its clients know how to read."""
    head = {"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure"}
    body = head | {"code": code, "reason": reason, "message": f"ballast sidecar: {message}"}
    return web.Response(status=code, body=msgspec.json.encode(body), content_type=_JSON)


class _Proxy:
    """Handles the controller's requests, and counts them in `registry`."""

    def __init__(self, session: aiohttp.ClientSession, upstream: Upstream, masks: Masks) -> None:
        self._session = session
        self._upstream = upstream
        self._tls = upstream.tls()
        self._turns = asyncio.Semaphore(_MOST_OBJECTS_HELD)
        self._masks = masks
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._requests = prometheus.Counter(
            "ballast_sidecar_requests",
            "Requests, by how they ended.",
            ["result"],
            registry=registry,
        )
        for result in ("passed", "fenced", "refused", "unreadable", "unreachable"):
            self._requests.labels(result)
        self._open = prometheus.Gauge(
            "ballast_sidecar_open_requests", "Watches too.", registry=registry
        )
        # This is kept so that an outage is logged once, and not for every request.
        self._reachable = True

    def _counted(self, result: str, response: web.StreamResponse) -> web.StreamResponse:
        self._requests.labels(result).inc()
        return response

    async def handle(self, request: web.Request) -> web.StreamResponse:
        """Answer one request. If that fails, answer 502 or break off what has been begun.

        Only an error's class is logged, since its text can quote a header or a body.
        """
        response, subject = web.StreamResponse(), subject_of(request.path)
        single = subject and subject.name and not subject.watch
        try:
            with self._open.track_inprogress():
                async with self._turns if single else nullcontext():
                    return await self._pass_on(request, subject, response)
        except msgspec.DecodeError:
            result = "unreadable"
            cause = "the API server's answer cannot be read"
            log.warning("Ended %s %s: %s", request.method, request.path, cause)
        except (aiohttp.ClientError, TimeoutError, OSError) as error:
            if request.transport is None or request.transport.is_closing():
                # It was the controller that hung up.
                return self._counted("passed", response)
            if isinstance(error, aiohttp.ClientConnectorCertificateError):
                with suppress(OSError):
                    self._tls = self._upstream.tls()
            result = "unreachable"
            cause = f"the API server does not answer ({type(error).__name__})"
            if self._reachable:
                log.warning("Until it answers again: %s", cause)
            self._reachable = False
        if not response.prepared:
            return self._counted(result, _failure(502, "BadGateway", cause))
        # Part of the answer has been sent. A clean end would let it pass for the whole.
        if request.transport:
            request.transport.abort()
        return self._counted(result, response)

    def _refusal(self, request: web.Request, subject: Subject, body: bytes) -> str:
        """Return why this request must not reach the API server, or "" if it may."""
        is_secret = subject.plural is Plural.SECRETS and request.method != "DELETE"
        try:
            if request.content_type == _PROTOBUF:
                masked = MASKED.encode() in body
                our_shard = is_secret and self._masks.names_our_cluster(body)
            else:
                if body and not request.content_type.endswith("json"):
                    body = msgspec.json.encode(msgspec.yaml.decode(body))
                masked = carries_mask(body)
                our_shard = is_secret and bool(body) and self._masks.would_store_our_shard(body)
        except (msgspec.DecodeError, TypeError):
            return "a write of an Application or a Secret must be JSON, YAML or protobuf"
        if masked:
            return "this write would store a mask"
        return "this write would store the shard that only this pod is shown" if our_shard else ""

    def _framer(self, request: web.Request, subject: Subject) -> Lines | Items | None:
        """Return the framer that masks a watch or a list, or None if the answer is one object."""
        watch = request.query.get("watch", "false").lower() not in _FALSE_VALUES
        if request.method == "GET" and (subject.watch or (watch and not subject.name)):
            return Lines(partial(self._masks.shown_event, subject.plural))
        if subject.name or request.method == "POST":
            return None
        return Items(partial(self._masks.shown, subject.plural))

    async def _pass_on(
        self, request: web.Request, subject: Subject | None, response: web.StreamResponse
    ) -> web.StreamResponse:
        """Forward the request, and stream its answer into `response` or return another response."""
        headers = _end_to_end(request.headers)
        url = URL(self._upstream.url.rstrip("/") + request.rel_url.raw_path_qs, encoded=True)
        body = await request.read()
        if subject:
            if refusal := self._refusal(request, subject, body):
                log.warning("Refused %s %s: %s", request.method, request.path, refusal)
                return self._counted("refused", _failure(403, "Forbidden", refusal))
            headers.update({"Accept": _JSON, "Accept-Encoding": "identity"})
        async with self._session.request(
            request.method,
            url,
            headers=headers,
            data=body or None,
            allow_redirects=False,
            ssl=self._tls,
        ) as answer:
            self._reachable = True
            framer = None
            if subject and answer.status < 300:
                framer = self._framer(request, subject)
                if framer is None:
                    return await self._pass_single(request, subject, answer)
            response.set_status(answer.status)
            outdated = ["content-length"] if framer else []
            response.headers.extend(_end_to_end(answer.headers, *outdated))
            await response.prepare(request)
            # Each write waits for the controller to read, so a slow controller slows the API
            # server's answer and nothing piles up here.
            async for chunk in answer.content.iter_any():
                ready = framer.feed(chunk) if framer else chunk
                if ready:
                    await response.write(ready)
            await response.write_eof(framer.finish() if framer else b"")
        return self._counted("passed", response)

    async def _pass_single(
        self, request: web.Request, subject: Subject, answer: aiohttp.ClientResponse
    ) -> web.StreamResponse:
        """Return the masked object, or 404 for a read of another shard's Application."""
        body = bytearray()
        async for chunk in answer.content.iter_any():
            body += chunk
            check_size(body)
        shown = self._masks.shown(subject.plural, bytes(body))
        # Argo CD reads an Application afresh before each pass of a sync or deletion. A 404 then
        # fences off a pod that has just lost the Application.
        is_read = request.method == "GET" and subject.plural is Plural.APPLICATIONS
        if is_read and self._masks.is_foreign(shown):
            return self._counted("fenced", _failure(404, "NotFound", "another shard owns it"))
        headers = _end_to_end(answer.headers, "content-length")
        response = web.Response(status=answer.status, headers=headers, body=shown)
        # It is sent here, so that it counts as held until the controller has read it.
        await response.prepare(request)
        await response.write_eof()
        return self._counted("passed", response)


def keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Return a socket with TCP keepalive, and those of its options that this platform has."""
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in _KEEPALIVE.keys() & dir(socket):
        opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])
    return opened


async def _listen(
    stack: AsyncExitStack, app: web.Application, host: str, port: int, tls: SSLContext | None = None
) -> int:
    """Serve the app until the stack is closed, and return the port that it got."""
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=_SHUTDOWN_SECONDS,
        # aiohttp's own logger would print a malformed request, credentials included.
        logger=logging.Logger("unheard", logging.CRITICAL),
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, host or None, port, ssl_context=tls).start()
    return int(runner.addresses[0][1])


def _probe_app(proxy: _Proxy) -> web.Application:
    """Return the app that serves /healthz and /metrics."""

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus.generate_latest(proxy.registry), headers=headers)

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/metrics", metrics)])
    return app


async def serve(
    directory: Path, upstream: Upstream, masks: Masks, probes: tuple[str, int] | None
) -> None:
    """Run the sidecar until SIGTERM or SIGINT.

    The controller's kubeconfig is written into `directory`. `probes` is the host and port for
    /healthz and /metrics, if they are wanted.
    """
    stop = asyncio.Event()
    for each in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(each, stop.set)
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=keepalive_socket),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )
    async with session, AsyncExitStack() as stack:
        proxy = _Proxy(session, upstream, masks)
        app = web.Application(client_max_size=MAX_OBJECT_BYTES)
        app.router.add_route("*", "/{path:.*}", proxy.handle)
        try:
            folder = Folder(directory)
            port = await _listen(stack, app, LOOPBACK, folder.port, folder.tls())
            folder.write_kubeconfig(port, upstream)
            # The probes start last, so that the pod's startup probe holds the controller back
            # until it can connect.
            if probes:
                await _listen(stack, _probe_app(proxy), *probes)
        except OSError as error:
            raise BallastError(f"cannot start: {error}. Check --dir and --listen.") from None
        log.info("Wrote %s", directory / "kubeconfig")
        await stop.wait()
