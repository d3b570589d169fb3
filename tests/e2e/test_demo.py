"""`ballast demo` prints figures that agree with each other, and leaves no process or file."""

import os
import re
import signal
import subprocess
import sys

import pytest

from ballast.demo.binaries import binary
from ballast.demo.processes import BALLAST, environment
from tests.support.cli import run_ballast
from tests.support.peers import peer
from tests.support.processes import Process
from tests.support.waiting import eventually


@pytest.fixture
def scratch(tmp_path):
    """The demo's TMPDIR. Each of its children has that path among its arguments."""
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture
def start_demo(tmp_path, scratch, show_log):
    # The user's kubeconfig is a pipe with no writer, so the demo would hang if it opened it.
    os.mkfifo(tmp_path / "kubeconfig")
    env = environment(tmp_path / "kubeconfig") | {"TMPDIR": str(scratch)}

    def start(*flags):
        demo = Process([*BALLAST, "demo", *flags], tmp_path / "demo.log", env)
        show_log(demo)
        return demo

    return start


def children(scratch):
    """Return the command lines of the demo's child processes that are still running."""
    listing = subprocess.check_output([peer("ps"), "-A", "-ww", "-o", "args="], text=True)
    return [line for line in listing.splitlines() if str(scratch) in line]


def test_the_demo_balances_grows_and_cleans_up(start_demo, scratch):
    with start_demo() as demo:
        assert demo.wait(220) == 0
    output = demo.log()

    shares = [int(share) for share in re.findall(r"shard \d  [█░].* (\d+)% of fair", output)]
    before, balanced, grown = shares[:3], shares[3:6], shares[6:]
    assert max(before) > 130
    assert max(balanced) <= 110
    # The two largest clusters and the smallest can be left together, at 166 of a bound of 165.
    assert len(grown) == 4 and 50 < min(grown) <= max(grown) <= 111

    rows = re.findall(
        r"^ +(Ballast|Argo CD \S+) +(\d+) +(\d+) +(\d+)% of fair", output, re.MULTILINE
    )
    assert [row[0].split()[-1] for row in rows] == [
        "Ballast",
        "legacy",
        "round-robin",
        "consistent-hashing",
    ]
    moved = [int(apps) for apps in re.findall(r"(\d+)  shard \d -> \d", output.partition("4/5")[2])]
    assert tuple(map(int, rows[0][1:])) == (len(moved), sum(moved), max(grown))

    assert "stand-ins" in output
    summary = output.partition("$ kubectl get configmap ballast-shard-0")[2]
    apps = re.findall(r"shard 0  [█░]+ +(\d+) apps", output)[-1]
    assert f"{apps} Applications" in summary
    memory = [int(mib) for mib in re.findall(r"of fair +(\d+) MiB", output)]
    assert len(memory) == len(shares) and f"{memory[6]} MiB" in summary
    eventually(lambda: not children(scratch))
    assert not list(scratch.iterdir())


def test_keep_stays_up_until_ctrl_c(start_demo, scratch):
    with start_demo("--keep") as demo:
        found = demo.wait_until(
            lambda: re.search(r"export KUBECONFIG=(\S+)\n", demo.log()), "a kubeconfig", 200
        )
        assert "tokyo" in run_ballast("explain", "tokyo", kubeconfig=found[1]).out
        os.kill(demo.pid, signal.SIGINT)
        assert demo.wait() == 0
    eventually(lambda: not children(scratch))
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_demo_leaves_no_process(start_demo, scratch, ending):
    with start_demo() as demo:
        demo.wait_until(lambda: "kube-apiserver" in str(children(scratch)), "kube-apiserver", 200)
        os.kill(demo.pid, ending)
        assert demo.wait() == (-ending if ending == signal.SIGKILL else 130)
        eventually(lambda: not children(scratch))
    assert "Traceback" not in demo.log()
    assert ending == signal.SIGKILL or not list(scratch.iterdir())


def test_without_the_extra_the_demo_names_it(tmp_path):
    without_rattler = (
        "import sys; sys.modules['rattler'] = None; from ballast.cli.main import main; main()"
    )
    env = environment() | {"XDG_CACHE_HOME": str(tmp_path), "KUBEBUILDER_ASSETS": ""}
    done = subprocess.run(
        [sys.executable, "-c", without_rattler, "demo"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "`demo` extra" in done.stderr and "Traceback" not in done.stderr


def test_kubebuilder_assets_come_before_the_cache(tmp_path, monkeypatch):
    (tmp_path / "etcd").touch()
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path))
    assert binary("etcd") == tmp_path / "etcd"
