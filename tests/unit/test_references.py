"""What is rendered from the source, or describes it, agrees with it."""

import re

import msgspec
import pytest
import yaml

from ballast import __version__
from ballast.model.placement import Reason
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause
from ballast.model.report import Balanced, Degraded, Ready, Resizing, Restriction, Wait, condition
from tests.generated.chart import CHART, ROOT, rendered
from tests.generated.files import FILES


def page(name):
    return (ROOT / "docs/reference" / f"{name}.md").read_text()


def rows_under(heading):
    """The first two cells of each row in that section of docs/reference/policy.md."""
    section = page("policy").split(f"# {heading}\n")[1].split("\n#")[0]
    return dict(re.findall(r"^\| `(\w+)` \| ([^|]+) \|", section, re.MULTILINE))


@pytest.mark.parametrize("name", FILES)
def test_no_rendered_file_has_drifted(name):
    assert (ROOT / name).read_text() == FILES[name](), "run `make generate`"


def statuses(kind):
    return {reason: str(condition(reason, "").status) for reason in kind}


@pytest.mark.parametrize("kind", [Balanced, Degraded, Resizing])
def test_the_reference_has_each_reason_of_a_condition(kind):
    assert rows_under(kind.__name__) == statuses(kind)


def test_the_reference_has_each_problem_and_each_reason_of_ready():
    ready = rows_under("Ready")
    halts = {reason for reason, status in ready.items() if status == "False"}
    assert {r: status for r, status in ready.items() if r not in halts} == statuses(Ready)
    assert rows_under("Problems").keys() | halts == set(Cause)


@pytest.mark.parametrize(
    ("heading", "values"),
    [
        ("Why a cluster moves", Reason),
        ("Why a move waits", Wait),
        ("Why a cluster is held", Restriction),
    ],
)
def test_the_reference_has_each_value_of_a_reason_label(heading, values):
    assert set(rows_under(heading)) == set(values)


def test_alerts_select_only_reasons_that_exist():
    known = {
        "problems": Cause,
        "balance_info": Balanced,
        "resize_info": Resizing,
        "clusters_held": list(Restriction),
    }
    text = (CHART / "files/alerts.yaml").read_text()
    selectors = re.findall(r'ballast_(\w+)\{[^}]*reason=~?\s*"([^"]+)"', text)
    assert {metric for metric, _ in selectors} == set(known)
    for metric, wanted in selectors:
        assert set(wanted.split("|")) <= set(known[metric])


def test_the_example_policy_passes_the_charts_closed_schema():
    spec = yaml.safe_load(page("policy").split("```yaml")[1].split("```")[0])["spec"]
    nudging = spec | {"moves": spec["moves"] | {"nudge": True}}
    assert rendered({"policy": {"spec": spec}})["ShardPolicy"]["spec"] == nudging


def test_the_chart_and_the_manual_name_this_release():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__
    manual = "".join(path.read_text() for path in (ROOT / "docs").rglob("*.md"))
    assert set(re.findall(r"argocd-ballast:([\d.]+\d)", manual)) == {__version__}


def test_the_notes_fall_back_on_the_policys_own_defaults():
    notes = (CHART / "templates/NOTES.txt").read_text()
    stated = dict(re.findall(r'dig "moves" "(\w+)" (\d+)', notes))
    defaults = msgspec.to_builtins(PolicySpec())["moves"]
    assert stated == {key: str(defaults[key]) for key in ("maxPerInterval", "intervalSeconds")}


@pytest.mark.parametrize(
    "file", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda p: p.stem
)
def test_each_link_leads_to_a_file_and_a_heading(file):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", file.read_text()):
        target = file.parent / path if path else file
        headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
        assert not anchor or anchor in anchors, f"{path}#{anchor}"
