"""Health, weights and what follows from them, on a simulated clock."""

import pytest

from ballast.decide.health import TRANSITIONS
from ballast.model.placement import Reason
from ballast.model.report import Wait
from ballast.model.snapshot import Scrape
from ballast.model.state import Health, PodSymptom
from tests.support.world import UNPACED, World


def fleet(shards=3, each=10, **spec):
    """Evenly loaded: `each` clusters of 2 Applications on every shard."""
    world = World(shards, **spec)
    for number in range(shards * each):
        world.add(f"c{number}", apps=2, shard=number % shards, ours=True)
    world.run(3600)
    assert not world.writes
    return world


def healths(world):
    return [shard.health for shard in world.report.shards]


def weights(world):
    return [shard.weight for shard in world.report.shards]


def counts(world):
    return [shard.clusters for shard in world.report.shards]


def most_writes_in(world, seconds):
    times = [at for at, _, _ in world.writes]
    return max(sum(start <= at < start + seconds for at in times) for start in times)


def fail_probe(world, shard, failures=3):
    world.scrapes[world.pod(shard).name] = Scrape(failures=failures, error="HTTP 503")


def test_the_table_has_every_transition_and_only_a_pod_that_is_down_makes_critical():
    assert all(set(TRANSITIONS[symptom]) == set(Health) for symptom in PodSymptom)
    entering = {
        symptom
        for symptom, row in TRANSITIONS.items()
        for before, after in row.items()
        if after is Health.CRITICAL and before is not after
    }
    assert entering == {PodSymptom.DOWN}


@pytest.mark.parametrize("missing", [False, True])
def test_an_unready_shard_is_warning_at_once_and_critical_after_the_grace_time(missing):
    world = fleet()
    world.delete_pod(1) if missing else world.set_pod(1, ready=False)
    world.run(0)
    assert (healths(world), weights(world)) == (["passing", "warning", "passing"], [10, 5, 10])
    world.run(299)
    assert healths(world)[1] == "warning" and not world.writes
    world.run(1)
    assert (healths(world)[1], weights(world)) == ("critical", [10, 0, 10])
    assert len(world.said("ShardWarning")) == len(world.said("ShardCritical")) == 1


def test_a_critical_shard_is_emptied_and_refilled_under_the_budget():
    world = fleet(moves={"maxPerInterval": 2})
    world.set_pod(1, ready=False)
    world.run(900)
    assert counts(world) == [15, 0, 15]
    assert {move.reason for move in world.moves()} == {Reason.SHARD_CRITICAL}
    world.set_pod(1)
    world.run(59)
    assert counts(world)[1] == 0
    world.run(1800)
    assert counts(world)[1] >= 8 and world.report.holds("Balanced")
    assert most_writes_in(world, 60) == 2


def test_one_pod_unready_for_a_minute_moves_nothing():
    world = fleet()
    world.start_pod(2, ready=False)
    world.run(60)
    world.set_pod(2)
    world.run(3600)
    assert not world.writes and healths(world) == ["passing"] * 3


def test_a_young_pod_is_no_symptom():
    world = fleet()
    world.start_pod(0)
    world.run(0)
    assert healths(world) == ["passing"] * 3


@pytest.mark.parametrize("crash", ["OOMKilled", "Error"])
def test_a_crash_is_remembered_for_a_while(crash):
    world = fleet()
    world.set_pod(0, crash=crash)
    world.run(599)
    assert healths(world)[0] == "warning" and crash in world.report.shards[0].detail
    world.run(1)
    assert healths(world)[0] == "passing"


def test_a_warning_shard_sheds_only_after_the_dwell():
    world = fleet(moves=UNPACED, health={"crashMemorySeconds": 3600})
    world.set_pod(0, crash="Error")
    world.run(299)
    assert not world.writes
    world.run(1)
    assert counts(world)[0] == 6 and {move.source for move in world.moves()} == {0}


def test_a_warning_shard_takes_less_new_work_at_once():
    world = fleet(each=1, moves=UNPACED)
    world.set_pod(0, crash="Error")
    for number in range(97):
        world.add(f"new{number}", apps=2)
    world.run(0)
    first, *others = counts(world)
    assert 1 < first < 0.8 * min(others) and not world.moves()


def test_weight_zero_takes_nothing_and_keeps_what_it_has():
    world = fleet(moves=UNPACED, weights={"warning": 0}, health={"crashMemorySeconds": 7200})
    world.set_pod(0, crash="Error")
    for wave in range(2):
        for number in range(10):
            world.add(f"new{wave}-{number}", apps=2)
        world.run(1800)
        assert weights(world)[0] == 0 and counts(world)[0] == 10
    assert all(shard == 0 for name, shard in world.shards().items() if name in ("c0", "c27"))


def test_a_new_cluster_gets_an_owner_even_when_every_weight_is_zero():
    world = fleet(weights={"warning": 0})
    for shard in range(3):
        world.set_pod(shard, crash="Error")
    world.add("new", apps=1)
    world.run(400)
    assert world.shards()["new"] in range(3) and not world.moves()


def test_a_shards_own_weights_set_its_capacity():
    world = fleet(moves=UNPACED)
    world.set_policy(shardSettings=[{"shard": 0, "weights": {"passing": 40}}])
    world.run(60)
    assert weights(world) == [40, 10, 10]
    assert [shard.fair_share for shard in world.report.shards] == [40, 10, 10]
    assert counts(world) == [20, 5, 5]
    world.set_pod(0, crash="Error")
    assert world.run(0).shards[0].weight == 5


def test_a_warning_shard_never_outweighs_its_passing_self():
    world = fleet(weights={"passing": 1}, health={"crashMemorySeconds": 7200})
    world.set_pod(0, crash="Error")
    world.run(3600)
    assert weights(world) == [1, 1, 1] and not world.writes


@pytest.mark.parametrize(
    ("label", "weight"), [("2", 200), ("1.5", 150), ("0.001", 1), ("1000", 65535), ("big", 100)]
)
def test_a_nodes_label_multiplies_the_weight(label, weight):
    world = World(2, weights={"passing": 100, "nodeLabel": "size"})
    world.inventory.nodes.put("node", {"size": label})
    world.set_pod(0, node="node")
    world.run(0)
    assert weights(world) == [weight, 100]
    assert bool(world.problems("InvalidNodeLabel")) == (label == "big")


def test_a_multiplier_outlasts_a_restart_of_its_pod_but_not_its_setting():
    world = World(2, weights={"nodeLabel": "size"})
    world.inventory.nodes.put("node", {"size": "4"})
    world.set_pod(0, node="node")
    world.run(0)
    world.start_pod(0, ready=False)
    assert world.run(10).shards[0].weight == 20
    world.set_policy(weights={"nodeLabel": None})
    assert world.run(0).shards[0].weight == 5


def test_a_probe_counts_from_its_threshold_and_gives_warning_at_most():
    world = fleet(health={"probe": {"enabled": True}})
    fail_probe(world, 1, failures=2)
    assert world.run(0).shards[1].health == "passing"
    fail_probe(world, 1)
    world.run(7200)
    assert healths(world)[1] == "warning" and "HTTP 503" in world.report.shards[1].detail
    world.scrapes[world.pod(1).name] = Scrape(at=world.now)
    assert world.run(0).shards[1].health == "passing"


def test_a_restart_of_ballast_does_not_heal_a_failing_probe():
    world = fleet(health={"probe": {"enabled": True}})
    fail_probe(world, 1)
    world.run(10)
    world.scrapes = {}
    assert world.run(10).shards[1].health == "warning"
    fail_probe(world, 1, failures=1)
    assert world.run(10).shards[1].health == "warning"
    world.set_policy(health={"probe": {"enabled": False}})
    assert world.run(0).shards[1].health == "passing"


def test_a_probe_that_reaches_no_pod_moves_nothing():
    world = fleet(health={"probe": {"enabled": True}})
    for shard in range(3):
        fail_probe(world, shard)
        world.run(10)
    world.run(3600)
    assert healths(world) == ["warning"] * 3 and not world.writes
    for shard in range(3):
        world.scrapes[world.pod(shard).name] = Scrape(at=world.now)
        world.run(10)
    world.run(3600)
    assert healths(world) == ["passing"] * 3 and not world.writes


def test_a_flapping_pod_moves_nothing():
    world = fleet(moves=UNPACED)
    for _ in range(20):
        world.set_pod(1, ready=False)
        world.run(200)
        world.set_pod(1)
        world.run(5)
    assert not world.writes and not world.said("ShardCritical")


def test_a_rolling_restart_moves_nothing():
    world = fleet(shards=4, moves=UNPACED)
    world.edit_workload(4, 4)
    for shard in reversed(range(4)):
        world.delete_pod(shard)
        world.run(30)
        world.start_pod(shard, ready=False)
        world.run(200)
        world.set_pod(shard)
    world.run(3600)
    assert not world.writes and len(world.said("ShardWarning")) == 4


def test_replacing_or_scheduling_a_pod_does_not_restart_the_grace_time():
    world = fleet()
    world.set_pod(1, ready=False)
    world.run(100)
    world.start_pod(1, ready=False)
    world.run(100)
    # Kubernetes first writes the Ready condition when the pod reaches a Node.
    world.start_pod(1)
    world.set_pod(1, ready=False, created_at=world.now - 100, started_at=0)
    assert world.run(100).shards[1].health == "critical"


def test_a_spell_of_readiness_that_ballast_missed_restarts_the_grace_time():
    world = fleet()
    world.set_pod(1, ready=False)
    world.run(200)
    world.set_pod(1)
    world.set_pod(1, ready=False)
    assert world.run(299).shards[1].health == "warning"


def test_a_new_pod_does_not_lift_critical_until_it_is_ready():
    world = fleet()
    world.delete_pod(1)
    world.run(400)
    world.start_pod(1, ready=False)
    assert world.run(10).shards[1].health == "critical"


@pytest.mark.parametrize(("shards", "down"), [(2, 2), (4, 2), (5, 3), (3, 3)])
def test_half_of_the_shards_critical_freezes_moves(shards, down):
    world = fleet(shards, each=4, moves=UNPACED)
    for shard in range(down):
        world.set_pod(shard, ready=False)
    world.run(300)
    world.annotate("c0", {"allowed-shards": shards - 1})
    world.run(3600)
    (problem,) = world.problems("Frozen")
    assert f"{down} of {shards}" in problem and not world.writes
    assert world.report.condition("Balanced").reason == "Frozen"
    assert down == shards or world.cluster("c0").waiting.reason is Wait.FROZEN
    assert world.report.holds("Ready") and world.report.holds("Degraded")


def test_a_freeze_still_places_new_clusters_and_ends_by_itself():
    world = fleet(4, each=4, moves=UNPACED)
    world.set_pod(0, ready=False)
    world.set_pod(1, ready=False)
    world.run(400)
    world.add("new", apps=1)
    world.run(0)
    assert world.shards()["new"] in (2, 3)
    world.set_pod(1)
    world.run(60)
    assert not world.problems("Frozen") and counts(world)[0] == 0
