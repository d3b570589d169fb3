"""A faulting proxy on loopback, in front of the real API server."""

import http.client
import itertools
import json
import re
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from ballast.demo.processes import LOOPBACK, free_port

WRITES = "POST|PUT|PATCH|DELETE"
_HOP_HEADERS = {"connection", "content-length", "host", "transfer-encoding"}


@dataclass
class Request:
    """One request. `method` is WATCH for a watch; `status` is None until it is answered."""

    method: str
    target: str
    headers: dict
    body: bytes
    at: float = field(default_factory=time.time)
    status: int | None = None

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))

    def json(self):
        return json.loads(self.body)

    def matches(self, method, path):
        return bool(re.fullmatch(method or ".*", self.method) and re.search(path, self.target))


@dataclass
class Rule:
    """A fault in force. `hits` are the requests that it has caught so far."""

    method: str
    path: str
    times: int | None
    skip: int
    status: int | None = None
    before: Callable | None = None
    after: Callable | None = None
    page: Callable | None = None
    hits: list = field(default_factory=list)
    lifted: threading.Event = field(default_factory=threading.Event)

    def lift(self):
        """End the fault, and let through whatever it holds."""
        self.lifted.set()

    def catches(self, request):
        if self.lifted.is_set() or len(self.hits) == self.times:
            return False
        if not request.matches(self.method, self.path):
            return False
        if self.skip:
            self.skip -= 1
            return False
        self.hits.append(request)
        return True


class Proxy:
    """Forwards everything, streaming, until told otherwise. Clients use `proxy.kubeconfig`.

    Requests are picked by two regular expressions. `method` must match whole: "PATCH", WRITES, or
    "WATCH", which "GET" does not cover. `path` is searched for in the path and query. A rule
    passes over its first `skip` matches and then catches `times` of them (None: until lifted).
    """

    def __init__(self, plane, namespace="default", token=""):
        self.plane = plane
        self.port = free_port()
        self.url = f"https://{LOOPBACK}:{self.port}"
        self.kubeconfig = plane.kubeconfig(namespace, token, self.url)
        self.requests = []
        self._rules = []
        self._lock = threading.Lock()
        self._flowing = threading.Event()
        self._handlers = set()
        self._server = None
        self._server_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._server_tls.load_cert_chain(plane.certificate, plane.key)
        self._client_tls = ssl.create_default_context(cafile=plane.certificate)

    def __enter__(self):
        self.heal()
        return self

    def __exit__(self, *_):
        self.refuse()
        self._release()

    def seen(self, method="", path=""):
        """The requests so far, oldest first: `seen(WRITES, "/secrets/")`."""
        return [request for request in self.requests if request.matches(method, path)]

    def fail(self, status, method="", path="", times=None, skip=0):
        """Answer with an error instead of forwarding. A watch gets 410 in its stream, as for real.

        Open watches carry on: `cut_watches` makes them ask again.
        """
        return self._add(Rule(method, path, times, skip, status=status))

    def hold(self, method="", path="", times=1, skip=0):
        """Keep requests back until the returned rule is lifted, then forward them."""
        rule = Rule(method, path, times, skip, before=lambda _: rule.lifted.wait())
        return self._add(rule)

    def before(self, callback, method="", path="", times=1, skip=0):
        """Call `callback(request)`, then forward."""
        return self._add(Rule(method, path, times, skip, before=callback))

    def after(self, callback, method="", path="", times=1, skip=0):
        """Call `callback(request)` when the API server has acted and the client has not heard."""
        return self._add(Rule(method, path, times, skip, after=callback))

    def serve(self, page, path):
        """Answer each GET that the API server authorizes with the text `page(request)`."""
        return self._add(Rule("GET", path, None, 0, page=page))

    def refuse(self):
        """Close the port and every open connection, until `heal`."""
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
        for handler in list(self._handlers):
            handler.cut()

    def hang(self):
        """Pass no byte either way, on old connections or new, until `heal`.

        A request whose client has given up by then is dropped.
        """
        self._flowing.clear()

    def cut_watches(self, path=""):
        """Break the open watches whose path matches."""
        for handler in list(self._handlers):
            if handler.current and handler.current.matches("WATCH", path):
                handler.cut()

    def heal(self):
        """End every fault."""
        self._release()
        if not self._server:
            self._server = _Server((LOOPBACK, self.port), _Handler)
            self._server.proxy = self
            threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def _release(self):
        for rule in self._rules:
            rule.lift()
        self._flowing.set()

    def _add(self, rule):
        self._rules.append(rule)
        return rule

    def _record(self, request):
        """Note the request, and return the first rule that catches it, or one that does nothing."""
        with self._lock:
            self.requests.append(request)
            return next((r for r in self._rules if r.catches(request)), Rule("", "", None, 0))


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def finish_request(self, connection, address):
        # Broken connections are this proxy's daily business.
        with (
            suppress(OSError, http.client.HTTPException),
            self.proxy._server_tls.wrap_socket(connection, server_side=True) as secured,
        ):
            super().finish_request(secured, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    current = None

    def handle(self):
        self.proxy = self.server.proxy
        self.upstream = http.client.HTTPSConnection(
            LOOPBACK, self.proxy.plane.port, context=self.proxy._client_tls
        )
        self.proxy._handlers.add(self)
        try:
            # A connection may finish its handshake just after `refuse`.
            if self.proxy._server is self.server:
                super().handle()
        finally:
            self.proxy._handlers.discard(self)
            self.upstream.close()

    def cut(self):
        for end in filter(None, (self.connection, self.upstream.sock)):
            with suppress(OSError):
                # Beneath TLS, whose state belongs to the handler's thread.
                socket.socket.shutdown(end, socket.SHUT_RDWR)

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        watching = re.search(r"[?&]watch=(true|1)", self.path, re.IGNORECASE)
        request = Request(
            "WATCH" if watching else self.command, self.path, dict(self.headers), body
        )
        self.current = request
        rule = self.proxy._record(request)
        if not self.proxy._flowing.is_set():
            self.proxy._flowing.wait()
            # A client that awaits an answer sends nothing, so anything readable is its goodbye.
            if select.select([self.connection], [], [], 0)[0]:
                raise ConnectionAbortedError
        if rule.before:
            rule.before(request)
        if rule.status:
            self.refuse(request, rule.status)
        else:
            self.forward(request, rule)
        self.current = None

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def forward(self, request, rule):
        headers = {k: v for k, v in request.headers.items() if k.lower() not in _HOP_HEADERS}
        self.upstream.request(self.command, request.target, request.body or None, headers)
        response = self.upstream.getresponse()
        request.status = response.status
        if rule.after:
            rule.after(request)
        if rule.page and response.status not in (401, 403):
            response.read()
            self.answer(200, [("Content-Type", "text/plain")], [rule.page(request).encode()])
        else:
            chunks = iter(lambda: response.read1(65536), b"")
            self.answer(response.status, response.getheaders(), chunks)
        response.close()

    def refuse(self, request, code):
        request.status = code
        status = {
            "apiVersion": "v1",
            "kind": "Status",
            "status": "Failure",
            "code": code,
            "reason": "Expired" if code == 410 else HTTPStatus(code).phrase.replace(" ", ""),
            "message": f"the test proxy answered {code}",
        }
        headers = [("Content-Type", "application/json")]
        if code == 429:
            headers.append(("Retry-After", "1"))
        if code == 410 and request.method == "WATCH":
            code, status = 200, {"type": "ERROR", "object": status}
        self.answer(code, headers, [json.dumps(status).encode() + b"\n"])

    def answer(self, code, headers, chunks):
        self.proxy._flowing.wait()
        self.send_response_only(code)
        for name, value in headers:
            if name.lower() not in _HOP_HEADERS:
                self.send_header(name, value)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in itertools.chain(chunks, [b""]):
            self.proxy._flowing.wait()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
