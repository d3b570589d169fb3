"""The rule that a resize must keep, and a World that checks it after every change."""

from msgspec.structs import replace

from ballast.model.names import REPLICAS_VARIABLE
from tests.support.claims import owners
from tests.support.world import CONTROLLER, UNPACED, World

AT_ONCE = {"upStabilizationSeconds": 0, "downStabilizationSeconds": 0}


def assert_one_owner(believed, replicas, variable, secrets):
    """`believed` is each pod's count, and `secrets` each cluster's data.shard and UID.

    A pod that is being restarted counts as what it will be. Its clusters only wait for it.
    """
    pods = dict.fromkeys(range(replicas), variable) | believed
    for name, (text, uid) in secrets.items():
        found = owners(pods, text, uid)
        where = f"{name} (shard {text}), with {replicas} replicas that believe {believed}"
        assert len(found) == 1, f"pods {found} claim {where}"
        assert max(found[0], int(text or 0)) < replicas, f"no such shard: {where}"


class AutoWorld(World):
    """Ten clusters with no shard yet. With `apps` each, they need `apps` shards."""

    def __init__(self, shards=2, apps=2, scaling=AT_ONCE, **spec):
        super().__init__(shards, moves=UNPACED)
        auto = {"mode": "Auto", "minShards": 1, "targetLoadPerShard": 10}
        self.set_policy(scaling=auto | scaling, **spec)
        self.names, self.scales = [f"c{n}" for n in range(10)], []
        self.add_all(dict.fromkeys(self.names, apps))

    def need(self, shards):
        for name in self.names:
            self.set_apps(name, shards)

    def step(self, crash_after=None):
        decision = super().step(crash_after)
        if decision.scale and crash_after is None:
            self.scales.append(decision.scale.shards)
        return decision

    def change_workload(self, **fields):
        self.inventory.statefulsets.put(CONTROLLER, replace(self.workload, **fields))

    def check(self):
        def count(container):
            variable = container.env.get(REPLICAS_VARIABLE)
            return int(variable.value) if variable else 1

        believed = {n: count(self.pod(n).container) for n in self.ordinals()}
        secrets = {name: (s.shard_text, s.uid) for name, s in self.inventory.secrets.items()}
        assert_one_owner(believed, self.workload.replicas, count(self.workload.container), secrets)

    def play(self, seconds=180):
        """Let the operator and the StatefulSet controller both work, under the oracle."""
        self.run(each=self.check)
        for _ in range(seconds // 60):
            while self.roll_one():
                self.check()
                self.run(1, each=self.check)
            self.run(60, each=self.check)

    @property
    def resizing(self):
        return self.report.condition("Resizing")
