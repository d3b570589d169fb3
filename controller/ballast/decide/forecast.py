"""Each pod's memory now and after the plan, and what does not fit."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from heapq import heapify, heapreplace
from itertools import chain
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.assessment import Assessment
from ballast.decide.clusters import Clusters
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.memory import Memory
from ballast.decide.targets import Targets
from ballast.model.decision import NOTHING, Findings, cluster_problem, merged, problem
from ballast.model.memory import (
    MemoryForecast,
    PodLimits,
    ShardMemory,
    basis,
    capacity_of,
    mostly_measured,
    priority_of,
)
from ballast.model.objects import Ref
from ballast.model.placement import Bounds, Item, Priority, Slot
from ballast.model.problems import Cause
from ballast.placement import place
from ballast.placement.assignment import SPARE
from ballast.placement.capacity import past_capacity
from ballast.placement.shares import takes
from ballast.placement.solver import lacking

# A plan that raises the busiest pod's memory by less than this part is no worse.
NOTICEABLE = 0.05
MOST_TRIALS, TRIAL_STEP = 8, 1.06
# Among so few clusters, moves may find no order that fits even where their result does.
FEW = 50
_ALLOWED = attrgetter("allowed")


# By shard: its movable clusters, the largest first; its MiB; and its capacity, if it takes work.
_Filled = tuple[Mapping[int, Sequence[Item]], Mapping[int, int], Mapping[int, float]]


def shard_memories(
    clusters: Iterable[tuple[int | None, int | None, int, bool]],
    shards: Iterable[int],
    bounds: Bounds | None,
    pods: PodLimits,
) -> dict[int, ShardMemory]:
    """Each cluster is its shard now, its target, its MiB, and whether those are measured."""
    now: dict[int | None, int] = defaultdict(int)
    after, measured = now.copy(), now.copy()
    for here, target, mib, known in clusters:
        now[here] += mib
        after[target] += mib
        if known:
            measured[here] += mib

    def row(shard: int) -> ShardMemory:
        limit, bound = pods.limits.get(shard), bounds.bound.get(shard) if bounds else None
        parts = [(measured[shard], True), (now[shard] - measured[shard], False)]
        return ShardMemory(
            mib=pods.base + now[shard],
            target_mib=pods.base + after[shard],
            bound_mib=None if bound is None else pods.base + int(bound + 1e-6),
            capacity_mib=limit and capacity_of(limit, pods.limit_percent),
            limit_mib=limit,
            measured=mostly_measured(parts) if now[shard] else pods.measured,
        )

    return {shard: row(shard) for shard in shards}


def _after_loss(
    lost: Sequence[Item], used: Mapping[int, int], room: Mapping[int, float]
) -> tuple[int, bool]:
    """The largest first, each where most room is left: the fullest pod, and whether all fit."""
    heap = [(used[shard] - most, shard) for shard, most in room.items()]
    heapify(heap)
    for item in lost:
        if item.allowed is None or item.allowed.isdisjoint(room):
            excess, shard = heap[0]
            heapreplace(heap, (excess + item.memory, shard))
        else:
            excess, shard = best = min(each for each in heap if each[1] in item.allowed)
            heap[heap.index(best)] = excess + item.memory, shard
            heapify(heap)
    return round(max([excess + room[shard] for excess, shard in heap])), max(heap)[0] <= 0


def _each_loss(filled: _Filled) -> list[tuple[int, bool]]:
    movable, used, room = filled
    emptiest = sorted(room, key=lambda shard: (used[shard] - room[shard], shard))

    def loss_of(lost: int) -> tuple[int, bool]:
        orphans = movable.get(lost, ())
        # So many clusters reach no more than so many shards, unless rules send them further.
        reached = None if any(map(_ALLOWED, orphans)) else len(orphans) + 2
        return _after_loss(orphans, used, {n: room[n] for n in emptiest[:reached] if n != lost})

    return list(map(loss_of, room)) if len(room) > 1 else []


def outlook(
    items: Sequence[Item],
    slots: Sequence[Slot],
    shards: Mapping[str, int],
    stranded: Mapping[str, int],
    pods: PodLimits,
) -> MemoryForecast:
    used, movable = dict.fromkeys((slot.shard for slot in slots), 0), defaultdict(list)
    for item in items:
        used[shard := shards[item.key]] += item.memory
        if item.pin is None and item.memory:
            movable[shard].append(item)
    for there in movable.values():
        there.sort(key=attrgetter("memory"), reverse=True)
    working = [slot for slot in slots if takes(slot)]
    limited = any(slot.capacity is not None for slot in slots)
    widest = max((slot.capacity or 0 for slot in slots), default=0)
    room = {slot.shard: widest if slot.capacity is None else slot.capacity for slot in working}
    losses = _each_loss((movable, used, room))
    waiting = [item for item in items if item.key in stranded] if stranded else []
    waiting.sort(key=attrgetter("memory"), reverse=True)
    peak = max(*used.values(), _after_loss(waiting, used, room)[0] if room else 0)

    free = sum(max(0, most - used[shard]) for shard, most in room.items())
    missing = sum(past_capacity(slots, used).values()) + _lacking(waiting, stranded, free)
    survives = bool(losses) and not missing and all(fit for _, fit in losses)

    def limit_for(mib: float) -> int:
        return math.ceil((pods.base + mib) * 100 / pods.limit_percent)

    # Advice must still hold once it is followed, though another limit makes another plan.
    enough = _enough(items, slots, pods, peak) if missing else peak
    if not limited:
        # With a limit, a move that could wait must leave some room.
        enough = math.ceil(peak / (1 - SPARE))
        if len(items) <= FEW and any(shards[item.key] != item.shard for item in items):
            enough = _enough(items, slots, pods, enough, least=enough)
    largest = max((there[0].memory for there in movable.values() if there), default=0)
    after_loss = max([enough, *(mib for mib, _ in losses)])
    if losses and not (limited and survives):
        others = (sum(used.values()) - largest) / (len(room) - 1)
        after_loss = max(after_loss, math.ceil(others + largest))
    return MemoryForecast(
        measured=pods.measured,
        priority=pods.priority,
        base_mib=pods.base,
        limit_mib=min(pods.limits.values(), default=None),
        needed_limit_mib=limit_for(enough),
        failover_limit_mib=limit_for(after_loss) if losses else None,
        survives_shard_loss=survives if limited else None,
        missing_mib=missing,
        shards_would_help=all(item.memory <= widest for item in items) if missing else None,
    )


def _enough(
    items: Sequence[Item], slots: Sequence[Slot], pods: PodLimits, peak: int, least: int = 0
) -> int:
    """Room in each pod with which a plan from here leaves nothing missing."""
    unlimited = [replace(slot, capacity=None) for slot in slots]
    level, used = place(items, unlimited, 100, Priority.MEMORY_FIRST).shards, Counter[int]()
    for item in items:
        used[level[item.key]] += item.memory
    room, priority = max([least, *used.values()]), priority_of(pods.measured, limited=True)
    for _ in range(MOST_TRIALS):
        trial = [replace(slot, capacity=room) for slot in slots]
        if not lacking(items, trial, place(items, trial, priority=priority)):
            return room
        room = math.ceil(room * TRIAL_STEP)
    return max(room, peak)


def _lacking(waiting: Sequence[Item], stranded: Mapping[str, int], free: int) -> int:
    return max(0, *stranded.values(), sum(item.memory for item in waiting) - free)


def worsening(rows: Iterable[ShardMemory]) -> str:
    """Words for a plan that raises the busiest pod's memory, and none for any other."""
    before, after = map(max, zip(*((row.mib, row.target_mib) for row in rows), strict=True))
    if after <= (1 + NOTICEABLE) * before:
        return ""
    return f"the plan takes the busiest pod from {before:,} to {after:,} MiB"


def shards_to_hold(sizes: Iterable[int], capacity: float) -> int:
    """A cluster over the capacity needs one shard, however large it is."""
    usable, small = (1 - SPARE) * capacity, 0.0
    rooms: list[float] = []
    for size in sorted(sizes, reverse=True):
        if size <= SPARE * capacity:
            small += size
        elif (at := next((n for n, room in enumerate(rooms) if size <= room), None)) is None:
            rooms.append(max(0, usable - size))
        else:
            rooms[at] -= size
    return len(rooms) + max(0, math.ceil((small - sum(rooms)) / usable))


class PodForecasts(Struct, frozen=True):
    # None and empty where the policy turns memory off.
    outlook: MemoryForecast | None
    by_shard: Mapping[int, ShardMemory]
    # For the report alone: it comes after the writes, and sets no deadline.
    findings: Findings


def _explain_shortage(
    shards: Shards, clusters: Clusters, memory: Memory, targets: Targets, prospects: PodForecasts
) -> Iterator[Findings]:
    assert prospects.outlook
    remedy = prospects.outlook.remedy
    for server, lack in sorted(targets.stranded.items()):
        each, size = clusters.by_server[server], memory.sizes[server]
        message = (
            f"{each.cluster.name} stays on shard {each.applied}, since no pod that it may go to "
            f"has room for its {size:,} MiB ({basis(server in memory.measured)}): {lack:,} MiB "
            f"are missing for it, and {prospects.outlook.missing_mib:,} in all. {remedy}"
        )
        yield cluster_problem(Cause.NO_ROOM, each.cluster, message)
    used = {n: row.target_mib - prospects.outlook.base_mib for n, row in prospects.by_shard.items()}
    for number, excess in past_capacity(memory.slots, used).items():
        row, killed = prospects.by_shard[number], shards.each[number].killed
        message = (
            f"it keeps {row.target_mib:,} MiB ({basis(row.measured)}) against a capacity of "
            f"{row.capacity_mib:,}, and nothing more can leave it: {excess:,} MiB are missing. "
            f"{remedy}"
        )
        if killed or not memory.measuring:
            about, advice = Ref("Shard", str(number)), not (row.measured or killed)
            yield problem(Cause.OVER_CAPACITY, about, message, advice)


def _warn_of_estimate(inputs: Inputs, memory: Memory, rows: Mapping[int, ShardMemory]) -> Findings:
    worse = worsening(rows.values())
    if memory.priority is not Priority.LOAD_ALONE or memory.measuring or not worse:
        return NOTHING
    message = (
        f"by an estimate, {worse}. To have memory balanced too, let Ballast reach the pods' "
        "metrics, or give them a memory limit."
    )
    return problem(Cause.MEMORY_WORSENS, inputs.policy, message, advice=True)


def forecast_memory(assessment: Assessment) -> PodForecasts:
    inputs, shards, clusters = assessment.inputs, assessment.shards, assessment.clusters
    memory, targets = assessment.memory, assessment.targets
    if (pods := memory.pods) is None:
        return PodForecasts(None, {}, NOTHING)
    placed = targets.placement.shards
    held = (
        (each.applied, placed.get(server), memory.sizes[server], server in memory.measured)
        for server, each in clusters.by_server.items()
    )
    guests = (
        (i.pin, i.pin, i.memory, pods.measured)
        for i in targets.items
        if i.key not in clusters.by_server
    )
    rows = shard_memories(
        chain(held, guests), range(len(memory.slots)), targets.placement.memory, pods
    )
    rows |= {number: replace(rows[number], measured=False) for number in memory.silent}
    # The plan keeps to the last measurement when pods fall silent, but the figures are estimates.
    heard = mostly_measured((row.mib - pods.base, row.measured) for row in rows.values())
    pods = replace(pods, measured=pods.measured and heard)
    summed = outlook(targets.items, memory.slots, placed, targets.stranded, pods)
    prospects = PodForecasts(summed, rows, NOTHING)
    shortage = _explain_shortage(shards, clusters, memory, targets, prospects)
    optional = any(reason.rebalances for reason in targets.reasons.values())
    warning = _warn_of_estimate(inputs, memory, rows) if optional else NOTHING
    return replace(prospects, findings=merged([*shortage, warning]))
