"""What `ballast doctor` has examined, and the facts that it quotes from that for each problem.

A problem's message gives the conclusion. Its evidence says what stands in the objects, so that the
user can check that conclusion.
"""

import json
import shlex
from collections.abc import Iterator, Mapping

from msgspec import Struct

from ballast.decide.argocd import claimants
from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.health import Shards
from ballast.decide.memory import Memory
from ballast.decide.other_writers import Undoer, by_undoer
from ballast.model.memory import basis
from ballast.model.messages import counted, dotted, quoted, some
from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.objects import ClusterSecret, Ref
from ballast.model.problems import Cause, Problem
from ballast.model.report import Report, Restriction
from ballast.model.snapshot import Cluster, Controller, Snapshot


class Shell(Struct, frozen=True):
    """Writes command lines for the cluster that was examined, with every word safely quoted."""

    namespace: str
    context: str | None = None
    kubeconfig: str | None = None

    def command(self, program: str, *words: object) -> str:
        """Return a command line that has this namespace, context and kubeconfig."""
        context = "--kube-context" if program == "helm" else "--context"
        given = {"-n": self.namespace, context: self.context, "--kubeconfig": self.kubeconfig}
        flags = [word for flag, value in given.items() if value for word in (flag, value)]
        return shlex.join([program, *flags, *map(str, words)])

    def kubectl(self, verb: str, about: Ref, *words: object) -> str:
        """Return a kubectl command on one object. `verb` may be several words."""
        return self.command("kubectl", *verb.split(), f"{about.kind.lower()}/{about.name}", *words)

    def patch(self, about: Ref, change: object, *words: str, form: str = "merge") -> str:
        """Return a kubectl patch: a JSON patch for a list, and otherwise one of this `form`."""
        form = "json" if isinstance(change, list) else form
        body = json.dumps(change, separators=(",", ":"))
        return self.kubectl("patch", about, *words, f"--type={form}", "-p", body)


class LiveFacts(Struct, frozen=True):
    """What only a live cluster can tell doctor. The defaults are for a file."""

    # The problems of the install, of the running operator, and of the user's own rights.
    problems: tuple[Problem, ...] = ()
    # The kinds that may not be listed, as kubectl names them, and whether that is cluster-wide.
    forbidden: Mapping[str, bool] = {}
    # The one of `problems` that comes from the user's lack of the right to get pods/proxy.
    proxy_refusal: Problem | None = None
    # Some kind could not be listed, so any finding about the fleet would be a guess.
    incomplete: bool = False
    # The version at which MutatingAdmissionPolicy is served: "" if none, and None if unknown.
    admission_api: str | None = None
    # By name: the ClusterExternalSecret that makes each ExternalSecret, for those that have one.
    external_owners: Mapping[str, str] = {}
    # The Secrets that External Secrets only merges into, which keeps their shard.
    merged: frozenset[str] = frozenset()
    # The holder of the operator's Lease.
    leader: str | None = None
    # False for a file.
    connected: bool = False


class Examination(Struct, frozen=True):
    """All that a problem's evidence and its fix are made from."""

    # The snapshot as it was read. The assessment's may have a stand-in policy, or no controller.
    snapshot: Snapshot
    live: LiveFacts
    shell: Shell
    shards: Shards
    clusters: Clusters
    memory: Memory
    # What the operator would report. After a halt it has no shards and no clusters.
    report: Report
    # Each cluster Secret by its name, with its cluster.
    secrets: Mapping[str, tuple[AssessedCluster, ClusterSecret]]

    def cluster_of(self, problem: Problem) -> AssessedCluster | None:
        """Return the cluster that the problem is about, or None if it is about something else."""
        return next((each for each in self.clusters if each.cluster.ref == problem.about), None)


def undone_with(problem: Problem, exam: Examination) -> tuple[Undoer | None, list[ClusterSecret]]:
    """Return the tool and all the Secrets that a WillBeUndone problem tells of.

    The problem itself refers only to the first of them. Any other problem gives neither.
    """
    if problem.reason is Cause.WILL_BE_UNDONE:
        for undoer, secrets in by_undoer(p for each in exam.clusters for p in each.undone).items():
            if secrets[0].ref == problem.about:
                return undoer, secrets
    return None, []


def evidence(problem: Problem, exam: Examination) -> Iterator[str]:
    """Yield the facts behind a problem, a line each, by its reason or else by its object."""
    about, controller = problem.about, exam.snapshot.controller
    if undone := undone_with(problem, exam)[1]:
        yield from map(_describe_secret, undone)
    elif problem.reason is Cause.HAND_SET_PINS:
        pinned = (each for each in exam.clusters if each.restriction is Restriction.HAND_SET)
        yield from (_describe_secret(secret) for each in pinned for secret in each.cluster.secrets)
    elif problem.reason is Cause.FORBIDDEN and exam.live.forbidden:
        yield f"the API server answers 403 to your list of {some(exam.live.forbidden, 9)}"
    elif problem.reason is Cause.UNSUPPORTED_VERSION and controller:
        runs = {about.name: controller.workload.container}
        runs |= {member.pod.name: member.pod.container for member in controller.pods}
        versions = ((name, each.version) for name, each in runs.items() if each.version)
        yield from (f"{name} has the version {dotted(v)}" for name, v in versions)
    elif problem.reason in (Cause.ARGO_SETTING_IGNORED, Cause.ARGO_SETTING_UNKNOWN):
        argo = exam.snapshot.argo
        period = f"reconciling every {argo.reconcile_seconds:.0f} s"
        yield f"the pods are taken to run the {argo.algorithm} algorithm, {period}"
    elif about.kind == "Secret" and about.name in exam.secrets:
        yield from _describe_cluster(exam.secrets[about.name][0].cluster, exam)
    elif about.kind == "Cluster" and (assessed := exam.cluster_of(problem)):
        yield from _describe_cluster(assessed.cluster, exam)
    elif about.kind == "Shard" and int(about.name) < len(exam.report.shards):
        yield from _describe_shard(int(about.name), exam)
    elif controller and about == controller.workload.ref:
        yield from _describe_workload(controller)


def _describe_secret(secret: ClusterSecret) -> str:
    """Return what a Secret has that bears on its shard, and who writes it."""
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


def _describe_cluster(cluster: Cluster, exam: Examination) -> Iterator[str]:
    yield f"{cluster.server} has {counted(cluster.tally.apps, 'Application')}"
    yield from map(_describe_secret, cluster.secrets)
    if exam.snapshot.scrapes and exam.snapshot.argo.would_show(cluster):
        pods = sorted(claimants(exam.snapshot).get(cluster.server, ()))
        yield f"shards whose metrics list its Applications: {', '.join(map(str, pods)) or 'none'}"


def _describe_workload(controller: Controller) -> Iterator[str]:
    """Yield the replicas and the shard count, and each pod that started with another count."""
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


def _describe_shard(number: int, exam: Examination) -> Iterator[str]:
    row = exam.report.shards[number]
    yield f"shard {number} is {row.health}, and has {counted(row.clusters, 'cluster')}"
    if (memory := row.memory) and memory.limit_mib:
        uses = f"{memory.mib:,} MiB ({basis(memory.measured)})"
        peak = f", and has used {memory.peak_mib:,}" if memory.peak_mib else ""
        yield f"{row.pod or 'its pod'} needs {uses} of a limit of {memory.limit_mib:,}{peak}"
