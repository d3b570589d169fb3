"""What every stage of a decision may read."""

from msgspec import Struct

from ballast.decide.argocd import Owner
from ballast.model.objects import Ref
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.settings import Override
from ballast.model.snapshot import Cluster, Refusal, Snapshot
from ballast.model.state import ClusterRecord, ShardRecord, State


class Inputs(Struct, frozen=True):
    snapshot: Snapshot
    spec: PolicySpec
    now: float
    # As the last decision left it. No stage changes it.
    previous: State

    @property
    def policy(self) -> Ref:
        """What a problem of the whole fleet is about."""
        snapshot = self.snapshot
        return snapshot.policy.ref if snapshot.policy else Ref("Namespace", snapshot.namespace)

    @property
    def generation(self) -> int:
        return self.snapshot.policy.generation if self.snapshot.policy else 0


def inputs_of(snapshot: Snapshot, now: float, spec: PolicySpec | None = None) -> Inputs:
    """Without a `spec`, the policy's own holds, or else the defaults."""
    return Inputs(snapshot, spec or snapshot.spec, now, (snapshot.state or State()).as_of(now))


class Halt(Exception):
    """Nothing may be written."""

    def __init__(self, reason: Cause, about: Ref, message: str) -> None:
        self.problem = Problem(reason, about, message)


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
