"""Which changes of an Application wake the loop, and how soon."""

import pytest
from msgspec.structs import replace

from ballast.discovery.inventory import APPLICATION
from ballast.model.objects import App, Route
from ballast.operator.wakeup import WATCHED_SECONDS, Echoes, Triage

SERVER, LULL = "https://a.example", "after a lull"
APP = App(Route("argocd", "default", SERVER, ""), "web", 1, 2, False, False, 5)
RECONCILED = replace(APP, reconciled_at=3)


class Asked(list):
    within = list.append

    def after_lull(self):
        self.append(LULL)


@pytest.fixture
def asked():
    return Asked()


@pytest.fixture
def triage(asked):
    return Triage(asked, Echoes(), lambda: None, lambda route: route.server)


@pytest.mark.parametrize(
    ("before", "after", "wakes"),
    [
        (APP, RECONCILED, []),
        (APP, replace(APP, busy=True, resources=6, comparison_failed=True), []),
        (None, APP, [LULL]),
        (APP, None, [LULL]),
        (APP, replace(APP, route=replace(APP.route, server="https://b.example")), [LULL]),
        (APP, replace(APP, disowned=True), [WATCHED_SECONDS]),
        (APP, replace(APP, owner="1"), [WATCHED_SECONDS]),
        (APP, replace(APP, generated=True), [WATCHED_SECONDS]),
    ],
)
def test_a_status_alone_wakes_nothing(triage, asked, before, after, wakes):
    triage.on_record(APPLICATION, before, after)
    assert asked == wakes


def test_resources_wake_it_where_they_are_load(triage, asked):
    triage.weighs_resources = True
    triage.on_record(APPLICATION, APP, replace(APP, resources=6))
    assert asked == [LULL]


@pytest.mark.parametrize(("watched", "wakes"), [(SERVER, [WATCHED_SECONDS]), ("other", [])])
def test_a_watched_status_wakes_it_during_the_decision_and_after(triage, asked, watched, wakes):
    triage.decision_began()
    triage.on_record(APPLICATION, APP, RECONCILED)
    triage.decision_made(frozenset([watched]))
    assert asked == wakes
    triage.on_record(APPLICATION, RECONCILED, APP)
    assert asked == 2 * wakes


@pytest.mark.parametrize("end", [Triage.decision_failed, lambda t: t.decision_made(frozenset())])
def test_syncs_are_counted_only_during_a_decision(triage, end):
    syncing = replace(APP, busy=True)
    triage.decision_began()
    triage.on_record(APPLICATION, APP, syncing)
    end(triage)
    triage.on_record(APPLICATION, syncing, APP)
    assert triage.syncs == {SERVER: 1}
    triage.decision_began()
    assert not triage.syncs
