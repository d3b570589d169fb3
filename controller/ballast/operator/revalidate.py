"""Checks a decision against what has happened since its snapshot was taken.

A patch names the version of its object, so the API server refuses one whose object has changed.
But a write also rests on other objects: the policy, the pods, the overrides and the Applications.
"""

from msgspec.structs import replace

from ballast.model.decision import Decision
from ballast.model.placement import Reason
from ballast.model.snapshot import Snapshot
from ballast.model.state import Intent


def revalidate(decision: Decision, then: Snapshot, fresh: Snapshot, now: float) -> Decision | None:
    """Return the decision without the writes that a change bears on, or None if all of it is void.

    `then` is the snapshot that it was made from. Only some writes are left out, so that constant
    change in one place starves no move elsewhere.
    """
    if _rules(then) != _rules(fresh):
        return None
    flipped = _ready_shards(then) ^ _ready_shards(fresh)
    overridden = {each.server for each in set(then.overrides) ^ set(fresh.overrides)}
    was_syncing = _syncing(then)
    began = _syncing(fresh) - was_syncing
    # A resize that was decided while syncs ran does not wait for syncs, or has waited long enough.
    if decision.scale and (flipped or overridden or (began and not was_syncing)):
        return None

    def stands(server: str, intent: Intent) -> bool:
        waits_for_syncs = intent.paced and intent.reason is not Reason.SHARD_CRITICAL
        return not (
            server in overridden
            or not flipped.isdisjoint((intent.source, intent.to))
            or (waits_for_syncs and server in began)
        )

    if decision.writes and (state := decision.state or then.state):
        records = dict(state.clusters)
        writes = []
        for write in decision.writes:
            record = records[write.server]
            if record.intent and stands(write.server, record.intent):
                writes.append(write)
                # The budget counts on a write to land soon after its intent's time.
                intent: Intent | None = replace(record.intent, at=now)
            else:
                intent = _unanswered_intent(decision, then, write.server)
            records[write.server] = replace(record, intent=intent)
        decision = replace(decision, state=replace(state, clusters=records), writes=tuple(writes))
    if flipped & _receivers(decision, then) or overridden & then.splits.keys():
        decision = replace(decision, application_moves=())
    # If all is left out, the next decision must still follow at once. The change may not wake it.
    return decision if decision.acts else replace(decision, wake_at=0)


def _rules(snapshot: Snapshot) -> object:
    """Return what says whether Ballast may write, and how many shards there are."""
    spec = snapshot.policy and snapshot.policy.spec
    workload = snapshot.controller and snapshot.controller.workload
    return spec, workload, snapshot.halt


def _ready_shards(snapshot: Snapshot) -> set[int]:
    return {each.shard for each in snapshot.pods if each.pod.ready and each.shard is not None}


def _syncing(snapshot: Snapshot) -> set[str]:
    return {cluster.server for cluster in snapshot.clusters if cluster.tally.busy}


def _unanswered_intent(decision: Decision, then: Snapshot, server: str) -> Intent | None:
    """Return the intent of an earlier write to the cluster that may still land."""
    record = then.state.clusters.get(server) if then.state else None
    if record is None or any(each.intent == record.intent for each in decision.landed):
        return None
    return record.intent


def _receivers(decision: Decision, then: Snapshot) -> set[int]:
    """Return the shards that the decision may give Applications of a shared cluster to."""
    moves = decision.application_moves
    named = {int(move.after) for move in moves if move.after}
    if all(move.after for move in moves):
        return named
    # A move that names no shard goes to its cluster's home, which is the first member.
    return named | {members[0] for members in then.splits.values()}
