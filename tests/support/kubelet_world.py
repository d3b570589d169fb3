"""A World whose pods use memory as real ones do, under a kubelet that kills and restarts them.

The figures are from Argo CD 3.5.1 on a real Node, in the drills' two fleets. There a pod held 25
MiB beside its clusters, and 83 more of its binary were resident. It read a quarter higher in its
first seconds, and a release added 350 to 470 MiB and three tenths of its clusters, for half a
minute. Under GOMEMLIMIT it survived at a little over half of all that.
"""

from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from ballast.model.capacity import GoSettings
from ballast.model.memory import MIB
from tests.support.scraping import INTERVAL, ScrapedWorld
from tests.support.world import CONTROLLER, server_of

TICK = 10
RUNTIME, BINARY = 25, 83
SYNCS_A_TICK = 8
# Without a nudge, a new owner starts on a cluster after about this long.
HANDOVER_SECONDS = 60


@dataclass
class Run:
    """One run of a pod's container."""

    since: float
    peak: float = 0
    heap: float = 0
    syncs: int = 0
    leaked: float = 0
    # Since when it has worked on each cluster, and what each has grown by in that time.
    caches: dict = field(default_factory=dict)
    grown: dict = field(default_factory=dict)


class KubeletWorld(ScrapedWorld):
    """With `operating` false, nothing is decided, which is the fleet without Ballast."""

    def __init__(self, shards=3, limit=None, go_limit=None, **spec):
        self.limit, self.go_limit, self.operating = limit, go_limit, True
        self.sizes, self.apps, self.unsynced = {}, {}, Counter()
        # What a release adds: so many MiB, and this part of the pod's clusters.
        self.burst, self.burst_part = 350, 0.3
        # MiB a second: by shard for a leak, and by cluster for one that exhausts its pod.
        self.leaks, self.bad = {}, {}
        self.runs, self.restart_at, self.backoff = {}, {}, Counter()
        # Each kill's time and shard, and the seconds that Applications have gone unreconciled.
        self.kills, self.unreconciled = [], 0
        self.cache_age = lambda seconds: seconds
        self._moved_at, self._owners = {}, {}
        super().__init__(shards)
        defaults = {"maxPerInterval": 5, "cooldownSeconds": 600, "settleSeconds": 60}
        self.set_policy(moves=defaults)
        self.set_policy(**spec)

    # Setting the scene

    def edit_workload(self, replicas, variable):
        super().edit_workload(replicas, variable)
        memory = {"memory_limit_mib": self.limit, "go": GoSettings(100, self.go_limit)}
        container = replace(self.workload.container, name="controller", **memory)
        self.inventory.statefulsets.put(CONTROLLER, replace(self.workload, container=container))

    def set_memory(self, limit, go_limit=None):
        """Change the template and delete every pod. The StatefulSet makes them again in order."""
        self.limit, self.go_limit = limit, go_limit
        self.edit_workload(self.workload.replicas, self.workload.replicas)
        for shard in self.ordinals():
            self.delete_pod(shard)

    def place(self, **clusters):
        """Each is its shard, its Applications and its true MiB."""
        for name, (shard, apps, mib) in clusters.items():
            self.add(name, apps, shard, ours=True)
            self.sizes[name], self.apps[name] = mib, apps

    def release(self, *names):
        """A commit changes every Application of these clusters, or of all."""
        for name in names or self.apps:
            self.unsynced[name] = self.apps[name]
            self.edit_apps(name, busy=True)

    def kill(self, shard):
        """The kubelet restarts it at once the first time, and then waits for up to five minutes."""
        run = self.runs.pop(shard)
        self.backoff[shard] = 0 if self.now - run.since > 600 else self.backoff[shard]
        self.restart_at[shard] = self.now + self.backoff[shard]
        self.backoff[shard] = min(300, 2 * self.backoff[shard] or 10)
        self.kills.append((self.now, shard))
        self.scrapes.pop(self.pod(shard).name, None)
        self.set_pod(shard, False, "OOMKilled", started_at=0)

    def evict(self, shard):
        """The pod fails and is replaced, with no decision in between."""
        self.kills.append((self.now, shard))
        self.set_pod(shard, False, evicted=True)
        self.start_pod(shard, ready=False)

    def start_pod(self, shard, ready=True):
        super().start_pod(shard, ready)
        self.runs[shard], self.backoff[shard] = Run(self.now), 0
        self.restart_at.pop(shard, None)
        self.scrapes.pop(self.pod(shard).name, None)

    def delete_pod(self, shard):
        super().delete_pod(shard)
        self.runs.pop(shard, None)
        self.restart_at.pop(shard, None)
        self.scrapes.pop(f"{CONTROLLER}-{shard}", None)

    def break_pod(self, shard):
        """It stays unready, as on a Node that is lost."""
        del self.runs[shard]
        self.scrapes.pop(self.pod(shard).name, None)
        self.set_pod(shard, ready=False)

    # Time

    def play(self, seconds):
        for _ in range(int(seconds) // TICK):
            self.now += TICK
            pods = dict(self.inventory.pods)
            self._note_moves()
            self._start_pods()
            for shard in list(self.runs):
                self._work(shard)
            ready = (run for shard, run in self.runs.items() if self.pod(shard).ready)
            working = {name for run in ready for name in run.caches}
            self.unreconciled += TICK * sum(self.apps[name] for name in self.apps.keys() - working)
            if not self.operating:
                continue
            if scraping := self.now % INTERVAL == 0:
                for shard in filter(lambda shard: self.pod(shard).ready, self.runs):
                    self.show(shard, None if shard in self.unscrapable else self._page(shard))
            due = self.decision is None or self.decision.wake_at <= self.now
            if scraping or due or pods != self.inventory.pods:
                self.run(0, reconciling=False)
        return self

    def _note_moves(self):
        for name, shard in self.shards().items():
            if self._owners.setdefault(name, shard) != shard:
                self._owners[name], self._moved_at[name] = shard, self.now

    def _start_pods(self):
        for shard in range(self.workload.replicas):
            if self.restart_at.get(shard, self.now + 1) <= self.now:
                del self.restart_at[shard]
                self.runs[shard] = Run(self.now)
                self.set_pod(shard, False, started_at=self.now)
            earlier = (self.pod(before) for before in range(shard))
            if not self.pod(shard) and all(pod and pod.ready for pod in earlier):
                self.start_pod(shard, ready=False)

    def _work(self, shard):
        run, container = self.runs[shard], self.pod(shard).container
        waited = self.now - HANDOVER_SECONDS
        # A pod that starts after a move takes up the cluster at once.
        mine = [n for n in self.on(shard) if self._moved_at.get(n, 0) <= max(waited, run.since)]
        new = [name for name in mine if name not in run.caches]
        run.caches = {name: run.caches.get(name, self.now) for name in mine}
        held = sum(self.sizes[name] for name in mine)
        run.leaked += TICK * self.leaks.get(shard, 0)
        run.grown = {name: run.grown.get(name, 0) + TICK * self.bad.get(name, 0) for name in mine}
        grown = run.leaked + sum(run.grown.values())
        syncing = sum(self.unsynced[name] for name in mine)
        passing = (self.burst + self.burst_part * held) * min(1, syncing / 6)
        run.heap = held + grown + max(passing, 0.25 * sum(self.sizes[name] for name in new))
        most = max(container.go.limit_mib or 10**9, 2 * RUNTIME + run.heap / 2)
        run.peak = max(run.peak, used := min(RUNTIME + run.heap, most))
        if used > (container.memory_limit_mib or used):
            return self.kill(shard)
        if self.now > run.since and not self.pod(shard).ready:
            self.set_pod(shard)
        for name in mine:
            if name in new or self.now % 120 == 0:
                self.edit_apps(name, 1, reconciled_at=self.now)
        for name in [n for n in mine for _ in range(self.unsynced[n])][:SYNCS_A_TICK]:
            run.syncs += 1
            self.unsynced[name] -= 1
            if not self.unsynced[name]:
                self.edit_apps(name, busy=False)
        return None

    def _page(self, shard):
        run, go_limit = self.runs[shard], self.pod(shard).container.go.limit_mib
        goal = min(run.heap + 1, go_limit - RUNTIME if go_limit else 10**9)
        figures = {
            "process_resident_memory_bytes": BINARY + RUNTIME + goal,
            "go_memstats_heap_sys_bytes": goal,
            "go_memstats_next_gc_bytes": goal,
            "go_memstats_sys_bytes": run.peak,
            "go_gc_heap_live_bytes": (run.heap + 1) / 2,
            "go_gc_gomemlimit_bytes": go_limit or 2**43,
        }
        lines = [f"{series} {mib * MIB:e}" for series, mib in figures.items()]
        lines.append("go_gc_gogc_percent 100")
        lines.append(f'argocd_app_sync_total{{dest_server="https://any"}} {run.syncs}')
        for name in self.on(shard):
            lines.append(f'argocd_app_info{{dest_server="{server_of(name)}"}} {self.apps[name]}')
        for name, since in run.caches.items():
            server = f'{{server="{server_of(name)}"}}'
            lines.append(f"argocd_cluster_api_resources{server} 58")
            lines.append(
                f"argocd_cluster_cache_age_seconds{server} {self.cache_age(self.now - since)}"
            )
        return "\n".join(lines) + "\n"

    # Reading back

    def on(self, shard):
        return [name for name, at in self.shards().items() if at == shard]

    def memory(self, shard):
        return self.report.shards[shard].memory

    def killed(self, since=0):
        """How often each shard's pod was killed."""
        return Counter(shard for at, shard in self.kills if at >= since)

    def moved(self, since=0):
        return [move for move in self.moves() if move.at >= since]

    def reasons(self):
        return {problem.reason for problem in self.report.problems}

    def all_reconciled(self):
        return {name for run in self.runs.values() for name in run.caches} == self.apps.keys()


def even_fleet(limit=None, go_limit=None, shards=3, each=6, **spec):
    """Like the drills' fleets: a pod reads 380 MiB at rest, and reaches 730 in a release."""
    world = KubeletWorld(shards, limit, go_limit, **spec)
    world.place(**{f"c{n}": (n % shards, 4, 45) for n in range(shards * each)})
    return world.play(420)
