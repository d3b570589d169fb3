"""`ballast doctor` on a live cluster. Its fixes are run in a shell, exactly as it prints them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ballast.demo.api import path_of
from ballast.demo.binaries import binary
from ballast.demo.processes import environment
from ballast.model.names import FALSE_PIN, LOCAL_SERVER, REPLICAS_VARIABLE
from tests.support.admission import MUTATING
from tests.support.cli import run_ballast
from tests.support.control_plane import ControlPlane
from tests.support.rbac import rule, token_with
from tests.support.waiting import eventually

READER = [
    rule("secrets configmaps pods", "list"),
    rule("statefulsets deployments", "list", "apps"),
    rule("applications", "list", "argoproj.io"),
    rule("shardpolicies", "list", "ballast.dev"),
]


def findings(kubeconfig, code=None):
    diagnosis = run_ballast("doctor", "-o", "json", kubeconfig=kubeconfig, code=code).json()
    return {each["reason"]: each for each in diagnosis["findings"]}


def mend(finding, kubeconfig, you="YOU"):
    folders = (binary("kubectl").parent, Path(sys.executable).parent, *os.get_exec_path())
    env = environment(kubeconfig) | {"PATH": os.pathsep.join(map(str, folders))}
    script = "\n".join(finding["fix"]).replace("=YOU", f"={you}")
    done = subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_its_fixes_mend_what_it_finds(argocd, kubeconfig, kubectl):
    argocd.install(3)
    kubectl("set", "env", f"statefulset/{argocd.controller.name}", f"{REPLICAS_VARIABLE}-")
    argocd.add_cluster("typo", apps=1, annotations={FALSE_PIN: "1"})
    argocd.add_cluster("lost", apps=1, shard=-1)
    argocd.add_cluster("sealed", apps=1)
    owner = {"apiVersion": "bitnami.com/v1alpha1", "kind": "SealedSecret", "name": "s", "uid": "1"}
    argocd.patch("secrets", "sealed", {"metadata": {"ownerReferences": [owner]}})
    argocd.add_app("here", {"server": LOCAL_SERVER})

    found = findings(kubeconfig, code=1)
    for reason in ("ShardingNotInEffect", "WillBeUndone", "FalsePin"):
        mend(found[reason], kubeconfig)
    argocd.controller.roll()
    found = findings(kubeconfig, code=1)
    assert found.keys() == {"NoOwner", "LocalCluster", "MetricsUnreachable"}
    for reason in ("NoOwner", "LocalCluster"):
        mend(found[reason], kubeconfig)
    assert findings(kubeconfig, code=0).keys() == {"MetricsUnreachable"}
    assert argocd.shards()["in-cluster"] == 0


def test_a_key_that_the_pods_do_not_read_is_wired_to_them(argocd, kubeconfig, kubectl):
    variable, key = "ARGOCD_CONTROLLER_SHARDING_ALGORITHM", "controller.sharding.algorithm"
    argocd.install(2)
    argocd.add_cluster("a", apps=1)
    kubectl("set", "env", f"statefulset/{argocd.controller.name}", f"{variable}-")
    argocd.configure("argocd-cmd-params-cm", {key: "round-robin"})
    argocd.controller.roll()
    mend(findings(kubeconfig)["ArgoSettingIgnored"], kubeconfig)
    argocd.controller.roll()
    assert "ArgoSettingIgnored" not in findings(kubeconfig)
    added = argocd.controller.workload()["spec"]["template"]["spec"]["containers"][0]["env"][-1]
    assert (added["name"], added["valueFrom"]["configMapKeyRef"]["key"]) == (variable, key)


def test_it_shows_how_to_turn_sharding_on(argocd, kubeconfig):
    argocd.install(1)
    argocd.add_cluster("a", apps=1)
    mend(findings(kubeconfig, code=0)["OneShard"], kubeconfig)
    spec = argocd.controller.workload()["spec"]
    env = {
        each["name"]: each.get("value") for each in spec["template"]["spec"]["containers"][0]["env"]
    }
    assert (spec["replicas"], env[REPLICAS_VARIABLE]) == (2, "2")


def test_it_names_every_right_that_its_user_lacks_and_needs_none_to_write(
    plane, argocd, kubeconfig
):
    argocd.install(2)
    limited = plane.kubeconfig(argocd.namespace, token_with(argocd, READER[1:]))
    you = f"system:serviceaccount:{argocd.namespace}:limited"
    lacking = findings(limited, code=1)
    assert lacking.keys() == {"Forbidden"}
    mend(lacking["Forbidden"], kubeconfig, you)
    eventually(lambda: findings(limited).keys() == {"MetricsUnreachable"})
    mend(findings(limited, code=0)["MetricsUnreachable"], kubeconfig, you)
    eventually(lambda: "pods/proxy" not in findings(limited)["MetricsUnreachable"]["message"])


def test_it_names_the_rights_that_show_whether_ballast_runs(plane, argocd, kubeconfig):
    argocd.install(2)
    argocd.set_policy()
    limited = plane.kubeconfig(argocd.namespace, token_with(argocd, READER))
    you = f"system:serviceaccount:{argocd.namespace}:limited"
    mend(findings(limited, code=0)["NotRunning"], kubeconfig, you)
    eventually(lambda: findings(limited)["NotRunning"]["severity"] == "error")


def test_it_passes_on_what_only_the_operator_knows(plane, argocd, kubeconfig, start_operator):
    argocd.install(2)
    argocd.add_cluster("a", apps=1)
    argocd.set_policy()
    assert "NotRunning" in findings(kubeconfig, code=1)
    rights = [
        *(each | {"verbs": ["list", "watch"]} for each in READER),
        rule("configmaps events", "create update"),
        rule("leases", "get create update", "coordination.k8s.io"),
        rule("shardpolicies/status", "patch", "ballast.dev"),
    ]
    start_operator(kubeconfig=plane.kubeconfig(argocd.namespace, token_with(argocd, rights)))
    eventually(lambda: argocd.holds("Degraded"))
    found = findings(kubeconfig, code=1)
    assert (
        "NotRunning" not in found and "policy.spec.mode=Apply" in found["WriteRefused"]["fix"][-1]
    )


class TestOnItsOwnApiServer:
    @pytest.fixture
    def plane(self, tmp_path):
        with ControlPlane(tmp_path / "plane", MUTATING) as running:
            yield running

    def test_it_finds_admission_and_an_outdated_crd(self, plane, argocd, kubeconfig, ballast):
        argocd.install(2)
        assert "available (v1beta1)" in ballast("doctor").out
        crd = path_of("customresourcedefinitions", "shardpolicies.ballast.dev")
        versions = plane.api.get(crd)["spec"]["versions"]
        del versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["memory"]
        plane.api.patch(crd, {"spec": {"versions": versions}})
        mend(eventually(lambda: findings(kubeconfig).get("OutdatedCRD")), kubeconfig)
        eventually(lambda: "OutdatedCRD" not in findings(kubeconfig))

    def test_it_needs_no_right_to_policies_before_their_crd_exists(self, plane, argocd, kubectl):
        argocd.install(2)
        limited = plane.kubeconfig(argocd.namespace, token_with(argocd, READER[:-1]))
        assert "Forbidden" in findings(limited, code=1)
        kubectl("delete", "crd", "shardpolicies.ballast.dev")
        eventually(lambda: "Forbidden" not in findings(limited))
