"""What Ballast does and says when a pod is killed for memory, for each cause."""

import json
import shlex
from collections import Counter

import pytest
from msgspec.structs import replace

from ballast.model.report import Restriction
from ballast.whatif.doctor import diagnose
from ballast.whatif.evidence import LiveFacts, Shell
from tests.support.kubelet_world import KubeletWorld, even_fleet
from tests.support.world import CONTROLLER


def fixes(world, reason):
    """The commands that doctor prints for findings of this reason, without its comments."""
    findings = diagnose(world.snapshot(), LiveFacts(), Shell("argocd"), world.now).findings
    lines = (line for each in findings if each.reason == reason for line in each.fix)
    return [shlex.split(line) for line in dict.fromkeys(lines) if not line.startswith("#")]


def patched(command):
    (container,) = json.loads(command[-1])["spec"]["template"]["spec"]["containers"]
    return container


def mib(text):
    return int(text.removesuffix("B").removesuffix("Mi"))


# One pod has too much


def stuck_rollout(full=1, **spec):
    """One pod has 14 of 18 clusters and is killed at each start, so no later pod is made."""
    world = KubeletWorld(3, 600, **spec)
    world.operating = False
    others = [shard for shard in range(3) if shard != full]
    world.place(**{f"c{n}": (full if n < 14 else others[n % 2], 3, 45) for n in range(18)})
    world.set_memory(600)
    world.play(300)
    assert world.ordinals() == list(range(full + 1)) and world.killed()[full] > 3
    world.operating, world.kills = True, []
    return world


@pytest.mark.parametrize("full", [0, 1, 2])
def test_a_rollout_that_is_stuck_on_an_overloaded_pod_is_mended_at_once(full):
    world = stuck_rollout(full).play(10)
    assert {(move.source, move.reason) for move in world.moves()} == {(full, "OutOfMemory")}
    assert "OutOfMemory" in world.reasons() and "Frozen" not in world.reasons()
    assert world.play(590).all_reconciled() and world.killed().keys() <= {full}


def test_the_pods_that_a_killed_one_keeps_from_being_made_do_not_freeze_or_fail_over():
    world = stuck_rollout(moves={"maxPerInterval": 0}).play(1200)
    assert [each.health for each in world.report.shards] == ["passing", "critical", "critical"]
    assert "Frozen" not in world.reasons()
    assert {c.applied for c in world.report.clusters if c.reason} == {1}


def test_only_enough_leaves_a_pod_that_has_too_much():
    world = KubeletWorld(3, mode="Observe")
    world.place(**{f"c{n}": (1 if n < 24 else 2 * (n % 2), 3, 45) for n in range(30)})
    world.play(900).set_memory(1250)
    world.play(100).set_policy(mode="Apply")
    assert world.play(500).all_reconciled() and world.killed().keys() == {1}
    assert {(move.source, move.reason) for move in world.moves()} == {(1, "OutOfMemory")}
    assert world.memory(1).capacity_mib - 90 < world.memory(1).mib <= world.memory(1).capacity_mib


# A burst


def test_one_kill_does_not_empty_a_pod_onto_others_that_their_bursts_then_kill():
    world = even_fleet(820)
    world.release()
    world.play(600)
    assert not world.kills
    world.kill(0)
    for _ in range(12):
        world.release()
        world.play(300)
    assert len(world.kills) == 1 and not world.moves()


def in_a_kill_loop(measured=True):
    world = KubeletWorld(3, 500)
    world.unscrapable = set() if measured else {0, 1, 2}
    world.place(**{f"c{n}": (n % 3, 4, 45) for n in range(18)})
    world.play(420).release()
    return world.play(1200)


@pytest.mark.parametrize("measured", [True, False])
def test_a_burst_that_kills_every_pod_moves_nothing_and_doctor_ends_it_at_once(measured):
    world = in_a_kill_loop(measured)
    assert min(world.killed().values()) > 3 and not world.moves()
    assert len(world.problems("MemoryBurst")) == 3 and "Frozen" not in world.reasons()
    patch, *deletions = fixes(world, "MemoryBurst")
    limit = mib(patched(patch)["resources"]["limits"]["memory"])
    assert len(deletions) == 3 and f"{limit:,} MiB" in world.problems("MemoryBurst")[0]
    world.set_memory(limit, mib(patched(patch)["env"][0]["value"]))
    start = world.now
    assert world.play(300).all_reconciled() and not world.killed(start)


@pytest.mark.parametrize("limit", [1400, 2048])
def test_a_burst_far_beyond_the_allowance_gets_a_limit_that_ends_it(limit):
    world = even_fleet(limit)
    world.burst = limit - 200
    world.release()
    patch, *_ = fixes(world.play(600), "MemoryBurst")
    container, start = patched(patch), world.now
    world.set_memory(
        mib(container["resources"]["limits"]["memory"]), mib(container["env"][0]["value"])
    )
    assert world.play(300).all_reconciled() and not world.killed(start)


def test_a_lone_pod_in_a_kill_loop_gets_a_limit_and_no_search():
    world = even_fleet(1500, shards=1)
    world.bad["c0"] = 20
    assert "MemoryBurst" in world.play(600).reasons()
    assert not any(cluster.hold for cluster in world.report.clusters)


def test_doctor_deletes_only_pods_that_keep_failing_and_never_their_successors():
    world = even_fleet(500)
    world.release(*world.on(0))
    world.play(300)
    _, deletion = fixes(world, "MemoryBurst")
    revision = world.pod(0).labels["controller-revision-hash"]
    assert deletion[-2:] == [
        f"--field-selector=metadata.name={CONTROLLER}-0",
        f"--selector=controller-revision-hash={revision}",
    ]


def test_a_template_that_already_has_the_limit_is_never_lowered():
    world = in_a_kill_loop()
    world.limit = 4096
    world.edit_workload(3, 3)
    world.play(30)
    assert [command[3] for command in fixes(world, "OutOfMemory")] == ["delete"] * 3
    assert "template has 4,096 MiB" in world.problems("OutOfMemory")[0]
    assert not any("patch" in command for command in fixes(world, "OverCapacity"))


def test_nothing_is_balanced_while_a_kill_is_recent():
    world = even_fleet(2000)
    world.kill(0)
    world.set_apps("c1", 40)
    world.play(500)
    assert not world.moves() and world.report.condition("Balanced").reason == "WaitingForShard"
    assert world.play(400).moves()


# One cluster


def with_a_bad_cluster(name="c3", seconds=3600):
    world = even_fleet(1500)
    world.bad[name] = 20
    return world.play(seconds)


@pytest.mark.parametrize("name", ["c0", "c3", "c6", "c9", "c12", "c15"])
def test_a_cluster_that_kills_any_pod_costs_one_more_kill_and_is_named_and_left_alone(name):
    world = with_a_bad_cluster(name, 3 * 3600)
    assert world.on(0) == [name] and sum(world.killed()[shard] for shard in (1, 2)) <= 1
    (problem,) = world.problems("Quarantined")
    assert f"Secret {name}:" in problem
    assert Counter(c.hold for c in world.report.clusters) == {None: 17, Restriction.QUARANTINED: 1}


def test_a_cluster_that_cannot_be_reached_is_suspected_first_and_costs_no_other_pod():
    world = even_fleet(1500)
    world.bad["c3"] = 20
    world.edit_apps("c3", own_error=True)
    world.play(1800)
    assert world.on(0) == ["c3"] and world.killed().keys() == {0}


def test_a_cluster_that_cannot_be_reached_is_named_where_no_pod_has_room_for_a_trial():
    world = even_fleet(900)
    world.bad["c15"] = 20
    world.edit_apps("c15", own_error=True)
    (problem,) = world.play(600).problems("Quarantined")
    assert "Secret c15:" in problem and "a guess" in problem and not world.moves()


def small_fleet_with_a_bad_cluster():
    """Pod 0 has only c0, c3 and c6, so one round of trials leaves it with one cluster."""
    world = even_fleet(1500, each=3)
    world.bad["c0"] = 20
    while len(world.on(0)) > 1:
        world.play(10)
    return world


def test_the_cluster_that_stays_is_not_named_before_it_has_been_killed_alone():
    world = small_fleet_with_a_bad_cluster()
    assert world.on(0) == ["c6"] and not world.problems("Quarantined")


def test_nothing_moves_for_balance_while_clusters_are_on_trial():
    world = small_fleet_with_a_bad_cluster()
    world.set_apps("c1", 60)
    assert {move.reason for move in world.play(60).moves()} == {"OutOfMemory"}


def test_once_the_bad_cluster_is_found_no_other_is_sent_back_for_a_crash():
    world = small_fleet_with_a_bad_cluster()
    while "c6" in world.on(0):
        world.play(10)
    world.play(70).kill(world.shards()["c6"])
    assert world.play(60).on(0) == ["c0"]
    assert world.fleet_and_plan()[1].helm_values is None


def test_a_later_crash_of_the_pod_that_it_killed_on_trial_does_not_clear_the_bad_cluster():
    world = small_fleet_with_a_bad_cluster()
    while "c6" in world.on(0):
        world.play(10)
    (victim,) = world.play(700).killed().keys() - {0}
    world.kill(victim)
    (problem,) = world.play(60).problems("Quarantined")
    assert "Secret c0:" in problem and "then shard" in problem and world.on(0) == ["c0"]


def test_a_pod_that_was_seen_near_its_limit_is_not_said_to_be_killed_by_its_node():
    world = even_fleet(1500)
    world.bad["c0"] = 10
    while not world.kills:
        world.play(10)
    assert world.reasons() == {"OutOfMemory", "ShardCrashed"}


def test_syncs_that_never_end_do_not_hide_a_bad_cluster():
    world = even_fleet(2500)
    world.bad["c3"] = 40
    world.edit_apps("c3", busy=True)
    assert world.play(3600).on(0) == ["c3"]


def test_the_search_fills_no_pod_so_that_a_release_would_kill_it():
    world = even_fleet(900)
    world.bad["c15"] = 20
    assert world.play(3600).problems("NoRoom")
    world.release()
    assert world.play(900).killed().keys() == {0}


def test_the_well_pods_are_balanced_again_once_the_search_is_over():
    world = with_a_bad_cluster()
    world.set_policy(moves={"settleSeconds": 0})
    start = world.now
    for name in world.on(1)[:4]:
        world.set_apps(name, 30)
    assert {move.source for move in world.play(900).moved(start)} >= {1}


def test_the_search_stops_once_the_pod_stays_up():
    world = with_a_bad_cluster(seconds=150)
    del world.bad["c3"]
    world.play(500)
    assert 1 < len(world.on(0)) < 6 and not any(c.reason or c.hold for c in world.report.clusters)


def test_a_bad_cluster_that_is_mended_is_let_go():
    world = with_a_bad_cluster()
    del world.bad["c3"]
    world.play(2400)
    assert not world.problems("Quarantined") and len(world.on(0)) > 3


def test_a_pod_that_dies_now_and_then_holds_no_cluster_that_came_to_it():
    world = even_fleet(1500)
    for shard in (1, 2):
        world.kill(shard)
    for _ in range(10):
        world.play(310).kill(0)
    assert sum(cluster.hold is not None for cluster in world.play(10).report.clusters) <= 1
    assert len(world.on(0)) < 6


# A leak, or the Node


def leaking():
    world = even_fleet(1500)
    world.leaks[1] = 0.2
    return world.play(2400)


def test_a_leak_is_charged_to_the_pod_and_moves_nothing():
    world = leaking()
    assert not world.moves() and world.reasons() == {"MemoryLeak"}
    assert world.cluster("c1").memory_mib == pytest.approx(45, rel=0.15)
    assert world.memory(1).mib > 700 and world.memory(1).measured
    assert [command[3:] for command in fixes(world, "MemoryLeak")] == [
        ["delete", f"pod/{CONTROLLER}-1"]
    ]


def test_a_kill_by_a_leak_is_called_that_and_moves_nothing():
    world = leaking()
    while not world.kills:
        world.play(60)
    assert "leak" in world.problems("MemoryLeak")[0] and "MemoryBurst" not in world.reasons()
    assert not world.play(4 * 3600).moves()


def test_a_restart_ends_the_word_of_a_leak():
    world = leaking()
    world.leaks.clear()
    world.start_pod(1)
    assert not world.play(60).reasons() and world.memory(1).mib < 420


def test_growth_that_stops_goes_to_the_clusters():
    world = even_fleet(1500, moves={"settleSeconds": 0})
    world.sizes["c1"] += 200
    assert not world.play(1500).moves()
    assert world.play(600).moves() and not world.state.strays
    assert "MemoryLeak" not in world.reasons()


def test_steady_growth_that_a_restart_does_not_end_was_no_leak():
    world = even_fleet(1000)
    while not world.kills:
        world.sizes |= {name: world.sizes[name] + 1 for name in world.on(1)}
        world.play(60)
    start = world.play(600).now
    assert world.moves() and not world.play(3600).killed(start) and world.all_reconciled()


def test_an_eviction_counts_as_a_kill_and_asks_for_a_request():
    world = even_fleet()
    world.evict(1)
    world.play(60)
    assert world.report.shards[1].health == "warning" and world.report.recommended_shards == 3
    assert "evicted" in world.problems("NodeMemory")[0] and not world.moves()
    assert [(each.kind, each.reason) for each in world.history.entries] == [("Killed", "Evicted")]
    (patch,) = fixes(world, "NodeMemory")
    assert patched(patch)["resources"].keys() == {"requests"}
    assert mib(patched(patch)["resources"]["requests"]["memory"]) > 730
    assert not world.play(1200).reasons() and not world.moves()


@pytest.mark.parametrize("shards", [[0], [0, 1]])
def test_a_kill_far_under_the_limit_is_put_down_to_the_node(shards):
    world = even_fleet(8192)
    for shard in shards:
        world.kill(shard)
    world.play(60)
    assert "memory request" in world.problems("NodeMemory")[0] and not world.moves()
    assert world.memory(0).mib < 420 and (world.memory(0).peak_mib or 0) < 500
    assert world.report.memory.needed_limit_mib == 8192


def test_the_node_is_not_blamed_where_the_request_is_the_limit():
    world = even_fleet(8192)
    world.set_pod(0, container=replace(world.pod(0).container, memory_request_mib=8192))
    world.kill(0)
    assert world.play(60).reasons() == {"OutOfMemory", "ShardCrashed"}


def test_fewer_shards_are_refused_after_a_kill_for_that_reason():
    world = even_fleet(8192, scaling={"mode": "Auto", "shards": 3})
    world.kill(0)
    world.set_policy(scaling={"shards": 2})
    assert "lately killed" in world.play(60).report.condition("Resizing").message
