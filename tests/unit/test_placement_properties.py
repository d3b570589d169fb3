"""What holds for every input, on seeded fleets that mix all of the planner's features."""

import os
import random
from collections import Counter
from fractions import Fraction
from functools import partial

import pytest
from msgspec.structs import replace

from ballast.model.placement import Item, Reason, Slot
from ballast.placement import place

# PLACEMENT_SEEDS makes the run longer.
SEEDS = range(int(os.environ.get("PLACEMENT_SEEDS", 300)))


def awkward(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 8)

    def sometimes(values, otherwise=None):
        """A source of one feature, which half of all fleets do not use at all."""
        rate = rng.choice([0, 0, 0.15, 0.5])
        return lambda: rng.choice(values) if rng.random() < rate else otherwise

    weight, intake = sometimes([0, 1, 5, 11, 40], 10), sometimes([0, 1, 5])
    emptying = sometimes([Reason.DRAIN, Reason.SHARD_CRITICAL])
    fixed_shard, group, reluctant = (
        sometimes(range(count)),
        sometimes("abc"),
        sometimes([True], False),
    )
    allowed = sometimes([frozenset(rng.sample(range(count + 1), k)) for k in (1, 1, 2, 2)])
    spread = rng.choice([0.1, 1, 2])
    starts = rng.choice([[None], [0], range(count), [None, *range(count + 2)]])
    items = [
        Item(f"c{n}", load, rng.choice(starts), fixed_shard(), allowed(), group(), reluctant())
        for n in range(rng.randint(0, 40))
        for load in [1 + int(rng.lognormvariate(3, spread))]
    ]
    slots = [Slot(shard, weight(), intake(), emptying()) for shard in range(count)]
    return items, slots, rng.choice([100, 105, 110, 110, 150])


def ruled(seed):
    """Groups, allowed shards and weights all at once, with giants and some pins."""
    rng = random.Random(seed)
    count, spread = rng.randint(2, 6), rng.choice([0.3, 1, 2])
    groups = rng.choice([["a"], ["a", "b", None], [*"abcdef", None]])
    zones = [frozenset(rng.sample(range(count), rng.randint(1, count))) for _ in range(3)]
    zones += [None] * rng.choice([1, 6])
    starts = rng.choice([[None], [0], range(count), range(count - 1)])
    items = [
        Item(
            f"c{n}",
            load,
            rng.choice(starts),
            fixed_shard,
            rng.choice(zones),
            rng.choice(groups),
            busy,
        )
        for n in range(rng.randint(3, 30))
        for load in [1 + int(rng.lognormvariate(3, spread))]
        for fixed_shard in [rng.randrange(count) if rng.random() < 0.05 else None]
        for busy in [rng.random() < 0.1]
    ]
    slots = [Slot(shard, rng.choice([5, 10, 10, 15, 40])) for shard in range(count)]
    return items, slots, rng.choice([100, 110, 110, 150])


def sparse(seed):
    """The same rules with about as many shards as clusters, so that most clusters are giants."""
    items, slots, percent = ruled(seed)
    return [replace(item, load=10 * item.load) for item in items[: 2 + seed % 5]], slots, percent


def applied(items, placement):
    return [replace(item, shard=placement.shards[item.key]) for item in items]


def totals(items, placement):
    total = Counter()
    for item in items:
        total[placement.shards[item.key]] += item.load
    return total


@pytest.fixture(scope="module")
def cases():
    kinds = awkward, ruled, sparse
    fleets = {f"{kind.__name__} {seed}": kind(seed) for kind in kinds for seed in SEEDS}
    return [(seed, *case, place(*case)) for seed, case in fleets.items()]


def test_one_owner_each_and_a_reason_for_every_change(cases):
    for seed, items, slots, _, placement in cases:
        numbers = {slot.shard for slot in slots}
        assert placement.shards.keys() == {item.key for item in items}, seed
        assert set(placement.shards.values()) <= numbers, seed
        assert placement.bound.keys() == placement.fair_share.keys() == numbers, seed
        changed = {item.key for item in items if placement.shards[item.key] != item.shard}
        assert placement.reasons.keys() == changed, seed


def test_pins_drains_and_allowed_shards_hold(cases):
    for seed, items, slots, _, placement in cases:
        usable = {s.shard for s in slots if s.weight and s.intake != 0 and not s.emptying}
        for item in items:
            shard = placement.shards[item.key]
            choices = usable if item.allowed is None else usable & item.allowed
            if item.fixed_shard is not None:
                assert shard == item.fixed_shard, seed
            elif choices:
                assert shard in choices or shard == item.shard, seed
                assert not slots[shard].emptying, seed
                assert item.allowed is None or shard in item.allowed, seed
            elif item.shard in range(len(slots)):
                assert shard == item.shard, seed


def test_no_group_member_could_go_where_fewer_of_its_group_are(cases):
    for seed, items, slots, _, placement in cases:
        usable = {s.shard for s in slots if s.weight and s.intake != 0 and not s.emptying}
        members = Counter((item.group, placement.shards[item.key]) for item in items)
        for item in items:
            here = placement.shards[item.key]
            if item.group and item.fixed_shard is None and here in usable:
                for other in usable & (item.allowed or usable):
                    assert members[item.group, here] <= members[item.group, other] + 1, seed


def moves_and_swaps(items, slots, shard):
    """Each that takes a cluster off the shard within the rules, as the fleet that results."""
    carrying = {s.shard for s in slots if s.weight and not s.emptying}
    open_to = {s.shard for s in slots if s.shard in carrying and s.intake != 0}
    healthy = {s.shard for s in slots if s.shard in open_to and (s.intake or s.weight) >= s.weight}

    def may(item, to):
        return item.fixed_shard is None and to in open_to and to in (item.allowed or open_to)

    def crowding(fleet, group):
        return sum(n * n for n in Counter(i.shard for i in fleet if i.group == group).values())

    for one in (item for item in items if item.shard == shard):
        for to in (to for to in healthy - {shard} if may(one, to)):
            for other in [None, *(i for i in items if i.shard == to and may(i, shard))]:
                goes = {one: to, other: shard}
                after = [replace(i, shard=goes[i]) if i in goes else i for i in items]
                groups = {item.group for item in goes if item} - {None}
                if all(crowding(after, group) <= crowding(items, group) for group in groups):
                    yield to, after


def pressure(fleet, slot):
    return Fraction(sum(item.load for item in fleet if item.shard == slot.shard), slot.weight)


def test_no_move_or_swap_is_left_that_lowers_the_peak_by_a_tenth(cases):
    """This does not take the planner's word for the bounds."""
    tried = 0
    for seed, items, slots, percent, placement in cases:
        if not seed.startswith("awkward") and percent <= 110:
            fleet = applied(items, placement)
            busiest = max(slots, key=partial(pressure, fleet))
            for _, after in moves_and_swaps(fleet, slots, busiest.shard):
                tried += 1
                peak = max(pressure(after, slot) for slot in slots)
                assert peak > Fraction(9, 10) * pressure(fleet, busiest), seed
    assert tried > 1000


def test_syncs_spare_their_clusters_and_cost_little_balance(cases):
    def peak(items, slots, placement):
        load = totals(items, placement)
        return max(load[slot.shard] / slot.weight for slot in slots)

    moved = Counter()
    for seed, items, slots, percent, placement in cases:
        if not seed.startswith("awkward") and any(item.reluctant for item in items):
            idle = place([replace(item, reluctant=False) for item in items], slots, percent)
            assert peak(items, slots, placement) <= percent / 95 * peak(items, slots, idle), seed
            for name, plan in (("syncing", placement), ("idle", idle)):
                moved[name] += sum(item.reluctant and item.key in plan.reasons for item in items)
    assert moved["syncing"] < moved["idle"]


def test_the_order_of_the_input_changes_nothing(cases):
    for seed, items, slots, percent, placement in cases:
        shuffled = random.Random(seed).sample(items, len(items))
        assert place(shuffled, slots[::-1], percent) == placement, seed


def test_planning_a_plan_again_moves_nothing_so_moves_cannot_cycle(cases):
    for seed, items, slots, percent, placement in cases:
        assert place(applied(items, placement), slots, percent).reasons == {}, seed


def test_lowering_an_intake_alone_moves_nothing(cases):
    for seed, items, slots, percent, _ in cases:
        healthy = [replace(slot, intake=None) for slot in slots]
        settled = applied(items, place(items, healthy, percent))
        assert place(settled, slots, percent).reasons == {}, seed


def test_the_bound_is_met_when_no_cluster_is_larger_than_the_slack():
    for seed in range(100):
        rng = random.Random(seed)
        slots = [Slot(shard, rng.randint(10, 20)) for shard in range(rng.randint(2, 5))]
        items = [Item(f"c{n}", rng.randint(1, 9), rng.choice([0, 0, 1, 7])) for n in range(200)]
        placement = place(items, slots)
        assert all(placement.bound[s.shard] - placement.fair_share[s.shard] >= 9 for s in slots)
        assert all(load <= placement.bound[s] for s, load in totals(items, placement).items()), seed


def test_a_cluster_that_fits_somewhere_moves_no_other():
    tried = 0
    for seed in range(300):
        rng = random.Random(seed)
        slots = [Slot(shard) for shard in range(rng.randint(2, 8))]
        items = [Item(f"c{n}", 1 + int(rng.lognormvariate(3, 1))) for n in range(40)]
        before = place(items, slots)
        load, new = totals(items, before), Item("new", rng.randint(1, 30))
        room = [before.bound[slot.shard] - load[slot.shard] for slot in slots]
        if min(room) >= 0 and max(room) >= new.load:
            tried += 1
            assert set(place([*applied(items, before), new], slots).reasons) == {"new"}, seed
    assert tried > 100
