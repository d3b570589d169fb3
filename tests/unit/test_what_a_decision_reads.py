"""Inputs that seldom occur, and what the report makes of them."""

import pytest
from msgspec.structs import replace

from ballast.model.objects import Ref, Variable
from ballast.model.snapshot import Sample
from tests.support.scraping import INTERVAL, ScrapedWorld
from tests.support.world import CONTROLLER, World, server_of

PROBING = {"probe": {"enabled": True}}


def claims(world, rounds, *claimed):
    """Each pod claims these clusters, by name."""
    for _ in range(rounds):
        for shard, names in enumerate(claimed):
            world.show(shard, Sample(claimed=frozenset(map(server_of, names))))
        world.run(INTERVAL)


def test_a_cluster_without_applications_need_not_be_claimed():
    world = ScrapedWorld(2, health=PROBING)
    world.add_all({"a": 1, "b": 0}, shard=0)
    claims(world, 5, "a", "")
    assert not world.problems("Unclaimed")


def test_two_brief_spells_of_two_owners_do_not_add_up():
    world = ScrapedWorld(2, health=PROBING)
    world.add("a", apps=1, shard=0, ours=True)
    claims(world, 1, "a", "a")
    claims(world, 5, "a", "")
    claims(world, 1, "a", "a")
    assert not world.problems("TwoOwners")
    claims(world, 2, "a", "a")
    assert world.problems("TwoOwners")


def test_a_failing_scrape_of_load_is_a_problem_from_the_threshold_on():
    world = ScrapedWorld(2, load={"cachedObjects": 1})
    for failures in (1, 2, 3):
        world.show(0, None)
        world.run()
        assert bool(world.problems("ScrapeFailing")) is (failures == 3)


@pytest.mark.parametrize(
    ("blend", "load"), [({}, 3), ({"perCluster": 10}, 13), ({"applications": 2}, 6)]
)
def test_each_factor_of_the_load_counts_by_itself(blend, load):
    world = World(1, load=blend)
    world.add("a", apps=3)
    world.run()
    assert world.cluster("a").load == load
    assert bool(world.cluster("a").load_parts) is bool(blend)


@pytest.mark.parametrize(("removed", "kept"), [("a", 0), ("ab", None)])
def test_a_shard_is_forgotten_when_all_of_its_values_go_during_observe(removed, kept):
    world = World(1)
    for name in "ab":
        world.add(name, shard=0, ours=True, server=server_of("a"))
    world.run()
    world.set_policy(mode="Observe")
    for name in removed:
        world.set_shard(name, None)
    world.run()
    assert world.state.clusters[server_of("a")].shard == kept


def test_a_cluster_that_opts_out_as_its_shard_goes_is_left_with_an_owner():
    world = World(3)
    world.add("a", apps=1, shard=2, ours=True)
    world.run()
    world.annotate("a", {"enabled": "false"})
    world.scale(2)
    world.run(1200)
    assert world.shards() == {"a": None} and world.cluster("a").applied in (0, 1)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [({}, "InForce"), ({"mode": "Observe"}, "Observing"), ({"suspend": True}, "Suspended")],
)
def test_ready_says_whether_anything_is_written(spec, reason):
    assert World(1, **spec).run().condition("Ready").reason == reason


def test_a_shard_is_reported_with_its_own_pod_and_port():
    world = World(2)
    world.set_pod(1, container=replace(world.pod(1).container, metrics_port=9000))
    shard = world.run().shards[1]
    assert (shard.pod, shard.port) == (f"{CONTROLLER}-1", 9000)


def test_shards_whose_pods_cannot_be_told_apart_are_not_called_dead():
    world = World(3)
    env = {"ARGOCD_ENABLE_DYNAMIC_CLUSTER_DISTRIBUTION": Variable("true")}
    container = replace(world.workload.container, env=env)
    deployment = replace(world.workload, ref=Ref("Deployment", CONTROLLER), container=container)
    world.inventory.deployments.put(CONTROLLER, deployment)
    world.inventory.statefulsets.put(CONTROLLER, None)
    assert [shard.health for shard in world.run(3600).shards] == ["passing"] * 3


def test_a_replaced_pod_that_starts_and_is_marked_unready_does_not_restart_the_grace_time():
    world = World(3)
    world.delete_pod(1)
    world.run(200)
    world.start_pod(1)
    world.now += 2
    world.set_pod(1, ready=False)
    assert world.run(98).shards[1].health == "critical"


def test_an_orphan_that_may_not_be_written_is_a_problem():
    world = World(2)
    world.add("a", apps=1, shard=-1, immutable=True)
    world.run()
    assert world.problems("NoOwner") and not world.writes


def test_a_move_is_announced_with_both_of_its_shards():
    world = World(2, shardSettings=[{"shard": 1, "drain": True}])
    world.add("a", apps=1, shard=1, ours=True)
    world.run()
    (said,) = world.said("Moved")
    assert "from shard 1 to shard 0" in said


def test_a_reverted_move_is_not_restored_to_a_shard_that_has_gone():
    world = World(3, adoptExisting=True)
    world.add("a", apps=1, shard=0, settings={"pin": 2})
    world.run()
    assert world.shards() == {"a": 2}
    world.annotate("a", {})
    world.set_shard("a", 0)
    world.scale(2)
    world.run(60)
    assert world.shards() == {"a": 0} and len(world.writes) == 1


def test_one_cluster_that_needs_a_missing_signal_holds_the_rebalance():
    world = World(2, load={"cachedObjects": 1})
    world.add_all({"a": 5, "b": 5, "unused": 0}, shard=0)
    world.run(60)
    assert world.problems("NoLoadData") and not world.writes


def test_a_failing_probe_is_no_problem_of_a_load_that_is_not_scraped():
    world = ScrapedWorld(2, health=PROBING)
    for _ in range(3):
        world.show(0, None)
    assert world.run().shards[0].health == "warning" and not world.problems("ScrapeFailing")
