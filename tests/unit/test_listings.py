"""`ballast plan` on what the argocd CLI prints."""

import json
from pathlib import Path

import pytest
import yaml

from ballast.files.contents import read
from ballast.model.messages import BadInput
from ballast.model.names import LOCAL_SERVER
from tests.generated.chart import ROOT

LIST = (ROOT / "tests/data/cases/argocd-cluster-list.json").read_text()
STATS = (ROOT / "tests/data/cases/argocd-cluster-stats.txt").read_text()
HEADER = STATS.splitlines()[0]


def fleet(text, shards=None):
    return read(text if isinstance(text, bytes) else text.encode()).fleet(shards)


@pytest.mark.parametrize("text", [LIST, STATS], ids=["list", "stats"])
def test_both_give_the_same_plan_and_say_what_is_assumed(ballast, text):
    result = ballast("plan", "-", "-o", "json", stdin=text)
    moves = [(each["server"], each["from"], each["to"]) for each in result.json()["moves"]]
    assert moves == [("https://b.example.com", 0, 1)] and "makes it 2 shards" in result.err
    assert ("--sharding-method" in result.err) == (text is STATS)


@pytest.mark.parametrize(
    "saved",
    [
        STATS.replace("\n", "\r\n"),
        STATS.encode("utf-16"),
        STATS.encode("utf-8-sig"),
        STATS.replace("  ", "\t"),
        STATS.replace(" ", "\xa0"),
        STATS.replace("Successful", ""),
        f"```console\n$ argocd admin cluster stats\nWARN[0000] no password\n{STATS}```\n",
        "".join(f"    {line}  \n\n" for line in STATS.splitlines()),
    ],
)
def test_a_table_as_people_paste_it_gives_the_same_fleet(saved):
    assert fleet(saved) == fleet(STATS)


def test_the_list_may_be_yaml_or_the_apis_own_answer():
    entries = json.loads(LIST)
    assert fleet(yaml.safe_dump(entries)) == fleet(json.dumps({"items": entries})) == fleet(LIST)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (STATS + "https://d.example.com 1 Successful 4 2\n", "line 5: this is no row"),
        (STATS.replace("1200", "1,200"), "line 2: this is no row"),
        (HEADER, "no rows"),
        (HEADER + "\n  0  0  0  0\n", "every row of the table is blank"),
        ("SERVER  NAME  VERSION  STATUS  MESSAGE\n", "-o json"),
        ('[{"server": "a", "shard": 5000}]', "cluster 1: Expected `int` <= 999"),
        ('[{"server": "a"}, {"name": "b"}]', "cluster 2: .*server"),
        ('[{"server": "a"}]', "Give --shards"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(text, cause):
    with pytest.raises(BadInput, match=cause):
        fleet(text)


def test_a_cluster_without_a_shard_runs_nobody_knows_where():
    info = {"info": {"applicationsCount": 3}}
    entries = [{"server": "https://a", **info}, {"server": LOCAL_SERVER, **info}]
    remote, local = fleet(json.dumps(entries), 3).clusters
    assert (remote.shard, remote.unplaced, remote.immovable) == (None, "OwnerUnknown", False)
    assert local.immovable


def test_no_credential_of_a_listing_is_shown(ballast):
    entry = {"server": "https://me:hunter2@a", "shard": 0, "config": {"password": "hunter2"}}
    result = ballast("snapshot", "-", stdin=json.dumps([entry]))
    assert "redacted" in result.out and "hunter2" not in result.out + result.err


@pytest.mark.parametrize(
    ("case", "cause"),
    [("stats-masked-servers", "5 rows have the server"), ("stats-all-zero", "counts are missing")],
)
def test_a_table_that_cannot_be_the_fleet_gets_no_plan(ballast, case, cause):
    result = ballast("plan", Path(__file__).parents[1] / f"data/cases/{case}.txt", code=2)
    assert cause in result.err and not result.out
