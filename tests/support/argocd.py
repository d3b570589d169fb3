"""A stand-in Argo CD, with everything that tests do to it and read from it."""

import itertools
import json
import re
from base64 import b64decode
from collections import Counter
from collections.abc import Mapping

from ballast.demo import argocd as demo
from ballast.demo.api import in_parallel, path_of
from ballast.demo.argocd import POLICY, ago, server_of
from ballast.model.names import SECRET_TYPE_LABEL
from tests.support import manifests
from tests.support.api import Namespace
from tests.support.controller import create_controller
from tests.support.manifests import InstallShape, encoded

# The stand-in's own label, by which it finds a cluster's Applications.
APP_LABEL = "sandbox.ballast.dev/cluster"


class ArgoCD(Namespace):
    """A new namespace for Argo CD's objects. A cluster goes by the name of its Secret.

    For anything not covered here, use Namespace's get, find, items, create, patch and delete.
    """

    def __init__(self, api, namespace):
        super().__init__(api, namespace)
        api.create(path_of("namespaces"), {"metadata": {"name": namespace}})
        self._serial = itertools.count()
        self._servers = {}

    # Installing and configuring

    def install(self, shards, shape=InstallShape.PLAIN, env=None, args=(), pods=True):
        """Create the controller's workload, with Pods that have been ready for an hour.

        `shape` is "plain", "helm", "operator" or "dynamic". Say `pods=False` where the real
        kube-controller-manager makes them. The result is also kept as `.controller`.
        """
        self.controller = create_controller(self, shards, InstallShape(shape), env or {}, args)
        if pods:
            self.controller.start_all(seconds_ago=3600)
        return self.controller

    def configure(self, configmap, data):
        """Set keys of "argocd-cm" or "argocd-cmd-params-cm", or of any other ConfigMap."""
        labels = {"app.kubernetes.io/name": configmap, "app.kubernetes.io/part-of": "argocd"}
        self.upsert("configmaps", {"metadata": {"name": configmap, "labels": labels}, "data": data})

    def set_project(self, name="default", **spec):
        """Create or change an AppProject: `set_project(sourceNamespaces=["team-*"])`."""
        kind = {"apiVersion": "argoproj.io/v1alpha1", "kind": "AppProject"}
        self.upsert("appprojects", {**kind, "metadata": {"name": name}, "spec": spec})

    def set_policy(self, name=POLICY, **spec):
        """Create the ShardPolicy, or merge into its spec: `set_policy(mode="Observe")`."""
        return self.upsert("shardpolicies", demo.shard_policy(name, **spec))

    # Clusters

    def add_cluster(
        self,
        name,
        apps=0,
        shard=None,
        server="",
        labels=None,
        annotations=None,
        data=None,
        immutable=False,
    ):
        """Create a cluster's Secret, then its Applications, and return the Secret.

        `data` overrides keys of the Secret; None leaves one out. The credential is MARKER.
        """
        self._servers[name] = server or server_of(name)
        data = {"server": self._servers[name], "shard": shard, **(data or {})}
        body = manifests.cluster_secret(name, data, labels, annotations, immutable)
        secret = self.create("secrets", body)
        self.add_apps(name, apps)
        return secret

    def add_clusters(self, apps, shard=None):
        """Create many clusters: `add_clusters({"a": 30, "b": 5}, shard=0)`, or `shard={"a": 1}`."""
        shards = shard if isinstance(shard, Mapping) else dict.fromkeys(apps, shard)
        in_parallel(lambda name: self.add_cluster(name, shard=shards.get(name)), apps)
        in_parallel(self._add_app_of, (name for name in apps for _ in range(apps[name])))

    def edit_cluster(self, name, labels=None, annotations=None, manager="sandbox", **data):
        """Edit a Secret as the field manager `manager`: `edit_cluster("a", shard=None)`."""
        metadata = {"labels": labels or {}, "annotations": annotations or {}}
        change = {"metadata": metadata, "data": encoded(data)}
        return self.patch("secrets", name, change, fieldManager=manager)

    def delete_cluster(self, name):
        """Delete a cluster's Applications, then its Secret."""
        self.delete_apps(name)
        self.delete("secrets", name)

    # Applications

    def add_app(self, name, destination, namespace="", **metadata):
        """Create one Application with any destination, in any existing namespace."""
        app = manifests.application(name, destination)
        app["metadata"] |= metadata
        return self.api.create(path_of("applications", "", namespace or self.namespace), app)

    def add_apps(self, cluster, count, by_name=False, resources=0):
        """Create more Applications for a cluster, each with `resources` entries in its status."""
        in_parallel(lambda _: self._add_app_of(cluster, by_name, resources), range(count))

    def _add_app_of(self, cluster, by_name=False, resources=0):
        server = self._servers.get(cluster, server_of(cluster)).rstrip("/")
        destination = {"name": cluster} if by_name else {"server": server}
        app = manifests.application(f"{cluster}-{next(self._serial)}", destination, resources)
        app["metadata"]["labels"] = {APP_LABEL: cluster}
        self.create("applications", app)

    def delete_apps(self, cluster, count=None):
        """Delete a cluster's first `count` Applications, or all of them."""
        names = [app["metadata"]["name"] for app in self.apps(cluster)[:count]]
        in_parallel(lambda name: self.delete("applications", name), names)

    def patch_apps(self, cluster, change, count=None):
        """Patch a cluster's first `count` Applications, or all of them."""
        names = [app["metadata"]["name"] for app in self.apps(cluster)[:count]]
        in_parallel(lambda name: self.patch("applications", name, change), names)

    def mark_reconciled(self, cluster="", seconds_ago=0, count=None):
        """Do what the owning shard does: set reconciledAt, and consume a refresh request."""
        self.patch_apps(cluster, demo.reconciled_patch(seconds_ago), count)

    def mark_syncing(self, cluster, syncing=True):
        """Start, or finish, a sync of the cluster's first Application."""
        state = {"phase": "Running" if syncing else "Succeeded", "startedAt": ago()}
        change = {
            "operation": {"sync": {}} if syncing else None,
            "status": {"operationState": state},
        }
        self.patch_apps(cluster, change, count=1)

    # Reading back

    def apps(self, cluster=""):
        """Return the Applications that were added for one cluster, or for all."""
        selector = f"{APP_LABEL}={cluster}" if cluster else APP_LABEL
        return self.items("applications", labelSelector=selector)

    def reconcile_one_app(self, cluster):
        """Mark one of a cluster's Applications as reconciled now, which confirms a move."""
        if apps := self.apps(cluster):
            self.patch("applications", apps[0]["metadata"]["name"], demo.reconciled_patch())

    def secrets(self):
        """Return the cluster Secrets by name."""
        found = self.items("secrets", labelSelector=f"{SECRET_TYPE_LABEL}=cluster")
        return {secret["metadata"]["name"]: secret for secret in found}

    def shards(self):
        """Return each Secret's `data.shard`: a number, the text if it is no number, or None."""
        return {name: _shard_in(secret) for name, secret in self.secrets().items()}

    def shard_configmaps(self):
        """Return the ConfigMap that Ballast publishes for each shard."""
        found = self.items("configmaps", labelSelector="ballast.dev/shard")
        return {int(each["metadata"]["labels"]["ballast.dev/shard"]): each for each in found}

    def published(self):
        """Return each cluster's shard according to the shard ConfigMaps."""
        return {
            cluster["name"]: shard
            for shard, configmap in self.shard_configmaps().items()
            for cluster in json.loads(configmap["data"]["clusters.json"])
        }

    def status(self, name=POLICY):
        """Return a policy's status, or an empty one until it reflects the latest spec."""
        policy = self.get("shardpolicies", name)
        status = policy.get("status", {})
        generation = policy["metadata"]["generation"]
        return status if status.get("observedGeneration") == generation else {}

    def holds(self, kind):
        """Return whether a condition of the policy is True: `holds("Ready")`."""
        conditions = self.status().get("conditions", ())
        return any(each["type"] == kind and each["status"] == "True" for each in conditions)

    def versions(self):
        """Return each Secret's resourceVersion. While these stay equal, no Secret has changed."""
        return {name: s["metadata"]["resourceVersion"] for name, s in self.secrets().items()}

    def loads(self):
        """Return how many of `apps()` each value of `shards()` has."""
        shards = self.shards()
        return Counter(shards.get(app["metadata"]["labels"][APP_LABEL]) for app in self.apps())

    def condition(self, kind, name=POLICY):
        """Return a condition of `status()`, or one with an empty status, reason and message."""
        conditions = self.status(name).get("conditions", ())
        absent = {"type": kind, "status": "", "reason": "", "message": ""}
        return next((each for each in conditions if each["type"] == kind), absent)

    def within_bounds(self):
        """Return whether the policy is Balanced, or would be if stand-in pods confirmed moves."""
        return self.condition("Balanced")["reason"] in ("WithinBound", "MovesUnconfirmed")

    def events(self, reason="", about=""):
        """Return the Events, oldest first: all, or those with a reason or about a named object."""
        wanted = {"reason": reason, "involvedObject.name": about}
        selector = ",".join(f"{field}={value}" for field, value in wanted.items() if value)
        found = self.items("events", fieldSelector=selector)
        return sorted(found, key=lambda event: int(event["metadata"]["resourceVersion"]))


def _shard_in(secret):
    if "shard" not in secret.get("data", {}):
        return None
    text = b64decode(secret["data"]["shard"]).decode(errors="replace")
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text
