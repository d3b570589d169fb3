"""Follows each pod's *stray*: memory that it holds, and that its clusters do not explain.

A leak and a growing cluster look alike in one reading. Charging a leak to the clusters would move
them for nothing, so growth that their counts do not explain is first charged to the pod. Once it
has stopped, it is charged to the clusters. A leak never stops, and is gone after a restart.
"""

from msgspec.structs import replace

from ballast.model.state import Stray

# A stray is followed in steps of this part of the pod's memory, so that noise stores nothing.
_STEP = 0.04
# Growth has stopped if no step has come for this long, and for twice as long as it has lasted.
_LEVEL_SECONDS = 1800
# It is called a leak once it has grown for this long, to this part of the pod's memory.
_LEAK_SECONDS = 900
_LEAK_PART = 0.2


def follow(before: Stray | None, excess: float, reading: float, now: float) -> Stray | None:
    """Return the stray of a pod whose `reading` is `excess` over what its clusters explain."""
    step, mib = _STEP * reading, before.mib if before else 0
    if excess > mib + step:
        return Stray(round(excess), before.since if before else now, now)
    if before and excess < mib - step:
        return replace(before, mib=round(excess)) if excess > step else None
    return before


def has_stopped(stray: Stray, now: float) -> bool:
    """Return whether the growth is over, so that the clusters may be charged with it."""
    return now >= stray.grew_at + max(_LEVEL_SECONDS, 2 * (stray.grew_at - stray.since))


def is_a_leak(stray: Stray, explained: float) -> bool:
    """Return whether the stray is large beside the MiB that are `explained`, and grew steadily."""
    large = stray.mib > _LEAK_PART * (stray.mib + explained)
    return large and stray.grew_at >= stray.since + _LEAK_SECONDS
