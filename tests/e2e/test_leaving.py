"""Uninstalling moves nothing, and `ballast release` takes back only what Ballast wrote."""

import subprocess
from itertools import pairwise

import pytest

from ballast.demo.argocd import server_of
from ballast.demo.processes import BALLAST, environment
from ballast.model.names import NUDGED, REFRESH
from ballast.model.placement import Reason
from ballast.model.state import ClusterRecord, State, Target
from ballast.model.stored import STATE
from tests.support.leaks import leaks
from tests.support.waiting import eventually

OURS = [f"c{number}" for number in range(6)]


def pinned_fleet(argocd, start_operator):
    """Ballast moves each of OURS but c0 away from where round-robin would run it."""
    argocd.install(shards=3, env={"ARGOCD_CONTROLLER_SHARDING_ALGORITHM": "round-robin"})
    argocd.add_cluster("by-hand", apps=1, shard=2)
    argocd.add_clusters(dict.fromkeys(OURS, 1))
    # The local cluster has rank 0.
    ranked = sorted(argocd.secrets().values(), key=lambda secret: secret["metadata"]["uid"])
    natural = {secret["metadata"]["name"]: rank % 3 for rank, secret in enumerate(ranked, 1)}
    pins = {name: (natural[name] + (name != "c0")) % 3 for name in OURS}
    for name, shard in pins.items():
        argocd.edit_cluster(name, annotations={"ballast.dev/pin": str(shard)})
    argocd.set_policy(moves={"maxPerInterval": 10})
    operator = start_operator()
    eventually(lambda: argocd.shards() == pins | {"by-hand": 2})
    eventually(lambda: argocd.published() == argocd.shards())
    return operator, natural, pins


def test_release_shows_the_moves_then_makes_them_at_a_pace(argocd, proxy, start_operator, ballast):
    _, natural, pins = pinned_fleet(argocd, start_operator)
    before, versions = argocd.secrets(), argocd.versions()

    planned = ballast("release", "--dry-run", "-o", "json").json()
    assert {each["name"]: (each["from"], each["to"]) for each in planned["releases"]} == {
        name: (pins[name], natural[name]) for name in OURS
    }
    refused = ballast("release", code=1)
    assert "round-robin algorithm moves 5" in refused.out
    assert "would put these values back" in refused.err
    assert argocd.versions() == versions

    argocd.set_policy(mode="Observe")
    # While it runs, one Secret is edited under its feet, and another gets a shard by hand.
    by_hand = (pins["c5"] + 1) % 3

    def meddle(_):
        argocd.edit_cluster("c0", labels={"team": "a"})
        argocd.edit_cluster("c5", shard=by_hand)

    proxy.before(meddle, "PATCH", "/secrets/c0")
    done = ballast("release", "--max-moves", 2, "--interval", 1, kubeconfig=proxy.kubeconfig)
    assert "Left c5 alone" in done.err and "Released 5 clusters" in done.err
    assert not leaks(done)
    assert "the shard of by-hand stays" in done.err
    entries = ballast("history", "-o", "json").json()["entries"]
    assert [
        (e["cluster"], e["from"], e["to"]) for e in entries if e.get("reason") == "Release"
    ] == [(name, pins[name], natural[name]) for name in ("c1", "c2", "c3", "c4")]
    assert argocd.shards() == dict.fromkeys(OURS) | {"by-hand": 2, "c5": by_hand}
    for name, secret in argocd.secrets().items():
        assert secret["data"]["config"] == before[name]["data"]["config"]
    moves = [request.at for request in proxy.seen("PATCH", "/secrets/c[1-4]")]
    assert all(later - earlier >= 1 for earlier, later in pairwise(moves[::2])) and len(moves) == 4

    # Put in force again, it starts from where Argo CD runs them and restores nothing.
    for name in OURS:
        argocd.edit_cluster(name, annotations={"ballast.dev/pin": None})
    argocd.set_policy(mode="Apply", moves={"maxPerInterval": 0})
    eventually(lambda: argocd.shards() == natural | {"by-hand": 2, "c5": by_hand})


@pytest.mark.parametrize("lands", [False, True])
def test_a_release_that_is_killed_at_its_last_move_neither_loses_that_nor_repeats_it(
    argocd, proxy, start_operator, ballast, lands
):
    operator, _, _ = pinned_fleet(argocd, start_operator)
    assert operator.stop() == 0
    argocd.set_policy(moves={"nudge": False})

    def released():
        entries = ballast("history", "-o", "json").json()["entries"]
        return [(e["cluster"], e["kind"]) for e in entries if e.get("reason") == "Release"]

    proxy.fail(503, "PUT", "/configmaps/ballast-history", times=1, skip=1)
    rule = proxy.after(lambda _: run.kill(), "PATCH", "/secrets/c5")
    if not lands:
        rule.before, rule.status = rule.after, 503
    command = [*BALLAST, "release", "--max-moves", "10"]
    with subprocess.Popen(command, env=environment(proxy.kubeconfig)) as run:
        assert run.wait(60) < 0
    assert (argocd.shards()["c5"] is None) is lands
    assert released() == [*((name, "Moved") for name in OURS[1:5]), ("c5", "Releasing")]

    ballast("release")
    assert released() == [(name, "Moved") for name in OURS[1:]]
    # A later install would put back any value that the state still claims.
    state = STATE.decode(argocd.get("configmaps", STATE.configmap)["binaryData"])
    assert {each.shard for each in state.clusters.values()} == {None}


def test_release_goes_on_and_warns_once_if_it_may_not_write_the_history(
    argocd, proxy, start_operator, ballast
):
    operator, _, _ = pinned_fleet(argocd, start_operator)
    assert operator.stop() == 0
    argocd.set_policy(moves={"nudge": False})
    proxy.fail(403, "PUT", "/configmaps/ballast-history")
    done = ballast("release", kubeconfig=proxy.kubeconfig)
    assert done.err.count("the history will lack") == 1 and "Released 6 clusters" in done.err


def test_release_leaves_the_plan_that_observe_mode_has_stored(argocd, ballast):
    argocd.install(shards=3)
    argocd.add_cluster("c0", apps=1)
    planned = State({server_of("c0"): ClusterRecord(target=Target(1, Reason.OVERLOAD))})
    document = {"metadata": {"name": STATE.configmap}, **STATE.encode(planned)}
    stored = argocd.create("configmaps", document)
    ballast("release")
    assert argocd.get("configmaps", STATE.configmap) == stored


def test_uninstalling_moves_nothing_and_release_works_afterwards(argocd, start_operator, ballast):
    operator, _, _ = pinned_fleet(argocd, start_operator)
    versions = argocd.versions()
    argocd.delete("shardpolicies", "default")
    eventually(lambda: operator.get("/readyz").status == 503)
    assert operator.stop() == 0
    assert argocd.versions() == versions
    assert not argocd.items("shardpolicies")
    for ready in (False, True):
        for shard in range(3):
            argocd.controller.set_pod(shard, ready)
        assert ready or "a pod that is not ready" in ballast("release", code=1).err
    assert "ownerReferences" not in argocd.get("configmaps", "ballast-state")["metadata"]

    # With a pod missing, Argo CD's algorithm would leave some clusters with no owner.
    argocd.controller.edit(replicas=2)
    argocd.controller.roll()
    assert "a pod that does not exist" in ballast("release", code=1).err
    assert argocd.versions() == versions
    argocd.controller.scale(3)

    # The field manager alone tells Ballast's values from others.
    argocd.delete("configmaps", "ballast-state")
    ballast("release", "--interval", 0)
    assert argocd.shards() == dict.fromkeys(OURS) | {"by-hand": 2}
    assert not argocd.find("configmaps", "ballast-state")


def test_release_waits_for_a_sync_nudges_what_moves_and_gives_the_count_back(
    argocd, proxy, start_operator, ballast
):
    operator, _, _ = pinned_fleet(argocd, start_operator)
    assert operator.stop() == 0
    argocd.mark_reconciled(seconds_ago=5)
    argocd.patch_apps("c2", {"metadata": {"annotations": {REFRESH: "hard"}}})
    argocd.mark_syncing("c1")
    name = argocd.controller.name
    argocd.patch("statefulsets", name, {"spec": {"minReadySeconds": 1}}, fieldManager="ballast")
    proxy.before(lambda _: argocd.mark_syncing("c1", False), "PATCH", "/applications/c5")

    assert (
        "Gave up the shard count"
        in ballast("release", "--interval", 0, kubeconfig=proxy.kubeconfig).err
    )
    assert proxy.seen("PATCH", "/secrets/")[-1].path.partition("?")[0].endswith("/c1")
    marks = {n: argocd.apps(n)[0]["metadata"].get("annotations", {}) for n in OURS}
    asked = {name: each.get(REFRESH) for name, each in marks.items()}
    assert asked == dict.fromkeys(OURS, "normal") | {"c0": None, "c2": "hard"}
    assert NUDGED in marks["c2"]
    managers = argocd.controller.workload()["metadata"]["managedFields"]
    assert "ballast" not in {each["manager"] for each in managers}


def test_release_stops_for_a_pod_that_fails_meanwhile_and_waits_for_a_sync_after_a_long_pause(
    argocd, proxy, start_operator, ballast
):
    operator, natural, _ = pinned_fleet(argocd, start_operator)
    assert operator.stop() == 0
    argocd.set_policy(moves={"syncWaitSeconds": 3, "nudge": False})
    proxy.before(lambda _: argocd.mark_syncing("c2"), "PATCH", "/secrets/c1")
    proxy.before(lambda _: argocd.controller.set_pod(natural["c2"], False), "PATCH", "/secrets/c3")
    flags = "--max-moves", 1, "--interval", 3
    stopped = ballast("release", *flags, kubeconfig=proxy.kubeconfig, code=1)
    assert "a pod that is not ready" in stopped.err
    assert [name for name in OURS if argocd.shards()[name] is None] == ["c0", "c1", "c3"]
