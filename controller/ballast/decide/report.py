"""Sums a decision up as its report, from which every output for people and programs is made."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import mmh3
from msgspec.structs import replace

from ballast.decide.admission import offer_shards
from ballast.decide.applications import ApplicationPlan
from ballast.decide.argocd import heard
from ballast.decide.assessment import Assessment
from ballast.decide.forecast import Forecasts
from ballast.decide.health import Shards, lately_crashed
from ballast.decide.inputs import Inputs
from ballast.decide.pacing import Paced
from ballast.decide.resize import ResizeStep
from ballast.decide.review import estimate_end
from ballast.decide.sizing import Sizing
from ballast.decide.targets import cooldown_ends
from ballast.model.balance import judge_balance
from ballast.model.decision import Findings
from ballast.model.messages import counted, some, timestamp
from ballast.model.objects import Container
from ballast.model.policy import Approval, Mode, PolicySpec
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
from ballast.model.signals import Activity
from ballast.model.snapshot import Sample, Snapshot
from ballast.model.status import PlanStatus, WindowStatus
from ballast.model.windows import open_until

# These mean that clusters go unreconciled, so they are listed first. The first problem in the
# list gives the Degraded condition its reason.
_GRAVEST = (
    Cause.FROZEN,
    Cause.MEMORY_BURST,
    Cause.OUT_OF_MEMORY,
    Cause.NODE_MEMORY,
    Cause.SHARD_DOWN,
    Cause.SHARD_CRASHED,
    Cause.SHARD_STOPPED,
    Cause.NO_ROOM,
    Cause.NO_OWNER,
    Cause.UNCLAIMED,
    Cause.TWO_OWNERS,
    Cause.OVER_CAPACITY,
)
_FIGURE = re.compile(r"\b[0-9][0-9,.]*")
# The reason of Balanced while every move waits for the same gate.
_GATES: dict[Wait | None, Balanced] = {
    Wait.APPROVAL: Balanced.AWAITING_APPROVAL,
    Wait.WINDOW: Balanced.AWAITING_WINDOW,
}


def build_report(
    assessment: Assessment,
    applications: ApplicationPlan,
    sizing: Sizing,
    resize: ResizeStep,
    paced: Paced,
    forecast: Forecasts,
    findings: Findings,
) -> Report:
    """Return the report of a decision, from the assessment and from what `act` made of it."""
    inputs = assessment.inputs
    spec, controller = inputs.spec, inputs.snapshot.controller
    clusters = tuple(_cluster_rows(assessment, applications, paced, findings))
    shards = tuple(_shard_rows(assessment, clusters, forecast))
    problems = _ranked(findings.problems)
    conditions = (
        _ready(spec, len(shards)),
        _balanced(assessment, clusters, shards),
        _degraded(problems),
    )
    labels = controller.workload.selector if controller else {}
    return Report(
        namespace=inputs.snapshot.namespace,
        conditions=(*conditions, resize.condition) if resize.condition else conditions,
        mode=spec.mode,
        generation=inputs.generation,
        workload=str(controller.workload.ref) if controller else "spec.shards",
        shards=shards,
        clusters=clusters,
        problems=problems,
        recommended_shards=sizing.recommended,
        max_load_percent=spec.max_load_percent,
        memory=forecast.fleet,
        recommendation_basis=sizing.basis,
        selector=",".join(f"{key}={value}" for key, value in sorted(labels.items())),
        provisional=assessment.lasting.provisional,
        plan=_plan(assessment, resize, clusters),
        window=_window(assessment) if spec.rebalance.windows else None,
        managed_kinds=tuple(sorted(inputs.snapshot.managed_kinds)),
        period_seconds=inputs.snapshot.argo.reconcile_seconds,
        container=controller.workload.container.name if controller else "",
        admission=offer_shards(assessment),
        vitals=tuple(_vitals(inputs, assessment.shards)),
    )


def halted(snapshot: Snapshot, halt: Problem) -> Report:
    """Return the report for when nothing may be written."""
    policy = snapshot.policy
    unplanned = condition(Balanced.NOT_READY, "Nothing is planned until Ballast is Ready.")
    return Report(
        namespace=snapshot.namespace,
        conditions=(not_ready(halt), unplanned, degraded(halt)),
        mode=policy.spec.mode if policy else Mode.APPLY,
        generation=policy.generation if policy else 0,
        problems=(halt, *snapshot.problems),
    )


# Rows


def _cluster_rows(
    assessment: Assessment, applications: ApplicationPlan, paced: Paced, findings: Findings
) -> Iterator[ClusterReport]:
    loads, memory, handovers = assessment.loads, assessment.memory, assessment.handovers
    targets, placement = assessment.targets, assessment.targets.placement
    remarks: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for server, message in findings.remarks:
        remarks[server] += (message,)
    waiting = dict(applications.waiting)
    for server, lack in targets.stranded.items():
        message = f"no pod has the memory for it: {lack:,} MiB are missing"
        waiting[server] = Waiting(Wait.ROOM, message)
    waiting |= paced.waiting
    unconfirmed = (
        {n for n, pod in memory.pods.each.items() if not pod.confirmed} if memory.pods else ()
    )
    unblended = dict[str, float]()
    for server, each in assessment.clusters.by_server.items():
        at_home = each.restriction is Restriction.PINNED and server in applications.parts
        yield ClusterReport(
            name=each.cluster.name,
            server=server,
            secrets=each.secret_names,
            signals=loads.signals[server],
            load=loads.by_server[server],
            applied=each.applied,
            target=placement.shards.get(server),
            load_parts=loads.parts.get(server, unblended),
            explicit=each.explicit,
            reason=targets.reasons.get(server),
            waiting=waiting.get(server),
            hold=Restriction.HOME if at_home else each.restriction,
            handover=handovers.advanced.get(server, each.record.handover),
            overdue=server in handovers.overdue,
            stalled=assessment.stalls.by_server.get(server, False),
            oversized=server in placement.giants,
            claimed_by=assessment.claims.claimed_by.get(server),
            settings=each.settings,
            problems=remarks.get(server, ()),
            guessed=each.owner.guessed,
            memory_mib=memory.sizes[server] if memory.pods else None,
            memory_measured=server in memory.measured and each.applied not in unconfirmed,
            parts=applications.parts.get(server, ()),
            kinds_unknown=each.cluster.tally.uncompared > 0,
        )


def _shard_rows(
    assessment: Assessment, clusters: Sequence[ClusterReport], forecast: Forecasts
) -> Iterator[ShardReport]:
    shards, placement = assessment.shards, assessment.targets.placement
    members: dict[int | None, list[ClusterReport]] = defaultdict(list)
    target_load: dict[int | None, int] = defaultdict(int)
    for cluster in clusters:
        if len(cluster.parts) < 2:
            members[cluster.applied].append(cluster)
            target_load[cluster.target] += cluster.load
            continue
        for part, row in zip(cluster.parts, cluster.by_member(), strict=True):
            members[part.shard].append(row)
            target_load[part.shard] += part.target_load
    drained = _drained(assessment, clusters)
    scrapes = heard(assessment.inputs.snapshot)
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
            memory=forecast.by_shard.get(number),
            activity=_in_sum(scrapes[number].activity, here) if number in scrapes else None,
            stopped=shard.record.stopped,
        )


def _in_sum(activity: Activity | None, rows: Sequence[ClusterReport]) -> Activity | None:
    """Return a pod's activity with the sums of its clusters' rows, so that the two always agree.

    A pod that runs a part of a shared cluster keeps its own figures, since no row has that part's.
    """
    if activity is None or any(row.parts for row in rows):
        return activity
    names = ("applications", "cached_objects", "reconcile_seconds", "reconciles", "events")
    sums = {name: round(sum(getattr(row.signals, name) or 0 for row in rows), 2) for name in names}
    # Some releases of Argo CD do not name a pod's clusters, and such a pod must not look idle.
    sums["reconciles"] = sums["reconciles"] or activity.signals.reconciles or 0
    return replace(activity, signals=replace(activity.signals, **sums))


def _drained(assessment: Assessment, clusters: Sequence[ClusterReport]) -> set[int]:
    """Return the draining shards that are known to have no work left, and to get none."""
    empty = {shard.number for shard in assessment.shards.each if shard.draining}
    for cluster in clusters if empty else ():
        if cluster.guessed and cluster.signals.applications:
            # Where this cluster runs is unknown, so it may be on any of them.
            return set()
        if len(cluster.parts) < 2:
            empty -= {cluster.applied, cluster.target}
            continue
        handing_over = any(part.unconfirmed for part in cluster.parts)
        # A shared cluster's new Applications start on its home, so that shard is always needed.
        empty -= {
            part.shard
            for part in cluster.parts
            if part.apps or handing_over or part.shard == cluster.applied
        }
    unconfirmed = assessment.handovers.unconfirmed.values()
    return {n for n in empty if not any(each.may_be_from((n,)) for each in unconfirmed)}


def _vitals(inputs: Inputs, shards: Shards) -> Iterator[Vitals]:
    scrapes = heard(inputs.snapshot)
    for shard in shards.each:
        if pod := shard.pod:
            sample = scrapes[shard.number].sample if shard.number in scrapes else Sample()
            # A Pod's status shows its last crash for ever, so only a recent one counts.
            looping = pod.crashes_often and lately_crashed(inputs, pod)
            yield Vitals(shard.number, pod.restarts, looping, sample.resident_mib, sample.queued)


# The plan and its windows


def _plan(
    assessment: Assessment, step: ResizeStep, clusters: Sequence[ClusterReport]
) -> PlanStatus | None:
    """Return the size of what is still to be done, and about when that will be over."""
    inputs, lasting, plan = assessment.inputs, assessment.lasting, step.plan
    resize = step.resize if step.resize and step.resize.draining else None
    shards = resize.to if resize else plan.shards if plan else 0
    moving = [each.signals.applications for each in clusters if each.pending]
    if not (moving or shards):
        return None
    # A resize that someone asked for waits for no gate, whatever plan stands beside it.
    gated = bool(plan and plan.shards) if shards else bool(plan or assessment.targets.gated)
    manual = inputs.spec.rebalance.approval is Approval.MANUAL
    ends_at = None
    if inputs.spec.writes and not (gated and manual and not (plan and plan.approved)):
        # Under a ceiling only the pods that come or go take time, and otherwise every pod does.
        staying = min(shards, assessment.topology.count) if inputs.spec.scaling.ceiling else 0
        pods = max(shards, assessment.topology.count) - staying if shards else 0
        start = inputs.now if shards else max(inputs.now, lasting.due_at)
        cooling = [c.server for c in clusters if c.waiting and c.waiting.reason is Wait.COOLDOWN]
        cool_at = [cooldown_ends(inputs, assessment.clusters.by_server[each]) for each in cooling]
        last_at = max(cool_at, default=start)
        by_budget = estimate_end(inputs, start, len(moving), pods, gated)
        by_cooldown = estimate_end(inputs, last_at, cool_at.count(last_at), pods, gated)
        ends_at = by_budget and by_cooldown and max(by_budget, by_cooldown)
    return PlanStatus(
        moves=len(moving),
        applications=sum(moving),
        provisional=lasting.provisional and not (plan or shards),
        id=plan.id if plan else (resize and resize.plan) or None,
        shards=shards or None,
        ends_at=timestamp(ends_at) if ends_at else None,
    )


def _window(assessment: Assessment) -> WindowStatus:
    review, windows = assessment.review, assessment.inputs.spec.rebalance.windows
    if review.changes_at == math.inf:
        return WindowStatus(review.is_open)
    if not review.is_open:
        return WindowStatus(False, timestamp(review.changes_at))
    _, opens_at = open_until(windows, review.changes_at)
    later = timestamp(opens_at) if opens_at < math.inf else None
    return WindowStatus(True, later, timestamp(review.changes_at))


# Conditions and problems


def _ready(spec: PolicySpec, count: int) -> Condition:
    shards = counted(count, "shard")
    if spec.mode is Mode.OBSERVE:
        return condition(Ready.OBSERVING, f"Observing {shards}; no Secret is written.")
    if spec.suspend:
        return condition(Ready.SUSPENDED, "Suspended: no Secret is written.")
    return condition(Ready.IN_FORCE, f"Assigning clusters to {shards}.")


def _balanced(
    assessment: Assessment, clusters: Sequence[ClusterReport], rows: Sequence[ShardReport]
) -> Condition:
    """Return the Balanced condition. If it is false, its reason is the first cause that applies."""
    shards, placement = assessment.shards, assessment.targets.placement
    if shards.frozen:
        return condition(Balanced.FROZEN, "Half or more of the shards look critical.")
    if pending := [cluster for cluster in clusters if cluster.pending]:
        if due_at := assessment.lasting.due_at:
            moves = counted(len(pending), "move")
            message = f"{moves} to go, if the imbalance lasts until {timestamp(due_at)}."
            return condition(Balanced.MOVES_PROVISIONAL, message)
        waits = Counter(cluster.waiting.reason for cluster in pending if cluster.waiting)
        detail = ", ".join(f"{number} on {wait}" for wait, number in sorted(waits.items()))
        waiting = f", waiting: {detail}" if waits else ""
        gate = next(iter(waits)) if list(waits.values()) == [len(pending)] else None
        return condition(
            _GATES.get(gate, Balanced.MOVES_PENDING),
            f"{counted(len(pending), 'move')} to go{waiting}.",
        )
    if awaited := [str(shard) for shard in assessment.targets.question.awaited]:
        message = f"Nothing is balanced while a pod is down or just killed: shard {some(awaited)}."
        return condition(Balanced.WAITING_FOR_SHARD, message)
    with_whole_clusters = {cluster.applied for cluster in clusters if len(cluster.parts) < 2}
    loads = ((row.shard, row.load, row.bound, row.memory) for row in rows)
    balance = judge_balance(loads, with_whole_clusters)
    if not (over := balance.over):
        if names := [c.name for c in clusters if c.unconfirmed]:
            message = f"Waiting for the new pod to work on {some(names)}."
            return condition(Balanced.MOVES_UNCONFIRMED, message)
        return condition(Balanced.WITHIN_BOUND, "Every shard is within its bound.")
    where = f"Over {balance}"
    if placement.stranded:
        left = some([each.name for each in clusters if each.server in placement.stranded])
        return condition(Balanced.IMMOVABLE_LOAD, f"{where}. No pod has the memory for {left}.")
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
    fixed = [cluster for cluster in there if cluster.hold]
    # A small part of their shards' load is not what keeps those over the bound.
    if fixed and 10 * sum(c.load for c in fixed) >= min(rows[c.applied or 0].load for c in fixed):
        held = [f"{cluster.name} ({cluster.hold})" for cluster in fixed]
        message = f"{where}, with load that Ballast may not move: {some(held)}."
        return condition(Balanced.IMMOVABLE_LOAD, message)
    if any(shards.each[number].slot.emptying for number in over):
        message = f"{where}, which is to be emptied, but no other shard can take its clusters."
        return condition(Balanced.WAITING_FOR_SHARD, message)
    limits = {row.shard: mib for row in rows if row.memory and (mib := row.memory.limit_mib)}
    most = max(limits.get(number, math.inf) for number in over)
    if small := [f"{n} ({mib:,} MiB)" for n, mib in limits.items() if mib < most]:
        message = (
            f"{where}, and no move would help. The pods of shard {some(small)} have a lower memory "
            "limit, and may lack the room. Give every pod the same limit."
        )
        return condition(Balanced.BOUND_OUT_OF_REACH, message)
    if why := balance.conflict:
        return condition(Balanced.BOUNDS_CONFLICT, f"{where}. {why}")
    if limits:
        where += ", within the pods' capacity"
    message = f"{where}, and no move is worth its cost. Raise spec.maxLoadPercent to accept that."
    return condition(Balanced.BOUND_OUT_OF_REACH, message)


def _degraded(problems: Sequence[Problem]) -> Condition:
    faults = [problem for problem in problems if not problem.advice]
    if not faults:
        return condition(Degraded.NO_PROBLEMS, "Nothing needs attention.")
    more = f" ({len(faults) - 1:,} more: see status.problems)" if len(faults) > 1 else ""
    return degraded(faults[0], more)


def _ranked(problems: Sequence[Problem]) -> tuple[Problem, ...]:
    """Return the problems with the gravest first.

    The kinds take turns, so that a short list of the first few shows every kind.
    """
    gravity = {reason: position for position, reason in enumerate(_GRAVEST)}
    seen = Counter[str]()

    def turn(problem: Problem) -> tuple[int, bool]:
        seen[problem.reason] += 1
        return seen[problem.reason], problem.advice

    by_gravity = sorted(problems, key=lambda each: gravity.get(each.reason, len(gravity)))
    return tuple(sorted(by_gravity, key=turn))


def advice_first_seen(inputs: Inputs, problems: Sequence[Problem]) -> dict[str, float]:
    """Return since when the advice of each reason has stood. New figures do not make it new.

    A key is the reason, a space and a digest of the words.
    """
    words: dict[str, set[str]] = defaultdict(set)
    for each in problems:
        if each.advice:
            words[each.reason].add(f"{each.about}{_FIGURE.sub('', each.message)}")
    keys = (f"{reason} {mmh3.hash(''.join(sorted(each)))}" for reason, each in words.items())
    return {key: inputs.previous.advised_at.get(key, inputs.now) for key in keys}
