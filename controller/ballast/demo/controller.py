"""A stand-in for Argo CD's application controller: a real workload, and Pods that run nothing."""

import json
import secrets
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from ipaddress import IPv4Address

from ballast.demo import manifests
from ballast.demo.api import Json, Namespace, in_parallel
from ballast.demo.manifests import REPLICAS_VARIABLE, InstallShape
from ballast.demo.processes import free_port

_SHARD_ANNOTATION = "sandbox.ballast.dev/shard"


def pod_ip(shard: int) -> str:
    return str(IPv4Address("127.0.1.1") + shard)


class StandInController:
    """The workload. Its methods play the parts of the workload's controller and the kubelet.

    Each Pod claims to serve its metrics at `(pod_ip(shard), metrics_port)`, on loopback.
    Nothing listens there unless a test does.
    """

    def __init__(
        self,
        home: Namespace,
        shards: int,
        shape: InstallShape,
        env: Mapping[str, str],
        args: Sequence[str],
    ) -> None:
        self._home = home
        self.shape = shape
        self.plural = "deployments" if shape is InstallShape.DYNAMIC else "statefulsets"
        self._revision_label = (
            "pod-template-hash" if shape is InstallShape.DYNAMIC else "controller-revision-hash"
        )
        self.metrics_port = free_port()
        workload = manifests.workload(shape, shards, self.metrics_port, env, args)
        self.name: str = workload["metadata"]["name"]
        if shape is InstallShape.OPERATOR:
            resource = {
                "apiVersion": "argoproj.io/v1beta1",
                "kind": "ArgoCD",
                "metadata": {"name": "example"},
                "spec": {"controller": {"sharding": {"enabled": True, "replicas": shards}}},
            }
            owner = home.create("argocds", resource)
            workload["metadata"]["ownerReferences"] = [manifests.owner_reference(owner)]
        home.create(self.plural, workload)

    def workload(self) -> Json:
        return self._home.get(self.plural, self.name)

    def pods(self) -> dict[int, Json]:
        """The Pods by shard, those of a real StatefulSet controller included."""
        labels = self.workload()["spec"]["selector"]["matchLabels"]
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        return {shard_of(pod): pod for pod in self._home.items("pods", labelSelector=selector)}

    def believed(self) -> dict[int, int]:
        """The shard count in each StatefulSet Pod's environment."""
        return {
            shard: int(variable["value"])
            for shard, pod in self.pods().items()
            for variable in pod["spec"]["containers"][0]["env"]
            if variable["name"] == REPLICAS_VARIABLE
        }

    def scale(self, shards: int) -> None:
        """Change replicas and the variable together, and finish the rollout."""
        if self.shape is InstallShape.OPERATOR:
            sharding = {"spec": {"controller": {"sharding": {"replicas": shards}}}}
            self._home.patch("argocds", "example", sharding)
        dynamic = self.shape is InstallShape.DYNAMIC
        self.edit(replicas=shards, env={} if dynamic else {REPLICAS_VARIABLE: str(shards)})
        self.roll()

    def edit(
        self,
        replicas: int | None = None,
        env: Mapping[str, str | Json | None] | None = None,
        restart: bool = False,
        manager: str = "sandbox",
    ) -> None:
        """Change the workload and no Pod; `roll` or `rollout` does the rest.

        In `env`, a string is a value, a dictionary a valueFrom, and None removes the variable.
        `restart` does what `kubectl rollout restart` does.
        """
        template = self.workload()["spec"]["template"]
        container = template["spec"]["containers"][0]
        variables = {variable["name"]: variable for variable in container["env"]}
        for name, value in (env or {}).items():
            variables[name] = {
                "name": name,
                "value" if isinstance(value, str) else "valueFrom": value,
            }
            if value is None:
                del variables[name]
        container["env"] = list(variables.values())
        if restart:
            restarted = {"kubectl.kubernetes.io/restartedAt": str(time.time())}
            template["metadata"]["annotations"] = restarted
        spec = {"template": template} | ({} if replicas is None else {"replicas": replicas})
        self._home.patch(self.plural, self.name, {"spec": spec}, fieldManager=manager)

    def limit_memory(self, limit: str | None) -> None:
        """Set the template's memory limit, and replace every Pod."""
        template = self.workload()["spec"]["template"]
        template["spec"]["containers"][0]["resources"] = (
            {"limits": {"memory": limit}} if limit else {}
        )
        self._home.patch(self.plural, self.name, {"spec": {"template": template}})
        self.roll()

    def roll(self) -> None:
        """Bring every Pod into line with the workload."""
        for _ in self.rollout():
            pass

    def rollout(self) -> Iterator[tuple[int, str]]:
        """The same, step by step in a StatefulSet's order: new Pods, surplus ones, pod 0 last.

        Yields (shard, "deleted" | "started" | "ready") after each step.
        """
        workload, pods = self.workload(), self.pods()
        wanted = range(workload["spec"]["replicas"])
        self._report()
        for shard in wanted:
            if shard not in pods:
                yield from self._start(shard)
        for shard in sorted(pods, reverse=True):
            if shard not in wanted or self._revision_of(pods[shard]) != self._revision(workload):
                self.delete_pod(shard)
                yield shard, "deleted"
                if shard in wanted:
                    yield from self._start(shard)

    def _start(self, shard: int) -> Iterator[tuple[int, str]]:
        self.start_pod(shard, ready=False)
        yield shard, "started"
        self.set_pod(shard)
        yield shard, "ready"

    def start_all(self, seconds_ago: float = 0) -> None:
        """Make all Pods at once, ready, where there are none yet."""
        workload = self.workload()
        in_parallel(
            lambda shard: self._set_status(self._create(workload, shard), seconds_ago=seconds_ago),
            range(workload["spec"]["replicas"]),
        )
        self._report()

    def start_pod(
        self, shard: int, ready: bool = True, node: str = "", metrics_port: int = 0, ip: str = ""
    ) -> None:
        """Make a Pod from the current template, in place of the shard's present one."""
        if old := self.pods().get(shard):
            self._home.delete("pods", old["metadata"]["name"])
        self._set_status(self._create(self.workload(), shard, node, metrics_port), ip, ready)
        self._report()

    def set_pod(
        self,
        shard: int,
        ready: bool = True,
        crashed: str = "",
        seconds_ago: float = 0,
        ip: str = "",
    ) -> None:
        """Set a Pod's status, as of `seconds_ago`. `crashed` is "OOMKilled" or "Error"."""
        self._set_status(self.pods()[shard], ip, ready, crashed, seconds_ago)
        self._report()

    def delete_pod(self, shard: int) -> None:
        self._home.delete("pods", self.pods()[shard]["metadata"]["name"])
        self._report()

    def _create(self, workload: Json, shard: int, node: str = "", metrics_port: int = 0) -> Json:
        revision = self._revision(workload)
        pod = deepcopy(workload["spec"]["template"])
        metadata = pod["metadata"]
        metadata["labels"][self._revision_label] = revision
        if self.shape is InstallShape.DYNAMIC:
            metadata["name"] = f"{self.name}-{revision}-{secrets.token_hex(2)}x"
            metadata.setdefault("annotations", {})[_SHARD_ANNOTATION] = str(shard)
        else:
            metadata["name"] = f"{self.name}-{shard}"
            metadata["labels"]["apps.kubernetes.io/pod-index"] = str(shard)
            metadata["labels"]["statefulset.kubernetes.io/pod-name"] = metadata["name"]
            metadata["ownerReferences"] = [manifests.owner_reference(workload)]
        if node:
            pod["spec"]["nodeName"] = node
        if metrics_port:
            container = pod["spec"]["containers"][0]
            container["ports"][0]["containerPort"] = metrics_port
            (container.get("args") or container["command"])[1] = f"--metrics-port={metrics_port}"
        return self._home.create("pods", pod)

    def _set_status(
        self, pod: Json, ip: str = "", ready: bool = True, crashed: str = "", seconds_ago: float = 0
    ) -> None:
        ip = ip or pod["status"].get("podIP") or pod_ip(shard_of(pod))
        status = manifests.pod_status(pod, ip, ready, crashed, seconds_ago)
        self._home.patch("pods", f"{pod['metadata']['name']}/status", {"status": status})

    def _revision(self, workload: Json) -> str:
        digest = zlib.crc32(json.dumps(workload["spec"]["template"], sort_keys=True).encode())
        return (
            f"{digest:08x}" if self.shape is InstallShape.DYNAMIC else f"{self.name}-{digest:08x}"
        )

    def _revision_of(self, pod: Json) -> str:
        return str(pod["metadata"]["labels"][self._revision_label])

    def _report(self) -> None:
        """Write the workload's status from its Pods."""
        workload, pods = self.workload(), self.pods()
        revision, wanted = self._revision(workload), workload["spec"]["replicas"]
        revisions = [self._revision_of(pod) for pod in pods.values()]
        ready = sum(map(_is_ready, pods.values()))
        status = {
            "observedGeneration": workload["metadata"]["generation"],
            "replicas": len(pods),
            "readyReplicas": ready,
            "availableReplicas": ready,
            "updatedReplicas": revisions.count(revision),
        }
        if self.shape is InstallShape.DYNAMIC:
            self._write_mapping(pods, wanted)
        else:
            done = revisions.count(revision) == len(pods) == ready == wanted
            current = revision if done else workload["status"].get("currentRevision", revision)
            status |= {
                "updateRevision": revision,
                "currentRevision": current,
                "currentReplicas": revisions.count(current),
            }
        self._home.patch(self.plural, f"{self.name}/status", {"status": status})

    def _write_mapping(self, pods: Mapping[int, Json], shards: int) -> None:
        """With dynamic distribution, the pods record their shards in a ConfigMap."""
        slots = [
            {
                "ShardNumber": shard,
                "ControllerName": pods[shard]["metadata"]["name"] if shard in pods else "",
                "HeartbeatTime": manifests.ago() if shard in pods else None,
            }
            for shard in range(shards)
        ]
        mapping = {
            "metadata": {"name": "argocd-app-controller-shard-cm"},
            "data": {"shardControllerMapping": json.dumps(slots)},
        }
        self._home.upsert("configmaps", mapping)


def shard_of(pod: Json) -> int:
    metadata = pod["metadata"]
    ordinal = metadata["name"].rpartition("-")[2]
    return int(metadata.get("annotations", {}).get(_SHARD_ANNOTATION, ordinal))


def _is_ready(pod: Json) -> bool:
    return any(status["ready"] for status in pod["status"].get("containerStatuses", ()))
