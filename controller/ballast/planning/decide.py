"""The one decision: from a snapshot and the time to a new state, some writes and a report."""

from collections import defaultdict

from msgspec.structs import replace

from ballast.model.decision import Decision
from ballast.model.objects import Ref
from ballast.model.report import Problem
from ballast.model.snapshot import Snapshot
from ballast.model.state import Memory
from ballast.planning import handover, load, ownership, reporting, targets
from ballast.planning.argocd.owners import Fallback
from ballast.planning.health import Shards, assess_shards
from ballast.planning.owner_settings import flag_unused_entries, resolve_settings
from ballast.planning.pacing import Pacer
from ballast.planning.resize import Resizer
from ballast.planning.topology import Halt, Topology, survey
from ballast.planning.turn import Case, Turn

# The state and the report must each fit in one ConfigMap.
MAX_CLUSTERS = 10_000
# A Secret that is deleted and made again within this time gets its old shard back.
DEPARTED_SECONDS = 24 * 3600
MAX_DEPARTED = 1000


def _welcome_back(turn: Turn, case: Case, shards: Shards) -> None:
    """A Secret that is made again gets its old shard only if that shard takes work."""
    case.remember(gone_at=None)
    usable = [s.number for s in shards.each if s.ready and not s.slot.emptying]
    blank = all(secret.shard_text is None for secret in case.cluster.secrets)
    if blank and case.memory.shard not in usable:
        case.remember(shard=None, intent=None, arriving=turn.spec.writes)


def examine(turn: Turn, topology: Topology, shards: Shards) -> tuple[list[Case], bool]:
    """Each cluster's settings, load and standing, and whether every signal has data."""
    snapshot = turn.snapshot
    newcomer = Memory(arriving=snapshot.state is not None and turn.spec.writes)
    fallback = Fallback(snapshot, topology.believed, topology.count)
    overrides = defaultdict(list)
    for override in snapshot.overrides:
        overrides[override.server].append(override)
    cases = []
    for cluster in snapshot.clusters:
        case = Case(cluster, turn.state.clusters.get(cluster.server, newcomer))
        if case.memory.gone_at is not None:
            _welcome_back(turn, case, shards)
        handover.resolve_intent(turn, case)
        resolve_settings(turn, case, overrides.get(cluster.server, ()), topology.desired)
        ownership.establish(turn, case, topology, fallback)
        targets.apply_holds(turn, case, shards)
        cases.append(case)
    ownership.advise(turn, cases)
    flag_unused_entries(turn, topology.desired)
    return cases, load.weigh(turn, cases)


def _memories(turn: Turn, cases: list[Case]) -> dict[str, Memory]:
    memories = {case.cluster.server: case.memory for case in cases}
    departed = [
        (server, memory if memory.gone_at else replace(memory, gone_at=turn.now, target=None))
        for server, memory in turn.state.clusters.items()
        if server not in memories and (memory.shard is not None or memory.intent)
    ]
    departed.sort(key=lambda each: (each[1].gone_at, each[0]), reverse=True)
    return memories | {
        server: memory
        for server, memory in departed[:MAX_DEPARTED]
        if turn.now < (memory.gone_at or 0) + DEPARTED_SECONDS
    }


def _obstacle(snapshot: Snapshot) -> Problem | None:
    namespace = Ref("Namespace", snapshot.namespace)
    if snapshot.halt:
        return snapshot.halt
    if snapshot.policy is None:
        message = (
            "it has no ShardPolicy, so nothing is assigned. Create one; its spec may be empty."
        )
        return Problem("NoPolicy", namespace, message)
    if len(snapshot.clusters) > MAX_CLUSTERS:
        message = f"it has more than {MAX_CLUSTERS:,} clusters, Ballast's limit. Divide the fleet."
        return Problem("TooManyClusters", namespace, message)
    return None


def decide(snapshot: Snapshot, now: float) -> Decision:
    if obstacle := _obstacle(snapshot):
        return Decision(reporting.halted(snapshot, obstacle))
    assert snapshot.policy
    turn = Turn(snapshot, snapshot.policy.spec, now)
    try:
        topology = survey(turn)
    except Halt as halt:
        return Decision(reporting.halted(snapshot, halt.problem))
    shards = assess_shards(turn, topology)
    cases, measured = examine(turn, topology, shards)
    nudges = handover.follow_up(turn, cases, topology, shards)

    placement, resumed = targets.set_targets(turn, cases, shards)
    reporting.flag_giants(turn, cases, placement)
    reporting.flag_dead_shards(turn, cases, shards)
    resizer = Resizer(turn, cases, topology, shards, measured)
    resizing = resizer.advance()
    pacer = Pacer(turn, topology, shards, measured)
    # A resize that starts, ends or patches puts this plan out of date. The next follows at once.
    if turn.wake_at > now and not resizer.scale:
        pacer.pace(cases)
    targets.remember_targets(cases, under_way=resumed or pacer.moved)

    turn.remember(clusters=_memories(turn, cases))
    return Decision(
        report=reporting.build_report(
            turn, cases, shards, placement, resizer.recommended, resizing
        ),
        state=turn.state if turn.state != snapshot.state else None,
        writes=tuple(pacer.writes),
        nudges=tuple(nudges),
        scale=resizer.scale,
        notices=tuple(turn.notices),
        landed=tuple(turn.landed),
        handover_seconds=tuple(turn.handover_seconds),
        wake_at=turn.wake_at,
        attention=frozenset(turn.attention),
    )
