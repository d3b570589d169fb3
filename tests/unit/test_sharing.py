"""One cluster's Applications among several shards: the decision."""

import json
import random

import pytest
from msgspec.structs import replace

from ballast.model.sharing import OWNER, PRESERVED, Sharing, Sidecar, parse_sharings
from ballast.model.stored import STATE
from ballast.views.configmaps import published
from ballast.views.report import explanation
from ballast.views.status import policy_status
from ballast.whatif.release import moves_home
from ballast.whatif.split import share_cluster
from tests.support.sharing import BIG, SharingWorld
from tests.support.world import World, edited


def is_level(parts, members=3):
    return len(parts) == members and max(parts.values()) - min(parts.values()) <= 3


def test_the_members_end_level_and_each_application_moves_once_at_most():
    world = SharingWorld().share()
    assert is_level(world.parts()) and len(world.application_moves) == 90 - world.parts()[0]
    assert world.report.holds("Balanced") and not world.report.problems


def test_every_view_shows_each_members_part():
    world = SharingWorld().share()
    parts, status = world.parts(), policy_status(world.snapshot().policy, world.report, world.now)
    assert {each.shard: each.applications for each in status.parts} == parts
    assert {each.shard: each.apps for each in world.report.shards} == parts
    assert status.applications == 90 and "SHARED" in explanation(world.cluster("big"))
    listed = {
        name: content["data"] for name, _, content in published(world.report) if "shard-" in name
    }
    for shard, count in parts.items():
        entries = json.loads(listed[f"ballast-shard-{shard}"]["clusters.json"])
        assert [e["apps"] for e in entries if e["name"] == "big"] == [count]


def test_a_member_with_other_clusters_gets_less():
    world = SharingWorld()
    world.add("pinned", 30, shard=1)
    parts = world.share().parts()
    assert abs(parts[0] - 40) <= 2 and abs(parts[1] - 10) <= 3


def test_the_clusters_memory_counts_on_every_member():
    world = SharingWorld(4).share()
    mib = [world.memory(shard).mib for shard in range(4)]
    assert mib[0] == mib[1] == mib[2] == mib[3] + world.cluster("big").memory_mib


def test_members_that_all_claim_it_are_not_two_owners_but_an_outsider_is():
    world = SharingWorld(4).share()
    for claiming, told in (([0, 1, 2], False), ([0, 1, 2, 3], True)):
        for _ in range(8):
            world.scrapes = {}
            World.scrape(world, {n: ["big"] for n in claiming})
            world.run(15)
        assert bool(world.problems("TwoOwners")) == told


def _one_old_pod(world):
    world.set_pod(1, container=replace(world.pod(1).container, sidecar=None))


def _other_members(world):
    world.set_sidecar(Sidecar((replace(world.sharing, shards=(0, 1)),)))


OBSTACLES = {
    "the sidecar is missing from argocd-application-controller-1": _one_old_pod,
    "the sidecar is missing from StatefulSet": lambda w: w.set_sidecar(None, roll=False),
    f"lacks --split=big={BIG}@0,1,2": _other_members,
    "does not use the sidecar": lambda w: w.set_sidecar(
        Sidecar((w.sharing,), defect="the controller does not use the sidecar")
    ),
    "Remove its --shard": lambda w: w.set_sidecar(Sidecar((w.sharing,), "0")),
    "it has 2 Secrets": lambda w: w.add("twin", shard=0, server=BIG),
    "Set its data.shard to 0": lambda w: w.set_shard("big", 1),
    PRESERVED: lambda w: w.edit_apps("big", 1, generated=True),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_nothing_is_annotated_until_every_precondition_holds(cause):
    world = SharingWorld()
    world.wish()
    world.set_sidecar(Sidecar((world.sharing,)))
    OBSTACLES[cause](world)
    world.run(300)
    assert not world.application_moves and cause in world.problems("SplitWaiting")[0]


def test_generated_applications_are_shared_once_their_annotation_is_preserved():
    world = SharingWorld()
    world.edit_apps("big", generated=True)
    world.configure("argocd-cmd-params-cm", {PRESERVED: f"other, {OWNER}"})
    assert is_level(world.share().parts())


def test_the_secret_is_moved_home_first():
    world = SharingWorld()
    world.set_shard("big", 2, "ballast")
    assert is_level(world.share().parts()) and world.shards() == {"big": 0}


@pytest.mark.parametrize("spec", [{"mode": "Observe"}, {"suspend": True}])
def test_observe_and_suspend_annotate_nothing(spec):
    world = SharingWorld()
    world.set_policy(**spec)
    assert not world.share().application_moves and world.cluster("big").apps_to_move > 55


def test_moves_keep_to_the_budget_across_restarts():
    world = SharingWorld(moves={"maxPerInterval": 1, "settleSeconds": 0}).share(200)
    times = [at for at, _ in world.application_moves]
    assert max(sum(at <= each < at + 60 for each in times) for at in times) == 20
    assert is_level(world.parts())


def test_an_application_that_is_syncing_stays():
    world = SharingWorld()
    world.edit_apps("big", busy=True)
    assert (
        not world.share(3600).application_moves and world.cluster("big").waiting.reason == "Syncing"
    )
    world.edit_apps("big", 70, busy=False)
    world.run(60)
    assert is_level(world.parts()) and not any(
        a.traits.owner for a in world.apps().values() if a.traits.busy
    )


@pytest.mark.parametrize("dead", [0, 2])
def test_a_dead_members_applications_fail_over_even_while_syncing_and_come_back(dead):
    world = SharingWorld().share()
    world.edit_apps("big", busy=True)
    world.set_pod(dead, ready=False)
    world.run(900)
    assert dead not in world.parts() and is_level(world.parts(), 2)
    assert world.shards() == {"big": 0}
    world.edit_apps("big", busy=False)
    world.set_pod(dead)
    world.run(1800)
    assert is_level(world.parts())


def test_a_scale_down_waits_until_the_remaining_members_have_taken_over():
    world = SharingWorld().share()
    world.answer_refreshes()
    world.set_policy(scaling={"mode": "Auto", "shards": 2})
    world.run(120)
    assert is_level(world.parts(), 2) and world.workload.replicas == 3
    world.answer_refreshes()
    world.run(60)
    assert world.workload.replicas == 2


def test_a_member_that_is_removed_by_hand_is_relieved_outside_the_budget():
    world = SharingWorld().share()
    world.set_policy(moves={"maxPerInterval": 0})
    world.scale(2)
    world.run()
    assert set(world.parts()) == {0, 1}


@pytest.mark.parametrize("how", ["policy", "template"])
def test_applications_go_home_when_sharing_is_taken_away(how):
    world = SharingWorld().share()
    if how == "policy":
        world.set_policy(split=[])
    else:
        world.set_sidecar(None, roll=False)
    world.run(60)
    assert not any(app.traits.owner for app in world.apps().values())


def test_going_home_neither_waits_for_the_budget_nor_uses_it_up():
    world = SharingWorld(moves={"maxPerInterval": 1, "settleSeconds": 0}).share(30)
    assert world.cluster("big").waiting.reason == "Budget"
    world.set_policy(split=[])
    world.run()
    assert world.parts() == {0: 90}
    # The first moves have now left the budget's window, and the return home has not.
    world.run(30)
    world.wish()
    world.run()
    assert 90 - world.parts()[0] == 20


def test_a_missing_right_is_reported_once_and_waited_out():
    world = SharingWorld()
    world.refuse_application_moves(100)
    assert not world.share().application_moves
    (told,) = world.problems("WriteRefused")
    assert "policy.spec.split" in told


def test_the_state_says_nothing_of_single_applications():
    small, large = (SharingWorld(apps=count).share().state for count in (30, 90))
    assert len(str(STATE.encode(large))) < len(str(STATE.encode(small))) + 50
    assert small.clusters.keys() == large.clusters.keys()


@pytest.mark.parametrize("declared", [None, "1"])
def test_a_tool_that_keeps_undoing_the_annotation_is_not_fought(declared):
    world = SharingWorld().share()
    world.answer_refreshes()
    undone = [key for key, app in world.apps().items() if app.traits.owner == "2"][:20]
    before = world.now
    for _ in range(30):
        for key in undone:
            world.inventory.apps.put(key, edited(world.apps()[key], owner=declared))
        world.run(60)
        world.answer_refreshes()
    assert not [
        each for at, each in world.application_moves if at >= before and each.application in undone
    ]
    assert is_level(world.parts())


def test_a_member_that_reconciles_nothing_is_named():
    world = SharingWorld().share()
    for _ in range(20):
        for key, app in world.apps().items():
            if app.traits.owner != "2":
                world.inventory.apps.put(key, replace(app, reconciled_at=world.now))
        world.run(60, reconciling=False)
    assert "shard 2 reconciles none" in world.problems("Stalled")[0]


@pytest.mark.parametrize("seed", range(8))
def test_no_history_gives_an_application_to_a_pod_that_cannot_run_it(seed):
    rng, world = random.Random(seed), SharingWorld(4, 40).share()
    events = [
        lambda: world.set_pod(rng.choice(world.ordinals()), ready=rng.random() < 0.6),
        lambda: world.set_apps("big", rng.randint(10, 60)),
        lambda: world.edit_apps("big", rng.randint(1, 20), busy=rng.random() < 0.5),
        lambda: world.set_sidecar(rng.choice([None, Sidecar((world.sharing,))]), roll=False),
        lambda: world.set_policy(shardSettings=[{"shard": rng.randrange(4), "drain": True}]),
        lambda: world.scale(rng.choice([2, 3, 4])),
        world.roll_one,
    ]

    def check():
        for each in world.decision.application_moves:
            if each.after is not None:
                pods = [world.pod(shard) for shard in world.ordinals()]
                assert all(pod.container.sidecar for pod in pods) and world.sidecar
                assert world.pod(int(each.after)).ready
            assert each.forced or not world.apps()[each.application].traits.busy

    for _ in range(40):
        rng.choice(events)()
        if world.ordinals() != list(range(world.workload.replicas)):
            world.roll_one()
        world.run(rng.choice([0, 30, 400]), each=check)


def test_a_home_that_is_removed_by_hand_fails_over_like_any_member():
    world = SharingWorld(members=(2, 0, 1)).share()
    world.scale(2)
    world.run(600)
    assert is_level(world.parts(), 2) and 2 not in world.parts()
    assert "shard 2, does not exist" in world.problems("SplitWaiting")[0]


def test_a_scale_down_that_would_remove_a_home_names_it():
    world = SharingWorld(members=(2, 0, 1)).share()
    world.set_policy(scaling={"mode": "Auto", "shards": 2})
    world.run(600)
    assert world.workload.replicas == 3 and "the home of big" in str(world.report.problems)


def test_no_application_is_sent_to_a_dead_home():
    world = SharingWorld().share()
    world.set_pod(0, ready=False)
    world.run(900)
    world.edit_apps("big", 1, generated=True)
    world.run(300)
    assert 0 not in world.parts() and world.problems("SplitWaiting")
    world.set_pod(0)
    world.run(300)
    assert world.parts() == {0: 90}


def test_a_sync_is_waited_for_on_the_member_that_the_secret_names():
    world = SharingWorld().share()
    before = world.parts()
    world.edit_apps("big", busy=True)
    world.set_shard("big", 1)
    world.run(300)
    assert world.parts() == before


@pytest.mark.parametrize("fault", ["renamed", "bypassed"])
def test_a_sync_is_not_waited_for_on_a_member_that_no_longer_sees_the_cluster(fault):
    world = SharingWorld().share()
    world.edit_apps("big", busy=True)
    renamed = Sidecar((replace(world.sharing, name="old"),))
    world.set_sidecar(renamed if fault == "renamed" else Sidecar((world.sharing,), defect="unused"))
    world.run(300)
    assert world.parts() == {0: 90}


def test_release_waits_for_no_sync_on_a_pod_that_stays_unready():
    world = SharingWorld().share()
    world.set_pod(2, ready=False)

    def forced(after):
        moves = moves_home(world.snapshot(), world.inventory.apps.annotated(), world.now + after)
        return {each.before for each in moves if each.forced}

    assert (forced(1), forced(3600)) == (set(), {"2"})


@pytest.mark.parametrize("name", ["", "a=b", "https://big:6443", "arn:aws:eks:x:1:cluster/a@b"])
def test_the_flag_holds_any_name(name):
    sharing = Sharing("https://big/?a=b", name, (1, 0))
    assert parse_sharings([str(sharing)]) == (sharing,)


def _proposal(world, name):
    return share_cluster(*world.fleet_and_plan(), name, (1, 2), "i")


def test_the_proposal_for_a_second_cluster_keeps_the_first():
    world = SharingWorld(members=(0, 2, 1)).share()
    world.add("other", 30, shard=1)
    proposal = _proposal(world, "other")
    assert [each["shards"] for each in proposal.policy["split"]] == [[0, 2, 1], [1, 2]]
    assert f"--split={world.sharing}" in str(proposal.helm_values)


def test_the_proposal_gives_a_secret_without_a_name_none():
    world = SharingWorld()
    secret = world.inventory.secrets.get("big")
    world.inventory.secrets.put("big", replace(secret, cluster_name=""))
    assert f"--split=={BIG}@1,2" in str(_proposal(world, "big").helm_values)
