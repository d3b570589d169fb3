"""The one decision: from a snapshot and the time to a new state, some writes and a report.

Each stage takes the frozen results of earlier ones. docs/internals/architecture.md has the table.
"""

import functools

from ballast.decide.act import next_state
from ballast.decide.admission import offer_shards
from ballast.decide.applications import plan_applications
from ballast.decide.calibration import Calibration, Evidence
from ballast.decide.clusters import Assessments, assess_clusters
from ballast.decide.forecast import Losses, forecast_memory
from ballast.decide.handover import follow_handovers
from ballast.decide.health import assess_shards
from ballast.decide.inputs import Halt, Inputs, inputs_of
from ballast.decide.load import weigh_clusters
from ballast.decide.memory import size_memory
from ballast.decide.pacing import pace, unpaced
from ballast.decide.report import build_report, halted
from ballast.decide.resize import advance_resize
from ballast.decide.sharing import find_splits
from ballast.decide.sizing import recommend_shards
from ballast.decide.targets import plan
from ballast.decide.topology import read_topology
from ballast.decide.watchdog import check_claims, find_stalls
from ballast.model.decision import Choice, Decision, Findings, merged
from ballast.model.memo import Memo
from ballast.model.objects import Ref
from ballast.model.problems import Cause, Problem
from ballast.model.report import Report
from ballast.model.snapshot import Snapshot

__all__ = ["MAX_CLUSTERS", "Cache", "choose", "decide"]

# The state and the report must each fit in one ConfigMap.
MAX_CLUSTERS = 10_000


class Cache:
    """One decision at a time may use it."""

    def __init__(self) -> None:
        self.assessments = Assessments()
        self.lessons = Memo[Evidence, Calibration]()
        self.losses = Losses()


def decide(snapshot: Snapshot, now: float, cache: Cache | None = None) -> Decision:
    """A `cache` that is passed from one decision to the next saves time, and changes nothing."""
    return choose(snapshot, now, cache or Cache()).reported()


def choose(snapshot: Snapshot, now: float, cache: Cache) -> Choice:
    """Its report uses the cache too, so ask for that before the next choice or not at all."""
    if snapshot.halt:
        return _standstill(snapshot, snapshot.halt)
    try:
        _check_size_and_policy(snapshot)
        return _stages(inputs_of(snapshot, now), cache)
    except Halt as halt:
        return _standstill(snapshot, halt.problem)


def _standstill(snapshot: Snapshot, halt: Problem) -> Choice:
    return Choice(lambda: halted(snapshot, halt))


def _check_size_and_policy(snapshot: Snapshot) -> None:
    namespace = Ref("Namespace", snapshot.namespace)
    if snapshot.policy is None:
        message = (
            "it has no ShardPolicy, so nothing is assigned. Create one; its spec may be empty."
        )
        raise Halt(Cause.NO_POLICY, namespace, message)
    if len(snapshot.clusters) > MAX_CLUSTERS:
        message = f"it has more than {MAX_CLUSTERS:,} clusters, Ballast's limit. Divide the fleet."
        raise Halt(Cause.TOO_MANY_CLUSTERS, namespace, message)


def _stages(inputs: Inputs, cache: Cache) -> Choice:
    topology = read_topology(inputs)
    shards = assess_shards(inputs, topology)
    clusters = assess_clusters(inputs, topology, shards, cache.assessments)
    splits = find_splits(inputs, shards, clusters)
    loads = weigh_clusters(inputs, clusters)
    memory = size_memory(inputs, shards, clusters, splits, cache.lessons)
    handovers = follow_handovers(inputs, clusters)
    stalls = find_stalls(inputs, shards, clusters)
    claims = check_claims(inputs, shards, clusters)
    targets = plan(inputs, shards, clusters, loads, memory, splits)
    application_plan = plan_applications(inputs, topology, shards, loads, splits, targets)
    sizing = recommend_shards(inputs, topology, shards, loads, memory, splits)
    resize = advance_resize(
        inputs, topology, shards, clusters, handovers, targets, application_plan, sizing
    )
    if resize.plan_is_stale or resize.scale:
        paced = unpaced(inputs, clusters)
    else:
        paced = pace(inputs, topology, shards, clusters, loads, memory, targets, application_plan)

    stages = (topology, shards, clusters, splits, loads, memory, handovers, stalls, claims)
    planned = (each.findings for each in (*stages, targets, application_plan))
    # The prospects' problems are listed between those of the plan and those of acting on it.
    of_plan = merged([Findings(inputs.snapshot.problems), *planned])
    of_acting = resize.findings + paced.findings
    findings = of_plan + of_acting
    state = next_state(
        inputs,
        topology,
        shards,
        clusters,
        memory,
        handovers,
        claims,
        targets,
        application_plan,
        resize,
        paced,
    )

    @functools.cache
    def report() -> Report:
        prospects = forecast_memory(inputs, shards, clusters, memory, targets, cache.losses)
        return build_report(
            inputs,
            shards,
            clusters,
            loads,
            memory,
            handovers,
            stalls,
            claims,
            targets,
            application_plan,
            prospects,
            sizing,
            resize,
            paced,
            offer_shards(inputs, topology, shards, clusters, memory, targets),
            of_plan + prospects.findings + of_acting,
        )

    return Choice(
        report=report,
        state=state if state != inputs.snapshot.state else None,
        writes=paced.writes,
        nudges=handovers.nudges,
        scale=resize.scale,
        notices=findings.notices,
        landed=clusters.landed,
        handover_seconds=handovers.seconds,
        wake_at=inputs.now if resize.plan_is_stale or paced.batch_is_full else findings.wake_at,
        watched=frozenset(findings.watched),
        asks_pods=clusters.asks_pods,
        application_moves=application_plan.application_moves,
    )
