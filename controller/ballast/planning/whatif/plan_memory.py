"""What a Plan says of memory."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from ballast.model.memory import Outlook, ShardMemory
from ballast.model.placement import Bounds, Priority
from ballast.model.plan import FleetCluster, PlannedCluster, PlannedShard
from ballast.model.words import some
from ballast.planning.headroom import Pods, shard_memories, worsening


def with_memory(
    rows: Sequence[PlannedShard],
    given: Sequence[FleetCluster],
    planned: Sequence[PlannedCluster],
    bounds: Bounds | None,
    pods: Pods,
) -> tuple[PlannedShard, ...]:
    held = (
        (each.previous_shard, each.shard, each.memory_mib or 0, source.memory_mib is not None)
        for source, each in zip(given, planned, strict=True)
    )
    memories = shard_memories(held, (row.shard for row in rows), bounds, pods)

    def of(row: PlannedShard) -> ShardMemory:
        memory = memories[row.shard]
        return replace(memory, target_mib=0) if row.state == "Gone" else memory

    return tuple(replace(row, memory=of(row)) for row in rows)


def over_the_memory_bound(
    rows: Sequence[PlannedShard], planned: Sequence[PlannedCluster], bounds: Bounds | None
) -> list[int]:
    """An oversized cluster excuses its shard only for its own memory."""
    if bounds is None:
        return []
    giants = sorted((c.memory_mib or 0, c.shard) for c in planned if c.server in bounds.giants)
    excused = {shard: mib for mib, shard in giants}
    return [
        row.shard
        for row in rows
        if row.memory
        and row.memory.bound_mib is not None
        and row.memory.target_mib - excused.get(row.shard, 0) > row.memory.bound_mib
    ]


def memory_notes(
    outlook: Outlook,
    rows: Sequence[PlannedShard],
    planned: Sequence[PlannedCluster],
    stranded: Mapping[str, int],
) -> Iterator[str]:
    if stranded:
        names = some([each.name for each in planned if each.server in stranded])
        yield f"These should move, and stay because no pod has room for them: {names}."
    if outlook.missing_mib:
        yield f"The pods lack {outlook.missing_mib:,} MiB of capacity. {outlook.remedy}"
    # A first placement adds memory wherever it goes.
    only_moves = all(each.previous_shard is not None or not each.memory_mib for each in planned)
    worse = only_moves and worsening(row.memory for row in rows if row.memory)
    if worse and outlook.priority is Priority.LOAD_ALONE:
        yield (
            f"Warning: by an estimate, {worse}. Memory is balanced too once it is measured, or "
            "the pods have a memory limit."
        )
