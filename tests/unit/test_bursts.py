"""Pods are sized by their peak and their live heap, and no advice goes beyond the evidence."""

import json

import pytest
import yaml
from msgspec import convert

from ballast.decide.peaks import PEAK_SECONDS
from ballast.discovery.metrics import read_page
from ballast.discovery.workloads import PodSpec, controller_container, decode_pod
from ballast.model.capacity import GoSettings
from ballast.model.memory import MIB
from ballast.placement import solver
from ballast.views.configmaps import published
from ballast.views.gauges import GAUGES
from ballast.views.whatif import plan_text
from tests.generated.chart import ROOT
from tests.support.kubelet_world import KubeletWorld, even_fleet
from tests.unit.test_plan_command import fleet

KILLED_EARLIER = ROOT / "tests/data/cases/killed-earlier.yaml"

# Reading a pod


def page(**mib):
    names = {
        "resident": "process_resident_memory_bytes",
        "live": "go_gc_heap_live_bytes",
        "go_limit": "go_gc_gomemlimit_bytes",
    }
    lines = [f"{names.get(k, f'go_memstats_{k}_bytes')} {v * MIB:e}" for k, v in mib.items()]
    return "\n".join(lines + ["go_gc_gogc_percent 100"] * ("go_limit" in mib)).encode()


# A pod of Argo CD 3.5.1 under GOMEMLIMIT=408MiB, just after a release. Its kernel peak was 415.
TIGHT = {"resident": 470, "next_gc": 327, "sys": 473, "heap_sys": 445, "heap_released": 90}


def test_under_gomemlimit_a_pod_is_read_by_its_live_heap():
    sample = read_page(page(**TIGHT, live=200, heap_alloc=300, go_limit=408))
    assert sample.go == GoSettings(100, 408)
    assert (sample.memory_mib, sample.peak_mib) == pytest.approx((115 + 400, 408))


def test_an_older_release_is_read_by_what_it_has_allocated_and_by_its_spec():
    sample = read_page(page(**TIGHT, heap_alloc=230), GoSettings(100, 408))
    assert sample.memory_mib == pytest.approx(115 + 460)


@pytest.mark.parametrize("percent", [50, 100, 300])
def test_gogc_does_not_change_what_a_pod_is_taken_to_hold(percent):
    goal = 150 * (1 + percent / 100)
    text = page(resident=100 + goal, next_gc=goal, heap_sys=goal)
    assert read_page(text, GoSettings(percent)).memory_mib == pytest.approx(400)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ({}, GoSettings()),
        ({"GOMEMLIMIT": "2GiB", "GOGC": "50"}, GoSettings(50, 2048)),
        ({"GOMEMLIMIT": "536870912", "GOGC": "off"}, GoSettings(GoSettings.OFF, 512)),
        ({"GOMEMLIMIT": "off", "GOGC": "$(GC)"}, GoSettings()),
    ],
)
def test_go_settings_are_read_from_the_spec_as_go_reads_them(env, settings):
    container = {"env": [{"name": name, "value": value} for name, value in env.items()]}
    assert controller_container(convert({"containers": [container]}, PodSpec)).go == settings


def pod(limit="4Gi", **status):
    container = {"name": "c", "resources": {"limits": {"memory": limit}}}
    document = {"metadata": {"name": "p"}, "spec": {"containers": [container]}, "status": status}
    return decode_pod(json.dumps(document).encode())[1]


@pytest.mark.parametrize(("spec", "status"), [("4Gi", "1Gi"), ("1Gi", "4Gi")])
def test_while_a_resize_is_pending_the_lower_limit_counts(spec, status):
    running = {"name": "c", "resources": {"limits": {"memory": status}}}
    assert pod(spec, containerStatuses=[running]).container.memory_limit_mib == 1024


@pytest.mark.parametrize(
    ("reason", "code", "killed"),
    [("OOMKilled", 137, True), ("Error", 137, True), ("Error", 2, False)],
)
def test_an_unexplained_137_counts_as_a_kill(reason, code, killed):
    last = {"terminated": {"reason": reason, "exitCode": code}}
    assert pod(containerStatuses=[{"name": "c", "lastState": last}]).killed is killed


@pytest.mark.parametrize(("resource", "counts"), [("memory", True), ("ephemeral-storage", False)])
def test_only_an_eviction_for_memory_counts(resource, counts):
    message = f"The node was low on resource: {resource}. "
    assert bool(pod(phase="Failed", reason="Evicted", message=message)) is counts


# The prescription


def survives(world, limit, go_limit=None):
    start = world.now
    world.set_memory(limit, go_limit)
    world.play(120).release()
    return world.play(120).all_reconciled() and not world.killed(start)


def released(world):
    world.release()
    return world.play(900)


@pytest.mark.parametrize("seen", [False, True], ids=["before a burst", "after one"])
def test_both_limits_that_are_named_survive_a_restart_and_a_release(seen):
    world = released(even_fleet()) if seen else even_fleet()
    advice = world.report.memory
    tight = advice.with_go_mem_limit
    assert survives(world, advice.needed_limit_mib)
    assert survives(world, tight.limit_mib, tight.go_mem_limit_mib)


def test_after_a_burst_two_thirds_of_either_limit_is_too_little():
    advice = released(even_fleet()).report.memory
    tight = advice.with_go_mem_limit.limit_mib
    assert not survives(even_fleet(), round(advice.needed_limit_mib / 1.5))
    assert not survives(even_fleet(), round(tight / 1.5), round(0.85 * tight / 1.5))


def test_a_burst_that_is_smaller_than_the_allowance_lowers_the_advice_once_it_is_seen():
    world = even_fleet()
    world.burst, before = 60, world.report.memory.needed_limit_mib
    assert released(world).report.memory.needed_limit_mib < before - 250


def test_one_sync_after_another_is_no_release():
    world = even_fleet()
    before = world.report.memory.needed_limit_mib
    for _ in range(30):
        world.unsynced.update(["c0", "c1", "c2"])
        world.play(60)
    assert world.play(900).report.memory.needed_limit_mib >= before


def test_growth_counts_in_the_limit_before_it_is_charged_to_any_cluster():
    world = even_fleet()
    world.sizes["c1"] += 400
    assert survives(world, world.play(600).report.memory.needed_limit_mib)


def test_values_that_rely_on_the_present_gomemlimit_repeat_it():
    values = released(even_fleet(560, 476)).fleet_and_plan()[1].helm_values["controller"]
    limit = int(values["resources"]["limits"]["memory"].removesuffix("Mi"))
    assert survives(even_fleet(), limit, int(values["env"][0]["value"].removesuffix("MiB")))


def test_a_peak_outlasts_its_pod_and_the_operator_and_ends_after_a_month():
    world = even_fleet()
    world.burst = 900
    peak, needed = released(world).memory(0).peak_mib, world.report.memory.needed_limit_mib
    world.set_memory(None)
    world.restart_operator()
    world.play(1800)
    assert (world.memory(0).peak_mib, world.report.memory.needed_limit_mib) == (peak, needed)
    world.now += PEAK_SECONDS
    assert world.play(60).report.memory.needed_limit_mib < needed - 400


def test_clusters_that_have_left_a_pod_are_not_taken_for_a_burst():
    world = released(even_fleet())
    needed = world.report.memory.needed_limit_mib
    world.play(900)
    for name in world.on(0)[1:]:
        world.remove(name)
        del world.apps[name]
    assert world.play(3600).report.memory.needed_limit_mib <= needed


def test_no_failover_fills_a_pod_so_that_its_usual_burst_would_kill_it():
    world = released(even_fleet(900))
    world.break_pod(0)
    released(world.play(900))
    assert 0 < len(world.on(0)) < 6 and world.problems("NoRoom") and not world.kills


def test_a_failover_leaves_room_for_a_burst_that_is_only_assumed():
    world = even_fleet(900)
    world.break_pod(0)
    released(world.play(900))
    assert 0 < len(world.on(0)) < 6 and world.problems("NoRoom") and not world.kills


def test_a_failover_does_not_fill_a_pod_that_the_guessed_burst_would_kill_anyway():
    """The guess may be too high, and here it is."""
    world = even_fleet(680)
    world.burst = 250
    world.break_pod(0)
    released(world.play(900))
    assert len(world.on(0)) == 6 and world.problems("NoRoom") and not world.kills


def test_nothing_is_balanced_into_the_room_that_a_failover_may_take():
    world = even_fleet(2000)
    world.break_pod(0)
    world.play(900).set_apps(world.on(1)[0], 60)
    assert {move.reason for move in world.play(1800).moves()} == {"ShardCritical"}
    assert world.report.condition("Balanced").reason == "WaitingForShard"


def test_pods_that_a_burst_kills_after_a_failover_give_back_what_they_took():
    world = even_fleet(1100)
    before, world.burst = world.shards(), 650
    world.break_pod(0)
    assert not world.play(1800).on(0)
    released(world).play(1200)
    assert world.shards() == before and world.killed() == {1: 1, 2: 1}
    assert not any(world.unsynced[name] for name in world.on(1) + world.on(2))


def test_plan_prints_one_prescription_with_its_cost():
    _, plan = released(even_fleet()).fleet_and_plan()
    tight, text = plan.memory.with_go_mem_limit, plan_text(plan)
    values = yaml.safe_load(text[text.index("controller:\n") :].split("\n\n")[0])
    memory = {"memory": f"{tight.limit_mib}Mi"}
    assert values == plan.helm_values
    assert values["controller"] == {
        "replicas": 3,
        "resources": {"requests": memory, "limits": memory},
        "env": [{"name": "GOMEMLIMIT", "value": f"{tight.go_mem_limit_mib}MiB"}],
    }
    assert "more CPU" in text


def test_every_output_shows_the_peak_beside_the_limit():
    report = released(even_fleet(1000)).report
    peak = report.shards[0].memory.peak_mib
    assert peak == pytest.approx(726, abs=5)
    gauges = {gauge.name: dict(gauge.samples(report)) for gauge in GAUGES}
    assert gauges["shard_memory_peak_bytes"][0,] == peak * MIB
    data = next(iter(published(report)))[2]["data"]
    assert json.loads(data["memory.json"])["peakMiB"] == peak
    assert f"a limit of 1,000. Its peak is {peak}" in data["summary"]


# GOMEMLIMIT


def test_well_pods_under_gomemlimit_raise_no_problem_and_take_over_a_dead_shard():
    world = released(even_fleet(559, 470))
    assert not world.reasons() and world.memory(0).measured and world.memory(0).peak_mib <= 470
    world.break_pod(0)
    assert not released(world.play(900)).on(0) and not world.kills


def test_a_pod_that_is_about_to_thrash_has_no_room():
    world = even_fleet(4096, 290)
    world.break_pod(0)
    assert len(world.play(900).on(0)) == 6 and world.problems("NoRoom")
    assert world.report.memory.with_go_mem_limit.go_mem_limit_mib > 290
    assert "Raise the controller's GOMEMLIMIT" in world.problems("NoRoom")[0]


def test_what_a_kill_made_of_the_advice_ends_when_the_pods_show_better():
    world = even_fleet(700)
    world.release()
    blamed = world.play(300).report.memory.needed_limit_mib
    world.burst = 100
    world.set_memory(blamed)
    assert released(world.play(900)).report.memory.needed_limit_mib < 700


# Only what the evidence shows


def test_a_pod_that_has_doubled_is_measured_though_its_caches_are_always_young():
    world = KubeletWorld(2)
    world.cache_age = lambda seconds: seconds % 300
    world.place(**{f"c{n}": (n % 2, 4, 60) for n in range(8)})
    before = world.play(1800).memory(0).mib
    world.sizes |= dict.fromkeys(world.on(0), 150)
    assert world.play(420).memory(0).mib == pytest.approx(before + 360, rel=0.03)
    assert world.memory(0).measured


def test_a_figure_that_the_pod_contradicts_is_not_called_measured():
    world = even_fleet()
    world.set_policy(shardSettings=[{"shard": 0, "drain": True}])
    assert not world.play(30).memory(0).measured
    assert world.play(900).memory(0).measured


def test_an_old_kill_is_told_and_no_limit_under_it_is_named(ballast):
    told = ballast("doctor", KILLED_EARLIER).out
    assert "14 restarts" in told and "kill for memory" in told
    result = ballast("plan", KILLED_EARLIER, "-o", "json")
    assert "14 restarts" in result.err and result.json()["memory"]["neededLimitMiB"] == 2048


def test_an_estimate_gives_a_lower_bound_and_no_values(ballast):
    text = fleet(2, {"apps": 400, "shard": 0}, {"apps": 1, "shard": 1}, memory={"limitMiB": 400})
    result, said = (
        ballast("plan", "-", "-o", "json", stdin=text).json(),
        ballast("plan", "-", stdin=text).out,
    )
    assert result["memory"]["lowerBound"] and "helmValues" not in result
    assert result["memory"]["withGoMemLimit"] is None
    assert "lower bound" in " ".join(said.split()) and "More shards cannot help" not in said


def test_a_fleet_whose_clusters_cannot_move_is_not_said_to_survive_a_loss(ballast):
    clusters = [{"apps": 5, "shard": n, "memoryMiB": 50, "allowedShards": [n]} for n in range(2)]
    said = ballast("plan", "-", stdin=fleet(2, *clusters, memory={"limitMiB": 4096})).out
    assert "2 clusters cannot move" in " ".join(said.split()) and "survives" not in said


def test_the_loss_of_a_pod_that_was_just_killed_counts_like_any_other():
    world = even_fleet(2000)
    before = world.report.memory.failover_limit_mib
    for shard in (0, 1):
        world.kill(shard)
    assert world.play(30).report.memory.failover_limit_mib >= before


def test_pods_with_a_lower_limit_are_named():
    world = KubeletWorld(3, 4096)
    world.place(**{f"c{n}": (n % 2, 4, 100) for n in range(12)})
    world.limit = 300
    world.edit_workload(3, 3)
    world.start_pod(2)
    world.limit = 4096
    world.edit_workload(3, 3)
    for shard in range(3):
        labels = {"controller-revision-hash": world.workload.update_revision}
        world.set_pod(shard, labels=labels)
    message = world.play(1800).report.condition("Balanced").message
    assert "shard 2 (300 MiB)" in message and "maxLoadPercent" not in message


def test_a_fleet_that_cannot_fit_is_planned_no_more_often_than_one_that_can(monkeypatch):
    def plans(limit):
        world = KubeletWorld(4, limit)
        world.place(**{f"c{n}": (n % 4, 1 + n % 5, 30) for n in range(120)})
        world.play(900)
        runs, solve = [], solver._solve
        monkeypatch.setattr(solver, "_solve", lambda *given: runs.append(1) or solve(*given))
        world.step()
        monkeypatch.undo()
        return len(runs), bool(world.report.memory.missing_mib)

    assert (plans(4096), plans(1200)) == ((1, False), (1, True))
