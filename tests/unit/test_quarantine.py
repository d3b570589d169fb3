"""When a cluster is suspected of bringing shards down, and when it is not."""

from collections import Counter

import pytest

from ballast.model.report import Restriction
from ballast.model.snapshot import Scrape
from tests.support.world import World, server_of

GRACE = 300


def moved(failing=True, crash="Error"):
    """The cluster "a" has just left shard 0, which was down after a crash, or only drained."""
    world = World(5)
    world.add("a", apps=1, shard=0, ours=True)
    if failing:
        world.set_pod(0, ready=False, crash=crash)
        world.run(GRACE)
    else:
        world.set_policy(shardSettings=[{"shard": 0, "drain": True}])
        world.run()
    assert len(world.moves()) == 1
    return world, world.shards()["a"]


def held(world):
    return world.cluster("a").hold == "Quarantined"


@pytest.mark.parametrize(("later", "suspected"), [(0, True), (900, True), (1200, False)])
@pytest.mark.parametrize("failure", [{"ready": False}, {"crash": "Error"}])
def test_a_shard_that_fails_soon_after_a_failover_casts_suspicion(failure, later, suspected):
    world, refuge = moved()
    world.run(later)
    world.set_pod(refuge, **failure)
    world.run(GRACE)
    assert held(world) is suspected


def test_a_cluster_that_left_a_healthy_shard_fails_over_like_any_other():
    world, refuge = moved(failing=False)
    world.set_pod(refuge, ready=False)
    world.run(GRACE)
    assert not held(world) and world.shards()["a"] != refuge


def test_a_crash_counts_from_when_it_happened_and_not_from_when_it_was_seen():
    world, refuge = moved()
    world.set_pod(refuge, crash="OOMKilled")
    world.set_pod(refuge, crashed_at=world.now - 60)
    world.run(10)
    assert world.report.shards[refuge].health == "warning" and not held(world)


def suspected():
    world, refuge = moved()
    world.set_pod(refuge, crash="Error")
    world.run(10)
    assert held(world) and world.shards()["a"] == 0
    return world, refuge


def test_the_move_of_a_suspect_is_undone_whatever_the_budget():
    world, refuge = moved()
    world.set_policy(moves={"maxPerInterval": 0})
    world.set_pod(refuge, crash="Error")
    world.run()
    assert world.shards()["a"] == 0 and "its last move is undone" in world.said("Moved")[-1]


def test_one_crash_sends_no_cluster_back_to_a_lost_node():
    world, refuge = moved(crash="")
    world.set_pod(refuge, crash="OOMKilled")
    world.run(60)
    assert world.shards()["a"] == refuge and not held(world)


def test_a_cluster_from_a_lost_node_is_held_while_its_new_shard_is_down_too():
    world, refuge = moved(crash="")
    world.set_pod(refuge, ready=False)
    world.run(GRACE)
    assert world.shards()["a"] == refuge and held(world)
    world.set_pod(refuge)
    world.run()
    assert not held(world)


def test_a_suspect_whose_old_shard_is_drained_is_held_where_it_is():
    world, refuge = moved()
    world.set_policy(shardSettings=[{"shard": 0, "drain": True}])
    world.set_pod(refuge, ready=False, crash="Error")
    world.run(2 * GRACE)
    assert held(world) and world.shards()["a"] == refuge


def test_a_quarantine_ends_when_its_shard_is_well_with_the_suspect():
    world, _ = suspected()
    world.set_pod(0)
    world.run(900)
    assert not held(world) and not world.problems("Quarantined")


def test_a_quarantine_ends_when_the_other_pod_crashes_without_the_suspect_too():
    world, refuge = suspected()
    world.run(120)
    world.set_pod(refuge, crash="Error")
    world.run(10)
    assert not held(world) and world.shards()["a"] not in (0, refuge)


def test_a_quarantine_on_a_shard_that_is_only_down_ends_after_an_hour():
    world, _ = suspected()
    undone_at = world.writes[-1][0]
    world.run(3 * 3600, reconciling=False)
    assert [at for at, _, _ in world.writes[2:]] == [undone_at + 3600]


def run_with_poison(world, seconds):
    """Whichever pod has the cluster "poison" crashes, and the others recover."""
    for _ in range(seconds // 30):
        for shard in world.ordinals():
            if shard == world.shards()["poison"]:
                world.set_pod(shard, ready=False, crash="Error")
            else:
                world.set_pod(shard)
                world.reconcile(*(name for name, at in world.shards().items() if at == shard))
        world.run(30)


def poisoned(**spec):
    world = World(5, **spec)
    world.add_all({f"c{n}": 2 for n in range(20)}, {f"c{n}": n % 5 for n in range(20)})
    world.run(3600)
    world.add("poison", apps=2, shard=0, ours=True)
    return world


def journeys(world):
    return Counter(server for _, server, _ in world.writes)[server_of("poison")]


def test_a_cluster_that_brings_down_each_shard_is_held():
    world = poisoned()
    run_with_poison(world, 3000)
    assert journeys(world) == 2 and world.cluster("poison").hold is Restriction.QUARANTINED
    assert any("poison" in problem for problem in world.problems("Quarantined"))
    assert Counter(each.health for each in world.report.shards) == {"passing": 4, "critical": 1}


def test_a_pin_frees_a_quarantined_cluster():
    world = poisoned()
    run_with_poison(world, 900)
    assert world.cluster("poison").hold is Restriction.QUARANTINED
    world.annotate("poison", {"pin": 4})
    world.run(60)
    assert world.shards()["poison"] == 4


def test_a_quarantine_lasts_for_as_long_as_the_crashes_do():
    world = poisoned()
    run_with_poison(world, 9000)
    assert journeys(world) == 2 and world.shards()["poison"] == 0


def test_a_cluster_is_held_even_if_the_shard_that_it_brings_down_was_already_warning():
    world = poisoned(health={"probe": {"enabled": True}, "graceSeconds": 3600})
    for shard in range(1, 5):
        world.scrapes[world.pod(shard).name] = Scrape(failures=3, error="HTTP 503")
    world.delete_pod(0)
    world.run(3660)
    refuge = world.shards()["poison"]
    assert refuge != 0
    for _ in range(2):
        world.set_pod(refuge, crash="OOMKilled")
        world.run(10)
    assert world.cluster("poison").hold is Restriction.QUARANTINED
