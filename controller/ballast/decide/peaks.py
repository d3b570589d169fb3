"""Remembers each pod's peak, and works out from the peaks how large a burst to plan for.

A pod's metrics show the most that it has held since it started, so no burst is missed between two
scrapes. What its clusters do not explain of that peak is its burst. A pod that has only been quiet
proves nothing, so an allowance stands in until one is seen to go through a release.
"""

from collections.abc import Container, Mapping

from msgspec.structs import replace

from ballast.decide.health import Shard
from ballast.model.capacity import Pods, burst_of
from ballast.model.snapshot import Sample, Scrape
from ballast.model.state import SKEW_SECONDS, Peak

# A peak that no pod has come near for this long is forgotten, since fleets and releases change.
PEAK_SECONDS = 30 * 24 * 3600
# It takes some minutes to see what a pod comes back to after a peak, so its burst is worked out
# again for this long. Any later, clusters that were deleted since would be taken for a burst.
_FRESH_SECONDS = 900
# A change of less than this part is not stored.
_NOISE = 0.03
# Two figures within this part of each other count as the same peak, and so show no burst.
_NEAR = 0.1
# So many syncs in quick succession keep a pod's processors busy.
_MANY_SYNCS = 8
# A kill shows only that the burst was at least so large. It is assumed to be this much larger.
_BEYOND_A_KILL = 1.5


def read_peaks(
    before: Mapping[int, Peak],
    scrapes: Mapping[int, Scrape],
    pods: Pods,
    held: Mapping[int, float],
    syncing: Container[int | None],
    now: float,
) -> tuple[dict[int, Peak], int]:
    """Return each shard's Peak after the latest scrapes, and the largest burst that is in doubt.

    `held` is the most that each pod is thought to have held beside its base since it started, and
    `syncing` has the shards on which a sync is running. A burst is in doubt, and is not kept, if
    the pod's clusters have yet to be measured.
    """
    peaks = {n: p for n, p in before.items() if p.at - SKEW_SECONDS <= now < p.at + PEAK_SECONDS}
    most = max((scrape.sample.applications for scrape in scrapes.values()), default=0)
    doubtful = 0
    for number, pod in pods.each.items():
        if pod.killed and number in peaks:
            # Growth that ends in a kill is no usual burst.
            peaks[number] = replace(peaks[number], last_burst=0)
        if not (scrape := scrapes.get(number)) or (top := scrape.sample.peak_mib) is None:
            continue
        sample = scrape.sample
        # Go can map more than the limit lets it hold.
        peak = _with_last(peaks.get(number, Peak(now)), round(min(top, pod.limit or top)), now)
        burst = _burst_shown(peak, sample, pods.base, held[number], number in syncing, now)
        if burst is not None and not pod.killed:
            if not (pod.confirmed and pods.measured):
                doubtful = max(doubtful, burst)
            elif abs(burst - peak.last_burst) > _NOISE * top or (burst and not peak.last_burst):
                peak = replace(peak, last_burst=burst)
        if at := _released_at(scrape):
            telling = pod.confirmed and not sample.go.holds_down(top)
            telling &= sample.applications >= min(_MANY_SYNCS, most)
            peak = replace(peak, blamed=0, released_at=at, usual=peak.usual or telling)
        peaks[number] = peak
    return peaks, doubtful


def _with_last(peak: Peak, last: int, now: float) -> Peak:
    """Return the Peak updated with `last`, the peak that the pod now reports, if that differs."""
    if abs(last - peak.last_mib) <= _NOISE * peak.last_mib:
        return peak
    if last < peak.last_mib or now >= peak.last_at + _FRESH_SECONDS:
        # This is another container or another burst, so the last one's size is final.
        peak = replace(peak, burst=max(peak.burst, peak.last_burst), last_burst=0)
    at = now if last >= (1 - _NEAR) * peak.mib else peak.at
    return replace(peak, at=at, mib=max(peak.mib, last), last_mib=last, last_at=now)


def _burst_shown(
    peak: Peak, sample: Sample, base: int, mib: float, syncing: bool, now: float
) -> int | None:
    """Return the burst in the peak of a pod with `mib` of clusters, or None if nothing is new."""

    def up_to(top: float) -> int:
        return max(1, burst_of(top - base, mib)) if top > (1 + _NEAR) * (base + mib) else 0

    if sample.go.holds_down(top := sample.peak_mib or 0):
        # GOMEMLIMIT hides how high the peak would have been. Only the live heap tells anything.
        return max(peak.last_burst, up_to(sample.memory_mib or 0)) if syncing else None
    if now >= peak.last_at + _FRESH_SECONDS:
        return None
    return up_to(base + (top - base) * 2 / (1 + sample.go.gc_percent / 100))


def _released_at(scrape: Scrape) -> float:
    """Return when the container was seen to go through a release, or 0 if it has not been.

    It must have run as many syncs in all as it has Applications, and many of them between two
    scrapes. The total alone proves nothing, since any pod reaches it in time by single syncs.
    """
    sample, usage = scrape.sample, scrape.usage
    at_once = usage is not None and usage.most_syncs >= min(_MANY_SYNCS, sample.applications)
    return usage.most_syncs_at if usage and at_once and sample.syncs >= sample.applications else 0


def blamed(before: Peak | None, limit: int, burst: int, killed_at: float) -> Peak:
    """Return a Peak after a kill at this limit, which took a burst of at least that size."""
    peak = before or Peak(killed_at)
    size = max(peak.blamed, round(_BEYOND_A_KILL * burst), 1)
    return replace(peak, at=max(peak.at, killed_at), mib=max(peak.mib, limit), blamed=size)


def with_peaks(pods: Pods, peaks: Mapping[int, Peak], allowance: int) -> Pods:
    """Return the pods, each with its peak, and with the bursts that follow from those."""
    each = dict(pods.each)
    for number in peaks.keys() & each.keys():
        pod, peak = each[number], peaks[number]
        # A peak from before the pod had a GOMEMLIMIT says nothing of it now.
        mib = peak.last_mib if pod.go_limit and not pod.killed else peak.mib
        each[number] = replace(pod, peak=min(mib, pod.limit or mib) if pod.go_limit else mib)
    shown = max((max(peak.burst, peak.last_burst) for peak in peaks.values()), default=0)
    blame = max((peak.blamed for peak in peaks.values()), default=0)
    # A kill shows that the usual burst is not all that can happen.
    trusted = any(peak.usual for peak in peaks.values()) and not blame
    expected = shown if trusted else max(shown, allowance)
    return replace(
        pods,
        each=each,
        shown_burst=shown,
        expected_burst=expected,
        assumed_burst=max(expected, blame),
    )


def fatal_limit(shard: Shard, peak: Peak | None, measured: bool) -> int:
    """Return the least limit that may be named, given the pod's last kill however long ago.

    Where a pod keeps being killed and nothing could be measured, that is twice its limit, since a
    remedy that falls short costs another round of kills.
    """
    pod = shard.pod
    if not (pod and pod.killed) or (peak and peak.released_at > (pod.crashed_at or 0)):
        return 0
    limit = pod.container.memory_limit_mib or 0
    return 2 * limit if shard.record.looping and not measured else limit
