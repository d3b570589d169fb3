"""A live fleet as the operator would hand it to the planner, with or without a ShardPolicy."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ballast.model.cluster_record import Change
from ballast.model.errors import BadInput
from ballast.model.memo import Memo
from ballast.model.names import SKIP_RECONCILE
from ballast.model.placement import Item, Reason, Slot
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.report import Restriction, Signals
from ballast.model.snapshot import Cluster, Snapshot
from ballast.model.words import some
from ballast.planning.decide.clusters.assess import Assessed, Assessments, assess_clusters
from ballast.planning.decide.clusters.load import weigh
from ballast.planning.decide.clusters.undoing import Undone
from ballast.planning.decide.inputs import Halt, Inputs, inputs_of
from ballast.planning.decide.memory.sizes import size_memory
from ballast.planning.decide.shards.health import assess_shards
from ballast.planning.decide.shards.topology import assumed_topology, read_topology
from ballast.planning.decide.split.members import Shared, find_splits
from ballast.planning.decide.targets import items_of, repair_reason
from ballast.planning.headroom import Pods


class Previewed(Struct, frozen=True):
    cluster: Cluster
    signals: Signals
    # item.shard is where it runs now. Immovable load has item.pin set, and `restriction` says why.
    item: Item
    restriction: Restriction | None
    # Application counts by destination namespace.
    namespaces: Mapping[str, int]
    # Why it has no shard now, unless it is simply new.
    unplaced: Reason | None = None
    memory_measured: bool = False
    shared: Shared | None = None
    undone: tuple[Undone, ...] = ()


class Preview(Struct, frozen=True):
    clusters: tuple[Previewed, ...]
    slots: tuple[Slot, ...]
    spec: PolicySpec
    problems: tuple[Problem, ...]
    pods: Pods | None = None
    ceiling: int | None = None


def _at_count(item: Item, assessed: Assessed, count: int) -> Item:
    if item.allowed and min(item.allowed) >= count:
        # The operator ignores it too, and has reported it.
        item = replace(item, allowed=None)
    if assessed.baseline is None and not assessed.record.arriving:
        # Out of range: its shard is gone.
        gone = next((s.shard for s in assessed.cluster.secrets if (s.shard or 0) >= count), None)
        return replace(item, shard=gone)
    return item


def _unplaced(inputs: Inputs, assessed: Assessed) -> Reason | None:
    if assessed.required_write is Change.REPAIR:
        return repair_reason(inputs, assessed)
    return Reason.OWNER_UNKNOWN if assessed.baseline_is_guessed else None


def preview(snapshot: Snapshot, now: float, assumed_shards: int | None = None) -> Preview:
    """`assumed_shards` counts only where the shard count cannot be discovered."""
    inputs = inputs_of(snapshot, now)
    problems = list(snapshot.problems)
    try:
        if snapshot.halt and snapshot.halt.reason is Cause.AMBIGUOUS_WORKLOAD:
            raise Halt(snapshot.halt.reason, snapshot.halt.about, snapshot.halt.message)
        problems += filter(None, [snapshot.halt])
        topology = read_topology(inputs)
    except Halt as halt:
        if halt.problem.reason is Cause.SHARDING_NOT_IN_EFFECT:
            assumed_shards = 1
        elif snapshot.controller is None and assumed_shards is None:
            raise BadInput(
                "the shard count is unknown: no running application controller was found in "
                f"namespace {snapshot.namespace}. Name Argo CD's with -n, or give --shards."
            ) from halt
        elif assumed_shards is None:
            raise BadInput(f"{halt.problem} To plan all the same, give --shards.") from halt
        if snapshot.controller:
            problems.insert(0, halt.problem)
        inputs = inputs_of(replace(snapshot, controller=None), now)
        topology = assumed_topology(inputs, assumed_shards)
    shards = assess_shards(inputs, topology)
    clusters = assess_clusters(inputs, topology, shards, Assessments())
    loads = weigh(inputs, clusters)
    splits = find_splits(inputs, shards, clusters)
    memory = size_memory(inputs, shards, clusters, splits, Memo())
    # A file without Pods says nothing of health.
    judged = inputs.snapshot.controller is None or inputs.snapshot.controller.pods
    for stage in (topology, shards, clusters, splits, loads):
        problems += stage.findings.problems if judged or stage is not shards else ()
    if skipped := [each.name for each in snapshot.unlisted if each.server and each.secrets]:
        message = f"Argo CD skips {some(skipped)}, by the annotation {SKIP_RECONCILE}."
        problems.append(Problem(Cause.SKIPPED, inputs.policy, message, advice=True))
    items = items_of(inputs, clusters, loads.by_server, memory.sizes)
    previewed = tuple(
        Previewed(
            each.cluster,
            each.signals,
            _at_count(items[server], each, topology.count),
            each.restriction,
            snapshot.target_namespaces.get(server, {}),
            _unplaced(inputs, each),
            server in memory.measured,
            splits.by_server.get(server),
            each.undone,
        )
        for server, each in clusters.by_server.items()
    )
    return Preview(
        previewed, memory.slots, inputs.spec, tuple(problems), memory.pods, topology.ceiling or None
    )
