"""What may wait while the loop is busy, and for how long."""

from itertools import pairwise

import pytest

from ballast.model.decision import Choice, Write
from ballast.operator.publisher import Cadence, Publisher
from ballast.operator.revalidate import QUICK_SECONDS, Review


@pytest.mark.parametrize(("took", "gap"), [(0.01, 2), (0.5, 5), (60, 10)])
def test_a_run_of_writes_is_published_less_often_where_that_takes_long(took, gap):
    cadence = Cadence()
    cadence.publishing_took(took)
    times = [tick / 4 for tick in range(200) if cadence.admits(tick / 4, interim=True)]
    assert times[0] == 0 and {later - earlier for earlier, later in pairwise(times)} == {gap + 0.25}


def test_the_report_that_ends_a_run_of_writes_never_waits():
    cadence = Cadence()
    cadence.publishing_took(60)
    assert [cadence.admits(0, interim) for interim in (True, True, False, False, True)] == [
        *(True, False, True, True, False)
    ]


def test_a_report_that_was_withdrawn_does_not_keep_the_next_waiting():
    publisher = Publisher(*[None] * 5)
    assert publisher.cadence.admits(0, interim=True)
    publisher.withdraw()
    assert publisher.cadence.admits(0, interim=True)


IDLE = Choice(lambda: None)
WRITING = Choice(lambda: None, writes=(Write("https://a", ("a",), 1),))


def test_under_constant_news_every_second_decision_without_writes_is_carried_out():
    review = Review()
    assert [review.makes_way(IDLE, 0, next_is_due=True) for _ in range(4)] == [True, False] * 2


@pytest.mark.parametrize(
    ("choice", "took", "due"), [(WRITING, 0, True), (IDLE, QUICK_SECONDS, True), (IDLE, 0, False)]
)
def test_a_decision_that_writes_was_slow_or_has_no_successor_is_carried_out(choice, took, due):
    assert not Review().makes_way(choice, took, due)
