"""Ballast beside plain kopf and the floor: one at a time, in turn, on the same Applications."""

import re
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

from ballast.demo.processes import environment
from tests.benchmarks import meters
from tests.benchmarks.meters import show, spread
from tests.benchmarks.traffic import reconcile
from tests.support.processes import Process

HERE = Path(__file__).parent
EVENTS, PER_SECOND = 2000, 200
SYNC, MEMORY, EVENT = "CPU to sync, imports aside", "Peak memory", "CPU for one status-only event"


def _costs(fleet, process, lingers=0):
    """Of a process that has just finished its first list."""
    time.sleep(lingers)
    meters.until_quiet(process)
    sync, before = meters.cpu_after_imports(process), meters.cpu_seconds(process)
    rate = reconcile(fleet, EVENTS, PER_SECOND)
    time.sleep(lingers)
    meters.until_quiet(process)
    return {
        SYNC: sync,
        EVENT: 1000 * (meters.cpu_seconds(process) - before) / EVENTS,
        MEMORY: meters.peak_mb(process),
        "rate": rate,
    }


def _start(fleet, *arguments):
    command = [sys.executable, "-m", *arguments]
    return Process(command, fleet.log_file(), environment(fleet.kubeconfig), HERE.parents[1])


def ballast(fleet):
    with fleet.operator() as operator:
        meters.until_synced(operator)
        meters.until_at_rest(operator)
        plans, writes = meters.plans(operator), meters.writes(fleet.plane)
        costs = _costs(fleet, operator)
        costs["plans"] = meters.plans(operator) - plans
        costs["writes"] = (meters.writes(fleet.plane) - writes).total() - EVENTS
        # Its watch is in order, so by seeing this it shows that it read every event before.
        last = fleet.argocd.create(
            "applications", fleet.application(next(fleet.serial), "cluster-0")
        )
        meters.until_counted(operator, fleet.size.apps + 1)
        fleet.argocd.delete("applications", last["metadata"]["name"])
        meters.until_counted(operator, fleet.size.apps)
        meters.until_quiet(operator)
        return costs


def kopf(fleet):
    namespace, apps = fleet.argocd.namespace, fleet.size.apps
    with _start(
        fleet, "kopf", "run", "--standalone", "-n", namespace, HERE / "plain_kopf.py"
    ) as it:
        it.wait_until(lambda: f"seen {apps}." in it.log(), "kopf's list", 900)
        # kopf ends an object's worker five seconds after its last event.
        costs = _costs(fleet, it, lingers=6)
        assert f"seen {apps + EVENTS}." in it.log(), it.log()[-2000:]
        return costs


def floor(fleet, way):
    with _start(fleet, "tests.benchmarks.floor", way, fleet.kubeconfig) as it:
        it.wait_until(lambda: "listed" in it.log(), "the floor's list", 900)
        costs = _costs(fleet, it)
        it.stop()
        listed, watched = map(int, re.findall(r"(?:listed|watched) (\d+)", it.log()))
        assert watched / EVENTS > 0.95 * listed / fleet.size.apps, it.log()
        return costs


CONTENDERS = {
    "Ballast": ballast,
    "plain kopf": kopf,
    "floor, socket": lambda fleet: floor(fleet, "socket"),
    "floor, aiohttp": lambda fleet: floor(fleet, "aiohttp"),
}


def measure(fleet, options):
    figures = defaultdict(list)
    for _ in range(options.runs):
        for name, contender in CONTENDERS.items():
            for measure, value in contender(fleet).items():
                figures[name, measure].append(value)

    def ratio(measure, other):
        ours, theirs = (statistics.median(figures[name, measure]) for name in ("Ballast", other))
        return ours / theirs

    for measure, unit, digits, part in (
        (SYNC, "s", 2, 10),
        (MEMORY, "MB", 0, 6),
        (EVENT, "ms", 3, 6),
    ):
        print(f" {measure}")
        for name in ("Ballast", "plain kopf") if measure == MEMORY else CONTENDERS:
            show(name, spread(figures[name, measure], unit, digits))
        times = 1 / ratio(measure, "plain kopf")
        show("plain kopf / Ballast", f"{times:.1f}", f"at least {part}", times >= part)
        if measure == MEMORY:
            most = max(figures["Ballast", measure])
            show("Ballast, the most", f"{most:.0f} MB", "under 150", most < 150)
            continue
        most = 3 if measure == SYNC else 2
        for other in ("floor, socket", "floor, aiohttp"):
            times = ratio(measure, other)
            show(f"Ballast / {other}", f"{times:.2f}", f"at most {most}", times <= most)
    print(f" {EVENTS * options.runs:,} status-only events")
    rates = [rate for name in CONTENDERS for rate in figures[name, "rate"]]
    show("Sent at", spread(rates, "a second", 0))
    for caused in ("plans", "writes"):
        total = sum(figures["Ballast", caused])
        show(f"Ballast's {caused}", total, "none", total == 0)
