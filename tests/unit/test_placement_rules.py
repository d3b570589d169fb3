"""What the planner does in each situation that it has a rule for."""

from collections import Counter

import pytest
from msgspec.structs import replace

from ballast.model.placement import Item, Reason, Slot
from ballast.placement import place
from ballast.placement.arrivals import Ring, point


def slots(count):
    return [Slot(shard, weight=10) for shard in range(count)]


def running(*shards):
    """Clusters with these loads, shard by shard. The second one on shard 1 is called "1.1"."""
    return [
        Item(f"{shard}.{position}", load, shard)
        for shard, loads in enumerate(shards)
        for position, load in enumerate(loads)
    ]


def fresh(*loads, **settings):
    return [Item(f"new-{position}", load, **settings) for position, load in enumerate(loads)]


def totals(items, placement):
    total = Counter()
    for item in items:
        total[placement.shards[item.key]] += item.load
    return [total[shard] for shard in placement.bound]


def applied(items, placement):
    return [replace(item, shard=placement.shards[item.key]) for item in items]


def test_a_fleet_within_the_bound_is_left_alone():
    assert place(running([60, 50], [55, 54], [40, 41]), slots(3)).reasons == {}


def test_adding_a_cluster_moves_no_other():
    """Argo CD issue 29476."""
    items = running([60, 50], [55, 54], [40, 41]) + fresh(25)
    placement = place(items, slots(3))
    assert placement.reasons == {"new-0": Reason.NEW_CLUSTER}
    assert placement.shards["new-0"] == 2


def test_scaling_down_moves_only_the_removed_shards_clusters():
    """Argo CD issue 24147."""
    items = running(*[[10] * 6] * 4)
    placement = place(items, slots(3))
    assert placement.reasons == {f"3.{n}": Reason.SHARD_GONE for n in range(6)}
    assert totals(items, placement) == [80, 80, 80]


@pytest.mark.parametrize("reason", [Reason.DRAIN, Reason.SHARD_CRITICAL])
def test_an_emptying_shard_keeps_only_its_pins(reason):
    items = [*running(*[[10] * 6] * 4), Item("pinned", 7, 3, fixed_shard=3)]
    placement = place(items, [*slots(3), Slot(3, 10, emptying=reason)])
    assert placement.reasons == {f"3.{n}": reason for n in range(6)}
    assert totals(items, placement) == [80, 80, 80, 7]
    assert placement.fair_share[3] == placement.bound[3] == 0


@pytest.mark.parametrize("start", [None, 0, 3])
def test_a_giant_gets_a_shard_and_the_rest_is_balanced(start):
    """Argo CD issues 6125 and 15466."""
    items = fresh(5000, *[50] * 30, shard=start)
    placement = place(items, slots(4))
    assert sorted(totals(items, placement)) == [500, 500, 500, 5000]
    assert placement.giants == {"new-0"}
    assert place(applied(items, placement), slots(4)).reasons == {}


def test_two_giants_part_and_the_larger_stays():
    items = running([900, 800], [10] * 10, [10] * 5)
    placement = place(items, slots(3))
    assert totals(items, placement) == [900, 150, 800]


def test_a_giant_leaves_a_shard_that_pins_have_filled():
    items = [Item("local", 500, 0, fixed_shard=0), *running([900], [10] * 10, [10] * 5)]
    assert totals(items, place(items, slots(3))) == [500, 150, 900]


def test_a_new_shard_is_filled_although_the_others_are_within_the_bound():
    items = running(*[[10] * 21] * 20)
    placement = place(items, slots(21))
    assert set(placement.reasons.values()) == {Reason.FILL}
    assert 160 <= totals(items, placement)[20] == 10 * len(placement.reasons) <= 200


def test_an_overloaded_shard_sheds_little():
    placement = place(running([60, 40, 9, 5], [93], [93]), slots(3))
    assert placement.reasons == {"0.2": Reason.OVERLOAD}


def test_clusters_are_swapped_where_no_single_move_fits():
    items = running([60, 55], [45, 40])
    placement = place(items, slots(2))
    assert max(totals(items, placement)) <= 110
    assert len(placement.reasons) == 2


def test_no_churn_for_a_tiny_gain_where_the_bound_is_out_of_reach():
    assert place(running([103, 100], [99], [101]), slots(3)).reasons == {}


def test_a_real_gain_is_taken_where_the_bound_is_out_of_reach():
    items = running([100, 100, 100, 100], [100, 100], [100])
    assert max(totals(items, place(items, slots(3)))) == 300


def test_shares_follow_weights():
    items = fresh(*[5] * 120)
    placement = place(items, [Slot(0, 10), Slot(1, 20), Slot(2, 30)])
    assert placement.fair_share == {0: 100, 1: 200, 2: 300}
    assert placement.bound == {0: 110, 1: 220, 2: 330}
    assert totals(items, placement) == [100, 200, 300]


def test_weight_zero_keeps_what_it_has_and_takes_nothing():
    items = running([90, 90], [10], [10]) + fresh(10, 10)
    placement = place(items, [Slot(0, 0), Slot(1), Slot(2)])
    assert totals(items, placement) == [180, 20, 20]
    assert placement.bound[0] == 180


@pytest.mark.parametrize("intake", [0, 5])
def test_a_lowered_intake_steers_new_clusters_away(intake):
    items = running([10] * 19, [10] * 20) + fresh(10)
    placement = place(items, [Slot(0, 10, intake), Slot(1, 10)])
    assert totals(items, placement) == [190, 210]


def test_a_pin_moves_a_cluster_and_others_make_room():
    items = running([10] * 6, [10] * 6)
    items[0] = replace(items[0], fixed_shard=1)
    placement = place(items, slots(2))
    assert placement.reasons["0.0"] is Reason.PIN
    assert totals(items, placement) == [60, 60]


def test_a_cluster_leaves_a_shard_that_it_is_not_allowed():
    items = [*running([50], [50], [50]), Item("x", 1, 0, allowed=frozenset({2, 9}))]
    placement = place(items, slots(3))
    assert (placement.shards["x"], placement.reasons) == (2, {"x": Reason.NOT_ALLOWED})


def test_allowed_shards_that_do_not_exist_strand_nobody():
    nowhere = frozenset({9})
    items = [Item("placed", 5, 1, allowed=nowhere), Item("new", 5, allowed=nowhere)]
    assert place(items, slots(2)).shards == {"placed": 1, "new": 0}


def test_a_group_is_spread_as_far_as_there_are_shards():
    items = running([100], [100], [100]) + fresh(1, 1, 1, 1, shard=0, group="eu")
    placement = place(items, slots(3))
    assert sorted(totals(items, placement)) == [101, 101, 102]
    assert list(placement.reasons.values()) == [Reason.SPREAD] * 2


def test_a_reluctant_cluster_goes_only_if_no_other_will_do():
    busy = Item("busy", 10, 0, reluctant=True)
    assert set(place([busy, *running([90, 15], [85])], slots(2)).reasons) == {"0.1"}
    assert set(place([busy, *running([105], [85])], slots(2)).reasons) == {"busy"}


def test_clusters_without_load_or_memory_do_not_stop_the_balance_of_memory():
    items = [Item(f"c{n}", 0, 0, memory=mib) for n, mib in enumerate([0, 0, 50, 50])]
    placement = place([*items, Item("other", 0, 1)], slots(2))
    assert {placement.shards["c2"], placement.shards["c3"]} == {0, 1}


def test_with_more_shards_than_clusters_each_is_alone_and_stays():
    items = fresh(100, 100, 100, shard=0)
    placement = place(items, slots(5))
    assert sorted(totals(items, placement)) == [0, 0, 100, 100, 100]
    assert not placement.giants
    assert place(applied(items, placement), slots(6)).reasons == {}


def test_empty_clusters_are_spread_and_count_as_balanced():
    items = fresh(*[1] * 7)
    placement = place(items, slots(3))
    assert max(totals(items, placement)) == 3 == placement.bound[0]


def test_no_clusters():
    assert place([], slots(2)).bound == {0: 0, 1: 0}


def test_when_no_shard_takes_work_clusters_stay_and_new_ones_avoid_the_dead():
    closed = [Slot(0, emptying=Reason.SHARD_CRITICAL), Slot(1, emptying=Reason.DRAIN)]
    placement = place(running([5], [50]) + fresh(5), closed)
    assert placement.shards == {"0.0": 0, "1.0": 1, "new-0": 1}


def test_the_ring_is_the_same_in_every_release():
    assert point("https://prod-eu.example.com") == 17851032834057751288
    ring = Ring(range(10))
    assert [ring.nearest(f"https://c{n}.example.com", 4) for n in range(4)] == [
        [5, 0, 4, 3],
        [3, 5, 2, 7],
        [9, 3, 8, 6],
        [4, 9, 1, 5],
    ]
    items = [Item(f"https://c{n}.example.com", 10 + n) for n in range(16)]
    assert "".join(map(str, place(items, slots(6)).shards.values())) == "3105041535232140"


def test_a_cheap_gain_is_taken_where_the_best_one_costs_too_much():
    items = running([35, 91, 38], [78, 71], [58, 146], [131])
    assert max(totals(items, place(items, slots(4)))) < 190


def test_a_reluctant_cluster_goes_rather_than_twenty_times_its_load():
    busy = Item("busy", 5, 0, reluctant=True)
    assert set(place([busy, *running([106], [89])], slots(2)).reasons) == {"busy"}


def test_a_swap_is_found_among_the_allowed_shards_however_roomy_the_others_are():
    two = frozenset({0, 1})
    items = [replace(i, allowed=two) for i in running([65, 55], [50, 40])]
    items += [Item(f"other-{shard}", 94, shard, fixed_shard=shard) for shard in range(2, 14)]
    assert sorted(totals(items, place(items, slots(14)))[:2]) == [105, 105]


def test_a_move_that_relieves_a_full_pod_in_place_of_another_is_as_urgent():
    # Shedding picks d, the smallest that is enough. The search sends it back and moves b instead.
    sizes = {"a": (3, 0, 60), "b": (6, 1, 80), "c": (7, 1, 90), "d": (6, 1, 30)}
    items = [Item(key, load, shard, memory=mib) for key, (load, shard, mib) in sizes.items()]
    placement = place(items, [Slot(shard, capacity=180) for shard in range(2)])
    assert placement.reasons == {"b": Reason.OVER_CAPACITY}
