"""Where both bounds cannot be met, the worse of the two excesses is as small as it can be."""

import itertools
import random
from statistics import fmean

import pytest

from ballast.model.balance import judge_balance
from ballast.model.memory import ShardMemory
from ballast.model.placement import Item, Slot
from ballast.placement import place
from tests.unit.test_placement_balance import CASES


def floor(sizes, shards):
    """No placement has less on its busiest shard."""
    sizes = sorted(sizes, reverse=True)
    crowded = (sum(sizes[k * shards - k : k * shards + 1]) for k in range(len(sizes) // shards + 1))
    return max(sum(sizes) / shards, *crowded)


def strain(measures, shards, at):
    """The worse of the busiest shards' totals. Each of `measures` has sizes as parts of a floor."""
    worst = 0
    for sizes in measures:
        totals = [0] * shards
        for size, shard in zip(sizes, at, strict=True):
            totals[shard] += size
        worst = max(worst, *totals)
    return worst


def test_small_fleets_end_near_the_exact_optimum():
    ratios = []
    for seed in range(150):
        rng = random.Random(seed)
        shards = rng.choice([2, 3, 3])
        items = [
            Item(f"c{n}", apps, rng.randrange(shards), memory=round(mib))
            for n in range(rng.randint(5, 8 if shards == 3 else 11))
            for apps in [1 + int(rng.lognormvariate(3, rng.choice([0.3, 1])))]
            for mib in [(18 + 0.7 * apps) * rng.lognormvariate(0, 0.6)]
        ]
        measures = [
            [size / floor(sizes, shards) for size in sizes]
            for sizes in ([item.load for item in items], [item.memory for item in items])
        ]
        every = itertools.product(range(shards), repeat=len(items) - 1)
        best = min(strain(measures, shards, (0, *at)) for at in every)
        placed = place(items, [Slot(shard) for shard in range(shards)]).shards
        ratios.append(strain(measures, shards, [placed[item.key] for item in items]) / best)
    assert min(ratios) >= 1 - 1e-9
    assert fmean(ratios) <= 1.04 and sorted(ratios)[-8] <= 1.10 and max(ratios) <= 1.2, sorted(
        ratios
    )[-10:]


def test_load_is_not_dropped_where_the_same_memory_allows_better():
    hubs = [Item(f"hub{n}", 36, 0, memory=60) for n in range(2)]
    edges = [
        Item(f"edge{n}", 1, min(2, 1 + n // 12 if n < 24 else 0), memory=25) for n in range(36)
    ]
    placed = place([*hubs, *edges], [Slot(shard) for shard in range(3)]).shards
    assert placed["hub0"] != placed["hub1"]
    assert max(list(placed.values()).count(shard) for shard in range(3)) <= 16


@pytest.fixture
def plan(ballast):
    return lambda name, *flags: ballast("plan", CASES / name, "-o", "json", *flags).json()


def busiest(plan):
    return max(row["after"]["load"] for row in plan["shards"]), plan["summary"]["busiestMiB"]


def test_hubs_that_are_large_in_memory_do_not_double_the_load(plan):
    apps, mib = busiest(plan("hubs-double-the-load.yaml"))
    assert apps <= 210 and mib <= 1443


def test_giants_that_only_an_estimate_shows_are_not_stacked(plan):
    apps, mib = busiest(plan("giants-stacked.json", "--shards", 3))
    assert apps <= 70 and mib <= 1061


def test_a_limit_that_is_far_away_does_not_stop_the_balance_of_load(plan):
    assert busiest(plan("idle-limit-blocks-balance.yaml"))[0] <= 35


def test_with_more_shards_than_clusters_it_says_how_many_must_idle(plan):
    result = plan("more-shards-than-clusters.yaml")
    assert "8 of 17 shards must idle" in result["notes"][0]
    assert max(row["after"]["clusters"] for row in result["shards"]) == 1
    assert not any("memory" in note or "Still over" in note for note in result["notes"])


def test_the_move_that_relieves_a_full_pod_never_passes_for_one_that_only_balances():
    relieved = 0
    for seed in range(200):
        rng = random.Random(seed)
        items = [
            Item(f"c{n}", rng.randint(1, 30), n % 2, memory=rng.randint(2, 20) * 10)
            for n in range(5)
        ]
        if (capacity := sum(item.memory for item in items[::2]) - 10) > 0:
            placement = place(items, [Slot(shard, capacity=capacity) for shard in range(2)])
            if sum(i.memory for i in items if placement.shards[i.key] == 0) <= capacity:
                relieved += 1
                assert "OverCapacity" in placement.reasons.values(), seed
    assert relieved > 50


def test_equal_clusters_that_do_not_divide_evenly_are_within_the_bound_of_memory():
    items = [Item(f"c{n}", 1, n % 3, memory=19) for n in range(7)]
    assert place(items, [Slot(shard, 10) for shard in range(3)]).memory.bound[0] == 57


@pytest.mark.parametrize(("mib", "over"), [(417, set()), (430, {0})])
def test_memory_that_is_over_its_bound_only_by_noise_is_balanced(mib, over):
    memory = ShardMemory(mib=mib, target_mib=mib, measured=True, bound_mib=416)
    assert judge_balance([(0, 6, 6.6, memory)], {0}).over == over
