"""Argo CD, a fleet and Ballast on a throwaway Kubernetes, handled only as a user can.

Everything goes through kubectl, helm and the `ballast` command, with the one kubeconfig that the
caller names. So the drills need no access to the Nodes, and run on any Kubernetes.
"""

import base64
import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
import time
from datetime import datetime
from pathlib import Path

from ballast.model.names import FIELD_MANAGER
from tests.drills import fleets
from tests.drills.fleets import LABEL, NAMESPACE, SHARDS
from tests.support.waiting import eventually

CHART = Path(__file__).parents[2] / "charts/ballast"
CONTROLLER = "app.kubernetes.io/name=argocd-application-controller"
_ARGO_CD = {
    "controller": {"replicas": SHARDS},
    "crds": {"keep": False},
    "dex": {"enabled": False},
    "notifications": {"enabled": False},
}


def memory_values(limit=None, go_limit=None):
    """The argo-cd chart's values for a memory limit and a GOMEMLIMIT, both in MiB."""
    resources = {"limits": {"memory": f"{limit}Mi"}} if limit else {}
    env = [{"name": "GOMEMLIMIT", "value": f"{go_limit}MiB"}] if go_limit else []
    return {"controller": {"resources": resources, "env": env}}


class Stage:
    def __init__(self, options, fleet):
        self.options, self.fleet = options, fleet
        self._releases, self._refreshed_at = itertools.count(), time.time()

    # The three commands

    def _run(self, program, *words, stdin=None, codes=(0,)):
        where = ["--kubeconfig", self.options.kubeconfig, "-n", NAMESPACE]
        command = [*program, *where, *map(str, words)]
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=600)
        if done.returncode not in codes:
            raise RuntimeError(f"{' '.join(command)} failed: {done.stderr.decode()}")
        return done.stdout.decode()

    def kubectl(self, *words, stdin=None):
        return self._run(["kubectl"], *words, stdin=stdin)

    def helm(self, *words, stdin=None):
        return self._run(["helm"], *words, stdin=stdin)

    def ballast_text(self, command, *flags):
        return self._run([sys.executable, "-m", "ballast", command], *flags, codes=(0, 1))

    def ballast(self, command, *flags):
        return json.loads(self.ballast_text(command, "-o", "json", *flags))

    def shell(self, line):
        """Run a line that doctor has printed. It names the kubeconfig itself."""
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        env = os.environ | {"PATH": path, "KUBECONFIG": self.options.kubeconfig}
        subprocess.run(line, shell=True, check=True, env=env, stdout=subprocess.DEVNULL)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def apply(self, objects, *flags):
        listed = {"apiVersion": "v1", "kind": "List", "items": list(objects)}
        self.kubectl("apply", "--server-side", *flags, "-f", "-", stdin=json.dumps(listed).encode())

    # Setting up, and clearing away

    def occupants(self):
        """What shows that the cluster is in use, so that no drill may touch it."""
        taken = {f"namespace/{name}" for name in (NAMESPACE, *self.fleet.clusters)}
        names = self.kubectl("get", "namespaces,crds", "-o", "name").split()
        groups = (".argoproj.io", ".ballast.dev")
        return [name for name in names if name in taken or name.endswith(groups)]

    def set_up(self):
        self.kubectl("create", "namespace", NAMESPACE)
        self.apply([*fleets.deployer(self.fleet), *fleets.crds(self.fleet)])
        self.configure(memory_values())
        (workload,) = self.get("statefulsets", "-l", CONTROLLER)["items"]
        image = workload["spec"]["template"]["spec"]["containers"][0]["image"]
        self.apply(fleets.git_server(image))
        self.kubectl("wait", "pod/git", "--for=condition=Ready", "--timeout=300s")
        self.kubectl("wait", "deployments", "--all", "--for=condition=Available", "--timeout=300s")
        self.apply(fleets.secrets(self.fleet, *self.login()))
        revision = self.commit()
        self.apply(fleets.applications(self.fleet))
        eventually(lambda: self.synced(revision), 600, 2)

    def login(self):
        """A token and a CA for a cluster's Secret."""
        token = self.kubectl("create", "token", "deployer", "--duration=24h").strip()
        authority = self.get("configmap", "kube-root-ca.crt")["data"]["ca.crt"]
        return token, base64.b64encode(authority.encode()).decode()

    def clear_away(self):
        self.uninstall_ballast()
        self.helm("uninstall", "argocd", "--ignore-not-found")
        self.kubectl("delete", "namespace", NAMESPACE)
        self.kubectl("delete", "namespaces,crds,clusterrolebindings", "-l", LABEL)

    def configure(self, values):
        """Install Argo CD, or upgrade it, with these values in place of the last."""
        files = [word for path in self.options.argo_cd_values for word in ("-f", path)]
        merged = _ARGO_CD | values | {"controller": _ARGO_CD["controller"] | values["controller"]}
        upgrade = ("upgrade", "--install", "argocd", self.options.argo_cd_chart, "--reset-values")
        # A drill may have changed the StatefulSet with doctor's commands. Helm 4 objects to that.
        if self.helm("version", "--short").startswith("v4"):
            upgrade += ("--force-conflicts",)
        self.helm(*upgrade, *files, "-f", "-", stdin=json.dumps(merged).encode())

    def install_ballast(self, *flags):
        repository, _, tag = self.options.image.rpartition(":")
        image = f"image.repository={repository},image.tag={tag}"
        self.helm("install", "ballast", CHART, "--set-string", image, *flags)

    def install_ballast_at_rest(self, *flags):
        """Return once it has measured the pods and has nothing left to move."""
        self.install_ballast(*flags)

        def at_rest():
            status = self.get("shardpolicies")["items"][0]["status"]
            return status["memory"]["measured"] and not status["pendingMoves"]

        eventually(at_rest, 900, 3)

    def uninstall_ballast(self):
        """With all that it has stored, so that the next drill meets a Ballast that is new."""
        self.helm("uninstall", "ballast", "--ignore-not-found", "--wait")
        self.kubectl("delete", "pods", "-l", "app.kubernetes.io/name=ballast")
        self.kubectl("delete", "configmaps,leases", "-l", "app.kubernetes.io/managed-by=ballast")
        self.kubectl("delete", "crd", "shardpolicies.ballast.dev", "--ignore-not-found")

    # What happens to the fleet

    def place(self, shards):
        """Write these shards, by cluster, as Ballast's own. None leaves one to Argo CD."""
        for name, shard in shards.items():
            value = None if shard is None else base64.b64encode(str(shard).encode()).decode()
            patch = json.dumps({"data": {"shard": value}})
            self.kubectl("patch", "secret", name, f"--field-manager={FIELD_MANAGER}", "-p", patch)

    def place_in_turn(self):
        self.place({name: number % SHARDS for number, name in enumerate(self.fleet.clusters)})

    def commit(self):
        """Change every object of every Application in one commit, and return its revision."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, text in fleets.files(self.fleet, next(self._releases)).items():
                entry = tarfile.TarInfo(path)
                entry.size = len(text)
                tar.addfile(entry, io.BytesIO(text.encode()))
        script = (
            "cd /tmp/fleet && tar -xm && git add . && git -c user.name=drill "
            "-c user.email=drill@example.invalid commit -qm Release && git rev-parse HEAD"
        )
        words = ("exec", "-i", "git", "--", "sh", "-c", script)
        return self.kubectl(*words, stdin=archive.getvalue()).strip()

    def refresh(self, *names):
        """Tell these Applications of a commit, or all of them, as a webhook does."""
        wish = "argocd.argoproj.io/refresh=normal"
        self.kubectl("annotate", "applications", *(names or ["--all"]), "--overwrite", wish)
        self._refreshed_at = time.time()

    def _remind(self, names):
        """Refresh these again now and then, since a wish that comes during a refresh is lost."""
        if names and time.time() > self._refreshed_at + 15:
            self.refresh(*names)

    def release(self):
        """Commit and refresh, and return the revision."""
        revision = self.commit()
        self.refresh()
        return revision

    def restart(self, values):
        """Give the controller these values, and replace all its pods. Return when that was."""
        self.configure(values)
        self.kubectl("delete", "pods", "-l", CONTROLLER, "--grace-period=1")
        return time.time()

    def crash(self, shard):
        """End the controller's process, so that the kubelet restarts its container.

        The command fails if the container has just ended by itself, which is as good.
        """
        script = "kill -KILL $(cat /proc/1/task/1/children)"
        pod = self.pods()[shard]["metadata"]["name"]
        self._run(["kubectl"], "exec", pod, "--", "sh", "-c", script, codes=(0, 1, 137))

    def survives_a_restart(self, values):
        """Whether new pods with these values reconcile every Application, with no kill."""
        since = self.restart(values)

        def done():
            self._remind(behind := self.unreconciled(since))
            return self.all_ready() and not behind

        return self._without_a_kill(done)

    def survives_a_release(self):
        """Whether the pods sync a commit to every Application, with no kill."""
        revision = self.release()
        return self._without_a_kill(lambda: self.synced(revision))

    def _without_a_kill(self, done):
        eventually(lambda: self.kills() or done(), 900, 2)
        return not self.kills()

    # What can be seen

    def pods(self):
        """The controller's pods, by shard."""
        pods = self.get("pods", "-l", CONTROLLER)["items"]
        return {int(pod["metadata"]["name"].rpartition("-")[2]): pod for pod in pods}

    def _containers(self):
        statuses = {n: pod["status"].get("containerStatuses") for n, pod in self.pods().items()}
        return {shard: each[0] for shard, each in statuses.items() if each}

    def kills(self):
        """How often each of the present pods has ended, by shard, for those that have."""
        ends = {
            shard: each["restartCount"] + ("running" not in each["state"] and _has_ended(each))
            for shard, each in self._containers().items()
        }
        return {shard: count for shard, count in ends.items() if count}

    def ready(self):
        return {shard for shard, each in self._containers().items() if each["ready"]}

    def all_ready(self):
        return len(self.ready()) == SHARDS

    def applications(self):
        return self.get("applications")["items"]

    def _statuses(self):
        return [each.get("status", {}) for each in self.applications()]

    def idle(self):
        """Whether every Application is in sync, and no sync is running."""
        return all(
            each["sync"]["status"] == "Synced" and each["operationState"]["phase"] != "Running"
            for each in self._statuses()
        )

    def synced(self, revision):
        """Whether every Application is in sync with this revision. Any that lags is told again."""
        behind = [
            each["metadata"]["name"]
            for each in self.applications()
            if (each["status"]["sync"].get("revision"), each["status"]["sync"]["status"])
            != (revision, "Synced")
        ]
        self._remind(behind)
        return not behind and self.idle()

    def unreconciled(self, since):
        """The Applications that have not been compared since then, or are out of sync."""
        return [
            each["metadata"]["name"]
            for each in self.applications()
            if datetime.fromisoformat(each["status"]["reconciledAt"]).timestamp() < since // 1
            or each["status"]["sync"]["status"] != "Synced"
        ]

    def shards(self):
        """The shard in each cluster's Secret, by cluster."""
        secrets = self.get("secrets", "-l", LABEL)["items"]
        values = {each["metadata"]["name"]: each["data"].get("shard") for each in secrets}
        return {name: text and int(base64.b64decode(text)) for name, text in values.items()}

    def figure(self, shard, series):
        """One figure from the metrics page of a shard's pod."""
        name = self.pods()[shard]["metadata"]["name"]
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{name}:8082/proxy/metrics"
        lines = self.kubectl("get", "--raw", path).splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"{series} "))


def _has_ended(container):
    return "terminated" in container["state"] or "terminated" in container["lastState"]
