"""A stand-in Argo CD: real objects on a real API server, with no program behind them.

The functions build the objects as a stock install has them. `roll` keeps the Pods of the
application controller, since the control plane has no controller manager or kubelet to do that.
"""

import json
import time
import zlib
from collections.abc import Mapping
from ipaddress import IPv4Address
from typing import Any

from ballast.demo.api import Client, Json, path_of
from ballast.discovery.workloads import PROGRAM
from ballast.model.messages import timestamp
from ballast.model.names import REPLICAS_VARIABLE, REVISION_LABEL


def ago(seconds: float = 0) -> str:
    """Return the Kubernetes timestamp of so many seconds ago."""
    return timestamp(time.time() - seconds)


# Clusters, Applications and the policy

POLICY = "default"


def server_of(cluster: str) -> str:
    """Return a made-up cluster's server URL. Names under .invalid never resolve."""
    return f"https://{cluster}.invalid"


def application(name: str, destination: Mapping[str, str]) -> Json:
    """Return a healthy Application that was reconciled a few seconds ago."""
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
            "reconciledAt": ago(5),
            "sync": {"status": "Synced"},
            "health": {"status": "Healthy"},
        },
    }


def reconciled_patch(seconds_ago: float = 0) -> Json:
    """Return what a shard writes on reconciling an Application: the time, and no refresh due."""
    return {
        "metadata": {"annotations": {"argocd.argoproj.io/refresh": None}},
        "status": {"reconciledAt": ago(seconds_ago)},
    }


def shard_policy(name: str = POLICY, **spec: Any) -> Json:
    """Return a ShardPolicy with this spec."""
    return {
        "apiVersion": "ballast.dev/v1alpha1",
        "kind": "ShardPolicy",
        "metadata": {"name": name},
        "spec": spec,
    }


# The application controller

# The variables that a stock controller takes from a ConfigMap, each with that ConfigMap and key.
STOCK_SETTINGS = {
    "ARGOCD_RECONCILIATION_TIMEOUT": ("argocd-cm", "timeout.reconciliation"),
    "ARGOCD_RECONCILIATION_JITTER": ("argocd-cm", "timeout.reconciliation.jitter"),
    "ARGOCD_APPLICATION_NAMESPACES": ("argocd-cmd-params-cm", "application.namespaces"),
    "ARGOCD_CONTROLLER_SHARDING_ALGORITHM": (
        "argocd-cmd-params-cm",
        "controller.sharding.algorithm",
    ),
}


def stateful_set(shards: int, metrics_port: int) -> Json:
    """Return the application controller's StatefulSet, as Argo CD's plain manifests have it."""
    name = PROGRAM
    selector = {"app.kubernetes.io/name": name}
    labels = selector | {
        "app.kubernetes.io/component": "application-controller",
        "app.kubernetes.io/part-of": "argocd",
    }
    settings = [
        {
            "name": variable,
            "valueFrom": {"configMapKeyRef": {"name": source, "key": key, "optional": True}},
        }
        for variable, (source, key) in STOCK_SETTINGS.items()
    ]
    container = {
        "name": name,
        "image": "argocd:v3.5.1",
        "args": [name, f"--metrics-port={metrics_port}"],
        "env": [*settings, {"name": REPLICAS_VARIABLE, "value": str(shards)}],
        "ports": [{"containerPort": metrics_port}],
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "replicas": shards,
            "selector": {"matchLabels": selector},
            "template": {"metadata": {"labels": selector}, "spec": {"containers": [container]}},
            "serviceName": name,
        },
    }


def pod_ip(shard: int) -> str:
    """Return the loopback address of a shard's Pod."""
    return str(IPv4Address("127.0.1.1") + shard)


def ready_status(pod: Json, ip: str, seconds_ago: float = 0) -> Json:
    """Return the status that a kubelet reports for a Pod that became ready `seconds_ago`."""
    since = ago(seconds_ago)
    container = pod["spec"]["containers"][0]
    return {
        "phase": "Running",
        "podIP": ip,
        "podIPs": [{"ip": ip}],
        "startTime": since,
        "conditions": [
            {"type": kind, "status": "True", "lastTransitionTime": since}
            for kind in ("ContainersReady", "Ready")
        ],
        "containerStatuses": [
            {
                "name": container["name"],
                "image": container["image"],
                "imageID": "",
                "ready": True,
                "restartCount": 0,
                "state": {"running": {"startedAt": since}},
                "lastState": {},
            }
        ],
    }


def roll(api: Client, namespace: str, seconds_ago: float = 0) -> None:
    """Replace, add and delete Pods until they match the controller's StatefulSet."""
    spec = api.get(path_of("statefulsets", PROGRAM, namespace))["spec"]
    pod, pods = spec["template"], path_of("pods", "", namespace)
    revision = str(zlib.crc32(json.dumps(pod).encode()))
    pod["metadata"]["labels"][REVISION_LABEL] = revision
    labels = {each["metadata"]["name"]: each["metadata"].get("labels") for each in api.items(pods)}
    for shard in reversed(range(max(spec["replicas"], len(labels)))):
        name = pod["metadata"]["name"] = f"{PROGRAM}-{shard}"
        if shard >= spec["replicas"] or labels.get(name) != pod["metadata"]["labels"]:
            api.delete(f"{pods}/{name}")
            if shard < spec["replicas"]:
                status = ready_status(api.create(pods, pod), pod_ip(shard), seconds_ago)
                api.patch(f"{pods}/{name}/status", {"status": status})
