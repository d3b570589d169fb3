"""A settled fleet costs no plan and no write, and a change costs only what it must."""

import math
import time

import pytest

from ballast.demo.api import in_parallel
from ballast.operator.wakeup import UNHURRIED_SECONDS
from tests.support.proxy import WRITES
from tests.support.waiting import consistently, eventually

APPS = {"a": 20, "b": 20, "c": 20}
SHARDS = {"a": 0, "b": 1, "c": 2}


def plans(operator):
    return operator.metric("ballast_loop_duration_seconds_count")


def written(proxy):
    """The objects written so far, the Lease aside."""
    paths = [request.path for request in proxy.seen(WRITES) if "/leases" not in request.path]
    return [path.rpartition("/")[2] for path in paths]


def until_at_rest(operator, proxy):
    def at_rest():
        before = plans(operator), written(proxy)
        consistently(lambda: (plans(operator), written(proxy)) == before, UNHURRIED_SECONDS + 0.5)

    eventually(at_rest)
    proxy.requests.clear()
    return plans(operator)


def until_counted(operator, apps):
    eventually(lambda: operator.metric("ballast_shard_applications") == apps)


@pytest.fixture
def operator(argocd, proxy, start_operator):
    argocd.install(shards=3)
    argocd.add_clusters(APPS, shard=SHARDS)
    argocd.set_policy(adoptExisting=True)
    running = start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: argocd.holds("Balanced"))
    return running


def test_status_changes_cause_nothing_and_a_change_writes_only_its_configmaps(
    argocd, proxy, operator
):
    before = until_at_rest(operator, proxy)
    argocd.mark_reconciled(seconds_ago=30)
    argocd.mark_syncing("a")
    argocd.mark_syncing("a", syncing=False)
    status = {
        "health": {"status": "Degraded"},
        "conditions": [{"type": "ComparisonError"}],
        "resources": [{"kind": "Service", "name": "web"}],
    }
    argocd.patch_apps("b", {"status": status})
    consistently(lambda: (plans(operator), written(proxy)) == (before, []), UNHURRIED_SECONDS + 1)

    # The silence was not that of a dead watch.
    argocd.add_apps("a", 1)
    until_counted(operator, 61)
    until_at_rest(operator, proxy)

    # The total stays the same, and with it the bound that every shard's summary shows.
    (moved, *_) = argocd.apps("a")
    to_b = {"spec": {"destination": argocd.apps("b")[0]["spec"]["destination"]}}
    argocd.patch("applications", moved["metadata"]["name"], to_b)
    eventually(lambda: "ballast-report" in written(proxy))
    assert [name for name in written(proxy) if name.startswith("ballast-shard")] == [
        "ballast-shard-0",
        "ballast-shard-1",
    ]


def test_a_burst_of_applications_causes_few_plans(argocd, proxy, operator):
    before, started = until_at_rest(operator, proxy), time.monotonic()
    in_parallel(lambda cluster: argocd.add_apps(cluster, 100), APPS)
    until_counted(operator, 360)
    # However slowly this machine creates them, plans are at least that far apart.
    most = math.ceil((time.monotonic() - started) / UNHURRIED_SECONDS)
    assert 1 <= plans(operator) - before <= most
