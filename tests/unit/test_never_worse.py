"""Seeded incidents are played twice, with Ballast and without. It must never do the more harm."""

import random
from collections import Counter

import pytest

from tests.support.kubelet_world import RUNTIME, KubeletWorld
from tests.support.seeds import in_batches

HISTORIES_PER_BATCH = 4
SECONDS = 3600


def fleet(rng, lopsided):
    world = KubeletWorld(rng.choice([2, 3, 3, 4, 5]))
    shards = world.workload.replicas
    world.burst, world.burst_part = rng.uniform(250, 470), rng.uniform(0.1, 0.45)
    schema, favourite = rng.uniform(25, 75), rng.randrange(shards)
    for number in range(shards * rng.randint(4, 8)):
        apps = rng.choice([1, 1, 2, 4, 8, 16])
        shard = favourite if rng.random() < lopsided else number % shards
        world.place(**{f"c{number}": (shard, apps, (schema + apps) * rng.lognormvariate(0, 0.2))})
    return world


def fullest(world):
    shards = range(world.workload.replicas)
    return max(sum(world.sizes[name] for name in world.on(shard)) for shard in shards)


def in_a_release(world):
    return RUNTIME + world.burst + (1 + world.burst_part) * fullest(world)


def bursts(world, rng):
    """The limit may hold every pod's burst, or some, or none."""
    limit = max(rng.uniform(0.7, 1.2) * in_a_release(world), RUNTIME + 1.4 * fullest(world))
    tight = rng.random() < 0.3
    yield (round(0.6 * limit), round(0.5 * limit)) if tight else (round(limit),)
    for _ in range(3):
        world.release(*rng.choice([(), rng.sample(sorted(world.apps), 3)]))
        yield SECONDS / 3


def leak(world, rng):
    yield (round(1.2 * in_a_release(world)),)
    world.leaks[rng.randrange(world.workload.replicas)] = world.limit / rng.uniform(2500, 9000)
    yield 3 * SECONDS


def evictions(world, rng):
    yield (rng.choice([None, round(2 * in_a_release(world))]),)
    shard = rng.randrange(world.workload.replicas)
    for _ in range(4):
        world.evict(shard)
        yield rng.choice([200, 900, 1800])


def bad_cluster(world, rng):
    yield (round(rng.uniform(1.1, 3) * in_a_release(world)),)
    world.bad[rng.choice(sorted(world.apps))] = world.limit / rng.uniform(20, 200)
    yield SECONDS
    world.release()
    yield SECONDS / 4


def too_much(world, rng):
    """Ballast is installed only once the fullest pod cannot start."""
    yield (round(RUNTIME + rng.uniform(0.9, 1.2) * fullest(world)),)
    yield SECONDS


def rescue_and_release(world, rng):
    """The limit is too low for the fullest pod, and may be too low for a burst on any."""
    yield from too_much(world, rng)
    world.release()
    yield SECONDS


def failover_and_release(world, rng):
    """The limit holds every pod's own burst, but perhaps not with a dead shard's clusters too."""
    limit = rng.uniform(1.02, 1.3) * in_a_release(world)
    yield (round(0.6 * limit), round(0.5 * limit)) if rng.random() < 0.5 else (round(limit),)
    world.break_pod(rng.randrange(world.workload.replicas))
    yield SECONDS / 2
    world.release()
    yield SECONDS


def play(incident, seed, placed=None):
    """Play with Ballast or, from the placement that it had when the incident began, without.

    An incident first yields the pods' limit and GOMEMLIMIT, and then how long each step lasts.
    Unless it is `too_much`, Ballast has had time to bring the fleet to rest.
    """
    rng = random.Random(seed)
    late = incident in (too_much, rescue_and_release)
    world = fleet(rng, lopsided=0.6 if late else 0)
    steps = incident(world, rng)
    world.set_memory(*next(steps))
    world.operating = not (placed or late)
    for name, shard in (placed or {}).items():
        world.set_shard(name, shard, "ballast")
    world.play(120 if late else 3 * SECONDS)
    world.operating, world.kills, world.unreconciled = not placed, [], 0
    world.landed.clear()
    placed = world.shards()
    for seconds in steps:
        world.play(seconds)
    return world, placed


@pytest.mark.parametrize("incident", [bursts, leak, evictions, bad_cluster, too_much])
@in_batches(HISTORIES_PER_BATCH)
def test_no_more_kills_and_no_more_unreconciled_time_than_without_ballast(incident, seeds):
    total = Counter()
    for seed in seeds:
        ours, placed = play(incident, seed)
        theirs, _ = play(incident, seed, placed)
        spared = {shard for shard in range(5) if not theirs.killed()[shard]}
        harmed = sum(ours.killed()[shard] for shard in spared)
        allowed = 1 if incident is bad_cluster else 0
        assert harmed <= allowed and len(ours.kills) <= len(theirs.kills) + allowed, seed
        # With no kill there is no incident, and a move for balance costs its handover as ever.
        assert ours.unreconciled <= theirs.unreconciled or not theirs.kills, seed
        total.update(ours=ours.unreconciled, theirs=theirs.unreconciled, kills=len(theirs.kills))
    assert total["kills"], "the incident no longer kills any pod"
    if incident in (bad_cluster, too_much):
        assert total["ours"] < total["theirs"] / 2


@pytest.mark.parametrize(("incident", "most"), [(rescue_and_release, 2), (failover_and_release, 1)])
@in_batches(HISTORIES_PER_BATCH)
def test_a_pod_that_took_more_than_its_next_burst_allows_is_soon_well_again(incident, most, seeds):
    """No burst has been seen, and the limit may be too low for one."""
    for seed in seeds:
        ours, placed = play(incident, seed)
        theirs, _ = play(incident, seed, placed)
        assert all(ours.killed()[n] <= most for n in theirs.runs if not theirs.killed()[n]), seed
        assert ours.unreconciled <= theirs.unreconciled, seed
