"""The part of `ballast release` that brings shared Applications home."""

import asyncio
import time

from ballast.cli import live
from ballast.cli.options import tell
from ballast.kube.api import Api, ApiError
from ballast.kube.watches import read_once
from ballast.kube.writes import Writer
from ballast.model.errors import BallastError
from ballast.model.policy import Mode
from ballast.model.words import counted, some
from ballast.planning.whatif.release import homecomings

# Each move makes the home pod compare one Application.
SECONDS_BETWEEN_MOVES = 0.05
POLL_SECONDS = 2


async def bring_home(api: Api) -> None:
    """An Application that is syncing or being deleted is waited for."""
    policy = await live.read_policy(api)
    if policy and policy.spec.split and policy.spec.mode is Mode.APPLY and await live.leader(api):
        raise BallastError("the operator would share them again. First remove spec.split.")
    moved, waiting_since = 0, time.monotonic()
    while True:
        inventory = await live.patiently(lambda: read_once(api))
        left = []
        handoffs = homecomings(inventory.snapshot(), inventory.apps.annotated(), time.time())
        if not handoffs:
            return tell(f"Brought {counted(moved, 'Application')} home.")
        for each in handoffs:
            try:
                await Writer(api).hand_off(each)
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
