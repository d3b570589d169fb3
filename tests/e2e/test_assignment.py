"""The whole path on a real API server: watch, plan, write, publish."""

import base64
import gzip
import json

import pytest

from ballast.demo.api import path_of
from ballast.demo.argocd import server_of
from ballast.model.names import LOCAL_SERVER, REPLICAS_VARIABLE, SKIP_RECONCILE
from tests.support.claims import owners
from tests.support.leaks import leaks
from tests.support.manifests import MARKER
from tests.support.proxy import WRITES
from tests.support.waiting import consistently, eventually
from tests.support.world import UNPACED

SIZES = {f"c{n}": apps for n, apps in enumerate([14, 12, 10, 9, 8, 7, 6, 6, 5, 4, 3, 3, 2, 1])}


def where_argo_cd_runs(argocd, shards):
    pods = dict.fromkeys(range(shards), shards)
    return {n: owners(pods, None, s["metadata"]["uid"])[0] for n, s in argocd.secrets().items()}


def at_rest(argocd):
    return argocd.within_bounds() and argocd.published() == argocd.shards()


def all_but_the_shard(secret):
    metadata = {k: v for k, v in secret["metadata"].items() if k != "managedFields"}
    data = {key: value for key, value in secret["data"].items() if key != "shard"}
    return secret | {"data": data, "metadata": metadata | {"resourceVersion": ""}}


def test_a_lopsided_fleet_is_balanced_and_nothing_else_is_touched(
    argocd, start_operator, proxy, kubectl
):
    argocd.install(shards=3)
    argocd.add_clusters(SIZES, shard=0)
    applied = {"kubectl.kubernetes.io/last-applied-configuration": MARKER}
    argocd.edit_cluster("c0", annotations=applied)
    argocd.add_cluster("broken", data={"config": f"{{{MARKER}"})
    argocd.create("secrets", {"metadata": {"name": "repo"}, "stringData": {"password": MARKER}})
    secrets, apps = argocd.secrets(), argocd.apps()
    argocd.set_policy(moves=UNPACED | {"nudge": False})
    operator = start_operator("--log-level", "debug", kubeconfig=proxy.kubeconfig)

    eventually(lambda: argocd.status()["handSetPins"] == len(SIZES))
    assert any("adoptExisting" in line for line in argocd.status()["problems"])
    assert not proxy.seen(WRITES, "/secrets")
    argocd.set_policy(adoptExisting=True)
    eventually(argocd.within_bounds)

    shards = {name: shard for name, shard in argocd.shards().items() if name != "broken"}
    moved = [name for name, shard in shards.items() if shard]
    assert max(argocd.loads().values()) <= 1.1 * sum(SIZES.values()) / 3
    assert argocd.published() == shards
    assert operator.get("/readyz").status == 200
    assert operator.metric("ballast_reassignments_total") == len(moved)
    assert operator.metric("ballast_reassigned_applications_total") == sum(map(SIZES.get, moved))
    assert operator.metric("ballast_shard_applications", shard=0) == argocd.loads()[0]
    eventually(lambda: len(argocd.events("Moved")) == len(moved))
    reasons = {each["message"].rpartition(": ")[2] for each in argocd.events("Moved")}
    assert reasons <= {"Overload", "Memory", "Fill"}
    row = kubectl("get", "shardpolicy").splitlines()[1].split()
    assert row[:8] == ["default", "Apply", "True", "False", "True", "3", "14", "90"]

    patches = [request.json() for request in proxy.seen(WRITES, "/secrets")]
    assert len(patches) == len(moved)
    for patch in patches:
        assert list(patch["data"]) == ["shard"] and list(patch["metadata"]) == ["resourceVersion"]
    for request in proxy.seen("GET|WATCH", "/secrets"):
        assert request.query["labelSelector"] == "argocd.argoproj.io/secret-type=cluster"
    after = argocd.secrets()
    assert all(all_but_the_shard(after[n]) == all_but_the_shard(secrets[n]) for n in secrets)
    assert argocd.apps() == apps
    assert not argocd.get("shardpolicies", "default")["metadata"].keys() & {
        "annotations",
        "finalizers",
    }
    outputs = [argocd.items(plural) for plural in ("events", "configmaps", "shardpolicies")]
    unzipped = [gunzipped(each) for each in outputs[1] if "binaryData" in each]
    assert len(unzipped) == 3
    assert not leaks([outputs, unzipped, operator.get("/metrics").data, operator.log()])


def gunzipped(configmap):
    return [gzip.decompress(base64.b64decode(text)) for text in configmap["binaryData"].values()]


def test_observe_then_install_then_restart_move_nothing(argocd, start_operator, proxy):
    argocd.install(shards=3)
    argocd.add_clusters({f"c{n}": 0 for n in range(30)})
    running = where_argo_cd_runs(argocd, 3)
    for shard in range(3):
        names = [name for name in running if running[name] == shard]
        argocd.add_apps(names[0], 31 - len(names))
    argocd.set_policy(mode="Observe")
    operator = start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: argocd.published() == running)
    assert not proxy.seen(WRITES, "/secrets")

    argocd.set_policy(mode="Apply")
    eventually(lambda: argocd.shards() == running and "waiting" in argocd.status())
    eventually(lambda: operator.metric("ballast_first_placements_total", kind="existing") == 30)
    eventually(lambda: not argocd.status()["waiting"])
    assert operator.metric("ballast_reassignments_total") == 0 and not argocd.events("Moved")

    assert operator.stop() == 0
    proxy.requests.clear()
    operator = start_operator(kubeconfig=proxy.kubeconfig, wait="/readyz")
    eventually(lambda: operator.metric("ballast_leader") == 1)
    consistently(lambda: all("/leases" in each.path for each in proxy.seen(WRITES)))


@pytest.mark.parametrize("shape", ["helm", "operator"])
def test_shards_and_their_configmaps_follow_the_workload(argocd, start_operator, shape):
    controller = argocd.install(shards=3, shape=shape)
    argocd.add_clusters({f"c{n}": 1 for n in range(12)})
    argocd.set_policy(moves=UNPACED)
    operator = start_operator()
    for shards in (4, 2):
        controller.scale(shards)
        eventually(lambda n=shards: argocd.status()["shards"] == n and at_rest(argocd))
        assert set(argocd.shard_configmaps()) == set(argocd.loads()) == set(range(shards))
    assert operator.metric("ballast_shard_clusters", shard=3) is None


def test_with_dynamic_distribution_new_shards_wait_for_a_restart(argocd, start_operator, proxy):
    controller = argocd.install(shards=2, shape="dynamic")
    argocd.add_clusters({f"c{n}": 1 for n in range(12)})
    argocd.set_policy(moves=UNPACED)
    start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: at_rest(argocd))
    controller.scale(3)
    eventually(lambda: argocd.condition("Degraded")["reason"] == "RestartNeeded")
    assert "kubectl rollout restart" in argocd.condition("Degraded")["message"]
    assert set(argocd.loads()) == {0, 1}
    controller.edit(restart=True)
    controller.roll()
    eventually(lambda: set(argocd.loads()) == {0, 1, 2})
    assert not proxy.seen(WRITES, "argocd-app-controller-shard-cm")


def test_load_follows_argo_cds_routing_as_it_changes(argocd, new_argocd, start_operator, proxy):
    argocd.set_policy(shards=2)
    argocd.add_cluster("a", apps=2)
    argocd.add_apps("a", 3, by_name=True)
    argocd.add_app("local", {"server": LOCAL_SERVER})
    argocd.add_app("skipped", {"name": "a"}, annotations={SKIP_RECONCILE: "true"})
    team = new_argocd(f"team-{argocd.namespace}")
    argocd.add_app("elsewhere", {"name": "a"}, team.namespace)
    start_operator(kubeconfig=proxy.kubeconfig)

    def counts():
        listed = [
            json.loads(c["data"]["clusters.json"]) for c in argocd.shard_configmaps().values()
        ]
        return {cluster["server"]: cluster["apps"] for shard in listed for cluster in shard}

    eventually(lambda: counts() == {server_of("a"): 5, LOCAL_SERVER: 1})
    assert not proxy.seen(path=f"^{path_of('applications')}")

    argocd.set_project(sourceNamespaces=["team-*"])
    argocd.configure("argocd-cmd-params-cm", {"application.namespaces": team.namespace})
    eventually(lambda: counts()[server_of("a")] == 6)

    argocd.edit_cluster("a", server=server_of("b"))
    eventually(lambda: counts() == {server_of("b"): 4, LOCAL_SERVER: 1})

    # Deleted while no watch is open, and the history is then too old to resume from.
    away = proxy.fail(503, "WATCH|GET", "/applications")
    proxy.cut_watches("/applications")
    eventually(lambda: away.hits)
    argocd.delete("applications", "local")
    expired = proxy.fail(410, "WATCH", "/applications", times=1)
    away.lift()
    eventually(lambda: counts() == {server_of("b"): 4})
    assert expired.hits


def test_rotating_credentials_causes_no_write(argocd, start_operator, proxy):
    argocd.install(shards=2)
    argocd.add_clusters({"a": 1, "b": 1})
    argocd.set_policy()
    start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: at_rest(argocd))
    for name in ("a", "b"):
        argocd.edit_cluster(name, config='{"bearerToken": "rotated"}', manager="crossplane")
    versions = argocd.versions()
    consistently(lambda: argocd.versions() == versions)

    # A rotation between Ballast's read and its write fails the precondition, and is kept.
    rotated = '{"bearerToken": "in between"}'
    proxy.before(lambda _: argocd.edit_cluster("c", config=rotated), "PATCH", "/secrets/c")
    argocd.add_cluster("c")
    eventually(lambda: argocd.shards()["c"] is not None)
    eventually(lambda: [each.status for each in proxy.seen("PATCH", "/secrets/c")] == [409, 200])


def test_it_is_not_ready_and_writes_no_secret_until_it_can_plan(argocd, start_operator):
    argocd.add_cluster("a", apps=1, shard=-1)
    versions = argocd.versions()
    operator = start_operator()

    def not_ready(remedy):
        eventually(lambda: remedy in operator.get("/readyz").data.decode())
        eventually(lambda: remedy in operator.log())
        assert operator.get("/readyz").status == operator.get("/v1/shards").status == 503
        assert operator.get("/healthz").status == 200 and argocd.versions() == versions

    not_ready("has no ShardPolicy")
    argocd.set_policy()
    not_ready("set spec.shards")
    controller = argocd.install(shards=3, env={REPLICAS_VARIABLE: "1"})
    not_ready(f"Set {REPLICAS_VARIABLE}=3")
    eventually(lambda: argocd.condition("Ready")["reason"] == "ShardingNotInEffect")
    assert not argocd.holds("Ready") and not argocd.shard_configmaps()

    controller.scale(3)
    eventually(lambda: argocd.holds("Ready") and argocd.shards()["a"] in range(3))
