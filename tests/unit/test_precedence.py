"""Publishing waits for a decision, but not for ever."""

import asyncio
import time

import pytest

from ballast.operator.publisher import Precedence, in_turn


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


def test_what_comes_second_waits_for_the_first():
    order = []

    async def step(name, seconds):
        await asyncio.sleep(seconds)
        order.append(name)

    asyncio.run(in_turn(step("write", 0.02), lambda: step("report", 0), patience=600))
    assert order == ["write", "report"]


def test_it_goes_on_beside_a_first_that_hangs_and_fails_only_once_that_has_ended():
    failing, order = asyncio.Event(), []

    async def write():
        await asyncio.wait_for(failing.wait(), 60)
        await asyncio.sleep(0.01)
        order.append("written")

    async def report():
        failing.set()
        raise LookupError

    with pytest.raises(LookupError):
        asyncio.run(in_turn(write(), report, patience=0.01))
    assert order == ["written"]
