"""All that the assessment of one cluster may read, which is what makes it safe to cache."""

from msgspec import Struct

from ballast.model.policy import PolicySpec
from ballast.model.settings import Override
from ballast.model.snapshot import Cluster, Refusal
from ballast.model.state import ClusterRecord, ShardRecord
from ballast.planning.argocd.owners import Owner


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
