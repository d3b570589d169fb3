"""What real controller pods use under each of Argo CD's algorithms, and under Ballast."""

import fcntl
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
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
MIB_FOR_A_DRAW = 2500


class Pods(NamedTuple):
    mib: list[float]
    cpu: list[float]


# One draw of one fleet


@contextmanager
def _alone():
    """Draws run side by side, since they mostly wait for Go's collector. They work in turn."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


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
    """The first refresh is not counted, since it builds the caches."""
    refreshes = [_cpu_for_a_refresh(real) for _ in range(1 + REFRESHES)][1:]
    return [statistics.median(each) for each in zip(*refreshes, strict=True)]


def _listed(values, digits=0):
    return " / ".join(f"{value:.{digits}f}" for value in values)


def _after_a_rest(real, name, cpu):
    time.sleep(SETTLE_SECONDS)
    pods = Pods(_resident(real), cpu)
    owners = real.owners()
    assert all(len(shards) == 1 for shards in owners.values()), owners
    clusters = [sum(shard in each for each in owners.values()) for shard in range(SHARDS)]
    figures = f"{_listed(pods.mib)} MiB, {_listed(pods.cpu, 2)} s, {_listed(clusters)} clusters"
    show(name, figures)
    return pods


def _under(real, algorithm):
    with _alone():
        real.restart_controllers(SHARDS, ARGOCD_CONTROLLER_SHARDING_ALGORITHM=algorithm.value)
        cpu = _median_cpu(real)
    return _after_a_rest(real, algorithm.value, cpu)


def _under_ballast(real):
    """From the pods as they are, with the default policy."""
    argocd, kubeconfig = real.argocd, real.plane.kubeconfig(real.argocd.namespace)
    before = real.owners()

    def memory(key):
        return [row["memory"][key] for row in argocd.status()["shardLoads"]]

    argocd.set_policy(mode="Observe")
    with Operator(argocd.namespace, kubeconfig, real.folder / "ballast.log"):
        eventually(lambda: all(memory("measured")), 600, 1)
        eventually(lambda: not argocd.status().get("plan", {}).get("provisional"), 600, 1)
        foretold, planned = memory("targetMiB"), argocd.status()["pendingMoves"]
        argocd.set_policy(mode="Apply")
        eventually(lambda: not argocd.status()["pendingMoves"], 1800, 1)
        with _alone():
            cpu = _median_cpu(real)
        pods = _after_a_rest(real, "Ballast", cpu)
    moved = sum(before[name] != shards for name, shards in real.owners().items())
    name = "Clusters that it planned to move, and moved"
    show(name, f"{planned}, {moved}", "the same", planned == moved)
    error = max(abs(guess / mib - 1) for guess, mib in zip(foretold, pods.mib, strict=True))
    figures = f"{_listed(foretold)} MiB, at worst {error:.0%} off"
    show("Foretold before any move", figures, f"within {MOST_ERROR:.0%}", error <= MOST_ERROR)
    return pods


def draw(shape):
    """Return the Pods of each placement, by its name."""
    print(f"\n{shape}: each pod's resident memory, and its CPU for a full refresh")
    with ExitStack() as stack:
        with _alone():
            real = stack.enter_context(real_fleets.running(shape))
        # Ballast starts from the default algorithm, so that one comes last.
        algorithms = sorted(Algorithm, key=lambda each: each is Algorithm.LEGACY)
        placements = {algorithm.value: _under(real, algorithm) for algorithm in algorithms}
        return placements | {"Ballast": _under_ballast(real)}


# All the draws


def _draw_apart(shape):
    """Make a draw in a network namespace of its own. Return nothing if it cannot be finished."""
    with tempfile.NamedTemporaryFile("r") as result:
        command = in_namespace(sys.executable, "-m", __spec__.name, shape, result.name)
        run = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        print(run.stdout, end="", flush=True)
        if run.returncode:
            missed.append(f"a draw of real-memory on {shape}")
        return {name: Pods(*each) for name, each in json.loads(result.read() or "{}").items()}


def compare(shape, draws):
    """Show each placement's busiest pod, and the worse of its two ratios to the best seen.

    The machine's speed drifts between placements, and a refresh is the same work under each. So a
    pod's CPU is taken as its part of what all the pods used.
    """
    print(f"\n{shape}: the busiest pod in each draw")
    mib = {name: [max(each[name].mib) for each in draws] for name in draws[0]}
    cpu = {name: [max(each[name].cpu) / sum(each[name].cpu) for each in draws] for name in mib}
    least_mib, least_cpu = (min(map(min, each.values())) for each in (mib, cpu))
    means = {}
    for name in mib:
        pairs = zip(mib[name], cpu[name], strict=True)
        ratios = [max(its_mib / least_mib, its_cpu / least_cpu) for its_mib, its_cpu in pairs]
        means[name] = statistics.fmean(ratios)
        percents = _listed(100 * each for each in cpu[name])
        show(name, f"{_listed(mib[name])} MiB, {percents}% of the CPU, ratio {_listed(ratios, 2)}")
    near = means["Ballast"] <= (1 + MOST_ABOVE_BEST) * min(means.values())
    figures = ", ".join(f"{name} {ratio:.2f}" for name, ratio in means.items())
    show("The mean ratio", figures, f"within {MOST_ABOVE_BEST:.0%} of the lowest", near)


def main():
    if not os.environ.get("ARGOCD_BIN"):
        print("\nreal-memory is left out: ARGOCD_BIN does not name the argocd binary")
        return
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB
    with ThreadPoolExecutor(max(1, memory // MIB_FOR_A_DRAW)) as pool:
        runs = {shape: pool.map(_draw_apart, [shape] * DRAWS) for shape in SHAPES}
    for shape, results in runs.items():
        if draws := list(filter(None, results)):
            compare(shape, draws)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(draw(sys.argv[1])))
    sys.exit(bool(missed))
