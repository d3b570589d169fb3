"""`ballast doctor` on files, and the problems that it shares with the operator."""

import json
import shlex

import pytest
from msgspec.structs import replace

from ballast.demo.argocd import server_of
from ballast.model.names import FALSE_PIN, LOCAL_SERVER
from ballast.model.objects import Ref
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import Scrape
from ballast.views.whatif import diagnosis_text
from ballast.whatif.doctor import diagnose
from ballast.whatif.evidence import LiveFacts, Shell
from tests.generated.chart import ROOT
from tests.support.leaks import leaks
from tests.support.objects import app, configmap, read, secret, workload
from tests.support.resizing import AutoWorld
from tests.support.sharing import SharingWorld
from tests.support.world import START, World, even

CASES = ROOT / "tests/data/cases"
NOTHING_KNOWN = LiveFacts()


def examined(snapshot, live=NOTHING_KNOWN, shell=None):
    return diagnose(snapshot, live, shell or Shell("argocd"), START)


def finding(diagnosis, reason):
    (found,) = (each for each in diagnosis.findings if each.reason == reason)
    return found


def made_by(kind="", manager="", annotations=None, name="prod", **data):
    document = secret(name, annotations, **data)
    document["metadata"] |= {
        "uid": f"uid-{name}",
        "ownerReferences": [{"kind": kind, "name": "source"}] if kind else [],
        "managedFields": [{"manager": manager, "fieldsV1": {"f:data": {"f:config": {}}}}],
    }
    return document


@pytest.mark.parametrize(
    ("case", "code", "reasons", "fix"),
    [
        ("orphan", 1, ["ReplicaMismatch", "NoOwner"], "ARGOCD_CONTROLLER_REPLICAS=2"),
        ("argocd-2.10.0", 1, ["UnsupportedVersion"], "2.10.1 or later"),
        ("count-unreadable", 1, ["NoShardCount"], "ARGOCD_CONTROLLER_REPLICAS=3"),
        ("dynamic-switch-missing", 1, ["ShardingNotInEffect"], "DISTRIBUTION=true"),
        ("algorithm-not-wired", 0, ["ArgoSettingIgnored"], '"key":"controller.sharding.algorithm"'),
        ("near-miss-pins", 0, ["FalsePin", "FalsePin", "HandSetPins"], '{"shard":"1"}'),
    ],
)
def test_each_finding_has_its_evidence_and_its_fix(ballast, case, code, reasons, fix):
    diagnosis = ballast("doctor", CASES / f"{case}.yaml", "-o", "json", code=code).json()
    findings = diagnosis["findings"]
    assert (diagnosis["ok"], [each["reason"] for each in findings]) == (not code, reasons)
    assert all(each["evidence"] and each["fix"] for each in findings)
    assert any(fix in line for each in findings for line in each["fix"])


def test_a_sound_fleet_passes_and_what_a_file_cannot_show_is_said(ballast):
    objects = [
        workload(),
        made_by(),
        app("a", server=server_of("prod")),
        configmap("argocd-cm", {}),
    ]
    result = ballast("doctor", "-", stdin=json.dumps(objects))
    assert result.out.endswith("Nothing would keep Ballast from working.\n")
    assert "Not checked: rights, the CRD and admission" in result.out and not leaks(result.out)


@pytest.mark.parametrize(
    "file", [ROOT / "tests/data/fleet.yaml", CASES / "argocd-cluster-stats.txt"]
)
def test_a_file_without_the_controller_is_sent_to_plan(ballast, file):
    assert "give this file to `ballast plan`" in ballast("doctor", file, code=2).err


@pytest.mark.parametrize(
    ("document", "severity", "fix"),
    [
        (made_by("ExternalSecret"), "error", "patch externalsecret/source"),
        (made_by("SealedSecret"), "error", "sealedsecrets.bitnami.com/patch=true"),
        (made_by(manager="externalsecrets.external-secrets.io/prod"), "note", "managedFields"),
        (made_by(manager="Terraform"), "note", "ignore_changes"),
        (made_by("VaultStaticSecret"), "note", "managedFields"),
    ],
)
def test_a_writer_that_will_undo_the_shard_is_named(document, severity, fix):
    found = finding(examined(read(workload(), document)), "WillBeUndone")
    assert found.severity == severity and fix in "\n".join(found.fix)
    assert "Secret prod has no data.shard" in found.evidence[0]


@pytest.mark.parametrize(
    "objects",
    [
        [made_by(manager="argocd-server")],
        [made_by("SealedSecret", annotations={"sealedsecrets.bitnami.com/patch": "true"})],
        [made_by("ExternalSecret", annotations={"ballast.dev/enabled": "false"})],
        [made_by("ExternalSecret", shard=1)],
        [made_by("ExternalSecret"), configmap("ballast-admission", {})],
    ],
    ids=["a plain writer", "told to keep it", "opted out", "hand-set", "held at admission"],
)
def test_a_secret_that_is_safe_or_never_written_gets_no_warning(objects):
    diagnosis = examined(read(workload(), *objects))
    assert diagnosis.ok and "WillBeUndone" not in diagnosis_text(diagnosis)


def test_admission_is_offered_only_where_the_api_server_has_it():
    snapshot = read(workload(), made_by("ExternalSecret"))
    texts = [diagnosis_text(examined(snapshot, LiveFacts(admission_api=v))) for v in ("v1", "")]
    assert ["admission.enabled=true" in text for text in texts] == [True, False]
    assert "has no MutatingAdmissionPolicy" in texts[1]


def test_observe_mode_reports_what_doctor_does_and_so_does_apply():
    world = World(3, mode="Observe")
    for name in ("a", "b"):
        world.add(name, apps=1, made_from=Ref("ExternalSecret", name))
    world.run()
    told = finding(examined(world.snapshot()), "WillBeUndone")
    assert world.problems("WillBeUndone") == [f"{told.about}: {told.message}"]
    assert "owns a, b" in told.message and world.report.holds("Degraded")
    world.set_policy(mode="Apply")
    assert world.run().holds("Degraded") and world.problems("WillBeUndone")
    assert finding(examined(world.snapshot()), "WillBeUndone").severity == "error"


def test_observe_mode_reports_a_cluster_that_no_pod_owns():
    world = World(2, mode="Observe")
    world.add("lost", apps=1, shard=-1)
    world.run()
    assert "no pod owns lost" in world.problems("NoOwner")[0]


def test_two_owners_and_none_are_found_at_the_first_look():
    world = even(2)
    world.scrape({0: ["c0", "c1"], 1: ["c1", "c3"]})
    diagnosis = examined(world.snapshot())
    assert finding(diagnosis, "TwoOwners").evidence[-1].endswith("Applications: 0, 1")
    assert finding(diagnosis, "Unclaimed").about.name == "c2" and not diagnosis.ok
    world.step()
    assert not world.problems("TwoOwners")


def test_metrics_out_of_reach_are_advice():
    world = even(2)
    world.scrapes[world.pod(1).name] = Scrape(failures=3, error="connection refused")
    assert not world.run().holds("Degraded")
    assert "connection refused" in world.problems("MetricsUnreachable")[0]


def test_an_estimate_gets_a_lower_bound_and_no_command_that_sets_it():
    limited = workload()
    limited["spec"]["template"]["spec"]["containers"][0]["resources"] = {
        "limits": {"memory": "200Mi"}
    }
    apps = [app(f"a{n}", server=server_of("prod")) for n in range(200)]
    found = finding(examined(read(limited, made_by(), *apps)), "OverCapacity")
    assert "limit to at least" in found.message and not found.fix


def fix_of(world, reason, live=NOTHING_KNOWN):
    return "\n".join(finding(examined(world.snapshot(), live), reason).fix)


def test_a_crash_that_is_not_for_memory_is_sent_to_the_log():
    world = even(2)
    world.set_pod(1, ready=False, crash="Error")
    assert fix_of(world, "ShardCrashed").endswith(f"logs pod/{world.pod(1).name} --previous")


def test_a_pod_without_a_limit_is_not_given_one():
    world = even(2)
    world.set_pod(1, ready=False, crash="OOMKilled")
    assert "limits" not in fix_of(world, "NodeMemory")
    assert "no limit" in finding(examined(world.snapshot()), "NodeMemory").message


@pytest.mark.parametrize(
    ("mode", "immutable", "told"),
    [("Observe", False, True), ("Apply", True, True), ("Apply", False, False)],
)
def test_a_shard_past_the_count_is_told_unless_ballast_mends_it(mode, immutable, told):
    world = World(3, mode=mode)
    world.add("lost", apps=1, shard=7, immutable=immutable)
    world.step()
    said = "there is no shard 7, so Argo CD runs lost on shard 0"
    assert any(said in each for each in world.problems("NoSuchShard")) == told


def test_a_shard_past_the_count_gets_one_that_exists():
    found = finding(examined(read(workload(), made_by(shard=7))), "NoSuchShard")
    assert int(json.loads(shlex.split(found.fix[0])[-1])["stringData"]["shard"]) in range(3)


def test_a_count_that_disagrees_comes_first_and_each_orphan_once():
    world = World(1, mode="Observe")
    for number in range(9):
        world.add(f"c{number}", apps=1)
    world.edit_workload(1, 3)
    world.start_pod(0)
    world.scrape({0: []})
    first, *others = examined(world.snapshot()).findings
    assert first.reason == "ReplicaMismatch" and first.fix[0].endswith("--replicas=3")
    orphans = [each for each in others if each.reason in ("NoOwner", "Unclaimed")]
    assert len({each.about for each in orphans}) == len(orphans) > 0


def test_a_pin_that_a_manifest_sets_is_not_offered_for_adoption():
    world = World(3)
    world.add("typed", apps=1, shard=1)
    assert "adoptExisting=true" in fix_of(world, "HandSetPins")
    world.add("charted", apps=1, shard=1, shard_declared=True)
    assert fix_of(world, "HandSetPins").startswith("# Remove shard from the manifest of charted")
    assert "adoptExisting" not in fix_of(world, "HandSetPins")


def test_a_ceiling_is_not_put_in_effect_by_the_fix_for_something_else():
    world = World(3, scaling={"ceiling": 12})
    world.add("a", apps=1)
    world.edit_workload(3, 4)
    assert "REPLICAS=3" in fix_of(world, "ReplicaMismatch")


def test_a_ceiling_waits_for_every_record():
    world = World(3, scaling={"ceiling": 12})
    world.add("a", apps=1)
    assert "# Wait until" in fix_of(world, "CeilingNotInEffect")
    world.run()
    warning, command, _ = fix_of(world, "CeilingNotInEffect").splitlines()
    assert "without admission" in warning and command.endswith("REPLICAS=12")


@pytest.mark.parametrize(
    ("algorithm", "shard", "warned"),
    [("legacy", {}, False), ("round-robin", {}, True), ("round-robin", {"shard": 1}, False)],
)
def test_a_secret_for_the_local_cluster_may_move_unrecorded_clusters(algorithm, shard, warned):
    controller = workload(env={"ARGOCD_CONTROLLER_SHARDING_ALGORITHM": algorithm})
    snapshot = read(controller, made_by(**shard), app("a", server=LOCAL_SERVER))
    assert ("# Wait until" in finding(examined(snapshot), "LocalCluster").fix[0]) == warned


def test_missing_rights_are_granted_for_all_that_the_live_policy_asks():
    split = [{"server": "https://a,b.invalid", "shards": [0, 1]}]
    world = World(2, moves={"nudge": True}, split=split)
    answer = 'applications "a" is forbidden: User "ballast" cannot patch resource'
    refused = LiveFacts((Problem(Cause.NUDGE_REFUSED, Ref("Application", "a"), answer),))
    words = shlex.split(fix_of(world, "NudgeRefused", refused).splitlines()[-1])
    assert "policy.spec.moves.nudge=true" in words and words[-2] == "--set-json"
    assert json.loads(words[-1].removeprefix("policy.spec.split=")) == split


def test_a_halt_does_not_hide_the_other_findings():
    unsharded = workload(env={"ARGOCD_CONTROLLER_REPLICAS": "1"})
    diagnosis = examined(read(unsharded, made_by("ExternalSecret")))
    errors = [each.reason for each in diagnosis.findings if each.severity == "error"]
    assert errors == ["ShardingNotInEffect", "WillBeUndone"]


def test_no_shard_is_called_invalid_by_a_count_that_is_only_assumed(ballast):
    case = CASES / "workload-for-each-shard.yaml"
    findings = ballast("doctor", case, "-o", "json", code=1).json()["findings"]
    assert [each["reason"] for each in findings] == ["AmbiguousWorkload", "HandSetPins"]


def test_a_file_without_pods_tells_of_no_rollout():
    status = {"observedGeneration": 1, "currentRevision": "old", "updateRevision": "new"}
    snapshot = read(workload() | {"status": status}, made_by())
    assert "RollingOut" not in diagnosis_text(examined(snapshot))
    assert "RollingOut" in diagnosis_text(examined(snapshot, LiveFacts(connected=True)))


def test_each_false_pin_is_mended_by_itself_and_on_the_secret_that_has_it():
    sound = made_by(name="a", server=server_of("prod"))
    faulty = made_by(name="b", server=server_of("prod"), annotations={FALSE_PIN: "1"}, shard="1\n")
    findings = examined(read(workload(), sound, faulty)).findings
    (number,), (annotation,) = (each.fix for each in findings if each.reason == "FalsePin")
    assert "secret/b" in number and '{"shard":"1"}' in number
    assert "secret/b" in annotation and FALSE_PIN in annotation


def test_the_proxy_is_granted_only_for_the_problem_that_comes_from_its_refusal():
    mine, operators = (
        Problem(Cause.METRICS_UNREACHABLE, Ref("Pod", "p"), message, advice=True)
        for message in ("refused", "no answer")
    )
    live = LiveFacts((mine, operators), proxy_refusal=mine)
    findings = examined(even(2).snapshot(), live).findings
    fixes = ["\n".join(each.fix) for each in findings if each.reason == "MetricsUnreachable"]
    assert ["pods/proxy" in each for each in fixes] == [True, False]


def test_pods_are_restarted_only_for_a_setting_that_was_edited_after_they_started():
    world = even(2)
    world.configure("argocd-cm", {"timeout.reconciliation": "60s"}, edited_at=START + 1)
    assert "rollout restart" in fix_of(world, "ArgoSettingUnknown")
    for shard in (0, 1):
        world.set_pod(shard, container=replace(world.pod(shard).container, scripted=True))
    assert "rollout restart" not in fix_of(world, "ArgoSettingUnknown")


def test_a_name_stays_one_word_and_a_fix_goes_to_the_cluster_that_was_examined():
    name = "a; touch $(x) 'b'"
    snapshot = read(workload(), made_by("SealedSecret", name=name, server="https://a.invalid"))
    (fix,) = finding(examined(snapshot, shell=Shell("cd", "my prod")), "WillBeUndone").fix
    words = ["kubectl", "-n", "cd", "--context", "my prod", "annotate", f"secret/{name}"]
    assert shlex.split(fix)[:-1] == words


def test_a_long_diagnosis_stays_short_as_text():
    names = [f"c{number}" for number in range(300)]
    secrets = [made_by("ExternalSecret", name=name, shard="x") for name in names]
    diagnosis = examined(read(workload(), *secrets))
    assert len(diagnosis.findings) > 300 and len(diagnosis_text(diagnosis).splitlines()) < 100


@pytest.mark.parametrize("label", ["app.kubernetes.io/instance", "example.com/tracked-by"])
def test_merge_is_never_advised_for_a_secret_that_argo_cd_would_then_prune(label):
    tracked = made_by("ExternalSecret")
    tracked["metadata"]["labels"][label] = "clusters"
    settings = configmap("argocd-cm", {"application.instanceLabelKey": "example.com/tracked-by"})
    found = finding(examined(read(workload(), tracked, settings)), "WillBeUndone")
    assert all(line.startswith("#") for line in found.fix) and "prune" in found.fix[0]
    assert "Merge" not in found.message


def test_the_cluster_external_secret_is_patched_where_there_is_one():
    live = LiveFacts(external_owners={"source": "all"})
    found = finding(examined(read(workload(), made_by("ExternalSecret")), live), "WillBeUndone")
    assert "patch clusterexternalsecret/all" in found.fix[1] and "SecretSpec" in found.fix[1]


def test_a_pod_is_restarted_only_if_all_its_clusters_are_stalled():
    world = even(2)
    world.edit_apps("c1", reconciled_at=START - 3600)
    assert not fix_of(world, "Stalled")
    world.edit_apps("c3", reconciled_at=START - 3600)
    fixes = {each.fix for each in examined(world.snapshot()).findings if each.reason == "Stalled"}
    assert fixes == {(f"kubectl -n argocd delete pod/{world.pod(1).name}",)}


@pytest.mark.parametrize("ours", [True, False])
def test_the_fix_for_a_wrong_owner_leaves_the_shard_with_whoever_set_it(ours):
    world = World(2)
    world.add("a", apps=1, shard=1, ours=ours, settings={"enabled": str(ours).lower()})
    world.run()
    world.scrape({0: ["a"], 1: []})
    last = fix_of(world, "WrongOwner").splitlines()[-1]
    assert ("--field-manager=ballast" in last) is ours
    assert ('{"shard":null}' if ours else '{"shard":"1"}') in last


def test_a_pod_that_has_just_got_a_stalled_cluster_is_not_restarted():
    world = World(2, shardSettings=[{"shard": 0, "drain": True}])
    world.add("a", apps=1, shard=0, ours=True)
    world.edit_apps("a", reconciled_at=START - 3600)
    world.run()
    assert world.shards() == {"a": 1} and not fix_of(world, "Stalled")


def test_a_healthy_rollout_is_waited_for():
    world = even(2)
    world.edit_workload(2, 2)
    assert "rollout status statefulset/" in fix_of(world, "RollingOut")


def test_no_command_changes_a_workload_that_argocd_operator_would_change_back():
    owned = workload("operator", env={"ARGOCD_CONTROLLER_SHARD": "0"})
    owned["metadata"]["ownerReferences"] = [{"kind": "ArgoCD", "name": "example"}]
    (line,) = finding(examined(read(owned)), "ShardingNotInEffect").fix
    assert line.startswith("# Remove ARGOCD_CONTROLLER_SHARD") and "spec.controller.env" in line


def test_a_file_of_one_namespace_gets_a_note_if_argo_cd_reads_others(ballast):
    assert (
        "also takes Applications from team-*"
        in ballast("plan", CASES / "one-namespace-dump.yaml").err
    )


def test_a_quoted_number_in_a_pods_status_is_read():
    template = workload()["spec"]["template"]
    name = "argocd-application-controller"
    status = {"containerStatuses": [{"name": name, "restartCount": "14"}]}
    metadata = template["metadata"] | {"name": f"{name}-0"}
    pod = {"kind": "Pod", "metadata": metadata, "spec": template["spec"], "status": status}
    assert read(workload(), pod).pods[0].pod.restarts == 14


@pytest.mark.parametrize(
    "answer",
    [
        "403 Forbidden: by admission webhook 'deny.example.com'",
        '403 Forbidden: configmaps "a" is forbidden: exceeded quota: full',
        "422 Invalid",
    ],
)
def test_no_right_is_granted_for_a_refusal_that_has_another_cause(answer):
    refusal = Problem(Cause.WRITE_REFUSED, Ref("Secret", "c0"), f"it was refused ({answer})")
    assert not fix_of(even(2), "WriteRefused", LiveFacts((refusal,)))


def test_a_sidecar_that_is_left_over_is_to_be_removed_and_no_object_edited():
    world = SharingWorld().share()
    world.set_policy(split=[])
    world.run(600)
    found = finding(examined(world.snapshot()), "SplitWaiting")
    assert "Remove the sidecar, with its volume" in found.message and not found.fix


def test_a_count_that_helm_sets_too_is_told_before_any_resize():
    world = AutoWorld(2, apps=3, scaling={})
    world.change_workload(installer="helm")
    assert "live count" in finding(examined(world.snapshot()), "CountInManifest").message


def test_a_pin_that_was_meant_is_kept_while_sharding_is_not_yet_in_effect():
    unsharded = workload(env={"ARGOCD_CONTROLLER_REPLICAS": "1"})
    (line,) = finding(examined(read(unsharded, made_by(shard="2\n"))), "FalsePin").fix
    assert '{"shard":"2"}' in line and '"ballast.dev/pin":"2"' in line
