"""Who set a cluster's shard, and so whether Ballast may choose it and what must be written."""

from ballast.model.names import FIELD_MANAGER
from ballast.model.objects import ClusterSecret
from ballast.model.policy import Mode
from ballast.model.report import Hold
from ballast.model.state import Change, Memory
from ballast.model.words import counted, some, timestamp
from ballast.planning.argocd.owners import Fallback
from ballast.planning.rivals import remedy
from ballast.planning.topology import Topology
from ballast.planning.turn import Case, Turn

MAX_RESTORES = 3
RESTORE_WINDOW_SECONDS = 600
BACK_OFF_SECONDS = 1800


def is_ours(secret: ClusterSecret, memory: Memory) -> bool:
    """The state outlives a restore from backup, and the field manager outlives the state."""
    if secret.shard is None:
        return False
    intent = memory.intent
    return (
        secret.shard == memory.shard
        or FIELD_MANAGER in secret.shard_managers
        or (intent is not None and intent.change is not Change.ALIGN and secret.shard == intent.to)
    )


def is_managed(turn: Turn, case: Case) -> bool:
    enabled = case.settings.enabled
    return not turn.spec.discovery.opt_in if enabled is None else enabled


def _leave(turn: Turn, case: Case, hold: Hold) -> None:
    case.hold, case.home = hold, case.applied
    if case.applied is None:
        remedies = {
            Hold.NO_SECRET: "Give it a cluster Secret.",
            Hold.IMMUTABLE: "Recreate its Secret without immutable: true.",
            Hold.UNMANAGED: "Set a valid data.shard, or label it ballast.dev/enabled=true.",
        }
        message = f"no pod owns {case.cluster.name}, and Ballast may not give it one."
        turn.flag(case, "NoOwner", f"{message} {remedies.get(hold, 'Set a valid data.shard.')}")


def _settle_on(turn: Turn, case: Case, shard: int, change: Change) -> None:
    """Make every Secret of the cluster say `shard`, unless that has become a fight."""
    case.home, memory = shard, case.memory
    differing = [secret for secret in case.cluster.secrets if secret.shard != shard]
    if not differing:
        if memory.contested_until:
            case.remember(contested_until=0, restores=())
        return
    uids = ",".join(secret.uid[:8] for secret in case.cluster.secrets)
    if uids != memory.restored_on:
        # A Secret that is new, or made again, has had no part in any fight.
        case.remember(restored_on=uids, restores=(), contested_until=0)
        memory = case.memory
    recent = [at for at in memory.restores if turn.now < at + RESTORE_WINDOW_SECONDS]
    if turn.now >= memory.contested_until and len(recent) >= MAX_RESTORES:
        until, rival = turn.now + BACK_OFF_SECONDS, differing[0].other_writer
        case.remember(contested_until=until, restores=(), rival=rival)
    if turn.passed(case.memory.contested_until):
        case.need = change
        return
    rival = case.memory.rival
    who = f"the field manager {rival}" if rival else "an unknown writer"
    turn.flag(
        case,
        "Contested",
        f"{who} keeps undoing data.shard, so Ballast backs off until "
        f"{timestamp(case.memory.contested_until)}. {remedy(rival)}",
    )
    _leave(turn, case, Hold.CONTESTED)


def _keep_hand_set(turn: Turn, case: Case, values: set[int], count: int) -> None:
    if case.memory.shard is not None:
        case.remember(shard=None)
    if len(values) > 1:
        listed = some(
            [f"{s.name} has {s.shard}" for s in case.cluster.secrets if s.shard in values]
        )
        message = f"the Secrets of its server have conflicting pins ({listed}). Make them agree."
        turn.flag(case, "ConflictingPins", message)
        return _leave(turn, case, Hold.CONFLICT)
    (shard,) = values
    case.hold = Hold.HAND_SET
    if case.settings.pin not in (None, shard):
        message = f"its hand-set data.shard {shard} wins over ballast.dev/pin. Remove one of them."
        turn.flag(case, "ConflictingPins", message)
    # A pin on a shard that is still rolling out will be right in a moment.
    if shard < count:
        _settle_on(turn, case, shard, Change.ALIGN)
    return None


def _adopt(turn: Turn, case: Case, value: int, count: int) -> None:
    written, handover = case.memory.shard, case.memory.handover
    if written is not None and written < count and handover and value == handover.source:
        return _settle_on(turn, case, written, Change.RESTORE)
    if written is not None:
        case.remember(shard=None)
    return _settle_on(turn, case, value, Change.ALIGN)


def _without_valid_value(turn: Turn, case: Case, count: int) -> None:
    memory = case.memory
    if memory.shard is not None and memory.shard < count:
        return _settle_on(turn, case, memory.shard, Change.RESTORE)
    out_of_range = any(secret.shard is not None for secret in case.cluster.secrets)
    if memory.arriving:
        case.need = Change.PLACE
    elif out_of_range or case.applied is None:
        case.need = Change.REPAIR
    else:
        case.need, case.home = Change.PIN, case.applied
    return None


def establish(turn: Turn, case: Case, topology: Topology, fallback: Fallback) -> None:
    """Sets where the cluster runs, where planning starts, its hold and the write that it needs."""
    secrets, count = case.cluster.secrets, topology.count
    case.applied = fallback.owner(case.cluster)
    case.explicit = bool(secrets) and all(s.shard == case.applied is not None for s in secrets)
    released = turn.spec.mode is Mode.OBSERVE and all(s.shard_text is None for s in secrets)
    if released and case.memory.shard is not None:
        case.remember(shard=None)

    ours, foreign = set(), set()
    for secret in secrets:
        if secret.shard is not None and is_ours(secret, case.memory):
            ours.add(secret.shard)
        elif secret.shard is not None and 0 <= secret.shard < topology.desired:
            foreign.add(secret.shard)
    intent = case.memory.intent
    if intent and intent.change is Change.MOVE and intent.to in ours:
        # What a half-written move has yet to overwrite is no new pin.
        foreign -= {intent.source}
    usable, managed = {shard for shard in ours if 0 <= shard < count}, is_managed(turn, case)

    if not secrets:
        _leave(turn, case, Hold.NO_SECRET)
    elif any(secret.immutable for secret in secrets):
        _leave(turn, case, Hold.IMMUTABLE)
    elif not managed and (foreign or not ours):
        _disown(turn, case)
    elif not managed and usable:
        _opt_out(turn, case, usable, fallback.unpinned(case.cluster) if topology.agreed else None)
    elif foreign and (not turn.spec.adopt_existing or min(foreign) >= count):
        _keep_hand_set(turn, case, foreign, count)
    elif foreign:
        _adopt(turn, case, min(foreign), count)
    elif usable:
        _keep_ours(turn, case, usable)
    else:
        _without_valid_value(turn, case, count)
    if case.memory.arriving and (case.need is not Change.PLACE or not turn.spec.writes):
        # It is already running somewhere, which is now its starting point.
        case.remember(arriving=False)


def _keep_ours(turn: Turn, case: Case, values: set[int]) -> None:
    intent, written = case.memory.intent, case.memory.shard
    if intent and intent.value in values and intent.change is not Change.ALIGN:
        # Some of its Secrets were written and some not: finish that first.
        case.home, case.need = intent.to, intent.change
        return
    shard = written if written is not None and written in values else min(values)
    if shard != written:
        case.remember(shard=shard)
    _settle_on(turn, case, shard, Change.ALIGN)


def _disown(turn: Turn, case: Case) -> None:
    if case.memory.shard is not None:
        case.remember(shard=None)
    _leave(turn, case, Hold.UNMANAGED)


def _opt_out(turn: Turn, case: Case, usable: set[int], afterwards: int | None) -> None:
    """Our value is ours to keep valid until Argo CD would give the cluster one owner without it."""
    if afterwards is not None:
        case.hold, case.home, case.need = Hold.UNMANAGED, afterwards, Change.RELEASE
        return
    turn.flag(
        case,
        "ReleaseWithheld",
        "it has opted out, but keeps its shard while Argo CD would not give it exactly one "
        "owner. Let the rollout finish, and make the replica count and the variable agree.",
    )
    _keep_ours(turn, case, usable)
    case.hold = case.hold or Hold.UNMANAGED


def advise(turn: Turn, cases: list[Case]) -> None:
    """Say which load Ballast cannot move, and how to change that."""
    if pins := [case.cluster.name for case in cases if case.hold is Hold.HAND_SET]:
        message = (
            f"Ballast keeps {counted(len(pins), 'hand-set pin')} ({some(pins)}). To have them "
            "moved, set the policy's spec.adoptExisting to true, or remove their data.shard."
        )
        turn.report("HandSetPins", turn.policy, message, advice=True)
    for case in cases:
        if case.hold is Hold.NO_SECRET:
            message = (
                "the local cluster has no Secret, so it cannot be moved. To make it movable, "
                "create a cluster Secret for https://kubernetes.default.svc; first check that "
                "no ApplicationSet's cluster selector would start to match it."
            )
            turn.flag(case, "LocalCluster", message, advice=True)
        elif case.hold is Hold.IMMUTABLE:
            message = "it is immutable, so it cannot be moved. Recreate it without immutable: true."
            turn.flag(case, "ImmutableSecret", message, advice=True)
