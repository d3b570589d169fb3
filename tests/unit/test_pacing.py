"""Budget, cooldown, settling, suspend and running syncs. World restarts after every decision."""

from collections import Counter

import pytest

from ballast.model.snapshot import Refusal
from tests.support.world import UNPACED, World, even, server_of


def lopsided(clusters=12, **spec):
    world = World(3, **spec)
    world.add_all({f"c{n}": 5 for n in range(clusters)}, shard=0)
    return world


def waits(world):
    return Counter(each.waiting.reason for each in world.report.clusters if each.waiting)


def test_the_budget_spreads_a_plan_over_intervals_and_moves_nothing_twice():
    world = lopsided(moves={"maxPerInterval": 3, "cooldownSeconds": 0})
    world.run(59)
    assert len(world.moves()) == 3
    assert waits(world) == {"Budget": 5}
    world.run(1)
    assert len(world.moves()) == 6
    world.run(600)
    assert len(world.writes) == len({server for _, server, _ in world.writes}) == 8
    assert world.report.holds("Balanced")


def test_a_paced_fill_goes_as_far_as_an_unpaced_one():
    ends = []
    for moves in (UNPACED, {"maxPerInterval": 1}):
        world = World(10, moves=moves)
        world.add_all({f"c{n}": 1 for n in range(200)}, {f"c{n}": n % 10 for n in range(200)})
        world.run()
        world.scale(11)
        world.run(1500)
        ends.append(world.shards())
    assert ends[0] == ends[1]
    assert Counter(ends[1].values())[10] >= 0.75 * 200 / 11


def test_the_rest_of_a_plan_is_dropped_when_the_overload_goes_by_itself():
    world = World(3, moves={"maxPerInterval": 1})
    world.add_all({f"c{n}": 2 for n in range(30)}, {f"c{n}": n % 3 for n in range(30)})
    world.run()
    world.set_apps("c0", 12)
    world.run()
    assert len(world.moves()) == 1 and waits(world)
    world.set_apps("c0", 2)
    world.run(600)
    assert len(world.moves()) == 1


def test_with_no_budget_only_repairs_and_first_placements_are_written():
    world = lopsided(moves={"maxPerInterval": 0})
    world.run()
    world.add("new", apps=1)
    world.add("orphan", apps=1, shard=-1)
    world.run(600)
    assert {server for _, server, _ in world.writes} == {server_of("new"), server_of("orphan")}
    assert set(waits(world)) == {"Budget"}


def test_a_moved_cluster_waits_out_its_cooldown():
    world = World(2, shardSettings=[{"shard": 0, "drain": True}])
    world.add("a", apps=1, shard=0, ours=True)
    world.run()
    world.set_policy(shardSettings=[])
    world.annotate("a", {"allowed-shards": "0"})
    world.run(599)
    assert world.shards() == {"a": 1} and waits(world) == {"Cooldown": 1}
    world.run(1)
    assert world.shards() == {"a": 0}


@pytest.mark.parametrize(
    ("spec", "wait"), [({"suspend": True}, "Suspended"), ({"mode": "Observe"}, "Observe")]
)
def test_suspend_and_observe_write_nothing_and_say_so(spec, wait):
    world = lopsided(**spec)
    world.add("orphan", apps=1, shard=-1)
    world.run(600)
    assert not world.writes
    assert set(waits(world)) == {wait}
    assert world.cluster("orphan").applied is None and world.cluster("orphan").target is not None


def test_the_first_pinning_is_rate_limited_but_a_new_cluster_is_not():
    world = World(3, moves={"maxPerInterval": 0})
    world.add_all({f"c{n}": 1 for n in range(45)}, ours=False)
    world.run()
    assert len(world.writes) == 10
    world.add("new", apps=1)
    world.run()
    assert world.shards()["new"] is not None
    world.run(4)
    per_second = Counter(at for at, server, _ in world.writes if server != server_of("new"))
    assert list(per_second.values()) == [10, 10, 10, 10, 5]


def test_an_idle_cluster_goes_rather_than_a_busy_one():
    for busy in ("a", "b"):
        world = World(2)
        world.add_all({"a": 5, "b": 5}, shard=0)
        world.edit_apps(busy, 1, busy=True)
        world.run()
        assert world.shards()[busy] == 0 and world.loads() == {0: 5, 1: 5}


def draining_a_busy_cluster():
    world = World(2, shardSettings=[{"shard": 1, "drain": True}])
    world.add("a", apps=2, shard=1, ours=True)
    world.edit_apps("a", 1, busy=True)
    world.run(599)
    assert waits(world) == {"Syncing": 1} and server_of("a") in world.decision.watched
    return world


def test_a_busy_cluster_moves_when_its_sync_ends():
    world = draining_a_busy_cluster()
    world.edit_apps("a", busy=False)
    world.run()
    assert world.shards() == {"a": 0}


def test_a_sync_that_hangs_is_waited_for_only_so_long():
    world = draining_a_busy_cluster()
    world.run(1)
    assert world.shards() == {"a": 0}


def test_a_move_off_a_shard_that_is_gone_does_not_wait_for_a_sync():
    world = World(2)
    world.add("a", apps=2, shard=1, ours=True)
    world.edit_apps("a", busy=True)
    world.run()
    world.scale(1)
    world.run()
    assert world.shards() == {"a": 0}


def test_a_write_with_no_answer_keeps_its_place_in_the_budget():
    world = lopsided(moves={"maxPerInterval": 2})
    first = world.step(crash_after=0)
    world.now += 5
    assert world.step(crash_after=0).writes == first.writes


def test_a_refused_move_is_not_counted_and_gives_up_its_place():
    world = lopsided(moves={"maxPerInterval": 1})
    (refused,) = world.step(crash_after=0).writes
    world.refusals = {refused.server: Refusal("403 Forbidden", world.now + 30)}
    world.run()
    stuck = world.cluster(refused.server)
    assert (stuck.applied, stuck.target, stuck.waiting.reason) == (0, refused.shard, "Refused")
    assert len(world.moves()) == 1 and world.writes[0][1] != refused.server
    assert world.problems("WriteRefused")


@pytest.mark.parametrize(("away", "moves"), [(59, False), (61, True)])
def test_a_secret_that_is_being_replaced_sets_off_no_rebalance(away, moves):
    world = World(3)
    sizes = {f"c{n}": apps for n, apps in enumerate([20] * 3 + [6] * 3 + [3] * 3)}
    world.add_all(sizes, {f"c{n}": n % 3 for n in range(9)})
    world.run()
    world.remove("c0")
    world.run(away)
    assert bool(world.moves()) is moves
    world.add("c0", apps=20)
    world.run(600)
    assert bool(world.moves()) is moves


def test_a_spent_budget_wakes_when_its_oldest_move_leaves_the_window():
    world = even(4, moves={"maxPerInterval": 3, "intervalSeconds": 100, "settleSeconds": 0})
    started = world.now
    world.set_policy(shardSettings=[{"shard": 3, "drain": True}])
    world.run(30)
    world.set_policy(shardSettings=[{"shard": n, "drain": True} for n in (2, 3)])
    world.run(75)
    assert [at - started for at, _, _ in world.writes][:4] == [0, 0, 30, 100]
