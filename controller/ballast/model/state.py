"""What Ballast remembers across restarts, which is the content of the ConfigMap ballast-state.

These types are a stored format. Where a field has a `name`, that is its key in the stored form, and
it cannot change. A new field needs a default.

Each `as_of` method mends times from a replica whose clock was ahead, so that they do not hold up
moves for long.
"""

import math
from collections.abc import Container, Iterable, Mapping
from enum import StrEnum
from typing import Self, TypeVar

from msgspec import field
from msgspec.structs import replace

from ballast.model.history import Entry
from ballast.model.memory import Costs, Footprint
from ballast.model.objects import Tally
from ballast.model.placement import Algorithm, Reason
from ballast.model.policy import Record
from ballast.model.settings import Settings

T = TypeVar("T", bound=Record)

# The clocks of two replicas may differ by this much.
SKEW_SECONDS = 60
# No back-off and no quarantine ends further ahead than this.
LONGEST_WAIT_SECONDS = 3600 + SKEW_SECONDS

# So many restores within a short time make a cluster contested.
MAX_RESTORES = 3


class Health(StrEnum):
    """A shard's health. A warning shard takes less work, and a critical one is emptied."""

    PASSING = "passing"
    WARNING = "warning"
    CRITICAL = "critical"


class PodSymptom(StrEnum):
    """The worst thing that can be seen of a shard's pod."""

    WELL = "well"
    # It is ready, but fails its probe or has stopped working.
    UNRESPONSIVE = "probe failing"
    CRASHED = "crashed"
    UNREADY = "unready"
    DOWN = "down"


def past(moment: float, now: float) -> float:
    """Return the stored time of a past event, or `now` if it lies too far in the future."""
    return now if moment > now + SKEW_SECONDS else moment


def _mended(record: T, now: float, *times: str) -> T:
    """Return the record with `now` for each of these times that lies too far in the future."""
    ahead = [name for name in times if (getattr(record, name) or 0) > now + SKEW_SECONDS]
    return replace(record, **dict.fromkeys(ahead, now)) if ahead else record


def deadline(moment: float, now: float) -> float:
    """Return a stored deadline, or 0 if it lies further ahead than any that Ballast sets."""
    return 0 if moment > now + LONGEST_WAIT_SECONDS else moment


class Change(StrEnum):
    """What a write of data.shard amounts to. Only moves and releases count against the budget."""

    # Write the shard where the cluster already runs. It stays movable, in spite of the stored name.
    RECORD = "Pin"
    # Give a new cluster its first shard.
    PLACE = "Place"
    # Put Ballast's value back, after another writer took it away.
    RESTORE = "Restore"
    # Copy the shard to one more Secret of the same server.
    ALIGN = "Align"
    # Give an owner to a cluster whose shard is gone or invalid.
    REPAIR = "Repair"
    # Take the cluster from one working owner to another.
    MOVE = "Move"
    # Remove the value, so that Argo CD's own algorithm places the cluster again.
    RELEASE = "Release"


class Intent(Record, frozen=True, omit_defaults=True):
    """A write of data.shard, which is saved before it is sent so that no crash loses it."""

    change: Change
    at: float
    to: int
    source: int | None = None
    reason: Reason | None = None
    detail: str = ""
    leaves_failing_shard: bool = field(default=False, name="flight")
    # If it leaves a pod that crashed: how long the next must run with it to clear it.
    trial_seconds: float = 0
    # The time of the cluster's newest reconciliation before the write.
    reconciled_at: float = 0
    # `source` or `to` is a guess, so the write may be a move even where the two are equal.
    guessed: bool = False
    during_sync: bool = False
    # For the history: the ID of its plan, and since when the pod that it leaves has been unready.
    plan: str = ""
    unready_since: float | None = None

    @property
    def value(self) -> int | None:
        """What data.shard will be, or None if it is to be removed."""
        return None if self.change is Change.RELEASE else self.to

    @property
    def paced(self) -> bool:
        """Whether the write counts against the budget of moves."""
        return self.change is Change.MOVE or (self.change is Change.RELEASE and not self.stays)

    @property
    def stays(self) -> bool:
        """Whether the cluster is sure to keep its owner."""
        return self.source == self.to and not self.guessed

    @property
    def moves(self) -> bool:
        """Whether the write is counted and told as a move."""
        return self.paced or self.change is Change.REPAIR

    @property
    def hands_over(self) -> bool:
        """Whether the write may give the cluster another pod.

        While a server's Secrets differ, Argo CD may go by any of them.
        """
        return self.moves or self.change is Change.ALIGN or not self.stays


class Handover(Record, frozen=True, omit_defaults=True):
    """A cluster's last change of owner, and whether the new owner has been seen to work on it."""

    at: float
    to: int
    reason: Reason
    source: int | None = None
    left_failing_shard: bool = field(default=False, name="flight")
    trial_seconds: float = 0
    # A reconciliation later than this is the new owner's work. Argo CD records whole seconds.
    after: float = 0
    confirmed: bool = False
    confirmed_at: float = 0
    nudged: bool = False
    # How often it was nudged again, for an error that the former owner left, and when last.
    renudges: int = 0
    nudged_at: float = 0
    # Every Application had an error of its own, so none could confirm the move.
    unwitnessed: bool = False
    # `source` is a guess, so the cluster may have come from any shard.
    guessed: bool = False
    during_sync: bool = False
    # When the cluster last came back to `to`, after another writer had taken its shard away.
    restored_at: float = 0

    @property
    def began_at(self) -> float:
        """Since when the new pod has had the cluster without a break."""
        return max(self.at, self.restored_at)

    def may_be_from(self, shards: Container[int | None]) -> bool:
        return self.guessed or self.source in shards

    def as_of(self, now: float) -> Self:
        mended = _mended(self, now, "at", "nudged_at", "restored_at")
        return mended if mended.began_at == self.began_at else replace(mended, after=math.ceil(now))


class Target(Record, frozen=True):
    """The shard that a cluster is to move to, and why."""

    shard: int
    reason: Reason


class PlannedMove(Record, frozen=True, omit_defaults=True):
    source: int
    to: int
    reason: Reason
    done: bool = False


class PlanRecord(Record, frozen=True, omit_defaults=True):
    """The plan in force. A gated one has its moves or a shard count, and any other only an ID."""

    id: str
    moves: dict[str, PlannedMove] = {}
    shards: int = 0
    approved: bool = False
    # A digest of the shards and the bound that its moves were made for.
    layout: str = ""

    @property
    def committed(self) -> bool:
        """Whether it has been approved or begun, so that no other plan may take its place."""
        return self.approved or any(move.done for move in self.moves.values())


class Withdrawal(Record, frozen=True):
    """A plan that was given up. `cause` is a clause."""

    id: str
    cause: str


class ClusterRecord(Record, frozen=True, omit_defaults=True, gc=False):
    """All that is remembered of one cluster."""

    # The value of data.shard that Ballast last wrote.
    shard: int | None = None
    # The cluster came after Ballast first started, and has no shard yet.
    arriving: bool = False
    # A write that has not been seen to land, and the last move that has.
    intent: Intent | None = None
    handover: Handover | None = None
    # Where a plan that is under way has yet to take the cluster.
    target: Target | None = None
    # Since when its move has waited for a sync.
    syncing_since: float | None = field(default=None, name="busySince")
    # When Ballast last put its value back. If it has given up: when it tries again for an orphan.
    restores: tuple[float, ...] = ()
    contested_until: float = 0
    # A mark of the Secrets that those restores were for, and the field manager that undid them.
    restored_on: str = ""
    other_writer: str = field(default="", name="rival")
    quarantined_until: float = 0
    # Since when the pods' metrics have shown two owners, or none.
    misclaimed_since: float | None = None
    # The last valid settings, without overrides. They stay in force after a bad edit.
    settings: Settings | None = None
    # The last measured signals of load. They stand in while a pod cannot be scraped.
    resources: float | None = None
    cached_objects: float | None = None
    reconcile_seconds: float | None = None
    # When its last Secret vanished, if it has none now.
    gone_at: float | None = None
    # Another tool's manifest sets data.shard, but to no valid shard, so Ballast's value holds.
    overrules_manifest: bool = False
    footprint: Footprint | None = None
    # Where it runs while that is by no value of Ballast's. Admission puts it back there.
    seen_on: int | None = None

    @property
    def last_shard(self) -> int | None:
        """The shard that the cluster was last known to run on."""
        return self.seen_on if self.shard is None else self.shard

    def as_of(self, now: float) -> Self:
        return replace(
            _mended(self, now, "syncing_since", "misclaimed_since"),
            intent=self.intent and _mended(self.intent, now, "at"),
            handover=self.handover and self.handover.as_of(now),
            restores=tuple(past(at, now) for at in self.restores),
            contested_until=deadline(self.contested_until, now),
            quarantined_until=deadline(self.quarantined_until, now),
        )

    def landed(self, intent: Intent, now: float, tally: Tally) -> Self:
        """Return the record as it is once the intent's write has been seen in the Secrets."""
        record = replace(self, intent=None, arriving=False)
        if intent.change is not Change.ALIGN:
            record = replace(record, shard=intent.value)
        if intent.change in (Change.RESTORE, Change.ALIGN):
            record = replace(record, restores=(*self.restores, now)[-MAX_RESTORES:])
        if intent.hands_over:
            placed = intent.change is Change.PLACE
            handover = Handover(
                at=now,
                to=intent.to,
                reason=intent.reason or Reason.INVALID_SHARD,
                source=None if placed else intent.source,
                left_failing_shard=intent.leaves_failing_shard,
                trial_seconds=intent.trial_seconds,
                # Whatever came before the write was seen may be the old owner's work.
                after=max(intent.reconciled_at, tally.reconciled_at, math.ceil(now)),
                confirmed=not tally.witnesses or (intent.stays and intent.moves),
                unwitnessed=tally.apps > 0 and not tally.witnesses,
                guessed=intent.guessed,
                during_sync=intent.during_sync,
            )
            last = self.handover
            if last and last.to == intent.to and not (intent.moves or placed):
                # The move that the value came from keeps its trial and its cooldown.
                last = replace(last, restored_at=now, nudged=False, renudges=0)
                handover = replace(last, after=handover.after, confirmed=handover.confirmed)
            record = replace(record, handover=handover)
        return replace(record, target=None, syncing_since=None) if intent.moves else record

    def disowned(self) -> Self:
        """Return the record with no claim that the Secrets' shard is Ballast's."""
        return replace(self, shard=None, overrules_manifest=False)


class ShardRecord(Record, frozen=True, omit_defaults=True):
    """All that is remembered of one shard."""

    health: Health = Health.PASSING
    symptom: PodSymptom = field(default=PodSymptom.WELL, name="sign")
    # When it entered this health, and when its pod was last seen to stop being ready.
    since: float = 0
    unready_since: float | None = None
    # When it last came back from a failure.
    returned_at: float = 0
    # The factor from its Node's label. It is kept between pods, so a restart changes no weight.
    multiplier: float = 1
    # When its pod was killed for memory, for as long as that counts.
    killed_at: float = 0
    # That was an eviction by the kubelet, and it was one of several kills in quick succession.
    evicted: bool = False
    looping: bool = False
    # How long its pod had run when it was last killed.
    run_seconds: float = 0
    # The time of the last kill that the history was told of. Unlike `killed_at`, it never lapses.
    noted_kill_at: float = 0
    # Its pod is ready, and reconciles nothing.
    stopped: bool = False
    # Since when it has had Applications to work on, or None while it has none.
    busy_since: float | None = 0
    # The last restart of its pod's sidecar that its Applications have been nudged for.
    sidecar_restarted_at: float = 0


class Peak(Record, frozen=True, omit_defaults=True):
    """The most that a shard's pods have used, and what that says of their bursts."""

    # When a pod last came near it, and its MiB.
    at: float
    mib: int = 0
    # The peak of the present container alone, when that last changed, and the burst in it.
    last_mib: int = 0
    last_at: float = 0
    last_burst: int = 0
    # The largest of the earlier bursts, and the one that a kill is put down to.
    burst: int = 0
    blamed: int = 0
    # When a pod was last seen to go through a release, and whether one has shown its burst in that.
    released_at: float = 0
    usual: bool = False


class Stray(Record, frozen=True):
    """Memory of a pod that its clusters do not explain, and when it began and last grew."""

    mib: int
    since: float
    grew_at: float


class Phase(StrEnum):
    """How far a resize has come. `decide/resize.py` has the transitions."""

    PREPARING = "Preparing"
    WAITING_FOR_SYNCS = "WaitingForSyncs"
    PATCHING = "Patching"
    ROLLING_OUT = "RollingOut"
    DONE = "Done"
    REVERTED = "Reverted"


class Resize(Record, frozen=True):
    """A change of the shard count from `source` to `to`. It entered its phase at `since`."""

    source: int
    to: int
    phase: Phase
    since: float
    # The generation of the patched object before the patch or, once reverted, of the policy.
    generation: int = 0
    # What ARGOCD_CONTROLLER_REPLICAS is to be, or 0 if it is to be the new count.
    ceiling: int = 0
    # The ID of its plan, if it has one.
    plan: str = ""

    @property
    def variable(self) -> int:
        """What ARGOCD_CONTROLLER_REPLICAS is to be."""
        return self.ceiling or self.to

    @property
    def draining(self) -> bool:
        """Whether the shards that the resize removes must be kept empty."""
        return self.phase not in (Phase.DONE, Phase.REVERTED)


class PendingResize(Record, frozen=True):
    """Since when the recommendation has stayed on one side of the shard count."""

    grow: bool
    since: float
    # Before a scale-down: the highest recommendation since then.
    shards: int = 0


class State(Record, frozen=True, omit_defaults=True):
    """All that one decision leaves for the next. Clusters are by server, and shards by number."""

    clusters: dict[str, ClusterRecord] = {}
    shards: dict[int, ShardRecord] = {}
    # The shards that `ballast drain` has named.
    drains: tuple[int, ...] = ()
    # When the moves of the current budget window landed.
    moves: tuple[float, ...] = ()
    # When the next batch of clusters may have their present shard recorded.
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
    # A digest of the shards and the bound that the plan under way was made for.
    layout: str = ""
    # Since when Ballast has had the fleet's figures, and since when a shard has wanted balancing.
    watched_since: float = 0
    uneven_since: dict[int, float] = {}
    pending_resize: PendingResize | None = field(default=None, name="wish")
    resize: Resize | None = None
    # The pods' settings showed this algorithm, and their metrics showed that they run another.
    disproved: Algorithm | None = None
    memory_costs: Costs = Costs()
    # By shard. A peak outlasts its shard, since the next pod may have the same burst.
    peaks: dict[int, Peak] = {}
    strays: dict[int, Stray] = {}
    # ARGOCD_CONTROLLER_REPLICAS is held at this ceiling, which the policy may no longer name.
    ceiling: int = 0
    # When Applications of shared clusters were moved, and how many.
    app_moves: tuple[tuple[float, int], ...] = ()
    # The UID of the ShardPolicy that had spec.scaling.shards, unless the field was removed from it.
    asked_by: str = ""
    # The count that the workload asks for, and the last one that was not Ballast's doing.
    desired: int = 0
    chosen: int = 0
    plan: PlanRecord | None = None
    withdrawn: Withdrawal | None = None
    # The latest entries for the history, which may have yet to be copied there.
    entries: tuple[Entry, ...] = ()
    # Since when each piece of advice has stood, by its reason and a digest of its words.
    advised_at: dict[str, float] = {}

    def as_of(self, now: float) -> Self:
        """Return the state with its own times mended. A cluster's are mended when read."""
        of_shards = "since", "unready_since", "returned_at", "killed_at"
        return replace(
            _mended(self, now, "next_record_at", "count_since", "departure_at", "rollout_since"),
            shards={number: _mended(each, now, *of_shards) for number, each in self.shards.items()},
            moves=tuple(past(at, now) for at in self.moves),
            pending_resize=self.pending_resize and _mended(self.pending_resize, now, "since"),
            resize=self.resize and _mended(self.resize, now, "since"),
        )

    def renamed(self, servers: Mapping[str, str]) -> Self:
        """Return the state with the record of each of these servers under its new URL."""
        if not any(server in self.clusters for server in servers):
            return self
        return replace(self, clusters={servers.get(s, s): r for s, r in self.clusters.items()})

    def with_drains(self, drains: Iterable[int]) -> Self:
        return replace(self, drains=tuple(sorted(drains)))

    def releasing(self, servers: Iterable[str]) -> Self:
        """Return the state with no claim on these clusters' shards, and no plan for them."""
        records = dict(self.clusters)
        for server in records.keys() & servers:
            records[server] = replace(records[server], shard=None, intent=None, target=None)
        return replace(self, clusters=records)
