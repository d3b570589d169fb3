"""Our copies of Argo CD's algorithms, against placements that its own code (37ee009) produced."""

import json
from pathlib import Path

import pytest

from ballast.decide.argocd import assign
from ballast.model.placement import Algorithm, Registration

FLEETS = json.loads((Path(__file__).parents[1] / "data/argocd-placements.json").read_text())


@pytest.mark.parametrize("algorithm", Algorithm)
@pytest.mark.parametrize("fleet", FLEETS, ids=lambda fleet: fleet["name"])
def test_every_cluster_lands_where_argo_cd_puts_it(fleet, algorithm):
    clusters = [Registration(c["server"], c["uid"], c["apps"]) for c in fleet["clusters"]]
    placed = assign(algorithm, clusters[::-1], fleet["shards"])
    assert [placed[c.server] for c in clusters] == fleet["placements"][algorithm]


@pytest.mark.parametrize(("shards", "owner"), [(1, 0), (2, 1), (3, 1), (4, 3), (23, 3), (24, 23)])
def test_consistent_hashing_does_not_keep_the_local_cluster_on_shard_0(shards, owner):
    local = Registration("https://kubernetes.default.svc", "", 5)
    assert assign(Algorithm.CONSISTENT_HASHING, [local], shards) == {local.server: owner}
