"""Controller pods' metrics pages, and a World that scrapes them through the real Smoother."""

from collections import Counter

from msgspec.structs import replace

from ballast.discovery.metrics import Smoother, read_page
from ballast.model.snapshot import Sample, Scrape
from tests.support.world import UNPACED, World, server_of

INTERVAL = 30


def page(objects, seconds=None, claimed=None):
    """As Argo CD writes it. Each argument is by cluster name; `claimed` defaults to `objects`."""
    lines = []
    for name in objects if claimed is None else claimed:
        lines.append(
            'argocd_app_info{autosync_enabled="true",dest_namespace="default",'
            f'dest_server="{server_of(name)}",name="{name}-app",namespace="argocd"}} 1'
        )
    for name, count in objects.items():
        server = f'server="{server_of(name)}"'
        lines += [
            f"argocd_cluster_api_resource_objects{{{server}}} {count}",
            f"argocd_cluster_cache_age_seconds{{{server}}} 120",
            f'argocd_cluster_connection_status{{k8s_version="1.33",{server}}} 1',
        ]
    for name, total in (seconds or {}).items():
        labels = f'dest_server="{server_of(name)}",namespace="argocd"'
        lines.append(f"argocd_app_reconcile_sum{{{labels}}} {total}")
    return "\n".join(lines) + "\n"


class ScrapedWorld(World):
    """`objects` and `rates` (seconds a minute) are what each cluster truly costs."""

    def __init__(self, shards=2, **spec):
        super().__init__(shards, moves=UNPACED)
        self.set_policy(**spec)
        self.objects, self.rates, self.unscrapable = {}, {}, set()
        self.totals = Counter()
        self.noise = lambda: 1
        self.restart_operator()

    def restart_operator(self):
        self.smoother, self.scrapes = Smoother(), {}

    def show(self, shard, sample):
        """One scrape of one pod: a Sample, a page, or None if it fails."""
        name = self.pod(shard).name
        before = self.scrapes.get(name, Scrape())
        if sample is None:
            failed = {"failures": before.failures + 1, "error": "no answer"}
            self.scrapes[name] = replace(before, objects={}, reconcile_seconds={}, **failed)
            return
        sample = read_page(sample.encode()) if isinstance(sample, str) else sample
        half_life = self.inventory.spec().load.smoothing_seconds
        self.scrapes[name] = self.smoother.absorb(before, sample, self.now, half_life)

    def scrape(self, rounds=1):
        """Every pod reports the clusters that it has, and the operator decides."""
        for _ in range(rounds):
            self.now += INTERVAL
            shards = self.shards()
            for shard in self.ordinals():
                objects, totals = {}, {}
                for name in (name for name in self.objects if shards[name] == shard):
                    self.totals[shard, name] += self.rates[name] * self.noise() * INTERVAL / 60
                    totals[server_of(name)] = self.totals[shard, name]
                    objects[server_of(name)] = self.objects[name] * self.noise()
                sample = Sample(objects, totals, frozenset(objects), frozenset(objects))
                self.show(shard, None if shard in self.unscrapable else sample)
            self.run()
