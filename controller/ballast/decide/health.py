"""Judges each shard's health, and turns it into the weight and the slot that the solver sees.

Each decision looks at a shard's pod and names its worst symptom. TRANSITIONS gives the next health
from that symptom and the last health. Moves are costly and most faults pass, so each reaction is
slower than the one before:

- A warning shard takes less new work at once.
- After health.dwellSeconds, it sheds load down to its warning weight.
- After health.graceSeconds without a ready pod it is critical, and is emptied.

If half of the shards are critical, moves are frozen, since the load of those shards would bring
down the rest. A pod that is killed for memory is another matter: emptying it would pass its trouble
on. Its shard only takes nothing new, and kills.py decides what leaves it. A pod that is ready and
has stopped working keeps its clusters too, since one of them may be what hangs it.

A drain empties a shard as well, whatever its health.
"""

import math

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.argocd import heard, written_shard
from ballast.decide.inputs import Inputs
from ballast.decide.topology import Topology
from ballast.model.decision import NOTHING, Findings, merged, notice, problem, wake_at
from ballast.model.messages import timestamp
from ballast.model.objects import Pod, Ref
from ballast.model.placement import Reason, Slot
from ballast.model.policy import PolicySpec, ShardSetting
from ballast.model.problems import Cause
from ballast.model.snapshot import ControllerPod, Scrape
from ballast.model.state import SKEW_SECONDS, Health, PodSymptom, ShardRecord, past

PASSING, WARNING, CRITICAL = Health.PASSING, Health.WARNING, Health.CRITICAL

# From a symptom and the last health to the next health. Only a pod that is down makes a shard
# critical, and only a ready pod ends that.
# fmt: off
TRANSITIONS: dict[PodSymptom, dict[Health, Health]] = {
    PodSymptom.WELL:          {PASSING: PASSING,  WARNING: PASSING,  CRITICAL: PASSING},
    PodSymptom.UNRESPONSIVE:  {PASSING: WARNING,  WARNING: WARNING,  CRITICAL: WARNING},
    PodSymptom.CRASHED:       {PASSING: WARNING,  WARNING: WARNING,  CRITICAL: WARNING},
    PodSymptom.UNREADY:       {PASSING: WARNING,  WARNING: WARNING,  CRITICAL: CRITICAL},
    PodSymptom.DOWN:          {PASSING: CRITICAL, WARNING: CRITICAL, CRITICAL: CRITICAL},
}
# fmt: on


class Shard(Struct, frozen=True):
    """One usable shard, as this decision finds it."""

    number: int
    record: ShardRecord
    # What is wrong with its pod, in words, or "".
    detail: str
    # The weight for its present health. The slot's may be higher, while a warning is new.
    weight: int
    slot: Slot
    pod: Pod | None
    draining: bool
    # It has no pod, and gets none while an earlier shard's keeps being killed.
    blocked: bool

    @property
    def killed(self) -> bool:
        """Whether its pod was lately killed for memory."""
        return self.record.killed_at > 0

    @property
    def ready(self) -> bool:
        return self.record.symptom not in (PodSymptom.UNREADY, PodSymptom.DOWN)

    @property
    def down(self) -> bool:
        """Whether it does no work, and is not about to: it is critical, or keeps being killed."""
        return self.record.health is CRITICAL or self.record.looping

    @property
    def usable(self) -> bool:
        """Whether a cluster that is put on it now is reconciled, and may stay."""
        return self.ready and not self.slot.emptying


class Drains(Struct, frozen=True):
    """The shards that are to be emptied on request. Each set includes the one before."""

    # Those from `ballast drain`, which are the ones that the state keeps.
    by_command: tuple[int, ...]
    # With those from the policy.
    by_people: frozenset[int]
    # With the shards that a scale-down is about to remove.
    every: frozenset[int]


class Shards(Struct, frozen=True):
    """Every usable shard, in the order of their numbers."""

    each: tuple[Shard, ...]
    # So many are critical that none is emptied. The fault is more likely in what Ballast sees.
    frozen: bool
    drains: Drains
    findings: Findings


def assess_shards(inputs: Inputs, topology: Topology) -> Shards:
    """Return the health, the weight and the slot of each shard that can be used."""
    members = {member.shard: member for member in inputs.snapshot.pods}
    settings = {each.shard: each for each in inputs.spec.shard_settings}
    drains = _read_drains(inputs, topology)
    rolling = topology.rollout.advancing
    worked = _last_work(inputs)
    judged = [
        _judge(inputs, n, members.get(n), rolling, worked.get(n)) for n in range(topology.count)
    ]
    findings = [each for _, _, each in judged]

    # A StatefulSet makes no pod while an earlier one is unready. So one pod that keeps being killed
    # can have all the later ones missing, which is no sign of a wider fault.
    looping = [number for number, (record, _, _) in enumerate(judged) if record.looping]
    controller = inputs.snapshot.controller
    first = (
        looping[0] if looping and controller and controller.workload.in_order else topology.count
    )
    blocked = {number for number in range(first, topology.count) if number not in members}
    critical = sum(
        record.health is CRITICAL and not record.looping and number not in blocked
        for number, (record, _, _) in enumerate(judged)
    )
    if frozen := _widespread(critical, topology.count):
        message = (
            f"moves are frozen: {critical} of {topology.count} shards look critical, and their "
            "load would bring down the rest. Find out why their pods are not ready."
        )
        findings.append(problem(Cause.FROZEN, inputs.policy, message))

    shards = []
    any_passing = any(record.health is PASSING for record, _, _ in judged)
    for number, (record, detail, _) in enumerate(judged):
        weights = _weights(inputs.spec, settings.get(number), record.multiplier)
        slot, waiting = _slot(inputs, number, record, weights, any_passing)
        draining = number in drains.every
        if slot.emptying and frozen:
            # In a freeze a critical shard keeps its clusters, unless a person has drained it.
            asked = number in drains.by_people
            slot = replace(slot, emptying=Reason.DRAIN) if asked else Slot(number, 0)
        elif draining and not slot.emptying:
            slot = replace(slot, emptying=Reason.DRAIN)
        if record.killed_at:
            detail = detail or "its pod was lately killed for memory"
        pod = members[number].pod if number in members else None
        weight = weights[record.health]
        shard = Shard(number, record, detail, weight, slot, pod, draining, number in blocked)
        shards.append(shard)
        findings += [waiting, _explain_warning(inputs, shard, topology.rollout.active)]
    if drains.every.issuperset(range(topology.count)):
        message = "every shard is draining, so nothing has a place to go. Undo one drain."
        findings.append(problem(Cause.ALL_DRAINING, inputs.policy, message))
    return Shards(tuple(shards), frozen, drains, merged(findings))


def _widespread(failing: int, count: int) -> bool:
    """Return whether half or more of the shards fail. One of two is no sign of a wider fault."""
    return failing * 2 >= count and (failing > 1 or count == 1)


def _read_drains(inputs: Inputs, topology: Topology) -> Drains:
    by_command, resize = inputs.previous.drains, inputs.previous.resize
    if not topology.rollout.active:
        # Once its shard is gone a drain is forgotten, so that a scale-up can use that number.
        by_command = tuple(shard for shard in by_command if shard < topology.desired)
    by_people = frozenset((*by_command, *(s.shard for s in inputs.spec.shard_settings if s.drain)))
    departing = range(resize.to, resize.source) if resize and resize.draining else ()
    return Drains(by_command, by_people, by_people.union(departing))


# From a pod to its shard's health

# Kills that are closer together than this are a loop. The kubelet waits up to five minutes before
# each start, so a loop is over only after both times have passed with no kill.
_LOOP_SECONDS = 600
_BACKOFF_SECONDS = 300
# A pod is marked unready within this time of a crash.
_UNREADY_AFTER_CRASH_SECONDS = 60
# A new pod is marked unready within this time of its creation, without ever having been ready.
_UNREADY_AFTER_CREATION_SECONDS = 10


class _Observation(Struct, frozen=True):
    symptom: PodSymptom
    detail: str = ""
    unready_since: float | None = None
    # When the symptom will change by itself.
    findings: Findings = NOTHING
    stopped: bool = False


def _judge(
    inputs: Inputs,
    number: int,
    member: ControllerPod | None,
    rolling: bool,
    worked_at: float | None,
) -> tuple[ShardRecord, str, Findings]:
    """Return the shard's next record, what is wrong with its pod in words, and the findings."""
    before, policy = inputs.previous.shards.get(number, ShardRecord()), inputs.spec.health
    pod = member.pod if member else None
    kills = _with_kills(inputs, number, pod, before)
    seen = _observe(inputs, pod, kills)
    busy_since = inputs.now if before.busy_since is None else past(before.busy_since, inputs.now)
    if pod and seen.symptom is PodSymptom.WELL:
        seen = _observe_work(inputs, pod, worked_at and max(worked_at, busy_since))
    # The last multiplier holds while the shard has no pod on a Node.
    multiplier = member.multiplier if member and member.multiplier else before.multiplier
    record = replace(
        kills,
        health=TRANSITIONS[seen.symptom][before.health],
        symptom=seen.symptom,
        unready_since=seen.unready_since,
        noted_kill_at=max(before.noted_kill_at, _last_kill(inputs, number, pod)),
        stopped=seen.stopped,
        busy_since=None if worked_at is None else busy_since,
        multiplier=multiplier if inputs.spec.weights.node_label else 1,
    )
    if pod and pod.ready and pod.container.sidecar:
        record = replace(record, sidecar_restarted_at=pod.sidecar_restarted_at)
    health, findings = record.health, seen.findings
    if inputs.now < (forgotten_at := record.killed_at + policy.crash_memory_seconds):
        findings += wake_at(forgotten_at)
    if record.looping:
        findings += wake_at(record.killed_at + _LOOP_SECONDS + _BACKOFF_SECONDS)
    if health is not before.health:
        record = replace(record, since=inputs.now)
        # A shard that may have lost clusters must settle before it is refilled.
        has_shed = inputs.now >= before.since + policy.dwell_seconds
        if before.health is CRITICAL or (health is PASSING and has_shed):
            record = replace(record, returned_at=inputs.now)
        message = f"Shard {number} is {health}" + (f": {seen.detail}" if seen.detail else "")
        planned = rolling and seen.symptom is PodSymptom.UNREADY and not (pod and pod.crashed_at)
        warning = health is not PASSING and not planned
        findings += notice(f"Shard{health.title()}", message, warning=warning)
    return record, seen.detail, findings


def _observe(inputs: Inputs, pod: Pod | None, before: ShardRecord) -> _Observation:
    """Return the pod's worst symptom. Where no pod can be tied to a shard, every shard is well."""
    controller, policy, now = inputs.snapshot.controller, inputs.spec.health, inputs.now
    if controller is None or not controller.mapped:
        return _Observation(PodSymptom.WELL)
    if pod is None or not pod.ready:
        since = _unready_since(pod, before.unready_since, now)
        detail = f"{pod.name} is not ready" if pod else "it has no pod"
        detail += f" after a crash ({pod.crash})" if pod and lately_crashed(inputs, pod) else ""
        if now < (down_at := since + policy.grace_seconds):
            return _Observation(PodSymptom.UNREADY, detail, since, wake_at(down_at))
        return _Observation(PodSymptom.DOWN, detail, since)
    if pod.crashed_at and lately_crashed(inputs, pod):
        forgotten_at = pod.crashed_at + policy.crash_memory_seconds
        detail = f"{pod.name} lately crashed ({pod.crash})"
        return _Observation(PodSymptom.CRASHED, detail, findings=wake_at(forgotten_at))
    if before.evicted:
        return _Observation(PodSymptom.CRASHED, "its last pod was evicted for memory")
    scrape, probe = inputs.snapshot.scrapes.get(pod.name), policy.probe
    if probe.enabled and _fails_probe(scrape, probe.failure_threshold, before):
        cause = f" ({scrape.error})" if scrape else ""
        return _Observation(PodSymptom.UNRESPONSIVE, f"{pod.name} fails its probe{cause}")
    return _Observation(PodSymptom.WELL)


def _last_work(inputs: Inputs) -> dict[int | None, float]:
    """Return, by shard, when one of its clusters was last reconciled, or came to it.

    A shard is left out if none of its Applications could show that.
    """
    scrapes, records = heard(inputs.snapshot), inputs.previous.clusters
    claimed = {server: n for n, each in scrapes.items() for server in each.sample.claimed}
    latest: dict[int | None, float] = {}
    for cluster in inputs.snapshot.clusters:
        if (tally := cluster.tally).witnesses:
            shard = claimed.get(cluster.server, written_shard(cluster))
            at = tally.reconciled_at or tally.created_at
            if record := records.get(cluster.server):
                at = max(at, record.handover.began_at if record.handover else 0)
                at = inputs.now if record.intent and not record.intent.stays else at
            latest[shard] = max(at, latest.get(shard, 0))
    return latest


def _observe_work(inputs: Inputs, pod: Pod, worked_at: float | None) -> _Observation:
    """Return whether a pod that looks well has stopped, by its queue or its Applications."""
    scrape, patience = inputs.snapshot.scrapes.get(pod.name), inputs.snapshot.argo.stall_seconds
    stops_at = max(worked_at, pod.started_at) + patience if worked_at and patience else math.inf
    if scrape and scrape.activity and scrape.activity.hung:
        detail = f"{pod.name} finishes none of the Applications in its queue"
    elif inputs.now >= stops_at:
        detail = f"{pod.name} has reconciled nothing since {timestamp(stops_at - patience)}"
    else:
        return _Observation(PodSymptom.WELL, findings=wake_at(stops_at))
    return _Observation(PodSymptom.UNRESPONSIVE, detail, stopped=True)


def _unready_since(pod: Pod | None, before: float | None, now: float) -> float:
    """Return since when the shard has had no ready pod. `before` is the last decision's answer.

    Replacing the pod does not restart that time, but a spell of being ready does, even one that
    no decision saw.
    """
    if pod is None or pod.unready_at is None:
        return now if before is None else before
    if before is None:
        return min(now, pod.unready_at)
    # A pod that waited long for a Node is marked unready late, without ever having run.
    had_run = 0 < pod.started_at < pod.unready_at or pod.crashed_at is not None
    was_ready = had_run and pod.unready_at > pod.created_at + _UNREADY_AFTER_CREATION_SECONDS
    return max(before, min(now, pod.unready_at)) if was_ready else before


def _fails_probe(scrape: Scrape | None, threshold: int, before: ShardRecord) -> bool:
    """Return whether `threshold` scrapes in a row have failed, with no good one since."""
    if before.symptom is PodSymptom.UNRESPONSIVE and not before.stopped:
        # A restart of Ballast forgets the count of failures, and must not heal the shard.
        return scrape is None or scrape.failures > 0
    return scrape is not None and scrape.failures >= threshold


def lately_crashed(inputs: Inputs, pod: Pod) -> bool:
    """Return whether the pod crashed within health.crashMemorySeconds."""
    seconds = inputs.spec.health.crash_memory_seconds
    return bool(pod.crashed_at and inputs.now < pod.crashed_at + seconds)


def _last_kill(inputs: Inputs, number: int, pod: Pod | None) -> float:
    """Return the time of the shard's latest OOM kill or eviction, however old, or 0 if none shows.

    One that is dated in the future is ignored until that time has come.
    """
    controller = inputs.snapshot.controller
    shown = controller and controller.evictions.get(number), pod and pod.killed and pod.crashed_at
    return max((at for at in shown if at and at <= inputs.now), default=0)


def _with_kills(inputs: Inputs, number: int, pod: Pod | None, record: ShardRecord) -> ShardRecord:
    """Return the record with the last kill of the shard's pod for memory, if one still counts.

    A kill counts as long as any crash does, and after that until the shard has a ready pod. So it
    outlasts the Pod that showed it.
    """
    now, before, controller = inputs.now, record.killed_at, inputs.snapshot.controller
    counts_from = now - inputs.spec.health.crash_memory_seconds
    if not (inputs.spec.memory.enabled and controller):
        return replace(record, killed_at=0, evicted=False, looping=False)
    if (evicted_at := controller.evictions.get(number, 0)) > max(before, counts_from):
        record = replace(record, killed_at=min(evicted_at, now), evicted=True)
    if pod and pod.killed and pod.crashed_at and pod.crashed_at > record.killed_at:
        # A Pod shows its last crash for ever, also when it turns unready for another cause.
        unready_by_crash = (pod.unready_at or 0) <= pod.crashed_at + _UNREADY_AFTER_CRASH_SECONDS
        if (not pod.ready and unready_by_crash) or pod.crashed_at > counts_from:
            # A Node's clock that is a little ahead makes one kill seem newer in each decision.
            again = before + SKEW_SECONDS < pod.crashed_at < before + _LOOP_SECONDS
            looping = (
                record.looping or again or (pod.crashes_often and pod.run_seconds < _LOOP_SECONDS)
            )
            record = replace(record, killed_at=min(pod.crashed_at, now), evicted=False)
            record = replace(record, looping=looping, run_seconds=pod.run_seconds)
    if record.killed_at <= counts_from and pod and pod.ready:
        return replace(record, killed_at=0, evicted=False, looping=False)
    lapsed = now >= record.killed_at + _LOOP_SECONDS + _BACKOFF_SECONDS
    return replace(record, looping=False) if lapsed else record


def _explain_warning(inputs: Inputs, shard: Shard, rolling: bool) -> Findings:
    """Return the problem of a pod that crashed, or that is unready outside a rollout.

    It is reported at once, although nothing moves until the dwell or the grace time is over.
    """
    about, pod = Ref("Shard", str(shard.number)), shard.pod
    if shard.record.health is not WARNING:
        return NOTHING
    if pod and lately_crashed(inputs, pod):
        # kills.py says what to do about a kill for memory.
        remedy = "" if shard.killed else f" See kubectl logs --previous {pod.name}."
        return problem(Cause.SHARD_CRASHED, about, f"{shard.detail}.{remedy}")
    if shard.record.stopped:
        remedy = "If its clusters, Redis and the repo-server can be reached, delete the pod."
        return problem(Cause.SHARD_STOPPED, about, f"{shard.detail}. {remedy}")
    if shard.ready or rolling:
        return NOTHING
    message = f"{shard.detail}. If that lasts, find out why with kubectl describe pod."
    return problem(Cause.SHARD_UNREADY, about, message)


# From a shard's health to its slot

_MAX_WEIGHT = 65535


def _weights(spec: PolicySpec, own: ShardSetting | None, multiplier: float) -> dict[Health, int]:
    """Return a shard's weight in each health: its own or the policy's, times its Node's label."""
    weights = own.weights if own else None
    passing = weights.passing if weights and weights.passing is not None else spec.weights.passing
    warning = weights.warning if weights and weights.warning is not None else spec.weights.warning
    # Otherwise `passing: 1` beside the default warning weight would draw load to a sick shard.
    warning = min(warning, passing)

    def scaled(weight: int) -> int:
        return weight and min(_MAX_WEIGHT, max(1, round(weight * multiplier)))

    return {PASSING: scaled(passing), WARNING: scaled(warning), CRITICAL: 0}


def _slot(
    inputs: Inputs, number: int, record: ShardRecord, weights: dict[Health, int], any_passing: bool
) -> tuple[Slot, Findings]:
    """Return the slot that follows from health alone, and when a warning shard starts to shed."""
    if record.health is CRITICAL and not record.looping:
        return Slot(number, weights[PASSING], emptying=Reason.SHARD_CRITICAL), NOTHING
    if record.killed_at:
        return Slot(number, weights[PASSING], intake=0), NOTHING
    if record.stopped:
        # If no pod works, the cause is one that they share, and no shard is worse than another.
        return Slot(number, weights[PASSING], intake=0 if any_passing else None), NOTHING
    sheds_at = record.since + inputs.spec.health.dwell_seconds
    if record.health is WARNING and inputs.now < sheds_at:
        return Slot(number, weights[PASSING], intake=weights[WARNING]), wake_at(sheds_at)
    return Slot(number, weights[record.health]), NOTHING
