"""Changes of owner on an ordinary day, with the chart's default values."""

import json
import statistics
import time

from tests.benchmarks.meters import show
from tests.drills import fleets
from tests.drills.fleets import SHARDS, Fleet
from tests.drills.stage import memory_values
from tests.support.waiting import eventually

TIMES, NEW_CLUSTERS, MOST_SECONDS = 5, 20, 15


def _listed(seconds):
    return ", ".join(f"{each:.0f}" for each in seconds) + " s"


def _register(stage, prefix):
    """Return how long new clusters take to sync, and how long the longest error lasted."""
    fleet = Fleet({f"{prefix}-{n}": 1 for n in range(NEW_CLUSTERS)})
    stage.apply(fleets.deployer(fleet))
    secrets, (_, *apps) = list(fleets.secrets(fleet, *stage.login())), fleets.applications(fleet)
    for app in apps:
        app["spec"]["source"]["path"] = next(iter(stage.fleet.applications))
    objects = [each for pair in zip(secrets, apps, strict=True) for each in pair]
    since, first_error, last_error = time.time(), {}, {}
    stage.apply(objects)

    def synced():
        statuses = {a["metadata"]["name"]: a.get("status", {}) for a in stage.applications()}
        waiting = False
        for name in fleet.applications:
            for each in statuses[name].get("conditions", ()):
                if name not in first_error:
                    print(f"    {name}: {each['message'][-150:]}", flush=True)
                first_error.setdefault(name, time.time())
                last_error[name] = time.time()
            waiting |= statuses[name].get("sync", {}).get("status") != "Synced"
        return not waiting

    eventually(synced, 600, 0.5)
    seconds = time.time() - since
    listed = {"apiVersion": "v1", "kind": "List", "items": [*apps, *secrets]}
    stage.kubectl("delete", "--wait=false", "-f", "-", stdin=json.dumps(listed).encode())
    return seconds, max((last_error[name] - at for name, at in first_error.items()), default=0)


def new_clusters(stage):
    """Clusters that come with their Applications sync about as soon as they do without Ballast."""
    stage.place_in_turn()
    assert stage.survives_a_restart(memory_values())
    without = [_register(stage, f"stock{turn}")[0] for turn in range(TIMES)]
    show("Until all are in sync, without Ballast", _listed(without))
    stage.install_ballast_at_rest()
    took, errors = zip(*(_register(stage, f"new{turn}") for turn in range(TIMES)), strict=True)
    most = statistics.median(without) + MOST_SECONDS
    show("The same with it", _listed(took), f"at most {most:.0f}", max(took) <= most)
    show("The longest error", _listed(errors), f"under {MOST_SECONDS}", max(errors) < MOST_SECONDS)


def _repair_after_a_move(stage, app, cluster):
    """Return how soon an object of the Application is back, if it is deleted as it moves."""
    to = (stage.shards()[cluster] + 1) % SHARDS
    stage.kubectl("annotate", "secret", cluster, "--overwrite", f"ballast.dev/pin={to}")
    eventually(lambda: stage.shards()[cluster] == to, 120, 0.1)
    since, target = time.time(), ("configmap", f"{app}-0", "-n", cluster)
    stage.kubectl("delete", *target)
    eventually(lambda: stage.kubectl("get", *target, "--ignore-not-found"), 600, 0.5)
    seconds = time.time() - since
    eventually(stage.idle, 120, 1)
    return seconds


def drift(stage):
    """An object that is deleted right after a move is soon back, whichever Application has it."""
    stage.place_in_turn()
    assert stage.survives_a_restart(memory_values())
    stage.install_ballast_at_rest()
    apps = list(stage.fleet.applications.items())[1:30:6]
    try:
        took = [_repair_after_a_move(stage, *each) for each in apps]
    finally:
        stage.kubectl("annotate", "secrets", "-l", fleets.LABEL, "ballast.dev/pin-")
    show("Until it is back", _listed(took), f"at most {MOST_SECONDS}", max(took) <= MOST_SECONDS)
