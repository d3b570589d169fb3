"""The manual's Application, the health check, doctor and the argocd CLI, with the real Argo CD."""

import os
import shutil
import subprocess

import pytest

from ballast.demo.binaries import binary
from ballast.demo.control_plane import definitions
from ballast.demo.processes import environment
from ballast.model.names import LOCAL_SERVER, REPLICAS_VARIABLE
from tests.e2e.test_real_argocd import pytestmark  # noqa: F401
from tests.generated.chart import CHART, ROOT
from tests.support.argocd import ArgoCD
from tests.support.control_plane import ControlPlane
from tests.support.isolation import isolated, loopback_alias
from tests.support.manual import applications_of_the_manual, blocks_of_the_manual
from tests.support.real_argocd import RealArgoCD
from tests.support.waiting import eventually


@pytest.fixture
def plane(tmp_path):
    argo_only = [each for each in definitions() if each["spec"]["group"] == "argoproj.io"]
    with ControlPlane(tmp_path / "plane", crds=argo_only) as running:
        yield running


@pytest.fixture
def argocd(plane):
    return ArgoCD(plane.api, "argocd")


@pytest.fixture
def real(plane, argocd, tmp_path, show_log):
    with RealArgoCD(plane, argocd, tmp_path, show_log) as running:
        yield running


@isolated
def test_the_manuals_application_syncs_at_its_first_try_and_shows_the_policys_health(
    real, argocd, kubeconfig, kubectl, start_operator, monkeypatch
):
    def status():
        return argocd.get("applications", "ballast").get("status", {})

    def health():
        (policy,) = (each for each in status()["resources"] if each["kind"] == "ShardPolicy")
        return policy["health"]["status"]

    monkeypatch.setenv("PATH", str(binary("helm@3").parent), prepend=os.pathsep)
    argocd.set_project(clusterResourceWhitelist=[{"group": "*", "kind": "*"}])
    kubectl("patch", "configmap", "argocd-cm", "--patch-file", ROOT / "deploy/argocd-health.yaml")
    shutil.copytree(CHART, real.folder / "repository/charts/ballast")
    (real.folder / "repository/ballast-values.yaml").write_text(blocks_of_the_manual()[0])
    repository = real.commit({})
    local = {"ARGOCD_FAKE_IN_CLUSTER": "true", "KUBECONFIG": str(kubeconfig)}
    real.start(3, ARGOCD_APPLICATION_CONTROLLER_PERSIST_RESOURCE_HEALTH="true", **local)
    application = applications_of_the_manual()["ballast"]
    assert application["spec"]["destination"]["server"] == LOCAL_SERVER
    application["spec"]["source"]["repoURL"] = repository
    argocd.create("applications", application)

    sync = eventually(lambda: status()["operationState"]["finishedAt"] and status(), 120)
    assert (sync["operationState"]["phase"], sync["operationState"].get("retryCount")) == (
        "Succeeded",
        None,
    ), sync["operationState"]
    eventually(lambda: status()["sync"]["status"] == "Synced" and health() == "Progressing", 60)
    start_operator()
    eventually(lambda: health() == "Healthy", 60)
    # Or Argo CD would undo the changes below.
    argocd.patch("applications", "ballast", {"spec": {"syncPolicy": None}})
    argocd.set_policy(mode="Apply", suspend=True)
    eventually(lambda: health() == "Suspended", 60)
    kubectl("set", "env", f"statefulset/{argocd.controller.name}", f"{REPLICAS_VARIABLE}=1")
    eventually(lambda: health() == "Degraded", 60)


@isolated
def test_doctor_finds_two_owners_and_plan_reads_the_real_clis_table(real, kubeconfig, ballast):
    for number in range(4):
        real.add_cluster(f"c{number}", 1 + number, shard=number % 2)
    real.ip = loopback_alias()
    real.start(2)
    assert "which clusters the pods say" not in ballast("doctor").out

    def planned():
        flags = ["--replicas=2", "--port-forward-redis=false", f"--redis={real.redis}"]
        command = [os.environ["ARGOCD_BIN"], "admin", "cluster", "stats", *flags]
        table = subprocess.check_output(command, env=environment(kubeconfig))
        plan = ballast("plan", "-", "-o", "json", stdin=table).json()
        assert [row["before"]["apps"] for row in plan["shards"]] == [4, 6]

    eventually(planned, 60, 2)

    # A pod that runs with another count than its spec shows.
    real.controllers[1].kill()
    real.start_controllers([1], **{REPLICAS_VARIABLE: "1"})

    def found():
        findings = ballast("doctor", "-o", "json", code=None).json()["findings"]
        errors = {(f["reason"], f["about"]["name"]) for f in findings if f["severity"] == "error"}
        assert errors == {("TwoOwners", "c0"), ("TwoOwners", "c2")}

    eventually(found, 60, 2)
