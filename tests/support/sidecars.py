"""The real `ballast sidecar`, and the part of a pod's spec that stands for it."""

import json
from base64 import b64decode

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from ballast.demo.processes import BALLAST, LOOPBACK, answers, environment, free_port
from ballast.whatif.split import pod_parts
from tests.support.api import Client, Namespace
from tests.support.processes import Process
from tests.support.rbac import rule

# What Argo CD's own manifests give the application controller in its namespace.
CONTROLLER_RULES = [
    rule("secrets configmaps", "get list watch"),
    rule(
        "applications applicationsets appprojects",
        "create get list watch update patch delete",
        "argoproj.io",
    ),
    rule("events", "create list"),
    rule("deployments", "get list watch", "apps"),
]


class Sidecar(Process):
    def __init__(self, folder, upstream, sharing, shard, env=None):
        folder.mkdir(exist_ok=True)
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"
        address = f"{LOOPBACK}:{free_port()}"
        self.probes = f"http://{address}"
        flags = (f"--dir={folder}", f"--split={sharing}", f"--shard={shard}", f"--listen={address}")
        command = [*BALLAST, "sidecar", *flags, f"--kubeconfig={upstream}"]
        super().__init__(command, folder.with_suffix(".log"), environment() | (env or {}))
        self.wait_until(lambda: answers(f"{self.probes}/healthz"), "the sidecar")
        cluster = json.loads(self.kubeconfig.read_text())["clusters"][0]["cluster"]
        self.url, self.certificate = cluster["server"], folder.with_suffix(".crt")
        self.certificate.write_bytes(b64decode(cluster["certificate-authority-data"]))

    def seen_by(self, token, namespace):
        return Namespace(Client(self.url, self.certificate, token), namespace)

    def request(self, method, path, token="", headers=None, **options):
        headers = (headers or {}) | ({"Authorization": f"Bearer {token}"} if token else {})
        pool = urllib3.PoolManager(ca_certs=str(self.certificate), retries=False, timeout=60)
        return pool.request(method, self.url + path, headers=headers, **options)

    def count(self, result):
        page = urllib3.request("GET", f"{self.probes}/metrics").data.decode()
        samples = (s for family in text_string_to_metric_families(page) for s in family.samples)
        return next(s.value for s in samples if s.labels == {"result": result})


def put_in_template(argocd, sharing):
    """As `ballast split` prints it, or with None, taken out again. No Pod changes."""
    spec = argocd.controller.workload()["spec"]["template"]["spec"]
    parts, container = pod_parts([sharing], "ballast") if sharing else {}, spec["containers"][0]
    container["args"] = [each for each in container["args"] if "--kubeconfig" not in each]
    container["args"] += parts.get("extraArgs", ())
    container["volumeMounts"] = parts.get("volumeMounts", [])
    spec |= {key: parts.get(key) for key in ("initContainers", "volumes")}
    argocd.patch("statefulsets", argocd.controller.name, {"spec": {"template": {"spec": spec}}})


def was_ever_stored(plane, text):
    """etcd's log has every write."""
    logs = list((plane.folder / "etcd").rglob("*.wal"))
    assert logs
    return any(text.encode() in each.read_bytes() for each in logs)
