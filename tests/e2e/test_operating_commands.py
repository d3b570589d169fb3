"""status, explain and drain, against a running operator."""

import json

import yaml

from ballast.demo.argocd import server_of
from ballast.demo.processes import BALLAST, environment
from tests.support.invariants import lopsided
from tests.support.leaks import leaks
from tests.support.processes import Process
from tests.support.rbac import rule, token_with
from tests.support.waiting import consistently, eventually


def in_background(kubeconfig, folder, *args):
    return Process([*BALLAST, *args], folder / f"{args[0]}.log", environment(kubeconfig))


def test_status_and_explain_show_the_operators_report(
    plane, argocd, proxy, start_operator, ballast, tmp_path
):
    assert "published nothing" in ballast("status", code=1).err
    lopsided(argocd, clusters=6, budget=1, interval=3600)
    operator = start_operator("--identity", "ballast-0")
    eventually(lambda: argocd.status()["unconfirmedMoves"] == 1)
    moved, shard = next(each for each in argocd.shards().items() if each[1])

    # Neither command needs the right to read a Secret.
    rights = [rule("configmaps", "get"), rule("leases", "get", "coordination.k8s.io")]
    viewer = plane.kubeconfig(argocd.namespace, token_with(argocd, rights))
    table = ballast("status", "--signals", kubeconfig=viewer).out
    for words in ("ballast-0", "6 clusters", "Budget: the budget is 1 move in 3600 s", "SIGNAL"):
        assert words in table
    report = ballast("status", "--signals", "-o", "json").json()
    assert yaml.safe_load(ballast("status", "--signals", "-o", "yaml").out) == report
    assert (report["leader"], report["stale"]) == ("ballast-0", False)
    applied = {name: c["applied"] for c in report["clusters"] for name in c["secrets"]}
    assert applied == argocd.shards()
    assert report["signals"] and not leaks(report)

    words = " ".join(ballast("explain", f"{moved}-copy", kubeconfig=viewer).out.split())
    for fact in (f"Applied: {shard}", "Confirmed: not yet", f"Last move: 0 -> {shard}", "Load: 1,"):
        assert fact in words
    waiting = next(cluster for cluster in report["clusters"] if cluster["waiting"])
    assert "Budget: " in ballast("explain", server_of(waiting["name"]) + "/").out
    assert "Did you mean" in ballast("explain", "c000", code=2).err

    with in_background(proxy.kubeconfig, tmp_path, "status", "--watch", "-o", "json") as watch:
        eventually(lambda: watch.log().endswith("\n}\n"))
        assert json.loads(watch.log())["clusters"] == report["clusters"]
        proxy.refuse()
        eventually(lambda: "Trying again" in watch.log())
        proxy.heal()
        argocd.add_cluster("newcomer")
        eventually(lambda: '"name": "newcomer"' in watch.log())
        assert operator.stop() == 0
        eventually(lambda: '"stale": true' in watch.log())
    assert ballast("status").out.startswith("STALE")
    assert "no operator holds the Lease" in ballast("explain", moved).err


def test_drain_empties_a_shard_and_undo_fills_it_again(
    plane, argocd, proxy, start_operator, ballast, tmp_path
):
    audit = lopsided(argocd, clusters=6, budget=2, interval=1, copies=False)
    start_operator()
    audit.settles(plane)
    argocd.mark_reconciled()
    assert "from 0 to 2" in ballast("drain", 3, code=2).err
    assert "was not drained" in ballast("drain", 1, "--undo").out

    with in_background(proxy.kubeconfig, tmp_path, "drain", 2, "--wait") as drain:
        eventually(lambda: "waits for the new owners" in drain.log())
        assert 2 not in argocd.shards().values()
        proxy.refuse()
        eventually(lambda: "Trying again" in drain.log())
        proxy.heal()
        consistently(lambda: drain.running, 1)
        argocd.mark_reconciled()
        assert drain.wait() == 0
        assert drain.log().endswith("Shard 2 is empty and safe to remove.\n")
    eventually(lambda: argocd.status()["shardLoads"][2]["safeToRemove"])

    argocd.add_cluster("fixed", shard=1, immutable=True)
    assert "fixed (Immutable)" in ballast("drain", 1, "--wait", code=1).err
    assert "the last one" in ballast("drain", 0, code=2).err

    argocd.set_policy(shardSettings=[{"shard": 1, "drain": True}])
    assert "spec.shardSettings" in ballast("drain", 1, "--undo", code=1).err
    assert ballast("drain", 2, "--undo").out == "Shard 2 takes clusters again.\n"
    eventually(lambda: 2 in argocd.shards().values())

    argocd.set_policy(suspend=True, shardSettings=[])
    eventually(lambda: argocd.condition("Ready")["reason"] == "Suspended")
    stuck = ballast("drain", 2, "--wait", "--timeout", 1, code=1)
    assert "nothing moves" in stuck.err and "not drained after 1 s" in stuck.err
