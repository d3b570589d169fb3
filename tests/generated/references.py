"""The parts of docs/ that stand between `<!-- generated: NAME -->` and `<!-- end -->`."""

import json
import re

import typer.main

from ballast.cli.main import application
from ballast.operator.http import LatestReport
from ballast.operator.metrics import Metrics
from ballast.views import crd
from ballast.views.gauges import GAUGES
from tests.generated.chart import ROOT
from tests.generated.values import values

SHARED_FLAGS = ("kubeconfig", "context", "namespace", "output")
# Of no use to people, or the same as in any Kubernetes object.
UNLISTED = ("admission.", "conditions[].")
SUFFIXES = {"counter": "_total", "info": "_info"}


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _code(value):
    return f"`{value if value and isinstance(value, str) else json.dumps(value)}`"


def _type(field):
    if "enum" in field:
        return " or ".join(map(_code, field["enum"]))
    if "minimum" in field:
        return f"{field['type']}, {field['minimum']:,} to {field['maximum']:,}"
    if "additionalProperties" in field:
        return "map of strings"
    return "list" if field["type"] == "array" else field["type"]


def spec_fields():
    rows = [
        [_code(path), _type(f), _code(f["default"]) if "default" in f else "", f["description"]]
        for path, f in crd.fields(crd.schema()["properties"]["spec"])
        if f.get("default") != {}
    ]
    return _table(["Field", "Type", "Default", "Meaning"], rows)


def status_fields():
    fields = crd.fields(crd.schema()["properties"]["status"])
    rows = [
        [_code(path), _type(field), field["description"]]
        for path, field in fields
        if not path.startswith(UNLISTED)
    ]
    return _table(["Field", "Type", "Meaning"], rows)


def chart_values():
    rows = [
        [_code(path), _code(default), comment.replace("<n>", "N")]
        for path, default, comment in values()
    ]
    return _table(["Value", "Default", "Meaning"], rows)


def _metrics(of_the_fleet):
    fleet = {f"ballast_{gauge.name}": gauge.labels for gauge in GAUGES}
    rows = []
    for family in Metrics(LatestReport()).registry.collect():
        if family.name.startswith("ballast_") and (family.name in fleet) == of_the_fleet:
            labels = fleet.get(family.name, {key for s in family.samples for key in s.labels})
            name = _code(family.name + SUFFIXES.get(family.type, ""))
            named = ", ".join(_code(label) for label in sorted(labels) if label != "le")
            rows.append([name, family.type.replace("info", "gauge"), named, family.documentation])
    return _table(["Metric", "Type", "Labels", "Meaning"], rows)


def commands():
    """The flags that many commands share are described once, above this part."""
    rows = []
    for name, command in typer.main.get_command(application()).commands.items():
        context = typer.Context(command, info_name=name)
        own = (each for each in command.params if each.name not in SHARED_FLAGS)
        rows.append([f"**{name}**", "", " ".join(command.help.replace("\b", "").split())])
        for usage, meaning in filter(None, (each.get_help_record(context) for each in own)):
            rows.append(["", _code(usage), " ".join(meaning.split())])
    return _table(["Command", "Argument or flag", "Meaning"], rows)


PARTS = {
    "spec": spec_fields,
    "status": status_fields,
    "values": chart_values,
    "fleet metrics": lambda: _metrics(of_the_fleet=True),
    "replica metrics": lambda: _metrics(of_the_fleet=False),
    "commands": commands,
}


def filled(page):
    text, count = re.subn(
        r"<!-- generated: ([\w ]+) -->.*?<!-- end -->",
        lambda part: f"<!-- generated: {part[1]} -->\n\n{PARTS[part[1]]()}\n\n<!-- end -->",
        (ROOT / page).read_text(),
        flags=re.DOTALL,
    )
    assert count, f"{page} has lost its generated part"
    return text
