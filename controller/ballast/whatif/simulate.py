"""Measures balance and churn by replaying the same histories under every strategy.

A run draws a history from its seed: a list of changes to the shard count and the clusters. Each
strategy, Ballast's and Argo CD's three, then plans after every change, and the plan is carried out
in full before the next. Pacing and health play no part.
"""

import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum
from itertools import accumulate
from random import Random
from statistics import fmean

from msgspec.structs import replace

from ballast.model.fleet import Fleet, FleetCluster, Plan, Strategy, new_fleet
from ballast.model.memory import MibRecord, basis
from ballast.model.messages import BadInput, counted
from ballast.model.names import API_VERSION
from ballast.model.placement import MAX_SHARDS
from ballast.model.policy import Record
from ballast.whatif.fleet import pods_of, resized
from ballast.whatif.plan import carried_out, make_plan, stand_in_note


class Shape(StrEnum):
    """A built-in kind of fleet."""

    SMALL = "small"
    UNIFORM = "uniform"
    TIERED = "tiered"
    LONG_TAIL = "long-tail"
    EDGE = "edge"
    # The setting of CNOE's Argo CD scalability benchmark.
    CNOE = "cnoe"


_SHARDS = {
    Shape.SMALL: 3,
    Shape.UNIFORM: 10,
    Shape.TIERED: 10,
    Shape.LONG_TAIL: 16,
    Shape.EDGE: 24,
    Shape.CNOE: 10,
}


def random_fleet(shape: Shape, rng: Random) -> Fleet:
    """Return a random fleet of the given shape, with no cluster placed yet."""
    match shape:
        case Shape.SMALL:
            sizes = [math.ceil(33 * math.exp(rng.gauss(0, 1))) for _ in range(24)]
        case Shape.UNIFORM:
            sizes = rng.choices(range(90, 111), k=100)
        case Shape.TIERED:
            tiers = {range(3, 16): 210, range(30, 91): 72, range(200, 601): 18}
            sizes = [size for tier, count in tiers.items() for size in rng.choices(tier, k=count)]
        case Shape.LONG_TAIL:
            sizes = [int(min(8 * rng.paretovariate(1.2), 900)) for _ in range(500)]
        case Shape.EDGE:
            sizes = rng.choices(range(4, 13), k=2000)
        case Shape.CNOE:
            destinations = rng.choices(range(100), k=10_000)
            sizes = [destinations.count(cluster) for cluster in range(100)]
    return new_fleet(_SHARDS[shape], tuple(_new_cluster(rng, apps) for apps in sizes))


def _new_cluster(rng: Random, apps: int) -> FleetCluster:
    uid = uuid.UUID(bytes=rng.randbytes(16), version=4)
    name = f"sim-{uid.hex[:12]}"
    return FleetCluster(name=name, server=f"https://{name}.example", apps=apps, uid=str(uid))


class Happening(StrEnum):
    """What changes in one step of a history."""

    INSTALL = "Install"
    SCALE_OUT = "ScaleOut"
    JOIN = "Join"
    LEAVE = "Leave"
    SCALE_IN = "ScaleIn"
    DRIFT = "Drift"


# An event, with the shard count and the clusters after it.
_Change = tuple[Happening, int, tuple[FleetCluster, ...]]

# How many times a cluster joins and another leaves.
_TURNOVERS = 3
# The standard deviation of one step's change in the logarithm of a cluster's size.
_DRIFT_PER_STEP = 0.05


def _one_shard_fewer(fleet: Fleet) -> Iterator[_Change]:
    """Yield the history of CNOE's benchmark, in which one shard is removed."""
    yield Happening.INSTALL, fleet.shards, fleet.clusters
    yield Happening.SCALE_IN, fleet.shards - 1, fleet.clusters


def _ordinary_history(fleet: Fleet, rng: Random, drift_steps: int) -> Iterator[_Change]:
    """Yield a history that adds a shard, replaces clusters, removes the shard and drifts."""
    clusters = fleet.clusters
    grown = min(fleet.shards + 1, MAX_SHARDS)
    yield Happening.INSTALL, fleet.shards, clusters
    yield Happening.SCALE_OUT, grown, clusters
    for _ in range(_TURNOVERS):
        like = rng.choice(fleet.clusters)
        sizes = {key: getattr(like, key) for key in ("load", "memory_mib", "estimated_mib")}
        clusters += (replace(_new_cluster(rng, like.apps), **sizes),)
        yield Happening.JOIN, grown, clusters
        leaver = rng.randrange(len(clusters))
        clusters = clusters[:leaver] + clusters[leaver + 1 :]
        yield Happening.LEAVE, grown, clusters
    yield Happening.SCALE_IN, fleet.shards, clusters
    growth = [0.0] * len(clusters)
    for _ in range(drift_steps):
        growth = [each + rng.gauss(0, _DRIFT_PER_STEP) for each in growth]
        yield Happening.DRIFT, fleet.shards, tuple(map(_scaled, clusters, growth))


def _scaled(cluster: FleetCluster, growth: float) -> FleetCluster:
    """Return the cluster with its size multiplied by e to the power of `growth`."""
    factor = math.exp(growth)
    return replace(
        resized(cluster, round(cluster.apps * factor)),
        load=cluster.load and round(cluster.load * factor),
        apps_by_url=cluster.apps_by_url and round(cluster.apps_by_url * factor),
    )


class Step(MibRecord, frozen=True):
    """The balance that one strategy reached after one event, and the moves that it took."""

    event: Happening
    shards: int
    # The busiest shard's load, as a multiple of the `peak_lower_bound`.
    peak: float
    # The share of all Applications that moved.
    moved_percent: float
    moved_clusters: int
    # How many of the moved clusters left a shard that still exists.
    unforced_clusters: int
    busiest_mib: int | None = None


class Outcome(MibRecord, frozen=True):
    """One strategy's results over all runs.

    The peak and the memory are the worst of any step. The other figures are means over the steps
    of one kind, and None if the history has no such step.
    """

    strategy: Strategy
    worst_peak: float
    scale_out_percent: float | None
    scale_in_percent: float | None
    scale_in_extra_clusters: float | None
    turnover_percent: float | None
    drift_percent: float | None
    runs: tuple[tuple[Step, ...], ...]
    worst_mib: int | None = None


class Simulation(Record, frozen=True):
    """The document that `ballast simulate` prints."""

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
    """Simulate one history for each seed, under every strategy.

    `adjust` changes each run's fleet before its history starts.
    """
    runs: dict[Strategy, list[tuple[Step, ...]]] = {strategy: [] for strategy in Strategy}
    for seed in seeds:
        rng = Random(seed)
        given = adjust(random_fleet(subject, rng) if isinstance(subject, Shape) else subject)
        if not given.clusters:
            raise BadInput("the fleet has no clusters. Try a built-in one, with --shape")
        # A history outlasts any hold and any plan that is under way.
        lasting = (replace(c, held=False, target=None, part=None) for c in given.clusters)
        ordered = tuple(sorted(lasting, key=lambda cluster: cluster.server))
        fleet = replace(given, clusters=ordered, shard_settings=(), default_weight=1)
        if subject is Shape.CNOE and fleet.shards > 1:
            history = list(_one_shard_fewer(fleet))
        else:
            history = list(_ordinary_history(fleet, rng, drift_steps))
        for strategy, steps in runs.items():
            steps.append(tuple(_replay(fleet, history, strategy)))
    notes = _notes(fleet)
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


def _notes(fleet: Fleet) -> list[str]:
    """Return what a reader must know about the fleet to judge the figures."""
    notes = stand_in_note(fleet)
    if pods := pods_of(fleet, fleet.shards):
        limit = f" The pods' limit is {min(pods.limits.values()):,} MiB." if pods.limits else ""
        notes.append(f"Memory is {basis(pods.measured)}.{limit}")
    caches = counted(sum(cluster.apps > 0 for cluster in fleet.clusters), "cache")
    notes.append(
        f"Adding or removing a shard also restarts every pod, which rebuilds all {caches}. Only "
        "Ballast with spec.scaling.ceiling avoids that."
    )
    return notes


def peak_lower_bound(loads: Iterable[int], shards: int) -> float:
    """Return a lower bound on the busiest shard's load, under any placement.

    One bound is an even split. For the others, take the largest k * shards + 1 clusters. Some
    shard has k + 1 of them, and so carries at least the sum of the smallest k + 1.
    """
    sums = [0, *accumulate(sorted(loads, reverse=True))]
    even_split = sums[-1] / shards
    crowded = (sums[n] - sums[n - k - 1] for k, n in enumerate(range(1, len(sums), shards)))
    return max([even_split, *crowded])


def _replay(fleet: Fleet, history: Iterable[_Change], strategy: Strategy) -> Iterable[Step]:
    """Yield a step for each change, carrying out the strategy's plan before the next change."""
    for event, shards, clusters in history:
        shard_of = {cluster.server: cluster.shard for cluster in fleet.clusters}
        placed = tuple(replace(cluster, shard=shard_of.get(cluster.server)) for cluster in clusters)
        fleet = replace(fleet, clusters=placed)
        plan = make_plan(fleet, strategy, shards)
        yield _step(event, shards, plan)
        fleet = carried_out(fleet, plan)


def _step(event: Happening, shards: int, plan: Plan) -> Step:
    apps = max(1, sum(cluster.apps for cluster in plan.clusters))
    least = peak_lower_bound((cluster.load for cluster in plan.clusters), shards)
    return Step(
        event,
        shards,
        peak=round(plan.summary.busiest_load / (least or 1), 4),
        moved_percent=round(100 * plan.summary.moved_apps / apps, 4),
        moved_clusters=len(plan.moves),
        unforced_clusters=sum(0 <= move.source < shards for move in plan.moves),
        busiest_mib=plan.summary.busiest_mib,
    )


def _outcome(strategy: Strategy, runs: Sequence[tuple[Step, ...]]) -> Outcome:
    steps = [step for each in runs for step in each]

    def mean(name: str, *events: Happening) -> float | None:
        values = [getattr(step, name) for step in steps if step.event in events]
        return round(fmean(values), 4) if values else None

    return Outcome(
        strategy,
        worst_peak=max(step.peak for step in steps),
        scale_out_percent=mean("moved_percent", Happening.SCALE_OUT),
        scale_in_percent=mean("moved_percent", Happening.SCALE_IN),
        scale_in_extra_clusters=mean("unforced_clusters", Happening.SCALE_IN),
        turnover_percent=mean("moved_percent", Happening.JOIN, Happening.LEAVE),
        drift_percent=mean("moved_percent", Happening.DRIFT),
        runs=tuple(runs),
        worst_mib=max((s.busiest_mib for s in steps if s.busiest_mib is not None), default=None),
    )
