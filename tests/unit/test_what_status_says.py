"""The headline figures and conditions must not flatter a fleet that is in trouble."""

import pytest

from ballast.model.messages import BallastError
from ballast.model.snapshot import Refusal
from ballast.views.report import cluster_document
from ballast.whatif.release import plan_release
from tests.support.world import UNPACED, World, server_of


def even(shards=3, **spec):
    world = World(shards, **spec)
    world.add_all({f"c{n}": 2 for n in range(12)}, {f"c{n}": n % shards for n in range(12)})
    world.run()
    return world


def test_a_dead_shard_is_a_fault_that_names_what_is_stranded_on_it():
    world = even(moves=UNPACED)
    world.annotate("c2", {"pin": 2})
    world.set_pod(2, ready=False)
    degraded = world.run(300).condition("Degraded")
    assert degraded.reason == "ShardDown" and "nobody reconciles c2," in degraded.message


def test_a_frozen_fleet_is_not_called_balanced():
    world = even()
    for shard in (1, 2):
        world.set_pod(shard, ready=False)
    balanced = world.run(300).condition("Balanced")
    assert (balanced.status, balanced.reason) == (False, "Frozen")


def test_beside_a_giant_the_peak_and_oversized_go_by_an_even_split():
    world = World(3, moves=UNPACED)
    world.add_all({"nine": 9, "six": 6, "three": 3, "one": 1}, shard=0)
    report = world.run()
    assert report.peak == pytest.approx(9 / (19 / 3))
    assert [each.name for each in report.clusters if each.oversized] == ["nine"]
    assert [each.load for each in report.shards if each.load > each.bound] == [9]


def test_a_drained_shard_is_not_safe_to_remove_while_a_higher_one_has_clusters():
    world = even(moves=UNPACED, shardSettings=[{"shard": 1, "drain": True}])
    middle = world.run(120).shards[1]
    assert middle.drained and not middle.safe_to_remove
    world.set_policy(shardSettings=[{"shard": n, "drain": True} for n in (1, 2)])
    assert [each.safe_to_remove for each in world.run(120).shards] == [False, True, True]


def test_many_refusals_for_one_cause_are_one_problem():
    world = World(3)
    world.add_all({f"c{n}": 1 for n in range(5)}, ours=False)
    world.refusals = {server_of(n): Refusal("403 Forbidden", world.now + 9) for n in world.shards()}
    world.run()
    (problem,) = world.problems("WriteRefused")
    assert "policy.spec.mode=Apply" in problem and world.cluster("c3").problems


def test_settings_that_match_nothing_get_advice():
    entry = {"name": "typo", "settings": {"pin": "1"}}
    world = even(shardSettings=[{"shard": 7, "drain": True}], discovery={"clusters": [entry]})
    (advice,) = world.problems("UnusedSettings")
    assert "cluster 'typo', shard 7" in advice and not world.report.holds("Degraded")


def test_a_rollout_is_mentioned_even_if_no_move_waits_for_it():
    world = even()
    world.edit_workload(4, 4)
    world.run()
    assert "4 shards. Ballast uses the 3 that" in world.problems("RollingOut")[0]


def test_release_refuses_while_the_pods_disagree():
    world = even()
    assert len(plan_release(world.snapshot(), world.now)) == 12
    world.edit_workload(5, 5)
    world.roll_one()
    with pytest.raises(BallastError, match="disagree"):
        plan_release(world.snapshot(), world.now)


def test_explain_gives_a_move_as_a_plan_does():
    world = even(shardSettings=[{"shard": 2, "drain": True}])
    document = cluster_document(world.cluster("c2"))
    move = {"from": 2, "to": world.shards()["c2"], "at": "2027-01-15T08:00:00Z", "reason": "Drain"}
    assert document["handover"] == move | {"confirmed": False}
    assert (document["stalled"], document["hold"]) == (False, None)


def test_a_small_pinned_cluster_is_not_blamed_for_what_large_ones_cause():
    world = World(3, moves=UNPACED, memory={"enabled": False})
    world.add_all({"a": 20, "b": 20, "c": 20, "d": 20}, {"a": 0, "b": 0, "c": 1, "d": 2})
    world.add("small", apps=1, shard=0, ours=True, settings={"pin": 0})
    world.annotate("a", {"allowed-shards": 0})
    world.annotate("b", {"allowed-shards": 0})
    assert world.run(60).condition("Balanced").reason == "BoundOutOfReach"
