"""`ballast plan` says what the operator decides, from the snapshot and from its Fleet file."""

from collections import Counter

import msgspec
import pytest

from ballast.files.contents import read
from ballast.files.fleet import anonymized
from ballast.model.fleet import Strategy
from ballast.model.messages import BadInput, timestamp
from ballast.model.names import API_VERSION
from ballast.model.sharing import Sidecar
from ballast.whatif.plan import make_plan
from ballast.whatif.simulate import run
from ballast.whatif.split import share_cluster
from tests.support.eventful import Eventful, Incidents
from tests.support.seeds import in_batches
from tests.support.sharing import SharingWorld
from tests.support.world import World, even

HISTORIES_PER_BATCH = 14


def through_a_file(fleet):
    return read(msgspec.json.encode(fleet))


def check(world, report, seen):
    fleet, plan = world.fleet_and_plan()
    planned = {each.server: each for each in plan.clusters}
    for cluster in report.clusters:
        row = planned.get(cluster.server)
        assert (row and row.shard) == cluster.target, cluster.name
        if cluster.reason:
            assert row.reason == cluster.reason, cluster.name
        elif row:
            assert row.previous_shard == row.shard, cluster.name
    assert [row.bound for row in plan.shards[: plan.count]] == [s.bound for s in report.shards]

    if not any(cluster.parts for cluster in report.clusters):
        assert [row.after.load for row in plan.shards[: plan.count]] == [
            s.target_load for s in report.shards
        ]
    balanced = report.condition("Balanced")
    at_rest = all(cluster.applied == cluster.target for cluster in report.clusters)
    if at_rest and balanced.reason not in ("MovesPending", "Frozen"):
        assert plan.summary.balanced == (balanced.status or balanced.reason == "MovesUnconfirmed")
        seen[balanced.reason] += 1
    assert make_plan(through_a_file(fleet), Strategy.BALLAST) == plan
    seen.update("under way" for cluster in fleet.clusters if cluster.target)
    seen.update("held" for cluster in fleet.clusters if cluster.held)
    seen.update(cluster.reason for cluster in report.clusters)


def checking(kind, seen):
    class Checking(kind):
        def decide(self):
            decision = super().decide()
            # Most decisions repeat the one before.
            if decision.report.shards and decision.state:
                check(self, decision.report, seen)
            return decision

    return Checking


@in_batches(HISTORIES_PER_BATCH)
def test_the_plan_equals_the_operators_on_every_snapshot_of_a_history(seeds):
    seen = Counter()
    for seed in seeds:
        history, kind = (Incidents, SharingWorld) if seed % 2 else (Eventful, World)
        history = history(seed, checking(kind, seen))
        try:
            history.play()
        except Exception as error:
            error.add_note(f"seed {seed}: {history.events}")
            raise
    reached = {"under way", "WithinBound", "OversizedCluster", "Overload", "ShardCritical"}
    assert reached <= seen.keys(), "the histories no longer reach the cases that once differed"


@pytest.mark.parametrize(
    "seed", [419, 945], ids=["a pin outside the allowed shards", "a shared cluster with no owner"]
)
def test_the_plan_equals_the_operators_in_rare_histories(seed):
    seen = Counter()
    Incidents(seed, checking(SharingWorld, seen)).play()
    assert seen


def test_a_pinned_cluster_keeps_its_allowed_shards_for_a_plan_without_pins():
    world = World(3)
    world.add("a", apps=5, shard=1, ours=True, settings={"pin": 1, "allowed-shards": "1,2"})
    (cluster,) = through_a_file(world.fleet_and_plan()[0]).clusters
    assert (cluster.pin, cluster.allowed_shards) == (1, (1, 2))


def test_the_rest_of_a_fill_is_planned_though_a_fresh_plan_would_stop():
    world = even(2, each=12, moves={"maxPerInterval": 1, "settleSeconds": 0})
    world.scale(3)
    world.run(200)
    fleet, plan = world.fleet_and_plan()
    remaining = {each.name: each.target for each in world.report.clusters if each.reason}
    assert remaining and {move.name: move.to for move in plan.moves} == remaining
    assert "settled on a plan" in " ".join(plan.notes)
    assert make_plan(through_a_file(fleet), Strategy.BALLAST).moves == plan.moves


@pytest.mark.parametrize(("shards", "reason"), [(3, "Stay"), (4, "Stay"), (2, "ShardGone")])
def test_a_held_cluster_is_no_pin_and_stays_while_its_shard_exists(shards, reason):
    world = World(3)
    world.add_all({"a": 5, "b": 5, "c": 5}, shard=2)
    world.annotate("c", {"hold-until": timestamp(world.now + 600)})
    plan = make_plan(through_a_file(world.fleet_and_plan()[0]), Strategy.BALLAST, shards)
    held = plan.clusters[2]
    assert (held.reason, held.shard == 2) == (reason, shards > 2)
    assert "Held where they are for now: c." in plan.notes and "Pinned" not in str(plan.notes)


def test_an_oversized_cluster_is_not_balanced_for_either():
    world = World(2)
    world.add_all({"huge": 50, "small": 1}, {"huge": 0, "small": 1})
    assert world.run().condition("Balanced").reason == "OversizedCluster"
    assert not world.fleet_and_plan()[1].summary.balanced


def test_a_cluster_that_nobody_may_give_an_owner_is_left_out_and_named():
    world = World(2)
    world.add("a", apps=1, shard=0, ours=True)
    world.add("orphan", apps=9, shard=-1, immutable=True)
    _, plan = world.fleet_and_plan()
    assert [each.name for each in plan.clusters] == ["a"] and "orphan" in str(plan.notes)


@pytest.mark.parametrize("disguise", [lambda fleet: fleet, anonymized])
def test_a_shared_cluster_is_planned_as_it_will_be_spread(disguise):
    world = SharingWorld(moves={"maxPerInterval": 0}).share()
    fleet = through_a_file(disguise(world.fleet_and_plan()[0]))
    plan = make_plan(fleet, Strategy.BALLAST)
    assert [row.before.load for row in plan.shards] == [90, 0, 0]
    assert [row.after.load for row in plan.shards] == [30, 30, 30]
    assert plan.summary.balanced and not plan.oversized
    with pytest.raises(BadInput, match="shared already"):
        share_cluster(fleet, plan, fleet.clusters[0].name, None, "image")


def test_split_prints_its_proposal_again_while_only_some_pods_have_the_sidecar():
    world = SharingWorld()
    world.wish()
    world.set_sidecar(Sidecar((world.sharing,)), roll=False)
    world.start_pod(2)
    proposal = share_cluster(*world.fleet_and_plan(), "big", None, "image")
    assert [row.after.load for row in proposal.shards] == [30, 30, 30]


def test_a_cluster_that_is_left_out_stays_so_in_every_what_if():
    world = World(2)
    world.add("orphan", apps=9, shard=-1, immutable=True)
    fleet, plan = world.fleet_and_plan()
    assert not make_plan(fleet, Strategy.BALLAST, 3).clusters
    assert run(fleet, [1], 1, lambda given: given).outcomes[0].runs[0][0].peak == 0
    with pytest.raises(BadInput, match="no pod is known to own"):
        share_cluster(fleet, plan, "orphan", None, "image")


@pytest.mark.parametrize(
    ("keys", "outcome"),
    [
        ({"shard": -1}, "InvalidShard"),
        ({"shard": 7}, "ShardGone"),
        ({"target": {"shard": 9, "reason": "Fill"}}, "there is no shard 9"),
        ({"target": {"shard": 1, "reason": "Fill"}, "held": True}, "held or pinned"),
        ({"held": True, "pin": 1}, "can be held"),
    ],
)
def test_a_fleet_that_is_written_by_hand_is_planned_or_refused(keys, outcome):
    cluster = {"name": "a", "server": "https://a", "apps": 1, **keys}
    fleet = {"apiVersion": API_VERSION, "kind": "Fleet", "shards": 2, "clusters": [cluster]}
    try:
        said = make_plan(through_a_file(fleet), Strategy.BALLAST).clusters[0].reason
    except BadInput as error:
        said = str(error)
    assert outcome in said
