"""What must hold of the cluster Secrets after any fault, judged by the API server's history."""

import json
from collections import defaultdict
from datetime import datetime
from itertools import pairwise

import urllib3

from ballast.demo.argocd import server_of
from tests.support.manifests import encoded
from tests.support.waiting import eventually


def lopsided(argocd, clusters, budget, interval, copies=True, **moves):
    """Three shards with everything on the first, and a policy that may spread it out.

    With `copies`, each server has a second Secret. There is no cooldown to hide a second move.
    """
    argocd.install(shards=3)
    names = [f"c{number:02}" for number in range(clusters)]
    argocd.add_clusters(dict.fromkeys(names, 1), shard=0)
    for name in names if copies else ():
        argocd.add_cluster(f"{name}-copy", shard=0, server=server_of(name))
    pace = {"maxPerInterval": budget, "intervalSeconds": interval, "cooldownSeconds": 0}
    argocd.set_policy(adoptExisting=True, moves=pace | {"settleSeconds": 0, "nudge": False} | moves)
    return Audit(argocd, budget, interval)


def _written_at(secret):
    """By the API server's clock, in whole seconds, so a slow test cannot bunch moves up."""
    managers = secret["metadata"]["managedFields"]
    (ours,) = (each for each in managers if each["manager"] == "ballast")
    return datetime.fromisoformat(ours["time"]).timestamp()


def _all_but_shard(secret):
    data = {key: value for key, value in secret["data"].items() if key != "shard"}
    kept = ("uid", "labels", "annotations", "finalizers", "ownerReferences")
    return data, [secret["metadata"].get(key) for key in kept]


class Audit:
    """Replays every version that the namespace's Secrets have had since it was made."""

    def __init__(self, argocd, budget=10_000, interval=1):
        self.argocd, self.budget, self.interval = argocd, budget, interval
        self.history = defaultdict(list)
        self.relist()

    def relist(self):
        """Go on from the present. A restarted API server has forgotten the past."""
        listing = self.argocd.api.get(self.argocd.path("secrets"))
        self._version = listing["metadata"]["resourceVersion"]
        for secret in listing["items"]:
            self.history[secret["metadata"]["name"]].append(secret)

    def _catch_up(self, plane):
        newest = max(map(int, self.argocd.versions().values()))
        if newest <= int(self._version):
            return
        with urllib3.PoolManager(ca_certs=str(plane.certificate), timeout=30) as pool:
            events = pool.request(
                "GET",
                f"{plane.url}{self.argocd.path('secrets')}",
                fields={"watch": "true", "resourceVersion": self._version},
                headers={"Authorization": f"Bearer {plane.token}"},
                preload_content=False,
            )
            for event in map(json.loads, events):
                assert event["type"] != "ERROR", event
                metadata = event["object"]["metadata"]
                self.history[metadata["name"]].append(event["object"])
                self._version = metadata["resourceVersion"]
                if int(self._version) >= newest:
                    break
            events.close()

    def check(self, plane, shards=3):
        """Assert the invariants, and return when each server that moved did so."""
        self._catch_up(plane)
        valid = encoded({shard: shard for shard in range(shards)}).values()
        values, moved_at = defaultdict(set), {}
        for name, versions in self.history.items():
            server, last = versions[0]["data"]["server"], versions[-1]["data"].get("shard")
            assert last in valid, f"{name} has no valid shard"
            values[server].add(last)
            moves = []
            for before, after in pairwise(versions):
                assert _all_but_shard(after) == _all_but_shard(before), f"{name} was altered"
                old, new = before["data"].get("shard"), after["data"].get("shard")
                assert new == old or new in valid, f"{name} was given no valid shard"
                if old not in (None, new):
                    moves.append(_written_at(after))
            assert len(moves) <= 1, f"{name} moved {len(moves)} times"
            if moves:
                moved_at[server] = min(moves[0], moved_at.get(server, moves[0]))
        assert all(len(each) == 1 for each in values.values()), "Secrets of one server disagree"
        times = sorted(moved_at.values())
        for first, beyond in zip(times, times[self.budget :], strict=False):
            assert beyond - first >= self.interval, f"over the budget: {times}"
        return times

    def settles(self, plane, shards=3):
        """Wait until the operator says that it has finished, then `check`."""

        def finished():
            status, loads = self.argocd.status(), self.argocd.loads()
            assert status["shards"] == shards
            assert self.argocd.within_bounds()
            assert {each["shard"]: each["load"] for each in status["shardLoads"]} == loads

        eventually(finished, 90, interval=0.3)
        return self.check(plane, shards)
