"""Every transition of a shard's health, and the weight and the slot that follow from it."""

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.inputs import Inputs
from ballast.decide.topology import Topology
from ballast.model.decision import NOTHING, Findings, merged, notice, problem, wake_at
from ballast.model.objects import Pod, Ref
from ballast.model.placement import Reason, Slot
from ballast.model.policy import PolicySpec, ShardSetting
from ballast.model.problems import Cause
from ballast.model.snapshot import ControllerPod, Scrape
from ballast.model.state import Health, PodSymptom, ShardRecord

PASSING, WARNING, CRITICAL = Health.PASSING, Health.WARNING, Health.CRITICAL
MAX_WEIGHT = 65535
OOM_KILLED = "OOMKilled"
# A pod is marked unready within this time of a crash.
NOTICED_SECONDS = 60
# A new pod is marked unready within moments of its creation, which is no transition.
BIRTH_SECONDS = 10


class Drains(Struct, frozen=True):
    # From `ballast drain`. These are the ones that the state keeps.
    by_command: tuple[int, ...]
    # Those and the policy's.
    by_people: frozenset[int]
    # Those and the shards that a scale-down is about to remove.
    every: frozenset[int]
    findings: Findings


def read_drains(inputs: Inputs, topology: Topology) -> Drains:
    by_command, resize = inputs.previous.drains, inputs.previous.resize
    if not topology.rollout.active:
        # Once its shard is gone a drain is forgotten, so that a scale-up can use that number.
        by_command = tuple(shard for shard in by_command if shard < topology.desired)
    by_people = frozenset((*by_command, *(s.shard for s in inputs.spec.shard_settings if s.drain)))
    every = by_people.union(range(resize.to, resize.source) if resize and resize.draining else ())
    findings = NOTHING
    if every.issuperset(range(topology.count)):
        message = "every shard is draining, so nothing has a place to go. Undo one drain."
        findings = problem(Cause.ALL_DRAINING, inputs.policy, message)
    return Drains(by_command, by_people, every, findings)


# fmt: off
TRANSITIONS: dict[PodSymptom, dict[Health, Health]] = {
    PodSymptom.WELL:          {PASSING: PASSING,  WARNING: PASSING,  CRITICAL: PASSING},
    PodSymptom.PROBE_FAILING: {PASSING: WARNING,  WARNING: WARNING,  CRITICAL: WARNING},
    PodSymptom.CRASHED:       {PASSING: WARNING,  WARNING: WARNING,  CRITICAL: WARNING},
    PodSymptom.UNREADY:       {PASSING: WARNING,  WARNING: WARNING,  CRITICAL: CRITICAL},
    PodSymptom.DOWN:          {PASSING: CRITICAL, WARNING: CRITICAL, CRITICAL: CRITICAL},
}
# fmt: on


class Shard(Struct, frozen=True):
    number: int
    record: ShardRecord
    detail: str
    weight: int
    slot: Slot
    pod: Pod | None
    draining: bool

    @property
    def killed(self) -> bool:
        return self.record.killed_at > 0

    @property
    def ready(self) -> bool:
        return self.record.symptom not in (PodSymptom.UNREADY, PodSymptom.DOWN)

    @property
    def usable(self) -> bool:
        """A cluster that is put there now is reconciled, and may stay."""
        return self.ready and not self.slot.emptying


class Shards(Struct, frozen=True):
    each: tuple[Shard, ...]
    # So many look critical that the fault is more likely in what Ballast sees.
    frozen: bool
    drains: Drains
    findings: Findings


class _Seen(Struct, frozen=True):
    symptom: PodSymptom
    detail: str = ""
    unready_since: float | None = None
    findings: Findings = NOTHING


def _unready_since(pod: Pod | None, before: float | None, now: float) -> float:
    if pod is None or pod.unready_at is None:
        return now if before is None else before
    if before is None:
        return min(now, pod.unready_at)
    # A replaced pod does not restart the grace time, but a spell of being ready does.
    # A pod that waited long for a Node is marked unready late, without ever having run.
    had_run = 0 < pod.started_at < pod.unready_at or pod.crashed_at is not None
    was_ready = had_run and pod.unready_at > pod.created_at + BIRTH_SECONDS
    return max(before, min(now, pod.unready_at)) if was_ready else before


def _fails_probe(scrape: Scrape | None, threshold: int, before: PodSymptom) -> bool:
    if before is PodSymptom.PROBE_FAILING:
        # Only a good scrape ends it. A restart of Ballast forgets the count, and heals nothing.
        return scrape is None or scrape.failures > 0
    return scrape is not None and scrape.failures >= threshold


def lately_crashed(inputs: Inputs, pod: Pod) -> bool:
    memory = inputs.spec.health.crash_memory_seconds
    return bool(pod.crashed_at and inputs.now < pod.crashed_at + memory)


def _killed_at(inputs: Inputs, pod: Pod | None, before: float) -> float:
    """A kill for memory counts as long as any crash, and then until a pod is ready again."""
    if not inputs.spec.memory.enabled:
        return 0
    if pod and pod.crash == OOM_KILLED and pod.crashed_at and pod.crashed_at > before:
        # A Pod shows its last crash for ever, also when it turns unready for another cause.
        down_since = not pod.ready and (pod.unready_at or 0) <= pod.crashed_at + NOTICED_SECONDS
        if down_since or lately_crashed(inputs, pod):
            return min(pod.crashed_at, inputs.now)
    recent = inputs.now < before + inputs.spec.health.crash_memory_seconds
    return before if recent or pod is None or not pod.ready else 0


def _explain_warning(inputs: Inputs, shard: Shard, rolling: bool) -> Findings:
    """At once, though nothing moves until the grace time is over."""
    about, pod = Ref("Shard", str(shard.number)), shard.pod
    if shard.record.health is not WARNING:
        return NOTHING
    if pod and lately_crashed(inputs, pod):
        remedy = f"See kubectl logs --previous {pod.name}"
        if pod.crash == OOM_KILLED:
            limited = pod.container.memory_limit_mib
            more = (
                "Raise its memory limit" if limited else "It has no limit: free memory on its Node"
            )
            remedy = f"{more}, or add shards"
        return problem(Cause.SHARD_CRASHED, about, f"{shard.detail}. {remedy}.")
    if shard.ready or rolling:
        return NOTHING
    message = f"{shard.detail}. If that lasts, find out why with kubectl describe pod."
    return problem(Cause.SHARD_UNREADY, about, message)


def _observe(inputs: Inputs, pod: Pod | None, before: ShardRecord) -> _Seen:
    controller, policy, now = inputs.snapshot.controller, inputs.spec.health, inputs.now
    if controller is None or not controller.mapped:
        return _Seen(PodSymptom.WELL)
    if pod is None or not pod.ready:
        since = _unready_since(pod, before.unready_since, now)
        detail = f"{pod.name} is not ready" if pod else "it has no pod"
        detail += f" after a crash ({pod.crash})" if pod and lately_crashed(inputs, pod) else ""
        if now < (down_at := since + policy.grace_seconds):
            return _Seen(PodSymptom.UNREADY, detail, since, wake_at(down_at))
        return _Seen(PodSymptom.DOWN, detail, since)
    if pod.crashed_at and lately_crashed(inputs, pod):
        forgotten_at = pod.crashed_at + policy.crash_memory_seconds
        detail = f"{pod.name} lately crashed ({pod.crash})"
        return _Seen(PodSymptom.CRASHED, detail, findings=wake_at(forgotten_at))
    scrape, probe = inputs.snapshot.scrapes.get(pod.name), policy.probe
    if probe.enabled and _fails_probe(scrape, probe.failure_threshold, before.symptom):
        cause = f" ({scrape.error})" if scrape else ""
        return _Seen(PodSymptom.PROBE_FAILING, f"{pod.name} fails its probe{cause}")
    return _Seen(PodSymptom.WELL)


def _advance(
    inputs: Inputs, number: int, member: ControllerPod | None
) -> tuple[ShardRecord, str, Findings]:
    before = inputs.previous.shards.get(number, ShardRecord())
    seen = _observe(inputs, member.pod if member else None, before)
    health = TRANSITIONS[seen.symptom][before.health]
    multiplier = member.multiplier if member and member.multiplier else before.multiplier
    multiplier = multiplier if inputs.spec.weights.node_label else 1
    record, findings = before.showing(seen.symptom, seen.unready_since, multiplier), seen.findings
    record = record.killed(_killed_at(inputs, member.pod if member else None, before.killed_at))
    if inputs.now < (forgotten_at := record.killed_at + inputs.spec.health.crash_memory_seconds):
        findings += wake_at(forgotten_at)
    if health is not before.health:
        dwelt = inputs.now >= before.since + inputs.spec.health.dwell_seconds
        returned = before.health is CRITICAL or (health is PASSING and dwelt)
        record = record.turned(health, inputs.now, returned)
        message = f"Shard {number} is {health}" + (f": {seen.detail}" if seen.detail else "")
        findings += notice(f"Shard{health.title()}", message, warning=health != PASSING)
    return record, seen.detail, findings


def weights(spec: PolicySpec, setting: ShardSetting | None, multiplier: float) -> dict[Health, int]:
    own = setting.weights if setting else None
    passing = own.passing if own and own.passing is not None else spec.weights.passing
    warning = own.warning if own and own.warning is not None else spec.weights.warning

    def scaled(weight: int) -> int:
        return weight and min(MAX_WEIGHT, max(1, round(weight * multiplier)))

    # Otherwise `passing: 1` beside the default warning weight would draw load to a sick shard.
    return {PASSING: scaled(passing), WARNING: scaled(min(warning, passing)), CRITICAL: 0}


def _slot(
    inputs: Inputs, number: int, record: ShardRecord, weight: dict[Health, int]
) -> tuple[Slot, Findings]:
    if record.health is CRITICAL:
        return Slot(number, weight[PASSING], emptying=Reason.SHARD_CRITICAL), NOTHING
    sheds_at = record.since + inputs.spec.health.dwell_seconds
    if record.health is WARNING and inputs.now < sheds_at:
        return Slot(number, weight[PASSING], intake=weight[WARNING]), wake_at(sheds_at)
    return Slot(number, weight[record.health]), NOTHING


def _widespread(failing: int, count: int) -> bool:
    """One dead pod is no sign of a wider fault, if another can take its clusters."""
    return failing * 2 >= count and (failing > 1 or count == 1)


def _after_a_kill(slot: Slot, widespread: bool) -> Slot:
    """All but its largest cluster leave, unless so many pods fail that none is safe."""
    if slot.emptying or widespread:
        return replace(slot, intake=0, keeps_largest=True)
    return replace(slot, emptying=Reason.OUT_OF_MEMORY, keeps_largest=True)


def assess_shards(inputs: Inputs, topology: Topology) -> Shards:
    controller = inputs.snapshot.controller
    members = {member.shard: member for member in (controller.pods if controller else ())}
    settings = {each.shard: each for each in inputs.spec.shard_settings}
    seen = [_advance(inputs, number, members.get(number)) for number in range(topology.count)]
    findings = [each for _, _, each in seen]
    drains = read_drains(inputs, topology)

    critical = sum(record.health is CRITICAL for record, _, _ in seen)
    frozen = _widespread(critical, topology.count)
    failing = sum(record.health is CRITICAL or record.killed_at > 0 for record, _, _ in seen)
    if frozen:
        message = (
            f"moves are frozen: {critical} of {topology.count} shards look critical, and their "
            "load would bring down the rest. Find out why their pods are not ready."
        )
        findings.append(problem(Cause.FROZEN, inputs.policy, message))

    shards = []
    for number, (record, detail, _) in enumerate(seen):
        weight = weights(inputs.spec, settings.get(number), record.multiplier)
        slot, waiting = _slot(inputs, number, record, weight)
        findings.append(waiting)
        draining = number in drains.every
        if slot.emptying and frozen:
            asked = number in drains.by_people
            slot = replace(slot, emptying=Reason.DRAIN) if asked else Slot(number, 0)
        elif draining and not slot.emptying:
            slot = replace(slot, emptying=Reason.DRAIN)
        if record.killed_at and number not in drains.by_people:
            slot = _after_a_kill(slot, _widespread(failing, topology.count))
            detail = detail or "its pod was lately killed for memory"
        pod = members[number].pod if number in members else None
        shards.append(Shard(number, record, detail, weight[record.health], slot, pod, draining))
        findings.append(_explain_warning(inputs, shards[-1], topology.rollout.active))
    return Shards(tuple(shards), frozen, drains, merged([*findings, drains.findings]))
