"""A write that may change a cluster's real owner is a move, unless the pods rule that out."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from ballast.model.names import LOCAL_SERVER
from ballast.model.objects import Route
from ballast.model.report import Wait
from ballast.whatif.release import plan_release
from tests.support.claims import where_argo_cd_runs
from tests.support.resizing import AutoWorld
from tests.support.world import START, UNPACED, World

CASES = Path(__file__).parents[1] / "data" / "cases"
NAMES = [f"c{number}" for number in range(6)]
CLAIMS = {0: NAMES[:2], 1: NAMES[2:4], 2: NAMES[4:]}
AS_CLAIMED = {name: shard for shard, names in CLAIMS.items() for name in names}


def hide_the_algorithm(world, how="edited"):
    algorithm, edited_at = ("round-robin", START + 1) if how == "edited" else (how, 0)
    world.configure("argocd-cmd-params-cm", {"controller.sharding.algorithm": algorithm}, edited_at)


def fleet(how="edited", **moves):
    world = World(3, moves=moves, maxLoadPercent=1000)
    world.add_all(dict.fromkeys(NAMES, 2))
    hide_the_algorithm(world, how)
    world.now += 60
    return world


@pytest.mark.parametrize("how", ["edited", "consistent-hashing"])
def test_with_no_budget_an_unknown_owner_is_not_written(how):
    world = fleet(how, maxPerInterval=0)
    world.run(600)
    assert not world.writes and world.problems("OwnerUnknown") and world.decision.asks_pods
    assert all(
        each.guessed and each.waiting.reason is Wait.BUDGET for each in world.report.clusters
    )


def test_writing_an_unknown_owner_is_paced_announced_and_confirmed():
    world = fleet(maxPerInterval=2)
    world.edit_apps("c0", 1, busy=True)
    world.run(59, reconciling=False)
    assert len(world.writes) == 2 and world.cluster("c0").waiting.reason is Wait.SYNCING
    assert all("from an unknown shard" in message for message in world.said("Moved"))
    assert len(world.said("Moved")) == sum(each.unconfirmed for each in world.report.clusters) == 2
    world.run(900)
    assert len(world.moves()) == 6 and not any(each.unconfirmed for each in world.report.clusters)
    assert not world.problems("OwnerUnknown") and not world.decision.asks_pods


@pytest.mark.parametrize("how", ["edited", "consistent-hashing", "legacy"])
def test_what_the_pods_claim_is_recorded_and_is_no_move(how):
    world = fleet(how, maxPerInterval=0)
    assert {name: where_argo_cd_runs(world, name) for name in NAMES} != AS_CLAIMED
    world.scrape(CLAIMS)
    world.run(5)
    assert world.shards() == AS_CLAIMED and not world.moves()


def test_nothing_is_recorded_while_the_pods_are_being_asked():
    world = fleet("legacy")
    world.claims_pending = True
    world.run(5)
    assert not world.writes and world.cluster("c0").waiting.reason is Wait.NO_DATA


def test_a_cluster_that_no_pod_claims_is_repaired_and_one_that_two_claim_is_moved():
    world = fleet("consistent-hashing", maxPerInterval=0)
    world.scrape({0: ["c1", "c2"], 1: ["c2", "c3"], 2: ["c4", "c5"]})
    world.run(5)
    assert [move.reason for move in world.moves()] == ["NoOwner"]
    assert world.shards()["c0"] is not None and world.shards()["c2"] is None


def test_a_pod_that_does_not_claim_it_overrules_the_algorithm():
    world = fleet("legacy", maxPerInterval=0)
    world.scrape({where_argo_cd_runs(world, "c0"): []})
    world.run(5)
    assert world.cluster("c0").guessed and world.shards()["c0"] is None


def test_two_secrets_of_one_server_leave_its_owner_unknown():
    world = fleet("legacy", maxPerInterval=0)
    world.add("copy", server=world.inventory.secrets["c0"].server)
    world.run(5)
    assert [name for name, shard in world.shards().items() if shard is None] == ["c0", "copy"]


def test_a_cluster_that_came_while_ballast_was_down_stays_where_it_runs():
    world = World(3, moves={"maxPerInterval": 0})
    world.run()
    for name in NAMES:
        world.add(name, apps=2, created_at=world.now)
    world.now += 3600
    world.run(5)
    assert world.shards() == {name: where_argo_cd_runs(world, name) for name in NAMES}


def test_no_shard_is_safe_to_remove_while_a_cluster_may_be_on_it():
    world = World(3, shardSettings=[{"shard": 2, "drain": True}])
    world.set_apps("local", 3, server=LOCAL_SERVER)
    assert world.run().shards[2].safe_to_remove
    hide_the_algorithm(world)
    assert not world.run().shards[2].drained


def test_a_resize_does_not_go_by_a_guess():
    world = AutoWorld(2, apps=4)
    world.set_apps("local", 1, server=LOCAL_SERVER)
    hide_the_algorithm(world)
    world.play()
    assert not world.scales and "in-cluster" in world.resizing.message


def test_a_release_to_an_unknown_owner_counts_as_a_move():
    world = fleet("legacy", **UNPACED)
    world.run(5)
    assert not any(each.moves for each in plan_release(world.snapshot(), world.now))
    hide_the_algorithm(world, "consistent-hashing")
    assert all(each.moves for each in plan_release(world.snapshot(), world.now))


def test_an_opt_out_that_changes_no_owner_is_no_move():
    world = fleet("legacy", maxPerInterval=0)
    world.run(5)
    world.annotate("c0", {"enabled": "false"})
    world.run(5)
    assert world.shards()["c0"] is None and not world.moves() and not world.state.moves
    assert world.said("Released") and not world.said("Moved")


def test_an_unknown_period_calls_nothing_stalled():
    world = World(2)
    world.add("a", apps=2, shard=0, ours=True)
    world.configure("argocd-cm", {"timeout.reconciliation": "10s"}, edited_at=START + 1)
    world.run(3600, reconciling=False)
    assert world.cluster("a").stalled is None


def test_the_advice_for_the_local_cluster_names_the_shard_that_keeps_it_in_place():
    world = World(3)
    world.set_apps("local", 3, server=LOCAL_SERVER)
    hide_the_algorithm(world, "consistent-hashing")
    world.run()
    assert 'shard: "1"' in world.problems("LocalCluster")[0]


@pytest.mark.parametrize(
    ("version", "repaired"), [((3, 0, 5), False), (None, False), ((3, 0, 6), True)]
)
def test_silence_about_a_cluster_that_goes_by_name_counts_only_where_it_would_show(
    version, repaired
):
    world = World(3, moves={"maxPerInterval": 0}, maxLoadPercent=1000)
    for shard in range(3):
        world.set_pod(shard, container=replace(world.pod(shard).container, version=version))
    world.add("by-url", apps=1, shard=0)
    world.add("by-name", apps=1)
    world.edit_apps("by-name", route=Route("argocd", "default", "", "by-name"))
    world.now += 60
    world.scrape({0: ["by-url"], 1: [], 2: []})
    world.run(600)
    assert [each.reason for each in world.moves()] == ["NoOwner"] * repaired
    assert bool(world.problems("Unclaimed")) is repaired


def test_no_shard_is_safe_to_remove_while_a_move_from_an_unknown_one_is_unconfirmed():
    world = World(3, moves=UNPACED, shardSettings=[{"shard": 2, "drain": True}])
    hide_the_algorithm(world)
    world.add("a", apps=1)
    world.now += 60
    world.run(reconciling=False)
    assert world.cluster("a").handover.source != 2
    assert not world.report.shards[2].safe_to_remove
    assert world.run(120).shards[2].safe_to_remove


def test_any_edit_since_the_pods_started_may_have_removed_the_algorithm():
    world = World(3, moves={"maxPerInterval": 0})
    world.configure("argocd-cmd-params-cm", {"server.insecure": "true"}, START + 1)
    world.add("a", apps=1)
    world.run(600)
    assert not world.writes and world.cluster("a").guessed


def test_an_algorithm_that_the_pods_have_disproved_is_not_trusted_again():
    world = fleet("legacy", maxPerInterval=0)
    elsewhere = {name: (where_argo_cd_runs(world, name, 3) + 1) % 3 for name in NAMES}
    world.scrape({n: [name for name in NAMES if elsewhere[name] == n] for n in range(3)})
    world.run(5)
    assert world.shards() == elsewhere
    world.scrapes = {}
    assert all(each.guessed for each in plan_release(world.snapshot(), world.now))


def test_a_release_is_marked_where_it_would_end_on_an_unready_pod():
    world = World(3)
    for name in NAMES:
        world.add(name, apps=1)
        world.set_shard(name, (where_argo_cd_runs(world, name, 3) + 1) % 3, "ballast")
    dead = where_argo_cd_runs(world, "c0", 3)
    world.set_pod(dead, ready=False)
    releases = plan_release(world.snapshot(), world.now)
    assert len(releases) == 6 and all(each.to_unready is (each.to == dead) for each in releases)


def test_a_shard_that_only_the_template_has_dropped_may_still_run_its_clusters():
    world = World(3, suspend=True)
    world.add("a", apps=1, shard=2, ours=True)
    world.edit_workload(replicas=3, variable=2)
    world.run()
    assert world.cluster("a").guessed


def test_a_comparison_does_not_count_moves_from_unknown_owners(ballast):
    assert "  unknown  " in ballast("plan", CASES / "no-uids.yaml", "--compare").out


def test_a_cluster_that_is_left_alone_and_has_an_owner_is_no_problem():
    world = World(2)
    world.add("a", apps=1, settings={"enabled": "false"})
    assert not world.run().problems


@pytest.mark.parametrize("offset", [0, 1])
def test_an_opt_out_is_withheld_only_for_the_shard_that_it_would_go_to(offset):
    world = World(3, moves=UNPACED, maxLoadPercent=1000)
    world.add("a", apps=1)
    natural = where_argo_cd_runs(world, "a", 3)
    world.set_shard("a", (natural + 2) % 3, "ballast")
    world.set_policy(shardSettings=[{"shard": (natural + offset) % 3, "drain": True}])
    world.annotate("a", {"enabled": "false"})
    world.run(5)
    assert (world.shards()["a"] is None) is bool(offset)


def test_an_opt_out_is_withheld_where_it_would_go_to_a_pod_that_does_not_exist():
    world = World(2, moves=UNPACED, maxLoadPercent=1000)
    world.edit_workload(replicas=2, variable=4)
    while world.roll_one():
        pass
    for name in NAMES:
        world.add(name, apps=1, shard=0, ours=True, settings={"enabled": "false"})
    world.run(5)
    orphans = {name for name in NAMES if where_argo_cd_runs(world, name, 4) >= 2}
    assert orphans and {name for name in NAMES if world.shards()[name] is not None} == orphans
