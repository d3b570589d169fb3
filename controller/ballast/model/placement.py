"""What the planner is asked, and what it answers."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

MAX_SHARDS = 1000


class Reason(StrEnum):
    """Why a cluster gets a shard. The values appear in Plans, Events and metric labels."""

    NEW_CLUSTER = "NewCluster"
    SHARD_GONE = "ShardGone"
    INVALID_SHARD = "InvalidShard"
    NO_OWNER = "NoOwner"
    OWNER_UNKNOWN = "OwnerUnknown"
    SHARD_CRITICAL = "ShardCritical"
    DRAIN = "Drain"
    PIN = "Pin"
    NOT_ALLOWED = "NotAllowed"
    SPREAD = "Spread"
    OVERLOAD = "Overload"
    FILL = "Fill"
    OPT_OUT = "OptOut"
    MEMORY = "Memory"
    OVER_CAPACITY = "OverCapacity"
    OUT_OF_MEMORY = "OutOfMemory"

    @property
    def rebalances(self) -> bool:
        """The move follows from the loads alone, so it waits until they are known and settled."""
        return self in (Reason.OVERLOAD, Reason.FILL, Reason.MEMORY, Reason.OVER_CAPACITY)


class Priority(StrEnum):
    """Which of a shard's two bounds holds where both cannot."""

    LOAD_ALONE = "LoadAlone"
    LOAD_FIRST = "LoadFirst"
    MEMORY_FIRST = "MemoryFirst"


class Item(Struct, frozen=True, gc=False):
    """A cluster, as much of it as placement needs."""

    key: str
    load: int
    # None if it is new. A number that no Slot has means that its shard is gone.
    shard: int | None = None
    # Where it must be, whatever that shard's state. Immovable load is pinned where it is.
    pin: int | None = None
    allowed: frozenset[int] | None = None
    # Members of one group are kept on different shards, as far as there are shards.
    group: str | None = None
    # Syncing or lately moved: others move first, if that costs little more.
    reluctant: bool = False
    # The MiB that it adds to its pod.
    memory: int = 0


class Slot(Struct, frozen=True):
    """A shard, as much of it as placement needs."""

    shard: int
    # Sets the fair share and the bound. With 0 the shard keeps what it has and takes nothing.
    weight: int = 1
    # A lower weight that only limits what the shard takes on, never what it keeps.
    intake: int | None = None
    # Set where every cluster that can leave must, and the reason that those moves carry.
    emptying: Reason | None = None
    # The MiB that its pod has for clusters. None: it has no limit.
    capacity: int | None = None
    # Its pod was killed for memory, and the likeliest cause must not reach another.
    keeps_largest: bool = False


class Bounds(Struct, frozen=True):
    fair_share: Mapping[int, float]
    bound: Mapping[int, float]
    giants: frozenset[str]


class Placement(Struct, frozen=True):
    shards: Mapping[str, int]
    # For exactly the items whose shard is new or changed.
    reasons: Mapping[str, Reason]
    fair_share: Mapping[int, float]
    bound: Mapping[int, float]
    # Clusters too large for any shard's bound.
    giants: frozenset[str]
    # The same three for memory, unless the load alone was planned.
    memory: Bounds | None = None
    # The clusters that should move and fit nowhere, each with the MiB that its best target lacks.
    stranded: Mapping[str, int] = {}


class Algorithm(StrEnum):
    """Argo CD's own ways to place a cluster whose Secret has no shard."""

    LEGACY = "legacy"
    ROUND_ROBIN = "round-robin"
    CONSISTENT_HASHING = "consistent-hashing"


class Registration(Struct, frozen=True):
    """A cluster as Argo CD's algorithms see it. The implicit local cluster has an empty uid."""

    server: str
    uid: str
    # Argo CD counts only the Applications whose destination.server is exactly this server.
    apps: int
