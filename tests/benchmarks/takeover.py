"""How long the standby takes to lead, at the default Lease: python -m tests.benchmarks.takeover"""

import itertools
import os
import random
import signal
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.argocd import ArgoCD
from tests.support.control_plane import ControlPlane
from tests.support.processes import Operator
from tests.support.waiting import eventually

RUNS = 5


def main():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plane = stack.enter_context(ControlPlane(folder / "plane"))
        argocd = ArgoCD(plane.api, "argocd")
        argocd.install(shards=3)
        argocd.add_clusters({f"c{number}": 5 for number in range(20)})
        argocd.set_policy()
        serial, rng = itertools.count(), random.Random(0)

        def start():
            log_file = folder / f"operator-{next(serial)}.log"
            operator = Operator("argocd", plane.kubeconfig("argocd"), log_file)
            return stack.enter_context(operator).wait_for("/readyz")

        def holder():
            return argocd.get("leases", "ballast")["spec"].get("holderIdentity")

        def take_over(leader, end):
            standby = start()
            # Anywhere in the leader's cycle of renewals.
            time.sleep(rng.uniform(0, 3))
            name, old, began = f"new-{next(serial)}", holder(), time.monotonic()
            os.kill(leader.pid, end)
            eventually(lambda: holder() != old, 60, 0.05)
            argocd.add_cluster(name)
            eventually(lambda: "shard" in argocd.get("secrets", name)["data"], 60, 0.05)
            return standby, time.monotonic() - began

        leader = start()
        eventually(lambda: None not in argocd.shards().values())
        for end in (signal.SIGKILL, signal.SIGTERM):
            times = []
            for _ in range(RUNS):
                leader, seconds = take_over(leader, end)
                times.append(seconds)
            median = statistics.median(times)
            print(f"{end.name}: median {median:.1f} s, {min(times):.1f} to {max(times):.1f} s")


if __name__ == "__main__":
    main()
