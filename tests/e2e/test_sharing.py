"""Sharing a cluster with the real operator and commands. The pods are stand-ins."""

import json
from collections import Counter

import pytest
import yaml

from ballast.demo.argocd import server_of
from ballast.model.names import REFRESH
from ballast.model.sharing import OWNER, Sharing
from tests.generated.chart import CHART
from tests.support.admission import denying
from tests.support.rbac import token_of
from tests.support.sidecars import put_in_template
from tests.support.waiting import consistently, eventually
from tests.support.world import UNPACED

SHARING = Sharing(server_of("big"), "big", (0, 1, 2))
SPLIT = [{"server": SHARING.server, "shards": [0, 1, 2]}]


def marks(argocd):
    return [app["metadata"].get("annotations", {}) for app in argocd.apps("big")]


def parts(argocd):
    return Counter(SHARING.owner(each.get(OWNER)) for each in marks(argocd))


@pytest.fixture(autouse=True)
def fleet(argocd):
    argocd.install(3)
    argocd.add_cluster("big", shard=0)
    argocd.add_apps("big", 6)
    argocd.add_apps("big", 6, by_name=True)


def test_it_is_shared_with_the_charts_rights_and_released_with_no_operator(
    plane, argocd, start_operator, ballast
):
    def grant(spec):
        moves = UNPACED | {"nudge": False}
        values = {"policy": {"spec": {"moves": moves, **spec}}, "dashboard": {"enabled": False}}
        command = ("upgrade", "--install", "ballast", CHART, "--skip-crds", "--values=-")
        done = plane.run("helm", *command, namespace=argocd.namespace, stdin=json.dumps(values))
        assert done.returncode == 0, done.stderr
        asked = ("auth", "can-i", "patch", "applications", f"--as={account}")
        return plane.run("kubectl", *asked, namespace=argocd.namespace).stdout.strip()

    account = f"system:serviceaccount:{argocd.namespace}:ballast"
    assert (grant({}), grant({"split": SPLIT})) == ("no", "yes")
    argocd.mark_syncing("big")
    operator = start_operator(
        kubeconfig=plane.kubeconfig(argocd.namespace, token_of(argocd, "ballast"))
    )
    eventually(lambda: "the sidecar is missing" in ballast("status").out)
    put_in_template(argocd, SHARING)
    for _ in argocd.controller.rollout():
        if sum("initContainers" in pod["spec"] for pod in argocd.controller.pods().values()) < 2:
            consistently(lambda: parts(argocd) == {0: 12}, 0.2)
    eventually(lambda: parts(argocd) == {0: 4, 1: 4, 2: 4})
    assert all((OWNER in each) == (REFRESH in each) for each in marks(argocd))
    assert OWNER not in marks(argocd)[0]
    eventually(lambda: [each["applications"] for each in argocd.status()["parts"]] == [4, 4, 4])
    assert operator.metric("ballast_split_applications", name="big", shard=2) == 4
    assert "SHARED" in ballast("explain", "big").out
    assert "First remove spec.split" in ballast("release", "--split", code=1).err

    operator.stop()
    assert "Brought 8 Applications home" in ballast("release", "--split").err
    assert not any(OWNER in each for each in marks(argocd))


def test_an_application_that_admission_forbids_does_not_hold_up_the_others(
    plane, argocd, start_operator
):
    put_in_template(argocd, SHARING)
    argocd.controller.roll()
    argocd.set_policy(moves=UNPACED, split=SPLIT)
    frozen = argocd.apps("big")[0]["metadata"]["name"]
    trial = ("annotate", f"applications/{frozen}", "trial=1", "--dry-run=server")
    with denying(argocd, "applications", frozen, "Forbidden"):
        eventually(
            lambda: "frozen" in plane.run("kubectl", *trial, namespace=argocd.namespace).stderr
        )
        start_operator()
        eventually(lambda: parts(argocd)[0] == 5)
        assert OWNER not in marks(argocd)[0]
        eventually(lambda: frozen in argocd.condition("Degraded")["message"])
    eventually(lambda: parts(argocd) == {0: 4, 1: 4, 2: 4})


def test_a_move_leaves_a_pending_hard_refresh_as_it_is(argocd, start_operator):
    argocd.patch_apps("big", {"metadata": {"annotations": {REFRESH: "hard"}}})
    put_in_template(argocd, SHARING)
    argocd.controller.roll()
    argocd.set_policy(moves=UNPACED, split=SPLIT)
    start_operator()
    eventually(lambda: parts(argocd) == {0: 4, 1: 4, 2: 4})
    assert {each[REFRESH] for each in marks(argocd)} == {"hard"}


def test_the_printed_patch_and_policy_are_all_that_it_takes(
    argocd, start_operator, ballast, kubectl, tmp_path
):
    workload = argocd.controller.workload()
    pod = workload["spec"]["template"]["spec"]
    pod["volumes"] = [{"name": "home", "emptyDir": {}}]
    pod["containers"][0]["volumeMounts"] = [{"name": "home", "mountPath": "/home/argocd"}]
    pod["initContainers"] = [{"name": "theirs", "image": "theirs"}]
    (tmp_path / "workload.json").write_text(json.dumps(workload))
    text = ballast("split", "big").out
    assert "carry 4. Without sharing it is 12" in text
    patches = text.split("kustomization:\n")[1].split("\n\n")[0]
    (tmp_path / "kustomization.yaml").write_text(f"resources: [workload.json]\n{patches}\n")
    kubectl("replace", "-f-", stdin=kubectl("kustomize", tmp_path))
    kept = argocd.controller.workload()["spec"]["template"]["spec"]["initContainers"]
    assert {each["name"] for each in kept} == {"theirs", "ballast-sidecar"}
    argocd.controller.roll()
    values = yaml.safe_load(text.split("Ballast's Helm values:\n")[1].split("\n\n")[0])
    argocd.set_policy(moves=UNPACED, **values["policy"]["spec"])
    start_operator()
    eventually(lambda: parts(argocd) == {0: 4, 1: 4, 2: 4})
    assert (
        max(each["after"]["apps"] for each in ballast("plan", "-o", "json").json()["shards"]) == 4
    )
