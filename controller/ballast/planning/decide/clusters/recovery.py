"""Whether the last intended write landed. It counts once seen, whoever sent it."""

from msgspec import Struct

from ballast.model.cluster_record import Change, ClusterRecord, Intent
from ballast.model.decision import Landed
from ballast.model.findings import NOTHING, Findings, notice, wake_at
from ballast.model.snapshot import Cluster
from ballast.model.words import counted
from ballast.planning.decide.clusters.facts import ClusterFacts

# A request that has not landed by now never will.
INTENT_SECONDS = 600


class Recovered(Struct, frozen=True):
    record: ClusterRecord
    landed: Landed | None
    findings: Findings


def recover(facts: ClusterFacts, record: ClusterRecord, now: float) -> Recovered:
    cluster, intent = facts.cluster, record.intent
    if intent is None:
        return Recovered(record, None, NOTHING)
    hits = [secret.shard == intent.value for secret in cluster.secrets]
    if (hits and all(hits)) or facts.written_at == intent.at:
        landed = Landed(cluster.name, intent, cluster.tally.apps)
        return Recovered(
            record.landed(intent, now, cluster.tally), landed, _announce(cluster, intent)
        )
    if any(hits):
        return Recovered(record, None, NOTHING)
    refused = facts.refusal is not None and facts.refusal.definite
    if refused or now >= intent.at + INTENT_SECONDS:
        return Recovered(record.intending(None), None, NOTHING)
    return Recovered(record, None, wake_at(intent.at + INTENT_SECONDS))


def _announce(cluster: Cluster, intent: Intent) -> Findings:
    name, apps = cluster.name, counted(cluster.tally.apps, "Application")
    detail = f"; {intent.detail}" if intent.detail else ""
    if intent.moves:
        source = "no shard" if intent.source is None else f"shard {intent.source}"
        target = f"shard {intent.to}"
        if intent.guessed and intent.change is Change.RELEASE:
            target = "the shard that Argo CD chooses"
        elif intent.guessed:
            source = "an unknown shard"
        message = f"Moved {name} ({apps}) from {source} to {target}: {intent.reason}{detail}"
        if intent.during_sync:
            return notice("Moved", f"{message}; a sync was still running", warning=True)
        return notice("Moved", message)
    if intent.change is Change.RELEASE:
        return notice("Released", f"Removed the shard of {name}, which stays on shard {intent.to}")
    if intent.change is Change.PLACE:
        return notice("Placed", f"Placed {name} ({apps}) on shard {intent.to}{detail}")
    if intent.change is Change.RECORD:
        message = f"Recorded {name} on shard {intent.to}, where it already runs{detail}"
        return notice("Pinned", message) if detail else NOTHING
    if intent.change is Change.RESTORE:
        return notice("Restored", f"Restored shard {intent.to} on {name}{detail}")
    return notice("Aligned", f"Gave every Secret of {name} the same shard, {intent.to}{detail}")
