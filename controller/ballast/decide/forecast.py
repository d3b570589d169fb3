"""Forecasts the pods' memory once a plan is carried out, for the report and for `ballast plan`.

It finds what each pod uses now and after the plan, how much memory is missing, and which limit
would be enough, also with any one shard lost. No move depends on the forecast. Only
`shards_to_hold` feeds a decision, since the recommended shard count is worked out from it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from heapq import heapify, heapreplace
from itertools import chain
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.assessment import Assessment
from ballast.decide.targets import Targets
from ballast.model.capacity import Pods
from ballast.model.decision import NOTHING, Findings, cluster_problem, merged, problem
from ballast.model.memory import MemoryForecast, ShardMemory, basis, mostly_measured
from ballast.model.objects import Ref
from ballast.model.placement import Item, Priority, Slot
from ballast.model.problems import Cause
from ballast.placement import place
from ballast.placement.assignment import SPARE_CAPACITY
from ballast.placement.capacity import mib_as_placed, past_capacity
from ballast.placement.shares import has_share, takes_work
from ballast.placement.solver import level_memory, missing_capacity


class Forecasts(Struct, frozen=True):
    """The forecast for the fleet and for each shard. With memory off they are None and empty."""

    fleet: MemoryForecast | None
    by_shard: Mapping[int, ShardMemory]
    # These are only for the report: they are found after the writes, and set no wake-up time.
    findings: Findings


def forecast_memory(assessment: Assessment) -> Forecasts:
    """Return the forecast for the assessment's targets, and the problems that it shows."""
    memory, targets, clusters = assessment.memory, assessment.targets, assessment.clusters.by_server
    if (pods := memory.pods) is None:
        return Forecasts(None, {}, NOTHING)
    placed = targets.placement.shards
    own = (
        (each.applied, placed.get(server), memory.sizes[server], server in memory.measured)
        for server, each in clusters.items()
    )
    guests = (
        (i.fixed_shard, i.fixed_shard, i.memory, pods.measured)
        for i in targets.items
        if i.key not in clusters
    )
    rows = shard_memories(chain(own, guests), range(len(assessment.shards.each)), targets, pods)
    forecast = forecast_fleet(targets, placed, targets.stranded, pods, rows.values())
    return Forecasts(forecast, rows, merged(_explain(assessment, forecast, rows)))


def _explain(
    assessment: Assessment, forecast: MemoryForecast, rows: Mapping[int, ShardMemory]
) -> Iterator[Findings]:
    """Yield the problems: clusters that fit nowhere, and pods that stay too full."""
    memory, targets = assessment.memory, assessment.targets
    for server, lack in sorted(targets.stranded.items()):
        each, size = assessment.clusters.by_server[server], memory.sizes[server]
        message = (
            f"{each.cluster.name} stays on shard {each.applied}, since no pod that it may go to "
            f"has room for its {size:,} MiB ({basis(server in memory.measured)}): {lack:,} MiB "
            f"are missing for it, and {forecast.missing_mib:,} in all. {forecast.remedy}"
        )
        yield cluster_problem(Cause.NO_ROOM, each.cluster, message)

    used = mib_as_placed(targets.items, targets.placement.shards)
    for number in past_capacity(targets.question.slots, used):
        row, killed = rows[number], assessment.shards.each[number].killed
        excess = max(1, row.target_mib - (row.capacity_mib or 0))
        message = (
            f"it keeps {row.target_mib:,} MiB ({basis(row.measured)}) against a capacity of "
            f"{row.capacity_mib:,}, and nothing more can leave it: {excess:,} MiB are missing. "
            f"{forecast.remedy}"
        )
        if killed or not memory.measuring:
            advice = not (row.measured or killed)
            yield problem(Cause.OVER_CAPACITY, Ref("Shard", str(number)), message, advice)


# Each pod


def shard_memories(
    clusters: Iterable[tuple[int | None, int | None, int, bool]],
    shards: Iterable[int],
    targets: Targets,
    pods: Pods,
) -> dict[int, ShardMemory]:
    """Return the memory of each shard's pod, now and after the plan.

    A cluster is given as its shard now, its target, its MiB, and whether those MiB are measured.
    """
    now = defaultdict[int | None, int](int)
    after, measured = now.copy(), now.copy()
    for here, target, mib, is_measured in clusters:
        now[here] += mib
        after[target] += mib
        if is_measured:
            measured[here] += mib

    bounds = targets.placement.memory.bound if targets.placement.memory else {}
    capacities = {slot.shard: slot.capacity for slot in targets.question.slots}

    def row(shard: int) -> ShardMemory:
        pod, bound, capacity = pods.of(shard), bounds.get(shard), capacities.get(shard)
        parts = [(measured[shard], True), (now[shard] - measured[shard], False)]
        at_rest = pods.at_rest(pod, now[shard])
        return ShardMemory(
            mib=at_rest,
            # The figure at rest counts the binary's pages, and the peak that Go reports does not.
            peak_mib=max(pod.peak, at_rest) if pod.peak and pod.confirmed else pod.peak,
            target_mib=pods.at_rest(pod, after[shard]),
            bound_mib=None if bound is None else pods.at_rest(pod, int(bound + 1e-6)),
            capacity_mib=None if capacity is None else pods.at_rest(pod, capacity),
            limit_mib=pod.limit if shard in capacities else None,
            measured=pod.confirmed and (mostly_measured(parts) if now[shard] else pods.measured),
        )

    return {shard: row(shard) for shard in shards}


# The fleet

# With at most this many clusters, a plan's result may fit although no order of its moves does.
_FEW_CLUSTERS = 50
# The search for a capacity that is enough raises it by this factor, at most this many times.
_TRIAL_STEP = 1.06
_MOST_TRIALS = 8


def forecast_fleet(
    targets: Targets,
    shards: Mapping[str, int],
    stranded: Mapping[str, int],
    pods: Pods,
    rows: Iterable[ShardMemory],
) -> MemoryForecast:
    """Return what the fleet lacks, and which limits it needs, with the items on these `shards`.

    `stranded` has the items that must move and fit nowhere, each with the MiB that it lacks.
    """
    items, slots = targets.items, targets.question.slots
    used = mib_as_placed(items, shards)
    movable, confined = defaultdict(list), 0
    for item in filter(attrgetter("memory"), items):
        if item.fixed_shard is None and item.allowed != frozenset([shards[item.key]]):
            movable[shards[item.key]].append(item)
        else:
            confined += item.key not in targets.question.parts
    limited = any(slot.capacity is not None for slot in slots)
    # A pod without a limit is taken to be as large as the largest that has one. If none has, all
    # capacities are 0, so the pod with the most room is still the emptiest.
    widest = max((slot.capacity or 0 for slot in slots), default=0)
    working = {
        slot.shard: replace(slot, capacity=widest) if slot.capacity is None else slot
        for slot in slots
        if has_share(slot)
    }
    roomiest = sorted((-slot.room(used[shard]), shard) for shard, slot in working.items())
    losses = [_after_loss(n, movable[n], roomiest, working) for n in working if len(working) > 1]

    waiting = [item for item in items if item.key in stranded] if stranded else []
    # A shard that is unwell still counts for a later failover, but it takes nothing now.
    takers = [(excess, shard) for excess, shard in roomiest if takes_work(working[shard])]
    peak = max(0, *used.values(), _pack(waiting, takers, working)[0] if takers else 0)
    free = int(sum(max(0, -excess) for excess, _ in takers))
    unplaced = max(0, *stranded.values(), sum(item.memory for item in waiting) - free)
    missing = sum(past_capacity(slots, used).values()) + unplaced
    survives = bool(losses) and not missing and all(fits for _, fits in losses)

    # Setting the advised limit changes the plan, and the limit must be enough for that plan too.
    # After a kill nothing is balanced, so the limit must hold the clusters where they are.
    enough = _enough(items, slots, peak) if missing and not pods.any_killed else peak
    if not limited and not pods.any_killed:
        # Once there is a limit, a move that could wait must leave some room.
        enough = math.ceil(peak / (1 - SPARE_CAPACITY))
        if len(items) <= _FEW_CLUSTERS and any(shards[item.key] != item.shard for item in items):
            enough = _enough(items, slots, enough, least=enough)
    after_loss = max([enough, *(mib for mib, _ in losses)])
    if losses and not (limited and survives):
        # A new limit would change the plan, so this bound must hold for any plan: the emptiest
        # survivor is never above the mean, and then takes at most the largest cluster.
        largest = max((item.memory for there in movable.values() for item in there), default=0)
        mean = (sum(used.values()) - largest) / (len(working) - 1)
        after_loss = max(after_loss, math.ceil(mean + largest))
    # The plan keeps to the last measurement when pods fall silent, but the figures are estimates.
    confirmed = not mostly_measured((row.mib - pods.base, not row.measured) for row in rows)
    # A kill is evidence too, and whoever has pods dying needs a figure to act on.
    guessed = not (pods.measured or (pods.any_killed and limited))
    too_large = any(item.memory > widest for item in items)
    return MemoryForecast(
        measured=pods.measured and confirmed,
        priority=Priority.BOTH,
        base_mib=pods.base,
        limit_mib=min(pods.limits.values(), default=None),
        go_mem_limit_mib=pods.usual.go_limit,
        needed_limit_mib=pods.limit_for(enough),
        with_go_mem_limit=pods.with_go_mem_limit(enough) if pods.measured else None,
        lower_bound=guessed,
        confined_clusters=confined,
        failover_limit_mib=pods.limit_for(after_loss) if losses else None,
        survives_shard_loss=survives and not confined if limited else None,
        missing_mib=missing,
        shards_would_help=not too_large if missing and (pods.measured or not too_large) else None,
    )


# Each pod's room, negated, and its shard. It is sorted, so the roomiest is first and it is a heap.
_Rooms = Sequence[tuple[float, int]]


def _after_loss(
    lost: int, orphans: Sequence[Item], roomiest: _Rooms, slots: Mapping[int, Slot]
) -> tuple[int, bool]:
    """Return the result of `_pack` for the clusters of a lost shard, on the other pods."""
    # Each cluster goes to the roomiest pod, so n clusters reach only the n roomiest, unless some
    # are confined to certain shards. Leaving the rest out saves time in a large fleet.
    if not any(map(attrgetter("allowed"), orphans)):
        roomiest = roomiest[: len(orphans) + 2]
    return _pack(orphans, [pod for pod in roomiest if pod[1] != lost], slots)


def _pack(items: Sequence[Item], roomiest: _Rooms, slots: Mapping[int, Slot]) -> tuple[int, bool]:
    """Put the items on these pods, the largest first, each where the most room is left.

    Return the MiB of clusters on the fullest of the pods, and whether all are within capacity.
    An item that none of the pods is allowed to take may go to any. A pin outranks allowed shards.
    """
    heap = list(roomiest)
    for item in sorted(items, key=attrgetter("memory"), reverse=True):
        open_to = item.allowed if item.fixed_shard is None else {item.fixed_shard}
        if open_to and (allowed := [pod for pod in heap if pod[1] in open_to]):
            excess, shard = best = min(allowed)
            heap[heap.index(best)] = excess + item.memory, shard
            heapify(heap)
        else:
            excess, shard = heap[0]
            heapreplace(heap, (excess + item.memory, shard))
    return round(max([slots[shard].room() + excess for excess, shard in heap])), max(heap)[0] <= 0


def _enough(items: Sequence[Item], slots: Sequence[Slot], peak: int, least: int = 0) -> int:
    """Return a capacity of at least `least` with which the solver leaves nothing missing.

    The search starts from the peak of a plan that balances memory and has no limits. If it gives
    up, the answer is at least `peak`.
    """
    takers = [slot for slot in slots if takes_work(slot)]
    if len(items) > _FEW_CLUSTERS and takers:
        # The emptiest pod is never above the mean, so this much always has room for one more. Where
        # clusters are many, that is close enough, and it takes no search.
        sizes = [item.memory for item in items]
        mean = sum(sizes) / len(takers)
        return math.ceil(max(mean + max(sizes), _most_confined(items)) / (1 - SPARE_CAPACITY))
    level = level_memory(items, slots).shards
    capacity = max([least, *mib_as_placed(items, level).values()])
    for _ in range(_MOST_TRIALS):
        trial = [replace(slot, capacity=capacity) for slot in slots]
        if not missing_capacity(items, trial, place(items, trial)):
            return capacity
        capacity = math.ceil(capacity * _TRIAL_STEP)
    return max(capacity, peak)


def _most_confined(items: Iterable[Item]) -> float:
    """Return the most MiB that pins and allowed shards put on one pod, if spread evenly."""
    mib = defaultdict[int, float](float)
    for item in items:
        shards = item.allowed if item.fixed_shard is None else {item.fixed_shard}
        for shard in shards or ():
            mib[shard] += item.memory / len(shards or ())
    return max(mib.values(), default=0)


def shards_to_hold(sizes: Iterable[int], capacity: float) -> int:
    """Return how many pods of this capacity hold clusters of these sizes, with room to spare.

    Large clusters are packed by first fit, the largest first, and one that is over the capacity
    needs one shard however large it is. Small ones are taken to fill any gap.
    """
    usable = (1 - SPARE_CAPACITY) * capacity
    small = 0.0
    rooms: list[float] = []
    for size in sorted(sizes, reverse=True):
        if size <= SPARE_CAPACITY * capacity:
            small += size
        elif (at := next((n for n, room in enumerate(rooms) if size <= room), None)) is None:
            rooms.append(max(0, usable - size))
        else:
            rooms[at] -= size
    return len(rooms) + max(0, math.ceil((small - sum(rooms)) / usable))
