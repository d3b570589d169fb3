"""Whatever the API server does, the operator stays up, writes nothing, and recovers by itself."""

import json
import time

from ballast.demo.argocd import server_of
from tests.support.faults import (
    PATCH_SECRETS,
    RIGHTS,
    STATE,
    answer_instead,
    fail_in_stream,
    is_stale,
)
from tests.support.invariants import Audit, lopsided
from tests.support.proxy import WRITES
from tests.support.rbac import token_of, token_with
from tests.support.waiting import consistently, eventually

SHORT_LEASE = ("--lease-seconds", 6)
# In the first three, writes would go through: only the operator's own restraint holds them back.
FAULTS = {
    "watch-errors": lambda proxy: fail_in_stream(proxy, 500),
    "blind-to-pods": lambda proxy: proxy.fail(503, "GET|WATCH", "/pods"),
    "no-lease": lambda proxy: proxy.fail(500, path="/leases"),
    "refused": lambda proxy: proxy.refuse(),
    "throttled": lambda proxy: proxy.fail(429),
    "unavailable": lambda proxy: proxy.fail(503),
    "login-page": lambda proxy: answer_instead(proxy, "<html>Sign in</html>", "text/html"),
    "hung": lambda proxy: proxy.hang(),
}


def stands_still(operator, argocd, newcomer):
    """It serves its last report, and leaves even a new cluster alone."""
    eventually(lambda: is_stale(operator))
    argocd.add_cluster(newcomer, apps=1)

    def untouched():
        assert operator.get("/healthz").status == 200
        assert operator.get("/readyz").status == 200
        assert len(operator.get("/v1/shards").json()["shards"]) == 3
        assert operator.get("/v1/clusters/c00").json()["stale"]
        assert argocd.shards()[newcomer] is None

    consistently(untouched, 1, interval=0.3)
    assert operator.metric("ballast_report_stale_seconds") > 0


def recovers(operator, argocd, newcomer):
    eventually(lambda: argocd.shards()[newcomer] in range(3) and not is_stale(operator), 60)


def test_a_rebalance_outlasts_every_kind_of_failure(plane, argocd, proxy, start_operator):
    audit = lopsided(argocd, clusters=18, budget=1, interval=1)
    operator = start_operator(*SHORT_LEASE, kubeconfig=proxy.kubeconfig, wait="/readyz")
    for name, begin in FAULTS.items():
        print(f"The fault is {name}.")
        began, earlier = time.monotonic(), len(proxy.requests)
        begin(proxy)
        if name != "hung":
            proxy.cut_watches("^$" if name == "no-lease" else "")
        stands_still(operator, argocd, name)
        before = len(proxy.requests)
        consistently(lambda: operator.running, 0.5)
        assert not [r for r in proxy.requests[before:] if r.matches(WRITES, "^(?!.*/leases)")]
        # A loop with no pause would make hundreds a second.
        assert len(proxy.requests) - earlier < 50 * (time.monotonic() - began)
        proxy.heal()
        recovers(operator, argocd, name)
    assert audit.settles(plane)
    assert "Traceback" not in operator.log()
    assert operator.stop() == 0


def test_kopf_sends_no_request_whose_answer_could_end_the_process(argocd, proxy, start_operator):
    argocd.install(shards=3)
    argocd.set_policy()
    operator = start_operator(kubeconfig=proxy.kubeconfig, wait="/readyz")
    argocd.set_policy(maxLoadPercent=120)
    eventually(lambda: "is at generation 2" in operator.log())
    # kopf starts by asking which kinds exist, and Ballast's own watches never do.
    assert proxy.requests and not proxy.seen("GET", r"^/apis?/?$")
    assert operator.stop() == 0


def test_an_expired_watch_lists_again_and_keeps_no_ghost(plane, argocd, proxy, start_operator):
    argocd.install(shards=3)
    argocd.add_clusters({"c00": 1, "c01": 1, "c02": 1, "gone": 0})
    argocd.set_policy(maxLoadPercent=1000)
    operator = start_operator(kubeconfig=proxy.kubeconfig, wait="/readyz")
    eventually(lambda: None not in argocd.shards().values())

    listing = proxy.hold("GET", r"/secrets\?", times=None)
    proxy.fail(410, "WATCH", "/secrets", times=1)
    proxy.cut_watches("/secrets")
    eventually(lambda: listing.hits)
    argocd.delete_cluster("gone")
    audit = Audit(argocd)
    stands_still(operator, argocd, "new")
    listing.lift()
    recovers(operator, argocd, "new")
    eventually(lambda: argocd.published() == argocd.shards())
    audit.check(plane)


def test_a_token_that_stops_working_is_read_again(plane, argocd, start_operator, tmp_path):
    audit = lopsided(argocd, clusters=3, budget=2, interval=1)
    token = tmp_path / "token"
    token.write_text(first := token_with(argocd, [*RIGHTS, PATCH_SECRETS]))
    kubeconfig = plane.kubeconfig(argocd.namespace)
    users = [{"name": "sandbox", "user": {"tokenFile": str(token)}}]
    kubeconfig.write_text(json.dumps(json.loads(kubeconfig.read_text()) | {"users": users}))
    operator = start_operator(*SHORT_LEASE, kubeconfig=kubeconfig, wait="/readyz")
    audit.settles(plane)

    # A token is bound to its account's UID.
    argocd.delete("serviceaccounts", "limited")
    argocd.create("serviceaccounts", {"metadata": {"name": "limited"}})
    eventually(lambda: is_stale(operator), 60)
    eventually(lambda: "401" in operator.log())
    stands_still(operator, argocd, "new")
    token.write_text(token_of(argocd, "limited") + "\n")
    recovers(operator, argocd, "new")
    audit.check(plane)
    assert first not in operator.log()


def test_it_starts_without_the_api_server_and_outlasts_its_restart(plane, argocd, start_operator):
    audit = lopsided(argocd, clusters=6, budget=2, interval=1)
    plane.stop_apiserver()
    try:
        operator = start_operator(*SHORT_LEASE)
        eventually(lambda: "Nothing is written" in operator.log())
        assert operator.get("/healthz").status == 200
        assert operator.get("/readyz").status == 503
        # No plan must not look like an empty fleet.
        assert operator.get("/v1/shards").status == 503
        operator.freeze()
    finally:
        plane.start_apiserver()
    audit.relist()
    operator.thaw()
    assert len(audit.settles(plane)) == 4

    versions = argocd.versions()
    plane.stop_apiserver()
    try:
        eventually(lambda: is_stale(operator))
        assert operator.get("/healthz").status == 200
    finally:
        plane.start_apiserver()
    audit.relist()
    argocd.add_cluster("new", apps=1)
    recovers(operator, argocd, "new")
    assert versions.items() <= argocd.versions().items()
    audit.check(plane)


def test_writes_that_fail_one_kind_at_a_time(plane, argocd, proxy, start_operator, ballast):
    audit = lopsided(argocd, clusters=6, budget=2, interval=1)
    events = proxy.fail(503, "POST", "/events")
    state = proxy.fail(500, "POST|PUT", "/configmaps")
    operator = start_operator(kubeconfig=proxy.kubeconfig)

    # With no record of what it is about to do, it does nothing, and says so once.
    eventually(lambda: len(state.hits) >= 3)
    assert not proxy.seen("PATCH", "/secrets/")
    assert "answers again" not in operator.log()

    def lose_the_answer(_):
        raise ConnectionAbortedError

    lost = [
        proxy.after(lose_the_answer, "PUT", STATE),
        proxy.after(lose_the_answer, "PATCH", "/secrets/"),
        proxy.fail(500, "PATCH", "/secrets/.*-copy", times=1),
    ]
    state.lift()
    # Events that cannot be posted hold up neither moves nor status.
    assert len(audit.settles(plane)) == 4
    assert all(rule.hits for rule in lost)
    events.lift()
    eventually(lambda: argocd.events("Moved"))

    too_large = proxy.fail(413, "PUT", STATE)
    argocd.add_cluster("new")
    eventually(lambda: argocd.condition("Ready")["reason"] == "StateTooLarge")
    assert argocd.shards()["new"] is None
    too_large.lift()
    recovers(operator, argocd, "new")

    # A right that is taken away is no outage: everything that can still be written says so.
    proxy.fail(403, "GET|WATCH", "/pods")
    proxy.cut_watches("/pods")
    eventually(lambda: argocd.condition("Ready")["reason"] == "Forbidden")
    assert "listing pods is forbidden" in ballast("status").out
    assert len(argocd.shard_configmaps()) == 3
    proxy.heal()
    eventually(lambda: argocd.holds("Ready"))
    assert ballast("explain", server_of("c00")).out
