"""A Plan or a Fleet as text."""

import textwrap
from collections import Counter
from collections.abc import Collection, Sequence

from ballast.model.placement import Reason
from ballast.model.plan import Contender, Fleet, Plan, PlannedShard, Summary
from ballast.model.words import counted
from ballast.views.memory import memory_table, memory_verdict, mib
from ballast.views.text import WIDTH, bar, printable, table

MOST_ROWS = 50
_STATES = {"OutOfMemory": "out of memory"}


def plan_text(plan: Plan) -> str:
    servers = set(plan.oversized)
    oversized = {each.shard for each in plan.clusters if each.server in servers}
    parts = [shards_table(plan.shards, oversized), _changes(plan), _verdict(plan)]
    if plan.memory:
        parts.append(memory_table({row.shard: row.memory for row in plan.shards if row.memory}))
        parts.append(textwrap.fill(memory_verdict(plan.memory), WIDTH))
    if plan.comparison:
        known = all(each.reason != Reason.OWNER_UNKNOWN for each in plan.clusters)
        parts.append(_comparison(plan.comparison, known))
    parts.append("\n".join(map(printable, plan.notes)))
    return "\n\n".join(filter(None, parts))


def shards_table(shards: Sequence[PlannedShard], oversized: Collection[int] = ()) -> str:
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
            mib(each.summary.busiest_mib),
            moved(each.summary) if owners_known else "unknown",
            moved(each.one_more_shard),
        ]
        for each in contenders
    )
    header = ["STRATEGY", "BUSIEST", "", "OF EVEN", "MOST MiB", "TO GET THERE", "TO ADD A SHARD"]
    return table(header, rows, right=["BUSIEST", *header[3:]])


def fleet_table(fleet: Fleet) -> str:
    rows = (
        [
            each.name,
            each.server,
            f"{each.apps:,}",
            f"{each.planned_load:,}",
            mib(each.memory_mib),
            "-" if each.shard is None else each.shard,
            "immovable" if each.immovable else "" if each.pin is None else f"pinned to {each.pin}",
        ]
        for each in fleet.clusters
    )
    header = ["CLUSTER", "SERVER", "APPS", "LOAD", "MiB", "SHARD", ""]
    return table(header, rows, right=header[2:6])
