"""A steady fleet whose every reading is up to 30% off.

JITTER_SCRAPES and JITTER_SEEDS make the run longer, and `pytest -s` prints the figures.
"""

import math
import os
from random import Random

import pytest

from ballast.discovery.metrics import ENOUGH_READINGS
from ballast.whatif.simulate import Shape, random_fleet
from tests.support.resizing import AT_ONCE
from tests.support.scraping import ScrapedWorld

SCRAPES = int(os.environ.get("JITTER_SCRAPES", 30))
SEEDS = int(os.environ.get("JITTER_SEEDS", 1))
# Percent of the Applications that may move for each scrape.
CHURN = {Shape.SMALL: 0.6} | dict.fromkeys(
    (Shape.UNIFORM, Shape.TIERED, Shape.LONG_TAIL, Shape.EDGE), 0.3
)


def churn(shape, seed):
    rng = Random(seed)
    fleet = random_fleet(shape, rng)
    apps = {cluster.name: cluster.apps for cluster in fleet.clusters}
    # Only noisy signals count, at a load of 10 for each Application.
    blend = {"applications": 0, "cachedObjects": 0.1, "reconcileSeconds": 10}
    world = ScrapedWorld(fleet.shards, load=blend)
    world.noise = lambda: rng.uniform(0.7, 1.3)
    for number, (name, count) in enumerate(apps.items()):
        world.add(name, apps=1, shard=number % fleet.shards, ours=True)
        world.objects[name], world.rates[name] = 50 * count, count / 2
    # The hardest place: the true load is exactly what the shards are meant to carry.
    target = math.ceil(10 * sum(apps.values()) / fleet.shards)
    world.set_policy(
        scaling={"mode": "Auto", "minShards": 1, "targetLoadPerShard": target, **AT_ONCE}
    )
    world.scrape(ENOUGH_READINGS + 1)
    assert all(cluster.load_parts for cluster in world.report.clusters)

    moved = 0
    for scrape in range(SCRAPES):
        if scrape == SCRAPES // 2:
            world.restart_operator()
        before = world.shards()
        world.scrape()
        moved += sum(apps[name] for name, shard in world.shards().items() if shard != before[name])
    assert not world.said("Resizing") and world.workload.replicas == fleet.shards
    return 100 * moved / sum(apps.values()) / SCRAPES


@pytest.mark.parametrize("shape", CHURN)
def test_jitter_causes_no_resize_and_little_churn(shape):
    figures = [churn(shape, seed) for seed in range(SEEDS)]
    print(f"\n{shape}: mean {sum(figures) / SEEDS:.4f}%, worst {max(figures):.4f}% a scrape")
    assert max(figures) <= CHURN[shape]
