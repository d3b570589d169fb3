"""`ballast top` on a real API server, from the operator's report and with nothing installed."""

import time

import yaml

from ballast.demo.argocd import pod_ip, server_of
from tests.support.faults import answer_instead
from tests.support.leaks import leaks
from tests.support.memory import memory_page
from tests.support.metrics_pod import MetricsPod
from tests.support.rbac import rule, token_with
from tests.support.scraping import page
from tests.support.waiting import eventually


def noisy_page():
    labels = f'group="noise.example.org",kind="Widget",server="{server_of("a")}"'
    events = f"argocd_cluster_events_total{{{labels}}} {200 * time.monotonic():.0f}\n"
    return page({"a": 40}) + events + f"process_cpu_seconds_total {time.monotonic() / 5:.3f}\n"


def test_it_needs_only_the_report_and_prints_values_for_whoever_may_read_the_settings(
    plane, argocd, start_operator, ballast
):
    argocd.install(shards=1)
    argocd.add_cluster("a", apps=2)
    argocd.configure("argocd-cm", {"resource.exclusions": "- kinds: [Old]"})
    argocd.set_policy(health={"probe": {"intervalSeconds": 1}})
    with MetricsPod(pod_ip(0), argocd.controller.metrics_port, noisy_page):
        start_operator()
        eventually(lambda: "activity.json" in argocd.shard_configmaps()[0]["data"])
        top = ballast("top", "-o", "json").json()
        assert (top["source"], top["findings"][0]["reason"]) == ("Report", "NoisyKind")
        entries = yaml.safe_load(top["helmValues"]["configs"]["cm"]["resource.exclusions"])
        assert [each["kinds"] for each in entries] == [["Old"], ["Widget"]]

        report = rule("configmaps", "get") | {"resourceNames": ["ballast-report"]}
        token = token_with(argocd, [report, rule("leases", "get", "coordination.k8s.io")])
        result = ballast(
            "top", "--by", "events", kubeconfig=plane.kubeconfig(argocd.namespace, token)
        )
        assert "Widget.noise.example.org" in result.out and "configs:" not in result.out
        assert "no shard 3" in ballast("top", "--shard", 3, code=2).err


def test_with_nothing_installed_and_no_metrics_it_shows_what_it_knows_and_says_so(argocd, ballast):
    argocd.install(shards=2)
    argocd.add_clusters({"small": 1, "large": 30})
    versions = argocd.versions()
    result = ballast("top", "-o", "json")
    top = result.json()
    assert (top["source"], [each["name"] for each in top["clusters"]]) == (
        "Pods",
        ["large", "small"],
    )
    assert "no rates" in result.err and "Nothing stands out" not in ballast("top").out
    assert not leaks(result) and argocd.versions() == versions


def test_with_nothing_installed_it_watches_the_pods(argocd, proxy, ballast):
    argocd.install(shards=1)
    argocd.add_cluster("a", apps=2)
    answer_instead(proxy, memory_page(300, ["a"]), "text/plain", "GET", "/proxy/metrics")
    top = ballast("top", "-o", "json", kubeconfig=proxy.kubeconfig).json()
    (pod,), (cluster,) = top["pods"], top["clusters"]
    assert (top["source"], pod["memoryMiB"], cluster["signals"]["events"]) == ("Pods", 300, 0)
