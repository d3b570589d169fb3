"""What is said to be fine is so, and a report that is not current says that it is not."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ballast.demo.argocd import ago
from ballast.kube.lease import REPORT_AS_OF, REPORT_BEHIND, REPORT_STATE
from tests.support.admission import undoing
from tests.support.faults import PATCH_SECRETS, RIGHTS, leads
from tests.support.invariants import lopsided
from tests.support.proxy import WRITES
from tests.support.rbac import rule, token_with
from tests.support.waiting import eventually

SHORT_LEASE = ("--lease-seconds", 5)


def notes(argocd):
    return argocd.get("leases", "ballast")["metadata"]["annotations"]


def is_current(argocd):
    return bool(argocd.find("leases", "ballast")) and not notes(argocd)[REPORT_BEHIND]


@pytest.fixture
def fleet(argocd):
    argocd.install(shards=2)
    argocd.add_clusters({"a": 1, "b": 1}, shard={"a": 0, "b": 1})
    argocd.set_policy()
    return argocd


def test_an_immutable_shard_configmap_is_named_and_the_rest_is_written(
    fleet, start_operator, ballast
):
    start_operator()
    eventually(lambda: fleet.holds("Ready"))
    fleet.patch("configmaps", "ballast-shard-0", {"immutable": True})
    fleet.add_cluster("c", shard=0)
    fleet.add_cluster("d", shard=1)
    eventually(lambda: fleet.condition("Degraded")["reason"] == "PublishRefused")
    for words in ("ConfigMap ballast-shard-0", "out of date", "without immutable"):
        assert words in fleet.condition("Degraded")["message"]
    eventually(lambda: fleet.published() == {"a": 0, "b": 1, "d": 1})
    report = ballast("status", "-o", "json").json()
    assert not report["stale"] and len(report["clusters"]) == 4

    fleet.delete("configmaps", "ballast-shard-0")
    eventually(lambda: fleet.published() == fleet.shards() and not fleet.holds("Degraded"))


def test_a_quota_that_refuses_one_shard_configmap_does_not_freeze_the_report(
    fleet, start_operator, ballast
):
    start_operator()
    eventually(lambda: fleet.holds("Ready"))
    quotas = f"/api/v1/namespaces/{fleet.namespace}/resourcequotas"
    full = {"configmaps": str(len(fleet.items("configmaps")))}
    fleet.api.create(quotas, {"metadata": {"name": "full"}, "spec": {"hard": full}})
    fleet.api.patch(f"{quotas}/full/status", {"status": {"hard": full, "used": full}})
    fleet.controller.scale(3)
    fleet.controller.roll()
    eventually(lambda: "Raise the ResourceQuota" in fleet.condition("Degraded")["message"])
    # The quota refuses the first history too, which can be reported sooner.
    eventually(lambda: "ballast-shard-2" in fleet.condition("Degraded")["message"])
    assert len(ballast("status", "-o", "json").json()["shards"]) == 3


def test_drain_does_not_trust_a_report_that_can_no_longer_be_written(
    fleet, start_operator, ballast
):
    fleet.delete_cluster("b")
    fleet.set_policy(discovery={"allowOverrides": True})
    start_operator(*SHORT_LEASE)
    eventually(lambda: fleet.holds("Ready"))
    assert "safe to remove" in ballast("drain", 1, "--wait").out
    fleet.patch("configmaps", "ballast-report", {"immutable": True})
    ballast("drain", 1, "--undo")
    fleet.add_cluster("back", shard=1)
    eventually(lambda: fleet.condition("Degraded")["reason"] == "PublishRefused")

    said = ballast("status").out
    assert said.startswith("STALE: the report is as of 20") and "without immutable" in said
    assert "without immutable" in ballast("override", "a", "load=2").err
    drain = ballast("drain", 1, "--wait", "--timeout", 3, code=1)
    assert "safe to remove" not in drain.out and "ballast-report" in drain.err
    fleet.delete("configmaps", "ballast-report")
    eventually(lambda: is_current(fleet))
    assert "back (HandSet)" in ballast("drain", 1, "--wait", code=1).err


def test_drain_waits_for_a_report_that_has_seen_it(fleet, proxy, start_operator, ballast):
    fleet.delete_cluster("b")
    operator = start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: fleet.holds("Ready"))
    assert "safe to remove" in ballast("drain", 1, "--wait").out

    # The Lease is renewed and names no trouble, but the report is the earlier drain's.
    held = proxy.hold("PUT", "/configmaps/ballast-(report|shard)", times=None)
    ballast("drain", 1, "--undo")
    fleet.add_cluster("back", shard=1)
    eventually(lambda: held.hits)
    assert "safe" not in ballast("drain", 1, "--wait", "--timeout", 4, code=1).out
    held.lift()

    # Nor does a leader that has just died vouch for anything.
    fleet.delete_cluster("back")
    assert "safe to remove" in ballast("drain", 1, "--wait").out
    operator.kill()
    assert "safe" not in ballast("drain", 1, "--wait", "--timeout", 2, code=1).out


def test_a_quiet_fleets_report_stays_current_with_no_write_but_the_leases(
    fleet, proxy, start_operator
):
    operator = start_operator(*SHORT_LEASE, kubeconfig=proxy.kubeconfig)
    eventually(lambda: fleet.holds("Balanced") and is_current(fleet))

    def ages_without_writes():
        proxy.requests.clear()
        before = notes(fleet)[REPORT_AS_OF]
        eventually(lambda: notes(fleet)[REPORT_AS_OF] > before, 5)
        assert not proxy.seen(WRITES, "^(?!.*/leases)")

    eventually(ages_without_writes)
    state = fleet.patch("configmaps", "ballast-state", {"metadata": {"labels": {"a": "b"}}})
    eventually(lambda: notes(fleet)[REPORT_STATE] == state["metadata"]["resourceVersion"])
    assert operator.get("/v1/shards").headers["Age"] == "0"


def test_a_report_that_lags_for_no_stated_reason_is_stale(fleet, start_operator, ballast):
    operator = start_operator()
    eventually(lambda: is_current(fleet))
    operator.kill()
    fleet.patch("leases", "ballast", {"metadata": {"annotations": {REPORT_AS_OF: ago(120)}}})
    report = ballast("status", "-o", "json").json()
    assert report["stale"] and report["leader"] and report["asOf"] == notes(fleet)[REPORT_AS_OF]


def test_a_leader_whose_watch_fails_gives_way(fleet, proxy, start_operator, ballast):
    leader = start_operator(*SHORT_LEASE, kubeconfig=proxy.kubeconfig, wait="/readyz")
    eventually(lambda: leads(leader) and fleet.holds("Ready") and is_current(fleet))
    proxy.fail(503, "GET|WATCH", "/pods")
    proxy.cut_watches("/pods")
    eventually(lambda: not is_current(fleet))
    assert "pods cannot be read" in notes(fleet)[REPORT_BEHIND]
    # Alone, it takes the Lease back and says what is wrong.
    eventually(lambda: "gives way" in leader.log())
    eventually(lambda: leads(leader) and fleet.condition("Ready")["reason"] == "ApiUnavailable")
    assert "pods cannot be read" in ballast("status").out.splitlines()[0]

    standby = start_operator(*SHORT_LEASE, wait="/readyz")
    fleet.add_cluster("new")
    eventually(lambda: leads(standby) and fleet.shards()["new"] in range(2), 40)
    eventually(lambda: fleet.holds("Ready") and is_current(fleet))
    assert not leads(leader) and not proxy.seen("PATCH", "/secrets/")


def test_a_patch_that_admission_undoes_is_a_refusal_and_no_move(plane, argocd, start_operator):
    lopsided(argocd, clusters=3, budget=2, interval=1, copies=False)
    with undoing(plane, argocd, "secrets", "data") as calls:
        eventually(lambda: argocd.patch("secrets", "c00", {}, dryRun="All") and calls)
        operator = start_operator()
        eventually(lambda: argocd.condition("Degraded")["reason"] == "WriteRefused")
        assert "overwrote data.shard" in argocd.condition("Degraded")["message"]
        eventually(lambda: len(calls) > 4)
        assert not argocd.events("Moved") and operator.metric("ballast_reassignments_total") == 0
    eventually(lambda: len(argocd.events("Moved")) == 2 and not argocd.holds("Degraded"))


def test_a_resize_that_admission_undoes_is_a_refusal(plane, fleet, start_operator):
    scaling = {"mode": "Auto", "minShards": 3, "upStabilizationSeconds": 0}
    name = fleet.controller.workload()["metadata"]["name"]
    with undoing(plane, fleet, "statefulsets", "spec") as calls:
        eventually(lambda: fleet.patch("statefulsets", name, {}, dryRun="All") and calls)
        fleet.set_policy(scaling=scaling, moves={"settleSeconds": 0})
        start_operator()
        eventually(lambda: fleet.condition("Resizing")["reason"] == "Refused")
        assert "overwrote the shard count" in fleet.condition("Resizing")["message"]


def test_suspend_shows_in_place_of_the_mode(fleet, start_operator, ballast, kubectl):
    start_operator()
    for suspend, mode in ((True, "Suspended"), (False, "Apply")):
        fleet.set_policy(suspend=suspend)
        eventually(lambda mode=mode: fleet.status()["mode"] == mode)
        assert kubectl("get", "shardpolicy", "--no-headers").split()[1] == mode
        assert f"Mode: {mode} " in " ".join(ballast("status").out.split())
        assert ballast("status", "-o", "json").json()["suspended"] is suspend


def test_a_forbidden_nudge_shows_in_status_until_it_is_allowed(plane, argocd, start_operator):
    lopsided(argocd, clusters=3, budget=2, interval=1, copies=False, nudge=True)
    rights = [*RIGHTS, PATCH_SECRETS]
    start_operator(kubeconfig=plane.kubeconfig(argocd.namespace, token_with(argocd, rights)))
    eventually(lambda: argocd.condition("Degraded")["reason"] == "NudgeRefused")
    assert "right to patch Applications" in argocd.condition("Degraded")["message"]
    nudging = rule("applications", "patch", "argoproj.io")
    argocd.patch("roles", "limited", {"rules": [*rights, nudging]})
    eventually(lambda: argocd.condition("Degraded")["reason"] == "NoProblems")


def test_status_says_starting_after_an_install_and_not_running_after_an_uninstall(
    fleet, proxy, start_operator, ballast
):
    assert "Ballast is starting" in ballast("status", code=1).err
    listing = proxy.hold("GET", "/applications")
    operator = start_operator(*SHORT_LEASE, kubeconfig=proxy.kubeconfig)
    eventually(lambda: leads(operator))
    assert "Ballast is starting" in ballast("status", code=1).err
    listing.lift()
    eventually(lambda: fleet.holds("Ready") and is_current(fleet))
    assert not ballast("status").out.startswith("STALE")

    # An uninstall can take the rights first, so that the Lease is never freed.
    operator.kill()
    fleet.delete("shardpolicies", "default")
    fleet.delete("configmaps", "ballast-report")
    assert "Ballast is not running" in ballast("status", code=1).err


def test_a_state_that_keeps_meeting_5xx_turns_ready_false(fleet, proxy, start_operator):
    start_operator(*SHORT_LEASE, kubeconfig=proxy.kubeconfig)
    eventually(lambda: fleet.holds("Balanced"))
    failing = proxy.fail(500, "PUT", "/ballast-state")
    fleet.add_cluster("new")
    eventually(lambda: fleet.condition("Ready")["reason"] == "RequestRefused")
    assert "webhook" in fleet.condition("Ready")["message"]
    failing.lift()
    eventually(lambda: fleet.holds("Ready") and fleet.shards()["new"] in range(2))


def test_a_nudge_that_keeps_meeting_5xx_shows_in_status(argocd, proxy, start_operator):
    lopsided(argocd, clusters=3, budget=2, interval=1, copies=False, nudge=True)
    failing = proxy.fail(500, "PATCH", "/applications/")
    start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: argocd.condition("Degraded")["reason"] == "NudgeRefused")
    failing.lift()
    eventually(lambda: argocd.condition("Degraded")["reason"] == "NoProblems")


def test_the_commands_own_clock_has_no_say_in_whether_ballast_runs(
    fleet, start_operator, ballast, tmp_path
):
    start_operator()
    eventually(lambda: is_current(fleet))
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nreal = time.time\ntime.time = lambda: real() + 3600\n"
    )
    assert not ballast("status", env={"PYTHONPATH": str(tmp_path)}).out.startswith("STALE")


def test_a_count_that_is_lowered_under_a_drain_does_not_make_it_safe(
    argocd, start_operator, ballast
):
    argocd.install(shards=3)
    argocd.add_cluster("a", apps=1, shard=2)
    argocd.set_policy(suspend=True, adoptExisting=True)
    start_operator()
    eventually(lambda: argocd.holds("Ready"))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ballast, "drain", 2, "--wait", "--timeout", 10, code=1)
        eventually(lambda: argocd.status()["shardLoads"][2]["draining"])
        argocd.controller.edit(env={"ARGOCD_CONTROLLER_REPLICAS": "2"})
        assert "was lowered before a had left" in waiting.result().err


def test_a_drain_names_the_moves_that_nothing_could_confirm(fleet, start_operator, ballast):
    failed = {"conditions": [{"type": "ComparisonError", "message": "no repository"}]}
    fleet.patch_apps("b", {"status": failed})
    fleet.set_policy(adoptExisting=True)
    start_operator()
    eventually(lambda: fleet.holds("Ready"))
    assert "a new owner works on b" in ballast("drain", 1, "--wait").err
