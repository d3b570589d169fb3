"""Approval and windows hold the moves that only balance, and resizes to a recommendation."""

import random
from collections import Counter

import pytest
import yaml

from ballast.decide.review import new_plan
from ballast.model.messages import timestamp
from ballast.model.windows import open_until
from ballast.views.report import overview
from tests.support.eventful import Eventful, Incidents
from tests.support.gated import AT_NINE, NINE, approve, gated, shown, waits
from tests.support.memory import MemoryWorld
from tests.support.resizing import AutoWorld
from tests.support.seeds import in_batches
from tests.support.world import START, server_of

MANUAL = {"approval": "Manual"}
GATES = pytest.mark.parametrize("gate", [MANUAL, {"windows": AT_NINE}], ids=["approval", "window"])
SLOW = {"maxPerInterval": 1}

# Approval


def test_nothing_is_balanced_until_the_plan_is_approved_and_then_it_is_made_as_shown():
    world = gated(**MANUAL)
    plan, moves = world.report.plan, shown(world)
    world.set_policy(rebalance={"approved": "another"})
    assert world.run(7200).plan == plan and not world.writes and waits(world) == {"Approval"}
    assert (plan.moves, plan.applications, plan.provisional, plan.ends_at) == (4, 40, False, None)
    assert world.report.condition("Balanced").reason == "AwaitingApproval"
    assert overview(world.report, None, world.now).startswith(f"NEEDS APPROVAL: plan {plan.id}")
    approve(world)
    assert world.run(300).holds("Balanced") and world.report.plan is None
    assert {server: to for _, server, to in world.writes} == {
        server_of(n): m[1] for n, m in moves.items()
    }


def test_a_plan_stays_the_same_for_a_day_while_counts_drift_and_clusters_come():
    rng, apps = random.Random(1), {f"c{n}": 20 + n for n in range(12)}
    world = gated(apps, **MANUAL)
    plan, moves = world.report.plan.id, shown(world)
    for hour in range(24):
        for name, count in apps.items():
            world.set_apps(name, count + rng.randint(-5, 5))
        world.add(f"new{hour}")
        assert (world.run(3600).plan.id, shown(world)) == (plan, moves)


def test_an_approval_does_not_reach_a_later_plan_with_the_same_moves():
    world = gated(**MANUAL)
    first, moves = approve(world), shown(world)
    world.run(300)
    for name in moves:
        world.set_shard(name, 0, "ballast")
    assert world.run(300).plan.id != first and shown(world) == moves
    assert waits(world) == {"Approval"}


def test_taking_the_approval_back_stops_the_plan():
    world = gated(moves=SLOW, **MANUAL)
    plan = approve(world)
    world.run(1)
    world.set_policy(rebalance={"approved": ""})
    assert world.run(600).plan.id == plan and len(world.writes) == 1
    assert [each.kind for each in world.history.entries] == ["Approved", "Moved", "Revoked"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda world, name, to: world.annotate(name, {"pin": 0}), "may no longer move"),
        (lambda world, name, to: world.annotate(name, {"allowed-shards": 0}), "its settings"),
        (lambda world, name, to: world.set_shard(name, 3 - to, "ballast"), "has left shard 0"),
        (lambda world, name, to: world.scale(4), "the shards"),
        (lambda world, name, to: world.add("big", 60, to, ours=True), "overload"),
    ],
)
def test_an_approved_plan_that_no_longer_holds_stops_says_why_and_gives_way_to_another(
    change, cause
):
    world = gated(moves=SLOW, **MANUAL)
    plan = approve(world)
    world.run(1)
    name, (_, to) = min(shown(world).items())
    change(world, name, to)
    assert world.run(900).plan.id not in (plan, None) and len(world.writes) == 1
    (told,), (problem,) = world.said("PlanWithdrawn"), world.problems("PlanWithdrawn")
    assert cause in told and cause in problem and world.report.plan.id in problem
    approve(world)
    assert not world.run(900).plan and not world.problems("PlanWithdrawn")


def test_an_approved_move_that_no_longer_fits_in_memory_is_not_made():
    world = MemoryWorld(2, limit=1000, rebalance=MANUAL)
    world.place(a=(0, 10, 100), b=(0, 10, 100), c=(0, 10, 100), d=(1, 1, 40))
    world.scrape(14)
    plan = world.report.plan.id
    world.sizes["d"] = 380
    world.scrape(90)
    world.set_policy(rebalance={"approved": plan})
    world.scrape(2)
    assert not world.writes and world.said("PlanWithdrawn")


def test_a_plan_whose_imbalance_has_gone_is_withdrawn():
    world = gated(
        {"a": 10, "b": 10, "c": 10, "d": 10, "e": 1},
        {"a": 0, "b": 0, "c": 0, "d": 1, "e": 1},
        2,
        **MANUAL,
    )
    world.set_apps("e", 14)
    world.set_apps("c", 6)
    assert world.run().plan is None and "worth" in world.said("PlanWithdrawn")[0]


@pytest.mark.parametrize("approved", [False, True])
def test_a_plan_gives_way_to_a_far_better_one_unless_it_is_approved(approved):
    homes = {f"c{n}": (0, 0, 0, 0, 1, 1, 1, 2, 2)[n] for n in range(9)}
    world = gated(dict.fromkeys(homes, 10), homes, approval="Manual", windows=AT_NINE)
    plan = approve(world) if approved else world.report.plan.id
    world.run()
    for name in ("c4", "c5", "c6"):
        world.set_apps(name, 40)
    world.run(600)
    assert (world.report.plan.id == plan) is approved
    assert (max(shard.target_load for shard in world.report.shards) <= 66) is not approved


def test_a_provisional_plan_has_no_id():
    world = gated({"a": 10, "b": 10}, {"a": 0, "b": 1}, 2, {"settleSeconds": 60}, **MANUAL)
    world.run(86400)
    world.add_all({"c": 10, "d": 10}, 0)
    assert (world.run(60).plan.provisional, world.report.plan.id) == (True, None)
    assert world.run(12 * 3600).plan.id and not world.writes


def test_an_id_is_never_read_as_a_number():
    ids = [new_plan(now, {}).id for now in range(3000)]
    assert all(yaml.safe_load(each) == each and len(each) == 8 for each in ids)


# What no gate holds


def _fail_over(world):
    world.set_pod(2, ready=False)


@GATES
@pytest.mark.parametrize(
    ("event", "moved"),
    [
        (lambda world: world.set_shard("x", 9), "x"),
        (lambda world: world.add("new"), "new"),
        (lambda world: world.annotate("x", {"pin": 0}), "x"),
        (lambda world: world.annotate("x", {"allowed-shards": 0}), "x"),
        (lambda world: world.set_policy(shardSettings=[{"shard": 2, "drain": True}]), "x"),
        (_fail_over, "x"),
    ],
    ids=["repair", "first placement", "pin", "allowed shards", "drain", "failover"],
)
def test_what_is_asked_for_or_urgent_goes_alone(gate, event, moved):
    apps = {f"c{n}": 10 for n in range(6)} | {"x": 25}
    world = gated(apps, dict.fromkeys(apps, 0) | {"x": 2}, **gate)
    event(world)
    world.run(900)
    assert [server for _, server, _ in world.writes] == [server_of(moved)]


@GATES
def test_a_pod_that_is_killed_for_having_too_much_is_relieved(gate):
    world = MemoryWorld(2, limit=1000, rebalance=gate)
    world.place(**{f"c{n}": (0, 1, 80) for n in range(4)})
    world.scrape(12)
    world.place(**{f"d{n}": (0, 1, 260) for n in range(2)})
    world.sizes["c0"] = 160
    world.scrape(40)
    assert world.kills and world.used(0) < 1000
    assert not any(each.reason.only_balances for each in world.moves())


# Windows


def test_a_plan_waits_for_its_window_and_status_says_when():
    world = gated(windows=AT_NINE)
    report = world.report
    assert waits(world) == {"Window"} and report.condition("Balanced").reason == "AwaitingWindow"
    assert (report.window.open, report.window.opens_at) == (False, timestamp(NINE))
    assert report.plan.ends_at == timestamp(NINE + 60)
    window = world.run(3700).window
    assert {at for at, _, _ in world.writes} == {NINE}
    assert (window.closes_at, window.opens_at) == (timestamp(NINE + 600), timestamp(NINE + 86400))


def test_an_approved_plan_goes_on_in_the_next_window_and_ends_when_it_was_foretold():
    world = gated(moves=SLOW | {"intervalSeconds": 400}, windows=AT_NINE, **MANUAL)
    plan = approve(world)
    foretold = world.run().plan.ends_at
    assert world.run(7200).plan.id == plan
    world.run(86400)
    assert [at - NINE for at, _, _ in world.writes] == [0, 400, 86400, 86800]
    assert foretold == timestamp(NINE + 86800 + 80)


def test_the_end_of_a_window_leaves_no_exchange_half_done():
    apps = {"a": 50, "b": 50, "c": 30, "d": 30}
    world = gated(
        apps, {"a": 0, "b": 0, "c": 1, "d": 1}, 2, SLOW | {"intervalSeconds": 900}, windows=AT_NINE
    )
    world.run(7200)
    assert [at - NINE for at, _, _ in world.writes] == [0, 900] and world.loads() == {0: 80, 1: 80}


def test_a_window_that_cannot_be_read_holds_the_plan_and_no_repair():
    world = gated(windows=[{"schedule": "0 9 * * *", "duration": "1h", "timeZone": "Mars"}])
    world.set_shard("c0", 9)
    world.run(86400)
    assert len(world.writes) == 1 and "'Mars' is no time zone" in world.problems("InvalidWindow")[0]


# Resizes


def needing(shards, **rebalance):
    world = AutoWorld(3, apps=3)
    world.play()
    world.set_policy(rebalance=rebalance)
    world.need(shards)
    world.play()
    return world


@pytest.mark.parametrize("shards", [2, 4])
def test_a_resize_to_the_recommendation_waits_for_approval(shards):
    world = needing(shards, **MANUAL)
    plan = world.report.plan
    assert (world.resizing.reason, plan.shards, world.scales) == ("AwaitingApproval", shards, [])
    assert not any(each.draining for each in world.report.shards)
    world.need(shards + (shards - 3))
    world.play()
    assert approve(world) == plan.id
    assert world.run().plan.ends_at
    world.play()
    assert world.scales == [shards]
    assert [each.plan for each in world.history.entries if each.kind == "Resized"] == [plan.id]


def test_a_resize_that_is_no_longer_needed_takes_its_plan_with_it():
    world = needing(4, **MANUAL)
    plan = world.report.plan.id
    world.need(3)
    world.play()
    world.set_policy(rebalance={"approved": plan})
    world.need(4)
    world.play()
    assert world.report.plan.id != plan and not world.scales
    assert "no longer due" in world.problems("PlanWithdrawn")[0]
    assert [each.plan for each in world.history.entries if each.kind == "Withdrawn"] == [plan]


def test_a_new_limit_takes_a_gated_fleet_no_further_than_that_limit():
    world = needing(9, **MANUAL)
    world.set_policy(scaling={"minShards": 4})
    world.play(600)
    assert world.scales == [4] and world.report.plan.shards == 9


def swapping(**rebalance):
    """An exchange between shards 0 and 1, whose halves are 15 minutes apart."""
    apps, shards = (
        {"a": 50, "b": 50, "c": 30, "d": 30, "e": 80},
        {"a": 0, "b": 0, "c": 1, "d": 1, "e": 2},
    )
    return gated(apps, shards, moves=SLOW | {"intervalSeconds": 900}, **rebalance)


def test_no_resize_takes_the_place_of_a_plan_that_has_begun():
    world = swapping(windows=AT_NINE)
    world.run(3700)
    world.set_policy(scaling={"mode": "Auto", "targetLoadPerShard": 40})
    world.run(3600)
    assert set(world.loads().values()) == {80} and world.report.plan.shards > 3


def test_a_restart_of_another_pod_leaves_an_approved_plan_in_force():
    world = swapping(**MANUAL)
    approve(world)
    world.run(10)
    world.set_pod(2, crash="Error")
    world.run(1800)
    assert set(world.loads().values()) == {80} and not world.said("PlanWithdrawn")


def test_no_pod_is_restarted_for_a_recommendation_outside_a_window():
    world = needing(2, windows=AT_NINE)
    assert (world.resizing.reason, world.scales) == ("AwaitingWindow", [])
    world.set_policy(moves=SLOW | {"intervalSeconds": 400})
    world.play(7200)
    assert world.report.shards[2].clusters == 1 and waits(world) == {"Window"} and not world.scales
    world.play(86400)
    assert world.scales == [2]


@GATES
def test_a_count_that_is_asked_for_waits_for_no_gate(gate):
    world = needing(3, **gate)
    world.set_policy(scaling={"shards": 2})
    assert world.step().report.plan.ends_at
    world.play(600)
    assert world.scales == [2]


# Seeded histories


def _under_control(kind):
    class Controlled(kind):
        """Every write is checked against the plans that were shown, and the policy of its time."""

        def __init__(self, seed):
            super().__init__(seed)
            self.plans, self.seen, step = {}, Counter(), self.world.step
            self.world.step = lambda crash_after=None: self.check(step, crash_after)
            self.set_gates()

        def set_gates(self):
            window = {"schedule": "*/10 * * * *", "duration": "3m"}
            choices = [("Manual", []), ("Manual", [window]), ("Automatic", [window])]
            approval, windows = self.rng.choice(choices)
            self.world.set_policy(rebalance={"approval": approval, "windows": windows})

        def approve(self):
            if self.world.decision and self.world.report.plan and self.world.report.plan.id:
                approve(self.world)

        def choices(self):
            return [*super().choices(), self.set_gates, *[self.approve] * 10]

        def check(self, step, crash_after):
            world, now = self.world, self.world.now
            decision, control = step(crash_after), world.inventory.spec().rebalance
            if plan := world.state and world.state.plan:
                content = {s: (m.source, m.to) for s, m in plan.moves.items()}, plan.shards
                assert self.plans.setdefault(plan.id, content) == content
            for write in decision.writes:
                intent = world.state.clusters[write.server].intent
                finishes = any(
                    s.shard == write.shard
                    for s in world.inventory.secrets.values()
                    if s.server == write.server and s.name not in write.secrets
                )
                if intent.paced and intent.reason.only_balances and not finishes:
                    self.seen["moves"] += 1
                    if control.approval == "Manual":
                        assert intent.plan == control.approved
                        assert self.plans[intent.plan][0][write.server] == (
                            intent.source,
                            intent.to,
                        )
                    begun = plan and any(each.done for each in plan.moves.values())
                    assert begun or open_until(control.windows, now)[0]
            self.seen.update(
                each.waiting.reason for each in decision.report.clusters if each.waiting
            )
            return decision

    return Controlled


@in_batches(24)
@pytest.mark.parametrize("kind", [Eventful, Incidents])
def test_no_history_makes_a_gated_move_that_was_not_shown_approved_and_in_time(kind, seeds):
    seen = Counter()
    for seed in seeds[:: 1 if kind is Eventful else 4]:
        history = _under_control(kind)(seed)
        try:
            history.play()
        except Exception as error:
            error.add_note(f"seed {seed}: {history.events}")
            raise
        seen += history.seen
    assert seen["moves"] and seen["Approval"] and seen["Window"]


def test_the_end_that_is_foretold_allows_for_a_cooldown():
    world = gated({"a": 10, "b": 10}, 0, 2, {"cooldownSeconds": 900})
    (moved,) = (name for name, shard in world.shards().items() if shard)
    world.annotate(moved, {"allowed-shards": 0})
    assert world.run(60).plan.ends_at == timestamp(START + 960)
