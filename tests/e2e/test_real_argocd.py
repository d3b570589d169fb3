"""Ballast beside the real argocd-application-controller, one for each shard.

    ARGOCD_BIN=/path/to/argocd pytest -m argocd -rP

Each test runs in a network namespace that has only loopback. `-rP` shows the handover times.
"""

import os
import time
from collections import Counter

import pytest
import yaml

from ballast.decide.argocd import LISTED_SECONDS
from ballast.demo.api import path_of
from ballast.model.memory import MIB
from tests.support.doctor import findings, mend
from tests.support.isolation import isolated, loopback_alias
from tests.support.real_argocd import RealArgoCD
from tests.support.waiting import consistently, eventually

pytestmark = [
    pytest.mark.argocd,
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not os.environ.get("ARGOCD_BIN"), reason="ARGOCD_BIN does not name the argocd binary"
    ),
]

UNPACED = {"maxPerInterval": 100, "settleSeconds": 0, "cooldownSeconds": 0}
# With this, no timer can be what wakes a new owner.
HOURLY = {"ARGOCD_RECONCILIATION_TIMEOUT": "1h"}


@pytest.fixture
def real(plane, argocd, tmp_path, show_log):
    with RealArgoCD(plane, argocd, tmp_path, show_log) as running:
        yield running


def as_owners(shards):
    return {cluster: {shard} for cluster, shard in shards.items()}


@isolated
@pytest.mark.parametrize("algorithm", ["legacy", "round-robin", "consistent-hashing"])
def test_an_install_records_clusters_where_they_really_run(real, argocd, start_operator, algorithm):
    nine_clusters(real)
    real.start(3, ARGOCD_CONTROLLER_SHARDING_ALGORITHM=algorithm)
    before = real.owners()

    argocd.set_policy(moves={"maxPerInterval": 0})
    start_operator()
    eventually(lambda: None not in argocd.shards().values())

    assert as_owners(argocd.shards()) == before
    consistently(lambda: real.owners() == before)


def nine_clusters(real):
    for number in range(9):
        real.add_cluster(f"c{number}", apps=1 + number % 3)


def edit_the_algorithm(argocd):
    """Kubernetes keeps whole seconds, and the edit must come after the pods' start."""
    time.sleep(1.1)
    argocd.configure("argocd-cmd-params-cm", {"controller.sharding.algorithm": "round-robin"})


@isolated
@pytest.mark.parametrize("disguise", ["edited", "unseen"])
def test_the_pods_metrics_tell_where_to_record_under_a_hidden_algorithm(
    real, argocd, start_operator, disguise
):
    nine_clusters(real)
    if disguise == "edited":
        real.start(3)
        edit_the_algorithm(argocd)
    else:
        real.start(3, shown=False, ARGOCD_CONTROLLER_SHARDING_ALGORITHM="round-robin")
    before = real.owners()

    argocd.set_policy(moves={"maxPerInterval": 0})
    start_operator()
    eventually(lambda: None not in argocd.shards().values())
    assert as_owners(argocd.shards()) == before
    consistently(lambda: real.owners() == before)


@isolated
def test_without_metrics_a_first_write_under_a_hidden_algorithm_is_a_move(
    real, argocd, start_operator
):
    nine_clusters(real)
    real.start(3, reachable=False, **HOURLY)
    edit_the_algorithm(argocd)
    before = real.owners()

    argocd.set_policy(moves={"maxPerInterval": 0})
    start_operator()
    eventually(lambda: argocd.status()["pendingMoves"] == 9)
    consistently(lambda: set(argocd.shards().values()) == {None} and real.owners() == before, 3)

    argocd.set_policy(moves=UNPACED)
    eventually(lambda: real.owners() == as_owners(argocd.shards()))
    eventually(lambda: sum(e["reason"] == "Moved" for e in argocd.items("events")) == 9)
    eventually(lambda: argocd.status()["unconfirmedMoves"] == 0, 120)


@isolated
def test_a_fleet_that_grew_under_consistent_hashing_keeps_every_single_owner(
    real, argocd, start_operator
):
    nine_clusters(real)
    real.start(3, ARGOCD_CONTROLLER_SHARDING_ALGORITHM="consistent-hashing")
    for number in range(9, 15):
        real.add_cluster(f"c{number}", apps=2)
    time.sleep(LISTED_SECONDS + 2)
    before = real.owners()
    print(f"owners before Ballast: {before}")

    argocd.set_policy(moves={"maxPerInterval": 0})
    start_operator()
    told = [name for name, owners in before.items() if len(owners) <= 1]
    eventually(lambda: all(argocd.shards()[name] is not None for name in told))
    single = {name: owners for name, owners in before.items() if len(owners) == 1}
    eventually(lambda: single.items() <= real.owners().items())


@isolated
def test_errors_that_an_old_owner_leaves_are_nudged_away(real, argocd, start_operator):
    for number in range(20):
        real.add_cluster(f"c{number}", apps=2, shard=1)
    real.start(2, **HOURLY)
    drain = [{"shard": 1, "drain": True}]
    argocd.set_policy(adoptExisting=True, moves=UNPACED, shardSettings=drain)
    start_operator()
    seen = set()

    def clean_and_confirmed():
        seen.update(errors := real.errors())
        return not errors and argocd.status()["shardLoads"][1]["safeToRemove"]

    eventually(clean_and_confirmed, 180, interval=0.25)
    # The old owner's queue holds items for as long as Argo CD's jitter.
    deadline = time.monotonic() + 70
    while time.monotonic() < deadline:
        eventually(clean_and_confirmed, 120, interval=0.25)
        time.sleep(0.25)
    print(f"Applications that had an error on the way: {sorted(seen)}")


@isolated
def test_applications_with_errors_of_their_own_hold_up_no_handover(real, argocd, start_operator):
    real.add_cluster("mixed", apps=3, shard=1)
    real.add_cluster("broken", apps=2, shard=1)
    real.start(2, **HOURLY)
    no_project, no_path = {"project": "missing"}, {"source": {"path": "missing"}}
    for cluster in ("mixed", "broken"):
        argocd.patch("applications", f"{cluster}-0", {"spec": no_project})
        argocd.patch("applications", f"{cluster}-1", {"spec": no_path})
    eventually(lambda: len(real.errors()) == 4, 60)

    drain = [{"shard": 1, "drain": True}]
    argocd.set_policy(adoptExisting=True, moves=UNPACED, shardSettings=drain)
    start_operator()
    eventually(lambda: argocd.status()["shardLoads"][1]["safeToRemove"], 90)
    eventually(lambda: real.reconciliations(0, "mixed"))
    assert argocd.status()["stalledClusters"] == 0


@isolated
def test_each_pod_takes_exactly_what_ballast_gave_it(real, argocd, start_operator):
    clusters = [f"c{number}" for number in range(6)]
    for name in clusters:
        real.add_cluster(name, apps=2, shard=0)
    real.start(3, **HOURLY)
    assert real.owners() == {name: {0} for name in clusters}

    argocd.set_policy(adoptExisting=True, moves=UNPACED)
    start_operator()
    eventually(lambda: "memory is being measured" in argocd.status()["waiting"][0])
    argocd.set_policy(memory={"enabled": False})
    eventually(lambda: sorted(argocd.shards().values()) == [0, 0, 1, 1, 2, 2])
    eventually(lambda: argocd.published() == argocd.shards())

    def each_pod_has_its_own():
        assert real.owners() == as_owners(argocd.shards())
        for name, owner in argocd.shards().items():
            # Shard 0 had them all at first.
            assert {n for n in range(3) if real.reconciliations(n, name)} == {0, owner}

    eventually(each_pod_has_its_own, 60)
    eventually(lambda: argocd.status()["unconfirmedMoves"] == 0)


def drain_shard_one(real, argocd, start_operator, nudge, **settings):
    """Move four clusters from shard 1 to shard 0. Returns their names, and when they moved."""
    clusters = [f"c{apps}" for apps in (1, 2, 3, 4)]
    for apps, name in enumerate(clusters, 1):
        real.add_cluster(name, apps, shard=1)
    real.start(2, **settings)
    argocd.set_policy(adoptExisting=True, moves={"maxPerInterval": 0, "nudge": nudge})
    start_operator()
    eventually(lambda: argocd.holds("Ready"))
    argocd.set_policy(moves=UNPACED, shardSettings=[{"shard": 1, "drain": True}])
    eventually(lambda: set(argocd.shards().values()) == {0})
    return clusters, time.time()


@isolated
@pytest.mark.parametrize("nudge", [True, False])
def test_a_move_is_picked_up_and_confirmed(real, argocd, start_operator, nudge):
    """With Argo CD's default timers, so this takes minutes without the nudge."""
    clusters, moved_at = drain_shard_one(real, argocd, start_operator, nudge)
    picked_up = {}

    def confirmed():
        safe = argocd.status()["shardLoads"][1]["safeToRemove"]
        for name in clusters:
            if name not in picked_up and real.reconciliations(0, name):
                picked_up[name] = round(time.time() - moved_at, 1)
        return safe

    eventually(confirmed, 420, interval=0.25)
    took = time.time() - moved_at
    # Argo CD logs a reconciliation just after it stores the result.
    eventually(lambda: confirmed() and len(picked_up) == len(clusters), 5)
    print(f"nudge={nudge}: seconds to pick up {picked_up}, and to confirm them all {took:.1f}")


@isolated
def test_only_the_nudge_wakes_a_new_owner_before_its_timer(real, argocd, start_operator):
    clusters, _ = drain_shard_one(real, argocd, start_operator, nudge=False, **HOURLY)
    eventually(lambda: argocd.status()["unconfirmedMoves"] == len(clusters))
    consistently(lambda: not any(real.reconciliations(0, name) for name in clusters), 15)
    assert argocd.status()["unconfirmedMoves"] == len(clusters)

    argocd.set_policy(moves={"nudge": True})
    eventually(lambda: argocd.status()["unconfirmedMoves"] == 0, 60)
    eventually(lambda: all(real.reconciliations(0, name) for name in clusters))


@isolated
def test_clusters_that_come_with_their_applications_sync_whenever_those_arrive(
    real, plane, argocd, start_operator
):
    names = [f"n{number}" for number in range(20)]
    real.commit(
        {n: [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": n}}] for n in names}
    )
    plane.api.create(path_of("namespaces"), {"metadata": {"name": "target"}})
    real.add_cluster("first", 1, namespace="target")
    real.start(3, **HOURLY)
    argocd.set_policy()
    start_operator()
    eventually(lambda: argocd.shards()["first"] is not None, 60)
    for number, name in enumerate(names):
        real.add_cluster(name, 0, namespace="target")
        # These pauses put some Applications before Ballast's write, some at it and some after.
        time.sleep(0.012 * number)
        real.add_app(name, real.server(name), name, "target", syncPolicy={"automated": {}})
        time.sleep(1)

    def all_synced():
        statuses = {app["metadata"]["name"]: app["status"] for app in argocd.items("applications")}
        assert not real.errors()
        assert [name for name in names if statuses[name]["sync"]["status"] != "Synced"] == []

    # No timer runs within the hour, so nothing but Ballast can have cleared an error.
    eventually(all_synced, 90, 0.5)
    print(
        Counter(
            each["message"].split()[0] for each in argocd.events("Placed") + argocd.events("Moved")
        )
    )


@isolated
def test_a_deleted_second_secret_is_reported_and_doctors_command_mends_it(
    real, argocd, kubeconfig, start_operator
):
    real.add_cluster("a", apps=2, shard=0)
    real.add_cluster("b", apps=2)
    real.start(2)
    argocd.edit_cluster("b", manager="ballast", shard=1)
    argocd.set_policy(health={"probe": {"intervalSeconds": 2}})
    start_operator()
    first = argocd.get("secrets", "b")
    data = {key: value for key, value in first["data"].items() if key != "shard"}
    metadata = {"name": "rotated", "labels": first["metadata"]["labels"]}
    argocd.create("secrets", {"metadata": metadata, "data": data})
    eventually(lambda: argocd.shards()["rotated"] == 1 and argocd.holds("Balanced"), 60)

    argocd.delete("secrets", "b")
    eventually(lambda: argocd.condition("Degraded")["reason"] == "WrongOwner", 60)
    mend(eventually(lambda: findings(kubeconfig)["WrongOwner"]), kubeconfig)
    eventually(lambda: not argocd.holds("Degraded") and argocd.holds("Balanced"), 60)
    names = {each.labels["name"] for each in real.samples(1, "argocd_app_info")}
    assert names == {"b-0", "b-1"} and not real.errors()


@isolated
def test_the_probe_reads_the_real_metrics(real, argocd, start_operator):
    clusters = {"a": 0, "b": 1}
    for name, shard in clusters.items():
        real.add_cluster(name, apps=2, shard=shard)
    real.start(2)
    probe = {"enabled": True, "intervalSeconds": 1, "timeoutSeconds": 2, "failureThreshold": 2}
    argocd.set_policy(health={"probe": probe}, load={"cachedObjects": 1, "smoothingSeconds": 0})
    operator = start_operator(wait="/readyz")

    def shards(field):
        return [shard[field] for shard in operator.get("/v1/shards").json()["shards"]]

    def loads_include_the_cached_objects():
        cached = [real.samples(n, "argocd_cluster_api_resource_objects")[0].value for n in (0, 1)]
        assert min(cached) > 0
        assert shards("load") == [2 + objects for objects in cached]

    # Argo CD refreshes these gauges every 30 s.
    eventually(loads_include_the_cached_objects, 120, interval=1)
    assert shards("health") == ["passing", "passing"]

    real.controllers[1].freeze()
    eventually(lambda: shards("health") == ["passing", "warning"])
    real.controllers[1].thaw()
    eventually(lambda: shards("health") == ["passing", "passing"])


@isolated
def test_plan_measures_the_real_pods_through_the_api_server(real, ballast):
    nine_clusters(real)
    real.ip = loopback_alias()
    real.start(3)

    def agrees():
        plan = ballast("plan", "-o", "json").json()
        resident = [
            real.samples(n, "process_resident_memory_bytes")[0].value / MIB for n in range(3)
        ]
        assert plan["memory"]["measured"]
        assert [row["memory"]["nowMiB"] for row in plan["shards"]] == pytest.approx(
            resident, rel=0.1
        )

    eventually(agrees, 120, 5)


@isolated
def test_plan_knows_the_peak_and_sizes_by_the_live_heap_under_gomemlimit(real, ballast):
    def fleet():
        read = yaml.safe_load(ballast("snapshot").out)
        assert all("memoryMiB" in each for each in read["clusters"])
        return read, sum(each["memoryMiB"] for each in read["clusters"])

    nine_clusters(real)
    real.ip = loopback_alias()
    real.start(1)
    read, by_default = eventually(fleet, 120, 5)
    mapped = real.samples(0, "go_memstats_sys_bytes")[0].value / MIB
    assert read["shardSettings"][0]["peakMiB"] == pytest.approx(mapped, rel=0.1)

    tight = round(0.75 * by_default)
    real.argocd.controller.edit(env={"GOMEMLIMIT": f"{tight}MiB"})
    real.restart_controllers(1, GOMEMLIMIT=f"{tight}MiB")
    read, held_down = eventually(fleet, 120, 5)
    print(f"The clusters take {by_default} MiB by default, and {held_down} under {tight} MiB")
    assert read["memory"]["goMemLimitMiB"] == tight
    assert held_down == pytest.approx(by_default, rel=0.4)
