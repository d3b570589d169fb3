"""The ShardPolicy's conditions. Each enum is named for a type, and lists its own reasons."""

from enum import StrEnum

from ballast.model.policy import Record
from ballast.model.problems import Problem


class Ready(StrEnum):
    IN_FORCE = "InForce"
    OBSERVING = "Observing"
    SUSPENDED = "Suspended"


class Balanced(StrEnum):
    WITHIN_BOUND = "WithinBound"
    MOVES_PENDING = "MovesPending"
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
    return Condition(type(reason).__name__, reason in _TRUE, reason, message)


def not_ready(problem: Problem) -> Condition:
    return Condition("Ready", False, problem.reason, str(problem))


def degraded(problem: Problem, more: str = "") -> Condition:
    return Condition("Degraded", True, problem.reason, f"{problem}{more}")
