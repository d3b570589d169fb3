"""The facts behind a problem, as they stand in the objects that it is about."""

from collections.abc import Iterator

from ballast.model.memory import basis
from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.objects import ClusterSecret
from ballast.model.problems import Cause, Problem
from ballast.model.report import Restriction
from ballast.model.snapshot import Cluster, Controller
from ballast.model.words import counted, dotted, quoted, some
from ballast.planning.argocd.owners import claimants
from ballast.planning.decide.clusters.undoing import Undoer, by_undoer
from ballast.planning.whatif.doctor.patient import Patient

_OF_SETTINGS = (Cause.ARGO_SETTING_IGNORED, Cause.ARGO_SETTING_UNKNOWN)


def undone_with(problem: Problem, patient: Patient) -> tuple[Undoer, list[ClusterSecret]] | None:
    """The problem is about the first of these Secrets."""
    groups = by_undoer(pair for each in patient.clusters for pair in each.undone)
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


def _cluster(cluster: Cluster, patient: Patient) -> Iterator[str]:
    yield f"{cluster.server} has {counted(cluster.tally.apps, 'Application')}"
    yield from map(_secret, cluster.secrets)
    if patient.snapshot.scrapes and patient.snapshot.argo.would_show(cluster):
        pods = sorted(claimants(patient.snapshot).get(cluster.server, ()))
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


def _shard(number: int, patient: Patient) -> Iterator[str]:
    row = patient.report.shards[number]
    yield f"shard {number} is {row.health}, and has {counted(row.clusters, 'cluster')}"
    if (memory := row.memory) and memory.limit_mib:
        uses = f"{memory.mib:,} MiB ({basis(memory.measured)})"
        yield f"{row.pod or 'its pod'} uses {uses} of a limit of {memory.limit_mib:,}"


def evidence(problem: Problem, patient: Patient) -> Iterator[str]:
    about, snapshot, controller = problem.about, patient.snapshot, patient.snapshot.controller
    if problem.reason is Cause.WILL_BE_UNDONE and (undone := undone_with(problem, patient)):
        yield from map(_secret, undone[1])
    elif problem.reason is Cause.HAND_SET_PINS:
        pinned = (each for each in patient.clusters if each.restriction is Restriction.HAND_SET)
        yield from (_secret(secret) for each in pinned for secret in each.cluster.secrets)
    elif problem.reason is Cause.FORBIDDEN and patient.around.forbidden:
        yield f"the API server answers 403 to your list of {some(patient.around.forbidden, 9)}"
    elif problem.reason is Cause.UNSUPPORTED_VERSION and controller:
        runs = {about.name: controller.workload.container}
        runs |= {member.pod.name: member.pod.container for member in controller.pods}
        versions = ((name, each.version) for name, each in runs.items() if each.version)
        yield from (f"{name} has the version {dotted(v)}" for name, v in versions)
    elif problem.reason in _OF_SETTINGS:
        argo = snapshot.argo
        period = f"reconciling every {argo.reconcile_seconds:.0f} s"
        yield f"the pods are taken to run the {argo.algorithm} algorithm, {period}"
    elif about.kind == "Secret" and about.name in patient.secrets:
        yield from _cluster(patient.secrets[about.name][0].cluster, patient)
    elif about.kind == "Cluster":
        for each in (each.cluster for each in patient.clusters if each.cluster.ref == about):
            yield from _cluster(each, patient)
    elif about.kind == "Shard" and int(about.name) < len(patient.report.shards):
        yield from _shard(int(about.name), patient)
    elif controller and about == controller.workload.ref:
        yield from _workload(controller)
