"""Tests of the harness itself: child processes, the stand-in Argo CD, tokens and the proxy.

Other tests would pass without proving anything if, say, an injected fault never took effect.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from ballast.demo.api import RequestFailed
from ballast.demo.processes import answers, free_port
from ballast.model.names import REPLICAS_VARIABLE
from tests.support.api import Client
from tests.support.leaks import leaks
from tests.support.manifests import InstallShape
from tests.support.processes import Process
from tests.support.proxy import WRITES
from tests.support.rbac import rule, token_with
from tests.support.waiting import consistently, eventually


def test_a_child_dies_with_a_parent_that_is_killed(tmp_path):
    port = free_port()
    server = [sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", str(tmp_path), port]
    parent = (
        "import pathlib, time; from ballast.demo.processes import Process;"
        f"child = Process({server!r}, pathlib.Path('child.log')); time.sleep(200)"
    )
    with Process([sys.executable, "-c", parent], tmp_path / "parent.log", cwd=tmp_path):
        eventually(lambda: answers(f"http://127.0.0.1:{port}"))
    eventually(lambda: not answers(f"http://127.0.0.1:{port}"))


def test_the_fleet_reads_back(argocd, kubectl):
    argocd.add_clusters({"a": 3, "b": 2}, shard={"a": 1})
    argocd.add_cluster("c", apps=1, shard=" 1")
    argocd.edit_cluster("b", shard=0)
    argocd.delete_apps("a", 1)
    argocd.mark_syncing("b")
    argocd.mark_reconciled()
    assert argocd.shards() == {"a": 1, "b": 0, "c": " 1"}
    assert argocd.loads() == {1: 2, 0: 2, " 1": 1}
    assert leaks(kubectl("get", "secrets", "-o", "json"))
    assert not leaks(argocd.apps())


@pytest.mark.parametrize("shape", InstallShape)
def test_every_shape_scales(argocd, shape):
    controller = argocd.install(2, shape)
    for shards in (3, 1):
        controller.scale(shards)
        status = controller.workload()["status"]
        assert sorted(controller.pods()) == list(range(shards))
        assert status["readyReplicas"] == status["updatedReplicas"] == shards


def test_a_rollout_restarts_pod_zero_last(argocd):
    controller = argocd.install(2)
    controller.edit(replicas=3, env={REPLICAS_VARIABLE: "3"})
    steps = [controller.believed() for _, step in controller.rollout() if step == "ready"]
    assert steps == [{0: 2, 1: 2, 2: 3}, {0: 2, 1: 3, 2: 3}, {0: 3, 1: 3, 2: 3}]


def test_the_real_controller_manager_rolls_the_workload(argocd, kubelet):
    controller = argocd.install(2, pods=False)
    eventually(lambda: controller.believed() == {0: 2, 1: 2}, 60)
    controller.edit(replicas=3, env={REPLICAS_VARIABLE: "3"})
    eventually(lambda: controller.believed() == {0: 3, 1: 3, 2: 3})


def test_a_token_has_only_its_rules(plane, argocd):
    api = Client(plane.url, plane.certificate, token_with(argocd, [rule("pods", "list")]))
    assert api.items(argocd.path("pods")) == []
    with pytest.raises(RequestFailed, match="403"):
        api.items(argocd.path("secrets"))


def test_the_proxy_fails_holds_hangs_and_refuses(plane, argocd, proxy):
    api, path = Client(proxy.url, plane.certificate, plane.token), argocd.path("configmaps")
    proxy.fail(503, "GET", "/configmaps", times=1, skip=1)
    assert api.items(path) == []
    with pytest.raises(RequestFailed, match="503"):
        api.items(path)

    with ThreadPoolExecutor() as pool:
        for name, fault in (("held", lambda: proxy.hold(WRITES)), ("hung", proxy.hang)):
            fault()
            call = pool.submit(api.create, path, {"metadata": {"name": name}})
            eventually(lambda name=name: proxy.requests[-1].body.count(name.encode()))
            consistently(lambda name=name: not argocd.find("configmaps", name), 0.3)
            proxy.heal()
            assert call.result()["metadata"]["name"] == name

    proxy.refuse()
    with pytest.raises(urllib3.exceptions.HTTPError):
        api.items(path)
    proxy.heal()
    assert len(api.items(path)) == 2
    assert [request.status for request in proxy.requests] == [200, 503, 201, 201, 200]


def test_the_proxy_streams_cuts_and_expires_watches(plane, argocd, proxy):
    def watch():
        return urllib3.PoolManager(ca_certs=plane.certificate, timeout=30).request(
            "GET",
            f"{proxy.url}{argocd.path('secrets')}?watch=true&resourceVersion=0",
            headers={"Authorization": f"Bearer {plane.token}"},
            preload_content=False,
        )

    stream = watch().stream()
    argocd.add_cluster("a")
    assert next(stream).startswith(b'{"type":"ADDED"')
    proxy.fail(410, "WATCH")
    proxy.cut_watches()
    with pytest.raises(urllib3.exceptions.HTTPError):
        list(stream)
    assert json.loads(watch().data)["object"]["code"] == 410
