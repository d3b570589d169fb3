"""The commands that mend a problem. Where it takes a person's choice, they open the object."""

import json
import shlex
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ballast.model import names
from ballast.model.objects import ClusterSecret, Container, Ref, Workload
from ballast.model.placement import Algorithm
from ballast.model.problems import Cause, Problem
from ballast.model.report import Restriction
from ballast.model.snapshot import ArgoSettings
from ballast.model.words import dotted
from ballast.planning.decide.clusters.undoing import Undoer
from ballast.planning.decide.shards.health import OOM_KILLED
from ballast.planning.decide.shards.topology import OLDEST_VERSION
from ballast.planning.whatif.doctor import access
from ballast.planning.whatif.doctor.evidence import undone_with
from ballast.planning.whatif.doctor.patient import Patient

Fix = Callable[[Problem, Patient], Iterator[str]]
_EDITABLE = ("Secret", "ConfigMap", "StatefulSet", "Deployment", "ShardPolicy", "Node")
_IN_GIT = "# If Helm or Git manages these objects, make the same change there."


def _once_recorded(patient: Patient) -> Iterator[str]:
    """Before a change to what Argo CD computes the shard of an unrecorded cluster from."""
    if any(not secret.shard_text for _, secret in patient.secrets.values()):
        yield "# Wait until Ballast has recorded every cluster's shard, or this moves clusters."


def _resized(workload: Workload, shards: int, patient: Patient) -> Iterator[str]:
    shell, controller = patient.shell, patient.snapshot.controller
    if workload.owner:
        sharding = {"sharding": {"enabled": True, "replicas": shards}}
        yield shell.patch(
            Ref("argocds.argoproj.io", workload.owner), {"spec": {"controller": sharding}}
        )
        return
    if not (controller and controller.dynamic):
        policy = patient.snapshot.policy
        ceiling = policy.spec.scaling.ceiling if policy else None
        # A ceiling that is not yet in effect would leave unrecorded clusters without an owner.
        held = ceiling and controller and controller.count == ceiling
        count = max(shards, ceiling) if ceiling and held else shards
        yield shell.kubectl("set env", workload.ref, f"{names.REPLICAS_VARIABLE}={count}")
    if workload.replicas != shards:
        yield shell.kubectl("scale", workload.ref, f"--replicas={shards}")
    yield _IN_GIT


def _count(problem: Problem, patient: Patient) -> Iterator[str]:
    """Makes the variable, the replicas and the running pods agree."""
    if (controller := patient.snapshot.controller) is None:
        yield "# Find Argo CD's namespace, and name it with -n:"
        label = "app.kubernetes.io/name=argocd-application-controller"
        yield patient.shell.run("kubectl", "get", "statefulsets,deployments", "-A", "-l", label)
        return
    workload, shell = controller.workload, patient.shell
    if problem.reason is Cause.ONE_SHARD:
        yield from _resized(workload, max(2, patient.report.recommended_shards or 0), patient)
    elif controller.one_identity and workload.ref.kind == "Deployment":
        yield shell.kubectl("set env", workload.ref, f"{names.DYNAMIC_VARIABLE}=true")
    elif controller.one_identity:
        yield shell.kubectl("set env", workload.ref, f"{names.SHARD_VARIABLE}-")
    elif controller.count == workload.replicas:
        yield shell.kubectl("rollout restart", workload.ref)
    else:
        if workload.replicas and (controller.count or 0) > workload.replicas and not workload.owner:
            scale = shell.kubectl("scale", workload.ref, f"--replicas={controller.count}")
            yield f"# If you meant to have {controller.count} shards, run only: {scale}"
        yield from _resized(workload, workload.replicas or controller.count or 1, patient)


def _ceiling(problem: Problem, patient: Patient) -> Iterator[str]:
    if (controller := patient.snapshot.controller) and (policy := patient.snapshot.policy):
        yield from _once_recorded(patient)
        setting = f"{names.REPLICAS_VARIABLE}={policy.spec.scaling.ceiling}"
        yield patient.shell.kubectl("set env", controller.workload.ref, setting)
        yield _IN_GIT


def _restart(problem: Problem, patient: Patient) -> Iterator[str]:
    yield patient.shell.kubectl("rollout restart", problem.about)


def _version(problem: Problem, patient: Patient) -> Iterator[str]:
    oldest = dotted(OLDEST_VERSION)
    yield f"# Upgrade all of Argo CD to {oldest} or later, the way you installed it. Then check:"
    yield patient.shell.kubectl("get", problem.about, "-o", "wide")


def _owner(problem: Problem, patient: Patient) -> Iterator[str]:
    """The plan's own shard, written so that it does not become a pin."""
    if (found := patient.secrets.get(problem.about.name)) is None or found[1].immutable:
        return
    if any(each.reason is Cause.REPLICA_MISMATCH for each in patient.report.problems):
        yield "# Mend the shard count first. If this is then still reported:"
    cluster = found[0].cluster
    targets = (each.target for each in patient.report.clusters if each.server == cluster.server)
    change = {"stringData": {"shard": str(next(targets, None) or 0)}}
    ours = [] if found[0].restriction else [f"--field-manager={names.FIELD_MANAGER}"]
    yield from (patient.shell.patch(each.ref, change, *ours) for each in cluster.secrets)


def _claims(problem: Problem, patient: Patient) -> Iterator[str]:
    if controller := patient.snapshot.controller:
        yield "# Mend any problem with the shard count first. If there is none:"
        yield patient.shell.kubectl("rollout restart", controller.workload.ref)


def _undeclare(secret: ClusterSecret) -> str:
    pin = f"{names.PREFIX}pin"
    return f"# Remove shard from the manifest of {secret.name}. To hold it there, annotate {pin}."


def _writers(problem: Problem, patient: Patient) -> Iterator[str]:
    shell, (undoer, secrets) = patient.shell, undone_with(problem, patient) or (None, [])
    if problem.reason is Cause.CONTESTED and problem.about.name in patient.secrets:
        secrets = [patient.secrets[problem.about.name][1]]
    offered = patient.around.admission_api and not patient.snapshot.admission
    if offered and undoer is not Undoer.MANIFEST:
        yield "# This API server can hold the shard at admission, against every tool that drops it."
        yield from patient.configure({"admission.enabled": True})
        yield "# Or else, for each Secret:"
    for secret in secrets:
        source = (undoer is not Undoer.MANIFEST and secret.made_from) or Ref("", "")
        if source.kind == "ExternalSecret":
            yield shell.patch(source, {"spec": {"target": {"creationPolicy": "Merge"}}})
        elif source.kind == "SealedSecret":
            yield shell.kubectl("annotate", secret.ref, f"{names.SEALED_PATCH}=true")
        elif undoer is Undoer.MANIFEST:
            yield _undeclare(secret)
        elif undoer is Undoer.TERRAFORM:
            ignored = 'lifecycle { ignore_changes = [data["shard"]] }'
            yield f"# In the resource of {secret.name}: {ignored}"
        else:
            yield shell.kubectl(
                "get", secret.ref, "-o", "jsonpath={.metadata.managedFields[*].manager}"
            )
    if undoer is Undoer.EXTERNAL_SECRETS:
        yield "# Merge does not create the Secret, so keep an empty one with its label in Git."
        yield _IN_GIT


def _local_cluster(problem: Problem, patient: Patient) -> Iterator[str]:
    local = next((c for c in patient.clusters if c.cluster.server == names.LOCAL_SERVER), None)
    if local is None:
        return
    if local.unplaced:
        yield "# Where it runs now is unknown, so this may move it."
    argo = patient.snapshot.argo
    if argo.algorithm is not Algorithm.LEGACY or not argo.algorithm_known:
        yield from _once_recorded(patient)
    data = {"name": names.LOCAL_NAME, "server": names.LOCAL_SERVER, "config": "{}"}
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": names.LOCAL_NAME, "labels": {names.SECRET_TYPE_LABEL: "cluster"}},
        "stringData": data | {"shard": str(local.item.shard or 0)},
    }
    # As Ballast's own, the shard is no pin.
    create = patient.shell.run(
        "kubectl", "create", f"--field-manager={names.FIELD_MANAGER}", "-f", "-"
    )
    yield f"echo {shlex.quote(json.dumps(secret, separators=(',', ':')))} | {create}"


def _pins(problem: Problem, patient: Patient) -> Iterator[str]:
    """Adopting a value that a manifest sets would start a fight with its next apply."""
    pinned = [s for each, s in patient.secrets.values() if each.restriction is Restriction.HAND_SET]
    if declared := [each for each in pinned if each.shard_declared]:
        yield from map(_undeclare, declared)
    elif pinned:
        yield f"# This frees all of them. First annotate {names.PREFIX}pin on any that must stay."
        yield from patient.configure({"policy.spec.adoptExisting": True})


def _false_pin(problem: Problem, patient: Patient) -> Iterator[str]:
    if problem.about.name not in patient.secrets:
        return
    shell, (_, secret) = patient.shell, patient.secrets[problem.about.name]
    if names.FALSE_PIN in problem.message:
        removed = {names.FALSE_PIN: None}
        yield shell.patch(secret.ref, {"metadata": {"labels": removed, "annotations": removed}})
    elif (meant := (secret.shard_text or "").strip()).isdecimal():
        yield shell.patch(secret.ref, {"stringData": {"shard": meant}})
    else:
        ours = f"--field-manager={names.FIELD_MANAGER}"
        yield shell.patch(secret.ref, {"data": {"shard": None}}, ours)


def _memory(problem: Problem, patient: Patient) -> Iterator[str]:
    controller, outlook = patient.snapshot.controller, patient.report.memory
    if not (controller and outlook and outlook.limit_mib):
        return
    if outlook.needed_limit_mib <= outlook.limit_mib:
        return
    workload, limit = controller.workload, f"{outlook.needed_limit_mib}Mi"
    if workload.owner:
        resources = {"controller": {"resources": {"limits": {"memory": limit}}}}
        yield patient.shell.patch(Ref("argocds.argoproj.io", workload.owner), {"spec": resources})
    elif workload.container.memory_limit_mib:
        path = (
            f"/spec/template/spec/containers/{workload.container.position}/resources/limits/memory"
        )
        yield patient.shell.patch(workload.ref, [{"op": "replace", "path": path, "value": limit}])
        yield _IN_GIT
    else:
        return
    # A StatefulSet's rollout waits for such a pod, and so never brings it the new limit.
    stuck = (each.pod for each in controller.pods if not each.pod.ready)
    killed = (Ref("Pod", pod.name) for pod in stuck if pod.crash == OOM_KILLED)
    yield from (patient.shell.kubectl("delete", pod) for pod in killed)


def _crashed(problem: Problem, patient: Patient) -> Iterator[str]:
    controller = patient.snapshot.controller
    for each in controller.pods if controller else ():
        if str(each.shard) == problem.about.name and each.pod.crash == OOM_KILLED:
            yield from _memory(problem, patient)
        elif str(each.shard) == problem.about.name:
            yield patient.shell.kubectl("logs", Ref("Pod", each.pod.name), "--previous")


def _oversized(problem: Problem, patient: Patient) -> Iterator[str]:
    for each in (each.cluster for each in patient.clusters if each.cluster.ref == problem.about):
        yield patient.shell.run("ballast", "split", "--", each.server)


def _crd(problem: Problem, patient: Patient) -> Iterator[str]:
    if problem.about.name.endswith(names.GROUP):
        apply = patient.shell.run(
            "kubectl", "apply", "--server-side", "--force-conflicts", "-f", "-"
        )
        yield f"ballast crd | {apply}"


def _by_hand(problem: Problem, patient: Patient) -> Iterator[str]:
    about, shell, rows = problem.about, patient.shell, patient.report.shards
    if about.kind == "Application":
        namespace, _, name = about.name.rpartition("/")
        there = replace(shell, namespace=namespace or shell.namespace)
        yield there.kubectl("edit", Ref("applications.argoproj.io", name))
    elif about.kind in _EDITABLE and (about.kind != "ShardPolicy" or patient.snapshot.policy):
        yield shell.kubectl("edit", about)
    elif about.kind == "Shard" and int(about.name) < len(rows) and rows[int(about.name)].pod:
        yield shell.kubectl("describe", Ref("Pod", rows[int(about.name)].pod))


def _wiring(container: Container, argo: ArgoSettings) -> Iterator[object]:
    path = f"/spec/template/spec/containers/{container.position}/env"
    if not container.has_env:
        yield {"op": "add", "path": path, "value": []}
    for variable, configmap, key in argo.unread:
        source = {"configMapKeyRef": {"name": configmap, "key": key, "optional": True}}
        yield {"op": "add", "path": f"{path}/-", "value": {"name": variable, "valueFrom": source}}


def _unknown_setting(problem: Problem, patient: Patient) -> Iterator[str]:
    if "rollout restart" in problem.message:
        yield from _once_recorded(patient)
        yield from _restart(problem, patient)


def _settings(problem: Problem, patient: Patient) -> Iterator[str]:
    if (controller := patient.snapshot.controller) is None:
        return
    shell, ref = patient.shell, controller.workload.ref
    yield from _once_recorded(patient)
    if problem.about.kind == "ConfigMap":
        yield shell.patch(ref, [*_wiring(controller.workload.container, patient.snapshot.argo)])
    elif problem.reason is Cause.ARGO_SETTING_IGNORED:
        yield shell.run("kubectl", "edit", "configmap", "argocd-cm", "argocd-cmd-params-cm")
        yield shell.kubectl("rollout restart", ref)
    elif ref.kind == "Deployment":
        yield shell.kubectl("set env", ref, f"{names.NAME_VARIABLE}={ref.name}")
    else:
        yield shell.kubectl("set env", ref, f"{names.DYNAMIC_VARIABLE}-")
    yield _IN_GIT


_FIXES: dict[Fix, tuple[Cause, ...]] = {
    _count: (
        Cause.NO_SHARD_COUNT,
        Cause.ONE_SHARD,
        Cause.REPLICA_MISMATCH,
        Cause.SCALED_TO_ZERO,
        Cause.SHARDING_NOT_IN_EFFECT,
    ),
    _ceiling: (Cause.CEILING_NOT_IN_EFFECT,),
    _restart: (Cause.RESTART_NEEDED,),
    _version: (Cause.UNSUPPORTED_VERSION,),
    _settings: (Cause.ARGO_SETTING_IGNORED, Cause.CONTRADICTORY_SETTINGS),
    _unknown_setting: (Cause.ARGO_SETTING_UNKNOWN,),
    _owner: (Cause.NO_OWNER, Cause.NO_SUCH_SHARD),
    _claims: (Cause.TWO_OWNERS, Cause.UNCLAIMED),
    _writers: (Cause.WILL_BE_UNDONE, Cause.CONTESTED),
    _local_cluster: (Cause.LOCAL_CLUSTER,),
    _pins: (Cause.HAND_SET_PINS,),
    _false_pin: (Cause.FALSE_PIN,),
    _memory: (Cause.OVER_CAPACITY, Cause.NO_ROOM),
    _crashed: (Cause.SHARD_CRASHED,),
    _oversized: (Cause.OVERSIZED,),
    _crd: (Cause.OUTDATED_CRD, Cause.MISSING_CRD),
    access.rights: (
        Cause.FORBIDDEN,
        Cause.WRITE_REFUSED,
        Cause.NUDGE_REFUSED,
        Cause.PUBLISH_REFUSED,
    ),
    access.metrics: (Cause.METRICS_UNREACHABLE, Cause.SCRAPE_FAILING),
    access.operator: (Cause.NOT_RUNNING, Cause.INTERNAL_ERROR),
}
_FIX_OF = {cause: fix for fix, causes in _FIXES.items() for cause in causes}


def fix(problem: Problem, patient: Patient) -> tuple[str, ...]:
    own = _FIX_OF.get(problem.reason, _by_hand)
    return tuple(own(problem, patient)) or tuple(_by_hand(problem, patient))
