"""The real Argo CD with real sidecars, and only the controller's own rights behind them."""

import json
from collections import defaultdict

from ballast.demo.api import in_parallel, path_of
from ballast.demo.processes import LOOPBACK, free_port
from ballast.model.names import LOCAL_SERVER, REPLICAS_VARIABLE
from ballast.model.sharing import OWNER, Sharing
from tests.support.api import Namespace
from tests.support.rbac import token_with
from tests.support.real_argocd import RealArgoCD
from tests.support.sidecars import CONTROLLER_RULES, Sidecar, put_in_template

SHARDS, TARGET = 3, "target"


class SharedArgoCD(RealArgoCD):
    """One cluster, `big`: the local one, or with `remote` another API server."""

    def __init__(self, plane, argocd, folder, show_log, remote=None):
        super().__init__(plane, argocd, folder, show_log)
        self.sidecars, self.shared = {}, False
        self._upstream = plane.kubeconfig(argocd.namespace, token_with(argocd, CONTROLLER_RULES))
        self.target = Namespace((remote or plane).api, TARGET)
        self.target.api.create(path_of("namespaces"), {"metadata": {"name": TARGET}})
        self.settings = {}
        if remote:
            self.add_cluster("big", 0, shard=0, plane=remote, namespace=TARGET)
        else:
            data = {"config": "{}", "namespaces": f"{TARGET},{argocd.namespace}"}
            argocd.add_cluster("big", shard=0, server=LOCAL_SERVER, data=data)
            # As in a pod, the local cluster's cache does not pass through the sidecar.
            local = str(plane.kubeconfig(argocd.namespace))
            self.settings = {"ARGOCD_FAKE_IN_CLUSTER": "true", "KUBECONFIG": local}
        server = self.server("big", remote) if remote else LOCAL_SERVER
        self.sharing = Sharing(server, "big", tuple(range(SHARDS)))

    def application(self, name, by_name=False, namespace=TARGET, project="default", **spec):
        """Its source is the folder of its name."""
        to = {"name": "big"} if by_name else {"server": self.sharing.server}
        # No garbage collector runs, so a deletion in the foreground would never end.
        finalizer = "resources-finalizer.argocd.argoproj.io/background"
        return {
            "apiVersion": "argoproj.io/v1alpha1",
            "kind": "Application",
            "metadata": {"name": name, "finalizers": [finalizer]},
            "spec": {
                "project": project,
                "source": {"repoURL": self._repository, "path": name, "targetRevision": "main"},
                "destination": {**to, "namespace": namespace},
                **spec,
            },
        }

    def add_applications(self, applications):
        in_parallel(lambda each: self.argocd.create("applications", each), applications)

    def _start_controller(self, shard, settings):
        super()._start_controller(shard, settings | self.settings)

    def _kubeconfig_of(self, shard):
        return self.start_sidecar(shard).kubeconfig if self.shared else self._upstream

    def start_sidecar(self, shard):
        sidecar = Sidecar(self.folder / f"sidecar-{shard}", self._upstream, self.sharing, shard)
        self.sidecars[shard] = self.enter_context(sidecar)
        self._show_log(sidecar)
        return sidecar

    def stop_pod(self, shard):
        for processes in (self.controllers, self.sidecars):
            if shard in processes:
                processes.pop(shard).kill()

    def start_pod(self, shard):
        self.start_controllers([shard], **{REPLICAS_VARIABLE: str(SHARDS)})

    def roll(self, shared, after_each=lambda: None):
        """Add the sidecar or remove it, pod by pod in a StatefulSet's order."""
        self.shared = shared
        put_in_template(self.argocd, self.sharing if shared else None)
        for shard in reversed(range(SHARDS)):
            self.stop_pod(shard)
            self.start_pod(shard)
            after_each()

    def start_applicationset_controller(self):
        kubeconfig = str(self.plane.kubeconfig(self.argocd.namespace))
        flags = [
            f"--argocd-repo-server={LOOPBACK}:{self._repo_port}",
            "--repo-server-plaintext",
            f"--preserved-annotations={OWNER}",
            *(
                f"--{each}-addr={LOOPBACK}:{free_port()}"
                for each in ("metrics", "probe", "webhook")
            ),
        ]
        self._run_argocd(
            "applicationset", "argocd-applicationset-controller", flags, KUBECONFIG=kubeconfig
        )

    def apps(self):
        return {each["metadata"]["name"]: each for each in self.argocd.items("applications")}

    def named_owners(self):
        marks = {n: each["metadata"].get("annotations", {}) for n, each in self.apps().items()}
        return {name: {self.sharing.owner(each.get(OWNER))} for name, each in marks.items()}

    def real_owners(self):
        """For each Application, the shards whose controllers accept it now."""
        owners = {name: set() for name in self.apps()}
        for shard in self.controllers:
            for sample in self.samples(shard, "argocd_app_info"):
                owners.setdefault(sample.labels["name"], set()).add(shard)
        return owners

    def logged(self, *beginnings):
        """By Application: the shard and the message of each such line, by any pod so far."""
        found = defaultdict(list)
        for shard in range(SHARDS):
            for line in (self.folder / f"controller-{shard}.log").read_text().split("\n")[:-1]:
                if any(f'"msg":"{each}' in line for each in beginnings):
                    entry = json.loads(line)
                    found[entry["application"].rpartition("/")[2]].append((shard, entry["msg"]))
        return found
