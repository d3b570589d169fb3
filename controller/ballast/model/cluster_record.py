"""What Ballast remembers of one cluster."""

import math
from collections.abc import Container
from enum import StrEnum
from typing import Self

from msgspec import field
from msgspec.structs import replace

from ballast.model.clock import SKEW_SECONDS, deadline, past
from ballast.model.memory import Footprint
from ballast.model.objects import Tally
from ballast.model.placement import Reason
from ballast.model.policy import Record
from ballast.model.settings import Settings

# So many restores within a short time make a cluster contested.
MAX_RESTORES = 3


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
