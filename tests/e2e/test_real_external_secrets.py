"""A fleet whose Secrets the real External Secrets owns, at its default creationPolicy."""

import json
import os
from base64 import b64decode
from collections import Counter
from pathlib import Path

import pytest

from ballast.demo.argocd import server_of
from ballast.demo.processes import LOOPBACK, environment, free_port
from ballast.model.names import SECRET_TYPE_LABEL
from tests.support.admission import MUTATING, install_admission, until_admitting
from tests.support.control_plane import ControlPlane
from tests.support.isolation import isolated
from tests.support.processes import Process
from tests.support.waiting import consistently, eventually
from tests.support.world import UNPACED

pytestmark = [
    pytest.mark.external_secrets,
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not (os.environ.get("EXTERNAL_SECRETS_BIN") and os.environ.get("EXTERNAL_SECRETS_CRDS")),
        reason="EXTERNAL_SECRETS_BIN and EXTERNAL_SECRETS_CRDS do not name its binary and CRDs",
    ),
]
NAMES = [f"c{number}" for number in range(9)]
REFRESH_SECONDS = 2


@pytest.fixture
def plane(tmp_path):
    with ControlPlane(tmp_path / "plane", MUTATING) as running:
        yield running


def resource(kind, name, **spec):
    head = {"apiVersion": "external-secrets.io/v1", "kind": kind, "metadata": {"name": name}}
    return json.dumps(head | {"spec": spec})


def store(token):
    return resource(
        "SecretStore", "fake", provider={"fake": {"data": [{"key": "token", "value": token}]}}
    )


def external_secret(name):
    data = {"name": name, "server": server_of(name), "config": '{"bearerToken": "{{ .token }}"}'}
    template = {"metadata": {"labels": {SECRET_TYPE_LABEL: "cluster"}}, "data": data}
    return resource(
        "ExternalSecret",
        name,
        refreshInterval=f"{REFRESH_SECONDS}s",
        secretStoreRef={"name": "fake", "kind": "SecretStore"},
        target={"creationPolicy": "Owner", "template": template},
        data=[{"secretKey": "token", "remoteRef": {"key": "token"}}],
    )


@isolated
def test_the_fleet_is_balanced_with_no_write_loop_and_tokens_still_rotate(
    plane, argocd, kubeconfig, kubectl, start_operator, tmp_path, show_log
):
    def tokens():
        configs = (b64decode(each["data"]["config"]) for each in argocd.secrets().values())
        return Counter(json.loads(config)["bearerToken"] for config in configs)

    for crd in Path(os.environ["EXTERNAL_SECRETS_CRDS"]).glob("*external-secrets.io_*.yaml"):
        kubectl("create", "-f", crd)
    kubectl("wait", "crd", "--all", "--for=condition=Established")
    flags = [f"--{name}-addr={LOOPBACK}:{free_port()}" for name in ("metrics", "live")]
    command = [Path(os.environ["EXTERNAL_SECRETS_BIN"]).absolute(), *flags]
    with Process(command, tmp_path / "external-secrets.log", environment(kubeconfig)) as manager:
        show_log(manager)
        argocd.install(3)
        kubectl("apply", "-f-", stdin="\n".join([store("first"), *map(external_secret, NAMES)]))
        eventually(lambda: tokens() == {"first": 9}, 90)
        for number, name in enumerate(NAMES):
            for app in range(1 + number % 3):
                argocd.add_app(f"{name}-{app}", {"server": server_of(name)})

        # Ballast meets Secrets that are there already, and that fight back at once.
        argocd.set_policy(moves=UNPACED)
        install_admission(plane, argocd)
        start_operator()
        until_admitting(argocd)
        eventually(lambda: argocd.within_bounds() and None not in argocd.shards().values(), 60)
        eventually(lambda: max(row["load"] for row in argocd.status()["shardLoads"]) in (6, 7))
        shards = argocd.shards()

        kubectl("apply", "-f-", stdin=store("second"))
        eventually(lambda: tokens() == {"second": 9})
        kubectl("apply", "-f-", stdin=external_secret("late"))
        eventually(lambda: argocd.shards()["late"] in range(3))
        eventually(lambda: argocd.status()["clusters"] == 10 and argocd.within_bounds())

        def at_rest():
            versions = argocd.versions()
            consistently(lambda: argocd.versions() == versions, 8 * REFRESH_SECONDS, 1)

        eventually(at_rest, 3 * REFRESH_SECONDS)
        assert shards.items() <= argocd.shards().items() and argocd.status()["handSetPins"] == 0
        assert not argocd.holds("Degraded")
