"""`ballast doctor`: what would keep Ballast from working, whether or not it is installed.

Doctor has almost no checks of its own. It runs the operator's decision on a snapshot, writes
nothing, and takes the problems from the report. To those it adds the problems that only a live
cluster shows. Each then gets a severity here, its facts from evidence.py, and its commands from
fixes.py.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from ballast.decide.action import act
from ballast.decide.other_writers import Undoer
from ballast.decide.report import halted
from ballast.model.messages import counted, dotted
from ballast.model.names import API_VERSION
from ballast.model.objects import Ref
from ballast.model.problems import Cause, DiagnosedProblem, Diagnosis, Problem, Severity
from ballast.model.report import Report
from ballast.model.snapshot import Snapshot
from ballast.whatif.evidence import Examination, LiveFacts, Shell, evidence, undone_with
from ballast.whatif.fixes import fix
from ballast.whatif.survey import as_if_installed, survey

# Ballast goes on with the rest of the fleet in spite of these faults. Any other is an error.
_WARNINGS = (
    Cause.FALSE_PIN,
    Cause.HANDOVER_OVERDUE,
    Cause.INCOMPLETE_FILE,
    Cause.INVALID_NODE_LABEL,
    Cause.INVALID_SECRET,
    Cause.INVALID_SETTING,
    Cause.MEMORY_LEAK,
    Cause.MOVED_DURING_SYNC,
    Cause.NODE_MEMORY,
    Cause.NO_SUCH_SHARD,
    Cause.NUDGE_REFUSED,
    Cause.OVERRIDE_IGNORED,
    Cause.QUARANTINED,
    Cause.RELEASE_WITHHELD,
    Cause.SHARD_CRASHED,
    Cause.SHARD_STOPPED,
    Cause.SHARD_UNREADY,
    Cause.STALE_ERROR,
    Cause.STALLED,
    Cause.UNKNOWN_SETTING,
    Cause.UNREADABLE_OBJECT,
    Cause.UNUSED_SETTINGS,
    Cause.WRONG_OWNER,
)


def diagnose(snapshot: Snapshot, live: LiveFacts, shell: Shell, now: float) -> Diagnosis:
    """Return every finding, the errors first, with what was seen and what could not be checked."""
    snapshot = replace(snapshot, simultaneous=True)
    shards = max(1, snapshot.controller.workload.replicas if snapshot.controller else 0)
    installed = as_if_installed(snapshot)
    found = survey(installed, now, shards)
    if found.halt:
        report = halted(installed, found.halt)
        # A survey sees past the halt, so that one run shows all that is to be mended. This one runs
        # without the stand-in policy. With it, a Secret's shard could be called invalid by a shard
        # count that is only assumed.
        problems = _joined(report.problems, survey(snapshot, now, shards).problems)
    else:
        report = act(found.assessment).report
        # A file without Pods cannot show how far a rollout has come.
        has_pods = live.connected or snapshot.pods
        problems = [p for p in report.problems if has_pods or p.reason is not Cause.ROLLING_OUT]
    problems = [] if live.incomplete else _joined(problems, _needed_rights(snapshot))

    clusters = found.assessment.clusters
    secrets = {secret.name: (each, secret) for each in clusters for secret in each.cluster.secrets}
    stages = found.assessment.shards, clusters, found.assessment.memory
    exam = Examination(snapshot, live, shell, *stages, report, secrets)
    findings = [
        DiagnosedProblem(
            _severity(each, found.halt, exam),
            each.reason,
            each.about,
            each.message,
            tuple(evidence(each, exam)),
            fix(each, exam),
        )
        for each in _causes_first(_joined(problems, live.problems))
        if not _is_ruled_out(each, exam)
    ]
    findings.sort(key=lambda each: list(Severity).index(each.severity))
    return Diagnosis(
        api_version=API_VERSION,
        kind="Diagnosis",
        namespace=snapshot.namespace,
        ok=all(each.severity is not Severity.ERROR for each in findings),
        seen=dict(_seen(snapshot, live)),
        findings=tuple(findings),
        not_checked=tuple(_not_checked(snapshot, live, report)),
    )


def _is_ruled_out(problem: Problem, exam: Examination) -> bool:
    """Return whether the ExternalSecrets disprove what their Secrets alone give cause to fear."""
    undoer, secrets = undone_with(problem, exam)
    return undoer is Undoer.ORPHANING and all(each.name in exam.live.merged for each in secrets)


def _needed_rights(snapshot: Snapshot) -> Iterator[Problem]:
    """Yield advice before an install, if the chart's default rights will not be enough."""
    if snapshot.policy is None and set(snapshot.argo.app_namespaces) - {snapshot.namespace}:
        message = (
            "Argo CD reads Applications in other namespaces, so Ballast will need to list them "
            "cluster-wide. Set the chart's value rbac.applicationsInAnyNamespace."
        )
        yield Problem(Cause.FORBIDDEN, Ref("Scope", "cluster-wide"), message, advice=True)


def _joined(first: Sequence[Problem], second: Iterable[Problem]) -> list[Problem]:
    """Return the first problems, and those of the second with a new reason or object."""
    told = {(each.reason, each.about) for each in first}
    return [*first, *(each for each in second if (each.reason, each.about) not in told)]


def _causes_first(problems: Sequence[Problem]) -> list[Problem]:
    """Return the problems with a wrong shard count first, since it can leave clusters ownerless.

    No pod claims a cluster that has no owner, so it is not called Unclaimed as well.
    """
    orphans = {each.about for each in problems if each.reason is Cause.NO_OWNER}
    kept = (p for p in problems if not (p.reason is Cause.UNCLAIMED and p.about in orphans))
    return sorted(kept, key=lambda each: each.reason is not Cause.REPLICA_MISMATCH)


def _severity(problem: Problem, halt: Problem | None, exam: Examination) -> Severity:
    """Return how much a problem matters. Whatever halts the operator is an error."""
    undoer, _ = undone_with(problem, exam)
    # To an operator that writes, a tool that will undo a shard is only advice until it has done so.
    # Doctor calls it a fault at once, if the tool is certain to.
    if problem.advice and not (undoer and undoer.certain):
        return Severity.NOTE
    return Severity.WARNING if problem.reason in _WARNINGS and problem != halt else Severity.ERROR


def _seen(snapshot: Snapshot, live: LiveFacts) -> Iterator[tuple[str, str]]:
    """Yield a topic and a line for each part of the install that could be seen."""
    if controller := snapshot.controller:
        workload = controller.workload
        version = dotted(workload.container.version or ()) or "of an unknown version"
        yield "Argo CD", f"{version}, {workload.ref}, {counted(workload.replicas, 'replica')}"
    if not live.incomplete:
        apps = counted(sum(each.tally.apps for each in snapshot.clusters), "Application")
        yield "Fleet", f"{counted(len(snapshot.clusters), 'cluster')}, {apps}"
    if policy := snapshot.policy:
        leader = f", led by {live.leader}" if live.leader else ""
        yield "Ballast", f"{policy.ref} in {policy.spec.mode} mode{leader}"
    elif live.connected and not live.incomplete:
        yield "Ballast", "not installed"
    if snapshot.admission:
        yield "Admission", "holds each cluster's shard"
    elif live.admission_api:
        yield "Admission", f"available ({live.admission_api}), and not in use"
    elif live.admission_api is not None:
        yield "Admission", "not available: this API server has no MutatingAdmissionPolicy"


def _not_checked(snapshot: Snapshot, live: LiveFacts, report: Report) -> Iterator[str]:
    """Yield each thing that doctor could not check, and why."""
    if live.incomplete:
        yield "the fleet, since part of it cannot be read"
        return
    if not report.shards:
        yield "owners and memory, until the first error is mended"
    elif not snapshot.scrapes:
        yield "which clusters the pods say they run, and their real memory"
    if snapshot.controller and not snapshot.controller.pods:
        yield "the pods' health, since no Pod was found"
    if not live.connected:
        yield "rights, the CRD and admission, which a file does not show"
    elif snapshot.policy and snapshot.policy.spec.writes:
        yield "the operator's rights to write, until a write is refused"
