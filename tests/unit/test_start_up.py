"""A command's module loads nothing slow until the command runs."""

import subprocess
import sys

import pytest

CLIENTS = {"kopf", "kubernetes"}


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("application()", CLIENTS),
        ("application(['plan'])", CLIENTS | {"aiohttp", "ballast.kube"}),
        (
            "application(['sidecar']); import ballast.sidecar.proxy",
            {"ballast.decide", "ballast.kube", "kopf", "kubernetes"},
        ),
    ],
    ids=["help", "plan", "sidecar"],
)
def test_start_up_loads_no_more_than_it_needs(code, unwanted):
    script = f"import sys; from ballast.cli.main import application; {code}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not unwanted.intersection(loaded)
