"""What is left of a decision when the fleet has changed while it was made."""

import pytest
from msgspec.structs import replace

from ballast.model.decision import Scale
from ballast.model.settings import Override
from ballast.model.sharing import ApplicationMove
from ballast.model.snapshot import Refusal
from ballast.operator.revalidate import revalidate
from tests.support.sharing import SharingWorld
from tests.support.world import UNPACED, World, server_of


@pytest.fixture
def world():
    """Its next decision moves "a" and "b" off shard 2: one to shard 0, and one to shard 1."""
    world = World(3, moves=UNPACED, shardSettings=[{"shard": 2, "drain": True}])
    world.add_all({"a": 5, "b": 5}, shard=2)
    return world


def after(world, change, **instead):
    """Decide, let `change` happen, and return what is left of the decision."""
    then = world.snapshot()
    decision = replace(world.decide(), **instead)
    assert decision.acts
    world.now += 7
    change(world)
    return revalidate(decision, then, world.snapshot(), world.now)


def written(decision):
    return {name for write in decision.writes for name in write.secrets}


def intent(decision, name):
    return decision.state.clusters[server_of(name)].intent


def nothing(world):
    pass


def sync(name):
    return lambda world: world.edit_apps(name, 1, busy=True)


def hold(name):
    override = Override(server_of(name), "hold", "true", 1e12)
    return lambda world: setattr(world, "overrides", (override,))


def unready(shard):
    return lambda world: world.set_pod(shard, ready=False)


@pytest.mark.parametrize("change", [nothing, lambda world: world.add("new", 3)])
def test_writes_that_no_change_bears_on_stand_with_the_time_of_the_check(world, change):
    left = after(world, change)
    assert written(left) == {"a", "b"}
    assert intent(left, "a").at == intent(left, "b").at == world.now


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.set_policy(suspend=True),
        lambda world: world.inventory.policies.clear(),
        lambda world: world.edit_workload(replicas=2, variable=2),
    ],
)
def test_a_change_of_the_policy_or_the_workload_voids_all(world, change):
    assert after(world, change) is None


@pytest.mark.parametrize("change", [sync("a"), hold("a")])
def test_a_change_to_one_cluster_drops_its_write_and_its_intent_only(world, change):
    left = after(world, change)
    assert written(left) == {"b"} and intent(left, "a") is None


def test_a_move_falls_with_the_move_that_was_to_make_room_for_it():
    world = World(3, moves=UNPACED)
    world.add("a", 5, shard=1, ours=True, settings={"allowed-shards": "2"})
    world.add("b", 5, shard=0, ours=True, settings={"allowed-shards": "1"})
    assert written(after(world, nothing)) == {"a", "b"}
    assert not after(world, sync("a")).writes


def test_a_decision_without_writes_is_not_saved_under_a_policy_that_has_changed():
    world = World(2)
    then, decision = world.snapshot(), world.decide()
    world.set_policy(mode="Observe")
    assert decision.state and revalidate(decision, then, world.snapshot(), world.now) is None


def test_a_pod_that_turns_unready_gets_no_cluster(world):
    assert [write.shard for write in after(world, unready(1)).writes] == [0]


def test_if_nothing_is_left_the_next_decision_is_due_at_once(world):
    left = after(world, unready(2))
    assert not left.acts and left.wake_at <= world.now


def failing_over():
    world = World(3, moves=UNPACED)
    world.add_all(dict.fromkeys("abc", 5), shard={"a": 2, "b": 0, "c": 1})
    world.set_pod(2, ready=False)
    world.run()
    world.now += world.snapshot().spec.health.grace_seconds + 1
    return world


def test_a_failover_does_not_wait_for_a_sync():
    assert written(after(failing_over(), sync("a"))) == {"a"}


def test_a_failover_is_dropped_if_the_pod_is_back():
    assert not after(failing_over(), lambda world: world.set_pod(2)).writes


def test_a_dropped_write_leaves_the_intent_of_an_earlier_one_that_may_still_land(world):
    world.refusing[server_of("a")] = lambda now: Refusal("no answer", now + 1, definite=False)
    earlier = intent(world.step(), "a")
    world.now += 2
    assert "a" in written(world.decide())
    left = after(world, hold("a"))
    assert "a" not in written(left) and intent(left, "a") == earlier


@pytest.mark.parametrize(
    ("before", "change", "stands"),
    [
        (nothing, nothing, True),
        (nothing, unready(0), False),
        (nothing, hold("a"), False),
        (nothing, sync("a"), False),
        (sync("b"), sync("a"), True),
    ],
)
def test_a_resize_stands_or_falls_as_a_whole(world, before, change, stands):
    before(world)
    left = after(world, change, writes=(), scale=Scale(world.snapshot().controller, 2, 0))
    assert left.scale if stands else left is None


@pytest.mark.parametrize(
    ("to", "change", "stands"),
    [
        ("1", unready(3), True),
        ("1", unready(1), False),
        (None, unready(0), False),
        ("1", hold("other"), True),
        ("1", hold("big"), False),
    ],
)
def test_no_application_goes_to_an_unready_member_or_past_an_override(to, change, stands):
    moves = (ApplicationMove("argocd/big/1", "2", to),)
    left = after(SharingWorld(4).share(), change, application_moves=moves)
    assert left.application_moves if stands else left is None
