"""Asks the operator's decision what is wrong, whether or not Ballast is installed."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ballast.decide.action import act
from ballast.decide.report import halted
from ballast.model.messages import counted, dotted
from ballast.model.names import API_VERSION
from ballast.model.objects import Policy, Ref
from ballast.model.policy import Mode, PolicySpec
from ballast.model.problems import Cause, Diagnosed, Diagnosis, Problem, Severity
from ballast.model.report import Report
from ballast.model.snapshot import Snapshot
from ballast.whatif.evidence import Examination, Shell, Surroundings, evidence, undone_with
from ballast.whatif.fixes import fix
from ballast.whatif.survey import survey

# Ballast goes on with the rest of the fleet in spite of these. Any other fault is an error.
CONTAINED = (
    Cause.FALSE_PIN,
    Cause.HANDOVER_OVERDUE,
    Cause.INCOMPLETE_FILE,
    Cause.INVALID_DESTINATION,
    Cause.INVALID_NODE_LABEL,
    Cause.INVALID_SECRET,
    Cause.INVALID_SETTING,
    Cause.MOVED_DURING_SYNC,
    Cause.NO_SUCH_SHARD,
    Cause.NUDGE_REFUSED,
    Cause.OVERRIDE_IGNORED,
    Cause.QUARANTINED,
    Cause.RELEASE_WITHHELD,
    Cause.SHARD_CRASHED,
    Cause.SHARD_UNREADY,
    Cause.STALE_ERROR,
    Cause.STALLED,
    Cause.UNKNOWN_SETTING,
    Cause.UNREADABLE_OBJECT,
    Cause.UNUSED_SETTINGS,
)


def _needed_rights(snapshot: Snapshot) -> Iterator[Problem]:
    if snapshot.policy is None and set(snapshot.argo.app_namespaces) - {snapshot.namespace}:
        message = (
            "Argo CD reads Applications in other namespaces, so Ballast will need to list them "
            "cluster-wide. Set the chart's value rbac.applicationsInAnyNamespace."
        )
        yield Problem(Cause.FORBIDDEN, Ref("Scope", "cluster-wide"), message, advice=True)


def _joined(*sources: Sequence[Problem]) -> list[Problem]:
    """A later source adds only what the earlier ones have not told of."""
    problems: list[Problem] = []
    for source in sources:
        told = {(each.reason, each.about) for each in problems}
        problems += (each for each in source if (each.reason, each.about) not in told)
    return problems


def _causes_first(problems: Sequence[Problem]) -> list[Problem]:
    """A wrong count orphans clusters, and no pod claims an orphan."""
    orphans = {each.about for each in problems if each.reason is Cause.NO_OWNER}
    own = (p for p in problems if not (p.reason is Cause.UNCLAIMED and p.about in orphans))
    return sorted(own, key=lambda each: each.reason is not Cause.REPLICA_MISMATCH)


def _severity(problem: Problem, halt: Problem | None, exam: Examination) -> Severity:
    undone = undone_with(problem, exam) if problem.reason is Cause.WILL_BE_UNDONE else None
    # An operator that writes waits for the real fight. The verdict need not.
    if problem.advice and not (undone and undone[0].certain):
        return Severity.NOTE
    return Severity.WARNING if problem.reason in CONTAINED and problem != halt else Severity.ERROR


def _seen(snapshot: Snapshot, around: Surroundings) -> Iterator[tuple[str, str]]:
    if controller := snapshot.controller:
        workload = controller.workload
        version = dotted(workload.container.version or ()) or "of an unknown version"
        yield "Argo CD", f"{version}, {workload.ref}, {counted(workload.replicas, 'replica')}"
    if not around.blind:
        apps = counted(sum(each.tally.apps for each in snapshot.clusters), "Application")
        yield "Fleet", f"{counted(len(snapshot.clusters), 'cluster')}, {apps}"
    if policy := snapshot.policy:
        leader = f", led by {around.leader}" if around.leader else ""
        yield "Ballast", f"{policy.ref} in {policy.spec.mode} mode{leader}"
    elif around.live and not around.blind:
        yield "Ballast", "not installed"
    if snapshot.admission:
        yield "Admission", "holds each cluster's shard"
    elif around.admission_api:
        yield "Admission", f"available ({around.admission_api}), and not in use"
    elif around.admission_api is not None:
        yield "Admission", "not available: this API server has no MutatingAdmissionPolicy"


def _not_checked(snapshot: Snapshot, around: Surroundings, report: Report) -> Iterator[str]:
    if around.blind:
        yield "the fleet, since part of it cannot be read"
        return
    if not report.shards:
        yield "owners and memory, until the first error is mended"
    elif not snapshot.scrapes:
        yield "which clusters the pods say they run, and their real memory"
    if snapshot.controller and not snapshot.controller.pods:
        yield "the pods' health, since no Pod was found"
    if not around.live:
        yield "rights, the CRD and admission, which a file does not show"
    elif snapshot.policy and snapshot.policy.spec.writes:
        yield "the operator's rights to write, until a write is refused"


def diagnose(snapshot: Snapshot, around: Surroundings, shell: Shell, now: float) -> Diagnosis:
    snapshot = replace(snapshot, simultaneous=True)
    # Before an install, the fleet is judged as it would be by an operator that only observes.
    stand_in = Policy(Ref("Namespace", snapshot.namespace), 0, now, PolicySpec(mode=Mode.OBSERVE))
    installed = replace(snapshot, policy=snapshot.policy or stand_in)
    # The survey sees past what halts the operator, so that one run shows all that is to be mended.
    replicas = snapshot.controller.workload.replicas if snapshot.controller else 0
    seen = survey(installed, now, max(1, replicas))
    report = halted(installed, seen.halt) if seen.halt else act(seen.assessment).report
    clusters = list(seen.assessment.clusters)
    secrets = {secret.name: (each, secret) for each in clusters for secret in each.cluster.secrets}
    exam = Examination(snapshot, around, shell, clusters, report, secrets)

    halt = seen.halt
    found = _joined(report.problems, seen.problems if halt else (), [*_needed_rights(snapshot)])
    findings = [
        Diagnosed(
            _severity(each, halt, exam),
            each.reason,
            each.about,
            each.message,
            tuple(evidence(each, exam)),
            fix(each, exam),
        )
        for each in _causes_first(_joined([] if around.blind else found, around.problems))
    ]
    findings.sort(key=lambda each: list(Severity).index(each.severity))
    return Diagnosis(
        api_version=API_VERSION,
        kind="Diagnosis",
        namespace=snapshot.namespace,
        ok=all(each.severity is not Severity.ERROR for each in findings),
        seen=dict(_seen(snapshot, around)),
        findings=tuple(findings),
        not_checked=tuple(_not_checked(snapshot, around, report)),
    )
