"""A ceiling and admission beside the real Argo CD. The test plays the StatefulSet controller."""

import re
from collections import Counter

import pytest

from ballast.model.names import REPLICAS_VARIABLE
from tests.e2e import test_real_argocd
from tests.support.admission import MUTATING, install_admission, until_admitting
from tests.support.control_plane import ControlPlane
from tests.support.isolation import isolated
from tests.support.manual import applications_of_the_manual
from tests.support.waiting import eventually

pytestmark = test_real_argocd.pytestmark
real = test_real_argocd.real
CEILING = {REPLICAS_VARIABLE: "32"}


@pytest.fixture
def plane(tmp_path):
    with ControlPlane(tmp_path / "plane", MUTATING) as running:
        yield running


def caches_built(controllers):
    logs = "".join(each.log() for each in controllers)
    return Counter(re.findall(r'"Start syncing cluster".*?cluster=(\w+)', logs))


@isolated
def test_three_to_five_to_two_builds_one_cache_for_each_move(
    real, plane, argocd, start_operator, kubectl
):
    def follow_the_replicas():
        replicas = argocd.controller.workload()["spec"]["replicas"]
        if new := [shard for shard in range(replicas) if shard not in real.controllers]:
            real.start_controllers(new, **CEILING)
            every.extend(real.controllers[shard] for shard in new)
        for shard in [shard for shard in real.controllers if shard >= replicas]:
            real.controllers.pop(shard).kill()
            argocd.controller.delete_pod(shard)

    def runs_on(count):
        follow_the_replicas()
        shards, status = argocd.shards(), argocd.status()
        assert set(shards.values()) <= real.controllers.keys() or pytest.fail(f"orphans: {shards}")
        return (
            set(shards.values()) == real.controllers.keys() == set(range(count))
            and not (status["pendingMoves"] or status["unconfirmedMoves"])
            and real.owners() == test_real_argocd.as_owners(shards)
        )

    for number in range(15):
        real.add_cluster(f"c{number}", apps=2, shard=number % 3)
    real.start(3, **CEILING)
    every = list(real.controllers.values())
    moves = test_real_argocd.UNPACED | {"nudge": True}
    argocd.set_policy(
        adoptExisting=True,
        moves=moves,
        memory={"enabled": False},
        scaling={"mode": "Auto", "ceiling": 32, "shards": 3},
    )
    install_admission(plane, argocd)
    operator = start_operator("--identity", "only")
    until_admitting(argocd)
    assert caches_built(every) == dict.fromkeys(argocd.shards(), 1)

    kubectl("scale", "shardpolicy/default", "--replicas=5")
    eventually(lambda: runs_on(5), 180, 0.5)
    operator.stop()
    real.add_cluster("late", apps=2)
    eventually(lambda: real.owners()["late"] == {argocd.shards()["late"]}, 60)
    eventually(lambda: caches_built(every)["late"] == 1, 60)
    start_operator("--identity", "only")
    kubectl("scale", "shardpolicy/default", "--replicas=2")
    eventually(lambda: runs_on(2), 180, 0.5)

    moved = Counter(event["message"].split()[1] for event in argocd.events("Moved"))
    print(f"{moved.total()} moves, and {caches_built(every).total() - 16} caches after the first")
    assert caches_built(every) == moved + Counter(argocd.shards().keys())
    assert len(every) == 5 and all(each.running for each in every[:2])


@isolated
def test_an_argo_cd_that_manages_itself_keeps_the_ceiling_through_an_upgrade(real, argocd, kubectl):
    def sync(image):
        workload["spec"]["template"]["spec"]["containers"][0]["image"] = image
        real.commit({"self": [workload]})
        argocd.patch(
            "applications",
            "self-0",
            {"operation": {"sync": {"revision": "main", "syncOptions": options}}},
        )
        eventually(lambda: container()["image"] == image, 120, 1)

    def sync_status():
        return argocd.get("applications", "self-0")["status"]["sync"]["status"]

    def container():
        return argocd.controller.workload()["spec"]["template"]["spec"]["containers"][0]

    real.add_cluster("self", apps=1)
    real.start(1)
    live = argocd.controller.workload()
    workload = {key: live[key] for key in ("apiVersion", "kind", "spec")}
    workload["metadata"] = {"name": live["metadata"]["name"]}
    recipe = applications_of_the_manual()["argocd"]["spec"]
    spec = {"ignoreDifferences": recipe["ignoreDifferences"]}
    spec["syncPolicy"] = {"syncOptions": recipe["syncPolicy"]["syncOptions"]}
    options = spec["syncPolicy"]["syncOptions"]
    argocd.patch("applications", "self-0", {"spec": spec | {"source": {"path": "self"}}})
    sync("argocd:v3.5.2")
    eventually(lambda: "operation" not in argocd.get("applications", "self-0"), 60)

    argocd.controller.edit(replicas=4, env=CEILING, manager="ballast")
    # Argo CD keeps what its cache holds. A later change that shows proves that it has caught up.
    eventually(lambda: sync_status() == "Synced", 60)
    kubectl("set", "image", f"statefulset/{argocd.controller.name}", "*=argocd:drifted")
    eventually(lambda: sync_status() == "OutOfSync", 60)
    sync("argocd:v3.5.3")
    assert argocd.controller.workload()["spec"]["replicas"] == 4
    assert {"name": REPLICAS_VARIABLE, "value": "32"} in container()["env"]
