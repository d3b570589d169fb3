"""How many shards a load needs, and whether that is reason enough to change the count."""

import math
from collections.abc import Sequence

from msgspec import Struct

from ballast.model.policy import PolicySpec, Scaling
from ballast.model.state import PendingResize, Resize
from ballast.planning.decide.clusters.load import Loads
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.shards.topology import Topology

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


def within_limits(count: int, scaling: Scaling) -> int:
    return max(scaling.min_shards, min(scaling.max_shards, count))


def recommend(loads: Sequence[int], scaling: Scaling, factor: float = 1) -> int:
    """A cluster over the target needs one shard, however large it is: it cannot be split.

    `factor` asks what the answer would be if every load were that much larger.
    """
    target = scaling.target_load_per_shard / factor
    rest = [load for load in loads if load <= target]
    oversized = len(loads) - len(rest)
    return within_limits(oversized + math.ceil(sum(rest) / target), scaling)


def misfits(current: int, loads: Sequence[int], spec: PolicySpec) -> bool:
    """Whether the loads call for another count beyond doubt."""
    margin = MARGIN if spec.load.scraped else 1
    least, most = (recommend(loads, spec.scaling, factor) for factor in (1 / margin, margin))
    return not least <= current <= most


def window(grow: bool, scaling: Scaling) -> int:
    return scaling.up_stabilization_seconds if grow else scaling.down_stabilization_seconds


def size_up(inputs: Inputs, topology: Topology, loads: Loads) -> Sizing:
    current, spec, each = topology.desired, inputs.spec, list(loads.by_server.values())
    limited = within_limits(current, spec.scaling)
    urgent = limited != current
    if not loads.measured:
        # Without data the loads are not in the target's units, so only the limits count.
        return Sizing(limited, urgent, urgent)
    return Sizing(recommend(each, spec.scaling), misfits(current, each, spec), urgent)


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
    scaling, recommended = inputs.spec.scaling, sizing.recommended
    grow = recommended > current
    if before is None or before.grow != grow or (not grow and before.shards >= current):
        return PendingResize(grow, inputs.now, recommended)
    # A dip must not decide how far to shrink, and a wavering load must not restart a resize.
    begun = resize is not None and resize.draining
    fallen = not grow and inputs.now >= before.since + FALLING_PART * window(grow, scaling)
    highest = max(before.shards, recommended) if begun or fallen else recommended
    return PendingResize(grow, before.since, within_limits(highest, scaling))
