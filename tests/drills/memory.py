"""Controller pods that run out of memory. Each drill starts from a fleet that is in sync."""

import json
import time

from ballast.model.capacity import go_mem_limit_for
from ballast.model.memory import MIB
from tests.benchmarks.meters import show
from tests.drills.fleets import SHARDS, dead_weight
from tests.drills.stage import memory_values
from tests.support.waiting import eventually

# Until Go's next collection, which is at most two minutes away, a pod reads as high as its burst.
COLLECTION_SECONDS = 130
MOST_ABOVE_SMALLEST = 1.5
# The search for the smallest limit ends once it is known to within this part.
PRECISION = 0.1
# The pods are new, so a first plan for balance would only add five minutes of waiting.
AT_ONCE = ("--set", "policy.spec.moves.settleSeconds=0")


def _measured_plan(stage, *flags):
    def measured():
        plan = stage.ballast("plan", *flags)
        return plan["memory"]["measured"] and plan

    return eventually(measured, 300, 10)


def _start_without_a_limit(stage):
    assert stage.survives_a_restart(memory_values())


def _highest(stage, series):
    return max(stage.figure(shard, series) for shard in range(SHARDS))


def _survives(stage, values):
    """Whether the pods survive a restart and a release, and the CPU seconds of the release."""

    def cpu():
        return sum(stage.figure(shard, "process_cpu_seconds_total") for shard in range(SHARDS))

    if not stage.survives_a_restart(values):
        return None
    before = cpu()
    return cpu() - before if stage.survives_a_release() else None


def _recover(stage):
    """Let the syncs that a kill cut short finish, so that every trial starts alike."""
    if stage.kills():
        _start_without_a_limit(stage)
        eventually(stage.idle, 300, 2)


def _try_advice(stage, when, plan):
    """Try both limits of a plan, the one without GOMEMLIMIT last."""
    memory = plan["memory"]
    tight = memory["withGoMemLimit"]
    for name, values in (
        (f"{tight['limitMiB']} MiB, GOMEMLIMIT {tight['goMemLimitMiB']}", plan["helmValues"]),
        (f"{memory['neededLimitMiB']} MiB", memory_values(memory["neededLimitMiB"])),
    ):
        cpu = _survives(stage, values)
        result = f"survived, {cpu:.0f} s of CPU" if cpu else "killed"
        show(f"{when}: {name}", result, "no kill", cpu)
        _recover(stage)


def advice(stage):
    """Every limit that `ballast plan` names survives a restart and a release, and is not lavish."""
    stage.place(dict.fromkeys(stage.fleet.clusters))
    _start_without_a_limit(stage)
    time.sleep(COLLECTION_SECONDS)
    for when in ("Before any burst", "After a burst"):
        plan = _measured_plan(stage)
        stage.place({each["name"]: each["shard"] for each in plan["clusters"]})
        _try_advice(stage, when, plan)
        if when == "Before any burst":
            time.sleep(COLLECTION_SECONDS)
    memory = plan["memory"]
    for limit, tight in (
        (memory["neededLimitMiB"], False),
        (memory["withGoMemLimit"]["limitMiB"], True),
    ):
        less = int(limit / MOST_ABOVE_SMALLEST)
        survived = _survives(stage, memory_values(less, tight and go_mem_limit_for(less)))
        name = f"Two thirds of that: {less} MiB" + (", with GOMEMLIMIT" if tight else "")
        show(name, "survived" if survived else "killed", "killed", not survived)
        _recover(stage)


def stock(stage):
    """The smallest limit that Argo CD's default placement survives, with GOMEMLIMIT and without.

    It has no goal. Set it beside the limits of the drill `advice`.
    """
    stage.place(dict.fromkeys(stage.fleet.clusters))
    _survives(stage, memory_values())
    peak = _highest(stage, "go_memstats_sys_bytes") / MIB
    show("The highest peak with no limit", f"{peak:.0f} MiB")
    for name, tight, low, high in (
        ("alone", False, 0.8, 1.2),
        ("with GOMEMLIMIT", True, 0.45, 0.7),
    ):
        low, high, killed, survived = low * peak, high * peak, None, None
        while high - low > PRECISION * high:
            limit = round((low + high) / 2)
            if _survives(stage, memory_values(limit, tight and go_mem_limit_for(limit))):
                high = survived = limit
            else:
                low = killed = limit
            _recover(stage)
        show(f"A limit {name}", f"killed at {killed} MiB, survived at {survived}")


def stuck_rollout(stage):
    """Pod 1 has most clusters and is killed at each start, so pod 2 is never made."""
    names = list(stage.fleet.clusters)
    few = len(names) // 9
    placed = dict.fromkeys(names, 1) | dict.fromkeys(names[-few:], 0)
    placed |= dict.fromkeys(names[-2 * few : -few], 2)
    stage.place(placed)
    _start_without_a_limit(stage)
    peak = stage.figure(1, "go_memstats_sys_bytes") / MIB
    # No two starts peak alike, so a pod may get through at the first limit.
    for limit in (round(part * peak) for part in (0.75, 0.65, 0.55)):
        since = stage.restart(memory_values(limit))
        stage.refresh()
        eventually(lambda at=since: stage.kills().get(1, 0) >= 3 or time.time() > at + 150, 200, 2)
        if stage.kills().get(1, 0) >= 3:
            break
    else:
        raise AssertionError(f"pod 1 is not killed at each start even at {limit} MiB")
    show("Stuck", f"at {limit} MiB, with pods {sorted(stage.pods())}, of which {stage.ready()} run")

    since = time.time()
    stage.install_ballast()
    eventually(lambda: stage.shards() != placed, 600, 1)
    seconds = time.time() - since
    show("From the install to the first move", f"{seconds:.0f} s", "at most 60", seconds <= 60)
    eventually(lambda: stage.all_ready() and not stage.unreconciled(since), 1200, 3)
    seconds = time.time() - since
    show("Until every Application is reconciled", f"{seconds:.0f} s", "at most 600", seconds <= 600)
    moved = sum(placed[name] != shard for name, shard in stage.shards().items())
    others = {shard: count for shard, count in stage.kills().items() if shard != 1}
    show(
        "Clusters moved, and kills of other pods", f"{moved}, {others or 0}", "no kill", not others
    )


def kill_loop(stage):
    """A release kills every pod, again at each start, since the limit only holds them at rest."""
    stage.place_in_turn()
    _start_without_a_limit(stage)
    limit = round(1.25 * _highest(stage, "go_memstats_sys_bytes") / MIB)
    assert stage.survives_a_restart(memory_values(limit))
    stage.install_ballast_at_rest(*AT_ONCE)
    placed, revision = stage.shards(), stage.release()
    eventually(lambda: all(stage.kills()[shard] >= 2 for shard in range(SHARDS)), 600, 2)
    time.sleep(60)
    moved = sum(placed[name] != shard for name, shard in stage.shards().items())
    show(f"Kills at {limit} MiB, and moves", f"{stage.kills()}, {moved}", "no move", not moved)

    findings = stage.ballast("doctor")["findings"]
    errors = (each for each in findings if each["severity"] == "error")
    commands = [line for each in errors for line in each["fix"] if not line.startswith("#")]
    old = {pod["metadata"]["uid"] for pod in stage.pods().values()}
    since = time.time()
    # As someone in a hurry would: every line, even where two findings print the same.
    for command in commands:
        stage.shell(command)
    seen = set()

    def over():
        pods = {pod["metadata"]["uid"] for pod in stage.pods().values()}
        seen.update(pods - old)
        return old.isdisjoint(pods) and (stage.kills() or stage.synced(revision))

    eventually(over, 900, 2)
    limit = stage.pods()[0]["spec"]["containers"][0]["resources"]["limits"]["memory"]
    result = f"{limit}, {time.time() - since:.0f} s, kills: {stage.kills() or 0}"
    show("After doctor's commands", result, "no kill", not stage.kills())
    show("New pods that it took", len(seen), f"only {SHARDS}", len(seen) == SHARDS)


def _start_with_a_shard_to_spare(stage):
    """Give the pods the limit and GOMEMLIMIT that are named for one shard less, and return them."""
    stage.place_in_turn()
    _start_without_a_limit(stage)
    memory = _measured_plan(stage, "--shards", SHARDS - 1)["memory"]["withGoMemLimit"]
    limit, go_limit = memory["limitMiB"], memory["goMemLimitMiB"]
    assert stage.survives_a_restart(memory_values(limit, go_limit))
    return limit, go_limit


def failover(stage):
    """Pods under GOMEMLIMIT, at the limit that is named for one shard less, lose a shard."""
    limit, go_limit = _start_with_a_shard_to_spare(stage)
    # The default grace would only add five minutes of waiting.
    stage.install_ballast_at_rest(*AT_ONCE, "--set", "policy.spec.health.graceSeconds=30")
    assert stage.survives_a_release()
    time.sleep(40)
    problems = [each["reason"] for each in stage.ballast("status")["problems"]]
    show(f"Problems at {limit} MiB, GOMEMLIMIT {go_limit}", problems, "none", not problems)

    dead, since = SHARDS - 1, time.time()
    # A pod's image can be changed in place. With one that does not exist, it stays down.
    stage.kubectl(
        "set", "image", f"pod/{stage.pods()[dead]['metadata']['name']}", "*=absent.invalid/x"
    )
    eventually(lambda: dead not in stage.shards().values(), 600, 2)
    show("Until the dead shard has no cluster", f"{time.time() - since:.0f} s")
    revision = stage.release()
    eventually(lambda: stage.kills().keys() - {dead} or stage.synced(revision), 900, 2)
    kills = {shard: count for shard, count in stage.kills().items() if shard != dead}
    show("Kills in a release on the other two", kills or 0, "none", not kills)


def bad_cluster(stage):
    """One cluster has so much in it that any pod is killed while it fills that cache."""
    _start_with_a_shard_to_spare(stage)
    stage.install_ballast_at_rest(*AT_ONCE)
    placed = stage.shards()
    home = max(range(SHARDS), key=list(placed.values()).count)
    # The largest is the first suspect, so the smallest must be found by a trial.
    bad = min((name for name in placed if placed[name] == home), key=stage.fleet.clusters.get)
    since, objects = time.time(), "".join(map(json.dumps, dead_weight(bad)))
    stage.kubectl("create", "-n", bad, "--validate=false", "-f", "-", stdin=objects.encode())
    try:
        # A pod that has got through the changes one by one must list them all at its next start.
        stage.crash(home)
        _watch_the_search(stage, bad, home, since)
    finally:
        stage.kubectl(
            "delete",
            "-n",
            bad,
            "configmaps",
            *(each["metadata"]["name"] for each in dead_weight(bad)),
        )


def _watch_the_search(stage, bad, home, since):
    def named():
        problems = stage.ballast("status")["problems"]
        return [each["about"]["name"] for each in problems if each["reason"] == "Quarantined"]

    def left_at_home():
        return [name for name, shard in stage.shards().items() if shard == home]

    found = eventually(named, 1800, 5)
    show("Named", f"{found} after {time.time() - since:.0f} s", f"only {bad}", found == [bad])
    before = stage.shards()
    eventually(lambda: left_at_home() == [bad], 1200, 2)
    others = sum(count for shard, count in stage.kills().items() if shard != home)
    result = f"after {time.time() - since:.0f} s; kills of other pods: {others}"
    show("The others are free", result, "at most one kill", others <= 1)

    # The pod that took a cluster last would have had it on trial.
    placed = stage.shards()
    takers = [shard for name, shard in placed.items() if shard != before[name] and shard != home]
    taker, kills = takers[-1] if takers else (home + 1) % SHARDS, stage.kills()
    stage.crash(taker)
    eventually(lambda: stage.kills().get(taker, 0) > kills.get(taker, 0), 60, 2)
    time.sleep(45)
    calm = stage.shards() == placed and named() == [bad]
    show("Named after a crash of another pod", named(), "the same, and no move", calm)
