"""Makes a Plan for a fleet, by Ballast's planner or by one of Argo CD's algorithms."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ballast.decide.forecast import forecast_fleet, shard_memories
from ballast.decide.targets import Targets, solve
from ballast.model.balance import Balance, judge_balance, peak
from ballast.model.capacity import Pods, go_mem_limit_for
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
from ballast.model.memory import MemoryForecast
from ballast.model.messages import counted, some
from ballast.model.names import API_VERSION, LOCAL_SERVER, named
from ballast.model.placement import MAX_SHARDS, Algorithm, Reason
from ballast.model.sharing import Sharing
from ballast.placement.shares import has_share
from ballast.whatif.fleet import hashed, is_afloat, pods_of, question_of, shards_now

# Reasons that only a Plan has, beside the planner's own.
STAY, IMMOVABLE, HASH = "Stay", "Immovable", "Hash"
_LEFT_OUT = "Left out, since no pod is known to own them and Ballast may not choose one: {}."
# An assumed burst is called a guess if it is over this multiple of the one that was shown.
_NOTICEABLY = 1.1
# A shard in one of these states has a part in an even split.
_SHARING = ("Active", "OutOfMemory")
_STATES = {
    None: "Active",
    Reason.DRAIN: "Draining",
    Reason.SHARD_CRITICAL: "Critical",
    Reason.OUT_OF_MEMORY: "OutOfMemory",
}


def make_plan(
    fleet: Fleet, strategy: Strategy, shards: int | None = None, targets: Targets | None = None
) -> Plan:
    """Return where the strategy puts the clusters on `shards` shards, by default the fleet's.

    `targets` are the operator's, if the fleet was made from its assessment and nothing has been
    changed. Every strategy is held to the fair shares and the bounds that come with them.
    """
    shards = shards or fleet.shards
    targets = targets or solve(question_of(fleet, shards))
    placed, stranded = targets.placement.shards, targets.stranded
    if strategy.algorithm:
        placed, stranded = _by_algorithm(fleet, strategy.algorithm, shards, targets), {}

    planned = tuple(_cluster_rows(fleet, strategy, targets, placed))
    moves = tuple(
        PlannedMove(
            c.name, c.server, c.apps, source, c.shard, HASH if c.reason == IMMOVABLE else c.reason
        )
        for c in planned
        if (source := c.previous_shard) is not None and source != c.shard
    )
    rows, forecast = _shard_rows(fleet, planned, targets), None
    if pods := pods_of(fleet, shards):
        rows = _with_memory(rows, fleet, planned, targets, pods)
        memories = (row.memory for row in rows if row.memory)
        forecast = forecast_fleet(targets, placed, stranded, pods, memories)
    ours = strategy is Strategy.BALLAST
    # No limit is prescribed from a mere lower bound, or during the search for a cluster that kills
    # its pod, since that cluster may exhaust any limit.
    searching = any(slot.emptying is Reason.OUT_OF_MEMORY for slot in targets.question.slots)
    prescribed = forecast if forecast and ours and not (searching or forecast.lower_bound) else None
    balance = _balance_after(fleet, rows, planned)
    caches, rebuilding = _rebuilt(fleet, strategy, shards, moves)
    notes = [
        *filter(None, [rebuilding]),
        *(_memory_notes(forecast, planned, stranded) if forecast else ()),
        *(_prescription_notes(prescribed, pods, planned) if pods and prescribed else ()),
        *_balance_notes(fleet, strategy, planned, targets, balance),
        *(stand_in_note(fleet) if strategy.algorithm else ()),
        *_cluster_notes(fleet, planned, ours and targets.resumed),
    ]
    return Plan(
        api_version=API_VERSION,
        kind="Plan",
        strategy=strategy,
        summary=_summary(rows, moves, not (balance.over or targets.question.awaited), caches),
        shards=rows,
        clusters=planned,
        moves=moves,
        oversized=tuple(sorted(targets.placement.giants)),
        notes=tuple(notes),
        memory=forecast,
        helm_values=_helm_values(prescribed, shards) if prescribed else None,
    )


def compare(
    fleet: Fleet, shards: int | None = None, targets: Targets | None = None
) -> tuple[Contender, ...]:
    """Return each strategy's result on the fleet, and what it would move for one more shard."""
    shards = shards or fleet.shards
    targets = targets or solve(question_of(fleet, shards))
    contenders = []
    for strategy in Strategy:
        plan = make_plan(fleet, strategy, shards, targets)
        grown = None
        if shards < MAX_SHARDS:
            grown = make_plan(carried_out(fleet, plan), strategy, shards + 1).summary
        loads = tuple(row.after.load for row in plan.shards if row.state != "Gone")
        contenders.append(Contender(strategy, plan.summary, loads, grown))
    return tuple(contenders)


def carried_out(fleet: Fleet, plan: Plan) -> Fleet:
    """Return the fleet as it is once all of the plan's moves have been made."""
    placed = {cluster.server: cluster.shard for cluster in plan.clusters}

    def moved(cluster: FleetCluster) -> FleetCluster:
        if cluster.server not in placed:
            return cluster
        shard = None if is_afloat(cluster) else placed[cluster.server]
        return replace(cluster, shard=shard, unplaced=None, target=None)

    return replace(
        fleet,
        shards=plan.count,
        argocd_algorithm=plan.strategy.algorithm or fleet.argocd_algorithm,
        clusters=tuple(map(moved, fleet.clusters)),
    )


def _server(key: str) -> str:
    """Return the Fleet's server for an item's key. The operator ends a guest's key in a slash."""
    return key.removesuffix("/")


def _by_algorithm(
    fleet: Fleet, algorithm: Algorithm, shards: int, targets: Targets
) -> dict[str, int]:
    """Return each item's shard under Argo CD's algorithm, which obeys a shard that is written."""
    default = hashed(fleet, algorithm, shards)
    free = {each.server for each in fleet.clusters if is_afloat(each) or each.held}
    return {
        item.key: default[_server(item.key)]
        if item.fixed_shard is None or item.key in free
        else item.fixed_shard
        for item in targets.question.items
    }


def _cluster_rows(
    fleet: Fleet, strategy: Strategy, targets: Targets, placed: Mapping[str, int]
) -> Iterator[PlannedCluster]:
    """Yield a row for each cluster that has an owner after the plan, in the order of servers."""
    items = {_server(item.key): item for item in targets.question.items}
    now = shards_now(fleet)
    for cluster in sorted(fleet.clusters, key=lambda each: each.server):
        if (item := items.get(cluster.server)) is None:
            part, at = cluster.part, cluster.shard
            if part and at is not None and at in targets.placement.bound:
                # This member of a shared cluster has no pod, and is still given Applications.
                carried = part.target_apps, part.target_load
                yield PlannedCluster(cluster.name, cluster.server, *carried, at, IMMOVABLE, at)
            continue
        if strategy is Strategy.BALLAST and item.key in targets.reasons:
            reason: str = targets.reasons[item.key]
        elif cluster.immovable:
            reason = IMMOVABLE
        elif cluster.pin == placed[item.key]:
            reason = Reason.PIN
        else:
            reason = STAY if strategy is Strategy.BALLAST else HASH
        yield PlannedCluster(
            cluster.name,
            cluster.server,
            cluster.part.target_apps if cluster.part else cluster.apps,
            cluster.part.target_load if cluster.part else item.load,
            placed[item.key],
            reason,
            now[cluster.server],
            item.memory if fleet.memory.enabled else None,
        )


def _shard_rows(
    fleet: Fleet, planned: Sequence[PlannedCluster], targets: Targets
) -> tuple[PlannedShard, ...]:
    """Return a row for each shard, and one for each former shard that a cluster still names."""
    parts = {each.server: each for each in fleet.clusters if each.part}
    before, after = defaultdict(list), defaultdict(list)
    for cluster in planned:
        after[cluster.shard].append(cluster)
        if (source := cluster.previous_shard) is None:
            continue
        if part := parts.get(cluster.server):
            cluster = replace(cluster, apps=part.apps, load=part.apps and part.planned_load)
        before[source].append(cluster)

    def carried(held: Sequence[PlannedCluster]) -> Carried:
        return Carried(len(held), sum(c.apps for c in held), sum(c.load for c in held))

    killed = targets.question.killed
    rows = [
        PlannedShard(
            slot.shard,
            _STATES[slot.emptying or (Reason.OUT_OF_MEMORY if slot.shard in killed else None)],
            slot.weight,
            round(targets.placement.fair_share[slot.shard], 2),
            round(targets.placement.bound[slot.shard], 2),
            carried(before.pop(slot.shard, ())),
            carried(after[slot.shard]),
        )
        for slot in targets.question.slots
    ]
    gone = (PlannedShard(n, "Gone", 0, 0, 0, carried(before[n]), Carried()) for n in sorted(before))
    return (*rows, *gone)


def _with_memory(
    rows: Sequence[PlannedShard],
    fleet: Fleet,
    planned: Sequence[PlannedCluster],
    targets: Targets,
    pods: Pods,
) -> tuple[PlannedShard, ...]:
    measured = {each.server for each in fleet.clusters if each.memory_mib is not None}
    held = ((c.previous_shard, c.shard, c.memory_mib or 0, c.server in measured) for c in planned)
    memories = shard_memories(held, (row.shard for row in rows), targets, pods)
    for row in rows:
        if row.state == "Gone":
            memories[row.shard] = replace(memories[row.shard], target_mib=0)
    return tuple(replace(row, memory=memories[row.shard]) for row in rows)


def _balance_after(
    fleet: Fleet, rows: Sequence[PlannedShard], planned: Sequence[PlannedCluster]
) -> Balance:
    """Return the shards that will be over a bound once the plan is carried out."""
    parts = {each.server for each in fleet.clusters if each.part}
    after = (
        (r.shard, r.after.load, r.bound, r.memory and replace(r.memory, mib=r.memory.target_mib))
        for r in rows
    )
    return judge_balance(after, {each.shard for each in planned if each.server not in parts})


def _summary(
    rows: Sequence[PlannedShard], moves: Sequence[PlannedMove], balanced: bool, caches: int
) -> Summary:
    shares = [(row.after.load, row.weight if row.state in _SHARING else 0) for row in rows]
    return Summary(
        balanced=balanced,
        busiest_load=max(row.after.load for row in rows),
        peak_percent=round(100 * peak(shares)),
        moved_clusters=len(moves),
        moved_apps=sum(move.apps for move in moves),
        busiest_mib=max((row.memory.target_mib for row in rows if row.memory), default=None),
        caches_built=caches,
    )


def _rebuilt(
    fleet: Fleet, strategy: Strategy, shards: int, moves: Sequence[PlannedMove]
) -> tuple[int, str]:
    """Return how many caches the plan would build, with a note if the shard count changes."""
    moved = sum(move.apps > 0 for move in moves)
    every = sum(cluster.apps > 0 for cluster in fleet.clusters)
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
        f"{restart}, and the moves build {moved:,} more. With spec.scaling.ceiling at "
        f"{max(shards, fleet.shards)} or above, only the moves would."
    )


def _memory_notes(
    forecast: MemoryForecast, planned: Sequence[PlannedCluster], stranded: Mapping[str, int]
) -> Iterator[str]:
    """Yield a note on the clusters that fit nowhere, and one on the memory that is missing."""
    if stranded:
        names = some([each.name for each in planned if each.server in stranded])
        yield f"These should move, and stay because no pod has room for them: {names}."
    if forecast.missing_mib:
        yield f"The pods lack {forecast.missing_mib:,} MiB of capacity. {forecast.remedy}"


def _helm_values(forecast: MemoryForecast, shards: int) -> dict[str, Any]:
    """Return the argo-cd chart's values for the smallest limit that will do.

    The request is the limit too, since a pod that uses more than its request is evicted first.
    """
    tight = forecast.with_go_mem_limit
    limit = tight.limit_mib if tight else forecast.needed_limit_mib
    memory = {"memory": f"{limit}Mi"}
    values = {"replicas": shards, "resources": {"requests": memory, "limits": memory}}
    # The limit for the present Go settings relies on their GOMEMLIMIT, if they have one.
    if tight or forecast.go_mem_limit_mib:
        values["env"] = [{"name": "GOMEMLIMIT", "value": f"{go_mem_limit_for(limit)}MiB"}]
    return {"controller": values}


def _prescription_notes(
    forecast: MemoryForecast, pods: Pods, planned: Sequence[PlannedCluster]
) -> Iterator[str]:
    """Yield what the limits rest on, when they may be set, and what GOMEMLIMIT costs."""
    now, after = Counter[int | None](), Counter[int | None]()
    for each in planned:
        now[each.previous_shard] += each.memory_mib or 0
        after[each.shard] += each.memory_mib or 0
    fullest = max((mib for shard, mib in now.items() if shard is not None), default=0)
    if (until_then := pods.limit_for(fullest)) > forecast.needed_limit_mib:
        tight = pods.with_go_mem_limit(fullest)
        less = (
            f", or {tight.limit_mib:,} with GOMEMLIMIT={tight.go_mem_limit_mib}MiB" if tight else ""
        )
        yield f"These limits hold once the moves are made. Until then set {until_then:,} MiB{less}."
    if pods.assumed_burst > _NOTICEABLY * pods.shown_burst:
        yield f"The limits allow {pods.assumed_burst:,} MiB for a burst of syncs, which is a guess."
    if tight := forecast.with_go_mem_limit:
        times = pods.collections_at_rest(tight.go_mem_limit_mib, max(after.values(), default=0))
        between = f"{times:.1f} times as often" if times >= 1.05 else "no more often"
        yield (
            "With that GOMEMLIMIT, expect a burst of syncs to take about a third more CPU. "
            f"Between bursts, Go collects garbage {between}."
        )


def _balance_notes(
    fleet: Fleet,
    strategy: Strategy,
    planned: Sequence[PlannedCluster],
    targets: Targets,
    balance: Balance,
) -> Iterator[str]:
    """Yield a note on the clusters that no shard's bound fits, and on other shards over theirs."""
    placement = targets.placement
    if strategy is Strategy.BALLAST and targets.question.awaited:
        yield "A pod is down or was lately killed, so nothing moves for balance until it is well."
        return
    shards = sum(map(has_share, targets.question.slots))
    if 0 < len(planned) < shards:
        yield (
            f"{shards - len(planned)} of {shards} shards must idle, since a cluster runs on one "
            f"shard and there are only {len(planned)}. Use fewer shards, or divide a cluster."
        )
    oversized = [each for each in planned if each.server in placement.giants]
    excused = placement.giants | targets.question.parts
    by_memory = placement.memory.giants - excused if placement.memory else set()
    heavy = [each for each in planned if each.server in by_memory and each.shard in balance.over]
    if oversized:
        largest = max(oversized, key=lambda each: each.load)
        note = (
            f"Too large for any shard's bound: {some([each.name for each in oversized])}. More "
            f"shards cannot bring the busiest under {largest.load:,}."
        )
        (cluster,) = named(fleet.clusters, largest.server)
        if Sharing(cluster.server, cluster.name_in_argocd, (0, 1)).fits_the_flag:
            is_unique = named(fleet.clusters, cluster.name) == [cluster]
            word = shlex.quote(cluster.name if is_unique else cluster.server)
            note += f" To share a cluster, give the same input to: ballast split {word}"
        yield note
    if heavy:
        yield f"Too large for any shard's bound of memory: {some([c.name for c in heavy])}."
    others = balance.without({each.shard for each in (*oversized, *heavy)})
    if strategy is Strategy.BALLAST and others.over:
        why = others.conflict or (
            "Pins, placement rules, the pods' capacity or the sizes of the clusters leave no move "
            "that is worth its cost."
        )
        if unwell := [str(s.shard) for s in targets.question.slots if s.intake is not None]:
            why = f"Shard {some(unwell)} takes little until its pod is well."
        yield f"Still over {others}. {why}"


def _cluster_notes(fleet: Fleet, planned: Sequence[PlannedCluster], resumed: bool) -> Iterator[str]:
    owned = {each.server for each in planned}
    notes = defaultdict[str, list[str]](list)
    for each in fleet.clusters:
        if each.server not in owned:
            notes[_LEFT_OUT].append(each.name)
        elif each.unplaced is Reason.NO_OWNER:
            notes["No pod owns these now: {}."].append(each.name)
        elif each.unplaced is Reason.OWNER_UNKNOWN:
            notes["Where these run now is unknown, so each may be a move: {}."].append(each.name)
        if each.held:
            notes["Held where they are for now: {}."].append(each.name)
        if each.pin is not None:
            notes["Pinned: {}. --ignore-pins shows the plan without pins."].append(each.name)
    if resumed and any(each.target and not each.immovable for each in fleet.clusters):
        yield "The operator has settled on a plan, and these are its remaining moves."
    yield from (note.format(some(names)) for note, names in sorted(notes.items()))


def stand_in_note(fleet: Fleet) -> list[str]:
    """Return a note on the clusters for which Argo CD's algorithms get a made-up UID, if any."""
    names = [c.name for c in fleet.clusters if c.uid is None and c.server != LOCAL_SERVER]
    if not names:
        return []
    return [
        f"Argo CD hashes each Secret's UID, and there is no uid for {some(names)}. With made-up "
        "ones its results are typical, not exact."
    ]
