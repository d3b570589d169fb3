"""The recommended count, and the windows before Auto follows it."""

import random

import pytest

from ballast.decide.sizing import MARGIN, shards_to_carry
from tests.support.resizing import AutoWorld
from tests.support.world import World

WINDOWS = {"upStabilizationSeconds": 300, "downStabilizationSeconds": 3600}


@pytest.mark.parametrize(
    ("loads", "limits", "shards"),
    [
        ([], {}, 1),
        ([100] * 10, {}, 1),
        ([100] * 10 + [1], {}, 2),
        ([9000], {}, 1),
        ([9000, 10, 10], {}, 2),
        ([9000, 5000] + [100] * 25, {}, 5),
        ([100] * 90, {"maxShards": 4}, 4),
        ([100], {"minShards": 3}, 3),
    ],
)
def test_the_recommendation_carries_the_load_within_the_limits(loads, limits, shards):
    world = World(2, scaling=limits)
    for number, load in enumerate(loads):
        world.add(f"c{number}", 1, number % 2, ours=True, settings={"load": load})
    assert world.run().recommended_shards == shards


def test_more_load_never_needs_fewer_shards_nor_more_than_one_a_cluster():
    rng = random.Random(1)
    for _ in range(300):
        loads = [round(100 * rng.paretovariate(0.7)) for _ in range(rng.randint(1, 20))]
        counts = [shards_to_carry(loads, 1000 / f) for f in (1 / MARGIN, 1, MARGIN)]
        assert counts == sorted(counts) and counts[-1] <= len(loads)


@pytest.mark.parametrize(
    ("load", "counted", "scraped"),
    [
        (180, True, True),
        (190, True, False),
        (300, False, False),
        (320, True, False),
        (340, True, True),
    ],
)
def test_a_scraped_load_must_clear_a_boundary(load, counted, scraped):
    def resizes(blend):
        world = World(3, load=blend, scaling={"mode": "Auto", "minShards": 1})
        for number in range(10):
            world.add(f"c{number}", 1, number % 3, ours=True, settings={"load": load})
        return world.run().condition("Resizing").reason != "RightSize"

    assert resizes({}) == counted
    assert resizes({"cachedObjects": 1}) == scraped


def test_recommend_mode_only_publishes():
    world = AutoWorld(2, apps=5, scaling={"mode": "Recommend"})
    world.run(3600)
    assert world.report.recommended_shards == 5 and not world.scales and world.resizing is None


@pytest.mark.parametrize(("need", "window"), [(5, 300), (2, 3600)])
def test_each_direction_has_its_own_window_which_a_break_restarts(need, window):
    world = AutoWorld(3, apps=need, scaling=WINDOWS)
    world.run(window - 1)
    world.need(3)
    world.run(1)
    world.need(need)
    world.run(window - 1)
    assert world.resizing.reason == "Stabilizing" and not world.said("Resizing")
    world.run(1)
    assert world.said("Resizing") == [f"Resizing from 3 to {need} shards"]


@pytest.mark.parametrize(("falls_after", "shards"), [(60, 2), (3590, 4)])
def test_a_late_dip_does_not_decide_how_far_to_shrink(falls_after, shards):
    world = AutoWorld(5, apps=4, scaling=WINDOWS)
    world.run(falls_after)
    world.need(2)
    world.run(3720 - falls_after)
    assert world.scales == [shards]


def test_a_peak_that_has_passed_adds_no_shards():
    world = AutoWorld(2, apps=8, scaling=WINDOWS)
    world.run(200)
    world.need(3)
    world.run(200)
    assert world.scales == [3]


@pytest.mark.parametrize("count", [2, 6])
def test_equal_limits_resize_once_and_at_once(count):
    world = AutoWorld(4, apps=4, scaling=WINDOWS | {"minShards": count, "maxShards": count})
    world.play(120)
    assert world.scales == [count]
    world.need(9)
    world.play(600)
    assert world.scales == [count] and world.resizing.reason == "RightSize"


@pytest.mark.parametrize(("most", "scales"), [(10, []), (4, [4])])
def test_without_load_data_only_the_limits_resize(most, scales):
    world = AutoWorld(5, apps=1, load={"cachedObjects": 0.01})
    world.set_policy(scaling={"maxShards": most})
    world.play(300)
    assert world.scales == scales and world.report.recommended_shards == min(5, most)
