"""Turning sharing on, off or around, in the right order and in wrong ones."""

import pytest
from msgspec.structs import replace

from ballast.model.messages import BadInput, BallastError
from ballast.model.sharing import Sidecar
from ballast.whatif.release import moves_home
from ballast.whatif.split import share_cluster
from tests.support.sharing import BIG, SharingWorld


def misowned(world):
    return world.problems("TwoOwners") + world.problems("Unclaimed")


def roll(world, sidecar, pods):
    world.set_sidecar(sidecar, roll=False)
    # Each is deleted, and then started.
    for _ in range(2 * pods):
        world.roll_one()
    world.run(30)


def test_no_step_of_the_documented_order_is_a_fault():
    world = SharingWorld()
    world.wish()
    world.set_sidecar(Sidecar((world.sharing,)), roll=False)
    while world.roll_one():
        world.step()
        assert not misowned(world)
    world.run(60)
    world.set_policy(split=[])
    world.refuse_application_moves(100)
    assert not world.run(60).holds("Degraded")
    away = 90 - world.parts()[0]
    assert f"`ballast release --split` for the {away} that" in world.problems("SplitWaiting")[0]


def test_a_new_home_in_the_policy_does_not_take_the_secret_from_the_sidecars_home():
    world = SharingWorld().share()
    world.set_policy(split=[{"server": BIG, "shards": [1, 0, 2]}])
    world.run(600)
    assert world.shards() == {"big": 0} and not any(
        app.traits.owner for app in world.apps().values()
    )
    assert "remove the sidecar, wait" in world.problems("SplitWaiting")[0] and not misowned(world)
    roll(world, None, 3)
    world.run(600)
    assert world.shards() == {"big": 1}


@pytest.mark.parametrize(
    ("before", "after", "told"),
    [
        ((0, 1, 2), (1, 0, 2), "pods 0 and 1 each claim 90"),
        ((1, 0, 2), (0, 1, 2), "no pod claims 90"),
    ],
)
def test_sidecars_that_disagree_on_home_are_a_fault(before, after, told):
    world = SharingWorld(members=before).share()
    world.set_policy(split=[{"server": BIG, "shards": list(after)}])
    world.run(600)
    roll(world, Sidecar((replace(world.sharing, shards=after),)), 2)
    assert told in misowned(world)[0] and world.report.holds("Degraded")


def test_a_sidecar_before_the_secret_is_home_is_two_owners_and_no_conflict_of_pins():
    world = SharingWorld(members=(1, 0, 2))
    world.set_shard("big", 0)
    world.wish()
    roll(world, Sidecar((world.sharing,)), 2)
    assert "pods 0 and 1 each claim 90" in misowned(world)[0]
    assert not world.problems("ConflictingPins")


def test_annotations_that_were_left_behind_are_two_owners_when_the_sidecar_returns():
    world = SharingWorld().share()
    world.set_policy(split=[], suspend=True)
    roll(world, None, 3)
    assert not misowned(world)
    roll(world, Sidecar((world.sharing,)), 1)
    assert f"pods 0 and 2 each claim {world.parts()[2]}" in misowned(world)[0]


def test_release_brings_nothing_to_a_dead_home_and_the_members_work_is_not_denied():
    world = SharingWorld().share()
    world.set_pod(0, ready=False)
    world.run(900)
    world.set_policy(split=[])
    world.run(30)
    assert "nobody reconciles" not in world.problems("ShardDown")[0]
    with pytest.raises(BallastError, match=r"shard 0, the home of .* is not ready"):
        moves_home(world.snapshot(), world.inventory.apps.annotated(), world.now)


@pytest.mark.parametrize("drained", [0, 2])
def test_the_cache_of_a_drained_member_is_no_imbalance(drained):
    world = SharingWorld(limit=4000).share()
    world.set_policy(shardSettings=[{"shard": drained, "drain": True}])
    assert world.run(900).holds("Balanced") and drained not in world.parts()
    assert world.cluster("big").hold == "Home"


@pytest.mark.parametrize("name", ["big", BIG])
def test_a_shared_cluster_is_found_and_not_shared_twice(name):
    world = SharingWorld().share()
    with pytest.raises(BadInput, match="is shared already"):
        share_cluster(*world.fleet_and_plan(), name, None, "i")
