"""What a pod is shown, and how answers are cut into objects."""

import json
import random
import socket
import sys
from base64 import b64decode
from functools import partial

import msgspec
import pytest

from ballast.model.messages import BadInput
from ballast.model.names import SKIP_RECONCILE
from ballast.model.sharing import MASKED, OWNER, parse_sharings
from ballast.sidecar import framing
from ballast.sidecar.masks import Masks, Plural, carries_mask, subject_of
from ballast.sidecar.proxy import keepalive_socket
from tests.support.objects import app, secret

SERVER = "https://big.invalid"
SHARINGS = parse_sharings([f"big={SERVER}@1,0,2"])


def shown(shard, document):
    plural = Plural.SECRETS if document["kind"] == "Secret" else Plural.APPLICATIONS
    return json.loads(Masks(SHARINGS, shard).shown(plural, json.dumps(document).encode()))


def running_on(document):
    marks = [shown(shard, document)["metadata"]["annotations"] or {} for shard in range(4)]
    return [shard for shard, each in enumerate(marks) if SKIP_RECONCILE not in each]


@pytest.mark.parametrize("to", [{"server": SERVER}, {"server": f"{SERVER}/"}, {"name": "big"}])
@pytest.mark.parametrize(
    ("value", "owner"), [(None, 1), ("0", 0), ("2", 2), ("3", 1), ("", 1), ("02", 1), ("two", 1)]
)
def test_an_application_runs_on_the_member_that_it_names_or_else_at_home(to, value, owner):
    assert running_on(app("a", annotations=None if value is None else {OWNER: value}, **to)) == [
        owner
    ]


def test_a_mask_changes_nothing_else_and_other_clusters_are_not_masked():
    mine = app("a", annotations={"note": 'é "}'}, server=SERVER)
    masked = shown(0, mine)
    assert masked["metadata"]["annotations"].pop(MASKED)
    assert masked["metadata"]["annotations"].pop(SKIP_RECONCILE) == "true"
    assert masked == mine
    assert running_on(app("b", annotations={OWNER: "2"}, name="small")) == [0, 1, 2, 3]


def test_a_users_own_skip_stops_every_pod():
    assert running_on(app("a", annotations={SKIP_RECONCILE: "true"}, server=SERVER)) == []


@pytest.mark.parametrize(
    ("change", "seen"), [({}, "0121"), ({"name": "renamed"}, "1111"), ({"server": "x"}, "1111")]
)
def test_a_member_sees_the_cluster_as_its_own_only_if_server_and_name_match(change, seen):
    document = secret("big", shard=1, **change)
    assert (
        "".join(b64decode(shown(n, document)["data"]["shard"]).decode() for n in range(4)) == seen
    )


@pytest.mark.parametrize(
    ("body", "carried"),
    [
        ({"metadata": {"annotations": {MASKED: "true"}}}, True),
        ([{"op": "add", "path": "/metadata/annotations/ballast.dev~1masked", "value": "x"}], True),
        ({"metadata": {"annotations": {MASKED: None}}}, False),
        ({"status": {"message": json.dumps({MASKED: "true"})}}, False),
    ],
)
def test_a_write_carries_a_mask_only_if_it_would_store_one(body, carried):
    assert carries_mask(json.dumps(body).encode()) == carried


@pytest.mark.parametrize(
    ("path", "subject"),
    [
        ("/apis/argoproj.io/v1alpha1/applications", ("applications", "", False)),
        ("/apis/argoproj.io/v1alpha1/namespaces/a/applications/b", ("applications", "b", False)),
        ("/api/v1/watch/namespaces/a/secrets", ("secrets", "", True)),
        ("/api/v1/namespaces/secrets", None),
        ("/apis/argoproj.io/v1alpha1/namespaces/a/applicationsets", None),
        ("/apis/other.io/v1/namespaces/a/applications", None),
    ],
)
def test_only_applications_and_secrets_are_read(path, subject):
    assert subject_of(path) == subject


def through(framer, text, rng):
    at, pieces = 0, []
    while at < len(text):
        size = rng.choice([1, 7, 100, 5000])
        pieces.append(framer.feed(text[at : at + size]))
        at += size
    return b"".join([*pieces, framer.finish()])


@pytest.mark.parametrize("seed", range(30))
def test_a_list_comes_out_the_same_however_it_is_cut_and_whatever_its_items_hold(seed):
    rng = random.Random(seed)
    awkward = ['},{"apiVersion":', "\\", '\\"', "]", '"items":[', "{{", [{"apiVersion": "v1"}] * 2]
    items = [
        app(f"a{n}", annotations={OWNER: str(n % 3)}, server=SERVER)
        | {"extra": rng.sample(awkward, 3)}
        for n in range(rng.choice([0, 1, 2, 20]))
    ]
    listed = {"apiVersion": "v1", "items": items, "kind": "List", "metadata": {"continue": ""}}
    text = json.dumps(listed, indent=rng.choice([None, 2])).encode()
    framer = framing.Items(partial(Masks(SHARINGS, 0).shown, Plural.APPLICATIONS))
    expected = listed | {"items": [shown(0, each) for each in items]}
    assert json.loads(through(framer, text, rng)) == expected


@pytest.mark.parametrize("line", [b"{not json}\n", b'{"type":"ADDED","object":[]}\n', b'{"type":'])
def test_a_watch_ends_at_a_line_that_cannot_be_read(line):
    framer = framing.Lines(partial(Masks(SHARINGS, 0).shown_event, Plural.APPLICATIONS))
    with pytest.raises(msgspec.DecodeError):
        through(framer, line, random.Random(0))


def test_an_item_that_starts_with_another_key_is_never_passed_unread():
    first, second = app("a", server=SERVER), app("b", server=SERVER)
    text = json.dumps({"items": [first, dict(reversed(second.items()))]}).encode()
    framer = framing.Items(partial(Masks(SHARINGS, 0).shown, Plural.APPLICATIONS))
    with pytest.raises(msgspec.DecodeError):
        through(framer, text, random.Random(0))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["https://user:hunter2@big.invalid@0,1"], "is not NAME=SERVER"),
        ([f"big={SERVER}@0"], "two or more"),
        ([f"big={SERVER}@0,0"], "a shard twice"),
        ([f"big={SERVER}@0,1", f"other={SERVER}/@1,2"], "twice"),
    ],
)
def test_a_mistyped_flag_is_refused_without_quoting_its_url(flags, words):
    with pytest.raises(BadInput, match=words) as raised:
        parse_sharings(flags)
    assert "hunter2" not in str(raised.value)


@pytest.mark.skipif(sys.platform != "linux", reason="the sidecar runs on Linux")
def test_a_vanished_api_server_is_noticed_within_45_seconds():
    with keepalive_socket((socket.AF_INET, socket.SOCK_STREAM, 0, "", ("", 0))) as opened:
        options = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
        idle, interval, count = (opened.getsockopt(socket.IPPROTO_TCP, each) for each in options)
        assert opened.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert idle + interval * count == 45
