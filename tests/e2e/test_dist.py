"""`make dist` builds the files of a release, all of one version."""

import hashlib
import json
import subprocess
import sys
import tarfile

import yaml

from ballast import __version__
from tests.generated.chart import ROOT


def test_a_release_has_every_file_with_its_checksum(tmp_path):
    # The tests' own environment has all that the target would install.
    command = [
        "make",
        "dist",
        f"DIST={tmp_path}",
        f"VENV={sys.prefix}",
        "-o",
        f"{sys.prefix}/.dist",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sums = dict(line.split()[::-1] for line in (tmp_path / "SHA256SUMS").read_text().splitlines())
    wheel, chart = f"argocd_ballast-{__version__}-py3-none-any.whl", f"ballast-{__version__}.tgz"
    manifests, sbom = f"ballast-manifests-{__version__}.tar.gz", f"ballast-{__version__}.cdx.json"
    assert sums.keys() == {wheel, f"argocd_ballast-{__version__}.tar.gz", chart, manifests, sbom}
    for name, digest in sums.items():
        assert hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() == digest

    with tarfile.open(tmp_path / chart) as archive:
        assert (
            yaml.safe_load(archive.extractfile("ballast/Chart.yaml"))["appVersion"] == __version__
        )
    with tarfile.open(tmp_path / manifests) as archive:
        assert (
            f"ballast:{__version__}".encode() in archive.extractfile("deploy/ballast.yaml").read()
        )
    text = (tmp_path / sbom).read_text()
    listed = {each["name"].lower(): each["version"] for each in json.loads(text)["components"]}
    assert f"kopf=={listed['kopf']}" in (ROOT / "requirements.lock").read_text()
    assert "pytest" not in listed and str(tmp_path) not in text
