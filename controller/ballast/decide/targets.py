"""Works out where each cluster should be, and holds to a plan that is under way.

`pose_question` reduces the fleet to a `Question`, which is plain numbers. `solve` answers a
Question, by asking the solver in `ballast.placement`. `ballast plan` makes a Question from a Fleet
file too, and gives it to the same `solve`.

The budget spreads a plan's moves over many decisions. Planning afresh from a half-done plan could
stop the filling of a new shard early, or undo half of a swap. And a plan that someone has seen in
Observe mode must be the one that Apply carries out. So once a plan is no longer provisional, its
remaining targets are stored, and the solver starts from those and not from where the clusters are.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import mmh3
from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.kills import Kills
from ballast.decide.load import Loads
from ballast.decide.memory import Memory
from ballast.decide.ownership import is_ours
from ballast.decide.sharing import SharedClusters
from ballast.model.decision import Findings, cluster_problem, problem
from ballast.model.messages import some
from ballast.model.objects import Ref
from ballast.model.placement import Bounds, Item, Placement, Reason, Slot
from ballast.model.problems import Cause
from ballast.model.report import Restriction
from ballast.model.state import Change, Health, Target
from ballast.placement import place
from ballast.placement.capacity import fit_new_clusters, mib_by_shard, moves_without_room

# Moves for these reasons follow from a cluster's own settings or Secret. They are never stored
# with a plan, since they must end as soon as those change.
_FROM_SETTINGS = (
    Reason.PIN,
    Reason.NOT_ALLOWED,
    Reason.SPREAD,
    Reason.OPT_OUT,
    Reason.OWNER_UNKNOWN,
)


class Question(Struct, frozen=True):
    """All that decides where the clusters should be. Each mapping is by an item's key."""

    # One for each cluster, with its server as the key, and one for each guest of a shared cluster.
    # A cluster that has no owner, and that Ballast may not give one, has none.
    items: Sequence[Item]
    slots: Sequence[Slot]
    max_load_percent: int
    # The shards whose pods are not ready.
    unready: frozenset[int]
    # The shards whose pods were lately killed for memory.
    killed: frozenset[int]
    # The moves that are left of the stored plan, which may have yet to begin.
    under_way: Mapping[str, Target]
    # The clusters whose next write is a move even if the solver leaves them alone, and why.
    due: Mapping[str, Reason]
    # Where a cluster that opts out still runs. Its item is on the shard that Argo CD will choose.
    opting_out: Mapping[str, int | None]
    # The items that are only a part of a shared cluster.
    parts: frozenset[str]

    @property
    def awaited(self) -> frozenset[int]:
        """The shards that must be well again before anything moves for balance.

        Those are the lately killed, until the search for the cause is over and the pod has only
        what must stay. Where pods have a limit they are also the dead, since the others may then
        be using the room that is kept for a burst.
        """
        searched = {slot.shard for slot in self.slots if slot.emptying is Reason.OUT_OF_MEMORY}
        if searched:
            searched -= {item.shard for item in self.items if item.fixed_shard is None}
        limited = (slot for slot in self.slots if slot.capacity is not None)
        dead = {slot.shard for slot in limited if slot.emptying is Reason.SHARD_CRITICAL}
        return (self.killed - searched) | dead


class Targets(Struct, frozen=True):
    """The answer to a Question."""

    question: Question
    # The items as the solver was given them, and where it put them.
    items: Sequence[Item]
    placement: Placement
    # For exactly the clusters that are to move.
    reasons: Mapping[str, Reason]
    # These targets go on with the plan that was under way.
    resumed: bool
    # The clusters that are to move and fit nowhere, each with the MiB that are missing.
    stranded: Mapping[str, int]
    # The reasons that occur among `reasons`.
    kinds: frozenset[Reason]
    # The clusters whose moves an approval or a window may hold. review.py fills this in.
    gated: frozenset[str] = frozenset()


# From the fleet to a Question


def pose_question(
    inputs: Inputs,
    shards: Shards,
    kills: Kills,
    shared: SharedClusters,
    loads: Loads,
    memory: Memory,
) -> Question:
    """Return the Question for the fleet as the earlier stages have found it."""
    load_of, guests = dict(loads.by_server), list[Item]()
    for server, split in shared.by_server.items():
        guests += split.guest_items(load_of[server], memory.sizes[server])
        load_of[server] = split.part_of(load_of[server], split.sharing.home)

    items, stored, due, opting_out = [], {}, {}, {}
    for server, each in kills.clusters.by_server.items():
        if each.baseline is None and each.restriction not in (None, Restriction.PINNED):
            continue
        items.append(_item(inputs, each, load_of[server], memory.sizes[server]))
        # Another cluster may move in place of one whose syncs never end.
        since = each.record.syncing_since
        given_up = since is not None and inputs.now >= since + inputs.spec.moves.sync_wait_seconds
        if each.record.target and not (given_up and each.record.target.reason.only_balances):
            stored[server] = each.record.target
        if each.required_write and (reason := _reason_of_required_write(inputs, each)):
            due[server] = reason
            if reason is Reason.OPT_OUT:
                opting_out[server] = each.applied

    items += guests
    homes = (server for server, split in shared.by_server.items() if split.ready)
    question = Question(
        items=items,
        slots=memory.pods.with_capacities(kills.slots, mib_by_shard(items))
        if memory.pods
        else kills.slots,
        max_load_percent=inputs.spec.max_load_percent,
        unready=frozenset(shard.number for shard in shards.each if not shard.ready),
        killed=frozenset(shard.number for shard in shards.each if shard.killed),
        under_way=stored,
        due=due,
        opting_out=opting_out,
        parts=frozenset([*homes, *(guest.key for guest in guests)]),
    )
    still_valid = not inputs.spec.suspend and layout_of(question) == inputs.previous.layout
    return question if still_valid else replace(question, under_way={})


def _item(inputs: Inputs, assessed: AssessedCluster, load: int, mib: int) -> Item:
    """Return the cluster as the solver sees it. Any restriction fixes it to one shard."""
    cluster, settings = assessed.cluster, assessed.settings
    fixed = None
    if assessed.restriction:
        fixed = settings.pin if assessed.restriction is Restriction.PINNED else assessed.baseline
    reluctant = cluster.tally.busy > 0 or inputs.now < cooldown_ends(inputs, assessed)
    return Item(
        cluster.server,
        load,
        assessed.baseline,
        fixed,
        settings.allowed,
        settings.group,
        reluctant,
        mib,
    )


def cooldown_ends(inputs: Inputs, assessed: AssessedCluster) -> float:
    """Return the time from which the cluster may move again. A first placement is no move."""
    handover = assessed.record.handover
    if handover is None or handover.reason is Reason.NEW_CLUSTER:
        return 0
    return handover.at + inputs.spec.moves.cooldown_seconds


def _reason_of_required_write(inputs: Inputs, assessed: AssessedCluster) -> Reason | None:
    """Return why the cluster's required write counts as a move, or None if it does not."""
    if assessed.moves_when_written:
        return Reason.OPT_OUT if assessed.required_write is Change.RELEASE else Reason.OWNER_UNKNOWN
    if assessed.required_write is not Change.REPAIR:
        return None
    if assessed.restriction is Restriction.QUARANTINED and (undone := assessed.record.handover):
        killed = undone.reason is Reason.OUT_OF_MEMORY
        return Reason.OUT_OF_MEMORY if killed else Reason.SHARD_CRITICAL
    written = [secret for secret in assessed.cluster.secrets if secret.shard is not None]
    if not written:
        # Argo CD's own algorithm has chosen a shard that has no pod.
        return Reason.NO_OWNER
    once_valid = all(
        is_ours(secret, assessed.record) or secret.shard in range(inputs.previous.count)
        for secret in written
    )
    return Reason.SHARD_GONE if once_valid else Reason.INVALID_SHARD


def layout_of(question: Question) -> str:
    """Return a digest of the shards and the bound. A stored plan holds while that is the same.

    The digest is stored too, so a release that computes it otherwise ends any plan under way.
    """
    shape: list[object] = [(slot.weight, str(slot.emptying)) for slot in question.slots]
    shape += sorted(question.killed)
    return mmh3.hash_bytes(repr((shape, question.max_load_percent))).hex()[:16]


# From a Question to Targets


def solve(question: Question) -> Targets:
    """Return where each item should be.

    A stored plan goes on, unless its moves no longer fit or are no longer needed, or it would have
    to be amended and a new one has fewer moves.
    """
    if not question.under_way:
        return _attempt(question, resume=False)[0]
    targets, stuck = _attempt(question, resume=True)
    usable = not stuck and not _is_needless(targets)
    if usable and not any(why.only_balances for why in targets.placement.reasons.values()):
        return targets
    fresh = _attempt(question, resume=False)[0]
    return targets if usable and len(targets.reasons) <= len(fresh.reasons) else fresh


def follow(question: Question) -> tuple[Targets, dict[str, str]]:
    """Return exactly the moves that are under way, and what speaks against any of them.

    Each objection is a clause about the cluster that is its key.
    """
    targets, _ = _attempt(question, resume=True)
    amended, planned = targets.placement.reasons, question.under_way
    shards = dict(targets.placement.shards)
    shards |= {item.key: item.shard for item in question.items if item.shard is not None}
    shards |= {key: each.shard for key, each in planned.items()}
    objections = {
        key: f"may no longer go to shard {planned[key].shard}, by its settings"
        for key in planned
        if amended.get(key) in _FROM_SETTINGS
    }
    for key, lack in moves_without_room(question.items, question.slots, shards).items():
        objections[key] = f"no longer fits on shard {shards[key]}, by {lack:,} MiB"
    reasons = {key: each.reason for key, each in planned.items()}
    placement = replace(targets.placement, shards=shards, reasons={}, stranded={})
    kinds = frozenset(reasons.values())
    return Targets(question, question.items, placement, reasons, True, {}, kinds), objections


def _attempt(question: Question, resume: bool) -> tuple[Targets, bool]:
    """Return targets from the plan under way or afresh, and whether some move can never be made."""
    slots = question.slots
    items = _starting_points(question, resume)
    placement = _place(question, items)
    reasons = _reasons(question, placement, resume)

    stuck: Mapping[str, int] = {}
    if (resume or reasons) and any(slot.capacity is not None for slot in slots):
        # The solver checks only that the end result fits. Here each step towards it must too.
        running = _as_they_run(question, items)
        if seats := fit_new_clusters(running, slots, placement.shards):
            items = [replace(i, fixed_shard=seats[i.key]) if i.key in seats else i for i in items]
            placement = _place(question, items)
            reasons = _reasons(question, placement, resume)
        stuck = moves_without_room(running, slots, placement.shards)

    # A cluster that is shared already is not told to be divided.
    placement = replace(placement, giants=placement.giants - question.parts)
    stranded = {**placement.stranded, **stuck}
    kinds = frozenset(reasons.values())
    return Targets(question, items, placement, reasons, resume, stranded, kinds), bool(stuck)


def _place(question: Question, items: Sequence[Item]) -> Placement:
    """Return the solver's placement. While a shard is awaited, only moves that cannot wait.

    Those take clusters off a shard that is to be emptied, or off a pod that is past its capacity.
    """
    slots, percent = question.slots, question.max_load_percent
    if not question.awaited:
        return place(items, slots, percent)
    used = mib_by_shard(items)
    keeping = {s.shard for s in slots if not s.emptying and s.room(used[s.shard]) >= 0}
    held = [
        replace(i, fixed_shard=i.shard) if i.shard in keeping and i.fixed_shard is None else i
        for i in items
    ]
    placement = place(held, slots, percent)
    shards, reasons = dict(placement.shards), dict(placement.reasons)
    for item in items:
        reason = reasons.get(item.key)
        if reason is Reason.OVER_CAPACITY and item.shard in question.killed:
            reasons[item.key] = Reason.OUT_OF_MEMORY
        elif (
            reason and (reason.only_balances or reason is Reason.SPREAD) and item.shard is not None
        ):
            shards[item.key] = item.shard
            del reasons[item.key]
    return replace(placement, shards=shards, reasons=reasons)


def _starting_points(question: Question, resume: bool) -> Sequence[Item]:
    """Return the items as the solver is to start from them.

    With `resume`, a cluster starts on its stored target. A cluster that nobody reconciles cannot
    wait for a pod, as a planned move can, so it is confined to the shards that work now.
    """
    if not (resume or question.unready):
        return question.items
    usable = frozenset(s.shard for s in question.slots if not s.emptying) - question.unready
    dead = {slot.shard for slot in question.slots if slot.emptying is Reason.SHARD_CRITICAL}

    def start(item: Item) -> Item:
        movable = item.fixed_shard is None
        ownerless = item.shard is None or (item.shard in dead and movable)
        resumes = resume and movable and item.shard is not None
        stored = question.under_way.get(item.key) if resumes else None
        if stored and (not ownerless or stored.shard in usable):
            return replace(item, shard=stored.shard)
        if ownerless and question.unready and (open_to := usable & (item.allowed or usable)):
            if movable:
                return replace(item, allowed=open_to)
            if item.fixed_shard not in usable:
                return replace(item, fixed_shard=None, allowed=usable)
        return item

    return list(map(start, question.items))


def _reasons(question: Question, placement: Placement, resume: bool) -> dict[str, Reason]:
    """Return why each cluster moves, for those that do."""
    reasons = {}
    for item in question.items:
        key, shard = item.key, placement.shards[item.key]
        if key in question.due and item.shard in (None, shard):
            reasons[key] = question.due[key]
        elif shard != item.shard:
            stored = question.under_way.get(key) if resume else None
            forced = placement.reasons.get(key) in _FROM_SETTINGS
            reasons[key] = stored.reason if stored and not forced else placement.reasons[key]
    return reasons


def _as_they_run(question: Question, items: Sequence[Item]) -> list[Item]:
    """Return the items on the shards that run them now, whatever a plan or an opt-out says."""
    shards = (question.opting_out.get(asked.key, asked.shard) for asked in question.items)
    return [
        item if item.shard == shard else replace(item, shard=shard)
        for item, shard in zip(items, shards, strict=True)
    ]


class Total(NamedTuple):
    """A shard's load or its memory, now and after a plan, with its fair share and its bound."""

    shard: int
    now: int
    after: int
    share: float
    bound: float


def shard_totals(targets: Targets) -> Iterator[Total]:
    """Yield each shard's total of load, and then each one's of memory.

    A new cluster counts where it is to go, since it is placed at once.
    """
    placement = targets.placement
    running = _as_they_run(targets.question, targets.items)
    load = Bounds(placement.fair_share, placement.bound, placement.giants)
    for bounds, size in ((load, attrgetter("load")), (placement.memory, attrgetter("memory"))):
        now, after = Counter[int](), Counter[int]()
        if bounds:
            for item in running:
                to = placement.shards[item.key]
                now[to if item.shard is None else item.shard] += size(item)
                after[to] += size(item)
            for shard, share in bounds.fair_share.items():
                yield Total(shard, now[shard], after[shard], share, bounds.bound[shard])


def evens_out(totals: Sequence[Total]) -> bool:
    """Return whether the moves lower the sum of the squared totals, and so even out the fleet."""
    return sum((t.after**2 - t.now**2) / t.share**2 for t in totals if t.share) < 0


def _is_needless(targets: Targets) -> bool:
    """Return whether the moves that are left of a plan for balance are no longer worth making.

    They are needless if they would leave the fleet no more even, or only relieve shards that are
    within their bounds.
    """
    if not all(reason.only_balances for reason in targets.kinds):
        return False
    totals = list(shard_totals(targets))
    wanted = Reason.FILL in targets.kinds or any(t.now > t.bound for t in totals)
    return not (wanted and evens_out(totals))


# From Targets to what is told and stored


def explain_targets(
    shards: Shards, clusters: Clusters, shared: SharedClusters, targets: Targets
) -> Iterator[Findings]:
    """Yield the problems that no move mends: oversized clusters, and critical shards."""
    for server in sorted(targets.placement.giants - shared.by_server.keys()):
        cluster = clusters.by_server[server].cluster
        message = (
            f"{cluster.name} alone is over a shard's bound, so more shards cannot help by "
            "themselves. `ballast split` shows how to share or divide it."
        )
        yield cluster_problem(Cause.OVERSIZED, cluster, message, advice=True)

    critical = [shard for shard in shards.each if shard.record.health is Health.CRITICAL]
    if not critical:
        return
    # The other members of a shared cluster go on with its Applications.
    spread = {
        server
        for server, split in shared.by_server.items()
        if split.ready or any(app.traits.owner for app in split.apps.values())
    }
    staying = defaultdict(list)
    for server, each in clusters.by_server.items():
        if each.applied == targets.placement.shards.get(server) and server not in spread:
            staying[each.applied].append(each.cluster)
    drained = [shard.number for shard in shards.each if shard.ready and shard.draining]
    for shard in critical:
        message = f"it is critical: {shard.detail}. Find out why with kubectl describe pod."
        if left := staying[shard.number]:
            names = some([cluster.name for cluster in left])
            message += f" Until then nobody reconciles {names}, which cannot leave it."
            if drained and not any(each.usable for each in shards.each):
                message += (
                    f" Every shard that works is drained: undo the drain of shard {drained[0]}."
                )
            remark = (
                f"nobody reconciles it, since shard {shard.number} is critical: {shard.detail}."
            )
            yield Findings(remarks=tuple((cluster.server, remark) for cluster in left))
        yield problem(Cause.SHARD_DOWN, Ref("Shard", str(shard.number)), message)


def targets_to_store(
    clusters: Clusters, targets: Targets, settled: bool
) -> dict[str, Target | None]:
    """Return the target to store for each cluster that has one stored, or needs one.

    A plan is stored once it is `settled`: it has begun, or it balances and is not provisional.
    """
    stored: dict[str, Target | None] = {
        server: None for server, each in clusters.by_server.items() if each.record.target
    }
    if targets.resumed or settled:
        for server, reason in targets.reasons.items():
            if clusters.by_server[server].baseline is not None and reason not in _FROM_SETTINGS:
                stored[server] = Target(targets.placement.shards[server], reason)
    return stored
