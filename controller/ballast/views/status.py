"""A report as the ShardPolicy's status, which is a summary whose size has limits."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ballast.model.memory import MemoryForecast
from ballast.model.messages import counted, timestamp
from ballast.model.objects import Policy
from ballast.model.placement import Priority
from ballast.model.policy import Mode
from ballast.model.problems import Problem
from ballast.model.report import (
    Condition,
    Ready,
    Report,
    Restriction,
    ShardReport,
    degraded,
    not_ready,
)
from ballast.model.status import ConditionStatus, PartStatus, PolicyStatus, ShardStatus
from ballast.views.text import clipped, printable

_MAX_PROBLEMS = 20
_MAX_MESSAGE_LENGTH = 1000


def _message(text: str) -> str:
    return clipped(printable(text), _MAX_MESSAGE_LENGTH)


def _conditions(
    policy: Policy, conditions: Iterable[Condition], generation: int, now: float
) -> tuple[ConditionStatus, ...]:
    """Return the conditions, each with its old transition time if its status is unchanged."""
    since = {(c.type, c.status): c.last_transition_time for c in policy.status.conditions}
    return tuple(
        ConditionStatus(
            type=each.type,
            status=str(each.status),
            reason=each.reason,
            message=_message(each.message),
            last_transition_time=since.get((each.type, str(each.status))) or timestamp(now),
            observed_generation=generation,
        )
        for each in conditions
    )


def problem_lines(problems: Sequence[Problem]) -> tuple[str, ...]:
    """Return a line for each of the first problems, and one that counts the rest."""
    lines = [_message(str(each)) for each in problems[:_MAX_PROBLEMS]]
    if (more := len(problems) - _MAX_PROBLEMS) > 0:
        lines.append(f"{more:,} more: see `ballast status -o yaml`")
    return tuple(lines)


def _waiting_lines(report: Report) -> tuple[str, ...]:
    """Return a line for each reason that clusters wait for, with a count and one example."""
    waits = [cluster.waiting for cluster in report.clusters if cluster.waiting]
    example = {each.reason: each.message for each in waits}
    counts = Counter(each.reason for each in waits)
    return tuple(
        f"{reason}: {counted(number, 'cluster')} ({example[reason]})"
        for reason, number in sorted(counts.items())
    )


def _mode(policy: Policy) -> str | None:
    """Return Apply, Observe or Suspended, or None if the policy's spec has a defect."""
    spec = policy.spec
    if policy.defect:
        return None
    return Ready.SUSPENDED.value if spec.suspend and spec.mode is Mode.APPLY else spec.mode.value


def _shard_status(each: ShardReport) -> ShardStatus:
    return ShardStatus(
        shard=each.shard,
        health=each.health.value,
        weight=each.weight,
        load=each.load,
        bound=math.floor(each.bound),
        clusters=each.clusters,
        draining=each.draining,
        safe_to_remove=each.safe_to_remove,
        memory=each.memory,
    )


def policy_status(policy: Policy, report: Report, now: float) -> PolicyStatus:
    """Return the status of the policy in force. A report without shards gives no figures."""
    status = PolicyStatus(
        observed_generation=report.generation,
        conditions=_conditions(policy, report.conditions, report.generation, now),
        problems=problem_lines(report.problems),
        mode=_mode(policy),
    )
    if not report.shards:
        # The admission policy reads this field, and must go on working while Ballast cannot.
        return replace(status, admission=policy.status.admission)
    clusters = report.clusters
    return replace(
        status,
        workload=report.workload,
        shards=len(report.shards),
        recommended_shards=report.recommended_shards,
        clusters=len(clusters),
        applications=sum(each.signals.applications for each in clusters),
        peak_load_percent=round(100 * report.peak),
        pending_moves=sum(each.pending for each in clusters),
        plan=report.plan,
        window=report.window,
        unconfirmed_moves=sum(each.unconfirmed for each in clusters),
        hand_set_pins=sum(each.hold is Restriction.HAND_SET for each in clusters),
        stalled_clusters=sum(bool(each.stalled) for each in clusters),
        shard_loads=tuple(map(_shard_status, report.shards)),
        waiting=_waiting_lines(report),
        recommendation_basis=report.recommendation_basis,
        memory=report.memory or MemoryForecast(measured=False, priority=Priority.LOAD_ALONE),
        selector=report.selector or None,
        admission=report.admission,
        parts=tuple(
            PartStatus(each.name, part.shard, part.apps, part.target_apps)
            for each in clusters
            for part in each.parts
        ),
    )


def duplicate_status(policy: Policy, problem: Problem, now: float) -> PolicyStatus:
    """Return the status of a policy that is ignored, because another one is in force."""
    conditions = _conditions(
        policy, [not_ready(problem), degraded(problem)], policy.generation, now
    )
    return PolicyStatus(policy.generation, conditions, problems=(str(problem),), mode=_mode(policy))
