"""The demo's made-up fleet, and the tables that show it. All figures are read from Secrets."""

from collections import Counter
from collections.abc import Mapping

from ballast.model.memory import Costs
from ballast.model.names import LOCAL_SERVER
from ballast.model.placement import Algorithm, Registration
from ballast.planning.argocd import assign
from ballast.sandbox.argocd import ArgoCD
from ballast.sandbox.manifests import server_of
from ballast.views.text import bar, table

Shards = Mapping[str, int]

_NAMES = """
    amsterdam bogota cairo chicago dallas dublin frankfurt jakarta lagos lima london madrid
    milan montreal mumbai nairobi osaka oslo paris santiago seoul sydney tokyo warsaw
"""
_LARGE = (90, 72, 60, 48)
_SMALL = (36, 30, 28, 25, 24, 22, 20, 18, 17, 16, 15, 14, 12, 11, 10, 9, 8, 6, 5, 4)


class DemoFleet:
    def __init__(self, argocd: ArgoCD, shards: int) -> None:
        self._argocd = argocd
        names = _NAMES.split()
        self._uids = {name: argocd.add_cluster(name)["metadata"]["uid"] for name in names}
        self.apps = dict.fromkeys(names, 0)
        # Argo CD hashes UIDs, which are random. For a fleet that is lopsided on every run, the
        # large clusters are chosen afterwards, from those that share a shard.
        placed = self.under(Algorithm.LEGACY, shards)
        crowded = Counter(placed.values()).most_common(1)[0][0]
        large = [name for name in names if placed[name] == crowded][: len(_LARGE)]
        small = [name for name in names if name not in large]
        self.apps = dict(zip(large + small, _LARGE + _SMALL, strict=True))
        self.total = sum(self.apps.values())
        for name, count in self.apps.items():
            argocd.add_apps(name, count)

    def under(self, algorithm: Algorithm, shards: int) -> Shards:
        """Where one of Argo CD's own algorithms puts each cluster."""
        known = [Registration(server_of(n), uid, self.apps[n]) for n, uid in self._uids.items()]
        placed = assign(algorithm, [Registration(LOCAL_SERVER, "", 0), *known], shards)
        return {name: placed[server_of(name)] for name in self.apps}

    def recorded(self) -> Shards:
        """The clusters whose Secrets name a shard."""
        return {name: n for name, n in self._argocd.shards().items() if isinstance(n, int)}

    def bars(self, placed: Shards, shards: int) -> str:
        loads, clusters = self._loads(placed), Counter(placed.values())
        memory = self._memory(placed, shards)
        # One scale for all of the demo's charts, so that they can be compared.
        return "\n".join(
            f"shard {n}  {bar(loads[n], self.total, 20)} {loads[n]:4} apps {clusters[n]:3} clusters"
            f"  {loads[n] * shards / self.total:4.0%} of fair  {memory[n]:4} MiB"
            for n in range(shards)
        )

    def moves(self, before: Shards, after: Shards) -> str:
        rows = [
            (name, self.apps[name], f"shard {before[name]} -> {after[name]}")
            for name in self._moved(before, after)
        ]
        return table(("MOVED", "APPS", ""), rows, right=["APPS"])

    def comparison(self, before: Shards, after: Shards, old: int, new: int) -> str:
        """What going from `old` to `new` shards cost, beside what it costs without Ballast."""
        runs = {"Ballast": (before, after)} | {
            f"Argo CD {each}": (self.under(each, old), self.under(each, new)) for each in Algorithm
        }
        rows = []
        for title, (start, end) in runs.items():
            moved = self._moved(start, end)
            peak = max(self._loads(end).values()) * new / self.total
            apps = sum(self.apps[name] for name in moved)
            mib = max(self._memory(end, new))
            rows.append((title, len(moved), apps, f"{peak:.0%} of fair", mib))
        header = ("", "MOVES", "APPS MOVED", "BUSIEST SHARD", "MOST MiB")
        return table(header, rows, right=header[1:])

    def _moved(self, before: Shards, after: Shards) -> list[str]:
        return [name for name in self.apps if before[name] != after[name]]

    def _memory(self, placed: Shards, shards: int) -> list[int]:
        """Each pod's MiB, as the operator estimates it where it cannot measure."""
        costs = Costs()
        pods = [costs.of_empty_pod(self.total)] * shards
        for name, shard in placed.items():
            pods[shard] += round(costs.of_cluster(self.apps[name]))
        return pods

    def _loads(self, placed: Shards) -> Counter[int]:
        return Counter(shard for name, shard in placed.items() for _ in range(self.apps[name]))
