"""The ConfigMaps read well, and fit, whatever the fleet."""

import base64
import json
import random

import pytest
from msgspec.structs import replace

from ballast.decide.assessment import MAX_CLUSTERS
from ballast.model.objects import Ref
from ballast.model.problems import Problem
from ballast.model.stored import REPORT
from ballast.views.configmaps import published
from ballast.views.report import overview
from tests.support.world import World

MIB = 2**20


def lopsided(clusters):
    world = World(shards=2, moves={"maxPerInterval": 0})
    world.add_all({f"c{n}": 1 + n % 5 for n in range(clusters)}, shard=0)
    return world.run()


def contents(report):
    return {name: content for name, _, content in published(report)}


def size(content):
    binary = map(base64.b64decode, content.get("binaryData", {}).values())
    return sum(map(len, [*binary, *(text.encode() for text in content["data"].values())]))


def read_back(content):
    return REPORT.decode(content["data"] | content["binaryData"])


def eks(rng):
    region = rng.choice(["eu-west-1", "us-east-1", "ap-southeast-2"])
    host = f"{rng.getrandbits(128):032X}.gr7.{region}.eks.amazonaws.com"
    name = f"arn:aws:eks:{region}:{rng.randrange(10**12):012}:cluster/prod-{rng.getrandbits(32):x}"
    return name, f"https://{host}", f"cluster-{host.lower()}-{rng.getrandbits(32)}"


def very_long(rng):
    name, host, secret = (rng.randbytes(120).hex() for _ in range(3))
    return f"\N{SHIP}\x1b{name}", f"https://{host}", secret


def largest_fleet(naming, shards, troubled):
    rng, small = random.Random(1), lopsided(1)
    clusters = []
    for n in range(MAX_CLUSTERS):
        name, server, secret = naming(rng)
        problems = (f"{name} is stalled.",) if troubled else ()
        named = {"name": name, "server": server, "secrets": (secret,), "problems": problems}
        where = {"applied": n % shards, "target": n % shards, "load": rng.randrange(1, 50)}
        clusters.append(replace(small.clusters[0], **named, **where))
    return replace(
        small,
        clusters=tuple(clusters),
        shards=tuple(
            replace(small.shards[0], shard=n, clusters=MAX_CLUSTERS // shards)
            for n in range(shards)
        ),
        problems=tuple(
            Problem("Stalled", Ref("Secret", c.secrets[0]), each)
            for c in clusters
            for each in c.problems
        ),
    )


@pytest.mark.parametrize("clusters", [5, 500])
def test_a_summary_gives_load_then_clusters_by_size_then_what_waits(clusters):
    report = lopsided(clusters)
    written = contents(report)
    data = written["ballast-shard-0"]["data"]
    head, members, pending = (part.splitlines() for part in data["summary"].split("\n\n"))
    assert head[1].startswith(f"Load {3 * clusters:,} of at most ")
    loads = [int(line.split()[1]) for line in members[1:41]]
    assert loads == sorted(loads, reverse=True) and len(loads) == min(clusters, 40)
    assert pending[0].startswith("PENDING") and "0 -> 1" in pending[1] and "Budget" in pending[1]
    lines = data["summary"].splitlines()
    # A trailing space would make `kubectl get -o yaml` print one long quoted string.
    assert len(lines) < 80 and all(len(line) <= 100 and line == line.rstrip() for line in lines)
    assert len(json.loads(data["clusters.json"])) == clusters
    assert read_back(written["ballast-report"]) == replace(report, vitals=())


@pytest.mark.parametrize(
    ("naming", "shards", "troubled"), [(eks, 20, False), (eks, 1, True), (very_long, 1, True)]
)
def test_nothing_published_passes_a_mebibyte_and_what_is_cut_is_said(naming, shards, troubled):
    report = largest_fleet(naming, shards, troubled)
    written = contents(report)
    assert max(map(size, written.values())) < MIB
    stored = read_back(written.pop("ballast-report"))
    listed = sum(len(json.loads(each["data"]["clusters.json"])) for each in written.values())
    omitted = sum(int(each["data"].get("omitted", 0)) for each in written.values())
    assert listed + omitted == MAX_CLUSTERS and listed > 1000 and len(stored.clusters) > 1000
    said = " ".join(overview(stored, "leader", 0).split())
    assert f"Fleet: {MAX_CLUSTERS:,} clusters" in said
    whole = stored == replace(report, vitals=())
    assert whole or f"see {len(stored.clusters):,} of {MAX_CLUSTERS:,} clusters" in said
