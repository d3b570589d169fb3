"""Which shards are being emptied, and at whose request."""

from msgspec import Struct

from ballast.model.findings import NOTHING, Findings, problem
from ballast.model.problems import Cause
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.shards.topology import Topology


class Drains(Struct, frozen=True):
    # From `ballast drain`. These are the ones that the state keeps.
    by_command: tuple[int, ...]
    # Those and the policy's.
    by_people: frozenset[int]
    # Those and the shards that a scale-down is about to remove.
    every: frozenset[int]
    findings: Findings


def read_drains(inputs: Inputs, topology: Topology) -> Drains:
    by_command, resize = inputs.previous.drains, inputs.previous.resize
    if not topology.rollout.active:
        # Once its shard is gone a drain is forgotten, so that a scale-up can use that number.
        by_command = tuple(shard for shard in by_command if shard < topology.desired)
    by_people = frozenset((*by_command, *(s.shard for s in inputs.spec.shard_settings if s.drain)))
    every = by_people.union(range(resize.to, resize.source) if resize and resize.draining else ())
    findings = NOTHING
    if every.issuperset(range(topology.count)):
        message = "every shard is draining, so nothing has a place to go. Undo one drain."
        findings = problem(Cause.ALL_DRAINING, inputs.policy, message)
    return Drains(by_command, by_people, every, findings)
