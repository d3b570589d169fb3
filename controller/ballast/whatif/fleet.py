"""A live fleet as a Fleet, so that a snapshot plans exactly as the cluster that it came from."""

import hashlib
from collections import Counter
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.argocd import assign
from ballast.decide.clusters import AssessedCluster, Assessments, assess_clusters
from ballast.decide.health import assess_shards
from ballast.decide.inputs import Halt, Inputs, inputs_of
from ballast.decide.load import weigh_clusters
from ballast.decide.memory import size_memory
from ballast.decide.other_writers import Undone
from ballast.decide.sharing import SharedCluster, find_splits
from ballast.decide.targets import items_of, repair_reason
from ballast.decide.topology import assumed_topology, read_topology
from ballast.model.fleet import (
    NO_MEMORY_FACTS,
    Fleet,
    FleetCluster,
    FleetMemory,
    FleetShard,
    Unlisted,
    new_fleet,
)
from ballast.model.memo import Memo
from ballast.model.memory import Costs, PodLimits, mostly_measured, priority_of
from ballast.model.messages import BadInput, counted, quoted, some
from ballast.model.names import LOCAL_SERVER, SKIP_RECONCILE
from ballast.model.placement import Algorithm, Item, Reason, Registration, Slot
from ballast.model.policy import PolicySpec, ShardSetting
from ballast.model.problems import Cause, Problem
from ballast.model.report import Restriction, Signals
from ballast.model.snapshot import Cluster, Snapshot
from ballast.model.state import Change

_COSTS = Costs()


def estimate(apps: int) -> int:
    return round(_COSTS.of_cluster(apps))


def mib_of(cluster: FleetCluster) -> int:
    known = cluster.estimated_mib if cluster.memory_mib is None else cluster.memory_mib
    return estimate(cluster.apps) if known is None else known


def resized(cluster: FleetCluster, apps: int) -> FleetCluster:
    """With that many Applications, and its memory changed as an estimate would."""
    ratio = _COSTS.of_cluster(apps or 1) / _COSTS.of_cluster(cluster.apps or 1)
    return replace(
        cluster,
        apps=apps,
        memory_mib=cluster.memory_mib and round(cluster.memory_mib * ratio),
        estimated_mib=cluster.estimated_mib and round(cluster.estimated_mib * ratio),
    )


def pods_of(fleet: Fleet, shards: int) -> PodLimits | None:
    given = fleet.memory
    if not given.enabled:
        return None
    own = {each.shard: each.limit_mib for each in fleet.shard_settings}
    limits = {n: mib for n in range(shards) if (mib := own.get(n) or given.limit_mib)}
    measured = mostly_measured((mib_of(c), c.memory_mib is not None) for c in fleet.clusters)
    base = given.base_mib
    if base is None:
        base = _COSTS.of_empty_pod(sum(cluster.apps for cluster in fleet.clusters))
    return PodLimits(
        measured, priority_of(measured, bool(limits)), base, limits, given.limit_percent
    )


def _emptying(setting: FleetShard) -> Reason | None:
    if setting.critical or setting.drain:
        return Reason.SHARD_CRITICAL if setting.critical else Reason.DRAIN
    # With an intake it stays as it is: so many pods fail that none is safe.
    return Reason.OUT_OF_MEMORY if setting.out_of_memory and setting.intake is None else None


def slots_of(fleet: Fleet, shards: int) -> list[Slot]:
    settings = {each.shard: each for each in fleet.shard_settings}
    return [
        Slot(
            each.shard,
            fleet.default_weight if each.weight is None else each.weight,
            each.intake,
            _emptying(each),
            keeps_largest=each.out_of_memory,
        )
        for each in (settings.get(shard) or FleetShard(shard) for shard in range(shards))
    ]


def fleet_items(fleet: Fleet, shards: int) -> list[Item]:
    before = after = {}
    if any(each.immovable and each.shard is None for each in fleet.clusters):
        before, after = (hashed(fleet, fleet.argocd_algorithm, n) for n in (fleet.shards, shards))
    items = []
    for each in fleet.clusters:
        shard, pin = each.shard, each.pin
        if pin is not None and pin >= shards:
            raise BadInput(
                f"cluster {quoted(each.name)} is pinned to shard {pin}, which does not exist with "
                f"{counted(shards, 'shard')}. Change its pin, or plan with --ignore-pins"
            )
        if each.immovable and shard is None:
            shard, pin = before[each.server], after[each.server]
        elif each.immovable:
            # Argo CD gives shard 0 whatever names a shard past the last.
            pin = shard if shard in range(shards) else 0
        allowed = None if each.allowed_shards is None else frozenset(each.allowed_shards)
        mib = mib_of(each) if fleet.memory.enabled else 0
        items.append(
            Item(each.server, each.planned_load, shard, pin, allowed, each.group, each.busy, mib)
        )
    return items


def hashed(fleet: Fleet, algorithm: Algorithm, shards: int) -> dict[str, int]:
    def uid(cluster: FleetCluster) -> str:
        if cluster.uid is not None:
            return cluster.uid
        local = cluster.server == LOCAL_SERVER
        return "" if local else hashlib.sha256(cluster.server.encode()).hexdigest()

    registrations = [
        Registration(c.server, uid(c), c.apps if c.apps_by_url is None else c.apps_by_url)
        for c in fleet.clusters
    ]
    # No server ends in a slash, so these keys are nobody's.
    registrations += [Registration(f"{c.uid}/", c.uid, c.apps_by_url) for c in fleet.unlisted]
    return assign(algorithm, registrations, shards)


class Previewed(Struct, frozen=True):
    cluster: Cluster
    signals: Signals
    # item.shard is where it runs now. Immovable load has item.pin set, and `restriction` says why.
    item: Item
    restriction: Restriction | None
    # Application counts by destination namespace.
    namespaces: Mapping[str, int]
    # Why it has no shard now, unless it is simply new.
    unplaced: Reason | None = None
    memory_measured: bool = False
    shared: SharedCluster | None = None
    undone: tuple[Undone, ...] = ()


class Preview(Struct, frozen=True):
    clusters: tuple[Previewed, ...]
    slots: tuple[Slot, ...]
    spec: PolicySpec
    problems: tuple[Problem, ...]
    pods: PodLimits | None = None
    ceiling: int | None = None


def _at_count(item: Item, assessed: AssessedCluster, count: int) -> Item:
    if item.allowed and min(item.allowed) >= count:
        # The operator ignores it too, and has reported it.
        item = replace(item, allowed=None)
    if assessed.baseline is None and not assessed.record.arriving:
        # Out of range: its shard is gone.
        gone = next((s.shard for s in assessed.cluster.secrets if (s.shard or 0) >= count), None)
        return replace(item, shard=gone)
    return item


def _unplaced(inputs: Inputs, assessed: AssessedCluster) -> Reason | None:
    if assessed.required_write is Change.REPAIR:
        return repair_reason(inputs, assessed)
    return Reason.OWNER_UNKNOWN if assessed.baseline_is_guessed else None


def preview(snapshot: Snapshot, now: float, assumed_shards: int | None = None) -> Preview:
    """`assumed_shards` counts only where the shard count cannot be discovered."""
    inputs = inputs_of(snapshot, now)
    problems = list(snapshot.problems)
    try:
        if snapshot.halt and snapshot.halt.reason is Cause.AMBIGUOUS_WORKLOAD:
            raise Halt(snapshot.halt.reason, snapshot.halt.about, snapshot.halt.message)
        problems += filter(None, [snapshot.halt])
        topology = read_topology(inputs)
    except Halt as halt:
        if halt.problem.reason is Cause.SHARDING_NOT_IN_EFFECT:
            assumed_shards = 1
        elif snapshot.controller is None and assumed_shards is None:
            raise BadInput(
                "the shard count is unknown: no running application controller was found in "
                f"namespace {snapshot.namespace}. Name Argo CD's with -n, or give --shards."
            ) from halt
        elif assumed_shards is None:
            raise BadInput(f"{halt.problem} To plan all the same, give --shards.") from halt
        if snapshot.controller:
            problems.insert(0, halt.problem)
        inputs = inputs_of(replace(snapshot, controller=None), now)
        topology = assumed_topology(inputs, assumed_shards)
    shards = assess_shards(inputs, topology)
    clusters = assess_clusters(inputs, topology, shards, Assessments())
    loads = weigh_clusters(inputs, clusters)
    splits = find_splits(inputs, shards, clusters)
    memory = size_memory(inputs, shards, clusters, splits, Memo())
    # A file without Pods says nothing of health.
    judged = inputs.snapshot.controller is None or inputs.snapshot.controller.pods
    for stage in (topology, shards, clusters, splits, loads):
        problems += stage.findings.problems if judged or stage is not shards else ()
    if skipped := [each.name for each in snapshot.unlisted if each.server and each.secrets]:
        message = f"Argo CD skips {some(skipped)}, by the annotation {SKIP_RECONCILE}."
        problems.append(Problem(Cause.SKIPPED, inputs.policy, message, advice=True))
    items = items_of(inputs, clusters, loads.by_server, memory.sizes)
    previewed = tuple(
        Previewed(
            each.cluster,
            each.signals,
            _at_count(items[server], each, topology.count),
            each.restriction,
            snapshot.target_namespaces.get(server, {}),
            _unplaced(inputs, each),
            server in memory.measured,
            splits.by_server.get(server),
            each.undone,
        )
        for server, each in clusters.by_server.items()
    )
    return Preview(
        previewed, memory.slots, inputs.spec, tuple(problems), memory.pods, topology.ceiling or None
    )


def fleet_of(
    snapshot: Snapshot, now: float, assumed_shards: int | None
) -> tuple[Fleet, tuple[Problem, ...]]:
    """`assumed_shards` counts only where the shard count cannot be discovered."""
    seen = preview(snapshot, now, assumed_shards)
    count, weight = len(seen.slots), seen.spec.weights.passing
    # While pods hash over shards that do not exist, the algorithm does not say who runs what.
    in_step = snapshot.controller is None or snapshot.controller.count == count
    in_step &= not snapshot.argo.local_lingers
    clusters = sorted(
        (c for each in seen.clusters for c in _clusters(each, in_step)), key=lambda c: c.server
    )
    settings = {
        each.shard: FleetShard(each.shard, _passing(each), drain=each.drain)
        for each in seen.spec.shard_settings
        if each.shard < count
    }
    # A dump without Pods says nothing of health, and its shards must not all look unready.
    judged = snapshot.controller is not None and snapshot.controller.pods
    for slot in seen.slots:
        if judged or slot.emptying is Reason.DRAIN:
            settings[slot.shard] = _setting(slot, weight)
    memory = _memory(seen, snapshot)
    for shard, limit in seen.pods.limits.items() if seen.pods and not memory.limit_mib else ():
        settings[shard] = replace(settings.get(shard, FleetShard(shard)), limit_mib=limit)
    fleet = replace(
        new_fleet(count, tuple(clusters)),
        max_load_percent=seen.spec.max_load_percent,
        default_weight=weight,
        ceiling=seen.ceiling,
        memory=memory,
        argocd_algorithm=snapshot.argo.algorithm,
        shard_settings=tuple(each for n, each in sorted(settings.items()) if each != FleetShard(n)),
        unlisted=tuple(
            Unlisted(each.secrets[-1].uid if each.secrets else "", each.apps_by_url)
            for each in snapshot.unlisted
        ),
    )
    return fleet, seen.problems


def _memory(seen: Preview, snapshot: Snapshot) -> FleetMemory:
    """Only what the Applications do not tell. Pods whose limits differ have them by shard."""
    if (pods := seen.pods) is None:
        return FleetMemory(enabled=False)
    limits = {pods.limits.get(slot.shard) for slot in seen.slots}
    if not pods.limits and snapshot.controller:
        # The preview sets aside a controller whose sharding is not in effect.
        limits = {snapshot.controller.workload.container.memory_limit_mib}
    usual = Costs().of_empty_pod(sum(each.signals.applications for each in seen.clusters))
    memory = FleetMemory(
        base_mib=pods.base if pods.measured or pods.base != usual else None,
        limit_mib=limits.pop() if len(limits) == 1 else None,
        limit_percent=pods.limit_percent,
    )
    return NO_MEMORY_FACTS if memory == NO_MEMORY_FACTS else memory


def _passing(setting: ShardSetting) -> int | None:
    return setting.weights.passing if setting.weights else None


def _setting(slot: Slot, default_weight: int) -> FleetShard:
    return FleetShard(
        slot.shard,
        weight=None if slot.weight == default_weight else slot.weight,
        intake=None if slot.emptying is Reason.OUT_OF_MEMORY else slot.intake,
        drain=slot.emptying is Reason.DRAIN,
        critical=slot.emptying is Reason.SHARD_CRITICAL,
        out_of_memory=slot.keeps_largest,
    )


def _clusters(seen: Previewed, in_step: bool) -> list[FleetCluster]:
    cluster, shared = _cluster(seen, in_step), seen.shared
    if not shared or not shared.ready:
        return [cluster]
    owners = Counter(shared.sharing.owner(app.owner) for app in shared.apps.values())
    return as_parts(cluster, {n: owners[n] for n in (shared.sharing.home, *shared.guests)})


def _cluster(seen: Previewed, in_step: bool) -> FleetCluster:
    cluster, item, apps = seen.cluster, seen.item, seen.cluster.tally.apps
    secret = cluster.secrets[-1] if cluster.secrets else None
    # Hand-set shards are pins, which --ignore-pins can lift.
    immovable = bool(
        seen.restriction and seen.restriction.unwritable and not seen.restriction.hand_set
    )
    hashed = immovable and in_step and (secret is None or secret.shard is None)
    return FleetCluster(
        name=cluster.name,
        argocd_name="" if secret and not secret.cluster_name else None,
        shared_by=seen.shared.sharing.shards if seen.shared else (),
        server=cluster.server,
        apps=apps,
        # A Secret that never was in a cluster has no UID yet.
        uid=(secret.uid or None) if secret else "",
        shard=None if hashed else item.shard,
        unplaced=seen.unplaced if item.shard is None else None,
        pin=None if immovable else item.pin,
        load=None if item.load == max(1, apps) else item.load,
        immovable=immovable,
        allowed_shards=tuple(sorted(item.allowed)) if item.allowed and item.pin is None else None,
        group=item.group,
        busy=item.reluctant,
        apps_by_url=None if cluster.apps_by_url == apps else cluster.apps_by_url,
        resources=seen.signals.resources,
        cached_objects=seen.signals.cached_objects,
        reconcile_seconds=seen.signals.reconcile_seconds,
        namespaces=dict(sorted(seen.namespaces.items())),
        memory_mib=item.memory if seen.memory_measured else None,
        estimated_mib=None
        if seen.memory_measured or item.memory in (0, estimate(apps))
        else item.memory,
    )


def part_name(name: str, shard: int | None) -> str:
    return f"{name} (shard {shard})"


def as_parts(cluster: FleetCluster, apps: Mapping[int, int]) -> list[FleetCluster]:
    """One immovable cluster for each member, with its Applications and the whole cache."""
    measured = cluster.memory_mib is not None
    return [
        FleetCluster(
            name=part_name(cluster.name, shard),
            server=f"{cluster.server}#{shard}" if position else cluster.server,
            apps=count,
            uid=cluster.uid,
            shard=shard,
            immovable=True,
            load=cluster.load and round(cluster.load * count / max(1, cluster.apps)),
            memory_mib=cluster.memory_mib,
            estimated_mib=None if measured else mib_of(cluster),
            argocd_name=None if position else cluster.name_in_argocd,
            shared_by=() if position else cluster.shared_by,
        )
        for position, (shard, count) in enumerate(apps.items())
    ]
