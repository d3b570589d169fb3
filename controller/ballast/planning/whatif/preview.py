"""A live fleet as the operator would hand it to the planner, with or without a ShardPolicy."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ballast.model.errors import BadInput
from ballast.model.placement import Item, Slot
from ballast.model.policy import PolicySpec
from ballast.model.report import Hold, Problem, Signals
from ballast.model.snapshot import Cluster, Snapshot
from ballast.planning.decide import examine
from ballast.planning.health import assess_shards
from ballast.planning.targets import item_of
from ballast.planning.topology import Halt, Topology, survey
from ballast.planning.turn import Case, Turn


class Previewed(Struct, frozen=True):
    cluster: Cluster
    signals: Signals
    # item.shard is where it runs now. Immovable load has item.pin set, and `hold` says why.
    item: Item
    hold: Hold | None
    # Application counts by destination namespace.
    namespaces: Mapping[str, int]


class Preview(Struct, frozen=True):
    clusters: tuple[Previewed, ...]
    slots: tuple[Slot, ...]
    spec: PolicySpec
    problems: tuple[Problem, ...]


def _topology(turn: Turn, assumed: int | None) -> Topology:
    try:
        return survey(turn)
    except Halt as halt:
        if halt.problem.reason == "ShardingNotInEffect":
            turn.problems.append(halt.problem)
            assumed = 1
        elif assumed is None:
            raise BadInput(
                "the shard count is unknown: no running application controller was found in "
                f"namespace {turn.snapshot.namespace}. Name Argo CD's with -n, or give --shards."
            ) from halt
        turn.snapshot = replace(turn.snapshot, controller=None)
        return Topology(assumed, assumed, assumed)


def _item(turn: Turn, case: Case, count: int) -> Item:
    item = item_of(turn, case)
    if item.allowed and min(item.allowed) >= count:
        # The operator ignores it too, and has reported it.
        item = replace(item, allowed=None)
    if case.home is None and not case.memory.arriving:
        # Out of range: its shard is gone.
        gone = next((s.shard for s in case.cluster.secrets if (s.shard or 0) >= count), None)
        return replace(item, shard=gone)
    return item


def preview(snapshot: Snapshot, now: float, assumed_shards: int | None = None) -> Preview:
    """`assumed_shards` counts only where the shard count cannot be discovered."""
    turn = Turn(snapshot, snapshot.policy.spec if snapshot.policy else PolicySpec(), now)
    if snapshot.halt:
        turn.problems.append(snapshot.halt)
    topology = _topology(turn, assumed_shards)
    shards = assess_shards(turn, topology)
    cases, _ = examine(turn, topology, shards)
    clusters = tuple(
        Previewed(
            case.cluster,
            case.signals,
            _item(turn, case, topology.count),
            case.hold,
            snapshot.target_namespaces.get(case.cluster.server, {}),
        )
        for case in cases
    )
    slots = tuple(shard.slot for shard in shards.each)
    return Preview(clusters, slots, turn.spec, tuple(turn.problems))
