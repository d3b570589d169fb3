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
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from ballast.model.messages import BallastError

T = TypeVar("T")
LOOPBACK = "127.0.0.1"

# The shell becomes the program, and leaves a watcher in its process group. The watcher reads a
# pipe that only we hold open, so it kills the group however we end, SIGKILL included.
WATCHER = "exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) &"
_TETHER = f'{WATCHER} exec "$@" 3<&-'

# Below the ports that kernels give to outgoing connections.
_PORTS = range(20_000, 26_000)
_claims: deque[socket.socket] = deque()


BALLAST = (sys.executable, "-m", "ballast")


def free_port() -> int:
    """A loopback port that is free for TCP and UDP, and that no other sandbox will pick soon."""
    while True:
        port = random.SystemRandom().choice(_PORTS)
        # Holding a twin port claims this one until its server has had time to bind it.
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
    """Our environment, less every way to reach a cluster other than through `kubeconfig`."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("KUBERNETES_", "HELM_KUBE", "ETCD_", "ARGOCD_"))
        and not name.lower().endswith("_proxy")
    }
    return kept | {"KUBECONFIG": str(kubeconfig)}


def answers(url: str) -> bool:
    """Whether a GET gives 200."""
    try:
        return urllib3.request("GET", url, retries=False, timeout=5).status == 200
    except urllib3.exceptions.HTTPError:
        return False


class Process:
    """A running program whose output goes to a file. Leaving its `with` block kills it."""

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
                ["/bin/sh", "-c", _TETHER, "sh", *map(str, command)],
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
        """Everything that it has printed so far."""
        return self.log_file.read_text(errors="replace")

    def wait(self, seconds: float = 30) -> int:
        """Wait for it to exit by itself, and return its exit code."""
        return self._child.wait(seconds)

    def wait_until(self, check: Callable[[], T | None], what: str, seconds: float = 90) -> T:
        """Poll until `check` gives something true. Fails with the log if the program exits."""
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

    def stop(self, seconds: float = 30) -> int:
        """SIGTERM, as the kubelet sends it. Returns the exit code."""
        self._child.terminate()
        try:
            return self.wait(seconds)
        finally:
            self.kill()

    def kill(self) -> None:
        """SIGKILL, for it and everything that it started."""
        tether = self._child.stdin
        if tether and not tether.closed:
            # While the tether is open the watcher lives, so the group's id is still ours.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            tether.close()
        self._child.wait()

    def freeze(self) -> None:
        self._child.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._child.send_signal(signal.SIGCONT)


class Operator(Process):
    """Also has all that a Process has: log, running, stop, kill, freeze, thaw and pid."""

    def __init__(
        self,
        namespace: str,
        kubeconfig: Path,
        log_file: Path,
        flags: Sequence[object] = (),
        program: Sequence[object] = BALLAST,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.port = free_port()
        self.address = f"{LOOPBACK}:{self.port}"
        self.url = f"http://{self.address}"
        run = ["run", "-n", namespace, "--kubeconfig", kubeconfig, "--listen", self.address]
        super().__init__(
            [*program, *run, *flags],
            log_file,
            {**environment(kubeconfig), **(env or {})},
            cwd=log_file.parent,
        )

    def wait_for(self, path: str = "/readyz") -> Self:
        """Wait until the path answers 200."""
        self.wait_until(lambda: answers(self.url + path), f"the operator's {path}", 60)
        return self

    def get(self, path: str) -> urllib3.BaseHTTPResponse:
        """The answer, with `.status`, `.data`, `.headers` and `.json()`."""
        return urllib3.request("GET", self.url + path, retries=False, timeout=10)

    def metrics(self) -> list[Sample]:
        """Every sample of /metrics, each with `.name`, `.labels` and `.value`."""
        families = text_string_to_metric_families(self.get("/metrics").data.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name: str, /, **labels: object) -> float | None:
        """The sum of the samples that have these labels, or None if there is no such sample."""
        wanted = {(label, str(value)) for label, value in labels.items()}
        values = [s.value for s in self.metrics() if s.name == name and wanted <= s.labels.items()]
        return sum(values) if values else None
