"""What the chart renders from its values."""

import json

import pytest

from tests.generated.chart import CHART, rendered, template

AUTO = {"scaling": {"mode": "Auto"}}
NO_NUDGE = {"moves": {"nudge": False}}


def policy(**spec):
    return {"policy": {"spec": spec}}


def rights(values):
    objects = rendered(values)
    return {
        f"{verb} {resource}" + (" everywhere" if kind == "ClusterRole" else "")
        for kind in ("Role", "ClusterRole")
        for rule in objects.get(kind, {}).get("rules", ())
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def reading(*resources):
    return {f"{verb} {resource}" for resource in resources for verb in ("list", "watch")}


@pytest.fixture(scope="module")
def observing():
    return rights(policy(mode="Observe"))


def test_observing_writes_only_ballasts_own_objects(observing):
    read = reading("shardpolicies", "secrets", "configmaps", "pods", "applications")
    assert observing == read | reading("statefulsets", "deployments") | {
        *("create configmaps", "update configmaps", "delete configmaps"),
        *("get leases", "create leases", "update leases"),
        *("create events", "patch shardpolicies/status"),
    }


@pytest.mark.parametrize(
    ("values", "gained"),
    [
        ({}, {"patch secrets", "patch applications"}),
        (policy(**NO_NUDGE), {"patch secrets"}),
        (
            policy(**AUTO, **NO_NUDGE),
            {"patch secrets", "patch statefulsets", "patch argocds", *reading("argocds")},
        ),
        (policy(mode="Observe", **AUTO), reading("argocds")),
        (policy(mode="Observe", weights={"nodeLabel": "size"}), reading("nodes everywhere")),
        (
            policy(mode="Observe") | {"rbac": {"applicationsInAnyNamespace": True}},
            reading("applications everywhere", "appprojects"),
        ),
    ],
)
def test_each_right_comes_only_with_its_feature(observing, values, gained):
    assert rights(values) - observing == gained


def test_the_role_names_a_configmap_for_each_shard_that_auto_may_add():
    values = policy(scaling={"mode": "Auto", "maxShards": 150}) | {"rbac": {"scalableNames": ["a"]}}
    rules = rendered(values)["Role"]["rules"]
    names = {name for rule in rules for name in rule.get("resourceNames", ())}
    assert {"ballast-shard-0", "ballast-shard-149"} <= names and "ballast-shard-150" not in names
    scaling = [r for r in rules if r["resources"] in (["statefulsets"], ["argocds"])]
    assert [r["resourceNames"] for r in scaling if "patch" in r["verbs"]] == [["a"], ["a"]]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replicaCount": 1}, "replicaCount"),
        ({"dns": {"enable": True}}, "enable"),
        (policy(moves={"maxPerIntervall": 1}), "maxPerIntervall"),
        (policy(shardSettings=[{"shard": 1, "drian": True}]), "drian"),
        (policy(load={"cachedObjects": "0,01"}), "cachedObjects"),
        (policy(mode="observe"), "mode"),
        (policy(maxLoadPercent=99), "maxLoadPercent"),
        ({"prometheusRule": {"disabled": ["NoSuchAlert"]}}, "disabled"),
        ({"networkPolicy": {"apiServerPorts": None}}, "apiServerPorts"),
    ],
)
def test_a_mistyped_value_is_refused_by_name(values, named):
    done = template(values)
    assert done.returncode and "schema" in done.stderr and named in done.stderr


def test_the_network_policy_opens_the_api_server_and_the_controllers_metrics():
    egress = rendered({"networkPolicy": {"enabled": True}})["NetworkPolicy"]["spec"]["egress"]
    assert [each["port"] for rule in egress for each in rule["ports"]] == [443, 6443, 8082]


def test_the_usual_knobs_reach_the_pod_and_cannot_break_its_selector():
    knobs = {
        "imagePullSecrets": [{"name": "registry"}],
        "priorityClassName": "high",
        "nodeSelector": {"pool": "true"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "topologySpreadConstraints": [{"topologyKey": "rack"}],
    }
    labels = {"commonLabels": {"team": "1", "app.kubernetes.io/name": "x"}, "podLabels": {"a": "b"}}
    digest = "sha256:" + "0" * 64
    objects = rendered(knobs | labels | {"replicas": 1, "image": {"digest": digest}})
    deployment = objects["Deployment"]["spec"]
    pod = deployment["template"]
    assert knobs.items() <= pod["spec"].items()
    assert pod["spec"]["containers"][0]["image"] == f"argocd-ballast@{digest}"
    wanted = deployment["selector"]["matchLabels"] | {"team": "1", "a": "b"}
    assert wanted.items() <= pod["metadata"]["labels"].items()
    assert all(each["metadata"]["labels"]["team"] == "1" for each in objects.values())
    assert "PodDisruptionBudget" not in objects


def test_monitoring_objects_fit_the_service_and_the_namespace():
    rule = {"alertLabels": {"team": "a"}, "disabled": ["BallastDown"], "runbookUrl": "https://r"}
    on = {"enabled": True}
    objects = rendered({"serviceMonitor": on, "prometheusRule": on | rule}, namespace="other")
    monitor, service = objects["ServiceMonitor"]["spec"], objects["Service"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    rules = objects["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert rules[0]["alert"] == "BallastNoLeader"
    for each in rules:
        assert each["expr"].count("ballast_") == each["expr"].count('namespace="other"') > 0
        assert each["labels"].keys() == {"team", "severity"}
        assert each["annotations"]["runbook_url"] == f"https://r#{each['alert'].lower()}"
    shipped = json.loads(objects["ConfigMap"]["data"]["ballast.json"])
    assert shipped == json.loads((CHART / "files/dashboard.json").read_text())


def test_no_template_needs_a_cluster_so_argo_cd_can_render_it():
    """Capabilities are fine, since Argo CD passes on the API versions of the destination."""
    for path in (CHART / "templates").iterdir():
        for word in ("lookup", "pre-install", "pre-upgrade", "post-", "randAlpha"):
            assert word not in path.read_text(), path


def test_an_uninstall_is_checked_only_under_a_ceiling():
    assert "Job" not in rendered(policy(**AUTO))
    job = rendered(policy(scaling={"ceiling": 32}))["Job"]
    assert job["metadata"]["annotations"]["helm.sh/hook"] == "pre-delete"
    assert job["spec"]["template"]["spec"]["containers"][0]["args"] == ["release", "--dry-run"]


def test_the_pod_names_no_user_so_that_openshift_may_choose_one():
    context = rendered({})["Deployment"]["spec"]["template"]["spec"]["securityContext"]
    assert context["runAsNonRoot"] and not context.keys() & {"runAsUser", "runAsGroup"}
