"""A fault stays with the object that has it, and is named for what it is."""

import json
import random
import sys
from base64 import b64encode
from pathlib import Path

import pytest

from ballast.demo.api import RequestFailed as Refused
from ballast.demo.api import in_parallel
from ballast.demo.argocd import server_of
from ballast.kube.api import ApiError, Status
from ballast.kube.lease import REPORT_BEHIND
from ballast.kube.reflector import MAX_PAGE_BYTES, PAGE_SIZE
from ballast.operator.troubles import of_save
from tests.support import manifests
from tests.support.admission import denying
from tests.support.faults import STATE
from tests.support.proxy import WRITES
from tests.support.sabotage import Sabotage
from tests.support.waiting import consistently, eventually

NESTED = Path(__file__).parents[1] / "data" / "cases" / "nested-application.json"


@pytest.fixture
def deep_stack():
    """For this process's own JSON."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(20_000)
    yield
    sys.setrecursionlimit(before)


@pytest.fixture
def fleet(argocd):
    argocd.install(shards=2)
    argocd.add_cluster("a", apps=2)
    argocd.set_policy()
    return argocd


def problems(argocd):
    return "\n".join(argocd.status().get("problems", ()))


def test_a_nested_application_is_named_and_counted_in_a_list_and_in_a_watch(
    deep_stack, fleet, start_operator, ballast
):
    app = json.loads(NESTED.read_text())
    fleet.create("applications", app)
    operator = start_operator(wait="/readyz")
    eventually(lambda: f"{fleet.namespace}/nested: it is nested" in problems(fleet))
    fleet.create("applications", app | {"metadata": {"name": "later"}})
    eventually(lambda: f"{fleet.namespace}/later: it is nested" in problems(fleet))
    fleet.add_cluster("b")
    eventually(lambda: fleet.shards()["b"] in range(2) and fleet.status()["applications"] == 4)
    assert fleet.holds("Ready") and "Traceback" not in operator.log()
    assert "/nested: it is nested" in ballast("plan").err

    fleet.delete("applications", "nested")
    eventually(lambda: "/nested:" not in problems(fleet) and fleet.status()["applications"] == 3)


def test_no_kind_passes_for_absent_because_it_is_nested(deep_stack, fleet, start_operator, ballast):
    fields = {}
    for _ in range(1500):
        fields = {"f:x": fields}

    def nest(plural, name):
        entry = {"manager": "deep", "operation": "Update", "fieldsType": "FieldsV1"}
        found = fleet.get(plural, name)
        entry |= {"apiVersion": found["apiVersion"], "fieldsV1": fields}
        managers = [*found["metadata"]["managedFields"], entry]
        fleet.patch(plural, name, {"metadata": {"managedFields": managers}})

    workload = fleet.controller.workload()["metadata"]["name"]
    nest("secrets", "a")
    nest("statefulsets", workload)
    operator = start_operator(wait="/readyz")
    eventually(lambda: fleet.holds("Ready") and fleet.shards()["a"] in range(2))
    nest("pods", f"{workload}-0")
    nest("shardpolicies", "default")
    nest("configmaps", "ballast-state")
    for kind in ("Secret", "StatefulSet", "Pod", "ShardPolicy", "ConfigMap"):
        eventually(lambda kind=kind: f"UnreadableObject: {kind} " in reasons(ballast))
    assert (fleet.status()["shards"], fleet.status()["clusters"]) == (2, 1)
    assert "is draining" in ballast("drain", 1).out
    assert operator.running and "Traceback" not in operator.log()


def reasons(ballast):
    found = ballast("status", "-o", "json").json()["problems"]
    return "\n".join(f"{p['reason']}: {p['about']['kind']} {p['about']['name']}" for p in found)


def test_a_controller_pod_that_cannot_be_read_is_not_a_lost_shard(fleet, start_operator):
    start_operator(wait="/readyz")
    pod = fleet.controller.pods()[0]["metadata"]["name"]
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": "0000-06-01T00:00:00Z"}
    fleet.patch("pods", f"{pod}/status", {"status": {"conditions": [ready]}})
    eventually(lambda: fleet.condition("Ready")["reason"] == "UnreadableObject")
    assert f"Pod {pod}: it cannot be read" in fleet.condition("Ready")["message"]
    fleet.controller.set_pod(0)
    # The stand-in pods serve no metrics, so advice about that may come at any time.
    eventually(lambda: fleet.holds("Ready") and fleet.condition("Degraded")["status"] == "False")
    assert f"Pod {pod}: it cannot be read" not in problems(fleet)


def test_an_exception_in_a_decision_makes_it_not_ready_and_it_lives_and_writes_nothing(
    fleet, start_operator, proxy, tmp_path
):
    sabotage = Sabotage(tmp_path)
    sabotage.fail.touch()
    operator = start_operator(kubeconfig=proxy.kubeconfig, program=sabotage.program)

    def says_why():
        assert fleet.condition("Ready")["reason"] == "InternalError"
        assert "ZeroDivisionError" in fleet.condition("Ready")["message"]
        assert [operator.get(path).status for path in ("/healthz", "/readyz")] == [200, 503]

    eventually(says_why)
    consistently(lambda: not proxy.seen(WRITES, f"/secrets/|{STATE}"), 1)
    assert not fleet.find("configmaps", "ballast-state")
    sabotage.fail.unlink()
    eventually(lambda: fleet.holds("Ready") and fleet.shards()["a"] in range(2))

    sabotage.fail.touch()
    fleet.add_apps("a", 1)
    eventually(says_why)
    fleet.add_cluster("b")
    consistently(lambda: fleet.shards()["b"] is None, 1)
    assert operator.log().count("Traceback") == 2
    assert operator.stop() == 0


def test_an_exception_while_rendering_is_reported_and_stops_no_write(
    fleet, start_operator, tmp_path
):
    sabotage = Sabotage(tmp_path, "ballast.operator.publisher", "published")
    operator = start_operator(program=sabotage.program)

    def behind():
        return fleet.get("leases", "ballast")["metadata"]["annotations"][REPORT_BEHIND]

    eventually(lambda: fleet.holds("Ready") and not behind())
    sabotage.fail.touch()
    fleet.add_cluster("b")
    eventually(lambda: fleet.condition("Degraded")["reason"] == "InternalError")
    eventually(lambda: "ZeroDivisionError" in behind() and "ZeroDivisionError" in problems(fleet))
    fleet.add_cluster("c")
    eventually(lambda: fleet.shards()["c"] in range(2) and fleet.status()["clusters"] == 3)
    assert fleet.holds("Ready") and operator.get("/readyz").status == 200
    assert fleet.published().keys() == {"a"}

    sabotage.fail.unlink()
    eventually(lambda: fleet.published().keys() == {"a", "b", "c"})
    eventually(lambda: "ZeroDivisionError" not in problems(fleet) and not behind())
    assert operator.log().count("Traceback") == 1


def test_an_exception_while_rendering_the_status_still_shows_in_it(fleet, start_operator, tmp_path):
    sabotage = Sabotage(tmp_path, "ballast.views.status", "_waiting_lines")
    sabotage.fail.touch()
    operator = start_operator(program=sabotage.program)
    eventually(lambda: fleet.condition("Degraded")["reason"] == "InternalError")
    sabotage.fail.unlink()
    eventually(lambda: fleet.status()["clusters"] == 1 and not fleet.holds("Degraded"))
    assert operator.log().count("Traceback") == 1


@pytest.mark.parametrize(
    "label", ["example.com./capacity", "-a.com/b", "a..b/c", "x" * 64, "a" * 254 + "/b"]
)
def test_the_crd_refuses_a_node_label_that_no_selector_can_hold(argocd, label):
    with pytest.raises(Refused, match="nodeLabel"):
        argocd.set_policy(weights={"nodeLabel": label})
    with pytest.raises(Refused, match="400"):
        argocd.items("pods", labelSelector=label)
    argocd.set_policy(weights={"nodeLabel": "a" * 253 + "/" + "b" * 63})


def test_a_lasting_4xx_is_not_an_outage(fleet, proxy, start_operator):
    start_operator(kubeconfig=proxy.kubeconfig, wait="/readyz")
    proxy.fail(400, "GET|WATCH", "/nodes")
    fleet.set_policy(weights={"nodeLabel": "example.com/capacity"})
    eventually(lambda: fleet.condition("Ready")["reason"] == "RequestRefused")
    assert "spec.weights.nodeLabel" in fleet.condition("Ready")["message"]
    proxy.heal()
    eventually(lambda: fleet.holds("Ready"))


def test_a_state_that_admission_denies_is_not_called_too_large(fleet, start_operator):
    start_operator(wait="/readyz")
    eventually(lambda: fleet.holds("Balanced") and fleet.shards()["a"] in range(2))

    def denied():
        try:
            fleet.patch("configmaps", "ballast-state", {}, dryRun="All")
        except Refused:
            return True
        return False

    with denying(fleet, "configmaps", "ballast-state"):
        eventually(denied)
        fleet.add_cluster("b")
        eventually(lambda: fleet.condition("Ready")["reason"] == "RequestRefused")
        assert "frozen" in fleet.condition("Ready")["message"]
    eventually(lambda: fleet.holds("Ready") and fleet.shards()["b"] in range(2))


def test_the_api_servers_own_answer_to_a_large_state_is_called_too_large(argocd):
    packed = b64encode(random.Random(1).randbytes(2**20 + 1)).decode()
    with pytest.raises(Refused) as refused:
        argocd.create("configmaps", {"metadata": {"name": "big"}, "binaryData": {"a": packed}})
    error = ApiError(Status(refused.value.status, "", str(refused.value)))
    assert of_save(error, lasting=False).reason == "StateTooLarge"


def test_a_page_of_large_applications_is_read_in_smaller_ones(fleet, proxy, start_operator):
    size = 1_000_000
    count = MAX_PAGE_BYTES // size + 3

    def add(number):
        app = manifests.application(f"large-{number}", {"server": server_of("a")})
        app["spec"]["info"] = [{"name": "padding", "value": "x" * size}]
        fleet.create("applications", app)

    in_parallel(add, range(count))
    start_operator(kubeconfig=proxy.kubeconfig)
    eventually(lambda: fleet.status()["applications"] == count + 2, 90)
    limits = [int(each.query["limit"]) for each in proxy.seen("GET", r"applications\?")]
    assert limits[0] == PAGE_SIZE and limits[-1] * size < MAX_PAGE_BYTES
