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

    `then` is the snapshot that it was made from. Of the clusters' writes only the doubtful ones are
    left out, so that constant change in one place starves no move elsewhere.
    """
    if _rules(then) != _rules(fresh):
        return None
    flipped = then.ready_shards ^ fresh.ready_shards
    overridden = {each.server for each in set(then.overrides) ^ set(fresh.overrides)}
    was_syncing = _syncing(then)
    began = _syncing(fresh) - was_syncing
    # If syncs were running at the snapshot, the resize has already chosen not to wait for them.
    if decision.scale and (flipped or overridden or (began and not was_syncing)):
        return None
    members = {shard for shards in then.splits.values() for shard in shards}
    if decision.application_moves and (flipped & members or overridden & then.splits.keys()):
        return None
    if not decision.writes or not (state := decision.state or then.state):
        return decision

    intents = {w.server: i for w in decision.writes if (i := state.clusters[w.server].intent)}
    doubtful = {
        server
        for server, intent in intents.items()
        if server in overridden
        or not flipped.isdisjoint((intent.source, intent.to))
        or (server in began and intent.paced and intent.reason is not Reason.SHARD_CRITICAL)
    }
    # A move may count on the room that another makes on its target, so it falls with that one.
    falling = set(doubtful)
    while falling:
        sources = {intents[server].source for server in falling}
        falling = {s for s, each in intents.items() if each.paced and each.to in sources} - doubtful
        doubtful |= falling

    records = dict(state.clusters)
    for server, intent in intents.items():
        # The budget counts on a write to land soon after its intent's time.
        kept = (
            _unanswered(decision, then, server) if server in doubtful else replace(intent, at=now)
        )
        records[server] = replace(records[server], intent=kept)
    return replace(
        decision,
        state=replace(state, clusters=records),
        writes=tuple(write for write in decision.writes if write.server not in doubtful),
        # What is left out is decided again at once. A new sync alone would not wake the loop.
        wake_at=now if doubtful else decision.wake_at,
    )


def _rules(snapshot: Snapshot) -> object:
    """Return what says whether Ballast may write, and how many shards there are."""
    spec = snapshot.policy and snapshot.policy.spec
    workload = snapshot.controller and snapshot.controller.workload
    return spec, workload, snapshot.halt


def _syncing(snapshot: Snapshot) -> set[str]:
    return {cluster.server for cluster in snapshot.clusters if cluster.tally.busy}


def _unanswered(decision: Decision, then: Snapshot, server: str) -> Intent | None:
    """Return the intent of an earlier write to the cluster that may still land."""
    record = then.state.clusters.get(server) if then.state else None
    if record is None or any(each.intent == record.intent for each in decision.landed):
        return None
    return record.intent
