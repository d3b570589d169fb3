"""A plan's moves go in an order that overloads no shard on the way."""

from ballast.model.report import Wait
from ballast.model.snapshot import Refusal
from tests.support.world import UNPACED, World, server_of


def making_room(**moves):
    """A pin takes `big` off shard 0, and the small clusters of shard 1 are to take its place."""
    world = World(2, moves=UNPACED | moves, memory={"enabled": False})
    world.add("big", apps=25, shard=0, ours=True, settings={"pin": 1})
    world.add_all(dict.fromkeys("abcde", 5), 1)
    return world


def test_a_move_waits_for_the_one_that_makes_its_room():
    world = making_room()
    world.edit_apps("big", 1, busy=True)
    world.run(500)
    assert world.loads()[0] <= world.report.shards[0].bound
    assert Wait.ROOM in {each.waiting.reason for each in world.report.clusters if each.waiting}
    world.edit_apps("big", 1, busy=False)
    assert world.run(130).holds("Balanced")


def test_a_move_that_keeps_being_refused_holds_up_no_drain():
    world = World(3, moves=UNPACED, shardSettings=[{"shard": 2, "drain": True}])
    world.add("big", apps=20, shard=0, ours=True, settings={"pin": 1})
    world.add_all(dict.fromkeys("abcd", 5), 2)
    world.refusing = {server_of("big"): lambda now: Refusal("403", now + 60)}
    assert world.run(200).shards[2].drained


def swapping(budget):
    world = World(2, moves=UNPACED | {"maxPerInterval": budget})
    world.add("a", apps=10, shard=0, ours=True, settings={"allowed-shards": 1})
    world.add("b", apps=10, shard=1, ours=True, settings={"allowed-shards": 0})
    return world


def test_an_exchange_goes_in_one_decision():
    assert len(swapping(2).step().writes) == 2


def test_an_exchange_waits_until_the_budget_holds_both_halves():
    world = swapping(2)
    world.add("c", apps=0, shard=0, ours=True, settings={"pin": 1})
    world.run(59)
    assert world.shards() == {"a": 0, "b": 1, "c": 1}
    assert world.cluster("a").waiting.reason is Wait.BUDGET
    assert world.run(1) and world.shards() == {"a": 1, "b": 0, "c": 1}


def test_a_budget_of_one_still_ends_an_exchange():
    world = swapping(1)
    world.run(61)
    assert world.shards() == {"a": 1, "b": 0}
