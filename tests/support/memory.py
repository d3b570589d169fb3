"""A World whose pods use memory, say so on their metrics pages, and are killed at their limit."""

from msgspec.structs import replace

from ballast.model.memory import MIB
from tests.support.scraping import INTERVAL, ScrapedWorld, page
from tests.support.world import CONTROLLER, server_of

BASE = 120


def memory_page(mib, names, kinds=None, garbage=0):
    """Of a pod whose heap's goal is what lies above BASE, and that holds `garbage` beyond it."""
    lines = [
        f"process_resident_memory_bytes {(mib + garbage) * MIB:e}",
        f"go_memstats_next_gc_bytes {(mib - BASE + 1) * MIB:e}",
        f"go_memstats_heap_sys_bytes {(mib - BASE + 1 + garbage) * MIB:e}",
        "go_memstats_heap_released_bytes 0",
    ]
    lines += [
        f'argocd_cluster_api_resources{{server="{server_of(name)}"}} {(kinds or {}).get(name, 58)}'
        for name in names
    ]
    clusters = page(dict.fromkeys(names, 100)).replace("} 120\n", "} 3600\n")
    return clusters + "\n".join(lines) + "\n"


class MemoryWorld(ScrapedWorld):
    """`sizes` is what each cluster truly adds to its pod."""

    def __init__(self, shards=3, limit=None, **spec):
        self.limit, self.sizes, self.kinds, self.kills = limit, {}, {}, []
        self.garbage = lambda: 0
        super().__init__(shards, **spec)

    def edit_workload(self, replicas, variable):
        super().edit_workload(replicas, variable)
        container = replace(self.workload.container, memory_limit_mib=self.limit)
        self.inventory.statefulsets.put(CONTROLLER, replace(self.workload, container=container))

    def place(self, **clusters):
        """Each is its shard, its Applications and its true MiB."""
        for name, (shard, apps, mib) in clusters.items():
            self.add(name, apps, shard, ours=True)
            self.sizes[name] = mib

    def on(self, shard):
        return [name for name, at in self.shards().items() if at == shard]

    def used(self, shard):
        return BASE + sum(self.sizes[name] for name in self.on(shard))

    def busiest(self):
        return max(map(self.used, self.ordinals()))

    def scrape(self, rounds=1):
        for _ in range(rounds):
            self.now += INTERVAL
            for shard in self.ordinals():
                if self.limit and self.used(shard) > self.limit:
                    self.kills.append(shard)
                    self.set_pod(shard, crash="OOMKilled")
                    self.scrapes.pop(self.pod(shard).name, None)
                elif self.pod(shard).ready:
                    mib = self.used(shard) * self.noise()
                    text = memory_page(mib, self.on(shard), self.kinds, self.garbage())
                    self.show(shard, None if shard in self.unscrapable else text)
            self.reconcile()
            self.run()

    def memory(self, shard):
        return self.report.shards[shard].memory


def hubs_and_edges(limit=None, edges=24, **spec):
    """Even in memory, and far from even in Applications."""
    world = MemoryWorld(3, limit, **spec)
    world.place(hub0=(0, 60, 60), hub1=(1, 60, 60))
    shards = [2, 2, *(n % 3 for n in range(edges - 2))]
    world.place(**{f"edge{n}": (shard, 1, 25) for n, shard in enumerate(shards)})
    return world
