"""Each alert, as the chart renders it, fires when it should and not otherwise. promtool judges."""

import re
import subprocess

import pytest
import yaml

from ballast.operator.http import LatestReport
from ballast.operator.metrics import Metrics
from tests.generated.chart import CHART, ROOT, rendered
from tests.support.peers import peer

RULES = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
ALERTS = [rule["alert"] for rule in RULES]

# For each alert: the series that fire it, then series that must not. "name labels=value" is a
# series that keeps its value for three hours.
CASES = {
    "BallastDown": (["leader namespace:elsewhere=1"], ["leader=0"]),
    "BallastNoLeader": (["leader=0", "leader pod:b=0"], ["leader=0", "leader pod:b=1"]),
    "BallastStale": (["report_stale=1", "report_stale pod:b=0"], ["report_stale=0"]),
    "BallastNotReady": (["ready=0", "ready pod:b=0"], ["ready=0", "ready pod:b=1"]),
    "BallastImbalanced": (
        ["balance_info reason:MovesPending=1", "observing=0"],
        ["balance_info reason:MovesPending=1", "observing=1"],
        ["balance_info reason:OversizedCluster=1", "observing=0"],
        ["balance_info reason:WithinBound=1", "observing=0"],
    ),
    "BallastClusterStalled": (["stalled_cluster_info name:prod=1"], ["clusters_stalled=0"]),
    "BallastHandoverOverdue": (
        ["handovers_overdue=2"],
        ["handovers_overdue=0", "handovers_unconfirmed=2"],
    ),
    "BallastClusterMisclaimed": (["clusters_misclaimed=1"], ["clusters_misclaimed=0"]),
    "BallastClusterContested": (["clusters_contested=1"], ["clusters_contested=0"]),
    "BallastClusterQuarantined": (
        ["clusters_held reason:Quarantined=1"],
        ["clusters_held reason:Quarantined=0", "clusters_held reason:Pinned=3"],
    ),
    "BallastShardCritical": (
        ["shard_health shard:1 state:critical=1"],
        ["shard_health shard:1 state:critical=0", "shard_health shard:1 state:warning=1"],
    ),
    "BallastShardCrashLooping": (
        ["shard_crash_looping shard:1=1"],
        ["shard_crash_looping shard:1=0", "shard_restarts shard:1=9"],
    ),
    "BallastMemoryMissing": (
        ["memory_missing_bytes=1048576", "problems reason:NoRoom=2"],
        ["memory_missing_bytes=1048576", "problems reason:Stalled=1"],
        ["memory_missing_bytes=0", "problems reason:NoRoom=2"],
    ),
    "BallastPeakNearLimit": (
        ["shard_memory_peak_bytes shard:1=960", "shard_memory_limit_bytes shard:1=1000"],
        ["shard_memory_peak_bytes shard:1=900", "shard_memory_limit_bytes shard:1=1000"],
        ["shard_memory_peak_bytes shard:1=960", "shard_memory_limit_bytes shard:0=1000"],
    ),
    "BallastFrozen": (["frozen=1"], ["frozen=0"]),
    "BallastWritesRefused": (["problems reason:WriteRefused=3"], ["problems reason:Stalled=1"]),
    "BallastResizeStuck": (
        ["resize_info reason:RolloutStuck=1"],
        ["resize_info reason:RollingOut=1"],
    ),
    "BallastResizeReverted": (
        ["resize_info reason:Reverted=1"],
        ["resize_info reason:RightSize=1"],
    ),
    "BallastMisconfigured": (
        ["problems reason:OutdatedCRD=1"],
        ["problems reason:InvalidSetting=1"],
    ),
}


def series(text, values="{}x180", **labels):
    selector, value = text.split("=")
    name, *pairs = selector.split()
    labels = {"namespace": "cd", "pod": "a", **labels, **dict(each.split(":") for each in pairs)}
    inside = ",".join(f'{key}="{each}"' for key, each in labels.items())
    return {"series": f"ballast_{name}{{{inside}}}", "values": values.format(value)}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """`check(alert, (inputs, minute, firing), ...)`: how many of the alert fire at that minute."""
    folder = tmp_path_factory.mktemp("alerts")
    rule = rendered({"prometheusRule": {"enabled": True}}, namespace="cd")["PrometheusRule"]
    (group,) = rule["spec"]["groups"]

    def run(alert, *cases):
        alone = group | {"rules": [each for each in group["rules"] if each["alert"] == alert]}
        (folder / "rules.yaml").write_text(yaml.safe_dump({"groups": [alone]}))
        firing = f'count(ALERTS{{alertname="{alert}",alertstate="firing",namespace="cd"}})'
        tests = [
            {
                "interval": "1m",
                "input_series": inputs,
                "promql_expr_test": [
                    {
                        "expr": f"{firing} or vector(0)",
                        "eval_time": f"{minute}m",
                        "exp_samples": [{"labels": "{}", "value": count}],
                    }
                ],
            }
            for inputs, minute, count in cases
        ]
        document = {"rule_files": ["rules.yaml"], "tests": tests}
        (folder / "test.yaml").write_text(yaml.safe_dump(document))
        command = [peer("promtool"), "test", "rules", "test.yaml"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_fires_for_its_cause_once_that_has_lasted(check, alert):
    cause, *harmless = ([series(each) for each in case] for case in CASES[alert])
    check(alert, (cause, 0, 0), (cause, 125, 1), *((case, 125, 0) for case in harmless))


def test_a_change_of_leader_does_not_restart_the_wait(check):
    pending = "balance_info reason:MovesPending=1"
    inputs = [series(pending, "{}x59 stale"), series(pending, "_x60 {}x120", pod="b")]
    check("BallastImbalanced", (inputs, 119, 0), (inputs, 121, 1))


def test_a_retry_does_not_resolve_the_contested_alert(check):
    inputs = [series("clusters_contested=1", "{0}x29 0x4 {0}x29 0x60")]
    check("BallastClusterContested", (inputs, 33, 1), (inputs, 37, 1), (inputs, 85, 0))


def test_alerts_use_only_metrics_that_exist():
    exported = {family.name for family in Metrics(LatestReport()).registry.collect()}
    assert {name for rule in RULES for name in re.findall(r"ballast_\w+", rule["expr"])} <= exported


def test_each_alert_has_a_runbook():
    assert re.findall(r"^## (\w+)", (ROOT / "docs/guides/runbooks.md").read_text(), re.M) == ALERTS
