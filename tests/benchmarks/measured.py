"""The operator beside pods that answer on their metrics port, so that it balances memory too."""

import contextlib
import time
from collections import Counter, defaultdict

from ballast.demo.argocd import pod_ip
from ballast.model.names import STATE_CONFIGMAP
from tests.benchmarks import meters, response
from tests.benchmarks.meters import show
from tests.support.memory import BASE, memory_page
from tests.support.metrics_pod import MetricsPod
from tests.support.scraping import page


def pages(size):
    """By shard. Each has a line for every Application, and the pods' memory is even."""
    homes, shards = size.layout()
    apps, clusters = Counter(homes), defaultdict(list)
    for name, shard in shards.items():
        clusters[shard].append(name)
    for shard, names in clusters.items():
        others = [name for name in names for _ in range(apps[name] - 1)]
        mib = BASE + 1500 + len(names) + len(others)
        yield shard, page({}, claimed=others) + memory_page(mib, names)


@contextlib.contextmanager
def answering(fleet):
    port = fleet.argocd.controller.metrics_port
    with contextlib.ExitStack() as pods:
        for shard, text in pages(fleet.size):
            pods.enter_context(MetricsPod(pod_ip(shard), port, text.encode(), poll_seconds=0.3))
        yield


def until_measured(fleet, operator):
    def measured():
        time.sleep(2)
        return operator.metric("ballast_shard_memory_measured") == fleet.size.shards

    operator.wait_until(measured, "every pod's memory to be measured", 300)
    meters.until_quiet(operator)


def measure(fleet, options):
    print(" With pods that answer on their metrics port")
    with answering(fleet):
        with fleet.operator() as operator:
            meters.until_synced(operator)
            until_measured(fleet, operator)
            response.watch_idle(fleet, operator, options)
            show("Peak memory", f"{meters.peak_mb(operator):.0f} MB")
        response.latency(fleet, options)
    # Later parts start from estimates again.
    fleet.argocd.delete("configmaps", STATE_CONFIGMAP)
    fleet.settle()
