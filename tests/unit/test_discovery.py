"""Kubernetes objects to a snapshot, as Argo CD itself would read them."""

import json

import pytest

from ballast.demo.argocd import server_of
from ballast.discovery.routing import namespace_matches
from ballast.model.messages import BadInput
from ballast.model.names import LOCAL_SERVER, REPLICAS_VARIABLE, SKIP_RECONCILE
from tests.support.leaks import leaks
from tests.support.manifests import MARKER, InstallShape
from tests.support.objects import app, configmap, read, secret, workload


def apps_of(snapshot):
    return {cluster.name: cluster.tally.apps for cluster in snapshot.clusters}


def test_applications_count_by_server_or_by_name():
    snapshot = read(
        secret("a", server=server_of("a") + "//"),
        app("one", server=server_of("a")),
        app("two", server=server_of("a") + "/"),
        app("three", name="a"),
        app("skipped", name="a", annotations={SKIP_RECONCILE: "True"}),
        app("not-skipped", name="a", annotations={SKIP_RECONCILE: "yes"}),
    )
    (cluster,) = snapshot.clusters
    assert (cluster.server, cluster.tally.apps, cluster.apps_by_url) == (server_of("a"), 4, 1)
    assert not snapshot.problems


@pytest.mark.parametrize(
    ("destination", "cause"),
    [
        ({}, "neither a server nor a name"),
        ({"name": "a", "server": server_of("a")}, "both a server and a name"),
        ({"server": "https://A.invalid"}, "no cluster has the server"),
        ({"name": "nowhere"}, "no cluster has the name"),
        ({"name": "shared"}, "several Secrets have the name"),
        ({"server": 7}, "neither a server nor a name"),
    ],
)
def test_an_application_with_a_bad_destination_is_named_and_is_no_load(destination, cause):
    clusters = [secret("a"), secret("b", name="shared"), secret("c", name="shared")]
    snapshot = read(*clusters, app("bad", **destination), app("good", name="a"))
    (problem,) = snapshot.problems
    assert str(problem).startswith("Application argocd/bad: ") and cause in problem.message
    assert sum(cluster.tally.apps for cluster in snapshot.clusters) == 1


def test_many_applications_with_one_fault_get_one_message():
    (problem,) = read(*(app(f"a{n}", name="gone") for n in range(10))).problems
    assert problem.message.endswith("The same goes for argocd/a1, argocd/a2 and 7 more.")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"server": None}, "no data.server"),
        ({"server": "/"}, "no data.server"),
        ({"server": b"\xff\xfe"}, "not UTF-8"),
        ({"config": f'{{"bearerToken": {MARKER}'}, "not valid JSON"),
        ({"config": b"\xff" + MARKER.encode()}, "not valid JSON"),
        ({"config": "[" * 100_000}, "data.config"),
        ({"config": json.dumps([MARKER])}, "wrong type"),
        ({"config": json.dumps({"tlsClientConfig": {"insecure": MARKER}})}, "wrong type"),
        ({"config": json.dumps({"tlsClientConfig": {"keyData": MARKER}})}, "not base64"),
    ],
)
def test_a_defective_secret_is_named_and_the_rest_carry_on(data, cause):
    snapshot = read(secret("bad", **data), secret("good"))
    (problem,) = snapshot.problems
    assert str(problem).startswith("Secret bad: ") and cause in problem.message
    assert list(apps_of(snapshot)) == ["good"] and not leaks(snapshot)


@pytest.mark.parametrize(
    "config", [None, "", "null", "{}", '{"future": 1, "tlsClientConfig": {"caData": "YQ==\\n"}}']
)
def test_a_config_that_argo_cd_accepts_is_accepted(config):
    assert apps_of(read(secret("a", config=config))) == {"a": 0}


def test_no_credential_survives_decoding():
    url = f"https://admin:{MARKER}@a.invalid"
    applied = {"kubectl.kubernetes.io/last-applied-configuration": MARKER}
    snapshot = read(
        secret("a", annotations=applied, server=url),
        app("one", server=url),
        app("two", server=f"https://admin:{MARKER}@unknown.invalid"),
        workload(env={"REDIS_PASSWORD": MARKER}, args=["--token", MARKER]),
    )
    assert apps_of(snapshot) == {"a": 1} and not leaks(snapshot)


@pytest.mark.parametrize(
    ("text", "shard"),
    [
        ("1", 1),
        ("+1", 1),
        ("01", 1),
        ("-1", -1),
        (" 1", None),
        ("1\n", None),
        ("1_0", None),
        ("\u0661", None),
        ("9" * 30, None),
        ("9" * 5000, None),
        (b"\xff", None),
        ("", None),
    ],
)
def test_data_shard_is_read_as_go_reads_it(text, shard):
    assert read(secret("a", shard=text)).clusters[0].secrets[0].shard == shard


def test_a_skipped_cluster_is_not_weighed():
    snapshot = read(secret("a", annotations={SKIP_RECONCILE: "true"}), app("one", name="a"))
    assert not snapshot.clusters and not snapshot.problems


def test_the_local_cluster_is_listed_only_when_used_and_enabled():
    apps = app("one", name="in-cluster"), app("two", server=LOCAL_SERVER)
    disabled = configmap("argocd-cm", {"cluster.inClusterEnabled": "false"})
    assert apps_of(read()) == {}
    assert apps_of(read(*apps)) == {"in-cluster": 2}
    assert apps_of(read(*apps, secret("home", server=LOCAL_SERVER))) == {"home": 2}
    assert apps_of(read(*apps, secret("home", server=LOCAL_SERVER), disabled)) == {}


def test_another_namespace_needs_both_the_setting_and_the_project():
    project = {"kind": "AppProject", "metadata": {"name": "default"}}
    snapshot = read(
        secret("a"),
        configmap("argocd-cmd-params-cm", {"application.namespaces": "team-*, ops"}),
        project | {"spec": {"sourceNamespaces": ["team-*", "other"]}},
        *(app("same-name", home, name="a") for home in ("team-1", "team-2", "ops", "other")),
    )
    assert apps_of(snapshot) == {"a": 2}
    (problem,) = snapshot.problems
    assert "ops/same-name" in str(problem) and "sourceNamespaces" in problem.message


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("*", True),
        ("team-?", True),
        ("{team,ops}-a", True),
        ("team-[!a]", False),
        ("team", False),
        ("/eam/", True),
        ("/^((?!team).)*$/", False),
        ("/(/", False),
        ("TEAM-A", False),
    ],
)
def test_namespace_patterns_are_globs_or_regular_expressions(pattern, matches):
    assert namespace_matches("team-a", (pattern,)) is matches


@pytest.mark.parametrize("shape", list(InstallShape))
def test_the_shard_count_is_found_in_every_kind_of_install(shape):
    controller = read(workload(shape, 4)).controller
    assert (controller.count, controller.dynamic) == (4, shape == "dynamic")
    assert not controller.one_identity


def test_the_last_entry_of_the_variable_wins_and_env_beats_env_from():
    document = workload()
    container = document["spec"]["template"]["spec"]["containers"][0]
    container["envFrom"] = [{"configMapRef": {"name": "extra"}}]
    extra = configmap("extra", {REPLICAS_VARIABLE: "7"})
    container["env"].append({"name": REPLICAS_VARIABLE, "value": "5"})
    assert read(document, extra).controller.count == 5
    container["env"] = []
    controller = read(document, extra).controller
    assert (controller.count, controller.literal) == (7, False)


def test_a_flag_beats_the_configmap():
    params = configmap(
        "argocd-cmd-params-cm",
        {"controller.sharding.algorithm": "round-robin", "application.namespaces": "a"},
    )
    flags = ["--sharding-method=consistent-hashing", "--application-namespaces", "b,c"]
    plain, flagged = read(workload(), params).argo, read(workload(args=flags), params).argo
    assert (plain.algorithm, plain.app_namespaces) == ("round-robin", ("a",))
    assert (flagged.algorithm, flagged.app_namespaces) == ("consistent-hashing", ("b", "c"))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("0", 0), ("60", 120), ("1w", 120), ("2d", 172800)],
)
def test_the_timeout_is_a_go_duration(text, seconds):
    settings = configmap("argocd-cm", {"timeout.reconciliation": text})
    assert read(workload(), settings).argo.reconcile_seconds == seconds


def test_a_second_workload_matters_only_if_it_runs():
    assert read(workload(shards=0), workload("dynamic")).controller.dynamic
    assert read(workload(), workload("dynamic")).halt.reason == "AmbiguousWorkload"


def test_an_entry_whose_optional_key_is_missing_leaves_the_earlier_value_in_force():
    name = "ARGOCD_CONTROLLER_SHARDING_ALGORITHM"
    earlier, imported = workload(), workload()
    entry = {"name": name, "value": "round-robin"}
    earlier["spec"]["template"]["spec"]["containers"][0]["env"].insert(0, entry)
    imported["spec"]["template"]["spec"]["containers"][0]["envFrom"] = [
        {"configMapRef": {"name": "extra"}}
    ]
    assert read(earlier).argo.algorithm == "round-robin"
    assert read(imported, configmap("extra", {name: "round-robin"})).argo.algorithm == "round-robin"


def test_a_secret_without_a_server_holds_a_rank_but_one_with_a_bad_config_does_not():
    snapshot = read(secret("serverless", server=None), secret("broken", config="{"))
    assert [s.name for each in snapshot.unlisted for s in each.secrets] == ["serverless"]


@pytest.mark.parametrize("pattern", ["team-{1..2000}", "{a,b,c,d}" * 5, "/a{99999999999}/"])
def test_a_pattern_that_is_too_large_matches_nothing(pattern):
    assert not namespace_matches("team-a", (pattern,))


def test_a_time_before_1970_counts_as_none():
    ancient = app("one", name="a")
    ancient["status"]["reconciledAt"] = "0001-01-01T00:00:00+01:00"
    assert read(secret("a"), ancient).clusters[0].tally.reconciled_at == 0


def test_a_server_with_a_trailing_newline_is_pointed_out():
    (problem,) = read(secret("a", server=server_of("a") + "\n")).problems
    assert str(problem).startswith("Secret a: data.server starts or ends with white space")


def policy(**spec):
    return {"kind": "ShardPolicy", "metadata": {"name": "default"}, "spec": spec}


def test_a_policy_in_a_file_may_have_fractions_as_text():
    assert read(policy(load={"perCluster": "0.5"})).policy.spec.load.per_cluster == 0.5


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"adoptExistng": True}, "Did you mean adoptExisting"),
        ({"shardSettings": [{"shard": 0, "drian": True}]}, r"shardSettings\[0\].drian"),
        ({"maxLoadPercent": 5}, "maxLoadPercent"),
    ],
)
def test_a_mistake_in_a_files_policy_is_refused(spec, cause):
    with pytest.raises(BadInput, match=cause):
        read(policy(**spec))


def test_half_a_surrogate_pair_is_refused():
    with pytest.raises(BadInput, match="surrogate"):
        read(app("one", name="\ud800"))
