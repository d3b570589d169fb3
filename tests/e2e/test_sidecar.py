"""The real sidecar in front of a real API server."""

import json
import shutil
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain

import pytest
import urllib3
import yaml

from ballast.demo.api import RequestFailed
from ballast.demo.argocd import server_of
from ballast.model.names import SKIP_RECONCILE
from ballast.model.sharing import MASKED, OWNER
from tests.benchmarks.meters import peak_mb
from tests.support.control_plane import ControlPlane
from tests.support.leaks import leaks
from tests.support.rbac import token_of, token_with
from tests.support.sidecars import CONTROLLER_RULES, Sidecar, was_ever_stored
from tests.support.waiting import eventually

SHARING = f"big={server_of('big')}@0,1"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as running:
        yield running


@pytest.fixture
def start(plane, argocd, kubeconfig, tmp_path, show_log):
    """Shard 1's sidecar, whose own kubeconfig has every right."""
    argocd.add_cluster("big", shard=0)
    argocd.add_app("home", {"name": "big"})
    argocd.add_app("mine", {"server": server_of("big")}, annotations={OWNER: "1"})

    def one_more():
        started.append(stack.enter_context(Sidecar(tmp_path / "pod", kubeconfig, SHARING, 1)))
        show_log(started[-1])
        return started[-1]

    started = []
    with ExitStack() as stack:
        yield one_more
    assert not leaks(started[0].log()) and plane.token not in started[0].log()
    assert not was_ever_stored(plane, MASKED)


def is_masked(document):
    return SKIP_RECONCILE in document["metadata"].get("annotations", {})


def watch(sidecar, argocd, token, version=0, first_type="ADDED"):
    """An API server whose watch cache lags refuses a watch, or ends it with an error."""
    path = f"{argocd.path('applications')}?watch=1&resourceVersion={version}"

    def opened():
        events = map(json.loads, sidecar.request("GET", path, token, preload_content=False))
        first = next(events)
        assert first.get("type") == first_type, first
        return chain([first], events)

    return eventually(opened)


def status_of(action, *args):
    with pytest.raises(RequestFailed) as raised:
        action(*args)
    return raised.value.status


def test_lists_watches_and_answers_are_masked_and_a_foreign_application_is_fenced(argocd, start):
    token, sidecar = token_with(argocd, CONTROLLER_RULES), start()
    pod = sidecar.seen_by(token, argocd.namespace)
    eventually(lambda: sidecar.request("GET", argocd.path("secrets"), token).status == 200)
    for query in ({}, {"limit": 1}, {"pretty": "true"}):
        assert [is_masked(each) for each in pod.items("applications", **query)][:1] == [True]
    assert not is_masked(pod.get("applications", "mine"))
    assert status_of(pod.get, "applications", "home") == 404 and sidecar.count("fenced") == 1
    assert is_masked(pod.patch("applications", "home", {"status": {"note": "written"}}))

    events = watch(sidecar, argocd, token)
    assert [is_masked(next(events)["object"]) for _ in range(2)] in ([True, False], [False, True])
    argocd.patch("applications", "mine", {"metadata": {"annotations": {OWNER: None}}})
    assert is_masked(next(events)["object"])

    protobuf = {"Accept": "application/vnd.kubernetes.protobuf, application/json"}
    (secret,) = sidecar.request("GET", argocd.path("secrets"), token, protobuf).json()["items"]
    assert b64decode(secret["data"]["shard"]) == b"1" and argocd.shards() == {"big": 0}
    assert pod.items("configmaps") == argocd.items("configmaps")


def test_what_a_pod_was_shown_cannot_be_written_back(plane, argocd, start):
    sidecar = start()
    pod = sidecar.seen_by(plane.token, argocd.namespace)
    home, secret = pod.items("applications")[0], pod.get("secrets", "big")
    unmarked = secret | {"metadata": secret["metadata"] | {"annotations": {}}}
    for plural, body in (("applications", home), ("secrets", secret), ("secrets", unmarked)):
        path = argocd.path(plural, body["metadata"]["name"])
        assert sidecar.request("PUT", path, plane.token, json=body).status == 403
    assert sidecar.count("refused") == 3 and argocd.shards() == {"big": 0}


def test_it_lends_no_rights_and_takes_a_new_token_at_once(argocd, start):
    sidecar, path = start(), argocd.path("secrets")
    assert sidecar.request("GET", path).status == 403
    assert sidecar.request("GET", path, "expired").status == 401
    token = token_with(argocd, CONTROLLER_RULES)
    assert sidecar.request("DELETE", f"{path}/big", token).status == 403
    rotated = token_of(argocd, "limited")
    eventually(lambda: sidecar.request("GET", path, rotated).status == 200)


def test_it_outlasts_its_own_restart_an_api_server_restart_and_an_expired_watch(
    plane, argocd, start
):
    first = start()
    written = first.kubeconfig.read_bytes()
    assert first.stop() == 0
    sidecar = start()
    assert sidecar.kubeconfig.read_bytes() == written

    events = watch(sidecar, argocd, plane.token)
    next(events)
    plane.stop_apiserver()
    try:
        with pytest.raises(urllib3.exceptions.ProtocolError):
            list(events)
        assert sidecar.request("GET", argocd.path("applications"), plane.token).status == 502
    finally:
        plane.start_apiserver()
    pod = sidecar.seen_by(plane.token, argocd.namespace)
    eventually(lambda: sidecar.request("GET", pod.path("applications"), plane.token).status == 200)
    assert [is_masked(each) for each in pod.items("applications")] == [True, False]
    (event,) = watch(sidecar, argocd, plane.token, 1, "ERROR")
    assert (event["type"], event["object"]["code"]) == ("ERROR", 410)


def test_a_mask_is_refused_in_yaml_too(plane, argocd, start):
    sidecar = start()
    home = sidecar.seen_by(plane.token, argocd.namespace).items("applications")[0]
    del home["metadata"]["managedFields"]
    path = argocd.path("applications", "home") + "?fieldManager=tool"
    form = {"Content-Type": "application/apply-patch+yaml"}
    assert sidecar.request("PATCH", path, plane.token, form, body=yaml.dump(home)).status == 403
    del home["metadata"]["annotations"]
    assert sidecar.request("PATCH", path, plane.token, form, body=yaml.dump(home)).status == 200


def test_a_secret_in_protobuf_is_passed_on_unless_its_shard_is_masked(plane, argocd, start):
    sidecar, form = start(), "application/vnd.kubernetes.protobuf"
    argocd.add_cluster("other", shard=0, server=server_of("big") + "2")
    direct = urllib3.PoolManager(ca_certs=str(plane.certificate))
    headers = {"Authorization": f"Bearer {plane.token}", "Accept": form}
    for name, status in (("other", 200), ("big", 403)):
        path = argocd.path("secrets", name)
        body = direct.request("GET", plane.url + path, headers=headers).data
        assert body.startswith(b"k8s\0")
        answer = sidecar.request("PUT", path, plane.token, {"Content-Type": form}, body=body)
        assert answer.status == status


def test_many_reads_of_a_large_application_fit_the_printed_limit(plane, argocd, start):
    sidecar = start()
    argocd.patch("applications", "mine", {"status": {"note": "key: value " * 90_000}})
    path = argocd.path("applications", "mine")
    with ThreadPoolExecutor(75) as pool:
        answers = pool.map(lambda _: sidecar.request("GET", path, plane.token).status, range(150))
        assert set(answers) == {200}
    assert peak_mb(sidecar) < 256


def test_it_follows_a_new_ca(tmp_path):
    with ControlPlane(tmp_path / "plane") as own:
        upstream, path = own.kubeconfig("default"), "/api/v1/namespaces/default/secrets"
        with Sidecar(tmp_path / "pod", upstream, SHARING, 1) as sidecar:
            own.stop_apiserver()
            shutil.rmtree(own.certificate.parent)
            own.start_apiserver()
            assert sidecar.request("GET", path, own.token).status == 502
            eventually(lambda: sidecar.request("GET", path, own.token).status == 200)
