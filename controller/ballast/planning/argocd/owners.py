"""Where stock Argo CD runs a cluster, with or without a shard in its Secret."""

import functools

from ballast.model.placement import Algorithm, Registration
from ballast.model.snapshot import Cluster, Snapshot
from ballast.planning.argocd.algorithms import assign


def _registration(cluster: Cluster) -> Registration:
    # Of several Secrets for one server Argo CD uses the last that it saw, which cannot be known.
    # After a restart that is the last by name.
    uid = cluster.secrets[-1].uid if cluster.secrets else ""
    return Registration(cluster.server, uid, cluster.apps_by_url)


class Owners:
    """Argo CD's view, for pods that believe in `believed` shards of which `count` exist."""

    def __init__(self, snapshot: Snapshot, believed: int, count: int) -> None:
        self._snapshot, self.believed, self.count = snapshot, believed, count

    @functools.cached_property
    def _assigned(self) -> dict[str, int]:
        known = (*self._snapshot.clusters, *self._snapshot.unlisted)
        return assign(self._snapshot.argo.algorithm, [*map(_registration, known)], self.believed)

    def by_default(self, cluster: Cluster) -> int | None:
        """Its owner if its Secrets named no shard. None if that shard has no pod."""
        if self._snapshot.argo.algorithm is Algorithm.LEGACY:
            # The one algorithm that needs no look at the rest of the fleet.
            assigned = assign(Algorithm.LEGACY, [_registration(cluster)], self.believed)
        else:
            assigned = self._assigned
        return shard if (shard := assigned[cluster.server]) < self.count else None

    def of(self, cluster: Cluster) -> int | None:
        shard = cluster.secrets[-1].shard if cluster.secrets else None
        if shard is None:
            return self.by_default(cluster)
        if shard >= self.believed:
            return 0
        return shard if 0 <= shard < self.count else None
