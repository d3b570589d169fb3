"""The figures by shard that both a report and a plan show.

There are two: each pod's memory, and how evenly each load signal is spread over the shards, which
helps a user to choose the blend of signals in `spec.load`.
"""

from collections.abc import Callable, Iterable
from itertools import starmap

from ballast.model.fleet import PlannedShard
from ballast.model.memory import MemoryForecast, ShardMemory, basis
from ballast.model.policy import Record
from ballast.model.report import ShardReport
from ballast.model.signals import Signals
from ballast.views.text import bar, figure, paragraphs, table, wrapped


def _remark(row: ShardMemory) -> str:
    """Say whether a pod's memory is measured, and when it is past its capacity."""
    now, after = row.past_capacity(row.mib), row.past_capacity(row.target_mib)
    if after:
        return f"{basis(row.measured)}, {'stays' if now else 'ends'} past its capacity"
    return basis(row.measured) + (", past its capacity now" if now else "")


def memory_text(shards: Iterable[ShardReport | PlannedShard], fleet: MemoryForecast | None) -> str:
    """Return a table of each pod's memory, now and after the plan, above the limit that they need.

    A full bar is the highest limit or the busiest pod, whichever is more.
    """
    if not (rows := {each.shard: each.memory for each in shards if each.memory}):
        return ""
    full = max(max(row.mib, row.target_mib, row.limit_mib or 0) for row in rows.values())

    def line(shard: int, row: ShardMemory) -> list[object]:
        now, after = ((figure(mib), bar(mib, full, 12)) for mib in (row.mib, row.target_mib))
        marks = map(figure, (row.bound_mib, row.capacity_mib, row.peak_mib, row.limit_mib))
        return [shard, *now, *after, *marks, _remark(row)]

    header = ["SHARD", "MiB NOW", "", "AFTER", "", "BOUND", "CAPACITY", "PEAK", "LIMIT", ""]
    verdict = f"Memory is {basis(fleet.measured)}. {fleet.verdict}" if fleet else ""
    listed = table(header, starmap(line, rows.items()), right=set(header) - {""})
    return paragraphs(listed, wrapped(verdict))


def pod_line(row: ShardMemory, value: int) -> str:
    """Describe `value` MiB of a pod's memory, beside that pod's capacity, limit and peak."""
    limit = f"of a capacity of {figure(row.capacity_mib)} and a limit of {figure(row.limit_mib)}"
    limit = limit if row.limit_mib else "with no limit"
    peak = f". Its peak is {row.peak_mib:,}" if row.peak_mib else ""
    return f"{value:,} MiB ({basis(row.measured)}), {limit}{peak}"


# How to read each signal, by its name in `spec.load`.
_SIGNALS: dict[str, Callable[[Signals], float | None]] = {
    "applications": lambda signals: signals.applications,
    "perCluster": lambda _: 1,
    "resources": lambda signals: signals.resources,
    "cachedObjects": lambda signals: signals.cached_objects,
    "reconcileSeconds": lambda signals: signals.reconcile_seconds,
}


class Spread(Record, frozen=True):
    """How evenly one load signal is spread over the shards. Without data, `total` is None."""

    signal: str
    # How many clusters have data for the signal. The other figures cover only those.
    clusters: int
    total: float | None
    by_shard: dict[int, float]
    # The busiest shard, as a percentage of the mean. None if there is nothing to compare.
    peak_percent: int | None


def spread(rows: Iterable[tuple[int, Signals]], shards: Iterable[int]) -> list[Spread]:
    """Return the spread of every signal over `shards`. A row is a cluster's shard and signals."""
    numbers = list(shards)
    placed = [(shard, signals) for shard, signals in rows if shard in numbers]
    in_use = {shard for shard, signals in placed if signals.applications}
    spreads = []
    for name, read in _SIGNALS.items():
        known = [(shard, s, value) for shard, s in placed if (value := read(s)) is not None]
        # A shard that has Applications but no data is left out, since missing data is not zero.
        unmeasured = in_use - {shard for shard, signals, _ in known if signals.applications}
        if not known or (in_use and unmeasured == in_use):
            spreads.append(Spread(name, 0, None, {}, None))
            continue
        sums: dict[int, float] = {shard: 0 for shard in numbers if shard not in unmeasured}
        for shard, _, value in known:
            if shard in sums:
                sums[shard] = round(sums[shard] + value, 2)
        total = round(sum(sums.values()), 2)
        comparable = total and len(sums) > 1
        peak = round(100 * max(sums.values()) * len(sums) / total) if comparable else None
        spreads.append(Spread(name, len(known), total, sums, peak))
    return spreads


def spread_table(spreads: Iterable[Spread]) -> str:
    """Return a table of each signal's total, and its lightest and busiest shard."""

    def row(each: Spread) -> list[object]:
        if each.total is None:
            return [each.signal, 0, "no data", "", "", ""]
        sums = each.by_shard.values()
        digits = 1 if each.total % 1 > 0 and each.total < 100 else 0
        figures = [f"{value:,.{digits}f}" for value in (each.total, min(sums), max(sums))]
        peak = f"{each.peak_percent}%" if each.peak_percent else ""
        return [each.signal, each.clusters, *figures, peak]

    header = ["SIGNAL", "CLUSTERS", "TOTAL", "LIGHTEST", "BUSIEST", "OF MEAN"]
    return table(header, map(row, spreads), right=header[1:])
