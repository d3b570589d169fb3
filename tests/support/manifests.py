"""Argo CD's objects in the variants that tests need, built from the demo's plain ones."""

import json
from base64 import b64encode
from enum import StrEnum

from ballast.demo import argocd as demo
from ballast.demo.argocd import ago, server_of
from ballast.model.names import REPLICAS_VARIABLE, SECRET_TYPE_LABEL

# The credential in every cluster Secret. Wherever else it shows up, it has leaked.
MARKER = "marker-credential-7f3a9c1e5b"


def cluster_data(name):
    """Return the data of a cluster's Secret, not yet encoded, with MARKER as its credential."""
    return {"name": name, "server": server_of(name), "config": json.dumps({"bearerToken": MARKER})}


def cluster_secret(name, data, labels=None, annotations=None, immutable=False):
    """Return a cluster's Secret. `data` overrides keys of `cluster_data`; None leaves one out."""
    values = encoded({**cluster_data(name), **data})
    return {
        "metadata": {
            "name": name,
            "labels": {SECRET_TYPE_LABEL: "cluster", **(labels or {})},
            "annotations": annotations,
        },
        "data": {key: value for key, value in values.items() if value is not None},
        "immutable": immutable or None,
    }


def application(name, destination, resources=0):
    """Return a healthy Application whose status lists so many managed resources."""
    app = demo.application(name, destination)
    if resources:
        app["status"]["resources"] = [
            {"version": "v1", "kind": "ConfigMap", "name": f"r{n}"} for n in range(resources)
        ]
    return app


class InstallShape(StrEnum):
    """How Argo CD was installed. DYNAMIC is the Helm chart's Deployment."""

    PLAIN = "plain"
    HELM = "helm"
    OPERATOR = "operator"
    DYNAMIC = "dynamic"


def workload(shape, shards, metrics_port, env, args):
    """Return the controller's StatefulSet or Deployment, with `env` and `args` added."""
    manifest = demo.stateful_set(shards, metrics_port)
    container = _container(manifest)
    container["args"] += args
    from_configmaps = [
        variable
        for variable in container["env"]
        if "valueFrom" in variable and variable["name"] not in env
    ]
    literals = {REPLICAS_VARIABLE: str(shards)}

    if shape is InstallShape.OPERATOR:
        name = "example-application-controller"
        _rename(manifest, name, {"app.kubernetes.io/name": name})
        container["command"] = container.pop("args")
        from_configmaps = []
    if shape in (InstallShape.HELM, InstallShape.DYNAMIC):
        _as_helm_release(manifest)
        if shape is InstallShape.DYNAMIC:
            manifest["kind"] = "Deployment"
            del manifest["spec"]["serviceName"]
            literals = {"ARGOCD_ENABLE_DYNAMIC_CLUSTER_DISTRIBUTION": "true"}
        literals["ARGOCD_APPLICATION_CONTROLLER_NAME"] = manifest["metadata"]["name"]

    literals.update(env)
    container["env"] = from_configmaps + [{"name": k, "value": v} for k, v in literals.items()]
    return manifest


def _container(manifest):
    return manifest["spec"]["template"]["spec"]["containers"][0]


def _rename(manifest, name, selector):
    manifest["metadata"]["name"] = name
    manifest["metadata"]["labels"] |= selector
    manifest["spec"]["serviceName"] = name
    manifest["spec"]["selector"]["matchLabels"] = selector
    manifest["spec"]["template"]["metadata"]["labels"] = selector


def _as_helm_release(manifest):
    """Give the StatefulSet the names and labels that it has in a Helm release called "cd"."""
    selector = manifest["spec"]["selector"]["matchLabels"] | {"app.kubernetes.io/instance": "cd"}
    _rename(manifest, "cd-argocd-application-controller", selector)
    labels = manifest["metadata"]["labels"]
    labels["app.kubernetes.io/managed-by"] = "Helm"
    manifest["spec"]["template"]["metadata"]["labels"] = labels
    container = _container(manifest)
    container["name"] = "application-controller"
    container["ports"][0]["name"] = "metrics"


def pod_status(pod, ip, ready=True, crashed="", seconds_ago=0):
    """Return a Pod's next status. `crashed` is the reason why its container just ended."""
    status = demo.ready_status(pod, ip, seconds_ago)
    before = pod.get("status", {})
    status["startTime"] = before.get("startTime", status["startTime"])
    for condition in status["conditions"]:
        condition["status"] = str(ready)

    container = status["containerStatuses"][0]
    container["ready"] = ready
    container["restartCount"] = sum(s["restartCount"] for s in before.get("containerStatuses", ()))
    if crashed:
        container["restartCount"] += 1
        code = 137 if crashed == "OOMKilled" else 2
        ending = {"reason": crashed, "exitCode": code, "finishedAt": ago(seconds_ago)}
        container["lastState"] = {"terminated": ending}
        if not ready:
            container["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
    return status


def encoded(data):
    """Return `data` in base64, as a Secret holds it. None stays, for removals in a merge patch."""
    return {key: None if value is None else _base64(value) for key, value in data.items()}


def _base64(value):
    return b64encode(value if isinstance(value, bytes) else str(value).encode()).decode()
