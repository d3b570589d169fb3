"""Makes the clusters of each pod add up to what that pod uses.

A pod gives one figure for many clusters. What the pods' errors have in common corrects the costs,
and so tells clusters apart by their kinds, objects and Applications. The rest scales a pod's own.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace

from ballast.decide.clusters import DEADBAND
from ballast.model.memory import BUILT_IN_KINDS, Costs, Footprint, mostly_measured
from ballast.model.snapshot import Scrape

# Standard deviations: of each cost, as a part of its default; of one cluster; of one reading.
COST_DOUBT = (0.3, 0.5, 2.0, 0.7, 1.0)
CLUSTER_DOUBT, READING_DOUBT = 0.2, 0.03
# Whatever a pod reports, no cost or cluster falls under this part of its default.
LEAST = 0.1
MOST_BASE = 1.3

# A pod's resident memory wanders by less than this with no change to what it runs.
TOLERANCE = 0.08
# After a cache is built or dropped, two collections pass, and the meter's window.
SETTLE_SECONDS = 330
# A reading does not count while more than this part of it is unsettled.
UNSETTLED = 0.05
# What one running sync can take for a while.
SYNC_MIB = 4
UNKNOWN = Footprint()


class Member(Struct, frozen=True, gc=False):
    apps: int
    footprint: Footprint


class PodReading(Struct, frozen=True):
    mib: float
    # By server: the clusters whose caches that memory holds.
    members: Mapping[str, Member]

    def clusters_mib(self, costs: Costs) -> float:
        return sum(each.footprint.size(costs, each.apps) for each in self.members.values())


def _quantities(reading: PodReading) -> list[float]:
    """How many times the pod pays each of the costs."""
    rows = [
        [f.factor * n for n in (1, f.added_kinds, each.apps, f.objects)]
        for each in reading.members.values()
        for f in [each.footprint]
    ]
    return [1, *map(sum, zip([0] * 4, *rows, strict=True))]


def corrected_costs(costs: Costs, readings: Sequence[PodReading], fleet_apps: int) -> Costs:
    """Least squares that stay near the present costs, taken one pod at a time."""
    defaults, values = astuple(Costs()), list(astuple(costs))
    listed, span = costs.of_empty_pod(fleet_apps) - costs.base, range(len(values))
    doubts = [doubt * default for doubt, default in zip(COST_DOUBT, defaults, strict=True)]
    doubts[0] += listed
    spread = [[doubts[row] ** 2 * (row == column) for column in span] for row in span]
    for reading in readings:
        paid = _quantities(reading)
        sizes = (each.footprint.size(costs, each.apps) for each in reading.members.values())
        noise = (READING_DOUBT * reading.mib) ** 2 + sum((CLUSTER_DOUBT * s) ** 2 for s in sizes)
        pull = [sum(spread[row][n] * paid[n] for n in span) for row in span]
        variance = noise + sum(pull[n] * paid[n] for n in span)
        error = reading.mib - listed - sum(values[n] * paid[n] for n in span)
        values = [values[n] + pull[n] * error / variance for n in span]
        spread = [[spread[r][c] - pull[r] * pull[c] / variance for c in span] for r in span]
    # A base that is too high hides what a move adds, so only an empty pod can raise it far.
    empty = [reading.mib - listed for reading in readings if not reading.members]
    values[0] = min(values[0], max(costs.base, MOST_BASE * defaults[0] + listed, *empty))
    floors = [LEAST * defaults[0] - listed, *(LEAST * each for each in defaults[1:])]
    return Costs(*(float(f"{max(pair):.3g}") for pair in zip(values, floors, strict=True)))


def _times(footprint: Footprint, ratio: float) -> Footprint:
    return replace(footprint, factor=float(f"{max(LEAST, footprint.factor * ratio):.3g}"))


def scaled(reading: PodReading, costs: Costs, base: int) -> dict[str, Footprint]:
    ratio = (reading.mib - base) / (reading.clusters_mib(costs) or 1)
    return {server: _times(each.footprint, ratio) for server, each in reading.members.items()}


def kept(member: Member, before: Costs, after: Costs) -> Footprint:
    """The same size under other costs. What other pods read says nothing against a measurement."""
    footprint, apps = member.footprint, member.apps or 1
    return _times(footprint, footprint.size(before, apps) / footprint.size(after, apps))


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


class Calibration(Struct, frozen=True):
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
    ) -> PodReading | None:
        sample, usage, known = scrape.sample, scrape.usage, self._clusters.keys()
        if usage is None or usage.mib is None:
            return None
        # A shared cluster is sized by its home alone, and taken to cost each guest the same.
        guests = sample.cached.intersection(hosted)
        members = {s: self.member(s) for s in sorted((sample.cached & known) - guests)}
        reading = PodReading(usage.mib - sum(map(self.size, guests)), members)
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

    def calibrate(self, readings: list[PodReading]) -> None:
        def is_off(reading: PodReading) -> bool:
            sizes = (
                (round(self.size(s)), m.footprint.measured) for s, m in reading.members.items()
            )
            error = reading.mib - self.base - reading.clusters_mib(self.costs)
            is_new = bool(reading.members) and not mostly_measured(sizes)
            return is_new or abs(error) > TOLERANCE * reading.mib

        read = {server for reading in readings for server in reading.members}
        if off := [reading for reading in readings if is_off(reading)]:
            costs = corrected_costs(self.costs, readings, self.apps)
            # Empty pods that disagree have nothing to scale, and would ask again for ever.
            if (
                any(r.members for r in off)
                or abs(costs.base - self.costs.base) > TOLERANCE * self.base / 2
            ):
                for server in self._clusters.keys() - read:
                    if (member := self.member(server)).footprint.measured:
                        self.changed[server] = kept(member, self.costs, costs)
                self.costs = costs
                for reading in readings:
                    self.changed |= scaled(reading, costs, self.base)
        for server in read:
            if not (footprint := self.footprint(server)).measured or footprint.least_until:
                self.changed[server] = replace(footprint, measured=True, least=0, least_until=0)


def learn(evidence: Evidence) -> Calibration:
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
    return Calibration(
        costs=fleet.costs,
        footprints=fleet.changed,
        sizes={s: round(f.size(fleet.costs, evidence.clusters[s].apps)) for s, f in sized.items()},
        measured=frozenset(server for server, each in sized.items() if each.measured),
        blamed={server: each for server, each in sized.items() if each.least},
    )
