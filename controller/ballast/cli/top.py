"""`ballast top`, which reads the operator's report or else the pods. Every request is a GET."""

import contextlib
import time
from typing import Annotated

import msgspec
from typer import Option

from ballast.cli import live
from ballast.cli.options import Output, OutputFormat, show, tell
from ballast.decide import decide
from ballast.discovery.activity import FIRST_INTERVALS
from ballast.discovery.argo_settings import GENERAL
from ballast.discovery.credentials import has_credential
from ballast.discovery.inventory import CONFIGMAP, POD
from ballast.discovery.logs import read_log
from ballast.kube.api import Api, ApiError, resource_path
from ballast.model.messages import BadInput, BallastError
from ballast.model.report import Report
from ballast.model.top import Burden, Evidence, Order, Top
from ballast.views.top import top_text
from ballast.whatif.survey import as_if_installed
from ballast.whatif.top import make_top

_API_SERVICE = resource_path("v1", "services", "default", "kubernetes")
_LOG_QUERY = "sinceSeconds=120&tailLines=3000&limitBytes=8000000"


async def _read_report(api: Api) -> tuple[Report, str]:
    """Return a report with the pods' activity, and whether it is from the Report or the Pods."""
    with contextlib.suppress(BallastError):
        report, _ = await live.read_report(api)
        if not report.stale and any(shard.activity for shard in report.shards):
            return report, "Report"
    snapshot = await live.read_snapshot(api, FIRST_INTERVALS)
    report = decide(as_if_installed(snapshot), time.time()).report
    if not report.shards:
        raise BallastError(f"{report.problems[0]} `ballast doctor` says more.")
    if not any(shard.activity for shard in report.shards):
        tell("warning: no pod's metrics could be read, so there are no rates and no findings.")
    return report, "Pods"


async def _read_evidence(api: Api, report: Report, first: Top) -> Evidence:
    """Return argocd-cm, the local cluster's address and the logs of the pods that loop.

    Whatever the user may not read is left out.
    """
    settings, logs, address = None, {}, ""
    with contextlib.suppress(ApiError):
        service = msgspec.json.decode(await api.get(_API_SERVICE))["spec"]
        host, port = service["clusterIP"], service["ports"][0]["port"]
        address = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    with contextlib.suppress(ApiError):
        settings = msgspec.json.decode(await api.get(api.path(CONFIGMAP, GENERAL))).get("data", {})
        # Values would have to repeat such an entry, and a mask would change what it matches.
        settings = None if has_credential(settings.get("resource.exclusions", "")) else settings
    loops = (each for each in first.findings if each.reason is Burden.RECONCILE_LOOP)
    for shard in {shard for each in loops for shard in each.shards}:
        path = f"{api.path(POD, report.shards[shard].pod)}/log?{_LOG_QUERY}"
        with contextlib.suppress(ApiError):
            log = await api.get(f"{path}&container={report.container}")
            logs[shard] = read_log(log.decode(errors="replace"))
    return Evidence(settings, logs, address)


async def top(
    api: Api,
    by: Annotated[Order, Option("--by", help="The column to sort by.")] = Order.MEMORY,
    shard: Annotated[
        int | None, Option("--shard", min=0, metavar="N", help="Only this shard.")
    ] = None,
    output: Output = OutputFormat.TABLE,
) -> None:
    """Show what each pod's load is made of, and what would lighten it. Changes nothing."""
    report, source = await _read_report(api)
    if shard is not None and shard >= len(report.shards):
        raise BadInput(f"there is no shard {shard}. The last is {len(report.shards) - 1}.")
    result = make_top(report, source, by, shard, Evidence())
    if result.findings:
        result = make_top(report, source, by, shard, await _read_evidence(api, report, result))
    show(output, result, lambda: top_text(result, by))
