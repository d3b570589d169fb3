"""Each cluster's MiB and each pod's capacity, from estimates that the pods' own figures correct."""

from collections.abc import Mapping, Set

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.argocd import heard
from ballast.decide.calibration import SETTLE_SECONDS, UNKNOWN, Calibration, Evidence, Known, learn
from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.health import Shard, Shards
from ballast.decide.inputs import Inputs
from ballast.decide.sharing import SharedClusters
from ballast.model.decision import NOTHING, Findings, wake_at
from ballast.model.memory import Costs, Footprint, PodLimits, mostly_measured, priority_of
from ballast.model.objects import Pod
from ballast.model.placement import Priority, Slot
from ballast.model.snapshot import Scrape

# Optional moves wait no longer for a pod that answers but never comes to rest.
PATIENCE_SECONDS = 600
# What a kill showed is believed for this long, unless a reading replaces it.
KILL_SECONDS = 24 * 3600


class Memory(Struct, frozen=True):
    # None where the policy turns memory off. Every size is then 0.
    pods: PodLimits | None
    sizes: Mapping[str, int]
    # The clusters whose size has been measured, and the shards whose pods no longer confirm that.
    measured: frozenset[str]
    silent: frozenset[int]
    # The shards' own, with their capacities.
    slots: tuple[Slot, ...]
    # The first measurement is on its way.
    measuring: bool
    costs: Costs
    # For the clusters where this has changed.
    footprints: Mapping[str, Footprint]
    findings: Findings

    @property
    def priority(self) -> Priority:
        return self.pods.priority if self.pods else Priority.LOAD_ALONE


def _limit(inputs: Inputs, shard: Shard) -> int | None:
    controller = inputs.snapshot.controller
    if shard.pod:
        return shard.pod.container.memory_limit_mib
    return controller.workload.container.memory_limit_mib if controller else None


def _hoards(pod: Pod) -> bool:
    """With GOGC off the heap grows to GOMEMLIMIT, which tells nothing of the clusters."""
    variable = pod.container.env.get("GOGC")
    return variable is not None and (variable.value or "").lower() == "off"


def _known(each: AssessedCluster, brief: bool) -> Known:
    tally = each.cluster.tally
    syncs = tally.busy if brief else 0
    return Known(each.signals.applications, each.record.footprint, syncs, tally.witnesses > 0)


def _evidence(
    inputs: Inputs,
    shards: Shards,
    clusters: Clusters,
    splits: SharedClusters,
    scrapes: Mapping[int, Scrape],
    emptied: Set[str],
    fleet_apps: int,
) -> Evidence:
    moves = {s: e.record.handover for s, e in clusters.by_server.items() if e.record.handover}
    settling = [s for s, move in moves.items() if inputs.now < move.at + SETTLE_SECONDS]
    brief = any(each.usage and not each.usage.outlasts_a_burst for each in scrapes.values())
    known = {server: _known(each, brief) for server, each in clusters.by_server.items()}
    known |= {server: replace(known[server], apps=1) for server in emptied}
    return Evidence(
        costs=inputs.previous.memory_costs,
        fleet_apps=fleet_apps,
        scrapes=scrapes,
        metered={
            shard.number: [s for s, each in splits.by_server.items() if shard.number in each.guests]
            for shard in shards.each
            # A pod that was just killed has yet to grow back.
            if shard.number in scrapes and not shard.killed
        },
        clusters=known,
        left={server: moves[server].source for server in settling},
    )


def _least(footprint: Footprint, now: float) -> int:
    return footprint.least if now < footprint.least_until <= now + KILL_SECONDS else 0


def _blamed(
    footprints: Mapping[str, Footprint], sizes: Mapping[str, float], room: int, now: float
) -> dict[str, Footprint]:
    """A killed pod used at least its limit, which is put down to the largest of its clusters."""
    if not footprints:
        return {}
    largest = max(footprints, key=lambda s: (_least(footprints[s], now), sizes[s], s))
    least = round(room - sum(size for server, size in sizes.items() if server != largest))
    until = now + KILL_SECONDS
    return {largest: replace(footprints[largest], least=max(0, least), least_until=until)}


def _after_kills(
    inputs: Inputs,
    shards: Shards,
    clusters: Clusters,
    lesson: Calibration,
    apps: Mapping[str, int],
    base: int,
) -> dict[str, Footprint]:
    """The footprints that a new kill changes."""
    changed: dict[str, Footprint] = {}
    for shard in shards.each:
        before = inputs.previous.shards.get(shard.number)
        news = shard.killed and (before is None or before.killed_at != shard.record.killed_at)
        if news and (limit := _limit(inputs, shard)):
            there = {
                server: lesson.footprints.get(server) or each.record.footprint or UNKNOWN
                for server, each in clusters.by_server.items()
                if each.applied == shard.number
            }
            sizes = {s: footprint.size(lesson.costs, apps[s]) for s, footprint in there.items()}
            changed |= _blamed(there, sizes, limit - base, inputs.now)
    return changed


def size_memory(
    inputs: Inputs,
    shards: Shards,
    clusters: Clusters,
    splits: SharedClusters,
) -> Memory:
    policy, slots = inputs.spec.memory, tuple(shard.slot for shard in shards.each)
    if not policy.enabled:
        sizes, costs = dict.fromkeys(clusters.by_server, 0), inputs.previous.memory_costs
        return Memory(None, sizes, frozenset(), frozenset(), slots, False, costs, {}, NOTHING)
    hoarding = {shard.number for shard in shards.each if shard.pod and _hoards(shard.pod)}
    scrapes = {
        number: replace(each, usage=None) if number in hoarding else each
        for number, each in heard(inputs.snapshot).items()
    }
    counted = {server: each.signals.applications for server, each in clusters.by_server.items()}
    # A cache outlives its cluster's last Application.
    unused = {server for server, count in counted.items() if not count}
    emptied = {server for each in scrapes.values() for server in each.sample.cached & unused}
    apps = {**counted, **dict.fromkeys(emptied, 1)}
    evidence = _evidence(inputs, shards, clusters, splits, scrapes, emptied, sum(counted.values()))
    lesson = learn(evidence)
    costs, base = lesson.costs, lesson.costs.of_empty_pod(evidence.fleet_apps)
    killed = _after_kills(inputs, shards, clusters, lesson, apps, base)
    unsized = counted.keys() - lesson.sizes.keys()
    sizes = {**{s: round(costs.of_cluster(counted[s])) for s in unsized}, **lesson.sizes}
    blamed = set()
    for server, footprint in {**lesson.blamed, **killed}.items():
        size, least = round(footprint.size(costs, apps[server])), _least(footprint, inputs.now)
        sizes[server] = max(size, least)
        if least > size:
            blamed.add(clusters.by_server[server].applied)
    measured = sum(map(sizes.__getitem__, lesson.measured))
    known = mostly_measured([(measured, True), (sum(sizes.values()) - measured, False)])

    limits = {shard.number: mib for shard in shards.each if (mib := _limit(inputs, shard))}
    pods = PodLimits(known, priority_of(known, bool(limits)), base, limits, policy.limit_percent)
    threshold, tried = inputs.spec.health.probe.failure_threshold, inputs.snapshot.scrapes
    silent = {
        shard.number
        for shard in shards.each
        if shard.number in blamed
        or (shard.pod and tried.get(shard.pod.name, Scrape()).failures >= threshold)
    }
    deadlines = (each.usage.since + PATIENCE_SECONDS for each in scrapes.values() if each.usage)
    until = 0 if known else min(deadlines, default=0)
    awaited = inputs.now < until <= inputs.now + PATIENCE_SECONDS
    return Memory(
        pods=pods,
        sizes=sizes,
        measured=lesson.measured,
        silent=frozenset(silent),
        slots=tuple(map(pods.with_capacity, slots)),
        measuring=not known and any(sizes.values()) and (awaited or inputs.snapshot.pods_unasked),
        costs=costs,
        footprints={**lesson.footprints, **killed},
        findings=wake_at(until) if awaited else NOTHING,
    )
