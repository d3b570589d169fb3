"""A report as the JSON and YAML that the CLI prints. Programs rely on these shapes."""

from typing import Any

import msgspec

from ballast.model.names import API_VERSION
from ballast.model.report import ClusterReport, Report
from ballast.model.words import timestamp
from ballast.planning.settings.values import values_of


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
