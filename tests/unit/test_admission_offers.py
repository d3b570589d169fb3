"""What the admission policy is told, and what Ballast makes of the values that it gives."""

import base64

from msgspec.structs import replace

from ballast.views.status import policy_status
from tests.support.world import even
from tests.unit.test_ceiling import at_ceiling, settled, with_admission


def publish(world):
    policy = world.snapshot().policy
    status = policy_status(policy, world.report, world.now)
    world.inventory.policies.put("default", replace(policy, status=status))


def offers(world):
    return world.report.admission.shards


def test_admission_is_offered_no_shard_that_is_unready_or_drained():
    world = with_admission(settled(4))
    world.set_policy(shardSettings=[{"shard": 1, "drain": True}])
    world.set_pod(2, ready=False)
    world.run()
    assert [each.usable for each in offers(world)] == [True, False, False, True]
    assert {each.shard for each in offers(world) if each.has_room} in ({0}, {3}, {0, 3})


def test_admission_gives_new_clusters_to_a_warning_shard_only_if_no_shard_is_well():
    world = with_admission(even(3))
    world.set_pod(1, crash="Error")
    world.run()
    assert world.report.shards[1].health == "warning" and offers(world)[1].usable
    assert [each.has_room for each in offers(world)] == [True, False, True]
    world.set_pod(0, crash="Error")
    world.set_pod(2, crash="Error")
    world.run()
    assert [each.has_room for each in offers(world)] == [True, True, True]


def test_admission_remembers_the_shard_of_a_cluster_that_has_gone():
    world = with_admission(settled())
    shard = world.shards()["c0"]
    world.remove("c0")
    world.run()
    assert base64.b64encode(b"https://c0.invalid").decode() in offers(world)[shard].servers


def test_no_pod_is_stopped_while_admission_still_hands_out_its_shard():
    world = with_admission(at_ceiling())
    world.set_policy(scaling={"shards": 2})
    publish(world)
    world.play()
    assert "admission must stop" in world.resizing.message and len(world.ordinals()) == 3
    publish(world)
    world.play()
    assert len(world.ordinals()) == 2


def test_admission_outlasts_a_halt():
    world = with_admission(settled())
    publish(world)
    world.edit_workload(0, 3)
    assert not world.run().shards
    assert policy_status(world.snapshot().policy, world.report, world.now).admission


def test_an_admitted_shard_that_breaks_the_clusters_pin_is_corrected_outside_the_budget():
    world = settled()
    world.set_policy(moves={"maxPerInterval": 0})
    world.add("pinned", shard=0, ours=True, settings={"pin": 2})
    world.add("free", shard=0, ours=True)
    world.run()
    assert (world.shards()["pinned"], world.shards()["free"]) == (2, 0)


def test_turning_admission_on_ends_a_back_off():
    world = settled()
    for _ in range(4):
        world.set_shard("c0", None, "external-secrets")
        world.run()
    assert world.cluster("c0").hold == "Contested"
    assert with_admission(world).shards()["c0"] is not None


def test_opt_outs_and_servers_share_one_limit(monkeypatch):
    monkeypatch.setattr("ballast.decide.admission._MAX_SERVER_BYTES", 4 * 27)
    world = settled()
    for name in world.names[:3]:
        world.annotate(name, {"enabled": "false"})
    admission = with_admission(world).report.admission
    assert (len(admission.opted_out), sum(len(each.servers) for each in offers(world))) == (3, 1)
