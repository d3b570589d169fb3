"""A stand-in Argo CD: real objects on a real API server, with no program behind them.

The functions build the objects as a stock install has them. `ArgoCD` creates clusters and
Applications, and reads back what Ballast wrote. `StandInController` keeps the Pods of the
application controller, since the control plane has no controller manager or kubelet to do that.
"""

import itertools
import json
import re
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from copy import deepcopy
from ipaddress import IPv4Address
from typing import Any, Literal

from ballast.demo.api import Client, Json, Namespace, in_parallel, path_of
from ballast.model.messages import timestamp


def ago(seconds: float = 0) -> str:
    """Return the Kubernetes timestamp of so many seconds ago."""
    return timestamp(time.time() - seconds)


# Clusters, Applications and the policy

CLUSTER_LABEL = "argocd.argoproj.io/secret-type"
# The stand-in's own label, by which it finds a cluster's Applications.
APP_LABEL = "sandbox.ballast.dev/cluster"
POLICY = "default"


def server_of(cluster: str) -> str:
    """Return a made-up cluster's server URL. Names under .invalid never resolve."""
    return f"https://{cluster}.invalid"


def encoded(data: Mapping[str, object]) -> Json:
    """Return `data` in base64, as a Secret holds it. None stays, for removals in a merge patch."""
    return {key: None if value is None else _base64(value) for key, value in data.items()}


def _base64(value: object) -> str:
    return b64encode(value if isinstance(value, bytes) else str(value).encode()).decode()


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


class ArgoCD(Namespace):
    """A new namespace for Argo CD's objects. A cluster goes by the name of its Secret."""

    def __init__(self, api: Client, namespace: str) -> None:
        super().__init__(api, namespace)
        api.create(path_of("namespaces"), {"metadata": {"name": namespace}})
        self._serial = itertools.count()

    def add_cluster(self, name: str) -> Json:
        """Create a cluster's Secret, which names no shard, and return it."""
        metadata = {"name": name, "labels": {CLUSTER_LABEL: "cluster"}}
        config = json.dumps({"bearerToken": "made-up"})
        data = encoded({"name": name, "server": server_of(name), "config": config})
        return self.create("secrets", {"metadata": metadata, "data": data})

    def add_apps(self, cluster: str, count: int) -> None:
        """Create `count` more Applications for a cluster."""
        destination = {"server": server_of(cluster)}
        apps = [application(self._next_app_name(cluster), destination) for _ in range(count)]
        in_parallel(lambda app: self._create_app(cluster, app), apps)

    def _next_app_name(self, cluster: str) -> str:
        return f"{cluster}-{next(self._serial)}"

    def _create_app(self, cluster: str, app: Json) -> None:
        app["metadata"]["labels"] = {APP_LABEL: cluster}
        self.create("applications", app)

    def apps(self, cluster: str = "") -> list[Json]:
        """Return the Applications that were added for one cluster, or for all."""
        selector = f"{APP_LABEL}={cluster}" if cluster else APP_LABEL
        return self.items("applications", labelSelector=selector)

    def reconcile_one_app(self, cluster: str) -> None:
        """Mark one of a cluster's Applications as reconciled now, which confirms a move."""
        if apps := self.apps(cluster):
            self.patch("applications", apps[0]["metadata"]["name"], reconciled_patch())

    def secrets(self) -> dict[str, Json]:
        """Return the cluster Secrets by name."""
        found = self.items("secrets", labelSelector=f"{CLUSTER_LABEL}=cluster")
        return {secret["metadata"]["name"]: secret for secret in found}

    def shards(self) -> dict[str, int | str | None]:
        """Return each Secret's `data.shard`: a number, the text if it is no number, or None."""
        return {name: _shard_in(secret) for name, secret in self.secrets().items()}

    def shard_configmaps(self) -> dict[int, Json]:
        """Return the ConfigMap that Ballast publishes for each shard."""
        found = self.items("configmaps", labelSelector="ballast.dev/shard")
        return {int(each["metadata"]["labels"]["ballast.dev/shard"]): each for each in found}

    def published(self) -> dict[str, int]:
        """Return each cluster's shard according to the shard ConfigMaps."""
        return {
            cluster["name"]: shard
            for shard, configmap in self.shard_configmaps().items()
            for cluster in json.loads(configmap["data"]["clusters.json"])
        }

    def status(self, name: str = POLICY) -> Json:
        """Return a policy's status, or an empty one until it reflects the latest spec."""
        policy = self.get("shardpolicies", name)
        status: Json = policy.get("status", {})
        generation = policy["metadata"]["generation"]
        return status if status.get("observedGeneration") == generation else {}

    def holds(self, kind: str) -> bool:
        """Return whether a condition of the policy is True: `holds("Ready")`."""
        conditions = self.status().get("conditions", ())
        return any(each["type"] == kind and each["status"] == "True" for each in conditions)


def _shard_in(secret: Json) -> int | str | None:
    if "shard" not in secret.get("data", {}):
        return None
    text = b64decode(secret["data"]["shard"]).decode(errors="replace")
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text


# The application controller

REPLICAS_VARIABLE = "ARGOCD_CONTROLLER_REPLICAS"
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
    name = "argocd-application-controller"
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


def owner_reference(owner: Json) -> Json:
    """Return the entry of `ownerReferences` that names `owner` as an object's controller."""
    return {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
        "controller": True,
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


class StandInController:
    """Creates the controller's workload, and acts as its StatefulSet controller and kubelet.

    The Pods run nothing, so nothing answers at the metrics address that each of them names.
    """

    plural = "statefulsets"
    _revision_label = "controller-revision-hash"

    def __init__(self, home: Namespace, workload: Json) -> None:
        self._home = home
        self.name: str = workload["metadata"]["name"]
        home.create(self.plural, workload)

    def workload(self) -> Json:
        """Return the workload as it is stored now."""
        return self._home.get(self.plural, self.name)

    def pods(self) -> dict[int, Json]:
        """Return the Pods that the workload selects, by shard, whoever created them."""
        labels = self.workload()["spec"]["selector"]["matchLabels"]
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        found = self._home.items("pods", labelSelector=selector)
        return {self._shard_of(pod): pod for pod in found}

    def start_all(self, seconds_ago: float = 0) -> None:
        """Create the Pods of a workload that has none, as ready since `seconds_ago`."""
        workload = self.workload()
        shards = range(workload["spec"]["replicas"])
        in_parallel(lambda shard: self._create_ready_pod(workload, shard, seconds_ago), shards)
        self._update_status()

    def scale(self, shards: int) -> None:
        """Set the replicas and the shard count in the Pods' environment, and roll that out."""
        template = self.workload()["spec"]["template"]
        for variable in template["spec"]["containers"][0]["env"]:
            if variable["name"] == REPLICAS_VARIABLE:
                variable["value"] = str(shards)
        spec = {"replicas": shards, "template": template}
        self._home.patch(self.plural, self.name, {"spec": spec})
        self.roll()

    def roll(self) -> None:
        """Create, replace and delete Pods until they match the workload."""
        self._update_status()
        for action, shard in self._rollout_steps():
            if action == "delete":
                self.delete_pod(shard)
            else:
                self._create_ready_pod(self.workload(), shard)
                self._update_status()

    def _rollout_steps(self) -> list[tuple[Literal["create", "delete"], int]]:
        """Return what a StatefulSet would do to its Pods, in order.

        It creates the missing Pods. Then, from the highest shard down, it deletes the surplus
        Pods and replaces the outdated ones.
        """
        workload = self.workload()
        pods = self.pods()
        wanted = range(workload["spec"]["replicas"])
        steps: list[tuple[Literal["create", "delete"], int]] = [
            ("create", shard) for shard in wanted if shard not in pods
        ]
        for shard in sorted(pods, reverse=True):
            if shard not in wanted:
                steps.append(("delete", shard))
            elif self._revision_of(pods[shard]) != self._revision(workload):
                steps += [("delete", shard), ("create", shard)]
        return steps

    def delete_pod(self, shard: int) -> None:
        """Delete a shard's Pod, without replacing it."""
        self._home.delete("pods", self.pods()[shard]["metadata"]["name"])
        self._update_status()

    def _create_ready_pod(self, workload: Json, shard: int, seconds_ago: float = 0) -> None:
        pod = self._home.create("pods", self._pod_manifest(workload, shard))
        self._set_pod_status(pod, ready_status(pod, pod_ip(shard), seconds_ago))

    def _set_pod_status(self, pod: Json, status: Json) -> None:
        self._home.patch("pods", f"{pod['metadata']['name']}/status", {"status": status})

    def _pod_manifest(self, workload: Json, shard: int) -> Json:
        pod: Json = deepcopy(workload["spec"]["template"])
        metadata = pod["metadata"]
        metadata["name"] = f"{self.name}-{shard}"
        metadata["labels"] |= {
            self._revision_label: self._revision(workload),
            "apps.kubernetes.io/pod-index": str(shard),
            "statefulset.kubernetes.io/pod-name": metadata["name"],
        }
        metadata["ownerReferences"] = [owner_reference(workload)]
        return pod

    def _shard_of(self, pod: Json) -> int:
        return int(pod["metadata"]["name"].rpartition("-")[2])

    def _revision(self, workload: Json) -> str:
        """Return a name for the workload's Pod template, which changes when the template does."""
        digest = zlib.crc32(json.dumps(workload["spec"]["template"], sort_keys=True).encode())
        return f"{self.name}-{digest:08x}"

    def _revision_of(self, pod: Json) -> str:
        return str(pod["metadata"]["labels"][self._revision_label])

    def _update_status(self) -> None:
        """Write the workload's status from its Pods."""
        status = self._status(self.workload(), self.pods())
        self._home.patch(self.plural, f"{self.name}/status", {"status": status})

    def _status(self, workload: Json, pods: Mapping[int, Json]) -> Json:
        """Return a StatefulSet's status. Its current revision changes when a rollout is done."""
        revision = self._revision(workload)
        revisions = [self._revision_of(pod) for pod in pods.values()]
        ready = sum(map(_is_ready, pods.values()))
        done = revisions.count(revision) == len(pods) == ready == workload["spec"]["replicas"]
        current = revision if done else workload["status"].get("currentRevision", revision)
        return {
            "observedGeneration": workload["metadata"]["generation"],
            "replicas": len(pods),
            "readyReplicas": ready,
            "availableReplicas": ready,
            "updatedReplicas": revisions.count(revision),
            "updateRevision": revision,
            "currentRevision": current,
            "currentReplicas": revisions.count(current),
        }


def _is_ready(pod: Json) -> bool:
    return any(status["ready"] for status in pod["status"].get("containerStatuses", ()))
