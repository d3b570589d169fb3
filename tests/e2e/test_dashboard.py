"""A real Prometheus scrapes two replicas through a scale-out, and answers the dashboard."""

import json
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
import urllib3
import yaml

from ballast.demo.argocd import pod_ip, server_of
from ballast.demo.processes import LOOPBACK, answers, free_port
from ballast.model.memory import MIB
from tests.generated.chart import CHART
from tests.support.metrics_pod import MetricsPod
from tests.support.peers import peer
from tests.support.processes import Process
from tests.support.scraping import page
from tests.support.waiting import eventually

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
PANELS = {each["title"]: each for each in DASHBOARD["panels"] if each["type"] != "row"}
(MARKS,) = DASHBOARD["annotations"]["list"]
QUERIES = {title: panel["targets"] for title, panel in PANELS.items()} | {
    "marks": [{"expr": MARKS["expr"], "legendFormat": MARKS["textFormat"]}]
}
PAGE = """# A controller's page
process_resident_memory_bytes 2.68435456e+08
go_memstats_sys_bytes 4.02653184e+08
workqueue_depth{controller="app_reconciliation_queue",name="app_reconciliation_queue",priority=""} 7
workqueue_depth{controller="app_operation_processing_queue",name="app_operation_processing_queue"} 2
workqueue_depth{controller="project_reconciliation_queue",name="project_reconciliation_queue"} 50
"""


class Between:
    def __init__(self, low, high):
        self.low, self.high = low, high

    def __eq__(self, value):
        return self.low <= value <= self.high

    def __repr__(self):
        return f"{self.low} to {self.high}"


def by_shard(*values):
    return {f"shard {shard}": value for shard, value in enumerate(values)}


def counted(number):
    """increase() extrapolates to the edges of its window."""
    return Between(number, number * 1.5)


@pytest.fixture
def start_prometheus(tmp_path, argocd, show_log):
    """Gives `shown(title)`: that panel's current values, by their legends."""
    address, started = f"{LOOPBACK}:{free_port()}", []
    variables = {"$namespace": argocd.namespace, "$__rate_interval": "10m", "$__interval": "10m"}

    def shown(title):
        values = {}
        for target in QUERIES[title]:
            query = target["expr"]
            for name, value in variables.items():
                query = query.replace(name, value)
            url = f"http://{address}/api/v1/query"
            answer = urllib3.request("GET", url, fields={"query": query}, timeout=30).json()
            for each in answer["data"]["result"]:
                legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
                legend = legend.format(**each["metric"])
                assert legend not in values
                values[legend] = float(each["value"][1])
        return values

    def start(replicas):
        targets = [
            {"targets": [each.address], "labels": {"namespace": argocd.namespace, "pod": pod}}
            for pod, each in replicas.items()
        ]
        job = {"job_name": "ballast", "scrape_interval": "1s", "static_configs": targets}
        (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
        command = [
            Path(peer("promtool")).with_name("prometheus"),
            f"--config.file={tmp_path / 'prometheus.yaml'}",
            f"--storage.tsdb.path={tmp_path / 'data'}",
            f"--web.listen-address={address}",
        ]
        started.append(server := Process(command, tmp_path / "prometheus.log"))
        show_log(server)
        server.wait_until(lambda: answers(f"http://{address}/-/ready"), "Prometheus to start")
        return shown

    yield start
    for server in started:
        server.kill()


def until_shown(shown, panels):
    def agrees():
        assert {title: shown(title) for title in panels} == panels

    # A new pod is first read at the next round of scrapes.
    eventually(agrees, 75, 0.5)
    return set(panels)


def check_the_pods(argocd, expect):
    """Shard 0 can be scraped and shard 1 cannot. Then shard 1 crashes."""
    argocd.controller.limit_memory("512Mi")
    with MetricsPod(pod_ip(0), page=PAGE) as pod:
        argocd.controller.start_pod(1)
        argocd.controller.start_pod(0, metrics_port=pod.port)
        memory = {"set": 512 * MIB, "highest peak": 384 * MIB} | dict.fromkeys(
            ("needed", "needed to lose a shard"), Between(384 * MIB, 800 * MIB)
        )
        checked = expect(
            {
                "Memory by shard": by_shard(256 * MIB, Between(105 * MIB, 200 * MIB)),
                "Memory against the limit": by_shard(0.5, Between(0.2, 0.4))
                | {"shard 0 peak": 0.75},
                "Memory limit": memory,
                "Queue depth": by_shard(9),
                "Restarts": by_shard(0, 0),
            }
        )
    argocd.controller.set_pod(1, crashed="Error")
    expect({"Shards": {"shard 1": 1}, "Restarts": by_shard(0, 1)})
    argocd.controller.set_pod(1, ready=False, crashed="Error")
    return checked | expect({"Shards": {"shard 1": 3}, "Restarts": by_shard(0, 2)})


def check_the_activity(argocd, expect):
    """A pod whose counters grow with the clock, and that cannot reach one cluster."""

    def busy():
        up, server = time.monotonic() - began, f'server="{server_of(noisy)}"'
        text = page({noisy: 40, down: 0}, {noisy: up / 10})
        lost = f'"1.33",server="{server_of(down)}"}}'
        return text.replace(f"{lost} 1", f"{lost} 0") + (
            f'argocd_cluster_events_total{{group="",kind="Pod",{server}}} {50 * up:.0f}\n'
            f"process_cpu_seconds_total {up / 2:.3f}\n"
        )

    began, shards = time.monotonic(), argocd.shards()
    argocd.set_policy(health={"probe": {"intervalSeconds": 1}})
    # A shard's figures are the sum of its clusters', so the noisy one must be on shard 0.
    noisy, down = sorted(shards, key=lambda name: str(shards[name]))[:2]
    c0, c1, fifty = f"{noisy} 0", f"{down} {shards[down]}", Between(25, 100)
    with MetricsPod(pod_ip(0), page=busy) as pod:
        argocd.controller.start_pod(0, metrics_port=pod.port)
        return expect(
            {
                "CPU by shard": by_shard(Between(0.25, 1)),
                "Watch events by shard": by_shard(fifty),
                "Busiest kinds": {f"{noisy} Pod": fifty},
                "Clusters by events": {c0: fifty, c1: 0},
                "Clusters by time reconciling": {c0: Between(3, 12), c1: 0},
                "Clusters by cached objects": {c0: 40},
                "Clusters out of reach": {c1: 1},
            }
        )


def test_every_query_gives_the_expected_data(argocd, start_operator, start_prometheus):
    argocd.install(shards=2)
    argocd.add_clusters({f"c{n}": 2 for n in range(6)}, shard={f"c{n}": n % 2 for n in range(6)})
    argocd.mark_reconciled(seconds_ago=5)
    moves = {"maxPerInterval": 1, "intervalSeconds": 3600, "settleSeconds": 0}
    argocd.set_policy(adoptExisting=True, moves=moves, scaling={"mode": "Auto", "minShards": 1})
    leader = start_operator()
    eventually(lambda: argocd.holds("Balanced"))
    standby = start_operator(wait="/readyz")
    shown = start_prometheus({"a": leader, "b": standby})

    expect = partial(until_shown, shown)

    def figures(values):
        return {title: {title: value} for title, value in values.items()}

    checked = expect(
        figures({"Balanced": 1, "Busiest shard": 1, "Stuck": 0, "Operator": 1})
        | {"Load by shard": by_shard(6, 6), "Reassignments by reason": {}}
        | {"Shards": {"every shard": 0}, "Problems now": {"problems": 0}}
        | {"Mode": {"Apply": 1}, "Balance": {"WithinBound": 1}, "Latest moves": {}, "marks": {}}
        | {"Clusters by load": {f"c{n} {n % 2}": 2 for n in range(6)}}
        | {"Clusters by memory": {f"c{n} {n % 2}": 19 * MIB for n in range(6)}}
        | {"Leader": {"a": 1, "b": 0}, "Staleness": {"a": 0, "b": 0}}
    )

    # Filling the new shard takes two moves, and the budget allows one.
    began = time.time()
    argocd.controller.scale(3)
    checked |= expect(
        figures({"Balanced": 0, "Busiest shard": 1.5, "Moves pending": 1, "Moves unconfirmed": 1})
        | {"Moves waiting": {"Budget": 1}, "Reassignments by reason": {"Fill": counted(1)}}
    )

    (moved,) = (name for name, shard in argocd.shards().items() if shard == 2)
    source, when = int(moved[1]) % 2, Between(1000 * began, 1000 * time.time())
    marks = {f"shard {source} to shard 2: Fill": when}
    expect({"Latest moves": {f"{moved} {source} 2 Fill": when}, "marks": marks})

    argocd.set_policy(moves={"maxPerInterval": 2})
    eventually(argocd.within_bounds)
    argocd.mark_reconciled(seconds_ago=-5)
    eventually(lambda: argocd.status()["unconfirmedMoves"] == 0)
    on_first = next(name for name, shard in argocd.shards().items() if shard == 0)
    argocd.edit_cluster(on_first, annotations={"ballast.dev/pin": "0"})
    argocd.mark_reconciled("c1", seconds_ago=7200)
    # An old reconciliation wakes no loop, but a change of the policy does.
    argocd.set_policy(weights={"warning": 4})
    others = {"handover overdue": 0, "contested": 0, "two owners or none": 0, "quarantined": 0}
    checked |= expect(
        figures({"Balanced": 1, "Moves pending": 0, "Moves unconfirmed": 0, "Stuck": 1})
        | {
            "Reassignments by reason": {"Fill": counted(2)},
            "Applications moved": {"Fill": counted(4)},
            "Load against the bound": by_shard(*[pytest.approx(4 / 4.4)] * 3),
            "Load by shard": by_shard(4, 4, 4),
            "Clusters by shard": by_shard(2, 2, 2),
            "Evenness of each signal": {"applications": 1, "perCluster": 1},
            "Clusters held": {"Pinned": 1},
            "Handover time": {"median": Between(0.01, 120), "95th percentile": Between(0.01, 180)},
            "Stuck clusters": {"stalled": 1, **others},
            "Stalled clusters by name": {"c1": 1},
            "Shard health": {"passing": 3, "warning": 0, "critical": 0},
            "Weight by shard": by_shard(10, 10, 10),
            "Shard count": {"in use": 3, "draining": 0, "recommended": 1},
            "Resizing": {"Stabilizing": 1},
            "Problems": {"Stalled": 1},
            "Problems now": {"Stalled": 1},
            "Decision time": {"95th percentile": Between(1e-6, 10)},
        }
    )

    # Two replicas double no sum, and promtool finds no fault with the names.
    assert leader.metric("ballast_shard_applications") == 12
    assert standby.metric("ballast_shard_applications") is None
    assert standby.metric("ballast_reassignments_total", reason="Fill") == 0
    lint = [peer("promtool"), "check", "metrics"]
    done = subprocess.run(lint, input=leader.get("/metrics").data, capture_output=True)
    assert done.returncode == 0, done.stderr

    # A shard that goes leaves no series behind.
    argocd.controller.scale(2)
    argocd.add_cluster("new")
    writes = {"new cluster": counted(1), "existing cluster": 0, "restored": 0, "failed": 0}
    checked |= expect({"Weight by shard": by_shard(10, 10), "Writes that are not moves": writes})

    # Until the sidecars run, a shared cluster is whole at home.
    home = argocd.shards()["c2"]
    argocd.set_policy(split=[{"server": server_of("c2"), "shards": [home, 1 - home]}])
    checked |= expect({"Shared clusters": {f"c2 on shard {home}": 2}})
    argocd.set_policy(split=[], suspend=True)
    expect({"Mode": {"Suspended": 1}})
    checked |= check_the_pods(argocd, expect)
    assert checked | check_the_activity(argocd, expect) == set(QUERIES)


def test_each_panel_explains_itself_and_follows_the_variables():
    assert [each["name"] for each in DASHBOARD["templating"]["list"]] == ["datasource", "namespace"]
    for panel in PANELS.values():
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
        assert panel["datasource"]["uid"] == "${datasource}"
        assert panel["gridPos"]["x"] + panel["gridPos"]["w"] <= 24
        for target in panel["targets"]:
            assert target["expr"].count("ballast_") == target["expr"].count('"$namespace"') > 0


def test_the_top_row_is_red_for_a_crash_loop():
    defaults = PANELS["Shards"]["fieldConfig"]["defaults"]
    words = defaults["mappings"][1]["options"]
    (value,) = (int(number) for number, each in words.items() if each["text"] == "Crash loop")
    reached = [step for step in defaults["thresholds"]["steps"] if (step["value"] or 0) <= value]
    assert (value, reached[-1]["color"], PANELS["Shards"]["gridPos"]["y"]) == (3, "red", 1)
