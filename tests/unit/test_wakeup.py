"""When the loop next decides, on an event loop whose clock jumps instead of waiting."""

import asyncio
import selectors
from types import SimpleNamespace

import pytest

from ballast.operator import wakeup
from ballast.operator.wakeup import BURST_SECONDS, LULL_SECONDS, PROMPT_SECONDS, Wakeup

HEARTBEAT = 30


class JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout):
        assert timeout is not None, "it would wait for ever"
        self.now += timeout
        return super().select(0)


@pytest.fixture
def play(monkeypatch):
    """`play((seconds, call), ...)` gives the times at which it rang, and at which it returned."""
    selector = JumpingSelector()
    monkeypatch.setattr(wakeup, "time", SimpleNamespace(monotonic=lambda: selector.now))

    class Loop(asyncio.SelectorEventLoop):
        def time(self):
            return selector.now

    async def listen(calls, turn_seconds):
        bell, seen = Wakeup(), SimpleNamespace(rang=[], returned=[])
        for at, call in calls:
            asyncio.get_running_loop().call_at(at, call, bell)
        while selector.now < 100:
            assert len(seen.returned) < 1000, "it never rests"
            rang = await bell.rings(HEARTBEAT)
            seen.returned.append(selector.now)
            if rang:
                seen.rang.append(round(selector.now, 6))
                await asyncio.sleep(turn_seconds)
        return seen

    def run(*calls, turn_seconds=0):
        with asyncio.Runner(loop_factory=lambda: Loop(selector)) as runner:
            return runner.run(listen(calls, turn_seconds))

    return run


def within(seconds):
    return lambda bell: bell.within(seconds)


def test_left_alone_it_never_rings_but_returns_for_each_heartbeat(play):
    seen = play()
    assert seen.rang == [] and seen.returned == [30, 60, 90, 120]


def test_a_distant_deadline_is_kept_across_heartbeats(play):
    seen = play((0, within(70)))
    assert seen.rang == [70] and {30, 60} <= set(seen.returned)


def test_changes_that_arrive_together_make_one_decision(play):
    together = [(1 + n * PROMPT_SECONDS / 4, Wakeup.within) for n in range(3)]
    assert play(*together).rang == [1 + PROMPT_SECONDS]


@pytest.mark.parametrize(("first", "second", "rang"), [(20, 3, 4), (3, 20, 3)])
def test_the_earlier_of_two_deadlines_holds_and_the_ring_ends_both(play, first, second, rang):
    assert play((0, within(first)), (1, within(second))).rang == [rang]


def test_a_burst_rings_once_when_it_falls_quiet(play):
    burst = [(n * LULL_SECONDS / 2, Wakeup.after_lull) for n in range(5)]
    assert play(*burst).rang == [3 * LULL_SECONDS]


def test_a_burst_that_goes_on_rings_all_the_same(play):
    burst = [(0.3 * n, Wakeup.after_lull) for n in range(100)]
    first, second, *_ = play(*burst).rang
    assert first == BURST_SECONDS
    assert 2 * BURST_SECONDS <= second <= 2 * BURST_SECONDS + 0.3


def test_a_prompt_change_does_not_wait_for_a_lull_and_stands_for_it(play):
    assert play((0, Wakeup.after_lull), (0.25, within(0))).rang == [0.25]


@pytest.mark.parametrize("call", [Wakeup.within, Wakeup.after_lull])
def test_a_change_during_a_turn_rings_after_it(play, call):
    assert play((0, within(0)), (2, call), turn_seconds=10).rang == [0, 10]


def test_turns_that_follow_one_another_let_other_tasks_run():
    async def one_turn():
        bell, ran = Wakeup(), []
        asyncio.get_running_loop().call_soon(ran.append, "renewal")
        bell.within(0)
        assert await bell.rings(HEARTBEAT) and ran == ["renewal"]

    asyncio.run(one_turn())


@pytest.mark.parametrize(("took", "part"), [(0, 1), (0.25, 0.75), (1, 0), (50, 0), (-9, 1)])
def test_the_time_that_a_decision_takes_counts_towards_the_wait_for_other_changes(took, part):
    bell = Wakeup()
    bell.decision_took(took * PROMPT_SECONDS)
    assert bell.gathering == pytest.approx(part * PROMPT_SECONDS)


@pytest.mark.parametrize(("call", "at"), [(within(3), 4), (Wakeup.after_lull, 1 + LULL_SECONDS)])
def test_it_is_due_during_a_turn_from_the_time_at_which_it_would_have_rung(play, call, at):
    due = []
    looks = [(when, lambda bell: due.append(bell.due)) for when in (0.5, at - 0.1, at + 0.1, 11)]
    play((0, within(0)), (1, call), *looks, turn_seconds=10)
    assert due == [False, False, True, False]
