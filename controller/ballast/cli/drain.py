"""`ballast drain`, which asks the operator to empty a shard, and can wait until it has.

The command only adds the shard to the drains in ballast-state. The operator makes the moves. With
--wait, the command follows the operator's report. People remove a pod on its verdict, so it trusts
only a report that a running leader made after it had seen the drain.
"""

import asyncio
import contextlib
from typing import Annotated

from typer import Argument, Option

from ballast.cli import live
from ballast.cli.options import tell
from ballast.kube.api import Api
from ballast.kube.lease import REPORT_STATE, LeaseRecord, read_lease
from ballast.model.messages import BadInput, BallastError, counted, some
from ballast.model.placement import Reason
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause
from ballast.model.report import ClusterReport, Report
from ballast.model.state import Health, State
from ballast.model.stored import STATE

_POLL_SECONDS = 0.5
# While one of these lasts, some pod may still go by an earlier shard count.
_COUNT_UNSETTLED = (
    Cause.REPLICA_MISMATCH,
    Cause.ROLLING_OUT,
    Cause.ROLLOUT_STUCK,
    Cause.RESTART_NEEDED,
)


async def drain(
    api: Api,
    shard: Annotated[int, Argument(help="The shard's number.", min=0)],
    wait: Annotated[bool, Option("--wait", help="Until it is safe to remove.")] = False,
    undo: Annotated[bool, Option("--undo", help="Let it take clusters again.")] = False,
    seconds: Annotated[int, Option("--timeout", help="Seconds that --wait waits.", min=1)] = 3600,
) -> None:
    """Empty a shard, at the policy's pace."""
    if wait and undo:
        raise BadInput("--wait goes with a drain, not with --undo.")
    if undo:
        return await _undo(api, shard)
    version = await _start(api, shard)
    return await _wait(api, shard, seconds, version) if wait else None


async def _start(api: Api, shard: int) -> str:
    """Store the drain, and return the resourceVersion of the state that has it."""
    report = await live.read_plan(api)
    spec = await live.read_spec(api)

    def add(stored: State | None) -> State:
        state = _required(stored)
        drains = {*state.drains, shard}
        _check_drainable(report, shard, drains)
        return state.with_drains(drains)

    version = await live.update_stored(api, STATE, add)
    if names := _staying(report, shard):
        tell(f"warning: Ballast may not move {names}, so shard {shard} will not be empty.")
    others = [each for each in report.shards if each.shard != shard and not each.draining]
    if all(each.health is not Health.PASSING for each in others):
        tell("warning: no other shard is passing, and a draining one takes no failover.")
    print(f"Shard {shard} is draining.", flush=True)
    _warn_if_nothing_moves(report, spec)
    return version


async def _undo(api: Api, shard: int) -> None:
    """Remove a stored drain. One that the policy or a resize asks for cannot be undone here."""
    report, _ = await live.read_report(api)
    spec = await live.read_spec(api)
    was_drained = False

    def remove(stored: State | None) -> State:
        nonlocal was_drained
        state = _required(stored)
        resize = state.resize
        if resize and resize.draining and resize.to <= shard < len(report.shards):
            raise BallastError(f"a resize drains shard {shard}. Change the policy's spec.scaling.")
        was_drained = shard in state.drains
        return state.with_drains(set(state.drains) - {shard})

    await live.update_stored(api, STATE, remove)
    if any(each.shard == shard and each.drain for each in spec.shard_settings):
        raise BallastError(f"the ShardPolicy drains shard {shard}. Edit spec.shardSettings.")
    if was_drained:
        print(f"Shard {shard} takes clusters again.", flush=True)
        _warn_if_nothing_moves(report, spec)
    else:
        print(f"Shard {shard} was not drained.")


def _required(state: State | None) -> State:
    if state is None:
        raise BallastError("Ballast has not run here yet. Name Argo CD's namespace with -n.")
    return state


def _check_drainable(report: Report, shard: int, drains: set[int]) -> None:
    if shard >= len(report.shards):
        raise BadInput(f"there is no shard {shard}. Name one from 0 to {len(report.shards) - 1}.")
    if all(each.draining or each.shard in drains for each in report.shards):
        raise BadInput(f"shard {shard} is the last one that takes clusters. Undo another drain.")


def _staying(report: Report, shard: int) -> str:
    """Name the clusters that will not leave the shard, each with its reason, or return "".

    Until the report shows the drain, only held clusters are known to stay.
    """
    draining = report.shards[shard].draining
    here = [c for c in report.clusters if c.applied == c.target == shard]
    whys = {c.name: c.hold or (c.waiting.message if c.waiting else "no other shard") for c in here}
    return some([f"{c.name} ({whys[c.name]})" for c in here if c.hold or draining])


def _warn_if_nothing_moves(report: Report, spec: PolicySpec) -> None:
    if report.stale_cause:
        tell(f"warning: {report.staleness}")
    elif report.stale or not spec.writes:
        tell("warning: nothing moves while Ballast is stopped, suspended or in Observe mode.")


async def _wait(api: Api, shard: int, seconds: int, drain_version: str) -> None:
    """Print the progress of a drain until the shard is empty, or raise after `seconds`.

    `drain_version` is the resourceVersion of the state that has the drain.
    """
    told = ""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            first_lease = await live.retrying(lambda: read_lease(api))
            while True:
                report, lease = await live.retrying(lambda: live.read_report_and_lease(api))
                news = told
                if report.stale:
                    news = f"nothing is known, since {report.staleness}"
                elif _leader_has_seen(drain_version, lease, first_lease):
                    if verdict := _verdict(live.require_plan(report), shard):
                        _warn_of_unwitnessed(report, shard)
                        print(verdict)
                        return
                    if shard >= len(report.shards):
                        news = _still_in_use(report, shard)
                    elif report.shards[shard].draining:
                        _check_movable(report, shard)
                        news = _progress(report, shard)
                if news != told:
                    told = news
                    tell(f"Shard {shard}: {news}")
                await asyncio.sleep(_POLL_SECONDS)
    raise BallastError(f"shard {shard} is not drained after {seconds} s. See `ballast status`.")


def _leader_has_seen(
    drain_version: str, lease: LeaseRecord | None, first_lease: LeaseRecord | None
) -> bool:
    """Return whether a leader that was alive after the drain says that its report includes it.

    `first_lease` was read just after the drain was stored, so any other Lease was written later.
    """
    if lease is None or lease == first_lease:
        return False
    seen = lease.metadata.annotations.get(REPORT_STATE, "")
    return seen.isdecimal() and int(seen) >= int(drain_version)


def _verdict(report: Report, shard: int) -> str:
    """Return the sentence that ends the wait, or "" while the shard is still needed."""
    if shard >= len(report.shards):
        return "" if _still_in_use(report, shard) else f"Shard {shard} is gone, and was emptied."
    if report.shards[shard].safe_to_remove:
        return f"Shard {shard} is empty and safe to remove."
    if report.shards[shard].drained:
        highest = max(each.shard for each in report.shards if not each.drained)
        return (
            f"Shard {shard} is empty. Do not scale down yet: that removes the "
            f"highest shards, and shard {highest} is not drained."
        )
    return ""


def _still_in_use(report: Report, shard: int) -> str:
    """Say why a shard that a lowered count has left out is not known to be empty, or return ""."""
    stranded = (Reason.SHARD_GONE, Reason.INVALID_SHARD)
    if names := [cluster.name for cluster in report.clusters if cluster.reason in stranded]:
        return f"the shard count was lowered before {some(names)} had left"
    if names := [cluster.name for cluster in _moved_off(report, shard) if cluster.unconfirmed]:
        return f"the shard count was lowered, and the move of {some(names)} is unconfirmed"
    return next((str(each) for each in report.problems if each.reason in _COUNT_UNSETTLED), "")


def _moved_off(report: Report, shard: int) -> list[ClusterReport]:
    """Return the clusters whose last move was, or may have been, from the shard."""
    return [c for c in report.clusters if c.handover and c.handover.may_be_from((shard,))]


def _warn_of_unwitnessed(report: Report, shard: int) -> None:
    """Warn of the moves off the shard that no Application could have confirmed."""
    moved = _moved_off(report, shard)
    if names := [c.name for c in moved if c.handover and c.handover.unwitnessed]:
        tell(
            f"warning: nothing shows that a new owner works on {some(names)}, since every "
            "Application there has an error of its own."
        )


def _check_movable(report: Report, shard: int) -> None:
    """Raise if waiting is pointless, because all that is left on the shard will stay."""
    moving = any(cluster.reason for cluster in report.clusters if cluster.applied == shard)
    if not moving and (names := _staying(report, shard)):
        raise BallastError(f"shard {shard} cannot be emptied of {names}. See `ballast explain`.")


def _progress(report: Report, shard: int) -> str:
    """Say how many clusters are left on the shard, and what they wait for."""
    rows = (row for cluster in report.clusters for row in cluster.by_member())
    # A shared cluster has left once none of its Applications runs here.
    here = [c for c in rows if c.applied == shard and (not c.parts or c.signals.applications)]
    if not here:
        return "it is empty, and waits for the new owners to confirm"
    waits = {cluster.waiting.reason for cluster in here if cluster.waiting}
    return f"{counted(len(here), 'cluster')} left" + (f", waiting: {some(waits)}" if waits else "")
