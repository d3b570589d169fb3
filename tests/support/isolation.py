"""Running a test in a network namespace of its own, where only loopback exists."""

import inspect
import json
import os
import subprocess
import sys

import pytest

from ballast.demo.binaries import PACKAGES, binary
from tests.support.peers import peer
from tests.support.processes import Process

_INSIDE = "BALLAST_TEST_ISOLATED"


def assert_only_loopback():
    links = json.loads(subprocess.check_output([peer("ip"), "-json", "link", "show", "up"]))
    assert [link["ifname"] for link in links if link] == ["lo"], "not in an isolated namespace"


def loopback_alias():
    """One more address of the namespace's loopback. The API server proxies to no Pod at 127.x."""
    assert_only_loopback()
    address = "192.0.2.1"
    subprocess.run([peer("ip"), "address", "add", f"{address}/32", "dev", "lo"], check=True)
    return address


def in_namespace(*command):
    """The command line that runs this one where only loopback exists."""
    unshare = [peer("unshare"), "--map-root-user", "--net"]
    if (trial := subprocess.run([*unshare, "true"], capture_output=True, text=True)).returncode:
        pytest.fail(f"needs a network namespace of its own: {trial.stderr}")
    for program in PACKAGES:
        binary(program)  # Nothing can be fetched inside.
    return [*unshare, "sh", "-c", '"$0" link set lo up && exec "$@"', peer("ip"), *command]


def isolated(test):
    """Make the test run in a second pytest inside the namespace, with all of its fixtures.

    It goes above the test's marks. `pytest -rP` shows what the test printed.
    """
    if os.environ.get(_INSIDE):
        return test

    def outside(request, tmp_path, **_):
        command = in_namespace(
            *(sys.executable, "-m", "pytest", "-qs", "--tb=short", "-p", "no:cacheprovider"),
            *(f"--basetemp={tmp_path / 'in'}", request.node.nodeid),
        )
        # With CI=true a missing peer fails inside, where a skip would pass for success.
        env = {**os.environ, _INSIDE: "1", "CI": "true", "PYTEST_ADDOPTS": ""}
        with Process(command, tmp_path / "pytest.log", env, request.config.rootpath) as inner:
            code = inner.wait(None)
        print(inner.log())
        assert code == 0 and "1 passed" in inner.log()

    outside.pytestmark = getattr(test, "pytestmark", [])
    parameters = [mark.args[0] for mark in outside.pytestmark if mark.name == "parametrize"]
    outside.__signature__ = inspect.Signature(
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        for name in ("request", "tmp_path", *parameters)
    )
    return outside
