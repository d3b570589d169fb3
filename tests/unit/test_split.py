"""Dividing one cluster among aliases."""

from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from ballast.files.contents import read
from ballast.model.fleet import Strategy
from ballast.model.messages import BadInput
from ballast.whatif.plan import make_plan
from ballast.whatif.split import divide_cluster, share_cluster
from tests.support.resizing import AutoWorld
from tests.support.world import even

PATH = Path(__file__).parents[1] / "data/fleet.yaml"
FLEET = read(PATH.read_bytes())


def divided(fleet, cluster, into):
    return divide_cluster(fleet, make_plan(fleet, Strategy.BALLAST), cluster, into)


def with_giant(**changes):
    return replace(FLEET, clusters=(replace(FLEET.clusters[0], **changes), *FLEET.clusters[1:]))


def test_it_prints_groups_balance_secrets_and_caveats(ballast):
    out = ballast("split", "prod-eu", PATH, "--into", 2, "--shards", 4).out
    assert "The busiest shard would carry 630. Without the split it is 1,200." in out
    assert "Copy `config`" in out
    secrets = yaml.safe_load_all(out[out.index("---") : out.index("Nothing was changed")])
    assert [secret["stringData"] for secret in secrets] == [
        {
            "name": f"prod-eu-part-{number}",
            "server": f"https://prod-eu.example.com?part={number}",
            "namespaces": namespaces,
        }
        for number, namespaces in [(1, "search,web"), (2, "batch,payments")]
    ]


@pytest.mark.parametrize("into", [2, 3, 4])
def test_every_namespace_is_in_one_alias_and_no_alias_is_empty(into):
    split = divided(FLEET, "https://prod-eu.example.com/", into)
    groups = [alias.namespaces for alias in split.aliases]
    assert len(groups) == into
    assert all(groups)
    assert sorted(sum(groups, ())) == ["batch", "payments", "search", "web"]
    assert sum(row.after.apps for row in split.shards) == 2045


def test_applications_without_a_real_namespace_stay_with_the_original():
    fleet = with_giant(namespaces={"a": 900, "b": 100, "": 150, "x,y": 50})
    split = divided(fleet, "prod-eu", 2)
    assert [alias.namespaces for alias in split.aliases] == [("a",), ("b",)]
    assert split.remaining_apps == 200
    assert "keeps 200 Applications" in split.caveats[0]
    assert "Namespace a alone has 900" in split.caveats[1]


def test_a_secret_name_is_valid_whatever_the_cluster_is_called():
    split = divided(with_giant(name="arn:aws:eks/Prod_"), "arn:aws:eks/Prod_", 2)
    assert split.secrets[0]["metadata"]["name"] == "cluster-arn-aws-eks-prod-part-1"


@pytest.mark.parametrize(
    ("fleet", "cluster", "into", "message"),
    [
        (FLEET, "prod-eu", 5, "Use --into 4 or fewer"),
        (FLEET, "dev", 2, "has 0 destination namespaces"),
        (FLEET, "stagign", 2, "Did you mean 'staging'"),
        (with_giant(name="dev"), "dev", 2, "2 clusters are named 'dev'"),
        (with_giant(apps=5), "prod-eu", 2, "add up to 1,200"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(fleet, cluster, into, message):
    with pytest.raises(BadInput, match=message):
        divided(fleet, cluster, into)


def test_a_shard_that_is_being_drained_is_no_member():
    world = even(4, shardSettings=[{"shard": 3, "drain": True}], moves={"maxPerInterval": 0})
    fleet, plan = world.fleet_and_plan()
    assert sorted(share_cluster(fleet, plan, "c3", None, "image").members) == [0, 1, 2]
    with pytest.raises(BadInput, match="neither drained nor down"):
        share_cluster(fleet, plan, "c0", [0, 3], "image")


def test_a_shard_that_a_scale_down_is_emptying_is_no_member():
    world = AutoWorld(4, apps=4)
    world.play()
    world.set_policy(scaling={"shards": 2})
    world.run(60, reconciling=False)
    assert world.workload.replicas == 4 and world.resizing.reason == "Preparing"
    fleet, plan = world.fleet_and_plan()
    assert sorted(share_cluster(fleet, plan, "c0", None, "image").members) == [0, 1]
