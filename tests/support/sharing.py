"""A World with one huge cluster, and pods that can get the sidecar."""

from collections import Counter

from msgspec.structs import replace

from ballast.model.sharing import Sharing, Sidecar
from ballast.model.snapshot import Refusal
from tests.support.memory import MemoryWorld
from tests.support.world import CONTROLLER, UNPACED, server_of

BIG = server_of("big")


class SharingWorld(MemoryWorld):
    def __init__(self, shards=3, apps=90, members=(0, 1, 2), limit=None, moves=UNPACED):
        self.sharing, self.sidecar, self.application_moves = Sharing(BIG, "big", members), None, []
        super().__init__(shards, limit, moves=moves)
        self.place(big=(members[0], apps, 200))

    def edit_workload(self, replicas, variable):
        super().edit_workload(replicas, variable)
        container = replace(self.workload.container, sidecar=self.sidecar)
        self.inventory.statefulsets.put(CONTROLLER, replace(self.workload, container=container))

    def set_sidecar(self, sidecar, roll=True):
        self.sidecar = sidecar
        self.edit_workload(self.workload.replicas, self.workload.replicas)
        while roll and self.roll_one():
            pass

    def wish(self):
        self.set_policy(split=[{"server": BIG, "shards": list(self.sharing.shards)}])

    def share(self, seconds=60):
        self.wish()
        self.set_sidecar(Sidecar((self.sharing,)))
        self.run(seconds)
        return self

    def step(self, crash_after=None):
        decision = super().step(crash_after)
        self.application_moves += [(self.now, each) for each in decision.application_moves]
        return decision

    def apps(self):
        return {key: self.inventory.apps.get(key) for key in self._app_keys("big")}

    def parts(self):
        return Counter(self.sharing.owner(app.traits.owner) for app in self.apps().values())

    def answer_refreshes(self):
        self.edit_apps("big", refreshing=False, reconciled_at=self.now // 1)

    def refuse_application_moves(self, seconds):
        """As if Ballast had just found that it lacks the right to patch Applications."""
        refusal = Refusal("403 Forbidden", self.now + seconds)
        self.applications_forbidden = refusal if seconds else None
