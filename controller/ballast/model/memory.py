"""What clusters cost a controller pod in resident MiB. See docs/internals/architecture.md."""

from collections.abc import Iterable, Mapping
from typing import Annotated

from msgspec import Struct, field
from msgspec.structs import replace

from ballast.model.placement import Priority, Slot
from ballast.model.policy import Record, doc

MIB = 2**20
# The kinds that a cluster without CRDs has watched.
BUILT_IN_KINDS = 58
# Every pod lists every Application, whichever shard runs it.
PER_LISTED_APPLICATION = 0.03


class Costs(Record, frozen=True, omit_defaults=True):
    """The defaults are a start, which the pods' own figures correct."""

    base: float = 105
    per_cluster: float = 18
    per_added_kind: float = 0.25
    per_application: float = 0.7
    per_object: float = 0.0014

    def of_empty_pod(self, fleet_apps: int) -> int:
        # In coarse steps, so that one more Application does not change every shard's figure.
        listed = float(f"{PER_LISTED_APPLICATION * fleet_apps:.2g}") // 5 * 5
        return round(self.base + listed)

    def of_cluster(self, apps: int, added_kinds: float = 0, objects: float = 0) -> float:
        """Argo CD builds no cache for a cluster without Applications."""
        return apps and (
            self.per_cluster
            + self.per_added_kind * added_kinds
            + self.per_application * apps
            + self.per_object * objects
        )


class Footprint(Record, frozen=True, omit_defaults=True, gc=False):
    """What is known of one cluster's memory, beside its Applications."""

    added_kinds: int = 0
    objects: int = 0
    # What it takes, as a multiple of what the costs come to.
    factor: float = 1
    measured: bool = False
    # After a kill: what it must have taken at the least, and until when that is believed.
    least: int = 0
    least_until: float = 0

    def size(self, costs: Costs, apps: int) -> float:
        return self.factor * costs.of_cluster(apps, self.added_kinds, self.objects)


class ShardMemory(Record, frozen=True, omit_defaults=True, kw_only=True):
    """Each figure is for the whole pod, with what it takes when it has no cluster."""

    mib: Annotated[int, doc("What it uses between bursts.")] = field(name="nowMiB")
    target_mib: Annotated[int, doc("The same after the plan.")] = field(name="targetMiB")
    measured: Annotated[bool, doc("False for an estimate.")]
    bound_mib: Annotated[int | None, doc("The most that it should use, if memory is balanced.")] = (
        field(default=None, name="boundMiB")
    )
    capacity_mib: Annotated[int | None, doc("No move takes it past this.")] = field(
        default=None, name="capacityMiB"
    )
    limit_mib: Annotated[int | None, doc("Its container's limit.")] = field(
        default=None, name="limitMiB"
    )

    @property
    def over_the_bound(self) -> bool:
        return self.bound_mib is not None and self.mib > self.bound_mib

    def past_capacity(self, mib: int) -> bool:
        return self.capacity_mib is not None and mib > self.capacity_mib


class MemoryForecast(Record, frozen=True, kw_only=True):
    """The fleet's memory once a plan has been carried out."""

    measured: Annotated[bool, doc("False while most of it is an estimate.")]
    priority: Annotated[Priority, doc("Which bound holds where both cannot.")]
    base_mib: Annotated[int, doc("What a pod with no cluster uses.")] = field(name="baseMiB")
    limit_mib: Annotated[int | None, doc("The lowest of the pods' limits.")] = field(
        default=None, name="limitMiB"
    )
    needed_limit_mib: Annotated[int, doc("The limit that keeps every pod within its capacity.")] = (
        field(name="neededLimitMiB")
    )
    failover_limit_mib: Annotated[int | None, doc("The same with any one shard lost.")] = field(
        default=None, name="failoverLimitMiB"
    )
    survives_shard_loss: Annotated[
        bool | None, doc("The others can hold any one shard's clusters. Absent with no limit.")
    ] = None
    missing_mib: Annotated[int, doc("What the pods lack to hold their clusters.")] = field(
        name="missingMiB"
    )
    shards_would_help: Annotated[
        bool | None, doc("While memory is missing: no cluster alone is too large for a pod.")
    ] = None

    @property
    def basis(self) -> str:
        return basis(self.measured)

    @property
    def remedy(self) -> str:
        higher = f"Raise the controller's memory limit to {self.needed_limit_mib:,} MiB"
        if self.shards_would_help:
            return f"{higher}, or add shards."
        return f"{higher}. More shards cannot help, since one cluster alone is too large for a pod."

    @property
    def verdict(self) -> str:
        has = "none is known" if self.limit_mib is None else f"it is {self.limit_mib:,} MiB"
        needs = f"The pods need a memory limit of {self.needed_limit_mib:,} MiB; {has}."
        if self.failover_limit_mib is None:
            return f"{needs} With one working shard, the fleet does not survive its loss."
        takes = f"a limit of {self.failover_limit_mib:,} MiB"
        if self.survives_shard_loss is None:
            return f"{needs} To survive the loss of any one shard takes {takes}."
        if self.survives_shard_loss:
            return (
                f"{needs} The fleet survives the loss of any one shard; for that it needs {takes}."
            )
        return (
            f"{needs} The fleet would not survive the loss of a shard; for that it needs {takes}."
        )


def basis(measured: bool) -> str:
    return "measured" if measured else "estimated"


def mostly_measured(sizes: Iterable[tuple[int, bool]]) -> bool:
    """By MiB, so that a new cluster or one silent pod does not change which bound comes first."""
    balance = sum(size if measured else -size for size, measured in sizes)
    return balance > 0


def priority_of(measured: bool, limited: bool) -> Priority:
    """A measured capacity is a safe fence, so load can lead. An estimated one is not."""
    if measured:
        return Priority.LOAD_FIRST if limited else Priority.MEMORY_FIRST
    return Priority.MEMORY_FIRST if limited else Priority.LOAD_ALONE


def capacity_of(limit_mib: int, limit_percent: int) -> int:
    return limit_mib * limit_percent // 100


class PodLimits(Struct, frozen=True):
    """What is known of the pods' memory before any plan."""

    measured: bool
    priority: Priority
    base: int
    # By shard, where there is one.
    limits: Mapping[int, int]
    limit_percent: int

    def with_capacity(self, slot: Slot) -> Slot:
        if (limit := self.limits.get(slot.shard)) is None:
            return slot
        return replace(slot, capacity=capacity_of(limit, self.limit_percent) - self.base)
