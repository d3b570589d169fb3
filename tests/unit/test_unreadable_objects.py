"""Objects and stored documents that are too deep, too large or of the wrong form."""

import base64
import gzip
import json
import random
import tracemalloc

import pytest

from ballast.decide.settings import parse, values_of, with_value
from ballast.discovery import inventory as kinds
from ballast.discovery.inventory import MAX_NAMED_FLAWS, Inventory
from ballast.discovery.wire import MAX_DEPTH, shallow
from ballast.model.messages import BallastError
from ballast.model.settings import Settings
from ballast.model.state import ClusterRecord, State
from ballast.model.stored import MAX_INFLATED_BYTES, OVERRIDES, REPORT, STATE

DEEP = "[" * 100_000 + "]" * 100_000


def take(inventory, kind, text):
    identity, record, flaw = kind.read(text.encode())
    inventory.put(kind, kind.key(identity), record, flaw)


def zipped(stored, text):
    return {"version": "1", stored.key: base64.b64encode(gzip.compress(text, 1)).decode()}


def test_cutting_keeps_all_that_is_shallow_whatever_the_strings_hold():
    draw = random.Random(1)
    for _ in range(50):
        words = ["".join(draw.choices('[]{}"\\\t,a', k=8)) for _ in range(MAX_DEPTH + 20)]
        whole, cut = [], []
        for depth, word in reversed(list(enumerate(words, start=1))):
            whole, cut = [word, whole, word], [word, cut, word] if depth < MAX_DEPTH else []
        assert json.loads(shallow(json.dumps(whole).encode())) == cut


@pytest.mark.parametrize("kind", list(Inventory("argocd").stores), ids=lambda kind: kind.name)
def test_a_nested_object_of_any_kind_reads_as_it_would_without_that_part(kind):
    plain = '{"metadata": {"name": "x", "namespace": "argocd"}}'
    nested = f'{{"unread": {DEEP}, {plain[1:]}'
    identity, record, flaw = kind.read(nested.encode())
    assert (identity, record) == kind.decode(plain.encode()) == kind.decode(nested.encode())
    assert flaw.harmless


@pytest.mark.parametrize("kind", [kinds.SECRET, kinds.POLICY, kinds.STATEFULSET, kinds.DEPLOYMENT])
def test_an_unreadable_secret_workload_or_policy_stops_every_write(kind):
    inventory = Inventory("argocd")
    take(inventory, kind, '{"metadata": {"name": "x", "labels": "hunter2"}}')
    halt = inventory.snapshot().halt
    assert (halt.reason, str(halt.about)) == ("UnreadableObject", f"{kind.name} x")
    assert "hunter2" not in halt.message
    inventory.put(kind, "x", None)
    assert inventory.snapshot().halt is None


def test_an_unreadable_project_keeps_its_last_record_and_only_so_many_are_named():
    inventory = Inventory("argocd")
    project = '{"metadata": {"name": "p%d"}, "spec": {"sourceNamespaces": %s}}'
    take(inventory, kinds.PROJECT, project % (0, '["team"]'))
    for number in range(100):
        take(inventory, kinds.PROJECT, project % (number, "7"))
    snapshot = inventory.snapshot()
    assert inventory.projects == {"p0": ("team",)} and snapshot.halt is None
    assert sum(each.reason == "UnreadableObject" for each in snapshot.problems) == MAX_NAMED_FLAWS


@pytest.mark.parametrize("stored", [STATE, REPORT, OVERRIDES], ids=lambda each: each.key)
def test_a_nested_stored_document_is_called_damaged(stored):
    text = f'{{"unread": {DEEP}}}'
    entries = zipped(stored, text.encode()) if stored.zipped else {stored.key: f"[{text}]"}
    with pytest.raises(BallastError, match="damaged"):
        stored.decode(entries)


def test_a_state_that_inflates_to_300_mb_is_refused_before_it_has():
    member = gzip.compress(b" " * 300_000_000, 1)
    entries = {STATE.key: base64.b64encode(member).decode()}
    tracemalloc.start()
    with pytest.raises(BallastError, match="inflates to more than"):
        STATE.decode(entries)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * MAX_INFLATED_BYTES


def allowing(text):
    return with_value(Settings(), "allowed-shards", parse("allowed-shards", text, {}), "label")


def state_of(settings):
    return State({f"https://{n}": ClusterRecord(settings=settings) for n in range(200)})


def test_a_long_range_of_shards_is_shared_and_stored_in_a_few_bytes():
    settings = allowing("0,2-999")
    assert list(settings.allowed_shards) == [0, *range(2, 1000)]
    assert values_of(settings) == {"allowed-shards": "0,2-999"}
    assert settings.allowed is allowing("0, 2-999").allowed
    content = STATE.encode(state_of(settings))
    assert len(gzip.decompress(base64.b64decode(content["binaryData"][STATE.key]))) < 200 * 150
    assert STATE.decode(content["data"] | content["binaryData"]) == state_of(settings)


def test_only_a_state_with_ranges_leaves_version_1():
    assert STATE.encode(state_of(allowing("0-99")))["data"]["version"] == "1"
    assert STATE.encode(state_of(allowing("0-100")))["data"]["version"] == "1.1"


def test_a_long_list_of_version_1_opens_as_the_same_settings():
    spelt_out = {"allowedShards": list(range(1, 1000)), "sources": {"allowed-shards": "label"}}
    stored = {"clusters": {f"https://{n}": {"settings": spelt_out} for n in range(200)}}
    assert STATE.decode(zipped(STATE, json.dumps(stored).encode())) == state_of(allowing("1-999"))


@pytest.mark.parametrize("item", [b"1,", b"{},"])
def test_a_small_state_of_millions_of_values_is_refused_before_it_is_decoded(item):
    text = b'{"moves":[' + item * 3_000_000 + b"1]}"
    with pytest.raises(BallastError, match="more values than a fleet can"):
        STATE.decode({STATE.key: base64.b64encode(gzip.compress(text, 1)).decode()})


@pytest.mark.parametrize("depth", [150, 5000])
def test_a_file_that_is_nested_too_deeply_names_the_object(ballast, depth):
    items = [
        {"kind": "Secret", "metadata": {"name": "fine"}},
        {"kind": "Application", "status": "?", "metadata": {"name": "deep"}},
    ]
    text = json.dumps({"kind": "List", "items": items}).replace('"?"', "[" * depth + "]" * depth)
    assert "'deep' is nested more than" in ballast("plan", "-", stdin=text, code=2).err
