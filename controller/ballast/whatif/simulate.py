"""Replays the same histories under every strategy, and measures balance and churn."""

import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum
from itertools import accumulate
from random import Random
from statistics import fmean

from msgspec import field
from msgspec.structs import replace

from ballast.model.fleet import Fleet, FleetCluster, Plan, Strategy, new_fleet
from ballast.model.memory import basis
from ballast.model.messages import BadInput, counted
from ballast.model.names import API_VERSION
from ballast.model.placement import MAX_SHARDS, Priority
from ballast.model.policy import Record
from ballast.whatif.fleet import pods_of, resized
from ballast.whatif.plan import carried_out, make_plan, stand_in_note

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


class Step(Record, frozen=True):
    event: Event
    shards: int
    # The busiest shard, as a multiple of a load that no placement can stay under.
    peak: float
    moved_percent: float
    moved_clusters: int
    # Those of the moved clusters whose shard still exists.
    unforced_clusters: int
    busiest_mib: int | None = field(default=None, name="busiestMiB")


class Outcome(Record, frozen=True):
    """The worst peak of all runs. The other figures are means, and None without such a step."""

    strategy: Strategy
    worst_peak: float
    scale_out_percent: float | None
    scale_in_percent: float | None
    scale_in_extra_clusters: float | None
    turnover_percent: float | None
    drift_percent: float | None
    runs: tuple[tuple[Step, ...], ...]
    worst_mib: int | None = field(default=None, name="worstMiB")


class Simulation(Record, frozen=True):
    api_version: str
    kind: str
    # None for the user's own fleet.
    shape: Shape | None
    clusters: int
    shards: int
    seeds: tuple[int, ...]
    outcomes: tuple[Outcome, ...]
    notes: tuple[str, ...]


def run(
    subject: Shape | Fleet, seeds: Sequence[int], drift_steps: int, adjust: Callable[[Fleet], Fleet]
) -> Simulation:
    """`adjust` changes each run's fleet before it starts."""
    runs: dict[Strategy, list[tuple[Step, ...]]] = {strategy: [] for strategy in Strategy}
    for seed in seeds:
        rng = Random(seed)
        given = adjust(made_up(subject, rng) if isinstance(subject, Shape) else subject)
        if not given.clusters:
            raise BadInput("the fleet has no clusters. Try a built-in one, with --shape")
        ordered = tuple(sorted(given.clusters, key=lambda cluster: cluster.server))
        fleet = replace(given, clusters=ordered, shard_settings=(), default_weight=1)
        if subject is Shape.CNOE and fleet.shards > 1:
            history = list(one_shard_fewer(fleet))
        else:
            history = list(ordinary_life(fleet, rng, drift_steps))
        for strategy, steps in runs.items():
            steps.append(tuple(_replay(fleet, history, strategy)))
    notes = stand_in_note(fleet)
    if pods := pods_of(fleet, fleet.shards):
        limit = f" The pods' limit is {min(pods.limits.values()):,} MiB." if pods.limits else ""
        alone = pods.priority is Priority.LOAD_ALONE
        unbounded = " With no limit either, Ballast balances the load alone." if alone else ""
        notes.append(f"Memory is {basis(pods.measured)}.{limit}{unbounded}")
    caches = counted(sum(cluster.apps > 0 for cluster in fleet.clusters), "cache")
    notes.append(
        f"Adding or removing a shard also restarts every pod, which rebuilds all {caches}. Only "
        "Ballast with spec.scaling.ceiling avoids that."
    )
    if given.shard_settings:
        notes.append("Shard weights, drains and health are left out: all shards are equal here.")
    return Simulation(
        API_VERSION,
        "Simulation",
        subject if isinstance(subject, Shape) else None,
        len(fleet.clusters),
        fleet.shards,
        tuple(seeds),
        tuple(_outcome(strategy, steps) for strategy, steps in runs.items()),
        tuple(notes),
    )


def floor(loads: Iterable[int], shards: int) -> float:
    """No placement's busiest shard is lighter than this.

    Of the largest k * shards + 1 clusters, some shard has k + 1: at best the smallest k + 1.
    """
    sums = [0, *accumulate(sorted(loads, reverse=True))]
    crowds = range(1, len(sums), shards)
    return max([sums[-1] / shards, *(sums[n] - sums[n - k - 1] for k, n in enumerate(crowds))])


def _replay(fleet: Fleet, history: Iterable[Change], strategy: Strategy) -> Iterable[Step]:
    for event, shards, clusters in history:
        now = {cluster.server: cluster.shard for cluster in fleet.clusters}
        placed = tuple(replace(cluster, shard=now.get(cluster.server)) for cluster in clusters)
        fleet = replace(fleet, clusters=placed)
        plan = make_plan(fleet, strategy, shards)
        yield _step(event, shards, plan)
        fleet = carried_out(fleet, plan)


def _step(event: Event, shards: int, plan: Plan) -> Step:
    apps = max(1, sum(cluster.apps for cluster in plan.clusters))
    least = floor((cluster.load for cluster in plan.clusters), shards)
    return Step(
        event,
        shards,
        peak=round(plan.summary.busiest_load / least, 4),
        moved_percent=round(100 * plan.summary.moved_apps / apps, 4),
        moved_clusters=len(plan.moves),
        unforced_clusters=sum(0 <= move.source < shards for move in plan.moves),
        busiest_mib=plan.summary.busiest_mib,
    )


def _outcome(strategy: Strategy, runs: Sequence[tuple[Step, ...]]) -> Outcome:
    steps = [step for each in runs for step in each]

    def mean(name: str, *events: Event) -> float | None:
        values = [getattr(step, name) for step in steps if step.event in events]
        return round(fmean(values), 4) if values else None

    return Outcome(
        strategy,
        worst_peak=max(step.peak for step in steps),
        scale_out_percent=mean("moved_percent", Event.SCALE_OUT),
        scale_in_percent=mean("moved_percent", Event.SCALE_IN),
        scale_in_extra_clusters=mean("unforced_clusters", Event.SCALE_IN),
        turnover_percent=mean("moved_percent", Event.JOIN, Event.LEAVE),
        drift_percent=mean("moved_percent", Event.DRIFT),
        runs=tuple(runs),
        worst_mib=max((s.busiest_mib for s in steps if s.busiest_mib is not None), default=None),
    )
