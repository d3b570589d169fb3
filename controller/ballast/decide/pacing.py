"""Chooses which writes of `data.shard` are sent now, and says why each of the others waits.

The assessment says where each cluster should be, and what must be written even if it stays. `pace`
fills one batch from three kinds of writes, in this order:

1. Urgent writes give a cluster a valid shard: a new cluster's first, a repair, or a value that
   another tool took away. They go at once, outside the budget.
2. Moves take a cluster to its target. Each must pass the gates in gates.py, find room on its new
   shard, and fit the budget.
3. Records write down where a cluster already runs, or remove such a value. They change no owner,
   and go at a steady rate.

Each write has an Intent, which is saved before the write is sent. A move is charged to the budget
when a later decision sees that it has landed. Until then its Intent holds a place there.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import dropwhile

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide import gates
from ballast.decide.applications import ApplicationPlan
from ballast.decide.assessment import Assessment
from ballast.decide.clusters import AssessedCluster, last_departure
from ballast.decide.gates import BATCH_IS_FULL, BATCH_SIZE, Allowance, Delay, delay
from ballast.decide.inputs import Inputs
from ballast.decide.suspects import trial_seconds
from ballast.model.decision import NOTHING, Findings, Write, merged, problem, wake_at
from ballast.model.messages import quoted
from ballast.model.placement import Reason
from ballast.model.problems import Cause
from ballast.model.report import Restriction, Wait, Waiting
from ballast.model.state import Change, Health, Intent


class Paced(Struct, frozen=True):
    """The writes of one decision, and what must be remembered and reported of them."""

    # When moves landed, for the budget, and when the next records may be written.
    landed_at: tuple[float, ...]
    next_record_at: float
    # When a cluster last left the fleet.
    departure_at: float
    writes: tuple[Write, ...] = ()
    # By server: the intent behind each write, and why each of the other clusters waits.
    intents: Mapping[str, Intent] = {}
    waiting: Mapping[str, Waiting] = {}
    # By server, where it has changed: since when a move has waited for a sync. None ends the wait.
    syncing_since: Mapping[str, float | None] = {}
    # Some of the writes are moves.
    moved: bool = False
    # More could be sent, so the next decision is due at once.
    batch_is_full: bool = False
    findings: Findings = NOTHING


class _Batch:
    """What the steps of `pace` have decided so far, by server."""

    def __init__(self) -> None:
        self.intents: dict[str, Intent] = {}
        self.delays: dict[str, Delay] = {}
        self.syncing_since: dict[str, float | None] = {}

    @property
    def space(self) -> int:
        return BATCH_SIZE - len(self.intents)


def pace(assessment: Assessment, applications: ApplicationPlan) -> Paced:
    """Return the writes that may be sent now, and why each of the others waits."""
    inputs, clusters = assessment.inputs, assessment.clusters
    reasons = assessment.targets.reasons
    wanted = [each for s, each in clusters.by_server.items() if each.required_write or s in reasons]
    departure_at = last_departure(inputs, clusters.absent)
    batch = _Batch()

    urgent, moving, recording = _sort_into_kinds(assessment, batch, wanted)
    _add_urgent_writes(assessment, batch, urgent)
    moves = _pass_gates(assessment, batch, moving, departure_at)
    moved = _add_moves(assessment, batch, moves, applications)
    next_record_at, records_due = _add_records(assessment, batch, recording)

    landed_at = _landing_times(assessment)
    # Old times are dropped only beside another change, so that a quiet fleet saves no state.
    if clusters.landed or moving:
        landed_at = tuple(at for at in landed_at if gates.counts_against_budget(inputs, at))
    ends_of_delays = (each.findings for each in batch.delays.values())
    return Paced(
        landed_at=landed_at,
        next_record_at=next_record_at,
        departure_at=departure_at,
        writes=tuple(_write(clusters.by_server[s], intent) for s, intent in batch.intents.items()),
        intents=batch.intents,
        waiting={server: each.waiting for server, each in batch.delays.items()},
        syncing_since=_ended_sync_waits(assessment) | batch.syncing_since,
        moved=moved,
        batch_is_full=any(each is BATCH_IS_FULL for each in batch.delays.values()),
        findings=merged([*_explain_refusals(inputs, wanted), *ends_of_delays, records_due]),
    )


def unpaced(assessment: Assessment) -> Paced:
    """Return no writes, for targets that a resize has put out of date. Landed moves still count."""
    previous = assessment.inputs.previous
    return Paced(_landing_times(assessment), previous.next_record_at, previous.departure_at)


def _sort_into_kinds(
    assessment: Assessment, batch: _Batch, wanted: Iterable[AssessedCluster]
) -> tuple[list[AssessedCluster], list[AssessedCluster], list[AssessedCluster]]:
    """Return the clusters that are due an urgent write, a move and a record.

    A cluster can be due both a move and a record. One that may not be written now gets its Delay.
    """
    urgent, moving, recording = [], [], []
    for each in wanted:
        server = each.cluster.server
        if wait := gates.why_write_waits(assessment.inputs, each):
            batch.delays[server] = wait
            continue
        if each.required_write:
            to = assessment.shards.each[_first_shard(assessment, each)]
            # A suspect goes back to its failing shard, so that it brings down no other.
            if each.restriction is not Restriction.QUARANTINED and (
                wait := gates.delay_for_pod(to)
            ):
                batch.delays[server] = wait
            elif _is_urgent(each):
                urgent.append(each)
                continue
            elif not each.moves_when_written:
                recording.append(each)
        # A first placement and a repair name the target themselves, so they need no move.
        names_target = each.required_write in (Change.PLACE, Change.REPAIR)
        if server in assessment.targets.reasons and not names_target:
            moving.append(each)
    return urgent, moving, recording


def _is_urgent(assessed: AssessedCluster) -> bool:
    """Return whether the cluster's required write goes at once.

    A first placement, a repair, a restore and an alignment all do. A release and a plain record do
    not.
    """
    if assessed.moves_when_written or assessed.required_write is Change.RELEASE:
        return False
    # A record that is half written, or that replaces a value, does not wait its turn.
    has_value = any(secret.shard_text is not None for secret in assessed.cluster.secrets)
    return has_value or assessed.required_write is not Change.RECORD


def _first_shard(assessment: Assessment, assessed: AssessedCluster) -> int:
    """Return the shard that a required write names: the cluster's baseline, or else its target."""
    if assessed.baseline is not None:
        return assessed.baseline
    return assessment.targets.placement.shards[assessed.cluster.server]


def _intent(assessment: Assessment, assessed: AssessedCluster, change: Change, to: int) -> Intent:
    """Return the Intent of a write that gives the cluster the shard `to`."""
    cluster, baseline = assessed.cluster, assessed.baseline
    reason = assessment.targets.reasons.get(cluster.server)
    source = assessed.applied
    if change is Change.REPAIR and reason is Reason.SHARD_GONE:
        source = next((each.shard for each in cluster.secrets if each.shard is not None), None)
    left = None if baseline is None or baseline == to else assessment.shards.each[baseline]
    plan = assessment.review.plan
    # A gated plan lists its moves. A resize covers its drains, and an ungated plan every move.
    covered = reason is Reason.DRAIN if plan and plan.shards else change is Change.MOVE
    planned = plan and (cluster.server in plan.moves if plan.moves else covered)
    return Intent(
        change=change,
        at=assessment.inputs.now,
        to=to,
        source=source,
        reason=None if change in (Change.RECORD, Change.ALIGN) else reason,
        leaves_failing_shard=left is not None and left.record.health is not Health.PASSING,
        trial_seconds=trial_seconds(assessment.inputs, left) if left else 0,
        reconciled_at=cluster.tally.reconciled_at,
        guessed=assessed.baseline_is_guessed,
        plan=plan.id if plan and planned else "",
        unready_since=left.record.unready_since if left else None,
    )


def _write(assessed: AssessedCluster, intent: Intent) -> Write:
    """Return the Write that carries out the intent, on the Secrets that do not have its value."""
    secrets = tuple(each.name for each in assessed.cluster.secrets if each.shard != intent.value)
    return Write(assessed.cluster.server, secrets, intent.value)


# Urgent writes


def _add_urgent_writes(
    assessment: Assessment, batch: _Batch, urgent: Iterable[AssessedCluster]
) -> None:
    """Add the urgent writes that the batch has space for. An unfinished one keeps its Intent."""
    for each in urgent:
        server, change, unfinished = each.cluster.server, each.required_write, each.record.intent
        assert change
        if not batch.space:
            batch.delays[server] = BATCH_IS_FULL
        elif unfinished and unfinished.change is change and unfinished.to == each.baseline:
            batch.intents[server] = replace(unfinished, at=assessment.inputs.now)
        else:
            intent = _intent(assessment, each, change, _first_shard(assessment, each))
            batch.intents[server] = replace(intent, detail=_describe_old_value(each, intent.to))


def _describe_old_value(assessed: AssessedCluster, shard: int) -> str:
    """Return what a write of this shard replaces, for its Event, or "" if that is no news."""
    if assessed.restriction is Restriction.QUARANTINED:
        return "its last move is undone, since that shard failed too"
    secret = next((each for each in assessed.cluster.secrets if each.shard != shard), None)
    if secret and secret.shard_text is not None:
        return f"data.shard was {quoted(secret.shard_text, 32)}"
    return "data.shard had been removed" if assessed.required_write is Change.RESTORE else ""


# Moves

# The budget goes to these reasons in this order. A reason that is not listed ranks with the first.
_BY_URGENCY = (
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
_NO_ROOM = delay(Wait.ROOM, "another cluster must leave its target first")


class _Move(Struct, frozen=True, gc=False):
    """A cluster's move to its target."""

    server: str
    source: int | None
    to: int
    load: int
    mib: int
    # It may take its target past its bounds, though never past the pod's capacity.
    pressing: bool
    during_sync: bool
    # It has passed every gate, and now needs only room and a place in the budget.
    ready: bool


def _pass_gates(
    assessment: Assessment, batch: _Batch, moving: Iterable[AssessedCluster], departure_at: float
) -> list[_Move]:
    """Return the move of each of these clusters, and give a Delay to those that a gate stops."""
    moves = []
    taken = set[int]()
    for each in sorted(moving, key=lambda each: -assessment.loads.by_server[each.cluster.server]):
        server = each.cluster.server
        to = assessment.targets.placement.shards[server]
        syncing = each.cluster.tally.busy > 0 and not gates.on_dead_shard(assessment, each)
        wait = gates.why_move_waits(assessment, each, departure_at)
        if held := gates.delay_for_review(assessment, each):
            # It may wait for days, so it counts as staying, and no other move waits for its room.
            batch.delays[server] = held if assessment.review.plan else wait or held
            continue
        # The sync comes last, so that the time allowed for it starts once no other gate is shut.
        if syncing and not wait:
            if (since := each.record.syncing_since) is None:
                since = batch.syncing_since[server] = assessment.inputs.now
            can_wait = assessment.lasting.can_wait or server in assessment.targets.gated
            wait = gates.delay_for_sync(assessment.inputs, server, since, can_wait)
        if not wait and each.applied in assessment.kills.searched:
            wait = gates.delay_for_trial(assessment, to, to in taken)
            taken.add(to)
        if wait:
            batch.delays[server] = wait
        load, mib = assessment.loads.by_server[server], assessment.memory.sizes[server]
        pressing = assessment.shards.frozen or gates.is_pressing(assessment, each)
        moves.append(_Move(server, each.applied, to, load, mib, pressing, syncing, ready=not wait))
    return moves


def _ended_sync_waits(assessment: Assessment) -> dict[str, float | None]:
    """Return None for each cluster that waited for a sync, and is now idle or is not to move."""
    return {
        server: None
        for server, each in assessment.clusters.by_server.items()
        if each.record.syncing_since is not None
        and not (each.cluster.tally.busy and server in assessment.targets.reasons)
    }


def _add_moves(
    assessment: Assessment, batch: _Batch, moves: Sequence[_Move], applications: ApplicationPlan
) -> bool:
    """Add the ready moves that find room and fit the budget, and return whether any did."""
    ready = [move for move in moves if move.ready]
    if not ready:
        return False
    per_interval = assessment.inputs.spec.moves.max_per_interval
    allowance, unanswered = _allowance(assessment, batch)
    room = _Room(assessment, applications, moves)
    ready.sort(key=lambda move: _turn(assessment, move, unanswered))

    moved = False
    exchange: list[_Move] = []
    while ready and batch.space:
        move = next(filter(room.fits, ready), None)
        if move is None:
            exchange = room.find_exchange(ready)
            # An exchange starts only if the budget lets it end now, or could never hold it whole.
            if not exchange or allowance.left < min(len(exchange), per_interval):
                break
            move = exchange[0]
        cost = 0 if move.server in unanswered else 1
        if allowance.left < cost:
            break
        each = assessment.clusters.by_server[move.server]
        change = Change.RELEASE if each.required_write is Change.RELEASE else Change.MOVE
        intent = _intent(assessment, each, change, move.to)
        batch.intents[move.server] = replace(intent, during_sync=move.during_sync)
        allowance.left -= cost
        room.take(move)
        ready.remove(move)
        moved = True

    for move in ready:
        if allowance.left > 0 and not batch.space:
            batch.delays[move.server] = BATCH_IS_FULL
        elif allowance.left <= 0 or move in exchange:
            batch.delays[move.server] = allowance.used_up
        else:
            batch.delays[move.server] = _NO_ROOM
    return moved


def _turn(
    assessment: Assessment, move: _Move, unanswered: Mapping[str, float]
) -> tuple[bool, bool, int, int, str]:
    """Return the key by which moves take their turns.

    Those that already hold a place in the budget go first, and those whose last patch failed go
    last. Between equals the more urgent reason goes first, and then the larger cluster.
    """
    reason = assessment.targets.reasons[move.server]
    rank = _BY_URGENCY.index(reason) if reason in _BY_URGENCY else 0
    failed = move.server in assessment.inputs.snapshot.refusals
    return move.server not in unanswered, failed, rank, -move.load, move.server


def _landing_times(assessment: Assessment) -> tuple[float, ...]:
    """Return when moves landed: the stored times, and now for each move that is first seen."""
    inputs = assessment.inputs
    new = (inputs.now for each in assessment.clusters.landed if each.intent.paced)
    return (*inputs.previous.moves, *new)


def _allowance(assessment: Assessment, batch: _Batch) -> tuple[Allowance, dict[str, float]]:
    """Return what is left of the budget, and by when each move with no answer would have landed.

    Such a move may yet land, so it holds its place in the budget, and sending it again is free.
    """
    inputs = assessment.inputs
    unanswered = {}
    for server, each in assessment.clusters.by_server.items():
        # A half-written move is finished as an urgent write, and keeps its place meanwhile.
        if (intent := batch.intents.get(server, each.record.intent)) and intent.paced:
            lands_by = intent.at + gates.LANDING_SECONDS
            if gates.counts_against_budget(inputs, lands_by):
                unanswered[server] = lands_by
    landed = (at for at in _landing_times(assessment) if gates.counts_against_budget(inputs, at))
    spent = [(at, 1) for at in (*landed, *unanswered.values())]
    return Allowance(inputs, inputs.spec.moves.max_per_interval, "move", spent), unanswered


class _Room:
    """Each shard's load and memory while moves are taken one by one.

    The targets are within the bounds, but a move that comes before the one that makes its room
    would overload a shard on the way there. A cluster that is not among the `moves`, such as one
    whose patches fail, counts as staying where it is, so that it holds up no other.
    """

    def __init__(
        self, assessment: Assessment, applications: ApplicationPlan, moves: Sequence[_Move]
    ) -> None:
        target_of = {move.server: move.to for move in moves}
        self._load = Counter[int | None]()
        mib = Counter[int | None]()
        for item in assessment.targets.items:
            server = item.key
            if (each := assessment.clusters.by_server.get(server)) is None:
                # This is a guest of a shared cluster, and its load is among that cluster's parts.
                mib[item.fixed_shard] += item.memory
                continue
            shard = _first_shard(assessment, each)
            if len(parts := applications.parts.get(server, ())) > 1:
                self._load.update({part.shard: part.target_load for part in parts})
            elif server not in target_of:
                self._load[shard] += assessment.loads.by_server[server]
            size = assessment.memory.sizes[server]
            mib[each.applied if each.moves_when_written else shard] += size
            # A move with no answer may yet land. If it is among `moves`, `take` counts it.
            if (sent := each.record.intent) and sent.paced and sent.to != target_of.get(server):
                mib[sent.to] += size
        self._mib_left = {s.shard: s.room(mib[s.shard]) for s in assessment.targets.question.slots}

        final, final_mib = self._load.copy(), mib.copy()
        for move in moves:
            self._load[move.source] += move.load
            final[move.to] += move.load
            final_mib[move.source] -= move.mib
            final_mib[move.to] += move.mib
        # Where the plan itself ends over the bound, its end is the limit.
        placement = assessment.targets.placement
        self._limit = {s: max(bound, final[s], 1) for s, bound in placement.bound.items()}
        bounds = placement.memory.bound if placement.memory else dict.fromkeys(self._limit, 0)
        self._mib_limit = {s: max(bound, final_mib[s], 1) for s, bound in bounds.items()}
        self._mib = mib
        # A move that a gate has stopped will make room on these shards.
        self._awaiting = {m.source for m in moves if not m.ready and m.source != m.to}

    def _strain(self, move: _Move) -> float:
        """Return what the move would bring its target to, as a part of the tighter limit."""
        by_load = (self._load[move.to] + move.load) / self._limit[move.to]
        return max(by_load, (self._mib[move.to] + move.mib) / self._mib_limit[move.to])

    def _has_memory(self, move: _Move) -> bool:
        return not move.mib or move.mib <= self._mib_left[move.to]

    def fits(self, move: _Move) -> bool:
        """Return whether the move's target has room for it now."""
        if move.source == move.to:
            return True
        return self._has_memory(move) and (move.pressing or self._strain(move) <= 1)

    def take(self, move: _Move) -> None:
        """Count the move as sent. Its source has the memory back only once the write has landed."""
        if move.source != move.to:
            self._load[move.source] -= move.load
            self._load[move.to] += move.load
            self._mib[move.source] -= move.mib
            self._mib[move.to] += move.mib
            self._mib_left[move.to] -= move.mib

    def find_exchange(self, blocked: Sequence[_Move]) -> list[_Move]:
        """Return a cycle of moves that each wait for the next to make room, or else nothing.

        None of the `blocked` moves fits, so one of such a cycle must overload its target for a
        moment. The move that does least harm comes first.
        """
        # Waiting helps a move whose target a stopped move will leave, and all that queue behind it.
        awaiting = set(self._awaiting)
        while more := {move.source for move in blocked if move.to in awaiting} - awaiting:
            awaiting |= more
        # Every other shard that is in the way has a blocked move of its own. A walk that follows
        # the first such move out of each shard therefore ends in a cycle.
        leaving = {move.source: move for move in reversed(blocked) if move.to not in awaiting}
        path: dict[int | None, _Move] = {}
        move = next(reversed(leaving.values()), None)
        while move and move.source not in path:
            path[move.source] = move
            move = leaving.get(move.to)
        cycle = list(dropwhile(lambda each: each is not move, path.values()))
        # No exchange may start past a capacity, so another move may have to make way for it.
        if cycle and not any(map(self._has_memory, cycle)):
            cycle = list(filter(self._has_memory, blocked))[:1]
        return sorted(cycle, key=lambda each: (not self._has_memory(each), self._strain(each)))


# Records


def _add_records(
    assessment: Assessment, batch: _Batch, recording: Iterable[AssessedCluster]
) -> tuple[float, Findings]:
    """Add the records whose turn it is. Return when the next may go, and any wake-up for those.

    Each write of a Secret wakes every ApplicationSet, so recording a whole fleet is spread out.
    """
    now = assessment.inputs.now
    due = assessment.inputs.previous.next_record_at
    rate = assessment.inputs.spec.moves.pins_per_second
    queue = [each for each in recording if each.cluster.server not in batch.intents]
    count = min(len(queue), rate, batch.space) if now >= due else 0
    for each in queue[:count]:
        assert each.required_write
        intent = _intent(assessment, each, each.required_write, _first_shard(assessment, each))
        batch.intents[each.cluster.server] = intent
    later = delay(Wait.RATE_LIMIT, f"shards are recorded at {rate} a second")
    for each in queue[count:]:
        # A cluster that also waits for its move shows the reason of the move.
        batch.delays.setdefault(each.cluster.server, later)
    if count:
        return now + count / rate, NOTHING
    return due, wake_at(due) if queue and now < due else NOTHING


# Patches that failed


def _explain_refusals(inputs: Inputs, wanted: Iterable[AssessedCluster]) -> Iterator[Findings]:
    """Yield one problem for each answer that patches fail with, however many clusters it stops."""
    if not inputs.spec.writes:
        return
    by_answer = defaultdict(list)
    for each in wanted:
        if refusal := inputs.snapshot.refusals.get(each.cluster.server):
            by_answer[refusal.message, refusal.definite].append(each.cluster)
    for (answer, definite), clusters in by_answer.items():
        message = f"patch failed ({answer}), and is retried. Check any admission webhook."
        if definite:
            message = (
                f"patch was refused ({answer}), and is retried. Check any admission policy, and "
                "Ballast's right to patch Secrets: the chart grants it only with "
                "policy.spec.mode=Apply."
            )
        yield Findings(remarks=tuple((cluster.server, f"its {message}") for cluster in clusters))
        if len(clusters) == 1:
            yield problem(Cause.WRITE_REFUSED, clusters[0].ref, f"its {message}")
        else:
            yield problem(Cause.WRITE_REFUSED, inputs.policy, f"more than one Secret's {message}")
