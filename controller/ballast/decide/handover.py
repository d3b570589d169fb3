"""Follows each move until the cluster's new shard is seen to work on it, which confirms the move.

The new pod starts only when one of the cluster's Applications changes or is next due. With
`moves.nudge`, Ballast hurries that along with a nudge, which asks an Application to refresh. The
former pod may answer the nudge from what is left in its queue, and then stores an error, since it
no longer has the cluster. Such a "disowned" Application is nudged again, a few times at most.
"""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.argocd import heard
from ballast.decide.clusters import Clusters
from ballast.decide.inputs import Inputs
from ballast.model.decision import NOTHING, Findings, cluster_problem, merged, wake_at, watch
from ballast.model.messages import some, timestamp
from ballast.model.problems import Cause
from ballast.model.snapshot import Cluster, Sample, Scrape
from ballast.model.state import Handover

# The first nudge waits this long. The new pod sees the Secret and the Application through separate
# watches, and must see the Secret first.
_NUDGE_DELAY_SECONDS = 3
# The wait before the second nudge, which doubles for each later one.
_RENUDGE_SECONDS = 10
_MAX_RENUDGES = 3


class Handovers(Struct, frozen=True):
    """How far the clusters' last moves have got."""

    # By server: the handovers that this decision confirms or nudges, and those still unconfirmed.
    advanced: Mapping[str, Handover]
    unconfirmed: Mapping[str, Handover]
    # The servers that are still unconfirmed after `moves.confirmSeconds`.
    overdue: frozenset[str]
    # The Applications to refresh, as namespace/name.
    nudges: tuple[str, ...]
    # How long each newly confirmed handover took.
    seconds: tuple[float, ...]
    findings: Findings


def follow_handovers(inputs: Inputs, clusters: Clusters) -> Handovers:
    """Return which moves are now confirmed or overdue, and which Applications to nudge."""
    now = inputs.now
    scrapes = heard(inputs.snapshot)
    advanced, unconfirmed = {}, {}
    overdue, seconds, findings = [], [], []
    nudges: list[str] = []
    for server, each in clusters.by_server.items():
        if not (handover := each.record.handover):
            continue
        cluster = each.cluster
        # A confirmed move still matters if it cut a sync short, or left an error behind.
        if handover.confirmed and not handover.during_sync and not cluster.tally.disowned:
            continue
        if not handover.confirmed and _taken_over(cluster, handover, scrapes):
            handover = advanced[server] = replace(handover, confirmed=True, confirmed_at=now)
            seconds.append(max(0, now - handover.at))

        due, nudging = _due_nudges(inputs, cluster, handover)
        if due:
            renudges = handover.renudges + (1 if handover.nudged else 0)
            handover = replace(handover, nudged=True, nudged_at=now, renudges=renudges)
            advanced[server] = handover
            nudges += due
            if cluster.tally.disowned:
                findings.append(wake_at(now + _RENUDGE_SECONDS))

        deadline = handover.at + inputs.spec.moves.confirm_seconds
        findings += [nudging, _explain(cluster, handover, late=now >= deadline)]
        if now < deadline and (handover.during_sync or not handover.confirmed):
            findings.append(wake_at(deadline))
        if not handover.confirmed:
            unconfirmed[server] = handover
            findings.append(watch(server))
            if now >= deadline:
                overdue.append(server)
    return Handovers(
        advanced, unconfirmed, frozenset(overdue), tuple(nudges), tuple(seconds), merged(findings)
    )


def _taken_over(cluster: Cluster, handover: Handover, scrapes: Mapping[int, Scrape]) -> bool:
    """Return whether the Applications' status or the pods' metrics show the new pod at work."""
    server, tally = cluster.server, cluster.tally
    if not tally.apps or tally.compared_at > handover.after:
        return True
    # A pod claims a cluster the moment that the Secret changes. Only its cache shows work.
    samples = {number: s.sample for number, s in scrapes.items() if s.at > handover.at}
    new = samples.pop(handover.to, Sample())
    still_claimed = any(server in sample.claimed for sample in samples.values())
    return server in new.claimed and server in new.cached and not still_claimed


def _due_nudges(
    inputs: Inputs, cluster: Cluster, handover: Handover
) -> tuple[tuple[str, ...], Findings]:
    """Return the Applications to refresh now, or else when to do so, or advice to do it by hand."""
    tally = cluster.tally
    may_nudge = inputs.spec.moves.nudge and inputs.spec.writes
    if may_nudge and not handover.nudged and (tally.disowned or not handover.confirmed):
        due_at = handover.at + _NUDGE_DELAY_SECONDS
    elif may_nudge and tally.disowned and handover.renudges < _MAX_RENUDGES:
        due_at = handover.nudged_at + _RENUDGE_SECONDS * 2**handover.renudges
    elif tally.disowned:
        message = (
            f"its former shard left a ComparisonError on {some(tally.disowned)}. The next "
            "refresh clears it, which `argocd app get --refresh` brings about now."
        )
        return (), cluster_problem(Cause.STALE_ERROR, cluster, message, advice=True)
    else:
        return (), NOTHING
    if inputs.now < due_at:
        return (), wake_at(due_at)
    cheapest_witness = tally.examples[:1] if tally.witnesses else ()
    return tally.disowned or cheapest_witness, NOTHING


def _explain(cluster: Cluster, handover: Handover, late: bool) -> Findings:
    """Return the problem of an overdue handover or, until it is `late`, of a move during a sync."""
    move = f"moved to shard {handover.to} at {timestamp(handover.at)}"
    if late and not handover.confirmed:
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
