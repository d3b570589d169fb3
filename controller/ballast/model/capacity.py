"""What a controller pod can hold without being killed, and which limit would hold a given load.

A pod at rest uses its base and its clusters' sizes. It is seldom killed there. It is killed in a
burst, when a commit to many Applications has it run as many syncs at once as it may. Each of those
parses its cluster's schema, so a burst adds much the same to an idle pod as to a full one.

Sizes are in MiB under Go's default settings, where a process holds twice its live heap. A pod with
GOMEMLIMIT collects garbage sooner, and needs less for the same clusters. `GoSettings` converts.

There are three sizes of burst, each at least as large as the one before:

    shown      The largest that a pod has really had.
    expected   The shown one, raised to an allowance until a pod has been seen in a release.
    assumed    The expected one, raised as far as it takes to explain a kill.

docs/internals/architecture.md has the runs that the constants come from.
"""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from ballast.model.memory import MIB, GoMemLimit
from ballast.model.placement import Reason, Slot

# A burst also adds this part of the pod's clusters.
_BURST_PART = 0.3
# A burst may fill this part of the limit. The rest is for one that is larger than the last.
_USABLE = 0.9
# So many MiB of a pod's base are pages of its binary, which the kernel drops before it kills.
_BINARY_MIB = 80
# Clusters come in lumps, so they are taken to fit only if they fill at most this part of the room.
_PACKED = 0.9
# A pod with up to this multiple of the mean has its even part of the fleet.
_ABOUT_EVEN = 1.1
# The part of the limit that GOMEMLIMIT is set to. Argo CD's manual advises 80% to 90%.
_GO_LIMIT_PART = 0.85
# A GOMEMLIMIT above this part of the limit leaves Go no time to react, and so protects nothing.
_MOST_GO_LIMIT_PART = 0.95
# The least multiple of its live heap that a pod can run in under GOMEMLIMIT. A tighter one costs
# more CPU, which a burst can afford for its few minutes and a pod at rest cannot.
_TIGHTEST_AT_REST = 1.4
_TIGHTEST_IN_A_BURST = 1.05


class GoSettings(Struct, frozen=True):
    """GOGC and GOMEMLIMIT, which say how much garbage Go keeps beside the live heap."""

    OFF: ClassVar[int] = -1

    gc_percent: int = 100
    limit_mib: int | None = None

    @classmethod
    def of(cls, gc_percent: int | None, limit_bytes: float | None) -> "GoSettings":
        """Return the settings for values that may be unset. Go shows no limit as 2**63 - 1."""
        limit = round(limit_bytes / MIB) if limit_bytes and limit_bytes < 2**50 else None
        return cls(100 if gc_percent is None else gc_percent, limit or None)

    def holds_down(self, mib: float) -> bool:
        """Return whether a heap of this size may be as small as it is because of GOMEMLIMIT."""
        # Stacks and the collector's own tables count towards that limit too.
        return self.gc_percent == self.OFF or mib > 0.7 * (self.limit_mib or math.inf)


class PodMemory(Struct, frozen=True):
    """What is known of one shard's pod, apart from its clusters."""

    limit: int | None = None
    go: GoSettings = GoSettings()
    # What it holds beyond its base and its clusters, such as a leak.
    stray: int = 0
    # The most that it is known to have used.
    peak: int | None = None
    # Ballast's figure for its memory can be trusted: it runs, and any reading of it agrees.
    confirmed: bool = True
    # It was lately killed for memory.
    killed: bool = False
    # It has been killed again and again.
    looping: bool = False

    @property
    def go_limit(self) -> int | None:
        """Its GOMEMLIMIT, if that is far enough under its limit to take effect."""
        mib = self.go.limit_mib
        return mib if mib and mib <= _MOST_GO_LIMIT_PART * (self.limit or math.inf) else None

    def scale(self, in_a_burst: bool = False) -> float:
        """Return how many MiB it needs for each MiB that a pod with Go's defaults would hold."""
        tightest = _TIGHTEST_IN_A_BURST if in_a_burst else _TIGHTEST_AT_REST
        if self.go.gc_percent == GoSettings.OFF:
            return tightest / 2
        by_gogc = 1 + self.go.gc_percent / 100
        return (min(by_gogc, tightest) if self.go_limit else by_gogc) / 2


def allowance(schema_mib: float, processors: int | None) -> int:
    """Return the burst to assume of a fleet that has shown none.

    `schema_mib` is what the costliest cluster takes apart from its Applications and objects, and
    `processors` is how many syncs a pod runs at once.
    """
    return round((20 + 0.4 * min(schema_mib, 200)) * (processors or 10))


def burst_of(heap: float, clusters: float) -> int:
    """Return the burst that takes a pod with these clusters to `heap` MiB above its base."""
    return max(0, round(heap - (1 + _BURST_PART) * clusters))


class Pods(Struct, frozen=True):
    """What is known of the pods' memory before any plan."""

    # Most of the clusters' memory is measured.
    measured: bool
    # The MiB of a pod without clusters.
    base: int
    # By shard. `usual` is a pod as it would be made now, and stands for those of other shards.
    each: Mapping[int, PodMemory]
    usual: PodMemory
    # A pod at rest may use this part of its limit.
    limit_percent: int
    # What each of the module's three bursts adds to a pod with no clusters.
    shown_burst: int = 0
    expected_burst: int = 0
    assumed_burst: int = 0
    # A limit at which a pod was killed. It counts until that pod has been through a release.
    fatal_limit: int = 0

    def of(self, shard: int) -> PodMemory:
        return self.each.get(shard, self.usual)

    @property
    def limits(self) -> dict[int, int]:
        """The memory limit of each pod that has one, by shard."""
        return {shard: pod.limit for shard, pod in self.each.items() if pod.limit}

    @property
    def any_killed(self) -> bool:
        return any(pod.killed for pod in self.each.values())

    def at_rest(self, pod: PodMemory, mib: float) -> int:
        """Return what a pod needs between bursts, with `mib` of clusters."""
        return round(self.base + pod.scale() * (mib + pod.stray))

    def in_a_burst(self, pod: PodMemory, mib: float, burst: int) -> float:
        """Return what a pod needs at the top of a burst, with `mib` of clusters."""
        return self.base + pod.scale(in_a_burst=True) * ((1 + _BURST_PART) * mib + burst)

    def burst_that_kills(self, pod: PodMemory, mib: float) -> int:
        """Return the least burst that takes a pod with `mib` of clusters to its limit."""
        return burst_of(((pod.limit or 0) - self.base) / pod.scale(in_a_burst=True), mib)

    def room_at_rest(self, pod: PodMemory) -> int | None:
        """Return the MiB of clusters that a pod holds between bursts, or None if it has no bound.

        GOMEMLIMIT is a bound too, since a pod that needs more spends its CPU on collecting.
        """
        bounds = filter(None, (pod.limit and pod.limit * self.limit_percent // 100, pod.go_limit))
        most = min(bounds, default=None)
        return None if most is None else math.floor((most - self.base) / pod.scale())

    def room_in_a_burst(self, pod: PodMemory, burst: int) -> float:
        """Return the MiB of clusters with which a pod survives this burst, with some to spare."""
        if not pod.limit or not burst:
            return math.inf
        heap = (_USABLE * pod.limit - self.base) / pod.scale(in_a_burst=True)
        return (heap - burst) / (1 + _BURST_PART)

    def with_capacities(self, slots: Sequence[Slot], used: Mapping[int, int]) -> tuple[Slot, ...]:
        """Return the slots, each with the MiB of clusters that its pod may have.

        A pod that is past its capacity sheds, and no move takes a pod past it. `used` has the MiB
        that each pod's clusters take now.

        Room is kept for the assumed burst. As far as that is a guess, it gives way in two cases,
        if the clusters would otherwise not fit and so would go unreconciled:

        - A pod is dead. The others may then also fill the room of their binary's pages.
        - A pod is too full to start. Room is then kept only for the shown burst, since that pod
          holds up every rollout, and the limit is too low for the guess in any case.
        """
        if all(self.room_at_rest(self.of(slot.shard)) is None for slot in slots):
            return tuple(slots)
        rooms = self._rooms_at_rest(slots, used)
        capacities = self._capacities(slots, used, rooms, self.assumed_burst)
        room = sum(max(0, capacities[slot.shard]) for slot in slots if not slot.emptying)
        overfull = any(self.of(n).looping and used[n] > most for n, most in rooms.items())
        dead = any(slot.emptying is Reason.SHARD_CRITICAL for slot in slots)
        if (overfull or dead) and sum(used.values()) > _PACKED * room:
            capacities = self._capacities(slots, used, rooms, self.shown_burst)
            if not overfull:
                bare = replace(self, base=max(0, self.base - _BINARY_MIB))
                capacities = bare._capacities(slots, used, capacities, self.assumed_burst)
        return tuple(
            slot
            if math.isinf(most := capacities[slot.shard])
            else replace(slot, capacity=int(most))
            for slot in slots
        )

    def _rooms_at_rest(self, slots: Sequence[Slot], used: Mapping[int, int]) -> dict[int, float]:
        """Return each pod's room between bursts, by shard.

        A pod that keeps being killed shows that the estimates are too low. With nothing measured,
        an even part of the fleet is the best guess at what it can hold.
        """
        even = _ABOUT_EVEN * sum(used.values()) / len(slots)
        rooms = {}
        for slot in slots:
            pod = self.of(slot.shard)
            room = self.room_at_rest(pod)
            guessed = room is not None and pod.looping and not self.measured
            rooms[slot.shard] = min(
                math.inf if room is None else room, even if guessed else math.inf
            )
        return rooms

    def _capacities(
        self, slots: Sequence[Slot], used: Mapping[int, int], rooms: Mapping[int, float], burst: int
    ) -> dict[int, float]:
        """Return each pod's capacity, if bursts can be this large. `rooms` are those at rest."""

        def safe(shard: int, burst: int) -> float:
            return min(rooms[shard], self.room_in_a_burst(self.of(shard), burst))

        def survives(shard: int, burst: int) -> bool:
            pod = self.of(shard)
            return not burst or self.in_a_burst(pod, used[shard], burst) <= (pod.limit or math.inf)

        working = (slot.shard for slot in slots if not slot.emptying)
        all_can_survive = sum(used.values()) <= sum(max(0, safe(n, burst)) for n in working)
        guess = min(burst, self.expected_burst)
        bursts = (burst, guess, self.shown_burst, 0)
        failover = any(slot.emptying is Reason.SHARD_CRITICAL for slot in slots)
        capacities = {}
        for shard, room in rooms.items():
            pod, mib = self.of(shard), used[shard]
            # A pod stays able to survive the largest burst that it survives now.
            largest = next(each for each in bursts if survives(shard, each))
            most = min(room, max(mib, safe(shard, largest)))
            if failover and self.shown_burst <= largest < guess and survives(shard, guess // 2):
                # The guess may be too high, so the pod may survive as long as it takes no more.
                most = min(room, mib)
            # A pod sheds only for a burst that was shown or that killed it, and only if the fleet
            # can be spread so that every pod survives.
            evident = burst if pod.killed else self.shown_burst
            if all_can_survive and not survives(shard, evident):
                most = safe(shard, evident)
            # A stray takes up room, but no move frees it, so it makes no pod shed.
            capacities[shard] = max(most - pod.stray, min(mib, most))
        return capacities

    def limit_for(self, mib: float) -> int:
        """Return the limit at which a pod with the present Go settings holds `mib` of clusters."""
        pod = self.usual
        # A GOMEMLIMIT that works now must go on working.
        least = (pod.go_limit or 0) / _MOST_GO_LIMIT_PART
        return math.ceil(max(self._limit_for(pod, mib), least, self.fatal_limit))

    def with_go_mem_limit(self, mib: float) -> GoMemLimit | None:
        """Return a limit and a GOMEMLIMIT for `mib` of clusters, if they beat the present ones."""
        # Any GOMEMLIMIT that takes effect gives the same scale.
        pod = PodMemory(go=replace(self.usual.go, limit_mib=1))
        limit = max(self._limit_for(pod, mib), self.at_rest(pod, mib) / _GO_LIMIT_PART)
        if self._limit_for(self.usual, mib) <= self.fatal_limit:
            # The model does not explain that kill, so it cannot tell what would have prevented it.
            limit = max(limit, self.fatal_limit)
        if (limit := math.ceil(limit)) >= self.limit_for(mib) and not self.would_thrash(mib):
            return None
        return GoMemLimit(limit, go_mem_limit_for(limit))

    def would_thrash(self, mib: float) -> bool:
        """Return whether the present GOMEMLIMIT is too low for `mib` of clusters even at rest."""
        return self.at_rest(self.usual, mib) > (self.usual.go_limit or math.inf)

    def collections_at_rest(self, go_limit: int, mib: float) -> float:
        """Return how many times as often a pod collects garbage at rest, under this GOMEMLIMIT.

        Go collects whenever it has filled the room above the live heap, which by default is as
        large as that heap.
        """
        live = mib / 2
        return max(1, live / max(1, go_limit - self.base - live))

    def _limit_for(self, pod: PodMemory, mib: float) -> float:
        mib += max((each.stray for each in self.each.values()), default=0)
        at_rest = math.ceil(self.base + pod.scale() * mib) * 100 / self.limit_percent
        return max(at_rest, self.in_a_burst(pod, mib, self.assumed_burst) / _USABLE)


def go_mem_limit_for(limit: int) -> int:
    """Return the GOMEMLIMIT that goes with a memory limit, both in MiB."""
    return math.ceil(_GO_LIMIT_PART * limit)
