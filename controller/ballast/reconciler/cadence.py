"""How often a report is published while writes follow one another."""

import math

SHORTEST_SECONDS, LONGEST_SECONDS = 2, 10
# Publishing loads the API server that those writes wait for, so a slow one is asked less often.
PATIENCE = 10


class Cadence:
    """Its times are monotonic."""

    def __init__(self) -> None:
        self._admitted_at, self._gap = -math.inf, float(SHORTEST_SECONDS)

    def admits(self, now: float, interim: bool) -> bool:
        """An interim report is that of a decision with writes, which another soon follows."""
        if interim and now <= self._admitted_at + self._gap:
            return False
        self._admitted_at = now
        return True

    def admit_next(self) -> None:
        self._admitted_at = -math.inf

    def publishing_took(self, seconds: float) -> None:
        self._gap = min(LONGEST_SECONDS, max(SHORTEST_SECONDS, PATIENCE * seconds))
