"""Churn, relists and moves for a long time, beside pods that answer on their metrics port."""

import itertools
import statistics
import time
from collections import deque

from tests.benchmarks import measured, meters
from tests.benchmarks.documents import name_of
from tests.benchmarks.meters import show
from tests.benchmarks.scale import probing, relist, show_pauses
from tests.benchmarks.traffic import reconciling
from tests.support.proxy import Proxy

STATUS_PER_SECOND = 50
# A round adds a cluster with new names throughout, and removes the oldest that was added.
ROUND_SECONDS, APPS_A_ROUND, CLUSTERS_KEPT = 5, 20, 5
ROUNDS_A_DRAIN, ROUNDS_A_RELIST = 6, 30
MOVES = {"maxPerInterval": 20, "intervalSeconds": 10, "cooldownSeconds": 0, "settleSeconds": 0}
PARTS = 10


def _churn(fleet, added):
    argocd, cluster = fleet.argocd, f"passing-{next(fleet.serial)}"
    numbers = [next(fleet.serial) for _ in range(APPS_A_ROUND)]
    argocd.add_cluster(cluster)
    for number in numbers:
        argocd.create("applications", fleet.application(number, cluster))
    added.append((cluster, numbers))
    if len(added) > CLUSTERS_KEPT:
        cluster, numbers = added.popleft()
        for number in numbers:
            argocd.delete("applications", name_of(number))
        argocd.delete("secrets", cluster)


def measure(fleet, options):
    seconds, added, resident, relists = 60 * options.soak_minutes, deque(), [], 0
    with (
        measured.answering(fleet),
        Proxy(fleet.plane, fleet.argocd.namespace) as proxy,
        fleet.operator(proxy.kubeconfig) as operator,
    ):
        meters.until_synced(operator)
        measured.until_measured(fleet, operator)
        since, cpu = time.time(), meters.cpu_seconds(operator)
        with reconciling(fleet, STATUS_PER_SECOND, seconds) as rate, probing(operator) as waits:
            for turn in itertools.takewhile(
                lambda _: time.time() < since + seconds, itertools.count(1)
            ):
                _churn(fleet, added)
                if turn % ROUNDS_A_DRAIN == 1:
                    drain = {"shard": turn // ROUNDS_A_DRAIN % fleet.size.shards, "drain": True}
                    fleet.argocd.set_policy(moves=MOVES, shardSettings=[drain])
                if turn % ROUNDS_A_RELIST == 0:
                    relist(operator, proxy)
                    relists += 1
                for _ in range(ROUND_SECONDS):
                    time.sleep(1)
                    resident.append(meters.resident_mb(operator))
        share = 100 * (meters.cpu_seconds(operator) - cpu) / (time.time() - since)
        print(f" A soak of {options.soak_minutes:g} minutes")
        moves = operator.metric("ballast_reassignments_total")
        done = f"{turn:,} new clusters, {moves:,.0f} moves, {relists} relists"
        show(
            "What happened",
            f"{done}, {rate[0]:.0f} status events a second",
            "some of each",
            moves > 0 and relists > 0,
        )
        show("Plans, and share of a core", f"{meters.plans(operator):,} and {share:.0f}%")
        show_pauses(waits, proxy, since)
        length = len(resident) // PARTS
        parts = [statistics.median(resident[n * length :][:length]) for n in range(PARTS)]
        show("Resident memory in each tenth, MB", " ".join(f"{part:.0f}" for part in parts))
        growth = parts[-1] / parts[PARTS // 2 - 1] - 1
        show("Growth over the second half", f"{growth:.1%}", "under 2%", growth < 0.02)
        peak = meters.peak_mb(operator)
        show("Peak memory", f"{peak:.0f} MB", "at most 200 MB", peak <= 200)
