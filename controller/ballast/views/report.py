"""A report as the JSON and YAML that the CLI prints. Programs rely on these shapes."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import msgspec

from ballast.decide.settings import PARSERS, values_of
from ballast.model.memory import basis
from ballast.model.messages import counted, some, timestamp
from ballast.model.names import API_VERSION
from ballast.model.policy import Mode
from ballast.model.report import ClusterReport, Report, Restriction, ShardReport
from ballast.views.status import problem_lines
from ballast.views.tables import memory_table, memory_verdict, mib, pod_line
from ballast.views.text import WIDTH, bar, clipped, printable, table, wrapped

NAME_WIDTH = 48

HOLDS = {
    Restriction.NO_SECRET: "it has no Secret, so Argo CD's algorithm places it",
    Restriction.IMMUTABLE: "its Secret is immutable",
    Restriction.UNMANAGED: "it is not enabled (ballast.dev/enabled, spec.discovery.optIn)",
    Restriction.HAND_SET: "someone else set its data.shard; spec.adoptExisting frees it",
    Restriction.CONFLICT: "its Secrets have conflicting hand-set shards",
    Restriction.CONTESTED: "another tool keeps undoing its data.shard",
    Restriction.PINNED: "its pin setting decides",
    Restriction.HOME: "it is shared, and keeps its home until sharing is turned off",
    Restriction.HELD: "its hold-until setting has not expired",
    Restriction.QUARANTINED: "it may be what brings its shards down",
}


def shard_number(shard: int | None) -> str:
    return "none" if shard is None else str(shard)


def _name(cluster: ClusterReport) -> str:
    return clipped(cluster.name, NAME_WIDTH)


def _more(total: int, shown: int, where: str) -> list[str]:
    return [f"... and {total - shown:,} more: see {where}"] if total > shown else []


def bulleted(line: str) -> str:
    return wrapped(line, "- ")


def notes(cluster: ClusterReport) -> str:
    marks = {
        f"group {cluster.settings.group}": cluster.settings.group,
        str(cluster.hold): cluster.hold and len(cluster.parts) < 2,
        f"shared by {len(cluster.parts)} shards": len(cluster.parts) > 1,
        "shard guessed": cluster.guessed,
        "oversized": cluster.oversized,
        "stalled": cluster.stalled,
        "unconfirmed": cluster.unconfirmed,
        "not recorded yet": not cluster.explicit and cluster.hold in (None, Restriction.HELD),
    }
    return ", ".join(mark for mark, applies in marks.items() if applies)


def shard_notes(shard: ShardReport) -> str:
    drain = "drained, but a scale-down removes higher shards first" if shard.drained else "draining"
    drain = "drained, safe to remove" if shard.safe_to_remove else drain
    marks = (drain if shard.draining else "", shard.detail)
    over = "over the bound" if shard.load > shard.bound > 0 else ""
    return "; ".join(filter(None, (*marks, over)))


def pending_table(clusters: Sequence[ClusterReport], limit: int) -> list[str]:
    moving = sorted((c for c in clusters if c.reason), key=lambda c: (-c.load, c.server))
    if not moving:
        return []
    rows = [
        [
            _name(c),
            c.load,
            f"{shard_number(c.applied)} -> {shard_number(c.target)}",
            c.reason,
            c.waiting or "under way",
        ]
        for c in moving[:limit]
    ]
    listed = table(["PENDING", "LOAD", "MOVE", "REASON", "WAITING FOR"], rows, right=["LOAD"])
    return ["", listed, *_more(len(moving), limit, "`ballast status -o yaml`")]


def parts_table(clusters: Sequence[ClusterReport]) -> list[str]:
    rows = [
        [
            *(_name(c), part.shard, part.apps, part.target_apps),
            c.waiting if c.waiting and part.apps > part.target_apps else "",
        ]
        for c in clusters
        for part in c.parts
    ]
    header = ["SHARED", "SHARD", "APPS", "TARGET", "WAITING FOR"]
    return ["", table(header, rows, right=header[1:4])] if rows else []


def shard_heading(report: Report, shard: ShardReport, members: Sequence[ClusterReport]) -> str:
    load, apps = sum(c.load for c in members), sum(c.signals.applications for c in members)
    of_bound = f" ({load / shard.bound:.0%})" if shard.bound else ""
    lines = [
        f"Shard {shard.shard}: {shard.health}, weight {shard.weight}",
        f"Load {load:,} of at most {math.floor(shard.bound):,}{of_bound}  {bar(load, shard.bound)}"
        if shard.bound
        else f"Load {load:,}, and it takes no more",
        f"{counted(len(members), 'cluster')}, {counted(apps, 'Application')}",
    ]
    observing = report.mode is Mode.OBSERVE
    if memory := shard.memory:
        lines.append(f"Memory {pod_line(memory, memory.target_mib if observing else memory.mib)}")
    if observing:
        lines.append(f"Observe mode: this is what it would have. Its load now is {shard.load:,}.")
    elif note := shard_notes(shard):
        lines.append(f"Note: {note}")
    return "\n".join(lines) + "\n"


def shard_tables(
    members: Sequence[ClusterReport], moving: Sequence[ClusterReport], limit: int = 40
) -> str:
    """`members` come largest first; `moving` are those that are to arrive or leave."""
    lines = []
    if members:
        rows = [
            [_name(c), c.load, c.signals.applications, mib(c.memory_mib), notes(c)]
            for c in members[:limit]
        ]
        header = ["CLUSTER", "LOAD", "APPS", "MiB", "NOTES"]
        lines += ["", table(header, rows, right=header[1:4])]
        lines += _more(len(members), limit, "clusters.json")
    lines += pending_table(moving, limit // 2)
    if problems := [f"{_name(c)}: {clipped(each, 600)}" for c in members for each in c.problems]:
        lines += ["", "PROBLEMS", *map(bulleted, problems[:10])]
        lines += _more(len(problems), 10, "`ballast status`")
    return "".join(f"{line}\n" for line in lines)


def _shards_table(report: Report) -> str:
    full = max(max(s.load, s.bound) for s in report.shards)
    header = ["SHARD", "HEALTH", "WEIGHT", "CLUSTERS", "LOAD", "TARGET", "BOUND", "", "NOTES"]
    rows = [
        [
            *(s.shard, s.health, s.weight, s.clusters, s.load, s.target_load),
            *(math.floor(s.bound), bar(s.load, full), shard_notes(s)),
        ]
        for s in report.shards
    ]
    return table(header, rows, right=header[2:7])


def overview(report: Report, leader: str | None) -> str:
    lines = [printable(f"STALE: {report.staleness}"), ""] if report.stale else []
    mode = "Suspended" if report.suspended else report.mode
    facts = [["Mode:", mode], ["Leader:", leader or "none"]]
    if numbers := {shard.shard for shard in report.shards}:
        # From the shards, whose totals stay whole when a stored report is shortened.
        unowned = [c.signals.applications for c in report.clusters if c.applied not in numbers]
        guests = sum(part.shard in numbers for c in report.clusters for part in c.parts[1:])
        clusters = sum(shard.clusters for shard in report.shards) + len(unowned) - guests
        apps = sum(shard.apps for shard in report.shards) + sum(unowned)
        fleet = f"{counted(clusters, 'cluster')}, {counted(apps, 'Application')}"
        size = f"{len(report.shards)} from {report.workload}"
        why = report.recommendation_basis and f", for {report.recommendation_basis}"
        facts += [
            ["Fleet:", fleet],
            ["Shards:", f"{size}; {report.recommended_shards} recommended{why}"],
        ]
    facts += [
        [f"{each.type}:", f"{each.status} ({each.reason}) {each.message}"]
        for each in report.conditions
        if each.type != "Degraded"
    ]
    lines.append(table(["Namespace:", report.namespace], facts))
    if report.shards:
        lines += ["", _shards_table(report)]
        if report.memory:
            lines += ["", memory_table({s.shard: s.memory for s in report.shards if s.memory})]
            lines += ["", textwrap.fill(memory_verdict(report.memory), WIDTH)]
        lines += [*parts_table(report.clusters), *pending_table(report.clusters, 20)]
    if unconfirmed := [_name(cluster) for cluster in report.clusters if cluster.unconfirmed]:
        lines += ["", printable(f"Not yet confirmed by the new owner: {some(unconfirmed, 5)}.")]
    if unrecorded := sum(
        bool(c.waiting and not c.reason and not c.explicit) for c in report.clusters
    ):
        lines += ["", f"The shard of {counted(unrecorded, 'cluster')} is not recorded yet."]
    if report.problems:
        lines += ["", "PROBLEMS AND ADVICE", *map(bulleted, problem_lines(report))]
    return "\n".join(lines)


def _load(cluster: ClusterReport) -> str:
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
    if cluster.handover is None:
        return "nothing to confirm"
    if cluster.handover.unwitnessed:
        return "cannot be told: each of its Applications had an error of its own"
    if cluster.handover.confirmed:
        return "yes"
    return "no, and overdue" if cluster.overdue else "not yet: no Application reconciled since"


def _last_move(cluster: ClusterReport) -> str:
    if not (move := cluster.handover):
        return "never moved by Ballast"
    return f"{shard_number(move.source)} -> {move.to} at {timestamp(move.at)} ({move.reason})"


def _blocked(cluster: ClusterReport) -> str:
    if cluster.waiting:
        return str(cluster.waiting)
    return f"{cluster.hold}: {HOLDS[cluster.hold]}" if cluster.hold else "nothing"


def explanation(cluster: ClusterReport) -> str:
    decider = "its Secret says so" if cluster.explicit else "Argo CD puts it there"
    applied = "no pod owns it" if cluster.applied is None else f"{cluster.applied} ({decider})"
    if cluster.guessed:
        applied = "unknown" + ("" if cluster.applied is None else f"; likeliest {cluster.applied}")
    untold = "unknown: Argo CD's timeout is 0 or unknown, or each Application has an error"
    stalled = {True: "stalled", False: "not stalled", None: untold}
    facts = [
        ["Cluster:", cluster.name],
        ["Server:", cluster.server],
        ["Secrets:", ", ".join(cluster.secrets) or "none"],
        ["Load:", _load(cluster)],
        ["Memory:", _memory(cluster)],
        [
            "Target:",
            shard_number(cluster.target) + (f" ({cluster.reason})" if cluster.reason else ""),
        ],
        ["Applied:", applied],
        ["Confirmed:", _confirmed(cluster)],
        ["Last move:", _last_move(cluster)],
        ["Blocked by:", _blocked(cluster)],
        ["Reconciling:", stalled[cluster.stalled]],
    ]
    values, sources = values_of(cluster.settings), cluster.settings.sources
    settings = [[key, values.get(key, "-"), sources.get(key, "default")] for key in PARSERS]
    lines = [table(facts[0], facts[1:]), "", table(["SETTING", "VALUE", "SOURCE"], settings)]
    lines += parts_table([cluster])
    if cluster.problems:
        lines += ["", "PROBLEMS AND ADVICE", *map(bulleted, cluster.problems)]
    return "\n".join(lines)


def _cluster(cluster: ClusterReport) -> dict[str, Any]:
    """Every key is always there, unlike in the stored report, which leaves out defaults."""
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
    return {"apiVersion": API_VERSION, "kind": "Explanation", **_cluster(cluster)}


def report_document(report: Report, leader: str | None) -> dict[str, Any]:
    head = {"apiVersion": API_VERSION, "kind": "Report", "leader": leader}
    body: dict[str, Any] = msgspec.to_builtins(report)
    body["suspended"] = report.suspended
    return head | body | {"clusters": [_cluster(each) for each in report.clusters]}
