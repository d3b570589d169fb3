"""What people see through the real kubectl, and in the log."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ballast import __version__
from ballast.demo.binaries import binary
from ballast.demo.processes import environment
from tests.support.processes import Process
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def plugin_on_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_the_log_has_one_line_for_each_decision(argocd, start_operator, log_format):
    argocd.install(shards=2)
    argocd.add_cluster("stray", shard=7, data={"name": "two\nlines \x1b[31m"})
    argocd.set_policy()
    operator = start_operator("--log-format", log_format)
    eventually(lambda: argocd.events("Moved"))
    assert operator.stop() == 0
    lines = operator.log().splitlines()
    (moved,) = (line for line in lines if "Moved" in line)
    assert len(lines) <= 5 and "\x1b" not in operator.log()
    if log_format == "json":
        assert all({"time", "level", "message"} <= json.loads(line).keys() for line in lines)
        assert json.loads(moved)["reason"] == "Moved"
    else:
        assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ INFO ", line) for line in lines)
        assert r"Moved two\nlines" in moved


def test_kubectl_shows_the_state(argocd, start_operator, kubectl, kubeconfig, tmp_path):
    argocd.install(shards=2)
    argocd.add_clusters({"a": 3, "b": 2, "c": 1}, shard=0)
    argocd.set_policy(adoptExisting=True, moves={"maxPerInterval": 0}, memory={"enabled": False})
    start_operator()
    eventually(lambda: argocd.condition("Balanced")["reason"] == "MovesPending")

    header, row = (line.split() for line in kubectl("get", "shardpolicy").splitlines())
    glance = {"READY": "True", "BALANCED": "False", "SHARDS": "2", "APPS": "6", "PEAK%": "200"}
    assert glance.items() <= dict(zip(header, row, strict=True)).items()
    assert "Load 6 of at most 3" in kubectl("describe", "cm", "-l", "ballast.dev/shard")
    assert "  summary: |\n" in kubectl("get", "cm", "ballast-shard-0", "-o", "yaml")

    assert kubectl("ballast", "--version") == f"ballast {__version__}\n"
    status = kubectl("ballast", "status")
    assert "3 clusters, 6 Applications" in status and "Budget" in status
    assert kubectl("ballast", "-n", argocd.namespace, "status") == status

    env = environment(kubeconfig) | {"FORCE_COLOR": "1", "TERM": "xterm-256color"}
    command = [binary("kubectl"), "ballast", "status", "--watch"]
    with Process(command, tmp_path / "watch.log", env) as watch:
        eventually(lambda: "MovesPending" in watch.log())
        argocd.set_policy(moves={"maxPerInterval": 5})
        eventually(lambda: "MovesUnconfirmed" in watch.log())
    assert "\x1b" not in watch.log()


@pytest.mark.parametrize(
    ("words", "choices"),
    [
        (["st"], ["status"]),
        (["-n", "argocd", "status", "--w"], ["--watch"]),
        (["status", "-o", ""], ["table", "json", "yaml"]),
    ],
)
def test_kubectl_completes_the_plugins_words(plane, words, choices):
    *offered, directive = plane.run("kubectl", "__complete", "ballast", *words).stdout.split()
    assert (offered, directive) == (choices, ":0")


def test_bash_completes_the_commands_words():
    script = (
        'eval "$(ballast --show-completion)"; COMP_WORDS=(ballast drain --u); COMP_CWORD=2; '
        '_ballast_completion ballast; echo "${COMPREPLY[@]}"'
    )
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert done.stdout == "--undo\n", done.stderr
