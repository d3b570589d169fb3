"""One turn of the loop at the largest sizes, with no API server: CPU for each step."""

import time

import msgspec

from ballast.discovery.applications import decode_application
from ballast.discovery.configmaps import decode_configmap
from ballast.planning.decide import MAX_CLUSTERS, decide
from ballast.storage.formats import STATE
from ballast.views.configmaps import published
from tests.benchmarks import documents
from tests.benchmarks.fleet import LARGE, STANDARD
from tests.benchmarks.meters import show, spread
from tests.support.world import World

AT_THE_LIMITS = LARGE._replace(clusters=MAX_CLUSTERS, shards=1000)


def settled_world(size):
    world, (homes, shards) = World(size.shards), size.layout()
    world.now = time.time()
    world.add_all(dict.fromkeys(shards, 0), shards)
    for number, cluster in enumerate(homes):
        document = documents.application(number, cluster, "argocd", size.resources)
        identity, app = decode_application(msgspec.json.encode(document))
        world.inventory.apps.put(f"argocd/{identity.name}", app)
    world.step()
    return world


def milliseconds(step, runs):
    for _ in range(runs):
        started = time.process_time()
        step()
        yield 1000 * (time.process_time() - started)


def measure(size, runs):
    print(f"\n{size}, with no API server")
    world = settled_world(size)
    snapshot = world.snapshot()

    def save():
        stored = {"metadata": {"name": STATE.configmap}, **STATE.encode(world.state)}
        decode_configmap(msgspec.json.encode(stored))

    for name, step in {
        "Take the snapshot": world.inventory.snapshot,
        "Decide": lambda: decide(snapshot, world.now),
        "Encode the state, and decode the answer": save,
        "Render every ConfigMap": lambda: list(published(world.report)),
    }.items():
        show(name, spread(list(milliseconds(step, runs)), "ms", 0))


def main(options):
    for size in (STANDARD, LARGE, AT_THE_LIMITS):
        measure(size, options.runs)
