"""Moves wait for every pod to know the new shard, and count once the new owner has worked."""

from ballast.decide.handover import NUDGE_DELAY_SECONDS
from ballast.model.names import REFRESH, REPLICAS_VARIABLE
from tests.support.invariants import Audit, lopsided
from tests.support.waiting import consistently, eventually


def test_a_new_shard_is_used_only_when_the_rollout_ends(plane, argocd, start_operator):
    controller = argocd.install(shards=3)
    names = [f"c{number:02}" for number in range(12)]
    argocd.add_clusters(dict.fromkeys(names, 1), {name: n % 3 for n, name in enumerate(names)})
    argocd.set_policy(adoptExisting=True, moves={"settleSeconds": 0})
    audit, versions = Audit(argocd, budget=5, interval=60), argocd.versions()
    operator = start_operator(wait="/readyz")
    assert not audit.settles(plane)

    def decisions():
        return operator.metric("ballast_loop_duration_seconds_count")

    controller.edit(replicas=4, env={REPLICAS_VARIABLE: "4"})
    before = decisions()
    for step in controller.rollout():
        if step == (0, "ready"):
            break
        eventually(lambda before=before: decisions() > before)
        consistently(lambda: argocd.versions() == versions, 0.2)
        if 3 in controller.believed().values():
            assert len(operator.get("/v1/shards").json()["shards"]) == 3
        before = decisions()

    assert len(audit.settles(plane, shards=4)) == 3
    assert argocd.loads() == {0: 3, 1: 3, 2: 3, 3: 3}


def refreshed(argocd):
    return [app for app in argocd.apps() if REFRESH in app["metadata"].get("annotations", {})]


def test_a_move_is_nudged_and_confirmed_and_a_stall_is_noticed(argocd, proxy, start_operator):
    lopsided(argocd, clusters=3, budget=1, interval=3600, copies=False, nudge=True)
    for name in argocd.shards():
        argocd.add_apps(name, 2)
    argocd.mark_reconciled(seconds_ago=30)
    lost = proxy.fail(503, "PATCH", "/applications/", times=1)
    operator = start_operator(kubeconfig=proxy.kubeconfig)

    eventually(lambda: argocd.status()["unconfirmedMoves"] == 1)
    (moved,) = (name for name, shard in argocd.shards().items() if shard)
    other = next(name for name in argocd.shards() if name != moved)
    eventually(lambda: refreshed(argocd) == argocd.apps(moved))
    assert lost.hits and refreshed(argocd)[0]["metadata"]["annotations"] == {REFRESH: "normal"}

    # Another cluster's reconciliation says nothing about this one.
    argocd.mark_reconciled(other)
    consistently(lambda: operator.metric("ballast_handovers_unconfirmed") == 1, 1, interval=0.5)
    assert operator.metric("ballast_handover_duration_seconds_count") == 0

    argocd.mark_reconciled(moved)
    eventually(lambda: argocd.status()["unconfirmedMoves"] == 0)
    assert operator.metric("ballast_handover_duration_seconds_count") == 1
    assert operator.metric("ballast_handover_duration_seconds_sum") >= NUDGE_DELAY_SECONDS
    assert len(proxy.seen("PATCH", "/applications/")) == 1 + 3

    # Nothing wakes the operator here but its own clock.
    timing = {"timeout.reconciliation": "1s", "timeout.reconciliation.jitter": "0s"}
    argocd.configure("argocd-cm", timing)
    eventually(lambda: "edited after the pods started" in str(argocd.status()["problems"]))
    assert argocd.status()["stalledClusters"] == 0
    for shard in argocd.controller.pods():
        argocd.controller.set_pod(shard, seconds_ago=-2)
    eventually(lambda: argocd.status()["stalledClusters"] == 3)
    assert operator.metric("ballast_clusters_stalled") == 3
    assert operator.metric("ballast_stalled_cluster_info", name=moved) == 1
    assert argocd.condition("Degraded")["reason"] == "Stalled"
    argocd.mark_reconciled(moved, seconds_ago=-600, count=1)
    eventually(lambda: argocd.status()["stalledClusters"] == 2)
    assert operator.metric("ballast_stalled_cluster_info", name=moved) is None
