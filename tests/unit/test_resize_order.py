"""A resize takes its steps in the safe order, whatever crashes or stands in its way."""

import itertools
import random

import pytest

from ballast.model.snapshot import Refusal
from ballast.model.state import Phase
from tests.support.resizing import AutoWorld


def settled(shards):
    world = AutoWorld(shards, apps=shards)
    world.play()
    assert world.resizing.reason == "RightSize"
    return world


def step_to_patch(world):
    """The patch is decided and saved, and not sent."""
    for _ in range(50):
        if world.step(crash_after=100).scale:
            return
        world.now += 1
        world.reconcile()
    pytest.fail(f"no patch: {world.resizing}")


def test_the_oracle_catches_each_wrong_order():
    unpinned = AutoWorld(2)
    unpinned.edit_workload(5, 5)
    with pytest.raises(AssertionError, match="claim"):
        unpinned.check()
    undrained = settled(5)
    undrained.edit_workload(3, 3)
    with pytest.raises(AssertionError, match="no such shard"):
        undrained.check()


@pytest.mark.parametrize("counts", [(2, 5, 3), (1, 4, 1), (5, 2, 5)])
def test_each_resize_ends_with_every_shard_in_use(counts):
    world = AutoWorld(counts[0], apps=counts[0])
    for count in counts[1:]:
        world.need(count)
        world.play(240)
        assert set(world.shards().values()) == set(range(count)) == set(world.ordinals())
        assert world.resizing.reason == "RightSize" and not world.report.holds("Degraded")
    assert world.scales == list(counts[1:])
    assert len(world.said("Resized")) == 2


def test_new_shards_are_filled_only_after_the_last_pod_knows_them():
    world = AutoWorld(2, apps=5)
    world.run(60)
    before = world.shards()
    assert world.scales == [5] and set(before.values()) == {0, 1}
    for _ in range(5):  # Three new pods, and pod 1 out and in.
        world.roll_one()
        world.run(120)
        assert world.shards() == before and world.resizing.reason == "RollingOut"


def test_a_scale_down_waits_for_each_handover_however_long():
    world = settled(5)
    world.need(3)
    world.run(1200, reconciling=False)
    assert set(world.shards().values()) == {0, 1, 2} and not world.scales
    assert "must be confirmed" in world.resizing.message
    world.reconcile()
    world.run()
    assert world.scales == [3]


def test_a_drain_keeps_to_the_budget():
    world = settled(5)
    world.set_policy(moves={"maxPerInterval": 1})
    world.need(3)
    world.run(90)
    assert sum(shard >= 3 for shard in world.shards().values()) == 2 and not world.scales
    world.play(600)
    assert world.scales == [3]


@pytest.mark.parametrize(("written", "patched"), [(0, False), (1, False), (100, True)])
def test_a_crash_at_any_decision_resumes(written, patched):
    """Before its writes, among them, or after them with no answer heard."""
    phases = set()
    for crash_at in itertools.count():
        world, steps = AutoWorld(2, apps=5), itertools.count()
        crashed, patches = False, []
        for count in (5, 3):
            world.need(count)
            while len(world.said("Resized")) < (1 if count == 5 else 2):
                number = next(steps)
                assert number < 100, world.resizing
                crash = number == crash_at
                scale = world.step(written if crash else None).scale
                if crash:
                    crashed = True
                    phases.add(world.state.resize and world.state.resize.phase)
                    if scale and patched:
                        world.edit_workload(scale.shards, scale.shards)
                if scale and (patched or not crash):
                    patches.append(scale.shards)
                world.check()
                world.roll_one()
                world.check()
                world.now += 100 if crash and crash_at % 2 else 1
                world.reconcile()
            world.run(1, each=world.check)
        assert patches == [5, 3] and set(world.shards().values()) == {0, 1, 2}
        if not crashed:
            break
    assert phases >= {Phase.PREPARING, Phase.PATCHING, Phase.ROLLING_OUT, Phase.DONE}


@pytest.mark.parametrize("seed", range(6))
def test_no_order_of_crashes_load_changes_and_restarts_orphans_a_cluster(seed):
    rng, world = random.Random(seed), AutoWorld(2)
    for _ in range(250):
        if rng.random() < 0.07:
            world.need(rng.randint(1, 6))
        scale = (decision := world.step(crash := rng.choice([None, None, 0, 1, 100]))).scale
        if scale and crash == 100:
            world.edit_workload(scale.shards, scale.shards)
        assert not (scale and decision.writes)
        world.check()
        if rng.random() < 0.6:
            world.roll_one()
        if rng.random() < 0.03 and world.workload.replicas > len(world.ordinals()) - 1 > 0:
            world.delete_pod(rng.choice(world.ordinals()))
        world.check()
        world.now += rng.choice([1, 5, 70])
        world.reconcile()
    world.need(4)
    world.play(600)
    assert len(world.scales) > 2 and set(world.shards().values()) == {0, 1, 2, 3}


def test_a_scale_down_backs_out_when_the_load_returns():
    world = settled(5)
    world.need(3)
    world.run(10, reconciling=False)
    world.need(5)
    world.play()
    assert not world.scales and world.said("ResizeCancelled")
    assert set(world.shards().values()) == set(range(5))


@pytest.mark.parametrize("change", [{}, {"scaling": {"mode": "Recommend"}}])
@pytest.mark.parametrize("lands", [True, False])
def test_departing_shards_stay_empty_while_a_patch_may_yet_land(change, lands):
    world = settled(5)
    world.need(3)
    step_to_patch(world)
    world.need(5)
    world.set_policy(**change)
    world.run(30)
    assert set(world.shards().values()) == {0, 1, 2}
    if lands:
        world.edit_workload(3, 3)
    world.play(300)
    assert len(set(world.shards().values())) == (3 if lands and change else 5)


@pytest.mark.parametrize("stop", [{"suspend": True}, {"mode": "Observe"}])
def test_suspend_and_observe_call_a_resize_off(stop):
    world = settled(5)
    world.need(3)
    world.run(10, reconciling=False)
    world.set_policy(**stop)
    world.play()
    assert world.resizing.reason == "Paused" and not world.scales
    assert not any(shard.draining for shard in world.report.shards)


def test_no_resize_starts_during_another_rollout():
    world = settled(2)
    world.edit_workload(2, 2)
    world.need(5)
    world.run(3600)
    assert world.resizing.reason == "RolloutInProgress" and not world.scales
    world.play()
    assert world.scales == [5]


def test_an_unready_pod_that_would_block_the_rollout_is_waited_for():
    world = settled(3)
    world.set_pod(1, ready=False)
    world.need(5)
    world.run(60)
    assert "shard 1 must be ready" in world.resizing.message and not world.scales


def test_running_syncs_are_waited_for():
    world = settled(2)
    world.edit_apps("c0", 1, busy=True)
    world.need(5)
    world.run(300)
    assert world.resizing.reason == "WaitingForSyncs" and not world.scales
    assert world.cluster("c0").server in world.decision.watched
    world.edit_apps("c0", 1, busy=False)
    world.run()
    assert world.scales == [5]


def test_a_long_drain_does_not_use_up_the_wait_for_syncs():
    world = settled(3)
    staying = next(name for name, shard in world.shards().items() if shard == 0)
    world.edit_apps(staying, 1, busy=True)
    world.need(2)
    world.run(3600, reconciling=False)
    assert world.resizing.reason == "Preparing"
    world.run(120)
    assert world.resizing.reason == "WaitingForSyncs" and not world.scales


def test_neither_arrivals_nor_a_wavering_load_extend_the_wait_for_syncs():
    world = settled(2)
    world.set_policy(scaling={"targetLoadPerShard": 11})
    world.edit_apps("c0", 1, busy=True)
    for minute in range(10):
        world.need(4 if minute % 2 else 5)
        world.run()
        assert not world.scales
        if minute < 4:
            world.add(f"new-{minute}")
        world.run(60)
    assert world.scales == [5]


def test_a_refused_patch_is_reported_and_tried_again_once_syncs_allow():
    world = settled(2)
    world.need(5)
    step_to_patch(world)
    world.resize_refusal = Refusal("403 Forbidden", world.now + 30)
    world.edit_apps("c0", 1, busy=True)
    world.run(10)
    assert world.resizing.reason == "Refused" and "may patch it" in world.resizing.message
    world.run(60)
    assert not world.scales and world.problems("ResizeRefused")
    world.edit_apps("c0", 1, busy=False)
    world.step()
    assert world.scales == [5]


def test_a_stuck_rollout_stops_every_resize_until_it_ends():
    world = AutoWorld(2, apps=5)
    world.run(5)
    world.start_pod(2, ready=False)
    world.run(890)
    assert world.resizing.reason == "RollingOut"
    world.need(8)
    world.run(3600, each=world.check)
    assert (world.resizing.status, world.resizing.reason) == (False, "RolloutStuck")
    assert world.problems("ResizeStuck") and world.scales == [5]
    world.set_pod(2)
    world.play()
    assert world.scales == [5, 8]


def test_a_slow_rollout_is_not_stuck():
    world = AutoWorld(2, apps=6)
    world.run(5)
    while world.roll_one():
        world.run(400)
        assert world.resizing.reason != "RolloutStuck"
    assert world.said("Resized")
