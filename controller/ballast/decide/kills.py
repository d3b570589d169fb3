"""Finds out why a pod was killed for memory, and lets only those clusters move that would mend it.

The rule is that Ballast is never worse than doing nothing. A move can pass a pod's trouble on, and
most kills are not mended by one. So while any pod's kill is recent, that pod takes nothing and
nothing moves for balance. The first of these causes that fits decides what else happens:

| Cause    | Evidence                                               | Ballast                      |
|----------|--------------------------------------------------------|------------------------------|
| NODE     | The pod was evicted, or has no limit                   | moves nothing                |
| TOO_MUCH | It is past its capacity                                | moves just enough, at once   |
| LEAK     | It had grown steadily, and its clusters had not        | moves nothing                |
| CLUSTER  | One of its clusters has brought down another pod too   | frees the others             |
| BURST    | It was syncing, and a burst could have killed it       | moves nothing, names a limit |
| BURST    | It is killed again and again, and so are others        | moves nothing, names a limit |
| CLUSTER  | It is killed again and again, and no other pod is      | tries its clusters elsewhere |
| BURST    | The burst that is expected would have killed it        | moves nothing, names a limit |
| UNKNOWN  | None of these                                          | moves nothing                |

A pod that was killed once by a cluster on trial needs no cause, since that move is undone.

The capacity is from model/capacity.py, and leaves room for a burst. So a kill by a burst counts as
TOO_MUCH if the other pods could take some of the clusters and still survive their own bursts.

To find a bad cluster, the likeliest suspect stays and the others leave. Each healthy pod takes one
at a time, which is on trial there (suspects.py). Either a trial fails and that move is undone, or
the pod is left with the one cluster that kills it. The search stops as soon as the pod stays up.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.health import Shard, Shards
from ballast.decide.inputs import Inputs
from ballast.decide.memory import Memory
from ballast.decide.peaks import blamed, with_peaks
from ballast.decide.strays import is_a_leak
from ballast.decide.suspects import amended, proving_seconds, trials
from ballast.model.capacity import Pods, go_mem_limit_for
from ballast.model.decision import NOTHING, Findings, cluster_problem, merged, problem, wake_at
from ballast.model.messages import counted, timestamp
from ballast.model.objects import Ref
from ballast.model.placement import Reason, Slot
from ballast.model.problems import Cause
from ballast.model.report import Restriction
from ballast.model.state import Health

# So many syncs at once on a killed pod are a burst. The pod resumes them at each start.
_BURST_SYNCS = 4
# They are taken to have killed it if that takes at most this multiple of the expected burst.
_PLAUSIBLE = 2


class KillCause(Enum):
    """Why a pod was killed for memory, as far as the evidence shows."""

    NODE = auto()
    TOO_MUCH = auto()
    LEAK = auto()
    BURST = auto()
    CLUSTER = auto()
    UNKNOWN = auto()


class Kills(Struct, frozen=True):
    """What recent kills mean for the plan."""

    # Each shard's slot, as yet without its capacity.
    slots: tuple[Slot, ...]
    # The clusters, with the likeliest cause of a loop held where it is.
    clusters: Clusters
    # The pods' memory, with the burst that a kill is put down to.
    memory: Memory
    # The shards whose clusters are being tried elsewhere, to find one that kills its pod.
    searched: frozenset[int] = frozenset()
    # During a search: until when each shard has a cluster on trial, for those that have one.
    trials: Mapping[int, float] = {}
    findings: Findings = NOTHING


def judge_kills(inputs: Inputs, shards: Shards, clusters: Clusters, memory: Memory) -> Kills:
    """Return the cause of each recent kill, and the slots and holds that follow from those."""
    slots = [shard.slot for shard in shards.each]
    if (pods := memory.pods) is None:
        return Kills(tuple(slots), clusters, memory)
    findings = [_explain_calm_pod(shard, pods, memory) for shard in shards.each if not shard.killed]
    if not (killed := [shard for shard in shards.each if shard.killed]):
        return Kills(tuple(slots), clusters, memory, findings=merged(findings))

    on = {s.number: [c for c in clusters if c.baseline == s.number] for s in killed}
    victims = {_victim_of(each) for each in clusters if each.restriction is Restriction.QUARANTINED}
    killed = [shard for shard in killed if shard.record.looping or shard.number not in victims]
    others_well = len(killed) == 1 and any(
        (s.ready or s.number in victims) and s not in killed for s in shards.each
    )
    causes = {
        shard.number: KillCause.TOO_MUCH
        if _had_too_much(shard, slots, clusters, pods, memory)
        else _other_cause(shard, on[shard.number], others_well, pods, memory)
        for shard in killed
    }
    memory = _blame_bursts([s for s in killed if causes[s.number] is KillCause.BURST], pods, memory)
    held = dict[str, AssessedCluster]()
    for shard in killed:
        findings.append(_explain(shard, causes[shard.number], memory))
        if causes[shard.number] is KillCause.CLUSTER:
            slots[shard.number], suspects, told = _search(inputs, shard, clusters, memory)
            held |= suspects
            findings.append(told)

    mending = any(causes.get(s.number) is KillCause.TOO_MUCH and s.record.looping for s in killed)
    for shard in shards.each:
        slot = slots[shard.number]
        if shard.blocked and mending and not shard.draining:
            # The StatefulSet creates this shard's pod once the killed one is well. So the shard
            # keeps its clusters, and takes those that no running pod has room for.
            slots[shard.number] = replace(slot, emptying=None, intake=1)
        elif shard.record.health is not Health.PASSING:
            slots[shard.number] = replace(slot, intake=0)
    # Once a trial has failed the cause is known, and the others need not leave one by one.
    searched = frozenset(
        shard
        for shard, cause in causes.items()
        if cause is KillCause.CLUSTER
        and not any(each.restriction is Restriction.QUARANTINED for each in on[shard])
    )
    on_trial = trials(inputs, clusters) if searched else {}
    clusters = amended(clusters, held)
    return Kills(tuple(slots), clusters, memory, searched, on_trial, merged(findings))


def _victim_of(suspect: AssessedCluster) -> int | None:
    """Return the shard that failed while a quarantined cluster was on trial there."""
    move = suspect.record.handover
    return (move.to if move.left_failing_shard else move.source) if move else None


def _left_since_its_start(shard: Shard, clusters: Clusters) -> Iterator[tuple[str, int]]:
    """Yield the server and the new shard of each cluster that the killed run had, and has lost."""
    started_at = shard.record.killed_at - shard.record.run_seconds
    for server, each in clusters.by_server.items():
        if (move := each.record.handover) and move.source == shard.number and move.at > started_at:
            yield server, move.to


def _had_too_much(
    shard: Shard, slots: Sequence[Slot], clusters: Clusters, pods: Pods, memory: Memory
) -> bool:
    """Return whether the pod was past its capacity in the run that was killed.

    Clusters that have left since still count, as the pod has yet to show how it does without them.
    """
    if shard.record.evicted:
        return False
    used = dict(memory.used)
    for server, to in _left_since_its_start(shard, clusters):
        if to in used:
            used[shard.number] += memory.sizes[server]
            used[to] -= memory.sizes[server]
    mib = used[shard.number]
    return mib > 0 and pods.with_capacities(slots, used)[shard.number].room(mib) < 0


def _other_cause(
    shard: Shard, there: Sequence[AssessedCluster], others_well: bool, pods: Pods, memory: Memory
) -> KillCause:
    """Return the first cause in the table that fits a pod that did not have too much."""
    number, pod = shard.number, pods.of(shard.number)
    if shard.record.evicted or not pod.limit:
        return KillCause.NODE
    if _leaks(number, pods, memory):
        return KillCause.LEAK
    if pod.looping and any(each.restriction is Restriction.QUARANTINED for each in there):
        return KillCause.CLUSTER
    expected = max(memory.allowance, pods.shown_burst)
    fatal = pods.burst_that_kills(pod, memory.used[number])
    syncing = sum(each.cluster.tally.busy for each in there) >= _BURST_SYNCS
    if syncing and (fatal <= _PLAUSIBLE * expected or not others_well):
        return KillCause.BURST
    if pod.looping:
        return KillCause.CLUSTER if others_well and memory.used[number] else KillCause.BURST
    return KillCause.BURST if fatal <= expected else KillCause.UNKNOWN


def _blame_bursts(shards: Sequence[Shard], pods: Pods, memory: Memory) -> Memory:
    """Return the memory with an assumed burst that explains the kill of each of these pods."""
    peaks = dict(memory.peaks)
    for shard in shards:
        peak, killed_at = peaks.get(shard.number), shard.record.killed_at
        if not peak or peak.released_at < killed_at:
            pod = pods.of(shard.number)
            burst = pods.burst_that_kills(pod, memory.used[shard.number])
            peaks[shard.number] = blamed(peak, pod.limit or 0, burst, killed_at)
    return replace(memory, peaks=peaks, pods=with_peaks(pods, peaks, memory.allowance))


def _leaks(shard: int, pods: Pods, memory: Memory) -> bool:
    stray = memory.strays.get(shard)
    return stray is not None and is_a_leak(stray, pods.base + memory.used[shard])


def _out_of_reach(each: AssessedCluster) -> bool:
    """Return whether every Application of the cluster has an error."""
    return not each.cluster.tally.witnesses


def _search(
    inputs: Inputs, shard: Shard, clusters: Clusters, memory: Memory
) -> tuple[Slot, dict[str, AssessedCluster], Findings]:
    """Return the slot of a shard that one cluster may be killing, and the suspect that stays."""
    slot = replace(shard.slot, emptying=shard.slot.emptying or Reason.OUT_OF_MEMORY)
    in_use = [c for c in clusters if c.baseline == shard.number and memory.sizes[c.cluster.server]]
    if not in_use or any(each.restriction is Restriction.QUARANTINED for each in in_use):
        return slot, {}, NOTHING
    proven_at = (shard.pod.started_at if shard.pod else 0) + proving_seconds(shard)
    if shard.ready and inputs.now >= proven_at:
        return shard.slot, {}, NOTHING
    findings = wake_at(proven_at) if shard.ready else NOTHING

    def suspicion(each: AssessedCluster) -> tuple[bool, int, str]:
        return _out_of_reach(each), memory.sizes[each.cluster.server], each.cluster.server

    suspect = max(in_use, key=suspicion)
    name, evidence = suspect.cluster.name, ""
    if len(in_use) == 1 and not any(_left_since_its_start(shard, clusters)):
        evidence = f"is killed even with only {name}. That or the pod's Node is the likely cause"
    elif [each for each in in_use if _out_of_reach(each)] == [suspect]:
        # This takes no trial, so it names the cluster even where no pod has room for one.
        evidence = (
            f"keeps being killed, and of its clusters only {name} has an error on every "
            "Application, as one that is out of reach does. That is a guess at the cause"
        )
    if evidence:
        message = (
            f"shard {shard.number} {evidence}, so the cluster goes to no other pod. Check that it "
            "can be reached, and what has lately been added to it. A pin moves it all the same."
        )
        findings += cluster_problem(Cause.QUARANTINED, suspect.cluster, message)
    if suspect.restriction or shard.draining:
        return slot, {}, findings
    held = replace(suspect, restriction=Restriction.QUARANTINED, findings=NOTHING)
    return slot, {suspect.cluster.server: held}, findings


# What people are told


def _explain(shard: Shard, cause: KillCause, memory: Memory) -> Findings:
    """Return the problem of a pod that was lately killed, with its cause and its remedy."""
    pods = memory.pods
    assert pods
    about, pod = Ref("Shard", str(shard.number)), pods.of(shard.number)
    if cause is KillCause.NODE:
        fate = "evicted" if shard.record.evicted else "killed with no limit of its own, probably"
        message = (
            f"its pod was {fate} because its Node ran out of memory. No move would mend that. "
            f"{_request_advice(shard, pods, memory)}"
        )
        return problem(Cause.NODE_MEMORY, about, message)
    killed = f"its pod was killed at its limit of {pod.limit:,} MiB"
    needed = pods.limit_for(memory.fullest)
    if (pod.limit or 0) < needed <= (pods.usual.limit or 0):
        message = (
            f"{killed}. The pod template has {pods.usual.limit:,} MiB, but a rollout does not "
            "replace a pod that keeps failing. Delete the pod."
        )
        return problem(Cause.OUT_OF_MEMORY, about, message)
    if cause is KillCause.TOO_MUCH:
        message = f"{killed}, and has more than it can hold. Clusters leave for any pod with room."
        if (even := pods.limit_for(fmean(memory.used.values()))) > (pod.limit or 0):
            message += f" However they are spread, a burst may take a limit of {even:,} MiB."
        return problem(Cause.OUT_OF_MEMORY, about, message)
    if cause is KillCause.LEAK:
        message = f"{killed}, after it had grown steadily and its clusters had not. {_OF_A_LEAK}"
        return problem(Cause.MEMORY_LEAK, about, message)
    if cause is KillCause.BURST:
        message = (
            f"{killed}, most likely by a burst of syncs, which any pod would have. No move would "
            f"mend that. Set the limit to {needed:,} MiB, and GOMEMLIMIT to "
            f"{go_mem_limit_for(needed)}MiB. `ballast doctor` prints the commands."
        )
        return problem(Cause.MEMORY_BURST, about, message)
    if cause is KillCause.CLUSTER:
        message = (
            f"{killed}, again and again, while others are well. One of its clusters may be the "
            "cause. The others leave for pods that have room, one to each at a time, and the "
            "problem Quarantined names it once it is found."
        )
        return problem(Cause.OUT_OF_MEMORY, about, message)
    uses, limit = pods.at_rest(pod, memory.used[shard.number]), pod.limit or 0
    wait = "Nothing moves unless it is killed again soon after a start."
    # A pod that the Node's kernel kills has seldom come near its own limit.
    if (pod.peak or 0) > _NEAR_THE_LIMIT * limit:
        message = f"{killed}, far above the {uses:,} MiB that its clusters are thought to need."
        return problem(Cause.OUT_OF_MEMORY, about, f"{message} {wait}")
    message = (
        f"its pod was killed, though it needs only about {uses:,} MiB of its {limit:,}. {wait}"
    )
    if shard.pod and (shard.pod.container.memory_request_mib or 0) < limit:
        message += f" Its Node may have run out of memory. {_request_advice(shard, pods, memory)}"
        return problem(Cause.NODE_MEMORY, about, message)
    return problem(Cause.OUT_OF_MEMORY, about, message)


# A peak above this part of the limit shows that the limit, and not the Node, caused the kill.
_NEAR_THE_LIMIT = 0.6
_OF_A_LEAK = (
    "That looks like a leak, which no move would mend. Restart the pod before it fills, and look "
    "for a fix in a later Argo CD."
)


def request_for(pods: Pods, memory: Memory) -> int:
    """Return the memory request that covers the fullest pod's burst, within the present limit."""
    needed = replace(pods, fatal_limit=0).limit_for(memory.fullest)
    return min(needed, pods.usual.limit or needed)


def _request_advice(shard: Shard, pods: Pods, memory: Memory) -> str:
    needed = request_for(pods, memory)
    if shard.pod and (shard.pod.container.memory_request_mib or 0) >= needed:
        return "Its memory request covers what it needs, so see what else fills that Node."
    least = "" if pods.measured else "at least "
    return f"Give the controller a memory request of {least}{needed:,} MiB."


def _explain_calm_pod(shard: Shard, pods: Pods, memory: Memory) -> Findings:
    """Return the problem of a pod that is leaking, or advice on one that was killed long ago."""
    about, pod = Ref("Shard", str(shard.number)), shard.pod
    if _leaks(shard.number, pods, memory):
        stray = memory.strays[shard.number]
        message = (
            f"its pod has grown by {stray.mib:,} MiB since {timestamp(stray.since)}, and its "
            f"clusters have not. {_OF_A_LEAK}"
        )
        return problem(Cause.MEMORY_LEAK, about, message)
    if not (pod and pod.killed and pod.crashed_at and pods.fatal_limit):
        return NOTHING
    limit = pod.container.memory_limit_mib
    message = (
        f"{pod.name} has had {counted(pod.restarts, 'restart')}. The last was a kill for memory at "
        f"{timestamp(pod.crashed_at)}" + (f", with a limit of {limit:,} MiB." if limit else ".")
    )
    return problem(Cause.KILLED_EARLIER, about, message, advice=True)
