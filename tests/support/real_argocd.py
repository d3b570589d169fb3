"""The real Argo CD behind the sandbox's objects: a controller a shard, Redis and a repo-server."""

import json
import os
import subprocess
import tempfile
from base64 import b64encode
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from ballast.demo.processes import LOOPBACK, answers, environment, free_port
from ballast.model.names import REPLICAS_VARIABLE
from tests.support.isolation import assert_only_loopback
from tests.support.peers import peer
from tests.support.processes import Process

COMPARED = ("Synced", "OutOfSync")


class RealArgoCD(ExitStack):
    """Every cluster is the sandbox's own API server, under a URL with a query of its own."""

    def __init__(self, plane, argocd, folder, show_log):
        super().__init__()
        # The application controller serves its metrics on every interface, with no flag for it.
        assert_only_loopback()
        self.plane, self.argocd, self.folder, self._show_log = plane, argocd, folder, show_log
        self.controllers, self.ip = {}, LOOPBACK
        self._metrics_ports = {}
        self._redis_port, self._repo_port = free_port(), free_port()
        self.redis = f"{LOOPBACK}:{self._redis_port}"
        example = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "example"}}
        self._repository = self.commit({".": [example]})
        everywhere = [{"server": "*", "namespace": "*"}]
        argocd.set_project(sourceRepos=["*"], destinations=everywhere)
        argocd.configure("argocd-cm", {})
        secret = {"metadata": {"name": "argocd-secret"}, "stringData": {"server.secretkey": "test"}}
        argocd.create("secrets", secret)

    def commit(self, folders):
        """Each folder of the repository gets these manifests."""
        repository = self.folder / "repository"
        for name, manifests in folders.items():
            (repository / name).mkdir(parents=True, exist_ok=True)
            for number, manifest in enumerate(manifests):
                (repository / name / f"{number}.json").write_text(json.dumps(manifest))
        git = [peer("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        env = {"PATH": os.environ["PATH"], "HOME": str(self.folder)}
        for step in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Add manifests"]):
            subprocess.run([*git, *step], cwd=repository, env=env, check=True, capture_output=True)
        return repository.as_uri()

    def server(self, cluster, plane=None):
        return f"{(plane or self.plane).url}?cluster={cluster}"

    def add_cluster(self, name, apps, shard=None, plane=None, namespace="", own_folders=False):
        """With `own_folders`, each Application's source is the folder of its name."""
        plane, namespace = plane or self.plane, namespace or self.argocd.namespace
        server = self.server(name, plane)
        authority = b64encode(plane.certificate.read_bytes()).decode()
        config = {"bearerToken": plane.token, "tlsClientConfig": {"caData": authority}}
        data = {"config": json.dumps(config), "namespaces": namespace}
        self.argocd.add_cluster(name, shard=shard, server=server, data=data)
        for app in (f"{name}-{number}" for number in range(apps)):
            self.add_app(app, server, app if own_folders else ".", namespace)

    def add_app(self, name, server, path, namespace, **more):
        kind = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Application"}
        spec = {
            "project": "default",
            "source": {"repoURL": self._repository, "path": path, "targetRevision": "main"},
            "destination": {"server": server, "namespace": namespace},
        }
        self.argocd.create(
            "applications", {**kind, "metadata": {"name": name}, "spec": spec | more}
        )

    def start(self, shards, shown=True, reachable=True, **settings):
        """Start everything, with `settings` in the controllers' environment and in their Pods'.

        Unless `shown`, the Pods lack the settings. Unless `reachable`, they name a closed port.
        Returns once every Application has been reconciled without error.
        """
        redis = [peer("redis-server"), "--bind", LOOPBACK, "--port", self._redis_port, "--save", ""]
        self._run("redis", redis, environment())
        metrics_port = free_port()
        repo_server = self._run_argocd(
            "repo-server",
            "argocd-repo-server",
            [
                *(f"--address={LOOPBACK}", f"--port={self._repo_port}"),
                *(f"--metrics-address={LOOPBACK}", f"--metrics-port={metrics_port}"),
                "--disable-tls",
                *["--client-ca-path="] * self._has_flag("argocd-repo-server", "--client-ca-path"),
            ],
        )
        healthz = f"http://{LOOPBACK}:{metrics_port}/healthz"
        repo_server.wait_until(lambda: answers(healthz), "the repo-server")

        self.argocd.install(shards, env=settings if shown else {}, pods=False)
        self.restart_controllers(shards, reachable, **settings)
        repo_server.wait_until(self._all_compared, "every Application to be compared", 600)

    def restart_controllers(self, shards, reachable=True, **settings):
        for controller in self.controllers.values():
            controller.kill()
        self.start_controllers(
            range(shards), reachable, **{REPLICAS_VARIABLE: str(shards)} | settings
        )

    def start_controllers(self, shards, reachable=True, **settings):
        for shard in shards:
            self._start_controller(shard, settings)
        for shard in shards:
            controller = self.controllers[shard]
            controller.wait_until(lambda n=shard: answers(self._url(n, "/healthz")), "a controller")
            port = self._metrics_ports[shard] if reachable else free_port()
            self.argocd.controller.start_pod(shard, metrics_port=port, ip=self.ip)

    def _all_compared(self):
        statuses = [app.get("status", {}) for app in self.argocd.items("applications")]
        return all(each.get("sync", {}).get("status") in COMPARED for each in statuses)

    def _kubeconfig_of(self, shard):
        return self.plane.kubeconfig(self.argocd.namespace)

    def _start_controller(self, shard, settings):
        self._metrics_ports[shard] = free_port()
        commits = self._has_flag("argocd-application-controller", "--commit-server")
        self.controllers[shard] = self._run_argocd(
            f"controller-{shard}",
            "argocd-application-controller",
            [
                f"--kubeconfig={self._kubeconfig_of(shard)}",
                f"--metrics-port={self._metrics_ports[shard]}",
                f"--repo-server={LOOPBACK}:{self._repo_port}",
                "--repo-server-plaintext",
                *[f"--commit-server={LOOPBACK}:{free_port()}"] * commits,
            ],
            ARGOCD_CONTROLLER_SHARD=str(shard),
            **settings,
        )

    def _has_flag(self, component, flag):
        env = environment() | {"ARGOCD_BINARY_NAME": component}
        return flag in subprocess.check_output([os.environ["ARGOCD_BIN"], "-h"], env=env, text=True)

    def _run_argocd(self, name, component, flags, **settings):
        # Short, because it holds a Unix socket.
        home = self.enter_context(tempfile.TemporaryDirectory())
        # The repo-server calls this script of Argo CD's image. No output means an unsigned commit.
        verifier = Path(home, "git-verify-wrapper.sh")
        verifier.write_text("#!/bin/sh\n")
        verifier.chmod(0o755)
        env = {
            "PATH": os.pathsep.join([home, *os.get_exec_path()]),
            "KUBECONFIG": os.devnull,
            "ARGOCD_BINARY_NAME": component,
            "ARGOCD_GPG_ENABLED": "false",
            "ARGOCD_ASK_PASS_SOCK": f"{home}/askpass",
            **dict.fromkeys(("HOME", "TMPDIR", "ARGOCD_PLUGINSOCKFILEPATH"), home),
            **settings,
        }
        program = Path(os.environ["ARGOCD_BIN"]).absolute()
        redis = [f"--redis={self.redis}"] * ("applicationset" not in component)
        return self._run(name, [program, *redis, "--logformat=json", *flags], env)

    def _run(self, name, command, env):
        process = self.enter_context(
            Process(command, self.folder / f"{name}.log", env, self.folder)
        )
        self._show_log(process)
        return process

    def _url(self, shard, path):
        return f"http://{LOOPBACK}:{self._metrics_ports[shard]}{path}"

    def samples(self, shard, name):
        text = urllib3.request("GET", self._url(shard, "/metrics")).data.decode()
        families = text_string_to_metric_families(text)
        return [sample for family in families for sample in family.samples if sample.name == name]

    def owners(self):
        """For each cluster, the shards whose controllers accept its Applications now."""
        owners = {name: set() for name in self.argocd.secrets()}
        for shard in self.controllers:
            for sample in self.samples(shard, "argocd_app_info"):
                owners[sample.labels["name"].rpartition("-")[0]].add(shard)
        return owners

    def errors(self):
        """The messages of each Application that has a condition."""
        return {
            app["metadata"]["name"]: [each["message"] for each in conditions]
            for app in self.argocd.items("applications")
            if (conditions := app.get("status", {}).get("conditions"))
        }

    def reconciliations(self, shard, cluster):
        """When that shard's controller stored a result for the cluster, by its own log.

        A former owner logs completions too, for what was still in its queue, and stores nothing.
        """
        lines = self.controllers[shard].log().split("\n")[:-1]
        entries = [json.loads(line) for line in lines if '"Reconciliation completed"' in line]
        return [
            datetime.fromisoformat(entry["time"]).timestamp()
            for entry in entries
            if entry["application"].rpartition("-")[0] == cluster
            and "persist_app_status_ms" in entry
        ]
