"""When the loop next decides."""

import asyncio
import math
import time

from ballast.kube.sleep import sleep_unless

# Long enough for the events of one kubectl apply to arrive together.
PROMPT_SECONDS = 0.02
# Applications come in bursts: wait for a lull, but not for ever.
LULL_SECONDS = 1
BURST_SECONDS = 5


class Wakeup:
    def __init__(self) -> None:
        self._due = self._lull_ends = self._burst_ends = math.inf
        self._changed = asyncio.Event()
        # How long a change waits for others to share its decision.
        self.gathering = PROMPT_SECONDS

    def decision_took(self, seconds: float) -> None:
        """That counts towards the wait, since what arrives during one decision shares the next."""
        self.gathering = min(PROMPT_SECONDS, max(0, PROMPT_SECONDS - seconds))

    def within(self, seconds: float = PROMPT_SECONDS) -> None:
        if (due := time.monotonic() + seconds) < self._due:
            self._due = due
            self._changed.set()

    def after_lull(self) -> None:
        now = time.monotonic()
        self._lull_ends = now + LULL_SECONDS
        if self._burst_ends == math.inf:
            self._burst_ends = now + BURST_SECONDS
            self._changed.set()

    @property
    def due(self) -> bool:
        return self._rings_at <= time.monotonic()

    @property
    def _rings_at(self) -> float:
        return min(self._due, self._lull_ends, self._burst_ends)

    async def rings(self, longest: float) -> bool:
        """Waits for it, and says whether it rang. It may return early."""
        self._changed.clear()
        if (wait := self._rings_at - time.monotonic()) > 0:
            await sleep_unless(self._changed, min(wait, longest))
            return False
        self._due = self._lull_ends = self._burst_ends = math.inf
        await asyncio.sleep(0)
        return True
