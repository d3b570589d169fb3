"""The largest fleet: its first list, an expired token, a relist, and a small change."""

import contextlib
import itertools
import threading
import time

from tests.benchmarks import meters
from tests.benchmarks.meters import show, spread
from tests.support.expiry import outlive_token
from tests.support.proxy import WRITES, Proxy

# The API server's default of five minutes is too long to wait for a token to expire.
FLAGS = ["--etcd-compaction-interval=10s"]
PAGES = r"applications\?.*limit="


def sync(fleet, options):
    """Returns each run's CPU."""
    cpu, peak, wall = [], [], []
    for _ in range(options.runs):
        started = time.monotonic()
        with fleet.operator() as operator:
            meters.until_synced(operator)
            wall.append(time.monotonic() - started)
            cpu.append(meters.cpu_after_imports(operator))
            peak.append(meters.peak_mb(operator))
            assert operator.metric("ballast_shard_applications") == fleet.size.apps
    show("CPU to sync, imports aside", spread(cpu, "s"))
    show("From the start until ready and at rest", spread(wall, "s", 0))
    show("Peak memory", spread(peak, "MB", 0), "under 300", max(peak) < 300)
    return cpu


@contextlib.contextmanager
def probing(operator):
    """Asks as a kubelet and Prometheus do, but oftener. Gives each path's waits."""
    waits, stop = {"/healthz": [], "/readyz": [], "/metrics": []}, threading.Event()

    def probe():
        for path in itertools.cycle(waits):
            if stop.wait(0.3):
                return
            started = time.monotonic()
            answered = False
            with contextlib.suppress(Exception):
                answered = operator.get(path).status == 200
            waits[path].append(time.monotonic() - started if answered else float("inf"))

    thread = threading.Thread(target=probe)
    thread.start()
    try:
        yield waits
    finally:
        stop.set()
        thread.join()


def show_pauses(waits, proxy, since):
    for path, seconds in waits.items():
        measure, slowest = f"Slowest of {len(seconds):,} answers on {path}", max(seconds)
        show(measure, f"{slowest:.2f} s", "within the probes' 5 s", slowest < 5)
    renewals = [request.at for request in proxy.seen("PUT", "/leases/") if request.at > since]
    gap = max(b - a for a, b in itertools.pairwise([since, *renewals, time.time()]))
    show("Longest gap between Lease renewals (3 s is due)", f"{gap:.2f} s", "under 10 s", gap < 10)


def relist(operator, proxy):
    """Tell the watch that its version is too old, and wait for the view to be whole again."""
    pages = len(proxy.seen("GET", PAGES))
    proxy.fail(410, "WATCH", "applications", times=1)
    proxy.cut_watches("applications")
    operator.wait_until(lambda: len(proxy.seen("GET", PAGES)) > pages, "the relist to start")

    def whole():
        time.sleep(0.9)
        return operator.get("/readyz").data == b"ok\n"

    operator.wait_until(whole, "the relist to end", 900)


def disturbances(fleet, _):
    argocd, apps = fleet.argocd, fleet.size.apps
    with Proxy(fleet.plane, argocd.namespace) as proxy:
        proxy.before(lambda page: outlive_token(fleet.plane, page), "GET", PAGES, skip=5)
        with fleet.operator(proxy.kubeconfig) as operator:
            meters.until_synced(operator)
            meters.until_counted(operator, apps)
            pages = [page.status for page in proxy.seen("GET", PAGES)]
            print(" A first list that outlasts its continue token")
            figure = f"{pages.count(200)} and {pages.count(410)}"
            show("Pages read, and tokens expired", figure, "it finishes", 410 in pages)

            print(" A relist")
            before, since = meters.peak_mb(operator), time.time()
            with probing(operator) as waits:
                relist(operator, proxy)
            after = meters.peak_mb(operator)
            figure = f"{before:.0f} MB, then {after:.0f} MB"
            show("Peak memory", figure, "not doubled, under 300", after < min(300, 2 * before))
            show_pauses(waits, proxy, since)

            print(" One more Application")
            meters.until_at_rest(operator)
            since = time.time()
            added = argocd.create(
                "applications", fleet.application(next(fleet.serial), "cluster-0")
            )
            meters.until_counted(operator, apps + 1)
            meters.until_at_rest(operator)
            written = [
                r.path.split("/")[-1] for r in proxy.seen(WRITES, "configmaps") if r.at > since
            ]
            shards = [name for name in written if name.startswith("ballast-shard-")]
            show("ConfigMaps written", ", ".join(written), "one shard's", len(shards) == 1)
            series = len(operator.metrics())
            show(
                "Series on /metrics", f"{series:,}", "not by cluster", series < fleet.size.clusters
            )
    argocd.delete("applications", added["metadata"]["name"])
