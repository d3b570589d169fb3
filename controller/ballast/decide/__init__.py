"""The one decision: from a snapshot and the time to a new state, some writes and a report.

A decision has two halves. `assess` works out what is so, and where each cluster should be. `act`
works out what to do about that now. The operator runs both, and the commands `plan`, `doctor` and
`split` start from the same assessment, so they cannot disagree with it.

All of this package is pure: it has no clock, no network and no memory but the `State` that comes
in with the snapshot and goes out with the decision.
"""

from ballast.decide.action import act
from ballast.decide.assessment import assess, find_halt
from ballast.decide.clusters import Cache
from ballast.decide.inputs import Halt, inputs_of
from ballast.decide.report import halted
from ballast.decide.topology import read_topology
from ballast.model.decision import Decision
from ballast.model.snapshot import Snapshot


def decide(snapshot: Snapshot, now: float, cache: Cache | None = None) -> Decision:
    """Return what the operator is to save, write and report.

    A `cache` that is passed from one decision to the next saves time, and changes no result.
    """
    if problem := find_halt(snapshot):
        return Decision(halted(snapshot, problem))
    inputs = inputs_of(snapshot, now)
    try:
        topology = read_topology(inputs)
    except Halt as halt:
        return Decision(halted(snapshot, halt.problem))
    return act(assess(inputs, topology, cache or Cache()))
