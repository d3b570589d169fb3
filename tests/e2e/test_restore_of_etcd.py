"""After a restore of etcd, the versions that Ballast has seen lie in the future."""

import shutil

import pytest

from tests.support.control_plane import ControlPlane
from tests.support.waiting import eventually


@pytest.fixture
def plane(tmp_path):
    with ControlPlane(tmp_path / "plane") as running:
        yield running


def while_stopped(plane, work):
    plane.stop_apiserver()
    plane.etcd.stop()
    work()
    plane.start_etcd()
    plane.start_apiserver()


def test_the_fleet_is_listed_again(plane, argocd, start_operator, tmp_path):
    data, backup = plane.folder / "etcd", tmp_path / "backup"
    argocd.install(shards=2)
    argocd.add_cluster("old")
    argocd.set_policy()
    while_stopped(plane, lambda: shutil.copytree(data, backup))
    argocd.add_cluster("lost", apps=300)
    operator = start_operator("--lease-seconds", 4)
    eventually(lambda: argocd.published().keys() == {"old", "lost"})

    while_stopped(plane, lambda: (shutil.rmtree(data), shutil.copytree(backup, data)))
    argocd.add_cluster("new")
    eventually(lambda: argocd.published() == argocd.shards() and argocd.holds("Ready"))
    assert operator.get("/v1/clusters/lost").status == 404
