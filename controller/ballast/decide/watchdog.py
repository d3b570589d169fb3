"""Whether exactly one pod claims each cluster, by the pods' own metrics."""

import math
from collections.abc import Mapping

from msgspec import Struct

from ballast.decide.argocd import claimants, heard
from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.sharing import misowned
from ballast.model.decision import Findings, cluster_problem, merged, wake_at, watch
from ballast.model.messages import counted, timestamp
from ballast.model.problems import Cause
from ballast.model.snapshot import Cluster

# A healthy handover can take two of Argo CD's periods.
STALL_PERIODS = 3

# Pods are scraped at different moments, so a move looks like two owners, or none, for a while.
CLAIM_INTERVALS = 3


class Stalls(Struct, frozen=True):
    # True for a cluster that nobody reconciles, and None where that cannot be told.
    by_server: Mapping[str, bool | None]
    findings: Findings


def _explain_stall(
    assessed: AssessedCluster, shards: Shards, now: float, patience: float
) -> Findings:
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
    by_server: dict[str, bool | None] = {}
    findings = []
    for server, each in clusters.by_server.items():
        tally = each.cluster.tally
        if not tally.apps:
            continue
        if not patience or not tally.witnesses:
            by_server[server] = None
            continue
        last = (tally.compared_at and tally.reconciled_at) or max(
            tally.reconciled_at, tally.created_at
        )
        if last and now >= last + patience:
            by_server[server] = True
            findings.append(_explain_stall(each, shards, now, patience))
        elif last:
            next_stall = min(next_stall, last + patience)
    return Stalls(by_server, merged([*findings, wake_at(next_stall)]))


class Claims(Struct, frozen=True):
    # For the clusters where this has changed. None: it has one owner again.
    misclaimed_since: Mapping[str, float | None]
    # The claimants of each cluster that has lastingly had two, or none.
    claimed_by: Mapping[str, tuple[int, ...]]
    findings: Findings


def _explain(cluster: Cluster, owners: tuple[int, ...], shared_apps: int = 0) -> Findings:
    who = f"pods {' and '.join(map(str, owners))} each claim" if owners else "no pod claims"
    what = (
        f"{cluster.name}, by their own metrics. Check that all pods have the same shard count, and "
        "restart those that disagree."
    )
    if shared_apps:
        what = (
            f"{counted(shared_apps, 'Application')} of {cluster.name}, since the pods' sidecars "
            "and its Secret do not agree. Finish or undo the rollout, and see SplitWaiting."
        )
    return cluster_problem(
        Cause.TWO_OWNERS if owners else Cause.UNCLAIMED, cluster, f"{who} {what}"
    )


def check_claims(inputs: Inputs, shards: Shards, clusters: Clusters) -> Claims:
    claiming, now = claimants(inputs.snapshot), inputs.now
    all_heard = heard(inputs.snapshot).keys() >= set(range(len(shards.each)))
    patience = CLAIM_INTERVALS * inputs.spec.health.probe.interval_seconds
    patience = 0 if inputs.snapshot.simultaneous else patience
    splits = inputs.snapshot.splits
    changed: dict[str, float | None] = {}
    claimed_by, findings = {}, list[Findings]()
    for server, each in clusters.by_server.items():
        shared = server in splits and each.applied is not None
        if shared and (wrong := misowned(inputs.snapshot, each.cluster, each.applied or 0)):
            claimed_by[server] = max(wrong)
            findings += (_explain(each.cluster, *pair) for pair in sorted(wrong.items()))
            continue
        owners, since = claiming.get(server, ()), each.record.misclaimed_since
        unclaimed = all_heard and not owners and inputs.snapshot.argo.would_show(each.cluster)
        expected = len(owners) <= 1 or set(owners) <= {*splits.get(server, ())}
        if expected and not unclaimed:
            if since is not None:
                changed[server] = None
            continue
        if since is None:
            since = changed[server] = now
        if now < since + patience:
            findings.append(wake_at(since + patience))
        else:
            claimed_by[server] = tuple(sorted(owners))
            findings.append(_explain(each.cluster, claimed_by[server]))
    return Claims(changed, claimed_by, merged(findings))
