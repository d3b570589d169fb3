"""Argo CD's settings and version come from its pods. What cannot be seen is not assumed."""

import json
from pathlib import Path

import pytest

from ballast.decide import decide
from ballast.model.messages import timestamp
from ballast.model.names import LOCAL_SERVER, SKIP_RECONCILE
from tests.support import manifests
from tests.support.objects import app, configmap, read, secret, workload

CASES = Path(__file__).parents[1] / "data" / "cases"
ALGORITHM = "ARGOCD_CONTROLLER_SHARDING_ALGORITHM"
ROUND_ROBIN = configmap("argocd-cmd-params-cm", {"controller.sharding.algorithm": "round-robin"})
POLICY = {"kind": "ShardPolicy", "metadata": {"name": "default"}}
NOON = 1_800_000_000


def controller(shape="plain", **fields):
    document = workload(shape, env=fields.pop("env", None))
    document["spec"]["template"]["spec"]["containers"][0] |= fields
    return document


def running(document, started_at):
    pod = document["spec"]["template"] | {"kind": "Pod"}
    pod["metadata"] = pod["metadata"] | {"name": f"{document['metadata']['name']}-0"}
    status = manifests.pod_status(pod, "127.0.1.1")
    status["containerStatuses"][0]["state"] = {"running": {"startedAt": timestamp(started_at)}}
    return pod | {"status": status}


def edited(document, at):
    keys = {f"f:{key}": {} for key in document["data"]}
    managers = [{"manager": "kubectl", "time": timestamp(at), "fieldsV1": {"f:data": keys}}]
    return document | {"metadata": document["metadata"] | {"managedFields": managers}}


def told(snapshot, reason):
    return " ".join(str(each) for each in snapshot.problems if each.reason == reason)


@pytest.fixture
def plan(ballast):
    return lambda case, *flags, **options: ballast(
        "plan", CASES / f"{case}.yaml", *flags, **options
    )


def test_a_key_that_no_variable_refers_to_does_nothing(ballast):
    done = ballast("snapshot", CASES / "algorithm-not-wired.yaml", "-o", "json")
    assert "argocdAlgorithm" not in done.json()
    assert "controller.sharding.algorithm does nothing" in done.err


def test_an_unwired_timeout_is_not_the_pods_period():
    general = configmap("argocd-cm", {"timeout.reconciliation": "10s"})
    snapshot = read(controller("operator"), general)
    assert snapshot.argo.reconcile_seconds == 120
    assert "timeout.reconciliation does nothing" in told(snapshot, "ArgoSettingIgnored")


@pytest.mark.parametrize(("edited_at", "known"), [(NOON - 1, True), (NOON + 1, False)])
def test_a_key_that_was_edited_after_a_pod_started_is_unknown(edited_at, known):
    snapshot = read(controller(), running(controller(), NOON), edited(ROUND_ROBIN, edited_at))
    assert snapshot.argo.algorithm_known is known
    assert ("rollout restart" in told(snapshot, "ArgoSettingUnknown")) is not known


@pytest.mark.parametrize(
    "fields",
    [
        {"env": {ALGORITHM: "$(OTHER)"}},
        {"args": ["argocd-application-controller", "--sharding-method=$(METHOD)"]},
        {"command": ["sh", "-c"], "args": ["exec argocd-application-controller $FLAGS"]},
        {"envFrom": [{"secretRef": {"name": "extra"}}]},
    ],
)
def test_a_value_that_cannot_be_read_is_unknown(fields):
    snapshot = read(controller(**fields), configmap("argocd-cm", {}))
    assert not snapshot.argo.algorithm_known and ALGORITHM in told(snapshot, "ArgoSettingUnknown")


def test_a_pod_of_an_older_template_counts_and_not_the_template():
    old = running(controller(env={ALGORITHM: "legacy"}), NOON)
    argo = read(controller(env={ALGORITHM: "round-robin"}), old, ROUND_ROBIN).argo
    assert (argo.algorithm, argo.algorithm_known) == ("legacy", True)


def test_a_file_without_configmaps_does_not_show_that_no_key_is_set():
    assert not read(controller()).argo.algorithm_known
    assert read(controller(), configmap("argocd-cm", {})).argo.algorithm_known


@pytest.mark.parametrize(
    ("image", "timeout", "period"),
    [
        ("argocd:v2.14.21", None, (180, 0)),
        ("argocd:v3.0.0", None, (120, 60)),
        ("argo-cd:3.1.2-debian-12-r0", None, (120, 60)),
        ("argocd@sha256:0123", None, (180, 60)),
        ("argocd:v3.5.1", "1w", (120, 60)),
        ("argocd:v2.13.0", "1h30m", (180, 0)),
        ("argocd:v2.14.0", "1h30m", (5400, 0)),
    ],
)
def test_the_period_is_the_one_that_this_version_takes(image, timeout, period):
    general = configmap("argocd-cm", {"timeout.reconciliation": timeout} if timeout else {})
    argo = read(controller(image=image), general).argo
    assert (argo.reconcile_seconds, argo.jitter_seconds) == period


@pytest.mark.parametrize(
    ("image", "ready"),
    [
        ("argoproj/argocd:v2.10.0", False),
        ("argoproj/argocd:v1.8.7", False),
        ("argoproj/argocd:v2.10.1", True),
        ("argoproj/argocd:latest", True),
        ("platform/argocd:1.4.0", True),
        ("gitops/argocd-rhel8:v1.14.0", True),
    ],
)
def test_a_version_under_the_floor_is_not_ready(image, ready):
    decision = decide(read(controller(image=image), POLICY, secret("a")), NOON)
    assert decision.report.holds("Ready") is ready
    assert ready or (decision.report.problems[0].reason, decision.writes) == (
        "UnsupportedVersion",
        (),
    )


def test_consistent_hashing_is_legacy_before_it_existed():
    hashing = controller(image="argocd:v2.11.0", env={ALGORITHM: "consistent-hashing"})
    snapshot = read(hashing, ROUND_ROBIN)
    assert snapshot.argo.algorithm == "legacy" and told(snapshot, "ArgoSettingIgnored")


@pytest.mark.parametrize(("version", "weighed"), [("3.3.9", ["a"]), ("3.4.0", [])])
def test_a_secret_is_skipped_only_by_versions_that_skip_it(version, weighed):
    snapshot = read(controller(image=f"argocd:v{version}"), secret("a", {SKIP_RECONCILE: "true"}))
    assert [each.name for each in snapshot.clusters] == weighed


@pytest.mark.parametrize(("version", "apps"), [("2.14.0", 1), ("3.0.0", 0)])
def test_a_disabled_local_cluster_is_still_load_before_version_3(version, apps):
    disabled = configmap("argocd-cm", {"cluster.inClusterEnabled": "false"})
    objects = controller(image=f"argocd:v{version}"), app("a", server=LOCAL_SERVER), POLICY
    assert decide(read(*objects, disabled), NOON).report.shards[0].apps == apps


@pytest.mark.parametrize(
    ("shape", "env", "remedy"),
    [
        ("plain", {"ARGOCD_ENABLE_DYNAMIC_CLUSTER_DISTRIBUTION": "true"}, "as a Deployment"),
        ("dynamic", {"ARGOCD_APPLICATION_CONTROLLER_NAME": "other"}, "CONTROLLER_NAME=cd-argocd"),
    ],
)
def test_a_setting_that_contradicts_the_workload_is_named(shape, env, remedy):
    assert remedy in told(read(controller(shape, env=env)), "ContradictorySettings")
    assert not told(read(controller(shape)), "ContradictorySettings")


def test_without_uids_the_plan_invents_no_move(plan):
    found = plan("no-uids", "-o", "json").json()
    assert {(c["previousShard"], c["reason"]) for c in found["clusters"]} == {
        (None, "OwnerUnknown")
    }
    assert not found["moves"] and "unknown" in str(found["notes"])


def test_an_orphan_is_no_new_cluster(plan):
    assert "No pod owns these now: e" in plan("orphan").out
    assert "NewCluster" not in plan("orphan", "-o", "json").out


def test_a_skipped_cluster_is_planned_for_a_version_that_runs_it(plan):
    clusters = plan("skip-before-3.4", "-o", "json").json()["clusters"]
    assert {each["name"]: each["apps"] for each in clusters}["spoke"] == 4


@pytest.mark.parametrize(
    ("case", "code", "cause"),
    [
        ("argocd-2.10.0", 2, "Upgrade to 2.10.1"),
        ("count-unreadable", 2, "cannot read the source of ARGOCD_CONTROLLER_REPLICAS"),
        ("workload-for-each-shard", 2, "the shards have a workload each"),
        ("all-skipped", 0, f"skips spoke, by the annotation {SKIP_RECONCILE}"),
        ("dynamic-switch-missing", 0, "Set ARGOCD_ENABLE_DYNAMIC_CLUSTER_DISTRIBUTION=true"),
        ("near-miss-pins", 0, "warning: Secret a: data.shard is '1\\n', which pins nothing"),
        ("near-miss-pins", 0, "warning: Secret b: argocd.argoproj.io/shard pins nothing"),
    ],
)
def test_the_plan_names_the_true_cause(plan, case, code, cause):
    said = plan(case, code=code).err
    assert cause in said and "with -n" not in said


def test_applications_that_a_file_gives_no_right_to_count_get_a_warning(plan):
    assert "6 Applications in team-a" in plan("export-with-other-namespaces", "--shards", 2).err


@pytest.mark.parametrize(
    ("listed", "warning"),
    [
        ({"metadata": {"continue": "token"}, "items": [secret("a")]}, "one page of a longer list"),
        (
            {"items": [secret("a"), app("a", name="a") | {"apiVersion": "app.k8s.io/v1beta1"}]},
            "applications.argoproj.io",
        ),
    ],
)
def test_a_file_that_is_evidently_incomplete_gets_a_warning(ballast, listed, warning):
    text = json.dumps({"kind": "List", **listed})
    assert warning in ballast("plan", "-", "--shards", 2, stdin=text).err
