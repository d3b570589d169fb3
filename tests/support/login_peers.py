"""What stands between a kubeconfig and its API server, on loopback: a proxy, an OIDC issuer."""

import contextlib
import json
import select
import socket
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ballast.demo.processes import LOOPBACK


class _Peer(ThreadingHTTPServer):
    def __init__(self, handler):
        super().__init__((LOOPBACK, 0), handler)
        self.port = self.server_address[1]
        self.url = f"http://{LOOPBACK}:{self.port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Connect(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        known = self.headers["Proxy-Authorization"] == self.server.authorization
        self.send_response(200 if known else 407)
        self.end_headers()
        if not known:
            return
        self.server.tunnels += 1
        with socket.create_connection(self.server.target) as far, contextlib.suppress(OSError):
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


class Tunnel(_Peer):
    """An HTTP proxy that leads to one loopback port, whatever it is asked for."""

    def __init__(self, port, login):
        self.target, self.tunnels = (LOOPBACK, port), 0
        self.authorization = f"Basic {b64encode(login.encode()).decode()}"
        super().__init__(_Connect)


class _Oidc(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(token_endpoint=f"{self.server.url}/token")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.renewals += 1
        self._answer(access_token="unused", id_token=self.server.token, refresh_token="next")

    def _answer(self, **fields):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(fields).encode())


class Issuer(_Peer):
    """Gives `token` for a refresh token, and counts how often."""

    def __init__(self, token):
        self.token, self.renewals = token, 0
        super().__init__(_Oidc)
