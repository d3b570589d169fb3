"""How many shards a load needs, and whether that is reason enough to change the count."""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.assessment import Assessment
from ballast.decide.forecast import shards_to_hold
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.load import Loads
from ballast.decide.memory import Memory
from ballast.decide.sharing import SharedClusters
from ballast.decide.topology import Topology
from ballast.model.memory import basis
from ballast.model.policy import PolicySpec, Scaling
from ballast.model.state import PendingResize, Resize

# A scraped load must clear a boundary by this much, or noise around it would resize.
MARGIN = 1.1
# A load that falls in steps within this part of the window makes one resize, not one a step.
FALLING_PART = 0.1


class Sizing(Struct, frozen=True):
    recommended: int
    # The load calls for another count beyond doubt.
    wanted: bool
    # The present count is outside the policy's limits, so nothing needs to stabilize.
    urgent: bool
    basis: str = ""
    # spec.scaling.shards, within the limits.
    asked: int | None = None
    # Fewer shards cannot hold the clusters.
    least: int = 0
    # An earlier ShardPolicy had spec.scaling.shards, and this one has never had it.
    lost: bool = False


def within_limits(count: int, scaling: Scaling) -> int:
    return max(scaling.min_shards, min(scaling.most, count))


def _unlimited(loads: Sequence[int], scaling: Scaling, factor: float = 1) -> int:
    target = scaling.target_load_per_shard / factor
    rest = [load for load in loads if load <= target]
    return len(loads) - len(rest) + math.ceil(sum(rest) / target)


def recommend(loads: Sequence[int], scaling: Scaling, factor: float = 1) -> int:
    """A cluster over the target needs one shard, however large it is: it cannot be split.

    `factor` asks what the answer would be if every load were that much larger.
    """
    return within_limits(_unlimited(loads, scaling, factor), scaling)


def _range(loads: Sequence[int], spec: PolicySpec) -> tuple[int, int]:
    """The counts that the loads leave beyond doubt lie outside these two."""
    margin = MARGIN if spec.load.scraped else 1
    return recommend(loads, spec.scaling, 1 / margin), recommend(loads, spec.scaling, margin)


def window(grow: bool, scaling: Scaling) -> int:
    return scaling.up_stabilization_seconds if grow else scaling.down_stabilization_seconds


def _for_memory(shards: Shards, memory: Memory, current: int) -> tuple[int, int, int, str]:
    """The count that memory needs, the least and the most that it may need, and why."""
    capacity = min((s.capacity for s in memory.slots if s.capacity is not None), default=None)
    counts, why = [0, 0, 0], ""
    if memory.pods and capacity is not None and capacity > 0:
        sizes = list(memory.sizes.values())
        counts = [shards_to_hold(sizes, capacity * part) for part in (1, MARGIN, 1 / MARGIN)]
        why = (
            f"{sum(sizes):,} MiB of clusters ({basis(memory.pods.measured)}), and room for "
            f"{capacity:,} MiB in a pod"
        )
    elif capacity is not None:
        counts, why = [current] * 3, "a memory limit that leaves no room for clusters"
    if counts[0] < current and any(shard.killed for shard in shards.each):
        counts, why = [current] * 3, "a pod that was lately killed for memory"
    return counts[0], counts[1], counts[2], why


def _divided(loads: Loads, memory: Memory, splits: SharedClusters) -> tuple[Loads, Memory]:
    """A shared cluster counts as one for each member, each with the whole cache."""
    by_server, sizes = dict(loads.by_server), dict(memory.sizes)
    for server, each in splits.by_server.items():
        if each.ready:
            members = len(each.sharing.shards)
            load, size = by_server.pop(server), sizes.pop(server)
            by_server |= {f"{server}/{n}/": math.ceil(load / members) for n in range(members)}
            sizes |= {f"{server}/{n}/": size for n in range(1 + len(each.guests))}
    return replace(loads, by_server=by_server), replace(memory, sizes=sizes)


def asked_by(inputs: Inputs) -> str:
    uid, before = inputs.policy.uid, inputs.previous.asked_by
    return uid if inputs.spec.scaling.shards else "" if before == uid else before


def recommend_shards(assessment: Assessment) -> Sizing:
    inputs, topology, shards = assessment.inputs, assessment.topology, assessment.shards
    loads, memory, splits = assessment.loads, assessment.memory, assessment.shared
    loads, memory = _divided(loads, memory, splits) if splits.by_server else (loads, memory)
    sizing, scaling = _recommendation(inputs, topology, shards, loads, memory), inputs.spec.scaling
    if scaling.shards is None:
        # A count that was lost with its policy is unknown, and the recommendation is no stand-in.
        lost = bool(asked_by(inputs)) and not sizing.urgent
        return replace(sizing, wanted=False, lost=True) if lost else sizing
    # Whoever asks, an HPA for one, has done the stabilizing.
    asked = within_limits(scaling.shards, scaling)
    return replace(sizing, wanted=asked != topology.desired, urgent=True, asked=asked)


def _recommendation(
    inputs: Inputs, topology: Topology, shards: Shards, loads: Loads, memory: Memory
) -> Sizing:
    current, spec, each = topology.desired, inputs.spec, list(loads.by_server.values())
    scaling = spec.scaling
    limited = within_limits(current, scaling)
    urgent = limited != current
    needed, at_least, at_most, because = _for_memory(shards, memory, current)
    if not loads.measured:
        # Without data the loads are not in the target's units, so only the limits count.
        why = "the present count, until the load has data"
        return Sizing(limited, urgent, urgent, why, least=at_least)
    count, why = (
        recommend(each, scaling),
        f"a load of {sum(each):,}, at {scaling.target_load_per_shard:,} a shard",
    )
    least, most = _range(each, spec)
    if needed > count:
        count, why = within_limits(needed, scaling), because
    if count in (scaling.min_shards, scaling.most) and count != max(
        needed, _unlimited(each, scaling)
    ):
        why += f", within spec.scaling's {scaling.min_shards} to {scaling.most}"
    least, most = (
        within_limits(max(pair), scaling) for pair in ((least, at_least), (most, at_most))
    )
    # An estimate that is about to be replaced is no reason to restart every pod.
    waits = memory.measuring and bool(because) and not urgent
    return Sizing(count, not least <= current <= most and not waits, urgent, why, least=at_least)


def next_pending(
    inputs: Inputs,
    sizing: Sizing,
    current: int,
    before: PendingResize | None,
    resize: Resize | None,
) -> PendingResize | None:
    """The count to go to, and since when the need has held."""
    if not sizing.wanted:
        return None
    scaling, recommended = inputs.spec.scaling, sizing.asked or sizing.recommended
    grow = recommended > current
    if before is None or before.grow != grow or (not grow and before.shards >= current):
        return PendingResize(grow, inputs.now, recommended)
    if sizing.asked:
        return PendingResize(grow, before.since, recommended)
    # A dip must not decide how far to shrink, and a wavering load must not restart a resize.
    begun = resize is not None and resize.draining
    fallen = not grow and inputs.now >= before.since + FALLING_PART * window(grow, scaling)
    highest = max(before.shards, recommended) if begun or fallen else recommended
    return PendingResize(grow, before.since, within_limits(highest, scaling))
