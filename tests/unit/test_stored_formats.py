"""What a release stored must open whole in every later one."""

import base64
import gzip
import json
from pathlib import Path

import msgspec
import pytest

from ballast.discovery.offline import snapshot_of
from ballast.model.objects import Ref
from ballast.model.placement import Reason
from ballast.model.problems import Cause, Problem
from ballast.model.report import ClusterReport, Report, Signals, Wait, Waiting
from ballast.model.settings import Override
from ballast.model.state import ClusterRecord, State, Target
from ballast.storage.formats import OVERRIDES, REPORT, STATE

VERSION_1 = Path(__file__).parents[1] / "data" / "stored-v1"


def contained(old, new):
    """Later releases may add keys, but lose none."""
    if isinstance(old, dict):
        return all(key in new and contained(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(contained, old, new))
    return old == new


@pytest.mark.parametrize(
    ("stored", "key"),
    [(STATE, "state.json.gz"), (REPORT, "report.json.gz"), (OVERRIDES, "overrides.json")],
)
def test_version_1_opens_whole(stored, key):
    text = (VERSION_1 / key.removesuffix(".gz")).read_text()
    zipped = base64.b64encode(gzip.compress(text.encode())).decode()
    value = stored.decode({"version": "1", key: zipped if key.endswith(".gz") else text})
    assert contained(json.loads(text), json.loads(msgspec.json.encode(value)))


@pytest.mark.parametrize(
    ("data", "remedy"),
    [({"version": "2"}, "or a later one"), ({"version": "1", "state.json.gz": "AAAA"}, "backup")],
)
def test_a_state_that_cannot_be_read_stops_every_write(data, remedy):
    configmap = {"kind": "ConfigMap", "metadata": {"name": "ballast-state"}, "data": data}
    halt = snapshot_of([configmap], "argocd").halt
    assert halt.reason == "UnreadableState" and remedy in halt.message


FIRST_REASONS = (
    "NewCluster ShardGone InvalidShard ShardCritical Drain Pin NotAllowed Spread Overload "
    "Fill OptOut"
)
FIRST_WAITS = (
    "Observe Suspended Refused Frozen Rollout Settling NoData TargetUnready Cooldown Syncing "
    "Budget RateLimit"
)


def test_the_first_release_knows_every_reason_that_is_stored_and_none_is_lost():
    rows = tuple(
        ClusterReport("a", "a", (), Signals(), 1, 0, 1, reason=reason, waiting=Waiting(wait, ""))
        for reason in Reason
        for wait in Wait
    )
    problem = Problem(Cause.NO_OWNER, Ref("Secret", "a"), '"reason":"Room"')
    report = Report("argocd", (), clusters=rows, problems=(problem,))
    stored = REPORT.encode(report)
    assert REPORT.decode(stored["data"] | stored["binaryData"]) == report
    plain = json.loads(gzip.decompress(base64.b64decode(stored["binaryData"][REPORT.key])))
    assert {each["reason"] for each in plain["clusters"]} == set(FIRST_REASONS.split())
    assert {each["waiting"]["reason"] for each in plain["clusters"]} == set(FIRST_WAITS.split())
    assert plain["problems"][0]["reason"] == "NoOwner"


def test_what_was_stored_under_a_url_with_a_token_still_finds_its_cluster():
    url, record = "https://a.invalid?token=hunter2", ClusterRecord(1, target=Target(0, Reason.FILL))
    documents = [
        {"kind": "ConfigMap", "metadata": {"name": stored.configmap}, **stored.encode(value)}
        for stored, value in (
            (STATE, State({url: record})),
            (OVERRIDES, (Override(url, "pin", "1", 9),)),
        )
    ]
    secret = {
        "kind": "Secret",
        "metadata": {"name": "a", "labels": {"argocd.argoproj.io/secret-type": "cluster"}},
        "data": {"server": base64.b64encode(url.encode()).decode()},
    }
    snapshot = snapshot_of([*documents, secret], "argocd")
    (cluster,) = snapshot.clusters
    assert snapshot.state.clusters == {cluster.server: record}
    assert snapshot.overrides[0].server == cluster.server and "hunter2" not in repr(snapshot)
