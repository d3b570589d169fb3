"""Seeded histories in which anything that a decision can see may happen."""

import random

from msgspec.structs import replace

from ballast.model.messages import timestamp
from ballast.model.names import ADMISSION_CONFIGMAP, LOCAL_SERVER, REPLICAS_VARIABLE
from ballast.model.objects import ArgoResource, Container, Ref, Variable
from ballast.model.settings import Override
from ballast.model.sharing import Sidecar
from ballast.model.snapshot import Refusal, Sample, Scrape
from tests.support.sharing import SharingWorld
from tests.support.world import CONTROLLER, World

POLICIES = [
    *({"mode": mode} for mode in ("Observe", "Apply", "Apply")),
    *({"suspend": suspend} for suspend in (True, False, False)),
    *({"adoptExisting": adopt} for adopt in (True, False)),
    *({"discovery": {"optIn": opt_in}} for opt_in in (True, False, False)),
    *({"discovery": {"allowOverrides": allow}} for allow in (True, False)),
    *({"moves": {"maxPerInterval": budget}} for budget in (0, 1, 5)),
    *({"load": {"cachedObjects": factor}} for factor in (0.01, 0)),
    *({"load": {"resources": factor, "perCluster": factor}} for factor in (0.5, 0)),
    *({"health": {"probe": {"enabled": enabled}}} for enabled in (True, False)),
    *({"shardSettings": [{"shard": shard, "drain": True}]} for shard in range(3)),
    *({"shardSettings": each} for each in ([], [], [{"shard": 1, "weights": {"passing": 25}}])),
    *({"scaling": {"mode": mode}} for mode in ("Auto", "Auto", "Recommend")),
    *({"scaling": {"targetLoadPerShard": target}} for target in (5, 12, 40)),
    *({"shards": shards} for shards in (2, 3)),
    {"scaling": {"minShards": 3}},
    {"maxLoadPercent": 150},
]
PAUSES = [0, 0, 0, 1, 4, 30, 70, 100, 320, 320, 700, 2000]


class Eventful:
    def __init__(self, seed, world=World):
        self.rng = rng = random.Random(seed)
        self.world = world(
            rng.randint(1, 5),
            moves={"cooldownSeconds": 200, "nudge": rng.random() < 0.5, "pinsPerSecond": 3},
            discovery={"allowOverrides": True, "parameters": {"big": "40"}},
            scaling={
                "mode": rng.choice(["Auto", "Recommend", "Recommend"]),
                "targetLoadPerShard": 10,
                "maxShards": 6,
                "upStabilizationSeconds": 20,
                "downStabilizationSeconds": 90,
            },
        )
        self.world.write_delay = rng.choice([0, 0, 0.4, 3])
        self.serial, self.removed, self.events = 0, [], []
        for _ in range(rng.randint(2, 9)):
            self.add_cluster()

    def any_cluster(self):
        return self.rng.choice(sorted(self.world.inventory.secrets))

    def any_server(self):
        return self.world.inventory.secrets[self.any_cluster()].server

    def any_settings(self):
        until = timestamp(self.world.now + 200)
        return self.rng.choice(
            [
                *({}, {}, {"pin": "1"}, {"pin": "3"}, {"pin": "x"}, {"group": "g"}, {"lod": "1"}),
                *({"enabled": text} for text in ("false", "false", "true", "maybe")),
                *({"load": "[big]"}, {"hold-until": until}, {"allowed-shards": "1-2"}),
                *({"allowed-shards": "0", "pin": "1"}, {"enabled": "true", "load": "x"}),
            ]
        )

    def add_cluster(self):
        self.serial += 1
        labels = {"tier": self.rng.choice("ab"), "zone": self.rng.choice("xyz")}
        self.world.add(f"c{self.serial}", apps=self.rng.choice([0, 1, 2, 3, 5, 9]), labels=labels)

    def add_second_secret(self):
        self.serial += 1
        self.world.add(f"c{self.serial}", server=self.any_server())

    def add_more_than_a_batch(self):
        for _ in range(105 if self.rng.random() < 0.03 else 0):
            self.serial += 1
            self.world.add(f"c{self.serial}")

    def remove_cluster(self):
        if len(self.world.inventory.secrets) > 1:
            self.removed.append(self.any_cluster())
            self.world.remove(self.removed[-1])

    def bring_back(self):
        if self.removed:
            self.world.add(self.removed.pop(), apps=2)

    def use_local_cluster(self):
        self.world.set_apps("local", self.rng.randint(0, 6), server=LOCAL_SERVER)

    def change_load(self):
        resources = self.rng.randint(0, 9)
        self.world.set_apps(self.any_cluster(), self.rng.randint(0, 14), resources=resources)

    def toggle_sync(self):
        self.world.edit_apps(self.any_cluster(), 1, busy=self.rng.random() < 0.6)

    def tamper(self):
        value = self.rng.choice([None, None, "-1", "25", "abc", "", "0", "1", "2"])
        self.world.set_shard(self.any_cluster(), value)

    def fight(self):
        name = self.any_cluster()
        for _ in range(4):
            self.world.set_shard(name, None, "external-secrets")
            self.world.run(1)

    def mark_secret(self):
        field = self.rng.choice(["immutable", "skipped"])
        self.world.edit(self.any_cluster(), **{field: self.rng.random() < 0.5})

    def annotate(self):
        self.world.annotate(self.any_cluster(), self.any_settings())

    def set_entries(self):
        selectors = [{"tier": "a"}, {"tier": "b", "zone": "x"}, {}]
        entries = [
            {"settings": self.any_settings()}
            | self.rng.choice(
                [
                    {"name": f"c{self.rng.randint(1, 12)}"},
                    {"matchLabels": self.rng.choice(selectors)},
                ]
            )
            for _ in range(self.rng.randint(0, 3))
        ]
        self.world.set_policy(discovery={"clusters": entries})

    def override(self):
        until = self.world.now + self.rng.choice([50, 500, 31 * 86400 + 100])
        server, settings = self.any_server(), self.any_settings()
        self.world.overrides = tuple(Override(server, *each, until) for each in settings.items())

    def edit_policy(self):
        self.world.set_policy(**self.rng.choice(POLICIES))

    def drain_by_command(self):
        if self.world.state:
            drains = tuple(self.rng.sample(range(5), self.rng.randint(0, 1)))
            self.world.save(replace(self.world.state, drains=drains))

    def configure_argo(self):
        algorithm = self.rng.choice(["legacy", "round-robin", "consistent-hashing"])
        self.world.configure("argocd-cmd-params-cm", {"controller.sharding.algorithm": algorithm})
        self.world.configure("argocd-cm", {"timeout.reconciliation": self.rng.choice(["0", "1m"])})

    def refuse(self):
        world, definite = self.world, self.rng.random() < 0.6
        world.refusing = {
            self.any_server(): lambda now: Refusal("no", now + 45, definite)
            for _ in range(self.rng.randint(0, 2))
        }
        world.resize_refusal = None
        if self.rng.random() < 0.3:
            world.resize_refusal = Refusal("no", world.now + 45, definite)

    def resize(self):
        shards = self.rng.randint(1, 5)
        self.world.edit_workload(shards, self.rng.choice([shards, shards, self.rng.randint(2, 4)]))

    def hide_the_count(self):
        if self.rng.random() < 0.3:
            self.world.configure("counts", {"n": str(self.rng.randint(2, 4))})
            container = Container(env={REPLICAS_VARIABLE: Variable(None, "counts", "n")})
            workload = replace(self.world.workload, container=container)
            self.world.inventory.statefulsets.put(CONTROLLER, workload)

    def hand_to_argocd_operator(self):
        workload, inventory = self.world.workload, self.world.inventory
        inventory.statefulsets.put(CONTROLLER, replace(workload, owner="argo"))
        shards = self.rng.choice([workload.replicas, workload.replicas, self.rng.randint(1, 4)])
        resource = ArgoResource(Ref("ArgoCD", "argo"), workload.generation, shards)
        inventory.argo_resources.put("argo", resource if self.rng.random() < 0.8 else None)

    def lose_the_controller_for_a_moment(self):
        workload = self.world.inventory.statefulsets.pop(CONTROLLER)
        self.world.step(crash_after=0)
        self.world.inventory.statefulsets.put(CONTROLLER, workload)

    def roll(self):
        for _ in range(self.rng.choice([1, 2, 20])):
            self.world.roll_one()

    def flap(self):
        if ordinals := self.world.ordinals():
            crash = self.rng.choice(["", "", "OOMKilled"])
            self.world.set_pod(self.rng.choice(ordinals), self.rng.random() < 0.5, crash)

    def scrape(self):
        world, secrets = self.world, self.world.inventory.secrets.values()
        for shard in world.ordinals():
            own = sorted(
                s.server for s in secrets if (s.shard == shard) != (self.rng.random() < 0.1)
            )
            objects = {server: self.rng.randint(50, 900) for server in own}
            sample = Sample(objects, {}, frozenset(own), frozenset(own))
            failures = self.rng.choice([0, 0, 0, 0, 0, 1, 5])
            world.scrapes[world.pod(shard).name] = Scrape(sample, world.now, failures, "", objects)

    def turn_the_clock(self):
        self.world.now += self.rng.choice([-100, 90_000])

    def decide_without_saving(self):
        """As a standby does."""
        for _ in range(2):
            self.world.decide()
            self.world.now += self.rng.choice(PAUSES)

    def choices(self):
        return [
            *(self.add_cluster, self.add_second_secret, self.add_more_than_a_batch),
            *(self.remove_cluster, self.bring_back, self.use_local_cluster, self.change_load),
            *(self.toggle_sync, self.tamper, self.fight, self.mark_secret, self.annotate),
            *(self.set_entries, self.override, self.drain_by_command, self.configure_argo),
            *(self.refuse, self.resize, self.hide_the_count, self.hand_to_argocd_operator),
            *(self.lose_the_controller_for_a_moment, self.turn_the_clock, self.scrape),
            *[self.decide_without_saving, self.change_load, self.annotate],
            *[self.edit_policy, self.flap, self.roll, self.roll] * 3,
        ]

    def play(self, events=25):
        choices = self.choices()
        for _ in range(events):
            event = self.rng.choice(choices)
            self.events.append(event.__name__)
            event()
            if self.rng.random() < 0.2:
                self.world.step(crash_after=self.rng.randint(0, 2))
                self.world.now += self.rng.choice([0.5, 20, 700])
            else:
                self.world.run(self.rng.choice(PAUSES), reconciling=self.rng.random() < 0.7)


class Incidents(Eventful):
    """Histories with measured memory, kills, a shared cluster, a ceiling and admission."""

    def __init__(self, seed, world=SharingWorld):
        self.rng = rng = random.Random(seed)
        self.world = world(
            rng.randint(3, 5),
            apps=rng.choice([4, 12, 45]),
            limit=rng.choice([None, 550, 700, 1500]),
            moves={"maxPerInterval": rng.choice([1, 2, 5]), "nudge": True, "pinsPerSecond": 3},
        )
        self.world.set_policy(
            moves={"cooldownSeconds": 200, "settleSeconds": 30},
            discovery={"allowOverrides": True, "parameters": {"big": "40"}},
            scaling={"maxShards": 6, "upStabilizationSeconds": 20, "downStabilizationSeconds": 90},
        )
        self.world.noise = lambda: rng.uniform(0.95, 1.05)
        self.serial, self.removed, self.events = 0, [], []
        for _ in range(rng.randint(4, 12)):
            self.add_cluster()
            self.world.set_shard(f"c{self.serial}", rng.choice([0, 0, 1, 2]), "ballast")

    def add_cluster(self):
        super().add_cluster()
        self.world.sizes[f"c{self.serial}"] = self.rng.choice([20, 25, 40, 90, 160])
        self.world.kinds[f"c{self.serial}"] = self.rng.choice([58, 58, 200])

    def measure(self):
        self.world.scrape(self.rng.choice([1, 3, 12]))

    def grow(self):
        self.world.sizes[self.any_cluster()] = self.rng.choice([30, 120, 300])

    def share(self):
        self.world.wish()
        self.world.set_sidecar(Sidecar((self.world.sharing,)), roll=self.rng.random() < 0.8)

    def stop_sharing(self):
        if self.rng.random() < 0.5:
            self.world.set_policy(split=[])
        else:
            self.world.set_sidecar(None)

    def answer_refreshes(self):
        self.world.answer_refreshes()

    def leave_an_error(self):
        self.world.edit_apps(self.any_cluster(), 1, disowned=self.rng.random() < 0.7)

    def refuse_application_moves(self):
        self.world.refuse_application_moves(self.rng.choice([0, 100]))

    def switch_admission(self):
        if self.world.inventory.configmaps.pop(ADMISSION_CONFIGMAP, None) is None:
            self.world.configure(ADMISSION_CONFIGMAP, {})

    def ask_for_shards(self):
        scaling = self.rng.choice(
            [{"ceiling": 6}, {"ceiling": None}, {"shards": None}, {"targetLoadPerShard": 15}]
            + [{"shards": shards} for shards in (2, 3, 5)]
        )
        self.world.set_policy(scaling={"mode": "Auto", **scaling})

    def recreate_policy(self):
        self.world.policy_uid += "-again"
        self.world.set_policy(scaling={"shards": None})

    def choices(self):
        return [
            *(self.add_cluster, self.remove_cluster, self.change_load, self.toggle_sync),
            *(self.tamper, self.annotate, self.override, self.drain_by_command, self.refuse),
            *(self.use_local_cluster, self.mark_secret, self.configure_argo, self.resize),
            *(self.grow, self.share, self.share, self.stop_sharing, self.answer_refreshes),
            *(self.leave_an_error, self.refuse_application_moves, self.switch_admission),
            *(self.recreate_policy, self.edit_policy),
            *[self.ask_for_shards, self.flap] * 2,
            *[self.measure, self.roll] * 5,
        ]
