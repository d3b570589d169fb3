"""Each cluster's MiB and each pod's capacity, from estimates that the pods' own figures correct."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from ballast.model.findings import NOTHING, Findings, wake_at
from ballast.model.health import Scrape
from ballast.model.memory import (
    BUILT_IN_KINDS,
    Costs,
    Footprint,
    mostly_measured,
    priority_of,
)
from ballast.model.objects import Pod
from ballast.model.placement import Priority, Slot
from ballast.planning.argocd.owners import heard
from ballast.planning.decide.clusters.assess import Clusters
from ballast.planning.decide.clusters.signals import DEADBAND
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.memory import calibration
from ballast.planning.decide.memory.calibration import Member, Reading
from ballast.planning.decide.shards.health import Shard, Shards
from ballast.planning.decide.split.members import Splits
from ballast.planning.headroom import Pods

# A pod's resident memory wanders by less than this with no change to what it runs.
TOLERANCE = 0.08
# After a cache is built or dropped, two collections pass, and the meter's window.
SETTLE_SECONDS = 330
# A reading does not count while more than this part of it is unsettled.
UNSETTLED = 0.05
# What one running sync can take for a while.
SYNC_MIB = 4
# Optional moves wait no longer for a pod that answers but never comes to rest.
PATIENCE_SECONDS = 600
# What a kill showed is believed for this long, unless a reading replaces it.
KILL_SECONDS = 24 * 3600
_UNKNOWN = Footprint()


class Memory(Struct, frozen=True):
    # None where the policy turns memory off. Every size is then 0.
    pods: Pods | None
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


def _observed(clusters: Clusters, scrapes: Mapping[int, Scrape]) -> Iterator[tuple[str, Footprint]]:
    """The footprints whose kinds or objects have changed by more than noise."""
    for sample in (scrape.sample for scrape in scrapes.values()):
        for server in sample.cached & clusters.by_server.keys():
            was = clusters.by_server[server].record.footprint or _UNKNOWN
            kinds = max(0, round(sample.kinds.get(server, 0)) - BUILT_IN_KINDS)
            objects = round(sample.objects.get(server, 0))
            if server in sample.kinds and (
                abs(kinds - was.added_kinds) > DEADBAND * (BUILT_IN_KINDS + was.added_kinds)
                or abs(objects - was.objects) > DEADBAND * max(10_000, was.objects)
            ):
                yield server, replace(was, added_kinds=kinds, objects=objects)


class _Fleet:
    """The clusters while their footprints are corrected."""

    def __init__(self, inputs: Inputs, clusters: Clusters, scrapes: Mapping[int, Scrape]) -> None:
        self._now, self._clusters = inputs.now, clusters.by_server
        self.costs, self.changed = inputs.previous.memory_costs, dict(_observed(clusters, scrapes))
        self._cached = {server for each in scrapes.values() for server in each.sample.cached}
        self.apps = sum([each.signals.applications for each in clusters])

    @property
    def base(self) -> int:
        return self.costs.of_empty_pod(self.apps)

    def footprint(self, server: str) -> Footprint:
        return self.changed.get(server) or self._clusters[server].record.footprint or _UNKNOWN

    def member(self, server: str) -> Member:
        """A cache outlives its cluster's last Application."""
        apps = self._clusters[server].signals.applications or int(server in self._cached)
        return Member(apps, self.footprint(server))

    def size(self, server: str) -> float:
        member = self.member(server)
        return member.footprint.size(self.costs, member.apps)

    def blame_largest(self, servers: list[str], limit: int) -> None:
        """A killed pod used at least its limit."""
        if largest := max(servers, key=lambda s: (self.least(s), self.size(s), s), default=None):
            others = sum(self.size(server) for server in servers if server != largest)
            least, until = round(limit - self.base - others), self._now + KILL_SECONDS
            self.changed[largest] = replace(
                self.footprint(largest), least=max(0, least), least_until=until
            )

    def least(self, server: str) -> int:
        footprint = self.footprint(server)
        believed = self._now < footprint.least_until <= self._now + KILL_SECONDS
        return footprint.least if believed else 0

    def lately_left(self) -> Mapping[int | None, float]:
        left: dict[int | None, float] = defaultdict(float)
        for server, each in self._clusters.items():
            if (move := each.record.handover) and self._now < move.at + SETTLE_SECONDS:
                left[move.source] += self.size(server)
        return left

    def steady_reading(
        self, scrape: Scrape, left: float, hosted: Collection[str]
    ) -> Reading | None:
        sample, usage, known = scrape.sample, scrape.usage, self._clusters.keys()
        if usage is None or usage.mib is None:
            return None
        # A shared cluster is sized by its home alone, and taken to cost each guest the same.
        guests = sample.cached.intersection(hosted)
        members = {s: self.member(s) for s in sorted((sample.cached & known) - guests)}
        reading = Reading(usage.mib - sum(map(self.size, guests)), members)
        if guests and not members:
            return None
        filling = (sample.claimed - sample.cached - sample.unreachable) & known
        unsettled = left + sum(
            self.size(s) for s in filling if self._clusters[s].cluster.tally.witnesses
        )
        for server, member in reading.members.items():
            # A young cache is still a better guide than none.
            if member.footprint.measured and sample.cache_ages.get(server, 0) < SETTLE_SECONDS:
                unsettled += self.size(server)
            if not usage.outlasts_a_burst:
                unsettled += SYNC_MIB * self._clusters[server].cluster.tally.busy
        return reading if unsettled <= UNSETTLED * usage.mib else None

    def calibrate(self, readings: list[Reading]) -> None:
        def is_off(reading: Reading) -> bool:
            sizes = (
                (round(self.size(s)), m.footprint.measured) for s, m in reading.members.items()
            )
            error = reading.mib - self.base - reading.clusters_mib(self.costs)
            is_new = bool(reading.members) and not mostly_measured(sizes)
            return is_new or abs(error) > TOLERANCE * reading.mib

        read = {server for reading in readings for server in reading.members}
        if off := [reading for reading in readings if is_off(reading)]:
            costs = calibration.corrected_costs(self.costs, readings, self.apps)
            # Empty pods that disagree have nothing to scale, and would ask again for ever.
            if (
                any(r.members for r in off)
                or abs(costs.base - self.costs.base) > TOLERANCE * self.base / 2
            ):
                for server in self._clusters.keys() - read:
                    if (member := self.member(server)).footprint.measured:
                        self.changed[server] = calibration.kept(member, self.costs, costs)
                self.costs = costs
                for reading in readings:
                    self.changed |= calibration.scaled(reading, costs, self.base)
        for server in read:
            if not (footprint := self.footprint(server)).measured or footprint.least_until:
                self.changed[server] = replace(footprint, measured=True, least=0, least_until=0)


def _learn(
    inputs: Inputs,
    shards: Shards,
    clusters: Clusters,
    splits: Splits,
    scrapes: Mapping[int, Scrape],
) -> _Fleet:
    fleet = _Fleet(inputs, clusters, scrapes)
    # A pod that was just killed has yet to grow back.
    metered = [s for s in shards.each if not s.killed and s.number in scrapes]
    left = fleet.lately_left() if metered else {}
    readings = (
        fleet.steady_reading(
            scrapes[n],
            left.get(n, 0),
            [s for s, each in splits.by_server.items() if n in each.guests],
        )
        for n in (shard.number for shard in metered)
    )
    fleet.calibrate([reading for reading in readings if reading])
    for shard in shards.each:
        before = inputs.previous.shards.get(shard.number)
        news = shard.killed and (before is None or before.killed_at != shard.record.killed_at)
        if news and (limit := _limit(inputs, shard)):
            there = [each.cluster.server for each in clusters if each.applied == shard.number]
            fleet.blame_largest(there, limit)
    return fleet


def size_memory(inputs: Inputs, shards: Shards, clusters: Clusters, splits: Splits) -> Memory:
    policy, slots = inputs.spec.memory, tuple(shard.slot for shard in shards.each)
    if not policy.enabled:
        sizes, costs = dict.fromkeys(clusters.by_server, 0), inputs.previous.memory_costs
        return Memory(None, sizes, frozenset(), frozenset(), slots, False, costs, {}, NOTHING)
    hoarding = {shard.number for shard in shards.each if shard.pod and _hoards(shard.pod)}
    scrapes = {
        number: replace(each, usage=None) if number in hoarding else each
        for number, each in heard(inputs.snapshot).items()
    }
    fleet = _learn(inputs, shards, clusters, splits, scrapes)
    costs, changed, base = fleet.costs, fleet.changed, fleet.base
    sizes, measured, blamed = {}, set(), set()
    for server, each in clusters.by_server.items():
        if footprint := changed.get(server) or each.record.footprint:
            apps = each.signals.applications or fleet.member(server).apps
            sizes[server] = round(footprint.size(costs, apps))
            if footprint.least and (least := fleet.least(server)) > sizes[server]:
                sizes[server] = least
                blamed.add(each.applied)
            if footprint.measured:
                measured.add(server)
        else:
            sizes[server] = round(costs.of_cluster(each.signals.applications))
    known = bool(measured) and mostly_measured((mib, s in measured) for s, mib in sizes.items())

    limits = {shard.number: mib for shard in shards.each if (mib := _limit(inputs, shard))}
    pods = Pods(known, priority_of(known, bool(limits)), base, limits, policy.limit_percent)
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
        measured=frozenset(measured),
        silent=frozenset(silent),
        slots=tuple(map(pods.with_capacity, slots)),
        measuring=not known and any(sizes.values()) and (awaited or inputs.snapshot.pods_unasked),
        costs=costs,
        footprints=changed,
        findings=wake_at(until) if awaited else NOTHING,
    )
