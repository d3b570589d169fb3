"""`ballast plan` answers the memory question from a file."""

import json
import random

import pytest
import yaml
from msgspec.structs import replace

from ballast.model.fleet import FleetCluster, FleetMemory, Strategy, new_fleet
from ballast.whatif.plan import make_plan
from tests.unit.test_plan_command import DUMP, fleet

HUBS = [{"apps": 60, "shard": n} for n in (0, 1)]
EDGES = [{"apps": 1, "shard": n % 3} for n in range(24)]
# So that a limit need only hold the pods at rest.
NO_BURST = {"baseMiB": 100, "expectedBurstMiB": 0}
MEASURED = [each | {"memoryMiB": 60 if each["apps"] > 1 else 25} for each in HUBS + EDGES]


@pytest.fixture
def plan(ballast):
    return lambda text, *flags: ballast("plan", "-", "-o", "json", *flags, stdin=text).json()


def test_a_fleet_that_says_nothing_of_memory_is_balanced_by_its_estimate_too(plan):
    silent, off = (
        plan(fleet(3, *HUBS, *EDGES, **more)) for more in ({}, {"memory": {"enabled": False}})
    )
    assert not silent["memory"]["measured"] and "memory" not in off
    most = [max(row["after"]["clusters"] for row in each["shards"]) for each in (silent, off)]
    assert most[0] <= 12 and most[1] >= 16


@pytest.mark.parametrize("limit", [{}, {"limitMiB": 750}])
def test_neither_measure_gives_way_alone_with_or_without_a_limit(plan, limit):
    result = plan(fleet(3, *MEASURED, memory=NO_BURST | limit))
    assert result["memory"]["priority"] == "Both"
    assert result["summary"]["busiestMiB"] <= 100 + 1.2 * 240
    assert max(row["after"]["load"] for row in result["shards"]) <= 1.2 * 60


def test_it_says_what_limit_the_pods_need_and_whether_a_shard_can_be_lost(plan, ballast):
    clusters = [{"apps": 5, "shard": n, "memoryMiB": 300} for n in range(3)]

    def with_limit(limit):
        burst = {"burstMiB": 200, "expectedBurstMiB": 200}
        return fleet(3, *clusters, memory={"baseMiB": 100, "limitMiB": limit} | burst)

    # With 300 MiB of clusters a burst reaches 690, and with 600 it reaches 1,080.
    memory = plan(with_limit(1199))["memory"]
    assert (memory["neededLimitMiB"], memory["failoverLimitMiB"]) == (767, 1200)
    assert not memory["survivesShardLoss"] and plan(with_limit(1200))["memory"]["survivesShardLoss"]
    text = " ".join(ballast("plan", "-", stdin=with_limit(1199)).out.split())
    assert "need a memory limit of 767 MiB; it is 1,199 MiB." in text and "may not survive" in text
    short = plan(with_limit(450))
    assert short["memory"]["missingMiB"] == 120


def test_other_pods_make_room_for_what_an_overfull_one_must_shed(plan):
    held = [(0, 500), (0, 500), (1, 250), (2, 250)]
    clusters = [{"apps": 10, "shard": shard, "memoryMiB": mib} for shard, mib in held]
    result = plan(fleet(3, *clusters, memory=NO_BURST | {"limitMiB": 800}))
    assert result["summary"]["busiestMiB"] == 600


def test_the_limits_that_it_advises_hold_once_they_are_set():
    def outlook(limit):
        memory = FleetMemory(base_mib=100, limit_mib=limit)
        return make_plan(replace(new_fleet(3, clusters), memory=memory), Strategy.BALLAST).memory

    for seed in range(60):
        rng = random.Random(seed)
        clusters = tuple(
            FleetCluster(
                name=f"c{n}",
                server=f"https://c{n}",
                apps=rng.randint(1, 60),
                shard=rng.randrange(3),
                memory_mib=rng.choice([20, 60, 250, 500]),
            )
            for n in range(8)
        )
        for advice in (outlook(None), outlook(400)):
            assert not outlook(advice.needed_limit_mib).missing_mib, seed
            assert outlook(advice.failover_limit_mib).survives_shard_loss, seed


def test_more_shards_are_not_advised_for_a_cluster_that_fits_no_pod(plan):
    result = plan(fleet(3, {"apps": 1, "shard": 0, "memoryMiB": 900}, memory={"limitMiB": 1000}))
    assert "More shards cannot help" in result["notes"][0]


def test_what_cannot_leave_a_dead_shard_is_named(plan):
    clusters = [{"apps": 5, "shard": n, "memoryMiB": 500} for n in range(2)]
    dead = [{"shard": 0, "critical": True}]
    result = plan(fleet(2, *clusters, memory=NO_BURST | {"limitMiB": 1000}, shardSettings=dead))
    assert not result["moves"] and result["memory"]["missingMiB"] == 300
    assert "no pod has room for them: c0" in result["notes"][0]


@pytest.mark.parametrize(("limit", "moved"), [(4096, 0), (1150, 1)])
def test_a_killed_pod_sheds_only_what_it_cannot_hold_in_a_plan_too(plan, limit, moved):
    clusters = [{"apps": 5, "shard": 0, "memoryMiB": mib} for mib in (780, 30, 30)]
    killed = [{"shard": 0, "outOfMemory": True}]
    result = plan(fleet(3, *clusters, shardSettings=killed, memory=NO_BURST | {"limitMiB": limit}))
    assert [move["reason"] for move in result["moves"]] == ["OutOfMemory"] * moved


def test_compare_and_simulate_show_memory(plan, ballast):
    text = fleet(3, *MEASURED)
    ours, *theirs = (
        each["summary"]["busiestMiB"] for each in plan(text, "--compare")["comparison"]
    )
    assert ours <= 1.1 * min(theirs)
    assert "MOST MiB" in ballast("plan", "-", "--compare", stdin=text).out
    simulated = ballast(
        "simulate", "-", "--runs", 1, "--drift-steps", 2, "-o", "json", stdin=text
    ).json()
    ours, *theirs = (each["worstMiB"] for each in simulated["outcomes"])
    assert ours < max(theirs) and "Memory is measured." in simulated["notes"]


def test_the_limit_comes_from_kubectls_output_and_stays_in_a_snapshot(plan, ballast):
    dump = yaml.safe_load(DUMP.read_text())
    for each in dump["items"]:
        if each["kind"] in ("Pod", "StatefulSet"):
            spec = each["spec"].get("template", each)["spec"]
            spec["containers"][0]["resources"] = {"limits": {"memory": "2Gi"}}
    snapshot = ballast("snapshot", "-", stdin=json.dumps(dump)).out
    assert yaml.safe_load(snapshot)["memory"] == {"limitMiB": 2048}
    assert plan(snapshot) == plan(json.dumps(dump))


@pytest.mark.parametrize(
    ("cluster", "memory", "cause"),
    [
        ({"memoryMiB": -1}, {}, "must not be negative"),
        ({"memoryMib": 5}, {}, "Did you mean memoryMiB?"),
        ({"memoryMiB": 5, "estimatedMiB": 5}, {}, "Remove one of the two"),
        ({}, {"limitMiB": "4Gi"}, "memory.limitMiB: must be a whole number"),
        ({}, {"limitMiB": 0}, "must be at least 1"),
    ],
)
def test_bad_memory_is_refused_with_its_cause(ballast, cluster, memory, cause):
    text = fleet(2, {"apps": 1, **cluster}, memory=memory)
    assert cause in ballast("plan", "-", stdin=text, code=2).err


def test_one_cluster_is_traded_for_several_where_only_that_meets_both_bounds(plan):
    sizes = {"prod-eu": (30, 32), "prod-us": (24, 29), "prod-ap": (16, 24), "staging": (12, 21)}
    sizes |= {"dev": (8, 19)} | {f"edge-{n}": (3, 16) for n in range(1, 8)}
    clusters = [
        {"name": name, "server": f"https://127.0.0.1:22554?cluster={name}", "shard": 0}
        | {"apps": apps, "memoryMiB": memory}
        for name, (apps, memory) in sizes.items()
    ]
    result = plan(fleet(3, *clusters, memory={"baseMiB": 101}))
    assert max(row["after"]["load"] for row in result["shards"]) <= 1.1 * 111 / 3
    assert result["summary"]["busiestMiB"] <= 101 + 1.1 * 237 / 3
