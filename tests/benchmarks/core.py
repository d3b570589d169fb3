"""One turn of the loop at the largest sizes, with no API server: CPU for each step."""

import itertools
import time

import msgspec
from msgspec.structs import replace

from ballast.decide import decide
from ballast.decide.assessment import MAX_CLUSTERS
from ballast.discovery.applications import decode_application
from ballast.discovery.configmaps import decode_configmap
from ballast.model.stored import STATE
from ballast.views.configmaps import published
from tests.benchmarks import documents
from tests.benchmarks.fleet import LARGE, STANDARD
from tests.benchmarks.meters import show, spread
from tests.support.world import World

AT_THE_LIMITS = LARGE._replace(clusters=MAX_CLUSTERS - 100, shards=1000)


def settled_world(size):
    world, (homes, shards) = World(size.shards), size.layout()
    world.now = time.time()
    world.add_all(dict.fromkeys(shards, 0), shards)
    for number, cluster in enumerate(homes):
        document = documents.application(number, cluster, "argocd", size.resources)
        identity, app = decode_application(msgspec.json.encode(document))
        world.inventory.apps.put(f"argocd/{identity.name}", app)
    world.configure("argocd-cm", {"timeout.reconciliation": "24h"})
    world.run()
    return world


def timed(step, *args):
    """Its result, and its milliseconds of CPU."""
    started = time.process_time()
    return step(*args), 1000 * (time.process_time() - started)


def measure(size, runs):
    print(f"\n{size}, with no API server")
    world = settled_world(size)
    serial = itertools.count()

    def save():
        state = replace(world.state, count_since=next(serial))
        stored = {"metadata": {"name": STATE.configmap}, **STATE.encode(state)}
        decode_configmap(msgspec.json.encode(stored))

    def steps():
        """One turn after a new cluster has come, and a decision with nothing cached."""
        world.add(f"new-{next(serial)}")
        yield "Take the snapshot", (snapshot := timed(world.snapshot))[1]
        yield "Decide", (decision := timed(decide, snapshot[0], world.now, world.cache))[1]
        yield "Encode the state, and decode the answer", timed(save)[1]
        yield "Render the ConfigMaps", timed(list, published(decision[0].report))[1]
        yield "Decide with nothing cached", timed(decide, snapshot[0], world.now)[1]
        world.run()

    for entries in ([], documents.entries()):
        world.set_policy(discovery={"clusters": entries})
        dict(steps())
        turns = [dict(steps()) for _ in range(runs)]
        for name in (name for name in turns[0] if not entries or name.startswith("Decide")):
            figure = spread([turn[name] for turn in turns], "ms", 0)
            show(f"{name}, with 1,000 entries" if entries else name, figure)


def main(options):
    for size in (STANDARD, LARGE, AT_THE_LIMITS):
        measure(size, options.runs)
