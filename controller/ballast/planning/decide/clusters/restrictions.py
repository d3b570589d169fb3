"""What keeps a cluster in place though Ballast may write its shard, and advice on the rest."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from ballast.model.cluster_record import Handover
from ballast.model.findings import NOTHING, Findings, cluster_problem, merged, problem, wake_at
from ballast.model.health import Health, PodSymptom
from ballast.model.names import FALSE_PIN, LOCAL_SERVER, PREFIX
from ballast.model.objects import Ref
from ballast.model.problems import Cause
from ballast.model.report import Restriction
from ballast.model.settings import Settings
from ballast.model.snapshot import Cluster
from ballast.model.words import counted, quoted, some, timestamp
from ballast.planning.argocd.owners import Owner
from ballast.planning.decide.clusters.facts import FleetFacts, ShardFacts
from ballast.planning.decide.clusters.ownership import Ownership

# A shard that fails this soon after taking a cluster from a failing one may have been hit by it.
SUSPICION_SECONDS = 900
QUARANTINE_SECONDS = 3600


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


def _failed_soon_after(handover: Handover, shard: ShardFacts) -> bool:
    crashed = shard.record.symptom is PodSymptom.CRASHED
    crashed_at = shard.crashed_at if crashed else None
    failed_at = crashed_at or shard.record.unready_since or shard.record.since
    failed = crashed or shard.record.health is Health.CRITICAL
    return failed and handover.at - 1 <= failed_at <= handover.at + SUSPICION_SECONDS


def _quarantine(
    cluster: Cluster, owned: Ownership, handover: Handover, shard: ShardFacts, now: float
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


def _local_advice(owner: Owner) -> str:
    shard = "its present shard" if owner.guessed else f'shard: "{owner.shard or 0}"'
    return (
        "the local cluster has no Secret, so it cannot be moved. To make it movable, create a "
        f"cluster Secret for {LOCAL_SERVER} with {shard}, which keeps it where it is. `ballast "
        "doctor` prints the command. First check that no ApplicationSet's cluster selector would "
        "start to match it."
    )


def advise(policy: Ref, restricted: Iterable[tuple[Cluster, Restriction, Owner]]) -> Findings:
    """Say which load Ballast cannot move, and how to change that."""
    pins, findings = [], []
    for cluster, restriction, owner in restricted:
        if restriction is Restriction.HAND_SET:
            pins.append(cluster.name)
        elif restriction is Restriction.NO_SECRET:
            message = _local_advice(owner)
            findings.append(cluster_problem(Cause.LOCAL_CLUSTER, cluster, message, advice=True))
        elif restriction is Restriction.IMMUTABLE:
            message = "it is immutable, so it cannot be moved. Recreate it without immutable: true."
            findings.append(cluster_problem(Cause.IMMUTABLE_SECRET, cluster, message, advice=True))
    if pins:
        message = (
            f"Ballast keeps {counted(len(pins), 'hand-set pin')} ({some(pins)}). To have them "
            "moved, set the policy's spec.adoptExisting to true, or remove their data.shard "
            "with `kubectl patch --field-manager=ballast`."
        )
        findings.insert(0, problem(Cause.HAND_SET_PINS, policy, message, advice=True))
    return merged(findings)


def explain_false_pins(cluster: Cluster) -> Findings:
    findings, remedy = NOTHING, f"To pin it, set the annotation {PREFIX}pin."
    for secret in cluster.secrets:
        if secret.shard is None and secret.shard_text:
            message = (
                f"data.shard is {quoted(secret.shard_text, 32)}, which pins nothing: Argo CD takes "
                f"only a bare number, without even a line break. {remedy}"
            )
            findings += cluster_problem(Cause.FALSE_PIN, cluster, message)
        if secret.false_pin:
            message = (
                f"{FALSE_PIN} pins nothing, since Argo CD does not read it. Remove it. {remedy}"
            )
            findings += cluster_problem(Cause.FALSE_PIN, cluster, message)
    return findings


def explain_guesses(policy: Ref, guessed: Collection[str]) -> Findings:
    if not guessed:
        return NOTHING
    message = (
        f"where {some(guessed)} {'runs' if len(guessed) == 1 else 'run'} is unknown: without "
        "data.shard that depends on what Ballast cannot see, and no pod's metrics have told it. "
        "Any shard that is shown is a guess, and writing one counts as a move."
    )
    return problem(Cause.OWNER_UNKNOWN, policy, message, advice=True)
