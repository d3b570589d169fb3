"""Ballast never causes the next out-of-memory kill."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from ballast.model.fleet import FleetCluster, FleetMemory, FleetShard, Strategy, new_fleet
from ballast.placement import place
from ballast.whatif.plan import make_plan
from tests.support.memory import BASE, MemoryWorld
from tests.unit.test_placement_properties import awkward, ruled

DEAD_SECONDS = 600


def measured(limit, shards=3, spec=None, **clusters):
    world = MemoryWorld(shards, limit, mode="Observe", **(spec or {}))
    world.place(**clusters)
    world.scrape(2)
    world.set_policy(mode="Apply")
    return world


def nearly_full(**spec):
    """Each pod has room for 680 MiB of clusters, and none for another's large one."""
    large = {f"large{n}": (n, 10, 450) for n in range(3)}
    world = MemoryWorld(3, 1000, **spec)
    world.place(**large, **{f"small{n}": (n, 1, 30) for n in range(3)})
    world.kinds = dict.fromkeys(large, 700)
    world.scrape(2)
    return world


def test_a_failover_takes_what_fits_and_says_what_is_missing():
    world = nearly_full()
    world.set_pod(0, ready=False)
    world.scrape(DEAD_SECONDS // 30)
    assert world.on(0) == ["large0"] and world.busiest() <= 800
    missing = world.report.memory.missing_mib
    assert 150 < missing < 330
    (problem,) = world.problems("NoRoom")
    assert "large0 stays on shard 0" in problem and f"and {missing} in all" in problem
    assert world.report.holds("Degraded") and not world.kills


def test_a_drain_leaves_what_does_not_fit_and_is_not_called_safe():
    world = nearly_full(shardSettings=[{"shard": 2, "drain": True}])
    world.scrape(10)
    assert world.on(2) == ["large2"] and not world.report.shards[2].drained
    assert world.problems("NoRoom") and "MiB are missing" in world.cluster("large2").waiting.message


def test_a_pin_does_not_take_a_pod_past_its_capacity():
    world = nearly_full()
    world.annotate("large0", {"pin": 1})
    world.scrape(10)
    assert not {"large0", "large1"} <= {*world.on(1)} and world.busiest() <= 800


def test_a_cluster_whose_shard_is_gone_gets_one_whatever_it_finds():
    world = nearly_full()
    world.scale(2)
    world.run()
    assert set(world.shards().values()) == {0, 1}
    assert world.problems("OverCapacity") and world.report.memory.missing_mib > 0


def test_a_pod_past_its_capacity_sheds_though_the_load_is_even():
    heavy = {f"heavy{n}": (0, 5, 190) for n in range(4)}
    world = measured(1000, 2, **heavy, **{f"light{n}": (1, 5, 20) for n in range(4)})
    world.scrape(5)
    assert world.busiest() <= 800 and "OverCapacity" in {move.reason for move in world.moves()}


def even_fleet(limit=4096, shards=3):
    world = measured(limit, shards, **{f"c{n}": (n % shards, 20, 32) for n in range(4 * shards)})
    world.scrape(12)
    return world


def test_an_old_kill_does_not_come_back_when_the_pod_turns_unready():
    world = even_fleet()
    world.set_pod(0, crash="OOMKilled")
    world.set_pod(0, crashed_at=world.now - 30 * 86400)
    world.set_pod(0, ready=False)
    world.run(60)
    assert not world.moves()
    world.run(DEAD_SECONDS)
    assert not world.on(0)


@pytest.mark.parametrize("then", ["another crash", "a new pod"])
def test_nothing_cuts_the_memory_of_a_kill_short(then):
    world = even_fleet()
    world.set_pod(0, ready=False, crash="OOMKilled")
    world.run(10)
    world.set_pod(0, ready=False, crash="Error") if then == "another crash" else world.start_pod(0)
    world.add("new", apps=500)
    world.run(250)
    assert world.state.shards[0].killed_at and "new" not in world.on(0)


@pytest.mark.parametrize("scraped", [True, False])
def test_one_kill_in_a_burst_leaves_no_lasting_mark(scraped):
    world = even_fleet()
    world.unscrapable = set() if scraped else {0, 1, 2}
    world.set_pod(0, crash="OOMKilled")
    world.scrape(80)
    world.run(0 if scraped else 86400, reconciling=False)
    assert [c.memory_mib for c in world.report.clusters] == pytest.approx([32] * 12, rel=0.2)


def test_a_kill_ends_the_plan_under_way():
    for seed in range(20):
        world = random_fleet(random.Random(seed), 4, 14, room=None)
        world.run()
        world.set_pod(0, crash="OOMKilled")
        placed = world.shards()
        world.run(500)
        assert world.shards() == placed, seed


def random_fleet(rng, shards, count, room, **spec):
    sizes = {
        f"c{n}": (rng.randrange(shards - 1), apps, round(18 + 0.7 * apps))
        for n in range(count)
        for apps in [rng.randint(1, 120)]
    }
    used = Counter()
    for shard, _, mib in sizes.values():
        used[shard] += mib
    limit = room and round((BASE + max(used.values())) * room / 0.8)
    return measured(limit, shards, {"moves": {"maxPerInterval": 1}, **spec}, **sizes)


def test_a_new_cluster_does_not_count_on_room_that_a_paced_move_will_make():
    for seed in range(30):
        world = random_fleet(random.Random(seed), 3, 14, room=1.05)
        world.run()
        world.add("new", apps=200)
        world.run()
        pod = world.memory(world.shards()["new"])
        assert pod.mib <= pod.capacity_mib, seed


def test_a_fleet_that_is_said_to_survive_a_loss_leaves_nothing_behind():
    for seed in range(250):
        rng = random.Random(seed)
        clusters = tuple(
            FleetCluster(
                name=f"c{n}",
                server=f"https://c{n}",
                apps=rng.randint(1, 60),
                shard=n % 3,
                memory_mib=rng.randint(20, 400),
            )
            for n in range(7)
        )
        fleet = replace(new_fleet(3, clusters), max_load_percent=1000)
        memory = FleetMemory(limit_mib=make_plan(fleet, Strategy.BALLAST).memory.failover_limit_mib)
        lost = replace(fleet, memory=memory, shard_settings=(FleetShard(0, critical=True),))
        assert not make_plan(lost, Strategy.BALLAST).shards[0].after.clusters, seed


def test_no_optional_move_goes_to_a_pod_that_lately_crashed():
    world = measured(None, 2, **{f"c{n}": (0, 5, 30) for n in range(8)})
    world.set_pod(1, crash="Error")
    world.scrape(4)
    assert not world.moves()
    world.scrape(60)
    assert len(world.on(1)) >= 3


def test_the_recommendation_follows_the_capacity_and_says_so():
    world = nearly_full()
    assert world.report.recommended_shards == 3
    assert "MiB of clusters (measured)" in world.report.recommendation_basis


def test_no_fewer_shards_are_recommended_in_an_out_of_memory_loop():
    world = MemoryWorld(3)
    world.place(a=(0, 5, 30), b=(1, 5, 30), c=(2, 5, 30))
    world.scrape(2)
    assert (
        world.report.recommended_shards == 1 and "load of 15" in world.report.recommendation_basis
    )
    world.set_pod(0, crash="OOMKilled")
    world.run()
    assert world.report.recommended_shards == 3
    assert "killed for memory" in world.report.recommendation_basis


def test_the_limit_that_is_named_for_a_failover_is_enough():
    world = nearly_full()
    assert world.report.memory.survives_shard_loss is False
    world.limit = world.report.memory.failover_limit_mib
    world.scale(3)
    world.scrape(3)
    assert world.report.memory.survives_shard_loss
    world.set_pod(0, ready=False)
    world.scrape(DEAD_SECONDS // 30)
    assert not world.on(0)


@pytest.mark.parametrize("seed", range(6))
def test_no_write_ever_takes_a_pod_past_its_capacity(seed):
    rng, sizes = random.Random(seed), {}
    for n in range(15):
        apps = rng.randint(1, 60)
        sizes[f"c{n}"] = (n % 4, apps, round(18 + 0.7 * apps))
    limit = round((BASE + sum(mib for *_, mib in sizes.values()) / 4 * 1.25) / 0.8)
    world = measured(limit, 4, {"moves": {"maxPerInterval": 1}}, **sizes)

    def within_capacity():
        used = Counter({n: world.memory(n).mib for n in range(4)})
        for write in world.decision.writes:
            (cluster,) = (c for c in world.report.clusters if c.server == write.server)
            used[cluster.applied] -= cluster.memory_mib
            used[write.shard] += cluster.memory_mib
            assert used[write.shard] <= world.memory(write.shard).capacity_mib

    world.run(300, each=within_capacity)
    world.set_pod(rng.randrange(4), ready=False)
    world.run(1200, each=within_capacity)
    assert world.moves()


def with_memory(seed):
    rng = random.Random(seed)
    items, slots, percent = rng.choice([awkward, ruled])(seed)
    items = [
        replace(i, memory=round((18 + 0.7 * i.load) * rng.lognormvariate(0, 0.6))) for i in items
    ]
    share = sum(item.memory for item in items) / len(slots)
    capacity = rng.choice([None, round(share * rng.uniform(0.8, 2))])
    slots = [replace(slot, capacity=capacity) for slot in slots]
    return items, slots, percent


SEEDS = range(300)


def test_a_shard_that_ends_past_its_capacity_takes_only_clusters_that_had_no_shard():
    for seed in SEEDS:
        items, slots, percent = with_memory(seed)
        target = place(items, slots, percent).shards
        for slot in (slot for slot in slots if slot.capacity is not None):
            there = [item for item in items if target[item.key] == slot.shard]
            moved_in = [i for i in there if i.shard != slot.shard and i.shard in range(len(slots))]
            assert not moved_in or sum(item.memory for item in there) <= slot.capacity, seed


def test_a_plan_of_a_plan_is_empty_under_both_bounds():
    for seed in SEEDS:
        items, slots, percent = with_memory(seed)
        target = place(items, slots, percent).shards
        there = [replace(item, shard=target[item.key]) for item in items]
        assert place(there, slots, percent).shards == target, seed


def test_the_order_of_the_input_does_not_matter_under_both_bounds():
    for seed in SEEDS[::3]:
        items, slots, percent = with_memory(seed)
        expected = place(items, slots, percent)
        assert place(items[::-1], slots[::-1], percent) == expected, seed
