"""Whether exactly one pod claims each cluster, by the pods' own metrics."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from ballast.model.findings import Findings, cluster_problem, merged, wake_at
from ballast.model.health import Scrape
from ballast.model.problems import Cause
from ballast.model.snapshot import Cluster
from ballast.planning.decide.clusters.assess import Clusters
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


def fresh_scrapes(inputs: Inputs, shards: Shards) -> dict[int, Scrape]:
    scrapes = {s.number: inputs.snapshot.scrapes.get(s.pod.name) for s in shards.each if s.pod}
    return {number: each for number, each in scrapes.items() if each and not each.failures}


def _claimants(inputs: Inputs) -> dict[str, list[int]]:
    controller, claimants = inputs.snapshot.controller, defaultdict(list)
    # Pods beyond the count matter most here: they may act as a second shard 0.
    for member in controller.pods if controller else ():
        scrape = inputs.snapshot.scrapes.get(member.pod.name)
        if scrape and not scrape.failures and member.shard is not None:
            for server in scrape.sample.claimed:
                claimants[server].append(member.shard)
    return claimants


def _explain(cluster: Cluster, owners: tuple[int, ...]) -> Findings:
    who = f"pods {' and '.join(map(str, owners))} each claim" if owners else "no pod claims"
    return cluster_problem(
        Cause.TWO_OWNERS if owners else Cause.UNCLAIMED,
        cluster,
        f"{who} {cluster.name}, by their own metrics. Check that all pods have the same shard "
        "count, and restart those that disagree.",
    )


def check_claims(inputs: Inputs, shards: Shards, clusters: Clusters) -> Claims:
    claimants, now = _claimants(inputs), inputs.now
    all_heard = len(fresh_scrapes(inputs, shards)) == len(shards.each)
    patience = CLAIM_INTERVALS * inputs.spec.health.probe.interval_seconds
    changed: dict[str, float | None] = {}
    claimed_by, findings = {}, []
    for server, each in clusters.by_server.items():
        owners, since = claimants.get(server, ()), each.record.misclaimed_since
        if not (len(owners) > 1 or (all_heard and not owners and each.cluster.tally.apps)):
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
