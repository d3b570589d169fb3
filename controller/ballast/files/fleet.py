"""Checks a Fleet document against the model's types, and says where it is wrong."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from msgspec import inspect
from msgspec.structs import replace

from ballast.discovery.wire import cluster_name, server_url
from ballast.files.documents import Lined
from ballast.model.fleet import Fleet, FleetCluster
from ballast.model.messages import BadInput, counted, quoted
from ballast.model.names import API_VERSION, LOCAL_NAME, LOCAL_SERVER

Path = tuple[str | int, ...]

_NUMBER = re.compile(r"[+-]?[0-9]{1,20}(\.[0-9]{0,20})?([eE][+-]?[0-9]{1,2})?")
# 1.000 is one or a thousand, by the writer's country.
_AMBIGUOUS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Empty says that the cluster has none. Under any other key it stands for the default.
_MAY_BE_EMPTY = ("uid", "argocdName")


class _Flaw(Exception):
    def __init__(self, path: Path, cause: str) -> None:
        self.path, self.cause = path, cause


def fleet_from(document: dict[str, Any]) -> Fleet:
    # These give a file somewhere to put a name, and anchors.
    known = {k: v for k, v in document.items() if k != "metadata" and not k.startswith("x-")}
    try:
        if known.get("apiVersion", API_VERSION) != API_VERSION:
            raise _Flaw(("apiVersion",), f"this release reads only {API_VERSION}")
        fleet: Fleet = _value(known, inspect.type_info(Fleet), ())
        clusters = tuple(
            replace(
                c, name=cluster_name(c.name) or server_url(c.server), server=server_url(c.server)
            )
            for c in fleet.clusters
        )
        fleet = replace(fleet, clusters=clusters)
        for flaw in _conflicts(fleet):
            raise flaw
    except _Flaw as flaw:
        raise BadInput(f"{_place(document, flaw.path)}{flaw.cause}") from None
    return fleet


def _conflicts(fleet: Fleet) -> Iterator[_Flaw]:
    if fleet.kind != "Fleet":
        yield _Flaw(("kind",), f"must be Fleet, not {quoted(fleet.kind)}")
    if fleet.ceiling and fleet.ceiling < fleet.shards:
        yield _Flaw(("ceiling",), f"must be at least shards, which is {fleet.shards}")
    settings: dict[int, int] = {}
    for position, setting in enumerate(fleet.shard_settings):
        if (first := settings.setdefault(setting.shard, position)) != position:
            cause = f"a duplicate of shardSettings[{first}]. Merge the two"
            yield _Flaw(("shardSettings", position, "shard"), cause)
        if setting.shard >= fleet.shards:
            yield _Flaw(("shardSettings", position, "shard"), _no_such(setting.shard, fleet.shards))
    servers: dict[str, int] = {}
    for position, cluster in enumerate(fleet.clusters):
        if (first := servers.setdefault(cluster.server, position)) != position:
            cause = f"a duplicate of clusters[{first}]. One server is one cluster: merge the two"
            yield _Flaw(("clusters", position, "server"), cause)
        for key, cause in _cluster_conflicts(cluster, fleet.shards):
            yield _Flaw(("clusters", position, key), cause)


def _no_such(shard: int, shards: int) -> str:
    return f"there is no shard {shard}: the fleet has {counted(shards, 'shard')}, numbered from 0"


def _cluster_conflicts(cluster: FleetCluster, shards: int) -> Iterator[tuple[str, str]]:
    if not cluster.server:
        yield "server", "must not be empty"
    if cluster.memory_mib is not None and cluster.estimated_mib is not None:
        yield "estimatedMiB", "memoryMiB says that it is measured. Remove one of the two"
    if cluster.allowed_shards == ():
        yield "allowedShards", "must name a shard. Leave it out to allow all"
    if cluster.allowed_shards and min(cluster.allowed_shards) >= shards:
        yield "allowedShards", _no_such(min(cluster.allowed_shards), shards)
    if cluster.pin is None:
        return
    if cluster.pin >= shards:
        yield "pin", _no_such(cluster.pin, shards)
    if cluster.allowed_shards and cluster.pin not in cluster.allowed_shards:
        yield "pin", f"shard {cluster.pin} is not one of its allowedShards"
    if cluster.immovable:
        yield "pin", "an immovable cluster cannot be pinned. Remove one of the two"


def _value(raw: Any, kind: inspect.Type, path: Path) -> Any:
    """Like msgspec.convert, but it takes numbers as people type them and words its own errors."""
    match kind:
        case inspect.StrType():
            return _text(raw, path)
        case inspect.IntType() | inspect.FloatType():
            return _number(raw, kind, path)
        case inspect.UnionType(types=(inner, _)):
            return _value(raw, inner, path)
        case inspect.StructType():
            return _record(raw, kind, path)
        case inspect.BoolType():
            if (truth := _TRUTHS.get(_text(raw, path).lower())) is None:
                raise _Flaw(path, f"must be true or false, not {_shown(raw)}")
            return truth
        case inspect.EnumType(cls=choices):
            if (text := _text(raw, path)) not in (names := [each.value for each in choices]):
                raise _Flaw(path, f"must be one of {', '.join(names)}, not {_shown(raw)}")
            return choices(text)
        case inspect.VarTupleType(item_type=inner, max_length=most):
            if not isinstance(raw, list):
                raise _Flaw(path, f"must be a list, not {_shown(raw)}")
            if most is not None and len(raw) > most:
                raise _Flaw(path, f"has {len(raw):,} entries, and the limit is {most:,}")
            return tuple(_value(each, inner, (*path, at)) for at, each in enumerate(raw))
        case inspect.DictType(value_type=inner):
            return {
                _text(key, path): _value(each, inner, (*path, key))
                for key, each in _mapping(raw, path).items()
            }
    raise TypeError(f"no reader for {kind}")


def _record(raw: Any, kind: inspect.StructType, path: Path) -> Any:
    fields = {field.encode_name: field for field in kind.fields}
    values = {}
    for key, each in _mapping(raw, path).items():
        if key not in fields:
            near = get_close_matches(key[:60].lower(), fields, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The keys are {', '.join(fields)}"
            raise _Flaw((*path, key), f"unknown key. {hint}")
        if each is not None and (each != "" or fields[key].required or key in _MAY_BE_EMPTY):
            values[fields[key].name] = _value(each, fields[key].type, (*path, key))
    for key, field in fields.items():
        if field.required and field.name not in values:
            raise _Flaw(path, f"{key} is missing or empty")
    return kind.cls(**values)


def _mapping(raw: Any, path: Path) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise _Flaw(path, f"must be a mapping of keys to values, not {_shown(raw)}")
    return raw


def _text(raw: Any, path: Path) -> str:
    if isinstance(raw, int):
        return str(raw).lower()
    if not isinstance(raw, str):
        raise _Flaw(path, f"must be text, not {_shown(raw)}")
    try:
        raw.encode()
    except UnicodeEncodeError:
        raise _Flaw(path, "holds half of a Unicode surrogate pair") from None
    return raw.strip()


def _number(raw: Any, kind: inspect.IntType | inspect.FloatType, path: Path) -> int | float:
    whole = isinstance(kind, inspect.IntType)
    number = raw
    if type(raw) is not int:
        text = str(raw).strip() if isinstance(raw, str | float) else ""
        number = Decimal(text) if _NUMBER.fullmatch(text) else None
        if number is None or (whole and (number != int(number) or _AMBIGUOUS.fullmatch(text))):
            wanted = "a whole number, such as 1200" if whole else "a number, such as 1200.5"
            raise _Flaw(path, f"must be {wanted}, not {_shown(raw)}")
    if kind.ge is not None and number < kind.ge:
        least = "must not be negative" if kind.ge == 0 else f"must be at least {kind.ge}"
        raise _Flaw(path, f"{least}, but is {number}")
    if kind.le is not None and number > kind.le:
        raise _Flaw(path, f"is {number}, and the limit is {kind.le:,.0f}")
    return int(number) if whole else float(number)


def _shown(raw: Any) -> str:
    if isinstance(raw, dict | list):
        return "a list" if isinstance(raw, list) else "a mapping"
    return "empty" if raw is None else quoted(cluster_name(str(raw)))


def _place(document: Any, path: Path) -> str:
    """Such as: line 7: clusters[1].apps (cluster 'prod'):"""
    line, trail, owner = None, "", ""
    for step in path:
        if isinstance(document, Lined):
            line = document.lines.get(str(step), line)
        document = document[step]
        trail += f"[{step}]" if isinstance(step, int) else f".{step[:60]}"
        if isinstance(step, int) and isinstance(document, dict):
            line = min(getattr(document, "lines", {}).values(), default=line)
            if isinstance(name := document.get("name"), str):
                owner = f" (cluster {quoted(cluster_name(name))})"
    return (f"line {line}: " if line else "") + (f"{trail[1:]}{owner}: " if trail else "")


def anonymized(fleet: Fleet) -> Fleet:
    """Names become serial numbers: a hash could be matched against guesses.

    UIDs stay. They are random, and Argo CD's placements cannot be reproduced without them.
    """
    names = _numbered("cluster", (cluster.server for cluster in fleet.clusters))
    groups = _numbered("group", (cluster.group or "" for cluster in fleet.clusters))
    spaces = _numbered("namespace", (name for c in fleet.clusters for name in c.namespaces))

    def disguised(cluster: FleetCluster) -> FleetCluster:
        local = cluster.server == LOCAL_SERVER
        return replace(
            cluster,
            name=LOCAL_NAME if local else names[cluster.server],
            server=LOCAL_SERVER if local else f"https://{names[cluster.server]}.example",
            argocd_name="" if cluster.argocd_name == "" else None,
            group=groups.get(cluster.group or ""),
            namespaces={spaces.get(name, ""): apps for name, apps in cluster.namespaces.items()},
        )

    return replace(fleet, clusters=tuple(map(disguised, fleet.clusters)))


def _numbered(noun: str, names: Iterable[str]) -> dict[str, str]:
    """Numbers that sort as the names do, since the planner breaks ties by that order."""
    ordered = sorted(set(names) - {""})
    width = len(str(len(ordered)))
    return {name: f"{noun}-{number:0{width}}" for number, name in enumerate(ordered, 1)}
