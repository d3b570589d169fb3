"""The facts behind a problem, as they stand in the objects that it is about."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from ballast.decide.argocd import claimants
from ballast.decide.clusters import AssessedCluster
from ballast.decide.other_writers import Undoer, by_undoer
from ballast.model.memory import basis
from ballast.model.messages import counted, dotted, quoted, some
from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.objects import ClusterSecret, Ref
from ballast.model.problems import Cause, Problem
from ballast.model.report import Report, Restriction
from ballast.model.snapshot import Cluster, Controller, Snapshot

_OF_SETTINGS = (Cause.ARGO_SETTING_IGNORED, Cause.ARGO_SETTING_UNKNOWN)


class Shell(Struct, frozen=True):
    """Writes commands that reach the cluster that was examined, whatever a name holds."""

    namespace: str
    context: str | None = None
    kubeconfig: str | None = None

    def run(self, program: str, *words: object) -> str:
        context = "--kube-context" if program == "helm" else "--context"
        given = {"-n": self.namespace, context: self.context, "--kubeconfig": self.kubeconfig}
        flags = [word for flag, value in given.items() if value for word in (flag, value)]
        return shlex.join([program, *flags, *map(str, words)])

    def kubectl(self, verb: str, about: Ref, *words: object) -> str:
        return self.run("kubectl", *verb.split(), f"{about.kind.lower()}/{about.name}", *words)

    def patch(self, about: Ref, change: object, *words: str) -> str:
        form = "json" if isinstance(change, list) else "merge"
        body = json.dumps(change, separators=(",", ":"))
        return self.kubectl("patch", about, *words, f"--type={form}", "-p", body)


class Surroundings(Struct, frozen=True):
    """What only the live cluster tells."""

    # Of the install, the running operator, and the reader's own rights.
    problems: tuple[Problem, ...] = ()
    # The kinds that may not be listed, as kubectl names them, and whether that is cluster-wide.
    forbidden: Mapping[str, bool] = {}
    # Without them any other finding would be a guess.
    blind: bool = False
    # The version at which MutatingAdmissionPolicy is served, or "". None: unknown.
    admission_api: str | None = None
    leader: str | None = None
    live: bool = False


class Examination(Struct, frozen=True):
    snapshot: Snapshot
    around: Surroundings
    shell: Shell
    clusters: Sequence[AssessedCluster]
    report: Report
    # By Secret name, each cluster and that Secret.
    secrets: Mapping[str, tuple[AssessedCluster, ClusterSecret]]

    def configure(self, values: Mapping[str, object]) -> Iterator[str]:
        """Sets values of the chart. Before an install there is nothing to change yet."""
        flags = [word for name, value in values.items() for word in _helm_flag(name, value)]
        if self.snapshot.policy is None:
            yield f"# Install the chart with {shlex.join(flags)}"
            return
        yield "# Without a Helm release, set the same values where you install Ballast."
        upgrade = ("upgrade", "ballast", "charts/ballast", "--reset-then-reuse-values")
        yield self.shell.run("helm", *upgrade, *flags)


def _helm_flag(name: str, value: object) -> tuple[str, str]:
    text = json.dumps(value, separators=(",", ":"))
    plain = text.strip('"')
    # --set gives commas, brackets and backslashes a meaning.
    return ("--set", f"{name}={plain}") if plain.isalnum() else ("--set-json", f"{name}={text}")


def undone_with(problem: Problem, exam: Examination) -> tuple[Undoer, list[ClusterSecret]] | None:
    """The problem is about the first of these Secrets."""
    groups = by_undoer(pair for each in exam.clusters for pair in each.undone)
    return next((group for group in groups.items() if group[1][0].ref == problem.about), None)


def _secret(secret: ClusterSecret) -> str:
    facts = ["no data.shard"]
    if secret.shard_text is not None:
        setters = f" from {some(secret.shard_managers)}" if secret.shard_managers else ""
        facts = [f"data.shard {quoted(secret.shard_text, 32)}{setters}"]
    facts += ["immutable: true"] * secret.immutable
    facts += ["a label or annotation that looks like a pin"] * secret.false_pin
    if secret.made_from:
        facts.append(f"an owner reference to {secret.made_from}")
    elif secret.other_writer:
        facts.append(f"data from the field manager {secret.other_writer}")
    return f"{secret.ref} has {', '.join(facts)}"


def _cluster(cluster: Cluster, exam: Examination) -> Iterator[str]:
    yield f"{cluster.server} has {counted(cluster.tally.apps, 'Application')}"
    yield from map(_secret, cluster.secrets)
    if exam.snapshot.scrapes and exam.snapshot.argo.would_show(cluster):
        pods = sorted(claimants(exam.snapshot).get(cluster.server, ()))
        yield f"shards whose metrics list its Applications: {', '.join(map(str, pods)) or 'none'}"


def _workload(controller: Controller) -> Iterator[str]:
    workload, count = controller.workload, controller.count
    variable = "cannot be read" if count is None else f"is {count}"
    if count == 1 and REPLICAS_VARIABLE not in workload.container.env:
        variable = "is not set"
    source = (
        "dynamic distribution is on" if controller.dynamic else f"{REPLICAS_VARIABLE} {variable}"
    )
    yield f"{workload.ref} has {counted(workload.replicas, 'replica')}, and {source}"
    for member in controller.pods:
        if member.count not in (None, count):
            yield f"Pod {member.pod.name} was started for {counted(member.count or 0, 'shard')}"


def _shard(number: int, exam: Examination) -> Iterator[str]:
    row = exam.report.shards[number]
    yield f"shard {number} is {row.health}, and has {counted(row.clusters, 'cluster')}"
    if (memory := row.memory) and memory.limit_mib:
        uses = f"{memory.mib:,} MiB ({basis(memory.measured)})"
        yield f"{row.pod or 'its pod'} uses {uses} of a limit of {memory.limit_mib:,}"


def evidence(problem: Problem, exam: Examination) -> Iterator[str]:
    about, snapshot, controller = problem.about, exam.snapshot, exam.snapshot.controller
    if problem.reason is Cause.WILL_BE_UNDONE and (undone := undone_with(problem, exam)):
        yield from map(_secret, undone[1])
    elif problem.reason is Cause.HAND_SET_PINS:
        pinned = (each for each in exam.clusters if each.restriction is Restriction.HAND_SET)
        yield from (_secret(secret) for each in pinned for secret in each.cluster.secrets)
    elif problem.reason is Cause.FORBIDDEN and exam.around.forbidden:
        yield f"the API server answers 403 to your list of {some(exam.around.forbidden, 9)}"
    elif problem.reason is Cause.UNSUPPORTED_VERSION and controller:
        runs = {about.name: controller.workload.container}
        runs |= {member.pod.name: member.pod.container for member in controller.pods}
        versions = ((name, each.version) for name, each in runs.items() if each.version)
        yield from (f"{name} has the version {dotted(v)}" for name, v in versions)
    elif problem.reason in _OF_SETTINGS:
        argo = snapshot.argo
        period = f"reconciling every {argo.reconcile_seconds:.0f} s"
        yield f"the pods are taken to run the {argo.algorithm} algorithm, {period}"
    elif about.kind == "Secret" and about.name in exam.secrets:
        yield from _cluster(exam.secrets[about.name][0].cluster, exam)
    elif about.kind == "Cluster":
        for each in (each.cluster for each in exam.clusters if each.cluster.ref == about):
            yield from _cluster(each, exam)
    elif about.kind == "Shard" and int(about.name) < len(exam.report.shards):
        yield from _shard(int(about.name), exam)
    elif controller and about == controller.workload.ref:
        yield from _workload(controller)
