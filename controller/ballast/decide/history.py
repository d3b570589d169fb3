"""Writes down what a decision is the first to see, as entries for the history.

Each entry follows from a difference between the stored state and the next one, and is saved with
that. So whichever replica sees the difference, it is told exactly once.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from ballast.decide.assessment import Assessment
from ballast.decide.inputs import Inputs
from ballast.decide.resize import ResizeStep
from ballast.model.decision import Landed
from ballast.model.history import MAX_ENTRIES, Entry, Happened
from ballast.model.placement import Reason
from ballast.model.policy import Approval
from ballast.model.state import Change, Health, PlanRecord, ShardRecord, Withdrawal


def unrecorded_entries(assessment: Assessment, step: ResizeStep) -> tuple[Entry, ...]:
    """Return the entries to save: this decision's, after any that the history has yet to get."""
    inputs = assessment.inputs
    stored, recorded = inputs.previous.entries, inputs.snapshot.history_serial
    news = [
        *_of_shards(assessment),
        *_of_plans(assessment.inputs, step.plan, step.withdrawn),
        *_of_clusters(assessment),
    ]
    if not news:
        # Recorded entries are dropped only beside new ones, so that a quiet fleet saves no state.
        return stored
    last = max(recorded, stored[-1].serial if stored else 0)
    numbered = (replace(each, serial=last + n) for n, each in enumerate(news, start=1))
    return (*(each for each in stored if each.serial > recorded), *numbered)[-MAX_ENTRIES:]


def _of_clusters(assessment: Assessment) -> Iterator[Entry]:
    for landed in assessment.clusters.landed:
        intent = landed.intent
        if intent.hands_over and intent.change is not Change.ALIGN:
            yield _of_write(assessment, landed)
    for server in assessment.handovers.confirmed:
        yield Entry(assessment.inputs.now, Happened.CONFIRMED, server=server)


def _of_write(assessment: Assessment, landed: Landed) -> Entry:
    """Return the entry of a change of owner. A cluster is unwatched from when its pod failed."""
    intent = landed.intent
    kind = {Change.PLACE: Happened.PLACED, Change.RESTORE: Happened.RESTORED}.get(intent.change)
    failed_over = intent.reason is Reason.SHARD_CRITICAL
    # Nothing tells since when a cluster has had no pod, or when one with no witness is taken over.
    handover = assessment.clusters.by_server[landed.server].record.handover
    unknown = intent.reason in (Reason.SHARD_GONE, Reason.NO_OWNER) or (
        handover and handover.confirmed
    )
    return Entry(
        at=intent.at,
        kind=kind or (Happened.FAILED_OVER if failed_over else Happened.MOVED),
        cluster=landed.name,
        server=landed.server,
        applications=landed.apps,
        source=None if intent.guessed or intent.change is Change.PLACE else intent.source,
        to=intent.to,
        reason=intent.reason if intent.reason and kind is not Happened.RESTORED else "",
        plan=intent.plan,
        unwatched_from=None if unknown else intent.unready_since or intent.at,
    )


def _of_shards(assessment: Assessment) -> Iterator[Entry]:
    now, previous = assessment.inputs.now, assessment.inputs.previous
    for shard in assessment.shards.each:
        before, record = previous.shards.get(shard.number, ShardRecord()), shard.record
        if (killed_at := record.noted_kill_at) > before.noted_kill_at:
            why = "OutOfMemory" if shard.pod and shard.pod.crashed_at == killed_at else "Evicted"
            yield Entry(killed_at, Happened.KILLED, source=shard.number, reason=why)
        if record.health is Health.CRITICAL and before.health is not Health.CRITICAL:
            yield Entry(now, Happened.SHARD_DOWN, source=shard.number, reason=shard.detail)
        elif before.health is Health.CRITICAL and record.health is not Health.CRITICAL:
            yield Entry(now, Happened.SHARD_BACK, source=shard.number)
    if (count := assessment.topology.desired) != previous.desired and previous.desired:
        entry = Entry(now, Happened.RESIZED, source=previous.desired, to=count)
        if (ours := previous.resize) and ours.draining and ours.to == count:
            why = "Asked" if assessment.inputs.spec.scaling.shards else "Recommended"
            yield replace(entry, reason=why, plan=ours.plan)
        else:
            yield replace(entry, reason="SetByOthers")


def _of_plans(
    inputs: Inputs, plan: PlanRecord | None, withdrawn: Withdrawal | None
) -> Iterator[Entry]:
    before = inputs.previous.plan
    if withdrawn and withdrawn != inputs.previous.withdrawn:
        yield Entry(inputs.now, Happened.WITHDRAWN, reason=withdrawn.cause, plan=withdrawn.id)
    was_approved = bool(plan and before and before.id == plan.id and before.approved)
    if plan and plan.approved != was_approved and inputs.spec.rebalance.approval is Approval.MANUAL:
        kind = Happened.APPROVED if plan.approved else Happened.REVOKED
        yield Entry(inputs.now, kind, plan=plan.id)
