"""When the policy's windows are open."""

import math
import random
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from ballast.model.policy import Window, WindowKind
from ballast.model.windows import defect, open_until

BERLIN = "Europe/Berlin"


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def spans(start, count, *windows):
    """The next openings and closings after `start`, in UTC."""
    now, changes = at(start), []
    for _ in range(count):
        _, now = open_until(windows, now)
        changes.append(datetime.fromtimestamp(now, UTC).strftime("%d %H:%M"))
    return changes


def test_a_window_includes_its_start_and_not_its_end():
    windows = (Window("0 2 * * 1-5", "2h", BERLIN),)
    assert open_until(windows, at("2027-01-04T00:59:59.5")) == (False, at("2027-01-04T01:00"))
    assert open_until(windows, at("2027-01-04T01:00")) == (True, at("2027-01-04T03:00"))
    assert open_until(windows, at("2027-01-08T03:00")) == (False, at("2027-01-11T01:00"))


def test_a_start_that_daylight_time_skips_comes_with_the_first_minute_that_exists():
    changes = spans("2027-03-27T12:00", 4, Window("30 2 * * *", "1h", BERLIN))
    assert changes == ["28 01:00", "28 02:00", "29 00:30", "29 01:30"]


def test_a_start_that_daylight_time_repeats_comes_once():
    window = Window("30 2 * * *", "15m", BERLIN)
    assert spans("2027-10-30T12:00", 3, window) == ["31 00:30", "31 00:45", "01 01:30"]
    assert not open_until((window,), at("2027-10-31T01:35"))[0]


def test_a_duration_is_elapsed_time_across_a_change():
    assert spans("2027-03-27T12:00", 2, Window("0 1 * * *", "3h", BERLIN)) == [
        "28 00:00",
        "28 03:00",
    ]


def test_windows_that_touch_are_one_and_a_deny_window_overrules():
    allow = Window("0 1 * * *", "2h"), Window("0 3 * * *", "2h")
    assert spans("2027-01-01T00:00", 2, *allow) == ["01 01:00", "01 05:00"]
    deny = Window("* 2 * * ?", "1m", kind=WindowKind.DENY)
    assert spans("2027-01-01T00:00", 4, *allow, deny) == [
        "01 01:00",
        "01 02:00",
        "01 03:00",
        "01 05:00",
    ]
    assert open_until((deny,), at("2027-01-01T00:00")) == (True, at("2027-01-01T02:00"))


@pytest.mark.parametrize("windows", [(), (Window("* * * * *", "1h"),)])
def test_windows_that_never_close(windows):
    assert open_until(windows, at("2027-01-01T00:00")) == (True, math.inf)


@pytest.mark.parametrize(
    ("window", "cause"),
    [
        (Window("0 25 * * *", "1h"), "hour"),
        (Window("0 0 31 2 *", "1h"), "day-of-month"),
        (Window("0 2 * * *", "0s"), "zero"),
        *(
            (Window("0 2 * * *", "1h", zone), "time zone")
            for zone in ("CEST", "../x", "Europe", "")
        ),
    ],
)
def test_a_window_that_cannot_be_read_closes_them_all(window, cause):
    assert cause in defect(window)
    assert open_until((Window("* * * * *", "1h"), window), 1e9) == (False, math.inf)


@pytest.mark.parametrize("zone", [BERLIN, "America/New_York", "Australia/Lord_Howe"])
def test_a_daily_window_opens_once_on_each_day_of_a_year(zone):
    rng = random.Random(zone)
    for hour in (1, 2, 3):
        windows = (Window(f"{rng.randrange(60)} {hour} * * *", "45m", zone),)
        now, days = at("2027-01-01T20:00"), []
        for _ in range(365):
            _, opens = open_until(windows, now)
            assert open_until(windows, opens + rng.uniform(0, 2699)) == (True, opens + 2700)
            now = opens + 2700 + rng.uniform(0, 7200)
            days.append(datetime.fromtimestamp(opens, ZoneInfo(zone)).toordinal())
        assert days == list(range(days[0], days[0] + 365))


def test_the_end_of_a_weekend_of_short_windows_is_found():
    weekend = Window("* * * * 6,0", "1m", kind=WindowKind.DENY)
    assert open_until((weekend,), at("2027-01-02T00:10")) == (False, at("2027-01-04T00:00"))
