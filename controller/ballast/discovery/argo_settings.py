"""The settings that the controller's pods really run with, as far as that can be seen."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import durationpy
from msgspec import Struct

from ballast.discovery.configmaps import ABSENT, ConfigMap
from ballast.discovery.wire import go_integer
from ballast.model.messages import quoted
from ballast.model.objects import Container, Pod, Ref, Variable, Workload
from ballast.model.placement import Algorithm
from ballast.model.problems import Cause, Problem
from ballast.model.sharing import OWNER, PRESERVED
from ballast.model.snapshot import ArgoSettings

ConfigMaps = Mapping[str, ConfigMap]
GENERAL, PARAMETERS = "argocd-cm", "argocd-cmd-params-cm"
_PLAIN_DURATION = re.compile(r"[0-9]+[smhd]")
_GO_DURATION = re.compile(r"\+?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[nu\u00b5m]?s|m|h)){1,9}|0")


class Reading(Struct, frozen=True):
    text: str | None = None
    # Why the pods may have another value, and the remedy.
    doubt: str = ""
    # When the ConfigMap key that it comes from may last have changed.
    edited_at: float = 0
    # Nothing in the container refers to it.
    unwired: bool = False


class _Setting(Struct, frozen=True):
    flag: str
    variable: str
    # Where the stock manifests take the variable from.
    configmap: str
    key: str


_ALGORITHM = _Setting(
    "sharding-method",
    "ARGOCD_CONTROLLER_SHARDING_ALGORITHM",
    PARAMETERS,
    "controller.sharding.algorithm",
)
_NAMESPACES = _Setting(
    "application-namespaces", "ARGOCD_APPLICATION_NAMESPACES", PARAMETERS, "application.namespaces"
)
_TIMEOUT = _Setting(
    "app-resync", "ARGOCD_RECONCILIATION_TIMEOUT", GENERAL, "timeout.reconciliation"
)
_JITTER = _Setting(
    "app-resync-jitter", "ARGOCD_RECONCILIATION_JITTER", GENERAL, "timeout.reconciliation.jitter"
)
_CONSEQUENCES = {
    _ALGORITHM: "where a cluster without a shard runs is a guess",
    _NAMESPACES: "Applications in other namespaces may be miscounted",
    _TIMEOUT: "a stalled cluster cannot be told",
    _JITTER: "a stalled cluster cannot be told",
}


def _sources(container: Container, name: str) -> Iterator[Variable | None]:
    """As the kubelet: the last entry wins, then earlier ones, then imports. None is a Secret."""
    variable = container.env.get(name)
    while variable:
        yield variable
        variable = variable.earlier
    for configmap, prefix in reversed(container.env_from):
        if name.startswith(prefix):
            yield Variable(None, configmap, name.removeprefix(prefix)) if configmap else None


def read_variable(container: Container, name: str, configmaps: ConfigMaps) -> Reading:
    doubt = ""
    for source in _sources(container, name):
        if source is None:
            doubt = doubt or "a Secret in envFrom may set it. Give it a value in env"
        elif source.value is not None:
            return Reading(source.value, doubt)
        elif source.configmap is None:
            return Reading(None, doubt or "Ballast cannot read its source. Make it a literal")
        elif source.key in (configmap := configmaps.get(source.configmap, ABSENT)).data:
            return Reading(
                configmap.data[source.key], doubt, configmap.edited_at.get(source.key, 0)
            )
        elif configmap.defect:
            doubt = doubt or f"the ConfigMap behind it cannot be read. {configmap.defect}"
    return Reading(None, doubt, unwired=name not in container.env and not doubt)


def _of_container(setting: _Setting, container: Container, configmaps: ConfigMaps) -> Reading:
    flag = container.flags.get(setting.flag)
    if flag and "$(" not in flag:
        timed = setting in (_TIMEOUT, _JITTER) and go_integer(flag) is not None
        return Reading(f"{flag}s" if timed else flag)
    reading = read_variable(container, setting.variable, configmaps)
    if flag:
        return Reading(reading.text, f"--{setting.flag} holds a variable. Write its value there")
    if container.scripted:
        return Reading(reading.text, "a script starts the controller. Run it directly")
    return reading


def _read(
    setting: _Setting,
    workload: Workload | None,
    pods: Sequence[Pod],
    containers: Sequence[Container],
    configmaps: ConfigMaps,
) -> Reading:
    """What the running pods read when they started."""
    stock = configmaps.get(setting.configmap, ABSENT).data.get(setting.key)
    if workload is None:
        return Reading(stock, "there is no controller to read it from")
    first, *others = (_of_container(setting, each, configmaps) for each in containers)
    text = stock if first.doubt and first.text is None else first.text
    if doubt := next((each.doubt for each in (first, *others) if each.doubt), ""):
        return Reading(text, doubt)
    if any(each.text != first.text for each in others):
        return Reading(text, "the pods disagree on it. Let the rollout finish")
    edited_at = first.edited_at
    if setting is _ALGORITHM and first.text is None and not first.unwired:
        # A removed key leaves no time of its own, so any edit may have removed it.
        edited_at = max(configmaps.get(setting.configmap, ABSENT).edited_at.values(), default=0)
    if any(0 < pod.started_at < edited_at for pod in pods):
        restart = f"kubectl rollout restart {workload.ref.kind.lower()}/{workload.ref.name}"
        return Reading(text, f"its ConfigMap was edited after the pods started. Run {restart}")
    return first


def _seconds(reading: Reading, like_go: bool) -> float | None:
    """None for what Argo CD rejects."""
    text = reading.text or ""
    if not (_PLAIN_DURATION.fullmatch(text) or (like_go and _GO_DURATION.fullmatch(text))):
        return None
    try:
        return durationpy.from_str(text).total_seconds()
    except (ValueError, OverflowError):
        return None


def _unread(setting: _Setting, reading: Reading, configmaps: ConfigMaps) -> str | None:
    """The value of the key, if nothing in the container refers to it."""
    return (
        configmaps.get(setting.configmap, ABSENT).data.get(setting.key) if reading.unwired else None
    )


def _explain(
    workload: Workload, setting: _Setting, reading: Reading, usable: bool, configmaps: ConfigMaps
) -> Iterator[Problem]:
    if _unread(setting, reading, configmaps):
        message = (
            f"its {setting.key} does nothing, since {workload.ref} does not read it. Set "
            f"{setting.variable} there, or remove the key."
        )
        about = Ref("ConfigMap", setting.configmap)
        yield Problem(Cause.ARGO_SETTING_IGNORED, about, message, advice=True)
    elif reading.text and not usable and not reading.doubt:
        message = (
            f"its {setting.variable} is {quoted(reading.text)}, which this Argo CD does not "
            f"accept, so it uses its default. Correct {setting.key} in {setting.configmap}."
        )
        yield Problem(Cause.ARGO_SETTING_IGNORED, workload.ref, message, advice=True)


def _explain_doubts(workload: Workload, readings: Mapping[_Setting, Reading]) -> Iterator[Problem]:
    for doubt in dict.fromkeys(each.doubt for each in readings.values() if each.doubt):
        unknown = [setting for setting, each in readings.items() if each.doubt == doubt]
        effects = "; ".join(dict.fromkeys(_CONSEQUENCES[each] for each in unknown))
        variables = ", ".join(each.variable for each in unknown)
        message = f"what its pods take for {variables} is unknown ({effects}): {doubt}."
        yield Problem(Cause.ARGO_SETTING_UNKNOWN, workload.ref, message, advice=True)


def read_settings(
    workload: Workload | None, pods: Sequence[Pod], configmaps: ConfigMaps
) -> tuple[ArgoSettings, list[Problem]]:
    # Pods are mostly alike, and each reading takes time.
    running = [each for each, _ in groupby(pod.container for pod in pods)]
    containers = running or ([workload.container] if workload else [])
    readings = {each: _read(each, workload, pods, containers, configmaps) for each in _CONSEQUENCES}
    version = min((each.version for each in containers if each.version), default=None)

    def since(*release: int) -> bool:
        return version is None or version >= release

    offered = [a for a in Algorithm if a is not Algorithm.CONSISTENT_HASHING or since(2, 12)]
    algorithm = next((each for each in offered if each == readings[_ALGORITHM].text), None)
    patterns = filter(None, map(str.strip, (readings[_NAMESPACES].text or "").split(",")))
    timeout, jitter = (_seconds(readings[each], since(2, 14)) for each in (_TIMEOUT, _JITTER))
    # Where the version is unknown, the longer of each, so that nothing is called stalled early.
    defaults = (180, 60) if version is None else (120, 60) if since(3) else (180, 0)
    local = configmaps.get(GENERAL, ABSENT).data.get("cluster.inClusterEnabled") != "false"
    preserved = configmaps.get(PARAMETERS, ABSENT).data.get(PRESERVED, "")
    settings = ArgoSettings(
        algorithm=algorithm or Algorithm.LEGACY,
        app_namespaces=tuple(each for each in patterns if since(2, 13) or each[0] != "/"),
        local_enabled=local,
        reconcile_seconds=defaults[0] if timeout is None else timeout,
        jitter_seconds=defaults[1] if jitter is None else jitter,
        algorithm_known=not readings[_ALGORITHM].doubt,
        period_known=not (readings[_TIMEOUT].doubt or readings[_JITTER].doubt),
        skips_clusters=since(3, 4),
        preserves_owners=OWNER in map(str.strip, preserved.split(",")),
        unread=tuple(
            (setting.variable, setting.configmap, setting.key)
            for setting, reading in readings.items()
            if _unread(setting, reading, configmaps)
        ),
        local_lingers=not local and not since(3),
        shows_named_servers=version is not None and not (3, 0, 0) <= version < (3, 0, 6),
    )
    parsed = {_ALGORITHM: algorithm, _NAMESPACES: patterns, _TIMEOUT: timeout, _JITTER: jitter}
    if workload is None:
        return settings, []
    problems = list(_explain_doubts(workload, readings))
    for setting, reading in readings.items():
        problems += _explain(workload, setting, reading, parsed[setting] is not None, configmaps)
    return settings, problems
