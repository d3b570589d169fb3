"""A stand-in Argo CD: real objects on a real API server, with no program behind them."""

import itertools
import json
import re
from base64 import b64decode
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ballast.demo import manifests
from ballast.demo.api import Client, Json, Namespace, in_parallel, path_of
from ballast.demo.controller import StandInController
from ballast.demo.manifests import CLUSTER_LABEL, InstallShape, ago, encoded, server_of

POLICY = "default"
_APP_LABEL = "sandbox.ballast.dev/cluster"


class ArgoCD(Namespace):
    """Creates its namespace. A cluster goes by the name of its Secret throughout.

    For anything not covered here, use Namespace's get, find, items, create, patch and delete.
    """

    controller: StandInController

    def __init__(self, api: Client, namespace: str) -> None:
        super().__init__(api, namespace)
        api.create(path_of("namespaces"), {"metadata": {"name": namespace}})
        self._servers: dict[str, str] = {}
        self._serial = itertools.count()

    # Installing and configuring

    def install(
        self,
        shards: int,
        shape: InstallShape | str = InstallShape.PLAIN,
        env: Mapping[str, str] | None = None,
        args: Sequence[str] = (),
        pods: bool = True,
    ) -> StandInController:
        """Create the controller's workload, with Pods that have been ready for an hour.

        `shape` is "plain", "helm", "operator" or "dynamic". Say `pods=False` where the real
        kube-controller-manager makes them. The result is also kept as `.controller`.
        """
        self.controller = StandInController(self, shards, InstallShape(shape), env or {}, args)
        if pods:
            self.controller.start_all(seconds_ago=3600)
        return self.controller

    def configure(self, configmap: str, data: Mapping[str, str | None]) -> None:
        """Set keys of "argocd-cm" or "argocd-cmd-params-cm", or of any other ConfigMap."""
        labels = {"app.kubernetes.io/name": configmap, "app.kubernetes.io/part-of": "argocd"}
        self.upsert("configmaps", {"metadata": {"name": configmap, "labels": labels}, "data": data})

    def set_project(self, name: str = "default", **spec: Any) -> None:
        """Create or change an AppProject: `set_project(sourceNamespaces=["team-*"])`."""
        kind = {"apiVersion": "argoproj.io/v1alpha1", "kind": "AppProject"}
        self.upsert("appprojects", {**kind, "metadata": {"name": name}, "spec": spec})

    def set_policy(self, name: str = POLICY, **spec: Any) -> Json:
        """Create the ShardPolicy, or merge into its spec: `set_policy(mode="Observe")`."""
        kind = {"apiVersion": "ballast.dev/v1alpha1", "kind": "ShardPolicy"}
        return self.upsert("shardpolicies", {**kind, "metadata": {"name": name}, "spec": spec})

    # Clusters

    def add_cluster(
        self,
        name: str,
        apps: int = 0,
        shard: int | str | None = None,
        server: str = "",
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        data: Mapping[str, str | bytes | None] | None = None,
        immutable: bool = False,
    ) -> Json:
        """Create a cluster's Secret, then its Applications, and return the Secret.

        `data` overrides keys of the Secret; None leaves one out. The credential is MARKER.
        """
        self._servers[name] = server or server_of(name)
        values = manifests.cluster_data(name) | {"server": self._servers[name], "shard": shard}
        values = encoded({**values, **(data or {})})
        metadata = {
            "name": name,
            "labels": {CLUSTER_LABEL: "cluster", **(labels or {})},
            "annotations": annotations,
        }
        present = {key: value for key, value in values.items() if value is not None}
        body = {"metadata": metadata, "data": present, "immutable": immutable or None}
        secret = self.create("secrets", body)
        self.add_apps(name, apps)
        return secret

    def add_clusters(
        self, apps: Mapping[str, int], shard: int | Mapping[str, int] | None = None
    ) -> None:
        """Many at once: `add_clusters({"a": 30, "b": 5}, shard=0)`, or with a shard for each."""
        shards = shard if isinstance(shard, Mapping) else dict.fromkeys(apps, shard)
        in_parallel(lambda name: self.add_cluster(name, shard=shards.get(name)), apps)
        in_parallel(self._add_app_of, (name for name in apps for _ in range(apps[name])))

    def edit_cluster(
        self,
        name: str,
        labels: Mapping[str, str | None] | None = None,
        annotations: Mapping[str, str | None] | None = None,
        manager: str = "sandbox",
        **data: object,
    ) -> Json:
        """Edit a Secret as the field manager `manager`: `edit_cluster("a", shard=None)`."""
        metadata = {"labels": labels or {}, "annotations": annotations or {}}
        change = {"metadata": metadata, "data": encoded(data)}
        return self.patch("secrets", name, change, fieldManager=manager)

    def delete_cluster(self, name: str) -> None:
        """Delete a cluster's Applications, then its Secret."""
        self.delete_apps(name)
        self.delete("secrets", name)

    # Applications

    def add_app(
        self, name: str, destination: Mapping[str, str], namespace: str = "", **metadata: Any
    ) -> Json:
        """One Application with any destination, in any existing namespace."""
        app = manifests.application(name, destination)
        app["metadata"] |= metadata
        return self.api.create(path_of("applications", "", namespace or self.namespace), app)

    def add_apps(self, cluster: str, count: int, by_name: bool = False, resources: int = 0) -> None:
        """More Applications for a cluster, each with `resources` entries in its status."""
        in_parallel(lambda _: self._add_app_of(cluster, by_name, resources), range(count))

    def _add_app_of(self, cluster: str, by_name: bool = False, resources: int = 0) -> None:
        server = self._servers.get(cluster, server_of(cluster)).rstrip("/")
        destination = {"name": cluster} if by_name else {"server": server}
        app = manifests.application(f"{cluster}-{next(self._serial)}", destination, resources)
        app["metadata"]["labels"] = {_APP_LABEL: cluster}
        self.create("applications", app)

    def apps(self, cluster: str = "") -> list[Json]:
        """The Applications that add_cluster(s) and add_apps made, for one cluster or for all."""
        selector = f"{_APP_LABEL}={cluster}" if cluster else _APP_LABEL
        return self.items("applications", labelSelector=selector)

    def delete_apps(self, cluster: str, count: int | None = None) -> None:
        names = [app["metadata"]["name"] for app in self.apps(cluster)[:count]]
        in_parallel(lambda name: self.delete("applications", name), names)

    def patch_apps(self, cluster: str, change: Json, count: int | None = None) -> None:
        names = [app["metadata"]["name"] for app in self.apps(cluster)[:count]]
        in_parallel(lambda name: self.patch("applications", name, change), names)

    def mark_reconciled(
        self, cluster: str = "", seconds_ago: float = 0, count: int | None = None
    ) -> None:
        """Do what the owning shard does: set reconciledAt, and consume a refresh request."""
        change = {
            "metadata": {"annotations": {"argocd.argoproj.io/refresh": None}},
            "status": {"reconciledAt": ago(seconds_ago)},
        }
        self.patch_apps(cluster, change, count)

    def mark_syncing(self, cluster: str, syncing: bool = True) -> None:
        """Start, or finish, a sync of the cluster's first Application."""
        state = {"phase": "Running" if syncing else "Succeeded", "startedAt": ago()}
        change: Json = {
            "operation": {"sync": {}} if syncing else None,
            "status": {"operationState": state},
        }
        self.patch_apps(cluster, change, count=1)

    # Reading back

    def secrets(self) -> dict[str, Json]:
        found = self.items("secrets", labelSelector=f"{CLUSTER_LABEL}=cluster")
        return {secret["metadata"]["name"]: secret for secret in found}

    def versions(self) -> dict[str, str]:
        """Each Secret's resourceVersion: while these stay equal, no Secret was changed."""
        return {name: s["metadata"]["resourceVersion"] for name, s in self.secrets().items()}

    def shards(self) -> dict[str, int | str | None]:
        """Each Secret's data.shard: None if absent, and the text itself if it is no number."""
        return {name: _shard(secret) for name, secret in self.secrets().items()}

    def loads(self) -> Counter[int | str | None]:
        """How many of `apps()` each value of `shards()` has."""
        shards = self.shards()
        return Counter(shards.get(app["metadata"]["labels"][_APP_LABEL]) for app in self.apps())

    def shard_configmaps(self) -> dict[int, Json]:
        found = self.items("configmaps", labelSelector="ballast.dev/shard")
        return {int(each["metadata"]["labels"]["ballast.dev/shard"]): each for each in found}

    def published(self) -> dict[str, int]:
        """Each cluster's shard according to the shard ConfigMaps, to compare with `shards()`."""
        return {
            cluster["name"]: shard
            for shard, configmap in self.shard_configmaps().items()
            for cluster in json.loads(configmap["data"]["clusters.json"])
        }

    def status(self, name: str = POLICY) -> Json:
        """The policy's status. Empty until it reflects the policy's latest spec."""
        policy = self.get("shardpolicies", name)
        status: Json = policy.get("status", {})
        generation = policy["metadata"]["generation"]
        return status if status.get("observedGeneration") == generation else {}

    def condition(self, kind: str, name: str = POLICY) -> Json:
        """One condition of `status()`, with its status, reason and message; or an empty one."""
        conditions = self.status(name).get("conditions", ())
        absent = {"type": kind, "status": "", "reason": "", "message": ""}
        return next((each for each in conditions if each["type"] == kind), absent)

    def holds(self, kind: str) -> bool:
        """Whether a condition is True: `holds("Ready")`."""
        return bool(self.condition(kind)["status"] == "True")

    def events(self, reason: str = "", about: str = "") -> list[Json]:
        """The namespace's Events, oldest first; or those with a reason, or about an object."""
        wanted = {"reason": reason, "involvedObject.name": about}
        selector = ",".join(f"{field}={value}" for field, value in wanted.items() if value)
        found = self.items("events", fieldSelector=selector)
        return sorted(found, key=lambda event: int(event["metadata"]["resourceVersion"]))


def _shard(secret: Json) -> int | str | None:
    if "shard" not in secret.get("data", {}):
        return None
    text = b64decode(secret["data"]["shard"]).decode(errors="replace")
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text
