"""A live fleet as a Fleet, so that a snapshot plans exactly as the cluster that it came from."""

from collections import Counter

from msgspec.structs import replace

from ballast.model.memory import Costs
from ballast.model.placement import Reason, Slot
from ballast.model.plan import (
    NO_MEMORY_FACTS,
    Fleet,
    FleetCluster,
    FleetMemory,
    FleetShard,
    Unlisted,
    new_fleet,
)
from ballast.model.policy import ShardSetting
from ballast.model.problems import Problem
from ballast.model.snapshot import Snapshot
from ballast.planning.whatif.fleet_terms import estimate
from ballast.planning.whatif.preview import Preview, Previewed, preview
from ballast.planning.whatif.sharing import as_parts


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
