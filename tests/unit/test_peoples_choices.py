"""A person's explicit choice wins, and one failing write holds up no other."""

import pytest

from ballast.decide.other_writers import remedy
from ballast.model.names import FALSE_PIN, RETRY
from ballast.model.report import Restriction, Wait
from ballast.model.snapshot import Refusal
from ballast.whatif.release import plan_release
from tests.support.claims import where_argo_cd_runs
from tests.support.objects import read, secret
from tests.support.world import UNPACED, World, even, server_of


@pytest.mark.parametrize(
    ("operation", "part", "declared"),
    [("Apply", "f:stringData", True), ("Apply", "f:data", True), ("Update", "f:data", False)],
)
def test_a_server_side_apply_declares_the_shard(operation, part, declared):
    document = secret("a", shard=1)
    document["metadata"]["managedFields"] = [
        {"manager": "ballast", "operation": "Update", "fieldsV1": {"f:data": {"f:shard": {}}}},
        {"manager": "helm", "operation": operation, "fieldsV1": {part: {"f:shard": {}}}},
    ]
    assert read(document).clusters[0].secrets[0].shard_declared is declared


@pytest.mark.parametrize("value", [0, 1])
def test_a_declared_shard_is_a_pin_even_where_ballast_owns_the_key(value):
    world = even(2, moves=UNPACED)
    world.set_shard("c0", value, "ballast")
    world.edit("c0", shard_declared=True)
    world.set_policy(shardSettings=[{"shard": value, "drain": True}])
    world.run(600)
    assert world.shards()["c0"] == value and world.cluster("c0").hold is Restriction.HAND_SET
    assert "c0" not in [each.name for each in plan_release(world.snapshot(), world.now)]


def test_a_fight_over_an_adopted_declaration_has_a_limit():
    world = even(2, moves=UNPACED, adoptExisting=True, shardSettings=[{"shard": 0, "drain": True}])
    for _ in range(20):
        world.set_shard("c0", 0, "ballast")
        world.edit("c0", shard_declared=True)
        world.run(5)
    assert world.cluster("c0").hold is Restriction.CONTESTED
    assert sum(server == server_of("c0") for _, server, _ in world.writes) == 4


def test_one_of_two_shards_fails_over():
    world = even(2)
    world.set_pod(1, ready=False)
    world.run(400)
    assert world.loads() == {0: 20} and not world.problems("Frozen")


def frozen():
    world = even(4)
    for shard in (0, 1):
        world.set_pod(shard, ready=False)
    world.run(400)
    assert world.problems("Frozen") and not world.writes
    return world


def test_a_drain_acts_despite_a_freeze():
    world = frozen()
    world.edit_apps("c0", 1, busy=True)
    world.set_policy(shardSettings=[{"shard": 0, "drain": True}])
    world.run(5)
    assert world.loads() == {1: 10, 2: 15, 3: 15}


def test_a_pin_acts_despite_a_freeze():
    world = frozen()
    world.annotate("c0", {"pin": 3})
    world.run(5)
    assert [(server, shard) for _, server, shard in world.writes] == [(server_of("c0"), 3)]


@pytest.mark.parametrize("down_for", [10, 400])
def test_a_removed_shard_is_not_put_back_on_a_pod_that_cannot_run_it(down_for):
    world = even(3, moves={"maxPerInterval": 0})
    name = next(n for n, at in world.shards().items() if at != where_argo_cd_runs(world, n))
    dead = world.shards()[name]
    world.set_pod(dead, ready=False)
    world.run(down_for)
    world.set_shard(name, None)
    world.run(400)
    assert [shard for _, _, shard in world.writes] == [where_argo_cd_runs(world, name)]


def test_a_restore_waits_for_a_pod_that_is_only_restarting():
    world = even(3)
    world.set_pod(0, ready=False)
    world.set_shard("c0", None)
    world.run(10)
    assert world.cluster("c0").waiting.reason is Wait.TARGET_UNREADY
    world.set_pod(0)
    assert world.run() and world.shards()["c0"] == 0


def test_a_half_written_record_is_finished_ahead_of_the_others():
    world = World(1, moves={"pinsPerSecond": 1})
    world.add("a", apps=1)
    world.add("copy", server=server_of("a"))
    world.step(crash_after=1)
    world.step()
    assert world.shards() == {"a": 0, "copy": 0}


def test_an_annotation_ends_a_back_off():
    world = even(2)
    for _ in range(4):
        world.set_shard("c0", None, "external-secrets")
        world.run(1)
    assert f"secret c0 {RETRY}=" in world.problems("Contested")[0]
    marked = read(secret("c0", {RETRY: "1"})).clusters[0].secrets[0]
    world.edit("c0", retry=marked.retry, annotations=marked.annotations)
    assert not world.run(1).problems and world.said("Restored")[3:]


@pytest.mark.parametrize(
    ("manager", "from_git"),
    [("argocd-controller", True), ("helm", True), ("argocd-clusterprofile-syncer", False)],
)
def test_only_a_tool_that_applies_manifests_is_told_to_edit_them(manager, from_git):
    assert ("Git" in remedy(manager)) is from_git


def test_moves_that_keep_failing_give_their_place_in_the_budget_to_others():
    world = World(2, moves={"maxPerInterval": 5}, shardSettings=[{"shard": 0, "drain": True}])
    failing, sound = dict.fromkeys("abcde", 9), dict.fromkeys("vwxyz", 1)
    world.add_all(failing | sound, 0)

    def refuse(server):
        def answer(now):
            attempts = world.refusals[server].attempts + 1 if server in world.refusals else 1
            return Refusal("500", now + min(60, 2**attempts), False, attempts)

        return answer

    world.refusing = {server_of(name): refuse(server_of(name)) for name in failing}
    world.run(180)
    assert world.shards() == dict.fromkeys(failing, 0) | dict.fromkeys(sound, 1)
    world.refusing = {}
    assert world.run(300).shards[0].drained


def test_an_opt_out_beside_an_automatic_scale_down_names_the_cluster():
    world = even(3, moves=UNPACED | {"maxPerInterval": 1})
    name = next(n for n, at in world.shards().items() if at == 2)
    scaling = {"mode": "Auto", "maxShards": 2, "downStabilizationSeconds": 0}
    while where_argo_cd_runs(world, name) != 2:
        world.edit(name, uid=world.inventory.secrets[name].uid + "0")
    world.annotate(name, {"enabled": "false"})
    world.set_policy(scaling=scaling)
    world.run(900)
    assert name in world.problems("ResizeBlocked")[0]


def declaring(world, text):
    world.set_shard("h", text, "helm")
    world.edit("h", shard_declared=True)
    world.run(10)


@pytest.mark.parametrize("text", ["", "7"])
def test_a_manifest_that_declares_no_valid_shard_pins_nothing(text):
    world = even(3, moves=UNPACED)
    world.add("h", apps=5)
    declaring(world, text)
    first = world.shards()["h"]
    world.set_pod(first, ready=False)
    world.run(600)
    assert world.shards()["h"] not in (first, None) and not world.cluster("h").hold

    chosen = 3 - first - world.shards()["h"]
    declaring(world, str(chosen))
    assert (world.cluster("h").hold, world.shards()["h"]) == (Restriction.HAND_SET, chosen)


def test_a_manifest_that_keeps_declaring_no_valid_shard_is_not_fought():
    world = even(3, moves=UNPACED)
    world.add("h", apps=5)
    for _ in range(20):
        declaring(world, "")
    assert sum(server == server_of("h") for _, server, _ in world.writes) == 4
    assert world.problems("Contested")


@pytest.mark.parametrize(
    ("applied", "declared"),
    [
        ('{"stringData":{"shard":"1"}}', True),
        ('{"data":{"shard":"MQ=="}}', True),
        ('{"stringData":{"shard":"0"}}', False),
        ('{"stringData":{"shard":', False),
    ],
)
def test_a_client_side_apply_declares_the_shard_that_is_there(applied, declared):
    document = secret("a", {"kubectl.kubernetes.io/last-applied-configuration": applied}, shard=1)
    assert read(document).clusters[0].secrets[0].shard_declared is declared


def test_an_opt_out_keeps_its_shard_while_argo_cd_may_hash_it_to_a_missing_pod():
    world = even(3)
    before = world.shards()
    world.configure("argocd-cmd-params-cm", {"controller.sharding.algorithm": "round-robin"}, 2e9)
    world.edit_workload(3, 4)
    for shard in range(3):
        world.start_pod(shard)
    world.annotate("c1", {"enabled": "false"})
    world.run(600)
    assert world.shards()["c1"] == before["c1"]
    assert "exactly one owner" in world.problems("ReleaseWithheld")[0]


@pytest.mark.parametrize("where", ["annotations", "labels"])
def test_the_shard_annotation_that_argo_cd_does_not_read_is_called_out(where):
    marked = secret("a")
    marked["metadata"][where] = {**(marked["metadata"][where] or {}), FALSE_PIN: "2"}
    world = even(3)
    world.add("a", 1, false_pin=read(marked).clusters[0].secrets[0].false_pin)
    world.run()
    (told,) = world.problems("FalsePin")
    assert "Secret a" in told and "ballast.dev/pin" in told
