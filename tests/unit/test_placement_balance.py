"""Rules, syncs and noise do not switch balance off."""

from cProfile import Profile
from pathlib import Path
from random import Random

import pytest
from msgspec.structs import replace

from ballast.model.placement import Item, Reason, Slot
from ballast.placement import place
from tests.support.scraping import ScrapedWorld
from tests.support.world import World
from tests.unit.test_placement_rules import applied, running, slots, totals

CASES = Path(__file__).parents[1] / "data/cases"


@pytest.fixture
def plan(ballast):
    return lambda text: ballast("plan", "-", "-o", "json", stdin=text).json()


def case(name):
    return (CASES / f"{name}.yaml").read_text()


def loads_after(plan):
    return [row["after"]["load"] for row in plan["shards"]]


def moved(items, placement):
    return sum(item.load for item in items if item.key in placement.reasons)


def grouped(seed, groups):
    """300 clusters on 10 shards, evenly by count and not by load."""
    rng = Random(seed)
    return [
        Item(f"c{n}", 1 + int(rng.lognormvariate(3, 1)), n % 10, group=f"g{n // 10 % groups}")
        for n in range(300)
    ]


def is_spread(items, placement):
    owners = [(item.group, placement.shards[item.key]) for item in items]
    counts = [[owners.count((g, s)) for s in placement.bound] for g in {i.group for i in items}]
    return all(max(each) - min(each) <= 1 for each in counts)


def within_bounds(items, placement):
    return all(load <= placement.bound[s] for s, load in enumerate(totals(items, placement)))


def test_members_of_a_group_trade_places(plan):
    assert loads_after(plan(case("group-never-swaps"))) == [101, 101]


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("seed", range(5))
def test_a_fleet_that_is_all_in_groups_is_balanced_and_a_new_shard_gets_its_share(seed, groups):
    items = grouped(seed, groups)
    placement = place(items, slots(10))
    assert is_spread(items, placement) and within_bounds(items, placement)

    items = applied(items, placement)
    grown = place(items, slots(11))
    assert is_spread(items, grown) and within_bounds(items, grown)
    assert totals(items, grown)[10] >= 0.8 * grown.fair_share[10]
    assert moved(items, grown) <= 1.25 * grown.fair_share[10]


def test_one_group_follows_weights_by_load_and_is_spread_by_count():
    items = grouped(1, 1)
    placement = place(items, [Slot(shard, 1 + shard % 2) for shard in range(10)])
    assert is_spread(items, placement) and within_bounds(items, placement)


def test_a_shard_with_only_the_small_members_of_a_group_is_topped_up():
    items = [replace(i, group="prod") for i in running(*[[10] * 10] * 11, [1] * 10)]
    placement = place(items, slots(12))
    assert set(placement.reasons.values()) == {Reason.FILL}
    assert is_spread(items, placement)
    assert totals(items, placement)[11] >= placement.fair_share[11] / 2


def test_a_giant_leaves_a_pinned_member_of_its_group():
    items = [Item("giant", 900, 0, group="eu"), Item("pinned", 1, 0, fixed_shard=0, group="eu")]
    items += running([], [10] * 5, [10] * 5)
    assert place(items, slots(3)).shards["giant"] != 0


def test_a_giant_leaves_a_shard_that_others_are_confined_to(plan):
    assert loads_after(plan(case("giant-on-confined-shard"))) == [300, 500, 40]


def test_others_make_way_for_a_giant_that_no_single_move_would_help():
    items = [replace(i, allowed=frozenset({0, 1})) for i in running([50] * 6, [50] * 6)]
    items += [Item("giant", 600, 0), *running([], [], [50] * 7, [50] * 7, [50] * 7)]
    assert max(totals(items, place(items, slots(5)))) == 600


def test_a_giant_does_not_try_a_larger_shard_that_its_group_would_drive_it_off():
    items = [Item("giant", 900, 2, group="eu"), Item("pinned", 1, 0, fixed_shard=0, group="eu")]
    items += running([10] * 6, [10] * 4)
    assert place(items, [Slot(0, 15), Slot(1, 10), Slot(2, 10)]).reasons == {}


def test_with_more_shards_than_clusters_a_large_shard_takes_two():
    items, shards = running([21], [16], [26]), [Slot(0, 4), Slot(1, 1), Slot(2, 4), Slot(3, 1)]
    placement = place(items, shards)
    assert totals(items, placement) == [37, 0, 26, 0]
    assert place(applied(items, placement), shards).reasons == {}


def test_free_clusters_leave_the_shards_that_confined_ones_overfill():
    two = frozenset({0, 1})
    items = [Item(f"c{n}", 10, n % 10, allowed=None if n % 3 else two) for n in range(300)]
    placement = place(items, slots(10))
    assert totals(items, placement)[:2] == [500, 500]
    assert max(totals(items, placement)[2:]) <= placement.bound[2]


@pytest.mark.parametrize("count", [2_000, 10_000])
def test_the_work_for_each_cluster_stays_small_when_a_third_is_confined_to_a_fifth(count):
    """Work is counted in function calls, which do not depend on the machine."""
    rng, fifth = Random(1), frozenset(range(20))
    items = [
        Item(f"c{n}", load, rng.randrange(100), allowed=None if n % 3 else fifth)
        for n in range(count)
        for load in [1 + int(rng.lognormvariate(3, 1))]
    ]
    with Profile() as profile:
        place(items, slots(100))
    assert sum(entry.callcount for entry in profile.getstats()) < 1000 * count


def test_a_sync_does_not_choose_much_costlier_moves(plan):
    syncing = case("sync-changes-the-plan") + "memory: {enabled: false}\n"
    idle = syncing.replace("busy: true", "busy: false")
    assert idle != syncing
    apps = [sum(move["apps"] for move in plan(each)["moves"]) for each in (syncing, idle)]
    assert max(apps) <= 28, apps


def test_large_clusters_move_for_a_clear_gain_and_not_for_a_slight_one():
    assert place(running([62, 50], [48, 40]), slots(2)).reasons == {}
    assert set(place(running([100, 20], [80]), slots(2)).reasons) == {"0.1"}


def steady_loads(rng):
    return {f"c{n}": 1 + int(rng.lognormvariate(4, 0.5)) for n in range(16)}


@pytest.mark.parametrize("seed", [2, 5])
def test_two_clusters_to_a_shard_settle_under_steady_noise(seed):
    rng, world = Random(seed), World(shards=8)
    loads = steady_loads(rng)
    for name in loads:
        world.add(name, apps=1, settings={"load": loads[name]})

    def writes_in(hours):
        before = len(world.writes)
        for _ in range(4 * hours):
            for name, load in loads.items():
                world.annotate(name, {"load": round(load * rng.uniform(0.95, 1.05))})
            world.run(900, reconciling=False)
            world.reconcile()
        return len(world.writes) - before

    assert writes_in(hours=24) >= len(loads)
    assert writes_in(hours=24) == 0


@pytest.mark.parametrize("seed", range(6))
def test_shards_that_allowed_shards_keep_over_the_bound_are_level_and_calm_under_noise(seed):
    rng, six = Random(seed), frozenset(range(6))
    items = [Item(f"c{n}", 1 + int(rng.lognormvariate(4, 0.5)), 0, allowed=six) for n in range(40)]
    moves = []
    for _ in range(60):
        read = [replace(i, load=round(i.load * rng.uniform(0.95, 1.05))) for i in items]
        placement = place(read, slots(8))
        assert max(totals(read, placement)) <= 1.1 * sum(item.load for item in read) / 6
        items = applied(items, placement)
        moves.append(len(placement.reasons))
    # The operator would not make these last few, since their gain does not last.
    assert sum(moves[20:]) <= 10


def test_two_clusters_to_a_shard_settle_under_noisy_scrapes():
    rng = Random(2)
    world = ScrapedWorld(8, load={"applications": 0, "cachedObjects": 0.1})
    world.noise = lambda: rng.uniform(0.95, 1.05)
    for name, load in steady_loads(rng).items():
        world.add(name, apps=1)
        world.objects[name], world.rates[name] = 50 * load, 1
    world.run()
    world.scrape(20)
    settled = len(world.writes)
    assert all(cluster.load_parts for cluster in world.report.clusters)
    world.scrape(100)
    assert len(world.writes) == settled
