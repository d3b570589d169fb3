"""The operator beside pods that answer on their metrics port, so that it balances memory too."""

import contextlib
import json
import subprocess
import time
from collections import Counter, defaultdict

from ballast.demo.argocd import pod_ip, server_of
from ballast.demo.processes import BALLAST, environment
from ballast.model.names import STATE_CONFIGMAP
from tests.benchmarks import meters, response
from tests.benchmarks.meters import show
from tests.support.memory import BASE, memory_page
from tests.support.metrics_pod import MetricsPod
from tests.support.scraping import page
from tests.support.waiting import eventually


def pages(size):
    """By shard. Each has a line for every Application, and the pods' memory is even."""
    homes, shards = size.layout()
    apps, clusters = Counter(homes), defaultdict(list)
    for name, shard in shards.items():
        clusters[shard].append(name)
    for shard, names in clusters.items():
        others = [name for name in names for _ in range(apps[name] - 1)]
        mib = BASE + 1500 + len(names) + len(others)
        yield shard, page({}, claimed=others) + memory_page(mib, names) + "".join(counters(names))


def counters(names):
    """The series of `ballast top`, with 30 kinds for each cluster. Each @ stands for the count."""
    for name in names:
        server = f'server="{server_of(name)}"'
        yield f'argocd_app_reconcile_count{{dest_{server},namespace="argocd"}} @\n'
        for kind in range(30):
            labels = f'group="group{kind}.example.org",kind="Kind{kind}",{server}'
            yield f"argocd_cluster_events_total{{{labels}}} @\n"
    yield "process_cpu_seconds_total @\n"


def ticking(text):
    """A page whose counters rise by one in ten seconds."""
    began = time.monotonic()
    return lambda: text.replace(b"@", b"%d" % (1000 + (time.monotonic() - began) / 10))


@contextlib.contextmanager
def answering(fleet):
    port = fleet.argocd.controller.metrics_port
    with contextlib.ExitStack() as pods:
        for shard, text in pages(fleet.size):
            pods.enter_context(
                MetricsPod(pod_ip(shard), port, ticking(text.encode()), poll_seconds=0.3)
            )
        yield


def until_measured(fleet, operator):
    def measured():
        time.sleep(2)
        return operator.metric("ballast_shard_memory_measured") == fleet.size.shards

    operator.wait_until(measured, "every pod's memory to be measured", 300)
    meters.until_quiet(operator)


def time_top(fleet):
    def from_the_report():
        began = time.monotonic()
        command = [*BALLAST, "top", "-o", "json"]
        done = subprocess.run(command, env=environment(fleet.kubeconfig), capture_output=True)
        return json.loads(done.stdout)["source"] == "Report" and time.monotonic() - began

    eventually(from_the_report, 300, 5)
    seconds = max(from_the_report() for _ in range(3))
    show("ballast top, the slowest of three", f"{seconds:.1f} s", "at most 5 s", seconds <= 5)


def measure(fleet, options):
    print(" With pods that answer on their metrics port")
    with answering(fleet):
        with fleet.operator() as operator:
            meters.until_synced(operator)
            until_measured(fleet, operator)
            # This comes first, because the operator is not idle until it has published its rates.
            time_top(fleet)
            response.watch_idle(fleet, operator, options)
            peak = meters.peak_mb(operator)
            show("Peak memory", f"{peak:.0f} MB", "at most 200 MB", peak <= 200)
        response.latency(fleet, options)
    # Later parts start from estimates again.
    fleet.argocd.delete("configmaps", STATE_CONFIGMAP)
    fleet.settle()
