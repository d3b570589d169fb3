"""The Fleet that `ballast plan` reads and the Plan that it prints.

Both are released formats, which docs/reference/formats.md describes. A new field needs a default.
"""

from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta, field

from ballast.model.memory import MemoryForecast, MibRecord, ShardMemory
from ballast.model.names import API_VERSION
from ballast.model.placement import MAX_SHARDS, Algorithm, Reason
from ballast.model.policy import MemoryPolicy, Record
from ballast.model.state import Target

MAX_CLUSTERS = 100_000
DEFAULT_WEIGHT = 10

Count = Annotated[int, Meta(ge=0, le=10**15)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
ShardNumber = Annotated[int, Meta(ge=0, le=MAX_SHARDS - 1)]
Weight = Annotated[int, Meta(ge=0, le=10**9)]
MiB = Annotated[int, Meta(ge=0, le=10**9)]
Limit = Annotated[int, Meta(ge=1, le=10**9)]
# As in GOGC, -1 is off.
Percent = Annotated[int, Meta(ge=-1, le=10**15)]


class FleetPart(Record, frozen=True):
    """Marks an entry of a Fleet as what one member runs of a shared cluster."""

    # What the member is to have, once the Applications have been spread.
    target_apps: Count
    target_load: Count
    # The member's share of the load by its weight, which the other clusters are planned around.
    # It is 0 for a member whose pod is missing, since nothing is planned around that.
    expected_load: Count


class FleetCluster(MibRecord, frozen=True, omit_defaults=True, kw_only=True):
    """One cluster of a Fleet."""

    name: str
    server: str
    apps: Count
    uid: str | None = None
    shard: int | None = None
    # Why it has no valid shard, unless it is new. With OwnerUnknown, any `shard` is only a guess.
    unplaced: Reason | None = None
    # Where a plan under way is taking it or, if it is immovable, where it goes by opting out.
    target: Target | None = None
    pin: ShardNumber | None = None
    # A hold or a quarantine keeps it on its shard, for as long as that shard exists.
    held: bool = False
    load: Count | None = None
    # Ballast cannot write its shard. Without `shard`, Argo CD's algorithm decides where it runs.
    immovable: bool = False
    allowed_shards: tuple[ShardNumber, ...] | None = None
    group: str | None = None
    # It is syncing or was lately moved, so the planner prefers to move others.
    busy: bool = False
    # The Applications that Argo CD's consistent hashing counts, where that is not all of them.
    apps_by_url: Count | None = None
    resources: Amount | None = None
    cached_objects: Amount | None = None
    reconcile_seconds: Amount | None = None
    namespaces: dict[str, Count] = {}
    # What it adds to its pod: as measured, or by an estimate that knows more than `apps`.
    memory_mib: MiB | None = None
    estimated_mib: MiB | None = None
    # For `ballast split`: the Secret's data.name where that is not `name`, and spec.split's shards.
    argocd_name: str | None = None
    shared_by: tuple[ShardNumber, ...] = ()
    part: FleetPart | None = None

    @property
    def name_in_argocd(self) -> str:
        return self.name if self.argocd_name is None else self.argocd_name

    @property
    def planned_load(self) -> int:
        return max(1, self.apps if self.load is None else self.load)


class FleetShard(MibRecord, frozen=True, omit_defaults=True):
    """How one shard differs from a healthy one of the default weight."""

    shard: ShardNumber
    weight: Weight | None = None
    intake: Weight | None = None
    drain: bool = False
    critical: bool = False
    # Its pod was lately killed for memory.
    out_of_memory: bool = False
    # Its pod has been killed again and again.
    crash_looping: bool = False
    # Its clusters leave to be tried elsewhere, since one of them may be the cause.
    isolating: bool = False
    # These three replace FleetMemory's values for this pod. A limit of 0 means that it has none.
    limit_mib: MiB | None = None
    go_mem_limit_mib: MiB | None = None
    gogc: Percent | None = None
    # The most that its pod has used, and what that holds beyond its clusters.
    peak_mib: MiB | None = None
    stray_mib: MiB = 0
    # Its pod gives no metrics, or reports a figure that its clusters do not add up to.
    unconfirmed: bool = False
    # Its pod is not ready, so it gets no cluster that is without an owner.
    unready: bool = False


class FleetMemory(MibRecord, frozen=True, omit_defaults=True):
    base_mib: MiB | None = None
    limit_mib: Limit | None = None
    limit_percent: Annotated[int, Meta(ge=1, le=100)] = MemoryPolicy().limit_percent
    enabled: bool = True
    go_mem_limit_mib: Limit | None = None
    gogc: Percent = 100
    # The burst that pods have shown, the one to expect, and the one that would explain a kill. By
    # default an allowance is expected.
    burst_mib: MiB = 0
    expected_burst_mib: MiB | None = None
    fatal_burst_mib: MiB = 0
    # No limit under this is named, since a pod was killed at one.
    fatal_limit_mib: MiB = 0


# msgspec leaves a default out of its output only if the value is this very object.
NO_MEMORY_FACTS = FleetMemory()


class Unlisted(Record, frozen=True, omit_defaults=True):
    """A cluster that is no load, but that Argo CD's algorithms count, which shifts the others."""

    uid: str
    apps_by_url: Count = 0


class Fleet(Record, frozen=True, omit_defaults=True, kw_only=True):
    """All that the planner needs to know of a fleet, with no credential."""

    api_version: str
    kind: str
    shards: Annotated[int, Meta(ge=1, le=MAX_SHARDS)]
    max_load_percent: Annotated[int, Meta(ge=100, le=1000)] = 110
    default_weight: Weight = DEFAULT_WEIGHT
    argocd_algorithm: Algorithm = Algorithm.LEGACY
    # The pods believe in this many shards, so a change of the count restarts none.
    ceiling: Annotated[int, Meta(ge=2, le=MAX_SHARDS)] | None = None
    memory: FleetMemory = NO_MEMORY_FACTS
    shard_settings: tuple[FleetShard, ...] = ()
    clusters: Annotated[tuple[FleetCluster, ...], Meta(max_length=MAX_CLUSTERS)]
    unlisted: Annotated[tuple[Unlisted, ...], Meta(max_length=MAX_CLUSTERS)] = ()


def new_fleet(shards: int, clusters: tuple[FleetCluster, ...]) -> Fleet:
    return Fleet(api_version=API_VERSION, kind="Fleet", shards=shards, clusters=clusters)


class Strategy(StrEnum):
    """Who places the clusters in a Plan."""

    BALLAST = "ballast"
    LEGACY = "argocd-legacy"
    ROUND_ROBIN = "argocd-round-robin"
    CONSISTENT_HASHING = "argocd-consistent-hashing"

    @property
    def algorithm(self) -> Algorithm | None:
        """The algorithm of Argo CD that this stands for, or None for Ballast's own planner."""
        return None if self is Strategy.BALLAST else Algorithm(self.removeprefix("argocd-"))


class Carried(Record, frozen=True):
    """What one shard carries."""

    clusters: int = 0
    apps: int = 0
    load: int = 0


class PlannedShard(Record, frozen=True):
    shard: int
    # Active, Draining, Critical, OutOfMemory or Gone.
    state: str
    weight: int
    fair_share: float
    bound: float
    before: Carried
    after: Carried
    memory: ShardMemory | None = None


class PlannedCluster(MibRecord, frozen=True):
    name: str
    server: str
    apps: int
    load: int
    shard: int
    reason: str
    # None for a first placement.
    previous_shard: int | None
    memory_mib: int | None = None


class PlannedMove(Record, frozen=True):
    name: str
    server: str
    apps: int
    source: int = field(name="from")
    to: int
    reason: str


class Summary(MibRecord, frozen=True):
    # After the plan no shard is over a bound, which is what the Balanced condition asks too.
    balanced: bool
    busiest_load: int
    # The most that any shard has, as a percentage of its part of the whole load by weight.
    peak_percent: int
    moved_clusters: int
    moved_apps: int
    busiest_mib: int | None = None
    # One for each cluster with Applications that moves, and for each one whose pod restarts.
    caches_built: int = 0


class Contender(Record, frozen=True):
    """One strategy's result on the fleet, and what it would move for one more shard."""

    strategy: Strategy
    summary: Summary
    loads: tuple[int, ...]
    one_more_shard: Summary | None


class Plan(Record, frozen=True, omit_defaults=True, kw_only=True):
    """Where a strategy puts each cluster, and what moves for that."""

    api_version: str
    kind: str
    strategy: Strategy
    summary: Summary
    shards: tuple[PlannedShard, ...]
    clusters: tuple[PlannedCluster, ...]
    moves: tuple[PlannedMove, ...]
    # The servers of the clusters that are too large for any shard's bound.
    oversized: tuple[str, ...]
    notes: tuple[str, ...]
    comparison: tuple[Contender, ...] = ()
    memory: MemoryForecast | None = None
    # The shards and the memory that the plan needs, as values for the argo-cd chart.
    helm_values: dict[str, Any] | None = None

    @property
    def count(self) -> int:
        """The number of shards that the plan is for."""
        return sum(row.state != "Gone" for row in self.shards)
