"""When the policy's windows are open.

As with Argo CD's sync windows, each begins at every time of its cron schedule and lasts for its
duration. Moves are allowed inside any `allow` window, or at all times if there is none, but never
inside a `deny` window. A duration is elapsed time. A start that daylight time skips comes with the
first minute that exists, and one at a fixed hour that it repeats comes once.
"""

import functools
import math
from datetime import datetime
from zoneinfo import ZoneInfo

import durationpy
from cronsim import CronSim, CronSimError

from ballast.model.messages import quoted
from ballast.model.policy import Window, WindowKind

# Windows that overlap for ever have no end to find, so the search stops after this many. That
# is enough for a week of windows that each last a minute.
_MOST_STEPS = 11_000


def _seconds(window: Window) -> float:
    return durationpy.from_str(window.duration).total_seconds()


def _first_start(window: Window, after: float) -> float:
    """Return the window's first start that is later than `after`, or infinity if it has none."""
    local = datetime.fromtimestamp(after, ZoneInfo(window.time_zone))
    # Argo CD's cron takes a question mark for a star.
    starts = (each.timestamp() for each in CronSim(window.schedule.replace("?", "*"), local))
    return next((each for each in starts if each > after), math.inf)


@functools.lru_cache(maxsize=64)
def defect(window: Window) -> str:
    """Return why the window cannot be read, with the remedy, or "" if it can."""
    try:
        ZoneInfo(window.time_zone)
    except (KeyError, ValueError, OSError):
        return f"{quoted(window.time_zone)} is no time zone. Write one such as Europe/Berlin"
    try:
        _first_start(window, 0)
    except CronSimError as error:
        return f"{quoted(window.schedule)} is no cron schedule ({error}). Correct that field"
    return "" if _seconds(window) > 0 else "its duration is zero. Write one such as 2h"


def _look(windows: tuple[Window, ...], at: float) -> tuple[bool, float]:
    """Return whether moves are allowed at this time, and the earliest at which that may change."""
    inside = dict.fromkeys((window.kind for window in windows), False)
    boundary = math.inf
    for window in windows:
        start = _first_start(window, at - _seconds(window))
        inside[window.kind] |= start <= at
        boundary = min(boundary, start if start > at else start + _seconds(window))
    return inside.get(WindowKind.ALLOW, True) and not inside.get(WindowKind.DENY), boundary


@functools.lru_cache(maxsize=256)
def _first_time(windows: tuple[Window, ...], allowed: bool, at: float) -> float:
    for _ in range(_MOST_STEPS):
        if at == math.inf or (seen := _look(windows, at))[0] is allowed:
            return at
        at = seen[1]
    return math.inf


def open_until(windows: tuple[Window, ...], at: float) -> tuple[bool, float]:
    """Return whether moves are allowed at this time, and when that changes, which may be never.

    If any window cannot be read they are never allowed, since it may have been meant to stop them.
    """
    if any(map(defect, windows)):
        return False, math.inf
    allowed, boundary = _look(windows, at)
    return allowed, _first_time(windows, not allowed, boundary)
