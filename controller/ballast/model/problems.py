"""What can be wrong: the operator's Problems, and the Diagnosis that `ballast doctor` prints.

These records are formats. Problems are stored in the report, and their reasons appear in the
status, in Events and in metric labels.
"""

from enum import StrEnum

from ballast.model.objects import Ref
from ballast.model.policy import Record


class Cause(StrEnum):
    """A problem's reason. docs/reference/policy.md explains each."""

    # Nothing is written while one of these lasts.
    AMBIGUOUS_WORKLOAD = "AmbiguousWorkload"
    API_UNAVAILABLE = "ApiUnavailable"
    DUPLICATE_POLICY = "DuplicatePolicy"
    FORBIDDEN = "Forbidden"
    INTERNAL_ERROR = "InternalError"
    INVALID_POLICY = "InvalidPolicy"
    LISTING = "Listing"
    MISSING_CRD = "MissingCRD"
    NO_POLICY = "NoPolicy"
    NO_SHARD_COUNT = "NoShardCount"
    NO_SUCH_SHARD = "NoSuchShard"
    REQUEST_REFUSED = "RequestRefused"
    SCALED_TO_ZERO = "ScaledToZero"
    SHARDING_NOT_IN_EFFECT = "ShardingNotInEffect"
    STATE_TOO_LARGE = "StateTooLarge"
    TOO_MANY_CLUSTERS = "TooManyClusters"
    TOO_MANY_SHARDS = "TooManyShards"
    UNREADABLE_OBJECT = "UnreadableObject"
    UNREADABLE_OVERRIDES = "UnreadableOverrides"
    UNREADABLE_STATE = "UnreadableState"
    UNSUPPORTED_VERSION = "UnsupportedVersion"

    # Of the controller and its shards.
    ALL_DRAINING = "AllDraining"
    ARGO_SETTING_IGNORED = "ArgoSettingIgnored"
    ARGO_SETTING_UNKNOWN = "ArgoSettingUnknown"
    CONTRADICTORY_SETTINGS = "ContradictorySettings"
    FROZEN = "Frozen"
    INVALID_NODE_LABEL = "InvalidNodeLabel"
    KILLED_EARLIER = "KilledEarlier"
    MEMORY_BURST = "MemoryBurst"
    MEMORY_LEAK = "MemoryLeak"
    METRICS_UNREACHABLE = "MetricsUnreachable"
    NODE_MEMORY = "NodeMemory"
    ONE_SHARD = "OneShard"
    OUT_OF_MEMORY = "OutOfMemory"
    OVER_CAPACITY = "OverCapacity"
    REPLICA_MISMATCH = "ReplicaMismatch"
    RESTART_NEEDED = "RestartNeeded"
    ROLLING_OUT = "RollingOut"
    ROLLOUT_STUCK = "RolloutStuck"
    SCRAPE_FAILING = "ScrapeFailing"
    SHARD_CRASHED = "ShardCrashed"
    SHARD_DOWN = "ShardDown"
    SHARD_STOPPED = "ShardStopped"
    SHARD_UNREADY = "ShardUnready"

    # Of one cluster.
    CONFLICTING_PINS = "ConflictingPins"
    CONTESTED = "Contested"
    FALSE_PIN = "FalsePin"
    HANDOVER_OVERDUE = "HandoverOverdue"
    IMMUTABLE_SECRET = "ImmutableSecret"
    INVALID_DESTINATION = "InvalidDestination"
    INVALID_SECRET = "InvalidSecret"
    INVALID_SETTING = "InvalidSetting"
    LOCAL_CLUSTER = "LocalCluster"
    MOVED_DURING_SYNC = "MovedDuringSync"
    NO_OWNER = "NoOwner"
    NO_ROOM = "NoRoom"
    OVERRIDE_IGNORED = "OverrideIgnored"
    OVERSIZED = "Oversized"
    OWNER_UNKNOWN = "OwnerUnknown"
    QUARANTINED = "Quarantined"
    RELEASE_WITHHELD = "ReleaseWithheld"
    SKIPPED = "Skipped"
    STALE_ERROR = "StaleError"
    SPLIT_WAITING = "SplitWaiting"
    STALLED = "Stalled"
    TWO_OWNERS = "TwoOwners"
    UNCLAIMED = "Unclaimed"
    UNKNOWN_SETTING = "UnknownSetting"
    WILL_BE_UNDONE = "WillBeUndone"
    WRITE_REFUSED = "WriteRefused"
    WRONG_OWNER = "WrongOwner"

    # Of the policy, a resize and the install.
    ADMISSION_OFF = "AdmissionOff"
    CEILING_NOT_IN_EFFECT = "CeilingNotInEffect"
    CEILING_REFUSED = "CeilingRefused"
    COUNT_IN_MANIFEST = "CountInManifest"
    SCALE_IGNORED = "ScaleIgnored"
    HAND_SET_PINS = "HandSetPins"
    INCOMPLETE_FILE = "IncompleteFile"
    INVALID_WINDOW = "InvalidWindow"
    NO_LOAD_DATA = "NoLoadData"
    NOT_RUNNING = "NotRunning"
    NUDGE_REFUSED = "NudgeRefused"
    OUTDATED_CRD = "OutdatedCRD"
    PLAN_WITHDRAWN = "PlanWithdrawn"
    PUBLISH_REFUSED = "PublishRefused"
    REPORT_SHORTENED = "ReportShortened"
    RESIZE_BLOCKED = "ResizeBlocked"
    RESIZE_REFUSED = "ResizeRefused"
    RESIZE_REVERTED = "ResizeReverted"
    RESIZE_STUCK = "ResizeStuck"
    SHARDS_IGNORED = "ShardsIgnored"
    UNUSED_SETTINGS = "UnusedSettings"

    @classmethod
    def _missing_(cls, value: object) -> "Cause":
        """Accept an unknown reason, since the CLI may read the report of another release."""
        unknown = str.__new__(cls, value)
        unknown._name_, unknown._value_ = "UNKNOWN", str(value)
        return unknown

    @property
    def lasting(self) -> bool:
        """Whether this keeps Ballast from reading or saving in a way that waiting cannot mend."""
        return self in (
            Cause.FORBIDDEN,
            Cause.INTERNAL_ERROR,
            Cause.MISSING_CRD,
            Cause.REQUEST_REFUSED,
            Cause.STATE_TOO_LARGE,
        )


class Problem(Record, frozen=True):
    """Something that the user should know about one object."""

    reason: Cause
    about: Ref
    # The cause and the remedy, worded to follow the name of `about` and a colon.
    message: str
    # True if it is worth knowing but nothing is wrong. Advice does not make Ballast Degraded.
    advice: bool = False

    def __str__(self) -> str:
        return f"{self.about}: {self.message}"


class Severity(StrEnum):
    """How much one of doctor's findings matters, the worst first."""

    # It keeps Ballast, or Argo CD's sharding, from working.
    ERROR = "error"
    # Ballast goes on with the rest of the fleet.
    WARNING = "warning"
    # It is advice.
    NOTE = "note"


class DiagnosedProblem(Record, frozen=True):
    """One of doctor's findings: a Problem, the facts behind it, and how to mend it."""

    severity: Severity
    reason: Cause
    about: Ref
    message: str
    evidence: tuple[str, ...]
    # Shell commands, in the order to run them. A line that starts with # is a comment.
    fix: tuple[str, ...]


class Diagnosis(Record, frozen=True, kw_only=True):
    """All that doctor found."""

    api_version: str
    kind: str
    namespace: str
    # No finding is an error.
    ok: bool
    # A line about each part of the install, by topic.
    seen: dict[str, str]
    findings: tuple[DiagnosedProblem, ...]
    not_checked: tuple[str, ...]
