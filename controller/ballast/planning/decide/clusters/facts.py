"""All that the assessment of one cluster may read, which is what makes it safe to cache."""

from collections import defaultdict

from msgspec import Struct

from ballast.model.cluster_record import ClusterRecord
from ballast.model.policy import PolicySpec
from ballast.model.settings import Override
from ballast.model.snapshot import Cluster, Refusal
from ballast.model.state import ShardRecord
from ballast.planning.argocd.owners import Owner, Owners, written_shard
from ballast.planning.decide.inputs import Inputs


class ShardFacts(Struct, frozen=True):
    record: ShardRecord
    # A cluster that is put there now is reconciled, and may stay.
    usable: bool
    draining: bool
    crashed_at: float | None


class FleetFacts(Struct, frozen=True):
    """The same for every cluster."""

    spec: PolicySpec
    # The shards that can be used now, and how many there will be once every pod has restarted.
    shards: tuple[ShardFacts, ...]
    desired: int
    # Every shard that Argo CD's algorithms may choose has a pod.
    whole: bool
    # The variable is held above the replicas, or is about to be.
    ceiling: bool = False

    @property
    def count(self) -> int:
        return len(self.shards)


class ClusterFacts(Struct, frozen=True, gc=False):
    cluster: Cluster
    record: ClusterRecord
    # Where Argo CD runs it.
    owner: Owner
    overrides: tuple[Override, ...]
    # The answer to its last patch, or the time of the intent that this process saw through.
    refusal: Refusal | None
    written_at: float | None
    cached_objects: float | None
    reconcile_seconds: float | None
    # The admission policy holds its shard.
    admission: bool = False
    # Of a shared cluster.
    home: int | None = None
    # The other fields follow from `cluster`, `record` and the finder's `premises` alone.
    plain: bool = False


class FactFinder:
    """Gathers each cluster's facts from one snapshot."""

    def __init__(self, inputs: Inputs, owners: Owners) -> None:
        self._snapshot = snapshot = inputs.snapshot
        self._owners, self._records = owners, inputs.previous.clusters
        self._newcomer = ClusterRecord(arriving=snapshot.state is not None and inputs.spec.writes)
        self.premises = owners.believed, owners.count, owners.agreed, snapshot.admission
        self._overrides: dict[str, tuple[Override, ...]] = defaultdict(tuple)
        for override in snapshot.overrides:
            self._overrides[override.server] += (override,)
        self._homes = {server: members[0] for server, members in snapshot.splits.items()}
        self._objects: dict[str, float] = {}
        self._seconds: dict[str, float] = {}
        # Pods that are read for their memory alone must not have every cluster assessed again.
        scrapes = snapshot.scrapes.values() if inputs.spec.scrapes else ()
        for scrape in sorted(scrapes, key=lambda each: each.at):
            self._objects.update(scrape.objects)
            self._seconds.update(scrape.reconcile_seconds)
        self._named = set(self._overrides).union(
            snapshot.refusals, snapshot.written, self._objects, self._seconds, self._homes
        )

    def of(self, cluster: Cluster) -> ClusterFacts:
        server, snapshot = cluster.server, self._snapshot
        return ClusterFacts(
            cluster,
            self._records.get(server, self._newcomer),
            self._owners.of(cluster),
            self._overrides.get(server, ()),
            snapshot.refusals.get(server),
            snapshot.written.get(server),
            self._objects.get(server),
            self._seconds.get(server),
            snapshot.admission,
            self._homes.get(server),
            plain=server not in self._named and written_shard(cluster) is not None,
        )

    def same(self, facts: ClusterFacts, cluster: Cluster) -> bool:
        """Whether these, from a finder with the same premises, are still the cluster's."""
        server = cluster.server
        if facts.plain and server not in self._named:
            return facts.cluster == cluster and facts.record == self._records.get(
                server, self._newcomer
            )
        return facts == self.of(cluster)
