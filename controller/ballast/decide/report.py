"""Sums a decision up as its report."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ballast.decide.admission import offer_shards
from ballast.decide.applications import ApplicationPlan
from ballast.decide.argocd import heard
from ballast.decide.assessment import Assessment
from ballast.decide.clusters import Clusters
from ballast.decide.forecast import PodForecasts
from ballast.decide.handover import Handovers
from ballast.decide.health import Shards, lately_crashed
from ballast.decide.inputs import Inputs
from ballast.decide.load import Loads
from ballast.decide.memory import Memory
from ballast.decide.pacing import Paced
from ballast.decide.resize import ResizeStep
from ballast.decide.sizing import Sizing
from ballast.decide.targets import Targets
from ballast.decide.watchdog import Claims, Stalls
from ballast.model.balance import ShardLoad, judge_balance
from ballast.model.decision import Findings
from ballast.model.messages import counted, some
from ballast.model.objects import Container
from ballast.model.placement import Placement, Priority
from ballast.model.policy import Mode, PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.report import (
    Balanced,
    ClusterReport,
    Condition,
    Degraded,
    Ready,
    Report,
    Restriction,
    ShardReport,
    Vitals,
    Wait,
    Waiting,
    condition,
    degraded,
    not_ready,
)
from ballast.model.snapshot import Sample, Snapshot

# These mean that clusters go unreconciled, so they are listed first and name Degraded.
GRAVEST = (
    Cause.FROZEN,
    Cause.SHARD_DOWN,
    Cause.SHARD_CRASHED,
    Cause.NO_ROOM,
    Cause.NO_OWNER,
    Cause.UNCLAIMED,
    Cause.TWO_OWNERS,
    Cause.OVER_CAPACITY,
)


def balanced(
    clusters: Sequence[ClusterReport],
    rows: Sequence[ShardReport],
    shards: Shards,
    priority: Priority,
    placement: Placement,
) -> Condition:
    if shards.frozen:
        return condition(Balanced.FROZEN, "Half or more of the shards look critical.")
    if pending := [cluster for cluster in clusters if cluster.pending]:
        waits = Counter(cluster.waiting.reason for cluster in pending if cluster.waiting)
        detail = ", ".join(f"{number} on {wait}" for wait, number in sorted(waits.items()))
        waiting = f", waiting: {detail}" if waits else ""
        return condition(Balanced.MOVES_PENDING, f"{counted(len(pending), 'move')} to go{waiting}.")
    with_whole_clusters = {cluster.applied for cluster in clusters if len(cluster.parts) < 2}
    balance = judge_balance(
        ShardLoad(
            row.shard,
            row.load,
            row.bound,
            row.memory.mib if row.memory else 0,
            row.memory.bound_mib if row.memory else None,
            row.shard in with_whole_clusters,
        )
        for row in rows
    )
    if not (over := balance.over):
        return condition(Balanced.WITHIN_BOUND, "Every shard is within its bound.")
    where = f"Over {balance}"
    if placement.stranded:
        names = some([each.name for each in clusters if each.server in placement.stranded])
        return condition(Balanced.IMMOVABLE_LOAD, f"{where}. No pod has the memory for {names}.")
    giants = placement.giants | (placement.memory.giants if placement.memory else set())
    there = [cluster for cluster in clusters if cluster.applied in over]
    if oversized := [cluster.name for cluster in there if cluster.server in giants]:
        message = (
            f"{where}. No shard's bound fits {some(oversized)}, so more shards cannot help. "
            "`ballast split` shows how to divide a cluster."
        )
        return condition(Balanced.OVERSIZED_CLUSTER, message)
    if unwell := [
        f"shard {s.number} ({s.detail})" for s in shards.each if s.slot.intake is not None
    ]:
        message = f"{where}. Moves wait for {some(unwell)}, which takes little until it is well."
        return condition(Balanced.WAITING_FOR_SHARD, message)
    if held := [f"{cluster.name} ({cluster.hold})" for cluster in there if cluster.hold]:
        message = f"{where}, with load that Ballast may not move: {some(held)}."
        return condition(Balanced.IMMOVABLE_LOAD, message)
    if any(shards.each[number].slot.emptying for number in over):
        message = f"{where}, which is to be emptied, but no other shard can take its clusters."
        return condition(Balanced.WAITING_FOR_SHARD, message)
    if why := balance.conflict(priority):
        return condition(Balanced.BOUNDS_CONFLICT, f"{where}. {why}")
    if any(row.memory and row.memory.limit_mib for row in rows):
        where += ", within the pods' capacity"
    message = f"{where}, and no move would help. Raise spec.maxLoadPercent to accept that."
    return condition(Balanced.BOUND_OUT_OF_REACH, message)


def halted(snapshot: Snapshot, halt: Problem) -> Report:
    """The report when nothing may be written."""
    policy = snapshot.policy
    unplanned = condition(Balanced.NOT_READY, "Nothing is planned until Ballast is Ready.")
    return Report(
        namespace=snapshot.namespace,
        conditions=(not_ready(halt), unplanned, degraded(halt)),
        mode=policy.spec.mode if policy else Mode.APPLY,
        generation=policy.generation if policy else 0,
        problems=(halt, *snapshot.problems),
    )


def _no_room(lack: int | None) -> Waiting | None:
    return (
        Waiting(Wait.ROOM, f"no pod has the memory for it: {lack:,} MiB are missing")
        if lack
        else None
    )


def _cluster_rows(
    clusters: Clusters,
    loads: Loads,
    memory: Memory,
    handovers: Handovers,
    stalls: Stalls,
    claims: Claims,
    targets: Targets,
    application_plan: ApplicationPlan,
    paced: Paced,
    findings: Findings,
) -> Iterator[ClusterReport]:
    remarks: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for server, message in findings.remarks:
        remarks[server] += (message,)
    others = {
        **application_plan.waiting,
        **{s: _no_room(lack) for s, lack in targets.stranded.items()},
    }
    placement, unblended = targets.placement, dict[str, float]()
    for server, each in clusters.by_server.items():
        at_home = each.restriction is Restriction.PINNED and server in application_plan.parts
        yield ClusterReport(
            each.cluster.name,
            server,
            each.secret_names,
            each.signals,
            loads.by_server[server],
            each.applied,
            placement.shards.get(server),
            loads.parts.get(server, unblended),
            each.explicit,
            targets.reasons.get(server),
            paced.waiting.get(server) or others.get(server),
            Restriction.HOME if at_home else each.restriction,
            handovers.advanced.get(server, each.record.handover),
            server in handovers.overdue,
            stalls.by_server.get(server, False),
            server in placement.giants,
            claims.claimed_by.get(server),
            each.settings,
            remarks.get(server, ()),
            each.owner.guessed,
            memory.sizes[server] if memory.pods else None,
            server in memory.measured and each.applied not in memory.silent,
            application_plan.parts.get(server, ()),
        )


def _shard_rows(
    shards: Shards,
    clusters: Sequence[ClusterReport],
    handovers: Handovers,
    placement: Placement,
    prospects: PodForecasts,
) -> Iterator[ShardReport]:
    members: dict[int | None, list[ClusterReport]] = defaultdict(list)
    target_load: dict[int | None, int] = defaultdict(int)
    shared = [cluster for cluster in clusters if len(cluster.parts) > 1]
    for cluster in clusters:
        if len(cluster.parts) < 2:
            members[cluster.applied].append(cluster)
            target_load[cluster.target] += cluster.load
    empty = {shard.number for shard in shards.each if shard.draining} - {*members, *target_load}
    for cluster in shared:
        handing_over = any(part.unconfirmed for part in cluster.parts)
        for part, row in zip(cluster.parts, cluster.by_member(), strict=True):
            members[part.shard].append(row)
            target_load[part.shard] += part.target_load
            # New Applications go home, so that shard is always needed.
            if part.apps or handing_over or part.shard == cluster.applied:
                empty.discard(part.shard)
    pending = handovers.unconfirmed.values()
    drained = {n for n in empty if not any(each.may_be_from((n,)) for each in pending)}
    if drained and any(cluster.guessed and cluster.signals.applications for cluster in clusters):
        # It may be on any of them.
        drained = set()
    highest_needed = max((s.number for s in shards.each if s.number not in drained), default=-1)
    for shard in shards.each:
        number, pod, here = shard.number, shard.pod, members[shard.number]
        yield ShardReport(
            shard=number,
            health=shard.record.health,
            weight=shard.weight,
            load=sum([cluster.load for cluster in here]),
            apps=sum([cluster.signals.applications for cluster in here]),
            clusters=len(here),
            fair_share=round(placement.fair_share[number], 2),
            bound=round(placement.bound[number], 2),
            target_load=target_load[number],
            detail=shard.detail,
            pod=pod.name if pod else "",
            addresses=pod.addresses if pod else (),
            port=pod.container.metrics_port if pod else Container().metrics_port,
            draining=shard.draining,
            drained=number in drained,
            safe_to_remove=number > highest_needed,
            memory=prospects.by_shard.get(number),
        )


def _vitals(inputs: Inputs, shards: Shards) -> Iterator[Vitals]:
    scrapes = heard(inputs.snapshot)
    for shard in shards.each:
        if pod := shard.pod:
            sample = scrapes[shard.number].sample if shard.number in scrapes else Sample()
            # A Pod shows its last crash for ever.
            looping = pod.looping and lately_crashed(inputs, pod)
            yield Vitals(shard.number, pod.restarts, looping, sample.resident_mib, sample.queued)


def _ready(spec: PolicySpec, count: int) -> Condition:
    shards = counted(count, "shard")
    if spec.mode is Mode.OBSERVE:
        return condition(Ready.OBSERVING, f"Observing {shards}; no Secret is written.")
    if spec.suspend:
        return condition(Ready.SUSPENDED, "Suspended: no Secret is written.")
    return condition(Ready.IN_FORCE, f"Assigning clusters to {shards}.")


def _degraded(problems: Sequence[Problem]) -> Condition:
    faults = [problem for problem in problems if not problem.advice]
    if not faults:
        return condition(Degraded.NO_PROBLEMS, "Nothing needs attention.")
    more = f" ({len(faults) - 1:,} more: see status.problems)" if len(faults) > 1 else ""
    return degraded(faults[0], more)


def _severity(problem: Problem) -> int:
    return GRAVEST.index(problem.reason) if problem.reason in GRAVEST else len(GRAVEST)


def _ranked(problems: Sequence[Problem]) -> tuple[Problem, ...]:
    """Problems of one kind take turns with the others, so that a short list shows every kind."""
    seen = Counter[str]()

    def rank(problem: Problem) -> tuple[int, bool]:
        seen[problem.reason] += 1
        return seen[problem.reason], problem.advice

    return tuple(sorted(sorted(problems, key=_severity), key=rank))


def build_report(
    assessment: Assessment,
    application_plan: ApplicationPlan,
    sizing: Sizing,
    resize: ResizeStep,
    paced: Paced,
    prospects: PodForecasts,
    findings: Findings,
) -> Report:
    inputs, shards, clusters = assessment.inputs, assessment.shards, assessment.clusters
    loads, memory, handovers = assessment.loads, assessment.memory, assessment.handovers
    stalls, claims, targets = assessment.stalls, assessment.claims, assessment.targets
    spec, controller = inputs.spec, inputs.snapshot.controller
    members = tuple(
        _cluster_rows(
            clusters,
            loads,
            memory,
            handovers,
            stalls,
            claims,
            targets,
            application_plan,
            paced,
            findings,
        )
    )
    rows = tuple(_shard_rows(shards, members, handovers, targets.placement, prospects))
    problems, labels = (
        _ranked(findings.problems),
        controller.workload.selector if controller else {},
    )
    conditions = (
        _ready(spec, len(rows)),
        balanced(members, rows, shards, memory.priority, targets.placement),
        _degraded(problems),
    )
    return Report(
        namespace=inputs.snapshot.namespace,
        conditions=(*conditions, resize.condition) if resize.condition else conditions,
        mode=spec.mode,
        generation=inputs.generation,
        workload=str(controller.workload.ref) if controller else "spec.shards",
        shards=rows,
        clusters=members,
        problems=problems,
        recommended_shards=resize.recommended,
        max_load_percent=spec.max_load_percent,
        memory=prospects.outlook,
        recommendation_basis=sizing.basis,
        selector=",".join(f"{key}={value}" for key, value in sorted(labels.items())),
        admission=offer_shards(assessment),
        vitals=tuple(_vitals(inputs, shards)),
    )
