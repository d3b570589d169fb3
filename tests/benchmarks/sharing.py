"""What sharing one cluster saves the busiest real pod, and what the sidecar itself takes."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from ballast.demo.argocd import server_of
from ballast.model.sharing import MASKED
from tests.benchmarks import documents, fleet
from tests.benchmarks.meters import cpu_seconds, missed, peak_mb, resident_mb, show, spread
from tests.benchmarks.real_fleets import Kind, fill, refresh_all
from tests.support.argocd import ArgoCD
from tests.support.control_plane import ControlPlane
from tests.support.isolation import in_namespace
from tests.support.processes import Operator
from tests.support.real_sharing import SHARDS, TARGET, SharedArgoCD
from tests.support.sidecars import Sidecar
from tests.support.waiting import eventually
from tests.support.world import UNPACED

APPS, OBJECTS_PER_APP, REFRESHES = 240, 20, 5
LEAST_GAIN, MOST_MB = 2.3, 200
ONE_CLUSTER = fleet.Size(10_000, 1, SHARDS, documents.FULL)
# The two ways in which an informer gets everything at once.
QUERIES = {"list": "resourceVersion=0", "watch from the start": "watch=1&resourceVersion=0"}
STALL_SECONDS = 5


def _read_all(answer):
    """After a stall, in which a sidecar without back-pressure would take in the whole answer."""
    time.sleep(STALL_SECONDS)
    mark, masked, tail = MASKED.encode(), 0, b""
    for chunk in answer.stream(2**20):
        masked += (tail + chunk).count(mark)
        tail = chunk[1 - len(mark) :]
        if masked == ONE_CLUSTER.apps:
            return answer.close()
    raise AssertionError(f"only {masked} Applications were masked")


def sidecar():
    sharing = f"cluster-0={server_of('cluster-0')}@0,1,2"
    with (
        fleet.running(ONE_CLUSTER) as on,
        Sidecar(
            on.plane.folder / "pod", on.kubeconfig, sharing, 1, fleet.IMAGE_SETTINGS
        ) as process,
    ):
        for name, query in QUERIES.items():
            before, path = cpu_seconds(process), f"{on.argocd.path('applications')}?{query}"
            _read_all(process.request("GET", path, on.plane.token, preload_content=False))
            show(f"The sidecar's CPU for one {name}", f"{cpu_seconds(process) - before:.2f} s")
        peak = peak_mb(process)
        show("Its peak memory", f"{peak:.0f} MB", f"under {MOST_MB}", peak < MOST_MB)


def _busiest(real):
    """The CPU of each full refresh, on the pod that takes most, with its sidecar."""

    def used():
        pods = ((real.controllers[n], real.sidecars.get(n)) for n in range(SHARDS))
        return [sum(map(cpu_seconds, filter(None, processes))) for processes in pods]

    refresh_all(real)
    seconds = []
    for _ in range(REFRESHES):
        before = used()
        refresh_all(real)
        seconds.append(max(end - start for start, end in zip(before, used(), strict=True)))
    pods = (filter(None, (real.controllers[n], real.sidecars.get(n))) for n in range(SHARDS))
    megabytes = " / ".join(" + ".join(f"{resident_mb(p):.0f}" for p in each) for each in pods)
    show("Shared" if real.shared else "Not shared", f"{spread(seconds, 's', 1)}, {megabytes} MB")
    return statistics.median(seconds)


def _on_real_pods():
    print(f"\n{APPS} Applications: the busiest pod's CPU for a full refresh, and each pod's memory")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plane = stack.enter_context(ControlPlane(folder / "plane"))
        argocd = ArgoCD(plane.api, "argocd")
        real = stack.enter_context(SharedArgoCD(plane, argocd, folder, lambda _: None, plane))
        folders = fill(plane, TARGET, Kind(1, APPS), OBJECTS_PER_APP)
        real.commit(folders)
        real.add_applications(map(real.application, folders))
        real.start(SHARDS, ARGOCD_RECONCILIATION_TIMEOUT="1h")
        alone = _busiest(real)
        real.roll(True)
        entry = {"server": real.sharing.server, "shards": list(real.sharing.shards)}
        argocd.set_policy(moves=UNPACED, split=[entry])
        stack.enter_context(Operator("argocd", plane.kubeconfig("argocd"), folder / "ballast.log"))
        eventually(
            lambda: argocd.holds("Balanced") and len(argocd.status()["parts"]) == SHARDS, 300
        )
        gain = alone / _busiest(real)
    show("The gain", f"{gain:.1f} times", f"at least {LEAST_GAIN}", gain >= LEAST_GAIN)


def real_pods():
    if not os.environ.get("ARGOCD_BIN"):
        print("\nreal-sharing is left out: ARGOCD_BIN does not name the argocd binary")
    elif subprocess.run(in_namespace(sys.executable, "-m", __name__)).returncode:
        missed.append("real-sharing")


if __name__ == "__main__":
    _on_real_pods()
    sys.exit(bool(missed))
