"""Approval, windows and the history on a real API server, with the operator killed at each step."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

from ballast.demo.api import path_of
from tests.support.control_plane import ControlPlane
from tests.support.faults import STATE
from tests.support.invariants import lopsided
from tests.support.waiting import consistently, eventually

HISTORY = "/configmaps/ballast-history"
STEPS = [
    (when, method, path)
    for method, path in (("PUT", STATE), ("PATCH", "/secrets/"), ("PUT", HISTORY))
    for when in ("before", "after")
]


def window_in(hours):
    start = datetime.now(UTC) + timedelta(hours=hours)
    return [{"schedule": f"0 {start.hour} * * *", "duration": "3h"}]


def pending(ballast):
    clusters = ballast("status", "-o", "json").json()["clusters"]
    return {each["name"]: each["target"] for each in clusters if each["reason"]}


def moves(ballast, *args):
    entries = ballast("history", *args, "-o", "json").json()["entries"]
    return [each for each in entries if each["kind"] == "Moved"]


def test_an_approved_plan_is_made_as_shown_and_written_down_once_whenever_the_operator_dies(
    plane, argocd, proxy, start_operator, ballast
):
    audit = lopsided(argocd, clusters=15, budget=1, interval=1, copies=False)
    argocd.set_policy(rebalance={"approval": "Manual", "windows": window_in(6)})

    def start(**options):
        return start_operator("--identity", "ballast-0", kubeconfig=proxy.kubeconfig, **options)

    operator, versions = start(), argocd.versions()
    plan = eventually(lambda: argocd.status()["plan"]["id"])
    shown = pending(ballast)
    assert len(shown) == 10 and ballast("status").out.startswith(f"NEEDS APPROVAL: plan {plan}")
    assert plan in ballast("approve", "a0000000", code=1).err
    assert "next window opens" in ballast("approve", plan).err
    operator.kill()
    operator = start()
    eventually(lambda: argocd.condition("Balanced")["reason"] == "AwaitingWindow")
    consistently(lambda: argocd.versions() == versions, 1)
    assert argocd.status()["plan"]["id"] == plan and argocd.status()["window"]["opensAt"]
    operator.kill()

    argocd.set_policy(rebalance={"windows": window_in(-1)})
    for when, method, path in STEPS:
        dead, running = threading.Event(), []

        def kill(_, dead=dead, running=running):
            eventually(lambda: running)[0].kill()
            dead.set()
            raise ConnectionAbortedError

        getattr(proxy, when)(kill, method, path)
        running.append(start(wait=None))
        assert dead.wait(90), f"it never got {when} {method} {path}"
    operator = start()
    assert len(audit.settles(plane)) == 10
    assert shown.items() <= argocd.shards().items()

    argocd.mark_reconciled(seconds_ago=-5)
    eventually(lambda: argocd.holds("Balanced") and "plan" not in argocd.status())
    operator.stop()
    assert "ownerReferences" not in argocd.get("configmaps", "ballast-history")["metadata"]
    argocd.delete("shardpolicies", "default")
    argocd.delete("configmaps", "ballast-state")
    made = moves(ballast)
    assert sorted((each["cluster"], each["to"]) for each in made) == sorted(shown.items())
    assert all(each["plan"] == plan and each["unwatchedSeconds"] >= 0 for each in made)
    assert moves(ballast, made[0]["cluster"], "--since", "24h") == made[:1]


def test_a_move_that_was_saved_and_not_yet_copied_is_in_the_history(
    argocd, proxy, start_operator, ballast
):
    lopsided(argocd, clusters=3, budget=5, interval=1, copies=False)
    proxy.fail(500, "POST", "/configmaps", skip=1)
    operator = start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: len(moves(ballast)) == 2)
    operator.kill()
    assert not argocd.find("configmaps", "ballast-history")


def test_a_history_of_a_later_release_is_left_alone_and_stops_no_move(
    argocd, start_operator, ballast
):
    lopsided(argocd, clusters=3, budget=5, interval=1, copies=False)
    argocd.configure("ballast-history", {"version": "2"})
    start_operator()
    eventually(argocd.within_bounds)
    assert argocd.get("configmaps", "ballast-history")["data"] == {"version": "2"}
    assert "a later one" in ballast("history", code=1).err and argocd.holds("Degraded")


def test_a_manifest_can_approve_a_plan_after_the_command_has(
    argocd, start_operator, ballast, kubectl
):
    def commit(rebalance):
        head = "apiVersion: ballast.dev/v1alpha1\nkind: ShardPolicy\nmetadata: {name: default}\n"
        kubectl(
            "apply", "--server-side", "-f", "-", stdin=f"{head}spec: {{rebalance: {rebalance}}}"
        )

    lopsided(argocd, clusters=3, budget=0, interval=1, copies=False)
    start_operator()
    eventually(lambda: argocd.holds("Ready"))
    assert "not Manual" in ballast("approve", "a0000000", code=1).err
    argocd.set_policy(rebalance={"approval": "Manual"})
    first = eventually(lambda: argocd.status()["plan"]["id"])
    ballast("approve", first)
    argocd.set_policy(maxLoadPercent=120, moves={"maxPerInterval": 5})
    second = eventually(lambda: argocd.status()["plan"]["id"])
    assert second != first and set(argocd.shards().values()) == {0}
    commit(f"{{approval: Manual, approved: {second}}}")
    eventually(argocd.within_bounds)


class TestOnItsOwnApiServer:
    @pytest.fixture
    def plane(self, tmp_path):
        with ControlPlane(tmp_path / "plane") as running:
            yield running

    def test_an_older_crd_that_hides_the_gates_lets_no_plan_run(
        self, plane, argocd, start_operator
    ):
        lopsided(argocd, clusters=6, budget=5, interval=1, copies=False)
        argocd.set_policy(rebalance={"approval": "Manual"})
        operator, versions = start_operator(), argocd.versions()
        eventually(lambda: argocd.status()["plan"]["id"])
        crd = path_of("customresourcedefinitions", "shardpolicies.ballast.dev")
        (version,) = plane.api.get(crd)["spec"]["versions"]
        del version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["rebalance"]
        plane.api.patch(crd, {"spec": {"versions": [version]}})
        eventually(lambda: "rebalance" not in argocd.get("shardpolicies", "default")["spec"])
        argocd.set_policy(maxLoadPercent=111)
        eventually(lambda: operator.metric("ballast_moves_waiting", reason="NoData") == 4)
        consistently(lambda: argocd.versions() == versions, 2)
