"""`ballast release`, which hands the clusters back to Argo CD's own algorithm.

It first brings the Applications of shared clusters home, and then removes each `data.shard` that
Ballast wrote. A removal that moves a cluster is paced, waits for running syncs, and is followed by
nudges. Last, it gives up its claim on the shard count. It makes these writes itself, since the
operator may be uninstalled by now. A run that was interrupted can simply be repeated.
"""

import asyncio
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Annotated, TypeVar

from msgspec.structs import replace
from typer import Option, confirm

from ballast.cli import live
from ballast.cli.live import ATTEMPTS, with_api
from ballast.cli.options import Output, OutputFormat, show, tell
from ballast.decide.argocd import written_shard
from ballast.decide.handover import MAX_RENUDGES, NUDGE_DELAY_SECONDS, to_nudge
from ballast.decide.inputs import Halt
from ballast.discovery.inventory import ARGO_RESOURCE, SECRET, STATEFULSET, Inventory
from ballast.kube.api import Api, ApiError
from ballast.kube.watches import read_once
from ballast.kube.writes import Writer
from ballast.model.history import Entry, Happened, History
from ballast.model.messages import BadInput, BallastError, counted, some
from ballast.model.names import API_VERSION, REPLICAS_VARIABLE, Access
from ballast.model.objects import Workload
from ballast.model.policy import Mode, Moves
from ballast.model.problems import Cause
from ballast.model.snapshot import Snapshot
from ballast.model.state import State
from ballast.model.stored import HISTORY, STATE, StoredFormat
from ballast.views.text import table
from ballast.whatif.release import Release, moves_home, plan_release, still_shared

T = TypeVar("T")

# Each Application that comes home makes the home pod compare it.
_SECONDS_BETWEEN_APPLICATIONS = 0.05
# Each write to a cluster's Secret wakes every ApplicationSet.
_SECONDS_BETWEEN_CLUSTERS = 0.1
_SYNC_POLL_SECONDS = 2
_SYNC_WAIT_STEP_SECONDS = 10

_tell_once = cache(tell)


def release(
    access: Access,
    output: Output = OutputFormat.TABLE,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what would move.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask, on a terminal.")] = False,
    max_moves: Annotated[
        int | None, Option(help="Moves in each interval. Default: the policy's.", min=1)
    ] = None,
    interval: Annotated[
        int | None, Option(help="The interval in seconds. Default: the policy's.", min=0)
    ] = None,
    shards: Annotated[
        int | None, Option(help="The shard count, if it cannot be found.", min=1, max=1000)
    ] = None,
    split: Annotated[
        bool, Option("--split", help="Only bring shared clusters' Applications home.")
    ] = False,
) -> None:
    """Remove the shards that Ballast wrote, and let Argo CD place those clusters again."""
    inventory = with_api(access, read_once)
    snapshot = inventory.snapshot()
    if snapshot.halt:
        raise BallastError(str(snapshot.halt))
    was_shared = _unshare(access, inventory, dry_run, yes)
    if split:
        if not was_shared:
            tell("No Application is shared.")
        return
    releases = _plan(snapshot, shards)
    algorithm = snapshot.argo.algorithm
    document = {"apiVersion": API_VERSION, "kind": "Release", "algorithm": algorithm}
    show(output, {**document, "releases": releases}, lambda: _table(releases, algorithm))
    sys.stdout.flush()
    elsewhere = {each.server for each in releases}.union(still_shared(snapshot))
    others = (each for each in snapshot.clusters if each.server not in elsewhere)
    if names := [each.name for each in others if written_shard(each) is not None]:
        tell(f"note: the shard of {some(names)} stays, since it was not written by Ballast.")
    if dry_run:
        return
    with_api(access, _refuse_while_in_force)
    _check_destinations(releases)
    if releases:
        _confirm("Remove these values?", yes)
    with_api(access, partial(_catch_up, snapshot))
    if releases:
        moves = inventory.spec().moves
        budget = max_moves or moves.max_per_interval or Moves().max_per_interval
        pause = moves.interval_seconds if interval is None else interval
        paced = replace(moves, max_per_interval=budget, interval_seconds=pause)
        with_api(access, lambda api: _carry_out(api, releases, paced, shards))
    if snapshot.controller and snapshot.controller.workload.ref.kind == "StatefulSet":
        with_api(access, partial(_give_back_count, snapshot.controller.workload))


def _plan(snapshot: Snapshot, shards: int | None) -> list[Release]:
    """Return what is to be released, or raise an error that says why that cannot be told."""
    try:
        return plan_release(snapshot, time.time(), shards)
    except Halt as halt:
        if halt.problem.reason != Cause.NO_SHARD_COUNT:
            raise BallastError(str(halt.problem)) from None
        raise BadInput(f"{halt.problem} Here, --shards can give the count.") from None


def _confirm(question: str, yes: bool) -> None:
    """On a terminal and without --yes, ask the question, and abort unless the user agrees.

    Call this outside the event loop, where Ctrl-C still interrupts the prompt.
    """
    if sys.stdin.isatty() and not yes:
        confirm(question, abort=True, err=True)


def _unshare(access: Access, inventory: Inventory, dry_run: bool, yes: bool) -> bool:
    """Bring shared Applications home, and return whether anything was shared.

    The Applications' owner annotations must be removed before the sidecar is.
    """
    snapshot = inventory.snapshot()
    away = inventory.apps.annotated()
    if away:
        tell(f"Shared clusters have {counted(len(away), 'Application')} to bring home.")
        if not dry_run:
            _confirm("Bring them home?", yes)
            with_api(access, _bring_home)
    shared = still_shared(snapshot)
    if names := [each.name for each in snapshot.clusters if each.server in shared]:
        when = "After that" if away and dry_run else "Now"
        tell(f"{when} the sidecar can be removed. Until then {some(names)} must keep its shard.")
    return bool(away or names)


async def _bring_home(api: Api) -> None:
    """Remove the owner annotation of every Application, reading them again until none is left.

    One that is syncing or being deleted is waited for. The wait fails once nothing has moved for
    the policy's `moves.syncWaitSeconds`.
    """
    policy = await live.read_policy(api)
    if policy and policy.spec.split and policy.spec.mode is Mode.APPLY and await live.leader(api):
        raise BallastError("the operator would share them again. First remove spec.split.")
    moved = 0
    waiting_since = time.monotonic()
    while True:
        inventory = await live.retrying(lambda: read_once(api))
        moves = moves_home(inventory.snapshot(), inventory.apps.annotated(), time.time())
        if not moves:
            break
        left = []
        for move in moves:
            try:
                await Writer(api).move_application(move)
                moved += 1
                waiting_since = time.monotonic()
            except ApiError as error:
                if error.code not in (404, 409) and not error.transient:
                    raise BallastError(
                        f"Application {move.application} cannot be patched ({error}). Keep the "
                        "sidecar, and run this again to go on."
                    ) from None
                left.append(move.application)
            await asyncio.sleep(_SECONDS_BETWEEN_APPLICATIONS)
        if left and time.monotonic() > waiting_since + inventory.spec().moves.sync_wait_seconds:
            raise BallastError(
                f"{some(left)} did not finish syncing. Keep the sidecar, and run this again."
            )
        await asyncio.sleep(_SYNC_POLL_SECONDS if left else 0)
    tell(f"Brought {counted(moved, 'Application')} home.")


def _table(releases: Sequence[Release], algorithm: str) -> str:
    """Return a table of the clusters that would move, and a summary of the whole release."""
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


def _check_destinations(releases: Sequence[Release]) -> None:
    """Raise if a released cluster could land on a pod that is missing or not ready."""
    if orphans := [each.name for each in releases if each.to is None]:
        raise BallastError(
            f"Argo CD would put {some(orphans)} on a pod that does not exist. First make "
            f"the controller's replicas and {REPLICAS_VARIABLE} agree."
        )
    if stranded := [each.name for each in releases if each.to_unready]:
        raise BallastError(
            f"Argo CD could put {some(stranded)} on a pod that is not ready. First bring the "
            "controller's pods back."
        )


async def _refuse_while_in_force(api: Api) -> None:
    """Raise if an operator is running with a policy in Apply mode."""
    policy = await live.read_policy(api)
    if policy and policy.spec.mode is Mode.APPLY and await live.leader(api):
        raise BallastError(
            "the operator would put these values back. First uninstall it, or set the "
            "ShardPolicy's spec.mode to Observe."
        )


async def _carry_out(
    api: Api, releases: Sequence[Release], moves: Moves, shards: int | None
) -> None:
    """Release the clusters in batches, each with as many moves as the budget allows."""
    done: set[str] = set()
    left, due_at = list(releases), time.monotonic()
    try:
        while left:
            await live.retrying(lambda: _refuse_while_in_force(api))
            snapshot = (await live.retrying(lambda: read_once(api))).snapshot()
            # A release can take hours, in which a pod may fail.
            _check_destinations(_plan(snapshot, shards))
            patient = time.monotonic() < due_at + moves.sync_wait_seconds
            syncing = {each.server for each in snapshot.clusters if each.tally.busy and patient}
            movable = [each for each in left if each.moves and each.server not in syncing]
            batch = [each for each in left if not each.moves] + movable[: moves.max_per_interval]
            for each in batch:
                left.remove(each)
                if await _release(api, each):
                    done.add(each.server)
                else:
                    tell(f"Left {each.name} alone: its shard has changed meanwhile.")
                await asyncio.sleep(_SECONDS_BETWEEN_CLUSTERS)
            if moved := [each.server for each in batch if each.moves and each.server in done]:
                await _nudge(api, moved if moves.nudge else [])
                due_at = time.monotonic() + moves.interval_seconds
            if left:
                pause = moves.interval_seconds if moved else _SYNC_WAIT_STEP_SECONDS
                names = some([each.name for each in left])
                waiting = f"{pause} s" if moved else f"for the syncs of {names}"
                tell(f"Released {len(done)} of {len(releases)}; waiting {waiting}.")
                await asyncio.sleep(pause)
    finally:
        # The state must forget the released values, or a later install would put them back.
        await _amend(api, STATE, lambda state: state.releasing(done))
        tell(f"Released {counted(len(done), 'cluster')}.")


async def _release(api: Api, each: Release) -> bool:
    """Remove the cluster's shard, and return whether it was still there.

    A move is written down before it is made, so that no interruption can hide it.
    """
    at, to = api.last_answered_at(), None if each.guessed else each.to
    facts = each.name, each.server, each.apps, each.source, to, "Release"
    if each.moves:
        await _amend_history(api, lambda old: old.with_entry(Entry(at, Happened.RELEASING, *facts)))
    removed = any([await _remove_shard(api, name, each.values) for name in each.secrets])
    if each.moves:
        await _amend_history(api, lambda old: old.settled({each.server: removed}))
    return removed


async def _catch_up(snapshot: Snapshot, api: Api) -> None:
    """Take note of the values that are gone already, as after a run that was interrupted."""
    clusters = (*snapshot.clusters, *snapshot.unlisted)
    gone = {each.server: written_shard(each) is None for each in clusters}
    await _amend_history(api, lambda history: history.settled(gone))

    def without_claims(state: State) -> State:
        claimed = (server for server, record in state.clusters.items() if record.shard is not None)
        return state.releasing(filter(gone.get, claimed))

    await _amend(api, STATE, without_claims)


async def _amend_history(api: Api, change: Callable[[History], History]) -> None:
    """Change the history. If that is refused, warn of it and let the release go on."""
    try:
        await live.retrying(lambda: _amend(api, HISTORY, change))
    except BallastError as error:
        _tell_once(f"warning: the history will lack the moves of this release: {error}")


async def _amend(api: Api, stored: StoredFormat[T], change: Callable[[T], T]) -> None:
    """Store `change` of a ConfigMap's content, if there is any and it differs.

    A missing one is not created. An empty state would make a later install take the whole fleet
    for new arrivals.
    """
    before, _ = await live.read_stored(api, stored)
    if before is not None and change(before) != before:
        await live.update_stored(api, stored, lambda latest: change(latest or before))


async def _nudge(api: Api, servers: Sequence[str]) -> None:
    """Refresh these clusters' Applications, and again any on which a former pod leaves an error."""
    since = api.last_answered_at() + 1
    for turn in range(1 + MAX_RENUDGES if servers else 0):
        await asyncio.sleep(NUDGE_DELAY_SECONDS)
        inventory = await live.retrying(lambda: read_once(api))
        inventory.snapshot()
        apps = {key: app for server in servers for key, app in inventory.apps_of(server).items()}
        # A nudge that met a conflict is made up for in the next turn.
        if not (due := to_nudge(apps, since, again=turn > 0)):
            return
        for key in due:
            try:
                await live.retrying(partial(Writer(api).nudge, key))
            except ApiError as error:
                if error.refusal:
                    tell(f"warning: {key} cannot be nudged ({error}), so Argo CD's timer must do.")
                    return


async def _give_back_count(workload: Workload, api: Api) -> None:
    """Remove Ballast from the controller's field managers, so that Helm may set the count again."""
    kind, name = (
        (ARGO_RESOURCE, workload.owner) if workload.owner else (STATEFULSET, workload.ref.name)
    )
    if await live.give_up_fields(api, kind, name):
        tell(f"Gave up the shard count of {kind.name} {name}, so an upgrade may set it again.")


async def _remove_shard(api: Api, name: str, values: Sequence[int | None]) -> bool:
    """Remove a Secret's `data.shard` if it is still one of `values`, and return whether it was.

    A paced release takes long, so the Secret may have changed since it was listed.
    """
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
