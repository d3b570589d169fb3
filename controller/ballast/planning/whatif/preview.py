"""A live fleet as the operator would hand it to the planner, with or without a ShardPolicy."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ballast.model.errors import BadInput
from ballast.model.placement import Item, Slot
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.report import Restriction, Signals
from ballast.model.snapshot import Cluster, Snapshot
from ballast.planning.decide.clusters.assess import Assessed, Cache, assess_clusters
from ballast.planning.decide.clusters.load import weigh
from ballast.planning.decide.inputs import Halt, Inputs, inputs_of
from ballast.planning.decide.shards.health import assess_shards
from ballast.planning.decide.shards.topology import assumed_topology, read_topology
from ballast.planning.decide.targets import item_of


class Previewed(Struct, frozen=True):
    cluster: Cluster
    signals: Signals
    # item.shard is where it runs now. Immovable load has item.pin set, and `restriction` says why.
    item: Item
    restriction: Restriction | None
    # Application counts by destination namespace.
    namespaces: Mapping[str, int]


class Preview(Struct, frozen=True):
    clusters: tuple[Previewed, ...]
    slots: tuple[Slot, ...]
    spec: PolicySpec
    problems: tuple[Problem, ...]


def _item(inputs: Inputs, assessed: Assessed, load: int, count: int) -> Item:
    item = item_of(inputs, assessed, load)
    if item.allowed and min(item.allowed) >= count:
        # The operator ignores it too, and has reported it.
        item = replace(item, allowed=None)
    if assessed.baseline is None and not assessed.record.arriving:
        # Out of range: its shard is gone.
        gone = next((s.shard for s in assessed.cluster.secrets if (s.shard or 0) >= count), None)
        return replace(item, shard=gone)
    return item


def preview(snapshot: Snapshot, now: float, assumed_shards: int | None = None) -> Preview:
    """`assumed_shards` counts only where the shard count cannot be discovered."""
    inputs = inputs_of(snapshot, now)
    problems = [*snapshot.problems, *filter(None, [snapshot.halt])]
    try:
        topology = read_topology(inputs)
    except Halt as halt:
        if halt.problem.reason == Cause.SHARDING_NOT_IN_EFFECT:
            problems.append(halt.problem)
            assumed_shards = 1
        elif assumed_shards is None:
            raise BadInput(
                "the shard count is unknown: no running application controller was found in "
                f"namespace {snapshot.namespace}. Name Argo CD's with -n, or give --shards."
            ) from halt
        inputs = inputs_of(replace(snapshot, controller=None), now)
        topology = assumed_topology(inputs, assumed_shards)
    shards = assess_shards(inputs, topology)
    clusters = assess_clusters(inputs, topology, shards, Cache())
    loads = weigh(inputs, clusters)
    for stage in (topology, shards, clusters, loads):
        problems += stage.findings.problems
    previewed = tuple(
        Previewed(
            each.cluster,
            each.signals,
            _item(inputs, each, loads.by_server[server], topology.count),
            each.restriction,
            snapshot.target_namespaces.get(server, {}),
        )
        for server, each in clusters.by_server.items()
    )
    return Preview(previewed, tuple(s.slot for s in shards.each), inputs.spec, tuple(problems))
