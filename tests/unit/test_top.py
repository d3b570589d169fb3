"""`ballast top`: from the pods' pages, through the report, to the rows and the findings."""

import json
import re
from collections import Counter
from fnmatch import fnmatch

import msgspec
import pytest
import yaml

from ballast.discovery.applications import decode_application
from ballast.discovery.credentials import has_credential, server_url
from ballast.discovery.logs import read_log
from ballast.model.messages import timestamp
from ballast.model.names import LOCAL_SERVER, SKIP_RECONCILE
from ballast.model.stored import REPORT
from ballast.model.top import Evidence, Order
from ballast.views.configmaps import published
from ballast.views.gauges import GAUGES
from ballast.views.report import explanation
from ballast.views.tables import spread
from ballast.views.top import top_text
from ballast.whatif.argo_values import ArgoValues
from ballast.whatif.top import make_top
from tests.support.scraping import INTERVAL, ScrapedWorld, page
from tests.support.world import START, World, server_of

WIDGET = "Widget.noise.example.org"
IN_FORCE = "# ours\n- apiGroups: [cilium.io]\n  kinds: [CiliumIdentity]\n"
SETTINGS = Evidence({"resource.exclusions": IN_FORCE})


class BusyWorld(ScrapedWorld):
    """`events` are by cluster and kind, a second. `reconciles` are by cluster, a minute."""

    def __init__(self, **spec):
        super().__init__(2, **spec)
        self.add_all({"a": 4, "b": 4, "c": 4, "d": 4}, {"a": 0, "b": 0, "c": 1, "d": 1})
        for name in "abcd":
            self.edit_apps(name, kinds=frozenset({"Deployment.apps", "Rollout.argoproj.io"}))
        self.events = {(name, "Pod"): 1 for name in "abcd"}
        self.reconciles = dict.fromkeys("abcd", 2)
        self.queued, self.lost, self.seconds_each = Counter(), set(), 0.1

    def page_of(self, shard):
        names = [name for name, at in self.shards().items() if at == shard]
        lines = []
        for (name, kind), rate in self.events.items():
            if name in names:
                self.totals[name, kind] += rate * INTERVAL
                self.totals[shard] += 0.0005 * rate * INTERVAL
                plain, _, group = kind.partition(".")
                labels = f'group="{group}",kind="{plain}",server="{server_of(name)}"'
                lines.append(f"argocd_cluster_events_total{{{labels}}} {self.totals[name, kind]:e}")
        for name in names:
            self.totals[name] += self.reconciles[name] * INTERVAL / 60
            self.totals[shard] += 0.01 * self.reconciles[name] * INTERVAL / 60
            labels = f'dest_server="{server_of(name)}",namespace="argocd"'
            lines.append(f"argocd_app_reconcile_count{{{labels}}} {self.totals[name]}")
        lines.append(f"process_cpu_seconds_total {self.totals[shard]:.3f}")
        lines.append(f'workqueue_depth{{name="app_reconciliation_queue"}} {self.queued[shard]}')
        seconds = {name: self.totals[name] * self.seconds_each for name in names}
        text = page(dict.fromkeys(names, 100), seconds, names * 4) + "\n".join(lines) + "\n"
        for name in self.lost:
            status = f'k8s_version="1.33",server="{server_of(name)}"}}'
            text = text.replace(f"{status} 1", f"{status} 0")
        return text

    def scrape(self, rounds=7):
        for _ in range(rounds):
            self.now += INTERVAL
            for shard in self.ordinals():
                self.show(shard, self.page_of(shard))
            self.reconcile()
            self.run()
        return self

    def top(self, seen=SETTINGS, order=Order.MEMORY, shard=None):
        stored = REPORT.encode(self.report)
        report = REPORT.decode(stored["data"] | stored["binaryData"])
        return make_top(report, "Report", order, shard, seen)

    def finding(self, seen=SETTINGS):
        (found,) = self.top(seen).findings
        return found


def noisy(kind=WIDGET):
    world = BusyWorld()
    world.events["b", kind] = 100
    return world.scrape()


def restless():
    world = BusyWorld()
    world.reconciles["c"] = 300
    return world.scrape()


def exclusions(top):
    return yaml.safe_load(top.helm_values["configs"]["cm"]["resource.exclusions"])


def test_a_row_has_the_rates_of_its_cluster_and_a_pod_their_sum():
    top = noisy().top(order=Order.EVENTS)
    first, pod = top.clusters[0], top.pods[0]
    assert (first.name, first.shards, first.signals.events) == ("b", (0,), 101)
    assert first.signals.busiest_kinds == {WIDGET: 100, "Pod": 1} and first.signals.reachable
    assert (first.signals.reconcile_seconds, first.signals.cached_objects) == (0.2, 100)
    assert (pod.signals.events, pod.signals.applications, pod.queued) == (102, 8, 0)
    assert pod.cpu == pytest.approx(0.052, abs=0.001) and 0.85 < first.cpu / pod.cpu < 1


def test_the_order_and_the_shard_are_those_that_are_asked_for():
    world = restless()
    assert world.top(order=Order.CPU).clusters[0].name == "c"
    only = world.top(shard=0)
    assert [row.name for row in only.clusters] == ["a", "b"] and not only.findings


def test_a_calm_fleet_has_no_finding_and_its_configmaps_stand_still():
    world = BusyWorld().scrape()
    before = list(published(world.report))
    world.events["a", "Pod"], world.reconciles["a"] = 1.2, 3
    assert not world.scrape(12).top().findings
    assert list(published(world.report)) == before


def test_a_rate_is_unknown_until_it_has_been_measured():
    top = BusyWorld().scrape(1).top()
    assert {row.signals.events for row in top.clusters} == {None} == {top.pods[0].cpu}
    assert top.clusters[0].signals.cached_objects == 100


def test_a_counter_that_is_reset_gives_no_negative_rate():
    world = BusyWorld().scrape(4)
    world.totals.clear()
    assert {row.signals.events for row in world.scrape(3).top().clusters} == {1}


def test_a_noisy_kind_is_excluded_in_its_cluster_alone_and_the_entries_in_force_stay():
    top = noisy().top()
    (found,) = top.findings
    assert (found.reason, found.clusters) == ("NoisyKind", ("b",)) and "88%" in found.gain
    added = {"apiGroups": ["noise.example.org"], "kinds": ["Widget"], "clusters": [server_of("b")]}
    assert exclusions(top) == [*yaml.safe_load(IN_FORCE), added]
    text = top_text(top, Order.MEMORY)
    assert yaml.safe_load(text[text.index("# Values") :] + "\n") == top.helm_values
    assert "rebuild every cache" in text and f"prune any {WIDGET}" in text


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("Pod", "Kubernetes' own"),
        ("ReplicaSet.apps", "Kubernetes' own"),
        ("Ingress.networking.k8s.io", "Kubernetes' own"),
        ("AnalysisRun.argoproj.io", "child of Rollout.argoproj.io"),
        ("Certificate.cert-manager.io", "often in a resource tree"),
    ],
)
def test_a_kind_that_a_resource_tree_may_need_is_never_excluded(kind, why):
    top = noisy(kind).top()
    assert why in top.findings[0].remedy and top.helm_values is None


def test_a_kind_whose_changes_are_followed_by_reconciliations_is_not_excluded():
    world = noisy()
    world.reconciles["b"] = 30
    assert "so often" in world.scrape(8).finding().remedy and not world.top().helm_values


def test_a_kind_that_any_application_manages_is_never_excluded():
    world = noisy()
    world.edit_apps("d", 1, kinds=frozenset({WIDGET}))
    assert not world.scrape(1).top().helm_values
    world.set_apps("d", 0)
    assert world.scrape(1).top().helm_values


def application(cluster, status, annotations=None):
    metadata = {"name": "w", "namespace": "argocd", "annotations": annotations}
    spec = {"destination": {"server": server_of(cluster)}}
    document = {"metadata": metadata, "spec": spec, "status": status}
    return decode_application(json.dumps(document).encode())[1]


def failed(message, kind="ComparisonError"):
    return COMPARED | {"conditions": [{"type": kind, "message": message}]}


COMPARED = {"reconciledAt": timestamp(START)}
WITH_WIDGET = COMPARED | {"resources": [{"group": "noise.example.org", "kind": "Widget"}]}


@pytest.mark.parametrize(
    "status",
    [
        {},
        failed("no such path"),
        failed("no such project", "InvalidSpecError"),
        failed("controller is configured to ignore cluster"),
    ],
)
def test_nothing_is_excluded_beside_an_application_whose_resources_are_unknown(status):
    world = noisy()
    world.inventory.apps.put("argocd/w", application("b", status))
    world.step()
    assert "is new or has an error" in world.finding().remedy and not world.top().helm_values
    world.inventory.apps.put("argocd/w", application("b", COMPARED))
    world.step()
    assert world.top().helm_values


@pytest.mark.parametrize(
    "later",
    [
        application("d", failed("no such path")),
        application("d", WITH_WIDGET, {SKIP_RECONCILE: "1"}),
    ],
)
def test_a_kind_stays_managed_while_its_application_fails_or_is_skipped(later):
    world = noisy()
    for app, excluded in ((application("d", WITH_WIDGET), False), (later, False), (None, True)):
        world.inventory.apps.put("argocd/w", app)
        world.step()
        assert bool(world.top().helm_values) is excluded


def test_a_hook_that_is_first_seen_in_a_failed_comparison_counts_beside_the_earlier_kinds():
    apps = World(2).inventory.apps
    hook = {"operationState": {"syncResult": {"resources": [{"group": "x.io", "kind": "Hook"}]}}}
    for status in (WITH_WIDGET, failed("no such path") | hook):
        apps.put("argocd/w", application("d", status))
    assert apps.managed_kinds() == {WIDGET, "Hook.x.io"}


def test_an_exclusion_in_the_local_cluster_also_names_the_address_that_the_watches_go_by():
    values = ArgoValues({}, "https://10.96.0.1:443")
    values.exclude(WIDGET, [LOCAL_SERVER])
    (entry,) = yaml.safe_load(values.for_helm()["configs"]["cm"]["resource.exclusions"])
    assert entry["clusters"] == ["https://10.96.0.1:443", LOCAL_SERVER]
    values = ArgoValues({})
    assert "default/kubernetes" in values.exclude(WIDGET, [LOCAL_SERVER]) and not values.for_helm()


def test_the_kinds_of_hooks_count_as_managed():
    status = {
        "resources": [{"kind": "Service"}],
        "operationState": {"syncResult": {"resources": [{"group": "x.io", "kind": "Hook"}]}},
    }
    _, app = decode_application(json.dumps({"metadata": {}, "status": status}).encode())
    assert app.traits.kinds == {"Service", "Hook.x.io"}


@pytest.mark.parametrize(
    "settings", [None, {"resource.exclusions": "{"}, {"resource.exclusions": "a: b"}]
)
def test_no_values_replace_entries_that_cannot_be_read(settings):
    assert noisy().top(Evidence(settings)).helm_values is None


def test_a_url_stays_text_in_its_pattern_and_a_credential_matches_any():
    values = ArgoValues({})
    values.exclude(WIDGET, ["https://[::1]?part=*", "https://redacted-0123456789@a.invalid"])
    masked, literal = yaml.safe_load(values.for_helm()["configs"]["cm"]["resource.exclusions"])[0][
        "clusters"
    ]
    assert literal == r"https://\[::1\]\?part=\*" and fnmatch("https://me:secret@a.invalid", masked)


@pytest.mark.parametrize("rounds", [1, 2, 3])
def test_a_burst_is_no_finding(rounds):
    world = BusyWorld()
    world.events["a", "Service"], world.events["a", "Pod"] = 8, 8
    world.scrape(3)
    world.events["a", WIDGET], world.reconciles["c"] = 500, 900
    world.scrape(rounds)
    world.events["a", WIDGET], world.reconciles["c"] = 0, 2
    for _ in range(8):
        assert not world.scrape(1).top().findings


def test_a_finding_goes_within_four_minutes_of_its_cause():
    world = noisy()
    world.events["b", WIDGET] = 0
    assert not world.scrape(8).top().findings


def test_a_finding_goes_even_if_every_fourth_scrape_fails():
    world = noisy()
    world.events["b", WIDGET] = 0
    for number in range(12):
        world.now += INTERVAL
        for shard in world.ordinals():
            text = world.page_of(shard)
            world.show(shard, None if number % 4 == 1 else text)
        world.reconcile()
        world.run()
    assert world.cluster("b").signals.events == 1 and not world.top().findings


def log_of(application, times, kind="", as_json=True, server="https://c.invalid"):
    done = {"application": application, "dest-server": server, "msg": "Reconciliation completed"}
    cause = {"application": application, "api-version": "apps/v1", "kind": kind, "name": "web"}
    cause["msg"] = "Requesting app refresh caused by object update"
    entries = [done, cause][: 2 if kind else 1] * times
    as_text = (
        " ".join(f"{k}={json.dumps(v) if ' ' in v or ':' in v else v}" for k, v in e.items())
        for e in entries
    )
    return "\n".join(map(json.dumps, entries) if as_json else as_text) + "\n"


@pytest.mark.parametrize("as_json", [True, False])
def test_the_log_names_the_application_that_never_rests_and_what_sets_it_off(as_json):
    log = log_of("calm", 2, as_json=as_json) + log_of("shop", 400, "Deployment", as_json)
    log += log_of("elsewhere", 900, as_json=as_json, server=server_of("d"))
    key = "resource.customizations.ignoreResourceUpdates.apps_Deployment"
    top = restless().top(Evidence({key: "jqPathExpressions: [.spec.x]"}, {1: read_log(log)}))
    (found,) = top.findings
    assert found.message == "Application shop of c is reconciled without end."
    assert "400 times" in found.evidence[1] and "Deployment.apps web" in found.evidence[1]
    kept = {"jqPathExpressions": [".spec.x"], "jsonPointers": ["/status"]}
    assert yaml.safe_load(top.helm_values["configs"]["cm"][key]) == kept


def test_a_status_that_is_ignored_already_is_not_proposed_again():
    settings = {"resource.customizations.ignoreResourceUpdates.all": "jsonPointers: [/status]"}
    top = restless().top(Evidence(settings, {1: read_log(log_of("shop", 400, "Deployment"))}))
    assert top.helm_values is None and "ignored already" in top.findings[0].remedy


def test_two_loops_of_one_kind_share_one_proposal():
    values = ArgoValues({})
    for cluster in "ab":
        assert "values below" in values.ignore_updates("Deployment.apps", "web", cluster)
    assert len(values.losses) == 1


def test_without_the_log_the_cluster_is_named():
    found = restless().finding()
    assert found.clusters == ("c",) and "pods/log" in found.remedy
    assert found.evidence == ("300 reconciliations a minute, where its period asks for 2.0",)


def test_many_applications_that_are_each_reconciled_a_few_times_are_no_loop():
    log = "".join(log_of(f"app-{n}", 4) for n in range(100))
    assert not restless().top(Evidence({}, {1: read_log(log)})).findings


def test_no_credential_leaves_the_log():
    url = "https://me:hunter2@a.invalid"
    (entry,) = read_log(log_of("shop", 1, server=url))
    assert entry.destination == "https://redacted@a.invalid" != server_url(url)


def test_a_cluster_out_of_reach_is_named_with_the_time_that_it_holds_the_workers():
    world = BusyWorld()
    world.lost.add("d")
    found = world.scrape().finding()
    assert (found.reason, found.clusters) == ("Unreachable", ("d",)) and "0.2 s" in found.gain


def test_a_queue_that_never_drains_is_a_finding_and_one_that_does_is_none():
    world = BusyWorld()
    world.queued[1] = 40
    assert world.scrape().finding().reason == "Backlog"
    world.queued[1] = 0
    world.scrape(1)
    world.queued[1] = 40
    assert not world.scrape(3).top().findings


def test_a_pod_that_finishes_nothing_in_its_queue_is_not_passing_and_keeps_its_clusters():
    world = BusyWorld().scrape()
    before = world.shards()
    world.queued[1], world.reconciles["c"], world.reconciles["d"] = 3, 0, 0
    assert world.scrape(30).finding().reason == "Stopped"
    assert world.report.shards[1].health == "warning" and world.problems("ShardStopped")
    world.add("new", apps=0)
    world.reconciles["new"] = 0
    assert world.scrape(1).shards() == before | {"new": 0}
    world.queued[1], world.reconciles["c"] = 0, 2
    assert world.scrape(8).report.shards[1].health == "passing"


def test_a_pod_works_even_if_its_page_does_not_name_the_clusters_of_its_applications():
    class Nameless(BusyWorld):
        def page_of(self, shard):
            return re.sub(r'(app_info.*dest_server=")[^"]*', r"\1", super().page_of(shard))

    world = Nameless()
    world.queued[0], world.reconciles["a"] = 20, 300
    assert world.scrape(12).report.shards[0].health == "passing"
    assert world.finding().reason == "Backlog"
    world.reconciles["a"] = world.reconciles["b"] = 0
    assert world.scrape(12).report.shards[0].health == "warning"


def test_a_pod_that_has_reconciled_nothing_for_three_periods_is_not_passing():
    world = BusyWorld()
    world.edit_apps("c", reconciled_at=START)
    for seconds, health in ((400, "passing"), (30, "warning")):
        world.run(seconds, reconciling=False, each=lambda: world.reconcile("a"))
        assert [each.health for each in world.report.shards] == ["passing", health]
    world.reconcile("d")
    assert world.run().shards[1].health == "passing"


def test_every_output_shows_the_same_figures():
    world = noisy()
    report, signals = world.report, world.top(order=Order.EVENTS).clusters[0].signals
    assert f"101.0 events a second ({WIDGET} 100.0, Pod 1.0)" in explanation(world.cluster("b"))
    data = next(published(report))[2]["data"]
    assert json.loads(data["clusters.json"])[1]["signals"] == msgspec.to_builtins(signals)
    assert (
        "101.0" in data["summary"] and json.loads(data["activity.json"])["signals"]["events"] == 102
    )
    gauges = {each.name: dict(each.samples(report)) for each in GAUGES}
    assert gauges["cluster_events_per_second"]["b", "0"] == 101
    assert gauges["kind_events_per_second"]["b", WIDGET] == 100
    *_, objects, seconds = spread(((c.applied, c.signals) for c in report.clusters), (0, 1))
    assert (objects.total, seconds.total) == (400, 0.8)


def test_the_series_are_bounded():
    world = BusyWorld()
    for number in range(150):
        world.add(f"n{number}", apps=1, shard=number % 2, ours=True)
        world.reconciles[f"n{number}"] = 1
        world.events |= {(f"n{number}", f"K{kind}"): 1 for kind in range(5)}
    report = world.scrape(3).report
    assert max(len(list(each.samples(report))) for each in GAUGES) == 100


def test_the_events_of_argo_cds_own_applications_are_no_finding():
    assert not noisy("Application.argoproj.io").top().findings


def test_a_pod_has_not_stopped_because_a_cluster_comes_back_from_a_rest():
    world = World(2)
    world.add_all({"a": 1, "b": 1}, {"a": 0, "b": 1})
    world.edit("b", skipped=True)
    world.run(3600, reconciling=False, each=lambda: world.reconcile("a"))
    world.edit("b", skipped=False)
    assert world.run().shards[1].health == "passing"


@pytest.mark.parametrize(
    ("url", "holds"),
    [
        ("https://bob:hunter2@h", True),
        ("https://h?code=hunter2", True),
        (r"https://h\?cluster=abc", False),
    ],
)
def test_an_exclusion_with_a_credential_is_known_so_that_it_is_not_printed(url, holds):
    assert has_credential(f"- clusters: ['{url}', 'https://*']") is holds


def test_a_pods_row_is_the_sum_of_its_clusters_rows_right_after_a_move():
    world = noisy()
    world.annotate("b", {"pin": 1})
    top = world.scrape(1).top()
    for pod in top.pods:
        rows = [row.signals for row in top.clusters if row.shards == (pod.shard,)]
        assert pod.signals.applications == sum(each.applications for each in rows)
        assert pod.signals.events == sum(each.events or 0 for each in rows)


def test_a_pod_that_has_finished_nothing_since_it_started_is_not_told_to_add_workers():
    world = BusyWorld()
    world.queued[1], world.reconciles["c"], world.reconciles["d"] = 22, 0, 0
    assert world.scrape(3).finding().reason == "Stopped"


def test_workers_that_wait_long_over_each_application_are_a_finding():
    world = BusyWorld()
    world.seconds_each = 30
    assert {each.reason for each in world.scrape().top().findings} == {"SlowReconciles"}
