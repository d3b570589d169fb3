"""Installed away from the checkout, with no extra, `ballast run` works."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import dns.message
import dns.query
import pytest

from ballast.demo.processes import LOOPBACK, free_port
from tests.support.peers import peer
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv", "--quiet", "--system-certs")
# Set inside a Git hook, where they would point our git commands at the checkout.
GIT_PLACES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name not in GIT_PLACES}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(folder):
    # By way of the source distribution, as a release is built.
    run(*UV, "build", "--python", sys.executable, "--out-dir", folder / "dist", cwd=ROOT)
    return next((folder / "dist").glob("*.whl"))


def git_url(folder):
    """A repository of the present source, so that uncommitted work is tested too."""
    repository = folder / "repository"
    shutil.copytree(ROOT / "controller", repository / "controller")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = [peer("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the source"]):
        run(*git, *step, cwd=repository)
    return f"git+{repository.as_uri()}"


def lowest(folder):
    """The oldest version of each dependency that pyproject.toml allows."""
    floors = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (folder / "floors.txt").write_text("\n".join(each.replace(">=", "==") for each in floors))
    return folder / "floors.txt"


def locked(_):
    return ROOT / "requirements.lock"


@pytest.mark.parametrize(
    ("source", "versions"), [(wheel, locked), (git_url, locked), (wheel, lowest)]
)
def test_an_installed_ballast_runs(source, versions, tmp_path, argocd, kubeconfig, start_operator):
    programs = tmp_path / "venv" / "bin"
    run(*UV, "venv", "--python", sys.executable, programs.parent, cwd=tmp_path)
    pinned = ("--python", programs / "python", "--constraint", versions(tmp_path))
    run(*UV, "pip", "install", *pinned, source(tmp_path), cwd=tmp_path)

    where = run(programs / "python", "-c", "import ballast; print(ballast.__file__)", cwd=tmp_path)
    assert where.startswith(str(programs.parent))
    assert run(programs / "kubectl-ballast", "--version", cwd=tmp_path).startswith("ballast ")

    argocd.install(shards=2)
    argocd.add_clusters({"a": 2, "b": 1})
    argocd.set_policy()
    flags = ("--log-format=json", f"--dns-listen={LOOPBACK}:{(port := free_port())}")
    operator = start_operator(*flags, program=[programs / "ballast"])
    eventually(lambda: set(argocd.shards().values()) <= {0, 1} and argocd.holds("Ready"))
    eventually(lambda: argocd.published() == argocd.shards())
    assert operator.metric("ballast_shard_load") == 3
    query = dns.message.make_query("_shards._tcp.ballast.internal", "SRV")
    assert len(dns.query.tcp(query, LOOPBACK, 10, port).answer[0]) == 2
    for command in ("status", "plan"):
        assert "SHARD" in run(programs / "ballast", command, "--kubeconfig", kubeconfig, cwd=ROOT)
    assert "A Fleet file" in run(programs / "ballast", "plan", "--help", cwd=tmp_path)
