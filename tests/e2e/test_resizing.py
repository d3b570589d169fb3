"""Auto against the real StatefulSet controller, with every change checked for its owners."""

from contextlib import closing

import pytest

from ballast.model.names import REPLICAS_VARIABLE
from tests.support.history import History
from tests.support.killer import Killer
from tests.support.proxy import WRITES
from tests.support.resizing import AT_ONCE
from tests.support.waiting import consistently, eventually
from tests.support.world import UNPACED

NAMES = [f"c{n}" for n in range(10)]


def install(argocd, shape="plain", **scaling):
    """Two shards and ten clusters with no shard. With n Applications each, they need n shards."""
    argocd.install(2, shape, pods=False)
    argocd.add_clusters(dict.fromkeys(NAMES, 2))
    scaling = {"mode": "Auto", "minShards": 1, "targetLoadPerShard": 10, **scaling}
    argocd.set_policy(moves=UNPACED, scaling=scaling)
    eventually(lambda: argocd.controller.workload()["status"]["readyReplicas"] == 2, 90)


def resizing(argocd):
    return argocd.condition("Resizing")


def runs_on(argocd, count):
    return (
        argocd.controller.believed() == dict.fromkeys(range(count), count)
        and set(argocd.shards().values()) == set(range(count))
        and resizing(argocd)["reason"] == "RightSize"
        and argocd.condition("Balanced")["reason"] != "MovesPending"
    )


@pytest.mark.timeout(600)
@pytest.mark.parametrize("killed", [False, True])
def test_two_to_five_to_three(plane, argocd, kubelet, proxy, start_operator, killed):
    def start():
        return start_operator("--identity", "only", kubeconfig=proxy.kubeconfig, wait=None)

    def until(check):
        eventually(lambda: (killer and killer.revive()) or check(), 180, interval=0.2)

    install(argocd, upStabilizationSeconds=3600, downStabilizationSeconds=3600)
    with closing(History(plane, argocd)) as history:
        killer = Killer(proxy, start) if killed else None
        if not killed:
            start()
        for name in NAMES:
            argocd.add_apps(name, 3)
        until(lambda: "Resizes to 5" in resizing(argocd)["message"])
        kubelet.held.add(f"{argocd.controller.name}-3")
        argocd.set_policy(scaling={"upStabilizationSeconds": 1})

        # In the middle of the rollout a cluster arrives, and the load shifts.
        until(lambda: 3 in argocd.controller.pods())
        argocd.delete_apps("c0", 4)
        argocd.add_cluster("late", apps=2, shard=1)
        until(lambda: resizing(argocd)["reason"] == "RollingOut")
        assert set(argocd.shards().values()) == {0, 1}
        kubelet.held.clear()
        until(lambda: runs_on(argocd, 5))

        for name in NAMES[1:]:
            argocd.delete_apps(name, 2)
        until(lambda: "Resizes to 3" in resizing(argocd)["message"])
        argocd.set_policy(scaling={"downStabilizationSeconds": 1})
        until(lambda: "must be confirmed" in resizing(argocd)["message"])
        assert argocd.controller.workload()["spec"]["replicas"] == 5
        kubelet.held.add(f"{argocd.controller.name}-1")
        argocd.mark_reconciled(seconds_ago=-5)
        until(lambda: resizing(argocd)["reason"] == "RollingOut")
        kubelet.held.clear()
        until(lambda: runs_on(argocd, 3))
        assert history.verify() == [2, 5, 3]

    assert argocd.status()["recommendedShards"] == 3
    assert [r.status for r in proxy.seen("PATCH", "/statefulsets/")].count(200) == 2
    if killer:
        phases = ("Preparing", "Patching", "RollingOut", "Done")
        assert set(killer.steps) >= {
            *(f"{phase} {count}" for phase in phases for count in (5, 3)),
            *(f"statefulsets after Patching {count}" for count in (5, 3)),
            *(f"secrets after {stage}" for stage in ("start", "Done 5", "Preparing 3")),
        }
    else:
        eventually(lambda: len(argocd.events("Resized")) == 2)


def test_a_refusal_a_stuck_rollout_and_a_revert(argocd, kubelet, proxy, start_operator):
    install(argocd, "helm", minShards=3, maxShards=3)
    before = argocd.controller.workload()["spec"]["template"]
    refusing = proxy.fail(403, "PATCH", "/statefulsets/")
    operator = start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: resizing(argocd)["reason"] == "Refused")
    assert operator.metric("ballast_recommended_shards") == 3

    argocd.set_policy(moves={"rolloutWaitSeconds": 1})
    kubelet.held.add(f"{argocd.controller.name}-2")
    refusing.lift()
    eventually(lambda: resizing(argocd)["reason"] == "RolloutStuck", 90)
    assert argocd.holds("Degraded") and set(argocd.shards().values()) == {0, 1}
    kubelet.held.clear()
    eventually(lambda: runs_on(argocd, 3), 90)
    # Nothing else in the template was touched.
    for variable in before["spec"]["containers"][0]["env"]:
        if variable["name"] == REPLICAS_VARIABLE:
            variable["value"] = "3"
    assert argocd.controller.workload()["spec"]["template"] == before

    argocd.controller.edit(replicas=2, env={REPLICAS_VARIABLE: "2"}, manager="helm")
    eventually(lambda: resizing(argocd)["reason"] == "Reverted")
    assert "ignoreDifferences" in resizing(argocd)["message"]
    eventually(lambda: argocd.controller.believed() == {0: 2, 1: 2}, 90)
    eventually(lambda: set(argocd.shards().values()) == {0, 1})
    consistently(lambda: argocd.controller.workload()["spec"]["replicas"] == 2)


def test_under_argocd_operator_only_the_resource_is_patched(argocd, proxy, start_operator):
    def shard_by(**sharding):
        argocd.patch("argocds", "example", {"spec": {"controller": {"sharding": sharding}}})

    def sharding():
        return argocd.get("argocds", "example")["spec"]["controller"]["sharding"]

    argocd.install(2, "operator")
    shard_by(dynamicScalingEnabled=True)
    argocd.add_clusters(dict.fromkeys(NAMES, 4))
    argocd.set_policy(
        moves=UNPACED, scaling={"mode": "Auto", "minShards": 1, "targetLoadPerShard": 10, **AT_ONCE}
    )
    start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: "dynamicScalingEnabled" in resizing(argocd)["message"])

    shard_by(dynamicScalingEnabled=None)
    eventually(lambda: resizing(argocd)["reason"] == "RollingOut")
    assert sharding() == {"enabled": True, "replicas": 4}
    assert set(argocd.shards().values()) == {0, 1}
    argocd.controller.scale(4)  # argocd-operator's part.
    eventually(lambda: runs_on(argocd, 4))

    shard_by(replicas=2)
    argocd.controller.scale(2)
    eventually(lambda: resizing(argocd)["reason"] == "Reverted")
    assert "spec.controller.sharding" in resizing(argocd)["message"]
    assert sharding()["replicas"] == 2 and not proxy.seen(WRITES, "/statefulsets")


def test_a_variable_from_a_configmap_blocks_and_a_missing_one_is_added(argocd, start_operator):
    argocd.install(1)
    argocd.configure("counts", {"shards": "1"})
    source = {"configMapKeyRef": {"name": "counts", "key": "shards"}}
    argocd.controller.edit(env={REPLICAS_VARIABLE: source})
    argocd.controller.roll()
    argocd.add_clusters(dict.fromkeys(NAMES, 1))
    argocd.set_policy(moves=UNPACED, scaling={"mode": "Auto", "minShards": 2, "maxShards": 2})
    start_operator()
    eventually(lambda: "valueFrom" in resizing(argocd)["message"])
    assert argocd.status()["recommendedShards"] == 2

    argocd.controller.edit(env={REPLICAS_VARIABLE: None})
    argocd.controller.roll()
    eventually(lambda: argocd.controller.workload()["spec"]["replicas"] == 2)
    argocd.controller.roll()
    eventually(lambda: runs_on(argocd, 2))


def test_refused_pins_call_a_resize_off_once_and_not_in_a_loop(argocd, proxy, start_operator):
    argocd.install(2)
    argocd.add_clusters({"a": 1, "b": 1})
    argocd.set_policy(scaling={"mode": "Auto", "minShards": 5, "maxShards": 5})
    refusing = proxy.fail(403, "PATCH", "/secrets/")
    operator = start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: len(refusing.hits) >= 6)
    assert operator.log().count("called off") <= 1 and not proxy.seen(WRITES, "/statefulsets")


def test_an_argocd_resource_that_can_no_longer_be_read_is_forgotten(argocd, proxy, start_operator):
    argocd.install(2, "operator")
    argocd.set_policy(scaling={"mode": "Auto", "minShards": 2, "maxShards": 2})
    start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: resizing(argocd)["reason"] == "RightSize")
    argocd.set_policy(scaling={"mode": "Recommend"})
    eventually(argocd.status)
    proxy.fail(403, "GET|WATCH", "argocds")
    argocd.set_policy(scaling={"mode": "Auto", "minShards": 4, "maxShards": 4})
    eventually(lambda: "cannot be read" in resizing(argocd)["message"])
