"""Keeps a cluster that brings its pod down from being carried to one pod after another.

A cluster that leaves a failing shard is on trial at its new one for a while. If that fails too,
the cluster may be the cause, and it is quarantined: it is held, and goes to no third pod.

If it left a pod that crashed, its move is also undone at once. It is then where it would be without
Ballast, and has cost one more pod one restart. A pod that was merely down, as on a lost Node, says
little against its clusters, so those stay where they are.

A rescue or a failover can also be more than the new pod survives, as the next release may show. So
a pod that is killed gives back, at any time, what it took from a shard that is still down.
Those clusters are unreconciled in either place, and without them the pod may work again.
"""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.health import Shard, Shards, lately_crashed
from ballast.decide.inputs import Inputs
from ballast.model.decision import Findings, cluster_problem, merged, wake_at
from ballast.model.placement import Reason
from ballast.model.problems import Cause
from ballast.model.report import Restriction
from ballast.model.state import SKEW_SECONDS, Change, Handover, Health

# How long a trial lasts where nothing tells how soon the cluster would bring a pod down.
TRIAL_SECONDS = 900
# Otherwise it lasts this multiple of the time that the killed pod ran, and at least this long.
_TRIAL_RUNS = 1.5
_LEAST_TRIAL_SECONDS = 60
# A quarantine ends this long after its shard's last crash.
QUARANTINE_SECONDS = 3600


def proving_seconds(shard: Shard) -> float:
    """Return how long a pod must run to show that it is free of what killed this shard's."""
    return max(_LEAST_TRIAL_SECONDS, _TRIAL_RUNS * shard.record.run_seconds)


def trial_seconds(inputs: Inputs, shard: Shard) -> float:
    """Return how long a cluster that leaves this shard is on trial, or 0 if nothing crashed."""
    if shard.record.looping:
        return proving_seconds(shard)
    crashed = shard.killed or (shard.pod and lately_crashed(inputs, shard.pod))
    return TRIAL_SECONDS if crashed else 0


def trial_ends(inputs: Inputs, move: Handover) -> float:
    """Return when the cluster's trial after this move ends, or 0 if the move began no trial."""
    if not move.left_failing_shard:
        return 0
    if not move.trial_seconds:
        return move.at + TRIAL_SECONDS
    # The new pod starts on a cluster only when one of its Applications is next due.
    argo = inputs.snapshot.argo
    started_at = move.confirmed_at or move.at + argo.reconcile_seconds + argo.jitter_seconds
    return started_at + move.trial_seconds


def trials(inputs: Inputs, clusters: Clusters) -> dict[int, float]:
    """Return until when each shard has a cluster on trial, for those that have one."""
    ends: dict[int, float] = {}
    for each in clusters:
        if (move := each.record.handover) and (end := trial_ends(inputs, move)) > inputs.now:
            ends[move.to] = max(end, ends.get(move.to, 0))
    return ends


def quarantine(inputs: Inputs, shards: Shards, clusters: Clusters) -> Clusters:
    """Return the clusters, with every suspect held on the shard that it came from."""
    moved = [
        (each, move)
        for each in clusters
        if (move := each.record.handover)
        and (move.left_failing_shard or inputs.now < each.record.quarantined_until)
        and not (each.restriction or each.required_write)
        and each.applied == move.to
    ]
    # Once a suspect has gone back to a shard, that shard's failure is explained. The other clusters
    # that left it are then no longer blamed for a crash.
    explained = {move.to for _, move in moved if not move.left_failing_shard}
    in_use = Counter(each.applied for each in clusters if each.cluster.tally.apps) if moved else {}
    changed = {}
    for each, move in moved:
        if move.source in explained:
            move = replace(move, trial_seconds=0)
        if (judged := _judge(inputs, shards, each, move, in_use.get(move.to) == 1)) is not each:
            changed[each.cluster.server] = judged
    return amended(clusters, changed)


def amended(clusters: Clusters, changed: Mapping[str, AssessedCluster]) -> Clusters:
    """Return the clusters with these assessments, whose findings are added to the earlier ones."""
    if not changed:
        return clusters
    findings = merged([clusters.findings, *(each.findings for each in changed.values())])
    return replace(clusters, by_server={**clusters.by_server, **changed}, findings=findings)


def _failed_at(shard: Shard) -> float:
    """Return when the shard's pod last crashed, or when it went down if it has stayed so."""
    crashed_at = shard.pod.crashed_at if shard.pod else None
    down_at = shard.record.unready_since if shard.record.health is Health.CRITICAL else None
    return max(crashed_at or 0, down_at or 0, shard.record.killed_at)


def _judge(
    inputs: Inputs, shards: Shards, each: AssessedCluster, move: Handover, alone: bool
) -> AssessedCluster:
    """Return the assessment of a cluster that is on trial or in quarantine, after this `move`.

    `alone` says that its shard has no other cluster in use.
    """
    now, until, here = inputs.now, each.record.quarantined_until, shards.each[move.to]
    source = next((shard for shard in shards.each if shard.number == move.source), None)
    if not move.left_failing_shard:
        # This was the move back. If the other pod fails without the cluster too, it is innocent.
        innocent = source is not None and _failed_at(source) > move.at + SKEW_SECONDS
        # But a pod that keeps being killed with only this cluster is the stronger evidence.
        innocent &= not (alone and here.record.looping)
        recovered = here.record.health is Health.PASSING and now >= move.at + TRIAL_SECONDS
        if innocent or recovered:
            return _with_quarantine(each, 0, Findings())
        until = max(until, min(_failed_at(here), now) + QUARANTINE_SECONDS)
        findings = _explain(each, move.to, move.source) + wake_at(until)
        if now < move.at + TRIAL_SECONDS:
            findings += wake_at(move.at + TRIAL_SECONDS)
        return _with_quarantine(each, until, findings)

    # A cluster that left a crashing pod fails its trial as soon as the new shard turns warning. Any
    # other cluster fails only if the new shard goes down.
    failed = here.down or (move.trial_seconds > 0 and here.record.health is Health.WARNING)
    failed &= move.at - 1 <= _failed_at(here) <= trial_ends(inputs, move)
    # During a search one kill is put down to the cluster on trial, and the others may stay.
    overloaded = here.killed if move.reason is Reason.SHARD_CRITICAL else here.record.looping
    gives_back = bool(source and source.down) and overloaded and _failed_at(here) > move.at
    if gives_back or (failed and until <= move.at):
        until = now + QUARANTINE_SECONDS
    if until <= max(now, move.at):
        return each
    held = _with_quarantine(each, until, _explain(each, move.source, move.to) + wake_at(until))
    allowed = source and source.number in (each.settings.allowed or [source.number])
    if (move.trial_seconds or gives_back) and source and allowed and not source.draining:
        return replace(held, baseline=source.number, required_write=Change.REPAIR)
    return each if here.record.health is Health.PASSING else held


def _with_quarantine(each: AssessedCluster, until: float, findings: Findings) -> AssessedCluster:
    restriction = Restriction.QUARANTINED if until else None
    record = replace(each.record, quarantined_until=until)
    return replace(each, record=record, restriction=restriction, findings=findings)


def _explain(each: AssessedCluster, first: int | None, second: int | None) -> Findings:
    message = (
        f"{each.cluster.name} left failing shard {first}, and then shard {second} failed too. It "
        "may be the cause, or too much for that pod, so it goes to no other. Check that the "
        "cluster can be reached, and what has lately been added to it. A pin moves it all the same."
    )
    return cluster_problem(Cause.QUARANTINED, each.cluster, message)
