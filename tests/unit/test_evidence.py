"""Only what is newer than the last change counts, and trouble shows at once."""

import msgspec
import pytest

from ballast.discovery.applications import decode_application
from ballast.model.snapshot import Refusal
from ballast.model.stored import REPORT
from ballast.views.report import explanation
from tests.support.objects import app
from tests.support.world import START, UNPACED, World, even, server_of

DISOWNED = {"comparison_failed": True, "disowned": True}
DAY = 24 * 3600


def draining(**moves):
    world = World(2, moves=moves, shardSettings=[{"shard": 1, "drain": True}])
    world.add("a", apps=3, shard=1, ours=True)
    return world


def test_the_old_owners_work_before_the_write_lands_confirms_nothing():
    world = draining()
    world.write_delay, world.meanwhile = 5, lambda: world.reconcile("a")
    world.run(30, reconciling=False)
    assert world.cluster("a").unconfirmed and not world.report.shards[1].safe_to_remove
    world.reconcile("a")
    assert world.run().shards[1].safe_to_remove


def test_the_old_owners_work_that_is_seen_late_confirms_nothing():
    world = draining()
    world.write_delay = 5
    world.run(10, reconciling=False)
    world.edit_apps("a", 1, reconciled_at=START + 4)
    assert world.run() and world.cluster("a").unconfirmed


@pytest.mark.parametrize(
    ("kind", "message", "own_error", "disowned"),
    [
        ("InvalidSpecError", "no such project", True, False),
        ("ComparisonError", "repository not found", True, False),
        ("ComparisonError", "x: controller is configured to ignore cluster https://a", False, True),
        ("SharedResourceWarning", "shared", False, False),
    ],
)
def test_an_error_of_its_own_is_told_from_one_that_a_former_owner_left(
    kind, message, own_error, disowned
):
    document = app("a", name="a")
    document["status"]["conditions"] = [{"type": kind, "message": message}]
    _, decoded = decode_application(msgspec.json.encode(document))
    assert (decoded.traits.own_error, decoded.traits.disowned) == (own_error, disowned)


@pytest.mark.parametrize("confirmed_first", [True, False])
def test_an_error_from_the_old_owner_is_nudged_away_a_bounded_number_of_times(confirmed_first):
    world = draining(nudge=True)
    world.run(5, reconciling=False)
    if confirmed_first:
        world.reconcile("a")
        world.run()
    world.nudges.clear()
    world.edit_apps("a", 1, **DISOWNED)
    world.run(3600, reconciling=False)
    assert world.nudges == [world.nudges[0]] * 6
    assert world.nudges[0] in world.problems("StaleError")[0]


def test_nudging_stops_once_the_error_is_gone():
    world = draining(nudge=True)
    world.run(5, reconciling=False)
    world.nudges.clear()
    world.edit_apps("a", 1, **DISOWNED)
    world.run(5, reconciling=False)
    world.edit_apps("a", 1, comparison_failed=False, disowned=False, reconciled_at=world.now)
    world.run(300)
    assert len(world.nudges) == 1 and not world.report.problems


def test_the_nudge_passes_over_applications_with_errors_of_their_own():
    world = draining(nudge=True)
    world.edit_apps("a", 2, own_error=True)
    world.run(5, reconciling=False)
    assert [world.inventory.apps.get(key).traits.own_error for key in world.nudges] == [False]


def test_a_cluster_of_only_such_applications_proves_nothing_either_way():
    world = draining(nudge=True)
    world.edit_apps("a", own_error=True)
    world.run(7200, reconciling=False)
    assert world.report.shards[1].drained and not world.nudges and not world.report.problems
    assert world.cluster("a").stalled is None
    assert "cannot be told" in explanation(world.cluster("a"))


def test_errors_that_start_with_the_move_leave_it_unconfirmed():
    world = draining()
    world.run(5, reconciling=False)
    world.edit_apps("a", own_error=True, comparison_failed=True, reconciled_at=world.now)
    world.run(600, reconciling=False)
    assert world.problems("HandoverOverdue")


def test_a_move_during_a_sync_is_a_warning_and_shows_in_status():
    world = draining(syncWaitSeconds=30)
    world.edit_apps("a", 1, busy=True)
    world.run(100)
    assert [each.warning for each in world.notices if each.reason == "Moved"] == [True]
    assert world.report.condition("Degraded").reason == "MovedDuringSync"
    assert not world.run(600).holds("Degraded")


@pytest.mark.parametrize(
    ("crash", "reason"), [("Error", "ShardCrashed"), ("OOMKilled", "NodeMemory")]
)
def test_a_crash_loop_is_degraded_at_once_and_ahead_of_lesser_problems(crash, reason):
    world = even(3)
    world.set_apps("lost", 1, server="https://nowhere.invalid")
    world.set_pod(1, ready=False, crash=crash)
    degraded = world.run().condition("Degraded")
    assert degraded.reason == reason and "Shard 1" in degraded.message


def test_an_unready_pod_is_degraded_at_once_unless_it_is_being_rolled_out():
    world = even(3)
    world.set_pod(1, ready=False)
    assert world.run().condition("Degraded").reason == "ShardUnready"
    world.edit_workload(3, 3)
    assert not world.run().holds("Degraded")


def test_the_peak_counts_a_critical_shard_that_still_has_load():
    world = World(3, moves={"maxPerInterval": 0})
    world.add_all({"a": 10, "b": 10, "c": 20}, {"a": 0, "b": 1, "c": 2})
    world.set_pod(2, ready=False)
    assert world.run(400).peak == 1
    world.set_apps("c", 60)
    assert world.run().peak == 1.5


def test_balance_names_the_crashed_shard_that_it_waits_for():
    world = World(2, moves=UNPACED, weights={"warning": 0})
    world.add_all(dict.fromkeys("abcd", 5), 0)
    world.set_pod(1, crash="Error")
    balanced = world.run(10).condition("Balanced")
    assert balanced.reason == "WaitingForShard" and "lately crashed" in balanced.message


def test_a_stall_blames_the_dead_shard_and_not_the_new_owner():
    world = even(3, health={"graceSeconds": 900, "dwellSeconds": 900})
    world.set_pod(0, ready=False)
    world.run(800, reconciling=False)
    assert "Its shard, 0, is down" in " ".join(world.cluster("c0").problems)
    world.run(110, reconciling=False)
    assert "began on shard 0" in " ".join(world.cluster("c0").problems)


@pytest.mark.parametrize("ahead", [30 * DAY, START * 999])
def test_times_from_a_clock_that_was_ahead_do_no_lasting_harm(ahead):
    world = even(3, moves={"maxPerInterval": 2})
    world.set_policy(shardSettings=[{"shard": 2, "drain": True}])
    world.step()
    if ahead > START:
        world.save(msgspec.structs.replace(world.state, moves=(ahead,) * 2, count_since=ahead))
    else:
        world.now += ahead
        world.set_pod(0, ready=False)
        world.run(reconciling=False)
        world.set_pod(0)
        world.now = START + 1
    world.set_policy(shardSettings=[])
    world.set_pod(1, ready=False)
    world.run(1500)
    assert world.loads() == {0: 15, 2: 15}
    assert not any(each.unconfirmed for each in world.report.clusters)


def test_the_report_of_a_later_operator_with_a_new_problem_can_be_read():
    world = even(2)
    world.set_pod(1, ready=False)
    text = msgspec.json.encode(world.run()).replace(b"ShardUnready", b"SomethingNew")
    assert msgspec.json.decode(text, type=REPORT.kind).problems[0].reason == "SomethingNew"


@pytest.mark.parametrize(("ahead", "shard"), [(60, 1), (30 * DAY, 0)])
def test_a_refusal_from_a_clock_that_was_ahead_is_retried_at_once(ahead, shard):
    world = draining()
    world.refusals[server_of("a")] = Refusal("denied", START + ahead)
    world.run()
    assert world.shards() == {"a": shard}


def test_an_application_that_is_dated_far_ahead_hides_no_confirmation():
    world = draining()
    world.edit_apps("a", 1, reconciled_at=START + 30 * DAY)
    world.run(5, reconciling=False)
    assert world.cluster("a").unconfirmed
    world.reconcile()
    assert world.run().shards[1].safe_to_remove


def test_a_drain_that_blocks_a_failover_is_named():
    world = World(2, shardSettings=[{"shard": 0, "drain": True}])
    world.add("a", apps=1, shard=1, ours=True)
    world.set_pod(1, ready=False)
    world.run(400)
    assert "undo the drain of shard 0" in world.problems("ShardDown")[0]
    assert world.report.condition("Balanced").reason == "WaitingForShard"
    assert "shard 1 is critical" in explanation(world.cluster("a"))
