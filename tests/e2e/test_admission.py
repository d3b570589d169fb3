"""The chart's MutatingAdmissionPolicy, in a real API server."""

import json
import shutil
from contextlib import closing

import pytest

from ballast.demo.argocd import server_of
from ballast.model.names import SECRET_TYPE_LABEL
from tests.generated.chart import ROOT
from tests.support.admission import MUTATING, install_admission, until_admitting, would_get
from tests.support.control_plane import ControlPlane
from tests.support.history import History
from tests.support.killer import Killer
from tests.support.manifests import encoded
from tests.support.waiting import consistently, eventually
from tests.support.world import UNPACED

# Their URLs have every length modulo 3, and end in every pair of low bits.
NAMES = ["a", "bb", "ccc", "d", "ee", "fff"]
SERVERS = {name: f"https://{name}.invalid:{port}" for port, name in enumerate(NAMES, 1)}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plane")
    with ControlPlane(folder, MUTATING) as running:
        yield running
    shutil.rmtree(folder / "etcd")


def listed(argocd):
    return sum(len(each["servers"]) for each in argocd.status()["admission"]["shards"])


@pytest.fixture
def operator(plane, argocd, start_operator):
    """It has balanced six clusters that all began on one of three shards."""
    argocd.install(3)
    for name, server in SERVERS.items():
        argocd.add_cluster(name, 2, shard=0, server=server)
    argocd.set_policy(moves=UNPACED, adoptExisting=True)
    install_admission(plane, argocd)
    running = start_operator("--identity", "only")
    eventually(lambda: argocd.within_bounds() and listed(argocd) == 6)
    until_admitting(argocd)
    return running


def bare(argocd, name):
    """The Secret as its manager knows it."""
    secret = argocd.get("secrets", name)
    data = {key: value for key, value in secret["data"].items() if key != "shard"}
    metadata = {"name": name, "labels": secret["metadata"]["labels"]}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}


def test_writers_that_replace_or_recreate_leave_every_shard_in_place(
    argocd, operator, kubectl, start_operator
):
    before = argocd.shards()
    argocd.set_policy(moves={"settleSeconds": 30})
    secrets = json.dumps(
        {"apiVersion": "v1", "kind": "List", "items": [bare(argocd, n) for n in NAMES]}
    )
    for running in (True, False):
        if not running:
            operator.kill()
        kubectl("replace", "-f-", stdin=secrets)
        assert argocd.shards() == before
        versions = argocd.versions()
        kubectl("replace", "-f-", stdin=secrets)
        assert argocd.versions() == versions
        kubectl("replace", "--force", "-f-", stdin=secrets)
        assert argocd.shards() == before
    for name, server in SERVERS.items():
        assert would_get(argocd, server=f"{server}/") == before[name]
    assert all(bare(argocd, n) == json.loads(secrets)["items"][at] for at, n in enumerate(NAMES))
    assert not argocd.events("Restored")

    # With Ballast down, a cluster is added and its manager rewrites it.
    typed = {"name": "late", "server": server_of("late"), "config": "{}"}
    metadata = {"name": "late", "labels": {SECRET_TYPE_LABEL: "cluster"}}
    late = json.dumps(
        {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": typed}
    )
    for verb in (["apply", "--server-side"], ["replace"], ["apply", "--server-side"]):
        kubectl(*verb, "-f-", stdin=late)
        assert argocd.shards()["late"] in range(3)
    roomy = {each["shard"] for each in argocd.status()["admission"]["shards"] if each["hasRoom"]}
    assert len(roomy) > 1
    assert {would_get(argocd, f"edge-{n}") for n in range(20)} == roomy
    argocd.set_policy(adoptExisting=False)
    argocd.delete("configmaps", "ballast-state")
    start_operator("--identity", "only")
    eventually(lambda: argocd.status()["clusters"] == 7)
    assert argocd.status()["handSetPins"] == 0


def test_a_persons_choice_wins(argocd, operator, kubectl):
    argocd.set_policy(adoptExisting=False, moves={"maxPerInterval": 0})
    pins = eventually(lambda: argocd.status()["observedGeneration"] == 2 and argocd.status())[
        "handSetPins"
    ]
    for name in ("kept", "withdrawn", "prod-eu"):
        argocd.add_cluster(name)
        argocd.edit_cluster(name, manager="person", shard=(argocd.shards()[name] + 1) % 3)
    argocd.add_cluster("given", shard=2)
    eventually(lambda: argocd.status()["handSetPins"] == pins + 4)
    before = argocd.shards()
    argocd.edit_cluster("kept", manager="secret-manager", shard=None)
    argocd.edit_cluster("withdrawn", manager="person", shard="")
    assert argocd.shards() == before and before["given"] == 2
    eventually(lambda: argocd.status()["handSetPins"] == pins + 3)

    operator.kill()
    command = (
        (ROOT / "docs/guides/secret-managers.md")
        .read_text()
        .split("```sh\nkubectl ")[1]
        .split("\n")[0]
    )
    kubectl(*command.replace("-n argocd ", "").replace("'", "").split())
    assert argocd.shards()["prod-eu"] is None


@pytest.mark.parametrize("part", ["data", "stringData"])
def test_an_empty_shard_in_a_manifest_is_no_pin(argocd, operator, kubectl, part):
    argocd.set_policy(adoptExisting=False)
    values = {"name": "blank", "server": server_of("blank"), "shard": ""}
    secret = {"apiVersion": "v1", "kind": "Secret"}
    secret["metadata"] = {"name": "blank", "labels": {SECRET_TYPE_LABEL: "cluster"}}
    secret[part] = encoded(values) if part == "data" else values
    for _ in range(2):
        kubectl("apply", "--server-side", "--force-conflicts", "-f-", stdin=json.dumps(secret))
        managers = argocd.get("secrets", "blank")["metadata"]["managedFields"]
        assert [each["manager"] for each in managers if "f:shard" in str(each)] == ["ballast"]
        assert argocd.shards()["blank"] in range(3)


def test_under_a_ceiling_no_update_leaves_a_cluster_without_a_shard(argocd, operator):
    argocd.add_cluster("leaving")
    operator.kill()
    argocd.edit_cluster("a", manager="ballast", shard=None)
    assert "shard" not in argocd.edit_cluster("a", config="{ }")["data"]
    argocd.patch("shardpolicies", "default/status", {"status": {"admission": {"ceiling": True}}})
    eventually(lambda: "shard" in argocd.edit_cluster("a", config="{}")["data"])
    opted_out = {"metadata": {"labels": {"ballast.dev/enabled": "false"}}, "data": {"shard": None}}
    assert "shard" in argocd.patch("secrets", "leaving", opted_out)["data"]


def test_it_leaves_alone_what_ballast_would(plane, argocd, new_argocd, operator):
    entries = [
        {"matchLabels": {"team": "other"}, "settings": {"enabled": "false"}},
        {"name": "ours", "settings": {"enabled": "true"}},
    ]
    argocd.set_policy(discovery={"clusters": entries})
    eventually(lambda: would_get(argocd, labels={"team": "other"}) is None)
    operator.kill()
    assert would_get(argocd, "ours", labels={"team": "other"}) is not None
    assert would_get(argocd, labels={"ballast.dev/enabled": "false"}) is None
    assert would_get(argocd, labels={SECRET_TYPE_LABEL: "repository"}) is None
    assert would_get(argocd, immutable=True) is None
    assert would_get(argocd, server="") is None

    argocd.set_policy(shardSettings=[{"shard": n, "drain": True} for n in (0, 1)])
    eventually(lambda: {would_get(argocd, server=each) for each in SERVERS.values()} == {2})
    argocd.set_policy(discovery={"optIn": True})
    eventually(lambda: would_get(argocd) is None)
    opted_in = {"ballast.dev/enabled": "true"}
    for name, stop in (("a", {"suspend": True}), ("bb", {"mode": "Observe"})):
        eventually(lambda: would_get(argocd, labels=opted_in) == 2)
        argocd.set_policy(**stop)
        eventually(lambda: would_get(argocd, labels=opted_in) is None)
        assert "shard" not in argocd.edit_cluster(name, shard=None)["data"]
        argocd.set_policy(suspend=False, mode="Apply")

    # A second release has no ShardPolicy yet, and does not read the first one's.
    second = new_argocd()
    install_admission(plane, second)
    consistently(
        lambda: would_get(second) is None and would_get(argocd, labels=opted_in) in (2, None)
    )
    assert plane.run("helm", "uninstall", "ballast", namespace=second.namespace).returncode == 0
    assert would_get(argocd, labels=opted_in) == 2


@pytest.mark.timeout(600)
def test_a_resize_under_a_ceiling_survives_a_kill_at_each_step(
    plane, argocd, kubelet, proxy, start_operator, kubectl
):
    def until(check):
        def passes():
            killer.revive()
            if "RollingOut 5" in killer.steps:
                kubelet.held.clear()
            argocd.mark_reconciled(seconds_ago=-5)
            return check()

        eventually(passes, 180, interval=0.5)

    def runs_on(count):
        return (
            argocd.controller.believed() == dict.fromkeys(range(count), 32)
            and set(argocd.shards().values()) == set(range(count))
            and argocd.condition("Resizing")["reason"] == "RightSize"
        )

    def uids():
        return [argocd.controller.pods()[shard]["metadata"]["uid"] for shard in (0, 1)]

    argocd.install(3, pods=False)
    argocd.add_clusters({f"c{n}": 1 for n in range(10)})
    argocd.set_policy(moves=UNPACED, scaling={"mode": "Auto", "ceiling": 32})
    kubectl("scale", "shardpolicy/default", "--replicas=3")
    install_admission(plane, argocd)
    eventually(lambda: argocd.controller.workload()["status"]["readyReplicas"] == 3, 90)
    kubelet.held.add(f"{argocd.controller.name}-4")
    with closing(History(plane, argocd)) as history:
        killer = Killer(
            proxy,
            lambda: start_operator("--identity", "only", kubeconfig=proxy.kubeconfig, wait=None),
        )
        until(lambda: runs_on(3))
        before = uids()
        for count in (5, 2):
            killer.operator.kill()
            argocd.add_cluster(f"late{count}", apps=1)
            kubectl("scale", "shardpolicy/default", f"--replicas={count}")
            until(lambda count=count: runs_on(count))
        assert history.verify(ceiling=32) == [3, 5, 2] and uids() == before
    steps = {f"{phase} {n}" for phase in ("Preparing", "Patching", "Done") for n in (3, 5, 2)}
    assert set(killer.steps) >= {*steps, "RollingOut 5", "statefulsets after Patching 2"}
    scale = argocd.get("shardpolicies", "default/scale")
    assert scale["status"]["replicas"] == 2
    assert len(argocd.items("pods", labelSelector=scale["status"]["selector"])) == 2
