"""The text of `ballast top`, and the cells of a cluster's signals that other tables share."""

from collections.abc import Sequence
from textwrap import indent

from ballast.model.signals import Signals
from ballast.model.top import Order, Top, TopCluster, TopFinding, TopPod
from ballast.views.text import clipped, figure, more, table, wrapped

_MOST_ROWS = 30
SIGNAL_COLUMNS = ("OBJECTS", "RECONCILE s/min", "EVENTS/s")
_REACHED = {True: "yes", False: "NO", None: "-"}


def signal_cells(signals: Signals) -> list[str]:
    """Return the cells under SIGNAL_COLUMNS."""
    rates = figure(signals.reconcile_seconds, 1), figure(signals.events, 1)
    return [figure(signals.cached_objects), *rates]


def busiest_kinds(signals: Signals) -> str:
    """Return the kinds with the most events, such as "Pod 12.0, Job.batch 0.4"."""
    return ", ".join(f"{kind} {rate:,.1f}" for kind, rate in signals.busiest_kinds.items())


def activity_line(signals: Signals) -> str:
    """Describe what a pod does for a cluster, or for all of its clusters, as far as is known."""
    objects, seconds, events = signal_cells(signals)
    kinds = f" ({busiest_kinds(signals)})" if signals.busiest_kinds else ""
    parts = {
        "it cannot be reached": signals.reachable is False,
        f"{objects} cached objects": signals.cached_objects is not None,
        f"{seconds} s a minute reconciling": signals.reconcile_seconds is not None,
        f"{events} events a second{kinds}": signals.events is not None,
    }
    return "; ".join(text for text, known in parts.items() if known) or "no data"


def _use(row: TopPod | TopCluster) -> list[object]:
    """Return the cells that a pod's row and a cluster's have in common."""
    cpu = "-" if row.cpu is None else f"{1000 * row.cpu:,.0f}m"
    return [row.signals.applications, figure(row.memory_mib), cpu, *signal_cells(row.signals)]


def _pods_table(top: Top) -> str:
    header = ["SHARD", "HEALTH", "CLUSTERS", "APPS", "MiB", "CPU", *SIGNAL_COLUMNS, "QUEUE"]
    rows = ([p.shard, p.health, p.clusters, *_use(p), figure(p.queued)] for p in top.pods)
    return table(header, rows, right=header[2:])


def _clusters_table(top: Top, order: Order) -> str:
    def row(each: TopCluster) -> list[object]:
        kinds = busiest_kinds(each.signals) if order is Order.EVENTS else ""
        shards = ",".join(map(str, each.shards)) or "none"
        return [
            clipped(each.name, 40),
            shards,
            *_use(each),
            _REACHED[each.signals.reachable],
            kinds,
        ]

    header = ["CLUSTER", "SHARD", "APPS", "MiB", "~CPU", *SIGNAL_COLUMNS, "REACHED"]
    header.append("BUSIEST KINDS" if order is Order.EVENTS else "")
    text = table(header, map(row, top.clusters[:_MOST_ROWS]), right=header[1:-2])
    return text + more(len(top.clusters), _MOST_ROWS, "smaller ones, which -o yaml lists")


def _finding(each: TopFinding) -> str:
    lines = [wrapped(each.message, f"{each.reason}: ")]
    lines += (wrapped(line, "  Evidence: ") for line in each.evidence)
    lines += [wrapped(each.gain, "  Gain:     ")] if each.gain else []
    return "\n".join([*lines, wrapped(each.remedy, "  Remedy:   ")])


def _values(settings: dict[str, str], losses: Sequence[str]) -> str:
    """Return the chart's values as a YAML document, with their price in comments."""
    notes = (
        "Values for the argo-cd chart. They keep the entries in force, and Ballast applies none.",
        "Applying them makes every pod rebuild every cache, so choose a quiet time.",
        *losses,
    )
    lines = [indent(wrapped(note), "# ") for note in notes] + ["configs:", "  cm:"]
    for key, text in settings.items():
        block = "|\n" + indent(text.rstrip(), " " * 6) if "\n" in text else f'"{text}"'
        lines.append(f"    {key}: {block}")
    return "\n".join(lines)


def top_text(top: Top, order: Order) -> str:
    """Return the pods, the largest clusters, the findings and any values that mend them."""
    seconds = max((pod.seconds or 0 for pod in top.pods), default=0)
    origin = f"Rates are means over the last {seconds} s."
    if top.source == "Report":
        origin = f"Rates are means over {seconds} s, and up to two minutes old."
    note = f"{origin} ~CPU is an estimate, and a dash means no data."
    parts = [_pods_table(top), _clusters_table(top, order), *([note] if seconds else [])]
    parts += map(_finding, top.findings)
    if seconds and not top.findings:
        parts.append("Nothing stands out.")
    if top.helm_values:
        parts.append(_values(top.helm_values["configs"]["cm"], top.losses))
    return "\n\n".join(parts)
