"""A report as people and programs read it.

The text is that of `ballast status`, `ballast explain` and the summary in each shard's ConfigMap.
The documents, at the end, are what those commands print as JSON or YAML. Programs rely on their
shapes.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from ballast.decide.settings import PARSERS, values_of
from ballast.model.memory import basis
from ballast.model.messages import counted, some, timestamp
from ballast.model.names import API_VERSION
from ballast.model.policy import Mode
from ballast.model.report import Balanced, ClusterReport, Report, Restriction, ShardReport
from ballast.model.status import PlanStatus
from ballast.views.status import problem_lines
from ballast.views.tables import memory_text, pod_line
from ballast.views.text import (
    bar,
    bulleted,
    clipped,
    figure,
    more,
    paragraphs,
    printable,
    table,
    wrapped,
)
from ballast.views.top import SIGNAL_COLUMNS, activity_line, signal_cells

_NAME_WIDTH = 48
_MAX_CLUSTER_ROWS = 40
_MAX_PENDING_ROWS = 20
_MAX_SHARD_PROBLEMS = 10
_NEW_ADVICE_SECONDS = 900
_PROBLEMS = "PROBLEMS AND ADVICE"
_PROVISIONAL = "These moves are provisional: figures are missing, or the imbalance has yet to last."

# Why Ballast may not move a cluster, as a clause about that cluster.
HOLD_EXPLANATIONS = {
    Restriction.NO_SECRET: "it has no Secret, so Argo CD's algorithm places it",
    Restriction.IMMUTABLE: "its Secret is immutable",
    Restriction.UNMANAGED: "it is not enabled (ballast.dev/enabled, spec.discovery.optIn)",
    Restriction.HAND_SET: "someone else set its data.shard; spec.adoptExisting frees it",
    Restriction.CONFLICT: "its Secrets have conflicting hand-set shards",
    Restriction.CONTESTED: "another tool keeps undoing its data.shard",
    Restriction.WILL_BE_UNDONE: "External Secrets would remove any data.shard at once",
    Restriction.PINNED: "its pin setting decides",
    Restriction.HOME: "it is shared, and keeps its home until sharing is turned off",
    Restriction.HELD: "its hold-until setting has not expired",
    Restriction.QUARANTINED: "it may be what brings its shards down",
}


def shard_number(shard: int | None) -> str:
    """Return a shard's number as text, or "none"."""
    return "none" if shard is None else str(shard)


def mode_name(report: Report) -> str:
    """Return Apply, Observe or Suspended."""
    return "Suspended" if report.suspended else report.mode


def _name(cluster: ClusterReport) -> str:
    return clipped(cluster.name, _NAME_WIDTH)


def _cluster_notes(cluster: ClusterReport) -> str:
    shared = len(cluster.parts) > 1
    marks = {
        f"group {cluster.settings.group}": cluster.settings.group,
        str(cluster.hold): cluster.hold and not shared,
        f"shared by {len(cluster.parts)} shards": shared,
        "shard guessed": cluster.guessed,
        "oversized": cluster.oversized,
        "stalled": cluster.stalled,
        "unreachable": cluster.signals.reachable is False,
        "unconfirmed": cluster.unconfirmed,
        "not recorded yet": not cluster.explicit and cluster.hold in (None, Restriction.HELD),
    }
    return ", ".join(mark for mark, applies in marks.items() if applies)


def _drain_note(shard: ShardReport) -> str:
    if not shard.draining:
        return ""
    if shard.safe_to_remove:
        return "drained, safe to remove"
    return "drained, but a scale-down removes higher shards first" if shard.drained else "draining"


def _shard_notes(shard: ShardReport) -> str:
    over = "over the bound" if shard.load > shard.bound > 0 else ""
    return "; ".join(filter(None, (_drain_note(shard), shard.detail, over)))


def _pending_table(clusters: Sequence[ClusterReport]) -> str:
    """Return a table of the largest of the clusters that are to move, or "" if none is."""
    moving = sorted((c for c in clusters if c.reason), key=lambda c: (-c.load, c.server))
    rows = [
        [_name(c), c.load, move, c.reason, c.waiting or "under way"]
        for c in moving[:_MAX_PENDING_ROWS]
        for move in [f"{shard_number(c.applied)} -> {shard_number(c.target)}"]
    ]
    header = ["PENDING", "LOAD", "MOVE", "REASON", "WAITING FOR"]
    rest = more(len(moving), _MAX_PENDING_ROWS, "more: see `ballast status -o yaml`")
    return table(header, rows, right=["LOAD"]) + rest if rows else ""


def _parts_table(clusters: Sequence[ClusterReport]) -> str:
    """Return a table of each shard's part of each shared cluster, or "" if there is none."""
    rows = [
        [_name(c), p.shard, p.apps, p.target_apps, (p.apps > p.target_apps and c.waiting) or ""]
        for c in clusters
        for p in c.parts
    ]
    header = ["SHARED", "SHARD", "APPS", "TARGET", "WAITING FOR"]
    return table(header, rows, right=header[1:4]) if rows else ""


def shard_heading(report: Report, shard: ShardReport, members: Sequence[ClusterReport]) -> str:
    """Return the first lines of the summary in a shard's ConfigMap.

    `members` are the clusters that the shard has or, in Observe mode, would have.
    """
    load = sum(c.load for c in members)
    apps = sum(c.signals.applications for c in members)
    allowed = ", and it takes no more"
    if bound := shard.bound:
        allowed = f" of at most {math.floor(bound):,} ({load / bound:.0%})  {bar(load, bound)}"
    lines = [
        f"Shard {shard.shard}: {shard.health}, weight {shard.weight}",
        f"Load {load:,}{allowed}",
        f"{counted(len(members), 'cluster')}, {counted(apps, 'Application')}",
    ]
    observing = report.mode is Mode.OBSERVE
    if memory := shard.memory:
        lines.append(f"Memory {pod_line(memory, memory.target_mib if observing else memory.mib)}")
    if busy := shard.activity:
        cpu = "" if busy.cpu is None else f"; {busy.cpu:.2f} cores"
        queue = "" if busy.queued is None else f"; {busy.queued:,.0f} queued"
        lines.append(f"Activity {activity_line(busy.signals)}{cpu}{queue}")
    if observing:
        lines.append(f"Observe mode: this is what it would have. Its load now is {shard.load:,}.")
    elif note := _shard_notes(shard):
        lines.append(f"Note: {note}")
    return "\n".join(lines) + "\n"


def shard_tables(members: Sequence[ClusterReport], moving: Sequence[ClusterReport]) -> str:
    """Return the rest of a shard's summary: its clusters, its pending moves and its problems.

    `members` must come largest first. `moving` are the clusters that are to arrive or leave.
    """

    def row(each: ClusterReport) -> list[object]:
        sizes = each.load, each.signals.applications, figure(each.memory_mib)
        return [_name(each), *sizes, *signal_cells(each.signals), _cluster_notes(each)]

    header = ["CLUSTER", "LOAD", "APPS", "MiB", *SIGNAL_COLUMNS, "NOTES"]
    listed = table(header, map(row, members[:_MAX_CLUSTER_ROWS]), right=header[1:-1])
    listed += more(len(members), _MAX_CLUSTER_ROWS, "more: see clusters.json")
    problems = [f"{_name(c)}: {clipped(each, 600)}" for c in members for each in c.problems]
    told = bulleted("PROBLEMS", problems[:_MAX_SHARD_PROBLEMS])
    told += more(len(problems), _MAX_SHARD_PROBLEMS, "more: see `ballast status`")
    text = paragraphs(listed if members else "", _pending_table(moving), told)
    return text and f"\n{text}\n"


def _shards_table(report: Report) -> str:
    full = max(max(s.load, s.bound) for s in report.shards)

    def row(each: ShardReport) -> list[object]:
        loads = each.load, each.target_load, math.floor(each.bound), bar(each.load, full)
        return [each.shard, each.health, each.weight, each.clusters, *loads, _shard_notes(each)]

    header = ["SHARD", "HEALTH", "WEIGHT", "CLUSTERS", "LOAD", "TARGET", "BOUND", "", "NOTES"]
    return table(header, map(row, report.shards), right=header[2:7])


def _fleet_size(report: Report) -> str:
    """Say how many clusters and Applications the fleet has.

    The counts start from the shards' totals, which stay whole when a stored report has to leave
    clusters out. Those totals lack a cluster that no shard runs, and count a shared cluster once
    for each shard that shares it.
    """
    numbers = {shard.shard for shard in report.shards}
    unowned = [c.signals.applications for c in report.clusters if c.applied not in numbers]
    repeats = sum(part.shard in numbers for c in report.clusters for part in c.parts[1:])
    clusters = sum(shard.clusters for shard in report.shards) + len(unowned) - repeats
    apps = sum(shard.apps for shard in report.shards) + sum(unowned)
    return f"{counted(clusters, 'cluster')}, {counted(apps, 'Application')}"


def plan_line(plan: PlanStatus) -> str:
    """Describe a plan, such as "f3a9c1e7: 4 moves, with 19 Applications"."""
    moves = f"{counted(plan.moves, 'move')}, with {counted(plan.applications, 'Application')}"
    work = f"a resize to {counted(plan.shards, 'shard')}" if plan.shards else moves
    name = f"{plan.id}: " if plan.id else "provisional: " if plan.provisional else ""
    return name + work + (f"; over at about {plan.ends_at}" if plan.ends_at else "")


def _verdict(report: Report) -> str:
    """Say in one line whether anything needs a person."""
    faults = list(dict.fromkeys(each.reason for each in report.problems if not each.advice))
    waits = {each.reason for each in report.conditions}
    if report.stale:
        return f"STALE: {report.staleness}"
    if not report.shards:
        return f"NOT READY: {report.conditions[0].reason}. Nothing is written."
    if faults:
        return f"DEGRADED: {some(faults)}. `ballast doctor` prints the fixes."
    if report.plan and Balanced.AWAITING_APPROVAL in waits:
        return f"NEEDS APPROVAL: plan {plan_line(report.plan)}."
    balanced = report.condition("Balanced")
    idle = "" if mode_name(report) == Mode.APPLY else f" {mode_name(report)}: nothing is written."
    if report.plan:
        return f"OK: nothing is wrong, and some work is pending ({plan_line(report.plan)}).{idle}"
    uneven = f"but not balanced ({balanced.reason})" if balanced and not balanced.status else ""
    return f"OK: nothing is wrong, {uneven or 'and the shards are balanced'}.{idle}"


def _facts_table(report: Report, leader: str | None) -> str:
    facts = [["Mode:", mode_name(report)], ["Leader:", leader or "none"]]
    if report.shards:
        size = f"{len(report.shards)} from {report.workload}"
        why = report.recommendation_basis and f", for {report.recommendation_basis}"
        facts.append(["Fleet:", _fleet_size(report)])
        facts.append(["Shards:", f"{size}; {report.recommended_shards} recommended{why}"])
    if report.plan:
        facts.append(["Plan:", plan_line(report.plan)])
    if window := report.window:
        until = f" until {window.closes_at}" if window.closes_at else ""
        later = f"the next opens at {window.opens_at}" if window.opens_at else "no other opens soon"
        facts.append(["Window:", f"{'open' if window.open else 'closed'}{until}; {later}"])
    facts += [
        [f"{each.type}:", f"{each.status} ({each.reason}) {each.message}"]
        for each in report.conditions
        if each.type != "Degraded"
    ]
    return table(["Namespace:", report.namespace], facts)


def overview(report: Report, leader: str | None, now: float) -> str:
    """Return the text of `ballast status`. Advice that has stood for a while is only named."""
    parts = [printable(_verdict(report)), _facts_table(report, leader)]
    if report.shards:
        parts += [_shards_table(report), memory_text(report.shards, report.memory)]
        parts += [_parts_table(report.clusters), _pending_table(report.clusters)]
        parts += [_PROVISIONAL] if report.provisional else []
    if unconfirmed := [_name(cluster) for cluster in report.clusters if cluster.unconfirmed]:
        parts.append(printable(f"Not yet confirmed by the new owner: {some(unconfirmed, 5)}."))
    if unrecorded := [c for c in report.clusters if c.waiting and not c.reason and not c.explicit]:
        parts.append(f"The shard of {counted(len(unrecorded), 'cluster')} is not recorded yet.")
    old = {reason for reason, at in report.advised_at.items() if at < now - _NEW_ADVICE_SECONDS}
    told = [each for each in report.problems if not (each.advice and each.reason in old)]
    parts.append(bulleted(_PROBLEMS, problem_lines(told)))
    if old:
        parts.append(wrapped(f"Advice as before: {some(old, 10)}. `ballast doctor` spells it out."))
    return paragraphs(*parts)


def _load(cluster: ClusterReport) -> str:
    """Describe a cluster's load and where the figure comes from."""
    apps = counted(cluster.signals.applications, "Application")
    if source := cluster.settings.sources.get("load"):
        return f"{cluster.load}, from the {source} ({apps})"
    if cluster.load_parts:
        parts = " + ".join(f"{part:g} {name}" for name, part in cluster.load_parts.items())
        return f"{cluster.load} = {parts}"
    return f"{cluster.load}, from its {apps}"


def _memory(cluster: ClusterReport) -> str:
    if cluster.memory_mib is None:
        return "not counted"
    return f"adds {cluster.memory_mib:,} MiB to its pod ({basis(cluster.memory_measured)})"


def _confirmed(cluster: ClusterReport) -> str:
    """Say whether the new owner has been seen to work since the cluster's last move."""
    if cluster.handover is None:
        return "nothing to confirm"
    if cluster.handover.unwitnessed:
        return "cannot be told: each of its Applications had an error of its own"
    if cluster.handover.confirmed:
        return "yes"
    waiting = "not yet: its Applications have yet to be reconciled"
    return "no, and overdue" if cluster.overdue else waiting


def _last_move(cluster: ClusterReport) -> str:
    if not (move := cluster.handover):
        return "never moved by Ballast"
    return f"{shard_number(move.source)} -> {move.to} at {timestamp(move.at)} ({move.reason})"


def _blocked_by(cluster: ClusterReport) -> str:
    if cluster.waiting:
        return str(cluster.waiting)
    return f"{cluster.hold}: {HOLD_EXPLANATIONS[cluster.hold]}" if cluster.hold else "nothing"


def _applied(cluster: ClusterReport) -> str:
    if cluster.applied is None:
        return "unknown" if cluster.guessed else "no pod owns it"
    if cluster.guessed:
        return f"unknown; likeliest {cluster.applied}"
    decider = "its Secret says so" if cluster.explicit else "Argo CD puts it there"
    return f"{cluster.applied} ({decider})"


def _reconciling(cluster: ClusterReport) -> str:
    if cluster.stalled is None:
        return "unknown: Argo CD's timeout is 0 or unknown, or each Application has an error"
    return "stalled" if cluster.stalled else "not stalled"


def explanation(cluster: ClusterReport) -> str:
    """Return the text of `ballast explain`."""
    reason = f" ({cluster.reason})" if cluster.reason else ""
    facts = [
        ["Cluster:", cluster.name],
        ["Server:", cluster.server],
        ["Secrets:", ", ".join(cluster.secrets) or "none"],
        ["Load:", _load(cluster)],
        ["Memory:", _memory(cluster)],
        ["Activity:", activity_line(cluster.signals)],
        ["Target:", shard_number(cluster.target) + reason],
        ["Applied:", _applied(cluster)],
        ["Confirmed:", _confirmed(cluster)],
        ["Last move:", _last_move(cluster)],
        ["Blocked by:", _blocked_by(cluster)],
        ["Reconciling:", _reconciling(cluster)],
    ]
    values = values_of(cluster.settings)
    sources = cluster.settings.sources
    settings = [[key, values.get(key, "-"), sources.get(key, "default")] for key in PARSERS]
    tables = table(facts[0], facts[1:]), table(["SETTING", "VALUE", "SOURCE"], settings)
    return paragraphs(*tables, _parts_table([cluster]), bulleted(_PROBLEMS, cluster.problems))


def _cluster_fields(cluster: ClusterReport) -> dict[str, Any]:
    """Return a cluster with every key present. The stored report leaves out defaults."""
    fields = msgspec.structs.fields(cluster)
    document = {f.encode_name: msgspec.to_builtins(getattr(cluster, f.name)) for f in fields}
    document["signals"]["applications"] = cluster.signals.applications
    document["settings"] = {
        key: {"value": value, "source": cluster.settings.sources[key]}
        for key, value in values_of(cluster.settings).items()
    }
    if move := cluster.handover:
        when = {"at": timestamp(move.at), "reason": move.reason, "confirmed": move.confirmed}
        document["handover"] = {"from": move.source, "to": move.to, **when}
    return document | {"confirmed": not cluster.unconfirmed}


def cluster_document(cluster: ClusterReport) -> dict[str, Any]:
    """Return the document that `ballast explain` prints as JSON or YAML."""
    return {"apiVersion": API_VERSION, "kind": "Explanation", **_cluster_fields(cluster)}


def report_document(report: Report, leader: str | None) -> dict[str, Any]:
    """Return the document that `ballast status` prints as JSON or YAML."""
    head = {"apiVersion": API_VERSION, "kind": "Report", "leader": leader}
    body: dict[str, Any] = msgspec.to_builtins(report)
    body["suspended"] = report.suspended
    return head | body | {"clusters": [_cluster_fields(each) for each in report.clusters]}
