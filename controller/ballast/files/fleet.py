"""Reads a Fleet document (docs/reference/formats.md), and anonymizes a Fleet.

A document becomes a Fleet in three steps:

1. `_tidied` rewrites what people type, such as `" 10"`, `yes` or a name of digits, as the plain
   value that the field's type calls for. It also refuses unknown keys and ambiguous numbers.
2. msgspec builds the Fleet, and checks the types, ranges and required keys of `model/fleet.py`.
3. `_conflicts` finds values that are valid alone and contradict each other.

Both of the first two steps follow the model's types, so a new field needs no code here. Every error
names its place in the file, and masks any credential in a URL that it quotes.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

import msgspec
from msgspec import inspect
from msgspec.structs import replace

from ballast.discovery.credentials import cluster_name, server_url, shown, with_stand_ins
from ballast.files.documents import Lined
from ballast.model.fleet import Fleet, FleetCluster
from ballast.model.messages import BadInput, counted, quoted
from ballast.model.names import API_VERSION, LOCAL_NAME, LOCAL_SERVER

# The keys and list positions that lead from the top of a document to one value.
_Path = tuple[str | int, ...]


class _Mistake(Exception):
    """What is wrong with the value at `path`."""

    def __init__(self, path: _Path, cause: str) -> None:
        self.path = path
        self.cause = cause


def fleet_from(document: dict[str, Any]) -> Fleet:
    """Return the Fleet that a parsed document describes, or raise BadInput at a mistake."""
    try:
        fleet = _converted(document)
        fleet = replace(fleet, clusters=without_credentials(fleet.clusters))
        if conflict := next(_conflicts(fleet), None):
            raise conflict
    except _Mistake as mistake:
        raise BadInput(f"{_place(document, mistake.path)}{mistake.cause}") from None
    return fleet


def _converted(document: dict[str, Any]) -> Fleet:
    # The ignored keys give a file somewhere to put a name and YAML anchors.
    known = {k: v for k, v in document.items() if k != "metadata" and not k.startswith("x-")}
    if known.get("apiVersion", API_VERSION) != API_VERSION:
        raise _Mistake(("apiVersion",), f"this release reads only {API_VERSION}")
    try:
        return msgspec.convert(_tidied_record(known, Fleet, ()), Fleet)
    except msgspec.ValidationError as error:
        raise _reworded(error, document) from None


def without_credentials(clusters: Sequence[FleetCluster]) -> tuple[FleetCluster, ...]:
    """Return the clusters with a stand-in for each credential in their names and URLs.

    A stand-in is made from the number of the first row with that URL, so equal URLs stay equal.
    """
    rows: dict[str, str] = {}
    masked = []
    for number, each in enumerate(clusters):
        server = server_url(each.server)
        row = rows.setdefault(server, str(number))
        name = with_stand_ins(cluster_name(each.name) or server, row)
        argocd_name = each.argocd_name and with_stand_ins(cluster_name(each.argocd_name), row)
        server = with_stand_ins(server, row)
        masked.append(replace(each, name=name, server=server, argocd_name=argocd_name))
    return tuple(masked)


# Values as people type them

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[+-]?[0-9]{1,20}(\.[0-9]{0,20})?([eE][+-]?[0-9]{1,2})?")
# 1.000 is one or a thousand, depending on the writer's country.
_AMBIGUOUS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
# Under these keys, empty text says that the cluster has none. Elsewhere it stands for the default.
_MAY_BE_EMPTY = ("uid", "argocdName")


def _tidied(raw: Any, kind: inspect.Type, path: _Path) -> Any:
    """Return `raw` in the form that msgspec takes for `kind`.

    A value of the wrong shape is returned as it is, for msgspec to refuse.
    """
    if type(kind) is inspect.UnionType:
        kind = kind.types[0]  # The model's only unions are those of an optional value.
    if type(raw) is int and type(kind) is inspect.IntType:
        return raw  # Most values are these, and the match below is slow.
    match kind, raw:
        case inspect.StrType(), str() | int():
            return _text(raw, path)
        case inspect.StructType(cls=record), dict():
            return _tidied_record(raw, record, path)
        case inspect.DictType(value_type=inner), dict():
            return {_text(k, path): _tidied(each, inner, (*path, k)) for k, each in raw.items()}
        case inspect.VarTupleType(item_type=inner), list():
            return [_tidied(each, inner, (*path, at)) for at, each in enumerate(raw)]
        case inspect.IntType() | inspect.FloatType(), str() | float():
            return _number(raw, isinstance(kind, inspect.IntType), path)
        case inspect.BoolType(), str():
            return _TRUTHS.get(_text(raw, path).lower(), raw)
        case inspect.EnumType(cls=enum), _:
            # msgspec's own refusal would not list the choices.
            if str(raw).strip() not in (choices := [each.value for each in enum]):
                raise _Mistake(path, f"must be one of {', '.join(choices)}, not {_shown(raw)}")
    # msgspec would crash on half of a surrogate pair, even where it expects no text.
    return _text(raw, path) if isinstance(raw, str) else raw


@functools.cache
def _fields(record: type) -> dict[str, inspect.Field]:
    """Return a struct's fields by the keys that they have in a file."""
    info = inspect.type_info(record)
    assert isinstance(info, inspect.StructType)
    return {field.encode_name: field for field in info.fields}


def _tidied_record(raw: dict[str, Any], record: type, path: _Path) -> dict[str, Any]:
    """Tidy each value of a mapping, leave out the empty ones, and refuse an unknown key."""
    fields = _fields(record)
    tidied = {}
    for key, value in raw.items():
        if key not in fields:
            near = get_close_matches(key[:60].lower(), fields, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The keys are {', '.join(fields)}"
            raise _Mistake((*path, key), f"unknown key. {hint}")
        blank = value == "" and not fields[key].required and key not in _MAY_BE_EMPTY
        if value is not None and not blank:
            tidied[key] = _tidied(value, fields[key].type, (*path, key))
    return tidied


def _text(raw: str | int, path: _Path) -> str:
    """Return the text as it was typed, even where the parser took it for a number or a bool."""
    if isinstance(raw, int):
        return str(raw).lower()
    try:
        raw.encode()
    except UnicodeEncodeError:
        raise _Mistake(path, "holds half of a Unicode surrogate pair") from None
    return raw.strip()


def _number(raw: str | float, whole: bool, path: _Path) -> int | float:
    """Return the number that `raw` spells, if it can be read in only one way."""
    text = str(raw).strip()
    if not _NUMBER.fullmatch(text) or (whole and _AMBIGUOUS.fullmatch(text)):
        wanted = _TYPE_NAMES["int" if whole else "float"]
        raise _Mistake(path, f"must be {wanted}, not {_shown(raw)}")
    number = Decimal(text)
    return int(number) if number == int(number) else float(number)


# Contradictions


def _conflicts(fleet: Fleet) -> Iterator[_Mistake]:
    """Yield the mistakes that the model's types cannot express."""
    if fleet.kind != "Fleet":
        yield _Mistake(("kind",), f"must be Fleet, not {_shown(fleet.kind)}")
    if fleet.ceiling and fleet.ceiling < fleet.shards:
        yield _Mistake(("ceiling",), f"must be at least shards, which is {fleet.shards}")
    first_with_shard: dict[int, int] = {}
    for position, setting in enumerate(fleet.shard_settings):
        path = ("shardSettings", position, "shard")
        if (first := first_with_shard.setdefault(setting.shard, position)) != position:
            yield _Mistake(path, f"a duplicate of shardSettings[{first}]. Merge the two")
        if setting.shard >= fleet.shards:
            yield _Mistake(path, _no_such_shard(setting.shard, fleet.shards))
    first_with_server: dict[str, int] = {}
    for position, cluster in enumerate(fleet.clusters):
        if (first := first_with_server.setdefault(cluster.server, position)) != position:
            cause = f"a duplicate of clusters[{first}]. One server is one cluster: merge the two"
            yield _Mistake(("clusters", position, "server"), cause)
        for key, cause in _cluster_conflicts(cluster, fleet.shards):
            yield _Mistake(("clusters", position, key), cause)


def _no_such_shard(shard: int, shards: int) -> str:
    return f"there is no shard {shard}: the fleet has {counted(shards, 'shard')}, numbered from 0"


def _cluster_conflicts(cluster: FleetCluster, shards: int) -> Iterator[tuple[str, str]]:
    """Yield the key and the cause of each contradiction within one cluster."""
    if not cluster.server:
        yield "server", "must not be empty"
    if cluster.memory_mib is not None and cluster.estimated_mib is not None:
        yield "estimatedMiB", "memoryMiB says that it is measured. Remove one of the two"
    if cluster.allowed_shards == ():
        yield "allowedShards", "must name a shard. Leave it out to allow all"
    if cluster.allowed_shards and min(cluster.allowed_shards) >= shards:
        yield "allowedShards", _no_such_shard(min(cluster.allowed_shards), shards)
    if cluster.target and cluster.target.shard not in range(shards):
        yield "target", _no_such_shard(cluster.target.shard, shards)
    if cluster.target and (cluster.held or cluster.pin is not None):
        yield "target", "no plan moves a cluster that is held or pinned. Remove one of the two"
    if cluster.held and (cluster.immovable or cluster.pin is not None):
        yield "held", "only a cluster that could move can be held. Remove one of the two"
    if cluster.pin is None:
        return
    if cluster.pin >= shards:
        yield "pin", _no_such_shard(cluster.pin, shards)
    if cluster.allowed_shards and cluster.pin not in cluster.allowed_shards:
        yield "pin", f"shard {cluster.pin} is not one of its allowedShards"
    if cluster.immovable:
        yield "pin", "an immovable cluster cannot be pinned. Remove one of the two"


# Messages

_TYPE_NAMES = {
    "int": "a whole number, such as 1200",
    "float": "a number, such as 1200.5",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "a mapping of keys to values",
}


def _reworded(error: msgspec.ValidationError, document: Any) -> _Mistake:
    """Put msgspec's error in the terms of someone who edits the file.

    The error is only text, such as "Expected `int` >= 0 - at `$.clusters[1].apps`".
    """
    complaint, _, location = str(error).partition(" - at `$")
    steps = re.findall(r"\.(\w+)|\[([0-9]+)\]", location)
    path = tuple(key or int(position) for key, position in steps)
    words = re.findall(r"[^\s`,]+", complaint)
    if "[...]" in location:
        # msgspec does not say which key of a free-form mapping has the bad value.
        return _Mistake(path, f"one of its values {_requirement(words)}")
    if words[:2] == ["Object", "missing"]:
        return _Mistake(path, f"{words[-1]} is missing or empty")
    value = document
    for step in path:
        value = value[step]
    return _Mistake(path, f"{_requirement(words)}, but is {_shown(value)}")


def _requirement(words: list[str]) -> str:
    """Return the rule that a value broke, from the words of msgspec's complaint."""
    match words:
        case [*_, ">=", "0" | "0.0"]:
            return "must not be negative"
        case [*_, ">=", least]:
            return f"must be at least {float(least):,.0f}"
        case [*_, "length", "<=", most]:
            return f"must have at most {int(most):,} entries"
        case [*_, "<=", most]:
            return f"must be at most {float(most):,.0f}"
        case ["Expected", wanted, *_] if wanted in _TYPE_NAMES:
            return f"must be {_TYPE_NAMES[wanted]}"
    # The complaint itself is not passed on, since it may quote a credential.
    return "must be a value that the format allows"


def _shown(raw: Any) -> str:
    """Return a value as a message may show it: short, and with a URL's credentials masked."""
    if isinstance(raw, list):
        return f"a list of {len(raw):,}"
    if isinstance(raw, dict):
        return "a mapping"
    if isinstance(raw, int):
        return str(raw).lower()
    return "empty" if raw is None else quoted(shown(str(raw)))


def _place(document: Any, path: _Path) -> str:
    """Return the start of a message, such as "line 7: clusters[1].apps (cluster 'prod'): "."""
    line = None
    trail = owner = ""
    for step in path:
        if isinstance(document, Lined):
            line = document.lines.get(str(step), line)
        document = document[step]
        # A pair that lacks the space after its colon is read as a key, so a key may hold a URL.
        trail += f"[{step}]" if isinstance(step, int) else f".{shown(step)[:60]}"
        if isinstance(step, int) and isinstance(document, dict):
            if isinstance(document, Lined):
                line = min(document.lines.values(), default=line)
            if isinstance(name := document.get("name"), str):
                owner = f" (cluster {quoted(shown(name))})"
    return (f"line {line}: " if line else "") + (f"{trail[1:]}{owner}: " if trail else "")


# Anonymizing


def anonymized(fleet: Fleet) -> Fleet:
    """Return the fleet with serial numbers for its names, URLs, groups and namespaces.

    A hash would not do, since it could be matched against guesses. UIDs stay: they are random, and
    Argo CD's placements cannot be reproduced without them.
    """
    names = _numbered("cluster", (cluster.server for cluster in fleet.clusters))
    groups = _numbered("group", (cluster.group or "" for cluster in fleet.clusters))
    namespaces = _numbered("namespace", (name for c in fleet.clusters for name in c.namespaces))

    def disguised(cluster: FleetCluster) -> FleetCluster:
        local = cluster.server == LOCAL_SERVER
        return replace(
            cluster,
            name=LOCAL_NAME if local else names[cluster.server],
            server=LOCAL_SERVER if local else f"https://{names[cluster.server]}.example",
            argocd_name="" if cluster.argocd_name == "" else None,
            group=groups.get(cluster.group or ""),
            namespaces={namespaces.get(k, ""): apps for k, apps in cluster.namespaces.items()},
        )

    return replace(fleet, clusters=tuple(map(disguised, fleet.clusters)))


def _numbered(noun: str, names: Iterable[str]) -> dict[str, str]:
    """Return an alias, such as cluster-07, for each name that is not empty.

    The aliases sort as the names do, since the planner breaks ties by that order.
    """
    ordered = sorted(set(names) - {""})
    width = len(str(len(ordered)))
    return {name: f"{noun}-{number:0{width}}" for number, name in enumerate(ordered, 1)}
