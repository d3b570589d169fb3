"""Finds the application controller, and the settings that it runs with."""

import math
from collections.abc import Collection, Iterable, Mapping

import durationpy

from ballast.discovery.configmaps import SHARD_MAP, ConfigMap
from ballast.discovery.wire import go_integer, go_true
from ballast.discovery.workloads import DYNAMIC_FLAG
from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.objects import ArgoResource, Container, Pod, Ref, Workload
from ballast.model.placement import Algorithm
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import ArgoSettings, Controller, ControllerPod
from ballast.model.words import quoted, some

ConfigMaps = Mapping[str, ConfigMap]
_EMPTY = ConfigMap()


def _variable(container: Container, name: str, configmaps: ConfigMaps) -> str | None:
    """As the kubelet: the last entry wins, but one whose optional key is missing is skipped."""
    variable = container.env.get(name)
    while variable:
        if variable.configmap is None:
            return variable.value
        if variable.key in (data := configmaps.get(variable.configmap, _EMPTY).data):
            return data[variable.key]
        variable = variable.earlier
    for configmap, prefix in reversed(container.env_from):
        data = configmaps.get(configmap, _EMPTY).data
        if name.startswith(prefix) and (value := data.get(name.removeprefix(prefix))) is not None:
            return value
    return None


def _count(text: str | None) -> int:
    """Unset, invalid and 1 all mean that every pod handles every cluster."""
    return max(1, go_integer(text) or 1)


def _duration(flag: str | None, variable: str | None, default: float) -> float:
    if (number := go_integer(flag)) is not None:
        return max(0, number)
    try:
        seconds: float = durationpy.from_str(variable or "-1s").total_seconds()
    except (ValueError, OverflowError):
        return default
    return seconds if seconds >= 0 else default


def choose_workload(workloads: Collection[Workload]) -> tuple[Workload | None, Problem | None]:
    """Some installs leave a second workload with no replicas. Two that run are an obstacle."""
    ranked = sorted(workloads, key=lambda each: (not each.replicas, str(each.ref)))
    running = [str(each.ref) for each in ranked if each.replicas]
    if len(running) > 1:
        message = (
            f"more than one application controller runs here ({some(running)}), so the shard "
            "count is ambiguous. Scale the one that is not in use to 0."
        )
        return ranked[0], Problem(Cause.AMBIGUOUS_WORKLOAD, ranked[0].ref, message)
    return (ranked[0] if ranked else None), None


def argo_settings(workload: Workload | None, configmaps: ConfigMaps) -> ArgoSettings:
    container = workload.container if workload else Container()
    flags, default = container.flags, ArgoSettings()
    general = configmaps.get("argocd-cm", _EMPTY).data
    params = configmaps.get("argocd-cmd-params-cm", _EMPTY).data

    def variable(name: str, stock: str | None) -> str | None:
        """`stock` is the ConfigMap key that the stock manifests give the variable."""
        value = _variable(container, name, configmaps)
        return stock if value is None and name not in container.env else value

    algorithm = flags.get("sharding-method") or variable(
        "ARGOCD_CONTROLLER_SHARDING_ALGORITHM", params.get("controller.sharding.algorithm")
    )
    namespaces = flags.get("application-namespaces") or variable(
        "ARGOCD_APPLICATION_NAMESPACES", params.get("application.namespaces")
    )
    timeout = variable("ARGOCD_RECONCILIATION_TIMEOUT", general.get("timeout.reconciliation"))
    jitter = variable("ARGOCD_RECONCILIATION_JITTER", general.get("timeout.reconciliation.jitter"))
    return ArgoSettings(
        algorithm=next((each for each in Algorithm if each == algorithm), default.algorithm),
        app_namespaces=tuple(filter(None, map(str.strip, (namespaces or "").split(",")))),
        local_enabled=general.get("cluster.inClusterEnabled") != "false",
        reconcile_seconds=_duration(flags.get("app-resync"), timeout, default.reconcile_seconds),
        jitter_seconds=_duration(flags.get("app-resync-jitter"), jitter, default.jitter_seconds),
    )


def node_multipliers(
    nodes: Mapping[str, Mapping[str, str]], label: str | None
) -> tuple[dict[str, float], list[Problem]]:
    multipliers, problems = {}, []
    for node, labels in nodes.items():
        if label is None or label not in labels:
            continue
        try:
            number = float(labels[label])
        except ValueError:
            number = math.nan
        if 0 < number <= 1000:
            multipliers[node] = number
        else:
            message = (
                f"its label {label} is {quoted(labels[label])}, so its multiplier is 1. "
                "Set a number above 0, up to 1000."
            )
            problems.append(Problem(Cause.INVALID_NODE_LABEL, Ref("Node", node), message))
    return multipliers, problems


def find_controller(
    workload: Workload,
    pods: Iterable[Pod],
    configmaps: ConfigMaps,
    multipliers: Mapping[str, float],
    resources: Mapping[str, ArgoResource],
) -> Controller:
    container, stateful = workload.container, workload.ref.kind == "StatefulSet"
    switch = _variable(container, "ARGOCD_ENABLE_DYNAMIC_CLUSTER_DISTRIBUTION", configmaps) or ""
    dynamic = not stateful and (
        go_true(container.flags[DYNAMIC_FLAG])
        if DYNAMIC_FLAG in container.flags
        else switch.lower() == "true"
    )
    shard_of_pod = configmaps.get(SHARD_MAP, _EMPTY).shard_of_pod if dynamic else None

    def literal_count(of: Container) -> int | None:
        variable = of.env.get(REPLICAS_VARIABLE)
        if variable is None:
            return None if _variable(of, REPLICAS_VARIABLE, configmaps) else 1
        return None if variable.value is None else _count(variable.value)

    def ordinal(pod: Pod) -> int | None:
        prefix, _, number = pod.name.rpartition("-")
        return go_integer(number) if prefix == workload.ref.name else None

    members = tuple(
        ControllerPod(
            pod=pod,
            shard=ordinal(pod) if stateful else (shard_of_pod or {}).get(pod.name),
            count=None if dynamic else literal_count(pod.container),
            outdated=bool(workload.update_revision)
            and pod.labels.get("controller-revision-hash") not in (None, workload.update_revision),
            multiplier=multipliers.get(pod.node, 1) if pod.node else None,
        )
        for pod in sorted(pods, key=lambda pod: pod.name)
        if workload.selector.items() <= pod.labels.items()
        and (not stateful or ordinal(pod) is not None)
    )
    text = _variable(container, REPLICAS_VARIABLE, configmaps)
    source = container.env.get(REPLICAS_VARIABLE)
    hidden = source is not None and source.value is None and source.configmap is None
    fixed_shard = go_integer(_variable(container, "ARGOCD_CONTROLLER_SHARD", configmaps))
    return Controller(
        workload=workload,
        count=workload.replicas if dynamic else None if hidden else _count(text),
        pods=members,
        dynamic=dynamic,
        literal=not dynamic and literal_count(container) is not None,
        mapped=stateful or (shard_of_pod is not None and workload.replicas > 1),
        one_identity=not dynamic
        and (not stateful or (fixed_shard is not None and fixed_shard >= 0)),
        resource=resources.get(workload.owner or ""),
    )
