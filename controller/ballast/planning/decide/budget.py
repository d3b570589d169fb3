"""How many moves may be made now. A move is charged when it lands."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from ballast.model.cluster_record import Intent
from ballast.model.decision import Landed
from ballast.planning.decide.inputs import Inputs

# The longest from a decision until its last patch lands: the save, the batch, the request.
LANDING_SECONDS = 30


class Budget(Struct, frozen=True):
    """The part that is stored."""

    # When moves landed.
    moves: tuple[float, ...]
    # When the next batch of present shards may be recorded.
    next_record_at: float


class Allowance(Struct, frozen=True):
    left: int
    # A request with no answer may yet land, so it holds its place. Sending it again is free.
    unanswered: frozenset[str]
    # When the oldest place is given back.
    grows_at: float


def charged(inputs: Inputs, landed: Iterable[Landed]) -> tuple[float, ...]:
    return (*inputs.previous.moves, *(inputs.now for each in landed if each.intent.paced))


def in_window(inputs: Inputs, moves: Iterable[float]) -> tuple[float, ...]:
    return tuple(at for at in moves if inputs.now < at + inputs.spec.moves.interval_seconds)


def held_until(inputs: Inputs, intent: Intent) -> float:
    return intent.at + LANDING_SECONDS + inputs.spec.moves.interval_seconds


def allowance(inputs: Inputs, moves: Iterable[float], intents: Mapping[str, Intent]) -> Allowance:
    policy = inputs.spec.moves
    unanswered = {
        server: intent.at + LANDING_SECONDS
        for server, intent in intents.items()
        if intent.paced and inputs.now < held_until(inputs, intent)
    }
    spent = [*in_window(inputs, moves), *unanswered.values()]
    grows_at = min(spent, default=inputs.now) + policy.interval_seconds
    return Allowance(policy.max_per_interval - len(spent), frozenset(unanswered), grows_at)
