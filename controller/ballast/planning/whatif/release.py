"""What leaving Ballast takes: which values are its own, and where Argo CD then puts each."""

from msgspec import field

from ballast.model.errors import BallastError
from ballast.model.policy import PolicySpec, Record
from ballast.model.snapshot import Snapshot
from ballast.model.state import Memory
from ballast.planning.argocd.owners import Fallback
from ballast.planning.ownership import is_ours
from ballast.planning.topology import Halt, survey
from ballast.planning.turn import Turn


class Release(Record, frozen=True):
    name: str
    server: str
    secrets: tuple[str, ...]
    values: tuple[int | None, ...]
    apps: int
    to: int | None
    source: int | None = field(default=None, name="from")

    @property
    def moves(self) -> bool:
        return self.source != self.to


def plan_release(snapshot: Snapshot, now: float, shards: int | None = None) -> list[Release]:
    """Those that stay where they are come first. Raises Halt if the shard count is unknown."""
    spec = PolicySpec(shards=shards or (snapshot.policy.spec.shards if snapshot.policy else None))
    turn = Turn(snapshot, spec, now)
    try:
        topology = survey(turn)
        if not topology.agreed:
            raise BallastError(
                "the controller's pods disagree on the shard count, so a released cluster could "
                "get two owners. Let the rollout finish, or restart them."
            )
        fallback = Fallback(snapshot, topology.believed, topology.count)
    except Halt as halt:
        if halt.problem.reason != "ShardingNotInEffect":
            raise
        fallback = Fallback(snapshot, 1, 1)
    releases = []
    for cluster in (*snapshot.clusters, *snapshot.unlisted):
        memory = turn.state.clusters.get(cluster.server, Memory())
        written = [secret for secret in cluster.secrets if secret.shard is not None]
        # A copy of a hand-set pin stays with that pin, or the Secrets would disagree.
        if written and all(is_ours(each, memory) and not each.immutable for each in written):
            releases.append(
                Release(
                    name=cluster.name,
                    server=cluster.server,
                    secrets=tuple(secret.name for secret in written),
                    values=tuple(secret.shard for secret in written),
                    apps=cluster.tally.apps,
                    source=fallback.owner(cluster),
                    to=fallback.unpinned(cluster),
                )
            )
    return sorted(releases, key=lambda each: (each.moves, each.name, each.server))
