"""What a release stored must open whole in every later one."""

import base64
import gzip
import json
from pathlib import Path

import msgspec
import pytest

from ballast.discovery.offline import snapshot_of
from ballast.files.contents import read
from ballast.model.fleet import Plan
from ballast.model.placement import Reason
from ballast.model.settings import Override
from ballast.model.state import ClusterRecord, State, Target
from ballast.model.stored import HISTORY, OVERRIDES, REPORT, STATE
from ballast.views.configmaps import published

DATA = Path(__file__).parents[1] / "data"
VERSION_1 = DATA / "stored-v1"


def samples(name):
    """Run the test on each line of a file that release 4fa6961 wrote, inflated if it was zipped."""
    return pytest.mark.parametrize("sample", lines_of(name), ids=lambda _: "")


def lines_of(name):
    text = (DATA / "stored-4fa6961" / f"{name}.jsonl").read_text()
    return [json.loads(line) for line in text.splitlines()]


def opened(stored, sample):
    text = msgspec.json.encode(sample[stored.key])
    text = base64.b64encode(gzip.compress(text)) if stored.zipped else text
    return stored.decode({"version": sample["version"], stored.key: text.decode()})


def plain(value):
    return json.loads(msgspec.json.encode(value))


def with_true_reasons(value):
    """Release 4fa6961 stored some reasons under "laterReason", with a stand-in under "reason"."""
    if isinstance(value, list):
        return [with_true_reasons(each) for each in value]
    if not isinstance(value, dict):
        return value
    true = {key: with_true_reasons(each) for key, each in value.items() if key != "laterReason"}
    return true | {"reason": value["laterReason"]} if "laterReason" in value else true


def without_blame(stored):
    """Release 4fa6961 charged a kill to a pod's largest cluster. That guess ends on upgrade."""
    clusters = stored.get("clusters") if isinstance(stored, dict) else None
    for record in clusters.values() if isinstance(clusters, dict) else ():
        for key in ("least", "leastUntil"):
            record.get("footprint", {}).pop(key, None)
    return stored


def contained(old, new):
    """Later releases may add keys, but lose none."""
    if isinstance(old, dict):
        return all(key in new and contained(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(contained, old, new))
    # Both of these values now read as the one rule that took their place.
    return old == new or (old in ("LoadFirst", "MemoryFirst") and new == "Both")


@pytest.mark.parametrize(
    ("stored", "key"),
    [(STATE, "state.json.gz"), (REPORT, "report.json.gz"), (OVERRIDES, "overrides.json")],
)
def test_version_1_opens_whole(stored, key):
    text = (VERSION_1 / key.removesuffix(".gz")).read_text()
    zipped = base64.b64encode(gzip.compress(text.encode())).decode()
    value = stored.decode({"version": "1", key: zipped if key.endswith(".gz") else text})
    assert contained(json.loads(text), json.loads(msgspec.json.encode(value)))


@pytest.mark.parametrize("stored", [STATE, REPORT, OVERRIDES], ids=lambda each: each.configmap)
def test_the_configmaps_of_4fa6961_open_whole_and_are_stored_again_whole(stored):
    for sample in lines_of(stored.configmap):
        value = opened(stored, sample)
        assert contained(without_blame(with_true_reasons(sample[stored.key])), plain(value))
        again = stored.encode(value)
        assert stored.decode(again["data"] | again.get("binaryData", {})) == value


def test_a_report_of_4fa6961_gives_shard_configmaps_with_all_that_it_gave_then():
    def for_programs(data):
        keys = data.keys() - {"summary"}
        return {key: json.loads(data[key]) if key.endswith(".json") else data[key] for key in keys}

    for report, then in zip(lines_of("ballast-report"), lines_of("ballast-shard"), strict=True):
        now = {name: rest for name, *rest in published(opened(REPORT, report))}
        for name, configmap in then.items():
            labels, content = now[name]
            assert labels == configmap["labels"] and content["data"]["summary"]
            assert contained(for_programs(configmap["data"]), for_programs(content["data"]))


@samples("shardpolicy")
def test_a_shardpolicy_of_4fa6961_opens_whole(sample):
    policy = snapshot_of([sample], "argocd").policy
    assert contained(sample["spec"], plain(policy.spec))
    assert contained(sample["status"], plain(policy.status))


@samples("fleet")
def test_a_fleet_of_4fa6961_opens_whole(sample):
    assert contained(sample, plain(read(json.dumps(sample).encode())))


@samples("plan")
def test_a_plan_still_has_every_key_that_it_had_in_4fa6961(sample):
    assert contained(sample, plain(msgspec.convert(sample, Plan)))


@pytest.mark.parametrize(
    ("data", "remedy"),
    [({"version": "2"}, "or a later one"), ({"version": "1", "state.json.gz": "AAAA"}, "backup")],
)
def test_a_state_that_cannot_be_read_stops_every_write(data, remedy):
    configmap = {"kind": "ConfigMap", "metadata": {"name": "ballast-state"}, "data": data}
    halt = snapshot_of([configmap], "argocd").halt
    assert halt.reason == "UnreadableState" and remedy in halt.message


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


@pytest.mark.parametrize("stored", [STATE, HISTORY], ids=lambda each: each.configmap)
def test_a_plan_and_a_history_of_0_2_0_open_whole(stored):
    sample = json.loads((DATA / "stored-0.2.0" / f"{stored.configmap}.json").read_text())
    assert contained(sample[stored.key], plain(opened(stored, sample)))
