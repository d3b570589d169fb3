"""The planner's speed, and how far it is from the exact optimum: python -m tests.benchmarks.planner

Times are CPU time, the best of several runs: other work on the machine can double even that.
"""

import os
import random
import resource
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from ballast.model.placement import Item, Slot
from ballast.placement import place
from ballast.views.text import table

SIZES = [(1_000, 10), (10_000, 100), (100_000, 1000)]
RULED_SIZES = [(2_000, 100), (10_000, 100), (20_000, 100)]


def cpu_ms(work, clock=time.process_time, runs=7):
    def once():
        start = clock()
        work()
        return 1000 * (clock() - start)

    return f"{min(once() for _ in range(runs)):,.0f} ms"


def new_clusters(rng, count):
    return [
        Item(f"https://{rng.getrandbits(48):x}.example", 1 + int(rng.lognormvariate(3, 1)))
        for _ in range(count)
    ]


def speed(clusters, shards):
    rng = random.Random(1)
    slots = [Slot(shard) for shard in range(shards)]
    new = new_clusters(rng, clusters)
    owner = place(new, slots).shards
    placed = [replace(item, shard=owner[item.key]) for item in new]
    drifted = [replace(i, load=1 + int(i.load * rng.lognormvariate(0, 0.3))) for i in placed]
    cases = [
        (new, slots),
        (placed, slots),
        (drifted, slots),
        (placed, [*slots, Slot(shards)]),
        (placed, slots[:-1]),
        ([replace(item, shard=0) for item in new], slots),
    ]
    runs = 7 if clusters < 100_000 else 1
    return [f"{clusters:,}", shards, *(cpu_ms(partial(place, *each), runs=runs) for each in cases)]


def speed_under_rules(clusters, shards):
    """A third of the clusters allowed on a fifth of the shards, and then all in one group."""
    rng = random.Random(1)
    slots = [Slot(shard) for shard in range(shards)]
    free = new_clusters(rng, clusters)
    fifth = frozenset(range(shards // 5))
    rules = {
        "confined": [replace(i, allowed=None if n % 3 else fifth) for n, i in enumerate(free)],
        "one group": [replace(item, group="prod") for item in free],
    }
    unruled = place(free, slots).shards
    for rule, new in rules.items():
        owner = place(new, slots).shards
        placed = [replace(item, shard=owner[item.key]) for item in new]
        cases = [
            (new, slots),
            (placed, slots),
            ([replace(item, shard=unruled[item.key]) for item in new], slots),
            (placed, [*slots, Slot(shards)]),
        ]
        yield [rule, f"{clusters:,}", shards, *(cpu_ms(partial(place, *c), runs=3) for c in cases)]


def command_time():
    def children():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    fleet = Path(__file__).parents[1] / "data/fleet.yaml"
    with TemporaryDirectory() as cache:
        # pip compiles what it installs. A development checkout may have no bytecode.
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-m", "ballast", "plan", fleet]
        plan = partial(subprocess.run, command, env=env, check=True, capture_output=True)
        plan()
        return cpu_ms(plan, children)


def small_fleets(count):
    rng = random.Random(1)
    for _ in range(count):
        spread, size = rng.choice([0.1, 0.5, 1]), rng.randint(5, 12)
        yield [1 + int(rng.lognormvariate(4, spread)) for _ in range(size)], rng.randint(2, 4)


def optimum(loads, shards):
    """The least possible load of the busiest shard, by trying every placement."""
    loads = sorted(loads, reverse=True)
    best = sum(loads)

    def search(position, totals):
        nonlocal best
        if position == len(loads):
            best = min(best, max(totals))
            return
        for total in sorted(set(totals)):
            if total + loads[position] < best:
                at = totals.index(total)
                search(position + 1, [*totals[:at], total + loads[position], *totals[at + 1 :]])

    search(0, [0] * shards)
    return best


def worst_shard(loads, shards, percent=110, starts=None):
    items = [Item(f"c{n}", load, starts and starts[n]) for n, load in enumerate(loads)]
    owner = place(items, [Slot(shard) for shard in range(shards)], percent).shards
    totals = Counter()
    for item in items:
        totals[owner[item.key]] += item.load
    return max(totals.values())


def gaps(count=2000):
    fleets = [(loads, shards, optimum(loads, shards)) for loads, shards in small_fleets(count)]
    for percent in (110, 100):
        for scattered in (False, True):
            rng = random.Random(2)
            ratios = []
            for loads, shards, best in fleets:
                starts = rng.choices(range(shards), k=len(loads)) if scattered else None
                ratios.append(worst_shard(loads, shards, percent, starts) / best)
            shown = (fmean(ratios), sorted(ratios)[count * 99 // 100], max(ratios))
            start = "random" if scattered else "none"
            yield [percent, start, *(f"{ratio - 1:.1%}" for ratio in shown)]


def main():
    cases = ["PLACE", "REPLAN", "AFTER DRIFT", "SCALE OUT", "SCALE IN", "FROM ONE SHARD"]
    print(table(["CLUSTERS", "SHARDS", *cases], (speed(*size) for size in SIZES), right=cases))
    cases = ["PLACE", "REPLAN", "RULE IS NEW", "SCALE OUT"]
    rows = sorted(
        (row for size in RULED_SIZES for row in speed_under_rules(*size)), key=itemgetter(0)
    )
    print(f"\n{table(['RULE', 'CLUSTERS', 'SHARDS', *cases], rows, right=cases)}")
    print(f"\n`ballast plan` on a small file, start-up included: {command_time()}")
    print("\nThe busiest shard's excess over the optimum, on 2,000 fleets of 5 to 12 clusters:")
    print(table(["BOUND", "START", "MEAN", "P99", "WORST"], gaps()))


if __name__ == "__main__":
    main()
