"""A rebalance survives the operator's death at any point, and so does its pace."""

import random
import threading

import pytest

from tests.support.faults import STATE
from tests.support.invariants import lopsided
from tests.support.waiting import consistently, eventually

# The same identity takes its Lease back at once.
SAME_POD = ("--identity", "ballast-0")
FIRST_OF_TWO = r"/secrets/c\d+\?"
POINTS = {
    "before the state is saved": ("before", "PUT", STATE),
    "after the state is saved": ("after", "PUT", STATE),
    "between two Secrets of one server": ("after", "PATCH", FIRST_OF_TWO),
    "after the last Secret of a server": ("after", "PATCH", "/secrets/.*-copy"),
}


def disagreeing(argocd):
    shards = argocd.shards()
    return [name for name in shards if shards[name] != shards[name.removesuffix("-copy")]]


def kill_at(proxy, operator, point, skip):
    when, method, path = POINTS[point]
    dead = threading.Event()

    def kill(_):
        operator.kill()
        dead.set()
        raise ConnectionAbortedError

    getattr(proxy, when)(kill, method, path, skip=skip)
    assert dead.wait(90), f"it never got {point}"


@pytest.mark.parametrize("seed", [1, 2])
def test_sigkill_during_a_rebalance(plane, argocd, proxy, start_operator, seed):
    rng = random.Random(seed)
    audit = lopsided(argocd, clusters=21, budget=2, interval=1)
    for point in rng.sample(sorted(POINTS), len(POINTS)):
        operator = start_operator(*SAME_POD, kubeconfig=proxy.kubeconfig, wait=None)
        kill_at(proxy, operator, point, skip=rng.randrange(2))
        assert set(argocd.shards().values()) <= {0, 1, 2}
        if point.startswith("between"):
            assert disagreeing(argocd)

    start_operator(*SAME_POD)
    assert len(audit.settles(plane)) == 14

    # A value that Ballast wrote just before it died has not become somebody's pin.
    argocd.set_policy(adoptExisting=False)
    eventually(lambda: argocd.status()["handSetPins"] == 7)


def test_a_clean_stop_finishes_the_cluster_that_it_is_moving(plane, argocd, proxy, start_operator):
    audit = lopsided(argocd, clusters=6, budget=1, interval=3600)
    first = proxy.hold("PATCH", FIRST_OF_TWO)
    operator = start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: first.hits)
    stopping = threading.Thread(target=operator.stop)
    stopping.start()
    eventually(lambda: "Stopping" in operator.log())
    first.lift()
    stopping.join()
    assert len(audit.check(plane)) == 1


def test_the_budget_and_the_cooldown_survive_a_restart(plane, argocd, start_operator):
    audit = lopsided(argocd, clusters=9, budget=2, interval=3600, cooldownSeconds=3600)
    operator = start_operator(*SAME_POD)
    eventually(lambda: argocd.status()["pendingMoves"] == 4)
    operator.kill()

    versions = argocd.versions()
    operator = start_operator(*SAME_POD, wait="/readyz")
    eventually(lambda: operator.metric("ballast_moves_waiting", reason="Budget") == 4)
    consistently(lambda: argocd.versions() == versions, 1)
    assert len(audit.check(plane)) == 2

    moved = {name: shard for name, shard in argocd.shards().items() if shard}
    argocd.edit_cluster(min(moved), annotations={"ballast.dev/allowed-shards": "0"})
    argocd.set_policy(moves={"maxPerInterval": 100})
    eventually(lambda: operator.metric("ballast_moves_waiting", reason="Cooldown"))
    eventually(lambda: argocd.versions() != versions)
    assert moved.items() <= argocd.shards().items()
