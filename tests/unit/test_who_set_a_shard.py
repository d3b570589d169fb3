"""Ballast's values, hand-set pins, invalid values and other writers."""

import pytest

from ballast.model.names import LOCAL_SERVER
from ballast.model.stored import STATE
from tests.support.claims import where_argo_cd_runs
from tests.support.world import UNPACED, World, server_of


def settled(**spec):
    world = World(3, **spec)
    world.add_all({f"c{n}": 4 for n in range(30)}, {f"c{n}": n % 3 for n in range(30)})
    world.run()
    return world


def test_an_install_pins_each_cluster_where_it_runs():
    world = World(3, maxLoadPercent=200)
    world.add_all({f"c{n}": 2 for n in range(30)}, ours=False)
    world.run(600)
    assert world.shards() == {name: where_argo_cd_runs(world, name) for name in world.shards()}
    assert not world.moves() and len(world.writes) == 30


def test_clusters_that_came_during_observe_are_pinned_where_they_run_too():
    world = World(3, mode="Observe", maxLoadPercent=200)
    world.run()
    world.add_all({f"c{n}": 2 for n in range(30)}, ours=False)
    world.run()
    world.set_policy(mode="Apply")
    world.run(600)
    assert world.shards() == {name: where_argo_cd_runs(world, name) for name in world.shards()}


def test_adding_a_cluster_writes_one_secret():
    world = settled()
    world.add("new", apps=3)
    world.run(600)
    assert [server for _, server, _ in world.writes] == [server_of("new")]
    assert len(world.said("Placed")) == 1 and not world.moves()


@pytest.mark.parametrize("value", ["25", "3", "-1", "abc", "1\n", ""])
@pytest.mark.parametrize("when", ["at the first start", "on arrival", "over our value"])
def test_an_invalid_value_is_replaced_ahead_of_the_budget_and_quoted(value, when):
    world = World(3, moves={"maxPerInterval": 0})
    if when == "over our value":
        world.add("a", apps=1, shard=2, ours=True)
    if when != "at the first start":
        world.run()
    world.add("a", apps=1, shard=value)
    world.run()
    assert world.shards()["a"] in range(3)
    assert [n for n in world.notices if f"data.shard was {value!r}" in n.message]


def test_hand_set_values_are_kept_until_they_are_adopted():
    world = World(3, moves=UNPACED)
    world.add_all({f"c{n}": 5 for n in range(6)}, shard=0, ours=False)
    world.run(600)
    (advice,) = world.problems("HandSetPins")
    assert not world.writes and "6 hand-set pins" in advice and "adoptExisting" in advice
    assert world.report.condition("Balanced").reason == "ImmovableLoad"
    world.set_policy(adoptExisting=True)
    world.run()
    assert world.loads() == {0: 10, 1: 10, 2: 10} and len(world.writes) == 4


def test_editing_our_value_makes_a_pin_and_editing_it_back_still_is_one():
    world = settled()
    for value in (1, 0):
        world.set_shard("c0", value)
        world.run()
        assert world.cluster("c0").hold == "HandSet" and world.shards()["c0"] == value


def test_a_crash_after_the_secret_write_does_not_make_a_pin_even_without_managed_fields():
    world = settled()
    world.add("new", apps=1)
    world.step(crash_after=1)
    world.edit("new", shard_managers=("velero",))
    world.run()
    assert world.cluster("new").hold is None and len(world.writes) == 1


def test_losing_the_state_does_not_make_pins():
    world = settled()
    world.inventory.configmaps.put(STATE.configmap, None)
    world.run()
    assert not any(cluster.hold for cluster in world.report.clusters) and not world.writes


def test_a_recreated_secret_gets_the_same_shard():
    world = settled()
    world.remove("c1")
    world.run(3600)
    world.add("c1", apps=4)
    world.run()
    assert world.shards()["c1"] == 1 and not world.moves()


def test_secrets_of_one_server_are_one_cluster_with_one_shard():
    world = settled()
    world.add("twin", server=server_of("c2"))
    world.run()
    assert world.shards()["twin"] == 2 and world.cluster("c2").secrets == ("c2", "twin")


def test_a_move_that_crashed_between_two_secrets_is_finished_and_counted_once():
    world = World(2, moves={"maxPerInterval": 1}, shardSettings=[{"shard": 0, "drain": True}])
    world.add("a", apps=1, shard=0, ours=True)
    world.add("twin", shard=0, ours=True, server=server_of("a"))
    world.step(crash_after=1)
    assert world.shards() == {"a": 1, "twin": 0}
    world.now += 1
    world.run()
    assert world.shards() == {"a": 1, "twin": 1} and len(world.moves()) == 1


def test_a_pin_is_copied_to_the_other_secret_and_stays_a_pin():
    world = World(3)
    world.add("a", apps=1, shard=1)
    world.add("twin", server=server_of("a"))
    for value in (1, 2):
        world.set_shard("a", value)
        world.run()
        assert world.shards() == {"a": value, "twin": value}
        assert world.cluster("a").hold == "HandSet"


def test_conflicting_pins_are_reported_and_left_alone():
    world = World(3)
    world.add("a", apps=1, shard=1)
    world.add("twin", shard=2, server=server_of("a"))
    world.run(600)
    (problem,) = world.problems("ConflictingPins")
    assert "a has 1, twin has 2" in problem and not world.writes


def test_a_value_that_is_removed_once_is_restored_and_that_is_no_move():
    world = settled()
    world.set_shard("c1", None)
    world.run()
    assert world.shards()["c1"] == 1 and not world.moves() and len(world.said("Restored")) == 1


@pytest.mark.parametrize(
    ("manager", "remedy"),
    [
        ("externalsecrets.external-secrets.io/prod", "creationPolicy"),
        ("controller (for a SealedSecret)", "sealedsecrets.bitnami.com/patch"),
        ("Terraform", "ignore_changes"),
        ("argocd-controller", "Git"),
        ("home-made", "ballast.dev/enabled=false"),
    ],
)
def test_a_writer_that_always_removes_it_gets_three_restores_and_is_named(manager, remedy):
    world = settled(moves={"maxPerInterval": 0})
    world.set_shard("c1", None, manager)
    world.run(600, each=lambda: world.set_shard("c1", None, manager))
    (problem,) = world.problems("Contested")
    assert len(world.writes) == 3 and manager in problem and remedy in problem
    assert world.cluster("c1").applied == where_argo_cd_runs(world, "c1")
    world.run(24 * 3600, reconciling=False)
    assert len(world.writes) == 3
    world.edit("c1", retry="1")
    world.run()
    assert world.shards()["c1"] == 1 and not world.problems("Contested")


def test_with_adopt_existing_a_reverted_move_is_restored_three_times():
    world = World(2, adoptExisting=True, shardSettings=[{"shard": 0, "drain": True}])
    world.add("a", apps=1, shard=0)
    world.run(600, each=lambda: world.set_shard("a", 0, "crossplane-argocd-provider"))
    assert len(world.moves()) == 1 and len(world.writes) == 4
    assert world.cluster("a").hold == "Contested"


def test_an_immutable_secret_is_immovable_load():
    world = World(2, moves=UNPACED)
    world.add("fixed", apps=6, shard=0, ours=True, immutable=True)
    world.add_all({"a": 3, "b": 3}, shard=0)
    world.run()
    assert world.shards() == {"fixed": 0, "a": 1, "b": 1}
    assert world.cluster("fixed").hold == "Immutable"


@pytest.mark.parametrize(("algorithm", "shard"), [("legacy", 0), ("consistent-hashing", 1)])
def test_the_local_cluster_without_a_secret_weighs_where_argo_cd_puts_it(algorithm, shard):
    world = World(3, moves=UNPACED)
    world.configure("argocd-cmd-params-cm", {"controller.sharding.algorithm": algorithm})
    world.add_all({f"c{n}": 10 for n in range(6)}, shard=shard)
    assert len(world.run().clusters) == 6
    world.set_apps("in-cluster", 500, server=LOCAL_SERVER)
    world.run(600)
    local = world.cluster("in-cluster")
    assert (local.applied, local.load, local.hold) == (shard, 500, "NoSecret")
    assert shard not in world.shards().values()
    assert "create a cluster Secret" in world.problems("LocalCluster")[0]


def test_a_giant_ends_alone_and_the_report_says_that_more_shards_cannot_help():
    world = World(4, moves=UNPACED)
    world.add_all({"giant": 500} | {f"c{n}": 5 for n in range(30)}, shard=0)
    balanced = world.run(600).condition("Balanced")
    assert sorted(world.loads().values()) == [50, 50, 50, 500]
    assert "more shards cannot help" in balanced.message and "ballast split" in balanced.message


def test_a_half_written_move_of_an_adopted_cluster_is_finished_not_undone():
    world = World(2, adoptExisting=True, shardSettings=[{"shard": 0, "drain": True}])
    world.add("a", apps=1, shard=0)
    world.add("twin", shard=0, server=server_of("a"))
    world.step(crash_after=1)
    world.now += 1
    world.run()
    assert [value for _, _, value in world.writes] == [1, 1]


def test_an_opt_out_waits_while_the_pods_disagree_about_the_count():
    world = settled()
    world.edit_workload(4, 4)
    world.roll_one()
    world.annotate("c1", {"enabled": "false"})
    world.run(1000)
    assert world.shards()["c1"] is not None and world.problems("ReleaseWithheld")
    world.scale(4)
    world.run(600)
    assert world.shards()["c1"] is None


def test_an_opt_out_does_not_land_on_a_drained_shard():
    world = settled(moves=UNPACED)
    world.set_policy(shardSettings=[{"shard": where_argo_cd_runs(world, "c1"), "drain": True}])
    world.run(120)
    world.annotate("c1", {"enabled": "false"})
    world.run(120)
    (problem,) = world.problems("ReleaseWithheld")
    assert world.shards()["c1"] is not None and "Secret c1" in problem and "is drained" in problem
    world.set_policy(shardSettings=[])
    world.run(120)
    assert world.shards()["c1"] is None


def test_a_recreated_secret_does_not_go_back_to_a_dead_shard():
    world = World(2)
    world.add_all({"a": 1, "b": 1}, {"a": 0, "b": 1})
    world.run()
    world.remove("b")
    world.set_pod(1, ready=False)
    world.run(900)
    world.add("b", apps=1)
    world.run()
    assert world.shards()["b"] == 0 and len(world.writes) == 1


def test_many_new_secrets_for_one_server_are_no_fight():
    world = settled()
    for n in range(5):
        world.add(f"project{n}", server=server_of("c1"))
        world.run(10)
        assert world.shards()[f"project{n}"] == 1


def test_making_the_secret_anew_ends_a_back_off():
    world = settled()
    world.run(5, each=lambda: world.set_shard("c1", None, "external-secrets"))
    assert world.problems("Contested")
    world.add("c1")
    world.run()
    assert world.shards()["c1"] == 1 and not world.problems("Contested")
