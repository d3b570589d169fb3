"""Three burdens that `ballast top` must name, planted in a fleet that has none."""

import contextlib
import itertools
import json
import threading
import time

from tests.benchmarks.meters import show
from tests.drills import fleets
from tests.drills.fleets import NOISY_KIND, Fleet
from tests.drills.stage import memory_values
from tests.support.waiting import eventually

CPU_SECONDS = 60
LOST = Fleet({"lost": 2})


@contextlib.contextmanager
def _changing(stage, namespace, *objects):
    """Keeps annotating the objects, which changes nothing that Git has."""
    done = threading.Event()

    def change():
        for tick in itertools.takewhile(lambda _: not done.wait(0.1), itertools.count()):
            stage.kubectl("annotate", "-n", namespace, *objects, "--overwrite", f"tick={tick}")

    (thread := threading.Thread(target=change)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def _planted(stage, noisy, restless):
    """A noisy kind in one cluster, an Application that never rests, and a cluster out of reach."""
    crd, *objects = fleets.noise(noisy)
    stage.apply([crd])
    stage.kubectl("wait", "--for=condition=Established", f"crd/{crd['metadata']['name']}")
    stage.apply(objects, "-n", noisy)
    (secret,), (_, *apps) = fleets.secrets(LOST, *stage.login()), fleets.applications(LOST)
    # The drills' own Git service has nothing on this port.
    secret["stringData"] |= {"server": "https://git:6443", "shard": "2"}
    for app in apps:
        app["spec"]["destination"]["server"] = secret["stringData"]["server"]
        app["spec"]["source"]["path"] = restless
    stage.apply([secret, *apps])
    # A pod finds a new kind only as it builds a cache, since these clusters are namespaces.
    stage.restart(memory_values())
    eventually(stage.all_ready, 300, 2)
    try:
        with (
            _changing(stage, noisy, NOISY_KIND, "--all"),
            _changing(stage, stage.fleet.applications[restless], "configmap", f"{restless}-0"),
        ):
            yield
    finally:
        listed = {"apiVersion": "v1", "kind": "List", "items": [*apps, secret, crd]}
        stage.kubectl("delete", "-f", "-", stdin=json.dumps(listed).encode())


def _top_from(stage, source):
    return (top := stage.ballast("top"))["source"] == source and top


def _reasons(top):
    return sorted(each["reason"] for each in top["findings"])


def _until_all_are_named(stage, source, noisy, restless):
    wanted = {
        "NoisyKind": (NOISY_KIND, noisy),
        "ReconcileLoop": (restless,),
        "Unreachable": ("lost",),
    }

    def named():
        top = _top_from(stage, source)
        said = {each["reason"]: each["message"] for each in top["findings"]} if top else {}
        assert all(word in said.get(why, "") for why in wanted for word in wanted[why]), said
        return top

    since = time.time()
    top = eventually(named, 600, 10)
    found = f"{', '.join(_reasons(top))}, after {time.time() - since:.0f} s"
    show(
        f"With the three, from the {source}", found, "those three", _reasons(top) == sorted(wanted)
    )
    return top


def _millicores(stage):
    before = stage.figure(0, "process_cpu_seconds_total")
    time.sleep(CPU_SECONDS)
    return 1000 * (stage.figure(0, "process_cpu_seconds_total") - before) / CPU_SECONDS


def _all_well(stage):
    statuses = {each["metadata"]["name"]: each["status"] for each in stage.applications()}
    return all(
        (statuses[name]["sync"]["status"], statuses[name]["health"]["status"])
        == ("Synced", "Healthy")
        for name in stage.fleet.applications
    )


def top(stage):
    """`top` names what is planted and nothing else, and its values halve the noisy pod's CPU."""
    stage.place_in_turn()
    assert stage.survives_a_restart(memory_values())
    noisy, other, *_ = stage.fleet.clusters
    restless = f"{other}-1"
    found = _reasons(_top_from(stage, "Pods"))
    show("Without them, from the Pods", found or "nothing", "nothing", not found)
    stage.install_ballast("--set", "policy.spec.mode=Observe")
    found = _reasons(eventually(lambda: _top_from(stage, "Report"), 300, 15))
    show("Without them, from the Report", found or "nothing", "nothing", not found)

    with _planted(stage, noisy, restless):
        _until_all_are_named(stage, "Report", noisy, restless)
        print(stage.ballast_text("top", "--by", "events"), flush=True)
        stage.uninstall_ballast()
        named = _until_all_are_named(stage, "Pods", noisy, restless)
        before, since = _millicores(stage), time.time()
        stage.configure(memory_values() | named["helmValues"])
        stage.kubectl("rollout", "status", "statefulset", "--timeout=300s")
        eventually(lambda: not set(stage.unreconciled(since)) - set(LOST.applications), 600, 5)
        after = _millicores(stage)
        (gain,) = (each["gain"] for each in named["findings"] if each["reason"] == "NoisyKind")
        show("The gain that was foretold", gain)
        cpu = f"{before:.0f}m, then {after:.0f}m"
        show("The noisy pod's CPU, before and after", cpu, "halved", after <= before / 2)
        well = _all_well(stage)
        show("Every Application is Synced and Healthy", well, True, well)
