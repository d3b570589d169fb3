"""What a release stored must open whole in every later one."""

import base64
import gzip
import json
from pathlib import Path

import msgspec
import pytest

from ballast.discovery.offline import snapshot_of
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
