"""Stored times from a clock that was ahead."""

# Replicas' clocks may differ by this much. No deadline is ever stored further ahead than that.
SKEW_SECONDS = 60
LONGEST_WAIT_SECONDS = 3600 + SKEW_SECONDS


def past(moment: float, now: float) -> float:
    """The time of something that has happened. A clock that was ahead must not block for long."""
    return now if moment > now + SKEW_SECONDS else moment


def deadline(moment: float, now: float) -> float:
    return 0 if moment > now + LONGEST_WAIT_SECONDS else moment
