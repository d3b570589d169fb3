"""Corrects the estimate of each cluster's memory, so that a pod's clusters add up to what it uses.

A cluster's size is a linear function of its Applications, kinds and objects, whose coefficients are
the fleet's `Costs`, times a factor of its own, which is in its `Footprint`. A pod reports only one
figure for all its clusters, so the correction has two steps:

1. A Kalman filter fits the five costs to the readings of all the pods. This explains what the pods'
   errors have in common, and is what tells the clusters of one pod apart.
2. What is left of a pod's error is spread over its own clusters, by scaling their factors alike.

The filter's state is the costs, and each pod's reading is one scalar observation. The costs are
stored, but their covariance is not: every fit starts from the same prior deviations. So a fit is
the same as least squares with a penalty for leaving the present costs.

A pod that has grown while its clusters stayed the same may be leaking, so such growth is first
judged by strays.py. Nothing is corrected while every pod is close to its estimate, and results are
rounded to three digits, so that noise neither rewrites the state nor moves a cluster.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from operator import mul

from msgspec import Struct
from msgspec.structs import astuple, replace

from ballast.decide.clusters import DEADBAND, Clusters
from ballast.decide.health import Shard, Shards
from ballast.decide.inputs import Inputs
from ballast.decide.sharing import SharedClusters
from ballast.decide.strays import follow, has_stopped, is_a_leak
from ballast.model.memory import BUILT_IN_KINDS, Costs, Footprint, mostly_measured
from ballast.model.snapshot import Scrape
from ballast.model.state import Stray

_DEFAULT_FOOTPRINT = Footprint()


class Estimates:
    """The costs and each cluster's size, while one decision corrects them. Keys are servers."""

    def __init__(self, costs: Costs, clusters: Clusters, scrapes: Mapping[int, Scrape]) -> None:
        self.apps = {s: each.signals.applications for s, each in clusters.by_server.items()}
        self.fleet_apps = sum(self.apps.values())
        # A cache outlives its cluster's last Application, so such a cluster counts as having one.
        unused = {server for server, apps in self.apps.items() if not apps}
        self._emptied = {s for each in scrapes.values() for s in each.sample.cached & unused}
        self.apps |= dict.fromkeys(self._emptied, 1)
        self.footprints = {
            server: each.record.footprint or _DEFAULT_FOOTPRINT
            for server, each in clusters.by_server.items()
        }
        # The footprints that are to be stored.
        self.changed: dict[str, Footprint] = {}
        self.set_costs(costs)

    def set_costs(self, costs: Costs) -> None:
        """Adopt these costs, and work out the MiB of an empty pod and of every cluster."""
        self.costs = costs
        self.base = costs.of_empty_pod(self.fleet_apps)
        self.mib = {s: each.size(costs, self.apps[s]) for s, each in self.footprints.items()}

    def update(self, footprints: Mapping[str, Footprint]) -> None:
        """Adopt these footprints, and work out their clusters' MiB."""
        self.footprints.update(footprints)
        self.changed.update(footprints)
        self.mib |= {s: each.size(self.costs, self.apps[s]) for s, each in footprints.items()}

    def costliest_schema(self) -> float:
        """Return the most that a cluster in use takes apart from its Applications and objects."""
        costs = self.costs
        in_use = (each for server, each in self.footprints.items() if self.apps[server])
        return max(
            (each.factor * costs.of_cluster(1, each.added_kinds) for each in set(in_use)), default=0
        )

    def rounded_mib(self) -> dict[str, int]:
        """Return each cluster's whole MiB. With no Applications and no footprint, that is 0."""
        unknown = (s for s in self._emptied if self.footprints[s] is _DEFAULT_FOOTPRINT)
        return {server: round(mib) for server, mib in self.mib.items()} | dict.fromkeys(unknown, 0)


def calibrate(
    estimates: Estimates,
    inputs: Inputs,
    shards: Shards,
    clusters: Clusters,
    shared: SharedClusters,
    scrapes: Mapping[int, Scrape],
) -> dict[int, Stray]:
    """Correct the estimates by the pods' scrapes, and return each pod's stray by shard."""
    _recount(estimates, scrapes)
    reader = _Reader(estimates, inputs, clusters)
    readings, strays = list[_Reading](), {}
    for shard in shards.each:
        stray, scrape = inputs.previous.strays.get(shard.number), scrapes.get(shard.number)
        # A stray ends with its container. After a kill it is kept for a while, as the cause.
        if stray and not shard.killed and (not shard.pod or stray.since < shard.pod.started_at):
            stray = None
        if stray and shard.record.looping:
            _charge_to_clusters(estimates, clusters, shard.number, stray)
            stray = None
        # A pod that was just killed has yet to grow back, so its memory does not count.
        if scrape and not shard.killed:
            hosted = {s for s, each in shared.by_server.items() if shard.number in each.guests}
            reading, stray = reader.read(shard, scrape, hosted, stray)
            readings += filter(None, [reading])
        if stray:
            strays[shard.number] = stray
    _correct(estimates, readings)
    return strays


def _charge_to_clusters(estimates: Estimates, clusters: Clusters, shard: int, stray: Stray) -> None:
    """Charge what looked like a leak to the pod's clusters, since a restart has not ended it."""
    there = [server for server, each in clusters.by_server.items() if each.applied == shard]
    explained = sum(estimates.mib[server] for server in there)
    if explained and is_a_leak(stray, estimates.base + explained):
        ratio = 1 + stray.mib / explained
        estimates.update({s: _scaled(estimates.footprints[s], ratio) for s in there})


def _recount(estimates: Estimates, scrapes: Mapping[int, Scrape]) -> None:
    """Take over the pods' counts of kinds and objects, where they differ by more than noise."""
    changed = {}
    for sample in (scrape.sample for scrape in scrapes.values()):
        for server, watched in sample.kinds.items():
            if server not in sample.cached or not (was := estimates.footprints.get(server)):
                continue
            kinds = max(0, round(watched) - BUILT_IN_KINDS)
            objects = round(sample.objects.get(server, 0))
            new_kinds = abs(kinds - was.added_kinds) > DEADBAND * (BUILT_IN_KINDS + was.added_kinds)
            if new_kinds or abs(objects - was.objects) > DEADBAND * max(10_000, was.objects):
                changed[server] = replace(was, added_kinds=kinds, objects=objects)
    estimates.update(changed)


# Which readings count

# After a cache is built or dropped, it takes this long for two garbage collections to pass and for
# the scraper's window to hold only later readings.
SETTLE_SECONDS = 330
# A container counts as new for this long after its start, or after it was given a cluster.
_NEW_SECONDS = 1200
# A pod keeps the manifests of a cluster that has left for an hour, by Argo CD's default.
_MANIFEST_SECONDS = 3600 + SETTLE_SECONDS
# A reading does not count while more than this part of it may be passing.
_MOST_UNSETTLED = 0.05
# What one running sync can take for a while.
_SYNC_MIB = 4


class _Reading(Struct, frozen=True):
    """What a pod uses, and the clusters whose caches that memory holds."""

    mib: float
    servers: Sequence[str]


class _Reader:
    """Reads the pods' memory, in the light of what moves have lately done to each shard."""

    def __init__(self, estimates: Estimates, inputs: Inputs, clusters: Clusters) -> None:
        self._estimates, self._assessed, self._now = estimates, clusters.by_server, inputs.now
        # By shard: the MiB of the caches that it may still be dropping.
        self._dropping = defaultdict[int | None, float](float)
        # When a cluster last came to it, and when one last left.
        self._came_at = defaultdict[int | None, float](float)
        self._left_at = self._came_at.copy()
        for server, each in clusters.by_server.items():
            if move := each.record.handover:
                self._came_at[move.to] = max(self._came_at[move.to], move.at)
                self._left_at[move.source] = max(self._left_at[move.source], move.at)
                if inputs.now < move.at + SETTLE_SECONDS:
                    self._dropping[move.source] += estimates.mib[server]

    def read(
        self, shard: Shard, scrape: Scrape, hosted: Set[str], stray: Stray | None
    ) -> tuple[_Reading | None, Stray | None]:
        """Return the pod's reading, or None if its memory is not at rest, and its updated stray.

        `hosted` has the shared clusters that the shard is a guest of. Memory is not at rest while
        caches are being dropped or filled, or while syncs may have raised all recent readings.
        """
        estimates, mib, assessed, now = (
            self._estimates,
            self._estimates.mib,
            self._assessed,
            self._now,
        )
        sample, usage = scrape.sample, scrape.usage
        # A shared cluster is sized by its home alone, and taken to cost each guest the same.
        guests = sample.cached & hosted
        own = sorted((sample.cached - guests) & mib.keys())
        if usage is None or usage.mib is None or (guests and not own):
            return None, stray
        changed_at = max(shard.pod.started_at if shard.pod else 0, self._came_at[shard.number])

        filling = (sample.claimed - sample.cached - sample.unreachable) & mib.keys()
        unsettled = self._dropping[shard.number]
        unsettled += sum(mib[s] for s in filling if assessed[s].cluster.tally.witnesses)
        if now < changed_at + _NEW_SECONDS:
            # An older pod's caches can be young too, as when tokens rotate, but are no smaller.
            young = (s for s in own if sample.cache_ages.get(s, 0) < SETTLE_SECONDS)
            # For a cluster that was never measured, a young cache is a better guide than none.
            unsettled += sum(mib[s] for s in young if estimates.footprints[s].measured)
        if not usage.outlasts_a_burst:
            unsettled += _SYNC_MIB * sum(assessed[s].cluster.tally.busy for s in own)
        if unsettled > _MOST_UNSETTLED * usage.mib:
            return None, stray

        reading = usage.mib - sum(mib[s] for s in guests)
        explained = estimates.base + sum(mib[s] for s in own)
        if not all(estimates.footprints[s].measured for s in own):
            # A cluster here was never measured, so any error is put down to it, and not to a leak.
            return _Reading(reading - (stray.mib if stray else 0), own), stray
        if usage.outlasts_a_burst:
            stray = follow(stray, reading - explained, usage.mib, now)
        forgotten = now >= self._left_at[shard.number] + _MANIFEST_SECONDS
        if stray and forgotten and has_stopped(stray, now) and stray.mib > _TOLERANCE * usage.mib:
            return _Reading(reading, own), None
        return _Reading(min(reading, explained), own), stray


# The correction

# A pod's resident memory wanders by less than this part with no change to what it runs.
_TOLERANCE = 0.08
# Whatever a pod reports, no cost falls under this part of its default, and no factor under this.
_FLOOR = 0.1


def _correct(estimates: Estimates, readings: Sequence[_Reading]) -> None:
    """Correct the estimates if any reading calls for it, and mark the clusters read as measured."""
    read = {server for reading in readings for server in reading.servers}
    if off := [reading for reading in readings if _is_off(estimates, reading)]:
        costs = _fit_costs(estimates, readings)
        # An empty pod has no clusters to scale, so its error may never go away. It calls for a
        # correction only while that would still change the base noticeably.
        base_moves = abs(costs.base - estimates.costs.base) > _TOLERANCE * estimates.base / 2
        if base_moves or any(reading.servers for reading in off):
            _rescale(estimates, costs, readings, estimates.footprints.keys() - read)
    unmarked = (server for server in read if not estimates.footprints[server].measured)
    estimates.update({s: replace(estimates.footprints[s], measured=True) for s in unmarked})


def _is_off(estimates: Estimates, reading: _Reading) -> bool:
    """Return whether a pod is far from its estimate, or most of it has never been measured."""
    sizes = [estimates.mib[server] for server in reading.servers]
    measured = [estimates.footprints[server].measured for server in reading.servers]
    if sizes and not mostly_measured(zip(map(round, sizes), measured, strict=True)):
        return True
    return abs(reading.mib - estimates.base - sum(sizes)) > _TOLERANCE * reading.mib


def _rescale(
    estimates: Estimates, costs: Costs, readings: Sequence[_Reading], unread: set[str]
) -> None:
    """Adopt new costs, and set the factors so that each pod that was read adds up.

    A measured cluster in `unread` keeps its size, since other pods say nothing against it.
    """
    ratios = {}
    for server in unread:
        footprint, apps = estimates.footprints[server], estimates.apps[server] or 1
        if footprint.measured:
            ratios[server] = footprint.size(estimates.costs, apps) / footprint.size(costs, apps)
    estimates.set_costs(costs)
    for reading in readings:
        expected = sum(estimates.mib[server] for server in reading.servers)
        ratios |= dict.fromkeys(reading.servers, (reading.mib - estimates.base) / (expected or 1))
    estimates.update({s: _scaled(estimates.footprints[s], ratio) for s, ratio in ratios.items()})


def _scaled(footprint: Footprint, ratio: float) -> Footprint:
    return replace(footprint, factor=_three_digits(max(_FLOOR, footprint.factor * ratio)))


def _three_digits(value: float) -> float:
    return float(f"{value:.3g}")


# The Kalman filter

# The prior standard deviation of each field of Costs, as a part of its default.
_COST_DEVIATIONS = (0.3, 0.5, 2.0, 0.7, 1.0)
# The noise of an observation has two sources: a cluster deviates from the linear model by this part
# of its size, and a reading from the truth by this part of itself.
_CLUSTER_DEVIATION = 0.2
_READING_DEVIATION = 0.03
# Pods that have clusters can raise the base to at most this multiple of its default.
_MOST_BASE = 1.3


def _fit_costs(estimates: Estimates, readings: Sequence[_Reading]) -> Costs:
    """Return the costs after one Kalman update for each reading. Vectors are in Costs' order."""
    defaults, state = astuple(Costs()), list(astuple(estimates.costs))
    # What every pod pays to list the fleet's Applications. Its uncertainty falls on the base.
    listed = estimates.base - estimates.costs.base
    deviations = list(map(mul, _COST_DEVIATIONS, defaults))
    deviations[0] += listed
    span = range(len(state))
    covariance = [[deviations[row] ** 2 * (row == column) for column in span] for row in span]

    for reading in readings:
        quantities = _quantities(estimates, reading)
        noise = (_READING_DEVIATION * reading.mib) ** 2
        noise += sum((_CLUSTER_DEVIATION * estimates.mib[s]) ** 2 for s in reading.servers)
        # The covariance of each cost with this reading. Divided by `variance`, it is the gain.
        cross = [sum(map(mul, row, quantities)) for row in covariance]
        variance = noise + sum(map(mul, cross, quantities))
        residual = reading.mib - listed - sum(map(mul, state, quantities))
        state = [state[n] + cross[n] * residual / variance for n in span]
        covariance = [
            [covariance[row][column] - cross[row] * cross[column] / variance for column in span]
            for row in span
        ]

    # A base that is too high hides what a move adds, so only an empty pod can raise it far.
    empty = [reading.mib - listed for reading in readings if not reading.servers]
    state[0] = min(state[0], max(estimates.costs.base, _MOST_BASE * defaults[0] + listed, *empty))
    floors = [_FLOOR * default for default in defaults]
    floors[0] -= listed
    return Costs(*(_three_digits(max(pair)) for pair in zip(state, floors, strict=True)))


def _quantities(estimates: Estimates, reading: _Reading) -> list[float]:
    """Return how many times the pod pays each cost, which is its row of the observation matrix."""
    footprints = [estimates.footprints[server] for server in reading.servers]
    return [
        1,
        sum(each.factor for each in footprints),
        sum(each.factor * each.added_kinds for each in footprints),
        sum(estimates.footprints[s].factor * estimates.apps[s] for s in reading.servers),
        sum(each.factor * each.objects for each in footprints),
    ]
