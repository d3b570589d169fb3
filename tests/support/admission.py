"""Real admission in one namespace: a policy that denies, and a webhook on loopback that mutates."""

import base64
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ballast.sandbox.processes import LOOPBACK

ROOT = "/apis/admissionregistration.k8s.io/v1"


def _scope(argocd, plural):
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"]}
    selector = {"matchLabels": {"kubernetes.io/metadata.name": argocd.namespace}}
    return [rule | {"resources": [plural]}], selector


@contextmanager
def denying(argocd, plural, name):
    """Updates of that object get 422, which is a ValidatingAdmissionPolicy's default."""
    rules, selector = _scope(argocd, plural)
    named = {"metadata": {"name": argocd.namespace}}
    policy = {
        "matchConstraints": {"resourceRules": rules, "namespaceSelector": selector},
        "validations": [{"expression": f"object.metadata.name != '{name}'", "message": "frozen"}],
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
