"""How soon a new cluster gets its shard, what a burst costs, and what doing nothing costs."""

import random
import statistics
import time

from ballast.demo.api import in_parallel
from ballast.operator.wakeup import UNHURRIED_SECONDS
from tests.benchmarks import documents, meters
from tests.benchmarks.documents import name_of
from tests.benchmarks.meters import percentile, show, spread
from tests.benchmarks.traffic import reconciling

CLUSTERS, PER_SECOND = 100, 200
# The goal for the p99, by the fleet's number of clusters.
P99_SECONDS = {500: 0.5, 5000: 1}
BURST = 1000
# Two of Ballast's watch periods.
IDLE_SECONDS = 60


def _seconds_to_shard(argocd, name):
    started = time.monotonic()
    argocd.add_cluster(name)
    while "shard" not in argocd.get("secrets", name)["data"]:
        assert time.monotonic() < started + 60, f"{name} got no shard"
        time.sleep(0.01)
    return time.monotonic() - started


def latency(fleet, options, allowance=1):
    """Return the p99, and the CPU for each new cluster. `allowance` multiplies the goal."""
    most = allowance * P99_SECONDS[fleet.size.clusters]
    chance, runs, rates, cpu = random.Random(0), [], [], []
    with fleet.operator() as operator:
        meters.until_synced(operator)
        for _ in range(options.runs):
            names, waits = [f"new-{next(fleet.serial)}" for _ in range(CLUSTERS)], []
            before = meters.cpu_seconds(operator)
            with reconciling(fleet, PER_SECOND, at_most_seconds=300) as rate:
                for name in names:
                    # Some arrive while Ballast is still busy with the one before.
                    time.sleep(chance.uniform(0, 0.3))
                    waits.append(_seconds_to_shard(fleet.argocd, name))
            meters.until_quiet(operator)
            cpu.append(1000 * (meters.cpu_seconds(operator) - before) / CLUSTERS)
            in_parallel(lambda name: fleet.argocd.delete("secrets", name), names)
            meters.until_quiet(operator)
            runs.append(waits)
            rates += rate
    waits = [wait for run in runs for wait in run]
    print(f" From a new cluster Secret to its shard, {len(waits)} times")
    reached = len(rates) == options.runs and min(rates) > 0.97 * PER_SECOND
    show("Status events meanwhile", spread(rates, "a second", 0), f"{PER_SECOND}", reached)
    show("Median of each run", spread([statistics.median(run) for run in runs], "s"))
    show("p99 of each run", spread([percentile(run, 99) for run in runs], "s"))
    p99, goal = percentile(waits, 99), f"under {most} s"
    show("p99 of all", f"{p99:.2f} s, the longest {max(waits):.2f} s", goal, p99 < most)
    show("CPU for each cluster, the status events included", spread(cpu, "ms", 0))
    return p99, statistics.median(cpu)


def latency_with_entries(fleet, options):
    """The same, without and then with the most `discovery.clusters` entries that a policy holds."""
    plain = latency(fleet, options)
    print(" With 1,000 entries in spec.discovery.clusters")
    fleet.argocd.set_policy(discovery={"clusters": documents.entries()})
    figures = latency(fleet, options, allowance=2)
    fleet.argocd.set_policy(discovery={"clusters": []})
    for name, before, after in zip(("p99", "CPU"), plain, figures, strict=True):
        times = after / before
        show(f"{name} beside that without entries", f"{times:.2f} times", "at most 2", times <= 2)


def burst(fleet, _):
    numbers = [next(fleet.serial) for _ in range(BURST)]

    def create(number):
        cluster = fleet.homes[number % fleet.size.apps]
        fleet.argocd.create("applications", fleet.application(number, cluster))

    with fleet.operator() as operator:
        meters.until_synced(operator)
        meters.until_at_rest(operator)
        before, started = meters.plans(operator), time.monotonic()
        in_parallel(create, numbers)
        took = time.monotonic() - started
        meters.until_counted(operator, fleet.size.apps + BURST)
        meters.until_quiet(operator)
        plans = meters.plans(operator) - before
    in_parallel(lambda number: fleet.argocd.delete("applications", name_of(number)), numbers)
    # The last plans follow the burst: one for its end, and one for what Ballast then publishes.
    few = plans <= took / UNHURRIED_SECONDS + 3
    show(f"Plans for {BURST:,} new Applications in {took:.0f} s", plans, "one a second", few)


def watch_idle(fleet, operator, options, most=None):
    meters.until_at_rest(operator)
    shares, plans, writes = [], meters.plans(operator), meters.writes(fleet.plane)
    for _ in range(options.runs):
        before = meters.cpu_seconds(operator)
        time.sleep(IDLE_SECONDS)
        shares.append(100 * (meters.cpu_seconds(operator) - before) / IDLE_SECONDS)
    plans = meters.plans(operator) - plans
    writes = (meters.writes(fleet.plane) - writes).total()
    print(f" Idle, {options.runs} times {IDLE_SECONDS} s")
    goal = (f"under {most}%", max(shares) < most) if most else ()
    show("Share of a core", spread(shares, "%"), *goal)
    show("Writes but the Lease", writes, "none", writes == 0)
    show("Plans", plans)


def idle(fleet, options):
    """With no pod to read. Part `measured` has the cost of that."""
    fleet.argocd.set_policy(memory={"enabled": False})
    with fleet.operator() as operator:
        meters.until_synced(operator)
        watch_idle(fleet, operator, options, most=1)
    fleet.argocd.set_policy(memory={"enabled": True})
    fleet.settle()
