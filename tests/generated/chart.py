"""The chart, as the real helm renders it with no cluster."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from ballast import __version__
from ballast.demo.binaries import binary
from ballast.demo.processes import environment

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "ballast"
HELM_LABELS = ("app.kubernetes.io/instance", "app.kubernetes.io/managed-by", "helm.sh/chart")


def description():
    """Chart.yaml, with the package's version."""
    text = (CHART / "Chart.yaml").read_text()
    return re.sub(r"(?m)^(version|appVersion): .*", rf'\1: "{__version__}"', text)


def template(values=None, namespace="argocd"):
    return subprocess.run(
        [binary("helm"), "template", "ballast", CHART, "--namespace", namespace, "--values=-"],
        input=json.dumps(values or {}),
        env=environment(),
        capture_output=True,
        text=True,
    )


def rendered(values=None, namespace="argocd"):
    """The objects, by kind."""
    done = template(values, namespace)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}


def plain_manifests(policy):
    """Either the ShardPolicy, which can only be applied after its CRD, or everything else."""
    objects = rendered({"dashboard": {"enabled": False}})
    for each in (*objects.values(), objects["Deployment"]["spec"]["template"]):
        for label in HELM_LABELS:
            del each["metadata"]["labels"][label]
    wanted = [each for kind, each in objects.items() if (kind == "ShardPolicy") == policy]
    header = "# Rendered from charts/ballast by `make generate`.\n"
    return header + yaml.safe_dump_all(wanted, sort_keys=False)
