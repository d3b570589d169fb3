"""Resizing under a ceiling, and by `spec.scaling.shards`."""

import random

import pytest

from ballast.model.messages import BallastError
from ballast.model.names import LOCAL_SERVER, REPLICAS_VARIABLE
from ballast.model.objects import ArgoResource, Ref
from ballast.whatif.release import plan_release
from tests.support.claims import where_argo_cd_runs
from tests.support.memory import MemoryWorld
from tests.support.resizing import AutoWorld
from tests.unit.test_plan_command import fleet

ALGORITHM = "controller.sharding.algorithm"


def variable(world):
    return int(world.workload.container.env[REPLICAS_VARIABLE].value)


def uids(world):
    return [world.pod(shard).uid for shard in world.ordinals()]


def settled(shards=3):
    world = AutoWorld(shards, apps=shards)
    world.play()
    return world


def at_ceiling(shards=3):
    world = settled(shards)
    world.set_policy(scaling={"ceiling": 32})
    world.play()
    assert (variable(world), world.resizing.reason) == (32, "RightSize")
    return world


def with_admission(world):
    world.configure("ballast-admission", {})
    world.run()
    return world


def test_auto_reaches_the_ceiling_from_unrecorded_clusters_with_one_rollout():
    world = AutoWorld(3, apps=3, scaling={"ceiling": 32})
    world.play()
    assert world.scales == [3] and variable(world) == 32
    assert not world.problems("ReplicaMismatch") and not world.report.holds("Degraded")
    assert "depend on Ballast being up" in world.problems("AdmissionOff")[0]
    assert not with_admission(world).report.problems


def test_three_to_five_to_two_restarts_no_pod_and_waits_for_no_other_sync():
    world = at_ceiling()
    before = uids(world)
    world.edit_apps(next(name for name, at in world.shards().items() if at == 0), 1, busy=True)
    for count in (5, 2):
        world.set_policy(scaling={"shards": count})
        world.play()
        assert set(world.shards().values()) == set(world.ordinals()) == set(range(count))
        assert uids(world)[:2] == before[:2] and variable(world) == 32
    assert not world.said("ShardUnready") and not world.report.holds("Degraded")


def test_a_new_pod_that_is_still_starting_is_no_fault():
    world = at_ceiling()
    world.set_policy(scaling={"shards": 4})
    world.run(30)
    assert world.resizing.reason == "RollingOut" and not world.report.holds("Degraded")


@pytest.mark.parametrize(("ceiling", "after"), [(None, 3), (64, 64), (2, 2)])
def test_the_variable_follows_a_ceiling_that_is_changed_or_removed(ceiling, after):
    world = at_ceiling()
    world.set_policy(scaling={"ceiling": ceiling})
    world.run()
    assert not world.problems("ReplicaMismatch")
    world.play()
    assert variable(world) == after and len(world.scales) == 2
    assert world.resizing.reason == "RightSize"


def test_a_count_changed_by_hand_works_under_a_ceiling():
    world = at_ceiling()
    world.set_policy(scaling={"mode": "Recommend"})
    for count in (5, 2):
        world.edit_workload(count, 32)
        while world.roll_one():
            pass
        world.run(120)
        assert set(world.shards().values()) == set(range(count))
        assert not world.report.holds("Degraded")


def test_outside_auto_status_says_what_to_do_and_nothing_is_patched():
    world = settled()
    world.set_policy(scaling={"mode": "Recommend", "ceiling": 32, "shards": 5})
    world.play()
    assert not world.scales and f"{REPLICAS_VARIABLE}=32" in world.problems("CeilingNotInEffect")[0]
    assert world.resizing.reason == "NotAuto" and "not Auto" in world.resizing.message


def test_a_ceiling_that_is_removed_outside_auto_leaves_a_mismatch():
    world = at_ceiling()
    world.set_policy(scaling={"mode": "Recommend", "ceiling": None})
    world.run()
    assert world.problems("ReplicaMismatch")


def test_a_reverted_variable_is_not_fought_over():
    world = at_ceiling()
    world.scale(3)
    world.play()
    assert world.resizing.reason == "Reverted" and world.scales == [3]
    assert "was reset from the ceiling, 32" in world.resizing.message


def test_a_count_that_is_lost_with_its_policy_is_not_replaced_by_the_recommendation():
    world = settled()
    world.set_policy(scaling={"shards": 5})
    world.play()
    world.policy_uid = "made-again"
    world.set_policy(scaling={"shards": None})
    world.play()
    assert world.scales == [5] and "--replicas=5" in world.problems("ScaleIgnored")[0]
    for asked in (5, None):
        world.set_policy(scaling={"shards": asked})
        world.play()
    assert world.scales == [5, 3] and not world.problems("ScaleIgnored")


@pytest.mark.parametrize(("asked", "count"), [(5, 5), (1, 2), (50, 6)])
def test_an_asked_count_needs_no_ceiling_and_no_stabilizing_and_keeps_to_the_limits(asked, count):
    world = settled()
    slow = {"upStabilizationSeconds": 3600, "downStabilizationSeconds": 3600}
    world.set_policy(scaling={"shards": asked, "minShards": 2, "maxShards": 6, **slow})
    world.play()
    assert world.scales == [count] and variable(world) == count
    assert f"asks for {asked}" in world.resizing.message and world.report.recommended_shards == 3
    assert bool(world.problems("ScaleIgnored")) == (asked != count)


def test_an_asked_count_that_cannot_hold_the_memory_is_refused():
    world = MemoryWorld(3, 1000)
    world.place(**{f"c{n}": (n, 10, 450) for n in range(3)})
    world.scrape(2)
    world.set_policy(scaling={"mode": "Auto", "shards": 2})
    world.scrape(2)
    assert "memory takes 3 shards" in world.problems("ResizeBlocked")[0] and not world.moves()


def _under_argocd_operator(world):
    world.change_workload(owner="example")
    world.inventory.argo_resources.put("example", ArgoResource(Ref("ArgoCD", "example"), 1, 3))


def _hashing_consistently(world):
    world.configure("argocd-cmd-params-cm", {ALGORITHM: "consistent-hashing"})


ORPHANING = {
    "may not write the shard of frozen": lambda world: world.add("frozen", 1, immutable=True),
    "may not write the shard of left": lambda w: w.add("left", 1, settings={"enabled": "false"}),
    "the local cluster": _hashing_consistently,
    "argocd-operator": _under_argocd_operator,
}


@pytest.mark.parametrize("cause", ORPHANING)
def test_a_ceiling_that_would_orphan_something_is_refused(cause):
    world = settled()
    ORPHANING[cause](world)
    world.set_policy(scaling={"ceiling": 32, "shards": 3})
    world.run(600)
    assert not world.scales and cause in world.problems("CeilingRefused")[0]
    assert world.resizing.reason == "Blocked" and world.report.holds("Degraded")


@pytest.mark.parametrize("disproved", [False, True])
def test_a_ceiling_is_refused_once_the_pods_have_disproved_the_algorithm(disproved):
    """The settings say legacy, which would keep the local cluster on shard 0."""
    world = AutoWorld(3, apps=3)
    offset = 1 if disproved else 0
    runs_on = {name: (where_argo_cd_runs(world, name) + offset) % 3 for name in world.names}
    world.scrape({n: [name for name in world.names if runs_on[name] == n] for n in range(3)})
    world.run(5)
    world.scrapes = {}
    world.set_policy(scaling={"ceiling": 32})
    world.play()
    assert variable(world) == (3 if disproved else 32)
    if disproved:
        (refused,) = world.problems("CeilingRefused")
        assert "which Ballast cannot see, may put the local cluster" in refused


def test_what_names_its_own_shard_is_no_obstacle():
    world = settled()
    _hashing_consistently(world)
    world.add("local", shard=0, server=LOCAL_SERVER)
    world.add("frozen", 1, shard=1, immutable=True)
    world.set_policy(scaling={"ceiling": 32, "shards": 3})
    world.play()
    assert variable(world) == 32


def test_a_ceiling_is_not_safe_while_nothing_is_written():
    world = at_ceiling()
    world.set_policy(suspend=True)
    world.run()
    assert "not safe" in world.problems("CeilingRefused")[0]


def test_an_opt_out_keeps_its_shard_under_a_ceiling_and_gets_it_back_if_it_is_dropped():
    world = at_ceiling()
    before = world.shards()
    for name in world.names:
        world.annotate(name, {"enabled": "false"})
    world.play()
    assert len(world.problems("ReleaseWithheld")) == 10 and world.shards() == before
    world.set_shard("c0", None)
    world.run()
    assert world.shards() == before


def test_release_refuses_under_a_ceiling_even_once_the_policy_is_gone():
    world = at_ceiling()
    world.inventory.policies.put("default", None)
    with pytest.raises(BallastError, match="ceiling of 32"):
        plan_release(world.snapshot(), world.now)


@pytest.mark.parametrize("seed", range(12))
def test_no_order_of_ceilings_counts_and_crashes_orphans_a_cluster(seed):
    rng, world = random.Random(seed), settled()
    for _ in range(120):
        if rng.random() < 0.1:
            wish = {"ceiling": rng.choice([None, 4, 32]), "shards": rng.choice([None, 2, 3, 5])}
            world.set_policy(scaling=wish)
        world.step(crash_after=rng.choice([None, None, None, 0, 1]))
        world.check()
        if rng.random() < 0.6:
            world.roll_one()
            world.check()
        world.now += rng.choice([1, 20])
        world.reconcile()
    world.set_policy(scaling={"ceiling": 32, "shards": 4})
    world.play(1200)
    assert (world.ordinals(), variable(world)) == ([0, 1, 2, 3], 32)


@pytest.mark.parametrize(
    ("more", "caches", "words"),
    [
        ({}, 20, "rebuilds 16 caches, and the moves build 4 more"),
        ({"ceiling": 32}, 4, "no pod restarts"),
    ],
)
def test_a_plan_says_which_caches_another_shard_rebuilds(ballast, more, caches, words):
    text = fleet(3, *({"apps": 6, "shard": n % 3} for n in range(16)), **more)
    plan = ballast("plan", "-", "--shards", 4, "-o", "json", stdin=text).json()
    assert plan["summary"]["cachesBuilt"] == caches and words in plan["notes"][0]


@pytest.mark.parametrize(("shards", "ceiling"), [(1, 3), (2, 3), (5, 5)])
def test_the_ceiling_that_a_plan_suggests_covers_both_shard_counts(ballast, shards, ceiling):
    text = fleet(3, *({"apps": 6, "shard": n % 3} for n in range(16)))
    plan = ballast("plan", "-", "--shards", shards, "-o", "json", stdin=text).json()
    assert f"spec.scaling.ceiling at {ceiling} or above" in plan["notes"][0]


@pytest.mark.parametrize("start", [at_ceiling, settled])
def test_a_scale_up_whose_pod_never_starts_is_undone_by_asking_for_the_old_count(start):
    world = start()
    before = uids(world)
    world.set_policy(scaling={"shards": 5})
    world.run(60)
    world.roll_one()
    world.set_pod(3, ready=False)
    world.run(3600)
    assert world.resizing.reason == "RolloutStuck"
    world.set_policy(scaling={"shards": 3})
    for _ in range(5):
        world.run(60, each=world.check)
        world.reconcile()
    assert world.workload.replicas == 3 and uids(world)[:3] == before


def test_a_count_changed_by_hand_after_reaching_the_ceiling_is_no_revert():
    world = at_ceiling()
    world.edit_workload(4, 32)
    world.run()
    assert not world.problems("ResizeReverted")


def test_a_cluster_without_an_owner_does_not_keep_the_ceiling_in_place():
    world = at_ceiling()
    world.set_policy(scaling={"shards": 3})
    for n in range(3):
        world.add(f"frozen{n}", immutable=True)
    world.run()
    assert world.problems("NoOwner")
    world.set_policy(scaling={"ceiling": None})
    world.run(120)
    assert variable(world) == 3


def test_a_contested_cluster_is_not_left_without_an_owner_for_long():
    world = at_ceiling()
    before = world.shards()
    for _ in range(4):
        for name in world.names:
            world.set_shard(name, None, "external-secrets")
        world.run()
    assert world.problems("Contested")
    world.run(20)
    assert all(world.cluster(name).applied is not None for name in world.names)
    assert sum(world.shards()[name] == before[name] for name in before) > 5


def test_a_reverted_resize_that_is_then_made_by_hand_is_no_longer_reported():
    world = settled()
    world.set_policy(scaling={"shards": 4})
    world.play()
    world.scale(3)
    world.play()
    assert world.resizing.reason == "Reverted"
    world.edit_workload(4, 4)
    world.run()
    assert world.resizing.reason == "RollingOut" and not world.problems("ResizeReverted")
