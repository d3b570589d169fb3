"""What is printed holds no credential, and nothing that a terminal would act on."""

import json

import msgspec
import pytest
import yaml

from ballast.cli.live import find_cluster
from ballast.discovery.credentials import cluster_name, server_url
from ballast.discovery.metrics import read_page
from ballast.model.messages import BadInput
from ballast.model.names import API_VERSION
from ballast.model.state import ClusterRecord, State
from ballast.views.text import table
from tests.support.objects import app, read, secret
from tests.support.world import World

LEAKY = [
    "https://admin:{}@a.invalid",
    "https://admin:{0}/{0}@a.invalid:6443/k8s",
    "https://me@corp.invalid:/{0}@{0}/x@a.invalid",
    "admin:{0}/x@a.invalid",
    "https://a.invalid/?token={}",
    "https://a.invalid/?subscription-key={0}&code={0}",
    "https://alice:2024/{}@a.invalid",
    "https://alice:{0};x={0}@a.invalid?code={0}",
    "https://a.invalid?part=1&access_token={0}@{0}&X-Amz-Signature={0}",
    "https://admin:{0}@a.invalid/k8s?apiKey={0}#id_token={0}",
]


@pytest.mark.parametrize("without", [server_url, cluster_name])
@pytest.mark.parametrize("form", LEAKY)
def test_a_credential_is_dropped_and_two_urls_stay_two(form, without):
    one, two = without(form.format("hunter2")), without(form.format("hunter3"))
    assert "hunter" not in one and "a.invalid" in one and one != two
    assert without(one) == one


def test_thousands_of_tokens_for_one_gateway_are_as_many_clusters():
    assert len({server_url(f"https://a.invalid?token={n}") for n in range(5000)}) == 5000


@pytest.mark.parametrize(
    "url",
    [
        "https://a.invalid?part=1",
        "https://a.invalid:6443/?cluster=a&shard-key=b&author=c&design=d&token=",
        "https://a.invalid/users/me@corp.invalid",
        "https://a.invalid:6443/clusters/root:team@eu",
        "https://a.invalid:6443?alias=/a@b",
        "https://[fd00::1]:6443/a@b",
        "https://a.invalid/token=a",
    ],
)
def test_a_url_without_credentials_keeps_its_identity(url):
    assert server_url(url) == url


def test_a_url_with_a_plain_password_keeps_the_identity_that_stored_states_have():
    assert server_url("https://admin:hunter2@a.invalid/") == "https://redacted-b4b9@a.invalid"


@pytest.mark.parametrize(
    "name",
    ["kubernetes-admin@kubernetes", "arn:aws:iam::1:user/me@eu", "default/api:6443/me@corp", "a/"],
)
def test_the_name_of_a_kubeconfig_context_stays(name):
    assert cluster_name(name) == name


def as_fleet(clusters):
    listed = [{"name": name, "server": server, "apps": 1} for name, server in clusters]
    return json.dumps({"apiVersion": API_VERSION, "kind": "Fleet", "shards": 2, "clusters": listed})


def as_secrets(clusters):
    labels = {"argocd.argoproj.io/secret-type": "cluster"}
    return "\n".join(
        json.dumps(
            {
                "kind": "Secret",
                "metadata": {"name": f"c{n}", "uid": f"u{n}", "labels": labels},
                "stringData": {"name": name, "server": server},
            }
        )
        for n, (name, server) in enumerate(clusters)
    )


@pytest.mark.parametrize("file", [as_fleet, as_secrets])
@pytest.mark.parametrize("output", ["table", "json", "yaml"])
def test_no_format_shows_a_credential_or_a_control_character(ballast, file, output):
    clusters = [(url, url) for url in (form.format("hunter2") for form in LEAKY)]
    odd = "zürich\u202e\x1b[2J\x7f\x85\u2028\\\"'\n\U000e0041x"
    text = file([*clusters, (odd, "https://b.invalid/\u202e")])
    for command in ("snapshot", "plan"):
        result = ballast(command, "-", "--shards=2", "-o", output, stdin=text)
        shown = (result.out + result.err).replace("\n", "")
        assert "hunter" not in shown and shown.isprintable()
        if output != "table":
            load = json.loads if output == "json" else yaml.safe_load
            names = {each["name"] for each in load(result.out)["clusters"]}
            assert odd in names and len(names) == len(LEAKY) + 1
        assert output == "json" or command == "plan" or "zürich" in shown


def test_a_refusal_quotes_no_credential_from_a_name(ballast):
    text = as_fleet([("https://admin:hunter2@a.invalid", "")])
    assert "hunter2" not in ballast("plan", "-", stdin=text, code=2).err


def test_the_first_row_of_a_table_is_spelt_out_too():
    assert table(["Cluster:", "a\u202eb"], []) == r"Cluster:  a\u202eb"


def test_output_is_utf_8_in_any_locale(ballast):
    text, env = as_fleet([("zürich", "https://a.invalid")]), {"PYTHONIOENCODING": "ascii"}
    assert "name: zürich" in ballast("snapshot", "-", stdin=text, env=env).out
    assert "█" in ballast("plan", "-", stdin=text, env=env).out


def test_an_application_finds_its_cluster_by_a_name_that_holds_a_credential():
    url = "https://admin:hunter2@a.invalid"
    snapshot = read(secret("a", name=url), app("found", name=url), app("lost", name=f"{url}/x"))
    assert [each.tally.apps for each in snapshot.clusters if each.secrets] == [1]
    assert "hunter2" not in repr(snapshot)


def _fleet_with_password(password):
    world = World(2)
    for name in ("a", "b"):
        url = server_url(f"https://{name}:{password}@gate.invalid?code={name}{password}")
        world.add(name, apps=2, server=url)
        world.edit(name, cluster_name=url)
    world.set_apps("nowhere", 1, server=server_url(f"https://x.invalid?code={password}"))
    return world


def test_nothing_that_is_shown_or_stored_depends_on_a_password():
    def shown(world):
        world.run()
        return msgspec.json.encode([world.report, world.state, *world.fleet_and_plan()])

    one, other = _fleet_with_password("hunter2"), _fleet_with_password("hunter3")
    assert shown(one) == shown(other)
    assert [each.signals.applications for each in one.report.clusters] == [2, 2]
    assert one.problems("InvalidDestination")


@pytest.mark.parametrize("listed", [False, True], ids=["a Fleet", "a cluster list"])
def test_no_plan_from_a_file_depends_on_a_password(ballast, listed):
    def plan(password):
        rows = [{"server": f"https://g.invalid?code={password}{n}", "shard": n} for n in (0, 1)]
        fleet = {
            "apiVersion": "ballast.dev/v1alpha1",
            "kind": "Fleet",
            "shards": 2,
            "clusters": [row | {"name": row["server"], "apps": 1} for row in rows],
        }
        return ballast(
            "plan", "-", "-o", "json", stdin=json.dumps(rows if listed else fleet)
        ).json()

    assert plan("hunter2") == plan("hunter3") and len(plan("hunter2")["clusters"]) == 2


def test_a_record_and_a_pods_claim_under_a_digest_count_for_the_cluster():
    world, url = World(2), "https://admin:hunter2@a.invalid"
    world.add("a", apps=1, shard=1, server=server_url(url))
    world.save(State(clusters={server_url(url): ClusterRecord(shard=1)}))
    world.run()
    (server,) = world.state.clusters
    assert world.cluster("a").hold is None and server == world.cluster("a").server != server_url(
        url
    )
    page = f'argocd_app_info{{dest_server="{url}"}} 1'.encode()
    assert read_page(page, stand_ins=world.snapshot().stand_ins).claimed == {server}


@pytest.mark.parametrize("password", ["hunter3", "hunter4", "hunter5", "hunter6"])
def test_a_cluster_whose_password_changes_stays_the_same_cluster(password):
    world = World(2)
    world.add("a", server=server_url("https://a.invalid?code=hunter2"))
    (before,) = world.snapshot().clusters
    world.edit("a", server=server_url(f"https://a.invalid?code={password}"))
    world.set_apps("a", 3)
    (after,) = world.snapshot().clusters
    assert after.server == before.server and len(world.inventory.apps_of(after.server)) == 3


def test_a_command_takes_a_url_with_a_credential_and_never_repeats_it():
    world = _fleet_with_password("hunter2")
    world.add("c", server=server_url("https://c.invalid?code=hunter2"))
    assert find_cluster(world.run(), "https://c.invalid?code=hunter2").name == "c"
    with pytest.raises(BadInput) as refusal:
        find_cluster(world.report, "https://d.invalid?code=hunter2")
    assert "hunter" not in str(refusal.value)
