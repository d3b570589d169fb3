"""Files as people save them read the same as clean ones, or say what is wrong and where."""

import json
import subprocess
from pathlib import Path

import msgspec
import pytest
import yaml

from ballast.demo.processes import BALLAST, environment
from ballast.files import documents
from ballast.files.contents import read
from ballast.files.fleet import anonymized
from ballast.model.fleet import MAX_CLUSTERS, Strategy
from ballast.model.messages import BadInput
from ballast.whatif.plan import make_plan

DATA = Path(__file__).parents[1] / "data"
HEAD = "apiVersion: ballast.dev/v1alpha1\nkind: Fleet\nshards: 2\n"
CLEAN = (
    HEAD
    + """clusters:
  - name: zürich
    server: https://a.example
    apps: 10
  - name: b
    server: https://b.example
    apps: 10
    shard: 1
"""
)
AS_JSON = json.dumps(yaml.safe_load(CLEAN), indent="\t")
ANCHORED = f"""{HEAD}x-size: &size {{apps: 10, shard: 1}}
metadata: {{name: mine}}
clusters:
  - {{<<: *size, name: zürich, server: "https://a.example", shard: null}}
  - {{<<: [*size], name: b, server: "https://b.example"}}
"""
SAME = {
    "bom": CLEAN.encode("utf-8-sig"),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "comments": f"# ours\n{CLEAN.replace('shards: 2', 'shards: 2  # for now')}".encode(),
    "empty documents": f"---\n---\n{CLEAN}---\n# nothing\n".encode(),
    "another document": f"{CLEAN}---\nkind: Namespace\n".encode(),
    "anchors": ANCHORED.encode(),
    "quoted numbers": CLEAN.replace("10", '" 10"').replace("shards: 2", "shards: '2'").encode(),
    "leading zero": CLEAN.replace("10", "010").encode(),
    "decimal point": CLEAN.replace("10", "10.0").encode(),
    "trailing slash": CLEAN.replace(".example", ".example/").encode(),
    "empty optional": f"{CLEAN}    pin:\n    group: ''\n".encode(),
    "json": AS_JSON.encode("utf-8-sig"),
    "json with a trailing comma": AS_JSON.replace('"shard": 1', '"shard": 1,').encode(),
    "json in a List": f'{{"kind": "List", "items": [{AS_JSON}]}}'.encode(),
}


@pytest.mark.parametrize("form", SAME)
def test_the_same_fleet_however_it_is_saved(form):
    fleet = read(SAME[form])
    assert fleet == read(CLEAN.encode())
    assert [(c.name, c.apps, c.shard) for c in fleet.clusters] == [
        ("zürich", 10, None),
        ("b", 10, 1),
    ]


@pytest.mark.parametrize("name", ["no", "true", "007", "123", "1.10", "2026-01-01", "1e3"])
def test_a_name_that_looks_like_something_else_stays_as_typed(name):
    assert read(CLEAN.replace("zürich", name).encode()).clusters[0].name == name


def edited(old, new):
    return CLEAN.replace(old, new, 1)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20)
)
STACKED = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 200))
REFUSED = [
    (edited("10", "-3"), "line 7: clusters[0].apps (cluster 'zürich'): must not be negative"),
    (edited("10", "1,200"), "must be a whole number, such as 1200, not '1,200'"),
    (edited("10", "1.000"), "not '1.000'"),
    (edited("10", "2.5"), "must be a whole number, such as 1200, but is '2.5'"),
    (edited("10", "true"), "must be a whole number"),
    (edited("10", "9" * 5000), "must be a whole number"),
    (AS_JSON.replace("10", "9" * 5000), "must be a whole number"),
    (AS_JSON.replace("10", "NaN"), "clusters[0].apps (cluster 'zürich'): must be a whole"),
    (AS_JSON.replace("\\u00fc", "\\ud800"), "surrogate"),
    (AS_JSON.replace('"shard": 1', '"sharedBy": "\\ud800"'), "half of a Unicode surrogate pair"),
    (edited("apps", "aps"), "line 7: clusters[0].aps (cluster 'zürich'): unknown key. Did you"),
    (edited("shards", "shard"), "line 3: shard: unknown key. Did you mean shards?"),
    (edited("    apps: 10\n", ""), "line 5: clusters[0] (cluster 'zürich'): apps is missing"),
    (edited("b.example", "a.example/"), "line 9: clusters[1].server (cluster 'b'): a duplicate"),
    (CLEAN + "    apps: 11\n", "line 12: the key 'apps' appears twice"),
    (AS_JSON.replace('"shard": 1', '"apps": 1'), "the key 'apps' appears twice in 'b'"),
    (CLEAN + "    pin: 2\n", "line 12: clusters[1].pin (cluster 'b'): there is no shard 2"),
    (CLEAN + "    pin: 1\n    allowedShards: [0]\n", "not one of its allowedShards"),
    (CLEAN + "    busy: perhaps\n", "must be true or false"),
    (CLEAN + "shardSettings: [{shard: 1}, {shard: 1}]\n", "a duplicate of shardSettings[0]"),
    (CLEAN + "argocdAlgorithm: random\n", "must be one of legacy, round-robin"),
    (edited("shards: 2", "shards: 0"), "line 3: shards: must be at least 1"),
    (edited("shards: 2", "shards: 1001"), "line 3: shards: must be at most 1,000, but is 1001"),
    (edited("10", "[1]"), "must be a whole number, such as 1200, but is a list of 1"),
    (edited("name: b", "name: {a: b}"), "line 8: clusters[1].name: must be text, but is a mapping"),
    (CLEAN + "  - b\n", "clusters[2]: must be a mapping of keys to values, but is 'b'"),
    (CLEAN + "    allowedShards: 1\n", "allowedShards (cluster 'b'): must be a list, but is 1"),
    (CLEAN + "    allowedShards: [0, ~]\n", "allowedShards[1] (cluster 'b'): must be a whole"),
    (CLEAN + "    resources: -0.5\n", "resources (cluster 'b'): must not be negative"),
    (CLEAN + "    resources: 1e16\n", "must be at most 1,000,000,000,000,000, but is '1e16'"),
    (CLEAN + "    namespaces: {web: 1.200}\n", "namespaces.web (cluster 'b'): must be a whole"),
    (CLEAN + "    namespaces: {web: -1}\n", "(cluster 'b'): one of its values must not be neg"),
    (CLEAN + "memory: {limitMB: 1}\n", "memory.limitMB: unknown key. Did you mean limitMiB?"),
    ("kind: Fleet\nshards: 2\nclusters: []", "apiVersion is missing"),
    (edited("v1alpha1", "v2"), "this release reads only ballast.dev/v1alpha1"),
    (edited("Fleet", "fleet"), "must be Fleet, not 'fleet'"),
    (f"{CLEAN}---\n{CLEAN}", "holds 2 Fleets"),
    (f"{CLEAN}---\nkind: Secret\n", "both a Fleet and a Secret"),
    ("kind: Plan\nshards: []\nclusters: []", "holds only kind 'Plan'"),
    ("kind: Secret\n---\nkind: application", "of kind 'application'. Write Application"),
    ("NAME  TYPE\nprod  Opaque", "holds plain text"),
    ("", "is empty"),
    (edited("  - name: b", "\t- name: b"), "line 8, column 1: not valid YAML: a tab"),
    (edited("kind: ", "kind:\xa0"), "line 2: a no-break space"),
    (f"```yaml\n{CLEAN}```", "line 1: a Markdown fence"),
    (f"// ours\n{AS_JSON}", "line 1: JSON has no comments"),
    (AS_JSON[:-20], "column"),
    (edited("10", "{{ .Values.apps }}"), "unrendered template"),
    (CLEAN.encode("latin-1"), "line 5: not valid UTF-8"),
    (CLEAN + "\x00", "control characters"),
    ("a: &a [*a]", "an alias with no anchor"),
    (LAUGHS, "aliases expand past the limit"),
    (f"a: &a {'x' * 10**6}\nb: [{'*a, ' * 3000}]", "line 2: aliases expand past the limit of 32,"),
    (f"a: &a {{{'x' * 999}: b}}\nb: &b [{'*a, ' * 999}]\nc: [{'*b, ' * 99}]", "000 characters"),
    ("[" + "{}," * 2_000_000 + "{}]", "more than 4,000,000 values"),
    ("- a\n" * 4_000_001, "4,000,000 values, which is the limit"),
    (STACKED, "more than 100 levels"),
    ("a: " + "[" * 500 + "]" * 500, "more than 100 levels"),
    ("[" * 100_000, "more than 100 levels"),
    ("[" * 200 + "]" * 200, "more than 100 levels"),
    (json.dumps(json.loads(AS_JSON) | {"clusters": [0] * (MAX_CLUSTERS + 1)}), "at most 100,000"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_bad_input_is_refused_with_its_place_and_cause(text, message):
    with pytest.raises(BadInput) as refusal:
        read(text if isinstance(text, bytes) else text.encode())
    assert message in str(refusal.value)


def test_a_file_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(documents, "MAX_BYTES", len(CLEAN) - 1)
    with pytest.raises(BadInput, match="larger than"):
        read(CLEAN.encode())


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ("documents.MAX_VALUES", "- - - - - a"),
        ("documents.MAX_VALUES", '{} "a" "b" "c" "d"'),
        ("contents.MAX_OBJECTS", "kind: SecretList\nitems: [{}, {}, {}, {}, {}]"),
    ],
)
def test_what_the_punctuation_does_not_show_is_counted_as_it_is_read(monkeypatch, limit, text):
    monkeypatch.setattr(f"ballast.files.{limit}", 4)
    with pytest.raises(BadInput, match="holds more than"):
        read(text.encode())


def test_250_mib_of_json_is_refused_within_2_gib(tmp_path):
    path = tmp_path / "kubectl.json"
    with path.open("wb") as file:
        file.write('{"kind": "List", "items": ["🚀'.encode())
        file.truncate(250 * 2**20)
    capped = ["sh", "-c", 'ulimit -v 2097152; exec "$@"', "sh", *BALLAST, "plan", path]
    done = subprocess.run(capped, env=environment(), capture_output=True, text=True)
    assert done.returncode == 2 and "larger than 128 MiB" in done.stderr


@pytest.mark.parametrize(
    "line", ['"hunter2', "*hunter2", "!hunter2 x", "hunter2: a: b", "{token: hunter2}", "@hunter2"]
)
def test_no_message_quotes_a_credential(line):
    with pytest.raises(BadInput) as refusal:
        read(f"kind: Secret\nstringData:\n  config: {line}\n".encode())
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("entry", ["pin: %s", "busy: %s", "unplaced: %s", "sharedBy: %s", "%s: 1"])
def test_no_message_quotes_the_password_in_a_misplaced_url(entry):
    with pytest.raises(BadInput, match=r"line 12: .*https://redacted") as refusal:
        read(f"{CLEAN}    {entry % 'https://me:hunter2@b.example'}\n".encode())
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("key", ["name", "server", "argocdName"])
def test_a_password_is_dropped_from_every_key_that_may_hold_a_url(key):
    document = yaml.safe_load(CLEAN)
    document["clusters"][0][key] = "https://me:hunter2@a.example"
    fleet = read(json.dumps(document).encode())
    assert "https://redacted" in repr(fleet) and "hunter2" not in repr(fleet)


def test_kubectl_output_reads_the_same_as_a_list_as_documents_and_as_json():
    text = (DATA / "kubectl.yaml").read_text()
    items = yaml.safe_load(text)["items"]
    objects = read(text.encode())
    assert objects[2]["data"]["shard"] == "MQ=="
    assert read(yaml.safe_dump_all(items).encode()) == objects
    assert read("\n".join(map(json.dumps, items)).encode()) == objects
    retyped = text.replace('shard: "1"', "shard: 1").replace("replicas: 2", 'replicas: "2"')
    assert read(retyped.encode()) == objects


def test_a_snapshot_still_says_that_a_secret_has_no_name():
    fleet = read((DATA / "fleet.yaml").read_bytes() + b"    argocdName: ''\n")
    for each in (fleet, anonymized(fleet)):
        assert read(msgspec.yaml.encode(each)).clusters[-1].argocd_name == ""


def test_an_anonymized_fleet_keeps_no_name_and_plans_alike():
    fleet = read(
        (DATA / "fleet.yaml").read_bytes() + b"    group: alpine\n    argocdName: alpine\n"
    )
    text = msgspec.yaml.encode(anonymized(fleet))
    for word in ("prod", "example.com", "payments", "alpine", "rich"):
        assert word not in text.decode()
    for strategy in Strategy:
        assert make_plan(read(text), strategy).shards == make_plan(fleet, strategy).shards
