"""What the pods' metrics teach about the costs and about each cluster's footprint."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ballast.model.health import Scrape
from ballast.model.memory import BUILT_IN_KINDS, Costs, Footprint, mostly_measured
from ballast.planning.decide.clusters.signals import DEADBAND
from ballast.planning.decide.memory import calibration
from ballast.planning.decide.memory.calibration import Member, Reading

# A pod's resident memory wanders by less than this with no change to what it runs.
TOLERANCE = 0.08
# After a cache is built or dropped, two collections pass, and the meter's window.
SETTLE_SECONDS = 330
# A reading does not count while more than this part of it is unsettled.
UNSETTLED = 0.05
# What one running sync can take for a while.
SYNC_MIB = 4
UNKNOWN = Footprint()


class Known(Struct, frozen=True, gc=False):
    """Of one cluster."""

    apps: int
    footprint: Footprint | None
    # The syncs that can still be in a reading.
    syncs: int
    has_witnesses: bool


class Evidence(Struct, frozen=True):
    """All that `learn` may read, which is what makes it safe to cache."""

    costs: Costs
    fleet_apps: int
    scrapes: Mapping[int, Scrape]
    # By shard, for the pods whose memory counts: the shared clusters that it is a guest of.
    metered: Mapping[int, Sequence[str]]
    clusters: Mapping[str, Known]
    # The clusters that have lately moved, each with the shard that it left.
    left: Mapping[str, int | None]


class Lesson(Struct, frozen=True):
    costs: Costs
    # For the clusters where this has changed.
    footprints: Mapping[str, Footprint]
    # Of the clusters that now have a footprint: their MiB, and those measured or blamed for a kill.
    sizes: Mapping[str, int]
    measured: frozenset[str]
    blamed: Mapping[str, Footprint]


def _observed(evidence: Evidence) -> Iterator[tuple[str, Footprint]]:
    """The footprints whose kinds or objects have changed by more than noise."""
    for sample in (scrape.sample for scrape in evidence.scrapes.values()):
        for server in sample.cached & evidence.clusters.keys():
            was = evidence.clusters[server].footprint or UNKNOWN
            kinds = max(0, round(sample.kinds.get(server, 0)) - BUILT_IN_KINDS)
            objects = round(sample.objects.get(server, 0))
            if server in sample.kinds and (
                abs(kinds - was.added_kinds) > DEADBAND * (BUILT_IN_KINDS + was.added_kinds)
                or abs(objects - was.objects) > DEADBAND * max(10_000, was.objects)
            ):
                yield server, replace(was, added_kinds=kinds, objects=objects)


class _Fleet:
    """The clusters while their footprints are corrected."""

    def __init__(self, evidence: Evidence) -> None:
        self._clusters, self.apps = evidence.clusters, evidence.fleet_apps
        self.costs, self.changed = evidence.costs, dict(_observed(evidence))

    @property
    def base(self) -> int:
        return self.costs.of_empty_pod(self.apps)

    def footprint(self, server: str) -> Footprint:
        return self.changed.get(server) or self._clusters[server].footprint or UNKNOWN

    def member(self, server: str) -> Member:
        return Member(self._clusters[server].apps, self.footprint(server))

    def size(self, server: str) -> float:
        return self.footprint(server).size(self.costs, self._clusters[server].apps)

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
        unsettled = left + sum(self.size(s) for s in filling if self._clusters[s].has_witnesses)
        for server, member in reading.members.items():
            # A young cache is still a better guide than none.
            if member.footprint.measured and sample.cache_ages.get(server, 0) < SETTLE_SECONDS:
                unsettled += self.size(server)
            if not usage.outlasts_a_burst:
                unsettled += SYNC_MIB * self._clusters[server].syncs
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


def learn(evidence: Evidence) -> Lesson:
    fleet, left = _Fleet(evidence), defaultdict[int | None, float](float)
    for server, source in evidence.left.items():
        left[source] += fleet.size(server)
    readings = (
        fleet.steady_reading(evidence.scrapes[shard], left[shard], hosted)
        for shard, hosted in evidence.metered.items()
    )
    fleet.calibrate([reading for reading in readings if reading])
    sized = {
        s: f
        for s, each in evidence.clusters.items()
        if (f := fleet.changed.get(s) or each.footprint)
    }
    return Lesson(
        costs=fleet.costs,
        footprints=fleet.changed,
        sizes={s: round(f.size(fleet.costs, evidence.clusters[s].apps)) for s, f in sized.items()},
        measured=frozenset(server for server, each in sized.items() if each.measured),
        blamed={server: each for server, each in sized.items() if each.least},
    )
