"""A settled fleet on a control plane of its own."""

import contextlib
import heapq
import itertools
import random
import re
import sys
import tempfile
from base64 import b64encode
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import msgspec
import urllib3

from ballast.demo.api import in_parallel
from ballast.model.names import FIELD_MANAGER, SECRET_TYPE_LABEL
from tests.benchmarks import documents
from tests.generated.chart import ROOT
from tests.support import manifests
from tests.support.argocd import ArgoCD
from tests.support.control_plane import ControlPlane
from tests.support.manifests import encoded
from tests.support.processes import Operator
from tests.support.waiting import eventually

# `ballast run` itself, after saying how much CPU its imports took.
BALLAST = (
    sys.executable,
    "-c",
    "import time, ballast.cli.main, ballast.operator.process;"
    "print('imported', time.process_time(), flush=True); ballast.cli.main.main()",
)
# Ballast is measured with the settings of glibc that its image has.
IMAGE_SETTINGS = dict(re.findall(r"(MALLOC_\w+)=(\d+)", (ROOT / "deploy/Dockerfile").read_text()))
ETCD_BATCH = 100


class Size(NamedTuple):
    apps: int
    clusters: int
    shards: int
    resources: int

    def __str__(self):
        sample = msgspec.json.encode(
            documents.application(0, "cluster-0", "argocd", self.resources)
        )
        return (
            f"{self.apps:,} Applications of {len(sample) / 1000:.1f} KB, "
            f"{self.clusters:,} clusters, {self.shards:,} shards"
        )

    def layout(self):
        """Each Application's cluster, and each cluster's shard: uneven clusters, even shards."""
        chance = random.Random(0)
        names = [f"cluster-{n}" for n in range(self.clusters)]
        weights = [chance.lognormvariate(0, 1) for _ in names]
        homes = names + chance.choices(names, weights, k=self.apps - len(names))
        loads, shards = [(0, shard) for shard in range(self.shards)], {}
        for name, apps in Counter(homes).most_common():
            load, shards[name] = loads[0]
            heapq.heapreplace(loads, (load + apps, shards[name]))
        return homes, shards


STANDARD = Size(10_000, 500, 10, documents.FULL)
LARGE = Size(100_000, 5_000, 100, documents.SMALL)
TENTH = Size(10_000, 500, 10, documents.SMALL)


class Fleet:
    def __init__(self, plane, size):
        self.plane, self.size = plane, size
        self.argocd = argocd = ArgoCD(plane.api, "argocd")
        self.kubeconfig = plane.kubeconfig(argocd.namespace)
        self.homes, shards = size.layout()
        self.serial = itertools.count(size.apps)
        argocd.install(size.shards)
        # Nothing reconciles here, so with Argo CD's default every cluster would soon be stalled.
        argocd.configure("argocd-cm", {"timeout.reconciliation": "24h"})
        argocd.set_policy()
        in_parallel(lambda name: self._add_placed_cluster(name, shards[name]), shards)
        self._seed_applications()

    def _add_placed_cluster(self, name, shard):
        metadata = {"name": name, "labels": {SECRET_TYPE_LABEL: "cluster"}}
        data = encoded(manifests.cluster_data(name) | {"shard": shard})
        secret = {"metadata": metadata, "data": data}
        self.argocd.create("secrets", secret, fieldManager=FIELD_MANAGER)

    def application(self, number, cluster):
        return documents.application(number, cluster, self.argocd.namespace, self.size.resources)

    def _seed_applications(self):
        """Straight into etcd, as a restore would. It is far quicker than creating each."""

        def put(number):
            name = documents.name_of(number)
            key = f"/registry/argoproj.io/applications/{self.argocd.namespace}/{name}".encode()
            value = msgspec.json.encode(self.application(number, self.homes[number]))
            entry = {"key": b64encode(key).decode(), "value": b64encode(value).decode()}
            return {"requestPut": entry}

        numbers = range(self.size.apps)
        for first in numbers[::ETCD_BATCH]:
            batch = {"success": [put(number) for number in numbers[first : first + ETCD_BATCH]]}
            url = f"{self.plane.etcd_url}/v3/kv/txn"
            answer = urllib3.request("POST", url, body=msgspec.json.encode(batch), timeout=60)
            assert answer.status == 200, answer.data
        # At version 0 the answer comes from the API server's cache, which must have caught up.
        last = self.argocd.path("applications", documents.name_of(numbers[-1]))
        eventually(lambda: self.plane.api.find(f"{last}?resourceVersion=0"), 600, 1)

    def log_file(self):
        return self.plane.folder / f"process-{next(self.serial)}.log"

    def operator(self, kubeconfig=None):
        """Every start has the same identity, so that none waits for the last one's Lease."""
        return Operator(
            self.argocd.namespace,
            kubeconfig or self.kubeconfig,
            self.log_file(),
            ["--identity", "benchmark"],
            BALLAST,
            IMAGE_SETTINGS,
        )

    def settle(self):
        """Let Ballast write its state and ConfigMaps, so that later starts find them."""
        with self.operator() as operator:
            operator.wait_until(self.argocd.within_bounds, "Balanced", 900)


@contextlib.contextmanager
def running(size, flags=()):
    print(f"\n{size}", flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="ballast-bench-") as folder,
        ControlPlane(Path(folder), flags) as plane,
    ):
        fleet = Fleet(plane, size)
        fleet.settle()
        yield fleet
