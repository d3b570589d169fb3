"""Where a cluster is aimed while a plan takes many decisions, or while a pod is unready."""

import pytest

from ballast.model.placement import Reason
from ballast.model.state import ClusterRecord, State, Target
from tests.support.world import UNPACED, World, server_of


def targets(world):
    return {each.name: each.target for each in world.report.clusters}


def filling():
    """A fifth shard has come, and the budget has let one cluster go to it."""
    world = World(4, moves={"maxPerInterval": 1, "settleSeconds": 0})
    world.add_all({f"c{n}": 1 for n in range(48)}, {f"c{n}": n % 4 for n in range(48)})
    world.run()
    world.scale(5)
    world.run()
    assert len(world.moves()) == 1
    return world


def test_a_fill_ends_where_it_was_first_planned_to():
    world = filling()
    planned = targets(world)
    for _ in range(12):
        world.run(60)
        assert targets(world) == planned
    assert world.shards() == planned
    assert not any(record.target for record in world.state.clusters.values())


def test_a_failover_under_way_keeps_its_targets():
    world = World(4, moves={"maxPerInterval": 1})
    world.add_all({f"c{n}": 1 + n % 3 for n in range(24)}, {f"c{n}": n % 4 for n in range(24)})
    world.set_pod(3, ready=False)
    world.run(300)
    planned = targets(world)
    world.set_apps("c0", 2)
    world.run(600)
    assert world.shards() == planned


@pytest.mark.parametrize("unready", range(3))
@pytest.mark.parametrize("settings", [{}, {"pin": 0}, {"allowed-shards": "0-1"}])
def test_a_new_cluster_starts_on_a_ready_shard_and_as_its_owner_asks_if_it_can(settings, unready):
    world = World(3, moves=UNPACED)
    world.run()
    world.set_pod(unready, ready=False)
    for n in range(6):
        world.add(f"c{n}", apps=1, settings=settings)
    first = {write.shard for write in world.step().writes}
    ready = {0, 1, 2} - {unready}
    asked = {0} if "pin" in settings else {0, 1} if settings else ready
    assert first == (asked & ready or ready)


def test_a_new_cluster_whose_only_allowed_shard_is_unready_is_not_put_elsewhere():
    world = World(3, moves=UNPACED)
    world.run()
    world.set_pod(2, ready=False)
    for n in range(6):
        world.add(f"c{n}", apps=1, settings={"allowed-shards": "2"})
    assert not world.step().writes
    world.set_pod(2)
    assert {write.shard for write in world.step().writes} == {2}


@pytest.mark.parametrize(
    ("value", "reason"), [(2, "ShardGone"), (3, "InvalidShard"), (-1, "InvalidShard")]
)
def test_a_repair_tells_a_shard_that_went_from_one_that_never_was(value, reason):
    world = World(3)
    world.run()
    world.add("a", apps=1, shard=2)
    world.run()
    world.set_shard("a", value)
    world.scale(2)
    world.run()
    (move,) = world.moves()
    assert move.reason == reason
    assert (move.source == 2) is (reason == "ShardGone")


def test_a_drain_by_command_is_forgotten_with_its_shard():
    world = World(3)
    world.run()
    world.save(world.state.with_drains([2]))
    assert world.run().shards[2].draining
    world.scale(2)
    world.run()
    world.scale(3)
    assert not world.run().shards[2].draining


def test_a_pod_that_is_unready_for_a_moment_does_not_change_the_plan():
    world = filling()
    world.run(240)
    planned = targets(world)
    world.set_pod(4, ready=False)
    world.run(120)
    world.set_pod(4)
    world.run(900)
    assert world.shards() == planned


def test_a_suspended_policy_shows_a_fresh_plan_and_stores_none():
    world = filling()
    world.set_policy(suspend=True)
    world.run()
    assert not any(record.target for record in world.state.clusters.values())


def test_the_rest_of_a_plan_is_kept_while_its_overload_lasts():
    world = World(3, moves={"maxPerInterval": 1})
    world.add_all({f"c{n}": 2 for n in range(30)}, {f"c{n}": n % 3 for n in range(30)})
    world.run()
    world.set_apps("c0", 14)
    world.run()
    planned = targets(world)
    world.run(30)
    pending = {each.server for each in world.report.clusters if each.reason == "Overload"}
    assert pending == {s for s, record in world.state.clusters.items() if record.target} != set()
    assert world.report.condition("Balanced").reason == "MovesPending"
    world.run(600)
    assert world.shards() == planned


def test_a_cluster_that_is_bound_elsewhere_is_first_recorded_where_it_runs():
    world = World(2, mode="Observe", shardSettings=[{"shard": 1, "drain": True}])
    world.add_all({f"c{n}": 1 for n in range(8)}, ours=False)
    running = {each.name: each.applied for each in world.run().clusters}
    world.set_policy(mode="Apply", moves={"maxPerInterval": 0})
    world.run(10)
    assert world.shards() == running and 1 in running.values()


def test_a_plan_that_release_0_1_0_left_half_done_is_finished_as_it_stands():
    world = World(3, moves={"maxPerInterval": 1, "settleSeconds": 0})
    apps = {"big0": 6, "big1": 6, "c0": 3, "c1": 2, "c2": 2, "c3": 3, "c4": 3}
    world.add_all(apps, dict.fromkeys(apps, 0) | {"c2": 2, "big0": 1})
    left = {"c1": 1, "c3": 2, "c4": 2}
    records = {server_of(name): ClusterRecord(shard) for name, shard in world.shards().items()}
    records |= {
        server_of(n): ClusterRecord(0, target=Target(to, Reason.FILL)) for n, to in left.items()
    }
    world.save(State(records, count=3, layout="a digest of that release"))
    world.run(150)
    assert {server: to for _, server, to in world.writes} == {
        server_of(n): to for n, to in left.items()
    }
