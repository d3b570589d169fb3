"""A Fleet in the terms of the planner, and of Argo CD's algorithms."""

import hashlib

from msgspec.structs import replace

from ballast.model.errors import BadInput
from ballast.model.memory import Costs, mostly_measured, priority_of
from ballast.model.names import LOCAL_SERVER
from ballast.model.placement import Algorithm, Item, Reason, Registration, Slot
from ballast.model.plan import Fleet, FleetCluster, FleetShard
from ballast.model.words import counted, quoted
from ballast.planning.argocd import assign
from ballast.planning.headroom import Pods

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


def pods_of(fleet: Fleet, shards: int) -> Pods | None:
    given = fleet.memory
    if not given.enabled:
        return None
    own = {each.shard: each.limit_mib for each in fleet.shard_settings}
    limits = {n: mib for n in range(shards) if (mib := own.get(n) or given.limit_mib)}
    measured = mostly_measured((mib_of(c), c.memory_mib is not None) for c in fleet.clusters)
    base = given.base_mib
    if base is None:
        base = _COSTS.of_empty_pod(sum(cluster.apps for cluster in fleet.clusters))
    return Pods(measured, priority_of(measured, bool(limits)), base, limits, given.limit_percent)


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


def items_of(fleet: Fleet, shards: int) -> list[Item]:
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
