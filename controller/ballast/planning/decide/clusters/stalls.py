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


def find_stalls(inputs: Inputs, shards: Shards, clusters: Clusters) -> Stalls:
    now, patience, next_stall = inputs.now, patience_of(inputs), math.inf
    stalled: dict[str, bool | None] = {}
    findings = []
    for server, each in clusters.by_server.items():
        tally = each.cluster.tally
        if not tally.apps:
            continue
        if not patience or tally.mute == tally.apps:
            stalled[server] = None
        elif last := (tally.compared_at and tally.reconciled_at) or max(
            tally.reconciled_at, tally.created_at
        ):
            if now >= (stalls_at := last + patience):
                stalled[server] = True
                findings.append(_explain_stall(each, shards, now, patience))
            elif stalls_at < next_stall:
                next_stall = stalls_at
    return Stalls(stalled, merged([*findings, wake_at(next_stall)]))
