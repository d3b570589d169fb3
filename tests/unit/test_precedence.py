"""Publishing waits for a decision, but not for ever."""

import asyncio
import time

from ballast.reconciler.precedence import Precedence


async def is_held(waiting):
    return not (await asyncio.wait([waiting], timeout=0.02))[0]


def test_it_waits_while_a_decision_runs_and_goes_on_when_that_fails():
    async def main():
        precedence = Precedence()
        try:
            with precedence.taken():
                waiting = asyncio.create_task(precedence.give_way(time.monotonic() + 600))
                assert await is_held(waiting)
                raise LookupError
        except LookupError:
            await asyncio.wait_for(waiting, 60)

    asyncio.run(main())


def test_it_goes_on_beside_a_decision_that_outlasts_its_patience():
    async def main():
        precedence, until = Precedence(), time.monotonic() + 0.05
        with precedence.taken():
            await asyncio.wait_for(precedence.give_way(until), 60)
            assert time.monotonic() >= until - 0.001

    asyncio.run(main())
