"""plan, snapshot, simulate and split against a real API server, most with no Ballast installed."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from ballast.demo.argocd import server_of
from tests.support.invariants import lopsided
from tests.support.leaks import leaks
from tests.support.waiting import eventually

# Random UIDs decide where these start. The sizes leave a gain worth moving for from every start.
APPS = {"a": 12, "b": 10, "c": 8, "d": 6, "e": 5, "f": 2, "g": 0}
KINDS = "secrets,applications,appprojects,statefulsets,pods,configmaps,shardpolicies"


@pytest.fixture
def fleet(argocd):
    argocd.install(shards=3, env={"ARGOCD_CONTROLLER_SHARDING_ALGORITHM": "round-robin"})
    argocd.add_clusters(APPS)
    return argocd


def test_plan_starts_from_where_argo_cd_runs_each_cluster_and_writes_nothing(fleet, ballast):
    versions, configmaps = fleet.versions(), fleet.items("configmaps")
    plan = ballast("plan", "--compare", "-o", "json").json()

    ranked = sorted(APPS, key=lambda name: fleet.get("secrets", name)["metadata"]["uid"])
    # The local cluster has no UID, so it holds rank 0 although it is not listed.
    running = {name: rank % 3 for rank, name in enumerate(ranked, 1)}
    assert {c["name"]: c["previousShard"] for c in plan["clusters"]} == running
    assert {c["name"]: c["apps"] for c in plan["clusters"]} == APPS
    assert plan["summary"]["balanced"]
    moved = {each["strategy"]: each["summary"]["movedClusters"] for each in plan["comparison"]}
    assert moved["argocd-round-robin"] == 0
    assert (fleet.versions(), fleet.items("configmaps")) == (versions, configmaps)


def test_live_a_snapshot_and_kubectls_output_give_one_plan(fleet, ballast, kubectl):
    fleet.add_cluster("pinned", apps=3, annotations={"ballast.dev/pin": "1"})
    fleet.add_cluster("heavy", apps=1, annotations={"ballast.dev/load": "9"})
    fleet.add_cluster("frozen", apps=2, shard=2, immutable=True)
    fleet.add_app("local", {"server": "https://kubernetes.default.svc", "namespace": "x"})
    fleet.set_policy(maxLoadPercent=120, shardSettings=[{"shard": 0, "weights": {"passing": 20}}])
    inputs = [ballast("snapshot").out, *(kubectl("get", KINDS, "-o", o) for o in ("yaml", "json"))]
    assert [leaks(text) for text in inputs] == [False, True, True]

    for what_if in ([], ["--shards", 4]):
        flags = ["--compare", "--signals", "-o", "json", *what_if]
        live = ballast("plan", *flags).json()
        for text in inputs:
            result = ballast("plan", "-", *flags, stdin=text)
            assert result.json() == live
            assert not leaks(result)
        planned = {cluster["name"]: cluster for cluster in live["clusters"]}
        assert (planned["pinned"]["shard"], planned["heavy"]["load"]) == (1, 9)
        assert (planned["frozen"]["shard"], planned["frozen"]["reason"]) == (2, "Immovable")
        assert (planned["in-cluster"]["shard"], planned["in-cluster"]["reason"]) == (0, "Immovable")
        assert [row["weight"] for row in live["shards"][:2]] == [20, 10]


def test_a_plan_that_starts_while_the_fleet_is_read_is_in_the_snapshot(
    argocd, proxy, start_operator, ballast
):
    lopsided(argocd, clusters=9, budget=2, interval=3600)
    held = proxy.hold("GET", "/secrets")
    with ThreadPoolExecutor() as pool:
        snapshot = pool.submit(ballast, "snapshot", kubeconfig=proxy.kubeconfig)
        eventually(lambda: proxy.seen("GET", "/secrets"))
        start_operator()
        eventually(lambda: argocd.status()["pendingMoves"] == 4)
        held.lift()
    clusters = yaml.safe_load(snapshot.result().out)["clusters"]
    assert sum("target" in cluster for cluster in clusters) == 4


def test_an_anonymized_snapshot_names_nothing_and_can_be_simulated(fleet, ballast):
    fleet.add_cluster("acme-payments", apps=2)
    result = ballast("snapshot", "--anonymize")
    assert "acme" not in result.out
    assert sorted(c["apps"] for c in yaml.safe_load(result.out)["clusters"]) == sorted(
        [*APPS.values(), 2]
    )
    for source in (["-"], ["--live"]):
        assert ballast("simulate", *source, stdin=result.out).out.startswith("8 clusters on 3")


def test_split_offers_secrets_that_the_api_server_accepts(fleet, ballast, kubectl):
    fleet.add_cluster("shared")
    for number in range(40):
        destination = {"server": server_of("shared"), "namespace": f"team-{number % 4}"}
        fleet.add_app(f"app-{number}", destination)
    assert "ballast split shared" in ballast("plan").out

    versions = fleet.versions()
    split = ballast("split", "shared", "--into", 2, "-o", "json").json()
    assert [alias["apps"] for alias in split["aliases"]] == [20, 20]
    assert split["split"]["busiestLoad"] < 40 <= split["unsplit"]["busiestLoad"]
    assert not leaks(split)
    kubectl("apply", "--dry-run=server", "-f", "-", stdin=yaml.safe_dump_all(split["secrets"]))
    assert fleet.versions() == versions


def test_an_unreachable_cluster_exits_1_without_a_traceback(ballast, dead_end_kubeconfig):
    result = ballast("plan", "--kubeconfig", dead_end_kubeconfig, code=1)
    assert result.err.startswith("error: ")
    assert "Traceback" not in result.err
