"""Status-only changes of Applications, at a steady rate."""

import contextlib
import itertools
import threading
import time

from ballast.demo.api import in_parallel
from ballast.demo.argocd import ago
from tests.benchmarks.documents import name_of

MERGE_PATCH = "application/merge-patch+json"
SENDERS = 8
_turns = itertools.count()


def reconcile(fleet, count, per_second, stop=None):
    """Patch reconciledAt as Argo CD does, on each Application in turn. Returns the rate reached."""
    started, stop, sent = time.monotonic(), stop or threading.Event(), []

    # Shared, since a job for each patch would stall this process, and count as Ballast's latency.
    positions = iter(range(count))

    def send(_):
        for position in positions:
            if stop.wait(started + position / per_second - time.monotonic()):
                return
            path = fleet.argocd.path("applications", name_of(next(_turns) % fleet.size.apps))
            fleet.plane.api.request("PATCH", path, {"status": {"reconciledAt": ago()}}, MERGE_PATCH)
            sent.append(time.monotonic())

    in_parallel(send, range(SENDERS))
    return len(sent) / (max(sent) - started)


@contextlib.contextmanager
def reconciling(fleet, per_second, at_most_seconds):
    """In the background. Afterwards, the list that it gives holds the rate reached."""
    stop, rate = threading.Event(), []
    count = int(per_second * at_most_seconds)
    thread = threading.Thread(target=lambda: rate.append(reconcile(fleet, count, per_second, stop)))
    thread.start()
    try:
        yield rate
    finally:
        stop.set()
        thread.join()
