"""The report, which is the one account of a decision.

The policy's status, the ConfigMaps, the metrics, DNS and the CLI's tables are all rendered from it.
It is also a stored format, in the ConfigMap ballast-report, so a new field needs a default.
"""

from enum import StrEnum

from msgspec import field
from msgspec.structs import replace

from ballast.model.balance import peak
from ballast.model.memory import MemoryForecast, ShardMemory
from ballast.model.names import named
from ballast.model.placement import Reason
from ballast.model.policy import Mode, Record
from ballast.model.problems import Problem
from ballast.model.settings import Settings
from ballast.model.signals import Activity, Signals
from ballast.model.state import Handover, Health
from ballast.model.status import Admission, PlanStatus, WindowStatus

# Conditions. Each of these enums is named for a condition's type, and lists its reasons.


class Ready(StrEnum):
    IN_FORCE = "InForce"
    OBSERVING = "Observing"
    SUSPENDED = "Suspended"


class Balanced(StrEnum):
    WITHIN_BOUND = "WithinBound"
    MOVES_PENDING = "MovesPending"
    MOVES_PROVISIONAL = "MovesProvisional"
    AWAITING_APPROVAL = "AwaitingApproval"
    AWAITING_WINDOW = "AwaitingWindow"
    MOVES_UNCONFIRMED = "MovesUnconfirmed"
    OVERSIZED_CLUSTER = "OversizedCluster"
    IMMOVABLE_LOAD = "ImmovableLoad"
    BOUND_OUT_OF_REACH = "BoundOutOfReach"
    BOUNDS_CONFLICT = "BoundsConflict"
    WAITING_FOR_SHARD = "WaitingForShard"
    FROZEN = "Frozen"
    NOT_READY = "NotReady"


class Degraded(StrEnum):
    NO_PROBLEMS = "NoProblems"


class Resizing(StrEnum):
    RIGHT_SIZE = "RightSize"
    STABILIZING = "Stabilizing"
    AWAITING_APPROVAL = "AwaitingApproval"
    AWAITING_WINDOW = "AwaitingWindow"
    ROLLOUT_IN_PROGRESS = "RolloutInProgress"
    PREPARING = "Preparing"
    WAITING_FOR_SYNCS = "WaitingForSyncs"
    PATCHING = "Patching"
    ROLLING_OUT = "RollingOut"
    PAUSED = "Paused"
    NOT_AUTO = "NotAuto"
    BLOCKED = "Blocked"
    REFUSED = "Refused"
    ROLLOUT_STUCK = "RolloutStuck"
    REVERTED = "Reverted"


# A condition with any other of those reasons is false.
_TRUE = {
    *Ready,
    Balanced.WITHIN_BOUND,
    Resizing.PREPARING,
    Resizing.WAITING_FOR_SYNCS,
    Resizing.PATCHING,
    Resizing.ROLLING_OUT,
}


class Condition(Record, frozen=True):
    type: str
    status: bool
    reason: str
    message: str


def condition(reason: Ready | Balanced | Degraded | Resizing, message: str) -> Condition:
    """Return the condition whose type and status follow from this reason."""
    return Condition(type(reason).__name__, reason in _TRUE, reason, message)


def not_ready(problem: Problem) -> Condition:
    return Condition("Ready", False, problem.reason, str(problem))


def degraded(problem: Problem, more: str = "") -> Condition:
    return Condition("Degraded", True, problem.reason, f"{problem}{more}")


# Clusters and shards


class Wait(StrEnum):
    """Why a cluster is not at its target yet."""

    OBSERVE = "Observe"
    SUSPENDED = "Suspended"
    APPROVAL = "Approval"
    WINDOW = "Window"
    REFUSED = "Refused"
    FROZEN = "Frozen"
    ROLLOUT = "Rollout"
    SETTLING = "Settling"
    NO_DATA = "NoData"
    TARGET_UNREADY = "TargetUnready"
    COOLDOWN = "Cooldown"
    SYNCING = "Syncing"
    ROOM = "Room"
    BUDGET = "Budget"
    RATE_LIMIT = "RateLimit"


class Restriction(StrEnum):
    """Why Ballast does not choose a cluster's shard."""

    NO_SECRET = "NoSecret"
    IMMUTABLE = "Immutable"
    UNMANAGED = "Unmanaged"
    HAND_SET = "HandSet"
    CONFLICT = "Conflict"
    CONTESTED = "Contested"
    WILL_BE_UNDONE = "WillBeUndone"
    PINNED = "Pinned"
    HELD = "Held"
    QUARANTINED = "Quarantined"
    # A shared cluster is pinned to its home, which the report shows as this.
    HOME = "Home"

    @property
    def hand_set(self) -> bool:
        """Whether someone else chose the shard, by writing data.shard itself."""
        return self in (Restriction.HAND_SET, Restriction.CONFLICT)

    @property
    def unwritable(self) -> bool:
        """Whether Ballast cannot make the Secrets name a shard, not even the present one."""
        return self in (
            Restriction.NO_SECRET,
            Restriction.IMMUTABLE,
            Restriction.UNMANAGED,
            Restriction.CONFLICT,
            Restriction.CONTESTED,
            Restriction.WILL_BE_UNDONE,
        )


class Waiting(Record, frozen=True):
    reason: Wait
    message: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"


class Part(Record, frozen=True):
    """What one member has of a shared cluster."""

    shard: int
    apps: int
    target_apps: int
    load: int
    target_load: int
    # Applications whose refresh, which every move asks for, has not been answered.
    unconfirmed: int


class ClusterReport(Record, frozen=True, omit_defaults=True, gc=False):
    """One cluster's row of the report."""

    name: str
    server: str
    secrets: tuple[str, ...]
    signals: Signals
    load: int
    # The shard that runs it, or None if no pod does.
    applied: int | None
    # The shard that should, or None if it has no owner and Ballast may not give it one.
    target: int | None
    # What each signal adds to the load, where the policy blends several.
    load_parts: dict[str, float] = {}
    # Its Secrets name the shard that runs it, so Argo CD's algorithm has no say.
    explicit: bool = True
    # Why it is to move, and why it has not yet.
    reason: Reason | None = None
    waiting: Waiting | None = None
    hold: Restriction | None = None
    handover: Handover | None = None
    # That handover has gone unconfirmed for longer than the policy allows.
    overdue: bool = False
    # Nobody reconciles it. None where that cannot be told, as when Argo CD has no timer.
    stalled: bool | None = False
    oversized: bool = False
    # The shards whose pods claim it, where that is not exactly one.
    claimed_by: tuple[int, ...] | None = None
    settings: Settings = Settings()
    problems: tuple[str, ...] = ()
    # Which pod runs it cannot be told, and `applied` is only the likeliest.
    guessed: bool = False
    # What it adds to its pod. None where the policy turns memory off.
    memory_mib: int | None = field(default=None, name="memoryMiB")
    memory_measured: bool = False
    # If several shards share it: what each has, home first.
    parts: tuple[Part, ...] = ()
    # Some Application has not listed its resources, so it may manage any kind.
    kinds_unknown: bool = False

    @property
    def apps_to_move(self) -> int:
        return sum(max(0, part.apps - part.target_apps) for part in self.parts)

    @property
    def pending(self) -> bool:
        """Whether the cluster, or some of its Applications, are not at their target."""
        return bool(self.reason or (self.parts and self.apps_to_move))

    def by_member(self, planned: bool = False) -> list["ClusterReport"]:
        """Return a row for each member of a shared cluster, with its part now or `planned`."""
        if len(self.parts) < 2:
            return [self]
        return [
            replace(
                self,
                applied=part.shard,
                target=part.shard,
                reason=None,
                load=part.target_load if planned else part.load,
                signals=Signals(part.target_apps if planned else part.apps),
            )
            for part in self.parts
        ]

    @property
    def unconfirmed(self) -> bool:
        return self.handover is not None and not self.handover.confirmed


class ShardReport(Record, frozen=True):
    """One shard's row of the report."""

    shard: int
    health: Health
    weight: int
    load: int
    apps: int
    clusters: int
    fair_share: float
    bound: float
    target_load: int
    detail: str = ""
    pod: str = ""
    addresses: tuple[str, ...] = ()
    port: int = 0
    draining: bool = False
    # It is empty, and every handover from it is confirmed.
    drained: bool = False
    # It is drained, and so is every higher shard, which a scale-down would remove first.
    safe_to_remove: bool = False
    memory: ShardMemory | None = None
    # None until its pod has been scraped a few times.
    activity: Activity | None = None
    # Its pod is ready, and reconciles nothing.
    stopped: bool = False


class Vitals(Record, frozen=True):
    """One pod at this moment. The last two figures are None if it cannot be scraped."""

    shard: int
    restarts: int
    crash_looping: bool
    resident_mib: float | None
    queued: float | None


class Report(Record, frozen=True):
    """All that people are told. It has no shards while the operator is halted."""

    namespace: str
    conditions: tuple[Condition, ...]
    mode: Mode = Mode.APPLY
    generation: int = 0
    workload: str = ""
    shards: tuple[ShardReport, ...] = ()
    clusters: tuple[ClusterReport, ...] = ()
    problems: tuple[Problem, ...] = ()
    recommended_shards: int | None = None
    max_load_percent: int = 110
    # The API server is out of reach, and this is the last that was known.
    stale: bool = False
    # The CLI fills these in when it reads a stale report: why, and when it was last current.
    stale_cause: str = ""
    as_of: str | None = None
    memory: MemoryForecast | None = None
    # What the recommended count follows from.
    recommendation_basis: str = ""
    # The label selector of the controller's pods.
    selector: str = ""
    # The moves for balance may still change or go.
    provisional: bool = False
    plan: PlanStatus | None = None
    window: WindowStatus | None = None
    # Since when the advice of each reason has stood unchanged.
    advised_at: dict[str, float] = {}
    # The kinds that any Application manages, and the seconds after which Argo CD reconciles one.
    managed_kinds: tuple[str, ...] = ()
    period_seconds: float = 0
    # The name of the controller's container.
    container: str = ""
    # For the policy's status alone, and left out when the report is stored.
    admission: Admission | None = None
    # For the metrics alone. They change with every scrape, so they are left out too.
    vitals: tuple[Vitals, ...] = ()

    @property
    def suspended(self) -> bool:
        ready = self.condition("Ready")
        return ready is not None and ready.reason == "Suspended"

    @property
    def staleness(self) -> str:
        """A sentence that says how old a stale report is, and why."""
        when = f"is as of {self.as_of}" if self.as_of else "is the last that was published"
        cause = self.stale_cause or "Ballast is not running: no operator holds the Lease."
        return f"the report {when}. {cause}"

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)

    def holds(self, kind: str) -> bool:
        condition = self.condition(kind)
        return condition is not None and condition.status

    def shard_of(self, cluster: ClusterReport) -> int | None:
        """Return the shard that has the cluster now or, in Observe mode, would have it."""
        return cluster.target if self.mode is Mode.OBSERVE else cluster.applied

    def clusters_named(self, name: str) -> list[ClusterReport]:
        return named(self.clusters, name)

    @property
    def peak(self) -> float:
        """The highest load of a shard, as a multiple of its part of an even split, by weight."""
        return peak([(shard.load, shard.fair_share) for shard in self.shards])
