"""When the loop next decides, on an event loop whose clock jumps instead of waiting."""

import asyncio
import contextlib
import selectors
from types import SimpleNamespace

import pytest

from ballast.kube.reflector import EVENT_PAUSE_SECONDS
from ballast.operator import wakeup
from ballast.operator.wakeup import DEBOUNCE_SECONDS, LONGEST_DEBOUNCE_SECONDS, Wakeup


class JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout):
        assert timeout is not None, "it would wait for ever"
        self.now += timeout
        return super().select(0)


@pytest.fixture
def play(monkeypatch):
    """`play((seconds, call), ...)` gives the times at which decisions start, in 100 seconds."""
    selector = JumpingSelector()
    monkeypatch.setattr(wakeup, "time", SimpleNamespace(monotonic=lambda: selector.now))

    class Loop(asyncio.SelectorEventLoop):
        def time(self):
            return selector.now

    async def listen(calls, turn_seconds):
        bell, starts = Wakeup(), []
        for at, call in calls:
            asyncio.get_running_loop().call_at(at, call, bell)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(100):
                while len(starts) < 1000:
                    await bell.wait()
                    starts.append(selector.now)
                    await asyncio.sleep(turn_seconds)
        return pytest.approx(starts)

    def run(*calls, turn_seconds=0):
        with asyncio.Runner(loop_factory=lambda: Loop(selector)) as runner:
            return runner.run(listen(calls, turn_seconds))

    return run


def within(seconds):
    return lambda bell: bell.within(seconds)


def test_left_alone_it_never_decides(play):
    assert play() == []


@pytest.mark.parametrize(("first", "second", "start"), [(20, 3, 4), (3, 20, 3)])
def test_the_earlier_of_two_deadlines_holds_and_one_decision_ends_both(play, first, second, start):
    assert play((0, within(first)), (1, within(second))) == [start]


def test_changes_that_arrive_together_make_one_decision(play):
    together = [(1 + n * DEBOUNCE_SECONDS / 2, Wakeup.changed) for n in range(3)]
    assert play(*together) == [1 + 2 * DEBOUNCE_SECONDS]


def test_changes_that_never_pause_do_not_put_it_off_for_ever(play):
    endless = [(0.01 * n, Wakeup.changed) for n in range(1000)]
    assert play(*endless, turn_seconds=200) == [LONGEST_DEBOUNCE_SECONDS]


def test_a_deadline_also_waits_for_a_change_to_outlast_the_pause_of_the_applications_watch(play):
    assert play((0, within(1)), (0.99, Wakeup.changed)) == [0.99 + DEBOUNCE_SECONDS]
    assert DEBOUNCE_SECONDS > EVENT_PAUSE_SECONDS


@pytest.mark.parametrize("call", [within(1), Wakeup.changed])
def test_a_change_during_a_turn_starts_another_right_after_it(play, call):
    assert play((0, within(0)), (2, call), turn_seconds=10) == [0, 10]


def test_turns_that_follow_one_another_let_other_tasks_run():
    async def one_turn():
        bell, ran = Wakeup(), []
        asyncio.get_running_loop().call_soon(ran.append, "renewal")
        bell.within(0)
        await bell.wait()
        assert ran == ["renewal"]

    asyncio.run(one_turn())
