"""`ballast` in a process of its own, forked from one that has already imported the libraries.

The tests start it hundreds of times, and those imports are most of a start. Ballast's own modules
are imported afresh. A run that sets variables or has another program starts from nothing.
"""

import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import threading
from pathlib import Path

from ballast.demo.processes import BALLAST, WATCHER
from tests.support.forked import become_ballast
from tests.support.processes import Operator

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *("aiohttp.web", "dns.message", "kopf", "kubernetes.aio.client", "kubernetes.aio.config"),
        *("msgspec", "prometheus_client", "typer", "yaml"),
    ]
)
# An exit code can be read only once, and a proxy's thread may be the one that kills.
_REAPING = threading.Lock()


class Forked:
    """The part of Popen that a Process uses. Closing `stdin` kills its process group."""

    def __init__(self, args, env, cwd, streams):
        self.args = [*map(str, args)]
        self.stdin, tether = _FORKS.Pipe()
        self._process = _FORKS.Process(
            target=become_ballast, args=(self.args, env, cwd, streams, WATCHER, tether)
        )
        with _REAPING, tether:
            self._process.start()
        self.pid = self.stdin.recv()

    def poll(self):
        with _REAPING:
            return self._process.exitcode

    def wait(self, timeout=None):
        multiprocessing.connection.wait([self._process.sentinel], timeout)
        if (code := self.poll()) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return code

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


class WarmOperator(Operator):
    def _start(self, command, env, cwd):
        streams = (Path(os.devnull), self.log_file, self.log_file)
        return Forked(command[len(BALLAST) :], dict(env), cwd, streams)
