"""Argo CD's objects, as its installers and its controller shape them."""

import json
import time
from base64 import b64encode
from collections.abc import Mapping, Sequence
from enum import StrEnum

from ballast.demo.api import Json
from ballast.model.messages import timestamp

CLUSTER_LABEL = "argocd.argoproj.io/secret-type"
REPLICAS_VARIABLE = "ARGOCD_CONTROLLER_REPLICAS"
# The credential in every cluster Secret. Wherever else it shows up, it has leaked.
MARKER = "marker-credential-7f3a9c1e5b"

STOCK_SETTINGS = {
    "ARGOCD_RECONCILIATION_TIMEOUT": ("argocd-cm", "timeout.reconciliation"),
    "ARGOCD_RECONCILIATION_JITTER": ("argocd-cm", "timeout.reconciliation.jitter"),
    "ARGOCD_APPLICATION_NAMESPACES": ("argocd-cmd-params-cm", "application.namespaces"),
    "ARGOCD_CONTROLLER_SHARDING_ALGORITHM": (
        "argocd-cmd-params-cm",
        "controller.sharding.algorithm",
    ),
}


class InstallShape(StrEnum):
    """How Argo CD was installed. DYNAMIC is the Helm chart's Deployment."""

    PLAIN = "plain"
    HELM = "helm"
    OPERATOR = "operator"
    DYNAMIC = "dynamic"


def ago(seconds: float = 0) -> str:
    return timestamp(time.time() - seconds)


def server_of(cluster: str) -> str:
    """The default server URL of a cluster. Names under .invalid never resolve."""
    return f"https://{cluster}.invalid"


def encoded(data: Mapping[str, object]) -> Json:
    """Values as a Secret holds them. None stays None, which a merge patch reads as removal."""
    return {
        key: None
        if value is None
        else b64encode(value if isinstance(value, bytes) else str(value).encode()).decode()
        for key, value in data.items()
    }


def cluster_data(name: str) -> Json:
    return {"name": name, "server": server_of(name), "config": json.dumps({"bearerToken": MARKER})}


def application(name: str, destination: Mapping[str, str], resources: int = 0) -> Json:
    """A healthy Application that was reconciled just now."""
    managed = [{"version": "v1", "kind": "ConfigMap", "name": f"r{n}"} for n in range(resources)]
    return {
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "Application",
        "metadata": {"name": name},
        "spec": {
            "project": "default",
            "source": {"repoURL": "https://git.invalid/apps.git", "path": name},
            "destination": {"namespace": "default", **destination},
        },
        "status": {
            "reconciledAt": ago(),
            "sync": {"status": "Synced"},
            "health": {"status": "Healthy"},
            **({"resources": managed} if managed else {}),
        },
    }


def workload(
    shape: InstallShape, shards: int, metrics_port: int, env: Mapping[str, str], args: Sequence[str]
) -> Json:
    """The application controller's StatefulSet or Deployment."""
    charted = shape in (InstallShape.HELM, InstallShape.DYNAMIC)
    prefix = "example" if shape is InstallShape.OPERATOR else "cd-argocd" if charted else "argocd"
    name = f"{prefix}-application-controller"
    selector = {"app.kubernetes.io/name": "argocd-application-controller" if charted else name}
    if charted:
        selector["app.kubernetes.io/instance"] = "cd"
    labels = selector | {
        "app.kubernetes.io/component": "application-controller",
        "app.kubernetes.io/part-of": "argocd",
    }
    if charted:
        labels["app.kubernetes.io/managed-by"] = "Helm"

    literals = {REPLICAS_VARIABLE: str(shards)}
    if shape is InstallShape.DYNAMIC:
        literals = {"ARGOCD_ENABLE_DYNAMIC_CLUSTER_DISTRIBUTION": "true"}
    if charted:
        literals["ARGOCD_APPLICATION_CONTROLLER_NAME"] = name
    variables: list[Json] = [
        {
            "name": variable,
            "valueFrom": {"configMapKeyRef": {"name": source, "key": key, "optional": True}},
        }
        for variable, (source, key) in STOCK_SETTINGS.items()
        if shape is not InstallShape.OPERATOR and variable not in env
    ]
    variables += [{"name": key, "value": value} for key, value in {**literals, **env}.items()]

    program = ["argocd-application-controller", f"--metrics-port={metrics_port}", *args]
    container = {
        "name": "application-controller" if charted else "argocd-application-controller",
        "image": "argocd:v3.5.1",
        "command" if shape is InstallShape.OPERATOR else "args": program,
        "env": variables,
        "ports": [{"containerPort": metrics_port} | ({"name": "metrics"} if charted else {})],
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment" if shape is InstallShape.DYNAMIC else "StatefulSet",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "replicas": shards,
            "selector": {"matchLabels": selector},
            "template": {
                "metadata": {"labels": labels if charted else selector},
                "spec": {"containers": [container]},
            },
            **({} if shape is InstallShape.DYNAMIC else {"serviceName": name}),
        },
    }


def owner_reference(owner: Json) -> Json:
    return {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
        "controller": True,
    }


def pod_status(
    pod: Json, ip: str, ready: bool = True, crashed: str = "", seconds_ago: float = 0
) -> Json:
    """What a kubelet would report. `crashed` is the reason why the container last ended."""
    since = ago(seconds_ago)
    container = pod["spec"]["containers"][0]
    before = pod.get("status", {})
    restarts = sum(status["restartCount"] for status in before.get("containerStatuses", ()))
    ending = {"reason": crashed, "exitCode": 137, "finishedAt": since}
    backing_off = crashed and not ready
    return {
        "phase": "Running",
        "podIP": ip,
        "podIPs": [{"ip": ip}],
        "startTime": before.get("startTime", since),
        "conditions": [
            {"type": kind, "status": str(ready), "lastTransitionTime": since}
            for kind in ("ContainersReady", "Ready")
        ],
        "containerStatuses": [
            {
                "name": container["name"],
                "image": container["image"],
                "imageID": "",
                "ready": ready,
                "restartCount": restarts + bool(crashed),
                "state": {"waiting": {"reason": "CrashLoopBackOff"}}
                if backing_off
                else {"running": {"startedAt": since}},
                "lastState": {"terminated": ending} if crashed else {},
            }
        ],
    }
