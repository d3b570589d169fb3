"""The input and the result of placing clusters on shards.

Ballast's solver, `ballast.placement.place`, takes Items and Slots and returns a Placement.
Argo CD's own algorithms, which Ballast must be able to predict, take Registrations.
"""

import math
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
        """Whether the move follows from load or memory alone.

        Such a move waits until the figures are known and have settled.
        """
        return self.only_balances or self is Reason.OVER_CAPACITY

    @property
    def only_balances(self) -> bool:
        """Whether nobody has asked for the move, and nothing is at risk without it."""
        return self in (Reason.OVERLOAD, Reason.FILL, Reason.MEMORY)


class Priority(StrEnum):
    """What is balanced."""

    BOTH = "Both"
    LOAD_ALONE = "LoadAlone"

    @classmethod
    def _missing_(cls, value: object) -> "Priority | None":
        """Read the two values that earlier releases stored where both were balanced."""
        return cls.BOTH if value in ("LoadFirst", "MemoryFirst") else None


class Item(Struct, frozen=True, gc=False):
    """What the solver places: a cluster, or whatever else a caller spreads over shards."""

    key: str
    load: int
    # Where it is now, or None if it is new. A number that no Slot has means that its shard is gone.
    shard: int | None = None
    # If this is set, the solver may not choose the item's shard. It gives the item this one,
    # whatever the shard's state, unless the item would have to move there and does not fit.
    #
    # This is not the user's pin, which is only one of the causes. Others are a hold, a quarantine,
    # a shard that was set by hand or cannot be written, and a move that the solver holds back.
    # Code that needs the cause must ask the cluster's Restriction.
    fixed_shard: int | None = None
    # The shards that it may be on. None allows all of them.
    allowed: frozenset[int] | None = None
    # Members of one group are kept on different shards, as far as there are shards.
    group: str | None = None
    # It is syncing or has lately moved, so other items move in its place if that costs little more.
    reluctant: bool = False
    # The MiB that it adds to its pod.
    memory: int = 0


class Slot(Struct, frozen=True):
    """A shard, as the solver sees it."""

    shard: int
    # Sets the fair share and the bound. With 0 the shard keeps what it has and takes nothing.
    weight: int = 1
    # A lower weight that only limits what the shard takes on, never what it keeps.
    intake: int | None = None
    # If this is set, every cluster that can leave the shard must, and its move has this reason.
    emptying: Reason | None = None
    # The MiB that its pod has for clusters, or None if the pod has no memory limit. It is negative
    # if the limit is too low even for a pod without clusters.
    capacity: int | None = None

    def room(self, used: float = 0) -> float:
        """Return the MiB that the pod has left while its clusters take `used` MiB.

        A cluster fits if its memory is at most this. The room is infinite in a pod without a
        limit, and negative in one that is past its capacity.
        """
        return math.inf if self.capacity is None else self.capacity - used


class Bounds(Struct, frozen=True):
    """Each shard's fair share and bound in one measure, and the keys of the oversized items."""

    fair_share: Mapping[int, float]
    bound: Mapping[int, float]
    giants: frozenset[str]


class Placement(Struct, frozen=True):
    """The solver's result. Items are known by their keys, and shards by their numbers."""

    shards: Mapping[str, int]
    # For exactly the items whose shard is new or changed.
    reasons: Mapping[str, Reason]
    # These three are the Bounds of load. A giant is an item too large for any shard's bound.
    fair_share: Mapping[int, float]
    bound: Mapping[int, float]
    giants: frozenset[str]
    # None if the load alone was planned.
    memory: Bounds | None = None
    # The items that must move and stay for want of room, each with the MiB that its target lacks.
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
