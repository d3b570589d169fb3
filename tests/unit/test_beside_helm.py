"""Resizing a controller whose count a person, Helm or Git has set."""

from msgspec.structs import replace

from ballast.model.objects import Ref
from ballast.model.problems import Cause, Problem
from tests.support.objects import read, workload
from tests.support.resizing import AT_ONCE, AutoWorld


def without_a_minimum(shards):
    return AutoWorld(shards, apps=1, scaling=AT_ONCE | {"minShards": None})


def test_auto_returns_to_the_count_that_a_person_set_and_no_further():
    world = without_a_minimum(3)
    world.play()
    assert not world.scales and "that a person set" in world.report.recommendation_basis
    for need in (5, 1):
        world.need(need)
        world.play(600)
    assert world.scales == [5, 3]
    world.scale(4)
    world.set_policy(maxLoadPercent=111)
    world.play(600)
    assert world.workload.replicas == 4


def test_min_shards_lets_auto_go_lower():
    world = without_a_minimum(3)
    world.set_policy(scaling={"minShards": 1})
    world.play(600)
    assert world.scales == [1]


def test_a_resize_beside_helm_is_told_before_it_happens():
    world = AutoWorld(2, apps=3, scaling={})
    world.change_workload(installer="helm")
    assert not world.run().holds("Degraded") and world.problems("CountInManifest")
    assert world.resizing.reason == "Stabilizing" and "live count" in world.resizing.message


def test_a_tool_that_applies_the_controller_is_recognized():
    def installer(manager, operation):
        document = workload()
        document["metadata"]["managedFields"] = [{"manager": manager, "operation": operation}]
        return read(document).controller.workload.installer

    assert installer("helm", "Update") == "helm" and installer("flux", "Apply") == "flux"
    assert not installer("ballast", "Update")


def test_an_outdated_crd_stops_any_resize():
    world = AutoWorld(2, apps=3)
    outdated = Problem(Cause.OUTDATED_CRD, Ref("CustomResourceDefinition", "x"), "it is old")
    snapshot = world.snapshot
    world.snapshot = lambda: replace(snapshot(), problems=(outdated,))
    world.play()
    assert not world.scales and "CRD is out of date" in world.resizing.message
