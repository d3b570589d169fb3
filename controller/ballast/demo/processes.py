"""Child processes that cannot outlive their parent, and loopback ports for them."""

import errno
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

import urllib3

from ballast.model.messages import BallastError

_T = TypeVar("_T")

BALLAST = (sys.executable, "-m", "ballast")
LOOPBACK = "127.0.0.1"

# These lie below the ports that kernels give to outgoing connections.
_PORTS = range(20_000, 26_000)
_claims: deque[socket.socket] = deque()


def free_port() -> int:
    """Return a loopback port that is free for TCP and UDP, and that no other caller gets soon.

    A server takes a while to bind its port. Until then the port is claimed, against other
    processes too, by holding a second port at a fixed distance. The last 100 claims are kept.
    """
    while True:
        port = random.SystemRandom().choice(_PORTS)
        claim = socket.socket()
        try:
            claim.bind((LOOPBACK, port + len(_PORTS)))
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                with socket.socket(type=kind) as trial:
                    trial.bind((LOOPBACK, port))
        except OSError as error:
            claim.close()
            if error.errno != errno.EADDRINUSE:
                raise
            continue
        _claims.append(claim)
        if len(_claims) > 100:
            _claims.popleft().close()
        return port


def environment(kubeconfig: Path | str = os.devnull) -> dict[str, str]:
    """Return this process's environment, with no way to reach a cluster but `kubeconfig`."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("KUBERNETES_", "HELM_KUBE", "ETCD_", "ARGOCD_"))
        and not name.lower().endswith("_proxy")
    }
    return kept | {"KUBECONFIG": str(kubeconfig)}


def answers(url: str) -> bool:
    """Return whether a GET of `url` has status 200."""
    try:
        return urllib3.request("GET", url, retries=False, timeout=5).status == 200
    except urllib3.exceptions.HTTPError:
        return False


# Each program is started by a shell, which leaves this watcher in the program's process group and
# then becomes the program. The watcher reads a pipe that only the parent holds open, so it kills
# the group however the parent ends, even by SIGKILL.
WATCHER = "exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) &"
_WATCHED_COMMAND = f'{WATCHER} exec "$@" 3<&-'


class Process:
    """A running program whose output goes to a file.

    It is killed when its `with` block is left, or when this process ends for any reason.
    """

    def __init__(
        self,
        command: Sequence[object],
        log_file: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.log_file = log_file
        self._child = self._start(command, environment() if env is None else env, cwd)
        self.pid = self._child.pid

    def _start(
        self, command: Sequence[object], env: Mapping[str, str], cwd: Path | None
    ) -> subprocess.Popen[bytes]:
        with self.log_file.open("ab") as output:
            return subprocess.Popen(
                ["/bin/sh", "-c", _WATCHED_COMMAND, "sh", *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def log(self) -> str:
        """Return everything that the program has printed so far."""
        return self.log_file.read_text(errors="replace")

    def wait_until(self, check: Callable[[], _T | None], what: str, seconds: float = 90) -> _T:
        """Call `check` until it returns something true, and return that.

        If the program exits or the time runs out, raise an error that quotes the end of the log.
        """
        deadline = time.monotonic() + seconds
        while not (result := check()):
            if not self.running or time.monotonic() > deadline:
                why = f"{seconds:g} s passed" if self.running else "it exited"
                ending = "\n".join(self.log().splitlines()[-15:])
                raise BallastError(
                    f"Waited for {what}, but {why}. {self.log_file.name} ends:\n{ending}"
                )
            time.sleep(0.1)
        return result

    def kill(self) -> None:
        """Send SIGKILL to the program and to everything that it started."""
        pipe = self._child.stdin
        if pipe and not pipe.closed:
            # The watcher lives while the pipe is open, so the group's id cannot have been reused.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            pipe.close()
        self._child.wait()
