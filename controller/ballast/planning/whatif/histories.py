"""Made-up fleets, and the seeded changes that a simulation replays on a fleet."""

import math
import uuid
from collections.abc import Iterator
from enum import StrEnum
from random import Random

from msgspec.structs import replace

from ballast.model.placement import MAX_SHARDS
from ballast.model.plan import Fleet, FleetCluster, new_fleet
from ballast.planning.whatif.fleet_terms import resized

TURNOVERS = 3
# The standard deviation of one step's change in a cluster's size, as a logarithm.
DRIFT = 0.05


class Shape(StrEnum):
    SMALL = "small"
    UNIFORM = "uniform"
    TIERED = "tiered"
    LONG_TAIL = "long-tail"
    EDGE = "edge"
    CNOE = "cnoe"


class Event(StrEnum):
    INSTALL = "Install"
    SCALE_OUT = "ScaleOut"
    JOIN = "Join"
    LEAVE = "Leave"
    SCALE_IN = "ScaleIn"
    DRIFT = "Drift"


# What happens, and the shard count and the clusters afterwards.
Change = tuple[Event, int, tuple[FleetCluster, ...]]


def made_up(shape: Shape, rng: Random) -> Fleet:
    match shape:
        case Shape.SMALL:
            shards, sizes = 3, [math.ceil(33 * math.exp(rng.gauss(0, 1))) for _ in range(24)]
        case Shape.UNIFORM:
            shards, sizes = 10, rng.choices(range(90, 111), k=100)
        case Shape.TIERED:
            tiers = {range(3, 16): 210, range(30, 91): 72, range(200, 601): 18}
            shards, sizes = 10, [n for tier, k in tiers.items() for n in rng.choices(tier, k=k)]
        case Shape.LONG_TAIL:
            shards, sizes = 16, [int(min(8 * rng.paretovariate(1.2), 900)) for _ in range(500)]
        case Shape.EDGE:
            shards, sizes = 24, rng.choices(range(4, 13), k=2000)
        case Shape.CNOE:
            owners = rng.choices(range(100), k=10_000)
            shards, sizes = 10, [owners.count(cluster) for cluster in range(100)]
    return new_fleet(shards, tuple(_cluster(rng, apps) for apps in sizes))


def one_shard_fewer(fleet: Fleet) -> Iterator[Change]:
    yield Event.INSTALL, fleet.shards, fleet.clusters
    yield Event.SCALE_IN, fleet.shards - 1, fleet.clusters


def ordinary_life(fleet: Fleet, rng: Random, drift_steps: int) -> Iterator[Change]:
    """A shard is added, clusters come and go, the shard is removed, and then sizes wander."""
    clusters, grown = fleet.clusters, min(fleet.shards + 1, MAX_SHARDS)
    yield Event.INSTALL, fleet.shards, clusters
    yield Event.SCALE_OUT, grown, clusters
    for _ in range(TURNOVERS):
        like = rng.choice(fleet.clusters)
        sizes = {key: getattr(like, key) for key in ("load", "memory_mib", "estimated_mib")}
        clusters += (replace(_cluster(rng, like.apps), **sizes),)
        yield Event.JOIN, grown, clusters
        leaver = rng.randrange(len(clusters))
        clusters = clusters[:leaver] + clusters[leaver + 1 :]
        yield Event.LEAVE, grown, clusters
    yield Event.SCALE_IN, fleet.shards, clusters
    growth = [0.0] * len(clusters)
    for _ in range(drift_steps):
        growth = [each + rng.gauss(0, DRIFT) for each in growth]
        yield Event.DRIFT, fleet.shards, tuple(map(_grown, clusters, growth))


def _cluster(rng: Random, apps: int) -> FleetCluster:
    uid = uuid.UUID(bytes=rng.randbytes(16), version=4)
    name = f"sim-{uid.hex[:12]}"
    return FleetCluster(name=name, server=f"https://{name}.example", apps=apps, uid=str(uid))


def _grown(cluster: FleetCluster, growth: float) -> FleetCluster:
    factor = math.exp(growth)
    return replace(
        resized(cluster, round(cluster.apps * factor)),
        load=cluster.load and round(cluster.load * factor),
        apps_by_url=cluster.apps_by_url and round(cluster.apps_by_url * factor),
    )
