"""Whether the new owner has taken a moved cluster over, and nudging it until it has."""

from collections.abc import Mapping

from msgspec import Struct

from ballast.decide.argocd import heard
from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.inputs import Inputs
from ballast.model.decision import NOTHING, Findings, cluster_problem, merged, wake_at, watch
from ballast.model.messages import some, timestamp
from ballast.model.problems import Cause
from ballast.model.snapshot import Cluster, Sample, Scrape
from ballast.model.state import Handover

# The new owner sees the Secret and the Application through watches that are not ordered.
NUDGE_DELAY_SECONDS = 3
# The former owner may answer a nudge too, from what is left in its queue, and store an error.
RENUDGE_SECONDS, MAX_RENUDGES = 10, 3


class Handovers(Struct, frozen=True):
    # By server: those that this decision confirms or nudges, and those that stay unconfirmed.
    advanced: Mapping[str, Handover]
    unconfirmed: Mapping[str, Handover]
    overdue: frozenset[str]
    # Applications to refresh, and how long each newly confirmed handover took.
    nudges: tuple[str, ...]
    seconds: tuple[float, ...]
    findings: Findings


def _taken_over(cluster: Cluster, handover: Handover, scrapes: Mapping[int, Scrape]) -> bool:
    server, tally = cluster.server, cluster.tally
    if not tally.apps or tally.compared_at > handover.after:
        return True
    # A pod claims a cluster the moment that the Secret changes. Only its cache shows work.
    samples = {number: s.sample for number, s in scrapes.items() if s.at > handover.at}
    new = samples.pop(handover.to, Sample())
    still_claimed = any(server in sample.claimed for sample in samples.values())
    return server in new.claimed and server in new.cached and not still_claimed


def _nudges(
    inputs: Inputs, cluster: Cluster, handover: Handover
) -> tuple[tuple[str, ...], Findings]:
    """The Applications to refresh now."""
    tally, may = cluster.tally, inputs.spec.moves.nudge and inputs.spec.writes
    if may and not handover.nudged and (tally.disowned or not handover.confirmed):
        due = handover.at + NUDGE_DELAY_SECONDS
        wanted = tally.disowned or (tally.examples[:1] if tally.witnesses else ())
    elif may and tally.disowned and handover.renudges < MAX_RENUDGES:
        due, wanted = handover.nudged_at + RENUDGE_SECONDS * 2**handover.renudges, tally.disowned
    elif tally.disowned:
        message = (
            f"its former shard left a ComparisonError on {some(tally.disowned)}. The next "
            "refresh clears it, which `argocd app get --refresh` brings about now."
        )
        return (), cluster_problem(Cause.STALE_ERROR, cluster, message, advice=True)
    else:
        return (), NOTHING
    return ((), wake_at(due)) if inputs.now < due else (wanted, NOTHING)


def _explain_handover(cluster: Cluster, handover: Handover, overdue: bool) -> Findings:
    move = f"moved to shard {handover.to} at {timestamp(handover.at)}"
    if overdue and not handover.confirmed:
        message = (
            f"no Application of {cluster.name} has been reconciled since it {move}. Check that "
            "pod's log, and that it can reach the cluster."
        )
        return cluster_problem(Cause.HANDOVER_OVERDUE, cluster, message)
    if handover.during_sync and not overdue:
        message = (
            f"{cluster.name} {move} during a sync, which had outlasted spec.moves.syncWaitSeconds. "
            "Check that the sync ended well, and run it again if not."
        )
        return cluster_problem(Cause.MOVED_DURING_SYNC, cluster, message)
    return NOTHING


def _is_followed(each: AssessedCluster) -> bool:
    handover = each.record.handover
    return bool(
        handover and (not handover.confirmed or handover.during_sync or each.cluster.tally.disowned)
    )


def follow_handovers(inputs: Inputs, clusters: Clusters) -> Handovers:
    now, scrapes = inputs.now, heard(inputs.snapshot)
    advanced, unconfirmed, overdue, seconds, findings = {}, {}, [], [], []
    nudges: list[str] = []
    for each in filter(_is_followed, clusters):
        cluster, handover, tally = each.cluster, each.record.handover, each.cluster.tally
        server = cluster.server
        assert handover
        if not handover.confirmed and _taken_over(cluster, handover, scrapes):
            handover = advanced[server] = handover.as_confirmed()
            seconds.append(max(0, now - handover.at))
        wanted, nudging = _nudges(inputs, cluster, handover)
        if wanted:
            handover = advanced[server] = handover.as_nudged(now)
            nudges += wanted
        late = now >= (deadline := handover.at + inputs.spec.moves.confirm_seconds)
        findings += [nudging, _explain_handover(cluster, handover, late)]
        if not late and (handover.during_sync or not handover.confirmed):
            findings.append(wake_at(deadline))
        if wanted and tally.disowned:
            findings.append(wake_at(now + RENUDGE_SECONDS))
        if not handover.confirmed:
            unconfirmed[server] = handover
            findings.append(watch(server))
            overdue += [server] if late else []
    return Handovers(
        advanced, unconfirmed, frozenset(overdue), tuple(nudges), tuple(seconds), merged(findings)
    )
