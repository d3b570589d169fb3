"""`ballast approve`, which lets a plan run, and `ballast history`, which says what has run."""

import contextlib
import time
from typing import Annotated

from typer import Argument, Option

from ballast.cli import live
from ballast.cli.options import Output, OutputFormat, seconds_of, show, tell
from ballast.discovery.credentials import shown
from ballast.discovery.inventory import POLICY
from ballast.kube.api import Api
from ballast.model.history import MAX_ENTRIES, Entry, History
from ballast.model.messages import BallastError, quoted, timestamp
from ballast.model.policy import Approval
from ballast.model.stored import HISTORY, STATE
from ballast.views.history import history_document, history_text
from ballast.views.report import plan_line


async def approve(
    api: Api,
    plan: Annotated[str, Argument(metavar="ID", help="As `ballast status` shows it.")],
) -> None:
    """Let the present plan run, where the policy asks for approval."""
    report, policy = await live.read_plan(api), await live.read_policy(api)
    if policy is None or policy.spec.rebalance.approval is not Approval.MANUAL:
        raise BallastError("plans need no approval: spec.rebalance.approval is not Manual.")
    if report.stale:
        raise BallastError(f"the present plan is unknown: {report.staleness}")
    if not (report.plan and report.plan.id):
        raise BallastError("there is no plan to approve. `ballast status` says why.")
    if plan != report.plan.id:
        raise BallastError(
            f"the present plan is {report.plan.id}, and not {quoted(plan)}. Review it with "
            "`ballast status`."
        )
    change = {"spec": {"rebalance": {"approved": plan}}}
    await api.send("PATCH", api.path(POLICY, policy.ref.name), change)
    # Helm 4 would otherwise refuse to set the field from the chart's values later.
    with contextlib.suppress(BallastError):
        await live.give_up_fields(api, POLICY, policy.ref.name)
    print(f"Approved plan {plan_line(report.plan)}.")
    if not policy.spec.writes:
        tell("The policy is suspended or in Observe mode, so nothing moves.")
    elif report.window and not report.window.open:
        when = f"at {report.window.opens_at}" if report.window.opens_at else "not soon"
        tell(f"The next window opens {when}. Until then only a swap that has begun goes on.")


async def _read_history(api: Api) -> History:
    """Return the stored history, with any entries that an operator saved and did not yet copy."""
    state = None
    # The state is read first, since it drops an entry only once the history has it.
    with contextlib.suppress(BallastError):
        state, _ = await live.read_stored(api, STATE)
    stored, _ = await live.read_stored(api, HISTORY)
    if stored is None and state is None:
        raise BallastError(
            f"Ballast has no history in namespace {api.namespace}. Name Argo CD's with -n."
        )
    return (stored or History()).plus(state.entries if state else ())


async def history(
    api: Api,
    cluster: Annotated[
        str | None, Argument(help="Only this cluster, by its name or server URL.")
    ] = None,
    since: Annotated[
        str | None, Option(help="Only so far back, such as 24h.", metavar="TIME")
    ] = None,
    output: Output = OutputFormat.TABLE,
) -> None:
    """Show what has moved and why, with kills, failovers and resizes. Needs no operator."""
    earliest = time.time() - seconds_of(since, "--since", 3650) if since is not None else 0
    stored = (await _read_history(api)).entries
    if len(stored) >= MAX_ENTRIES and stored[0].at > earliest:
        tell(f"note: the history is full, and goes back only to {timestamp(stored[0].at)}.")

    def is_wanted(entry: Entry) -> bool:
        return cluster is None or cluster.rstrip("/") in filter(None, (entry.cluster, entry.server))

    entries = [e for e in sorted(stored, key=lambda e: e.at) if e.at >= earliest and is_wanted(e)]
    if cluster is not None and not any(map(is_wanted, stored)):
        tell(f"note: no entry names {quoted(shown(cluster))}. `ballast history` lists them all.")
    show(output, history_document(entries), lambda: history_text(entries))
