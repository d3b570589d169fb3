"""When a cluster is suspected of bringing shards down, and when it is not."""

import pytest

from tests.support.world import World

GRACE = 300


def moved(failing=True):
    """The cluster "a" has just left shard 0, which was down or only drained."""
    world = World(5)
    world.add("a", apps=1, shard=0, ours=True)
    if failing:
        world.set_pod(0, ready=False)
        world.run(GRACE)
    else:
        world.set_policy(shardSettings=[{"shard": 0, "drain": True}])
        world.run()
    assert len(world.moves()) == 1
    return world, world.shards()["a"]


def held(world):
    return world.cluster("a").hold == "Quarantined"


@pytest.mark.parametrize(("later", "suspected"), [(0, True), (900, True), (901, False)])
@pytest.mark.parametrize("failure", [{"ready": False}, {"crash": "OOMKilled"}])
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


def test_a_quarantine_ends_when_its_shard_recovers():
    world, refuge = moved()
    world.set_pod(refuge, ready=False)
    world.run(GRACE)
    assert held(world)
    world.set_pod(refuge)
    world.run()
    assert not held(world) and not world.problems("Quarantined")


def test_a_quarantine_ends_after_an_hour():
    world, refuge = moved()
    world.set_pod(refuge, ready=False)
    critical_at = world.now + GRACE
    world.run(3 * 3600, reconciling=False)
    assert [at for at, _, _ in world.writes[1:]] == [critical_at + 3600]
