"""Turns a pod's readings of its memory into one figure that garbage and bursts do not raise."""

from ballast.model.health import Sample, Usage

# Go collects at least every two minutes, so this holds two collections.
WINDOW_SECONDS = 300
LEAST_READINGS = 2
# When more than this part of a pod's caches are new, its earlier readings are of another load.
NEW_CACHES = 0.05


def metered(before: Usage | None, earlier: Sample, sample: Sample, now: float) -> Usage | None:
    """`before` and `earlier` are from the last good scrape of the same container."""
    if sample.memory_mib is None:
        return None
    grown = len(sample.cached - earlier.cached) > NEW_CACHES * len(sample.cached)
    kept = before.readings if before and not grown else ()
    past = [(at, mib) for at, mib in kept if at < now]
    # The last reading always stays, so that a long interval still gives two.
    recent = [each for each in past if each[0] > now - WINDOW_SECONDS] or past[-1:]
    readings = (*recent, (now, sample.memory_mib))
    return Usage(
        mib=min(mib for _, mib in readings) if len(readings) >= LEAST_READINGS else None,
        outlasts_a_burst=now - readings[0][0] >= WINDOW_SECONDS / 2,
        since=min(before.since, now) if before else now,
        readings=readings,
    )
