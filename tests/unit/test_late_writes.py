"""Time passes between a decision and its write, and others act in it."""

from itertools import pairwise

import pytest

from tests.support.world import World


def draining(clusters, **moves):
    world = World(2, moves=moves, shardSettings=[{"shard": 1, "drain": True}])
    world.add_all({f"c{n}": 1 for n in range(clusters)}, shard=1)
    return world


def once(world, change):
    def meanwhile():
        world.meanwhile = lambda: None
        change()

    world.meanwhile = meanwhile


def test_the_budget_counts_from_when_a_write_lands():
    world = draining(4, maxPerInterval=1)
    delays = iter([25, 0, 25, 0])
    world.write_delay = next(delays)
    world.meanwhile = lambda: setattr(world, "write_delay", next(delays, 0))
    world.run(600)
    gaps = [later - earlier for (earlier, *_), (later, *_) in pairwise(world.writes)]
    assert len(gaps) == 3 and min(gaps) >= 60


def test_the_cooldown_counts_from_when_a_write_lands():
    world = draining(1, cooldownSeconds=600)
    world.write_delay = 25
    world.run()
    world.write_delay = 0
    world.set_policy(shardSettings=[])
    world.annotate("c0", {"allowed-shards": "1"})
    world.run(700)
    (there, *_), (back, *_) = world.writes
    assert back - there == 600


def test_a_shard_that_is_set_by_hand_before_the_write_lands_is_a_pin():
    world = draining(1)
    world.scale(3)
    world.set_policy(shardSettings=[{"shard": shard, "drain": True} for shard in (1, 2)])
    once(world, lambda: world.set_shard("c0", 2))
    world.run(1200)
    assert world.shards() == {"c0": 2} and world.cluster("c0").hold == "HandSet"
    assert not world.writes and not world.moves() and not world.said("Moved")


def test_a_write_that_meets_an_edited_secret_is_sent_again_and_counted_once():
    world = draining(2, maxPerInterval=1)
    world.write_delay = 2
    once(world, lambda: world.annotate("c0", {"group": "blue"}))
    assert world.step().writes and not world.writes
    world.run(30)
    assert world.shards() == {"c0": 0, "c1": 1}
    assert len(world.moves()) == len(world.said("Moved")) == 1


@pytest.mark.parametrize("setting", [{"pin": 1}, {"hold-until": "2100-01-01T00:00:00Z"}])
def test_a_setting_that_arrives_before_the_write_lands_calls_the_move_off(setting):
    world = draining(1)
    once(world, lambda: world.annotate("c0", setting))
    assert world.step().writes
    world.run(1200)
    assert world.shards() == {"c0": 1} and not world.moves()
