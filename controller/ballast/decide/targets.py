"""Asks the solver where each cluster should be, and holds to a plan that is under way."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

import mmh3
from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.load import Loads
from ballast.decide.memory import Memory
from ballast.decide.ownership import is_ours
from ballast.decide.sharing import SharedClusters
from ballast.model.decision import Findings, cluster_problem, merged, problem
from ballast.model.messages import some
from ballast.model.objects import Ref
from ballast.model.placement import Item, Placement, Priority, Reason
from ballast.model.problems import Cause
from ballast.model.report import Restriction, over_the_bound
from ballast.model.state import Change, Health, Target
from ballast.placement import place
from ballast.placement.capacity import seat_arrivals, unfitting

# These follow from a cluster's own settings or Secret, and must end when those change.
FROM_SETTINGS = (
    Reason.PIN,
    Reason.NOT_ALLOWED,
    Reason.SPREAD,
    Reason.OPT_OUT,
    Reason.OWNER_UNKNOWN,
)


class Targets(Struct, frozen=True):
    # It leaves out a cluster that has no owner, and that Ballast may not give one.
    placement: Placement
    # By server, for exactly the clusters that are to move.
    reasons: Mapping[str, Reason]
    # Stands for the shards and the bound that the plan is made for.
    layout: str
    resumed: bool
    items: Sequence[Item]
    # The clusters that are to move and fit nowhere, each with the MiB that are missing.
    stranded: Mapping[str, int]
    # Among the items, and not in the placement: what shared clusters put on shards besides home.
    guests: Sequence[Item]
    findings: Findings

    @property
    def shards(self) -> Mapping[str, int]:
        """For every one of the items."""
        guests = {item.key: item.pin for item in self.guests if item.pin is not None}
        return {**self.placement.shards, **guests} if guests else self.placement.shards


def cooldown_ends(inputs: Inputs, assessed: AssessedCluster) -> float:
    handover = assessed.record.handover
    return handover.at + inputs.spec.moves.cooldown_seconds if handover else 0


def _bare_item(assessed: AssessedCluster) -> Item:
    """With neither load nor memory, and as if no move were cooling down."""
    cluster, settings, restriction = assessed.cluster, assessed.settings, assessed.restriction
    pin = None
    if restriction:
        pin = settings.pin if restriction is Restriction.PINNED else assessed.baseline
    allowed = settings.allowed if settings.allowed_shards else None
    busy = cluster.tally.busy > 0
    return Item(cluster.server, 0, assessed.baseline, pin, allowed, settings.group, busy)


def items_of(
    inputs: Inputs, clusters: Clusters, loads: Mapping[str, int], mib: Mapping[str, int]
) -> dict[str, Item]:
    """By server, in the fleet's order."""
    bare = clusters.table.column(_bare_item)
    items = {s: replace(bare[s], load=loads[s], memory=mib[s]) for s in clusters.by_server}
    for server in clusters.table.column(lambda each: each.record.handover):
        if inputs.now < cooldown_ends(inputs, clusters.by_server[server]):
            items[server] = replace(items[server], reluctant=True)
    return items


def _onto_usable_shards(item: Item, usable: frozenset[int]) -> Item:
    """A cluster with no owner cannot wait for a pod, as a planned move can."""
    if item.pin is not None:
        return item if item.pin in usable else replace(item, pin=None, allowed=usable)
    return replace(item, allowed=usable & (item.allowed or usable))


def _starting_points(
    shards: Shards, clusters: Clusters, plannable: Mapping[str, Item], resume: bool
) -> Iterable[Item]:
    usable = frozenset(shard.number for shard in shards.each if shard.usable)
    dead = {s.number for s in shards.each if s.slot.emptying is Reason.SHARD_CRITICAL}
    any_unready = not all(shard.ready for shard in shards.each)
    if not (resume or any_unready):
        return plannable.values()

    def start(item: Item) -> Item:
        each = clusters.by_server[item.key]
        stored = each.record.target
        ownerless = each.baseline is None or (each.baseline in dead and not each.restriction)
        resumes = resume and not each.restriction and each.baseline is not None
        if resumes and stored and (not ownerless or stored.shard in usable):
            return replace(item, shard=stored.shard)
        if ownerless and any_unready and usable & (item.allowed or usable):
            return _onto_usable_shards(item, usable)
        return item

    return map(start, plannable.values())


def repair_reason(inputs: Inputs, assessed: AssessedCluster) -> Reason:
    """No pod for Argo CD's own choice, a shard that is gone, or a number that never was one."""
    if all(secret.shard is None for secret in assessed.cluster.secrets):
        return Reason.NO_OWNER
    once_valid = all(
        secret.shard is None
        or is_ours(secret, assessed.record)
        or 0 <= secret.shard < inputs.previous.count
        for secret in assessed.cluster.secrets
    )
    return Reason.SHARD_GONE if once_valid else Reason.INVALID_SHARD


def _is_left_out(each: AssessedCluster) -> bool:
    return each.baseline is None and each.restriction not in (None, Restriction.PINNED)


def _has_target(each: AssessedCluster) -> bool:
    return each.record.target is not None


def _solve(
    inputs: Inputs,
    clusters: Clusters,
    items: Sequence[Item],
    memory: Memory,
    resume: bool,
) -> tuple[Placement, dict[str, Reason]]:
    placement = place(items, memory.slots, inputs.spec.max_load_percent, memory.priority)
    reasons = {}
    due = clusters.table.where(lambda each: each.required_write or each.record.target)
    for server, each in clusters.table.among(due.keys() | placement.reasons.keys()).items():
        if _is_left_out(each) or (
            not each.required_write and placement.shards[server] == each.baseline
        ):
            continue
        if each.required_write is Change.RELEASE:
            if each.moves_when_written:
                reasons[server] = Reason.OPT_OUT
        elif each.moves_when_written and each.baseline in (None, placement.shards[server]):
            reasons[server] = Reason.OWNER_UNKNOWN
        elif each.required_write is Change.REPAIR:
            reasons[server] = repair_reason(inputs, each)
        elif placement.shards[server] != each.baseline:
            stored = each.record.target if resume else None
            forced = placement.reasons.get(server) in FROM_SETTINGS
            reasons[server] = stored.reason if stored and not forced else placement.reasons[server]
    return placement, reasons


def _as_they_run(clusters: Clusters, items: Sequence[Item]) -> list[Item]:
    """Where the clusters are, not where a plan under way or an opt-out has them."""

    def running(item: Item) -> Item:
        if (each := clusters.by_server.get(item.key)) is None:
            return item
        return replace(item, shard=each.applied if each.moves_when_written else each.baseline)

    return list(map(running, items))


def _overload_is_gone(
    running: Sequence[Item], placement: Placement, reasons: Mapping[str, Reason]
) -> bool:
    if any(reason not in (Reason.OVERLOAD, Reason.MEMORY) for reason in reasons.values()):
        return False
    loads, mib = Counter[int | None](), Counter[int | None]()
    for item in running:
        loads[item.shard] += item.load
        mib[item.shard] += item.memory
    pairs = [(loads, placement.bound), (mib, placement.memory.bound if placement.memory else {})]
    return not any(over_the_bound(has[n], most[n]) for has, most in pairs for n in most)


def _explain(
    shards: Shards, clusters: Clusters, placement: Placement, spread: Set[str], shared: Set[str]
) -> Iterator[Findings]:
    for cluster in (clusters.by_server[s].cluster for s in sorted(placement.giants - shared)):
        message = (
            f"{cluster.name} alone is over a shard's bound, so more shards cannot help by "
            "themselves. `ballast split` shows how to share or divide it."
        )
        yield cluster_problem(Cause.OVERSIZED, cluster, message, advice=True)
    critical = [shard for shard in shards.each if shard.record.health is Health.CRITICAL]
    staying = defaultdict(list)
    for each in clusters if critical else ():
        if (
            each.applied == placement.shards.get(each.cluster.server)
            and each.cluster.server not in spread
        ):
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


def _layout(inputs: Inputs, memory: Memory) -> str:
    shape: list[object] = [(slot.weight, str(slot.emptying)) for slot in memory.slots]
    if memory.priority is not Priority.LOAD_ALONE:
        shape.append(str(memory.priority))
    shape += [slot.shard for slot in memory.slots if slot.keeps_largest]
    return mmh3.hash_bytes(repr((shape, inputs.spec.max_load_percent))).hex()[:16]


def plan(
    inputs: Inputs,
    shards: Shards,
    clusters: Clusters,
    loads: Loads,
    memory: Memory,
    splits: SharedClusters,
) -> Targets:
    """The budget spreads a plan over many decisions, so the rest of one is the starting point.

    Planning afresh from a half-done one could stop a fill early, or undo half of a swap.
    """
    left_out = clusters.table.where(_is_left_out)
    layout, limited = _layout(inputs, memory), bool(memory.pods and memory.pods.limits)
    under_way = (
        inputs.spec.writes
        and layout == inputs.previous.layout
        and bool(clusters.table.where(_has_target).keys() - left_out.keys())
    )
    shared = splits.by_server
    guests = [
        item
        for server, each in shared.items()
        for item in each.guest_items(loads.by_server[server], memory.sizes[server])
    ]
    if shared:
        at_home = {
            s: each.part_of(loads.by_server[s], each.sharing.home) for s, each in shared.items()
        }
        loads = replace(loads, by_server={**loads.by_server, **at_home})
    plannable = items_of(inputs, clusters, loads.by_server, memory.sizes)
    for server in left_out:
        del plannable[server]
    for resume in (True, False) if under_way else (False,):
        items = [*_starting_points(shards, clusters, plannable, resume), *guests]
        placement, reasons = _solve(inputs, clusters, items, memory, resume)
        running = _as_they_run(clusters, items) if resume or (limited and reasons) else []
        if seats := limited and seat_arrivals(running, memory.slots, placement.shards):
            items = [replace(i, pin=seats[i.key]) if i.key in seats else i for i in items]
            placement, reasons = _solve(inputs, clusters, items, memory, resume)
        stuck = unfitting(running, memory.slots, placement.shards) if limited else {}
        if not (resume and (stuck or _overload_is_gone(running, placement, reasons))):
            break
    spread = {server for server, each in shared.items() if each.ready}
    if shared:
        own = {key: shard for key, shard in placement.shards.items() if key in clusters.by_server}
        placement = replace(
            placement, shards=own, giants=placement.giants.intersection(own) - spread
        )
    away = {s for s, each in shared.items() if any(app.owner for app in each.apps.values())}
    findings = merged(_explain(shards, clusters, placement, spread | away, shared.keys()))
    stranded = {**placement.stranded, **stuck}
    return Targets(placement, reasons, layout, resume, items, stranded, guests, findings)


def targets_to_store(clusters: Clusters, targets: Targets, moved: bool) -> dict[str, Target | None]:
    """For each cluster that has a stored target or needs one. A plan is kept once it starts."""
    stored: dict[str, Target | None] = dict.fromkeys(clusters.table.where(_has_target))
    for server, reason in targets.reasons.items() if targets.resumed or moved else ():
        if clusters.by_server[server].baseline is not None and reason not in FROM_SETTINGS:
            stored[server] = Target(targets.placement.shards[server], reason)
    return stored
