"""Which of the writes that a plan needs are sent now: required ones, then moves, then records."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ballast.model.cluster_record import Change, Intent
from ballast.model.decision import Write
from ballast.model.findings import NOTHING, Findings, merged, wake_at
from ballast.model.placement import Reason
from ballast.model.report import Wait, Waiting
from ballast.model.words import counted, quoted
from ballast.planning.decide import waits
from ballast.planning.decide.budget import Allowance, Budget, allowance, charged, in_window
from ballast.planning.decide.clusters.assess import Assessed, Clusters
from ballast.planning.decide.clusters.departures import last_departure
from ballast.planning.decide.clusters.load import Loads
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.memory.sizes import Memory
from ballast.planning.decide.moves import Plan, room_for
from ballast.planning.decide.room import Move
from ballast.planning.decide.shards.health import Shards
from ballast.planning.decide.shards.topology import Topology
from ballast.planning.decide.split.units import Units
from ballast.planning.decide.targets import Targets
from ballast.planning.decide.waits import BATCH, BATCH_IS_FULL, Climate, Delay, delay

# The budget goes to the most pressing reason first.
URGENCY = (
    Reason.SHARD_CRITICAL,
    Reason.OUT_OF_MEMORY,
    Reason.PIN,
    Reason.OVER_CAPACITY,
    Reason.DRAIN,
    Reason.NOT_ALLOWED,
    Reason.SPREAD,
    Reason.MEMORY,
    Reason.OVERLOAD,
    Reason.FILL,
    Reason.OWNER_UNKNOWN,
    Reason.OPT_OUT,
)
NO_ROOM = delay(Wait.ROOM, "another cluster must leave its target first")


class Paced(Struct, frozen=True):
    writes: tuple[Write, ...]
    # By server: the intent behind each write, and why each of the other clusters waits.
    intents: Mapping[str, Intent]
    waiting: Mapping[str, Waiting]
    # For the clusters where this has changed. None: it waits for no sync any more.
    syncing_since: Mapping[str, float | None]
    budget: Budget
    departure_at: float
    moved: bool
    # More could be sent, so the next decision is due at once.
    batch_is_full: bool
    findings: Findings


class _Batch(Struct, frozen=True):
    intents: Mapping[str, Intent]
    delays: Mapping[str, Delay]


def _replaced(assessed: Assessed, shard: int | None) -> str:
    """What a write of this shard replaces, where that is worth telling."""
    secret = next((each for each in assessed.cluster.secrets if each.shard != shard), None)
    if secret and secret.shard_text is not None:
        return f"data.shard was {quoted(secret.shard_text, 32)}"
    return "data.shard had been removed" if assessed.required_write is Change.RESTORE else ""


def _only_records(each: Assessed) -> bool:
    """Its required write changes no owner, and so is in no hurry."""
    if each.moves_when_written:
        return False
    # A record that is half written, or that replaces a value, does not wait its turn.
    blank = all(secret.shard_text is None for secret in each.cluster.secrets)
    return each.required_write is Change.RELEASE or (each.required_write is Change.RECORD and blank)


def _is_urgent(each: Assessed) -> bool:
    return bool(each.required_write) and not (each.moves_when_written or _only_records(each))


def _required_writes(plan: Plan, urgent: Sequence[Assessed]) -> _Batch:
    """These go ahead of the budget."""
    intents = {}
    for each in urgent[:BATCH]:
        change, unfinished, shard = each.required_write, each.record.intent, plan.start_of(each)
        assert change
        if unfinished and (unfinished.change, unfinished.to) == (change, each.baseline):
            intents[each.cluster.server] = replace(unfinished, at=plan.inputs.now)
        else:
            intents[each.cluster.server] = plan.intent(each, change, shard, _replaced(each, shard))
    return _Batch(intents, {each.cluster.server: BATCH_IS_FULL for each in urgent[BATCH:]})


def _moves(
    plan: Plan, climate: Climate, moving: Sequence[Assessed], allowed: Allowance, space: int
) -> tuple[_Batch, dict[str, float]]:
    """Also gives the clusters that now start to wait for a sync."""
    inputs, policy, left = plan.inputs, plan.inputs.spec.moves, allowed.left
    intents: dict[str, Intent] = {}
    if not moving:
        return _Batch(intents, {}), {}
    moves = {each.cluster.server: plan.move(each) for each in moving}
    delays, syncing, interrupted = {}, {}, set()
    for each in moving:
        server = each.cluster.server
        reason, to = plan.targets.reasons[server], plan.shards.each[moves[server].to]
        wait = waits.delay_of_move(inputs, climate, each, reason, to)
        if lack := plan.targets.stranded.get(server):
            wait = delay(Wait.ROOM, f"shard {to.number} lacks {lack:,} MiB for it")
        if wait is None and each.cluster.tally.busy and not waits.is_stranded(each, plan.shards):
            if (since := each.record.syncing_since) is None:
                since = syncing[server] = inputs.now
            wait = waits.delay_for_sync(inputs, server, since)
            interrupted.add(server)
        if wait:
            delays[server] = wait

    room, delayed = room_for(plan, moves), [moves[server] for server in delays]
    ready, circle = [move for move in moves.values() if move.server not in delays], list[Move]()
    while ready and len(intents) < space:
        move = next(filter(room.fits, ready), None)
        if move is None:
            # An exchange starts only if the budget lets it end, or never would.
            circle = room.exchange(ready, delayed)
            move = (
                circle[0] if circle and left >= min(len(circle), policy.max_per_interval) else None
            )
        if move is None or left < (cost := move.server not in allowed.unanswered):
            break
        each = plan.clusters.by_server[move.server]
        change = Change.RELEASE if each.required_write is Change.RELEASE else Change.MOVE
        intents[move.server] = plan.intent(
            each, change, move.to, syncing=move.server in interrupted
        )
        room.take(move)
        ready.remove(move)
        left -= cost
    budget = (
        f"the budget is {counted(policy.max_per_interval, 'move')} in {policy.interval_seconds} s"
    )
    over_budget = delay(Wait.BUDGET, budget, wake_at(allowed.grows_at))
    for move in ready:
        if len(intents) >= space and left > 0:
            delays[move.server] = BATCH_IS_FULL
        else:
            delays[move.server] = over_budget if left <= 0 or move in circle else NO_ROOM
    return _Batch(intents, delays), syncing


def _records(plan: Plan, unrecorded: Sequence[Assessed], space: int) -> tuple[_Batch, float]:
    """Each Secret write wakes every ApplicationSet, so recording a whole fleet is spread out."""
    now, due = plan.inputs.now, plan.inputs.previous.next_record_at
    rate = plan.inputs.spec.moves.pins_per_second
    sent = unrecorded[: min(rate, space) if now >= due else 0]
    message = f"shards are recorded at {rate} a second"
    later = delay(Wait.RATE_LIMIT, message, wake_at(due) if now < due else NOTHING)
    batch = _Batch(
        {
            each.cluster.server: plan.intent(
                each, each.required_write or Change.RECORD, plan.start_of(each)
            )
            for each in sent
        },
        {each.cluster.server: later for each in unrecorded[len(sent) :]},
    )
    return batch, now + len(sent) / rate if sent else due


def _by_urgency(plan: Plan, moving: Sequence[Assessed], allowed: Allowance) -> list[Assessed]:
    targets, loads, refusals = plan.targets, plan.loads, plan.inputs.snapshot.refusals

    def urgency(each: Assessed) -> tuple[bool, bool, int, int, str]:
        server = each.cluster.server
        reason = targets.reasons[server]
        rank = URGENCY.index(reason) if reason in URGENCY else 0
        return (
            server not in allowed.unanswered,
            server in refusals,
            rank,
            -loads.by_server[server],
            server,
        )

    return sorted(moving, key=urgency)


def _write(assessed: Assessed, intent: Intent) -> Write:
    secrets = tuple(each.name for each in assessed.cluster.secrets if each.shard != intent.value)
    return Write(assessed.cluster.server, secrets, intent.value)


def unpaced(inputs: Inputs, clusters: Clusters) -> Paced:
    """For a plan that a resize has put out of date. The next decision follows at once."""
    budget = Budget(charged(inputs, clusters.landed), inputs.previous.next_record_at)
    return Paced((), {}, {}, {}, budget, inputs.previous.departure_at, False, False, NOTHING)


def pace(
    inputs: Inputs,
    topology: Topology,
    shards: Shards,
    clusters: Clusters,
    loads: Loads,
    memory: Memory,
    targets: Targets,
    units: Units,
) -> Paced:
    plan, by_server, reasons = (
        Plan(
            inputs,
            shards,
            clusters,
            loads,
            memory,
            targets,
            {s: p for s, p in units.parts.items() if len(p) > 1},
        ),
        clusters.by_server,
        targets.reasons,
    )
    table = clusters.table
    wanting = table.among(table.column(lambda each: each.required_write).keys() | reasons.keys())
    barred = {
        s: wait for s, each in wanting.items() if (wait := waits.delay_of_any_write(inputs, each))
    }
    free = [each for server, each in wanting.items() if server not in barred]
    podless = {
        each.cluster.server: wait
        for each in free
        if each.required_write and (wait := waits.delay_for_pod(shards.each[plan.start_of(each)]))
    }
    urgent = {
        e.cluster.server: e for e in free if _is_urgent(e) and e.cluster.server not in podless
    }
    required = _required_writes(plan, list(urgent.values()))

    rolling = topology.rollout.advancing
    departure_at = last_departure(inputs, clusters.absent)
    climate = Climate(
        shards, rolling, loads.measured, memory.measuring, topology.count_since, departure_at
    )
    landed_at = charged(inputs, clusters.landed)
    pending = table.column(lambda each: each.record.intent)
    allowed = allowance(inputs, landed_at, {**pending, **required.intents})
    moving = [
        each
        for each in free
        if each.cluster.server in reasons
        and each.cluster.server not in urgent
        and each.required_write not in (Change.PLACE, Change.REPAIR)
    ]
    space = BATCH - len(required.intents)
    moves, syncing = _moves(plan, climate, _by_urgency(plan, moving, allowed), allowed, space)

    taken = moves.intents.keys() | podless.keys()
    unrecorded = [each for each in free if _only_records(each) and each.cluster.server not in taken]
    records, next_record_at = _records(plan, unrecorded, space - len(moves.intents))

    intents = {**required.intents, **moves.intents, **records.intents}
    # A cluster that waits for its move and to be recorded gives the move's reason.
    delays = {**records.delays, **podless, **moves.delays, **required.delays, **barred}
    synced = [
        server
        for server, each in table.where(lambda each: each.record.syncing_since is not None).items()
        if not (server in reasons and each.cluster.tally.busy)
    ]
    # Old times are dropped only beside another change, so that a quiet fleet saves no state.
    landed_at = in_window(inputs, landed_at) if clusters.landed or moving else landed_at
    return Paced(
        writes=tuple(_write(by_server[server], intent) for server, intent in intents.items()),
        intents=intents,
        waiting={server: each.waiting for server, each in delays.items()},
        syncing_since={**dict.fromkeys(synced), **syncing},
        budget=Budget(landed_at, next_record_at),
        departure_at=departure_at,
        moved=bool(moves.intents),
        batch_is_full=any(each is BATCH_IS_FULL for each in delays.values()),
        findings=merged(
            [
                *waits.explain_refusals(inputs, (each.cluster for each in wanting.values())),
                *(each.findings for each in (*delays.values(), *records.delays.values())),
            ]
        ),
    )
