"""The pure core through seeded random histories, judged by an independent model of the pods."""

import random
from collections import Counter

from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.state import Change
from tests.support.claims import owners
from tests.support.seeds import in_batches
from tests.support.world import World

HISTORIES_PER_BATCH, EVENTS = 100, 14
BUDGET, INTERVAL, COOLDOWN = 2, 60, 200
MOVES = {"maxPerInterval": BUDGET, "intervalSeconds": INTERVAL, "cooldownSeconds": COOLDOWN}


class History:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.world = World(rng.randint(1, 4), moves=MOVES, adoptExisting=rng.random() < 0.2)
        self.serial, self.judged, self.events = 0, 0, []
        for _ in range(rng.randint(2, 7)):
            self.add_cluster()

    def any_cluster(self):
        return self.rng.choice(sorted(self.world.inventory.secrets))

    def any_pod(self):
        return self.rng.choice(self.world.ordinals() or [None])

    def add_cluster(self):
        self.serial += 1
        self.world.add(f"c{self.serial}", apps=self.rng.choice([0, 1, 2, 3, 5, 9]))

    def add_second_secret(self):
        self.serial += 1
        server = self.world.inventory.secrets[self.any_cluster()].server
        self.world.add(f"c{self.serial}", server=server)

    def remove_cluster(self):
        if len(self.world.inventory.secrets) > 1:
            self.world.remove(self.any_cluster())

    def change_load(self):
        self.world.set_apps(self.any_cluster(), self.rng.randint(0, 14))

    def toggle_sync(self):
        self.world.edit_apps(self.any_cluster(), 1, busy=self.rng.random() < 0.6)

    def tamper(self):
        value = self.rng.choice([None, None, "-1", "25", "abc", "", "0", "1"])
        self.world.set_shard(self.any_cluster(), value)

    def start_resize(self):
        shards = self.rng.randint(1, 5)
        self.world.edit_workload(shards, shards)

    def mismatch(self):
        self.world.edit_workload(self.rng.randint(2, 4), self.rng.randint(2, 4))

    def roll(self):
        for _ in range(self.rng.randint(1, 4)):
            self.world.roll_one()

    def flap(self):
        if (shard := self.any_pod()) is not None:
            self.world.set_pod(shard, ready=self.rng.random() < 0.5)

    def drain(self):
        drains = [{"shard": self.rng.randrange(4), "drain": True}] * self.rng.randint(0, 1)
        self.world.set_policy(shardSettings=drains)

    def owner_setting(self):
        settings = self.rng.choice([{}, {"pin": 1}, {"enabled": "false"}, {"group": "g"}])
        self.world.annotate(self.any_cluster(), settings)

    def believed(self):
        pods = {shard: self.world.pod(shard) for shard in self.world.ordinals()}
        return {n: int(pod.container.env[REPLICAS_VARIABLE].value) for n, pod in pods.items()}

    def judge_writes(self):
        """A pod that is between two restarts will come back with the template's count."""
        world, believed = self.world, self.believed()
        template = int(world.workload.container.env[REPLICAS_VARIABLE].value)
        expected = dict.fromkeys(range(world.workload.replicas), template) | believed
        # A second shard 0 is Argo CD's doing, and no value of data.shard keeps clear of it.
        expected = {n: count for n, count in expected.items() if n <= count or count == 1}
        for _, server, value in world.writes[self.judged :]:
            uid = [s.uid for _, s in sorted(world.inventory.secrets.items()) if s.server == server]
            found = owners(expected, None if value is None else str(value), uid[-1])
            assert len(found) == 1, f"{server} set to {value}; pods {expected} give {found}"
        self.judged = len(world.writes)

    def judge_pace(self):
        paced = [each for each in self.world.moves() if each.paced]
        for move in paced:
            assert sum(move.at <= other.at < move.at + INTERVAL for other in paced) <= BUDGET

    def play(self):
        events = [
            *(self.add_cluster, self.add_second_secret, self.remove_cluster, self.change_load),
            *(self.toggle_sync, self.tamper, self.start_resize, self.mismatch, self.flap),
            *(self.drain, self.owner_setting, self.roll, self.roll, self.roll, self.roll),
        ]
        for _ in range(EVENTS):
            event = self.rng.choice(events)
            self.events.append(event.__name__)
            event()
            if self.rng.random() < 0.3:
                self.world.step(crash_after=self.rng.randint(0, 2))
                self.judge_writes()
                self.world.now += self.rng.choice([0.5, 20])
            else:
                self.world.run(self.rng.choice([0, 0, 1, 30, 100]), each=self.judge_writes)
        self.judge_pace()

    def calm_down(self):
        """Left alone on a sound controller, every cluster ends with one owner and stays there."""
        world = self.world
        world.scale(world.workload.replicas)
        for name in world.inventory.secrets:
            world.annotate(name, {})
            world.edit_apps(name, busy=False)
        world.run(3000, reconciling=False, each=self.judge_writes)
        writes = len(world.writes)
        world.run(3000, reconciling=False)
        assert len(world.writes) == writes
        for cluster in world.report.clusters:
            assert not cluster.reason
            secrets = [world.inventory.secrets[name] for name in cluster.secrets]
            for secret in secrets:
                assert len(owners(self.believed(), secret.shard_text, secret.uid)) == 1
            if cluster.hold != "Conflict":
                assert {secret.shard for secret in secrets} == {cluster.applied}
        self.judge_pace()


@in_batches(HISTORIES_PER_BATCH)
def test_no_write_gives_a_cluster_two_owners_or_none(seeds):
    changes = Counter()
    for seed in seeds:
        history = History(seed)
        try:
            history.play()
            history.calm_down()
        except Exception as error:
            error.add_note(f"seed {seed}: {history.events}")
            raise
        changes.update(landed.intent.change for landed in history.world.landed)
    assert set(changes) == set(Change), "the histories no longer reach every kind of write"


def test_the_model_of_the_pods_sees_the_faults_that_it_is_there_for():
    assert owners({0: 3, 1: 4, 2: 4, 3: 4}, "3", "uid") == [0, 3]
    assert owners({0: 3, 1: 3}, "2", "uid") == []
    assert owners({0: 3, 1: 3, 2: 3}, "-1", "uid") == []
    assert owners({0: 1, 1: 1}, "0", "uid") == [0, 1]
