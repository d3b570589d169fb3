"""A move that only balances needs a gain that has lasted, and Observe shows what Apply does."""

import math
import random
from collections import defaultdict

import pytest
from msgspec.structs import replace

from ballast.model.snapshot import Refusal
from ballast.views.report import overview
from ballast.views.status import policy_status
from tests.support.memory import MemoryWorld
from tests.support.world import World, server_of

HOUR, DAY = 3600, 86400


def at_rest(shards=3, each=6, apps=10):
    """An even fleet with the default policy, which Ballast has watched for two days."""
    world = World(shards)
    names = [f"c{n}" for n in range(shards * each)]
    world.add_all(dict.fromkeys(names, apps), {name: n % shards for n, name in enumerate(names)})
    world.run(60)
    world.run(2 * DAY, reconciling=False)
    return world


def plan_status(world):
    return policy_status(world.snapshot().policy, world.report, world.now).plan


def test_a_busy_hour_moves_nothing_however_busy_it_is():
    world = at_rest()
    for _ in range(3):
        world.set_apps("c0", 200)
        assert world.run(HOUR).condition("Balanced").reason == "MovesProvisional"
        assert plan_status(world).provisional and "provisional" in overview(world.report, None, 0)
        world.set_apps("c0", 10)
        world.run(60)
    assert not world.moves() and world.report.holds("Balanced") and not plan_status(world)


@pytest.mark.parametrize(("apps", "hours"), [(30, (12, 24)), (100, (3, 8))])
def test_an_imbalance_that_lasts_is_mended_and_a_larger_one_sooner(apps, hours):
    world = at_rest()
    world.set_apps("c0", apps)
    start = world.now
    world.run(DAY + 60, reconciling=False)
    assert hours[0] <= (world.moves()[0].at - start) / HOUR <= hours[1]


def test_a_fleet_that_is_far_from_balance_at_install_starts_within_minutes():
    world = World(3)
    world.add_all({f"c{n}": 10 for n in range(12)}, shard=0)
    world.run(120)
    assert world.moves()


def test_a_new_shard_and_a_new_bound_need_not_last():
    world = at_rest()
    world.scale(4)
    world.run(300)
    assert world.loads()[3] >= 30

    world = at_rest()
    world.set_apps("c0", 40)
    world.run(60)
    world.set_policy(maxLoadPercent=105)
    world.run(60)
    assert world.moves()


def test_the_moves_that_make_room_for_a_pin_do_not_wait():
    world = at_rest()
    world.annotate("c0", {"pin": 1})
    assert world.run(300).holds("Balanced") and len(world.moves()) == 2


@pytest.mark.parametrize("watched", [0, 2 * DAY])
def test_short_lived_clusters_move_none_of_the_large_ones(watched):
    world = World(3)
    world.add_all({f"large{n}": 30 + 4 * n for n in range(6)})
    world.run(600 + watched, reconciling=not watched)
    before, rng = world.shards(), random.Random(1)
    for turn in range(5):
        names = [f"preview{turn}-{n}" for n in range(10)]
        for name in names:
            world.add(name, apps=rng.randint(1, 3))
            world.run(120)
        for name in rng.sample(names, 10):
            world.remove(name)
            world.run(120)
    assert not any(server in map(server_of, before) for at, server, _ in world.writes[6:])


@pytest.mark.parametrize("seed", range(3))
def test_a_week_of_daily_load_and_busy_spells_makes_at_most_five_moves(seed):
    rng, world = random.Random(seed), World(3)
    usual = {f"c{n}": rng.lognormvariate(4, 0.7) for n in range(30)}
    zones = {name: rng.choice([0, 0.3, 0.7]) for name in usual}
    for name, load in usual.items():
        world.add(name, apps=1 + int(load / 8), settings={"load": round(load)})
    world.run(600)
    start, paths = world.now, defaultdict(list)
    for step in range(7 * 24):
        busy = None if step % 4 else step // 4 % 3
        for name, shard in world.shards().items():
            tide = 1 + 0.3 * math.sin(2 * math.pi * (step / 24 + zones[name]))
            spell = 1.3 if shard == busy else 1
            world.annotate(name, {"load": round(usual[name] * tide * spell)})
        world.run(HOUR, reconciling=False)
        world.reconcile()
    for _, server, shard in world.writes:
        paths[server].append(shard)
    assert sum(at > start for at, _, _ in world.writes) <= 5
    assert all(path[n] != path[n - 2] for path in paths.values() for n in range(2, len(path)))


def three_even_pods():
    world = MemoryWorld(3)
    world.place(**{f"c{n}": (n % 3, 10, 60) for n in range(12)})
    world.scrape(20)
    return world


def test_a_busy_spell_in_a_pods_heap_is_charged_to_no_cluster():
    world = three_even_pods()
    size = world.cluster("c0").memory_mib
    for _ in range(3):
        world.sizes["c0"] += 100
        world.scrape(40)
        world.sizes["c0"] -= 100
        world.scrape(20)
    assert not world.moves() and world.cluster("c0").memory_mib == pytest.approx(size, rel=0.1)


def test_what_the_old_pod_keeps_of_a_cluster_that_left_is_charged_to_no_other():
    world = three_even_pods()
    world.annotate("c0", {"pin": 1})
    world.scrape(4)
    moved, stayer = len(world.moves()), world.on(0)[-1]
    world.sizes[stayer] += 55
    world.scrape(120)
    assert world.cluster(stayer).memory_mib == pytest.approx(60, rel=0.1)
    world.sizes[stayer] -= 55
    world.scrape(20)
    assert len(world.moves()) == moved


def test_a_drain_and_what_makes_room_for_it_skip_the_cooldown():
    world = World(3)
    world.add_all({f"c{n}": 5 + n for n in range(15)}, shard=0)
    world.scale(5)
    world.run(420)
    moved = len(world.moves())
    world.set_policy(shardSettings=[{"shard": n, "drain": True} for n in (3, 4)])
    report = world.run(180)
    assert moved and report.shards[3].drained and report.shards[4].drained


def test_half_of_an_exchange_of_memory_does_not_go_while_the_other_half_waits():
    world = MemoryWorld(2, mode="Observe")
    world.place(a=(0, 10, 200), b=(0, 10, 200), c=(1, 10, 40), d=(1, 10, 40))
    world.scrape(3)
    (light,) = (c.name for c in world.report.clusters if c.reason and c.applied == 1)
    world.edit_apps(light, busy=True)
    world.set_policy(mode="Apply")
    world.scrape(10)
    assert not world.moves()
    world.edit_apps(light, busy=False)
    world.scrape(1)
    assert len(world.moves()) == 2


def test_a_move_for_balance_never_interrupts_a_sync():
    world = World(2)
    world.add_all({f"c{n}": 20 for n in range(10)}, {f"c{n}": int(n >= 6) for n in range(10)})
    for n in range(6):
        world.edit_apps(f"c{n}", 1, busy=True)
    world.run(3 * HOUR)
    assert not world.moves()
    world.edit_apps("c3", 1, busy=False)
    world.run(60)
    assert [(server, shard) for _, server, shard in world.writes][-1] == (server_of("c3"), 1)


def shown(world):
    return {each.server: each.target for each in world.report.clusters if each.reason}


def test_what_observe_shows_before_the_pods_are_measured_is_provisional():
    world = MemoryWorld(3, mode="Observe")
    world.place(**{f"c{n}": (0, 10, 60) for n in range(9)})
    snapshot = world.snapshot
    world.snapshot = lambda: replace(snapshot(), pods_unasked=True)
    world.run(0)
    assert shown(world) and plan_status(world).provisional
    world.snapshot = snapshot
    world.scrape(3)
    assert shown(world) and not plan_status(world).provisional


@pytest.mark.parametrize("seed", range(5))
def test_apply_makes_the_moves_that_observe_showed_though_syncs_come_and_go(seed):
    rng, world = random.Random(seed), World(3, mode="Observe")
    names = [f"c{n}" for n in range(20)]
    world.add_all(
        {name: rng.randint(5, 30) for name in names}, {n: rng.choice([0, 0, 1, 2]) for n in names}
    )
    world.run(120)
    planned, before = shown(world), len(world.writes)
    assert planned and not plan_status(world).provisional
    for name in names:
        world.edit_apps(name, 1, busy=server_of(name) in planned)
    world.run(30)
    world.set_policy(mode="Apply")
    world.run(30)
    for name in names:
        world.edit_apps(name, 1, busy=False)
    world.run(600)
    assert {server: shard for _, server, shard in world.writes[before:]} == planned


def without_figures(world):
    """One decision that finds the pods unasked, as after a start of theirs or of Ballast's."""
    snapshot = world.snapshot
    world.snapshot = lambda: replace(snapshot(), pods_unasked=True)
    world.run(0)
    world.snapshot = snapshot


def test_a_decision_without_figures_stops_no_clock():
    world = at_rest()
    world.set_apps("c0", 100)
    before = world.run(HOUR).condition("Balanced").message
    without_figures(world)
    assert world.run(60).condition("Balanced").message == before


def test_a_new_shard_is_filled_though_its_pod_had_yet_to_be_asked():
    world = at_rest()
    world.scale(4)
    without_figures(world)
    world.run(300)
    assert world.loads()[3] >= 30


@pytest.mark.parametrize("name", ["c0", "c3", "c7", "c11"])
def test_days_in_observe_count_though_the_plan_has_changed_since(name):
    world = World(3, mode="Observe")
    world.add_all({f"c{n}": 10 + n for n in range(12)}, shard=0)
    world.run(3 * DAY, reconciling=False)
    world.set_apps(name, 60)
    world.run(60)
    world.set_policy(mode="Apply")
    world.run(300)
    assert len(world.loads()) == 3


def test_a_pin_that_is_refused_does_not_let_a_busy_spell_move_others():
    world = at_rest(each=12)
    world.add("pinned", apps=1, shard=1, ours=True)
    world.refusing = {server_of("pinned"): lambda now: Refusal("403", now + 60)}
    world.annotate("pinned", {"pin": 2})
    world.run(120)
    world.set_apps("c0", 80)
    world.run(900)
    assert not world.moves()


def test_a_stored_plan_that_would_no_longer_even_the_fleet_out_is_dropped():
    world = World(3, mode="Observe")
    world.add_all({f"c{n}": 10 for n in range(8)}, {f"c{n}": n % 2 for n in range(8)})
    world.run(120)
    assert shown(world)
    world.add_all({f"late{n}": 10 for n in range(4)}, shard=2)
    world.run(120)
    assert not shown(world)


def test_a_plan_from_pods_that_have_only_just_started_is_provisional():
    world = MemoryWorld(3, moves={"settleSeconds": 60})
    world.place(**{f"c{n}": (0, 10, 60) for n in range(9)})
    world.scrape(8)
    assert plan_status(world).provisional and not world.moves()
    world.scrape(4)
    assert world.moves()
