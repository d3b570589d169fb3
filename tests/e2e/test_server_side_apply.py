"""The way out of a server-side apply's conflict with Ballast (docs/guides/secret-managers.md)."""

import json
from base64 import b64encode

import pytest

from ballast.model.names import REPLICAS_VARIABLE
from tests.support.waiting import eventually

UNPACED = {"maxPerInterval": 100, "settleSeconds": 0, "cooldownSeconds": 0}
CONFLICT = 'with "ballast"'


@pytest.fixture(params=["kubectl", "helm"])
def apply(request, plane, argocd, tmp_path):
    """`apply(manifest, *flags)` applies it server-side, and returns the error if that failed."""
    chart = tmp_path / "chart"
    (chart / "templates").mkdir(parents=True)
    (chart / "Chart.yaml").write_text("apiVersion: v2\nname: mine\nversion: 1.0.0\n")
    path = chart / "templates" / "object.yaml"
    command = {
        "kubectl": ("kubectl", "apply", "--server-side", "-f", path),
        "helm": ("helm", "upgrade", "--install", "--take-ownership", "mine", chart),
    }[request.param]

    def run(manifest, *flags):
        path.write_text(json.dumps(manifest, indent=1))
        done = plane.run(*command, *flags, namespace=argocd.namespace)
        return done.stderr if done.returncode else ""

    return run


def secret(shard=None):
    data = {"server": "https://a.invalid"} | ({} if shard is None else {"shard": str(shard)})
    metadata = {"name": "a", "labels": {"argocd.argoproj.io/secret-type": "cluster"}}
    encoded = {key: b64encode(value.encode()).decode() for key, value in data.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": encoded}


def test_one_forced_apply_takes_back_a_shard(argocd, apply, start_operator):
    argocd.install(shards=3)
    argocd.set_policy()
    assert not apply(secret())
    operator = start_operator()
    eventually(lambda: argocd.shards()["a"] is not None)
    assert operator.stop() == 0
    written = argocd.shards()["a"]
    other, third = {0, 1, 2} - {written}

    assert not apply(secret()) and argocd.shards() == {"a": written}
    assert not apply(secret(written))
    assert CONFLICT in apply(secret(other)) and argocd.shards() == {"a": written}
    assert not apply(secret(other), "--force-conflicts") and argocd.shards() == {"a": other}
    assert not apply(secret(third)) and argocd.shards() == {"a": third}


def test_one_forced_apply_takes_back_the_replica_count(argocd, apply, start_operator):
    argocd.install(shards=2)
    argocd.add_clusters({f"c{n}": 2 for n in range(6)})
    installed = argocd.controller.workload()

    def workload(count):
        spec = installed["spec"] | {"replicas": count}
        for each in spec["template"]["spec"]["containers"][0]["env"]:
            if each["name"] == REPLICAS_VARIABLE:
                each["value"] = str(count)
        head = {"apiVersion": "apps/v1", "kind": "StatefulSet"}
        return head | {"metadata": {"name": argocd.controller.name}, "spec": spec}

    def count():
        return argocd.controller.workload()["spec"]["replicas"]

    assert not apply(workload(2))
    argocd.set_policy(moves=UNPACED, scaling={"mode": "Auto", "minShards": 3, "maxShards": 3})
    operator = start_operator()
    eventually(lambda: count() == 3)
    assert operator.stop() == 0

    refusal = apply(workload(2))
    assert CONFLICT in refusal and ".spec.replicas" in refusal and REPLICAS_VARIABLE in refusal
    assert not apply(workload(3), "--force-conflicts")
    assert CONFLICT in apply(workload(4)) and count() == 3
    assert not apply(workload(4), "--force-conflicts") and count() == 4
    assert not apply(workload(5)) and count() == 5
