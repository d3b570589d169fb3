"""The demo's control plane, with options, restarts and the real kube-controller-manager."""

import json

from ballast.demo import control_plane as demo
from ballast.demo.binaries import binary
from tests.support.api import Client
from tests.support.processes import Process


def schemaless(kind, version, status=False):
    """Return a CRD for one of Argo CD's kinds, with a status subresource if `status` is set."""
    crd = demo.schemaless(kind, version)
    if status:
        crd["spec"]["versions"][0]["subresources"] = {"status": {}}
    return crd


class ControlPlane(demo.ControlPlane):
    """`flags` are added to kube-apiserver's, and `crds` replaces the demo's `definitions()`."""

    def __init__(self, folder, flags=(), crds=None):
        super().__init__(folder)
        self.api = Client(self.url, self.certificate, self.token)
        self._flags = flags
        self._crds = crds

    def _start(self, command, log_name, env=None):
        # Unlike the demo's Process, this one can be stopped gracefully.
        return self._processes.enter_context(Process(command, self.folder / log_name, env))

    def _apiserver_command(self):
        return [*super()._apiserver_command(), *self._flags]

    def _initial_crds(self):
        return super()._initial_crds() if self._crds is None else self._crds

    def stop_apiserver(self):
        """Kill kube-apiserver. `start_apiserver` brings it back with the same port and data."""
        self.apiserver.kill()

    def kubeconfig(self, namespace="default", token="", url=""):
        """Write a new kubeconfig, with another token or server if given, and return its path."""
        path = super().kubeconfig(namespace)
        config = json.loads(path.read_text())
        config["users"][0]["user"]["token"] = token or self.token
        config["clusters"][0]["cluster"]["server"] = url or self.url
        path.write_text(json.dumps(config))
        return path

    def controller_manager(self):
        """Start the real kube-controller-manager's workload controllers. It opens no port."""
        command = [
            binary("kube-controller-manager"),
            f"--kubeconfig={self.kubeconfig()}",
            "--controllers=statefulset,deployment,replicaset,garbagecollector",
            "--leader-elect=false",
            "--secure-port=0",
            f"--flex-volume-plugin-dir={self.folder / 'volume-plugins'}",
        ]
        return self._start(command, "kube-controller-manager.log")
