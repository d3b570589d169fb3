"""A stand-in application controller, in every install shape and under a test's control."""

import json
import secrets
import time
import zlib
from copy import deepcopy

from ballast.demo.api import in_parallel
from ballast.demo.argocd import ago, pod_ip, ready_status
from ballast.demo.processes import free_port
from ballast.model.names import REPLICAS_VARIABLE
from tests.support import manifests
from tests.support.manifests import InstallShape


def create_controller(home, shards, shape, env, args):
    """Create the workload of an install shape, without Pods, and return its stand-in."""
    kind = {InstallShape.OPERATOR: _OperatedController, InstallShape.DYNAMIC: _DynamicController}
    port = free_port()
    workload = manifests.workload(shape, shards, port, env, args)
    return kind.get(shape, StandInController)(home, workload, port)


class StandInController:
    """A StatefulSet whose Pods a test starts, fails and replaces, one step at a time if need be.

    Each Pod claims to serve its metrics at `(pod_ip(shard), metrics_port)`, on loopback.
    Nothing listens there unless a test does.
    """

    plural = "statefulsets"
    _revision_label = "controller-revision-hash"

    def __init__(self, home, workload, metrics_port):
        self._home, self.name = home, workload["metadata"]["name"]
        home.create(self.plural, workload)
        self.metrics_port = metrics_port

    def believed(self):
        """Return the shard count in each Pod's environment, by shard."""
        return {
            shard: int(variable["value"])
            for shard, pod in self.pods().items()
            for variable in pod["spec"]["containers"][0]["env"]
            if variable["name"] == REPLICAS_VARIABLE
        }

    def edit(self, replicas=None, env=None, restart=False, manager="sandbox"):
        """Change the workload as the field manager `manager`, and leave the Pods to `roll`.

        In `env`, a string is a value, a dictionary a valueFrom, and None removes the variable.
        `restart` does what `kubectl rollout restart` does.
        """
        template = self.workload()["spec"]["template"]
        container = template["spec"]["containers"][0]
        variables = {variable["name"]: variable for variable in container["env"]}
        for name, value in (env or {}).items():
            if value is None:
                variables.pop(name, None)
            else:
                source = "value" if isinstance(value, str) else "valueFrom"
                variables[name] = {"name": name, source: value}
        container["env"] = list(variables.values())
        if restart:
            restarted = {"kubectl.kubernetes.io/restartedAt": str(time.time())}
            template["metadata"]["annotations"] = restarted
        spec = {"template": template} | ({} if replicas is None else {"replicas": replicas})
        self._home.patch(self.plural, self.name, {"spec": spec}, fieldManager=manager)

    def limit_memory(self, limit):
        """Set the template's memory limit, and replace every Pod."""
        template = self.workload()["spec"]["template"]
        template["spec"]["containers"][0]["resources"] = (
            {"limits": {"memory": limit}} if limit else {}
        )
        self._home.patch(self.plural, self.name, {"spec": {"template": template}})
        self.roll()

    def roll(self):
        """Run `rollout` to its end, so that each new Pod is unready before it is ready."""
        for _ in self.rollout():
            pass

    def rollout(self):
        """Bring the Pods into line with the workload, in a StatefulSet's order: pod 0 is last.

        Yields (shard, "deleted" | "started" | "ready") after each step.
        """
        steps = self._rollout_steps()
        self._update_status()
        for action, shard in steps:
            if action == "delete":
                self.delete_pod(shard)
                yield shard, "deleted"
            else:
                self.start_pod(shard, ready=False)
                yield shard, "started"
                self.set_pod(shard)
                yield shard, "ready"

    def start_pod(self, shard, ready=True, node="", metrics_port=0, ip=""):
        """Create a Pod from the current template, in place of the shard's present one."""
        if old := self.pods().get(shard):
            self._home.delete("pods", old["metadata"]["name"])
        pod = self._pod_manifest(self.workload(), shard)
        if node:
            pod["spec"]["nodeName"] = node
        if metrics_port:
            container = pod["spec"]["containers"][0]
            container["ports"][0]["containerPort"] = metrics_port
            (container.get("args") or container["command"])[1] = f"--metrics-port={metrics_port}"
        pod = self._home.create("pods", pod)
        self._set_pod_status(pod, manifests.pod_status(pod, ip or pod_ip(shard), ready))
        self._update_status()

    def set_pod(self, shard, ready=True, crashed="", seconds_ago=0, ip=""):
        """Set a Pod's status, as of `seconds_ago`. `crashed` is "OOMKilled" or "Error"."""
        pod = self.pods()[shard]
        ip = ip or pod["status"].get("podIP") or pod_ip(shard)
        self._set_pod_status(pod, manifests.pod_status(pod, ip, ready, crashed, seconds_ago))
        self._update_status()

    def evict_pod(self, shard):
        """Fail a Pod as the kubelet does when its Node runs out of memory."""
        message = "The node was low on resource: memory."
        status = {"phase": "Failed", "reason": "Evicted", "message": message}
        self._set_pod_status(self.pods()[shard], status)

    def scale(self, shards):
        """Set the replicas and the shard count, even where a test removed that variable."""
        self.edit(replicas=shards, env={REPLICAS_VARIABLE: str(shards)})
        self.roll()

    def workload(self):
        """Return the workload as it is stored now."""
        return self._home.get(self.plural, self.name)

    def pods(self):
        """Return the Pods that the workload selects, by shard, whoever created them."""
        labels = self.workload()["spec"]["selector"]["matchLabels"]
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        found = self._home.items("pods", labelSelector=selector)
        return {self._shard_of(pod): pod for pod in found}

    def start_all(self, seconds_ago=0):
        """Create the Pods of a workload that has none, as ready since `seconds_ago`."""
        workload = self.workload()
        shards = range(workload["spec"]["replicas"])
        in_parallel(lambda shard: self._create_ready_pod(workload, shard, seconds_ago), shards)
        self._update_status()

    def _rollout_steps(self):
        """Return what a StatefulSet would do to its Pods, in order.

        It creates the missing Pods. Then, from the highest shard down, it deletes the surplus
        Pods and replaces the outdated ones.
        """
        workload = self.workload()
        pods = self.pods()
        wanted = range(workload["spec"]["replicas"])
        steps = [("create", shard) for shard in wanted if shard not in pods]
        for shard in sorted(pods, reverse=True):
            if shard not in wanted:
                steps.append(("delete", shard))
            elif self._revision_of(pods[shard]) != self._revision(workload):
                steps += [("delete", shard), ("create", shard)]
        return steps

    def delete_pod(self, shard):
        """Delete a shard's Pod, without replacing it."""
        self._home.delete("pods", self.pods()[shard]["metadata"]["name"])
        self._update_status()

    def _create_ready_pod(self, workload, shard, seconds_ago=0):
        pod = self._home.create("pods", self._pod_manifest(workload, shard))
        self._set_pod_status(pod, ready_status(pod, pod_ip(shard), seconds_ago))

    def _set_pod_status(self, pod, status):
        self._home.patch("pods", f"{pod['metadata']['name']}/status", {"status": status})

    def _pod_manifest(self, workload, shard):
        pod = deepcopy(workload["spec"]["template"])
        metadata = pod["metadata"]
        metadata["name"] = f"{self.name}-{shard}"
        metadata["labels"] |= {
            self._revision_label: self._revision(workload),
            "apps.kubernetes.io/pod-index": str(shard),
            "statefulset.kubernetes.io/pod-name": metadata["name"],
        }
        metadata["ownerReferences"] = [owner_reference(workload)]
        return pod

    def _shard_of(self, pod):
        return int(pod["metadata"]["name"].rpartition("-")[2])

    def _revision(self, workload):
        """Return a name for the workload's Pod template, which changes when the template does."""
        digest = zlib.crc32(json.dumps(workload["spec"]["template"], sort_keys=True).encode())
        return f"{self.name}-{digest:08x}"

    def _revision_of(self, pod):
        return str(pod["metadata"]["labels"][self._revision_label])

    def _update_status(self):
        """Write the workload's status from its Pods."""
        status = self._status(self.workload(), self.pods())
        self._home.patch(self.plural, f"{self.name}/status", {"status": status})

    def _status(self, workload, pods):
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


def _is_ready(pod):
    return any(status["ready"] for status in pod["status"].get("containerStatuses", ()))


def owner_reference(owner):
    """Return the entry of `ownerReferences` that names `owner` as an object's controller."""
    return {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
        "controller": True,
    }


class _OperatedController(StandInController):
    """A StatefulSet that the Argo CD operator made from an ArgoCD resource."""

    def __init__(self, home, workload, metrics_port):
        sharding = {"enabled": True, "replicas": workload["spec"]["replicas"]}
        resource = {
            "apiVersion": "argoproj.io/v1beta1",
            "kind": "ArgoCD",
            "metadata": {"name": "example"},
            "spec": {"controller": {"sharding": sharding}},
        }
        owner = home.create("argocds", resource)
        workload["metadata"]["ownerReferences"] = [owner_reference(owner)]
        super().__init__(home, workload, metrics_port)

    def scale(self, shards):
        sharding = {"spec": {"controller": {"sharding": {"replicas": shards}}}}
        self._home.patch("argocds", "example", sharding)
        super().scale(shards)


_SHARD_ANNOTATION = "sandbox.ballast.dev/shard"


class _DynamicController(StandInController):
    """A Deployment with dynamic cluster distribution, whose Pods have no ordinals."""

    plural = "deployments"
    _revision_label = "pod-template-hash"

    def scale(self, shards):
        self.edit(replicas=shards)
        self.roll()

    def _pod_manifest(self, workload, shard):
        revision = self._revision(workload)
        pod = deepcopy(workload["spec"]["template"])
        metadata = pod["metadata"]
        metadata["name"] = f"{self.name}-{revision}-{secrets.token_hex(2)}x"
        metadata["labels"][self._revision_label] = revision
        metadata.setdefault("annotations", {})[_SHARD_ANNOTATION] = str(shard)
        return pod

    def _shard_of(self, pod):
        return int(pod["metadata"]["annotations"][_SHARD_ANNOTATION])

    def _revision(self, workload):
        return super()._revision(workload).removeprefix(f"{self.name}-")

    def _status(self, workload, pods):
        status = super()._status(workload, pods)
        for stateful_set_only in ("updateRevision", "currentRevision", "currentReplicas"):
            del status[stateful_set_only]
        return status

    def _update_status(self):
        self._write_mapping(self.pods(), self.workload()["spec"]["replicas"])
        super()._update_status()

    def _write_mapping(self, pods, shards):
        """Write the ConfigMap in which the real pods would record their shards."""
        slots = [
            {
                "ShardNumber": shard,
                "ControllerName": pods[shard]["metadata"]["name"] if shard in pods else "",
                "HeartbeatTime": ago() if shard in pods else None,
            }
            for shard in range(shards)
        ]
        mapping = {
            "metadata": {"name": "argocd-app-controller-shard-cm"},
            "data": {"shardControllerMapping": json.dumps(slots)},
        }
        self._home.upsert("configmaps", mapping)
