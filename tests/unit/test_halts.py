"""What stops every write, and what stands in for a count that cannot be read."""

import pytest
from msgspec.structs import replace

from ballast.decide import assessment
from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.objects import Variable
from ballast.model.placement import MAX_SHARDS
from tests.support.world import CONTROLLER, World


def no_policy(world):
    world.inventory.policies.put("default", None)


def no_workload(world):
    world.inventory.statefulsets.put(CONTROLLER, None)


def hidden_count(world):
    container = replace(world.workload.container, env={REPLICAS_VARIABLE: Variable()})
    world.inventory.statefulsets.put(CONTROLLER, replace(world.workload, container=container))


def one_shard_for_every_pod(world):
    container = world.workload.container
    container = replace(container, env={**container.env, "ARGOCD_CONTROLLER_SHARD": Variable("0")})
    world.inventory.statefulsets.put(CONTROLLER, replace(world.workload, container=container))


def too_many_shards(world):
    world.edit_workload(MAX_SHARDS + 1, MAX_SHARDS + 1)


def orphaned(**spec):
    world = World(3, **spec)
    world.add("orphan", apps=1, shard=-1)
    return world


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        (no_policy, "NoPolicy"),
        (no_workload, "NoShardCount"),
        (hidden_count, "NoShardCount"),
        (one_shard_for_every_pod, "ShardingNotInEffect"),
        (too_many_shards, "TooManyShards"),
    ],
)
def test_a_halt_is_named_and_writes_and_saves_nothing(cause, reason):
    world = orphaned()
    cause(world)
    decision = world.step()
    ready = decision.report.condition("Ready")
    assert (ready.status, ready.reason) == (False, reason)
    assert not decision.writes and decision.state is None


def test_one_cluster_over_the_limit_halts(monkeypatch):
    monkeypatch.setattr(assessment, "MAX_CLUSTERS", 2)
    world = orphaned()
    world.add("second", shard=0)
    assert world.decide().writes
    world.add("third", shard=0)
    assert not world.step().writes and world.problems("TooManyClusters")


def test_a_halt_answers_for_the_policy_as_it_is():
    world = orphaned(mode="Observe")
    no_workload(world)
    report = world.run()
    assert (report.mode, report.generation) == ("Observe", world.snapshot().policy.generation)


@pytest.mark.parametrize("cause", [no_workload, hidden_count])
def test_spec_shards_stands_in_for_a_count_that_cannot_be_read(cause):
    world = World(3, moves={"settleSeconds": 0})
    world.add_all(dict.fromkeys("abc", 5), shard=0)
    cause(world)
    world.set_policy(shards=3)
    world.run()
    assert set(world.shards().values()) == {0, 1, 2} and not world.report.problems


@pytest.mark.parametrize(("declared", "ignored"), [(3, False), (4, True)])
def test_spec_shards_that_differs_from_a_readable_count_gets_advice(declared, ignored):
    world = World(3)
    world.set_policy(shards=declared)
    assert len(world.run().shards) == 3 and bool(world.problems("ShardsIgnored")) is ignored


def test_a_pod_that_read_another_count_from_a_configmap_is_told_to_restart():
    world = World(3)
    world.configure("counts", {"shards": "2"})
    env = {REPLICAS_VARIABLE: Variable(None, "counts", "shards")}
    workload = replace(world.workload, container=replace(world.workload.container, env=env))
    world.inventory.statefulsets.put(CONTROLLER, workload)
    for shard in range(3):
        world.start_pod(shard)
    world.run()
    world.configure("counts", {"shards": "3"})
    assert len(world.run().shards) == 2 and world.problems("RestartNeeded")


@pytest.mark.parametrize("stop", [{"suspend": True}, {"mode": "Observe"}])
def test_a_policy_that_writes_nothing_nudges_nothing(stop):
    world = orphaned(moves={"nudge": True})
    world.edit_apps("orphan", reconciled_at=world.now - 10)
    world.run()
    world.set_policy(**stop)
    world.run(30)
    assert world.cluster("orphan").unconfirmed and not world.nudges
