"""All that the assessment of one cluster may read, which is what makes it safe to cache."""

from msgspec import Struct

from ballast.model.policy import PolicySpec
from ballast.model.settings import Override
from ballast.model.snapshot import Cluster, Refusal
from ballast.model.state import ClusterRecord
from ballast.planning.decide.shards.health import Shard


class FleetFacts(Struct, frozen=True):
    """The same for every cluster."""

    spec: PolicySpec
    # The shards that can be used now, and how many there will be once every pod has restarted.
    shards: tuple[Shard, ...]
    desired: int

    @property
    def count(self) -> int:
        return len(self.shards)


class ClusterFacts(Struct, frozen=True, gc=False):
    cluster: Cluster
    record: ClusterRecord
    # Where Argo CD runs it. None: no pod owns it.
    applied: int | None
    overrides: tuple[Override, ...]
    # The answer to its last patch, or the time of the intent that this process saw through.
    refusal: Refusal | None
    written_at: float | None
    cached_objects: float | None
    reconcile_seconds: float | None
