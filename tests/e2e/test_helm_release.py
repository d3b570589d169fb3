"""The chart and the plain manifests, on a real API server that starts without Ballast's CRD."""

import json
import re
import shutil

import pytest
import yaml

from ballast.demo.api import RequestFailed, path_of
from ballast.demo.control_plane import definitions
from ballast.demo.processes import BALLAST, LOOPBACK, free_port
from ballast.model.names import REFRESH, REPLICAS_VARIABLE, SKIP_RECONCILE
from ballast.views.crd import manifest
from tests.generated.chart import CHART, ROOT, rendered
from tests.support.api import Client
from tests.support.control_plane import ControlPlane
from tests.support.peers import peer
from tests.support.rbac import token_of
from tests.support.waiting import eventually

CRD = path_of("customresourcedefinitions", "shardpolicies.ballast.dev")
UNPACED = {"maxPerInterval": 100, "settleSeconds": 0, "cooldownSeconds": 0}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plane")
    argo_only = [each for each in definitions() if each["spec"]["group"] == "argoproj.io"]
    with ControlPlane(folder, crds=argo_only) as running:
        yield running
    shutil.rmtree(folder / "etcd")


@pytest.fixture(autouse=True)
def without_the_crd(plane):
    plane.api.delete(CRD)
    eventually(lambda: plane.api.find(CRD) is None)
    shutil.rmtree(plane.folder / "home", ignore_errors=True)


@pytest.fixture
def helm(plane, argocd):
    def run(*args, values=None, namespace=argocd.namespace):
        flags = ["--values=-"] if values else []
        done = plane.run("helm", *args, *flags, namespace=namespace, stdin=json.dumps(values))
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def start_pod(argocd, new_proxy, start_operator):
    """The Deployment's container as a process: its arguments, environment, user and token.

    Only its addresses change, to loopback. No request may have been forbidden by the test's end.
    """
    proxies = []

    def start():
        pod = argocd.get("deployments", "ballast")["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        user = re.search(r"USER (\d+)", (ROOT / "deploy/Dockerfile").read_text())[1]
        fields = {"metadata.namespace": argocd.namespace, "metadata.name": f"pod-{len(proxies)}"}
        env = {e["name"]: fields[e["valueFrom"]["fieldRef"]["fieldPath"]] for e in container["env"]}
        command, *args = (re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], a) for a in container["args"])
        assert command == "run"
        args.remove(f"--listen=:{container['ports'][0]['containerPort']}")
        args = [re.sub(r"=:\d+$", lambda _: f"={LOOPBACK}:{free_port()}", each) for each in args]
        proxies.append(new_proxy(token_of(argocd, pod["serviceAccountName"])))
        program = [
            *("env", "-i", "HOME=/nonexistent", *(f"{key}={text}" for key, text in env.items())),
            *(peer("unshare"), f"--map-user={user}", f"--map-group={user}", *BALLAST),
        ]
        operator = start_operator(*args, kubeconfig=proxies[-1].kubeconfig, program=program)
        operator.wait_for(container["livenessProbe"]["httpGet"]["path"])
        return operator.wait_for(container["readinessProbe"]["httpGet"]["path"]), proxies[-1]

    yield start
    assert not [(r.method, r.path) for each in proxies for r in each.seen() if r.status == 403]


def assert_admitted_as_restricted(plane, argocd):
    def enforce(level):
        labels = {"pod-security.kubernetes.io/enforce": level}
        plane.api.patch(path_of("namespaces", argocd.namespace), {"metadata": {"labels": labels}})

    def create(spec):
        return argocd.create("pods", {"metadata": {"name": "trial"}, "spec": spec}, dryRun="All")

    def refuses(spec):
        try:
            return not create(spec)
        except RequestFailed as error:
            return "PodSecurity" in str(error)

    pod = argocd.get("deployments", "ballast")["spec"]["template"]["spec"]
    enforce("restricted")
    eventually(lambda: refuses(pod | {"securityContext": {}}))
    assert create(pod)["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    enforce(None)
    eventually(lambda: not refuses(pod | {"securityContext": {}}))


def assert_the_documented_admission_policy_allows_only_the_shard(plane, argocd, kubectl):
    text = (ROOT / "docs/guides/security.md").read_text().split("```yaml")[1].split("```")[0]
    kubectl("apply", "-f-", stdin=text.replace(":argocd:", f":{argocd.namespace}:"))
    argocd.create("secrets", {"metadata": {"name": "repository"}, "data": {"url": "eA=="}})

    as_ballast = Client(plane.url, plane.certificate, token_of(argocd, "ballast"))

    def denied(secret, **data):
        try:
            as_ballast.patch(argocd.path("secrets", secret), {"data": data}, dryRun="All")
        except RequestFailed as error:
            assert "only data.shard" in str(error)
            return True
        return False

    eventually(lambda: denied("c0", config="e30="))
    assert denied("c0", config=None) and denied("repository", shard="MA==")
    assert not denied("c0", shard="OQ==") and not denied("c0", shard=None)

    path = argocd.path("applications", argocd.apps()[0]["metadata"]["name"])
    as_ballast.patch(path, {"metadata": {"annotations": {REFRESH: "hard"}}}, dryRun="All")
    for change in (
        {"spec": {"project": "other"}},
        {"operation": {"sync": {}}},
        {"metadata": {"annotations": {SKIP_RECONCILE: "true"}}},
        {"metadata": {"finalizers": ["resources-finalizer.argocd.argoproj.io"]}},
    ):
        with pytest.raises(RequestFailed, match="Ballast may change"):
            as_ballast.patch(path, change, dryRun="All")


def test_a_release_from_install_to_uninstall(plane, argocd, helm, kubectl, ballast, start_pod):
    argocd.install(shards=3)
    argocd.add_clusters({f"c{n}": 2 for n in range(6)}, shard=0)
    helm("lint", "--strict", CHART)
    spec = {"mode": "Observe", "adoptExisting": True, "moves": UNPACED}
    spec["discovery"] = {"allowOverrides": True}
    notes = helm("install", "ballast", CHART, values={"policy": {"spec": spec}})
    assert "It only observes" in notes
    assert_admitted_as_restricted(plane, argocd)

    versions = argocd.versions()
    operator, _ = start_pod()
    eventually(lambda: set(argocd.published().values()) == {0, 1, 2})
    assert argocd.versions() == versions
    assert argocd.get("leases", "ballast")["spec"]["holderIdentity"] == "pod-0"

    # Helm grants the right before it changes the policy, so the running pod is never refused.
    upgrade = ("upgrade", "ballast", CHART, "--reset-then-reuse-values")
    notes = helm(*upgrade, "--set", "policy.spec.mode=Apply")
    assert "MOVING" in notes and "100 every 60 seconds" in notes
    eventually(lambda: argocd.loads() == {0: 4, 1: 4, 2: 4})
    assert_the_documented_admission_policy_allows_only_the_shard(plane, argocd, kubectl)

    ballast("drain", 2)
    ballast("override", "c0", "load=3")
    argocd.set_policy(shardSettings=[{"shard": 0, "weights": {"passing": 11}}])
    eventually(lambda: 2 not in argocd.shards().values())
    assert operator.stop() == 0
    shards = argocd.shards()
    helm(*upgrade, "--set", "log.format=json")
    operator, _ = start_pod()
    eventually(lambda: operator.metric("ballast_shard_draining", shard=2) == 1)
    assert operator.metric("ballast_shard_load") == 13
    assert operator.metric("ballast_shard_weight", shard=0) == 11
    assert operator.metric("ballast_clusters_held", reason="HandSet") == 0
    assert operator.stop() == 0
    assert all(json.loads(line)["message"] for line in operator.log().splitlines())

    helm("uninstall", "ballast")
    assert not argocd.items("shardpolicies") and not argocd.items("roles")
    assert argocd.find("configmaps", "ballast-state") and argocd.shards() == shards


def test_every_feature_has_its_rights_and_two_releases_keep_apart(
    plane, argocd, new_argocd, helm, start_pod
):
    argocd.install(shards=3)
    argocd.configure("argocd-cmd-params-cm", {"application.namespaces": "team-*"})
    argocd.add_clusters({f"c{n}": 2 for n in range(6)})
    scaling = {"mode": "Auto", "minShards": 2, "maxShards": 2, "targetLoadPerShard": 10_000_000}
    spec = {
        "moves": UNPACED | {"nudge": True},
        "weights": {"nodeLabel": "size"},
        "scaling": scaling,
    }
    values = {
        "policy": {"spec": spec},
        "rbac": {"applicationsInAnyNamespace": True, "scalableNames": [argocd.controller.name]},
        "dns": {"enabled": True, "weightScale": 256},
        "networkPolicy": {"enabled": True},
    }
    other = new_argocd()
    helm("install", "ballast", CHART, values=values)
    helm("install", "ballast", CHART, values=values, namespace=other.namespace)
    helm("uninstall", "ballast", namespace=other.namespace)
    second = plane.run("helm", "install", "again", CHART, namespace=argocd.namespace)
    assert second.returncode and "cannot be imported" in second.stderr

    argocd.set_policy(adoptExisting=True)
    argocd.edit_cluster("c0", shard=2)
    _, proxy = start_pod()
    eventually(lambda: proxy.seen("PATCH", "/applications/"))

    def resized():
        argocd.mark_reconciled()
        return argocd.controller.workload()["spec"]["replicas"] == 2

    eventually(resized, interval=1)
    argocd.controller.roll()
    eventually(lambda: set(argocd.shard_configmaps()) == {0, 1} and argocd.events("Resized"))
    assert proxy.seen("WATCH", "^/api/v1/nodes") and proxy.seen("WATCH", "/appprojects")

    def may(verb, resource, namespace=argocd.namespace):
        as_ballast = f"--as=system:serviceaccount:{argocd.namespace}:ballast"
        asked = plane.run("kubectl", "auth", "can-i", verb, resource, as_ballast, "-n", namespace)
        return asked.stdout.strip() == "yes"

    assert may("update", "configmaps/ballast-state") and not may("update", "configmaps/argocd-cm")
    assert not may("list", "secrets", other.namespace)


def test_an_older_crd_costs_the_policy_nothing_and_is_reported_until_the_documented_step(
    argocd, plane, helm, kubectl, start_pod
):
    old = manifest()
    schema = old["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    del schema["properties"]["spec"]["properties"]["moves"]["properties"]["pinsPerSecond"]
    argocd.install(shards=2)
    helm("install", "ballast", CHART, "--set", "policy.spec.moves.pinsPerSecond=7")
    start_pod()
    eventually(lambda: argocd.holds("Ready"))
    plane.api.patch(CRD, {"spec": old["spec"]}, fieldManager="helm")
    eventually(lambda: "pinsPerSecond" not in argocd.items("shardpolicies")[0]["spec"]["moves"])
    argocd.add_cluster("new")
    assert (
        "spec.moves.pinsPerSecond" in eventually(lambda: argocd.events("OutdatedCRD"))[0]["message"]
    )
    eventually(lambda: argocd.shards()["new"] is not None)

    kubectl("apply", "--server-side", "--force-conflicts", "-f-", stdin=helm("show", "crds", CHART))
    eventually(lambda: argocd.status().get("clusters") == 1)
    assert argocd.items("shardpolicies")[0]["spec"]["moves"]["pinsPerSecond"] == 7


def test_an_upgrade_turns_on_the_nudge_that_an_earlier_crd_stored_as_off(argocd, helm, tmp_path):
    def nudge():
        return argocd.items("shardpolicies")[0]["spec"]["moves"]["nudge"]

    earlier = shutil.copytree(CHART, tmp_path / "earlier")
    for name, old, new in (
        ("crds/shardpolicies.yaml", r"(nudge:.*?default:) true", r"\1 false"),
        ("templates/shardpolicy.yaml", r"\nspec: [^\n]*", r"\nspec: {}"),
    ):
        text = (earlier / name).read_text()
        (earlier / name).write_text(re.sub(old, new, text, count=1, flags=re.DOTALL))
    helm("install", "ballast", earlier)
    assert not nudge()
    upgrade = ("upgrade", "ballast", CHART, "--reset-then-reuse-values")
    helm(*upgrade)
    assert nudge()
    # The runbook's way to suspend leaves nothing for a later upgrade to conflict with.
    for suspend in ("true", "false"):
        helm(*upgrade, "--set", f"policy.spec.suspend={suspend}")


def test_the_check_before_an_uninstall_refuses_under_a_ceiling_and_names_the_way_out(
    plane, argocd, helm, ballast
):
    argocd.install(shards=3, env={REPLICAS_VARIABLE: "32"})
    argocd.add_cluster("a", apps=1)
    argocd.edit_cluster("a", manager="ballast", shard=2)
    helm("install", "ballast", CHART, "--set", "policy.spec.scaling.ceiling=32")
    pod = yaml.safe_load(helm("get", "hooks", "ballast"))["spec"]["template"]["spec"]
    its_own = plane.kubeconfig(argocd.namespace, token_of(argocd, pod["serviceAccountName"]))
    check = pod["containers"][0]["args"]
    refusal = " ".join(ballast(*check, kubeconfig=its_own, code=1).err.split())
    assert "remove spec.scaling.ceiling" in refusal and "variable set to 3" in refusal

    argocd.controller.scale(3)
    ballast(*check, kubeconfig=its_own, code=0)
    assert argocd.shards() == {"a": 2}


def test_the_plain_manifests_work_in_another_namespace(argocd, kubectl, start_pod, tmp_path):
    deploy = shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    kustomization = yaml.safe_load((deploy / "kustomization.yaml").read_text())
    kustomization["namespace"] = argocd.namespace
    (deploy / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    argocd.install(shards=2)
    argocd.add_clusters({"a": 1, "b": 1})
    kubectl("apply", "--server-side", "-f", deploy / "crd.yaml")
    kubectl("wait", "--for=condition=Established", "crd/shardpolicies.ballast.dev")
    kubectl("apply", "--server-side", "-k", deploy)
    start_pod()
    eventually(lambda: set(argocd.shards().values()) <= {0, 1} and argocd.holds("Ready"))


def test_a_fraction_can_be_given_with_set(argocd, helm):
    fractions = "policy.spec.load.cachedObjects=0.01,policy.spec.load.resources=1e-7"
    helm("install", "ballast", CHART, "--set", fractions, "--set", "policy.spec.load.perCluster=2")
    (policy,) = argocd.items("shardpolicies")
    wanted = {"cachedObjects": 0.01, "resources": 1e-7, "perCluster": 2}
    assert wanted.items() <= policy["spec"]["load"].items()


def dns_protocols(argocd, port=53):
    """Those that the Service takes on this port, and that the pod has a port for."""
    (container,) = argocd.get("deployments", "ballast")["spec"]["template"]["spec"]["containers"]
    declared = {(each["name"], each["protocol"]) for each in container["ports"]}
    return {
        each["protocol"]
        for each in argocd.get("services", "ballast")["spec"]["ports"]
        if each["port"] == port and (each["targetPort"], each["protocol"]) in declared
    }


def service_and_deployment(argocd, **dns):
    objects = rendered({"dns": dns}, argocd.namespace)
    return [objects["Service"], objects["Deployment"]]


def test_a_client_side_apply_turns_dns_on_for_both_protocols(argocd, kubectl):
    for enabled in (False, True, False, True):
        manifests = service_and_deployment(argocd, enabled=enabled)
        kubectl("apply", "-f-", stdin=yaml.safe_dump_all(manifests))
        assert not enabled or dns_protocols(argocd) == {"TCP", "UDP"}


def test_the_documented_step_restores_a_port_that_a_client_side_apply_lost(argocd, kubectl):
    service, deployment = before = service_and_deployment(argocd)
    del service["spec"]["ports"][1:]
    del deployment["spec"]["template"]["spec"]["containers"][0]["ports"][1:]
    kubectl("apply", "-f-", stdin=yaml.safe_dump_all(before))
    for port in (53, 5353):
        after = yaml.safe_dump_all(service_and_deployment(argocd, enabled=True, port=port))
        kubectl("apply", "-f-", stdin=after)
        assert dns_protocols(argocd, port) != {"TCP", "UDP"}
        kubectl("apply", "--server-side", "--force-conflicts", "-f-", stdin=after)
        assert dns_protocols(argocd, port) == {"TCP", "UDP"}
        kubectl("apply", "-f-", stdin=after)
        assert dns_protocols(argocd, port) == {"TCP", "UDP"}
