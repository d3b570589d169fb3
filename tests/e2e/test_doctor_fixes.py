"""Each command that `ballast doctor` can print, run in a shell exactly as it is printed.

A scenario stages one fault. Its commands must end the finding and bring no other or, if they only
show something, must succeed and change nothing. A scenario that is a generator goes on after its
first `yield` once doctor has spoken, and after its second once the commands have run.
"""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import dropwhile, takewhile

import pytest

from ballast.demo.api import path_of
from ballast.demo.argocd import server_of
from ballast.demo.control_plane import definitions, schemaless
from ballast.model import names
from ballast.model.names import DYNAMIC_VARIABLE, NAME_VARIABLE, REPLICAS_VARIABLE
from ballast.model.state import State, Stray
from ballast.model.stored import STATE
from ballast.whatif import fixes
from tests.support.admission import MUTATING
from tests.support.control_plane import ControlPlane
from tests.support.doctor import EXTERNAL, READER, Site, diagnosis, shell
from tests.support.rbac import rule
from tests.support.waiting import eventually
from tests.support.world import UNPACED

PROXY = rule("pods/proxy", "get")
PARAMETERS, ALGORITHM = "argocd-cmd-params-cm", "controller.sharding.algorithm"


@dataclass
class Scenario:
    stage: Callable
    reason: str
    # Some command must have this text, so that the scenario runs the lines that it is there for.
    having: str
    # Which of the lines to run, where doctor offers a choice.
    choice: Callable = list
    # For commands that only show something: a text in their output.
    shows: str | None = None


SCENARIOS = []


def scenario(*args, **options):
    def add(stage):
        SCENARIOS.append(Scenario(stage, *args, **options))
        return stage

    return add


def first_choice(lines):
    return list(takewhile(lambda line: not line.startswith("# Or else"), lines))


def second_choice(lines):
    return list(dropwhile(lambda line: not line.startswith("# Or else"), lines))


def run_only(lines):
    return [lines[0].partition("run only: ")[2]]


# Rights, and Ballast's own install


@scenario("Forbidden", "create rolebinding")
def a_user_who_may_not_list_secrets(site):
    site.install()
    site.limit_user([*READER[1:], PROXY])


@scenario("Forbidden", "create clusterrolebinding")
def a_user_who_may_not_list_applications_elsewhere(site):
    site.install(env={"ARGOCD_APPLICATION_NAMESPACES": "team-*"})
    site.operate()
    site.limit_user([*READER, PROXY, rule("leases configmaps", "get", "*")])


@scenario("MetricsUnreachable", "--resource=pods/proxy")
def a_user_without_the_proxy(site):
    site.install()
    site.limit_user(READER)


@scenario("NotRunning", "--resource=leases,configmaps")
def a_user_who_cannot_see_whether_ballast_runs(site):
    site.install()
    site.operate()
    site.limit_user([*READER, PROXY])


@scenario("WriteRefused", "policy.spec.mode=Apply")
def a_policy_that_was_set_to_apply_past_helm(site):
    site.install()
    site.release(mode="Observe")
    site.operate()
    site.argocd.edit_cluster("c0", shard=None)
    site.argocd.set_policy(mode="Apply")


@scenario("NudgeRefused", "policy.spec.moves.nudge=true")
def a_nudge_that_was_turned_on_past_helm(site):
    site.install()
    site.release(moves=UNPACED | {"nudge": False})
    site.operate()
    site.argocd.set_policy(moves={"nudge": True}, shardSettings=[{"shard": 1, "drain": True}])


@scenario("PublishRefused", "rbac.maxShards")
def more_shards_than_the_role_names(site):
    site.install()
    site.release({"rbac": {"maxShards": 1}})
    site.operate()
    eventually(lambda: len(site.argocd.published()) == 4)
    site.argocd.add_apps("c1", 1)


@scenario("Forbidden", "rbac.applicationsInAnyNamespace=true")
def applications_in_other_namespaces_than_the_chart_was_told(site):
    site.install()
    site.release()
    site.operate()
    site.edit(env={"ARGOCD_APPLICATION_NAMESPACES": "team-*"})


@scenario("Forbidden", "--set-json")
def a_node_label_that_was_set_past_helm(site):
    site.install()
    site.release()
    site.operate()
    site.argocd.set_policy(weights={"nodeLabel": "example.com/size"})


@scenario("MetricsUnreachable", "describe networkpolicies", shows="controller-policy")
def a_closed_metrics_port(site):
    site.install()
    site.metrics.lift()
    path = f"/apis/networking.k8s.io/v1/namespaces/{site.argocd.namespace}/networkpolicies"
    site.plane.api.create(path, {"metadata": {"name": "controller-policy"}, "spec": {}})


@scenario("NotRunning", " logs ", shows="")
def an_operator_that_does_not_run(site):
    site.install()
    site.release()
    pod = site.argocd.get("deployments", "ballast")["spec"]["template"]
    site.argocd.create("pods", pod | {"metadata": pod["metadata"] | {"name": "ballast-1"}})


@scenario("OutdatedCRD", "ballast crd |")
def an_outdated_crd(site):
    site.install()
    crd = path_of("customresourcedefinitions", "shardpolicies.ballast.dev")
    versions = site.plane.api.get(crd)["spec"]["versions"]
    del versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["memory"]
    site.plane.api.patch(crd, {"spec": {"versions": versions}})


# The controller's shard count and settings


@scenario("NoShardCount", " -A ", shows="example-application-controller")
def another_namespace_than_argo_cds(site):
    site.install(shape="operator")
    site.user = site.plane.kubeconfig("default")


@scenario("NoShardCount", "REPLICAS=2")
def a_count_from_a_secret(site):
    site.install()
    site.edit(env={REPLICAS_VARIABLE: {"secretKeyRef": {"name": "count", "key": "count"}}})


@scenario("OneShard", "--replicas=2")
def one_shard(site):
    site.install(1)


@scenario("OneShard", "patch argocds")
def one_shard_under_argocd_operator(site):
    site.install(1, "operator")


@scenario("OneShard", "scale deployment")
def one_shard_under_dynamic_distribution(site):
    site.install(1, "dynamic")
    site.operate(mode="Observe")
    yield
    yield
    eventually(lambda: len(site.argocd.status()["shardLoads"]) == 2)


@scenario("ReplicaMismatch", "REPLICAS=3")
def more_replicas_than_the_count(site):
    site.install(clusters=6)
    site.edit(replicas=3)


@scenario("ReplicaMismatch", "REPLICAS=2")
@scenario("ReplicaMismatch", "--replicas=3", choice=run_only)
def fewer_replicas_than_the_count(site):
    site.install(clusters=6)
    site.edit(env={REPLICAS_VARIABLE: "3"})


@scenario("ScaledToZero", "--replicas=2")
def no_replicas(site):
    site.install()
    site.edit(replicas=0)


@scenario("ScaledToZero", "--replicas=2")
def no_replicas_under_dynamic_distribution(site):
    site.install(shape="dynamic")
    site.edit(replicas=0)


@scenario("ScaledToZero", "--replicas=2")
def no_replicas_under_a_ceiling(site):
    site.install()
    site.release({"admission": {"enabled": True}}, scaling={"ceiling": 12})
    site.edit(replicas=0, env={REPLICAS_VARIABLE: "12"})


@scenario("ShardingNotInEffect", "REPLICAS=2")
def no_count(site):
    site.install()
    site.edit(env={REPLICAS_VARIABLE: None})


@scenario("ShardingNotInEffect", "rollout restart")
def pods_that_started_with_no_count(site):
    site.install(env={REPLICAS_VARIABLE: "1"}).edit(env={REPLICAS_VARIABLE: "2"})


@scenario("ShardingNotInEffect", "ARGOCD_CONTROLLER_SHARD-")
def one_identity_for_all_pods(site):
    site.install(env={names.SHARD_VARIABLE: "0", REPLICAS_VARIABLE: "1"})


@scenario("ShardingNotInEffect", "DISTRIBUTION=true")
def a_deployment_without_dynamic_distribution(site):
    site.install(shape="dynamic")
    site.edit(env={DYNAMIC_VARIABLE: None, NAME_VARIABLE: None})


@scenario("CeilingNotInEffect", "REPLICAS=12")
def a_ceiling_that_the_pods_lack(site):
    site.install()
    site.release(scaling={"ceiling": 12})


@scenario("RestartNeeded", "rollout restart")
def a_count_from_a_configmap_that_has_changed(site):
    site.install()
    site.argocd.configure("shards", {"count": "3"})
    site.edit(env={REPLICAS_VARIABLE: {"configMapKeyRef": {"name": "shards", "key": "count"}}})
    site.operate(mode="Observe")
    site.argocd.configure("shards", {"count": "2"})


@scenario("RollingOut", "rollout status", shows="complete")
def a_healthy_rollout(site):
    site.install().edit(restart=True)
    rollout = site.controller.rollout()
    next(rollout)
    yield
    assert list(rollout)


@scenario("UnsupportedVersion", "-o wide", shows="argocd:v2.10.0")
def an_old_argo_cd(site):
    spec = site.install().workload()["spec"]
    spec["template"]["spec"]["containers"][0]["image"] = "argocd:v2.10.0"
    site.argocd.patch("statefulsets", site.controller.name, {"spec": spec})


@scenario("ArgoSettingUnknown", "rollout restart")
def a_key_that_was_edited_after_the_pods_started(site):
    site.install()
    site.argocd.configure("argocd-cm", {"timeout.reconciliation": "60s"})


@scenario("ArgoSettingIgnored", ALGORITHM)
def a_key_that_the_pods_do_not_read(site):
    site.install()
    site.argocd.configure(PARAMETERS, {ALGORITHM: "round-robin"})
    site.edit(env={"ARGOCD_CONTROLLER_SHARDING_ALGORITHM": None})


@scenario("ArgoSettingIgnored", '"value":[]')
def a_key_for_a_pod_that_has_no_variables(site):
    variables = site.install(1).workload()["spec"]["template"]["spec"]["containers"][0]["env"]
    site.argocd.configure(PARAMETERS, {ALGORITHM: "round-robin"})
    site.edit(env={each["name"]: None for each in variables})


@scenario("ArgoSettingIgnored", "rollout restart")
def a_key_with_an_invalid_value(site):
    site.install()
    site.argocd.configure(PARAMETERS, {ALGORITHM: "roundrobin"})
    site.edit(restart=True)
    yield
    # Times are in whole seconds, and the correction must show as later than the pods' start.
    site.controller.set_pod(0, seconds_ago=60)
    site.argocd.configure(PARAMETERS, {ALGORITHM: "round-robin"})


@scenario("ContradictorySettings", f"{NAME_VARIABLE}=")
def a_deployment_that_its_pods_know_by_another_name(site):
    site.install(shape="dynamic", env={NAME_VARIABLE: "other"})


@scenario("ContradictorySettings", "DISTRIBUTION-")
def dynamic_distribution_in_a_stateful_set(site):
    site.install(env={DYNAMIC_VARIABLE: "true"})


# Cluster Secrets


@scenario("NoOwner", "--field-manager=ballast")
def a_negative_shard(site):
    site.install()
    site.argocd.edit_cluster("c0", shard=-1)


@scenario("NoSuchShard", "patch secret/c1")
def a_shard_past_the_count_on_a_cluster_that_has_opted_out(site):
    site.install()
    site.argocd.edit_cluster("c1", labels={"ballast.dev/enabled": "false"}, shard=7)


@scenario("TwoOwners", "rollout restart")
def two_pods_that_run_one_cluster(site):
    site.install()
    site.confuse(0, "c0", "c1", "c2")


@scenario("Unclaimed", "rollout restart")
def a_cluster_that_its_pod_does_not_run(site):
    site.install()
    site.confuse(0, "c0")


def misplace_c1(site):
    """Pod 0 runs it in place of pod 1, until the shard in its Secret has changed."""
    site.confuse(0, "c0", "c1", "c2")
    site.confuse(1, "c3")
    version = site.argocd.versions()["c1"]
    yield
    yield
    eventually(lambda: site.argocd.shards()["c1"] == 1)
    # The API server gives no new version for a write that changes nothing.
    assert site.argocd.versions()["c1"] != version
    site.confused.clear()


@scenario("WrongOwner", '{"shard":"0"}')
def a_pin_that_the_pods_do_not_follow(site):
    site.install()
    for shard in (None, 1):
        site.argocd.edit_cluster("c1", shard=shard)
    yield from misplace_c1(site)


@scenario("WrongOwner", '{"shard":null}')
def a_shard_of_ballasts_that_the_pods_do_not_follow(site):
    site.install()
    site.operate()
    yield from misplace_c1(site)


@scenario("Stalled", "delete pod/")
def a_pod_that_reconciles_nothing(site):
    site.install()
    for cluster in ("c1", "c3"):
        site.argocd.mark_reconciled(cluster, seconds_ago=3600)


@scenario("WillBeUndone", "admission.enabled=true", choice=first_choice)
def an_external_secret_beside_a_release(site):
    site.install()
    site.release()
    site.external_secret("prod")


@scenario("WillBeUndone", "patch externalsecret/prod", choice=second_choice)
def an_external_secret(site):
    site.install()
    site.external_secret("prod")
    site.operate()


@scenario("WillBeUndone", "patch externalsecret/prod", choice=second_choice)
def an_external_secret_before_an_install(site):
    site.install()
    site.external_secret("prod")


@scenario("WillBeUndone", "patch clusterexternalsecret/", choice=second_choice)
def a_cluster_external_secret(site):
    site.install()
    site.external_secret("prod", cluster_wide=True)
    site.operate()


@scenario("WillBeUndone", names.SEALED_PATCH)
def a_sealed_secret(site):
    site.install()
    site.own("c0", "SealedSecret")


@scenario("WillBeUndone", "managedFields", shows="sandbox")
def a_secret_of_an_unknown_controller(site):
    site.install()
    site.argocd.add_cluster("prod", apps=1)
    site.own("prod", "VaultStaticSecret")


@scenario("Contested", names.RETRY, choice=second_choice)
def a_tool_that_has_stopped_removing_the_shard(site):
    site.install()
    site.operate()
    for _ in range(4):
        eventually(lambda: site.argocd.shards()["c0"] is not None)
        site.argocd.edit_cluster("c0", manager="terraform", shard=None)
    yield
    yield
    eventually(lambda: site.argocd.shards()["c0"] is not None)


@scenario("LocalCluster", "create --field-manager=ballast")
def the_local_cluster_without_a_secret(site):
    site.install()
    site.argocd.add_app(names.LOCAL_NAME, {"server": names.LOCAL_SERVER})
    yield
    yield
    assert site.argocd.shards()[names.LOCAL_NAME] == 0


@scenario("HandSetPins", "adoptExisting=true")
def a_shard_that_was_set_by_hand(site):
    site.install()
    site.release()
    site.argocd.add_cluster("prod", apps=1, shard=1)


@scenario("FalsePin", '{"shard":"1"}')
def a_shard_with_a_line_break(site):
    site.install()
    site.argocd.edit_cluster("c1", shard="1\n")


@scenario("FalsePin", '{"shard":"1"}')
def a_shard_with_a_line_break_on_a_cluster_that_has_opted_out(site):
    site.install()
    site.argocd.edit_cluster("c1", labels={"ballast.dev/enabled": "false"}, shard="1\n")


@scenario("FalsePin", '{"shard":null}')
def a_shard_with_a_line_break_that_is_past_the_count(site):
    site.install()
    site.argocd.edit_cluster("c1", shard="7\n")


@scenario("FalsePin", names.FALSE_PIN)
def an_annotation_that_looks_like_a_pin(site):
    site.install()
    site.argocd.edit_cluster("c1", annotations={names.FALSE_PIN: "1"})


# Memory and load


def measured(site, limit, mib, shape="plain"):
    """Install pods with this limit, whose metrics show that each cluster takes so many MiB."""
    site.install(shape=shape).limit_memory(limit)
    site.mib = dict.fromkeys(site.argocd.shards(), mib)
    for shard in site.controller.pods():
        site.controller.set_pod(shard, seconds_ago=3600)
    return site.controller


@scenario("OverCapacity", "GOMEMLIMIT")
def pods_that_are_nearly_full(site):
    measured(site, "1000Mi", 400)


@scenario("NoRoom", "GOMEMLIMIT")
def a_drain_that_no_pod_has_room_for(site):
    measured(site, "1000Mi", 250)
    site.argocd.set_policy(shardSettings=[{"shard": 1, "drain": True}])


@scenario("OutOfMemory", "--field-selector")
def a_pod_that_keeps_being_killed(site):
    measured(site, "300Mi", 80).set_pod(1, ready=False, crashed="OOMKilled")


@scenario("MemoryBurst", "GOMEMLIMIT")
def every_pod_killed(site):
    for shard in measured(site, "1000Mi", 20).pods():
        site.controller.set_pod(shard, ready=False, crashed="OOMKilled")


@scenario("OutOfMemory", "--field-selector")
def a_killed_pod_that_holds_up_a_higher_limit(site):
    spec = measured(site, "300Mi", 80).workload()["spec"]
    site.controller.set_pod(1, ready=False, crashed="OOMKilled")
    (container,) = spec["template"]["spec"]["containers"]
    container["resources"] = {"limits": {"memory": "4Gi"}}
    site.argocd.patch("statefulsets", site.controller.name, {"spec": spec})
    yield
    yield
    assert site.controller.workload()["spec"] == spec


@scenario("OutOfMemory", "patch argocds")
def a_killed_pod_under_argocd_operator(site):
    measured(site, "300Mi", 80, "operator").set_pod(1, ready=False, crashed="OOMKilled")


@scenario("OutOfMemory", "delete pod/")
def a_killed_pod_of_a_deployment(site):
    measured(site, "300Mi", 80, "dynamic").set_pod(1, ready=False, crashed="OOMKilled")


@scenario("NodeMemory", '"requests"')
def a_pod_without_a_limit_that_its_node_killed(site):
    measured(site, None, 200).set_pod(1, crashed="OOMKilled")
    site.mib |= {"c0": 600, "c2": 600}


@scenario("MemoryLeak", "delete pod/")
def a_pod_that_has_grown_for_half_an_hour(site):
    site.install()
    state = State(strays={1: Stray(500, time.time() - 1800, time.time())})
    site.argocd.create("configmaps", {"metadata": {"name": STATE.configmap}, **STATE.encode(state)})


@scenario("ShardUnready", "describe pod/", shows="controller-1")
def an_unready_pod(site):
    site.install().set_pod(1, ready=False)


@scenario("ShardDown", "describe pod/", shows="controller-1")
def a_pod_that_has_long_been_unready(site):
    site.install().set_pod(1, ready=False, seconds_ago=3000)


@scenario("ShardCrashed", "--previous", shows="")
def a_crashed_pod(site):
    site.install().set_pod(1, crashed="Error")


def killed_with_one_cluster(site):
    site.install(clusters=2).limit_memory("4Gi")
    site.controller.set_pod(1, ready=False, crashed="OOMKilled")


@scenario("Quarantined", " explain ", shows=server_of("c1"))
def a_cluster_that_kills_its_pod(site):
    killed_with_one_cluster(site)
    site.operate()


@scenario("Oversized", " split ", shows=server_of("c0"))
def a_giant(site):
    site.install()
    site.argocd.add_apps("c0", 20)


# Faults that no command is known to mend


def a_ceiling_while_ballast_only_observes(site):
    site.install()
    site.argocd.set_policy(mode="Observe", scaling={"ceiling": 12})


def more_replicas_than_the_ceiling(site):
    site.install(3)
    site.argocd.set_policy(scaling={"ceiling": 2})


def dynamic_distribution_by_a_flag(site):
    site.install(args=["--dynamic-cluster-distribution-enabled"])


def dynamic_distribution_from_a_whole_configmap(site):
    spec = site.install().workload()["spec"]
    site.argocd.configure("variables", {DYNAMIC_VARIABLE: "true"})
    spec["template"]["spec"]["containers"][0]["envFrom"] = [{"configMapRef": {"name": "variables"}}]
    site.argocd.patch("statefulsets", site.controller.name, {"spec": spec})


def a_false_pin_on_an_immutable_secret(site):
    site.install()
    site.argocd.add_cluster("prod", apps=1, shard="one", immutable=True)


def an_immutable_shard_configmap(site):
    site.install()
    site.operate()
    eventually(lambda: len(site.argocd.published()) == 4)
    site.argocd.patch("configmaps", "ballast-shard-1", {"immutable": True})
    site.argocd.add_apps("c1", 1)


WITHOUT_A_COMMAND = [
    (a_ceiling_while_ballast_only_observes, "CeilingNotInEffect"),
    (more_replicas_than_the_ceiling, "CeilingNotInEffect"),
    (dynamic_distribution_by_a_flag, "ContradictorySettings"),
    (dynamic_distribution_from_a_whole_configmap, "ContradictorySettings"),
    (a_false_pin_on_an_immutable_secret, "FalsePin"),
    (an_immutable_shard_configmap, "PublishRefused"),
    (killed_with_one_cluster, "Quarantined"),
]


def external(kind, scope):
    group, version = EXTERNAL.split("/")
    crd = schemaless(kind, version)
    crd["metadata"]["name"] = f"{kind.lower()}s.{group}"
    crd["spec"] |= {"group": group, "scope": scope}
    return crd


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plane")
    crds = [external("ExternalSecret", "Namespaced"), external("ClusterExternalSecret", "Cluster")]
    with ControlPlane(folder, MUTATING, [*definitions(), *crds]) as running:
        yield running
    shutil.rmtree(folder / "etcd")


@pytest.fixture
def site(plane, argocd, proxy, start_operator):
    return Site(plane, argocd, proxy, start_operator)


def examined(site):
    """Return the findings by their reason and their object."""
    found = diagnosis(site.user)["findings"]
    return {(each["reason"], *each["about"].values()): each for each in found}


def until_found(site, reason):
    """Return the first finding with this reason, and all of the findings beside it."""

    def found():
        findings = examined(site)
        assert reason in [key[0] for key in findings], findings
        return next(each for key, each in findings.items() if key[0] == reason), findings

    return eventually(found)


def commands(lines):
    return [line for line in lines if not line.startswith("#")]


def run(site, lines):
    return shell([line.replace("=YOU", f"={site.you}") for line in lines], site.admin)


@pytest.mark.parametrize("case", SCENARIOS, ids=lambda case: case.stage.__name__)
def test_the_commands_end_the_finding_and_bring_no_other(site, case):
    steps = case.stage(site) or iter(())
    next(steps, None)
    finding, before = until_found(site, case.reason)
    lines = case.choice(finding["fix"])
    assert any(case.having in line for line in commands(lines)), finding
    next(steps, None)
    stamps = site.stamps()
    done = run(site, lines)
    if case.shows is not None:
        # No kubelet serves a log here, but kubectl complains if it finds no such pod.
        assert case.shows in done.stdout and (case.shows or not done.stderr)
        assert site.stamps() == stamps
        return
    site.react(stamps)
    next(steps, None)

    def mended():
        others = {key for key in before if key[0] != case.reason}
        assert not [each for key, each in examined(site).items() if key not in others]

    eventually(mended)


@pytest.mark.parametrize(("stage", "reason"), WITHOUT_A_COMMAND)
def test_no_command_is_printed_that_would_fail_or_do_harm_or_nothing(site, stage, reason):
    stage(site)
    assert not commands(until_found(site, reason)[0]["fix"])


def test_rights_that_show_as_missing_only_once_others_are_granted_can_be_granted_too(site):
    site.install()
    site.argocd.configure(PARAMETERS, {"application.namespaces": "team-*"})
    site.limit_user([rule("secrets pods", "list"), *READER[1:], PROXY])
    for kind in ("configmaps", "appprojects"):

        def lacking(kind=kind):
            finding, _ = until_found(site, "Forbidden")
            return kind in finding["evidence"][0] and finding

        run(site, eventually(lacking)["fix"])
    seen = eventually(lambda: (told := diagnosis(site.user)["seen"]).get("Fleet") and told)
    assert seen["Admission"].startswith("available (v1beta1)")


def test_every_fix_has_a_scenario():
    staged = {fixes._FIXES[case.reason] for case in SCENARIOS}
    assert not {each.__name__ for each in fixes._FIXES.values() if each not in staged}
