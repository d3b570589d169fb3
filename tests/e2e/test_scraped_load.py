"""Load and ownership, read from the pods' metrics by the real operator."""

from ballast.demo.argocd import pod_ip
from tests.support.metrics_pod import MetricsPod
from tests.support.scraping import page
from tests.support.waiting import consistently, eventually
from tests.support.world import UNPACED

OBJECTS = {"a": 9000, "b": 9000, "c": 1000, "d": 1000}


def test_scraped_load_changes_the_plan_and_outlives_its_source(argocd, start_operator, ballast):
    def serve():
        shards = argocd.shards()
        for shard, pod in enumerate(pods):
            pod.page = page({name: n for name, n in OBJECTS.items() if shards[name] == shard})
        return shards

    def report():
        return ballast("status", "--signals", "-o", "json").json()

    def problems():
        return str(argocd.status().get("problems"))

    port = argocd.install(2).metrics_port
    argocd.add_clusters(dict.fromkeys(OBJECTS, 2), shard={"a": 0, "b": 0, "c": 1, "d": 1})
    probe = {"intervalSeconds": 1, "failureThreshold": 1}
    argocd.set_policy(
        adoptExisting=True, memory={"enabled": False}, moves=UNPACED, health={"probe": probe}
    )
    with MetricsPod(pod_ip(0), port) as zero, MetricsPod(pod_ip(1), port) as one:
        pods = zero, one
        counted = serve()
        operator = start_operator("--identity", "only")
        eventually(lambda: argocd.holds("Balanced"))
        assert argocd.shards() == counted and not zero.requests

        argocd.set_policy(load={"cachedObjects": 0.01, "smoothingSeconds": 1})
        eventually(lambda: (now := serve())["a"] != now["b"] and now["c"] != now["d"], 60)
        # No Application is reconciled here, so only the scrape can confirm.
        eventually(lambda: operator.metric("ballast_handover_duration_seconds_count") == 2)
        eventually(lambda: argocd.holds("Balanced"))
        assert "92 = 2 applications + 90 cachedObjects" in ballast("explain", "a").out
        # The operator has watched the pods reconcile nothing, and one look cannot tell that.
        for document, spent in (
            (report(), 0),
            (ballast("plan", "--signals", "-o", "json").json(), None),
        ):
            spreads = {each["signal"]: each for each in document["signals"]}
            assert spreads["cachedObjects"]["byShard"] == {"0": 10_000, "1": 10_000}
            assert spreads["reconcileSeconds"]["total"] == spent

        zero.page = page(OBJECTS)
        eventually(lambda: "pods 0 and 1 each claim" in problems())
        weighed = serve()

        operator.kill()
        one.status = 503
        operator = start_operator("--identity", "only")
        eventually(lambda: "metrics cannot be read (HTTP 503)" in problems())
        asked = len(zero.requests)
        eventually(lambda: len(zero.requests) > asked + 3)
        consistently(lambda: argocd.shards() == weighed, 1)
        assert [shard["load"] for shard in report()["shards"]] == [104, 104]
