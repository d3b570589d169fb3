"""Secrets that Ballast may not patch, or that something else keeps rewriting."""

import threading
from contextlib import contextmanager

from ballast.model.names import SECRET_TYPE_LABEL
from tests.support.faults import PATCH_SECRETS, RIGHTS
from tests.support.invariants import lopsided
from tests.support.manifests import cluster_data, encoded
from tests.support.rbac import token_with
from tests.support.waiting import consistently, eventually

RIVAL = "externalsecrets.external-secrets.io/prod"


def test_a_refused_patch_is_no_move(plane, argocd, start_operator, ballast):
    audit = lopsided(argocd, clusters=3, budget=5, interval=60, copies=False)
    token = token_with(argocd, RIGHTS)
    operator = start_operator(kubeconfig=plane.kubeconfig(argocd.namespace, token), wait="/readyz")
    eventually(lambda: operator.metric("ballast_write_errors_total") >= 4)

    eventually(lambda: argocd.events("WriteRefused"))
    name = next(n for n in argocd.shards() if operator.get(f"/v1/clusters/{n}").json()["target"])
    served = operator.get(f"/v1/clusters/{name}").json()
    assert served["shard"] == 0 != served["target"]
    explained = ballast("explain", name, "-o", "json").json()
    assert (explained["applied"], explained["target"]) == (0, served["target"])
    assert "403" in explained["problems"][0]
    assert argocd.published() == argocd.shards() == dict.fromkeys(["c00", "c01", "c02"], 0)
    assert operator.metric("ballast_reassignments_total") == 0
    assert not argocd.events("Moved")

    argocd.patch("roles", "limited", {"rules": [*RIGHTS, PATCH_SECRETS]})
    assert len(audit.settles(plane)) == 2
    assert operator.metric("ballast_reassignments_total") == 2
    assert not argocd.holds("Degraded")


@contextmanager
def owning(argocd, secret):
    """Put the Secret back as it was declared, whenever it differs."""
    name, over = secret["metadata"]["name"], threading.Event()

    def enforce():
        while not over.wait(0.05):
            if argocd.get("secrets", name)["data"] != secret["data"]:
                argocd.api.replace(argocd.path("secrets", name), secret, fieldManager=RIVAL)

    thread = threading.Thread(target=enforce)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def test_it_does_not_fight_a_tool_that_strips_the_shard(argocd, proxy, start_operator, ballast):
    argocd.install(shards=3)
    argocd.set_policy(discovery={"allowOverrides": True})
    declared = {
        "metadata": {"name": "prod", "labels": {SECRET_TYPE_LABEL: "cluster"}},
        "data": encoded(cluster_data("prod")),
    }
    argocd.create("secrets", declared, fieldManager=RIVAL)
    operator = start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: operator.get("/readyz").status == 200 and argocd.holds("Balanced"))
    eventually(lambda: argocd.shards()["prod"] is not None)

    with owning(argocd, declared):
        (warning,) = eventually(lambda: argocd.events("Contested", about="prod"))
        consistently(lambda: argocd.shards() == {"prod": None}, 1)

    assert warning["type"] == "Warning"
    assert RIVAL in warning["message"] and "creationPolicy" in warning["message"]
    pin, *restores = (r.json()["data"] for r in proxy.seen("PATCH", "/secrets/") if r.status == 200)
    assert restores == [pin] * 3
    assert operator.metric("ballast_restores_total") == 3
    assert operator.metric("ballast_reassignments_total") == 0
    assert operator.metric("ballast_clusters_contested") == 1
    eventually(lambda: "will not move prod" in ballast("override", "prod", "pin=1").err)
