"""What clusters cost a controller pod in resident MiB, and the records that report it.

A pod uses a base, and each of its clusters adds the size of its cache. `Costs` estimates both for
the whole fleet, and a `Footprint` holds what is known of one cluster. Both are stored in the state,
and decide/calibration.py corrects them. `ShardMemory` and `MemoryForecast` are parts of the report,
the status and a Plan. capacity.py says how much of this a pod can hold, and
docs/internals/architecture.md where the default costs come from.
"""

import re
from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import field

from ballast.model.messages import counted
from ballast.model.placement import Priority
from ballast.model.policy import Record, doc

MIB = 2**20
# How many kinds Argo CD watches in a cluster that has no CRDs.
BUILT_IN_KINDS = 58
# Every pod lists every Application, whichever shard runs it.
_PER_LISTED_APPLICATION = 0.03


def _key_of(name: str) -> str:
    """Return a field's key in JSON and YAML, such as limitMiB for limit_mib."""
    return re.sub(r"_(.)", lambda found: found[1].upper(), name.replace("_mib", "MiB"))


class MibRecord(Record, frozen=True, rename=_key_of):
    """A Record whose keys spell the unit as MiB, where plain camelCase would give Mib."""


class Costs(Record, frozen=True, omit_defaults=True):
    """The MiB of an empty pod, and of each thing in a cluster. The defaults are a first guess."""

    base: float = 105
    per_cluster: float = 18
    per_added_kind: float = 0.25
    per_application: float = 0.7
    per_object: float = 0.0014

    def of_empty_pod(self, fleet_apps: int) -> int:
        """Return the MiB of a pod without clusters, in a fleet of this many Applications."""
        # The steps are coarse, so that one more Application does not change every shard's figure.
        listed = float(f"{_PER_LISTED_APPLICATION * fleet_apps:.2g}") // 5 * 5
        return round(self.base + listed)

    def of_cluster(self, apps: int, added_kinds: float = 0, objects: float = 0) -> float:
        """Return a cluster's MiB. Without Applications that is 0: Argo CD builds it no cache."""
        return apps and (
            self.per_cluster
            + self.per_added_kind * added_kinds
            + self.per_application * apps
            + self.per_object * objects
        )


class Footprint(Record, frozen=True, omit_defaults=True, gc=False):
    """What is known of one cluster's memory, beside its Applications."""

    # The kinds that are watched beyond the built-in ones, and the objects that are cached.
    added_kinds: int = 0
    objects: int = 0
    # The cluster's size, as a multiple of what the costs alone predict.
    factor: float = 1
    # The cluster has been part of a pod's steady reading.
    measured: bool = False

    def size(self, costs: Costs, apps: int) -> float:
        """Return the cluster's MiB by these costs."""
        return self.factor * costs.of_cluster(apps, self.added_kinds, self.objects)


class ShardMemory(MibRecord, frozen=True, omit_defaults=True, kw_only=True):
    """The memory of one shard's pod. Each figure is for the whole pod, and includes its base."""

    mib: Annotated[int, doc("What it needs between bursts.")] = field(name="nowMiB")
    peak_mib: Annotated[int | None, doc("The most that it is known to have used.")] = None
    target_mib: Annotated[int, doc("What it needs between bursts after the plan.")]
    measured: Annotated[bool, doc("False unless the pod reports the same.")]
    bound_mib: Annotated[int | None, doc("The most that it should use, if memory is balanced.")] = (
        None
    )
    capacity_mib: Annotated[int | None, doc("No move takes it past this.")] = None
    limit_mib: Annotated[int | None, doc("Its container's limit.")] = None

    def past_capacity(self, mib: int) -> bool:
        """Return whether the pod would be past its capacity if it used `mib` in all."""
        return self.capacity_mib is not None and mib > self.capacity_mib


class GoMemLimit(MibRecord, frozen=True):
    """A memory limit, and the GOMEMLIMIT that makes it enough."""

    limit_mib: Annotated[int, doc("The container's memory limit.")]
    go_mem_limit_mib: Annotated[int, doc("The variable GOMEMLIMIT.")]


# Every forecast has these figures. Only the policy's status lacks them, where memory is off.
_ABSENT: Any = None


class MemoryForecast(MibRecord, frozen=True, kw_only=True):
    """The fleet's memory once a plan has been carried out."""

    measured: Annotated[bool, doc("False while most of it is an estimate.")]
    priority: Annotated[Priority, doc("What is balanced: load and memory, or the load alone.")]
    base_mib: Annotated[int, doc("What a pod with no cluster uses.")] = _ABSENT
    limit_mib: Annotated[int | None, doc("The lowest of the pods' limits.")] = None
    go_mem_limit_mib: Annotated[int | None, doc("The pods' GOMEMLIMIT, if it takes effect.")] = None
    needed_limit_mib: Annotated[
        int, doc("The limit that survives a restart and a burst, with the present Go settings.")
    ] = _ABSENT
    with_go_mem_limit: Annotated[
        GoMemLimit | None, doc("The smaller limit that does with GOMEMLIMIT. Absent if none.")
    ] = None
    lower_bound: Annotated[
        bool, doc("The limits come from an estimate alone, and the pods may need far more.")
    ] = False
    failover_limit_mib: Annotated[
        int | None, doc("The limit that is needed with any one shard lost.")
    ] = None
    survives_shard_loss: Annotated[
        bool | None, doc("The others can take any one shard's clusters. Absent with no limit.")
    ] = None
    confined_clusters: Annotated[int | None, doc("How many clusters cannot leave their shard.")] = (
        None
    )
    missing_mib: Annotated[int, doc("What the pods lack to hold their clusters.")] = _ABSENT
    shards_would_help: Annotated[
        bool | None,
        doc("While memory is missing: no cluster alone is too large for a pod. Absent if unknown."),
    ] = None

    @property
    def remedy(self) -> str:
        """What to do about missing memory, in a sentence or two."""
        if (tight := self.with_go_mem_limit) and self.go_limit_is_too_low:
            return f"Raise the controller's GOMEMLIMIT to {tight.go_mem_limit_mib}MiB or more."
        higher = f"Raise the controller's memory limit to {self.size(self.needed_limit_mib)}"
        if self.shards_would_help is not False:
            return f"{higher}, or add shards."
        return f"{higher}. More shards cannot help, since one cluster alone is too large for a pod."

    @property
    def go_limit_is_too_low(self) -> bool:
        """Whether memory is missing for GOMEMLIMIT alone, since the limit itself would do."""
        enough = self.limit_mib is None or self.needed_limit_mib <= self.limit_mib
        return bool(
            self.missing_mib and self.with_go_mem_limit and enough and self.go_mem_limit_mib
        )

    def size(self, mib: int) -> str:
        """Return a limit in words, which say so if it is only a lower bound."""
        return f"{'at least ' if self.lower_bound else ''}{mib:,} MiB"

    @property
    def verdict(self) -> str:
        """Which limit the pods need, and whether the fleet survives the loss of a shard."""
        has = "no limit is known" if self.limit_mib is None else f"it is {self.limit_mib:,} MiB"
        needs = f"The pods need a memory limit of {self.size(self.needed_limit_mib)}; {has}."
        if tight := self.with_go_mem_limit:
            needs += (
                f" With GOMEMLIMIT={tight.go_mem_limit_mib}MiB, {tight.limit_mib:,} MiB will do."
            )
        if self.lower_bound:
            needs += " That is a lower bound: real pods can need several times an estimate."
        return f"{needs} {self._after_a_loss}"

    @property
    def _after_a_loss(self) -> str:
        if self.failover_limit_mib is None:
            return "With one working shard, the fleet does not survive its loss."
        limit = f"a limit of {self.size(self.failover_limit_mib)}"
        if self.confined_clusters:
            return (
                f"{counted(self.confined_clusters, 'cluster')} cannot move, and would wait for a "
                f"lost shard to return. For the rest to fail over takes {limit}."
            )
        if self.survives_shard_loss is None or (self.survives_shard_loss and self.lower_bound):
            return f"To survive the loss of any one shard takes {limit}."
        if self.survives_shard_loss:
            return f"The fleet survives the loss of any one shard; for that it needs {limit}."
        return f"The fleet may not survive the loss of a shard; for that it needs {limit}."


def basis(measured: bool) -> str:
    """Return the word that tells the user how a figure was found."""
    return "measured" if measured else "estimated"


def mostly_measured(sizes: Iterable[tuple[int, bool]]) -> bool:
    """Return whether over half of the MiB are measured, given each size and whether it is.

    Counting MiB keeps a new cluster, or one silent pod, from changing the answer.
    """
    return sum(size if measured else -size for size, measured in sizes) > 0
