"""The history as `ballast history` prints it."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from ballast.model.history import Entry, Happened
from ballast.model.messages import timestamp
from ballast.model.names import API_VERSION
from ballast.views.text import clipped, figure, table


def _unwatched_seconds(entry: Entry) -> int | None:
    """Return for how long at most no pod watched the cluster, or None if that was not seen."""
    if entry.unwatched_from is None or entry.unwatched_until is None:
        return None
    return max(0, math.ceil(entry.unwatched_until - entry.unwatched_from))


def history_document(entries: Sequence[Entry]) -> dict[str, Any]:
    """Return the document that `ballast history` prints as JSON or YAML."""

    def shown(entry: Entry) -> dict[str, Any]:
        fields = msgspec.to_builtins(entry) | {"at": timestamp(entry.at)}
        fields["unwatchedSeconds"] = _unwatched_seconds(entry)
        hidden = ("serial", "unwatchedFrom", "unwatchedUntil")
        return {k: value for k, value in fields.items() if k not in hidden and value is not None}

    return {"apiVersion": API_VERSION, "kind": "History", "entries": list(map(shown, entries))}


def _row(entry: Entry) -> list[object]:
    shards = " -> ".join(str(each) for each in (entry.source, entry.to) if each is not None)
    seconds = _unwatched_seconds(entry)
    shards += " shards" if entry.kind == Happened.RESIZED else ""
    what = timestamp(entry.at), entry.kind, clipped(entry.cluster, 40) or "-", shards or "-"
    unwatched = "-" if seconds is None else f"{seconds:,} s"
    return [*what, figure(entry.applications), unwatched, entry.plan or "-", entry.reason]


def history_text(entries: Sequence[Entry]) -> str:
    """Return a table of the entries."""
    header = ["TIME", "WHAT", "CLUSTER", "SHARD", "APPS", "UNWATCHED", "PLAN", "WHY"]
    return table(header, map(_row, entries), right=header[4:6]) if entries else "No entries."
