"""The shell commands that `ballast doctor` prints to mend each problem. Nothing here runs them.

Each function under `@_mends` yields the lines for problems of those reasons, in the order to run
them. A line that starts with # is a comment for the user. Where the remedy takes a person's choice,
there is no command.
"""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping

from msgspec import to_builtins

from ballast.decide.argocd import claimants
from ballast.decide.clusters import AssessedCluster
from ballast.decide.kills import request_for
from ballast.decide.other_writers import Undoer
from ballast.decide.ownership import is_ours
from ballast.decide.topology import OLDEST_VERSION
from ballast.model import names
from ballast.model.capacity import go_mem_limit_for
from ballast.model.messages import dotted
from ballast.model.objects import ClusterSecret, Pod, Ref, Workload
from ballast.model.placement import Algorithm
from ballast.model.policy import ScalingMode
from ballast.model.problems import Cause, Problem
from ballast.model.report import Restriction
from ballast.model.snapshot import Controller
from ballast.model.state import State
from ballast.whatif.evidence import Examination, Shell, undone_with

_Fix = Callable[[Problem, Examination], Iterator[str]]
_FIXES: dict[Cause, _Fix] = {}
_IN_GIT = "# If Helm or Git manages these objects, make the same change there."
# A shard that is written under Ballast's field manager is Ballast's own, and so is no pin.
_AS_BALLAST = f"--field-manager={names.FIELD_MANAGER}"
# A problem's message has one of these if RBAC refused the request, and neither if a quota or an
# admission policy did. The second is for Secrets, where the API server's own words are left out.
_NO_RIGHT = ("is forbidden: User ", "(403 Forbidden)")
# The chart's default for rbac.maxShards.
_CHART_SHARDS = 100


def fix(problem: Problem, exam: Examination) -> tuple[str, ...]:
    """Return the commands that mend a problem. There may be none."""
    mend = _FIXES.get(problem.reason)
    return tuple(mend(problem, exam)) if mend else ()


def _mends(*reasons: Cause) -> Callable[[_Fix], _Fix]:
    """Return a decorator that makes a function the fix for problems of these reasons."""

    def register(function: _Fix) -> _Fix:
        _FIXES.update(dict.fromkeys(reasons, function))
        return function

    return register


def _set_variables(workload: Workload, exam: Examination, *settings: str) -> str:
    """Return the line that sets variables of the controller, each given as NAME=VALUE."""
    if workload.owner:
        # argocd-operator would undo a change of the workload.
        change = " and ".join(settings)
        return f"# Set {change} in spec.controller.env of the ArgoCD resource {workload.owner}."
    return exam.shell.kubectl("set env", workload.ref, *settings)


def _remove_variable(workload: Workload, exam: Examination, name: str) -> str:
    """Return the line that removes a variable of the controller."""
    if name not in workload.container.env:
        return f"# Remove {name} from the source in the pod's envFrom, and restart the pods."
    if workload.owner:
        return f"# Remove {name} in spec.controller.env of the ArgoCD resource {workload.owner}."
    return exam.shell.kubectl("set env", workload.ref, f"{name}-")


def _switch_dynamic(workload: Workload, exam: Examination) -> str:
    """Return the line that turns dynamic distribution on in a Deployment, and off elsewhere."""
    wanted = workload.ref.kind == "Deployment"
    if names.DYNAMIC_FLAG in workload.container.flags:
        return f"# Change the controller's flag to --{names.DYNAMIC_FLAG}={json.dumps(wanted)}."
    if not wanted:
        return _remove_variable(workload, exam, names.DYNAMIC_VARIABLE)
    name = f"{names.NAME_VARIABLE}={workload.ref.name}"
    return _set_variables(workload, exam, f"{names.DYNAMIC_VARIABLE}=true", name)


def _set_values(exam: Examination, values: Mapping[str, object]) -> Iterator[str]:
    """Yield the Helm command that sets values of the chart or, before an install, its flags."""
    flags = []
    for name, value in values.items():
        text = json.dumps(value, separators=(",", ":"))
        plain = text.strip('"')
        # --set gives commas, brackets and backslashes a meaning.
        flags += (
            ["--set", f"{name}={plain}"] if plain.isalnum() else ["--set-json", f"{name}={text}"]
        )
    if exam.snapshot.policy is None:
        yield f"# Install the chart with {shlex.join(flags)}"
        return
    yield "# Without a Helm release, set the same values where you install Ballast."
    upgrade = ("upgrade", "ballast", "charts/ballast", "--reset-then-reuse-values")
    yield exam.shell.command("helm", *upgrade, *flags)


def _wait_for_records(exam: Examination) -> Iterator[str]:
    """Yield a warning if some Secret has no shard.

    It goes before any change to the inputs of Argo CD's algorithm, which would move such a cluster.
    """
    if any(not secret.shard_text for _, secret in exam.secrets.values()):
        yield "# Wait until Ballast has recorded every cluster's shard, or this moves clusters."


# Rights, and Ballast's own install


def _grant(shell: Shell, role: str, name: str, verb: str, resources: str) -> Iterator[str]:
    """Yield the commands that give the user a right. `role` is role or clusterrole."""
    yield "# Have an administrator run these, with your name for YOU:"
    yield shell.command(
        "kubectl", "create", role, name, f"--verb={verb}", f"--resource={resources}"
    )
    yield shell.command(
        "kubectl", "create", f"{role}binding", name, f"--{role}={name}", "--user=YOU"
    )


@_mends(Cause.FORBIDDEN, Cause.WRITE_REFUSED, Cause.NUDGE_REFUSED, Cause.PUBLISH_REFUSED)
def _grant_rights(problem: Problem, exam: Examination) -> Iterator[str]:
    """Grant the user what doctor may not list, or else have the chart grant Ballast's rights."""
    shell, forbidden = exam.shell, exam.live.forbidden
    for wide in sorted(set(forbidden.values())):
        kinds = sorted(kind for kind, each in forbidden.items() if each is wide)
        # The name is by kind, since a second run may find more kinds that need a role of their own.
        name = f"ballast-list-{kinds[0].partition('.')[0]}"
        role, name = ("clusterrole", f"{name}-{shell.namespace}") if wide else ("role", name)
        yield from _grant(shell, role, name, "list", ",".join(kinds))
    of_a_list = problem.reason is Cause.FORBIDDEN and problem.about.kind in ("Namespace", "Scope")
    if forbidden or not (of_a_list or any(words in problem.message for words in _NO_RIGHT)):
        return
    values: dict[str, object] = {}
    shards = range(len(exam.shards.each))
    if problem.about.name in map(names.shard_configmap, shards):
        values["rbac.maxShards"] = max(_CHART_SHARDS, len(shards))
    if set(exam.snapshot.argo.app_namespaces) - {shell.namespace}:
        values["rbac.applicationsInAnyNamespace"] = True
    if policy := exam.snapshot.policy:
        yield "# The chart grants the rights that its copy of the policy needs."
        yield "# If the Role was edited by hand, Helm 4 also needs --force-conflicts."
        spec = policy.spec
        needing = {
            "mode": spec.mode,
            "moves.nudge": problem.reason is Cause.NUDGE_REFUSED,
            "split": to_builtins(spec.split),
            "scaling.mode": spec.scaling.mode is ScalingMode.AUTO and spec.scaling.mode,
            "scaling.maxShards": spec.scaling.mode is ScalingMode.AUTO and spec.scaling.max_shards,
            "weights.nodeLabel": spec.weights.node_label,
        }
        values |= {f"policy.spec.{name}": value for name, value in needing.items() if value}
    if values:
        yield from _set_values(exam, values)


@_mends(Cause.METRICS_UNREACHABLE, Cause.SCRAPE_FAILING)
def _reach_metrics(problem: Problem, exam: Examination) -> Iterator[str]:
    """Grant the user the API server's proxy, or else look for what closes the metrics port."""
    if problem == exam.live.proxy_refusal:
        yield from _grant(exam.shell, "role", "pod-proxy", "get", "pods/proxy")
    else:
        yield "# One of these may close the controller's metrics port:"
        yield exam.shell.command("kubectl", "describe", "networkpolicies")


@_mends(Cause.NOT_RUNNING, Cause.INTERNAL_ERROR)
def _inspect_operator(problem: Problem, exam: Examination) -> Iterator[str]:
    """Show the operator's log, or grant the user the right to see whether it runs."""
    if problem.reason is Cause.NOT_RUNNING and problem.advice:
        yield from _grant(exam.shell, "role", "ballast-status", "get", "leases,configmaps")
    else:
        ours = "app.kubernetes.io/name=ballast"
        yield exam.shell.command("kubectl", "logs", "-l", ours, "--tail=200")


@_mends(Cause.OUTDATED_CRD, Cause.MISSING_CRD)
def _apply_crd(problem: Problem, exam: Examination) -> Iterator[str]:
    """Apply the CRD, if it is Ballast's own."""
    if problem.about.name.endswith(names.GROUP):
        apply = exam.shell.command(
            "kubectl", "apply", "--server-side", "--force-conflicts", "-f", "-"
        )
        yield f"ballast crd | {apply}"


# The controller's shard count and settings


@_mends(
    Cause.NO_SHARD_COUNT,
    Cause.ONE_SHARD,
    Cause.REPLICA_MISMATCH,
    Cause.SCALED_TO_ZERO,
    Cause.SHARDING_NOT_IN_EFFECT,
)
def _align_count(problem: Problem, exam: Examination) -> Iterator[str]:
    """Make the shard count's variable, the replicas and the running pods agree."""
    if (controller := exam.snapshot.controller) is None:
        yield "# Find Argo CD's namespace, and name it with -n:"
        label = "app.kubernetes.io/component=application-controller"
        yield exam.shell.command("kubectl", "get", "statefulsets,deployments", "-A", "-l", label)
        return
    workload, shell = controller.workload, exam.shell
    if problem.reason is Cause.ONE_SHARD:
        yield from _resize(workload, max(2, exam.report.recommended_shards or 0), exam)
    elif not workload.replicas:
        yield from _resize(workload, _former_shards(controller, exam), exam)
    elif controller.one_identity and workload.ref.kind == "Deployment":
        yield _switch_dynamic(workload, exam)
    elif controller.one_identity:
        yield _remove_variable(workload, exam, names.SHARD_VARIABLE)
        if (controller.count or 0) < workload.replicas:
            yield from _resize(workload, workload.replicas, exam)
    elif controller.count == workload.replicas:
        yield shell.kubectl("rollout restart", workload.ref)
    else:
        if (controller.count or 0) > workload.replicas and not workload.owner:
            scale = shell.kubectl("scale", workload.ref, f"--replicas={controller.count}")
            yield f"# If you meant to have {controller.count} shards, run only: {scale}"
        yield from _resize(workload, workload.replicas, exam)


def _former_shards(controller: Controller, exam: Examination) -> int:
    """Return how many shards a controller had before it was scaled to 0.

    The variable tells that, unless it is a ceiling or the pods do not read it.
    """
    state = exam.snapshot.state or State()
    ceilings = (exam.snapshot.spec.scaling.ceiling, state.ceiling)
    if controller.count and controller.count not in ceilings:
        return controller.count
    named = (secret.shard or 0 for _, secret in exam.secrets.values())
    return state.count or 1 + max([0, *named])


def _resize(workload: Workload, shards: int, exam: Examination) -> Iterator[str]:
    """Yield the commands that set the shard count, in the ArgoCD resource if there is one."""
    shell, controller = exam.shell, exam.snapshot.controller
    if workload.owner:
        sharding = {"sharding": {"enabled": True, "replicas": shards}}
        yield shell.patch(
            Ref("argocds.argoproj.io", workload.owner), {"spec": {"controller": sharding}}
        )
        return
    if not (controller and controller.dynamic):
        ceiling = exam.snapshot.spec.scaling.ceiling
        # A ceiling that is not yet in effect would leave unrecorded clusters without an owner.
        held = ceiling and controller and controller.count == ceiling
        count = max(shards, ceiling) if ceiling and held else shards
        yield shell.kubectl("set env", workload.ref, f"{names.REPLICAS_VARIABLE}={count}")
    if workload.replicas != shards:
        yield shell.kubectl("scale", workload.ref, f"--replicas={shards}")
        if controller and controller.dynamic and workload.replicas:
            # A running pod keeps the count that it started with.
            yield shell.kubectl("rollout restart", workload.ref)
    yield _IN_GIT


@_mends(Cause.CEILING_NOT_IN_EFFECT)
def _set_ceiling(problem: Problem, exam: Examination) -> Iterator[str]:
    """Set the shard count's variable to the policy's ceiling, where that is safe."""
    controller, spec = exam.snapshot.controller, exam.snapshot.spec
    if not (controller and (ceiling := spec.scaling.ceiling)):
        return
    if not spec.writes:
        yield "# First let Ballast write. Under a ceiling, only it gives a new cluster an owner."
        return
    if controller.workload.replicas > ceiling:
        yield f"# First raise the ceiling to the {controller.workload.replicas} replicas, or more."
        return
    if not exam.snapshot.admission:
        yield "# Under a ceiling and without admission, new clusters depend on Ballast being up."
        if exam.live.admission_api:
            yield from _set_values(exam, {"admission.enabled": True})
    yield from _wait_for_records(exam)
    yield _set_variables(controller.workload, exam, f"{names.REPLICAS_VARIABLE}={ceiling}")
    yield _IN_GIT


@_mends(Cause.RESTART_NEEDED, Cause.ROLLING_OUT)
def _roll_out(problem: Problem, exam: Examination) -> Iterator[str]:
    """Wait for the rollout that is under way, or else start one."""
    verb = "status" if problem.reason is Cause.ROLLING_OUT else "restart"
    yield exam.shell.kubectl(f"rollout {verb}", problem.about)


@_mends(Cause.UNSUPPORTED_VERSION)
def _upgrade(problem: Problem, exam: Examination) -> Iterator[str]:
    oldest = dotted(OLDEST_VERSION)
    yield f"# Upgrade all of Argo CD to {oldest} or later, the way you installed it. Then check:"
    yield exam.shell.kubectl("get", problem.about, "-o", "wide")


@_mends(Cause.ARGO_SETTING_UNKNOWN)
def _reload_settings(problem: Problem, exam: Examination) -> Iterator[str]:
    """Restart the pods, if a setting is unknown because its ConfigMap is newer than they are."""
    if problem == exam.snapshot.argo.outdated:
        yield from _wait_for_records(exam)
        yield from _roll_out(problem, exam)


@_mends(Cause.ARGO_SETTING_IGNORED, Cause.CONTRADICTORY_SETTINGS)
def _correct_settings(problem: Problem, exam: Examination) -> Iterator[str]:
    """Make the pods read an unread key, open an invalid one, or settle dynamic distribution."""
    if (controller := exam.snapshot.controller) is None:
        return
    shell, ref = exam.shell, controller.workload.ref
    yield from _wait_for_records(exam)
    if problem.about.kind == "ConfigMap" and controller.workload.owner:
        for variable, configmap, key in exam.snapshot.argo.unread:
            yield _set_variables(controller.workload, exam, f"{variable}=<{key} of {configmap}>")
    elif problem.about.kind == "ConfigMap":
        yield shell.patch(ref, [*_env_patch(controller.workload, exam)])
    elif problem.reason is Cause.ARGO_SETTING_IGNORED:
        yield "# Correct the key, and then:"
        yield shell.kubectl("rollout restart", ref)
    elif ref.kind == "Deployment":
        yield _set_variables(controller.workload, exam, f"{names.NAME_VARIABLE}={ref.name}")
    else:
        yield _switch_dynamic(controller.workload, exam)
    yield _IN_GIT


def _env_patch(workload: Workload, exam: Examination) -> Iterator[object]:
    """Yield the JSON patch operations that fill a variable from each key that is not read."""
    path = f"/spec/template/spec/containers/{workload.container.position}/env"
    if not workload.container.has_env:
        yield {"op": "add", "path": path, "value": []}
    for variable, configmap, key in exam.snapshot.argo.unread:
        source = {"configMapKeyRef": {"name": configmap, "key": key, "optional": True}}
        yield {"op": "add", "path": f"{path}/-", "value": {"name": variable, "valueFrom": source}}


# Cluster Secrets


@_mends(Cause.NO_OWNER, Cause.NO_SUCH_SHARD)
def _write_shard(problem: Problem, exam: Examination) -> Iterator[str]:
    """Write the plan's shard to a cluster's Secrets, as Ballast's own unless it is held."""
    if problem.about.name not in exam.secrets:
        return
    assessed, secret = exam.secrets[problem.about.name]
    if secret.immutable:
        return
    if any(each.reason is Cause.REPLICA_MISMATCH for each in exam.report.problems):
        yield "# Mend the shard count first. If this is then still reported:"
    cluster = assessed.cluster
    targets = (each.target for each in exam.report.clusters if each.server == cluster.server)
    change = {"stringData": {"shard": str(next(targets, None) or 0)}}
    ours = [] if assessed.restriction else [_AS_BALLAST]
    yield from (exam.shell.patch(each.ref, change, *ours) for each in cluster.secrets)


@_mends(Cause.TWO_OWNERS, Cause.UNCLAIMED)
def _restart_claimants(problem: Problem, exam: Examination) -> Iterator[str]:
    """Restart the pods, so that each works out again which clusters it runs."""
    if controller := exam.snapshot.controller:
        yield "# Mend any problem with the shard count first. If there is none:"
        yield exam.shell.kubectl("rollout restart", controller.workload.ref)


@_mends(Cause.WRONG_OWNER)
def _write_shard_anew(problem: Problem, exam: Examination) -> Iterator[str]:
    """Change the cluster's shard and change it back, so that Argo CD works out every owner anew.

    If the value is Ballast's, it is enough to remove it, since the operator puts it back.
    """
    if assessed := exam.cluster_of(problem):
        cluster = assessed.cluster
        for secret in (each for each in cluster.secrets if not each.immutable):
            if not is_ours(secret, assessed.record):
                for shard in (*claimants(exam.snapshot).get(cluster.server, ()), assessed.applied):
                    yield exam.shell.patch(secret.ref, {"stringData": {"shard": str(shard)}})
            elif exam.snapshot.policy and exam.snapshot.spec.writes:
                yield exam.shell.patch(secret.ref, {"data": {"shard": None}}, _AS_BALLAST)


@_mends(Cause.STALLED)
def _restart_stalled_pod(problem: Problem, exam: Examination) -> Iterator[str]:
    """Restart a ready pod that reconciles none of its clusters. Otherwise the cause is unknown."""
    if (assessed := exam.cluster_of(problem)) is None or assessed.applied is None:
        return
    shard, move = exam.shards.each[assessed.applied], assessed.record.handover
    rows = [row for row in exam.report.clusters if row.stalled is not None and not row.parts]
    stalled = [r.stalled for r in rows if r.applied == shard.number and r.signals.applications]
    began_elsewhere = move and move.at > assessed.cluster.tally.reconciled_at
    pod_is_at_fault = stalled and all(stalled) and not began_elsewhere
    if pod_is_at_fault and shard.pod and shard.ready and not shard.killed:
        yield exam.shell.kubectl("delete", Ref("Pod", shard.pod.name))


@_mends(Cause.WILL_BE_UNDONE, Cause.CONTESTED)
def _keep_shard(problem: Problem, exam: Examination) -> Iterator[str]:
    """Stop another tool from undoing the shard: at admission, or by that tool's own means."""
    shell = exam.shell
    undoer, secrets = undone_with(problem, exam)
    if problem.reason is Cause.CONTESTED and problem.about.name in exam.secrets:
        secrets = [exam.secrets[problem.about.name][1]]
    offered = exam.live.admission_api and not exam.snapshot.admission
    if offered and undoer is not Undoer.MANIFEST:
        yield "# This API server can hold the shard at admission, against every tool that drops it."
        yield from _set_values(exam, {"admission.enabled": True})
        yield "# Or else, for each Secret:"
    for secret in secrets:
        source = secret.made_from
        if undoer is Undoer.MANIFEST:
            yield _undeclare(secret)
        elif source and source.kind == "ExternalSecret":
            yield from _merge_into(secret, source, exam)
        elif source and source.kind == "SealedSecret":
            yield shell.kubectl("annotate", secret.ref, f"{names.SEALED_PATCH}=true")
        elif undoer is Undoer.TERRAFORM:
            ignored = 'lifecycle { ignore_changes = [data["shard"]] }'
            yield f"# In the resource of {secret.name}: {ignored}"
        else:
            yield shell.kubectl(
                "get", secret.ref, "-o", "jsonpath={.metadata.managedFields[*].manager}"
            )
        if problem.reason is Cause.CONTESTED:
            yield "# Once that tool leaves the shard alone:"
            retry = shell.kubectl("annotate", secret.ref, "--overwrite", f"{names.RETRY}=")
            yield f"{retry}$(date +%s)"
    if undoer is Undoer.EXTERNAL_SECRETS:
        yield _IN_GIT


def _merge_into(secret: ClusterSecret, source: Ref, exam: Examination) -> Iterator[str]:
    """Have External Secrets merge into the Secret, unless Argo CD would then delete that.

    Merge drops the Secret's owner reference. With the tracking label that was copied to it, it then
    looks like a resource that was removed from Git.
    """
    tracking = exam.snapshot.argo.tracking_label
    if labels := [key for key in secret.labels if key == tracking or key.endswith("/instance")]:
        yield (
            f"# Do not set creationPolicy Merge for {secret.name} while it has the label "
            f"{labels[0]}, unless it is in Git itself: Argo CD would prune it."
        )
        return
    yield f"# Merge does not create {secret.name}, so first put an empty one with its label in Git."
    if owner := exam.live.external_owners.get(source.name):
        change = {"externalSecretSpec": {"target": {"creationPolicy": "Merge"}}}
        yield exam.shell.patch(Ref("ClusterExternalSecret", owner), {"spec": change})
    else:
        yield exam.shell.patch(source, {"spec": {"target": {"creationPolicy": "Merge"}}})


def _undeclare(secret: ClusterSecret) -> str:
    """Return the advice for a Secret whose manifest sets its shard."""
    pin = f"{names.PREFIX}pin"
    return f"# Remove shard from the manifest of {secret.name}. To hold it there, annotate {pin}."


@_mends(Cause.LOCAL_CLUSTER)
def _register_local_cluster(problem: Problem, exam: Examination) -> Iterator[str]:
    """Create a Secret for the local cluster, with the shard that runs it now."""
    if (local := exam.clusters.by_server.get(names.LOCAL_SERVER)) is None:
        return
    if local.owner.guessed:
        yield "# Where it runs now is unknown, so this may move it."
    argo = exam.snapshot.argo
    if argo.algorithm is not Algorithm.LEGACY or not argo.algorithm_known:
        yield from _wait_for_records(exam)
    data = {"name": names.LOCAL_NAME, "server": names.LOCAL_SERVER, "config": "{}"}
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": names.LOCAL_NAME, "labels": {names.SECRET_TYPE_LABEL: "cluster"}},
        "stringData": data | {"shard": str(local.baseline or 0)},
    }
    create = exam.shell.command("kubectl", "create", _AS_BALLAST, "-f", "-")
    yield f"echo {shlex.quote(json.dumps(secret, separators=(',', ':')))} | {create}"


@_mends(Cause.HAND_SET_PINS)
def _free_pins(problem: Problem, exam: Examination) -> Iterator[str]:
    """Have Ballast adopt the shards that were set by hand.

    Those that a manifest sets must go first, or adopting them starts a fight with its next apply.
    """
    pinned = [s for each, s in exam.secrets.values() if each.restriction is Restriction.HAND_SET]
    if declared := [each for each in pinned if each.shard_declared]:
        yield from map(_undeclare, declared)
    elif pinned:
        yield f"# This frees all of them. First annotate {names.PREFIX}pin on any that must stay."
        yield from _set_values(exam, {"policy.spec.adoptExisting": True})


@_mends(Cause.FALSE_PIN)
def _correct_false_pin(problem: Problem, exam: Examination) -> Iterator[str]:
    """Correct or remove a data.shard that is no bare number, or remove the label or annotation."""
    if problem.about.name not in exam.secrets:
        return
    assessed, _ = exam.secrets[problem.about.name]
    commands = []
    for secret in assessed.cluster.secrets:
        if secret.shard is None and secret.shard_text:
            commands.append(_correct_shard_text(secret, assessed, exam))
        if secret.false_pin:
            removed = {key: {names.FALSE_PIN: None} for key in ("labels", "annotations")}
            commands.append(exam.shell.patch(secret.ref, {"metadata": removed}))
    # The cluster has one problem for each of these faults, in the same order.
    faults = (each for each in assessed.findings.problems if each.reason is Cause.FALSE_PIN)
    yield from (line for each, line in zip(faults, commands, strict=True) if each == problem)


def _correct_shard_text(secret: ClusterSecret, assessed: AssessedCluster, exam: Examination) -> str:
    """Return the line that makes the pin that was meant, or removes a text that names no shard."""
    if secret.immutable:
        return f"# Create {secret.name} again without data.shard, since it is immutable."
    meant, controller = (secret.shard_text or "").strip(), exam.snapshot.controller
    # After a halt the shards are only assumed, and may be fewer than the pods.
    count = max(len(exam.shards.each), controller.workload.replicas if controller else 0)
    if meant not in map(str, range(count)):
        return exam.shell.patch(secret.ref, {"data": {"shard": None}}, _AS_BALLAST)
    change: dict[str, object] = {"stringData": {"shard": meant}}
    if assessed.restriction:
        return exam.shell.patch(secret.ref, change)
    # The annotation holds it there, so the value need not be one that was set by hand.
    change["metadata"] = {"annotations": {f"{names.PREFIX}pin": meant}}
    return exam.shell.patch(secret.ref, change, _AS_BALLAST)


# Memory and load


@_mends(Cause.OVER_CAPACITY, Cause.NO_ROOM, Cause.MEMORY_BURST, Cause.OUT_OF_MEMORY)
def _raise_limit(problem: Problem, exam: Examination) -> Iterator[str]:
    """Raise the memory limit to what the pods need, and replace those that keep being killed."""
    controller, forecast, pods = exam.snapshot.controller, exam.report.memory, exam.memory.pods
    if not (controller and forecast and pods) or forecast.lower_bound:
        return
    needed = forecast.needed_limit_mib
    if pods.any_killed:
        # The pods will start with the clusters that they have now.
        needed = max(needed, pods.limit_for(exam.memory.fullest))
    limit = pods.usual.limit
    if limit and (limit < needed or forecast.go_limit_is_too_low):
        limit = max(limit, needed)
        yield from _set_memory(controller.workload, "limits", limit, exam)
    # A StatefulSet's rollout waits for a pod that keeps being killed, and so never replaces it.
    for shard in exam.shards.each:
        failing = shard.record.looping or (shard.killed and not shard.ready)
        if shard.pod and failing and (pods.of(shard.number).limit or 0) < (limit or 0):
            yield _replace_pod(shard.pod, exam.shell)


def _set_memory(workload: Workload, amounts: str, mib: int, exam: Examination) -> Iterator[str]:
    """Yield the patch that sets the controller's "limits" or "requests" of memory.

    A limit comes with its GOMEMLIMIT, in the same patch so that the pods restart only once.
    """
    change: dict[str, object] = {"resources": {amounts: {"memory": f"{mib}Mi"}}}
    go_limit = f"{go_mem_limit_for(mib)}MiB" if amounts == "limits" else ""
    if workload.owner:
        owner = Ref("argocds.argoproj.io", workload.owner)
        yield exam.shell.patch(owner, {"spec": {"controller": change}})
        if go_limit:
            yield f"# Also set GOMEMLIMIT={go_limit} in its spec.controller.env."
        return
    if go_limit:
        change["env"] = [{"name": "GOMEMLIMIT", "value": go_limit, "valueFrom": None}]
    containers = {"containers": [{"name": workload.container.name, **change}]}
    patch = {"spec": {"template": {"spec": containers}}}
    yield exam.shell.patch(workload.ref, patch, form="strategic")
    yield _IN_GIT


def _replace_pod(pod: Pod, shell: Shell) -> str:
    """Return a command that deletes the pod, and that spares its successor if it is run again."""
    if not (revision := pod.labels.get(names.REVISION_LABEL)):
        return shell.kubectl("delete", Ref("Pod", pod.name))
    selectors = f"--selector={names.REVISION_LABEL}={revision}"
    named = f"--field-selector=metadata.name={pod.name}"
    return shell.command("kubectl", "delete", "pod", named, selectors)


@_mends(Cause.NODE_MEMORY)
def _raise_request(problem: Problem, exam: Examination) -> Iterator[str]:
    """Raise the memory request to what the pods are measured to need, if it is lower."""
    controller, pods = exam.snapshot.controller, exam.memory.pods
    if controller and pods and pods.measured:
        workload, needed = controller.workload, request_for(pods, exam.memory)
        if (workload.container.memory_request_mib or 0) < needed:
            yield from _set_memory(workload, "requests", needed, exam)


@_mends(Cause.SHARD_DOWN, Cause.SHARD_UNREADY)
def _inspect_pod(problem: Problem, exam: Examination) -> Iterator[str]:
    if pod := exam.shards.each[int(problem.about.name)].pod:
        yield exam.shell.kubectl("describe", Ref("Pod", pod.name))


@_mends(Cause.QUARANTINED)
def _explain_suspect(problem: Problem, exam: Examination) -> Iterator[str]:
    """Show what the operator knows of the cluster, if one is running."""
    if exam.live.leader and (assessed := exam.cluster_of(problem)):
        yield "# No command mends the cluster itself. This shows what Ballast knows of it:"
        yield exam.shell.command("ballast", "explain", "--", assessed.cluster.server)


@_mends(Cause.OVERSIZED)
def _split(problem: Problem, exam: Examination) -> Iterator[str]:
    if assessed := exam.cluster_of(problem):
        yield exam.shell.command("ballast", "split", "--", assessed.cluster.server)


@_mends(Cause.MEMORY_LEAK)
def _restart_leaking_pod(problem: Problem, exam: Examination) -> Iterator[str]:
    shard = exam.shards.each[int(problem.about.name)]
    if shard.pod and not shard.killed:
        yield exam.shell.kubectl("delete", Ref("Pod", shard.pod.name))


@_mends(Cause.SHARD_CRASHED)
def _inspect_crash(problem: Problem, exam: Examination) -> Iterator[str]:
    if pod := exam.shards.each[int(problem.about.name)].pod:
        yield exam.shell.kubectl("logs", Ref("Pod", pod.name), "--previous")
