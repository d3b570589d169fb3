"""Where Auto only recommends, and how it backs off from a revert."""

import pytest
from msgspec.structs import replace

from ballast.model.messages import timestamp
from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.objects import ArgoResource, Ref, Variable
from ballast.model.snapshot import Refusal
from tests.support.claims import owners
from tests.support.resizing import AutoWorld
from tests.support.world import CONTROLLER, START, server_of

LOCAL = "https://kubernetes.default.svc"
DAY = 24 * 3600


def with_container(world, **fields):
    world.change_workload(container=replace(world.workload.container, **fields))


def as_deployment(world, env):
    with_container(world, env=env)
    deployment = replace(world.workload, ref=Ref("Deployment", CONTROLLER))
    world.inventory.deployments.put(CONTROLLER, deployment)
    world.inventory.statefulsets.put(CONTROLLER, None)


def dynamic(world):
    as_deployment(world, {"ARGOCD_ENABLE_DYNAMIC_CLUSTER_DISTRIBUTION": Variable("true")})


def value_from(world):
    world.configure("counts", {"shards": "1"})
    with_container(world, env={REPLICAS_VARIABLE: Variable(None, "counts", "shards")})


def env_from(world):
    world.configure("counts", {REPLICAS_VARIABLE: "1"})
    with_container(world, env={}, env_from=(("counts", ""),))


def no_workload(world):
    world.inventory.statefulsets.put(CONTROLLER, None)
    world.set_policy(shards=1)


def under_operator(world, obstacle=""):
    world.change_workload(owner="example")
    resource = ArgoResource(Ref("ArgoCD", "example"), 1, world.workload.replicas, obstacle)
    world.inventory.argo_resources.put("example", resource)


def assert_only_recommends(world, shards, cause):
    world.run(600)
    assert not world.scales and world.report.recommended_shards == shards
    assert world.resizing.reason == "Blocked" and cause in world.resizing.message
    assert world.report.holds("Degraded") and world.problems("ResizeBlocked")
    assert not any(shard.draining for shard in world.report.shards)


WORKLOADS = {
    "dynamic distribution": dynamic,
    "no shard numbers": lambda world: as_deployment(world, {}),
    "valueFrom": value_from,
    "envFrom": env_from,
    "the same shard": lambda w: with_container(w, env={"ARGOCD_CONTROLLER_SHARD": Variable("0")}),
    "OnDelete": lambda world: world.change_workload(rolls_itself=False),
    "differ": lambda world: world.edit_workload(replicas=1, variable=2),
    "no controller workload": no_workload,
    "cannot be read": lambda world: world.change_workload(owner="example"),
    "dynamicScalingEnabled": lambda world: under_operator(world, "dynamicScalingEnabled is on"),
}


@pytest.mark.parametrize("cause", WORKLOADS)
def test_a_workload_that_cannot_be_resized_safely_is_left_alone(cause):
    world = AutoWorld(1, apps=4)
    WORKLOADS[cause](world)
    assert_only_recommends(world, 4, cause)


def test_an_obstacle_is_only_advice_until_a_resize_is_needed():
    world = AutoWorld(1, apps=1)
    value_from(world)
    world.run(60)
    assert world.resizing.reason == "Blocked" and not world.report.holds("Degraded")


@pytest.mark.parametrize(
    "fields", [{"immutable": True}, {"labels": {"ballast.dev/enabled": "false"}}]
)
@pytest.mark.parametrize("stays", [True, False])
def test_a_cluster_that_cannot_be_pinned_blocks_only_if_it_would_change_owner(fields, stays):
    def owner(count, uid):
        return owners(dict.fromkeys(range(count), count), None, uid)

    uid = next(u for u in map(str, range(99)) if (owner(2, u) == owner(5, u)) == stays)
    world = AutoWorld(2, apps=4)
    world.add("loose", apps=5, **fields)
    world.edit("loose", uid=uid)
    if stays:
        world.play()
        assert world.scales == [5]
    else:
        assert_only_recommends(world, 5, "loose cannot be recorded")


@pytest.mark.parametrize("algorithm", ["legacy", "round-robin", "consistent-hashing"])
def test_the_local_cluster_blocks_only_under_consistent_hashing(algorithm):
    world = AutoWorld(2, apps=4)
    world.configure("argocd-cmd-params-cm", {"controller.sharding.algorithm": algorithm})
    world.set_apps("local", 5, server=LOCAL)
    if algorithm == "consistent-hashing":
        assert_only_recommends(world, 5, "in-cluster cannot be recorded")
    else:
        world.run(60)
        assert world.scales == [5]


def test_a_stray_value_that_the_new_count_would_make_valid_blocks():
    world = AutoWorld(2, apps=4)
    world.add("stray", apps=5, shard=3, immutable=True)
    assert_only_recommends(world, 5, "stray cannot be recorded")


def test_conflicting_pins_block_if_either_is_on_a_departing_shard():
    world = AutoWorld(5, apps=2)
    world.add("twin-a", apps=5, shard=4)
    world.add("twin-b", shard=0, server=server_of("twin-a"))
    assert_only_recommends(world, 3, "cannot be recorded")


def test_a_refused_pin_blocks():
    world = AutoWorld(2, apps=5)
    world.refusing = {server_of(name): lambda now: Refusal("403", now + 60) for name in world.names}
    assert_only_recommends(world, 5, "cannot be recorded")


@pytest.mark.parametrize(
    "how",
    [
        {"shard": 4},
        {"settings": {"pin": 4}},
        {"settings": {"allowed-shards": "3,4"}},
        {"shard": 4, "ours": True, "settings": {"hold-until": timestamp(START + DAY)}},
    ],
)
def test_a_pin_on_a_departing_shard_blocks_until_it_is_removed(how):
    world = AutoWorld(5, apps=2)
    world.add("fixed", apps=5, **how)
    assert_only_recommends(world, 3, "keeps fixed on a departing shard")
    world.annotate("fixed", {"pin": 1})
    world.set_shard("fixed", 1)
    world.play()
    assert world.scales == [3]


def test_a_budget_of_zero_blocks_a_drain():
    world = AutoWorld(5, apps=3, moves={"maxPerInterval": 0})
    world.set_shard("c0", 4, "ballast")
    assert_only_recommends(world, 3, "maxPerInterval is 0")


def test_a_count_that_argocd_operator_has_yet_to_pass_on_is_a_rollout():
    world = AutoWorld(2, apps=5)
    under_operator(world)
    resources = world.inventory.argo_resources
    resources.put("example", replace(resources["example"], shards=3))
    world.run(600)
    assert world.resizing.reason == "RolloutInProgress" and not world.scales


def resized():
    world = AutoWorld(2, apps=5)
    world.play()
    assert world.scales == [5]
    return world


@pytest.mark.parametrize(
    ("after", "replicas", "variable"), [(0, 2, 2), (7 * DAY, 2, 2), (0, 3, 3), (0, 2, 5), (0, 5, 2)]
)
def test_a_revert_is_not_fought(after, replicas, variable):
    world = resized()
    world.now += after
    world.edit_workload(replicas, variable)
    while world.roll_one():
        world.run(1)
    world.run(1800)
    assert world.scales == [5] and world.resizing.reason == "Reverted"
    assert "ignoreDifferences" in world.problems("ResizeReverted")[0]
    assert max(world.shards().values()) < min(replicas, variable)


def test_a_revert_while_the_operator_was_down_is_seen():
    world = AutoWorld(2, apps=5)
    while not world.step(crash_after=100).scale:
        world.now += 1
    world.edit_workload(5, 5)
    world.scale(2)
    world.run(600)
    assert world.resizing.reason == "Reverted" and not world.scales


@pytest.mark.parametrize("ending", ["a day", "a policy change", "the remedy", "less load"])
def test_the_back_off_ends(ending):
    world = resized()
    world.scale(2)
    world.run(60)
    if ending == "a day":
        world.now += DAY
        world.reconcile()
    elif ending == "a policy change":
        world.set_policy(scaling={"maxShards": 9})
    elif ending == "the remedy":
        world.scale(5)
    else:
        world.need(2)
    world.play()
    assert world.resizing.reason == "RightSize" and not world.problems("ResizeReverted")
    assert world.workload.replicas == (2 if ending == "less load" else 5)


def test_scaling_by_hand_outside_auto_is_no_revert():
    world = resized()
    world.set_policy(scaling={"mode": "Recommend"})
    world.run()
    world.scale(6)
    world.set_policy(scaling={"mode": "Auto"})
    world.play()
    assert world.scales == [5, 5]


@pytest.mark.parametrize(("shard", "scales"), [(0, [2]), (2, [])])
def test_a_budget_of_nothing_stops_a_scale_down_only_if_a_cluster_has_to_move(shard, scales):
    world = AutoWorld(3, apps=3)
    world.set_policy(moves={"maxPerInterval": 0}, scaling={"shards": 2})
    for name in world.names:
        world.set_shard(name, shard, "ballast")
    world.play()
    assert world.scales == scales and bool(world.problems("ResizeBlocked")) != bool(scales)
