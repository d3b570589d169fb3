"""The Balanced condition: whether every shard is within its bounds, and why not."""

from collections import Counter
from collections.abc import Sequence

from ballast.model.balance import over_the_bound
from ballast.model.conditions import Balanced, Condition, condition
from ballast.model.memory import bound_of, conflict
from ballast.model.placement import Placement, Priority
from ballast.model.report import ClusterReport, ShardReport
from ballast.model.words import counted, some
from ballast.planning.decide.shards.health import Shards


def balanced(
    clusters: Sequence[ClusterReport],
    rows: Sequence[ShardReport],
    shards: Shards,
    priority: Priority,
    placement: Placement,
) -> Condition:
    if shards.frozen:
        return condition(Balanced.FROZEN, "Half or more of the shards look critical.")
    if pending := [cluster for cluster in clusters if cluster.pending]:
        waits = Counter(cluster.waiting.reason for cluster in pending if cluster.waiting)
        detail = ", ".join(f"{number} on {wait}" for wait, number in sorted(waits.items()))
        waiting = f", waiting: {detail}" if waits else ""
        return condition(Balanced.MOVES_PENDING, f"{counted(len(pending), 'move')} to go{waiting}.")
    by_load = {row.shard for row in rows if over_the_bound(row.load, row.bound)}
    by_memory = {row.shard for row in rows if row.memory and row.memory.over_the_bound}
    # A member holds the whole cache of a shared cluster, whatever is moved.
    by_memory &= {cluster.applied for cluster in clusters if len(cluster.parts) < 2}
    if not (over := by_load | by_memory):
        return condition(Balanced.WITHIN_BOUND, "Every shard is within its bound.")
    kinds = bool(by_load), bool(by_memory)
    where = f"Over {bound_of(*kinds)}: shard {some([str(shard) for shard in over])}"
    if placement.stranded:
        names = some([each.name for each in clusters if each.server in placement.stranded])
        return condition(Balanced.IMMOVABLE_LOAD, f"{where}. No pod has the memory for {names}.")
    giants = placement.giants | (placement.memory.giants if placement.memory else set())
    there = [cluster for cluster in clusters if cluster.applied in over]
    if oversized := [cluster.name for cluster in there if cluster.server in giants]:
        message = (
            f"{where}. No shard's bound fits {some(oversized)}, so more shards cannot help. "
            "`ballast split` shows how to divide a cluster."
        )
        return condition(Balanced.OVERSIZED_CLUSTER, message)
    if unwell := [
        f"shard {s.number} ({s.detail})" for s in shards.each if s.slot.intake is not None
    ]:
        message = f"{where}. Moves wait for {some(unwell)}, which takes little until it is well."
        return condition(Balanced.WAITING_FOR_SHARD, message)
    if held := [f"{cluster.name} ({cluster.hold})" for cluster in there if cluster.hold]:
        message = f"{where}, with load that Ballast may not move: {some(held)}."
        return condition(Balanced.IMMOVABLE_LOAD, message)
    if any(shards.each[number].slot.emptying for number in over):
        message = f"{where}, which is to be emptied, but no other shard can take its clusters."
        return condition(Balanced.WAITING_FOR_SHARD, message)
    if why := conflict(priority, *kinds):
        return condition(Balanced.BOUNDS_CONFLICT, f"{where}. {why}")
    if any(row.memory and row.memory.limit_mib for row in rows):
        where += ", within the pods' capacity"
    message = f"{where}, and no move would help. Raise spec.maxLoadPercent to accept that."
    return condition(Balanced.BOUND_OUT_OF_REACH, message)
