"""Which move goes first, and which waits give way to a more pressing reason."""

import pytest

from tests.support.world import UNPACED, World

GRACE = 300


def drain(world, *shards):
    world.set_policy(shardSettings=[{"shard": shard, "drain": True} for shard in shards])


def moved(world):
    return [(each.name, each.intent.reason) for each in world.landed if each.intent.moves]


@pytest.mark.parametrize("why", ["Drain", "Pin", "NotAllowed"])
def test_a_move_waits_for_the_pod_that_it_goes_to(why):
    world = World(2, moves=UNPACED)
    world.add("a", apps=1, shard=0, ours=True)
    world.run()
    world.set_pod(1, ready=False)
    if why == "Drain":
        drain(world, 0)
    else:
        world.annotate("a", {"pin" if why == "Pin" else "allowed-shards": 1})
    world.run(GRACE - 1)
    cluster = world.cluster("a")
    assert not world.writes
    assert (cluster.target, cluster.reason, cluster.waiting.reason) == (1, why, "TargetUnready")
    world.set_pod(1)
    world.run()
    assert world.shards() == {"a": 1}


def test_the_budget_goes_to_the_most_pressing_reason_first():
    # Both the names and the loads would give the opposite order.
    world = World(5, moves={"maxPerInterval": 0}, maxLoadPercent=1000)
    world.add("e", apps=1, shard=4, ours=True)
    world.add("d", apps=2, shard=0, ours=True, settings={"pin": 1})
    world.add("c", apps=3, shard=3, ours=True)
    world.add("b", apps=4, shard=0, ours=True, settings={"allowed-shards": "1-2"})
    world.add("a", apps=5, shard=2, ours=True)
    world.run()
    world.annotate("a", {"enabled": "false"})
    drain(world, 3)
    world.set_pod(4, ready=False)
    world.run(GRACE)
    world.set_policy(moves={"maxPerInterval": 1})
    world.run(600)
    assert moved(world)[:4] == [
        ("e", "ShardCritical"),
        ("d", "Pin"),
        ("c", "Drain"),
        ("b", "NotAllowed"),
    ]


def test_a_failover_goes_ahead_of_a_rebalance_of_larger_clusters():
    world = World(3, moves={"maxPerInterval": 0})
    world.add_all({f"big{n}": 10 for n in range(4)}, shard=0)
    world.add("small", apps=1, shard=2, ours=True)
    world.set_pod(2, ready=False)
    world.run(GRACE)
    assert {each.reason for each in world.report.clusters} & {"Overload", "Fill"}
    world.set_policy(moves={"maxPerInterval": 1})
    world.run()
    assert moved(world) == [("small", "ShardCritical")]


def test_for_one_reason_the_largest_cluster_goes_first():
    world = World(2, moves={"maxPerInterval": 1})
    world.add_all({"a": 1, "b": 9, "c": 5}, shard=1)
    drain(world, 1)
    world.run(120)
    assert [name for name, _ in moved(world)] == ["b", "c", "a"]


def test_a_move_with_no_answer_is_sent_again_ahead_of_a_more_pressing_one():
    world = World(3, moves={"maxPerInterval": 1}, maxLoadPercent=1000)
    world.add_all({"drained": 1, "pinned": 1}, {"drained": 2, "pinned": 0})
    drain(world, 2)
    world.step(crash_after=0)
    world.annotate("pinned", {"pin": 1})
    world.run(59)
    assert moved(world) == [("drained", "Drain")]
    assert world.cluster("pinned").waiting.reason == "Budget"


def just_moved():
    """The cluster "a" has been drained off shard 0, and its cooldown runs for a day."""
    world = World(3, moves={"cooldownSeconds": 24 * 3600})
    world.add("a", apps=2, shard=0, ours=True)
    drain(world, 0)
    world.run(60)
    assert moved(world) == [("a", "Drain")]
    return world, world.shards()["a"]


def test_a_cooldown_does_not_keep_a_cluster_on_a_dead_shard():
    world, shard = just_moved()
    world.set_pod(shard, ready=False)
    world.run(GRACE)
    assert moved(world)[1:] == [("a", "ShardCritical")]
    assert world.shards() == {"a": 3 - shard}


def test_a_cooldown_does_not_delay_a_pin():
    world, shard = just_moved()
    world.annotate("a", {"pin": 3 - shard})
    world.run()
    assert world.shards() == {"a": 3 - shard}


def test_a_sync_does_not_keep_a_cluster_on_a_dead_shard():
    world = World(3)
    world.add("a", apps=2, shard=2, ours=True)
    world.edit_apps("a", busy=True)
    world.set_pod(2, ready=False)
    world.run(GRACE)
    assert moved(world) == [("a", "ShardCritical")]
