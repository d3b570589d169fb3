"""A Fleet to a Plan, by Ballast's planner or by one of Argo CD's algorithms."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from ballast.decide.forecast import outlook, shard_memories, worsening
from ballast.model.fleet import (
    Carried,
    Contender,
    Fleet,
    FleetCluster,
    Plan,
    PlannedCluster,
    PlannedMove,
    PlannedShard,
    Strategy,
    Summary,
)
from ballast.model.memory import MemoryForecast, PodLimits, ShardMemory, bound_of, conflict
from ballast.model.messages import counted, some
from ballast.model.names import API_VERSION, LOCAL_SERVER
from ballast.model.placement import MAX_SHARDS, Bounds, Placement, Priority, Reason, Slot
from ballast.model.report import over_the_bound, peak
from ballast.placement import place
from ballast.whatif.fleet import fleet_items, hashed, pods_of, slots_of

# Reasons that only a Plan has, beside the planner's own.
STAY, IMMOVABLE, HASH = "Stay", "Immovable", "Hash"
_UNPLACED = {
    Reason.NO_OWNER: "No pod owns these now: {}.",
    Reason.OWNER_UNKNOWN: "Where these run now is unknown, so each may be a move: {}.",
}
_STATES = {
    None: "Active",
    Reason.DRAIN: "Draining",
    Reason.SHARD_CRITICAL: "Critical",
    Reason.OUT_OF_MEMORY: "OutOfMemory",
}


def with_memory(
    rows: Sequence[PlannedShard],
    given: Sequence[FleetCluster],
    planned: Sequence[PlannedCluster],
    bounds: Bounds | None,
    pods: PodLimits,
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
    outlook: MemoryForecast,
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


def make_plan(fleet: Fleet, strategy: Strategy, shards: int | None = None) -> Plan:
    """The fleet's target on `shards` shards, or on as many as it has."""
    shards = shards or fleet.shards
    clusters = sorted(fleet.clusters, key=lambda cluster: cluster.server)
    slots, items = slots_of(fleet, shards), fleet_items(fleet, shards)
    now, pods = {item.key: item for item in items}, pods_of(fleet, shards)
    slots = list(map(pods.with_capacity, slots)) if pods else slots
    # Every strategy is held to the same fair shares and bounds.
    priority = pods.priority if pods else Priority.LOAD_ALONE
    placement = place(items, slots, fleet.max_load_percent, priority)
    target, stranded = placement.shards, placement.stranded
    if strategy.algorithm:
        stranded = {}
        target = hashed(fleet, strategy.algorithm, shards)
        # A cluster that only Argo CD's algorithm holds in place follows the algorithm.
        afloat = {each.server for each in clusters if each.immovable and each.shard is None}
        target |= {i.key: i.pin for i in items if i.pin is not None and i.key not in afloat}

    def reason(cluster: FleetCluster) -> str:
        if cluster.immovable:
            return IMMOVABLE
        if cluster.pin is not None and cluster.server not in stranded:
            return Reason.PIN
        if strategy is not Strategy.BALLAST:
            return HASH
        if cluster.shard is None and cluster.unplaced:
            return cluster.unplaced
        return placement.reasons.get(cluster.server, STAY)

    planned = tuple(
        PlannedCluster(
            c.name,
            c.server,
            c.apps,
            c.planned_load,
            target[c.server],
            reason(c),
            now[c.server].shard,
            now[c.server].memory if pods else None,
        )
        for c in clusters
    )
    moves = tuple(
        PlannedMove(
            c.name, c.server, c.apps, source, c.shard, HASH if c.reason == IMMOVABLE else c.reason
        )
        for c in planned
        if (source := c.previous_shard) is not None and source != c.shard
    )
    rows = _shard_rows(planned, slots, placement)
    oversized = [cluster for cluster in planned if cluster.server in placement.giants]
    memory = outlook(items, slots, target, stranded, pods) if pods else None
    rows = with_memory(rows, clusters, planned, placement.memory, pods) if pods else rows
    by_load = _over_the_bound(rows, oversized)
    by_memory = over_the_memory_bound(rows, planned, placement.memory)
    balanced = not (by_load or by_memory or (memory and memory.missing_mib))
    caches, rebuilding = _rebuilt(fleet, strategy, shards, moves)
    notes = [
        *filter(None, [rebuilding]),
        *(memory_notes(memory, rows, planned, stranded) if memory else ()),
        *_notes(fleet, strategy, oversized, _still_over(by_load, by_memory, priority)),
    ]
    return Plan(
        api_version=API_VERSION,
        kind="Plan",
        strategy=strategy,
        summary=replace(_summary(rows, moves, balanced), caches_built=caches),
        shards=rows,
        clusters=planned,
        moves=moves,
        oversized=tuple(each.server for each in oversized),
        notes=tuple(notes),
        memory=memory,
    )


def compare(fleet: Fleet, shards: int | None = None) -> tuple[Contender, ...]:
    shards = shards or fleet.shards
    contenders = []
    for strategy in Strategy:
        plan = make_plan(fleet, strategy, shards)
        grown = None
        if shards < MAX_SHARDS:
            grown = make_plan(carried_out(fleet, plan), strategy, shards + 1).summary
        loads = tuple(row.after.load for row in plan.shards if row.state != "Gone")
        contenders.append(Contender(strategy, plan.summary, loads, grown))
    return tuple(contenders)


def carried_out(fleet: Fleet, plan: Plan) -> Fleet:
    """The fleet once it has reached the plan's target."""
    target = {cluster.server: cluster.shard for cluster in plan.clusters}
    return replace(
        fleet,
        shards=sum(row.state != "Gone" for row in plan.shards),
        argocd_algorithm=plan.strategy.algorithm or fleet.argocd_algorithm,
        clusters=tuple(
            c if c.immovable else replace(c, shard=target[c.server]) for c in fleet.clusters
        ),
    )


def stand_in_note(fleet: Fleet) -> list[str]:
    names = [c.name for c in fleet.clusters if c.uid is None and c.server != LOCAL_SERVER]
    if not names:
        return []
    return [
        f"Argo CD hashes each Secret's UID, and there is no uid for {some(names)}. With made-up "
        "ones its results are typical, not exact."
    ]


def _shard_rows(
    clusters: Sequence[PlannedCluster],
    slots: Sequence[Slot],
    placement: Placement,
) -> tuple[PlannedShard, ...]:
    before, after = defaultdict(list), defaultdict(list)
    for cluster in clusters:
        after[cluster.shard].append(cluster)
        if cluster.previous_shard is not None:
            before[cluster.previous_shard].append(cluster)

    def carried(held: Sequence[PlannedCluster]) -> Carried:
        return Carried(len(held), sum(c.apps for c in held), sum(c.load for c in held))

    rows = [
        PlannedShard(
            slot.shard,
            _STATES[slot.emptying],
            slot.weight,
            round(placement.fair_share[slot.shard], 2),
            # Rounded down, so that it compares with whole loads as the exact bound does.
            int(placement.bound[slot.shard] * 100 + 1e-6) / 100,
            carried(before.pop(slot.shard, ())),
            carried(after[slot.shard]),
        )
        for slot in slots
    ]
    gone = (PlannedShard(n, "Gone", 0, 0, 0, carried(before[n]), Carried()) for n in sorted(before))
    return (*rows, *gone)


def _over_the_bound(rows: Sequence[PlannedShard], oversized: Sequence[PlannedCluster]) -> list[int]:
    """An oversized cluster excuses its shard only for its own load."""
    excused = {each.shard: each.load for each in sorted(oversized, key=lambda each: each.load)}
    return [
        row.shard
        for row in rows
        if over_the_bound(row.after.load, row.bound, excused.get(row.shard, 0))
    ]


def _summary(rows: Sequence[PlannedShard], moves: Sequence[PlannedMove], balanced: bool) -> Summary:
    ratio = peak([(row.after.load, row.weight if row.state == "Active" else 0) for row in rows])
    busiest = max(row.after.load for row in rows)
    mib = max((row.memory.target_mib for row in rows if row.memory), default=None)
    apps = sum(move.apps for move in moves)
    return Summary(balanced, busiest, round(100 * ratio), len(moves), apps, mib)


def _rebuilt(
    fleet: Fleet, strategy: Strategy, shards: int, moves: Sequence[PlannedMove]
) -> tuple[int, str]:
    """The caches that the plan has built, and words for a change of the shard count."""
    moved, every = sum(m.apps > 0 for m in moves), sum(c.apps > 0 for c in fleet.clusters)
    if shards == fleet.shards:
        return moved, ""
    restart = (
        f"Changing the shard count restarts every pod, which rebuilds {counted(every, 'cache')}"
    )
    if strategy is not Strategy.BALLAST:
        return every, f"{restart}."
    if shards <= (fleet.ceiling or 0):
        return moved, (
            f"Under the ceiling no pod restarts, and the moves build {counted(moved, 'cache')}."
        )
    return every + moved, (
        f"{restart}, and the moves build {moved:,} more. With spec.scaling.ceiling at {shards} or "
        "above, only the moves would."
    )


def _still_over(by_load: Sequence[int], by_memory: Sequence[int], priority: Priority) -> str:
    if not by_load and not by_memory:
        return ""
    shards = some([str(shard) for shard in {*by_load, *by_memory}])
    why = conflict(priority, bool(by_load), bool(by_memory)) or (
        "Pins, placement rules, the pods' capacity or the sizes of the clusters leave no move "
        "that is worth its cost."
    )
    return f"Still over {bound_of(bool(by_load), bool(by_memory))}: shard {shards}. {why}"


def _notes(
    fleet: Fleet, strategy: Strategy, oversized: Sequence[PlannedCluster], still_over: str
) -> Iterator[str]:
    if oversized:
        largest = max(oversized, key=lambda each: each.load)
        yield (
            f"Too large for any shard's bound: {some([each.name for each in oversized])}. More "
            f"shards cannot bring the busiest under {largest.load:,}. To divide a cluster, see: "
            f"ballast split {shlex.quote(largest.name)} --into 2"
        )
    if strategy is not Strategy.BALLAST:
        yield from stand_in_note(fleet)
    elif still_over:
        yield still_over
    for why, note in _UNPLACED.items():
        if names := [c.name for c in fleet.clusters if c.shard is None and c.unplaced is why]:
            yield note.format(some(names))
    if pinned := [each.name for each in fleet.clusters if each.pin is not None]:
        yield f"Pinned: {some(pinned)}. --ignore-pins shows the plan without pins."
