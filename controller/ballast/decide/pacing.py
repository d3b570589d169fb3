"""Which of the writes that a plan needs are sent now: required ones, then moves, then records."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.applications import ApplicationPlan
from ballast.decide.assessment import Assessment
from ballast.decide.clusters import AssessedCluster, Clusters, last_departure
from ballast.decide.gates import (
    BATCH,
    BATCH_IS_FULL,
    Allowance,
    Budget,
    Delay,
    MoveGates,
    allowance,
    charged,
    delay,
    delay_for_pod,
    delay_for_sync,
    delay_of_any_write,
    delay_of_move,
    explain_refusals,
    in_window,
    is_stranded,
)
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.load import Loads
from ballast.decide.memory import Memory
from ballast.decide.targets import Targets
from ballast.model.decision import NOTHING, Findings, Write, merged, wake_at
from ballast.model.messages import counted, quoted
from ballast.model.placement import Reason
from ballast.model.report import Part, Wait, Waiting
from ballast.model.state import Change, Health, Intent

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


class Move(Struct, frozen=True, gc=False):
    server: str
    source: int | None
    to: int
    load: int
    # A failover or a pin waits for memory, but not for room under the bound.
    pressing: bool = False
    mib: int = 0


class Room:
    """Each shard's load while moves are taken one by one."""

    def __init__(
        self,
        settled: Mapping[int, int],
        moves: Iterable[Move],
        bound: Mapping[int, float],
        free: Mapping[int, int],
    ) -> None:
        """`settled` is the load of each shard that none of the moves concerns.

        `free` is the MiB that each pod with a limit has left now.
        """
        self._free = dict[int | None, int](free.items())
        self._load, final = Counter[int | None](dict(settled.items())), Counter(settled)
        for move in moves:
            self._load[move.source] += move.load
            final[move.to] += move.load
        # Where the plan itself ends over the bound, its end is the limit.
        self._limit = {shard: max(bound[shard], final[shard], 1) for shard in bound}

    def _strain(self, move: Move) -> float:
        return (self._load[move.to] + move.load) / self._limit[move.to]

    def _holds(self, move: Move) -> bool:
        return not move.mib or move.mib <= self._free.get(move.to, move.mib)

    def fits(self, move: Move) -> bool:
        if move.source == move.to:
            return True
        return self._holds(move) and (move.pressing or self._strain(move) <= 1)

    def take(self, move: Move) -> None:
        self._load[move.source] -= move.load
        self._load[move.to] += move.load
        # Its source has the memory back only once the write has landed.
        if move.to in self._free and move.source != move.to:
            self._free[move.to] -= move.mib

    def exchange(self, blocked: Sequence[Move], delayed: Iterable[Move]) -> list[Move]:
        """Moves that each wait only for another of them, the least harmful first."""
        awaiting = {move.source for move in delayed if move.source != move.to}
        while more := {move.source for move in blocked if move.to in awaiting} - awaiting:
            awaiting |= more
        leaving = {move.source: move for move in reversed(blocked) if move.to not in awaiting}
        # Every shard that is in the way has such a move of its own, so any walk ends in a circle.
        path: dict[int | None, Move] = {}
        move = next(reversed(leaving.values()), None)
        while move and move.source not in path:
            path[move.source], move = move, leaving.get(move.to)
        circle = [*path.values()][[*path].index(move.source) :] if move else []
        # No exchange may start past a capacity, so another move may have to make way for it.
        if circle and not any(map(self._holds, circle)):
            circle = list(filter(self._holds, blocked))[:1]
        return sorted(circle, key=lambda each: (not self._holds(each), self._strain(each)))


class Plan(Struct, frozen=True):
    inputs: Inputs
    shards: Shards
    clusters: Clusters
    loads: Loads
    memory: Memory
    targets: Targets
    # Of the clusters that several shards share.
    parts: Mapping[str, tuple[Part, ...]]

    def move(self, assessed: AssessedCluster) -> Move:
        server = assessed.cluster.server
        urgent = self.targets.reasons[server] in (Reason.PIN, Reason.OUT_OF_MEMORY)
        pressing = urgent or self.shards.frozen or is_stranded(assessed, self.shards)
        to = self.targets.placement.shards[server]
        return Move(
            server,
            assessed.applied,
            to,
            self.loads.by_server[server],
            pressing,
            self.memory.sizes[server],
        )

    def intent(
        self,
        assessed: AssessedCluster,
        change: Change,
        to: int,
        detail: str = "",
        syncing: bool = False,
    ) -> Intent:
        cluster, source, baseline = assessed.cluster, assessed.applied, assessed.baseline
        reason = self.targets.reasons.get(cluster.server)
        if change is Change.REPAIR and reason is Reason.SHARD_GONE:
            source = next((s.shard for s in cluster.secrets if s.shard is not None), None)
        return Intent(
            change=change,
            at=self.inputs.now,
            to=to,
            source=source,
            reason=None if change in (Change.RECORD, Change.ALIGN) else reason,
            detail=detail,
            leaves_failing_shard=baseline is not None
            and self.shards.each[baseline].record.health is not Health.PASSING,
            reconciled_at=cluster.tally.reconciled_at,
            guessed=assessed.baseline_is_guessed,
            during_sync=syncing,
        )

    def start_of(self, assessed: AssessedCluster) -> int:
        """The shard that a required write names: the baseline, or else the target."""
        if assessed.baseline is not None:
            return assessed.baseline
        return self.targets.placement.shards[assessed.cluster.server]


def room_for(plan: Plan, moves: Mapping[str, Move]) -> Room:
    """A cluster whose patches fail counts as staying, so that it holds up no other."""
    settled, used = Counter[int](), Counter[int | None]()
    for item in plan.targets.items:
        server, shard = item.key, plan.targets.placement.shards[item.key]
        if (each := plan.clusters.by_server.get(server)) is None:
            used[item.pin] += item.memory
            continue
        start = shard if each.baseline is None else each.baseline
        if parts := plan.parts.get(server):
            settled.update({part.shard: part.target_load for part in parts})
        elif server not in moves:
            settled[start] += plan.loads.by_server[server]
        used[each.applied if each.moves_when_written else start] += plan.memory.sizes[server]
        if (
            (sent := each.record.intent)
            and sent.paced
            and not (server in moves and sent.to == shard)
        ):
            # A write with no answer may yet land.
            used[sent.to] += plan.memory.sizes[server]
    free = {
        s.shard: s.capacity - used[s.shard] for s in plan.memory.slots if s.capacity is not None
    }
    return Room(settled, moves.values(), plan.targets.placement.bound, free)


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


def _replaced(assessed: AssessedCluster, shard: int | None) -> str:
    """What a write of this shard replaces, where that is worth telling."""
    secret = next((each for each in assessed.cluster.secrets if each.shard != shard), None)
    if secret and secret.shard_text is not None:
        return f"data.shard was {quoted(secret.shard_text, 32)}"
    return "data.shard had been removed" if assessed.required_write is Change.RESTORE else ""


def _only_records(each: AssessedCluster) -> bool:
    """Its required write changes no owner, and so is in no hurry."""
    if each.moves_when_written:
        return False
    # A record that is half written, or that replaces a value, does not wait its turn.
    blank = all(secret.shard_text is None for secret in each.cluster.secrets)
    return each.required_write is Change.RELEASE or (each.required_write is Change.RECORD and blank)


def _is_urgent(each: AssessedCluster) -> bool:
    return bool(each.required_write) and not (each.moves_when_written or _only_records(each))


def _required_writes(plan: Plan, urgent: Sequence[AssessedCluster]) -> _Batch:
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
    plan: Plan, gates: MoveGates, moving: Sequence[AssessedCluster], allowed: Allowance, space: int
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
        wait = delay_of_move(inputs, gates, each, reason, to)
        if lack := plan.targets.stranded.get(server):
            wait = delay(Wait.ROOM, f"shard {to.number} lacks {lack:,} MiB for it")
        if wait is None and each.cluster.tally.busy and not is_stranded(each, plan.shards):
            if (since := each.record.syncing_since) is None:
                since = syncing[server] = inputs.now
            wait = delay_for_sync(inputs, server, since)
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


def _records(plan: Plan, unrecorded: Sequence[AssessedCluster], space: int) -> tuple[_Batch, float]:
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


def _by_urgency(
    plan: Plan, moving: Sequence[AssessedCluster], allowed: Allowance
) -> list[AssessedCluster]:
    targets, loads, refusals = plan.targets, plan.loads, plan.inputs.snapshot.refusals

    def urgency(each: AssessedCluster) -> tuple[bool, bool, int, int, str]:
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


def _write(assessed: AssessedCluster, intent: Intent) -> Write:
    secrets = tuple(each.name for each in assessed.cluster.secrets if each.shard != intent.value)
    return Write(assessed.cluster.server, secrets, intent.value)


def unpaced(assessment: Assessment) -> Paced:
    """For a plan that a resize has put out of date. The next decision follows at once."""
    inputs, clusters = assessment.inputs, assessment.clusters
    budget = Budget(charged(inputs, clusters.landed), inputs.previous.next_record_at)
    return Paced((), {}, {}, {}, budget, inputs.previous.departure_at, False, False, NOTHING)


def pace(assessment: Assessment, application_plan: ApplicationPlan) -> Paced:
    inputs, topology, shards = assessment.inputs, assessment.topology, assessment.shards
    clusters, loads, memory = assessment.clusters, assessment.loads, assessment.memory
    targets = assessment.targets
    plan, by_server, reasons = (
        Plan(
            inputs,
            shards,
            clusters,
            loads,
            memory,
            targets,
            {s: p for s, p in application_plan.parts.items() if len(p) > 1},
        ),
        clusters.by_server,
        targets.reasons,
    )
    wanting = {s: each for s, each in by_server.items() if each.required_write or s in reasons}
    barred = {s: wait for s, each in wanting.items() if (wait := delay_of_any_write(inputs, each))}
    free = [each for server, each in wanting.items() if server not in barred]
    podless = {
        each.cluster.server: wait
        for each in free
        if each.required_write and (wait := delay_for_pod(shards.each[plan.start_of(each)]))
    }
    urgent = {
        e.cluster.server: e for e in free if _is_urgent(e) and e.cluster.server not in podless
    }
    required = _required_writes(plan, list(urgent.values()))

    rolling = topology.rollout.advancing
    departure_at = last_departure(inputs, clusters.absent)
    gates = MoveGates(
        shards, rolling, loads.measured, memory.measuring, topology.count_since, departure_at
    )
    landed_at = charged(inputs, clusters.landed)
    pending = {s: each.record.intent for s, each in by_server.items() if each.record.intent}
    allowed = allowance(inputs, landed_at, {**pending, **required.intents})
    moving = [
        each
        for each in free
        if each.cluster.server in reasons
        and each.cluster.server not in urgent
        and each.required_write not in (Change.PLACE, Change.REPAIR)
    ]
    space = BATCH - len(required.intents)
    moves, syncing = _moves(plan, gates, _by_urgency(plan, moving, allowed), allowed, space)

    taken = moves.intents.keys() | podless.keys()
    unrecorded = [each for each in free if _only_records(each) and each.cluster.server not in taken]
    records, next_record_at = _records(plan, unrecorded, space - len(moves.intents))

    intents = {**required.intents, **moves.intents, **records.intents}
    # A cluster that waits for its move and to be recorded gives the move's reason.
    delays = {**records.delays, **podless, **moves.delays, **required.delays, **barred}
    synced = [
        server
        for server, each in by_server.items()
        if each.record.syncing_since is not None
        and not (server in reasons and each.cluster.tally.busy)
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
                *explain_refusals(inputs, (each.cluster for each in wanting.values())),
                *(each.findings for each in (*delays.values(), *records.delays.values())),
            ]
        ),
    )
