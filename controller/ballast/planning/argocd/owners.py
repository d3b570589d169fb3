"""Where stock Argo CD runs a cluster, with or without a shard in its Secret."""

import functools

from ballast.model.objects import ClusterSecret
from ballast.model.placement import Registration
from ballast.model.snapshot import Cluster, Snapshot
from ballast.planning.argocd.algorithms import assign


class Fallback:
    """Argo CD's view, for pods that believe in `believed` shards of which `count` exist."""

    def __init__(self, snapshot: Snapshot, believed: int, count: int) -> None:
        self._snapshot, self.believed, self.count = snapshot, believed, count

    @functools.cached_property
    def _assigned(self) -> dict[str, int]:
        # Of several Secrets for one server Argo CD uses the last that it saw, which cannot be
        # known. After a restart that is the last by name.
        registrations = [
            Registration(c.server, c.secrets[-1].uid if c.secrets else "", c.apps_by_url)
            for c in (*self._snapshot.clusters, *self._snapshot.unlisted)
        ]
        return assign(self._snapshot.argo.algorithm, registrations, self.believed)

    def unpinned(self, cluster: Cluster) -> int | None:
        """None if that shard has no pod."""
        shard = self._assigned[cluster.server]
        return shard if shard < self.count else None

    def owner(self, cluster: Cluster) -> int | None:
        secret: ClusterSecret | None = cluster.secrets[-1] if cluster.secrets else None
        if secret is None or secret.shard is None:
            return self.unpinned(cluster)
        if secret.shard >= self.believed:
            return 0
        return secret.shard if 0 <= secret.shard < self.count else None
