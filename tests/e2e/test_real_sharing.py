"""One cluster shared by three real controllers, with real sidecars and the real operator."""

import random
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from ballast.model.names import REFRESH
from ballast.model.sharing import MASKED, OWNER, PRESERVED
from tests.e2e import test_real_argocd
from tests.support.control_plane import ControlPlane, schemaless
from tests.support.isolation import isolated
from tests.support.real_sharing import TARGET, SharedArgoCD
from tests.support.sidecars import was_ever_stored
from tests.support.waiting import consistently, eventually

pytestmark = [*test_real_argocd.pytestmark[::2], pytest.mark.timeout(1200)]
on_both = pytest.mark.parametrize("where", ["local", "remote"])
NAMES = [f"app{number}" for number in range(18)]
HEALING = {"syncPolicy": {"automated": {"selfHeal": True, "prune": True}}}
STARTED, RESUMED = "Initialized new operation", "Resuming in-progress operation"


def configmap(name):
    metadata = {"name": name}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"is": "right"}}


@pytest.fixture
def real(where, plane, argocd, tmp_path, show_log):
    with ExitStack() as stack:
        remote = where == "remote" and stack.enter_context(ControlPlane(tmp_path / "remote"))
        yield stack.enter_context(SharedArgoCD(plane, argocd, tmp_path, show_log, remote))
        assert not was_ever_stored(plane, MASKED)


def never_two_owners(real):
    """Pods are read one after another, so an Application that moves meanwhile is left out."""
    before, owners, after = real.named_owners(), real.real_owners(), real.named_owners()
    if twice := [
        n for n, pods in owners.items() if len(pods) > 1 and before.get(n) == after.get(n)
    ]:
        time.sleep(1)
        again, named = real.real_owners(), real.named_owners()
        if lasting := [
            n for n in twice if len(again.get(n, ())) > 1 and named.get(n) == after.get(n)
        ]:
            pytest.fail(f"two pods run {lasting}")


def until_run_by(real, *members):
    def each_has_its_named_owner():
        never_two_owners(real)
        named = real.named_owners()
        parts = Counter(shard for (shard,) in named.values())
        assert real.real_owners() == named and parts.keys() == set(members)
        assert max(parts.values()) - min(parts.values()) <= 2
        assert not any(
            REFRESH in a["metadata"].get("annotations", {}) for a in real.apps().values()
        )

    eventually(each_has_its_named_owner, 180, 0.5)


def share(real, start_operator):
    argocd = real.argocd
    real.start(3)
    entry = {"server": real.sharing.server, "shards": list(real.sharing.shards)}
    health = {"graceSeconds": 10}
    argocd.set_policy(moves=test_real_argocd.UNPACED, split=[entry], health=health)
    operator = start_operator("--identity", "only")
    eventually(lambda: argocd.events("SplitWaiting"))
    real.roll(True, lambda: never_two_owners(real))
    until_run_by(real, 0, 1, 2)
    return operator


def until_all_synced(real):
    def all_synced():
        states = {
            n: a.get("status", {}).get("sync", {}).get("status") for n, a in real.apps().items()
        }
        assert set(states.values()) == {"Synced"}, states

    eventually(all_synced, 180, 0.5)


def drift(real, names):
    """Returns once the owners have put it right."""
    for name in names:
        real.target.patch("configmaps", name, {"data": {"is": "wrong"}})
    eventually(
        lambda: all(real.target.get("configmaps", name)["data"]["is"] == "right" for name in names),
        240,
    )


@isolated
@on_both
def test_a_rebalance_under_syncs_drift_and_deletions_runs_nothing_twice(
    where, real, argocd, start_operator
):
    manual, healing, doomed = NAMES[:9], NAMES[9:15], NAMES[15:]
    real.commit({name: [configmap(name)] for name in NAMES})
    real.add_applications(
        real.application(name, at % 2 == 0, **({} if name in manual else HEALING))
        for at, name in enumerate(NAMES)
    )
    share(real, start_operator)
    rng, asked = random.Random(0), Counter()
    for turn in range(9):
        argocd.set_policy(shardSettings=[{"shard": turn % 3, "drain": True}])
        for name in rng.sample(manual, len(manual)):
            if "operation" not in argocd.get("applications", name):
                argocd.patch("applications", name, {"operation": {"sync": {"revision": "main"}}})
                asked[name] += 1
            time.sleep(rng.random() / 10)
        if turn < len(doomed):
            argocd.delete("applications", doomed[turn])
        if turn < len(healing):
            drift(real, [healing[turn]])
        until_run_by(real, *({0, 1, 2} - {turn % 3}))
        eventually(lambda: not any("operation" in each for each in real.apps().values()), 120)
    argocd.set_policy(shardSettings=[])
    until_run_by(real, 0, 1, 2)
    until_all_synced(real)

    started = real.logged(STARTED)
    print(f"{asked.total()} syncs, beside {len(argocd.events('ApplicationsMoved'))} sets of moves")
    assert {name: len(started[name]) for name in manual} == asked
    for name, lines in real.logged(RESUMED).items():
        assert {shard for shard, _ in lines} <= {shard for shard, _ in started[name]}
    assert real.apps().keys() == {*manual, *healing}
    assert not any(real.target.find("configmaps", name) for name in doomed)
    assert not real.errors() and not argocd.events("TwoOwners")


@isolated
@on_both
def test_it_outlasts_a_dead_member_and_restarts_and_can_be_turned_off(
    where, real, plane, argocd, start_operator, ballast
):
    real.commit({name: [configmap(name)] for name in NAMES})
    real.add_applications(real.application(name, **HEALING) for name in NAMES)
    operator = share(real, start_operator)
    until_all_synced(real)

    for dead, unhealed in ((2, NAMES[:4]), (0, NAMES[4:8])):
        real.stop_pod(dead)
        argocd.controller.set_pod(dead, ready=False)
        until_run_by(real, *({0, 1, 2} - {dead}))
        drift(real, unhealed)
        real.start_pod(dead)
        until_run_by(real, 0, 1, 2)

    real.sidecars[1].kill()
    argocd.set_policy(shardSettings=[{"shard": 2, "drain": True}])
    real.start_sidecar(1)
    until_run_by(real, 0, 1)
    plane.stop_apiserver()
    plane.start_apiserver()
    argocd.set_policy(shardSettings=[])
    until_run_by(real, 0, 1, 2)
    drift(real, NAMES[8:])

    operator.stop()
    assert "the sidecar can be removed" in ballast("release", "--split", seconds=300).err
    until_run_by(real, 0)
    real.roll(False, lambda: never_two_owners(real))
    until_run_by(real, 0)
    drift(real, NAMES[:2])
    assert not any(
        OWNER in each["metadata"].get("annotations", {}) for each in real.apps().values()
    )


@isolated
@pytest.mark.parametrize("where", ["local"])
def test_generated_applications_stay_synced_and_a_project_in_use_stays(
    where, real, plane, argocd, start_operator
):
    children, generated = NAMES[:6], NAMES[6:12]
    plane.install_crds([schemaless("ApplicationSet", "v1alpha1", status=True)])
    argocd.configure("argocd-cmd-params-cm", {PRESERVED: OWNER})
    real.commit(
        {name: [configmap(name)] for name in NAMES}
        | {"parent": [real.application(name, **HEALING) for name in children]}
    )
    everywhere = [{"server": "*", "namespace": "*"}]
    argocd.set_project("team", sourceRepos=["*"], destinations=everywhere)
    finalizer = {"metadata": {"finalizers": ["resources-finalizer.argocd.argoproj.io"]}}
    argocd.patch("appprojects", "team", finalizer)
    parent = real.application("parent", namespace=argocd.namespace, **HEALING)
    real.add_applications([parent, real.application(NAMES[-1], project="team", **HEALING)])
    template = real.application("{{name}}", namespace=TARGET, **HEALING)
    spec = {
        "generators": [{"list": {"elements": [{"name": name} for name in generated]}}],
        "template": {key: template[key] for key in ("metadata", "spec")},
    }
    head = {"apiVersion": "argoproj.io/v1alpha1", "kind": "ApplicationSet"}
    sets = argocd.path("applications").replace("applications", "applicationsets")
    argocd.api.create(sets, head | {"metadata": {"name": "set"}, "spec": spec})
    real.start_applicationset_controller()
    share(real, start_operator)
    eventually(lambda: len(real.apps()) == 14, 120)
    until_run_by(real, 0, 1, 2)
    until_all_synced(real)

    owners = real.named_owners()
    assert all(any(owners[name] != {0} for name in group) for group in (children, generated))
    argocd.delete("appprojects", "team")
    argocd.patch("applications", "parent", {"operation": {"sync": {"revision": "main"}}})
    argocd.api.patch(f"{sets}/set", {"metadata": {"labels": {"touched": "yes"}}})
    consistently(
        lambda: real.named_owners() == owners and argocd.find("appprojects", "team"), 20, 1
    )
    until_all_synced(real)
    argocd.delete("applications", NAMES[-1])
    # Argo CD looks once from a cache that may still hold it, and then at its resync, in 3 minutes.
    eventually(lambda: not argocd.find("appprojects", "team"), 240)
