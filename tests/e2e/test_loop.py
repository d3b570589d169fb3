"""The world goes on while a decision is made, and the loop must not act as if it had stood."""

import time
from contextlib import contextmanager

import pytest

from tests.support.faults import STATE, leads
from tests.support.proxy import WRITES
from tests.support.slow_decision import EVENT_PAUSE, SlowDecision
from tests.support.waiting import consistently, eventually

LEASE_SECONDS = 6


@pytest.fixture
def slow(tmp_path):
    return SlowDecision(tmp_path)


@pytest.fixture
def start(argocd, proxy, slow, start_operator):
    """An operator on two shards and no cluster, which puts any new one on shard 1."""
    argocd.install(shards=2)
    argocd.set_policy(shardSettings=[{"shard": 0, "drain": True}])
    return lambda *flags, env=None: start_operator(
        *flags, kubeconfig=proxy.kubeconfig, program=slow.program, wait="/readyz", env=env
    )


@contextmanager
def placing_a_cluster(argocd, slow):
    """Inside, the decision that gives the cluster "new" its shard is being made."""
    eventually(lambda: argocd.holds("Ready"))
    slow.catch("writes")
    argocd.add_cluster("new")
    with slow.under_way():
        yield


@contextmanager
def until_heard(slow, plural):
    before = slow.heard(plural)
    yield
    eventually(lambda: slow.heard(plural) > before)


def patches(proxy):
    return [request.status for request in proxy.seen("PATCH", "/secrets/")]


def test_a_decision_that_outlasts_the_lease_keeps_it_and_is_carried_out(argocd, proxy, slow, start):
    operator = start("--identity", "slow", "--lease-seconds", LEASE_SECONDS)

    def leads_and_answers():
        assert operator.get("/healthz").status == operator.get("/readyz").status == 200
        assert leads(operator)

    with placing_a_cluster(argocd, slow):
        before = argocd.get("leases", "ballast")["spec"]
        consistently(leads_and_answers, LEASE_SECONDS + 1, interval=0.5)
        after = argocd.get("leases", "ballast")["spec"]
        assert argocd.shards() == {"new": None}
    assert after.pop("renewTime") > before.pop("renewTime")
    assert after == before and after["holderIdentity"] == "slow"

    eventually(lambda: argocd.published() == argocd.shards() == {"new": 1})
    eventually(lambda: patches(proxy) == [200])
    assert [each["writes"] for each in slow.made() if each["writes"]] == [["new"]]
    assert "on standby" not in operator.log()


def test_a_new_secret_does_not_overtake_the_applications_that_were_made_before_it(
    argocd, slow, start
):
    start(env={EVENT_PAUSE: "2"})
    eventually(lambda: argocd.holds("Ready"))
    # Once it has read this, the watch of Applications pauses. That of Secrets never does.
    with until_heard(slow, "applications"):
        argocd.add_apps("elsewhere", 1)
    argocd.add_apps("new", 3)
    argocd.add_cluster("new")
    first, *_ = eventually(lambda: [each for each in slow.made() if "new" in each["apps"]])
    assert first["apps"]["new"] == 3


def test_a_patch_that_keeps_meeting_a_conflict_is_not_sent_in_a_tight_loop(argocd, proxy, start):
    start()
    proxy.fail(409, "PATCH", "/secrets/")
    argocd.add_cluster("new")
    eventually(lambda: len(patches(proxy)) >= 2)
    before, started = len(patches(proxy)), time.monotonic()
    consistently(lambda: len(patches(proxy)) - before <= 2 + 2 * (time.monotonic() - started), 3)
    proxy.heal()
    eventually(lambda: argocd.shards() == {"new": 1})


def test_a_write_that_hangs_does_not_hold_up_the_report(argocd, proxy, start):
    argocd.add_cluster("lost", shard=7)
    held = proxy.hold("PATCH", "/secrets/")
    start()
    assert patches(proxy) == [None] and argocd.shards() == {"lost": 7}
    held.lift()
    eventually(lambda: argocd.shards() == {"lost": 1})
    eventually(lambda: patches(proxy) == [200])


def test_a_decision_is_dropped_if_the_policy_changed_meanwhile(argocd, proxy, slow, start):
    start()
    with placing_a_cluster(argocd, slow), until_heard(slow, "shardpolicies"):
        argocd.set_policy(suspend=True)
    eventually(lambda: argocd.condition("Ready")["reason"] == "Suspended")
    assert patches(proxy) == []

    argocd.set_policy(suspend=False, shardSettings=[])
    eventually(lambda: argocd.shards()["new"] in (0, 1))


def test_a_decision_is_dropped_if_its_shard_went_meanwhile(argocd, proxy, slow, start):
    start()
    with placing_a_cluster(argocd, slow), until_heard(slow, "statefulsets"):
        argocd.controller.edit(replicas=1)
    eventually(lambda: argocd.shards() == {"new": 0} and argocd.status()["shards"] == 1)
    eventually(lambda: patches(proxy) == [200])


def test_a_shard_that_is_set_by_hand_during_a_decision_is_not_overwritten(
    argocd, proxy, slow, start
):
    start()
    with placing_a_cluster(argocd, slow), until_heard(slow, "secrets"):
        edited = argocd.edit_cluster("new", shard=0, manager="kubectl-edit")
    eventually(lambda: argocd.status()["handSetPins"] == 1)
    assert argocd.versions() == {"new": edited["metadata"]["resourceVersion"]}
    assert 200 not in patches(proxy)


def test_a_secret_that_is_edited_during_a_decision_gets_its_shard_from_the_next(
    argocd, proxy, slow, start
):
    operator = start()
    with placing_a_cluster(argocd, slow), until_heard(slow, "secrets"):
        argocd.edit_cluster("new", labels={"team": "blue"})
    eventually(lambda: patches(proxy) == [409, 200] and argocd.published() == {"new": 1})
    assert argocd.secrets()["new"]["metadata"]["labels"]["team"] == "blue"
    assert operator.metric("ballast_write_errors_total") == 0


def test_a_state_that_is_deleted_during_a_decision_stops_its_writes(argocd, proxy, slow, start):
    start()
    with placing_a_cluster(argocd, slow), until_heard(slow, "configmaps"):
        argocd.delete("configmaps", "ballast-state")
        sent = len(proxy.requests)
    eventually(lambda: argocd.shards()["new"] is not None and patches(proxy) == [200])
    writes = [each for each in proxy.requests[sent:] if each.matches(WRITES, f"{STATE}|/secrets/")]
    assert (writes[0].method, writes[0].status) == ("PUT", 404)
    assert len([each for each in slow.made() if each["writes"]]) > 1


def test_a_status_that_changes_during_the_decision_that_starts_to_watch_it_is_seen(
    argocd, slow, start
):
    # A standby, because a leader's own writes would wake it again and hide the loss.
    held = {"holderIdentity": "another", "leaseDurationSeconds": 600}
    argocd.create("leases", {"metadata": {"name": "ballast"}, "spec": held})
    argocd.add_apps("late", 1)
    argocd.mark_reconciled("late", seconds_ago=3600)
    operator = start()

    slow.catch("watched")
    argocd.add_cluster("late", shard=1)
    with slow.under_way(), until_heard(slow, "applications"):
        assert "Stalled" in slow.made()[-1]["problems"]
        argocd.mark_reconciled("late")
    eventually(lambda: "Stalled" not in slow.made()[-1]["problems"])
    assert not leads(operator)
