"""What keeps a cluster in place though Ballast may write its shard, and advice on the rest."""

from collections.abc import Iterable

from msgspec.structs import replace

from ballast.model.findings import NOTHING, Findings, cluster_problem, merged, problem, wake_at
from ballast.model.health import Health, PodSymptom
from ballast.model.objects import Ref
from ballast.model.problems import Cause
from ballast.model.report import Restriction
from ballast.model.settings import Settings
from ballast.model.snapshot import Cluster
from ballast.model.state import Handover
from ballast.model.words import counted, some, timestamp
from ballast.planning.decide.clusters.facts import FleetFacts
from ballast.planning.decide.clusters.ownership import Ownership
from ballast.planning.decide.shards.health import Shard

# A shard that fails this soon after taking a cluster from a failing one may have been hit by it.
SUSPICION_SECONDS = 900
QUARANTINE_SECONDS = 3600
ADVICE = {
    Restriction.NO_SECRET: (
        Cause.LOCAL_CLUSTER,
        "the local cluster has no Secret, so it cannot be moved. To make it movable, create a "
        "cluster Secret for https://kubernetes.default.svc; first check that no ApplicationSet's "
        "cluster selector would start to match it.",
    ),
    Restriction.IMMUTABLE: (
        Cause.IMMUTABLE_SECRET,
        "it is immutable, so it cannot be moved. Recreate it without immutable: true.",
    ),
}


def restrict(
    cluster: Cluster, owned: Ownership, settings: Settings, fleet: FleetFacts, now: float
) -> Ownership:
    """The first that applies: ownership's own restriction, a pin, a hold, a quarantine."""
    handover = owned.record.handover
    if owned.restriction:
        return owned
    if settings.pin is not None and settings.pin < fleet.count:
        return owned.restricted(Restriction.PINNED, NOTHING)
    if owned.baseline is None:
        return owned
    if settings.hold_until and now < settings.hold_until:
        return owned.restricted(Restriction.HELD, wake_at(settings.hold_until))
    if handover and handover.left_failing_shard and handover.to == owned.baseline:
        return _quarantine(cluster, owned, handover, fleet.shards[handover.to], now)
    return owned


def _failed_soon_after(handover: Handover, shard: Shard) -> bool:
    crashed = shard.record.symptom is PodSymptom.CRASHED
    crashed_at = shard.pod.crashed_at if shard.pod and crashed else None
    failed_at = crashed_at or shard.record.unready_since or shard.record.since
    failed = crashed or shard.record.health is Health.CRITICAL
    return failed and handover.at - 1 <= failed_at <= handover.at + SUSPICION_SECONDS


def _quarantine(
    cluster: Cluster, owned: Ownership, handover: Handover, shard: Shard, now: float
) -> Ownership:
    if _failed_soon_after(handover, shard) and owned.record.quarantined_until <= handover.at:
        owned = replace(owned, record=owned.record.quarantined(now + QUARANTINE_SECONDS))
    until = owned.record.quarantined_until
    if shard.record.health is Health.PASSING or now >= until:
        return owned
    message = (
        f"{cluster.name} left failing shard {handover.source}, and then shard {handover.to} "
        f"failed. It may be the cause, so it is held until {timestamp(until)}. Give the "
        "controller more memory, or move it with a pin."
    )
    findings = cluster_problem(Cause.QUARANTINED, cluster, message) + wake_at(until)
    return owned.restricted(Restriction.QUARANTINED, findings)


def advise(policy: Ref, restricted: Iterable[tuple[Cluster, Restriction]]) -> Findings:
    """Say which load Ballast cannot move, and how to change that."""
    pins, findings = [], []
    for cluster, restriction in restricted:
        if restriction is Restriction.HAND_SET:
            pins.append(cluster.name)
        elif restriction in ADVICE:
            reason, message = ADVICE[restriction]
            findings.append(cluster_problem(reason, cluster, message, advice=True))
    if pins:
        message = (
            f"Ballast keeps {counted(len(pins), 'hand-set pin')} ({some(pins)}). To have them "
            "moved, set the policy's spec.adoptExisting to true, or remove their data.shard."
        )
        findings.insert(0, problem(Cause.HAND_SET_PINS, policy, message, advice=True))
    return merged(findings)
