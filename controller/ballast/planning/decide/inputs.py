"""What every stage of a decision may read."""

from msgspec import Struct

from ballast.model.objects import Ref
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import Snapshot
from ballast.model.state import State


class Inputs(Struct, frozen=True):
    snapshot: Snapshot
    spec: PolicySpec
    now: float
    # As the last decision left it. No stage changes it.
    previous: State

    @property
    def policy(self) -> Ref:
        """What a problem of the whole fleet is about."""
        snapshot = self.snapshot
        return snapshot.policy.ref if snapshot.policy else Ref("Namespace", snapshot.namespace)

    @property
    def generation(self) -> int:
        return self.snapshot.policy.generation if self.snapshot.policy else 0


def inputs_of(snapshot: Snapshot, now: float, spec: PolicySpec | None = None) -> Inputs:
    """Without a `spec`, the policy's own holds, or else the defaults."""
    return Inputs(snapshot, spec or snapshot.spec, now, (snapshot.state or State()).as_of(now))


class Halt(Exception):
    """Nothing may be written."""

    def __init__(self, reason: Cause, about: Ref, message: str) -> None:
        self.problem = Problem(reason, about, message)
