"""Released calls that today's code answers in another form. Only `old_names` leads here."""

from collections.abc import Iterable, Mapping, Sequence

from ballast.discovery.argo_settings import read_settings
from ballast.discovery.configmaps import ConfigMap
from ballast.discovery.routing import Routed, Router
from ballast.model.objects import ClusterSecret, Route, Tally, Workload
from ballast.model.placement import Item, Slot
from ballast.model.report import ClusterReport, Report, ShardReport
from ballast.model.snapshot import ArgoSettings, Cluster, Snapshot
from ballast.planning.argocd.owners import Owners, written_shard
from ballast.planning.placement.lineup import Lineup, ruled_among
from ballast.planning.placement.shares import Shares, pour
from ballast.views.overview import shard_heading, shard_tables


def argo_settings(workload: Workload | None, configmaps: Mapping[str, ConfigMap]) -> ArgoSettings:
    return read_settings(workload, (), configmaps)[0]


def route_applications(
    namespace: str,
    secrets: Iterable[ClusterSecret],
    tallies: Mapping[Route, Tally],
    projects: Mapping[str, tuple[str, ...]],
    argo: ArgoSettings,
) -> Routed:
    return Router(namespace, projects, argo).route({each.name: each for each in secrets}, tallies)


def divide(
    items: Sequence[Item], at: Sequence[int | None], slots: Sequence[Slot], percent: int
) -> Shares:
    lineup = Lineup(items, [item.load for item in items], None, ruled_among(items))
    return pour(lineup, lineup.loads, at, slots, percent)


def shard_summary(
    report: Report,
    shard: ShardReport,
    members: Sequence[ClusterReport],
    passing: Sequence[ClusterReport],
    limit: int = 40,
) -> str:
    return shard_heading(report, shard, members) + shard_tables(members, passing, limit)


class Fallback(Owners):
    def __init__(self, snapshot: Snapshot, believed: int, count: int) -> None:
        super().__init__(snapshot, believed, count)

    def unpinned(self, cluster: Cluster) -> int | None:
        shard = self._assigned.get(cluster.server, 0)
        return shard if shard < self.count else None

    def owner(self, cluster: Cluster) -> int | None:
        named = written_shard(cluster) is not None
        return self.of(cluster).shard if named else self.unpinned(cluster)
