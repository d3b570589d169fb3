"""What cluster owners may ask for, in which order, and what happens to a mistake."""

import pytest

from ballast.model.messages import timestamp
from ballast.model.names import PREFIX
from ballast.model.placement import Reason
from ballast.model.report import Restriction, Wait
from ballast.model.settings import Override
from ballast.views.report import explanation
from tests.support.claims import where_argo_cd_runs
from tests.support.world import UNPACED, World, server_of

ENABLED = f"{PREFIX}enabled"


def trio(**spec):
    world = World(3, **{"moves": UNPACED, **spec})
    world.add_all({"a": 5, "b": 5, "c": 5}, shard={"a": 0, "b": 1, "c": 2})
    world.run(0)
    return world


def override(world, name, seconds=600, **values):
    world.overrides += tuple(
        Override(server_of(name), key.replace("_", "-"), text, world.now + seconds, "incident")
        for key, text in values.items()
    )


def test_a_declared_load_is_planned_in_place_of_the_application_count():
    world = trio()
    world.add("d", apps=5, shard=0, ours=True)
    world.annotate("a", {"load": "900"})
    world.run(0)
    assert (world.cluster("a").load, world.cluster("a").signals.applications) == (900, 5)
    assert list(world.shards().values()).count(world.shards()["a"]) == 1


def test_opting_in_goes_one_cluster_at_a_time():
    world = World(3, moves=UNPACED, discovery={"optIn": True})
    world.add_all({"a": 5, "b": 5, "c": 5})
    world.run(60)
    assert not world.writes and world.cluster("a").hold is Restriction.UNMANAGED
    world.edit("b", labels={ENABLED: "True"})
    world.run(60)
    assert {server for _, server, _ in world.writes} == {server_of("b")}


def test_an_unmanaged_cluster_weighs_where_argo_cd_runs_it():
    world = World(2, moves=UNPACED, memory={"enabled": False})
    world.add("theirs", apps=40, labels={ENABLED: "false"})
    world.run(0)
    there = world.cluster("theirs").applied
    world.add_all({f"c{number}": 10 for number in range(4)})
    world.run(60)
    assert world.report.shards[there].load == 40 and world.loads() == {None: 40, 1 - there: 40}


def test_opting_out_releases_the_value_under_the_budget():
    world = World(3, moves={"maxPerInterval": 1}, maxLoadPercent=1000)
    for name in "abc":
        world.add(name, apps=1)
        world.set_shard(name, (where_argo_cd_runs(world, name) + 1) % 3, "ballast")
        world.edit(name, labels={ENABLED: "false"})
    for released in (1, 2, 3):
        world.run(0 if released == 1 else 60)
        assert list(world.shards().values()).count(None) == released
        waits = [cluster.waiting.reason for cluster in world.report.clusters if cluster.waiting]
        assert waits == [Wait.BUDGET] * (3 - released)
    assert [move.reason for move in world.moves()] == [Reason.OPT_OUT] * 3


def test_opting_out_leaves_a_hand_set_value():
    world = trio()
    world.add("d", shard=2, labels={ENABLED: "false"})
    world.run(600)
    assert world.shards()["d"] == 2


def test_a_pin_moves_a_cluster_and_keeps_it_through_a_drain():
    world = trio()
    world.annotate("a", {"pin": 2})
    world.set_policy(shardSettings=[{"shard": 2, "drain": True}])
    world.run(60)
    assert world.shards()["a"] == 2 != world.shards()["c"]


def test_a_cluster_stays_within_its_allowed_shards():
    world = trio()
    world.annotate("a", {"allowed-shards": "1-2"})
    for number in range(8):
        world.add(f"new{number}", apps=5, settings={"allowed-shards": "2"})
    world.run(60)
    shards = world.shards()
    assert shards["a"] in (1, 2) and {shards[f"new{number}"] for number in range(8)} == {2}


def test_a_groups_members_are_kept_apart_however_its_name_is_typed():
    world = World(3, moves=UNPACED, maxLoadPercent=1000)
    world.add_all({"x": 20, "y": 20}, shard={"x": 1, "y": 2})
    for name, group in {"a": "payments", "b": "Payments", "c": " PAYMENTS\n"}.items():
        world.add(name, apps=1, shard=0, ours=True, settings={"group": group})
    world.run(60)
    assert {world.shards()[name] for name in "abc"} == {0, 1, 2}


def test_a_hold_expires():
    world = trio()
    world.annotate("a", {"hold-until": timestamp(world.now + 500)})
    world.set_policy(shardSettings=[{"shard": 0, "drain": True}])
    world.run(499)
    assert world.shards()["a"] == 0 and world.cluster("a").hold is Restriction.HELD
    world.run(1)
    assert world.shards()["a"] != 0


def test_foreign_keys_are_ignored_and_an_unknown_one_gets_a_suggestion():
    world = trio()
    world.edit("b", labels={"example.com/load": "x", "load": "x", "not.ballast.dev/pin": "x"})
    world.annotate("a", {"laod": "9", "Pin": "1", "allowedShards": "1", "group": "g"})
    world.run(0)
    suggested = {problem.rpartition("/")[2] for problem in world.problems("UnknownSetting")}
    assert suggested == {"load?", "pin?", "allowed-shards?"}
    assert world.cluster("a").settings.group == "g" and not world.cluster("b").problems


def test_a_flood_of_unknown_keys_gives_a_few_warnings():
    world = trio()
    world.annotate("a", {f"key{number}": "" for number in range(5000)})
    assert len(world.run(0).problems) < 10


def test_a_parameter_is_followed_and_its_loss_keeps_the_last_value():
    world = trio(discovery={"parameters": {"large": "900"}})
    world.annotate("a", {"load": "[large]"})
    world.run(0)
    world.set_policy(discovery={"parameters": {"large": "700"}})
    world.run(0)
    assert world.cluster("a").load == 700
    world.set_policy(discovery={"parameters": {"large": ""}})
    world.run(0)
    assert world.cluster("a").load == 700 and "'[large]'" in world.problems("InvalidSetting")[0]


def test_the_order_is_default_then_policy_then_annotation_then_override():
    world = trio(discovery={"allowOverrides": True})

    def load_and_source():
        world.run(0)
        (row,) = [r for r in explanation(world.cluster("a")).splitlines() if r.startswith("load ")]
        return world.cluster("a").load, row.split(maxsplit=2)[2]

    assert load_and_source() == (5, "default")
    entries = [{"matchLabels": {"tier": "prod"}, "settings": {"load": "6", "group": "g"}}]
    world.edit("a", labels={"tier": "prod"})
    world.set_policy(discovery={"clusters": entries})
    assert load_and_source() == (6, "spec.discovery.clusters[0]")
    world.set_policy(discovery={"clusters": [*entries, {"name": "a", "settings": {"load": "7"}}]})
    assert load_and_source() == (7, "spec.discovery.clusters[1]")
    world.annotate("a", {"load": "8"})
    assert load_and_source() == (8, "annotation on Secret a")
    override(world, "a", load="9")
    assert load_and_source() == (9, f"override until {timestamp(world.now + 600)} (incident)")
    assert world.cluster("a").settings.group == "g" and not world.cluster("b").settings.sources
    world.run(600)
    assert load_and_source() == (8, "annotation on Secret a")


def test_overrides_are_ignored_unless_the_policy_allows_them():
    world = trio()
    override(world, "a", pin="2")
    world.run(0)
    assert not world.writes and "allowOverrides" in world.problems("OverrideIgnored")[0]


def test_overriding_the_allowed_shards_beats_an_annotated_pin_until_it_expires():
    world = trio(discovery={"allowOverrides": True})
    world.annotate("a", {"pin": "0"})
    override(world, "a", allowed_shards="1")
    world.run(599)
    assert world.shards()["a"] == 1
    world.run(1)
    assert world.shards()["a"] == 0


@pytest.mark.parametrize(
    ("seconds", "values", "remedy"),
    [
        (1e15, {"pin": "2"}, "within 30 days"),
        (60, {"pni": "2"}, "such as pin"),
        (60, {"pin": "two"}, "'pin=two'"),
    ],
)
def test_a_badly_edited_override_is_ignored_alone(seconds, values, remedy):
    world = trio(discovery={"allowOverrides": True})
    override(world, "a", seconds, **values)
    override(world, "a", load="6")
    world.run(0)
    assert remedy in world.problems("InvalidSetting")[0]
    assert not world.writes and world.cluster("a").load == 6


@pytest.mark.parametrize(
    ("bad", "quoted"),
    [
        ({"load": "lots"}, "'lots'"),
        ({"load": "[missing]"}, "'[missing]'"),
        ({"load": "8", "pin": "3"}, "'3'"),
        ({"allowed-shards": "3-9"}, "'3-9'"),
        ({"pin": "1", "allowed-shards": "0,2"}, "'1'"),
        ({"enabled": "ture"}, "'ture'"),
    ],
)
def test_bad_settings_keep_the_last_good_ones_and_touch_no_other_cluster(bad, quoted):
    world = trio()
    world.annotate("a", {"load": "6", "pin": "0"})
    world.run(0)
    world.annotate("a", bad)
    world.annotate("b", {"load": "7"})
    world.run(600)
    assert (world.cluster("a").load, world.cluster("a").hold) == (6, Restriction.PINNED)
    (problem,) = world.problems("InvalidSetting")
    assert quoted in problem and problem.startswith("Secret a")
    assert quoted in explanation(world.cluster("a"))
    assert world.cluster("b").load == 7 and not world.writes and world.report.holds("Ready")


def test_every_mistake_is_reported_at_once():
    world = trio()
    world.annotate("a", {"load": "x", "pin": "y", "gruop": "z"})
    world.run(0)
    assert len(world.cluster("a").problems) == 3


def test_each_accepted_change_is_announced_once():
    world = trio()
    for settings in ({"load": "6"}, {"load": " 6 "}, {"load": "x"}, {"load": "7"}, {}):
        world.annotate("a", settings)
        world.run(120)
    said = [message.rpartition(": ")[2] for message in world.said("SettingsAccepted")]
    assert said == ["load=6", "load=7", "the defaults"]


def test_two_secrets_of_one_server_must_agree():
    world = trio()
    world.annotate("a", {"load": "6"})
    world.run(0)
    world.add("a2", shard=0, ours=True, server=server_of("a"), settings={"load": "7"})
    world.run(0)
    assert "make them agree" in world.problems("InvalidSetting")[0]
    assert world.cluster(server_of("a")).load == 6


def test_a_pin_whose_shard_is_gone_does_not_block_other_changes():
    world = trio()
    world.annotate("c", {"pin": "2"})
    world.annotate("b", {"allowed-shards": "2"})
    world.run(0)
    world.scale(2)
    world.annotate("c", {"pin": "2", "load": "6"})
    world.run(60)
    assert set(world.shards().values()) == {0, 1} and world.cluster("c").load == 6
    assert len(world.problems("InvalidSetting")) == 2
    world.scale(3)
    world.run(60)
    assert world.shards()["b"] == world.shards()["c"] == 2


def test_the_switch_works_beside_a_mistake():
    world = trio()
    world.set_policy(discovery={"optIn": True})
    world.edit("a", labels={ENABLED: "true"})
    world.edit("b", labels={ENABLED: "false"})
    for name in "ab":
        world.annotate(name, {"load": "lots"})
    world.run(60)
    assert world.shards()["a"] is not None and world.shards()["b"] is None


@pytest.mark.parametrize("opt_in", [False, True])
def test_a_mistyped_switch_neither_takes_over_nor_lets_go(opt_in):
    world = World(3, moves=UNPACED, discovery={"optIn": opt_in})
    world.add("ours", shard=1, ours=True, labels={ENABLED: "ture"})
    world.add("theirs", labels={ENABLED: "flase"})
    world.run(600)
    assert world.shards()["ours"] is not None and world.shards()["theirs"] is None
    assert len(world.problems("InvalidSetting")) == 2
