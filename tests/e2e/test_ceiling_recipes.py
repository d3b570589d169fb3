"""The manual's commands keep a ceiling through an upgrade of Argo CD, and restart no pod."""

import json
import os
import re
import subprocess

import pytest
import yaml

from ballast.demo.binaries import binary
from ballast.demo.processes import environment, free_port
from ballast.model.names import REPLICAS_VARIABLE
from tests.generated.chart import CHART, ROOT
from tests.support import manifests
from tests.support.waiting import eventually

NAME = "argocd-application-controller"


def blocks(heading):
    section = (
        (ROOT / "docs/guides/scaling.md").read_text().split(f"### {heading}")[1].split("\n#")[0]
    )
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def workload(replicas):
    found = manifests.workload(manifests.InstallShape.PLAIN, 2, free_port(), {}, ())
    found["spec"]["replicas"] = replicas
    return found


@pytest.fixture
def shell(argocd, kubeconfig, tmp_path):
    def run(script, helm="helm", **variables):
        folders = [str(binary(each).parent) for each in (helm, "kubectl")]
        kept = {
            k: v for k, v in environment(kubeconfig).items() if not k.startswith(("XDG_", "HELM_"))
        }
        env = kept | {
            "HOME": str(tmp_path),
            "PATH": os.pathsep.join([*folders, *os.get_exec_path()]),
        }
        command = [
            "bash",
            "-euo",
            "pipefail",
            "-c",
            script.replace("-n argocd", f"-n {argocd.namespace}"),
        ]
        done = subprocess.run(
            command, env=env | variables, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    return run


@pytest.fixture
def resized(argocd, start_operator):
    """Has Ballast go to the ceiling and to four shards. Returns the template of that."""

    def resize():
        argocd.set_policy(scaling={"mode": "Auto", "ceiling": 32, "shards": 4})
        operator = start_operator()
        eventually(lambda: argocd.get("statefulsets", NAME)["spec"]["replicas"] == 4, 90)
        operator.kill()
        spec = argocd.get("statefulsets", NAME)["spec"]
        assert {"name": REPLICAS_VARIABLE, "value": "32"} in spec["template"]["spec"]["containers"][
            0
        ]["env"]
        return spec

    return resize


def variables(spec):
    return sorted(spec["template"]["spec"]["containers"][0]["env"], key=lambda each: each["name"])


def test_plain_manifests(argocd, kubelet, shell, resized, tmp_path):
    patch, apply = blocks("Plain manifests")
    stock = workload(2)
    (tmp_path / "install.json").write_text(json.dumps(stock))
    shell("kubectl apply --server-side -f install.json")
    before = resized()

    (tmp_path / "kustomization.yaml").write_text(f"resources: [install.json]\n{patch}")
    stock["spec"]["template"]["spec"]["containers"][0]["image"] = "argocd:v3.5.2"
    (tmp_path / "install.json").write_text(json.dumps(stock))
    shell(apply)
    after = argocd.get("statefulsets", NAME)["spec"]
    assert (after["replicas"], variables(after)) == (4, variables(before))
    assert after["template"]["spec"]["containers"][0]["image"] == "argocd:v3.5.2"


@pytest.mark.parametrize("helm", ["helm@3", "helm"])
def test_a_chart_that_renders_the_variable_from_the_replicas(
    argocd, kubelet, shell, resized, tmp_path, helm
):
    upgrade, plugin = blocks("argo-helm")
    chart, stock = tmp_path / "chart", workload("COUNT")
    stock["metadata"]["annotations"] = {"chart": "VERSION"}
    stock["spec"]["template"]["spec"]["containers"][0]["env"][-1]["value"] = "QUOTED"
    text = yaml.safe_dump(stock).replace("VERSION", "{{ .Chart.Version }}")
    text = text.replace("COUNT", "{{ .Values.controller.replicas }}")
    (chart / "templates").mkdir(parents=True)
    (chart / "templates/controller.yaml").write_text(
        text.replace("QUOTED", "{{ .Values.controller.replicas | quote }}")
    )
    (chart / "Chart.yaml").write_text("{apiVersion: v2, name: argo-cd, version: 1.0.0}")
    shell("helm install argocd ./chart -n argocd --set controller.replicas=2", helm)
    before = resized()

    (chart / "Chart.yaml").write_text("{apiVersion: v2, name: argo-cd, version: 1.0.1}")
    shell((plugin if helm == "helm" else "") + upgrade, helm, CHART="./chart")
    after = argocd.get("statefulsets", NAME)
    assert after["spec"] == before and after["metadata"]["annotations"]["chart"] == "1.0.1"


def test_the_chart_says_so_where_the_server_has_no_admission_policy(plane, argocd):
    flags = ("--skip-crds", "--set", "admission.enabled=true")
    done = plane.run("helm", "install", "ballast", CHART, *flags, namespace=argocd.namespace)
    assert "which this API server does not serve" in done.stderr
