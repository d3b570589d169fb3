"""Bad objects get one message each, and a view that is not whole is never an empty fleet."""

import pytest

from ballast.demo.api import path_of
from ballast.demo.argocd import server_of
from ballast.views.crd import fields, schema
from tests.support.control_plane import ControlPlane
from tests.support.proxy import WRITES
from tests.support.rbac import rule, token_with
from tests.support.waiting import consistently, eventually


def test_each_bad_object_is_named_once_and_the_fleet_carries_on(argocd, start_operator):
    argocd.install(shards=2)
    argocd.set_policy()
    argocd.add_cluster("good", apps=2)
    argocd.add_cluster("no-server", data={"server": None})
    argocd.add_cluster("not-text", data={"server": b"\xff\xfe"})
    argocd.add_cluster("bad-config", data={"config": "{"})
    argocd.add_cluster("escapes", data={"name": "evil\x1b[31m\nERROR forged"})
    argocd.add_app("none", {})
    argocd.add_app("two", {"name": "good", "server": server_of("good")})
    argocd.add_app("unknown", {"name": "nowhere"})
    operator = start_operator(wait="/readyz")
    eventually(lambda: argocd.holds("Ready"))
    argocd.set_policy("another", mode="Observe")
    argocd.add_cluster("later", shard="abc", data={"name": "later\nERROR forged"})

    named = [f"Secret {name}:" for name in ("no-server", "not-text", "bad-config")]
    named += [f"Application {argocd.namespace}/{name}:" for name in ("none", "two", "unknown")]
    named += ["ShardPolicy another:"]

    def of_input():
        # The stand-in pods have no metrics, which is told after the first scrape.
        return [line for line in argocd.status()["problems"] if not line.startswith("Pod ")]

    eventually(lambda: len(of_input()) == len(named))
    eventually(lambda: argocd.shards()["later"] in range(2) and "forged" in operator.log())
    for name in named:
        assert sum(line.startswith(name) for line in argocd.status()["problems"]) == 1
        assert operator.log().count(name) == 1
    assert argocd.holds("Ready") and argocd.holds("Degraded")
    assert argocd.shards()["good"] in range(2) and argocd.shards()["bad-config"] is None
    eventually(lambda: argocd.condition("Ready", "another")["reason"] == "DuplicatePolicy")
    summaries = "".join(each["data"]["summary"] for each in argocd.shard_configmaps().values())
    for text in (operator.log(), summaries):
        assert "\x1b" not in text and "\nERROR" not in text

    argocd.delete("shardpolicies", "default")
    eventually(lambda: argocd.condition("Ready", "another")["reason"] == "Observing")


def test_a_forbidden_list_is_named_and_mended_without_a_restart(plane, argocd, start_operator):
    argocd.install(shards=2)
    argocd.add_cluster("a", apps=3)
    argocd.set_policy()
    groups = ["", "apps", "ballast.dev", "coordination.k8s.io"]
    rules = [rule("*", "*") | {"apiGroups": groups}]
    token = token_with(argocd, rules)
    operator = start_operator(kubeconfig=plane.kubeconfig(argocd.namespace, token=token))
    eventually(lambda: argocd.condition("Ready")["reason"] == "Forbidden")
    assert "applications is forbidden" in argocd.condition("Ready")["message"]
    assert "applications is forbidden" in operator.log() and operator.get("/readyz").status == 503
    assert argocd.shards() == {"a": None} and not argocd.shard_configmaps()

    argocd.patch("roles", "limited", {"rules": [*rules, rule("*", "list watch", "argoproj.io")]})
    eventually(lambda: argocd.holds("Ready") and argocd.status()["applications"] == 3)


def test_an_unfinished_list_plans_nothing(argocd, start_operator, proxy):
    argocd.install(shards=2)
    argocd.add_cluster("a", apps=3)
    argocd.set_policy()
    held = proxy.hold("GET", "/applications")
    operator = start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: held.hits)
    consistently(lambda: all("/leases" in each.path for each in proxy.seen(WRITES)))
    assert operator.get("/readyz").status == 503
    held.lift()
    eventually(lambda: argocd.status()["applications"] == 3)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"mode": "apply"}, "Unsupported value"),
        ({"shards": 0}, "spec.shards"),
        ({"maxLoadPercent": 99}, "spec.maxLoadPercent"),
        ({"moves": {"maxPerInterval": 10_001}}, "maxPerInterval"),
        ({"moves": {"intervalSeconds": 0}}, "intervalSeconds"),
        ({"moves": {"cooldownSeconds": -1}}, "cooldownSeconds"),
        ({"weights": {"passing": 0}}, "passing"),
        ({"shardSettings": [{"shard": 0, "weights": {"warning": 65536}}]}, "warning"),
        ({"shardSettings": [{"shard": 1}, {"shard": 1}]}, "Duplicate value"),
        ({"scaling": {"minShards": 5, "maxShards": 4}}, "must not exceed maxShards"),
        ({"health": {"probe": {"path": "/healthz"}}}, "use /metrics"),
        ({"health": {"probe": {"path": "@elsewhere/"}}}, "probe.path"),
        ({"discovery": {"clusters": [{"settings": {}}]}}, "either name or matchLabels"),
    ],
)
def test_the_crd_refuses_bad_values(argocd, spec, cause):
    with pytest.raises(Exception, match=cause):
        argocd.set_policy(**spec)


def test_an_empty_spec_gets_the_documented_defaults_and_every_field_is_explained(argocd, kubectl):
    spec = argocd.set_policy()["spec"]
    assert (spec["mode"], spec["maxLoadPercent"], spec["adoptExisting"]) == ("Apply", 110, False)
    pace = {"maxPerInterval": 5, "intervalSeconds": 60, "cooldownSeconds": 600, "settleSeconds": 60}
    assert pace.items() <= spec["moves"].items()
    assert (spec["health"]["graceSeconds"], spec["weights"]) == (300, {"passing": 10, "warning": 5})
    assert (spec["discovery"]["optIn"], spec["scaling"]["mode"]) == (False, "Recommend")
    assert [path for path, field in fields(schema()) if "description" not in field] == ["metadata"]
    assert "fair share" in kubectl("explain", "shardpolicy.spec.maxLoadPercent")


class TestWithoutTheCrds:
    @pytest.fixture
    def plane(self, tmp_path):
        with ControlPlane(tmp_path / "plane") as running:
            yield running

    def test_a_missing_crd_is_not_an_empty_fleet(self, plane, argocd, start_operator):
        argocd.install(shards=2)
        argocd.add_cluster("a")
        crds = {}
        for name in ("shardpolicies.ballast.dev", "applications.argoproj.io"):
            path = path_of("customresourcedefinitions", name)
            crds[name] = {"metadata": {"name": name}, "spec": plane.api.get(path)["spec"]}
            plane.api.delete(path)
            eventually(lambda path=path: plane.api.find(path) is None)
        operator = start_operator()
        for name, crd in crds.items():
            eventually(lambda name=name: f"{name}: it is not installed" in operator.log())
            assert operator.get("/readyz").status == 503 and argocd.shards() == {"a": None}
            plane.api.create(path_of("customresourcedefinitions"), crd)
            if name.startswith("shardpolicies"):
                eventually(lambda: plane.api.find(argocd.path("shardpolicies")))
                argocd.set_policy()
                eventually(lambda: argocd.condition("Ready")["reason"] == "MissingCRD")
        eventually(lambda: argocd.holds("Ready") and argocd.shards()["a"] in range(2))
