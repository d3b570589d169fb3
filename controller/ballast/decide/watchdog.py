"""Checks that each cluster is being reconciled, and by exactly one pod.

The Applications' status shows a cluster that nobody reconciles, which is called stalled. The pods'
own metrics show one that two pods claim, or none, or the wrong one. Nothing moves for any of these.
"""

import math
from collections.abc import Iterator, Mapping

from msgspec import Struct

from ballast.decide.argocd import claimants, heard
from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.sharing import SharedCluster, misowned
from ballast.model.decision import Findings, cluster_problem, merged, wake_at, watch
from ballast.model.messages import counted, timestamp
from ballast.model.problems import Cause
from ballast.model.report import Restriction
from ballast.model.snapshot import Cluster

# Stalls


class Stalls(Struct, frozen=True):
    """The clusters that nobody reconciles."""

    # True for a stalled cluster, and None where that cannot be told. The others are left out.
    by_server: Mapping[str, bool | None]
    findings: Findings


def find_stalls(inputs: Inputs, shards: Shards, clusters: Clusters) -> Stalls:
    """Return the clusters of which no Application has been reconciled for too long."""
    patience = inputs.snapshot.argo.stall_seconds
    next_stall = math.inf
    by_server: dict[str, bool | None] = {}
    findings = []
    for server, each in clusters.by_server.items():
        tally = each.cluster.tally
        if not tally.apps:
            continue
        if not patience or not tally.witnesses:
            by_server[server] = None
            continue
        last = tally.reconciled_at
        if not tally.compared_at:
            # No comparison has worked yet, so the Applications may simply be new.
            last = max(last, tally.created_at)
        if last and inputs.now >= last + patience:
            by_server[server] = True
            findings.append(_explain_stall(inputs, shards, each))
        elif last and last + patience < next_stall:
            next_stall = last + patience
    return Stalls(by_server, merged([*findings, wake_at(next_stall)]))


def _explain_stall(inputs: Inputs, shards: Shards, assessed: AssessedCluster) -> Findings:
    """Return the problem of a stalled cluster, with the remedy that suits its shard."""
    cluster, handover, shard = assessed.cluster, assessed.record.handover, assessed.applied
    reconciled_at = cluster.tally.reconciled_at
    patience = inputs.snapshot.argo.stall_seconds
    findings = watch(cluster.server)
    if shard is None:
        remedy = "Check its data.shard"
    elif not shards.each[shard].ready:
        remedy = f"Its shard, {shard}, is down: {shards.each[shard].detail}"
    elif assessed.restriction is Restriction.QUARANTINED:
        remedy = "It is quarantined, since it may be what brings its pod down"
    elif handover and handover.at > reconciled_at and inputs.now < handover.at + patience:
        former = "no shard" if handover.source is None else f"shard {handover.source}"
        remedy = f"That began on {former}. Wait for shard {shard}, which has just got it"
        findings += wake_at(handover.at + patience)
    else:
        remedy = f"Check the pod of shard {shard}"
    since = f"since {timestamp(reconciled_at)}" if reconciled_at else "yet"
    message = f"{cluster.name} is stalled: none of its Applications has been reconciled {since}."
    return cluster_problem(Cause.STALLED, cluster, f"{message} {remedy}.") + findings


def explain_stalled_members(inputs: Inputs, shared: SharedCluster) -> Iterator[Findings]:
    """Yield a problem for each member of a shared cluster that reconciles none of its part.

    `find_stalls` cannot see this, since the cluster as a whole looks well while any member works.
    """
    patience = inputs.snapshot.argo.stall_seconds
    if not shared.ready or not patience:
        return
    newest: dict[int, float] = {}
    for app in shared.apps.values():
        if not app.traits.own_error:
            shard = shared.sharing.owner(app.traits.owner)
            newest[shard] = max(newest.get(shard, 0), app.reconciled_at or app.created_at)
    if len(newest) < 2:
        return
    for shard, at in sorted(newest.items()):
        if inputs.now < at + patience:
            yield wake_at(at + patience)
        else:
            message = (
                f"shard {shard} reconciles none of its part of {shared.cluster.name}. Check that "
                "pod and its sidecar."
            )
            yield cluster_problem(Cause.STALLED, shared.cluster, message)
            yield watch(shared.cluster.server)


# Claims

# Pods are scraped at different moments, so for a while a move looks like two owners, or none.
# A wrong claim is reported only when it has lasted for this many intervals between scrapes.
_CLAIM_INTERVALS = 3


class Claims(Struct, frozen=True):
    """The clusters that several pods claim, or none."""

    # By server, where it has changed: since when that has been so. None means one owner again.
    misclaimed_since: Mapping[str, float | None]
    # By server, once it has lasted long enough to be reported: the shards that claim the cluster.
    claimed_by: Mapping[str, tuple[int, ...]]
    findings: Findings


def check_claims(inputs: Inputs, shards: Shards, clusters: Clusters) -> Claims:
    """Return the clusters that do not have exactly one owner, by the pods' metrics.

    All members of a shared cluster may claim it, so its Applications are checked as well.
    """
    snapshot, now = inputs.snapshot, inputs.now
    splits = snapshot.splits
    claiming = claimants(snapshot)
    scrapes = heard(snapshot)
    all_heard = scrapes.keys() >= set(range(len(shards.each)))
    interval = inputs.spec.health.probe.interval_seconds
    patience = 0 if snapshot.simultaneous else _CLAIM_INTERVALS * interval
    changed: dict[str, float | None] = {}
    claimed_by = {}
    findings: list[Findings] = []
    for server, each in clusters.by_server.items():
        applied = each.applied if server in splits else None
        if applied is not None and (wrong := misowned(snapshot, each.cluster, applied)):
            claimed_by[server] = max(wrong)
            findings += (_explain_claims(each.cluster, *pair) for pair in sorted(wrong.items()))
            continue
        owners = claiming.get(server, ())
        unclaimed = all_heard and not owners and snapshot.argo.would_show(each.cluster)
        too_many = len(owners) > 1 and not set(owners).issubset(splits.get(server, ()))
        astray = (
            each.explicit
            and len(owners) == 1
            and owners[0] != each.applied
            and server not in splits
            and scrapes[owners[0]].at > (each.record.handover.after if each.record.handover else 0)
        )
        since = each.record.misclaimed_since
        if not (unclaimed or too_many or astray):
            if since is not None:
                changed[server] = None
            continue
        if since is None:
            since = changed[server] = now
        if now < since + patience:
            findings.append(wake_at(since + patience))
        elif astray:
            message = (
                f"pod {owners[0]} runs {each.cluster.name}, though its Secret names shard "
                f"{each.applied}. Argo CD does that after a second Secret of the cluster is "
                "deleted, until some shard changes. `ballast doctor` prints the command for that."
            )
            findings.append(cluster_problem(Cause.WRONG_OWNER, each.cluster, message))
        else:
            claimed_by[server] = tuple(sorted(owners))
            findings.append(_explain_claims(each.cluster, claimed_by[server]))
    return Claims(changed, claimed_by, merged(findings))


def _explain_claims(cluster: Cluster, owners: tuple[int, ...], shared_apps: int = 0) -> Findings:
    """Return the problem that these `owners` claim the cluster, or so many of its Applications."""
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
    cause = Cause.TWO_OWNERS if owners else Cause.UNCLAIMED
    return cluster_problem(cause, cluster, f"{who} {what}")
