"""The commands that mend a problem. Where it takes a person's choice, they open the object."""

import json
import shlex
from collections.abc import Callable, Iterator

from msgspec import to_builtins
from msgspec.structs import replace

from ballast.decide.health import OOM_KILLED
from ballast.decide.other_writers import Undoer
from ballast.decide.topology import OLDEST_VERSION
from ballast.model import names
from ballast.model.messages import dotted
from ballast.model.objects import ClusterSecret, Container, Ref, Workload
from ballast.model.placement import Algorithm
from ballast.model.policy import ScalingMode
from ballast.model.problems import Cause, Problem
from ballast.model.report import Restriction
from ballast.model.snapshot import ArgoSettings
from ballast.whatif.evidence import Examination, Shell, undone_with

Fix = Callable[[Problem, Examination], Iterator[str]]
_EDITABLE = ("Secret", "ConfigMap", "StatefulSet", "Deployment", "ShardPolicy", "Node")
_IN_GIT = "# If Helm or Git manages these objects, make the same change there."


def _grant(shell: Shell, role: str, name: str, verb: str, resources: str) -> Iterator[str]:
    yield "# Have an administrator run these, with your name for YOU:"
    yield shell.run("kubectl", "create", role, name, f"--verb={verb}", f"--resource={resources}")
    yield shell.run("kubectl", "create", f"{role}binding", name, f"--{role}={name}", "--user=YOU")


def rights(problem: Problem, exam: Examination) -> Iterator[str]:
    shell, forbidden = exam.shell, exam.around.forbidden
    for wide in sorted(set(forbidden.values())):
        kinds = ",".join(sorted(kind for kind, each in forbidden.items() if each is wide))
        yield from _grant(shell, "clusterrole" if wide else "role", "ballast-reader", "list", kinds)
    if forbidden:
        return
    values: dict[str, object] = {}
    if set(exam.snapshot.argo.app_namespaces) - {shell.namespace}:
        values["rbac.applicationsInAnyNamespace"] = True
    if policy := exam.snapshot.policy:
        yield "# If a right is missing: the chart grants those that its copy of the policy needs."
        yield "# If the Role was edited by hand, Helm 4 also needs --force-conflicts."
        spec = policy.spec
        needing = {
            "mode": spec.mode,
            "moves.nudge": spec.moves.nudge,
            "split": to_builtins(spec.split),
            "scaling.mode": spec.scaling.mode is ScalingMode.AUTO and spec.scaling.mode,
            "scaling.maxShards": spec.scaling.mode is ScalingMode.AUTO and spec.scaling.max_shards,
            "weights.nodeLabel": spec.weights.node_label,
        }
        values |= {f"policy.spec.{name}": value for name, value in needing.items() if value}
    if values:
        yield from exam.configure(values)


def metrics(problem: Problem, exam: Examination) -> Iterator[str]:
    if "pods/proxy" in problem.message:
        yield from _grant(exam.shell, "role", "pod-proxy", "get", "pods/proxy")
    else:
        yield "# One of these may close the controller's metrics port:"
        yield exam.shell.run("kubectl", "describe", "networkpolicies")


def operator(problem: Problem, exam: Examination) -> Iterator[str]:
    if problem.reason is Cause.NOT_RUNNING and problem.advice:
        yield from _grant(exam.shell, "role", "ballast-status", "get", "leases,configmaps")
    else:
        ours = "app.kubernetes.io/name=ballast"
        yield exam.shell.run("kubectl", "logs", "-l", ours, "--tail=200")


def _once_recorded(exam: Examination) -> Iterator[str]:
    """Before a change to what Argo CD computes the shard of an unrecorded cluster from."""
    if any(not secret.shard_text for _, secret in exam.secrets.values()):
        yield "# Wait until Ballast has recorded every cluster's shard, or this moves clusters."


def _resized(workload: Workload, shards: int, exam: Examination) -> Iterator[str]:
    shell, controller = exam.shell, exam.snapshot.controller
    if workload.owner:
        sharding = {"sharding": {"enabled": True, "replicas": shards}}
        yield shell.patch(
            Ref("argocds.argoproj.io", workload.owner), {"spec": {"controller": sharding}}
        )
        return
    if not (controller and controller.dynamic):
        policy = exam.snapshot.policy
        ceiling = policy.spec.scaling.ceiling if policy else None
        # A ceiling that is not yet in effect would leave unrecorded clusters without an owner.
        held = ceiling and controller and controller.count == ceiling
        count = max(shards, ceiling) if ceiling and held else shards
        yield shell.kubectl("set env", workload.ref, f"{names.REPLICAS_VARIABLE}={count}")
    if workload.replicas != shards:
        yield shell.kubectl("scale", workload.ref, f"--replicas={shards}")
    yield _IN_GIT


def _count(problem: Problem, exam: Examination) -> Iterator[str]:
    """Makes the variable, the replicas and the running pods agree."""
    if (controller := exam.snapshot.controller) is None:
        yield "# Find Argo CD's namespace, and name it with -n:"
        label = "app.kubernetes.io/name=argocd-application-controller"
        yield exam.shell.run("kubectl", "get", "statefulsets,deployments", "-A", "-l", label)
        return
    workload, shell = controller.workload, exam.shell
    if problem.reason is Cause.ONE_SHARD:
        yield from _resized(workload, max(2, exam.report.recommended_shards or 0), exam)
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
        yield from _resized(workload, workload.replicas or controller.count or 1, exam)


def _ceiling(problem: Problem, exam: Examination) -> Iterator[str]:
    if (controller := exam.snapshot.controller) and (policy := exam.snapshot.policy):
        yield from _once_recorded(exam)
        setting = f"{names.REPLICAS_VARIABLE}={policy.spec.scaling.ceiling}"
        yield exam.shell.kubectl("set env", controller.workload.ref, setting)
        yield _IN_GIT


def _restart(problem: Problem, exam: Examination) -> Iterator[str]:
    yield exam.shell.kubectl("rollout restart", problem.about)


def _version(problem: Problem, exam: Examination) -> Iterator[str]:
    oldest = dotted(OLDEST_VERSION)
    yield f"# Upgrade all of Argo CD to {oldest} or later, the way you installed it. Then check:"
    yield exam.shell.kubectl("get", problem.about, "-o", "wide")


def _owner(problem: Problem, exam: Examination) -> Iterator[str]:
    """The plan's own shard, written so that it does not become a pin."""
    if (found := exam.secrets.get(problem.about.name)) is None or found[1].immutable:
        return
    if any(each.reason is Cause.REPLICA_MISMATCH for each in exam.report.problems):
        yield "# Mend the shard count first. If this is then still reported:"
    cluster = found[0].cluster
    targets = (each.target for each in exam.report.clusters if each.server == cluster.server)
    change = {"stringData": {"shard": str(next(targets, None) or 0)}}
    ours = [] if found[0].restriction else [f"--field-manager={names.FIELD_MANAGER}"]
    yield from (exam.shell.patch(each.ref, change, *ours) for each in cluster.secrets)


def _claims(problem: Problem, exam: Examination) -> Iterator[str]:
    if controller := exam.snapshot.controller:
        yield "# Mend any problem with the shard count first. If there is none:"
        yield exam.shell.kubectl("rollout restart", controller.workload.ref)


def _undeclare(secret: ClusterSecret) -> str:
    pin = f"{names.PREFIX}pin"
    return f"# Remove shard from the manifest of {secret.name}. To hold it there, annotate {pin}."


def _writers(problem: Problem, exam: Examination) -> Iterator[str]:
    shell, (undoer, secrets) = exam.shell, undone_with(problem, exam) or (None, [])
    if problem.reason is Cause.CONTESTED and problem.about.name in exam.secrets:
        secrets = [exam.secrets[problem.about.name][1]]
    offered = exam.around.admission_api and not exam.snapshot.admission
    if offered and undoer is not Undoer.MANIFEST:
        yield "# This API server can hold the shard at admission, against every tool that drops it."
        yield from exam.configure({"admission.enabled": True})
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


def _local_cluster(problem: Problem, exam: Examination) -> Iterator[str]:
    local = next((c for c in exam.clusters if c.cluster.server == names.LOCAL_SERVER), None)
    if local is None:
        return
    if local.owner.guessed:
        yield "# Where it runs now is unknown, so this may move it."
    argo = exam.snapshot.argo
    if argo.algorithm is not Algorithm.LEGACY or not argo.algorithm_known:
        yield from _once_recorded(exam)
    data = {"name": names.LOCAL_NAME, "server": names.LOCAL_SERVER, "config": "{}"}
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": names.LOCAL_NAME, "labels": {names.SECRET_TYPE_LABEL: "cluster"}},
        "stringData": data | {"shard": str(local.baseline or 0)},
    }
    # As Ballast's own, the shard is no pin.
    create = exam.shell.run(
        "kubectl", "create", f"--field-manager={names.FIELD_MANAGER}", "-f", "-"
    )
    yield f"echo {shlex.quote(json.dumps(secret, separators=(',', ':')))} | {create}"


def _pins(problem: Problem, exam: Examination) -> Iterator[str]:
    """Adopting a value that a manifest sets would start a fight with its next apply."""
    pinned = [s for each, s in exam.secrets.values() if each.restriction is Restriction.HAND_SET]
    if declared := [each for each in pinned if each.shard_declared]:
        yield from map(_undeclare, declared)
    elif pinned:
        yield f"# This frees all of them. First annotate {names.PREFIX}pin on any that must stay."
        yield from exam.configure({"policy.spec.adoptExisting": True})


def _false_pin(problem: Problem, exam: Examination) -> Iterator[str]:
    if problem.about.name not in exam.secrets:
        return
    shell, (_, secret) = exam.shell, exam.secrets[problem.about.name]
    if names.FALSE_PIN in problem.message:
        removed = {names.FALSE_PIN: None}
        yield shell.patch(secret.ref, {"metadata": {"labels": removed, "annotations": removed}})
    elif (meant := (secret.shard_text or "").strip()).isdecimal():
        yield shell.patch(secret.ref, {"stringData": {"shard": meant}})
    else:
        ours = f"--field-manager={names.FIELD_MANAGER}"
        yield shell.patch(secret.ref, {"data": {"shard": None}}, ours)


def _memory(problem: Problem, exam: Examination) -> Iterator[str]:
    controller, outlook = exam.snapshot.controller, exam.report.memory
    if not (controller and outlook and outlook.limit_mib):
        return
    if outlook.needed_limit_mib <= outlook.limit_mib:
        return
    workload, limit = controller.workload, f"{outlook.needed_limit_mib}Mi"
    if workload.owner:
        resources = {"controller": {"resources": {"limits": {"memory": limit}}}}
        yield exam.shell.patch(Ref("argocds.argoproj.io", workload.owner), {"spec": resources})
    elif workload.container.memory_limit_mib:
        path = (
            f"/spec/template/spec/containers/{workload.container.position}/resources/limits/memory"
        )
        yield exam.shell.patch(workload.ref, [{"op": "replace", "path": path, "value": limit}])
        yield _IN_GIT
    else:
        return
    # A StatefulSet's rollout waits for such a pod, and so never brings it the new limit.
    stuck = (each.pod for each in controller.pods if not each.pod.ready)
    killed = (Ref("Pod", pod.name) for pod in stuck if pod.crash == OOM_KILLED)
    yield from (exam.shell.kubectl("delete", pod) for pod in killed)


def _crashed(problem: Problem, exam: Examination) -> Iterator[str]:
    controller = exam.snapshot.controller
    for each in controller.pods if controller else ():
        if str(each.shard) == problem.about.name and each.pod.crash == OOM_KILLED:
            yield from _memory(problem, exam)
        elif str(each.shard) == problem.about.name:
            yield exam.shell.kubectl("logs", Ref("Pod", each.pod.name), "--previous")


def _oversized(problem: Problem, exam: Examination) -> Iterator[str]:
    for each in (each.cluster for each in exam.clusters if each.cluster.ref == problem.about):
        yield exam.shell.run("ballast", "split", "--", each.server)


def _crd(problem: Problem, exam: Examination) -> Iterator[str]:
    if problem.about.name.endswith(names.GROUP):
        apply = exam.shell.run("kubectl", "apply", "--server-side", "--force-conflicts", "-f", "-")
        yield f"ballast crd | {apply}"


def _by_hand(problem: Problem, exam: Examination) -> Iterator[str]:
    about, shell, rows = problem.about, exam.shell, exam.report.shards
    if about.kind == "Application":
        namespace, _, name = about.name.rpartition("/")
        there = replace(shell, namespace=namespace or shell.namespace)
        yield there.kubectl("edit", Ref("applications.argoproj.io", name))
    elif about.kind in _EDITABLE and (about.kind != "ShardPolicy" or exam.snapshot.policy):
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


def _unknown_setting(problem: Problem, exam: Examination) -> Iterator[str]:
    if "rollout restart" in problem.message:
        yield from _once_recorded(exam)
        yield from _restart(problem, exam)


def _settings(problem: Problem, exam: Examination) -> Iterator[str]:
    if (controller := exam.snapshot.controller) is None:
        return
    shell, ref = exam.shell, controller.workload.ref
    yield from _once_recorded(exam)
    if problem.about.kind == "ConfigMap":
        yield shell.patch(ref, [*_wiring(controller.workload.container, exam.snapshot.argo)])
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
    rights: (
        Cause.FORBIDDEN,
        Cause.WRITE_REFUSED,
        Cause.NUDGE_REFUSED,
        Cause.PUBLISH_REFUSED,
    ),
    metrics: (Cause.METRICS_UNREACHABLE, Cause.SCRAPE_FAILING),
    operator: (Cause.NOT_RUNNING, Cause.INTERNAL_ERROR),
}
_FIX_OF = {cause: fix for fix, causes in _FIXES.items() for cause in causes}


def fix(problem: Problem, exam: Examination) -> tuple[str, ...]:
    own = _FIX_OF.get(problem.reason, _by_hand)
    return tuple(own(problem, exam)) or tuple(_by_hand(problem, exam))
