"""The pods' memory as text, the same for a Plan and for a report."""

from collections.abc import Mapping

from ballast.model.memory import Outlook, ShardMemory, basis
from ballast.model.placement import Priority
from ballast.views.text import bar, table

_PRIORITIES = {
    Priority.LOAD_ALONE: "the load alone is balanced",
    Priority.LOAD_FIRST: "load comes first, up to the capacity",
    Priority.MEMORY_FIRST: "memory comes first",
}


def mib(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def _remark(row: ShardMemory) -> str:
    remarks = [basis(row.measured)]
    if row.past_capacity(row.target_mib):
        remarks.append(
            "stays past its capacity" if row.past_capacity(row.mib) else "ends past its capacity"
        )
    elif row.past_capacity(row.mib):
        remarks.append("past its capacity now")
    return ", ".join(remarks)


def memory_table(rows: Mapping[int, ShardMemory]) -> str:
    """A full bar is the limit or, where there is none, the busiest pod."""
    full = max(max(row.mib, row.target_mib, row.limit_mib or 0) for row in rows.values())
    header = ["SHARD", "MiB NOW", "", "AFTER", "", "BOUND", "CAPACITY", "LIMIT", ""]
    lines = (
        [
            *(shard, mib(row.mib), bar(row.mib, full, 12)),
            *(mib(row.target_mib), bar(row.target_mib, full, 12)),
            *(mib(row.bound_mib), mib(row.capacity_mib), mib(row.limit_mib), _remark(row)),
        ]
        for shard, row in rows.items()
    )
    return table(header, lines, right=set(header) - {""})


def memory_verdict(outlook: Outlook) -> str:
    return f"Memory is {outlook.basis}, and {_PRIORITIES[outlook.priority]}. {outlook.verdict}"


def pod_line(row: ShardMemory, value: int) -> str:
    limit = "with no limit"
    if row.limit_mib is not None:
        limit = f"of a capacity of {mib(row.capacity_mib)} and a limit of {mib(row.limit_mib)}"
    return f"{value:,} MiB ({basis(row.measured)}), {limit}"
