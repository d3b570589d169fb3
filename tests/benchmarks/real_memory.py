"""What real controller pods use under each of Argo CD's algorithms, and under Ballast."""

import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

from ballast.model.memory import MIB
from ballast.model.placement import Algorithm
from tests.benchmarks import real_fleets
from tests.benchmarks.meters import missed, show
from tests.benchmarks.real_fleets import SHAPES, SHARDS, refresh_all
from tests.support.isolation import in_namespace
from tests.support.processes import Operator
from tests.support.waiting import eventually

# Go gives memory back within two collections, which are at most two minutes apart.
SETTLE_SECONDS = 240
# One whole period of collection.
READINGS, APART_SECONDS = 24, 5
MOST_ABOVE_BEST, MOST_ERROR = 0.05, 0.15
# Argo CD's algorithms go by the Secrets' UIDs, which are new in each draw.
DRAWS, REFRESHES = 3, 5


class Pods(NamedTuple):
    mib: list[float]
    cpu: list[float]


def _each_pod(real, series):
    return [real.samples(shard, series)[0].value for shard in range(SHARDS)]


def _resident(real):
    readings = []
    for _ in range(READINGS):
        readings.append(_each_pod(real, "process_resident_memory_bytes"))
        time.sleep(APART_SECONDS)
    return [statistics.median(each) / MIB for each in zip(*readings, strict=True)]


def _cpu_for_a_refresh(real):
    before = _each_pod(real, "process_cpu_seconds_total")
    refresh_all(real)
    after = _each_pod(real, "process_cpu_seconds_total")
    return [end - start for start, end in zip(before, after, strict=True)]


def _median_cpu(real):
    refreshes = [_cpu_for_a_refresh(real) for _ in range(REFRESHES)]
    return [statistics.median(each) for each in zip(*refreshes, strict=True)]


def _worse_ratios(placements):
    """For each placement, the worse of its busiest pods' memory and CPU over the best seen."""
    mib, cpu = (min(max(pods[n]) for pods in placements.values()) for n in range(2))
    return {name: max(max(p.mib) / mib, max(p.cpu) / cpu) for name, p in placements.items()}


def _listed(values, digits=0):
    return " / ".join(f"{value:.{digits}f}" for value in values)


def _measure(real, name):
    pods = Pods(_resident(real), _median_cpu(real))
    owners = real.owners()
    assert all(len(shards) == 1 for shards in owners.values()), owners
    clusters = [sum(shard in each for each in owners.values()) for shard in range(SHARDS)]
    figures = f"{_listed(pods.mib)} MiB, {_listed(pods.cpu, 2)} s, {_listed(clusters)} clusters"
    show(name, figures)
    return pods


def _under(real, algorithm):
    real.restart_controllers(SHARDS, ARGOCD_CONTROLLER_SHARDING_ALGORITHM=algorithm.value)
    refresh_all(real)
    time.sleep(SETTLE_SECONDS)
    return _measure(real, algorithm.value)


def _until_at_rest(argocd):
    """No move for as long as memory takes to settle."""
    placed, since = None, 0
    while placed is None or time.monotonic() < since + SETTLE_SECONDS:
        if (shards := argocd.shards()) != placed or argocd.status()["pendingMoves"]:
            placed, since = shards, time.monotonic()
        time.sleep(1)


def _under_ballast(real):
    """From the pods as they are, with the default policy. Also returns what it foretold."""
    argocd, kubeconfig = real.argocd, real.plane.kubeconfig(real.argocd.namespace)
    before = real.owners()
    argocd.set_policy(mode="Observe")
    with Operator(argocd.namespace, kubeconfig, real.folder / "ballast.log"):
        eventually(lambda: all(row["memory"]["measured"] for row in _shards(argocd)), 600, 1)
        eventually(lambda: not argocd.status().get("plan", {}).get("provisional"), 600, 1)
        foretold = [row["memory"]["targetMiB"] for row in _shards(argocd)]
        planned = argocd.status()["pendingMoves"]
        argocd.set_policy(mode="Apply")
        _until_at_rest(argocd)
        pods = _measure(real, "Ballast")
        moved = sum(before[name] != shards for name, shards in real.owners().items())
        show(
            "Clusters that it planned to move, and moved",
            f"{planned}, {moved}",
            "the same",
            planned == moved,
        )
    return pods, foretold


def _shards(argocd):
    return argocd.status()["shardLoads"]


def measure(shape):
    print(f"\n{shape}: each pod's resident memory, and its CPU for a full refresh")
    with real_fleets.running(shape) as real:
        # Ballast starts from the default algorithm, so that one comes last.
        algorithms = sorted(Algorithm, key=lambda each: each is Algorithm.LEGACY)
        placements = {algorithm.value: _under(real, algorithm) for algorithm in algorithms}
        pods, foretold = _under_ballast(real)
    ratios = _worse_ratios(placements | {"Ballast": pods})
    near = ratios["Ballast"] <= (1 + MOST_ABOVE_BEST) * min(ratios.values())
    figures = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
    show("The worse ratio to the best seen", figures, f"within {MOST_ABOVE_BEST:.0%}", near)
    error = max(abs(guess / mib - 1) for guess, mib in zip(foretold, pods.mib, strict=True))
    figures = f"{_listed(foretold)} MiB, at worst {error:.0%} off"
    show("Foretold before any move", figures, f"within {MOST_ERROR:.0%}", error <= MOST_ERROR)


def main():
    """The fleets run side by side, since they mostly wait for Go's collector."""
    if not os.environ.get("ARGOCD_BIN"):
        print("\nreal-memory is left out: ARGOCD_BIN does not name the argocd binary")
        return
    command = in_namespace(sys.executable, "-m", __name__)
    for draw in range(1, DRAWS + 1):
        runs = {
            shape: subprocess.Popen([*command, shape], stdout=subprocess.PIPE, text=True)
            for shape in SHAPES
        }
        for shape, run in runs.items():
            print(run.communicate()[0], end="", flush=True)
            if run.returncode:
                missed.append(f"real-memory on {shape}, draw {draw}")


if __name__ == "__main__":
    measure(sys.argv[1])
    sys.exit(bool(missed))
