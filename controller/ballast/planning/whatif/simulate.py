"""Replays the same histories under every strategy, and measures balance and churn."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from random import Random
from statistics import fmean

from msgspec import field
from msgspec.structs import replace

from ballast.model.errors import BadInput
from ballast.model.memory import basis
from ballast.model.names import API_VERSION
from ballast.model.placement import Priority
from ballast.model.plan import Fleet, Plan, Strategy
from ballast.model.policy import Record
from ballast.model.words import counted
from ballast.planning.whatif.fleet_terms import pods_of
from ballast.planning.whatif.histories import (
    Change,
    Event,
    Shape,
    made_up,
    one_shard_fewer,
    ordinary_life,
)
from ballast.planning.whatif.plan import carried_out, make_plan, stand_in_note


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
