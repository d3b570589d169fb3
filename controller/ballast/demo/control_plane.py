"""A real etcd and kube-apiserver on loopback, with the CRDs of Ballast and Argo CD."""

import json
import secrets
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

import urllib3

from ballast.demo.api import Client, Json, RequestFailed, path_of
from ballast.demo.binaries import binary
from ballast.demo.processes import LOOPBACK, Process, answers, environment, free_port
from ballast.views.crd import manifest


def definitions() -> list[Json]:
    """Return the CRDs of every custom resource that the operator reads."""
    return [
        schemaless("Application", "v1alpha1"),
        schemaless("AppProject", "v1alpha1"),
        schemaless("ArgoCD", "v1beta1"),
        manifest(),
    ]


def schemaless(kind: str, version: str) -> Json:
    """Return a CRD for one of Argo CD's kinds that accepts any content.

    Like Argo CD's own CRD for Applications, it has no status subresource, so a change to an
    object's status raises its generation.
    """
    plural = f"{kind.lower()}s"
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.argoproj.io"},
        "spec": {
            "group": "argoproj.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {
                    "name": version,
                    "served": True,
                    "storage": True,
                    "schema": {"openAPIV3Schema": anything},
                }
            ],
        },
    }


class ControlPlane:
    """A control plane that runs inside a `with` block, with its data and logs in `folder`.

    `api` is a client with every right. There is no scheduler, controller manager or kubelet.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.port = free_port()
        self.url = f"https://{LOOPBACK}:{self.port}"
        self.token = secrets.token_hex(16)
        # kube-apiserver writes these two files when it first starts. The first also holds its CA.
        self.certificate = folder / "certs" / "apiserver.crt"
        self.key = folder / "certs" / "apiserver.key"
        self.api = Client(self.url, self.certificate, self.token)
        self.etcd_url = f"http://{LOOPBACK}:{free_port()}"
        self._processes = ExitStack()

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        try:
            self.start_etcd()
            self.start_apiserver()
            self.install_crds(self._initial_crds())
        except BaseException:
            self._processes.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._processes.close()

    def _start(
        self, command: Sequence[object], log_name: str, env: Mapping[str, str] | None = None
    ) -> Process:
        """Start a program that is killed when the control plane stops."""
        return self._processes.enter_context(Process(command, self.folder / log_name, env))

    def start_etcd(self) -> None:
        """Start etcd, and wait until it is healthy."""
        peer = f"http://{LOOPBACK}:{free_port()}"
        command = [
            binary("etcd"),
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        ]
        env = environment() | {"ETCD_UNSUPPORTED_ARCH": "arm64"}
        self.etcd = self._start(command, "etcd.log", env)
        self.etcd.wait_until(lambda: answers(f"{self.etcd_url}/health"), "etcd to start")

    def start_apiserver(self) -> None:
        """Start kube-apiserver, always on the same port, and wait until it is ready."""
        self.apiserver = self._start(self._apiserver_command(), "kube-apiserver.log")
        self.apiserver.wait_until(lambda: self._serves("/readyz"), "kube-apiserver to start")

    def _apiserver_command(self) -> list[object]:
        return [
            binary("kube-apiserver"),
            f"--etcd-servers={self.etcd_url}",
            f"--cert-dir={self.certificate.parent}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            f"--secure-port={self.port}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/16",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self.key}",
            f"--service-account-signing-key-file={self.key}",
            # No controller makes the default ServiceAccount that this plugin would demand.
            "--disable-admission-plugins=ServiceAccount",
        ]

    def _initial_crds(self) -> Sequence[Json]:
        return definitions()

    def install_crds(self, crds: Sequence[Json]) -> None:
        """Create CRDs, and wait until they are served."""
        for crd in crds:
            self.api.create(path_of("customresourcedefinitions"), crd)
        for spec in (crd["spec"] for crd in crds):
            path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
            self.apiserver.wait_until(partial(self._serves, path), f"{path} to be served")

    def _serves(self, path: str) -> bool:
        try:
            self.api.request("GET", path)
        except (RequestFailed, urllib3.exceptions.HTTPError):
            return False
        return True

    def kubeconfig(self, namespace: str = "default") -> Path:
        """Write a new kubeconfig for the administrator, and return its path."""
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        context = {"cluster": "sandbox", "user": "sandbox", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": {"token": self.token}}],
            "contexts": [{"name": "sandbox", "context": context}],
        }
        with tempfile.NamedTemporaryFile(
            "w", dir=self.folder, prefix="kubeconfig-", delete=False
        ) as file:
            json.dump(config, file)
        return Path(file.name)

    def run(
        self, program: str, *args: object, namespace: str = "default", stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        """Run "kubectl" or "helm" as the administrator, with none of the user's own settings."""
        home = self.folder / "home"
        env = {
            name: value
            for name, value in environment(self.kubeconfig(namespace)).items()
            if not name.startswith(("XDG_", "HELM_", "KUBERC", "KUBECACHEDIR"))
        }
        return subprocess.run(
            [binary(program), *map(str, args)],
            input=stdin,
            env=env | {"HOME": str(home)},
            capture_output=True,
            text=True,
            timeout=120,
        )
