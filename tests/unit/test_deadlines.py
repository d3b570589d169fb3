"""Whatever waits for a time wakes the loop then. Nothing else wakes it in these tests."""

from tests.support.resizing import AutoWorld
from tests.support.world import START, World, server_of

HOUR = 3600


def quietly(world, seconds=HOUR):
    """When each write of the next hour lands, in seconds from now."""
    start, before = world.now, len(world.writes)
    world.run(seconds, reconciling=False)
    return [at - start for at, _, _ in world.writes[before:]]


def first_time(world, happened):
    """In seconds from now."""
    start, times = world.now, []
    world.run(HOUR, reconciling=False, each=lambda: happened() and times.append(world.now))
    return times[0] - start


def draining(clusters, **moves):
    world = World(2, moves=moves, shardSettings=[{"shard": 1, "drain": True}])
    world.add_all({f"c{n}": 1 for n in range(clusters)}, shard=1)
    return world


def two_on_one_shard(shards, **spec):
    world = World(shards, **spec)
    world.add_all({"a": 5, "b": 5}, shard=0)
    return world


def test_a_move_goes_as_soon_as_the_budget_has_room():
    assert quietly(draining(3, maxPerInterval=1, intervalSeconds=77)) == [0, 77, 154]


def test_the_state_keeps_only_the_moves_that_the_budget_still_counts():
    world = draining(5, maxPerInterval=1)
    quietly(world)
    assert world.state.moves == (START + 240,)


def test_a_fleet_at_rest_saves_no_state_when_its_budget_comes_back():
    world = draining(1)
    world.set_apps("c0", 0)
    world.run()
    world.now += HOUR
    assert world.state.moves and world.decide().state is None


def test_a_move_goes_when_the_wait_for_a_sync_is_over():
    world = draining(1, syncWaitSeconds=77)
    world.edit_apps("c0", busy=True)
    assert quietly(world) == [77]


def test_the_wait_for_a_sync_starts_when_nothing_else_holds_the_move():
    world = draining(1, syncWaitSeconds=77)
    world.edit_apps("c0", busy=True)
    world.set_pod(0, ready=False)
    assert quietly(world, 200) == []
    world.set_pod(0)
    assert quietly(world) == [77]


def test_a_move_that_is_called_off_and_asked_for_again_waits_for_a_sync_anew():
    world = draining(1, syncWaitSeconds=77)
    world.edit_apps("c0", busy=True)
    quietly(world, 50)
    world.set_policy(shardSettings=[])
    quietly(world, 50)
    world.set_policy(shardSettings=[{"shard": 1, "drain": True}])
    assert quietly(world) == [77]


def test_a_new_shard_is_filled_when_the_fleet_has_settled():
    world = two_on_one_shard(1, moves={"settleSeconds": 77})
    world.run()
    world.scale(2)
    assert quietly(world) == [77]


def test_a_drain_does_not_wait_for_the_fleet_to_settle():
    world = two_on_one_shard(1, moves={"settleSeconds": 77})
    world.run()
    world.scale(2)
    world.set_policy(shardSettings=[{"shard": 0, "drain": True}])
    assert quietly(world) == [0, 0]


def test_a_warning_shard_sheds_at_the_end_of_its_dwell_and_is_refilled_once_it_has_settled():
    health = {"dwellSeconds": 77, "crashMemorySeconds": 500}
    moves = {"settleSeconds": 33, "cooldownSeconds": 0, "maxPerInterval": 100}
    world = World(2, health=health, moves=moves)
    world.add_all({f"c{n}": 1 for n in range(24)}, {f"c{n}": n % 2 for n in range(24)})
    # Without a timer, pods that reconcile nothing have not stopped.
    world.configure("argocd-cm", {"timeout.reconciliation": "0"})
    world.run()
    world.set_pod(1, crash="Error")
    assert set(quietly(world)) == {77, 533}


def test_a_trickle_of_departures_does_not_put_a_rebalance_off_for_ever():
    world = World(2, moves={"maxPerInterval": 0})
    world.add_all({"a": 50, "b": 50} | {f"small{n}": 1 for n in range(9)}, shard=0)
    world.run()
    for n in range(9):
        world.remove(f"small{n}")
        world.set_policy(moves={"maxPerInterval": 5})
        world.run(29)
        world.now += 1
    assert world.writes and world.writes[0][0] < START + 120


def test_a_cluster_that_was_never_reconciled_stalls_counting_from_its_creation():
    world = World(1)
    world.add("a", apps=1, shard=0, ours=True)
    world.edit_apps("a", reconciled_at=0)
    argo = world.snapshot().argo
    patience = 3 * argo.reconcile_seconds + argo.jitter_seconds
    assert first_time(world, lambda: world.cluster("a").stalled) == patience
    assert server_of("a") in world.decision.watched


def test_a_nudge_is_sent_within_moments_though_nothing_else_happens():
    world = draining(1, nudge=True)
    world.edit_apps("c0", reconciled_at=START - 10)
    assert 0 < first_time(world, lambda: world.nudges) < 30


def test_writes_that_do_not_fit_in_one_decision_follow_at_once():
    world = draining(120, maxPerInterval=1000, pinsPerSecond=1000)
    world.add_all({f"loose{n}": 0 for n in range(5)}, ours=False)
    decision = world.step()
    assert len(decision.writes) == 100 and decision.wake_at == world.now
    assert {each.waiting.reason for each in world.report.clusters if each.waiting} == {"RateLimit"}


def test_a_handover_turns_overdue_at_its_deadline():
    world = draining(1, confirmSeconds=77)
    world.edit_apps("c0", reconciled_at=START - 10)
    assert first_time(world, lambda: world.cluster("c0").overdue) == 77


def test_a_resize_goes_when_its_need_has_held_and_the_wait_for_syncs_is_over():
    world = AutoWorld(2, apps=3, scaling={"upStabilizationSeconds": 77})
    world.set_policy(moves={"syncWaitSeconds": 33})
    world.edit_apps("c0", busy=True)
    assert first_time(world, lambda: world.scales) == 77 + 33


def test_a_resize_whose_pods_never_come_is_called_stuck_at_its_deadline():
    world = AutoWorld(2, apps=3, moves={"rolloutWaitSeconds": 77})
    assert first_time(world, lambda: world.problems("ResizeStuck")) == 77
    assert "pods do not become ready" in world.problems("ResizeStuck")[0]


def test_first_placements_too_are_sent_a_hundred_at_a_time():
    world = World(2)
    world.run()
    world.add_all({f"c{n}": 0 for n in range(120)})
    assert [len(world.step().writes) for _ in range(3)] == [100, 20, 0]
