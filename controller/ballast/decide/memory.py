"""The stage that finds each cluster's memory in MiB, and what is known of each pod's.

A cluster's size starts as an estimate from the costs in model/memory.py, and calibration.py
corrects it by what the pods report. peaks.py finds their bursts. model/capacity.py turns all that
into the room that each pod has, and kills.py acts on it when a pod is killed.
"""

import math
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.argocd import heard
from ballast.decide.calibration import Estimates, calibrate
from ballast.decide.clusters import Clusters
from ballast.decide.health import Shard, Shards
from ballast.decide.inputs import Inputs
from ballast.decide.peaks import fatal_limit, read_peaks, with_peaks
from ballast.decide.sharing import SharedClusters
from ballast.model.capacity import PodMemory, Pods, allowance
from ballast.model.decision import NOTHING, Findings, wake_at
from ballast.model.memory import Costs, Footprint, mostly_measured
from ballast.model.objects import Container
from ballast.model.snapshot import Scrape
from ballast.model.state import Peak, Stray

# Optional moves wait this long at most for a pod that answers but never comes to rest.
_PATIENCE_SECONDS = 600
# A figure counts as measured while the pod's own reading is within this part of it.
_AGREEMENT = 0.15


class Memory(Struct, frozen=True):
    """What is known of the clusters' and the pods' memory, before any plan."""

    # None where the policy turns memory off. Every size is then 0.
    pods: Pods | None
    # Each cluster's MiB, by server, and the sum of those that each shard's pod has now.
    sizes: Mapping[str, int]
    used: Mapping[int, int]
    costs: Costs
    # The servers whose size has been measured.
    measured: frozenset[str] = frozenset()
    # The first measurement is on its way, and optional moves wait for it.
    measuring: bool = False
    # The burst to assume while no pod has shown its usual one.
    allowance: int = 0
    # What is to be stored: the footprints that have changed, by server, and the rest by shard.
    footprints: Mapping[str, Footprint] = {}
    peaks: Mapping[int, Peak] = {}
    strays: Mapping[int, Stray] = {}
    findings: Findings = NOTHING

    @property
    def fullest(self) -> int:
        """The most MiB of clusters that any pod has now."""
        return max(self.used.values(), default=0)


def size_memory(
    inputs: Inputs, shards: Shards, clusters: Clusters, shared: SharedClusters
) -> Memory:
    """Return the sizes and the pods' memory, corrected by their latest readings and kills."""
    policy, costs = inputs.spec.memory, inputs.previous.memory_costs
    if not policy.enabled:
        return Memory(None, dict.fromkeys(clusters.by_server, 0), {}, costs)

    scrapes = heard(inputs.snapshot)
    estimates = Estimates(costs, clusters, scrapes)
    strays = calibrate(estimates, inputs, shards, clusters, shared, scrapes)
    sizes = estimates.rounded_mib()
    used, left = _sum_by_shard(shards, clusters, shared, sizes)
    measured = [server for server, footprint in estimates.footprints.items() if footprint.measured]
    measured_mib = sum(sizes[server] for server in measured)
    known = mostly_measured([(measured_mib, True), (sum(sizes.values()) - measured_mib, False)])

    controller = inputs.snapshot.controller
    template = controller.workload.container if controller else Container()
    each, held = {}, {}
    for shard in shards.each:
        number, scrape = shard.number, scrapes.get(shard.number)
        stray = strays[number].mib if number in strays else 0
        pod = _pod_memory(shard, template, scrape, 0 if shard.killed else stray)
        confirmed = _is_confirmed(inputs, shard, scrape, estimates.base + used[number] + pod.stray)
        each[number] = replace(pod, confirmed=confirmed)
        held[number] = used[number] + left[number] + stray
    usual = _next_pod(template, shards, each)
    pods = Pods(known, estimates.base, each, usual, policy.limit_percent)

    syncing = {each.applied for each in clusters if each.cluster.tally.busy}
    peaks, doubtful = read_peaks(inputs.previous.peaks, scrapes, pods, held, syncing, inputs.now)
    processors = controller.processors if controller else None
    guess = max(doubtful, allowance(estimates.costliest_schema(), processors))
    fatal = max(fatal_limit(shard, peaks.get(shard.number), known) for shard in shards.each)
    pods = replace(with_peaks(pods, peaks, guess), fatal_limit=fatal)

    deadlines = (each.usage.since + _PATIENCE_SECONDS for each in scrapes.values() if each.usage)
    until = min(deadlines, default=0)
    awaited = not known and inputs.now < until <= inputs.now + _PATIENCE_SECONDS
    return Memory(
        pods=pods,
        sizes=sizes,
        used=used,
        costs=estimates.costs,
        measured=frozenset(measured),
        measuring=not known and any(sizes.values()) and (awaited or inputs.snapshot.pods_unasked),
        footprints=estimates.changed,
        allowance=guess,
        peaks=peaks,
        strays=strays,
        findings=wake_at(until) if awaited else NOTHING,
    )


def _sum_by_shard(
    shards: Shards, clusters: Clusters, shared: SharedClusters, sizes: Mapping[str, int]
) -> tuple[dict[int, int], dict[int, int]]:
    """Return the MiB of the clusters that each pod has, and of those that it has lost to moves."""
    started = {shard.number: shard.pod.started_at for shard in shards.each if shard.pod}
    used = dict.fromkeys(range(len(shards.each)), 0)
    left = used.copy()
    for server, each in clusters.by_server.items():
        if (shard := each.baseline) is not None and shard in used:
            used[shard] += sizes[server]
        move = each.record.handover
        if move and move.source is not None and move.at > started.get(move.source, math.inf):
            left[move.source] += sizes[server]
    for server, split in shared.by_server.items():
        for guest in split.guests:
            used[guest] += sizes[server]
    return used, left


def _pod_memory(shard: Shard, template: Container, scrape: Scrape | None, stray: int) -> PodMemory:
    """Return what is known of the shard's pod. While it has none, the template stands in."""
    container = shard.pod.container if shard.pod else template
    go = scrape.sample.go if scrape else container.go
    looping = shard.record.looping
    return PodMemory(container.memory_limit_mib, go, stray, killed=shard.killed, looping=looping)


def _next_pod(template: Container, shards: Shards, each: Mapping[int, PodMemory]) -> PodMemory:
    """Return a pod as the template would make it now.

    Its Go settings are those of a running pod with the same ones in its spec, if there is any,
    since that pod's metrics show what is really in effect.
    """
    alike = (s.number for s in shards.each if s.pod and s.pod.container.go == template.go)
    return PodMemory(template.memory_limit_mib, next((each[n].go for n in alike), template.go))


def _is_confirmed(inputs: Inputs, shard: Shard, scrape: Scrape | None, figure: int) -> bool:
    """Return whether the pod is ready and answers, and any reading of it agrees with `figure`."""
    last = inputs.snapshot.scrapes.get(shard.pod.name, Scrape()) if shard.pod else Scrape()
    if not shard.ready or last.failures >= inputs.spec.health.probe.failure_threshold:
        return False
    reading = scrape.usage.mib if scrape and scrape.usage else None
    return reading is None or abs(reading - figure) <= _AGREEMENT * reading
