"""What leaving Ballast takes: which values are its own, and where Argo CD then puts each."""

from collections.abc import Collection, Mapping

from msgspec import field
from msgspec.structs import replace

from ballast.decide.argocd import Owners
from ballast.decide.inputs import Halt, inputs_of
from ballast.decide.ownership import is_ours
from ballast.decide.topology import read_topology
from ballast.model.messages import BallastError, quoted
from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.objects import App
from ballast.model.policy import PolicySpec, Record
from ballast.model.problems import Cause
from ballast.model.sharing import ApplicationMove
from ballast.model.snapshot import Snapshot
from ballast.model.state import ClusterRecord


class Release(Record, frozen=True):
    name: str
    server: str
    secrets: tuple[str, ...]
    values: tuple[int | None, ...]
    apps: int
    to: int | None
    source: int | None = field(default=None, name="from")
    # Where Argo CD then puts it cannot be told, and `to` is only the likeliest.
    guessed: bool = False
    # The pod that it goes to, or may go to, is not ready.
    to_unready: bool = False

    @property
    def moves(self) -> bool:
        return self.guessed or self.source != self.to


def _unready(snapshot: Snapshot, count: int) -> set[int]:
    controller = snapshot.controller
    if controller is None or not controller.mapped:
        return set()
    return set(range(count)) - {each.shard for each in controller.pods if each.pod.ready}


def still_shared(snapshot: Snapshot) -> Collection[str]:
    """The servers that some pod's sidecar names."""
    return replace(snapshot, wished_splits={}).splits.keys()


def homecomings(
    snapshot: Snapshot, annotated: Mapping[str, App], now: float
) -> list[ApplicationMove]:
    """A sync is not waited for on a pod that cannot finish it."""
    ready = {each.shard for each in snapshot.pods if each.pod.ready}
    for server in still_shared(snapshot):
        home = snapshot.splits[server][0]
        if home not in ready and not annotated.keys().isdisjoint(snapshot.shared[server]):
            raise BallastError(
                f"shard {home}, the home of {quoted(server, 200)}, is not ready, so nothing would "
                "run its Applications there. Keep the sidecar, and first bring that pod back."
            )
    grace = snapshot.spec.health.grace_seconds
    running = {
        str(each.shard)
        for each in snapshot.pods
        if (sidecar := each.pod.container.sidecar) and not sidecar.defect
        if each.pod.ready or now < (each.pod.unready_at or now) + grace
    }
    return [
        ApplicationMove(key, app.owner, None, app.owner not in running)
        for key, app in sorted(annotated.items())
    ]


def plan_release(snapshot: Snapshot, now: float, shards: int | None = None) -> list[Release]:
    """Those that stay where they are come first. Raises Halt if the shard count is unknown."""
    spec = PolicySpec(shards=shards or (snapshot.policy.spec.shards if snapshot.policy else None))
    inputs = inputs_of(snapshot, now, spec)
    try:
        topology = read_topology(inputs)
        if not topology.agreed:
            raise BallastError(
                "the controller's pods disagree on the shard count, so a released cluster could "
                "get two owners. Let the rollout finish, or restart them."
            )
        owners = Owners(snapshot, topology.believed, topology.count)
        ceilings = (snapshot.policy and snapshot.policy.spec.scaling.ceiling, topology.ceiling)
        if topology.believed > topology.count and topology.believed in ceilings:
            raise BallastError(
                f"{REPLICAS_VARIABLE} is held at a ceiling of {topology.believed}, so Argo CD "
                "would put clusters on pods that do not exist. First remove spec.scaling.ceiling, "
                f"and have the variable set to {topology.count}."
            )
    except Halt as halt:
        if halt.problem.reason != Cause.SHARDING_NOT_IN_EFFECT:
            raise
        owners = Owners(snapshot, 1, 1)
    unready, releases = _unready(snapshot, owners.count), []
    # While sidecars come off pod by pod, only a Secret on its home gives a single owner.
    known, shared = (*snapshot.clusters, *snapshot.unlisted), still_shared(snapshot)
    for cluster in (each for each in known if each.server not in shared):
        record = inputs.previous.clusters.get(cluster.server, ClusterRecord())
        written = [secret for secret in cluster.secrets if secret.shard is not None]
        # A copy of a hand-set pin stays with that pin, or the Secrets would disagree.
        if written and all(is_ours(each, record) and not each.immutable for each in written):
            source, afterwards = owners.of(cluster).shard, owners.by_default(cluster)
            # While Argo CD may choose a shard that has no pod, a guess may hide an orphan.
            safe = not afterwards.guessed or owners.believed <= owners.count
            releases.append(
                Release(
                    name=cluster.name,
                    server=cluster.server,
                    secrets=tuple(secret.name for secret in written),
                    values=tuple(secret.shard for secret in written),
                    apps=cluster.tally.apps,
                    source=source,
                    to=afterwards.shard if safe else None,
                    guessed=afterwards.guessed,
                    to_unready=bool(unready)
                    if afterwards.guessed
                    else afterwards.shard in unready - {source},
                )
            )
    return sorted(releases, key=lambda each: (each.moves, each.name, each.server))
