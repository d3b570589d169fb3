"""The resize runs on its table: every row can be reached, and nothing happens without a row."""

import itertools
import random

import pytest

from ballast.decide import resize
from ballast.decide.resize import TRANSITIONS, Event
from ballast.model.snapshot import Refusal
from ballast.model.state import Phase
from tests.support.resizing import AutoWorld
from tests.support.seeds import in_batches


def roll_out(world):
    while world.roll_one():
        pass


def refuse(world):
    world.resize_refusal = Refusal("403 Forbidden", world.now + 5)


def accept(world):
    world.resize_refusal = None


def suspend_after_a_while(world):
    world.now += 100
    world.set_policy(suspend=True)


HAPPENINGS = [
    *(roll_out, refuse, accept, suspend_after_a_while),
    lambda world: world.set_policy(suspend=False),
    lambda world: world.set_policy(scaling={"shards": 3, "ceiling": None}),
    lambda world: world.set_policy(scaling={"shards": 2}),
    lambda world: world.set_policy(scaling={"ceiling": 8}),
    lambda world: world.edit_apps("c0", 1, busy=True),
    lambda world: world.edit_apps("c0", 1, busy=False),
    lambda world: world.edit_workload(replicas=3, variable=3),
    lambda world: world.edit_workload(replicas=4, variable=4),
    lambda world: world.edit_workload(replicas=4, variable=8),
]


def world_in(phase, goal):
    """Three shards, on their way to `goal`. In Patching, the patch was saved and never sent."""
    world = AutoWorld(3, apps=3)
    world.run()
    world.edit_apps("c0", 1, busy=phase is Phase.WAITING_FOR_SYNCS)
    world.set_policy(scaling=goal)
    world.step()
    if phase is not Phase.PREPARING:
        world.step(crash_after=0 if phase is Phase.PATCHING else None)
    if phase in (Phase.DONE, Phase.REVERTED):
        roll_out(world)
    if phase is Phase.REVERTED:
        world.scale(3)
    if phase in (Phase.ROLLING_OUT, Phase.DONE, Phase.REVERTED):
        world.step()
    assert world.state.resize.phase is phase
    return world


def play_history(seed):
    rng, world = random.Random(seed), AutoWorld(3, apps=4)
    for _ in range(40):
        rng.choice([*HAPPENINGS, roll_out, roll_out, accept])(world)
        # A crash keeps the saved phase, and loses the patch that came with it.
        crash_after = rng.choice([None, None, 100])
        for _ in range(rng.randint(1, 3)):
            world.step(crash_after)
        world.now += rng.choice([1, 20, 70])
        world.reconcile()


@pytest.fixture
def reached(monkeypatch):
    """The rows that have been looked up."""
    rows = set()

    class Watched(dict):
        def __getitem__(self, row):
            rows.add(row)
            return super().__getitem__(row)

    monkeypatch.setattr(resize, "TRANSITIONS", Watched(TRANSITIONS))
    return rows


def test_trying_each_happening_in_each_phase_reaches_every_row(reached):
    goals = [{"shards": 4}, {"ceiling": 8}]
    for phase, goal, happen in itertools.product(Phase, goals, HAPPENINGS):
        world = world_in(phase, goal)
        happen(world)
        world.step()
    assert reached == set(TRANSITIONS)


@in_batches(12)
def test_seeded_histories_pass_through_every_phase_and_need_no_other_row(seeds, reached):
    for seed in seeds:
        play_history(seed)
    assert {TRANSITIONS[row] for row in reached} == {None, *Phase}


def test_a_transition_that_the_table_lacks_raises_and_patches_nothing(monkeypatch):
    monkeypatch.delitem(TRANSITIONS, (Phase.PREPARING, Event.SAFE_TO_PATCH))
    world = AutoWorld(2, apps=3)
    with pytest.raises(KeyError, match="SAFE_TO_PATCH"):
        world.play()
    assert world.state.resize.phase is Phase.PREPARING and not world.scales


def test_the_next_phase_is_the_one_in_the_table(monkeypatch):
    monkeypatch.setitem(TRANSITIONS, (Phase.ROLLING_OUT, Event.ROLLED_OUT), None)
    world = AutoWorld(2, apps=3)
    world.play()
    assert world.said("Resized") and world.state.resize is None
