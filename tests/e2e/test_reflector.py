"""Lists and watches against an API server that really forgets old versions, within seconds."""

import shutil

import pytest

from ballast.demo.api import in_parallel
from ballast.demo.argocd import server_of
from ballast.kube.reflector import PAGE_SIZE
from tests.support.control_plane import ControlPlane
from tests.support.expiry import outlive_token, outlive_version
from tests.support.proxy import WRITES
from tests.support.waiting import eventually

NEXT_PAGE = r"applications\?.*continue="


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    # The watch cache would go on serving Applications' old versions after etcd has dropped them.
    flags = ["--etcd-compaction-interval=500ms", "--watch-cache-sizes=applications.argoproj.io#0"]
    folder = tmp_path_factory.mktemp("forgetful-plane")
    with ControlPlane(folder, flags) as running:
        yield running
    shutil.rmtree(folder / "etcd")


@pytest.fixture
def fleet(argocd):
    """Cluster a is on shard 0 and b on shard 1, so the shards' metrics count their Applications."""
    argocd.install(shards=2)
    argocd.add_clusters({"a": 0, "b": 0}, shard={"a": 0, "b": 1})
    argocd.set_policy()
    return argocd


def add(fleet, name, cluster):
    fleet.add_app(name, {"server": server_of(cluster)})


def retarget(fleet, name, cluster):
    fleet.patch("applications", name, {"spec": {"destination": {"server": server_of(cluster)}}})


def counts(operator):
    return [operator.metric("ballast_shard_applications", shard=shard) for shard in (0, 1)]


def test_a_list_outlasts_its_continue_token_and_misses_no_change(
    plane, fleet, proxy, start_operator
):
    names = [f"app-{number:04}" for number in range(PAGE_SIZE + 20)]
    in_parallel(lambda name: add(fleet, name, "a"), names)
    proxy.fail(504, "GET", NEXT_PAGE, times=1)
    second_page = proxy.hold("GET", NEXT_PAGE)
    operator = start_operator(kubeconfig=proxy.kubeconfig)
    (request,) = eventually(lambda: second_page.hits)
    eventually(lambda: any(watch.status for watch in proxy.seen("WATCH", "applications")))

    # Each kind of change, on the page that has been read and on the one that has not.
    for gone, moved, new in ((names[0], names[1], "aaa"), (names[-1], names[-2], "zzz")):
        fleet.delete("applications", gone)
        retarget(fleet, moved, "b")
        add(fleet, new, "b")
    outlive_token(plane, request)
    assert operator.get("/readyz").status == 503
    assert operator.metric("ballast_loop_duration_seconds_count") == 0
    second_page.lift()

    eventually(lambda: counts(operator) == [len(names) - 4, 4])
    # It went on from where it was. Starting again would never finish on a fleet this slow to list.
    pages = proxy.seen("GET", r"applications\?")
    assert [(page.status, "continue" in page.query) for page in pages][:4] == [
        (200, False),
        (504, True),
        (410, True),
        (200, True),
    ]


def test_a_relist_finds_what_the_watch_missed_and_holds_up_nothing_but_writes(
    plane, fleet, proxy, start_operator
):
    for name in ("gone", "also-gone", "moved", "same"):
        add(fleet, name, "a")
    operator = start_operator("--lease-seconds", "10", kubeconfig=proxy.kubeconfig)
    eventually(lambda: counts(operator) == [4, 0] and fleet.published())

    watch, relist = proxy.hold("WATCH", "applications"), proxy.hold("GET", r"applications\?")
    proxy.cut_watches("applications")
    (request,) = eventually(lambda: watch.hits)
    fleet.delete("applications", "gone")
    fleet.delete("applications", "also-gone")
    retarget(fleet, "moved", "b")
    add(fleet, "new", "b")
    outlive_version(plane, request.path, fleet.get("applications", "new"))
    watch.lift()
    eventually(lambda: relist.hits and operator.metric("ballast_report_stale"))

    fleet.add_cluster("c")
    renewals = len(proxy.seen("PUT", "/leases/"))
    eventually(lambda: len(proxy.seen("PUT", "/leases/")) > renewals)
    assert [operator.get(path).status for path in ("/healthz", "/readyz")] == [200, 200]
    assert counts(operator) == [4, 0]
    assert not proxy.seen(WRITES, "/secrets/")

    relist.lift()
    eventually(lambda: counts(operator) == [1, 2] and fleet.shards()["c"] is not None)
    add(fleet, "later", "a")
    eventually(lambda: counts(operator) == [2, 2])


def test_a_write_answered_during_a_relist_does_not_hide_a_later_deletion(
    fleet, proxy, start_operator
):
    operator = start_operator(kubeconfig=proxy.kubeconfig, wait="/readyz")
    relist = proxy.hold("GET", r"/secrets\?")

    def start_a_relist(_):
        proxy.fail(410, "WATCH", "/secrets", times=1)
        proxy.cut_watches("/secrets")
        eventually(lambda: relist.hits)

    patch = proxy.before(start_a_relist, "PATCH", "/secrets/c")
    fleet.add_cluster("c")
    eventually(lambda: patch.hits and patch.hits[0].status == 200)
    eventually(lambda: operator.metric("ballast_report_stale"))
    fleet.delete("secrets", "c")
    relist.lift()
    eventually(lambda: operator.get("/v1/clusters/c").status == 404)
