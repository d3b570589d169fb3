"""What a resize must wait for, and what it need not."""

import pytest
from msgspec.structs import replace

from ballast.model.objects import ArgoResource, Ref
from ballast.model.snapshot import Refusal
from tests.support.resizing import AutoWorld
from tests.support.world import START


def test_allowed_shards_that_include_a_remaining_one_do_not_block_a_scale_down():
    world = AutoWorld(5, apps=2)
    world.add("choosy", apps=5, shard=4, ours=True, settings={"allowed-shards": "1,4"})
    world.play()
    assert world.scales == [3] and world.shards()["choosy"] == 1


@pytest.mark.parametrize(("unready", "scales"), [([4], [3]), ([3, 4], [])])
def test_a_scale_down_removes_one_unready_pod_but_not_two(unready, scales):
    world = AutoWorld(5, apps=3)
    for n, name in enumerate(world.names):
        world.set_shard(name, n % 3, "ballast")
    for shard in unready:
        world.set_pod(shard, ready=False)
    world.run(60)
    assert world.scales == scales


def test_a_resize_is_done_only_when_every_pod_is_ready():
    world = AutoWorld(2, apps=3)
    world.run()
    while world.roll_one():
        pass
    world.set_pod(2, ready=False)
    world.run(60)
    assert world.resizing.reason == "RollingOut" and not world.said("Resized")
    world.set_pod(2)
    world.run()
    assert len(world.said("Resized")) == 1


class OperatedWorld(AutoWorld):
    """The patch goes to the ArgoCD resource, and argocd-operator never passes it on."""

    def __init__(self):
        super().__init__(5, apps=3)
        self.change_workload(owner="example")
        resource = ArgoResource(Ref("ArgoCD", "example"), 1, 5)
        self.inventory.argo_resources.put("example", resource)

    def ask_for(self, shards):
        resource = self.inventory.argo_resources["example"]
        changed = replace(resource, shards=shards, generation=resource.generation + 1)
        self.inventory.argo_resources.put("example", changed)

    def edit_workload(self, replicas, variable):
        if self.workload:
            self.ask_for(replicas)
        else:
            super().edit_workload(replicas, variable)

    def draining(self):
        return [shard.shard for shard in self.report.shards if shard.draining]


def test_departing_shards_stay_empty_while_argocd_operator_may_yet_remove_them():
    world = OperatedWorld()
    world.run(300)
    assert world.scales == [3] and not world.said("Resized")
    world.run(900)
    (stuck,) = world.problems("ResizeStuck")
    assert "argocd-operator" in stuck

    world.set_policy(scaling={"mode": "Recommend"})
    world.run(600)
    assert world.draining() == [3, 4] and set(world.shards().values()) == {0, 1, 2}
    world.ask_for(5)
    world.run()
    assert world.draining() == []


def test_a_reverted_resize_is_tried_again_after_a_day_though_nothing_else_happens():
    world = AutoWorld(2, apps=3)
    world.play()
    world.scale(2)
    world.run(24 * 3600 - 1, reconciling=False)
    assert world.scales == [3] and world.decision.wake_at == world.now + 1
    world.run(1)
    assert world.scales == [3, 3]


@pytest.mark.parametrize(("definite", "draining"), [(False, True), (True, False)])
def test_a_patch_that_failed_with_no_clear_answer_may_yet_land(definite, draining):
    world = AutoWorld(5, apps=3)
    while not world.decide().scale:
        world.step()
        world.now += 1
        world.reconcile()
        assert world.now < START + 60
    world.step(crash_after=0)
    world.resize_refusal = Refusal("an error", world.now + 600, definite)
    world.run(10)
    world.set_policy(suspend=True)
    assert world.run(10).shards[4].draining is draining
    assert (world.decision.wake_at == world.now + 40) is draining
    assert not world.run(40).shards[4].draining


def test_a_resize_waits_for_a_move_that_may_yet_land():
    world = AutoWorld(2, apps=2)
    world.run()
    world.annotate("c0", {"pin": 1 - world.shards()["c0"]})
    assert world.step(crash_after=0).writes
    world.annotate("c0", {"pin": world.shards()["c0"]})
    world.need(3)
    world.run(599)
    assert not world.scales
    world.run(1)
    assert world.scales == [3]


def test_the_time_that_fewer_shards_sufficed_does_not_count_towards_more():
    world = AutoWorld(3, apps=2, scaling={"upStabilizationSeconds": 300})
    world.run(600)
    world.need(4)
    world.run(299)
    assert not world.scales
    world.run(1)
    assert world.scales == [4]


def test_shards_that_a_scale_down_removed_take_work_when_they_are_back():
    world = AutoWorld(5, apps=3)
    world.play()
    world.scale(5)
    assert world.scales == [3] and not any(shard.draining for shard in world.step().report.shards)
