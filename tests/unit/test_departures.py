"""What is remembered of a cluster whose Secret has gone, and for how long."""

import pytest

from ballast.decide import clusters
from tests.support.world import World, server_of

DAY = 24 * 3600


def remembered(world):
    return set(world.state.clusters)


@pytest.mark.parametrize(("away", "change"), [(DAY - 1, "Restore"), (DAY, "Place")])
def test_a_departed_cluster_is_remembered_for_a_day(away, change):
    world = World(3)
    world.add("a", apps=1, shard=2, ours=True)
    world.run()
    world.remove("a")
    world.run(away, reconciling=False)
    assert remembered(world) == ({server_of("a")} if change == "Restore" else set())
    world.add("a", apps=1)
    world.run()
    assert [each.intent.change for each in world.landed] == [change]


def test_a_cluster_that_leaves_again_is_remembered_from_then():
    world = World(3)
    for _ in range(2):
        world.add("a", apps=1)
        world.run()
        world.remove("a")
        world.run(DAY - 1, reconciling=False)
        assert remembered(world) == {server_of("a")}


def test_of_too_many_departed_clusters_the_latest_are_remembered(monkeypatch):
    monkeypatch.setattr(clusters, "MAX_DEPARTED", 2)
    world = World(1)
    world.add_all(dict.fromkeys("abcd", 1), shard=0)
    world.run()
    for name in "dacb":
        world.remove(name)
        world.run(1)
    assert remembered(world) == {server_of("c"), server_of("b")}


def test_a_cluster_whose_shard_was_set_by_hand_is_forgotten_at_once():
    world = World(3)
    world.add("a", apps=1, shard=2)
    world.run()
    world.remove("a")
    world.run()
    assert remembered(world) == set()


def test_a_secret_that_is_made_again_gets_its_old_shard_whichever_that_was():
    for shard in range(3):
        world = World(3)
        world.add("a", apps=1, shard=shard, ours=True)
        world.run()
        world.remove("a")
        world.run(60)
        world.add("a", apps=1)
        world.run()
        assert world.shards() == {"a": shard}


def test_a_secret_that_comes_back_from_a_backup_with_our_shard_is_no_pin():
    world = World(3)
    world.add("a", apps=1, shard=2, ours=True)
    world.run()
    world.remove("a")
    world.set_policy(shardSettings=[{"shard": 2, "drain": True}])
    world.run(60)
    world.add("a", apps=1, shard=2)
    world.run()
    assert [move.reason for move in world.moves()] == ["Drain"]


def test_a_cluster_that_leaves_with_its_first_write_unanswered_is_remembered():
    world = World(3)
    world.run()
    world.add("a", apps=1)
    (write,) = world.step(crash_after=0).writes
    world.remove("a")
    world.run(10)
    world.add("a", apps=1, shard=write.shard)
    world.run()
    assert world.cluster("a").hold is None
