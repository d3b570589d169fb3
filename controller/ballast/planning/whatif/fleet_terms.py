"""A Fleet in the terms of the planner, and of Argo CD's algorithms."""

import hashlib

from ballast.model.errors import BadInput
from ballast.model.names import LOCAL_SERVER
from ballast.model.placement import Algorithm, Item, Reason, Registration, Slot
from ballast.model.plan import Fleet, FleetCluster, FleetShard
from ballast.model.words import counted, quoted
from ballast.planning.argocd import assign


def slots_of(fleet: Fleet, shards: int) -> list[Slot]:
    settings = {each.shard: each for each in fleet.shard_settings}
    return [
        Slot(
            each.shard,
            fleet.default_weight if each.weight is None else each.weight,
            each.intake,
            Reason.SHARD_CRITICAL if each.critical else Reason.DRAIN if each.drain else None,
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
        items.append(
            Item(each.server, each.planned_load, shard, pin, allowed, each.group, each.busy)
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
