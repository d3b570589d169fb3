"""What Ballast remembers across restarts: the content of the ballast-state ConfigMap."""

import math
from collections.abc import Container, Iterable
from enum import StrEnum
from typing import Self

from msgspec import field
from msgspec.structs import replace

from ballast.model.memory import Costs, Footprint
from ballast.model.objects import Tally
from ballast.model.placement import Algorithm, Reason
from ballast.model.policy import Record
from ballast.model.settings import Settings

# Replicas' clocks may differ by this much. No deadline is ever stored further ahead than that.
SKEW_SECONDS = 60
LONGEST_WAIT_SECONDS = 3600 + SKEW_SECONDS

# So many restores within a short time make a cluster contested.
MAX_RESTORES = 3


class Health(StrEnum):
    PASSING = "passing"
    WARNING = "warning"
    CRITICAL = "critical"


class PodSymptom(StrEnum):
    """The worst thing that can be seen of a shard's pod."""

    WELL = "well"
    PROBE_FAILING = "probe failing"
    CRASHED = "crashed"
    UNREADY = "unready"
    DOWN = "down"


def past(moment: float, now: float) -> float:
    """The time of something that has happened. A clock that was ahead must not block for long."""
    return now if moment > now + SKEW_SECONDS else moment


def deadline(moment: float, now: float) -> float:
    return 0 if moment > now + LONGEST_WAIT_SECONDS else moment


class Change(StrEnum):
    """What a write of data.shard amounts to."""

    RECORD = "Pin"  # the shard where the cluster already runs, which leaves it movable
    PLACE = "Place"  # a new cluster's first shard
    RESTORE = "Restore"  # Ballast's value, after another writer took it away
    ALIGN = "Align"  # one more Secret of the same server
    REPAIR = "Repair"  # a move away from no valid owner, ahead of the budget
    MOVE = "Move"  # under the budget
    RELEASE = "Release"  # a move back to where Argo CD puts it, by removing the value


class Intent(Record, frozen=True, omit_defaults=True):
    """A write, recorded before it is sent, so that a crash cannot lose it."""

    change: Change
    at: float
    to: int
    source: int | None = None
    reason: Reason | None = None
    detail: str = ""
    leaves_failing_shard: bool = field(default=False, name="flight")
    # The cluster's newest reconciliation before the write.
    reconciled_at: float = 0
    # One end of it is a guess, so it may be a move even if both ends are the same.
    guessed: bool = False
    during_sync: bool = False

    @property
    def value(self) -> int | None:
        """What data.shard will be."""
        return None if self.change is Change.RELEASE else self.to

    @property
    def paced(self) -> bool:
        return self.change is Change.MOVE or (self.change is Change.RELEASE and not self.stays)

    @property
    def stays(self) -> bool:
        return self.source == self.to and not self.guessed

    @property
    def moves(self) -> bool:
        return self.paced or self.change is Change.REPAIR


class Handover(Record, frozen=True, omit_defaults=True):
    """The cluster's last move."""

    at: float
    to: int
    reason: Reason
    source: int | None = None
    left_failing_shard: bool = field(default=False, name="flight")
    # A reconciliation later than this is the new owner's. Argo CD records whole seconds.
    after: float = 0
    confirmed: bool = False
    nudged: bool = False
    # Further nudges, each for an error that the former owner left, and when the last one went.
    renudges: int = 0
    nudged_at: float = 0
    # No Application could have confirmed it, so none was waited for.
    unwitnessed: bool = False
    # It may have come from any shard.
    guessed: bool = False
    during_sync: bool = False

    def may_be_from(self, shards: Container[int | None]) -> bool:
        return self.guessed or self.source in shards

    def as_confirmed(self) -> Self:
        return replace(self, confirmed=True)

    def as_nudged(self, now: float) -> Self:
        return replace(self, nudged=True, nudged_at=now, renudges=self.renudges + self.nudged)

    def as_of(self, now: float) -> Self:
        if max(self.at, self.nudged_at) <= now + SKEW_SECONDS:
            return self
        at, nudged_at = past(self.at, now), past(self.nudged_at, now)
        after = self.after if at == self.at else math.ceil(now)
        return replace(self, at=at, after=after, nudged_at=nudged_at)


class Target(Record, frozen=True):
    shard: int
    reason: Reason


class ClusterRecord(Record, frozen=True, omit_defaults=True, gc=False):
    """All that is remembered of one cluster. It changes only through these methods."""

    # The value that Ballast last wrote.
    shard: int | None = None
    # It came after Ballast first started, and has no shard yet.
    arriving: bool = False
    intent: Intent | None = None
    handover: Handover | None = None
    # Its part in a plan that is under way.
    target: Target | None = None
    # Since when its move has waited for a sync.
    syncing_since: float | None = field(default=None, name="busySince")
    restores: tuple[float, ...] = ()
    contested_until: float = 0
    # The Secrets that those restores were for, and who was undoing them at the back-off.
    restored_on: str = ""
    other_writer: str = field(default="", name="rival")
    quarantined_until: float = 0
    misclaimed_since: float | None = None
    # The last good settings, without overrides.
    settings: Settings | None = None
    # The last good signals.
    resources: float | None = None
    cached_objects: float | None = None
    reconcile_seconds: float | None = None
    gone_at: float | None = None
    # Another tool's manifest has the key, but with no valid shard, so it is no pin.
    overrules_manifest: bool = False
    footprint: Footprint | None = None
    # For admission: where it runs, while that is not by a value of Ballast's.
    seen_on: int | None = None

    @property
    def last_shard(self) -> int | None:
        return self.seen_on if self.shard is None else self.shard

    def as_of(self, now: float) -> Self:
        return replace(
            self,
            intent=self.intent and replace(self.intent, at=past(self.intent.at, now)),
            handover=self.handover and self.handover.as_of(now),
            syncing_since=self.syncing_since and past(self.syncing_since, now),
            restores=tuple(past(at, now) for at in self.restores),
            contested_until=deadline(self.contested_until, now),
            quarantined_until=deadline(self.quarantined_until, now),
            misclaimed_since=self.misclaimed_since and past(self.misclaimed_since, now),
        )

    def intending(self, intent: Intent | None) -> Self:
        return replace(self, intent=intent)

    def landed(self, intent: Intent, now: float, tally: Tally) -> Self:
        record = replace(self, intent=None, arriving=False)
        if intent.change is not Change.ALIGN:
            record = record.owning(intent.value)
        if intent.change in (Change.RESTORE, Change.ALIGN):
            record = replace(record, restores=(*self.restores, now)[-MAX_RESTORES:])
        if intent.moves and intent.reason:
            handover = Handover(
                at=now,
                to=intent.to,
                reason=intent.reason,
                source=intent.source,
                left_failing_shard=intent.leaves_failing_shard,
                # Whatever came before the write was seen may be the old owner's work.
                after=max(intent.reconciled_at, tally.reconciled_at, math.ceil(now)),
                confirmed=not tally.witnesses or intent.stays,
                unwitnessed=tally.apps > 0 and not tally.witnesses,
                guessed=intent.guessed,
                during_sync=intent.during_sync,
            )
            record = replace(record, handover=handover, target=None, syncing_since=None)
        return record

    def owning(self, shard: int | None) -> Self:
        return replace(self, shard=shard)

    def disowned(self) -> Self:
        return replace(self, shard=None, overrules_manifest=False)

    def overruling_manifest(self) -> Self:
        return replace(self, overrules_manifest=True)

    def released(self) -> Self:
        return replace(self, shard=None, intent=None, target=None)

    def arrived(self) -> Self:
        return replace(self, arriving=False)

    def departed(self, now: float) -> Self:
        return replace(self, gone_at=past(self.gone_at or now, now), target=None)

    def returned(self) -> Self:
        return replace(self, gone_at=None)

    def starting_over(self, arriving: bool) -> Self:
        return replace(self, shard=None, intent=None, arriving=arriving)

    def uncontested(self) -> Self:
        return replace(self, contested_until=0, restores=())

    def on_new_secrets(self, uids: str) -> Self:
        return replace(self.uncontested(), restored_on=uids)

    def contested(self, until: float, by: str) -> Self:
        return replace(self, contested_until=until, restores=(), other_writer=by)

    def quarantined(self, until: float) -> Self:
        return replace(self, quarantined_until=until)

    def accepting(self, settings: Settings | None) -> Self:
        return replace(self, settings=settings)

    def measured(
        self, resources: float | None, objects: float | None, seconds: float | None
    ) -> Self:
        return replace(self, resources=resources, cached_objects=objects, reconcile_seconds=seconds)

    def seen(self, shard: int | None) -> Self:
        return replace(self, seen_on=shard)

    def sized(self, footprint: Footprint) -> Self:
        return replace(self, footprint=footprint)

    def handed_over(self, handover: Handover) -> Self:
        return replace(self, handover=handover)

    def misclaimed(self, since: float | None) -> Self:
        return replace(self, misclaimed_since=since)

    def awaiting_sync(self, since: float | None) -> Self:
        return replace(self, syncing_since=since)

    def bound_for(self, target: Target | None) -> Self:
        return replace(self, target=target)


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
