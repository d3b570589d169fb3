"""Works out what `ballast release` would do.

Leaving Ballast has two parts. The Applications of shared clusters go back to their home shard,
which `moves_home` plans. And each `data.shard` that Ballast wrote is removed, after which Argo
CD's own algorithm places the cluster. `plan_release` predicts where.
"""

from collections.abc import Collection, Mapping

from msgspec import field
from msgspec.structs import replace

from ballast.decide.argocd import Owners
from ballast.decide.inputs import Halt, Inputs, inputs_of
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
    """The removal of one cluster's shard, and where the cluster runs before and after."""

    name: str
    server: str
    # The Secrets that have a `data.shard`, and the value in each.
    secrets: tuple[str, ...]
    values: tuple[int | None, ...]
    apps: int
    # None if Argo CD would, or might, choose a shard that has no pod.
    to: int | None
    source: int | None = field(default=None, name="from")
    # Where Argo CD will put the cluster cannot be told, and `to` is only the likeliest.
    guessed: bool = False
    # The pod that the cluster goes to, or may go to, is not ready.
    to_unready: bool = False

    @property
    def moves(self) -> bool:
        """Whether the cluster may change pods. A guess counts as a move."""
        return self.guessed or self.source != self.to


def still_shared(snapshot: Snapshot) -> Collection[str]:
    """Return the servers that some pod's sidecar names, whatever the policy asks for."""
    return replace(snapshot, wanted_members={}).splits.keys()


def moves_home(
    snapshot: Snapshot, annotated: Mapping[str, App], now: float
) -> list[ApplicationMove]:
    """Return a move to its home shard for each Application that is annotated with an owner.

    A move is forced, so that it waits for no sync, if the present owner could not finish one.
    Raises `BallastError` if a home that would receive Applications is not ready.
    """
    for server in still_shared(snapshot):
        home = snapshot.splits[server][0]
        if home not in snapshot.ready_shards and annotated.keys() & snapshot.shared[server]:
            raise BallastError(
                f"shard {home}, the home of {quoted(server, 200)}, is not ready, so nothing would "
                "run its Applications there. Keep the sidecar, and first bring that pod back."
            )
    grace = snapshot.spec.health.grace_seconds
    # These shards can still finish a sync: the sidecar is sound, and the pod is ready or within
    # its grace time.
    running = {
        str(each.shard)
        for each in snapshot.pods
        if (sidecar := each.pod.container.sidecar) and not sidecar.defect
        if each.pod.ready or now < (each.pod.unready_at or now) + grace
    }
    return [
        ApplicationMove(key, app.traits.owner, None, forced=app.traits.owner not in running)
        for key, app in sorted(annotated.items())
    ]


def _unready(snapshot: Snapshot, count: int) -> set[int]:
    """Return the shards that have no ready pod, or none if pods cannot be matched to shards."""
    controller = snapshot.controller
    if controller is None or not controller.mapped:
        return set()
    return set(range(count)) - snapshot.ready_shards


def _owners_without_ballast(inputs: Inputs) -> Owners:
    """Return Argo CD's view of who runs what. Raise if that makes a release unsafe."""
    snapshot = inputs.snapshot
    try:
        topology = read_topology(inputs)
    except Halt as halt:
        if halt.problem.reason != Cause.SHARDING_NOT_IN_EFFECT:
            raise
        return Owners(snapshot, believed=1, count=1)
    if not topology.agreed:
        raise BallastError(
            "the controller's pods disagree on the shard count, so a released cluster could "
            "get two owners. Let the rollout finish, or restart them."
        )
    ceilings = (snapshot.spec.scaling.ceiling, topology.ceiling)
    if topology.believed > topology.count and topology.believed in ceilings:
        raise BallastError(
            f"{REPLICAS_VARIABLE} is held at a ceiling of {topology.believed}, so Argo CD "
            "would put clusters on pods that do not exist. First remove spec.scaling.ceiling "
            f"from the ShardPolicy with kubectl, and have the variable set to {topology.count}. "
            "Ballast sets it if the scaling mode is Auto."
        )
    return Owners(snapshot, topology.believed, topology.count)


def plan_release(snapshot: Snapshot, now: float, shards: int | None = None) -> list[Release]:
    """Return a release for each cluster whose shard is Ballast's, those that stay put first.

    `shards` overrides the shard count. Raises `Halt` if the count is unknown, and `BallastError`
    if the pods disagree on it or believe in a ceiling.
    """
    spec = PolicySpec(shards=shards or snapshot.spec.shards)
    inputs = inputs_of(snapshot, now, spec)
    owners = _owners_without_ballast(inputs)
    unready = _unready(snapshot, owners.count)
    shared = still_shared(snapshot)
    releases = []
    for cluster in (*snapshot.clusters, *snapshot.unlisted):
        # While the sidecars come off pod by pod, a shared cluster has a single owner only as long
        # as its Secret names its home.
        if cluster.server in shared:
            continue
        record = inputs.previous.clusters.get(cluster.server, ClusterRecord())
        written = [secret for secret in cluster.secrets if secret.shard is not None]
        # All of a cluster's values go or none does. If Ballast's copy of a hand-set pin went
        # alone, the Secrets would disagree.
        if not written or not all(is_ours(each, record) and not each.immutable for each in written):
            continue
        source = owners.of(cluster).shard
        afterwards = owners.by_default(cluster)
        # If Argo CD believes in more shards than have pods, a guess may hide an orphaned cluster.
        may_be_orphaned = afterwards.guessed and owners.believed > owners.count
        to_unready = bool(unready) if afterwards.guessed else afterwards.shard in unready - {source}
        releases.append(
            Release(
                name=cluster.name,
                server=cluster.server,
                secrets=tuple(secret.name for secret in written),
                values=tuple(secret.shard for secret in written),
                apps=cluster.tally.apps,
                source=source,
                to=None if may_be_orphaned else afterwards.shard,
                guessed=afterwards.guessed,
                to_unready=to_unready,
            )
        )
    return sorted(releases, key=lambda each: (each.moves, each.name, each.server))
