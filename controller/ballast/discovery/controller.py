"""Finds the application controller: its workload, its shard count, and each pod's shard.

Argo CD has two layouts. In a StatefulSet, a pod's ordinal is its shard and an environment variable
gives the count. Under dynamic distribution, the count is a Deployment's replicas, and the pods
claim their shards in a ConfigMap.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

from ballast.discovery.argo_settings import ConfigMaps, read_variable
from ballast.discovery.configmaps import ABSENT, SHARD_MAP
from ballast.discovery.wire import go_integer, go_true
from ballast.discovery.workloads import PROCESSORS_FLAG, PROCESSORS_VARIABLE, PROGRAM
from ballast.model import names
from ballast.model.messages import quoted, some
from ballast.model.objects import ArgoResource, Container, Pod, Ref, Workload
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import Controller, ControllerPod


def _shard_count(text: str | None) -> int:
    """Return the count that a pod reads from `text`. Unset or invalid means 1: no sharding."""
    return max(1, go_integer(text) or 1)


def choose_workload(workloads: Collection[Workload]) -> tuple[Workload | None, Problem | None]:
    """Return the controller's workload, and a problem if more than one has replicas.

    Some installs leave a second workload with no replicas, which does no harm.
    """
    ranked = sorted(workloads, key=lambda each: (not each.replicas, str(each.ref)))
    running = [each for each in ranked if each.replicas]
    if len(running) > 1:
        listed = some([str(each.ref) for each in running])
        message = (
            f"more than one application controller runs here ({listed}), so the shard "
            "count is ambiguous. Scale the one that is not in use to 0."
        )
        if any(names.SHARD_VARIABLE in each.container.env for each in running):
            message = (
                f"the shards have a workload each, set by {names.SHARD_VARIABLE} ({listed}). "
                "Ballast does not support that layout. Leave them running, or replace them with "
                "one StatefulSet of as many replicas."
            )
        return ranked[0], Problem(Cause.AMBIGUOUS_WORKLOAD, ranked[0].ref, message)
    return (ranked[0] if ranked else None), None


def pods_of(workload: Workload, pods: Iterable[Pod]) -> list[Pod]:
    """Return the workload's pods, sorted by name."""
    stateful = workload.ref.kind == "StatefulSet"
    return [
        pod
        for pod in sorted(pods, key=lambda pod: pod.name)
        if workload.selector.items() <= pod.labels.items()
        and (not stateful or _ordinal(workload, pod.name) is not None)
    ]


def _ordinal(workload: Workload, name: str) -> int | None:
    """Return a pod's number in the StatefulSet, or None if it is not named as a member."""
    prefix, _, number = name.rpartition("-")
    return go_integer(number) if prefix == workload.ref.name else None


def _asks_for_dynamic(container: Container, configmaps: ConfigMaps) -> bool:
    if names.DYNAMIC_FLAG in container.flags:
        return go_true(container.flags[names.DYNAMIC_FLAG])
    return (
        read_variable(container, names.DYNAMIC_VARIABLE, configmaps).text or ""
    ).lower() == "true"


def contradictions(workload: Workload, configmaps: ConfigMaps) -> Iterator[Problem]:
    """Yield a problem if dynamic distribution is turned on where it cannot work.

    With it, a pod takes the shard count from a Deployment of a given name.
    """
    if not _asks_for_dynamic(workload.container, configmaps):
        return
    name = read_variable(workload.container, names.NAME_VARIABLE, configmaps)
    if workload.ref.kind != "Deployment":
        message = (
            "it has dynamic cluster distribution turned on, which works only in a Deployment. "
            f"Remove {names.DYNAMIC_VARIABLE}, or run the controller as a Deployment."
        )
    elif not name.doubt and (name.text or PROGRAM) != workload.ref.name:
        message = (
            f"its pods take the shard count from a Deployment named {quoted(name.text or PROGRAM)}."
            f" Set {names.NAME_VARIABLE}={workload.ref.name} in its pod template."
        )
    else:
        return
    yield Problem(Cause.CONTRADICTORY_SETTINGS, workload.ref, message)


def node_multipliers(
    nodes: Mapping[str, Mapping[str, str]], label: str | None
) -> tuple[dict[str, float], list[Problem]]:
    """Return the weight multiplier of each Node with the label, and a problem for each bad one."""
    multipliers = {}
    problems = []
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


def _literal_count(container: Container, configmaps: ConfigMaps) -> int | None:
    """Return the shard count in a container's own spec, or None if it is read from elsewhere."""
    variable = container.env.get(names.REPLICAS_VARIABLE)
    if variable is None:
        return 1 if read_variable(container, names.REPLICAS_VARIABLE, configmaps).unwired else None
    return None if variable.value is None else _shard_count(variable.value)


def _is_outdated(pod: Pod, workload: Workload) -> bool:
    revision = pod.labels.get(names.REVISION_LABEL)
    return bool(workload.update_revision) and revision not in (None, workload.update_revision)


def _operation_processors(container: Container, configmaps: ConfigMaps) -> int | None:
    """Return how many syncs a pod runs at once, or None if that is left to Argo CD's default."""
    variable = read_variable(container, PROCESSORS_VARIABLE, configmaps).text
    return go_integer(container.flags.get(PROCESSORS_FLAG, variable))


def find_controller(
    workload: Workload,
    pods: Iterable[Pod],
    configmaps: ConfigMaps,
    multipliers: Mapping[str, float],
    resources: Mapping[str, ArgoResource],
    evicted: Mapping[str, float],
) -> Controller:
    """Return the controller that a workload runs, with its pods and the shard of each.

    `evicted` says when pods were evicted for memory, by their names.
    """
    container = workload.container
    stateful = workload.ref.kind == "StatefulSet"
    dynamic = not stateful and _asks_for_dynamic(container, configmaps)
    shard_of_pod = configmaps.get(SHARD_MAP, ABSENT).shard_of_pod if dynamic else None

    def shard_of(name: str) -> int | None:
        return _ordinal(workload, name) if stateful else (shard_of_pod or {}).get(name)

    members = tuple(
        ControllerPod(
            pod=pod,
            shard=shard_of(pod.name),
            count=None if dynamic else _literal_count(pod.container, configmaps),
            outdated=_is_outdated(pod, workload),
            multiplier=multipliers.get(pod.node, 1) if pod.node else None,
        )
        for pod in pods_of(workload, pods)
    )
    told = read_variable(container, names.REPLICAS_VARIABLE, configmaps)
    told_count = None if told.doubt else _shard_count(told.text)
    fixed_shard = go_integer(read_variable(container, names.SHARD_VARIABLE, configmaps).text)
    # A pod takes its shard from the number at the end of its name, unless a variable fixes it.
    numbered = stateful and (fixed_shard is None or fixed_shard < 0)
    return Controller(
        workload=workload,
        count=workload.replicas if dynamic else told_count,
        pods=members,
        dynamic=dynamic,
        literal=not dynamic and _literal_count(container, configmaps) is not None,
        mapped=stateful or (shard_of_pod is not None and workload.replicas > 1),
        one_identity=not dynamic and not numbered,
        resource=resources.get(workload.owner or ""),
        evictions={n: at for name, at in evicted.items() if (n := shard_of(name)) is not None},
        processors=_operation_processors(container, configmaps),
    )
