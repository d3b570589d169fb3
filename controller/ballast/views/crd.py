"""The ShardPolicy CRD, rendered from the model so that the two cannot drift.

The types, limits, defaults and descriptions of `PolicySpec` and `PolicyStatus` become the OpenAPI
schema. The tables here add what a type annotation cannot say. The same schema tells whether an
installed CRD is out of date.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect

from ballast.model import policy
from ballast.model.names import GROUP, VERSION
from ballast.model.status import PolicyStatus

Schema = dict[str, Any]

# A CEL rule and its message, by the struct that it checks. The rules guard with has(), because the
# API server checks a default of {} before it fills in the defaults of that object's fields.
_RULES: dict[type, tuple[str, str]] = {
    policy.Scaling: (
        "!has(self.minShards) || (!has(self.maxShards) || self.minShards <= self.maxShards) && "
        "(!has(self.ceiling) || self.minShards <= self.ceiling)",
        "minShards must not exceed maxShards, or the ceiling",
    ),
    policy.ClusterEntry: (
        "has(self.name) != has(self.matchLabels)",
        "give either name or matchLabels",
    ),
    policy.SplitEntry: (
        "self.shards.all(a, self.shards.exists_one(b, a == b))",
        "name each shard once",
    ),
    policy.LoadBlend: (
        "!has(self.applications) || self.applications > 0.0 || self.perCluster > 0.0 || "
        "self.resources > 0.0 || self.cachedObjects > 0.0 || self.reconcileSeconds > 0.0",
        "give at least one part of the load a factor above 0",
    ),
    policy.Weights: (
        "!has(self.nodeLabel) || self.nodeLabel.indexOf('/') <= 253",
        "the prefix of nodeLabel must not exceed 253 characters",
    ),
    policy.Probe: (
        "!has(self.path) || !self.path.contains('healthz')",
        "Argo CD's /healthz says nothing, and writes in dynamic mode: use /metrics",
    ),
}
# The field that identifies an item of each list, so that server-side apply merges item by item.
_LIST_KEYS = {"shardSettings": "shard", "conditions": "type", "split": "server"}
# OpenAPI's name for each of msgspec's constraints.
_LIMITS = {
    "ge": "minimum",
    "le": "maximum",
    "pattern": "pattern",
    "min_length": "minLength",
    "max_length": "maxLength",
}
_SCALARS: dict[type, str] = {
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.StrType: "string",
    inspect.BoolType: "boolean",
}


def _schema_of(kind: inspect.Type) -> Schema:
    """Return the OpenAPI schema of a type. An optional type has that of its value."""
    match kind:
        case inspect.Metadata():
            return {**(kind.extra_json_schema or {}), **_schema_of(kind.type)}
        case inspect.UnionType():
            return _schema_of(next(t for t in kind.types if not isinstance(t, inspect.NoneType)))
        case inspect.EnumType():
            return {"type": "string", "enum": [member.value for member in kind.cls]}
        case inspect.DictType():
            return {"type": "object", "additionalProperties": _schema_of(kind.value_type)}
        case inspect.VarTupleType():
            limit = {"maxItems": kind.max_length} if kind.max_length else {}
            limit |= {"minItems": kind.min_length} if kind.min_length else {}
            return {"type": "array", **limit, "items": _schema_of(kind.item_type)}
        case inspect.StructType():
            return _object_schema(kind)
    limits = {key: getattr(kind, name, None) for name, key in _LIMITS.items()}
    return {"type": _SCALARS[type(kind)], **{k: v for k, v in limits.items() if v is not None}}


def _object_schema(kind: inspect.StructType) -> Schema:
    schema: Schema = {"type": "object"}
    if required := [field.encode_name for field in kind.fields if field.required]:
        schema["required"] = required
    schema["properties"] = {field.encode_name: _field_schema(field) for field in kind.fields}
    if kind.cls in _RULES:
        rule, message = _RULES[kind.cls]
        schema["x-kubernetes-validations"] = [{"rule": rule, "message": message}]
    return schema


def _field_schema(field: inspect.Field) -> Schema:
    """Return the schema of a struct's field, with its default and its list key."""
    schema = _schema_of(field.type)
    if isinstance(field.default, msgspec.Struct):
        schema["default"] = {}
    elif isinstance(field.default, bool | int | float | str):
        # A member of a StrEnum is a str too, and must become a plain one.
        schema["default"] = msgspec.to_builtins(field.default)
    if key := _LIST_KEYS.get(field.encode_name):
        schema |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}
    return schema


def schema() -> Schema:
    """Return the OpenAPI schema of a whole ShardPolicy."""
    return {
        "description": "How Ballast assigns Argo CD's clusters to shards. One to a namespace.",
        "type": "object",
        "properties": {
            "apiVersion": {"description": "The version of this schema.", "type": "string"},
            "kind": {"description": "Always ShardPolicy.", "type": "string"},
            "metadata": {"type": "object"},
            "spec": {
                "description": "What Ballast should do. Leave a field out to get its default.",
                "default": {},
                **_schema_of(inspect.type_info(policy.PolicySpec)),
            },
            "status": {
                "description": "What Ballast last saw and decided.",
                **_schema_of(inspect.type_info(PolicyStatus)),
            },
        },
    }


def fields(of: Schema, path: str = "") -> Iterator[tuple[str, Schema]]:
    """Yield the dotted path and the schema of every field in a schema, at any depth."""
    for name, field in of.get("properties", {}).items():
        yield path + name, field
        yield from fields(
            field.get("items", field), path + name + ("[]." if "items" in field else ".")
        )


def missing_fields(installed: Schema) -> list[str]:
    """Return the paths of this release's fields that an installed CRD would silently drop."""
    known = dict(fields(installed))
    return [path for path, _ in fields(schema()) if path not in known]


_SCALE = {
    "specReplicasPath": ".spec.scaling.shards",
    "statusReplicasPath": ".status.shards",
    "labelSelectorPath": ".status.selector",
}
# What `kubectl get` shows: name, type and path. A column with the priority 1 needs `-o wide`.
_COLUMNS = (
    ("Mode", "string", ".status.mode"),
    ("Ready", "string", '.status.conditions[?(@.type=="Ready")].status'),
    ("Balanced", "string", '.status.conditions[?(@.type=="Balanced")].status'),
    ("Degraded", "string", '.status.conditions[?(@.type=="Degraded")].status'),
    ("Shards", "integer", ".status.shards"),
    ("Clusters", "integer", ".status.clusters"),
    ("Apps", "integer", ".status.applications"),
    ("Peak%", "integer", ".status.peakLoadPercent"),
    ("Pending", "integer", ".status.pendingMoves"),
    ("Age", "date", ".metadata.creationTimestamp"),
    ("Recommended", "integer", ".status.recommendedShards", 1),
    ("Status", "string", '.status.conditions[?(@.type=="Degraded")].message', 1),
)


def manifest() -> dict[str, Any]:
    """Return the CustomResourceDefinition."""
    keys = ("name", "type", "jsonPath", "priority")
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, "scale": _SCALE},
        "additionalPrinterColumns": [dict(zip(keys, each, strict=False)) for each in _COLUMNS],
        "schema": {"openAPIV3Schema": schema()},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"shardpolicies.{GROUP}",
            # If both are in one sync wave, Argo CD may not learn of the new kind in time, and
            # then fails to apply the ShardPolicy.
            "annotations": {"argocd.argoproj.io/sync-wave": "-1"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": "ShardPolicy",
                "listKind": "ShardPolicyList",
                "plural": "shardpolicies",
                "singular": "shardpolicy",
                "categories": ["ballast"],
            },
            "versions": [version],
        },
    }


def manifest_text() -> str:
    """Return the CustomResourceDefinition as YAML."""
    return msgspec.yaml.encode(manifest()).decode()
