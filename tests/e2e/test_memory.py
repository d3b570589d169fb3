"""The real operator measures stand-in pods, keeps within their limit, and says what is missing."""

import json
from contextlib import ExitStack

from ballast.demo.argocd import pod_ip
from ballast.model.memory import MIB
from ballast.model.names import REPLICAS_VARIABLE
from tests.support.doctor import findings, mend
from tests.support.memory import BASE, memory_page
from tests.support.metrics_pod import MetricsPod
from tests.support.waiting import eventually
from tests.support.world import UNPACED

SIZES = {"large0": 450, "large1": 450, "small0": 20, "small1": 20}
KINDS = {"large0": 900, "large1": 900}


def test_a_failover_stays_within_the_measured_capacity(argocd, start_operator, ballast):
    controller = argocd.install(2)
    controller.limit_memory("1000Mi")
    homes = {name: int(name[-1]) for name in SIZES}
    argocd.add_clusters(dict.fromkeys(SIZES, 2), shard=homes)
    health = {"graceSeconds": 1, "probe": {"intervalSeconds": 1}}
    argocd.set_policy(adoptExisting=True, moves=UNPACED, health=health)
    with ExitStack() as pods:
        for shard in (0, 1):
            names = [name for name, home in homes.items() if home == shard]
            page = memory_page(BASE + 470, names, KINDS)
            pods.enter_context(MetricsPod(pod_ip(shard), controller.metrics_port, page))
        operator = start_operator()
        eventually(lambda: argocd.status()["memory"]["measured"])
        pod = argocd.status()["shardLoads"][0]["memory"]
        assert abs(pod["nowMiB"] - BASE - 470) < 5 and pod["capacityMiB"] == 800
        assert json.loads(argocd.shard_configmaps()[0]["data"]["memory.json"]) == pod
        assert operator.metric("ballast_shard_memory_bytes", shard=0) == pod["nowMiB"] * MIB
        assert ballast("plan", "-o", "json").json()["shards"][0]["memory"] == pod
        assert "may not survive" in " ".join(ballast("status").out.split())

        controller.set_pod(0, ready=False, seconds_ago=60)
        eventually(lambda: argocd.shards() == homes | {"small0": 1})
        eventually(lambda: operator.metric("ballast_problems", reason="NoRoom") == 1)
        assert operator.metric("ballast_memory_missing_bytes") > 200 * MIB

        argocd.controller.limit_memory(None)
        eventually(lambda: "limitMiB" not in argocd.status()["memory"])

        argocd.set_policy(memory={"enabled": False})
        eventually(lambda: argocd.status()["memory"]["priority"] == "LoadAlone")
        assert set(argocd.status()["memory"]) == {"priority", "measured", "lowerBound"}


def test_plan_estimates_and_says_why_where_the_pods_cannot_be_asked(argocd, ballast):
    argocd.install(2)
    argocd.add_clusters({"a": 10, "b": 10})
    result = ballast("plan", "-o", "json")
    assert not result.json()["memory"]["measured"]
    assert "their memory is not measured" in result.err
    assert "NetworkPolicy" in result.err and "mTLS" in result.err


def test_an_eviction_is_seen_though_the_pod_is_replaced_at_once(argocd, start_operator):
    controller = argocd.install(2)
    argocd.add_clusters({"a": 2, "b": 2}, shard={"a": 0, "b": 1})
    argocd.set_policy(adoptExisting=True)
    operator = start_operator()
    eventually(lambda: argocd.holds("Balanced"))
    controller.evict_pod(1)
    controller.start_pod(1)
    eventually(lambda: operator.metric("ballast_problems", reason="NodeMemory") == 1)
    assert argocd.shards() == {"a": 0, "b": 1}


def test_doctors_commands_raise_the_limit_and_replace_only_the_killed_pod(argocd, kubeconfig):
    controller = argocd.install(2)
    controller.limit_memory("300Mi")
    argocd.add_clusters({"a": 2, "b": 2}, shard={"a": 0, "b": 1})
    controller.set_pod(1, ready=False, crashed="OOMKilled")
    finding, well = findings(kubeconfig, code=1)["OutOfMemory"], controller.pods()[0]
    mend(finding, kubeconfig)
    (container,) = controller.workload()["spec"]["template"]["spec"]["containers"]
    variables = {each["name"]: each.get("value") for each in container["env"]}
    assert (container["resources"]["limits"]["memory"], variables["GOMEMLIMIT"]) == (
        "600Mi",
        "510MiB",
    )
    assert variables[REPLICAS_VARIABLE] == "2" and controller.pods() == {0: well}
    controller.start_pod(1)
    mend(finding, kubeconfig)
    assert controller.pods().keys() == {0, 1}
