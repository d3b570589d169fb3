"""`ballast plan` and `ballast snapshot` on files, run as a user runs them."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

DATA = Path(__file__).parents[1] / "data"
FLEET, DUMP = DATA / "fleet.yaml", DATA / "kubectl.yaml"


def fleet(shards, *clusters, **more):
    entries = [{"name": f"c{n}", "server": f"https://c{n}", **c} for n, c in enumerate(clusters)]
    head = {"apiVersion": "ballast.dev/v1alpha1", "kind": "Fleet", "shards": shards}
    return json.dumps({**head, "clusters": entries, **more})


@pytest.fixture
def plan(ballast):
    return lambda text, *flags: ballast("plan", "-", "-o", "json", *flags, stdin=text).json()


def shards_of(plan):
    return {cluster["name"]: cluster["shard"] for cluster in plan["clusters"]}


def test_the_plan_has_every_cluster_and_only_real_moves(plan):
    result = plan(fleet(2, {"apps": 9, "shard": 0}, {"apps": 8, "shard": 7}, {"apps": 0}))
    assert (result["apiVersion"], result["kind"]) == ("ballast.dev/v1alpha1", "Plan")
    assert [(c["apps"], c["load"], c["shard"], c["reason"]) for c in result["clusters"]] == [
        (9, 9, 0, "Stay"),
        (8, 8, 1, "ShardGone"),
        (0, 1, 1, "NewCluster"),
    ]
    move = {"name": "c1", "server": "https://c1", "apps": 8, "reason": "ShardGone"}
    assert result["moves"] == [{**move, "from": 7, "to": 1}]
    assert [row["state"] for row in result["shards"]] == ["Active", "Active", "Gone"]


def test_an_empty_fleet_has_an_empty_plan(plan, ballast):
    assert (plan(fleet(2))["clusters"], plan(fleet(2))["moves"]) == ([], [])
    assert "Nothing moves" in ballast("plan", "-", "--compare", "--signals", stdin=fleet(2)).out


def test_the_table_has_bars_moves_and_the_way_out_for_a_giant(ballast):
    lines = [" ".join(line.split()) for line in ballast("plan", FLEET).out.splitlines()]
    assert lines[1] == f"0 1,540 {'█' * 20} 1,200 {'█' * 16}{'░' * 4} 464 1 oversized cluster"
    assert "prod-us 340 0 2 Overload" in lines
    assert any("More shards cannot" in line and "ballast split prod-eu" in line for line in lines)


def test_yaml_and_json_say_the_same(ballast):
    flags = ("plan", FLEET, "--compare", "-o")
    assert yaml.safe_load(ballast(*flags, "yaml").out) == ballast(*flags, "json").json()


def test_neither_order_nor_hash_seed_changes_the_plan(ballast):
    """Argo CD issue 28671."""
    clusters = [{"apps": 5 + n % 7, "shard": n % 2, "group": "abc"[n % 3]} for n in range(60)]
    document = json.loads(fleet(5, *clusters))
    plans = set()
    for seed in "123":
        document["clusters"] = document["clusters"][:6:-1] + document["clusters"][:7]
        env = {"PYTHONHASHSEED": seed}
        plans.add(ballast("plan", "-", "-o", "json", stdin=json.dumps(document), env=env).out)
    assert len(plans) == 1


def test_load_weights_and_drains_are_planned(plan):
    settings = [{"shard": 0, "weight": 30}, {"shard": 2, "drain": True}]
    result = plan(fleet(3, *[{"apps": 1, "load": 50, "shard": 2}] * 8, shardSettings=settings))
    assert [row["after"]["load"] for row in result["shards"]] == [300, 100, 0]
    assert {move["reason"] for move in result["moves"]} == {"Drain"}


def test_what_if_flags(plan, ballast):
    text = fleet(2, *[{"apps": 10, "shard": 0}] * 4, *[{"apps": 10, "shard": 1, "pin": 1}] * 2)
    assert len(plan(text)["moves"]) == 1
    assert plan(text, "--max-load-percent", 140)["moves"] == []
    assert [row["after"]["load"] for row in plan(text, "--shards", 3)["shards"]] == [20, 20, 20]
    assert "--ignore-pins" in ballast("plan", "-", "--shards", 1, stdin=text, code=2).err
    assert len(plan(text, "--shards", 1, "--ignore-pins")["moves"]) == 2


def test_the_local_cluster_goes_where_argo_cd_puts_it(plan):
    local = {"server": "https://kubernetes.default.svc", "apps": 50, "immovable": True}
    text = fleet(2, local, {"apps": 50}, argocdAlgorithm="consistent-hashing")
    assert shards_of(plan(text)) == {"c0": 1, "c1": 0}
    moves = plan(text, "--shards", 4)["moves"]
    assert [(m["from"], m["to"], m["reason"]) for m in moves] == [(1, 3, "Hash")]


@pytest.mark.parametrize("algorithm", ["legacy", "round-robin", "consistent-hashing"])
def test_a_strategy_gives_argo_cds_placement_but_obeys_pins(plan, algorithm):
    known = json.loads((DATA / "argocd-placements.json").read_text())[1]
    expected = dict(
        zip([c["name"] for c in known["clusters"]], known["placements"][algorithm], strict=True)
    )
    first = known["clusters"][0]
    first["pin"] = expected[first["name"]] = (expected[first["name"]] + 1) % known["shards"]
    result = plan(fleet(known["shards"], *known["clusters"]), "--strategy", f"argocd-{algorithm}")
    assert shards_of(result) == expected


def test_compare_shows_what_each_strategy_gives_alone(plan):
    for each in plan(FLEET.read_text(), "--compare")["comparison"]:
        assert each["summary"] == plan(FLEET.read_text(), "--strategy", each["strategy"])["summary"]
        assert sum(each["loads"]) == 2045


def test_signals_show_what_the_application_count_hides(plan):
    text = fleet(2, {"apps": 5, "cachedObjects": 900}, {"apps": 5, "cachedObjects": 100})
    peaks = {each["signal"]: each["peakPercent"] for each in plan(text, "--signals")["signals"]}
    assert (peaks["applications"], peaks["cachedObjects"], peaks["resources"]) == (100, 180, None)


@pytest.mark.parametrize(
    "command",
    [("plan", "-"), ("snapshot", "-", "-o", "table"), ("split", "https://c0", "-", "--into", 2)],
)
def test_names_are_printed_as_text(ballast, command):
    giant = {"name": "[red]x\x1b[2J\u202e\n", "apps": 90, "namespaces": {"a": 45, "b": 45}}
    out = ballast(*command, stdin=fleet(2, giant, {"apps": 1})).out
    assert "[red]x\\x1b[2J" in out
    assert all(line.isprintable() for line in out.split("\n"))


def test_bad_input_exits_2_with_the_file_the_place_and_the_cause(ballast, tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(FLEET.read_text().replace("apps: 340", "apps: -340"))
    result = ballast("plan", path, code=2)
    cause = "line 18: clusters[1].apps (cluster 'prod-us'): must not be negative, but is -340"
    assert (result.out, result.err) == ("", f"error: {path}: {cause}\n")
    assert "cannot be read" in ballast("plan", tmp_path / "absent", code=2).err


def test_a_dump_becomes_a_fleet_without_credentials_and_plans_the_same(ballast):
    text = ballast("snapshot", DUMP).out
    assert "token" not in text.lower()
    taken = yaml.safe_load(text)
    assert "shardSettings" not in taken
    assert [(c["name"], c["apps"], c.get("pin")) for c in taken["clusters"]] == [
        ("dev", 1, 1),
        ("in-cluster", 1, None),
        ("prod", 2, None),
    ]
    flags = ("--compare", "--shards", 3, "-o", "json")
    assert ballast("plan", "-", *flags, stdin=text).out == ballast("plan", DUMP, *flags).out


def test_a_dump_without_the_controller_needs_a_shard_count(ballast, plan):
    text = yaml.safe_dump_all(yaml.safe_load(DUMP.read_text())["items"][1:])
    assert "--shards" in ballast("plan", "-", stdin=text, code=2).err
    assumed = plan(text, "--shards", 2)
    assert assumed["shards"] == plan(DUMP.read_text())["shards"]
    # Without the controller its algorithm is unknown, and so is where an unrecorded cluster runs.
    assert "OwnerUnknown" in {each["reason"] for each in assumed["clusters"]}


@pytest.mark.parametrize("twin", [{"apps": 1}, {"name": "big", "apps": 1}])
def test_the_command_that_plan_suggests_works_on_the_same_input(ballast, twin):
    text = fleet(2, {"name": "big", "apps": 90}, twin)
    (note,) = (
        n for n in ballast("plan", "-", "-o", "json", stdin=text).json()["notes"] if "split" in n
    )
    words = shlex.split(note.partition(": ballast ")[2])
    assert ballast(*words, "-", "-o", "json", stdin=text).json()["members"] in ([0, 1], [1, 0])
