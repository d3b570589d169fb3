"""What the stages of a decision may read: the whole snapshot, or only one cluster's facts."""

from msgspec import Struct

from ballast.decide.argocd import Owner
from ballast.model.objects import Ref
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.settings import Override
from ballast.model.snapshot import Cluster, Refusal, Snapshot
from ballast.model.state import ClusterRecord, Health, State


class Inputs(Struct, frozen=True):
    """A snapshot at a moment, with its policy and its state ready to use."""

    snapshot: Snapshot
    spec: PolicySpec
    now: float
    # The state as the last decision left it.
    previous: State

    @property
    def policy(self) -> Ref:
        """The object that a problem of the whole fleet is about."""
        snapshot = self.snapshot
        return snapshot.policy.ref if snapshot.policy else Ref("Namespace", snapshot.namespace)

    @property
    def generation(self) -> int:
        return self.snapshot.policy.generation if self.snapshot.policy else 0


def inputs_of(snapshot: Snapshot, now: float, spec: PolicySpec | None = None) -> Inputs:
    """Return the inputs for a snapshot, under `spec` or else under the policy's own."""
    return Inputs(snapshot, spec or snapshot.spec, now, (snapshot.state or State()).as_of(now))


class Halt(Exception):
    """Raised where no shard count can be trusted, so that nothing may be written."""

    def __init__(self, reason: Cause, about: Ref, message: str) -> None:
        self.problem = Problem(reason, about, message)


class ShardFacts(Struct, frozen=True):
    """What the assessment of a cluster may know of one shard."""

    health: Health
    # A cluster that is put there now is reconciled, and may stay.
    usable: bool
    draining: bool


class FleetFacts(Struct, frozen=True):
    """What the assessment of a cluster may know of the fleet. It is the same for all of them."""

    spec: PolicySpec
    # The shards that can be used now, and how many there will be once every pod has restarted.
    shards: tuple[ShardFacts, ...]
    desired: int
    # Every shard that Argo CD's algorithms may choose has a pod.
    whole: bool
    # ARGOCD_CONTROLLER_REPLICAS is held above the number of pods, or is about to be.
    ceiling: bool

    @property
    def count(self) -> int:
        return len(self.shards)


class ClusterFacts(Struct, frozen=True, gc=False):
    """All else that the assessment of a cluster may read, which is what makes it safe to cache."""

    cluster: Cluster
    record: ClusterRecord
    # Where Argo CD runs it.
    owner: Owner
    overrides: tuple[Override, ...]
    # The refusal of its last patch or, if this process saw that succeed, the intent's time.
    refusal: Refusal | None
    written_at: float | None
    cached_objects: float | None
    reconcile_seconds: float | None
    # The admission policy is installed, and puts back a shard that an update drops.
    admission: bool
    # If several shards share the cluster: the one that its Secret must name.
    home: int | None
    # Its Secret names a shard, and it has no override, refusal or scraped signal. The other facts
    # then follow from `cluster` and `record`, so comparing those two is enough.
    plain: bool
