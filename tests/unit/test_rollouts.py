"""Only shards that every running pod knows are used."""

import pytest

from tests.support.world import UNPACED, World


def balanced(shards=3, clusters=24, **spec):
    world = World(shards, **spec)
    names = [f"c{n}" for n in range(clusters)]
    world.add_all(dict.fromkeys(names, 2), {name: n % shards for n, name in enumerate(names)})
    world.run()
    return world


def test_nothing_goes_to_a_new_shard_until_the_last_pod_knows_it():
    world = balanced(moves=UNPACED)
    world.edit_workload(4, 4)
    for step in range(6):
        world.roll_one()
        world.add(f"new{step}", apps=1)
        world.run(10)
        assert not world.moves()
        assert 3 not in world.shards().values() or world.pod(0) is None
    world.roll_one()
    world.run()
    assert sum(move.to == 3 for move in world.moves()) >= 5


def test_a_rolling_restart_moves_nothing_even_in_a_lopsided_fleet():
    world = World(3)
    world.add_all({f"c{n}": 5 for n in range(6)}, shard=0)
    world.edit_workload(3, 3)
    for _ in range(5):
        world.roll_one()
        world.run(100)
    assert not world.writes
    assert {c.waiting.reason for c in world.report.clusters if c.reason} == {"Rollout"}


def test_a_stuck_rollout_is_reported_and_stops_holding_moves_back():
    world = World(3)
    world.add_all({f"c{n}": 5 for n in range(6)}, shard=0)
    world.edit_workload(3, 3)
    world.run(899)
    assert not world.writes
    world.run(1)
    assert world.problems("RolloutStuck") and world.loads() == {0: 10, 1: 10, 2: 10}


def test_a_count_that_comes_back_within_the_settling_time_moves_nothing():
    world = balanced()
    world.scale(5)
    world.run(59)
    assert {c.waiting.reason for c in world.report.clusters if c.reason} == {"Settling"}
    world.scale(3)
    world.run(600)
    assert not world.writes


def test_scaling_down_empties_the_lost_shard_at_once_and_leaves_the_others():
    world = balanced(4, moves={"maxPerInterval": 0})
    before = world.shards()
    world.edit_workload(3, 3)
    world.run()
    moved = {name for name, shard in world.shards().items() if shard != before[name]}
    assert moved == {name for name, shard in before.items() if shard == 3}
    assert {(move.source, move.reason) for move in world.moves()} == {(3, "ShardGone")}
    assert world.loads() == {0: 16, 1: 16, 2: 16}


def test_a_drained_shard_is_safe_to_remove_once_its_handovers_are_confirmed():
    world = balanced(4, moves=UNPACED)
    world.set_policy(shardSettings=[{"shard": 3, "drain": True}])
    world.run(5)
    assert world.report.shards[3].clusters == 0 and not world.report.shards[3].safe_to_remove
    world.reconcile()
    world.run()
    assert world.report.shards[3].safe_to_remove
    writes = len(world.writes)
    world.scale(3)
    world.run(600)
    assert len(world.writes) == writes


@pytest.mark.parametrize(("replicas", "variable"), [(2, 3), (3, 2), (5, 2)])
def test_when_the_variable_and_the_replicas_differ_the_lower_counts(replicas, variable):
    world = World(1)
    world.edit_workload(replicas, variable)
    while world.roll_one():
        pass
    world.add_all({f"c{n}": 1 for n in range(10)}, ours=False)
    world.run(5)
    assert set(world.shards().values()) == {0, 1}
    (problem,) = world.problems("ReplicaMismatch")
    assert f"is {variable} but it has {replicas} replicas" in problem


@pytest.mark.parametrize(
    ("replicas", "variable", "reason"),
    [(3, None, "ShardingNotInEffect"), (3, 1, "ShardingNotInEffect"), (0, 3, "ScaledToZero")],
)
def test_without_sharding_in_effect_nothing_is_written(replicas, variable, reason):
    world = World(3)
    world.edit_workload(replicas, variable)
    world.add("a", apps=1, shard=-1)
    ready = world.run(600).condition("Ready")
    assert (ready.status, ready.reason) == (False, reason)
    assert not world.writes and world.state is None


def test_one_pod_that_handles_everything_does_not_pull_the_fleet_to_shard_0():
    world = balanced()
    world.edit_workload(3, 1)
    world.start_pod(2)
    world.edit_workload(3, 3)
    assert world.run(60).condition("Ready").reason == "ShardingNotInEffect"
    assert not world.writes


def test_a_hand_set_pin_on_a_shard_that_is_rolling_out_is_left_alone():
    world = balanced()
    world.edit_workload(4, 4)
    world.set_shard("c0", 3)
    world.run(60)
    assert world.shards()["c0"] == 3


def test_a_new_cluster_avoids_a_shard_whose_pod_is_not_ready():
    world = balanced()
    world.set_pod(1, ready=False)
    for n in range(6):
        world.add(f"new{n}", apps=1)
    world.run()
    assert {world.shards()[f"new{n}"] for n in range(6)} == {0, 2}


def test_nothing_is_moved_onto_a_shard_that_a_resize_is_about_to_remove():
    world = World(3, moves=UNPACED, scaling={"mode": "Auto", "minShards": 2, "maxShards": 2})
    world.add_all({f"c{n}": 2 for n in range(6)}, shard=0)
    world.add("leaving", apps=1, shard=2, ours=True)
    world.run()
    assert {move.to for move in world.moves()} == {1}


def test_a_leftover_spec_shards_does_not_take_over_when_the_workload_disappears():
    world = balanced(4)
    world.set_policy(shards=2)
    world.inventory.statefulsets.clear()
    assert world.run(60).condition("Ready").reason == "NoShardCount" and not world.writes
    world.set_policy(shards=4)
    assert world.run().holds("Ready")


def test_recreating_a_pod_that_never_gets_ready_is_no_progress():
    world = balanced()
    world.edit_workload(3, 3)
    for _ in range(3):
        world.delete_pod(2)
        world.run(5)
        world.start_pod(2, ready=False)
        world.run(600)
    assert world.problems("RolloutStuck") and 2 not in world.shards().values()


def test_clusters_leaving_a_dead_shard_are_not_aimed_at_an_unready_one():
    world = balanced(4, moves=UNPACED)
    world.set_pod(3, ready=False)
    world.run(290)
    world.set_pod(1, ready=False)
    world.run(20)
    assert 3 not in world.shards().values() and {move.to for move in world.moves()} == {0, 2}


def test_a_draining_shard_that_dies_is_not_waited_for():
    world = balanced(moves={"syncWaitSeconds": 3600})
    world.edit_apps("c2", 1, busy=True)
    world.set_policy(shardSettings=[{"shard": 2, "drain": True}])
    world.run(120)
    assert world.cluster("c2").waiting.reason == "Syncing"
    world.set_pod(2, ready=False)
    world.run(300)
    assert world.cluster("c2").handover.reason == "ShardCritical"
