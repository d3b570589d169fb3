"""The chart's values: their schema, and their meanings. Both come from values.yaml."""

import itertools
import json

import yaml

from ballast.model.placement import MAX_SHARDS
from ballast.views import crd
from tests.generated.chart import CHART

TYPES = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
PORT = {"minimum": 1, "maximum": 65535}
NAME = {"minLength": 1}
STRINGS = {"items": {"type": "string"}}
# --set gives a fraction as text, which the chart converts.
FRACTION = {"type": ["number", "string"], "pattern": r"^[0-9]*\.?[0-9]+([eE][+-]?[0-9]{1,2})?$"}
# Kubernetes checks the inside of these.
PASSED_THROUGH = ("resources", "affinity", "podSecurityContext", "securityContext")


def _closed(schema):
    """A CRD's schema as JSON Schema that refuses unknown keys."""
    kept = {k: v for k, v in schema.items() if k != "default" and not k.startswith("x-")}
    if "properties" in kept:
        kept["properties"] = {name: _closed(each) for name, each in kept["properties"].items()}
        kept["additionalProperties"] = False
    if "items" in kept:
        kept["items"] = _closed(kept["items"])
    return kept | FRACTION if kept.get("type") == "number" else kept


def _limits():
    alerts = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
    return {
        "image.repository": NAME,
        "image.digest": {"pattern": "^(sha256:[0-9a-f]{64})?$"},
        "image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
        "policy.name": NAME,
        "policy.spec": _closed(crd.schema()["properties"]["spec"]),
        "rbac.maxShards": {"minimum": 1, "maximum": MAX_SHARDS},
        "rbac.scalableNames": STRINGS,
        "serviceAccount.name": NAME,
        "replicas": {"minimum": 0},
        "podDisruptionBudget.maxUnavailable": {"type": ["integer", "string"]},
        "log.level": {"enum": ["debug", "info", "warning", "error"]},
        "log.format": {"enum": ["text", "json"]},
        "extraArgs": STRINGS,
        "service.port": PORT,
        "dns.port": PORT,
        "dns.zone": NAME,
        "dns.weightScale": {"minimum": 1, "maximum": 65535},
        # A rule with no port would allow every port.
        "networkPolicy.apiServerPorts": {"items": {"type": "integer", **PORT}, "minItems": 1},
        "networkPolicy.controllerMetricsPort": PORT,
        "serviceMonitor.interval": {"pattern": "^([0-9]+(ms|s|m|h))+$"},
        "prometheusRule.disabled": {"items": {"enum": [rule["alert"] for rule in alerts]}},
    } | {name: {"additionalProperties": True} for name in PASSED_THROUGH}


def values():
    """The path, default and comment of each value. A map with no comment is a group of values."""
    text = (CHART / "values.yaml").read_text()
    lines = [line.strip() for line in text.splitlines()]

    def walk(node, defaults, prefix):
        for key, child in node.value:
            path, default = prefix + key.value, defaults[key.value]
            above = reversed(lines[: key.start_mark.line])
            comment = list(itertools.takewhile(lambda line: line.startswith("#"), above))
            if comment:
                yield path, default, " ".join(line[2:] for line in reversed(comment))
            else:
                assert default and isinstance(default, dict), f"{path} needs a comment"
                yield from walk(child, default, f"{path}.")

    return list(walk(yaml.compose(text), yaml.safe_load(text), ""))


def _group():
    return {"type": "object", "additionalProperties": False, "required": [], "properties": {}}


def schema_text():
    root, limits = _group(), _limits()
    for path, default, comment in values():
        *groups, name = path.split(".")
        parent = root
        for group in groups:
            if group not in parent["properties"]:
                parent["required"].append(group)
            parent = parent["properties"].setdefault(group, _group())
        schema = {"type": TYPES[type(default)]}
        if isinstance(default, dict):
            schema["additionalProperties"] = {"type": "string"}
        elif isinstance(default, list):
            schema["items"] = {"type": "object"}
        # Helm drops a key that is set to null. Only those that may be empty can do without.
        if default != "" and not isinstance(default, dict) and default != []:
            parent["required"].append(name)
        parent["properties"][name] = schema | limits.pop(path, {}) | {"description": comment}
    assert not limits, f"values.yaml has no {list(limits)}"
    root["properties"] |= {
        "global": {"type": "object", "description": "Helm passes it to a subchart. Not used."},
        "enabled": {"type": "boolean", "description": "For a parent chart's condition. Not used."},
    }
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return json.dumps(draft | root, indent=2) + "\n"
