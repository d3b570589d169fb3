"""`ballast status` and `ballast explain`, which print the report that the operator has stored."""

import asyncio
import sys
import time
from typing import Annotated

import msgspec
from typer import Argument, Option

from ballast.cli import live
from ballast.cli.options import Output, OutputFormat, show, tell
from ballast.kube.api import Api
from ballast.model.report import Report
from ballast.views.report import cluster_document, explanation, overview, report_document
from ballast.views.tables import spread, spread_table

_WATCH_SECONDS = 1
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def _separator(output: OutputFormat) -> str:
    """Return what --watch prints between two reports."""
    if output is OutputFormat.TABLE:
        return _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
    return "---\n" if output is OutputFormat.YAML else ""


def _print(report: Report, leader: str | None, output: OutputFormat, signals: bool) -> None:
    document = report_document(report, leader)
    text = overview(report, leader, time.time())
    if signals:
        rows = [(c.applied, c.signals) for c in report.clusters if c.applied is not None]
        spreads = spread(rows, [shard.shard for shard in report.shards])
        document |= {"signals": msgspec.to_builtins(spreads, str_keys=True)}
        text += f"\n\n{spread_table(spreads)}"
    show(output, document, lambda: text)
    sys.stdout.flush()


async def status(
    api: Api,
    output: Output = OutputFormat.TABLE,
    watch: Annotated[bool, Option("--watch", "-w", help="Print it at each change.")] = False,
    signals: Annotated[
        bool, Option("--signals", help="Also show how evenly each load signal is spread.")
    ] = False,
) -> None:
    """Show the shards, what is pending and why, and any problems."""
    shown = await live.read_report(api)
    _print(*shown, output, signals)
    while watch:
        await asyncio.sleep(_WATCH_SECONDS)
        current = await live.retrying(lambda: live.read_report(api))
        if current != shown:
            shown = current
            print(_separator(output), end="")
            _print(*shown, output, signals)


async def explain(
    api: Api,
    cluster: Annotated[str, Argument(help="A cluster's name, server URL or Secret.")],
    output: Output = OutputFormat.TABLE,
) -> None:
    """Say where a cluster runs, where it should, and what stands in the way."""
    report = await live.read_plan(api)
    found = live.find_cluster(report, cluster)
    if report.stale:
        tell(f"warning: {report.staleness}")
    show(output, cluster_document(found), lambda: explanation(found))
