"""`ballast doctor` on a live cluster, a shell for its commands, and what would react to them."""

import json
import os
import re
import subprocess
import sys
from base64 import b64decode
from pathlib import Path

from ballast.decide.argocd import assign
from ballast.demo.argocd import server_of
from ballast.demo.binaries import binary
from ballast.demo.processes import environment
from ballast.model.names import LOCAL_NAME, LOCAL_SERVER, REPLICAS_VARIABLE
from ballast.model.placement import Algorithm, Registration
from tests.generated.chart import CHART, ROOT
from tests.support.cli import run_ballast
from tests.support.controller import owner_reference
from tests.support.memory import BASE, memory_page
from tests.support.rbac import rule, token_of, token_with
from tests.support.scraping import page
from tests.support.waiting import eventually

READER = [
    rule("secrets configmaps pods", "list"),
    rule("statefulsets deployments", "list", "apps"),
    rule("applications", "list", "argoproj.io"),
    rule("shardpolicies", "list", "ballast.dev"),
]
EXTERNAL = "external-secrets.io/v1"


def diagnosis(kubeconfig, code=None):
    return run_ballast("doctor", "-o", "json", kubeconfig=kubeconfig, code=code).json()


def findings(kubeconfig, code=None):
    return {each["reason"]: each for each in diagnosis(kubeconfig, code)["findings"]}


def shell(lines, kubeconfig):
    """Run the lines in a checkout, with none of the user's own settings. Each must succeed."""
    folders = (binary("kubectl").parent, binary("helm").parent, Path(sys.executable).parent)
    path = os.pathsep.join(map(str, (*folders, *os.get_exec_path())))
    own = ("XDG_", "HELM_", "KUBERC", "KUBECACHEDIR")
    env = {name: text for name, text in environment(kubeconfig).items() if not name.startswith(own)}
    env |= {"PATH": path, "HOME": str(kubeconfig.parent / "home")}
    command = ["sh", "-ec", "\n".join(lines)]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def mend(finding, kubeconfig):
    shell(finding["fix"], kubeconfig)


class Site:
    """A namespace for doctor to examine, with stand-ins for all that runs beside the API server.

    The API server proxies to no pod on loopback, so `proxy` serves the pods' metrics to doctor.
    """

    def __init__(self, plane, argocd, proxy, start_operator):
        self.plane, self.argocd, self.proxy = plane, argocd, proxy
        self._start_operator = start_operator
        self.admin = plane.kubeconfig(argocd.namespace)
        # Doctor's kubeconfig, and the name of its user.
        self.user, self.you = proxy.kubeconfig, "admin"
        self.metrics = proxy.serve(self._page, "/proxy/metrics")
        # By cluster: the MiB that it adds to its pod. While this is empty, no page shows memory.
        self.mib = {}
        # By the UID of a Pod: the clusters that it runs whatever their Secrets say.
        self.confused = {}
        self.released = False
        self.controller = None

    # Staging

    def install(self, shards=2, shape="plain", clusters=4, **options):
        """Install Argo CD, with clusters c0, c1 and so on that Ballast has dealt out in turn."""
        self.controller = self.argocd.install(shards, shape, **options)
        for number in range(clusters):
            self.argocd.add_cluster(f"c{number}", apps=1)
            self.argocd.edit_cluster(f"c{number}", manager="ballast", shard=number % shards)
        return self.controller

    def edit(self, **changes):
        self.controller.edit(**changes)
        self.controller.roll()

    def release(self, values=None, **spec):
        """Install the chart. Its pods do not run before `operate`."""
        values = json.dumps({"policy": {"spec": spec}, **(values or {})})
        command = ("install", "ballast", CHART, "--skip-crds", "--values=-")
        done = self.plane.run("helm", *command, namespace=self.argocd.namespace, stdin=values)
        assert done.returncode == 0, done.stderr
        self.released = True

    def operate(self, **spec):
        """Run the real operator, with the chart's rights if there is a release."""
        if not self.released:
            self.argocd.set_policy(**spec)
        token = token_of(self.argocd, "ballast") if self.released else ""
        self._start_operator(kubeconfig=self.plane.kubeconfig(self.argocd.namespace, token))
        eventually(lambda: self.argocd.holds("Ready"))

    def limit_user(self, rules):
        token = token_with(self.argocd, rules)
        self.user = self.plane.kubeconfig(self.argocd.namespace, token, self.proxy.url)
        self.you = f"system:serviceaccount:{self.argocd.namespace}:limited"

    def confuse(self, shard, *clusters):
        self.confused[self.controller.pods()[shard]["metadata"]["uid"]] = clusters

    def own(self, cluster, kind):
        owner = {"apiVersion": "example.com/v1", "kind": kind, "name": cluster, "uid": "1"}
        self.argocd.patch("secrets", cluster, {"metadata": {"ownerReferences": [owner]}})

    def external_secret(self, cluster, cluster_wide=False):
        """Add a cluster whose Secret External Secrets has made."""
        kind = {"apiVersion": EXTERNAL, "kind": "ExternalSecret"}
        source = kind | {"metadata": {"name": cluster}, "spec": {}}
        if cluster_wide:
            parent = kind | {"kind": "ClusterExternalSecret", "spec": {"externalSecretSpec": {}}}
            parent["metadata"] = {"name": self.argocd.namespace}
            parent = self.plane.api.create(f"/apis/{EXTERNAL}/clusterexternalsecrets", parent)
            source["metadata"]["ownerReferences"] = [owner_reference(parent)]
        self.plane.api.create(self._external_secrets, source)
        self.argocd.add_cluster(cluster, apps=1)
        self._run_external_secrets()

    # Reacting

    def stamps(self):
        """Return what changes with any edit of an object that a command could name."""
        kinds = ("secrets", "statefulsets", "deployments", "pods", "argocds", "shardpolicies")
        found = (each["metadata"] for plural in kinds for each in self.argocd.items(plural))
        return {each["uid"]: each.get("generation") or each["resourceVersion"] for each in found}

    def react(self, before):
        """Do what the other controllers would about all that has changed since those `stamps`."""
        self._run_external_secrets()
        self._run_argocd_operator()
        metadata, pods = self.controller.workload()["metadata"], self.controller.pods()
        if before[metadata["uid"]] != metadata["generation"] or before.keys() - self.stamps():
            self._run_workload_controller(pods)
        self._run_new_pods(before)

    @property
    def _external_secrets(self):
        return f"/apis/{EXTERNAL}/namespaces/{self.argocd.namespace}/externalsecrets"

    def _run_external_secrets(self):
        """Copy a ClusterExternalSecret's spec down, and own each Secret unless told to merge."""
        for source in self.plane.api.items(self._external_secrets):
            name, spec = source["metadata"]["name"], source["spec"]
            for parent in source["metadata"].get("ownerReferences", ()):
                path = f"/apis/{EXTERNAL}/clusterexternalsecrets/{parent['name']}"
                spec = self.plane.api.get(path)["spec"]["externalSecretSpec"]
            merges = spec.get("target", {}).get("creationPolicy") == "Merge"
            owners = None if merges else [owner_reference(source)]
            self.argocd.patch("secrets", name, {"metadata": {"ownerReferences": owners}})
            manager = f"externalsecrets.external-secrets.io/{name}"
            data = {"config": '{"bearerToken": "rotated"}'} | ({} if merges else {"shard": None})
            self.argocd.edit_cluster(name, manager=manager, **data)

    def _run_argocd_operator(self):
        """Give the workload the count and the resources of the ArgoCD resource, and no others."""
        for resource in self.argocd.items("argocds"):
            wanted, spec = resource["spec"]["controller"], self.controller.workload()["spec"]
            (container,) = spec["template"]["spec"]["containers"]
            spec["replicas"] = shards = wanted["sharding"]["replicas"]
            container["env"] = [{"name": REPLICAS_VARIABLE, "value": str(shards)}]
            container["resources"] = wanted.get("resources", {})
            self.argocd.patch("statefulsets", self.controller.name, {"spec": spec})

    def _run_workload_controller(self, pods):
        """Roll the pods. A StatefulSet does not, for as long as one of them is unready."""
        ready = (pod["status"]["containerStatuses"][0]["ready"] for pod in pods.values())
        if self.controller.plural == "deployments" or all(ready):
            self.controller.roll()

    def _run_new_pods(self, before):
        """Have each new pod reconcile its clusters."""
        for shard, pod in self.controller.pods().items():
            if pod["metadata"]["uid"] not in before:
                for cluster in self._clusters_of(shard, pod):
                    self.argocd.mark_reconciled(cluster)

    def _clusters_of(self, shard, pod):
        """Return the clusters that a pod runs, by Argo CD's rules and its legacy algorithm."""
        if (clusters := self.confused.get(pod["metadata"]["uid"])) is not None:
            return clusters
        env = {e["name"]: e.get("value") for e in pod["spec"]["containers"][0].get("env", ())}
        count = int(env.get(REPLICAS_VARIABLE) or self.controller.workload()["spec"]["replicas"])
        owners = {LOCAL_NAME: 0} if self.argocd.find("applications", LOCAL_NAME) else {}
        for name, secret in self.argocd.secrets().items():
            text = b64decode(secret["data"].get("shard", "")).decode()
            if re.fullmatch(r"-?[0-9]+", text):
                owners[name] = int(text) if int(text) < count else 0
            else:
                registered = [Registration(name, secret["metadata"]["uid"], 0)]
                owners |= assign(Algorithm.LEGACY, registered, count)
        return [name for name, owner in owners.items() if owner == shard]

    def _page(self, request):
        pods = self.controller.pods().items()
        shard, pod = next((n, p) for n, p in pods if f"/{p['metadata']['name']}:" in request.path)
        clusters = self._clusters_of(shard, pod)
        text = "go_goroutines 42\n" + page(dict.fromkeys(clusters, 100))
        if self.mib:
            text = memory_page(BASE + sum(self.mib[name] for name in clusters), clusters)
        return text.replace(server_of(LOCAL_NAME), LOCAL_SERVER)
