"""A report as the ConfigMaps that Ballast publishes.

Each shard has one, for people and their scripts. ballast-report holds the whole report, compressed,
for the commands. What would not fit in a ConfigMap is shortened, and says that it is.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from ballast.model import names
from ballast.model.objects import Ref
from ballast.model.policy import Mode
from ballast.model.problems import Cause, Problem
from ballast.model.report import ClusterReport, Report
from ballast.model.stored import REPORT
from ballast.views.report import shard_heading, shard_tables

# A ConfigMap's `data` and `binaryData`.
Content = dict[str, dict[str, str]]
_FORMAT_VERSION = "1"
# A ConfigMap holds 1 MiB. The rest of that is room for a shard's heading.
_MAX_BYTES = 1_000_000
_MAX_SHORTENED_PROBLEMS = 100


def published(report: Report) -> Iterator[tuple[str, dict[str, str], Content]]:
    """Yield the name, labels and content of each shard's ConfigMap, and then the report's."""
    members = defaultdict(list)
    moving = defaultdict(list)
    observing = report.mode is Mode.OBSERVE
    for cluster in report.clusters:
        for row in cluster.by_member(observing) if cluster.parts else (cluster,):
            members[report.shard_of(row)].append(row)
        if cluster.reason:
            for end in {cluster.applied, cluster.target}:
                moving[end].append(cluster)
    for shard in report.shards:
        number = shard.shard
        here = _largest_first(members[number])
        tables = shard_tables(here, _largest_first(moving[number]))
        data = {
            "summary": shard_heading(report, shard, members[number]) + tables,
            **_listing(here, _MAX_BYTES - len(tables.encode())),
            "health": shard.health.value,
            "weight": str(shard.weight),
            "version": _FORMAT_VERSION,
        }
        if shard.memory:
            data["memory.json"] = msgspec.json.encode(shard.memory).decode() + "\n"
        if shard.activity:
            data["activity.json"] = msgspec.json.encode(shard.activity).decode() + "\n"
        yield names.shard_configmap(number), {names.SHARD_LABEL: str(number)}, {"data": data}
    # The admission offers and the vitals are only for the status and the metrics.
    stored = replace(report, admission=None, vitals=())
    yield names.REPORT_CONFIGMAP, {}, _whole_or_shortened(stored)


def _largest_first(clusters: Sequence[ClusterReport]) -> list[ClusterReport]:
    return sorted(clusters, key=lambda each: (-each.load, each.name, each.server))


def _listing(members: Sequence[ClusterReport], room: int) -> dict[str, str]:
    """Return the keys that list a shard's clusters, one a line, in at most `room` bytes.

    If they do not fit, the details are left out, and then the last clusters.
    """
    lines = [_entry(cluster, brief=False) for cluster in members]
    if sum(len(line) + 2 for line in lines) > room:
        lines = [_entry(cluster, brief=True) for cluster in members]
    size = sum(len(line) + 2 for line in lines)
    while size > room:
        size -= len(lines.pop()) + 2
    listing = {"clusters.json": "[\n" + b",\n".join(lines).decode() + "\n]\n" if lines else "[]\n"}
    omitted = len(members) - len(lines)
    return listing | {"omitted": str(omitted)} if omitted else listing


def _entry(cluster: ClusterReport, brief: bool) -> bytes:
    """Return a cluster's line of clusters.json."""
    entry = {"name": cluster.name, "server": cluster.server, "apps": cluster.signals.applications}
    if not brief:
        entry |= {"load": cluster.load, "applied": cluster.applied, "target": cluster.target}
        if cluster.memory_mib is not None:
            entry |= {"memoryMiB": cluster.memory_mib, "memoryMeasured": cluster.memory_measured}
        optional = {
            "hold": cluster.hold,
            "waiting": cluster.waiting and cluster.waiting.reason,
            "problems": cluster.problems,
            "signals": cluster.signals if cluster.signals.reachable is not None else None,
            "sharedBy": [part.shard for part in cluster.parts],
        }
        entry |= {key: value for key, value in optional.items() if value}
    return msgspec.json.encode(entry)


def _whole_or_shortened(report: Report) -> Content:
    """Return the content of ballast-report, with as many clusters as fit."""
    content = REPORT.encode(report)
    keep = len(report.clusters)
    while _stored_bytes(content) > _MAX_BYTES:
        content = REPORT.encode(_shortened(report, keep))
        if not keep:
            break
        keep = int(0.9 * keep * _MAX_BYTES / _stored_bytes(content))
    return content


def _stored_bytes(content: Content) -> int:
    # The limit counts binaryData as it is before base64.
    return len(content["binaryData"][REPORT.key]) * 3 // 4


def _shortened(report: Report, keep: int) -> Report:
    """Return the report with only its first problems and `keep` clusters.

    Those are the ones that someone is most likely to ask about: troubled, moving, and then large.
    """
    ranked = sorted(
        report.clusters,
        key=lambda c: (not (c.problems or c.reason or c.unconfirmed), -c.load, c.server),
    )
    message = (
        f"the report does not fit, so `ballast status` and `explain` see {keep:,} of "
        f"{len(ranked):,} clusters, and only the first problems. Placement is not affected. "
        "The ShardPolicy's status and the metrics count the whole fleet."
    )
    about = Ref("ConfigMap", REPORT.configmap)
    notice = Problem(Cause.REPORT_SHORTENED, about, message, advice=True)
    problems = (notice, *report.problems[:_MAX_SHORTENED_PROBLEMS])
    return replace(report, clusters=tuple(ranked[:keep]), problems=problems)
