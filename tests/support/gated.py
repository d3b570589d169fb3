"""Fleets under change control."""

from tests.support.world import START, World

# START is 08:00 UTC, so this window opens an hour after it.
AT_NINE = [{"schedule": "0 9 * * *", "duration": "10m"}]
NINE = START + 3600


def gated(apps=None, shard=0, shards=3, moves=None, **rebalance):
    """Six equal clusters on the first of three shards, unless told otherwise."""
    pace = {"cooldownSeconds": 0, "settleSeconds": 0} | (moves or {})
    world = World(shards, moves=pace, rebalance=rebalance)
    world.add_all(apps or {f"c{n}": 10 for n in range(6)}, shard)
    world.run()
    return world


def shown(world):
    """The pending moves, by cluster, as `ballast status` lists them."""
    return {c.name: (c.applied, c.target) for c in world.report.clusters if c.reason}


def approve(world):
    world.set_policy(rebalance={"approved": world.report.plan.id})
    return world.report.plan.id


def waits(world):
    return {each.waiting.reason for each in world.report.clusters if each.waiting}
