"""Which changes wake the loop, and how soon."""

import pytest
from msgspec.structs import replace

from ballast.discovery.configmaps import ConfigMap
from ballast.discovery.inventory import APPLICATION, CONFIGMAP, POLICY, SECRET
from ballast.model.objects import App, ClusterSecret, Route
from ballast.model.state import State
from ballast.model.status import PolicyStatus
from ballast.operator.wakeup import UNHURRIED_SECONDS, ChangeFilter
from tests.support.world import World, edited

SERVER = "https://a.example"
APP = App(Route("argocd", "default", SERVER, ""), "web", 1, 2, 5)
RECONCILED = replace(APP, reconciled_at=3)
IN_FORCE = World().snapshot().policy
NEVER, SOON, AT_ONCE = [], [UNHURRIED_SECONDS], ["after the debounce"]


class Asked(list):
    within = list.append

    def changed(self):
        self.extend(AT_ONCE)


@pytest.fixture
def asked():
    return Asked()


@pytest.fixture
def changes(asked):
    return ChangeFilter(asked, lambda: None, lambda route: route.server)


@pytest.mark.parametrize(
    ("kind", "before", "after", "wakes"),
    [
        (APPLICATION, APP, RECONCILED, NEVER),
        (APPLICATION, APP, edited(APP, busy=True, resources=6, comparison_failed=True), NEVER),
        (APPLICATION, None, APP, SOON),
        (APPLICATION, APP, None, SOON),
        (APPLICATION, APP, replace(APP, route=replace(APP.route, server="https://b")), SOON),
        (APPLICATION, APP, edited(APP, disowned=True), SOON),
        (APPLICATION, APP, edited(APP, owner="1"), SOON),
        (APPLICATION, APP, edited(APP, generated=True), SOON),
        (SECRET, None, ClusterSecret("a", "uid"), AT_ONCE),
        (CONFIGMAP, None, ConfigMap({"timeout.reconciliation": "1h"}), AT_ONCE),
        (CONFIGMAP, ConfigMap(digest=b"published"), None, SOON),
        (CONFIGMAP, None, ConfigMap(state=State()), SOON),
        (POLICY, IN_FORCE, replace(IN_FORCE, status=PolicyStatus(7)), SOON),
        (POLICY, IN_FORCE, World(suspend=True).snapshot().policy, AT_ONCE),
        (POLICY, IN_FORCE, None, AT_ONCE),
    ],
)
def test_how_soon_a_change_wakes_it(changes, asked, kind, before, after, wakes):
    changes.on_record(kind, before, after)
    assert asked == wakes


def test_resources_wake_it_where_they_are_load(changes, asked):
    changes.snapshot_taken(weighs_resources=True)
    changes.on_record(APPLICATION, APP, replace(APP, resources=6))
    assert asked == SOON


@pytest.mark.parametrize(("watched", "wakes"), [(SERVER, SOON), ("other", NEVER)])
def test_a_watched_status_wakes_it_during_the_decision_and_after(changes, asked, watched, wakes):
    changes.on_record(APPLICATION, APP, RECONCILED)
    changes.watch(frozenset([watched]))
    assert asked == wakes
    changes.on_record(APPLICATION, RECONCILED, APP)
    assert asked == 2 * wakes


def test_a_status_that_the_snapshot_had_does_not_wake_it(changes, asked):
    changes.on_record(APPLICATION, APP, RECONCILED)
    changes.snapshot_taken(weighs_resources=False)
    changes.watch(frozenset([SERVER]))
    assert asked == NEVER
