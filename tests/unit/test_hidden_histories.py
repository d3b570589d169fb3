"""Seeded histories beside pods that may run another algorithm than Ballast can see."""

import random
from collections import Counter

from msgspec.structs import replace

from ballast.model.objects import Variable
from ballast.model.placement import Reason
from ballast.model.report import Restriction
from ballast.model.state import Change
from tests.support.claims import where_argo_cd_runs
from tests.support.seeds import in_batches
from tests.support.world import CONTROLLER, START, World

HISTORIES_PER_BATCH, EVENTS = 50, 14
BUDGET, INTERVAL = 3, 60
KEY, VARIABLE = "controller.sharding.algorithm", "ARGOCD_CONTROLLER_SHARDING_ALGORITHM"
DISGUISES = ("none", "unwired", "edited", "unreadable", "drifted", "removed")


class Pods(World):
    """Knows who really runs each cluster, and judges every decision by that."""

    def __init__(self, rng):
        moves = {"maxPerInterval": BUDGET, "intervalSeconds": INTERVAL, "cooldownSeconds": 100}
        super().__init__(rng.randint(2, 4), moves=moves)
        self.rng, self.count, self.seen = rng, self.workload.replicas, Counter()
        self.disguise = rng.choice(DISGUISES)
        # A key that was removed leaves no trace, so there only the pods' metrics can tell.
        self.reachable = self.disguise == "removed" or rng.random() < 0.4
        self.algorithm = self._disguise(rng.choice(["legacy", "round-robin"]))
        # By cluster: when its last move landed, and whether its owner has worked on it since.
        self.worked, self.moved_at = {}, []
        self.write_delay, self.meanwhile = rng.choice([0, 0.4, 3]), self.reconcile

    def _disguise(self, real):
        other = "legacy" if real == "round-robin" else "round-robin"
        shown = {"none": real, "drifted": "consistent-hashing", "removed": ""}.get(
            self.disguise, other
        )
        self.configure("argocd-cmd-params-cm", {KEY: shown}, START + (self.disguise == "edited"))
        if self.disguise in ("unwired", "unreadable"):
            env = {k: v for k, v in self.workload.container.env.items() if k != VARIABLE}
            env |= {VARIABLE: Variable()} if self.disguise == "unreadable" else {}
            container = replace(self.workload.container, env=env)
            self.inventory.statefulsets.put(CONTROLLER, replace(self.workload, container=container))
            for shard in range(self.count):
                self.start_pod(shard)
        return {"unwired": "legacy", "drifted": "drifted"}.get(self.disguise, real)

    def owner(self, name):
        secret = self.inventory.secrets[name]
        if secret.shard is not None:
            return secret.shard
        if self.algorithm == "legacy":
            return where_argo_cd_runs(self, name, self.count)
        uids = sorted(each.uid for each in self.inventory.secrets.values())
        if self.algorithm == "round-robin":
            # The local cluster holds the first rank.
            return (uids.index(secret.uid) + 1) % self.count
        return random.Random(secret.uid).randrange(self.count)

    def owners(self):
        return {name: self.owner(name) for name in self.inventory.secrets}

    def set_apps(self, name, count):
        """No pod has seen a new Application yet."""
        known = set(self.inventory.apps)
        super().set_apps(name, count)
        for key in set(self.inventory.apps) - known:
            self.inventory.apps.put(key, replace(self.inventory.apps.get(key), reconciled_at=0))

    def reconcile(self, *names):
        working = [name for name, shard in self.owners().items() if self.pod(shard).ready]
        for name in working:
            super().reconcile(name)
            self.worked[name] = True

    def step(self, crash_after=None):
        before = self.owners()
        self.scrapes = {}
        if self.reachable:
            ready = [shard for shard in range(self.count) if self.pod(shard).ready]
            self.scrape({n: [name for name in before if before[name] == n] for n in ready})
        decision = super().step(crash_after)
        if decision.report.shards:
            self._judge_claims(decision.report, before)
            self._judge_writes(decision, before)
        return decision

    def _judge_claims(self, report, owners):
        """Rule: "confirmed" and "drained" need evidence."""
        for cluster in report.clusters:
            if cluster.handover and cluster.handover.confirmed:
                assert self.worked.get(cluster.name, True), f"{cluster.name} is falsely confirmed"
                self.seen["confirmed"] += 1
        for shard in (each.shard for each in report.shards if each.drained):
            assert shard not in owners.values(), f"shard {shard} is falsely drained"
            self.seen["drained"] += 1

    def _judge_writes(self, decision, before):
        """Rules: whatever changes an owner is a move, and no move overloads a shard."""
        report, after = decision.report, self.owners()
        for name in (name for name in before if before[name] != after[name]):
            (cluster,) = report.clusters_named(name)
            intent = self.state.clusters[cluster.server].intent
            if intent.change is Change.PLACE:
                continue
            if cluster.hold is Restriction.QUARANTINED:
                # The one change outside the budget: a move is undone, since its target failed.
                assert (intent.source, intent.to) == (cluster.handover.to, cluster.handover.source)
                assert report.shards[intent.source].health != "passing"
                self.worked[name] = False
                continue
            assert intent.paced, f"{name} went from {before[name]} to {after[name]} by {intent}"
            assert self.pod(after[name]).ready or intent.change is Change.RELEASE
            self.worked[name] = False
            self.moved_at.append(self.now)
            assert sum(at > self.now - INTERVAL for at in self.moved_at) <= BUDGET
            self.seen[intent.reason] += 1
            if intent.reason in (Reason.OVERLOAD, Reason.FILL, Reason.SPREAD, Reason.DRAIN):
                self._judge_room(decision, intent.to)

    def _judge_room(self, decision, to):
        report, sent = decision.report, {write.server for write in decision.writes}
        load = sum(
            each.load
            for each in report.clusters
            if (each.target if each.server in sent else each.applied) == to
        )
        row = report.shards[to]
        if (
            load <= max(row.bound, row.target_load)
            or report.condition("Balanced").reason == "Frozen"
        ):
            return
        # Only an exchange excuses it, or a failover or a pin, which do not wait.
        pending = [each for each in report.clusters if each.reason]
        reached = {to}
        for _ in pending:
            reached |= {each.target for each in pending if each.applied in reached}
        circle = any(c.target == to and c.applied in reached - {to} for c in pending)
        pressing = any(
            c.target == to and (c.reason is Reason.PIN or not self.pod(c.applied or 0).ready)
            for c in pending
        )
        assert circle or pressing, f"shard {to} has {load}, over {row.bound}"


def play(seed):
    rng = random.Random(seed)
    world, serial = Pods(rng), iter(range(100))

    def any_cluster():
        return rng.choice(sorted(world.inventory.secrets))

    def add():
        world.add(f"c{next(serial)}", apps=rng.choice([1, 2, 3, 5, 9]), created_at=world.now)

    def drain():
        drains = [{"shard": rng.randrange(world.count), "drain": True}] * rng.randint(0, 1)
        world.set_policy(shardSettings=drains)

    settings = [{}, {"pin": 1}, {"enabled": "false"}, {"group": "g"}, {"allowed-shards": "0-1"}]
    events = [
        *(add, drain, drain),
        lambda: world.set_apps(any_cluster(), rng.randint(1, 25)),
        lambda: world.edit_apps(any_cluster(), 1, busy=rng.random() < 0.7),
        lambda: world.annotate(any_cluster(), rng.choice(settings)),
        lambda: world.set_pod(rng.randrange(world.count), ready=rng.random() < 0.7),
    ]
    if world.disguise == "removed":
        # Nor can anything tell where a released cluster will go, or hear a pod that is down.
        settings.remove({"enabled": "false"})
        events.pop()
    for _ in range(rng.randint(4, 10)):
        add()
    world.now += 100
    for _ in range(EVENTS):
        rng.choice(events)()
        world.run(rng.choice([0, 1, 30, 100, 400]), reconciling=rng.random() < 0.5)
    return world.seen


@in_batches(HISTORIES_PER_BATCH)
def test_owners_change_only_by_moves_that_have_room_and_are_truly_confirmed(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += play(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    reached = {"confirmed", "drained", Reason.OWNER_UNKNOWN, Reason.OVERLOAD, Reason.OPT_OUT}
    assert reached <= seen.keys(), "the histories no longer reach what they judge"
