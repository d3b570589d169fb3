"""The application controller's container in a pod spec, trimmed to what concerns sharding."""

import itertools
import re

from msgspec.structs import replace

from ballast.discovery.sidecar import find_sidecar
from ballast.discovery.wire import Wire, go_integer
from ballast.model.memory import MIB
from ballast.model.names import DYNAMIC_VARIABLE, NAME_VARIABLE, REPLICAS_VARIABLE, SHARD_VARIABLE
from ballast.model.objects import Container, Variable

PROGRAM = "argocd-application-controller"
# Only these are kept: other variables and flags may hold passwords.
VARIABLES = frozenset(
    {
        REPLICAS_VARIABLE,
        SHARD_VARIABLE,
        "ARGOCD_CONTROLLER_SHARDING_ALGORITHM",
        DYNAMIC_VARIABLE,
        NAME_VARIABLE,
        "ARGOCD_APPLICATION_NAMESPACES",
        "ARGOCD_RECONCILIATION_TIMEOUT",
        "ARGOCD_RECONCILIATION_JITTER",
        "GOGC",
    }
)
FLAGS = frozenset(
    {"sharding-method", "application-namespaces", "app-resync", "app-resync-jitter", "metrics-port"}
)
DYNAMIC_FLAG = "dynamic-cluster-distribution-enabled"
# Other images, such as a vendor's or a team's own, often carry a version of their own.
_IMAGE = re.compile(r"(?:^|/)argo-?cd:v?([0-9]{1,3})\.([0-9]{1,3})\.([0-9]{1,3})(?![0-9])")
_QUANTITY = re.compile(r"\+?([0-9]{1,20}(?:\.[0-9]*)?(?:[eE]\+?[0-9]{1,2})?)(?:([mkKMGTPE])(i)?)?")


class _Key(Wire):
    name: str = ""
    key: str = ""


class _Source(Wire):
    config_map_key_ref: _Key | None = None


class _Variable(Wire):
    name: str
    value: str = ""
    value_from: _Source | None = None


class _Import(Wire):
    prefix: str = ""
    config_map_ref: _Key | None = None


class _Port(Wire):
    container_port: int
    name: str = ""


class _Limits(Wire):
    memory: str | float = ""


class _Resources(Wire):
    limits: _Limits | None = None


class _Container(Wire):
    name: str = ""
    image: str = ""
    command: list[str] = []
    args: list[str] = []
    env: list[_Variable] = []
    env_from: list[_Import] = []
    ports: list[_Port] = []
    resources: _Resources | None = None


class PodSpec(Wire):
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    node_name: str = ""
    resources: _Resources | None = None


def _flags(words: list[str]) -> dict[str, str]:
    flags: dict[str, str] = {}
    for word, following in itertools.pairwise([*words, ""]):
        name, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--"):
            continue
        if name == DYNAMIC_FLAG:
            flags[name] = value if equals else "true"
        elif name in FLAGS:
            value = value if equals else following
            adds_up = name == "application-namespaces" and name in flags
            flags[name] = f"{flags[name]},{value}" if adds_up else value
    return flags


def _variable(position: int, wire: _Variable) -> Variable:
    if not wire.value_from:
        # The kubelet fills $(NAME) in from variables that Ballast does not keep.
        return Variable(value=None if "$(" in wire.value else wire.value, position=position)
    key = wire.value_from.config_map_key_ref
    return Variable(None, key.name if key else None, key.key if key else "", position)


def runs_controller(container: _Container) -> bool:
    return container.name.endswith("application-controller") or any(
        word.rpartition("/")[2] == PROGRAM for word in (container.command + container.args)[:2]
    )


def _version(image: str) -> tuple[int, int, int] | None:
    if not (found := _IMAGE.search(image)):
        return None
    major, minor, patch = map(int, found.groups())
    return (major, minor, patch) if major >= 2 or "argoproj/" in image else None


def _scripted(words: list[str]) -> bool:
    if not words or words[0].startswith("-"):
        return False
    return not any(re.fullmatch(rf"(\S*/)?({PROGRAM}|argocd)", word) for word in words)


def _limit_mib(resources: _Resources | None) -> int | None:
    found = _QUANTITY.fullmatch(
        str(resources.limits.memory if resources and resources.limits else "")
    )
    if not found:
        return None
    number, prefix, binary = found.groups()
    power = -1 if prefix == "m" else " KMGTPE".index((prefix or " ").upper())
    return int(float(number) * (1024 if binary else 1000) ** power / MIB) or None


def controller_container(spec: PodSpec) -> Container:
    position = next((at for at, each in enumerate(spec.containers) if runs_controller(each)), 0)
    wire = spec.containers[position] if spec.containers else _Container()
    flags = _flags(wire.command + wire.args)
    named_port = next((port.container_port for port in wire.ports if port.name == "metrics"), 8082)
    env: dict[str, Variable] = {}
    for at, each in enumerate(wire.env):
        if each.name in VARIABLES:
            env[each.name] = replace(_variable(at, each), earlier=env.get(each.name))
    return Container(
        position=position,
        flags=flags,
        env=env,
        env_from=tuple(
            (i.config_map_ref.name if i.config_map_ref else None, i.prefix) for i in wire.env_from
        ),
        has_env=bool(wire.env),
        metrics_port=go_integer(flags.get("metrics-port")) or named_port,
        version=_version(wire.image),
        scripted=_scripted(wire.command + wire.args),
        memory_limit_mib=_limit_mib(wire.resources) or _limit_mib(spec.resources),
        sidecar=find_sidecar(
            (each.command + each.args for each in (*spec.init_containers, *spec.containers)),
            wire.command + wire.args,
        ),
    )
