"""Fixtures for every test. None of them starts a control plane."""

import json
import os
from functools import partial

import pytest

from ballast.demo.processes import LOOPBACK, free_port

pytest.register_assert_rewrite("tests.support")

from tests.support.cli import run_ballast  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def dead_end_kubeconfig(tmp_path_factory):
    """Point KUBECONFIG at a closed loopback port, so that no test can reach a real cluster."""
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "none",
        "clusters": [{"name": "none", "cluster": {"server": f"https://{LOOPBACK}:{free_port()}"}}],
        "users": [{"name": "none", "user": {"token": "none"}}],
        "contexts": [{"name": "none", "context": {"cluster": "none", "user": "none"}}],
    }
    path = tmp_path_factory.mktemp("dead-end") / "kubeconfig"
    path.write_text(json.dumps(config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(path))
        for name in [name for name in os.environ if name.startswith("KUBERNETES_")]:
            patch.delenv(name)
        yield path


@pytest.fixture
def ballast(dead_end_kubeconfig):
    """`ballast("plan", "-", stdin=text, code=0)` runs the command: `.out`, `.err`, `.json()`."""
    return partial(run_ballast, kubeconfig=dead_end_kubeconfig)
