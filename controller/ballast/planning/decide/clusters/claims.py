"""Whether exactly one pod claims each cluster, by the pods' own metrics."""

from collections.abc import Mapping

from msgspec import Struct

from ballast.model.findings import Findings, cluster_problem, merged, wake_at
from ballast.model.problems import Cause
from ballast.model.snapshot import Cluster
from ballast.model.words import counted
from ballast.planning.argocd.owners import Claimants, claimants, heard
from ballast.planning.argocd.shared_owners import misowned
from ballast.planning.decide.clusters.assess import Assessed, Clusters
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.shards.health import Shards

# Pods are scraped at different moments, so a move looks like two owners, or none, for a while.
CLAIM_INTERVALS = 3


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


def _in_doubt(each: Assessed, claiming: Claimants, all_heard: bool) -> bool | None:
    owners = len(claiming.get(each.cluster.server, ()))
    odd = owners > 1 or (all_heard and not owners)
    return odd or each.record.misclaimed_since is not None or None


def check_claims(inputs: Inputs, shards: Shards, clusters: Clusters) -> Claims:
    claiming, now = claimants(inputs.snapshot), inputs.now
    all_heard = heard(inputs.snapshot).keys() >= set(range(len(shards.each)))
    patience = CLAIM_INTERVALS * inputs.spec.health.probe.interval_seconds
    patience = 0 if inputs.snapshot.simultaneous else patience
    splits = inputs.snapshot.splits
    changed: dict[str, float | None] = {}
    claimed_by, findings = {}, list[Findings]()
    doubted = {*splits, *clusters.table.column(_in_doubt, claiming, all_heard)}
    for server, each in clusters.table.among(doubted).items():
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
