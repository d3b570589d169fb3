"""What Ballast remembers across restarts: the content of the ballast-state ConfigMap."""

from collections.abc import Container, Iterable
from enum import StrEnum
from typing import Self

from msgspec import field
from msgspec.structs import replace

from ballast.model.clock import past
from ballast.model.cluster_record import (
    ClusterRecord,
)
from ballast.model.health import Health, PodSymptom
from ballast.model.memory import Costs
from ballast.model.placement import Algorithm
from ballast.model.policy import Record


class ShardRecord(Record, frozen=True, omit_defaults=True):
    health: Health = Health.PASSING
    symptom: PodSymptom = field(default=PodSymptom.WELL, name="sign")
    # When it entered this health, and when its pod was last seen to stop being ready.
    since: float = 0
    unready_since: float | None = None
    returned_at: float = 0
    # Kept while the pod is between Nodes, so that a restart changes no weight.
    multiplier: float = 1
    # When its pod was killed for memory, for as long as that counts.
    killed_at: float = 0

    def showing(self, symptom: PodSymptom, unready_since: float | None, multiplier: float) -> Self:
        return replace(self, symptom=symptom, unready_since=unready_since, multiplier=multiplier)

    def as_of(self, now: float) -> Self:
        return replace(
            self,
            since=past(self.since, now),
            unready_since=self.unready_since and past(self.unready_since, now),
            returned_at=past(self.returned_at, now),
            killed_at=past(self.killed_at, now),
        )

    def killed(self, at: float) -> Self:
        return replace(self, killed_at=at)

    def turned(self, health: Health, now: float, returned: bool) -> Self:
        returned_at = now if returned else self.returned_at
        return replace(self, health=health, since=now, returned_at=returned_at)


class Phase(StrEnum):
    PREPARING = "Preparing"
    WAITING_FOR_SYNCS = "WaitingForSyncs"
    PATCHING = "Patching"
    ROLLING_OUT = "RollingOut"
    DONE = "Done"
    REVERTED = "Reverted"


class Resize(Record, frozen=True):
    source: int
    to: int
    phase: Phase
    since: float
    # Of the patched object, before the patch.
    generation: int = 0
    # What the variable is to be, if not the new count.
    ceiling: int = 0

    @property
    def variable(self) -> int:
        return self.ceiling or self.to

    @property
    def draining(self) -> bool:
        return self.phase not in (Phase.DONE, Phase.REVERTED)

    def entering(self, phase: Phase, now: float, generation: int = 0) -> Self:
        return replace(self, phase=phase, since=now, generation=generation)


class PendingResize(Record, frozen=True):
    """Since when the recommendation has stayed on one side of the shard count."""

    grow: bool
    since: float
    # Before a scale-down: the highest recommendation since then.
    shards: int = 0


class State(Record, frozen=True, omit_defaults=True):
    clusters: dict[str, ClusterRecord] = {}
    shards: dict[int, ShardRecord] = {}
    drains: tuple[int, ...] = ()
    # When the moves of the current budget window landed.
    moves: tuple[float, ...] = ()
    next_record_at: float = field(default=0, name="nextPinAt")
    # The usable shard count, and when it last changed.
    count: int = 0
    count_since: float = 0
    # When a cluster last vanished. It may only be being replaced.
    departure_at: float = 0
    # The count came from a workload, and not from spec.shards.
    discovered: bool = False
    # The count that each running container read, where its spec does not show it.
    pod_counts: dict[str, int] = field(default_factory=dict, name="beliefs")
    # The progress of a rollout, and when it last made some.
    rollout: str = ""
    rollout_since: float = 0
    # The shards and constraints that the plan under way was made for.
    layout: str = ""
    pending_resize: PendingResize | None = field(default=None, name="wish")
    resize: Resize | None = None
    # The pods' settings showed this algorithm, and their metrics showed that they run another.
    disproved: Algorithm | None = None
    memory_costs: Costs = Costs()
    # The variable is at this ceiling, which the policy may no longer name.
    ceiling: int = 0
    # When Applications of shared clusters were moved, and how many.
    app_moves: tuple[tuple[float, int], ...] = ()
    # The UID of the ShardPolicy that had spec.scaling.shards, unless the field was removed from it.
    asked_by: str = ""

    def as_of(self, now: float) -> Self:
        """Without times from a clock that was ahead. Each cluster's record is mended when read."""
        pending, resize = self.pending_resize, self.resize
        return replace(
            self,
            shards={number: each.as_of(now) for number, each in self.shards.items()},
            moves=tuple(past(at, now) for at in self.moves),
            next_record_at=past(self.next_record_at, now),
            count_since=past(self.count_since, now),
            departure_at=past(self.departure_at, now),
            rollout_since=past(self.rollout_since, now),
            pending_resize=pending and replace(pending, since=past(pending.since, now)),
            resize=resize and replace(resize, since=past(resize.since, now)),
        )

    def with_drains(self, drains: Iterable[int]) -> Self:
        return replace(self, drains=tuple(sorted(drains)))

    def releasing(self, servers: Container[str]) -> Self:
        records = {
            s: each.released() if s in servers else each for s, each in self.clusters.items()
        }
        return replace(self, clusters=records)
