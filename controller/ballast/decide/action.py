"""The second half of a decision: what to write now, what to remember, and what to report."""

from collections.abc import Mapping

from msgspec.structs import replace

from ballast.decide.applications import ApplicationPlan, after_sidecar_restarts, plan_applications
from ballast.decide.assessment import Assessment
from ballast.decide.clusters import departed_records
from ballast.decide.forecast import forecast_memory
from ballast.decide.history import unrecorded_entries
from ballast.decide.pacing import Paced, pace, unpaced
from ballast.decide.report import advice_first_seen, build_report
from ballast.decide.resize import ResizeStep, advance_resize
from ballast.decide.sizing import asked_by, chosen_count, recommend_shards
from ballast.decide.targets import layout_of, targets_to_store
from ballast.model.decision import Decision, merged
from ballast.model.state import ClusterRecord, State


def act(assessment: Assessment) -> Decision:
    """Return the steps towards the assessment's targets that may be taken now, and the report."""
    inputs = assessment.inputs
    applications = plan_applications(assessment)
    sizing = recommend_shards(assessment)
    resize = advance_resize(assessment, applications, sizing)
    # A step of a resize changes the shards that the targets were made for, so no cluster moves.
    outdated = resize.plan_is_stale or resize.scale
    paced = unpaced(assessment) if outdated else pace(assessment, applications)
    forecast = forecast_memory(assessment)

    findings = merged(each.findings for each in (assessment, applications, forecast, resize, paced))
    report = build_report(assessment, applications, sizing, resize, paced, forecast, findings)
    advised_at = advice_first_seen(inputs, report.problems)
    state = replace(_next_state(assessment, applications, resize, paced), advised_at=advised_at)
    return Decision(
        report=replace(
            report, advised_at={k.partition(" ")[0]: at for k, at in advised_at.items()}
        ),
        state=state if state != inputs.snapshot.state else None,
        writes=paced.writes,
        application_moves=applications.application_moves,
        scale=resize.scale,
        nudges=(*assessment.handovers.nudges, *after_sidecar_restarts(assessment)),
        notices=findings.notices,
        landed=assessment.clusters.landed,
        handover_seconds=tuple(assessment.handovers.confirmed.values()),
        wake_at=inputs.now if resize.plan_is_stale or paced.batch_is_full else findings.wake_at,
        watched=frozenset(findings.watched),
        asks_pods=assessment.clusters.asks_pods,
    )


def _next_records(assessment: Assessment, paced: Paced) -> dict[str, ClusterRecord]:
    """Return each cluster's record, by server, with what the later stages have added to it."""
    clusters = assessment.clusters
    balances = any(reason.only_balances for reason in assessment.targets.kinds)
    # A suspended policy stores no plan, so suspending it is a way to have one made afresh.
    tentative = assessment.lasting.provisional or assessment.inputs.spec.suspend
    settled = paced.moved or (balances and not tentative)
    changes: dict[str, Mapping[str, object]] = {
        "footprint": assessment.memory.footprints,
        "handover": assessment.handovers.advanced,
        "misclaimed_since": assessment.claims.misclaimed_since,
        "syncing_since": paced.syncing_since,
        "intent": paced.intents,
        "target": targets_to_store(clusters, assessment.targets, settled),
    }
    records = {server: each.record for server, each in clusters.by_server.items()}
    for name, by_server in changes.items():
        records |= {s: replace(records[s], **{name: value}) for s, value in by_server.items()}
    return records | departed_records(assessment.inputs, clusters.absent)


def _next_state(
    assessment: Assessment, applications: ApplicationPlan, resize: ResizeStep, paced: Paced
) -> State:
    """Return all that the next decision must remember."""
    inputs, topology, shards = assessment.inputs, assessment.topology, assessment.shards
    return State(
        clusters=_next_records(assessment, paced),
        shards={shard.number: shard.record for shard in shards.each},
        drains=shards.drains.by_command,
        moves=paced.landed_at,
        next_record_at=paced.next_record_at,
        count=topology.count,
        count_since=topology.count_since,
        departure_at=paced.departure_at,
        discovered=inputs.snapshot.controller is not None,
        pod_counts=topology.pod_counts,
        rollout=topology.rollout.progress,
        rollout_since=topology.rollout.since,
        layout=layout_of(assessment.targets.question),
        watched_since=assessment.lasting.watched_since,
        uneven_since=assessment.lasting.uneven_since,
        pending_resize=resize.pending,
        resize=resize.resize,
        ceiling=topology.ceiling,
        app_moves=applications.spent,
        asked_by=asked_by(inputs),
        desired=topology.desired,
        chosen=chosen_count(assessment),
        memory_costs=assessment.memory.costs,
        peaks=dict(assessment.memory.peaks),
        strays=dict(assessment.memory.strays),
        disproved=assessment.clusters.disproved,
        plan=resize.plan,
        withdrawn=resize.withdrawn,
        entries=unrecorded_entries(assessment, resize),
    )
