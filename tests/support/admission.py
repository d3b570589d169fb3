"""Real admission in one namespace: a policy that denies, and a webhook on loopback that mutates."""

import base64
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ballast.demo.argocd import server_of
from ballast.demo.processes import LOOPBACK
from ballast.model.names import SECRET_TYPE_LABEL
from tests.generated.chart import CHART
from tests.support.manifests import encoded
from tests.support.waiting import eventually

ROOT = "/apis/admissionregistration.k8s.io/v1"
# What kube-apiserver 1.34 needs to serve MutatingAdmissionPolicy.
MUTATING = (
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
)


def install_admission(plane, argocd):
    """The chart, with no ShardPolicy and no pod."""
    values = "admission.enabled=true,policy.create=false,dashboard.enabled=false"
    flags = ("--skip-crds", "--set", values)
    done = plane.run("helm", "install", "ballast", CHART, *flags, namespace=argocd.namespace)
    assert done.returncode == 0, done.stderr
    argocd.delete("deployments", "ballast")


def would_get(argocd, name="trial", **fields):
    """The shard of a cluster Secret, if one were created now."""
    data = encoded({"name": name, "server": fields.pop("server", server_of(name))})
    labels = {SECRET_TYPE_LABEL: "cluster", **fields.pop("labels", {})}
    secret = {"metadata": {"name": name, "labels": labels}, "data": data, **fields}
    value = argocd.create("secrets", secret, dryRun="All")["data"].get("shard")
    return value and int(base64.b64decode(value))


def until_admitting(argocd):
    """The API server takes a moment to load a policy."""
    eventually(lambda: would_get(argocd) is not None, 60)


def _scope(argocd, plural):
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"]}
    selector = {"matchLabels": {"kubernetes.io/metadata.name": argocd.namespace}}
    return [rule | {"resources": [plural]}], selector


@contextmanager
def denying(argocd, plural, name, reason="Invalid"):
    """Updates of that object get 422, as by default, or 403 with the reason Forbidden."""
    rules, selector = _scope(argocd, plural)
    named = {"metadata": {"name": argocd.namespace}}
    policy = {
        "matchConstraints": {"resourceRules": rules, "namespaceSelector": selector},
        "validations": [
            {
                "expression": f"object.metadata.name != '{name}'",
                "message": "frozen",
                "reason": reason,
            }
        ],
    }
    binding = {"policyName": argocd.namespace, "validationActions": ["Deny"]}
    argocd.api.create(f"{ROOT}/validatingadmissionpolicies", named | {"spec": policy})
    argocd.api.create(f"{ROOT}/validatingadmissionpolicybindings", named | {"spec": binding})
    try:
        yield
    finally:
        argocd.api.delete(f"{ROOT}/validatingadmissionpolicybindings/{argocd.namespace}")
        argocd.api.delete(f"{ROOT}/validatingadmissionpolicies/{argocd.namespace}")


class _Undo(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request, part = review.pop("request"), self.server.part
        patch = [{"op": "replace", "path": f"/{part}", "value": request["oldObject"][part]}]
        response = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch"}
        response["patch"] = base64.b64encode(json.dumps(patch).encode()).decode()
        self.server.calls.append(request["name"])
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review | {"response": response}).encode())

    def log_message(self, *_):
        pass


@contextmanager
def undoing(plane, argocd, plural, part):
    """Updates are accepted, but `part` stays as it was. Gives the names that it has seen."""
    server = ThreadingHTTPServer((LOOPBACK, 0), _Undo)
    server.part, server.calls = part, []
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(plane.certificate, plane.key)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    rules, selector = _scope(argocd, plural)
    webhook = {
        "name": "undo.example.com",
        "rules": rules,
        "namespaceSelector": selector,
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
        "clientConfig": {
            "url": f"https://{LOOPBACK}:{server.server_port}/",
            "caBundle": base64.b64encode(plane.certificate.read_bytes()).decode(),
        },
    }
    path = f"{ROOT}/mutatingwebhookconfigurations"
    argocd.api.create(path, {"metadata": {"name": argocd.namespace}, "webhooks": [webhook]})
    try:
        yield server.calls
    finally:
        argocd.api.delete(f"{path}/{argocd.namespace}")
        server.shutdown()
        server.server_close()
