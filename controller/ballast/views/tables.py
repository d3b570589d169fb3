"""The figures by shard that both a report and a plan show.

There are two: each pod's memory, and how evenly each load signal is spread over the shards, which
helps a user to choose the blend of signals in `spec.load`.
"""

from collections.abc import Callable, Iterable, Mapping

from ballast.model.memory import MemoryForecast, ShardMemory, basis
from ballast.model.policy import Record
from ballast.model.signals import Signals
from ballast.views.text import bar, figure, table


def _remark(row: ShardMemory) -> str:
    """Say whether a pod's memory is measured, and when it is past its capacity."""
    remarks = [basis(row.measured)]
    if row.past_capacity(row.target_mib):
        remarks.append(
            "stays past its capacity" if row.past_capacity(row.mib) else "ends past its capacity"
        )
    elif row.past_capacity(row.mib):
        remarks.append("past its capacity now")
    return ", ".join(remarks)


def memory_table(rows: Mapping[int, ShardMemory]) -> str:
    """Return a table of each shard's memory, now and after the plan.

    A full bar is the highest limit or the busiest pod, whichever is more.
    """
    full = max(max(row.mib, row.target_mib, row.limit_mib or 0) for row in rows.values())
    header = ["SHARD", "MiB NOW", "", "AFTER", "", "BOUND", "CAPACITY", "PEAK", "LIMIT", ""]
    lines = (
        [
            shard,
            figure(row.mib),
            bar(row.mib, full, 12),
            figure(row.target_mib),
            bar(row.target_mib, full, 12),
            figure(row.bound_mib),
            figure(row.capacity_mib),
            figure(row.peak_mib),
            figure(row.limit_mib),
            _remark(row),
        ]
        for shard, row in rows.items()
    )
    return table(header, lines, right=set(header) - {""})


def memory_verdict(forecast: MemoryForecast) -> str:
    """Say whether memory is measured, and what limit the pods need."""
    return f"Memory is {basis(forecast.measured)}. {forecast.verdict}"


def pod_line(row: ShardMemory, value: int) -> str:
    """Describe `value` MiB of a pod's memory, beside that pod's capacity, limit and peak."""
    limit = "with no limit"
    if row.limit_mib is not None:
        limit = (
            f"of a capacity of {figure(row.capacity_mib)} and a limit of {figure(row.limit_mib)}"
        )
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
