"""The history: what is written down, exactly once, and how it is shown."""

import random
import secrets

import pytest

from ballast.model.history import MAX_ENTRIES, Entry, History
from ballast.model.stored import HISTORY
from ballast.views.history import history_document, history_text
from ballast.views.report import overview
from tests.support.eventful import Eventful
from tests.support.gated import approve, gated
from tests.support.seeds import in_batches
from tests.support.world import START, World, even, server_of


def entries(world, kind):
    return [
        each for each in history_document(world.history.entries)["entries"] if each["kind"] == kind
    ]


def test_a_move_has_its_reason_its_plan_and_how_long_the_cluster_went_unwatched():
    world = gated({"a": 10, "b": 10}, 0, 2, approval="Manual")
    plan = approve(world)
    world.run(7, reconciling=False)
    assert "unwatchedSeconds" not in entries(world, "Moved")[0]
    world.reconcile()
    world.run()
    ((move,), (approval,)) = entries(world, "Moved"), entries(world, "Approved")
    told = {"from": 0, "to": 1, "applications": 10, "plan": plan, "unwatchedSeconds": 7}
    assert told.items() <= move.items() and move["reason"] and approval["plan"] == plan
    row = history_text(world.history.entries).splitlines()[-1].split()
    assert row[1:] == [
        "Moved",
        move["cluster"],
        "0",
        "->",
        "1",
        "10",
        "7",
        "s",
        plan,
        move["reason"],
    ]


def test_the_moves_of_one_plan_share_its_id_without_any_gate():
    world = gated(moves={"maxPerInterval": 1})
    plan = world.report.plan.id
    world.run(600)
    assert [each["plan"] for each in entries(world, "Moved")] == [plan] * 4


def test_a_cluster_that_fails_over_was_unwatched_since_its_pod_failed():
    world = even(2, each=1)
    world.set_pod(1, ready=False)
    world.run(360, reconciling=False)
    world.reconcile()
    world.set_pod(1)
    world.run()
    assert [each.kind for each in world.history.entries] == ["ShardDown", "FailedOver", "ShardBack"]
    assert entries(world, "FailedOver")[0]["unwatchedSeconds"] == 360


def test_a_plan_keeps_its_id_while_its_clusters_never_stop_syncing():
    world = World(2)
    world.add_all({"a": 10, "b": 10}, 0)
    for name in "ab":
        world.edit_apps(name, 1, busy=True)
    ids = set()
    world.run(1800, each=lambda: ids.add(world.report.plan and world.report.plan.id))
    assert len(ids - {None}) == 1
    world.now += 1
    assert world.step().state is None


def test_no_time_is_claimed_for_a_cluster_whose_shard_went_at_an_unknown_time():
    world = even(3)
    world.set_policy(suspend=True)
    world.edit_workload(2, 3)
    world.delete_pod(2)
    world.run(3600)
    world.set_policy(suspend=False)
    world.run(400)
    moves = entries(world, "Moved")
    assert moves and not any("unwatchedSeconds" in each for each in moves)


def test_a_later_handover_does_not_complete_a_placement_that_had_no_witness():
    world = even(2)
    world.add("new")
    world.run(60)
    world.set_apps("new", 3)
    world.run(3600)
    world.add("second", server=server_of("new"))
    world.run(200)
    (placed,) = entries(world, "Placed")
    assert "unwatchedSeconds" not in placed


def test_lifting_the_need_for_approval_revokes_nothing():
    world = gated(moves={"maxPerInterval": 1}, approval="Manual")
    approve(world)
    world.run(1)
    world.set_policy(rebalance={"approval": "Automatic"})
    world.run(400)
    assert [each.kind for each in world.history.entries] == ["Approved", *["Moved"] * 4]


@pytest.mark.parametrize("balances_memory", [True, False])
def test_each_kill_and_each_resize_is_written_down_once(balances_memory):
    world = even(2)
    world.set_policy(memory={"enabled": balances_memory})
    for _ in range(2):
        world.set_pod(1, crash="OOMKilled")
        world.run(2000)
    world.scale(3)
    world.run(10)
    assert [each.at - START for each in world.history.entries if each.kind == "Killed"] == [0, 2000]
    (resize,) = entries(world, "Resized")
    assert (resize["from"], resize["to"], resize["reason"]) == (2, 3, "SetByOthers")


def test_a_kill_from_while_no_operator_ran_is_written_down_however_long_ago_it_was():
    world = even(2)
    world.set_pod(1, crash="OOMKilled")
    world.now += 36_000
    world.reconcile()
    world.run(600)
    (kill,) = world.history.entries
    assert (kill.kind, kill.at, kill.source, kill.reason) == ("Killed", START, 1, "OutOfMemory")


def test_a_kill_is_not_repeated_by_a_state_that_has_forgotten_it():
    world = even(2)
    world.set_pod(1, crash="OOMKilled")
    world.run(2000)
    del world.inventory.configmaps["ballast-state"]
    world.run(60)
    assert len(entries(world, "Killed")) == 1


def test_a_release_settles_only_the_entries_whose_outcome_it_knows():
    long = "https://" + "x" * 300
    history = History()
    for server in ("moved", "moved", long, "stayed", "deleted", "restored"):
        history = history.with_entry(Entry(START, "Releasing", server=server))
    history = history.with_entry(Entry(START, "Restored", server="restored"))
    history = history.settled({"moved": True, long: True, "stayed": False, "restored": False})
    assert [(each.server[-8:], each.kind) for each in history.entries] == [
        ("moved", "Moved"),
        ("xxxxxxxx", "Moved"),
        ("deleted", "Releasing"),
        ("restored", "Releasing"),
        ("restored", "Restored"),
    ]


def test_a_quiet_fleet_adds_nothing():
    world = even(3)
    world.run(86400)
    assert world.history == History()


def test_the_history_goes_on_after_the_state_is_lost():
    world = gated()
    world.run(120)
    del world.inventory.configmaps["ballast-state"]
    world.annotate("c0", {"pin": 3 - world.shards()["c0"] if world.shards()["c0"] else 1})
    world.run(120)
    assert [each["reason"] for each in entries(world, "Moved")][4] == "Pin"


def test_the_history_is_bounded_and_fits_a_configmap_whatever_the_names():
    world = World(2, moves={"settleSeconds": 0})
    world.run()
    for _ in range(50):
        world.add(secrets.token_urlsafe(300), server=f"https://{secrets.token_urlsafe(1500)}")
    world.run()
    assert max(len(each.cluster) + len(each.server) for each in world.history.entries) == 300
    text = secrets.token_urlsafe
    news = [Entry(n / 7, "Moved", text(75), text(150), serial=n) for n in range(1, 3000)]
    full = History().plus(news)
    assert full.entries == tuple(news[-MAX_ENTRIES:])
    assert len(HISTORY.encode(full)["binaryData"][HISTORY.key]) * 3 // 4 < 700_000


@in_batches(20)
def test_no_crash_loses_a_move_or_repeats_one(seeds):
    moves = 0
    for seed in seeds:
        history, rng = Eventful(seed), random.Random(seed)
        world = history.world
        copy = world.copy_history
        world.copy_history = lambda copy=copy, rng=rng: [copy() for _ in range(rng.randrange(3))]
        history.play()
        copy()
        landed = [(each.intent.at, each.name) for each in world.landed if each.intent.moves]
        written = [
            (e.at, e.cluster) for e in world.history.entries if e.kind in ("Moved", "FailedOver")
        ]
        assert written == landed, f"seed {seed}"
        moves += len(landed)
    assert moves


def test_status_opens_with_a_verdict_and_spells_out_advice_only_while_it_is_new():
    def said(seconds):
        return overview(world.run(seconds), None, world.now)

    world = even(2)
    assert said(0).startswith("OK: nothing is wrong, and the shards are balanced.\n")
    world.add("typed", shard=1)
    assert "hand-set pin" in said(60)
    assert "hand-set pin" not in said(3600) and "Advice as before: HandSetPins" in said(0)
    world.add("another", shard=0)
    assert "2 hand-set pins" in said(0)
    world.set_pod(1, ready=False)
    assert said(0).startswith("DEGRADED: ShardUnready.")
