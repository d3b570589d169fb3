"""Follows each change of owner until the new pod works on the cluster, which confirms it.

The new pod starts only when one of the cluster's Applications changes or is next due, and it does
not notice what has drifted since the old pod let go. So Ballast nudges every Application, which
asks it to refresh. The former pod may still work on what is left in its queue, and then stores an
error, since it no longer has the cluster. Such a "disowned" Application is nudged again.

A pod that sees a new Application before its cluster's Secret leaves such an error too, or ignores
the Application until it is next due. So a new cluster is followed even where nothing placed it.
"""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.argocd import heard
from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.inputs import Inputs
from ballast.model.decision import NOTHING, Findings, cluster_problem, merged, wake_at, watch
from ballast.model.messages import some, timestamp
from ballast.model.objects import App
from ballast.model.placement import Reason
from ballast.model.problems import Cause
from ballast.model.report import Restriction
from ballast.model.snapshot import Cluster, Sample, Scrape
from ballast.model.state import Handover

# A nudge waits this long, and each further one twice as long as the last. The new pod sees the
# Secret and the Application through separate watches, and must see the Secret first.
NUDGE_DELAY_SECONDS = 2
MAX_RENUDGES = 6


class Handovers(Struct, frozen=True):
    """How far the clusters' last changes of owner have got."""

    # By server: the handovers that this decision confirms or nudges, and those still unconfirmed.
    advanced: Mapping[str, Handover]
    unconfirmed: Mapping[str, Handover]
    # The servers that are still unconfirmed after `moves.confirmSeconds`.
    overdue: frozenset[str]
    # The Applications to refresh, as namespace/name.
    nudges: tuple[str, ...]
    # By server: how long each newly confirmed handover took.
    confirmed: Mapping[str, float]
    findings: Findings


def to_nudge(apps: Mapping[str, App], since: float, again: bool) -> list[str]:
    """Return the Applications that are disowned, or that no pod has reconciled after `since`.

    One with an error of its own is left out, since a refresh would only fail. One that has a
    refresh pending is not nudged `again`.
    """
    return sorted(
        key
        for key, app in apps.items()
        if (its := app.traits).disowned
        or (app.reconciled_at <= since and not its.own_error and not (again and its.refreshing))
    )


def follow_handovers(inputs: Inputs, clusters: Clusters) -> Handovers:
    """Return which handovers are now confirmed or overdue, and which Applications to nudge."""
    now = inputs.now
    scrapes = heard(inputs.snapshot)
    advanced, unconfirmed = {}, {}
    overdue, findings = [], []
    confirmed = {}
    nudges: list[str] = []
    for server, each in clusters.by_server.items():
        cluster, handover = each.cluster, each.record.handover
        unaided = each.facts.record.arriving and not each.record.arriving
        if (
            not handover
            and (unaided or cluster.tally.disowned)
            and (handover := _arrival(inputs, each))
        ):
            advanced[server] = handover
        if not handover:
            continue
        # A confirmed move still matters if it cut a sync short, or left an error behind.
        if handover.confirmed and not handover.during_sync and not cluster.tally.disowned:
            continue
        apps = inputs.snapshot.handed_over.get(server, {})
        # The second round also makes up for nudges that were lost, as with a change of leader.
        since = -1 if handover.confirmed or handover.renudges else handover.after
        lagging = to_nudge(apps, since, again=handover.nudged)
        due_at = _nudge_due_at(inputs, handover, bool(lagging))
        if due_at is not None and now >= due_at:
            nudges += lagging
            renudges = handover.renudges + (1 if handover.nudged else 0)
            handover = replace(handover, nudged=True, nudged_at=now, renudges=renudges)
            advanced[server] = handover
            due_at = _nudge_due_at(inputs, handover, bool(lagging))
        if due_at is not None:
            findings.append(wake_at(due_at))
        elif cluster.tally.disowned:
            findings.append(_explain_stale_error(cluster))
        elif not handover.confirmed and _taken_over(cluster, handover, scrapes):
            first_at = handover.confirmed_at or now
            handover = advanced[server] = replace(handover, confirmed=True, confirmed_at=first_at)
            confirmed[server] = max(0, now - handover.began_at)

        deadline = handover.began_at + inputs.spec.moves.confirm_seconds
        findings.append(_explain(cluster, handover, late=now >= deadline))
        if now < deadline and (handover.during_sync or not handover.confirmed):
            findings.append(wake_at(deadline))
        if not handover.confirmed:
            unconfirmed[server] = handover
            findings.append(watch(server))
            if now >= deadline:
                overdue.append(server)
    return Handovers(
        advanced, unconfirmed, frozenset(overdue), tuple(nudges), confirmed, merged(findings)
    )


def _arrival(inputs: Inputs, assessed: AssessedCluster) -> Handover | None:
    """Return the handover of a cluster that came to its pod unaided, if Ballast may nudge it."""
    nudges = inputs.spec.writes and inputs.spec.moves.nudge and assessed.cluster.tally.witnesses
    managed = nudges and assessed.restriction is not Restriction.UNMANAGED
    if managed and assessed.applied is not None:
        return Handover(inputs.now, assessed.applied, Reason.NEW_CLUSTER)
    return None


def _taken_over(cluster: Cluster, handover: Handover, scrapes: Mapping[int, Scrape]) -> bool:
    """Return whether the Applications' status or the pods' metrics show the new pod at work."""
    server, tally = cluster.server, cluster.tally
    if not tally.apps or tally.compared_at > handover.after:
        return True
    # A pod claims a cluster the moment that the Secret changes. Only its cache shows work.
    samples = {number: s.sample for number, s in scrapes.items() if s.at > handover.began_at}
    new = samples.pop(handover.to, Sample())
    still_claimed = any(server in sample.claimed for sample in samples.values())
    return server in new.claimed and server in new.cached and not still_claimed


def _nudge_due_at(inputs: Inputs, handover: Handover, lagging: bool) -> float | None:
    """Return when the next nudges are due, if any are. `lagging` says that some are needed now."""
    if not (inputs.spec.moves.nudge and inputs.spec.writes):
        return None
    if not handover.nudged and (lagging or not handover.confirmed):
        return handover.began_at + NUDGE_DELAY_SECONDS
    if lagging and handover.renudges < MAX_RENUDGES:
        return handover.nudged_at + NUDGE_DELAY_SECONDS * 2.0 ** (1 + handover.renudges)
    return None


def _explain_stale_error(cluster: Cluster) -> Findings:
    message = (
        f"a pod that did not have it left an error on {some(cluster.tally.disowned)}. The next "
        "refresh clears it, which `argocd app get --refresh` brings about now."
    )
    return cluster_problem(Cause.STALE_ERROR, cluster, message, advice=True)


def _explain(cluster: Cluster, handover: Handover, late: bool) -> Findings:
    """Return the problem of an overdue handover or, until it is `late`, of a move during a sync."""
    move = f"moved to shard {handover.to} at {timestamp(handover.at)}"
    if late and not handover.confirmed and not cluster.tally.disowned:
        message = (
            f"no Application of {cluster.name} has been reconciled since it {move}. Check that "
            "pod's log, and that it can reach the cluster."
        )
        return cluster_problem(Cause.HANDOVER_OVERDUE, cluster, message)
    if handover.during_sync and not late:
        message = (
            f"{cluster.name} {move} during a sync, which had outlasted spec.moves.syncWaitSeconds. "
            "Check that the sync ended well, and run it again if not."
        )
        return cluster_problem(Cause.MOVED_DURING_SYNC, cluster, message)
    return NOTHING
