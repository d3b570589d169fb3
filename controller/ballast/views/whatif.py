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
from ballast.views.report import bulleted
from ballast.views.tables import memory_table, memory_verdict
from ballast.views.text import WIDTH, bar, figure, printable, table, wrapped
from ballast.whatif.split import SIDECAR_MIB, AliasProposal, SharingProposal

MOST_ROWS = 50
_STATES = {"OutOfMemory": "out of memory"}

MOST_OF_A_REASON, MOST_LINES = 5, 12
_REST = "which -o yaml lists"


def plan_text(plan: Plan) -> str:
    """Return a Plan as tables, a verdict and its notes."""
    servers = set(plan.oversized)
    oversized = {each.shard for each in plan.clusters if each.server in servers}
    parts = [shards_table(plan.shards, oversized), _changes(plan), _verdict(plan)]
    if plan.memory:
        parts.append(memory_table({row.shard: row.memory for row in plan.shards if row.memory}))
        parts.append(fill(memory_verdict(plan.memory), WIDTH))
    if plan.helm_values:
        title = "As values for the argo-cd chart. Keep any other entries of controller.env:"
        parts.append(f"{title}\n{_as_yaml(plan.helm_values)}")
    if plan.comparison:
        unplaced = (each for each in plan.clusters if each.previous_shard is None)
        known = all(each.reason != Reason.OWNER_UNKNOWN for each in unplaced)
        parts.append(_comparison(plan.comparison, known))
    parts.append("\n".join(map(printable, plan.notes)))
    return "\n\n".join(filter(None, parts))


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

    rows = (
        [
            row.shard,
            f"{row.before.load:,}",
            bar(row.before.load, full, 20),
            f"{row.after.load:,}",
            bar(row.after.load, full, 20),
            f"{int(row.bound):,}",
            row.after.clusters,
            remark(row),
        ]
        for row in shards
    )
    header = ["SHARD", "BEFORE", "", "AFTER", "", "BOUND", "CLUSTERS", ""]
    return table(header, rows, right=set(header) - {""})


def _changes(plan: Plan) -> str:
    """Return a table of the moves and the first placements, the largest first."""
    changes = [(m.name, m.apps, str(m.source), m.to, m.reason) for m in plan.moves]
    changes += [
        (c.name, c.apps, "-", c.shard, c.reason) for c in plan.clusters if c.previous_shard is None
    ]
    if not changes:
        return ""
    changes.sort(key=lambda change: (-change[1], change[0]))
    header = ["CLUSTER", "APPS", "FROM", "TO", "REASON"]
    text = table(header, changes[:MOST_ROWS], right=header[1:4])
    if len(changes) > MOST_ROWS:
        text += f"\n... and {len(changes) - MOST_ROWS:,} smaller ones, which -o yaml lists"
    return text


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

    rows = (
        [
            each.strategy,
            f"{each.summary.busiest_load:,}",
            bar(each.summary.busiest_load, full, 12),
            f"{each.summary.peak_percent}%",
            figure(each.summary.busiest_mib),
            moved(each.summary) if owners_known else "unknown",
            moved(each.one_more_shard),
        ]
        for each in contenders
    )
    header = ["STRATEGY", "BUSIEST", "", "OF EVEN", "MOST MiB", "TO GET THERE", "TO ADD A SHARD"]
    return table(header, rows, right=["BUSIEST", *header[3:]])


def _restriction(cluster: FleetCluster) -> str:
    if cluster.immovable:
        return "immovable"
    if cluster.pin is not None:
        return f"pinned to {cluster.pin}"
    return "held" if cluster.held else ""


def fleet_table(fleet: Fleet) -> str:
    """Return a Fleet's clusters as a table."""
    rows = (
        [
            each.name,
            each.server,
            f"{each.apps:,}",
            f"{each.planned_load:,}",
            figure(each.memory_mib),
            "-" if each.shard is None else each.shard,
            _restriction(each),
        ]
        for each in fleet.clusters
    )
    header = ["CLUSTER", "SERVER", "APPS", "LOAD", "MiB", "SHARD", ""]
    return table(header, rows, right=header[2:6])


def split_text(split: AliasProposal) -> str:
    rows = ([a.name, f"{a.apps:,}", a.shard, some(a.namespaces, 4)] for a in split.aliases)
    before, after = split.unsplit.busiest_load, split.split.busiest_load
    verdict = f"The busiest shard would carry {after:,}. Without the split it is {before:,}."
    if after >= before:
        verdict += " On this many shards the split does not help."
    # Without allow_unicode, PyYAML escapes everything that a terminal could act on.
    secrets = yaml.safe_dump_all(split.secrets, explicit_start=True, sort_keys=False)
    caveats = (
        fill(printable(each), 100, initial_indent="- ", subsequent_indent="  ")
        for each in split.caveats
    )
    return "\n\n".join(
        [
            table(["ALIAS", "APPS", "SHARD", "NAMESPACES"], rows, right=["APPS", "SHARD"]),
            shards_table(split.shards, split.oversized_shards),
            verdict,
            f"The alias Secrets, for Argo CD's namespace, without credentials:\n{secrets.rstrip()}",
            "\n".join(["Nothing was changed. Before you do this:", *caveats]),
        ]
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
    memory = {row.shard: row.memory for row in shared.shards if row.memory}
    patches = (
        f"{_as_yaml([{'target': each['target']}])}\n  patch: |\n"
        + indent(_as_yaml(each["patch"]), " " * 4)
        for each in shared.kustomize_patches
    )
    parts = [
        "Experimental: this divides CPU and not memory, and rests on an alpha Argo CD annotation.",
        shards_table(shared.shards),
        gain,
        memory_table(memory) if memory else "",
        fill(cost, WIDTH),
        f"1. In Ballast's Helm values:\n{_as_yaml({'policy': {'spec': shared.policy}})}",
        f"2. In argo-helm's values:\n{_as_yaml(shared.helm_values)}",
        "\n".join(["Or in your kustomization:", "patches:", *patches]),
        "\n".join(["Nothing was changed. Before you do this:", *map(bulleted, shared.caveats)]),
    ]
    return "\n\n".join(filter(None, parts))


def _listed(title: str, lines: Sequence[str], limit: int) -> Iterator[str]:
    rest = [f"# ... and {len(lines) - limit:,} more, {_REST}"] if len(lines) > limit else []
    for number, line in enumerate([*lines[:limit], *rest]):
        yield f"  {'' if number else title:6}{printable(line)}"


def _finding(each: DiagnosedProblem) -> str:
    return "\n".join(
        [
            printable(f"{each.severity.upper()} {each.reason}: {each.about}"),
            wrapped(each.message, "  "),
            *_listed("Seen:", each.evidence, MOST_OF_A_REASON),
            *_listed("Fix:", each.fix, MOST_LINES),
        ]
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
