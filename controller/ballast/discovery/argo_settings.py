"""Works out the settings that the controller's pods really run with, as far as that can be seen.

Argo CD's ConfigMaps do not settle it. A pod takes each setting from a flag or else from an
environment variable, which the stock manifests fill from a ConfigMap when the pod starts. So a key
may be wired to nothing, overridden, or edited since. Each setting is therefore traced from the
running pods back to its source. Where the trace ends at something that Ballast cannot see, the
value comes with a doubt, and is only a guess.
"""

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
GENERAL = "argocd-cm"
PARAMETERS = "argocd-cmd-params-cm"


class _Reading(Struct, frozen=True):
    """The value of a variable or setting. `text` is None if it is unset or cannot be seen."""

    text: str | None = None
    # Why the pods may have another value, and the remedy.
    doubt: str = ""
    # When the ConfigMap key that the value comes from may last have changed.
    edited_at: float = 0
    # True if nothing in the container refers to the variable.
    unwired: bool = False
    # True if the doubt is that the ConfigMap is newer than the pods.
    outdated: bool = False


class _Setting(Struct, frozen=True):
    """The places where one of the controller's settings can be made."""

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
# Every setting that is read, and what follows if its value is unknown.
_CONSEQUENCES = {
    _ALGORITHM: "where a cluster without a shard runs is a guess",
    _NAMESPACES: "Applications in other namespaces may be miscounted",
    _TIMEOUT: "a stalled cluster cannot be told",
    _JITTER: "a stalled cluster cannot be told",
}


def _sources(container: Container, name: str) -> Iterator[Variable | None]:
    """Yield the possible sources of a variable, the one that wins first. None stands for a Secret.

    As in the kubelet, the last entry of `env` wins, then earlier ones, and then those of `envFrom`.
    """
    variable = container.env.get(name)
    while variable:
        yield variable
        variable = variable.earlier
    for configmap, prefix in reversed(container.env_from):
        if name.startswith(prefix):
            yield Variable(None, configmap, name.removeprefix(prefix)) if configmap else None


def read_variable(container: Container, name: str, configmaps: ConfigMaps) -> _Reading:
    """Return the value that an environment variable would have if the container started now."""
    doubt = ""
    for source in _sources(container, name):
        if source is None:
            doubt = doubt or "a Secret in envFrom may set it. Give it a value in env"
        elif source.value is not None:
            return _Reading(source.value, doubt)
        elif source.configmap is None:
            return _Reading(None, doubt or "Ballast cannot read its source. Make it a literal")
        elif source.key in (configmap := configmaps.get(source.configmap, ABSENT)).data:
            return _Reading(
                configmap.data[source.key], doubt, configmap.edited_at.get(source.key, 0)
            )
        elif configmap.defect:
            doubt = doubt or f"the ConfigMap behind it cannot be read. {configmap.defect}"
    return _Reading(None, doubt, unwired=name not in container.env and not doubt)


def _stock_value(setting: _Setting, configmaps: ConfigMaps) -> str | None:
    return configmaps.get(setting.configmap, ABSENT).data.get(setting.key)


def _of_container(setting: _Setting, container: Container, configmaps: ConfigMaps) -> _Reading:
    """Return a setting's value in one container: that of its flag, or else of its variable."""
    flag = container.flags.get(setting.flag)
    if flag and "$(" not in flag:
        # These two flags take a bare number of seconds.
        timed = setting in (_TIMEOUT, _JITTER) and go_integer(flag) is not None
        return _Reading(f"{flag}s" if timed else flag)
    reading = read_variable(container, setting.variable, configmaps)
    if flag:
        return _Reading(reading.text, f"--{setting.flag} holds a variable. Write its value there")
    if container.scripted:
        return _Reading(reading.text, "a script starts the controller. Run it directly")
    return reading


def _of_pods(
    setting: _Setting,
    workload: Workload | None,
    pods: Sequence[Pod],
    containers: Sequence[Container],
    configmaps: ConfigMaps,
) -> _Reading:
    """Return the value that the running pods took for a setting when they started.

    It is in doubt if they disagree, or if its ConfigMap has been edited since.
    """
    stock = _stock_value(setting, configmaps)
    if workload is None:
        return _Reading(stock, "there is no controller to read it from")
    first, *others = (_of_container(setting, each, configmaps) for each in containers)
    text = stock if first.doubt and first.text is None else first.text
    if doubt := next((each.doubt for each in (first, *others) if each.doubt), ""):
        return _Reading(text, doubt)
    if any(each.text != first.text for each in others):
        return _Reading(text, "the pods disagree on it. Let the rollout finish")
    edited_at = first.edited_at
    if setting is _ALGORITHM and first.text is None and not first.unwired:
        # A removed key leaves no time of its own, so any edit may have removed it.
        edited_at = max(configmaps.get(setting.configmap, ABSENT).edited_at.values(), default=0)
    if any(0 < pod.started_at < edited_at for pod in pods):
        restart = f"kubectl rollout restart {workload.ref.kind.lower()}/{workload.ref.name}"
        doubt = f"its ConfigMap was edited after the pods started. Run {restart}"
        return _Reading(text, doubt, outdated=True)
    return first


_PLAIN_DURATION = re.compile(r"[0-9]+[smhd]")
_GO_DURATION = re.compile(r"\+?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[nu\u00b5m]?s|m|h)){1,9}|0")


def _seconds(reading: _Reading, like_go: bool) -> float | None:
    """Return a duration in seconds, or None if Argo CD rejects it.

    `like_go` also allows Go's forms, such as 1h30m, beside a whole number with one unit.
    """
    text = reading.text or ""
    if not (_PLAIN_DURATION.fullmatch(text) or (like_go and _GO_DURATION.fullmatch(text))):
        return None
    try:
        return durationpy.from_str(text).total_seconds()
    except (ValueError, OverflowError):
        return None


def _default_period(version: tuple[int, int, int] | None) -> tuple[int, int]:
    """Return a release's default reconciliation timeout and jitter, in seconds."""
    if version is None:
        # Take the longer of each, so that nothing is called stalled too early.
        return 180, 60
    return (120, 60) if version >= (3,) else (180, 0)


def _is_unread(setting: _Setting, reading: _Reading, configmaps: ConfigMaps) -> bool:
    """Return whether the setting's stock key has a value that the container never reads."""
    return reading.unwired and bool(_stock_value(setting, configmaps))


def _explain_ignored(
    workload: Workload, setting: _Setting, reading: _Reading, usable: bool, configmaps: ConfigMaps
) -> Iterator[Problem]:
    """Yield a problem if a setting is made and has no effect, being unread or invalid."""
    if _is_unread(setting, reading, configmaps):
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


def _explain_doubts(
    workload: Workload, readings: Mapping[_Setting, _Reading]
) -> dict[str, Problem]:
    """Return one problem for each doubt, with all the settings that it concerns."""
    problems = {}
    for doubt in dict.fromkeys(each.doubt for each in readings.values() if each.doubt):
        unknown = [setting for setting, each in readings.items() if each.doubt == doubt]
        effects = "; ".join(dict.fromkeys(_CONSEQUENCES[each] for each in unknown))
        variables = ", ".join(each.variable for each in unknown)
        message = f"what its pods take for {variables} is unknown ({effects}): {doubt}."
        problems[doubt] = Problem(Cause.ARGO_SETTING_UNKNOWN, workload.ref, message, advice=True)
    return problems


def read_settings(
    workload: Workload | None, pods: Sequence[Pod], configmaps: ConfigMaps
) -> tuple[ArgoSettings, list[Problem]]:
    """Return Argo CD's settings, and advice about those that are ignored or in doubt.

    They are read from the pods or, if there are none, from the workload's template.
    """
    # Pods are mostly alike and each reading takes time, so a run of equal containers is read once.
    running = [each for each, _ in groupby(pod.container for pod in pods)]
    containers = running or ([workload.container] if workload else [])
    readings = {
        each: _of_pods(each, workload, pods, containers, configmaps) for each in _CONSEQUENCES
    }
    version = min((each.version for each in containers if each.version), default=None)

    def since(*release: int) -> bool:
        """Return whether every pod runs at least this release. An unknown one counts as new."""
        return version is None or version >= release

    offered = [a for a in Algorithm if a is not Algorithm.CONSISTENT_HASHING or since(2, 12)]
    algorithm = next((each for each in offered if each == readings[_ALGORITHM].text), None)
    patterns = filter(None, map(str.strip, (readings[_NAMESPACES].text or "").split(",")))
    timeout = _seconds(readings[_TIMEOUT], like_go=since(2, 14))
    jitter = _seconds(readings[_JITTER], like_go=since(2, 14))
    default_timeout, default_jitter = _default_period(version)
    general = configmaps.get(GENERAL, ABSENT).data
    local = general.get("cluster.inClusterEnabled") != "false"
    preserved = configmaps.get(PARAMETERS, ABSENT).data.get(PRESERVED, "")
    doubts = _explain_doubts(workload, readings) if workload else {}
    settings = ArgoSettings(
        algorithm=algorithm or Algorithm.LEGACY,
        # Before 2.13, a pattern cannot be a /regular expression/.
        app_namespaces=tuple(each for each in patterns if since(2, 13) or each[0] != "/"),
        local_enabled=local,
        reconcile_seconds=default_timeout if timeout is None else timeout,
        jitter_seconds=default_jitter if jitter is None else jitter,
        algorithm_known=not readings[_ALGORITHM].doubt,
        period_known=not (readings[_TIMEOUT].doubt or readings[_JITTER].doubt),
        skips_clusters=since(3, 4),
        preserves_owners=OWNER in map(str.strip, preserved.split(",")),
        tracking_label=general.get("application.instanceLabelKey", ""),
        unread=tuple(
            (setting.variable, setting.configmap, setting.key)
            for setting, reading in readings.items()
            if _is_unread(setting, reading, configmaps)
        ),
        outdated=next((doubts[each.doubt] for each in readings.values() if each.outdated), None),
        local_lingers=not local and not since(3),
        shows_named_servers=version is not None and not (3, 0, 0) <= version < (3, 0, 6),
    )
    if workload is None:
        return settings, []
    parsed = {_ALGORITHM: algorithm, _NAMESPACES: patterns, _TIMEOUT: timeout, _JITTER: jitter}
    problems = list(doubts.values())
    for setting, reading in readings.items():
        usable = parsed[setting] is not None
        problems += _explain_ignored(workload, setting, reading, usable, configmaps)
    return settings, problems
