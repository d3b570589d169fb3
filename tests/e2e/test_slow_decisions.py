"""A decision is held while the fleet changes, or while the operator is told to stop."""

import base64
import gzip
import json
import time

import pytest

from ballast.demo.argocd import server_of
from ballast.model.sharing import OWNER, Sharing
from tests.support.faults import STATE
from tests.support.invariants import lopsided
from tests.support.proxy import WRITES
from tests.support.sabotage import Sabotage
from tests.support.sidecars import put_in_template
from tests.support.waiting import consistently, eventually
from tests.support.world import UNPACED

# Time for a change to come through the operator's watch, which nothing outside can observe.
ARRIVAL_SECONDS = 0.7


@pytest.fixture
def sabotage(tmp_path):
    return Sabotage(tmp_path)


@pytest.fixture
def operator(argocd, proxy, start_operator, sabotage):
    """Its first decision to move two of three clusters is made, and held."""
    lopsided(argocd, clusters=3, budget=2, interval=1, copies=False)
    argocd.set_policy(suspend=True, discovery={"allowOverrides": True})
    running = start_operator(kubeconfig=proxy.kubeconfig, program=sabotage.program)
    eventually(lambda: argocd.status()["pendingMoves"] == 2)
    sabotage.stall.touch()
    argocd.set_policy(suspend=False)
    sabotage.stalled()
    return running


def go_on(sabotage):
    time.sleep(ARRIVAL_SECONDS)
    sabotage.stall.unlink()


def test_a_stop_does_not_wait_for_a_decision(argocd, proxy, operator):
    assert operator.stop() == 0
    assert not argocd.get("leases", "ballast")["spec"].get("holderIdentity")
    assert not proxy.seen(WRITES, "/secrets/") and "Traceback" not in operator.log()


def test_a_sync_that_began_meanwhile_holds_the_move(argocd, proxy, operator, sabotage):
    for cluster in argocd.shards():
        argocd.mark_syncing(cluster)
    go_on(sabotage)
    eventually(lambda: argocd.status()["waiting"][0].startswith("Syncing"))
    assert not proxy.seen(WRITES, "/secrets/")


def test_an_override_that_was_set_meanwhile_is_obeyed(argocd, proxy, operator, sabotage, ballast):
    for cluster in argocd.shards():
        ballast("override", cluster, "hold")
    go_on(sabotage)
    eventually(lambda: argocd.condition("Balanced")["reason"] == "ImmovableLoad")
    assert not proxy.seen(WRITES, "/secrets/")


def test_a_pod_that_turned_unready_meanwhile_gets_no_cluster(argocd, operator, sabotage):
    argocd.controller.set_pod(2, ready=False)
    go_on(sabotage)
    eventually(lambda: 1 in argocd.shards().values())
    consistently(lambda: 2 not in argocd.shards().values(), 1)


def test_a_change_does_not_stop_the_moves_that_it_has_no_bearing_on(argocd, operator, sabotage):
    argocd.controller.set_pod(2, ready=False)
    time.sleep(ARRIVAL_SECONDS)
    # Only this decision is let go, so the move is its own.
    sabotage.stalled().write_text("go")
    eventually(lambda: 1 in argocd.shards().values())
    assert 2 not in argocd.shards().values()


def test_a_slow_decisions_intents_bear_the_time_of_their_saving(argocd, proxy, operator, sabotage):
    released = time.time()
    proxy.requests.clear()
    sabotage.stall.unlink()
    eventually(lambda: len(argocd.events("Moved")) == 2)
    packed = proxy.seen("PUT", STATE)[0].json()["binaryData"]["state.json.gz"]
    records = json.loads(gzip.decompress(base64.b64decode(packed)))["clusters"].values()
    times = [each["intent"]["at"] for each in records if "intent" in each]
    assert len(times) == 2 and min(times) >= released


def test_a_member_that_turned_unready_meanwhile_gets_no_application(
    argocd, start_operator, sabotage
):
    sharing = Sharing(server_of("big"), "big", (0, 1, 2))
    argocd.install(3)
    argocd.add_cluster("big", shard=0)
    argocd.add_apps("big", 6)
    put_in_template(argocd, sharing)
    argocd.controller.roll()
    split = [{"server": sharing.server, "shards": sharing.shards}]
    argocd.set_policy(suspend=True, moves=UNPACED, split=split)
    start_operator(program=sabotage.program)
    eventually(lambda: len(argocd.status()["parts"]) == 3)
    sabotage.stall.touch()
    argocd.set_policy(suspend=False)
    sabotage.stalled()
    argocd.controller.set_pod(2, ready=False)
    go_on(sabotage)

    def owners():
        return {app["metadata"].get("annotations", {}).get(OWNER) for app in argocd.apps("big")}

    eventually(lambda: "1" in owners())
    consistently(lambda: "2" not in owners(), 1)
