"""What Ballast takes each cluster's memory to be, and how the pods' own figures correct that."""

import json
import random
from itertools import pairwise

import pytest
from msgspec import convert

from ballast.discovery.metrics import read_page
from ballast.discovery.workloads import PodSpec, controller_container
from ballast.model.memory import MIB
from ballast.model.placement import Priority
from ballast.model.report import Wait
from ballast.views.configmaps import published
from ballast.views.gauges import GAUGES
from ballast.views.report import explanation, overview
from ballast.views.status import policy_status
from tests.support.memory import BASE, MemoryWorld, hubs_and_edges, memory_page

OBSERVE = {"mode": "Observe"}


def two_pods(limit=None, **spec):
    world = MemoryWorld(2, limit, **spec)
    world.place(a=(0, 10, 200), b=(0, 10, 200), c=(1, 10, 40), d=(1, 10, 40))
    return world


def figures(world):
    return [world.memory(shard).mib for shard in world.ordinals()]


def near(values):
    return pytest.approx(values, rel=0.03)


@pytest.mark.parametrize(
    ("written", "mib"),
    [
        ("4Gi", 4096),
        ("512Mi", 512),
        ("1G", 953),
        ("1.5Gi", 1536),
        ("1e9", 953),
        (2**30, 1024),
        ("1073741824000m", 1024),
        ("0", None),
        ("lots", None),
    ],
)
def test_the_limit_is_read_as_kubernetes_writes_it(written, mib):
    spec = convert({"containers": [{"resources": {"limits": {"memory": written}}}]}, PodSpec)
    assert controller_container(spec).memory_limit_mib == mib


def test_garbage_beyond_the_heaps_goal_is_not_counted():
    assert read_page(memory_page(400, [], garbage=300).encode()).memory_mib == near(400)


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-5", "0", "1e99", "many"])
def test_a_figure_that_no_process_has_is_no_reading(value):
    assert read_page(f"process_resident_memory_bytes {value}\n".encode()).memory_mib is None


def test_each_pods_clusters_add_up_to_what_it_uses():
    world = two_pods(**OBSERVE)
    world.scrape(2)
    assert figures(world) == near([BASE + 400, BASE + 80])
    assert world.report.memory.measured and world.cluster("a").memory_measured


def test_memory_that_nothing_explains_goes_to_the_clusters_and_not_to_the_base():
    world = MemoryWorld(3, **OBSERVE)
    world.place(**{f"c{n}": (n, 10, 450) for n in range(3)})
    world.scrape(2)
    assert world.cluster("c0").memory_mib == pytest.approx(450, rel=0.1)


def test_watched_kinds_tell_the_clusters_of_one_pod_apart():
    world = MemoryWorld(2, **OBSERVE)
    world.place(rich=(0, 2, 140), plain=(0, 2, 20), c=(1, 2, 20), d=(1, 2, 20))
    world.kinds = {"rich": 200}
    world.scrape(2)
    assert world.cluster("rich").memory_mib == pytest.approx(140, rel=0.15)


def test_pods_that_cannot_be_scraped_leave_an_estimate_and_no_fault():
    world = two_pods()
    world.unscrapable = {0, 1}
    world.scrape(5)
    assert not world.report.memory.measured and not world.cluster("a").memory_measured
    assert world.report.memory.priority is Priority.BOTH
    assert [(p.reason, p.advice) for p in world.report.problems] == [("MetricsUnreachable", True)]
    assert world.report.holds("Balanced") and not world.moves()


def test_a_pod_that_falls_silent_keeps_its_figure_marked_as_an_estimate():
    world = two_pods(**OBSERVE)
    world.scrape(2)
    before, world.unscrapable = figures(world), {1}
    world.scrape(4)
    assert figures(world) == before
    assert [world.memory(shard).measured for shard in (0, 1)] == [True, False]


def test_what_other_pods_read_does_not_resize_a_silent_pods_clusters():
    world = two_pods(**OBSERVE)
    world.scrape(12)
    before, world.unscrapable = world.cluster("c").memory_mib, {1}
    world.sizes |= {"a": 30, "b": 30}
    world.scrape(12)
    assert world.cluster("a").memory_mib < 60 and world.cluster("c").memory_mib == near(before)


def test_a_cache_that_outlives_its_applications_is_not_charged_to_its_neighbours():
    world = two_pods(**OBSERVE)
    world.kinds = {"a": 600, "b": 600}
    world.scrape(12)
    world.set_apps("a", 0)
    world.scrape(12)
    assert world.cluster("b").memory_mib == pytest.approx(200, rel=0.15)


def test_empty_pods_that_disagree_do_not_keep_the_state_changing():
    world, saves = MemoryWorld(2), 0
    for turn in range(40):
        world.now += 30
        for shard, mib in enumerate((120, 240)):
            world.show(shard, memory_page(mib * (1 - turn / 2000), []))
        saves += world.step().state is not None and turn > 12
    assert not saves


def test_optional_moves_wait_for_the_first_measurement_and_no_others():
    world = hubs_and_edges()
    world.annotate("edge0", {"pin": 0})
    world.scrape(1)
    assert [move.reason for move in world.moves()] == ["Pin"]
    assert {c.waiting.reason for c in world.report.clusters if c.reason} == {Wait.NO_DATA}


def test_a_sync_burst_changes_no_figure():
    world = two_pods(**OBSERVE)
    world.scrape(12)
    before, world.noise = figures(world), lambda: 1.8
    world.scrape(6)
    assert figures(world) == before


def test_growth_that_lasts_is_taken_up():
    world = two_pods(**OBSERVE)
    world.scrape(12)
    world.sizes["c"] = 300
    world.scrape(12)
    assert figures(world) == near([BASE + 400, BASE + 340])


def test_a_restart_of_ballast_keeps_the_measurement():
    world = two_pods(**OBSERVE)
    world.scrape(2)
    before = figures(world)
    world.restart_operator()
    world.run()
    assert figures(world) == before and world.report.memory.measured


def test_a_restarted_pod_with_empty_caches_does_not_shrink_its_clusters():
    world = two_pods(**OBSERVE)
    world.scrape(12)
    before = figures(world)
    world.start_pod(0)
    del world.scrapes[world.pod(0).name]
    young = memory_page(BASE + 50, ["a", "b"]).replace("} 3600\n", "} 20\n")
    for _ in range(3):
        world.now += 30
        world.show(0, young)
        world.run()
    assert figures(world) == before


def test_a_pod_that_was_just_killed_is_not_measured_before_it_has_grown_back():
    world = two_pods(**OBSERVE)
    world.scrape(12)
    before = figures(world)
    world.set_pod(0, crash="OOMKilled")
    world.sizes |= {"a": 30, "b": 30}
    world.scrape(3)
    assert figures(world) == before
    world.scrape(60)
    assert figures(world) == near([BASE + 60, BASE + 80])


def test_a_former_owner_that_has_not_yet_freed_a_cache_does_not_inflate_the_rest():
    world = two_pods(**OBSERVE)
    world.scrape(12)
    size = world.cluster("b").memory_mib
    world.annotate("a", {"pin": 1})
    world.annotate("b", {"pin": 0})
    world.set_policy(mode="Apply")
    world.run()
    for _ in range(8):
        world.now += 30
        world.show(0, memory_page(BASE + 400, world.on(0)))
        world.run()
    assert world.shards()["a"] == 1 and world.cluster("b").memory_mib == size


@pytest.mark.parametrize("seed", range(3))
def test_wandering_readings_move_nothing_once_the_fleet_is_at_rest(seed):
    rng, world = random.Random(seed), MemoryWorld(3)
    for n in range(24):
        apps = rng.randint(1, 30)
        world.place(
            **{f"c{n}": (n % 3, apps, round((18 + 0.7 * apps) * rng.lognormvariate(0, 0.4)))}
        )
    world.noise, world.garbage = lambda: rng.uniform(0.95, 1.08), lambda: rng.uniform(0, 200)
    world.scrape(90)
    moved = len(world.moves())
    world.scrape(60)
    assert len(world.moves()) == moved
    assert world.busiest() <= 1.15 * (BASE + sum(world.sizes.values()) / 3)


@pytest.mark.parametrize("limit", [4096, None])
@pytest.mark.parametrize("scraped", [True, False])
def test_one_rule_holds_with_or_without_a_limit_and_a_measurement(limit, scraped):
    world = hubs_and_edges(limit)
    world.unscrapable = set() if scraped else {0, 1, 2}
    world.scrape(5)
    assert world.report.memory.priority is Priority.BOTH
    rows = world.report.shards
    by_load = max(row.load for row in rows) / 60
    held = [sum(world.sizes[name] for name in world.on(row.shard)) for row in rows]
    assert max(by_load, 3 * max(held) / sum(held)) < 1.25


def test_conflicting_bounds_are_not_called_balanced():
    world = hubs_and_edges()
    world.scrape(5)
    assert not world.report.holds("Balanced")


def test_with_memory_off_the_load_alone_counts():
    world = hubs_and_edges(400, memory={"enabled": False})
    world.limit = None
    world.scrape(3)
    assert world.report.memory is None and world.cluster("hub0").memory_mib is None
    assert len(world.on(2)) > 16


def test_an_upgrade_moves_only_under_the_budget():
    world = MemoryWorld(2, memory={"enabled": False}, moves={"maxPerInterval": 1})
    world.place(**{f"c{n}": (n % 2, 5, 20 if n % 2 else 90) for n in range(16)})
    world.scrape(3)
    assert not world.moves()
    world.set_policy(memory={"enabled": True})
    world.scrape(20)
    times = [at for at, _, _ in world.writes]
    assert len(times) > 1
    assert all(later - earlier >= 60 for earlier, later in pairwise(times))


def test_every_output_has_the_same_figures():
    world = two_pods(1000, **OBSERVE)
    world.scrape(2)
    report, pod, size = world.report, world.memory(0), world.cluster("a").memory_mib
    assert (pod.limit_mib, pod.capacity_mib) == (1000, 800)
    status = policy_status(world.snapshot().policy, report, world.now)
    assert (status.shard_loads[0].memory, status.memory) == (pod, report.memory)
    gauges = {gauge.name: dict(gauge.samples(report)) for gauge in GAUGES}
    assert gauges["shard_memory_bytes"][0,] == pod.mib * MIB
    assert gauges["shard_memory_capacity_bytes"][0,] == 800 * MIB
    assert gauges["shard_memory_measured"][0,] == 1
    shard = next(iter(published(report)))[2]["data"]
    assert json.loads(shard["memory.json"])["nowMiB"] == pod.mib
    planned = world.cluster("a").target
    listed = json.loads(list(published(report))[planned][2]["data"]["clusters.json"])
    assert any({"name": "a", "memoryMiB": size}.items() <= each.items() for each in listed)
    assert f"Memory {pod.target_mib} MiB (measured), of a capacity of 800" in shard["summary"]
    assert f"adds {size} MiB to its pod (measured)" in explanation(world.cluster("a"))
    assert f" {pod.mib} " in overview(report, None, 0)
