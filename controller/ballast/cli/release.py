"""The part of `ballast release` that brings shared Applications home."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from ballast.cli import live
from ballast.cli.options import Context, Kubeconfig, Namespace, Output, OutputFormat, show, tell
from ballast.kube.api import Api, ApiError
from ballast.kube.watches import read_once
from ballast.kube.writes import Writer
from ballast.model.messages import BadInput, BallastError, counted, some
from ballast.model.names import API_VERSION
from ballast.model.policy import Mode
from ballast.model.problems import Cause
from ballast.model.state import State
from ballast.views.text import table
from ballast.whatif.release import homecomings

# Each move makes the home pod compare one Application.
SECONDS_BETWEEN_MOVES = 0.05
POLL_SECONDS = 2

# Each Secret write wakes every ApplicationSet.
SECONDS_BETWEEN_WRITES = 0.1


async def bring_home(api: Api) -> None:
    """An Application that is syncing or being deleted is waited for."""
    policy = await live.read_policy(api)
    if policy and policy.spec.split and policy.spec.mode is Mode.APPLY and await live.leader(api):
        raise BallastError("the operator would share them again. First remove spec.split.")
    moved, waiting_since = 0, time.monotonic()
    while True:
        inventory = await live.patiently(lambda: read_once(api))
        left = []
        application_moves = homecomings(
            inventory.snapshot(), inventory.apps.annotated(), time.time()
        )
        if not application_moves:
            return tell(f"Brought {counted(moved, 'Application')} home.")
        for each in application_moves:
            try:
                await Writer(api).move_application(each)
                moved, waiting_since = moved + 1, time.monotonic()
            except ApiError as error:
                if error.code not in (404, 409) and not error.transient:
                    raise BallastError(
                        f"Application {each.application} cannot be patched ({error}). Keep the "
                        "sidecar, and run this again to go on."
                    ) from None
                left.append(each.application)
            await asyncio.sleep(SECONDS_BETWEEN_MOVES)
        if left and time.monotonic() > waiting_since + inventory.spec().moves.sync_wait_seconds:
            raise BallastError(
                f"{some(left)} did not finish syncing. Keep the sidecar, and run this again."
            )
        await asyncio.sleep(POLL_SECONDS if left else 0)


if TYPE_CHECKING:
    from ballast.discovery.inventory import Inventory
    from ballast.kube.api import Api
    from ballast.whatif.release import Release


def _table(releases: Sequence["Release"], algorithm: str) -> str:
    moving = [each for each in releases if each.moves]
    apps = counted(sum(each.apps for each in moving), "Application")
    summary = (
        f"Ballast wrote the shard of {counted(len(releases), 'cluster')}. Without those values, "
        f"Argo CD's {algorithm} algorithm moves {len(moving)} ({apps})."
    )
    if any(each.guessed for each in moving):
        summary += " A ? marks a guess, which counts as a move."
    rows = [[e.name, e.apps, e.source, f"{e.to}?" if e.guessed else e.to] for e in moving]
    listed = table(["CLUSTER", "APPS", "FROM", "TO"], rows, right=["APPS", "FROM", "TO"])
    return f"{listed}\n\n{summary}" if moving else summary


async def _remove(api: "Api", name: str, values: Sequence[int | None]) -> bool:
    """A paced release is long, so the Secret may have changed since it was listed."""
    from ballast.cli.live import ATTEMPTS
    from ballast.discovery.inventory import SECRET
    from ballast.kube.api import ApiError
    from ballast.kube.writes import Writer

    for _ in range(ATTEMPTS):
        if not (raw := await api.find(api.path(SECRET, name))):
            return False
        identity, secret = SECRET.decode(raw)
        if secret.shard not in values:
            return False
        try:
            await Writer(api).shard(name, identity.resource_version, None)
        except ApiError as error:
            if error.code not in (404, 409):
                raise BallastError(
                    f"Secret {name} cannot be patched ({error}). Run this again to go on."
                ) from None
        else:
            return True
    raise BallastError(f"Secret {name} keeps changing. Run this again to go on.")


async def _refuse_while_in_force(api: "Api") -> None:
    from ballast.cli import live
    from ballast.model.policy import Mode

    policy = await live.read_policy(api)
    if policy and policy.spec.mode is Mode.APPLY and await live.leader(api):
        raise BallastError(
            "the operator would put these values back. First uninstall it, or set the "
            "ShardPolicy's spec.mode to Observe."
        )


async def _carry_out(api: "Api", releases: Sequence["Release"], budget: int, interval: int) -> None:
    import asyncio

    from ballast.cli import live
    from ballast.model.stored import STATE

    done: set[str] = set()
    try:
        await _refuse_while_in_force(api)
        moved = 0
        for each in releases:
            if each.moves and moved == budget:
                tell(f"Released {len(done)} of {len(releases)}; waiting {interval} s.")
                await asyncio.sleep(interval)
                await live.patiently(lambda: _refuse_while_in_force(api))
                moved = 0
            if any([await _remove(api, name, each.values) for name in each.secrets]):
                done.add(each.server)
                moved += each.moves
            else:
                tell(f"Left {each.name} alone: its shard has changed meanwhile.")
            await asyncio.sleep(SECONDS_BETWEEN_WRITES)
    finally:
        # A later install would put stored values back. But a new, empty state would have it take
        # the whole fleet for new arrivals.
        if done and (await live.read_stored(api, STATE))[0] is not None:
            await live.update_stored(api, STATE, lambda state: (state or State()).releasing(done))
        tell(f"Released {counted(len(done), 'cluster')}.")


def _unshare(
    inventory: "Inventory",
    dry_run: bool,
    yes: bool,
    run: Callable[[Callable[["Api"], Awaitable[None]]], None],
) -> bool:
    """Whether anything is shared. The annotations must go before the sidecar does."""
    from ballast.whatif.release import still_shared

    snapshot, away = inventory.snapshot(), inventory.apps.annotated()
    if away:
        tell(f"Shared clusters have {counted(len(away), 'Application')} to bring home.")
    if away and not dry_run:
        if sys.stdin.isatty() and not yes:
            typer.confirm("Bring them home?", abort=True, err=True)
        run(bring_home)
    if names := [each.name for each in snapshot.clusters if each.server in still_shared(snapshot)]:
        when = "After that" if away and dry_run else "Now"
        tell(f"{when} the sidecar can be removed. Until then {some(names)} must keep its shard.")
    return bool(away or names)


def release(
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    namespace: Namespace = None,
    output: Output = OutputFormat.TABLE,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would move.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, on a terminal.")] = False,
    max_moves: Annotated[
        int | None, typer.Option(help="Moves in each interval. Default: the policy's.", min=1)
    ] = None,
    interval: Annotated[
        int | None, typer.Option(help="The interval in seconds. Default: the policy's.", min=0)
    ] = None,
    shards: Annotated[
        int | None, typer.Option(help="The shard count, if it cannot be found.", min=1, max=1000)
    ] = None,
    split: Annotated[
        bool, typer.Option("--split", help="Only bring shared clusters' Applications home.")
    ] = False,
) -> None:
    """Remove the shards that Ballast wrote, and let Argo CD place those clusters again."""
    from ballast.cli import live
    from ballast.decide.inputs import Halt
    from ballast.kube.watches import read_once
    from ballast.model.policy import Moves
    from ballast.whatif.release import plan_release

    inventory = live.with_api(kubeconfig, context, namespace, read_once)
    snapshot, moves = inventory.snapshot(), inventory.spec().moves
    if snapshot.halt:
        raise BallastError(str(snapshot.halt))
    with_api = partial(live.with_api, kubeconfig, context, namespace)
    if not _unshare(inventory, dry_run, yes, with_api) and split:
        tell("No Application is shared.")
    if split:
        return
    try:
        releases = plan_release(snapshot, time.time(), shards)
    except Halt as halt:
        if halt.problem.reason != Cause.NO_SHARD_COUNT:
            raise BallastError(str(halt.problem)) from None
        raise BadInput(f"{halt.problem} Here, --shards can give the count.") from None
    algorithm = snapshot.argo.algorithm
    document = {"apiVersion": API_VERSION, "kind": "Release", "algorithm": algorithm}
    show(output, {**document, "releases": releases}, lambda: _table(releases, algorithm))
    sys.stdout.flush()
    if dry_run or not releases:
        return
    live.with_api(kubeconfig, context, namespace, _refuse_while_in_force)
    if orphans := [each.name for each in releases if each.to is None]:
        raise BallastError(
            f"Argo CD would put {some(orphans)} on a pod that does not exist. First make "
            "the controller's replicas and ARGOCD_CONTROLLER_REPLICAS agree."
        )
    if stranded := [each.name for each in releases if each.to_unready]:
        raise BallastError(
            f"Argo CD could put {some(stranded)} on a pod that is not ready. First bring the "
            "controller's pods back."
        )
    # Asked outside the event loop, where Ctrl-C still interrupts it.
    if sys.stdin.isatty() and not yes:
        typer.confirm("Remove these values?", abort=True, err=True)
    budget = max_moves or moves.max_per_interval or Moves().max_per_interval
    pause = moves.interval_seconds if interval is None else interval
    live.with_api(
        kubeconfig, context, namespace, lambda api: _carry_out(api, releases, budget, pause)
    )
