"""The stage that finds each cluster's memory in MiB, and each pod's capacity for clusters.

A cluster's size starts as an estimate from the costs in model/memory.py. Two kinds of evidence
correct it: what the pods report of their memory, which calibration.py takes up, and a pod that is
killed for memory, which shows that its clusters took at least its limit.
"""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.argocd import heard
from ballast.decide.calibration import Estimates, calibrate, recount, steady_readings
from ballast.decide.clusters import Clusters
from ballast.decide.health import Shard, Shards
from ballast.decide.inputs import Inputs
from ballast.decide.sharing import SharedClusters
from ballast.model.decision import NOTHING, Findings, wake_at
from ballast.model.memory import Costs, Footprint, PodLimits, mostly_measured, priority_of
from ballast.model.placement import Priority, Slot
from ballast.model.snapshot import Scrape

# Optional moves wait this long at most for a pod that answers but never comes to rest.
_PATIENCE_SECONDS = 600
# What a kill showed is believed for this long, unless a reading replaces it.
KILL_SECONDS = 24 * 3600


class Memory(Struct, frozen=True):
    """What is known of the clusters' and the pods' memory, before any plan."""

    # None where the policy turns memory off. Every size is then 0.
    pods: PodLimits | None
    # Each cluster's MiB, by server.
    sizes: Mapping[str, int]
    # Each shard's slot, with its pod's capacity.
    slots: tuple[Slot, ...]
    costs: Costs
    # The servers whose size has been measured.
    measured: frozenset[str] = frozenset()
    # The shards whose figure is an estimate even so: the pod cannot be scraped, or a kill has
    # raised the size of one of its clusters.
    unconfirmed: frozenset[int] = frozenset()
    # The first measurement is on its way, and optional moves wait for it.
    measuring: bool = False
    # The footprints that this decision has changed, by server.
    footprints: Mapping[str, Footprint] = {}
    findings: Findings = NOTHING

    @property
    def priority(self) -> Priority:
        return self.pods.priority if self.pods else Priority.LOAD_ALONE


def size_memory(
    inputs: Inputs, shards: Shards, clusters: Clusters, shared: SharedClusters
) -> Memory:
    """Return the sizes and capacities, corrected by the pods' latest readings and kills."""
    policy, costs = inputs.spec.memory, inputs.previous.memory_costs
    slots = tuple(shard.slot for shard in shards.each)
    if not policy.enabled:
        return Memory(None, dict.fromkeys(clusters.by_server, 0), slots, costs)

    scrapes = heard(inputs.snapshot)
    for shard in shards.each:
        if shard.number in scrapes and _never_collects(shard):
            scrapes[shard.number] = replace(scrapes[shard.number], usage=None)
    hosted = {
        shard.number: [s for s, each in shared.by_server.items() if shard.number in each.guests]
        for shard in shards.each
        # A pod that was just killed has yet to grow back, so its memory does not count.
        if shard.number in scrapes and not shard.killed
    }
    estimates = Estimates(costs, clusters, scrapes)
    recount(estimates, scrapes)
    calibrate(estimates, list(steady_readings(estimates, inputs, clusters, scrapes, hosted)))

    limits = {shard.number: mib for shard in shards.each if (mib := _limit(inputs, shard))}
    for shard in shards.each:
        if shard.number in limits and _newly_killed(inputs, shard):
            there = [s for s, each in clusters.by_server.items() if each.applied == shard.number]
            _blame_largest(estimates, there, limits[shard.number], inputs.now)
    sizes, blamed = estimates.rounded_mib(), set()
    for server, footprint in estimates.footprints.items():
        if footprint.least > sizes[server] and _least(footprint, inputs.now):
            sizes[server] = footprint.least
            blamed.add(clusters.by_server[server].applied)

    measured = [server for server, footprint in estimates.footprints.items() if footprint.measured]
    measured_mib = sum(sizes[server] for server in measured)
    known = mostly_measured([(measured_mib, True), (sum(sizes.values()) - measured_mib, False)])
    priority = priority_of(known, limited=bool(limits))
    pods = PodLimits(known, priority, estimates.base, limits, policy.limit_percent)
    unconfirmed = (s.number for s in shards.each if s.number in blamed or _unreachable(inputs, s))
    deadlines = (each.usage.since + _PATIENCE_SECONDS for each in scrapes.values() if each.usage)
    until = min(deadlines, default=0)
    awaited = not known and inputs.now < until <= inputs.now + _PATIENCE_SECONDS
    return Memory(
        pods=pods,
        sizes=sizes,
        slots=tuple(map(pods.with_capacity, slots)),
        costs=estimates.costs,
        measured=frozenset(measured),
        unconfirmed=frozenset(unconfirmed),
        measuring=not known and any(sizes.values()) and (awaited or inputs.snapshot.pods_unasked),
        footprints=estimates.changed,
        findings=wake_at(until) if awaited else NOTHING,
    )


def _limit(inputs: Inputs, shard: Shard) -> int | None:
    """Return the memory limit of the shard's pod or, while it has none, of the pod template."""
    controller = inputs.snapshot.controller
    if shard.pod:
        return shard.pod.container.memory_limit_mib
    return controller.workload.container.memory_limit_mib if controller else None


def _never_collects(shard: Shard) -> bool:
    """Return whether GOGC is off. The heap then grows to GOMEMLIMIT, whatever the clusters need."""
    variable = shard.pod.container.env.get("GOGC") if shard.pod else None
    return variable is not None and (variable.value or "").lower() == "off"


def _unreachable(inputs: Inputs, shard: Shard) -> bool:
    """Return whether as many scrapes of the shard's pod have failed as would fail the probe."""
    scrape = inputs.snapshot.scrapes.get(shard.pod.name, Scrape()) if shard.pod else Scrape()
    return scrape.failures >= inputs.spec.health.probe.failure_threshold


# What a kill for memory shows


def _newly_killed(inputs: Inputs, shard: Shard) -> bool:
    """Return whether this decision is the first to see the pod's last kill."""
    before = inputs.previous.shards.get(shard.number)
    return shard.killed and (before is None or before.killed_at != shard.record.killed_at)


def _blame_largest(estimates: Estimates, servers: list[str], limit: int, now: float) -> None:
    """Record that the largest cluster of a killed pod took all that the others left of its limit.

    A cluster that is still blamed for an earlier kill counts as the largest.
    """
    if not servers:
        return
    footprints, mib = estimates.footprints, estimates.mib
    largest = max(servers, key=lambda s: (_least(footprints[s], now), mib[s], s))
    others = sum(mib[server] for server in servers if server != largest)
    least = max(0, round(limit - estimates.base - others))
    blamed = replace(footprints[largest], least=least, least_until=now + KILL_SECONDS)
    estimates.update({largest: blamed})


def _least(footprint: Footprint, now: float) -> int:
    """Return the MiB that a kill has shown the cluster to take, or 0 if that is not believed now.

    A deadline that is further off than any that is given comes from a clock that was ahead.
    """
    return footprint.least if now < footprint.least_until <= now + KILL_SECONDS else 0
