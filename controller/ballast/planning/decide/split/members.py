"""Which clusters are shared, by which shards, and what each member is to carry."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from ballast.model.findings import Findings, cluster_problem, merged, problem
from ballast.model.objects import App
from ballast.model.placement import Item
from ballast.model.problems import Cause
from ballast.model.snapshot import Cluster
from ballast.model.split import Sharing
from ballast.model.words import quoted
from ballast.planning.argocd.shared_owners import name_in_argocd, sharing_in
from ballast.planning.decide.clusters.assess import Assessed, Clusters
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.shards.health import Shards
from ballast.planning.decide.split.preconditions import homeless, obstacles
from ballast.planning.placement.shares import takes


class Shared(Struct, frozen=True):
    cluster: Cluster
    # As the pods run it or, until they do, as the policy wishes.
    sharing: Sharing
    apps: Mapping[str, App]
    # Every precondition holds. Otherwise each Application belongs at home.
    ready: bool
    # The members other than home that cache it, which they do once their sidecar runs.
    guests: tuple[int, ...]
    # The shards whose pod may be working on an Application that is given to it.
    able: frozenset[int | None]
    # By member: the part of its load that the other clusters are planned around.
    fractions: Mapping[int, float]

    def guest_items(self, load: int, mib: int) -> Iterator[Item]:
        for shard in self.guests:
            # No server ends in a slash, so these keys are nobody's.
            key = f"{self.cluster.server}/{shard}/"
            yield Item(key, self.part_of(load, shard), shard, pin=shard, memory=mib)

    def part_of(self, load: int, shard: int) -> int:
        return max(1, round(load * self.fractions.get(shard, 0)))


class Splits(Struct, frozen=True):
    by_server: Mapping[str, Shared]
    findings: Findings


def _fractions(shards: Shards, sharing: Sharing, ready: bool) -> dict[int, float]:
    slots = [shards.each[n].slot for n in sharing.shards if ready and n < len(shards.each)]
    weights = {slot.shard: slot.weight for slot in slots if takes(slot)} or {sharing.home: 1}
    return {shard: weight / sum(weights.values()) for shard, weight in weights.items()}


def _share(inputs: Inputs, shards: Shards, assessed: Assessed) -> tuple[Shared, Findings]:
    cluster, snapshot = assessed.cluster, inputs.snapshot
    running = {
        shard.number: sharing
        for shard in shards.each
        if shard.pod and (sharing := sharing_in(shard.pod, cluster.server))
    }
    name, apps = name_in_argocd(cluster), snapshot.shared[cluster.server]
    sharing = Sharing(cluster.server, name, snapshot.splits[cluster.server])
    away = sum(app.owner is not None for app in apps.values())
    if members := snapshot.wished_splits.get(cluster.server):
        wished = Sharing(cluster.server, name, members)
        cause = next(obstacles(snapshot, assessed, wished, len(shards.each)), "")
        told = f"{cluster.name} is not shared yet: {cause}."
    else:
        first = f"Run `ballast release --split` for the {away:,} that are away, and then remove"
        cause = told = (
            f"sidecars share the Applications of {cluster.name}, and spec.split does not. "
            f"{first if away else 'Remove'} the sidecar."
        )
    hosts = [n for n, each in running.items() if n in each.shards and each.name == name]
    shared = Shared(
        cluster,
        sharing,
        apps,
        ready=not cause,
        guests=tuple(n for n in hosts if n != assessed.applied),
        able=frozenset((*hosts, sharing.home, assessed.applied)),
        fractions=_fractions(shards, sharing, not cause),
    )
    if not cause and sharing.home >= len(shards.each):
        told = f"new Applications of {cluster.name} have no owner at first: {homeless(sharing)}."
        return shared, cluster_problem(Cause.SPLIT_WAITING, cluster, told)
    # Nothing is at risk before an Application has left home, nor on the documented way out.
    advice = not (away and members)
    findings = [cluster_problem(Cause.SPLIT_WAITING, cluster, told, advice)] if cause else []
    return shared, merged(findings)


def find_splits(inputs: Inputs, shards: Shards, clusters: Clusters) -> Splits:
    by_server, findings = {}, []
    for server in sorted(inputs.snapshot.splits):
        if assessed := clusters.by_server.get(server):
            by_server[server], found = _share(inputs, shards, assessed)
            findings.append(found)
        elif server in inputs.snapshot.wished_splits:
            message = f"spec.split names {quoted(server, 200)}, which is no cluster's server."
            findings.append(problem(Cause.SPLIT_WAITING, inputs.policy, message, advice=True))
    return Splits(by_server, merged(findings))
