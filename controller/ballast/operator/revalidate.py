"""A decision takes time. What has happened since its snapshot, and what that means for it."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from ballast.discovery.controller import pods_of
from ballast.discovery.inventory import Inventory, in_force
from ballast.model import names
from ballast.model.decision import Choice
from ballast.model.placement import Reason
from ballast.model.snapshot import HANDOFFS, RESIZE, Snapshot
from ballast.model.state import Intent

# After so many overtaken decisions in a row, the next goes ahead without its doubtful writes.
MAX_DROPPED = 2
# Beside a decision that took longer, its saving and its report delay the next by little.
QUICK_SECONDS = 1


def rules_changed(snapshot: Snapshot, inventory: Inventory) -> bool:
    """Someone changed what Ballast may do, or how many shards exist."""
    workload = snapshot.controller.workload if snapshot.controller else None
    spec = snapshot.policy.spec if snapshot.policy else None
    policy, _ = in_force(inventory.policies.values())
    return (policy and policy.spec, inventory.workload()[0]) != (spec, workload)


def _intents(choice: Choice) -> dict[str, Intent]:
    records = choice.state.clusters if choice.state else {}
    found = {each.server: records.get(each.server) for each in choice.writes}
    return {server: record.intent for server, record in found.items() if record and record.intent}


def _overridden(snapshot: Snapshot, inventory: Inventory) -> set[str]:
    stored = inventory.configmaps.get(names.OVERRIDES_CONFIGMAP)
    overrides = stored.overrides if stored else ()
    if overrides is snapshot.overrides:
        return set()
    return {each.server for each in set(overrides) ^ set(snapshot.overrides)}


def _flipped(snapshot: Snapshot, inventory: Inventory) -> set[int | None]:
    """The shards whose pod has become ready or unready. None stands for a new pod."""
    if (controller := snapshot.controller) is None:
        return set()
    shard_of = {each.pod.name: each.shard for each in controller.pods}
    before = {each.pod.name for each in controller.pods if each.pod.ready}
    now = {pod.name for pod in pods_of(controller.workload, inventory.pods.values()) if pod.ready}
    return {shard_of.get(name) for name in before ^ now}


def _interrupting(snapshot: Snapshot, intents: Mapping[str, Intent], began: set[str]) -> set[str]:
    """The moves that were chosen for an idle cluster, which no longer is."""
    moving = {
        server
        for server, intent in intents.items()
        if server in began and intent.paced and intent.reason is not Reason.SHARD_CRITICAL
    }
    if not moving:
        return moving
    return {c.server for c in snapshot.clusters if c.server in moving and not c.tally.busy}


def _receivers(snapshot: Snapshot, choice: Choice) -> set[int]:
    homes = {members[0] for members in snapshot.splits.values()}
    return {
        n for each in choice.application_moves for n in ([int(each.after)] if each.after else homes)
    }


def doubts(
    snapshot: Snapshot, choice: Choice, inventory: Inventory, syncs: Counter[str]
) -> set[str] | None:
    """None if the decision stands. Otherwise the writes that a change bears on directly.

    `syncs` has the change in each server's number of running syncs.
    """
    if not choice.acts:
        return None
    intents, began = _intents(choice), set(+syncs)
    overridden, flipped = _overridden(snapshot, inventory), _flipped(snapshot, inventory)
    direct = _interrupting(snapshot, intents, began)
    if not (direct or overridden or flipped or (choice.scale and began)):
        return None
    shards = flipped - {None}
    direct |= {s for s, i in intents.items() if s in overridden or {i.source, i.to} & shards}
    if any(shard in flipped for shard in _receivers(snapshot, choice)):
        direct.add(HANDOFFS)
    return direct | {RESIZE} if choice.scale and flipped else direct


def without(choice: Choice, snapshot: Snapshot, keys: set[str]) -> Choice:
    """The same but for these writes, which leave no intent behind."""
    state = choice.state
    if state:
        records, earlier = dict(state.clusters), snapshot.state.clusters if snapshot.state else {}
        for server in keys - {RESIZE, HANDOFFS}:
            before = earlier.get(server)
            landed = before and any(each.intent == before.intent for each in choice.landed)
            intent = before.intent if before and not landed else None
            records[server] = records[server].intending(intent)
        state = replace(state, clusters=records)
    return replace(
        choice,
        state=state,
        writes=tuple(each for each in choice.writes if each.server not in keys),
        scale=None if RESIZE in keys else choice.scale,
        application_moves=() if HANDOFFS in keys else choice.application_moves,
    )


class Review:
    """Drops a decision that has been overtaken, but not so often that nothing is ever done."""

    def __init__(self) -> None:
        self._dropped = 0
        self._made_way = False

    def makes_way(self, choice: Choice, took: float, next_is_due: bool) -> bool:
        """One that writes nothing is neither saved nor reported ahead of news. Not two in a row."""
        idle = not choice.acts and took < QUICK_SECONDS
        self._made_way = next_is_due and idle and not self._made_way
        return self._made_way

    def of(
        self, choice: Choice, snapshot: Snapshot, inventory: Inventory, syncs: Counter[str]
    ) -> Choice | None:
        """What is left of it, which is the very same object if all of it stands."""
        if rules_changed(snapshot, inventory):
            return None
        doubtful = doubts(snapshot, choice, inventory, syncs)
        if doubtful is not None and self._dropped < MAX_DROPPED:
            self._dropped += 1
            return None
        if choice.acts:
            self._dropped = 0
        return without(choice, snapshot, doubtful) if doubtful else choice


def restamped(choice: Choice, now: float) -> Choice:
    """The budget counts on a write to land soon after its intent's time."""
    if not choice.state or not (intents := _intents(choice)):
        return choice
    records = dict(choice.state.clusters)
    for server, intent in intents.items():
        records[server] = records[server].intending(replace(intent, at=now))
    return replace(choice, state=replace(choice.state, clusters=records))
