"""The demo's child process with more ways to signal it, and the operator as such a process."""

import signal

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from ballast.demo import processes as demo
from ballast.demo.processes import BALLAST, LOOPBACK, answers, environment, free_port


class Process(demo.Process):
    def wait(self, seconds=30):
        """Wait for the program to exit by itself, and return its exit code."""
        return self._child.wait(seconds)

    def stop(self, seconds=30):
        """Send SIGTERM, as a kubelet would, and return the exit code."""
        self._child.terminate()
        try:
            return self.wait(seconds)
        finally:
            self.kill()

    def freeze(self):
        self._child.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._child.send_signal(signal.SIGCONT)


class Operator(Process):
    """A running `ballast run`, with `flags` added, that listens on a free loopback port."""

    def __init__(self, namespace, kubeconfig, log_file, flags=(), program=BALLAST, env=None):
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

    def wait_for(self, path="/readyz"):
        """Wait until `path` answers with status 200, and return this operator."""
        self.wait_until(lambda: answers(self.url + path), f"the operator's {path}", 60)
        return self

    def get(self, path):
        """Return the answer to a GET, with `.status`, `.data`, `.headers` and `.json()`."""
        return urllib3.request("GET", self.url + path, retries=False, timeout=10)

    def metrics(self):
        """Return every sample of /metrics, each with `.name`, `.labels` and `.value`."""
        families = text_string_to_metric_families(self.get("/metrics").data.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, /, **labels):
        """Return the sum of the samples that have these labels, or None if there are none."""
        wanted = {(label, str(value)) for label, value in labels.items()}
        values = [s.value for s in self.metrics() if s.name == name and wanted <= s.labels.items()]
        return sum(values) if values else None
