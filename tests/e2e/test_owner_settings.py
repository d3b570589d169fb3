"""What a cluster's owner sets, and is told, through a real API server."""

import json
import time

from tests.support.waiting import eventually

UNPACED = {"maxPerInterval": 100, "cooldownSeconds": 0, "settleSeconds": 0}


def published(argocd, name):
    listings = (each["data"]["clusters.json"] for each in argocd.shard_configmaps().values())
    return {entry["name"]: entry for text in listings for entry in json.loads(text)}[name]


def test_a_mistake_keeps_the_last_good_settings_across_a_restart(
    argocd, start_operator, ballast, kubectl
):
    argocd.install(shards=2)
    argocd.add_clusters({"a": 5, "b": 2, "c": 2})
    argocd.set_policy(moves=UNPACED, discovery={"parameters": {"large": "900"}})
    operator = start_operator(wait="/readyz")
    kubectl("annotate", "secret", "a", "ballast.dev/load=[large]")
    eventually(lambda: (published(argocd, "a")["load"], published(argocd, "a")["apps"]) == (900, 5))
    eventually(lambda: argocd.loads()[argocd.shards()["a"]] == 5 and None not in argocd.loads())
    (accepted,) = eventually(lambda: argocd.events("SettingsAccepted", about="a"))
    assert accepted["type"] == "Normal" and "load=900" in accepted["message"]

    before = argocd.shards()
    kubectl("annotate", "--overwrite", "secret", "a", "ballast.dev/load=1,200")
    (warning,) = eventually(lambda: argocd.events("InvalidSetting", about="a"))
    assert (warning["type"], warning["involvedObject"]["kind"]) == ("Warning", "Secret")
    assert "'1,200'" in warning["message"] and "thousands" in warning["message"]
    assert "'1,200'" in kubectl("events", "--for", "secret/a")

    operator.stop()
    argocd.edit_cluster("b", annotations={"ballast.dev/load": "\u201c7\u201d\n"})
    start_operator(wait="/readyz")
    eventually(lambda: published(argocd, "b")["load"] == 7)
    entry = published(argocd, "a")
    assert entry["load"] == 900 and "'1,200'" in entry["problems"][0]
    explained = ballast("explain", "a").out
    assert "'1,200'" in explained and "900, from the annotation on Secret a" in explained
    assert argocd.holds("Ready") and argocd.shards() == before
    assert len(argocd.events("SettingsAccepted", about="a")) == 1


def test_a_rollout_one_cluster_at_a_time_and_back(argocd, start_operator, kubectl):
    argocd.install(shards=2)
    argocd.add_clusters({"a": 1, "b": 1})
    argocd.set_policy(moves={**UNPACED, "maxPerInterval": 0}, discovery={"optIn": True})
    untouched = argocd.versions()["b"]
    operator = start_operator(wait="/readyz")
    kubectl("label", "secret", "a", "ballast.dev/enabled=True")
    eventually(lambda: argocd.shards()["a"] is not None)
    elsewhere = 1 - argocd.shards()["a"]
    argocd.set_policy(moves={"maxPerInterval": 1, "intervalSeconds": 3600})
    kubectl("annotate", "secret", "a", f"ballast.dev/pin={elsewhere}")
    eventually(lambda: argocd.shards()["a"] == elsewhere)
    kubectl("label", "secret", "a", "ballast.dev/enabled-")
    eventually(lambda: published(argocd, "a")["waiting"] == "Budget")
    assert argocd.shards()["a"] == elsewhere
    argocd.set_policy(moves=UNPACED)
    eventually(lambda: operator.metric("ballast_reassignments_total", reason="OptOut") == 1)
    assert argocd.shards() == {"a": None, "b": None} and argocd.versions()["b"] == untouched


def test_an_override_beats_an_annotation_until_it_is_cleared_or_expires(
    argocd, start_operator, ballast
):
    argocd.install(shards=3)
    argocd.add_cluster("a", annotations={"ballast.dev/pin": "0"})
    argocd.add_cluster("by-hand", shard=1)
    argocd.set_policy(moves=UNPACED)
    operator = start_operator(wait="/readyz")
    eventually(lambda: argocd.shards()["a"] == 0 and argocd.holds("Ready"))
    assert "allowOverrides" in ballast("override", "a", "pin=2", code=1).err
    argocd.set_policy(discovery={"allowOverrides": True})
    assert "from 0 to 2" in ballast("override", "a", "pin=3", code=2).err
    assert not argocd.find("configmaps", "ballast-overrides")

    assert "INC-7" in ballast("override", "a", "pin=2", "--for", "2h", "--reason", "INC-7").out
    eventually(lambda: argocd.shards()["a"] == published(argocd, "a")["applied"] == 2)
    eventually(lambda: "INC-7" in ballast("explain", "a").out)
    metadata = argocd.get("configmaps", "ballast-overrides")["metadata"]
    assert "ownerReferences" not in metadata
    assert "will not move by-hand" in ballast("override", "by-hand", "pin=2").err
    ballast("override", "a", "--clear")
    eventually(lambda: argocd.shards() == {"a": 0, "by-hand": 1})
    (left,) = ballast("override", "-o", "json").json()["overrides"]
    assert left["server"] == "https://by-hand.invalid"

    # The expiry is brought forward, so that no step has to beat a clock.
    ballast("override", "a", "pin=1")
    eventually(lambda: argocd.shards()["a"] == 1)
    stored = json.loads(argocd.get("configmaps", "ballast-overrides")["data"]["overrides.json"])
    soon = [each | {"expiresAt": time.time() + 2} for each in stored]
    argocd.patch("configmaps", "ballast-overrides", {"data": {"overrides.json": json.dumps(soon)}})
    eventually(lambda: argocd.shards()["a"] == 0)
    assert operator.running
