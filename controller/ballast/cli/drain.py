import contextlib
from typing import TYPE_CHECKING, Annotated

import typer

from ballast.cli.options import Context, Kubeconfig, Namespace, tell
from ballast.model.messages import BadInput, BallastError, counted, some
from ballast.model.placement import Reason
from ballast.model.problems import Cause
from ballast.model.report import ClusterReport, Report
from ballast.model.state import Health, State

if TYPE_CHECKING:
    from ballast.kube.api import Api
    from ballast.kube.lease import LeaseRecord

POLL_SECONDS = 0.5


def _check(report: Report, shard: int, drained: set[int]) -> None:
    if shard >= len(report.shards):
        raise BadInput(f"there is no shard {shard}. Name one from 0 to {len(report.shards) - 1}.")
    if all(each.draining or each.shard in drained for each in report.shards):
        raise BadInput(f"shard {shard} is the last one that takes clusters. Undo another drain.")


def _progress(report: Report, shard: int) -> str:
    rows = (row for cluster in report.clusters for row in cluster.by_member())
    here = [c for c in rows if c.applied == shard and (not c.parts or c.signals.applications)]
    if not here:
        return "it is empty, and waits for the new owners to confirm"
    waits = sorted({cluster.waiting.reason for cluster in here if cluster.waiting})
    return f"{counted(len(here), 'cluster')} left" + (f", waiting: {some(waits)}" if waits else "")


def _staying(report: Report, shard: int) -> str:
    """The clusters that will not leave, and why."""
    draining = report.shards[shard].draining
    here = [c for c in report.clusters if c.applied == c.target == shard]
    whys = {c.name: c.hold or (c.waiting.message if c.waiting else "no other shard") for c in here}
    return some([f"{c.name} ({whys[c.name]})" for c in here if c.hold or draining])


def _check_movable(report: Report, shard: int) -> None:
    moving = any(cluster.reason for cluster in report.clusters if cluster.applied == shard)
    if not moving and (names := _staying(report, shard)):
        raise BallastError(f"shard {shard} cannot be emptied of {names}. See `ballast explain`.")


def _vouches(lease: "LeaseRecord | None", first: "LeaseRecord | None", drained_at: str) -> bool:
    """A leader that was alive after the drain says that its report has seen the drain."""
    from ballast.kube.lease import REPORT_STATE

    if lease is None or lease == first:
        return False
    # The first release's operator does not say.
    seen = lease.metadata.annotations.get(REPORT_STATE, drained_at)
    return seen.isdecimal() and int(seen) >= int(drained_at)


def _left(report: Report, shard: int) -> list[ClusterReport]:
    return [c for c in report.clusters if c.handover and c.handover.may_be_from((shard,))]


def _still_in_use(report: Report, shard: int) -> str:
    """Of a shard that a lower count has left out."""
    unsettled = (
        Cause.REPLICA_MISMATCH,
        Cause.ROLLING_OUT,
        Cause.ROLLOUT_STUCK,
        Cause.RESTART_NEEDED,
    )
    if names := [
        c.name for c in report.clusters if c.reason in (Reason.SHARD_GONE, Reason.INVALID_SHARD)
    ]:
        return f"the shard count was lowered before {some(names)} had left"
    if names := [cluster.name for cluster in _left(report, shard) if cluster.unconfirmed]:
        return f"the shard count was lowered, and the move of {some(names)} is unconfirmed"
    return next((str(each) for each in report.problems if each.reason in unsettled), "")


def _warn_of_unwitnessed(report: Report, shard: int) -> None:
    if names := [c.name for c in _left(report, shard) if c.handover and c.handover.unwitnessed]:
        tell(
            f"warning: nothing shows that a new owner works on {some(names)}, since every "
            "Application there has an error of its own."
        )


def _verdict(report: Report, shard: int) -> str:
    if shard >= len(report.shards):
        return "" if _still_in_use(report, shard) else f"Shard {shard} is gone, and was emptied."
    if report.shards[shard].safe_to_remove:
        return f"Shard {shard} is empty and safe to remove."
    if report.shards[shard].drained:
        first = max(each.shard for each in report.shards if not each.drained)
        return (
            f"Shard {shard} is empty. Do not scale down yet: that removes the "
            f"highest shards, and shard {first} is not drained."
        )
    return ""


async def _wait(api: "Api", shard: int, seconds: int, drained_at: str) -> None:
    """`drained_at` is the resourceVersion of the state that has the drain."""
    import asyncio

    from ballast.cli import live
    from ballast.kube.lease import read_lease

    told = ""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            first = await live.patiently(lambda: read_lease(api))
            while True:
                report, lease = await live.patiently(lambda: live.read_report_and_lease(api))
                news = told
                if report.stale:
                    news = f"nothing is known, since {report.staleness}"
                elif _vouches(lease, first, drained_at):
                    if verdict := _verdict(live.with_plan(report), shard):
                        _warn_of_unwitnessed(report, shard)
                        return print(verdict)
                    if shard >= len(report.shards):
                        news = _still_in_use(report, shard)
                    elif report.shards[shard].draining:
                        _check_movable(report, shard)
                        news = _progress(report, shard)
                if told != (told := news):
                    tell(f"Shard {shard}: {told}")
                await asyncio.sleep(POLL_SECONDS)
    raise BallastError(f"shard {shard} is not drained after {seconds} s. See `ballast status`.")


def drain(
    shard: Annotated[int, typer.Argument(help="The shard's number.", min=0)],
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    namespace: Namespace = None,
    wait: Annotated[bool, typer.Option("--wait", help="Until it is safe to remove.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Let it take clusters again.")] = False,
    timeout: Annotated[int, typer.Option(help="Seconds that --wait waits.", min=1)] = 3600,
) -> None:
    """Empty a shard, at the policy's pace."""
    from ballast.cli import live
    from ballast.model.stored import STATE

    if wait and undo:
        raise BadInput("--wait goes with a drain, not with --undo.")

    undone: list[bool] = []

    def change(state: State | None, report: Report) -> State:
        if state is None:
            raise BallastError("Ballast has not run here yet. Name Argo CD's namespace with -n.")
        drains = set(state.drains) - {shard} if undo else {*state.drains, shard}
        if not undo:
            _check(report, shard, drains)
        elif (
            (resize := state.resize) and resize.to <= shard < len(report.shards) and resize.draining
        ):
            raise BallastError(f"a resize drains shard {shard}. Change the policy's spec.scaling.")
        undone.append(shard in state.drains)
        return state.with_drains(drains)

    async def work(api: "Api") -> None:
        report = (await live.read_report(api))[0] if undo else await live.read_plan(api)
        spec = await live.read_spec(api)
        version = await live.update_stored(api, STATE, lambda state: change(state, report))
        if undo and any(each.shard == shard and each.drain for each in spec.shard_settings):
            raise BallastError(f"the ShardPolicy drains shard {shard}. Edit spec.shardSettings.")
        if undo and not undone[-1]:
            print(f"Shard {shard} was not drained.")
            return
        if not undo and (names := _staying(report, shard)):
            tell(f"warning: Ballast may not move {names}, so shard {shard} will not be empty.")
        others = [each for each in report.shards if each.shard != shard and not each.draining]
        if not undo and all(each.health is not Health.PASSING for each in others):
            tell("warning: no other shard is passing, and a draining one takes no failover.")
        print(f"Shard {shard} " + ("takes clusters again." if undo else "is draining."), flush=True)
        if report.stale_cause:
            tell(f"warning: {report.staleness}")
        elif report.stale or not spec.writes:
            tell("warning: nothing moves while Ballast is stopped, suspended or in Observe mode.")
        if wait:
            await _wait(api, shard, timeout, version)

    live.with_api(kubeconfig, context, namespace, work)
