"""Whether anyone reconciles each cluster, by the age of its Applications' status."""

import math
from collections.abc import Mapping

from msgspec import Struct

from ballast.model.findings import Findings, cluster_problem, merged, wake_at, watch
from ballast.model.problems import Cause
from ballast.model.words import timestamp
from ballast.planning.decide.clusters.assess import Assessed, Clusters
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.shards.health import Shards

# A healthy handover can take two of Argo CD's periods.
STALL_PERIODS = 3


class Stalls(Struct, frozen=True):
    # True for a cluster that nobody reconciles, and None where that cannot be told.
    by_server: Mapping[str, bool | None]
    findings: Findings


def _explain_stall(assessed: Assessed, shards: Shards, now: float, patience: float) -> Findings:
    cluster, handover, shard = assessed.cluster, assessed.record.handover, assessed.applied
    reconciled_at, findings = cluster.tally.reconciled_at, watch(cluster.server)
    since = f"since {timestamp(reconciled_at)}" if reconciled_at else "yet"
    if shard is None:
        remedy = "Check its data.shard"
    elif not shards.each[shard].ready:
        remedy = f"Its shard, {shard}, is down: {shards.each[shard].detail}"
    elif handover and handover.at > reconciled_at and now < handover.at + patience:
        former = "no shard" if handover.source is None else f"shard {handover.source}"
        remedy = f"That began on {former}. Wait for shard {shard}, which has just got it"
        findings += wake_at(handover.at + patience)
    else:
        remedy = f"Check the pod of shard {shard}"
    message = f"{cluster.name} is stalled: none of its Applications has been reconciled {since}."
    return cluster_problem(Cause.STALLED, cluster, f"{message} {remedy}.") + findings


def patience_of(inputs: Inputs) -> float:
    """0 where Argo CD is not known to reconcile on a timer."""
    argo = inputs.snapshot.argo
    timed = argo.period_known and argo.reconcile_seconds > 0
    return STALL_PERIODS * argo.reconcile_seconds + argo.jitter_seconds if timed else 0


def _cannot_be_told(each: Assessed, timed: bool) -> bool | None:
    tally = each.cluster.tally
    return True if tally.apps and (not timed or tally.mute == tally.apps) else None


def _stalls_at(each: Assessed, patience: float) -> float | None:
    tally = each.cluster.tally
    if not tally.apps or _cannot_be_told(each, bool(patience)):
        return None
    last = (tally.compared_at and tally.reconciled_at) or max(tally.reconciled_at, tally.created_at)
    return last + patience if last else None


def find_stalls(inputs: Inputs, shards: Shards, clusters: Clusters) -> Stalls:
    now, patience, table = inputs.now, patience_of(inputs), clusters.table
    stalls_at = table.column(_stalls_at, patience)
    next_stall, stalled = min(stalls_at.values(), default=math.inf), dict[str, Assessed]()
    if now >= next_stall:
        stalled = table.among(server for server, at in stalls_at.items() if now >= at)
        next_stall = min((at for at in stalls_at.values() if now < at), default=math.inf)
    untold = dict.fromkeys(table.column(_cannot_be_told, bool(patience)))
    findings = [_explain_stall(each, shards, now, patience) for each in stalled.values()]
    return Stalls(untold | dict.fromkeys(stalled, True), merged([*findings, wake_at(next_stall)]))
