"""The results of plan, snapshot, split and doctor, as text for a terminal."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from textwrap import fill, indent

import msgspec
import yaml

from ballast.model.fleet import Contender, Fleet, FleetCluster, Plan, PlannedShard, Summary
from ballast.model.messages import counted, some
from ballast.model.placement import Reason
from ballast.model.problems import DiagnosedProblem, Diagnosis, Severity
from ballast.views.tables import memory_text
from ballast.views.text import (
    WIDTH,
    bar,
    bulleted,
    figure,
    more,
    paragraphs,
    printable,
    table,
    wrapped,
)
from ballast.whatif.split import SIDECAR_MIB, AliasProposal, SharingProposal

MOST_ROWS = 50
_STATES = {"OutOfMemory": "out of memory"}

MOST_OF_A_REASON, MOST_LINES = 5, 12
_BEFORE = "Nothing was changed. Before you do this:"
_REST = "which -o yaml lists"


def plan_text(plan: Plan) -> str:
    """Return a Plan as tables, a verdict and its notes."""
    servers = set(plan.oversized)
    oversized = {each.shard for each in plan.clusters if each.server in servers}
    parts = [shards_table(plan.shards, oversized), _changes(plan), _verdict(plan)]
    parts.append(memory_text(plan.shards, plan.memory))
    if plan.helm_values:
        title = "As values for the argo-cd chart. Keep any other entries of controller.env:"
        parts.append(f"{title}\n{_as_yaml(plan.helm_values)}")
    if plan.comparison:
        unplaced = (each for each in plan.clusters if each.previous_shard is None)
        known = all(each.reason != Reason.OWNER_UNKNOWN for each in unplaced)
        parts.append(_comparison(plan.comparison, known))
    return paragraphs(*parts, "\n".join(map(printable, plan.notes)))


def shards_table(shards: Sequence[PlannedShard], oversized: Collection[int] = ()) -> str:
    """Return each shard's load before and after a plan. `oversized` are the shards with a giant."""
    full = max(max(row.before.load, row.after.load) for row in shards)
    weighted = len({row.weight for row in shards if row.state != "Gone"}) > 1

    def remark(row: PlannedShard) -> str:
        remarks = [] if row.state == "Active" else [_STATES.get(row.state, row.state.lower())]
        if weighted and row.state == "Active":
            remarks.append(f"weight {row.weight}")
        if row.shard in oversized:
            remarks.append("oversized cluster")
        elif row.after.load > row.bound and row.state == "Active":
            remarks.append("over the bound")
        return ", ".join(remarks)

    def line(row: PlannedShard) -> list[object]:
        before, after = ((figure(c.load), bar(c.load, full, 20)) for c in (row.before, row.after))
        return [row.shard, *before, *after, f"{int(row.bound):,}", row.after.clusters, remark(row)]

    header = ["SHARD", "BEFORE", "", "AFTER", "", "BOUND", "CLUSTERS", ""]
    return table(header, map(line, shards), right=set(header) - {""})


def _changes(plan: Plan) -> str:
    """Return a table of the moves and the first placements, the largest first."""
    changes = [(m.name, m.apps, str(m.source), m.to, m.reason) for m in plan.moves]
    changes += [
        (c.name, c.apps, "-", c.shard, c.reason) for c in plan.clusters if c.previous_shard is None
    ]
    changes.sort(key=lambda change: (-change[1], change[0]))
    header = ["CLUSTER", "APPS", "FROM", "TO", "REASON"]
    text = table(header, changes[:MOST_ROWS], right=header[1:4]) if changes else ""
    return text + more(len(changes), MOST_ROWS, f"smaller ones, {_REST}")


def _verdict(plan: Plan) -> str:
    """Return a sentence or two on what moves, and how even the result is."""
    summary = plan.summary
    apps = sum(cluster.apps for cluster in plan.clusters)
    moved = "Nothing moves."
    if plan.moves:
        moved = (
            f"{counted(summary.moved_clusters, 'move')}, with {summary.moved_apps:,} of "
            f"{counted(apps, 'Application')} ({summary.moved_apps / max(1, apps):.1%})."
        )
    unplaced = Counter(each.reason for each in plan.clusters if each.previous_shard is None)
    if unknown := unplaced.pop(Reason.OWNER_UNKNOWN, 0):
        moved = moved if plan.moves else "Nothing else moves."
        moved = f"{counted(unknown, 'cluster')} may move from an unknown shard. {moved}"
    if orphans := unplaced.pop(Reason.NO_OWNER, 0):
        moved = f"{counted(orphans, 'cluster')} without an owner would get one. {moved}"
    if first := unplaced.total():
        moved = f"{counted(first, 'first placement')}. {moved}"
    if not summary.peak_percent:
        return moved
    return f"{moved} The busiest shard ends at {summary.peak_percent}% of an even split."


def _comparison(contenders: Sequence[Contender], owners_known: bool) -> str:
    full = max(each.summary.busiest_load for each in contenders)

    def moved(summary: Summary | None) -> str:
        if summary is None:
            return "-"
        return f"{counted(summary.moved_apps, 'app')} in {counted(summary.moved_clusters, 'move')}"

    def row(each: Contender) -> list[object]:
        summary, load = each.summary, each.summary.busiest_load
        peak = figure(load), bar(load, full, 12), f"{summary.peak_percent}%"
        moves = moved(summary) if owners_known else "unknown", moved(each.one_more_shard)
        return [each.strategy, *peak, figure(summary.busiest_mib), *moves]

    header = ["STRATEGY", "BUSIEST", "", "OF EVEN", "MOST MiB", "TO GET THERE", "TO ADD A SHARD"]
    return table(header, map(row, contenders), right=["BUSIEST", *header[3:]])


def _restriction(cluster: FleetCluster) -> str:
    if cluster.immovable:
        return "immovable"
    if cluster.pin is not None:
        return f"pinned to {cluster.pin}"
    return "held" if cluster.held else ""


def fleet_table(fleet: Fleet) -> str:
    """Return a Fleet's clusters as a table."""

    def row(each: FleetCluster) -> list[object]:
        figures = map(figure, (each.apps, each.planned_load, each.memory_mib, each.shard))
        return [each.name, each.server, *figures, _restriction(each)]

    header = ["CLUSTER", "SERVER", "APPS", "LOAD", "MiB", "SHARD", ""]
    return table(header, map(row, fleet.clusters), right=header[2:6])


def split_text(split: AliasProposal) -> str:
    rows = ([a.name, f"{a.apps:,}", a.shard, some(a.namespaces, 4)] for a in split.aliases)
    before, after = split.unsplit.busiest_load, split.split.busiest_load
    verdict = f"The busiest shard would carry {after:,}. Without the split it is {before:,}."
    if after >= before:
        verdict += " On this many shards the split does not help."
    # Without allow_unicode, PyYAML escapes everything that a terminal could act on.
    secrets = yaml.safe_dump_all(split.secrets, explicit_start=True, sort_keys=False)
    return paragraphs(
        table(["ALIAS", "APPS", "SHARD", "NAMESPACES"], rows, right=["APPS", "SHARD"]),
        shards_table(split.shards, split.oversized_shards),
        verdict,
        f"The alias Secrets, for Argo CD's namespace, without credentials:\n{secrets.rstrip()}",
        bulleted(_BEFORE, split.caveats),
    )


def _as_yaml(document: object) -> str:
    # By way of JSON, which leaves no aliases.
    plain = msgspec.json.decode(msgspec.json.encode(document))
    return yaml.safe_dump(plain, sort_keys=False, default_flow_style=None, width=WIDTH).rstrip()


def sharing_text(shared: SharingProposal) -> str:
    before, after = shared.unsplit.busiest_load, shared.split.busiest_load
    gain = f"The busiest shard would carry {after:,}. Without sharing it is {before:,}."
    gain += " On these shards it does not help." if after >= before else ""
    cost = (
        f"Each member caches the whole cluster, which takes up to {shared.cache_mib:,} MiB, and "
        f"every pod gets a sidecar of about {SIDECAR_MIB} MiB. If memory is what you lack, see "
        "--into."
    )
    patches = (
        f"{_as_yaml([{'target': each['target']}])}\n  patch: |\n"
        + indent(_as_yaml(each["patch"]), " " * 4)
        for each in shared.kustomize_patches
    )
    return paragraphs(
        "Experimental: this divides CPU and not memory, and rests on an alpha Argo CD annotation.",
        shards_table(shared.shards),
        gain,
        memory_text(shared.shards, None),
        fill(cost, WIDTH),
        f"1. In Ballast's Helm values:\n{_as_yaml({'policy': {'spec': shared.policy}})}",
        f"2. In argo-helm's values:\n{_as_yaml(shared.helm_values)}",
        "\n".join(["Or in your kustomization:", "patches:", *patches]),
        bulleted(_BEFORE, shared.caveats),
    )


def _listed(title: str, lines: Sequence[str], limit: int) -> Iterator[str]:
    rest = [f"# ... and {len(lines) - limit:,} more, {_REST}"] if len(lines) > limit else []
    for number, line in enumerate([*lines[:limit], *rest]):
        yield f"  {'' if number else title:6}{printable(line)}"


def _finding(each: DiagnosedProblem) -> str:
    title = printable(f"{each.severity.upper()} {each.reason}: {each.about}")
    seen = _listed("Seen:", each.evidence, MOST_OF_A_REASON)
    return "\n".join(
        [title, wrapped(each.message, "  "), *seen, *_listed("Fix:", each.fix, MOST_LINES)]
    )


def _diagnosis_verdict(diagnosis: Diagnosis) -> str:
    counts = Counter(each.severity for each in diagnosis.findings)
    tally = ", ".join(counted(counts[each], each) for each in Severity if counts[each])
    verdict = "Nothing" if diagnosis.ok else "Something"
    return f"{verdict} would keep Ballast from working" + (f": {tally}." if tally else ".")


def diagnosis_text(diagnosis: Diagnosis) -> str:
    """Return a diagnosis as text. Commands are never wrapped, so that they can be pasted."""
    facts = [[f"{topic}:", text] for topic, text in diagnosis.seen.items()]
    parts, shown = [table(["Namespace:", diagnosis.namespace], facts)], Counter[str]()
    for each in diagnosis.findings:
        shown[each.reason] += 1
        if shown[each.reason] <= MOST_OF_A_REASON:
            parts.append(_finding(each))
    parts += [
        printable(f"... and {count - MOST_OF_A_REASON:,} more of {reason}, {_REST}")
        for reason, count in shown.items()
        if count > MOST_OF_A_REASON
    ]
    unchecked = [f"Not checked: {each}." for each in diagnosis.not_checked]
    return "\n\n".join([*parts, "\n".join([*unchecked, _diagnosis_verdict(diagnosis)])])
