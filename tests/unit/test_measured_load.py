"""The blend of signals, and what becomes of it when data is reset, moved or missing."""

import pytest
from msgspec.structs import astuple

from ballast.discovery.metrics import ENOUGH_READINGS
from ballast.model.report import Wait
from ballast.model.signals import Signals
from ballast.views.report import explanation
from ballast.views.tables import spread, spread_table
from tests.support.scraping import ScrapedWorld, page
from tests.support.world import World

BLEND = {"applications": 0, "cachedObjects": 0.01, "reconcileSeconds": 2}
WARM = ENOUGH_READINGS + 1


def fleet(**load):
    """Two clusters on each of two shards. By BLEND each has a load of 100 + 20."""
    world = ScrapedWorld(2, load=BLEND | load)
    for name, shard in zip("abcd", (0, 0, 1, 1), strict=True):
        world.add(name, apps=4, shard=shard, ours=True)
        world.objects[name], world.rates[name] = 10_000, 10
    return world


def loads(world):
    return [world.cluster(name).load for name in "abcd"]


def test_the_default_counts_applications_even_where_pods_are_scraped():
    world = fleet(applications=1, cachedObjects=0, reconcileSeconds=0)
    world.set_policy(health={"probe": {"enabled": True}})
    world.add("unused")
    world.scrape(WARM)
    assert loads(world) == [4] * 4 and world.cluster("unused").load == 1
    assert astuple(world.cluster("a").signals)[:4] == (4, None, 10_000, 10)


def test_every_part_counts_and_is_explained():
    world = fleet(applications=1, perCluster=5, resources=0.5)
    world.add("unused")
    for name in "abcd":
        world.edit_apps(name, resources=3)
    world.scrape(WARM)
    assert (
        "135 = 4 applications + 5 perCluster + 6 resources + 100 cachedObjects + "
        "20 reconcileSeconds"
    ) in explanation(world.cluster("a"))
    assert world.cluster("unused").load == 5


def test_the_load_setting_wins():
    world = fleet()
    world.annotate("a", {"load": 7})
    world.scrape(WARM)
    assert loads(world) == [7, 120, 120, 120]


def test_no_data_is_needed_where_every_cluster_has_a_load_setting():
    world = fleet()
    for name, load in zip("abcd", (50, 50, 1, 1), strict=True):
        world.annotate(name, {"load": load})
    world.run()
    assert world.moves() and not world.problems("NoLoadData")


def test_nothing_is_rebalanced_until_there_is_data():
    world = fleet()
    world.set_policy(memory={"enabled": False})
    world.set_apps("a", 40)
    world.scrape(WARM - 1)
    assert loads(world) == [40, 4, 4, 4] and world.cluster("b").waiting.reason is Wait.NO_DATA
    assert world.problems("NoLoadData") and not world.report.holds("Degraded")
    world.scrape()
    assert loads(world) == [120] * 4 and world.report.holds("Balanced") and not world.moves()


def test_a_short_half_life_needs_only_three_readings():
    world = fleet(smoothingSeconds=0)
    world.scrape(4)
    assert loads(world) == [120] * 4


def test_a_change_is_half_felt_after_a_half_life():
    world = fleet(reconcileSeconds=0)
    world.scrape(40)
    world.objects["a"] = 30_000
    world.scrape(20)
    assert 200 / 1.1 <= world.cluster("a").load <= 200


def test_a_small_change_rewrites_nothing():
    world = fleet(smoothingSeconds=0)
    world.scrape(4)
    state, report = world.state, world.report
    world.objects["a"] = 10_900
    world.scrape()
    assert (world.state, world.report) == (state, report)


def test_a_counter_reset_is_skipped():
    world = fleet(smoothingSeconds=0)
    world.scrape(5)
    world.totals.clear()
    for _ in range(3):
        world.scrape()
        assert loads(world) == [120] * 4


@pytest.mark.parametrize("step", [-30, -3000])
def test_a_clock_that_steps_back_gives_no_reading(step):
    world = fleet(smoothingSeconds=0)
    world.scrape(5)
    world.now += step
    world.scrape()
    assert loads(world) == [120] * 4


def test_a_load_follows_its_cluster_through_a_move():
    world = fleet(smoothingSeconds=0)
    world.scrape(5)
    world.annotate("a", {"pin": 1})
    world.run()
    filling = page({"a": 50}, {"a": 1}).replace("} 120", "} -1")
    for new in (page({}, claimed=["a"]), filling, page({"a": 10_000}, {"a": 900})):
        world.now += 30
        # The old pod keeps its series, which stand still.
        world.show(0, page({"a": 10_000}, {"a": 25}, claimed=[]))
        world.show(1, new)
        world.run()
        assert world.cluster("a").load == 120
    world.now += 30
    world.show(1, page({"a": 20_000}, {"a": 905}))
    assert world.run() and world.cluster("a").load == 220


@pytest.mark.parametrize("restart", [False, True])
def test_an_unscrapable_pod_is_never_zero_load(restart):
    world = fleet()
    world.objects["c"], world.objects["d"] = 15_000, 5000
    world.scrape(WARM)
    world.unscrapable = {1}
    if restart:
        world.restart_operator()
    for _ in range(40):
        world.scrape()
        assert loads(world) == [120, 120, 170, 70]
    assert not world.moves() and "controller-1" in world.problems("ScrapeFailing")[0]


def test_a_pod_that_was_never_scraped_is_estimated_from_the_others():
    world = fleet()
    world.set_apps("c", 6)
    world.set_apps("d", 2)
    world.unscrapable = {1}
    world.scrape(WARM)
    assert loads(world) == [120, 120, 180, 60] and not world.moves()
    assert "150 cachedObjects (estimated)" in explanation(world.cluster("c"))
    assert world.cluster("c").signals.cached_objects is None


@pytest.mark.parametrize("text", ["", page({"a": 0, "b": 0})])
def test_an_empty_page_or_cache_keeps_the_last_good_value(text):
    world = fleet(smoothingSeconds=0)
    world.scrape(5)
    for _ in range(5):
        world.now += 30
        world.show(0, text)
        assert world.run() and loads(world) == [120] * 4


def test_one_reading_after_a_long_gap_does_not_replace_the_average():
    world = fleet()
    world.scrape(40)
    world.unscrapable = {0}
    world.scrape()
    world.now += 7200
    world.unscrapable, world.objects["a"] = set(), 20_000
    world.scrape(2)
    assert world.cluster("a").load == 120


def test_scraped_signals_are_forgotten_when_scraping_stops():
    world = fleet()
    world.scrape(WARM)
    world.set_policy(load={"cachedObjects": 0, "reconcileSeconds": 0})
    world.scrapes = {}
    assert world.run() and world.cluster("a").signals == Signals(4)


def test_emptied_resource_lists_keep_the_last_good_value():
    world = World(1, load={"applications": 0, "resources": 1})
    world.add("a")
    world.set_apps("a", 2, resources=50)
    world.run()
    world.edit_apps("a", resources=0)
    assert world.run(5) and world.cluster("a").load == 100


@pytest.mark.parametrize(
    ("on_one", "reason", "claimed_by"), [("acd", "TwoOwners", (0, 1)), ("d", "Unclaimed", ())]
)
def test_two_owners_or_none_are_reported_once_it_lasts(on_one, reason, claimed_by):
    world = fleet()
    for scrapes in range(4):
        world.show(0, page({}, claimed="ab"))
        world.show(1, page({}, claimed=on_one))
        world.run(29)
        assert bool(world.problems(reason)) == (scrapes == 3)
        world.now += 1
    assert world.cluster("a" if claimed_by else "c").claimed_by == claimed_by
    world.scrape()
    assert not world.problems(reason)


def test_an_unscrapable_pod_does_not_make_its_clusters_unclaimed():
    world = fleet()
    world.unscrapable = {1}
    world.scrape(10)
    assert not world.problems("Unclaimed")


def test_a_scrape_confirms_a_handover_once_only_the_new_pod_works_on_it():
    world = fleet()
    world.annotate("a", {"pin": 1})
    world.run()
    working = page({"a": 9})
    unreachable = working.replace('invalid"} 1\n', 'invalid"} 0\n')
    for old, new, confirmed in [
        ("", page({}, claimed="a"), False),
        ("", unreachable, False),
        (working, working, False),
        ("", working, True),
    ]:
        world.now += 30
        world.show(0, old)
        world.show(1, new)
        assert world.run() and world.cluster("a").handover.confirmed == confirmed


def test_the_spread_of_each_signal():
    rows = [(0, Signals(30, 9, 100)), (1, Signals(10, 3)), (7, Signals(99))]
    by_name = {each.signal: each for each in spread(rows, [0, 1])}
    assert by_name["applications"].by_shard == {0: 30, 1: 10}
    assert [each.peak_percent for each in by_name.values()] == [150, 100, 150, None, None]
    # Shard 1 was not measured, which is not the same as carrying nothing.
    assert by_name["cachedObjects"].by_shard == {0: 100}
    assert spread_table(by_name.values()).splitlines()[-1].split()[1:] == ["0", "no", "data"]


def test_an_empty_shard_counts_in_the_spread_and_an_unused_cluster_is_no_data():
    by_name = {s.signal: s for s in spread([(0, Signals(4)), (0, Signals(0, 0, 0, 0))], [0, 1])}
    assert by_name["applications"].peak_percent == 200 and by_name["cachedObjects"].total is None
