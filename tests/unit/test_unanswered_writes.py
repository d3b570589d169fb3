"""A write that was sent and has not been seen, and a cluster whose Secrets disagree."""

import pytest

from ballast.model.snapshot import Refusal
from tests.support.world import World, server_of


def drain(world, *shards):
    world.set_policy(shardSettings=[{"shard": shard, "drain": True} for shard in shards])


def unanswered(*secrets, written=0):
    """The move of "a" from shard 2 to shard 0 was sent, and then the operator died."""
    world = World(3, moves={"maxPerInterval": 1})
    for name in ("a", *secrets):
        world.add(name, shard=2, ours=True, server=server_of("a"))
    world.set_apps("a", 1)
    drain(world, 1, 2)
    assert world.step(crash_after=written).writes
    return world


def test_a_move_that_may_yet_land_holds_its_place_until_an_interval_after_it_could():
    world = unanswered()
    sent_at = world.now
    world.annotate("a", {"pin": 2})
    world.add("b", apps=1, shard=2, ours=True)
    for _ in range(10):
        world.run(20)
    assert world.writes == [(sent_at + 30 + 60, server_of("b"), 0)]


@pytest.mark.parametrize(("later", "hold"), [(599, None), (600, "HandSet")])
def test_the_value_of_an_unanswered_write_is_taken_for_ours_for_ten_minutes(later, hold):
    world = unanswered()
    drain(world)
    world.run()
    world.run(later, reconciling=False)
    world.set_shard("a", 0, "a-restore-from-backup")
    world.run()
    assert world.cluster("a").hold == hold


def test_the_loop_wakes_to_give_an_unanswered_write_up():
    world = unanswered()
    world.set_apps("a", 0)
    drain(world)
    assert world.step().wake_at == world.now + 600


def test_another_value_than_the_unanswered_one_is_a_pin():
    world = unanswered()
    world.set_shard("a", 1)
    world.run(600)
    assert world.shards() == {"a": 1} and world.cluster("a").hold == "HandSet"


def test_a_half_written_move_is_not_counted_until_every_secret_has_it():
    world = unanswered("a-copy", written=1)
    assert not world.step(crash_after=0).landed and not world.cluster("a").explicit
    world.run()
    assert world.shards() == {"a": 0, "a-copy": 0}
    assert [each.intent.change for each in world.landed] == ["Move"]
    assert world.cluster("a").explicit


def test_a_half_written_move_is_finished_however_late_and_though_no_longer_wanted():
    world = unanswered("a-copy", written=1)
    drain(world)
    world.now += 3600
    world.run()
    assert world.shards() == {"a": 0, "a-copy": 0} and len(world.moves()) == 1


def test_a_pin_stays_a_pin_while_its_copy_is_unanswered():
    world = World(3)
    world.add("a", apps=1, shard=2)
    world.add("a-copy", server=server_of("a"))
    assert world.step(crash_after=0).writes
    world.step(crash_after=0)
    assert world.cluster("a").hold == "HandSet"


def test_one_immutable_secret_keeps_all_of_its_servers_secrets_in_place():
    world = World(2)
    world.add("a", apps=1, shard=1, ours=True)
    world.add("a-copy", shard=1, ours=True, server=server_of("a"), immutable=True)
    drain(world, 1)
    world.run(60)
    assert not world.writes and world.cluster("a").hold == "Immutable"


def test_an_adopted_value_is_copied_to_the_other_secret_as_no_move():
    world = World(3, adoptExisting=True)
    world.add("a", apps=1, shard=2)
    world.add("a-copy", server=server_of("a"))
    world.run()
    assert world.shards() == {"a": 2, "a-copy": 2}
    assert [each.intent.change for each in world.landed] == ["Align"]


def test_a_refusal_names_its_secret_and_is_no_problem_while_nothing_is_to_be_written():
    world = World(2)
    world.add("a", apps=1, shard=1, ours=True)
    drain(world, 1)
    world.refusals = {server_of("a"): Refusal("403 Forbidden", world.now + 30)}
    world.run()
    assert [p.about.name for p in world.report.problems if p.reason == "WriteRefused"] == ["a"]
    world.set_policy(suspend=True)
    world.run()
    assert not world.problems("WriteRefused")


@pytest.mark.parametrize(("every", "contested"), [(199, True), (200, False)])
def test_only_three_restores_within_ten_minutes_are_a_fight(every, contested):
    world = World(2)
    world.add("a", apps=1, shard=1, ours=True)
    for _ in range(4):
        world.run(every)
        world.set_shard("a", None)
    world.run()
    assert (world.cluster("a").hold == "Contested") is contested


def test_a_first_placement_with_no_answer_is_still_one_when_it_is_sent_again():
    world = World(3)
    world.run()
    world.add("new", apps=1)
    (first,) = world.step(crash_after=0).writes
    world.run()
    assert world.shards() == {"new": first.shard}
    assert [each.intent.change for each in world.landed] == ["Place"]
