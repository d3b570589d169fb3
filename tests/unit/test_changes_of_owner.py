"""Whenever Ballast gives a cluster another pod, it sees the change through."""

import json

import pytest

from ballast.decide.argocd import Owners
from ballast.discovery.applications import decode_application
from ballast.model.objects import Ref
from tests.support.sharing import SharingWorld
from tests.support.world import START, UNPACED, World, even, server_of

DISOWNED = {"comparison_failed": True, "disowned": True}


def by_default(world, name):
    """The shard that Argo CD gives the cluster while its Secret names none."""
    snapshot, count = world.snapshot(), world.workload.replicas
    (cluster,) = (each for each in snapshot.clusters if each.name == name)
    return Owners(snapshot, count, count).by_default(cluster).shard


def apps_of(world, name):
    return sorted(key for key in world.inventory.apps if key.startswith(f"argocd/{name}/"))


def arrive_on_a_full_shard(world, **status):
    world.add("new", apps=8, created_at=world.now)
    world.edit_apps("new", **status)
    world.add("heavy", apps=30, shard=by_default(world, "new"), ours=True)
    world.run()


def test_a_new_cluster_that_a_pod_has_started_on_stays_there():
    for started in ({"reconciled_at": 0}, {"busy": True}, {"reconciled_at": START + 3602}):
        world = even(3)
        world.run(3600)
        arrive_on_a_full_shard(world, **started)
        written = [shard for _, server, shard in world.writes if server == server_of("new")]
        assert written == [by_default(world, "new")] and not world.moves()


def first_placement(world):
    arrive_on_a_full_shard(world)
    return "new"


def move(world):
    world.annotate("c0", {"pin": 1})
    return "c0"


def repair(world):
    world.set_shard("c1", -1)
    return "c1"


def restore(world):
    name = next(n for n, shard in world.shards().items() if shard != by_default(world, n))
    world.set_shard(name, None)
    return name


def failover(world):
    world.set_policy(health={"graceSeconds": 0})
    world.set_pod(2, ready=False)
    return "c2"


def lowered_count(world):
    world.scale(2)
    return "c2"


@pytest.mark.parametrize(
    "change", [first_placement, move, repair, restore, failover, lowered_count]
)
def test_with_an_empty_policy_every_application_is_nudged_within_seconds(change):
    world = even(3)
    name = change(world)
    world.run(5, reconciling=False)
    assert [key for key in world.nudges if key in apps_of(world, name)] == apps_of(world, name)
    assert world.cluster(name).unconfirmed
    world.reconcile()
    world.run()
    assert not world.cluster(name).unconfirmed


def drained():
    world = World(2, moves=UNPACED, shardSettings=[{"shard": 0, "drain": True}])
    world.add("a", apps=20, shard=0, ours=True)
    world.run()
    return world


def test_one_early_reconciliation_does_not_spare_the_others_their_nudge():
    world = drained()
    world.now += 1
    world.reconcile("a")
    world.run(5, reconciling=False)
    assert len(world.nudges) == 19 and not world.cluster("a").unconfirmed


def test_nothing_is_called_done_while_an_application_has_the_old_pods_error():
    world = drained()
    world.run(3, reconciling=False)
    world.edit_apps("a", 12, **DISOWNED)
    world.edit_apps("a", reconciled_at=world.now)
    world.nudges.clear()
    world.run(5, reconciling=False)
    assert len(world.nudges) == 12 and not world.report.shards[0].drained
    assert world.report.condition("Balanced").reason == "MovesUnconfirmed"
    world.edit_apps("a", comparison_failed=False, disowned=False)
    assert world.run().holds("Balanced") and world.report.shards[0].drained


def test_nudges_that_a_change_of_leader_lost_are_made_up_for():
    world = drained()
    world.run(3, reconciling=False)
    world.edit_apps("a", refreshing=False)
    world.reconcile("a")
    world.nudges.clear()
    world.run(15, reconciling=False)
    assert len(world.nudges) == 19 and not world.cluster("a").unconfirmed


def test_a_value_that_is_put_back_is_nudged_and_keeps_the_record_of_its_move():
    world = even(3)
    to = 2 if by_default(world, "c0") == 1 else 1
    world.annotate("c0", {"pin": to})
    world.run(700)
    before = world.cluster("c0").handover
    world.nudges.clear()
    world.set_shard("c0", None)
    world.run(5, reconciling=False)
    after = world.cluster("c0").handover
    assert (after.at, after.source, after.reason) == (before.at, 0, "Pin")
    assert len(world.nudges) == 5 and not world.report.problems


def test_an_application_that_came_just_as_its_cluster_was_placed_is_rid_of_its_error():
    world = even(3)
    arrive_on_a_full_shard(world, own_error=True)
    world.edit_apps("new", 1, own_error=False, **DISOWNED)
    world.run(3, reconciling=False)
    assert len(set(world.nudges) & set(apps_of(world, "new"))) == 1


def test_a_first_placement_starts_no_cooldown():
    world = even(3)
    arrive_on_a_full_shard(world)
    elsewhere = (world.shards()["new"] + 1) % 3
    world.annotate("new", {"allowed-shards": elsewhere})
    world.run(120)
    assert world.shards()["new"] == elsewhere


def test_a_pod_that_runs_a_cluster_against_its_secret_is_reported():
    world = even(2)
    for _ in range(4):
        world.scrape({0: ["c0", "c1", "c2"], 1: ["c3"]})
        world.run(30)
    (problem,) = world.problems("WrongOwner")
    assert "pod 0 runs c1, though its Secret names shard 1" in problem
    world.scrape({0: ["c0", "c2"], 1: ["c1", "c3"]})
    assert not world.run().holds("Degraded")


def test_metrics_from_before_a_move_show_no_wrong_owner():
    world = even(2)
    world.scrape({0: ["c0", "c2"], 1: ["c1", "c3"]})
    world.annotate("c0", {"pin": 1})
    world.run(200)
    assert world.shards()["c0"] == 1 and not world.problems("WrongOwner")


def test_a_secret_that_external_secrets_owns_is_not_written_until_that_changes():
    world = World(3, moves=UNPACED)
    for number in range(6):
        world.add(f"c{number}", 5 + number, made_from=Ref("ExternalSecret", f"c{number}"))
    assert world.run(7200).holds("Degraded") and not world.writes
    assert world.problems("WillBeUndone") and world.cluster("c0").hold == "WillBeUndone"
    world.edit("c0", made_from=None)
    world.run()
    assert {server for _, server, _ in world.writes} == {server_of("c0")}


def test_a_members_applications_are_refreshed_once_after_its_sidecar_restarts():
    world = SharingWorld().share()
    world.answer_refreshes()
    world.run()
    world.nudges.clear()
    world.set_pod(1, ready=False, sidecar_restarted_at=world.now)
    world.run(3)
    assert not world.nudges
    world.set_pod(1)
    world.run(120)
    assert sorted(world.nudges) == sorted(
        k for k, app in world.apps().items() if app.traits.owner == "1"
    )
    assert len(world.nudges) == 30


def test_a_planned_rollout_posts_no_warning_and_a_pod_that_fails_by_itself_does():
    world = even(3)
    world.edit_workload(3, 3)
    while world.roll_one():
        world.run(5)
    assert world.said("ShardWarning") and not any(each.warning for each in world.notices)
    world.run(60)
    world.set_pod(1, ready=False)
    world.run()
    assert world.notices[-1].warning


def test_an_application_of_a_removed_cluster_is_only_advice():
    world = even(2)
    world.inventory.secrets.put("c0", None)
    assert not world.run().holds("Degraded") and world.problems("InvalidDestination")


def test_shards_within_their_bounds_all_take_a_burst_of_new_clusters():
    world = World(5)
    world.configure("ballast-admission", {})
    for shard, apps in enumerate([22, 22, 22, 22, 12]):
        world.add_all({f"c{shard}-{n}": apps // 2 for n in range(2)}, shard)
    assert [offer.has_room for offer in world.run().admission.shards] == [True] * 5


@pytest.mark.parametrize(
    "message",
    [
        'rpc error: code = NotFound desc = cluster "x" not found',
        'error getting cluster by name "x": there are no clusters with this name: x',
        "error getting cluster: controller is configured to ignore cluster x",
    ],
)
def test_an_error_from_a_pod_that_did_not_have_the_cluster_is_not_the_applications_own(message):
    status = {"conditions": [{"type": "InvalidSpecError", "message": message}]}
    _, app = decode_application(json.dumps({"metadata": {}, "status": status}).encode())
    assert app.traits.disowned and not app.traits.own_error


@pytest.mark.parametrize("missed", [DISOWNED, {"reconciled_at": 0}], ids=["error", "ignored"])
@pytest.mark.parametrize(("enabled", "nudges"), [("true", 1), ("false", 0)])
def test_an_application_that_its_pod_saw_before_the_secret_is_nudged(missed, enabled, nudges):
    world = even(2)
    world.add("new", apps=3, settings={"enabled": enabled}, created_at=START - 5)
    world.edit_apps("new", 1, **missed)
    world.run(3, reconciling=False)
    assert len(world.nudges) == nudges and not world.moves() and not world.said("Placed")
