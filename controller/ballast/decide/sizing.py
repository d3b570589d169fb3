"""Works out how many shards the fleet needs, and whether that is reason enough to resize.

The recommendation is the larger of what the load and the memory need, within the policy's limits.
A resize may restart every pod, so two things keep noise from causing one. Each need is also worked
out with a margin either way, and a resize is wanted only if the present count lies outside that
range. And the need must then last for its stabilization time, which a `PendingResize` measures.

spec.scaling.shards overrides the recommendation, with neither margin nor wait.
"""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.assessment import Assessment
from ballast.decide.forecast import shards_to_hold
from ballast.decide.inputs import Inputs
from ballast.model.memory import basis
from ballast.model.policy import Scaling, ScalingMode
from ballast.model.state import PendingResize, Resize

# Memory, or a scraped load, must clear the boundary between two counts by this factor.
MARGIN = 1.1
# A load that falls in steps within this first part of the stabilization time makes one resize, to
# its last step.
_FALLING_PART = 0.1


class Sizing(Struct, frozen=True):
    """The count that the fleet needs, and whether to go there."""

    recommended: int
    # Another count than the present one is asked for, or is needed beyond doubt.
    wanted: bool
    # There is no stabilization time: the count is asked for, or the present one breaks the limits.
    urgent: bool
    # What the recommendation follows from, for the report.
    basis: str
    # Fewer shards cannot hold the clusters' memory.
    least: int
    # spec.scaling.shards, within the limits.
    asked: int | None = None
    # An earlier ShardPolicy had spec.scaling.shards, and this one has never had it.
    lost: bool = False


def recommend_shards(assessment: Assessment) -> Sizing:
    """Return the recommended count, and what spec.scaling.shards asks for in its place."""
    sizing, scaling = _recommendation(assessment), assessment.inputs.spec.scaling
    if scaling.shards is None:
        # A count that was lost with its policy is unknown, and the recommendation is no stand-in.
        lost = bool(asked_by(assessment.inputs)) and not sizing.urgent
        return replace(sizing, wanted=False, lost=True) if lost else sizing
    # Whoever sets the field, such as an HPA, has done the stabilizing.
    asked = within_limits(scaling.shards, scaling)
    return replace(sizing, wanted=asked != assessment.topology.desired, urgent=True, asked=asked)


def asked_by(inputs: Inputs) -> str:
    """Return the UID of the ShardPolicy that last had spec.scaling.shards.

    It is "" if none had, or if the field was removed from that same policy, and so on purpose.
    """
    if inputs.spec.scaling.shards:
        return inputs.policy.uid
    return "" if inputs.previous.asked_by == inputs.policy.uid else inputs.previous.asked_by


def chosen_count(assessment: Assessment) -> int:
    """Return the count that the controller had when someone other than Ballast last set it."""
    previous, desired = assessment.inputs.previous, assessment.topology.desired
    resize = previous.resize
    ours = desired == previous.desired or (resize and resize.draining and resize.to == desired)
    return (ours and previous.chosen) or desired


class _Need(Struct, frozen=True):
    """The shards that the load or the memory needs, before the policy's limits."""

    count: int
    # The count with the margin taken off, and with the margin added.
    low: int
    high: int
    basis: str


def _recommendation(assessment: Assessment) -> Sizing:
    """Return the Sizing that follows from the load, the memory and the policy's limits."""
    current, scaling = assessment.topology.desired, assessment.inputs.spec.scaling
    allowed = within_limits(current, scaling)
    urgent = allowed != current
    chosen = scaling.mode is ScalingMode.AUTO and scaling.min_shards is None
    if chosen:
        scaling = replace(scaling, min_shards=min(chosen_count(assessment), allowed))
    memory = _memory_need(assessment)
    if not assessment.loads.measured:
        # Without data the loads are not in the target's units, so only the limits count.
        why = "the present count, until the load has data"
        return Sizing(allowed, wanted=urgent, urgent=urgent, basis=why, least=memory.low)
    load = _load_need(assessment)
    needed = max(load.count, memory.count)
    count = within_limits(needed, scaling)
    why = memory.basis if memory.count > within_limits(load.count, scaling) else load.basis
    if chosen and count > needed:
        why += f", and no fewer than the {count} that a person set, as minShards is unset"
    elif count != needed:
        why += f", within spec.scaling's {scaling.min_shards or 1} to {scaling.most}"
    low = within_limits(max(load.low, memory.low), scaling)
    high = within_limits(max(load.high, memory.high), scaling)
    # An estimate that is about to be replaced is no reason to restart every pod.
    awaits_measurement = assessment.memory.measuring and bool(memory.basis) and not urgent
    wanted = not low <= current <= high and not awaits_measurement
    return Sizing(count, wanted, urgent, why, least=memory.low)


def within_limits(count: int, scaling: Scaling) -> int:
    """Return the nearest count that the policy's limits allow."""
    return max(scaling.min_shards or 1, min(scaling.most, count))


def shards_to_carry(loads: Sequence[int], target: float) -> int:
    """Return how many shards these loads need, at the `target` load for each.

    A cluster over the target needs one shard, however large it is, since it cannot be split.
    """
    small = [load for load in loads if load <= target]
    return len(loads) - len(small) + math.ceil(sum(small) / target)


def _load_need(assessment: Assessment) -> _Need:
    """Return what the load needs. A shared cluster counts as one equal part for each member."""
    spec, by_server = assessment.inputs.spec, assessment.loads.by_server
    loads = list(by_server.values())
    for server, shared in assessment.shared.by_server.items():
        if shared.ready:
            members = len(shared.sharing.shards)
            loads.remove(by_server[server])
            loads += [math.ceil(by_server[server] / members)] * members
    target = spec.scaling.target_load_per_shard
    # A load that is only counted has no noise.
    margin = MARGIN if spec.load.scraped else 1
    count, low, high = (shards_to_carry(loads, target / f) for f in (1, 1 / margin, margin))
    return _Need(count, low, high, f"a load of {sum(loads):,}, at {target:,} a shard")


def _memory_need(assessment: Assessment) -> _Need:
    """Return what the memory needs, if every pod were as small as the smallest.

    Pods without a limit need nothing, and the basis is then empty. The need is the present count
    where the limit leaves no room for any cluster, since more such pods would not help. More pods
    do not mend a burst either, but fewer must still have room for one.
    """
    memory, current, pods = assessment.memory, assessment.topology.desired, assessment.memory.pods
    need = _Need(0, 0, 0, "")
    if not pods:
        return need
    rooms = [
        (room, pods.room_in_a_burst(pod, pods.assumed_burst))
        for pod in pods.each.values()
        if (room := pods.room_at_rest(pod)) is not None
    ]
    if rooms:
        at_rest, in_a_burst = map(min, zip(*rooms, strict=True))
        sizes = list(memory.sizes.values())
        for server, shared in assessment.shared.by_server.items():
            if shared.ready:
                # Each guest holds the whole cache of a shared cluster, as its home does.
                sizes += [memory.sizes[server]] * len(shared.guests)

        def needed(room: float) -> list[int]:
            factors = (1, MARGIN, 1 / MARGIN)
            return [shards_to_hold(sizes, room * f) if room > 0 else current for f in factors]

        by_rest = needed(at_rest)
        by_burst = (
            [min(n, current) for n in needed(in_a_burst)] if in_a_burst < at_rest else by_rest
        )
        count, low, high = map(max, by_rest, by_burst)
        room = max(0, at_rest if count == by_rest[0] else int(in_a_burst))
        why = f"{sum(sizes):,} MiB of clusters ({basis(pods.measured)}), and room for {room:,} MiB"
        need = _Need(count, low, high, f"{why} in a pod")
    if need.count < current and assessment.targets.question.killed:
        return _Need(current, current, current, "a pod that was lately killed for memory")
    return need


def stabilization_seconds(grow: bool, scaling: Scaling) -> int:
    """Return how long a need for more shards, or for fewer, must last before a resize."""
    return scaling.up_stabilization_seconds if grow else scaling.down_stabilization_seconds


def next_pending(
    assessment: Assessment, sizing: Sizing, before: PendingResize | None, resize: Resize | None
) -> PendingResize | None:
    """Return the count to go to, and since when the need has stayed on that side of the present."""
    if not sizing.wanted:
        return None
    now, scaling = assessment.inputs.now, assessment.inputs.spec.scaling
    current, shards = assessment.topology.desired, sizing.asked or sizing.recommended
    grow = shards > current
    if before is None or before.grow != grow or (not grow and before.shards >= current):
        return PendingResize(grow, now, shards)
    # A late dip must not decide how far to shrink, and a wavering load must not restart a resize.
    has_fallen = now >= before.since + _FALLING_PART * stabilization_seconds(grow, scaling)
    has_begun = resize is not None and resize.draining
    if not sizing.asked and (has_begun or (has_fallen and not grow)):
        shards = within_limits(max(before.shards, shards), scaling)
    return PendingResize(grow, before.since, shards)
