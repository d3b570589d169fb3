"""A stand-in for a controller pod's metrics port, on a loopback address.

with MetricsPod("127.0.0.2") as pod:    # port 0 picks a free one: see `pod.port`
    pod.page = "argocd_cluster_info{...} 1"
    pod.status = 503                    # or `pod.hanging = True`. A page may be a function too
"""

import contextlib
import ipaddress
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MetricsPod:
    def __init__(self, address="127.0.0.1", port=0, page="go_goroutines 42\n", poll_seconds=0.02):
        assert ipaddress.IPv4Address(address).is_loopback
        self.page, self.status, self.headers, self.hanging = page, 200, {}, False
        # The path of each request so far.
        self.requests = []
        self._closed, self._poll_seconds = threading.Event(), poll_seconds
        pod = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                pod._answer(self)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((address, port), Handler)
        self.address, self.port = self._server.server_address

    def _answer(self, request):
        self.requests.append(request.path)
        while self.hanging and not self._closed.wait(0.02):
            pass
        page = self.page() if callable(self.page) else self.page
        body = page.encode() if isinstance(page, str) else page
        headers = {"Content-Type": "text/plain; version=0.0.4", "Content-Length": len(body)}
        # The scraper may hang up first.
        with contextlib.suppress(OSError):
            request.send_response(self.status)
            for name, value in (headers | self.headers).items():
                request.send_header(name, str(value))
            request.end_headers()
            request.wfile.write(body)

    def __enter__(self):
        serve = self._server.serve_forever
        threading.Thread(target=serve, args=(self._poll_seconds,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
