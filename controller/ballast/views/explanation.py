"""Everything that a report says of one cluster, in words."""

from ballast.model.memory import basis
from ballast.model.report import ClusterReport, Restriction
from ballast.model.words import counted, timestamp
from ballast.planning.settings.parse import PARSERS
from ballast.planning.settings.values import values_of
from ballast.views.overview import bulleted, parts_table, shard_number
from ballast.views.text import table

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
