"""Whether the new owner has taken a moved cluster over, and whether anyone reconciles it."""

import math
from collections.abc import Mapping

from msgspec import Struct

from ballast.model.findings import Findings, cluster_problem, merged, wake_at, watch
from ballast.model.health import Sample, Scrape
from ballast.model.problems import Cause
from ballast.model.snapshot import Cluster
from ballast.model.state import Handover
from ballast.model.words import timestamp
from ballast.planning.decide.clusters.assess import Assessed, Clusters
from ballast.planning.decide.clusters.claims import fresh_scrapes
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.shards.health import Shards

# The new owner sees the Secret and the Application through watches that are not ordered.
NUDGE_DELAY_SECONDS = 3
# A healthy handover can take two of Argo CD's periods.
STALL_PERIODS = 3


class Handovers(Struct, frozen=True):
    # By server: those that this decision confirms or nudges, and those that stay unconfirmed.
    advanced: Mapping[str, Handover]
    unconfirmed: Mapping[str, Handover]
    overdue: frozenset[str]
    # The clusters that nobody reconciles. None where Argo CD has no timer to tell it by.
    stalled: Mapping[str, bool | None]
    # Applications to refresh, and how long each newly confirmed handover took.
    nudges: tuple[str, ...]
    seconds: tuple[float, ...]
    findings: Findings


class _Awaited(Struct, frozen=True):
    nudge: bool
    overdue: bool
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


def _await(inputs: Inputs, cluster: Cluster, handover: Handover) -> _Awaited:
    moves, now, findings = inputs.spec.moves, inputs.now, watch(cluster.server)
    nudge = moves.nudge and inputs.spec.writes and not handover.nudged
    if nudge and now < (nudge_at := handover.at + NUDGE_DELAY_SECONDS):
        nudge, findings = False, findings + wake_at(nudge_at)
    if now < (overdue_at := handover.at + moves.confirm_seconds):
        return _Awaited(nudge, False, findings + wake_at(overdue_at))
    message = (
        f"no Application of {cluster.name} has been reconciled since it moved to shard "
        f"{handover.to} at {timestamp(handover.at)}. Check that pod's log, and that it can "
        "reach the cluster."
    )
    return _Awaited(
        nudge, True, findings + cluster_problem(Cause.HANDOVER_OVERDUE, cluster, message)
    )


def _explain_stall(assessed: Assessed) -> Findings:
    cluster, reconciled_at = assessed.cluster, assessed.cluster.tally.reconciled_at
    since = f"since {timestamp(reconciled_at)}" if reconciled_at else "yet"
    where = "its data.shard" if assessed.applied is None else f"the pod of shard {assessed.applied}"
    message = (
        f"{cluster.name} is stalled: none of its Applications has been reconciled {since}. "
        f"Check {where}."
    )
    return cluster_problem(Cause.STALLED, cluster, message) + watch(cluster.server)


def follow_handovers(inputs: Inputs, shards: Shards, clusters: Clusters) -> Handovers:
    argo, now, scrapes = inputs.snapshot.argo, inputs.now, fresh_scrapes(inputs, shards)
    patience, next_stall = STALL_PERIODS * argo.reconcile_seconds + argo.jitter_seconds, math.inf
    advanced, unconfirmed, overdue, nudges, seconds, findings = {}, {}, [], [], [], []
    stalled: dict[str, bool | None] = {}
    for server, each in clusters.by_server.items():
        cluster, handover, tally = each.cluster, each.record.handover, each.cluster.tally
        if handover is None or handover.confirmed:
            pass
        elif _taken_over(cluster, handover, scrapes):
            advanced[server] = handover.as_confirmed()
            seconds.append(max(0, now - handover.at))
        else:
            unconfirmed[server], awaited = handover, _await(inputs, cluster, handover)
            findings.append(awaited.findings)
            if awaited.nudge:
                advanced[server] = handover.as_nudged()
                nudges.append(tally.examples[0])
            if awaited.overdue:
                overdue.append(server)

        if tally.apps and not argo.reconcile_seconds:
            stalled[server] = None
        elif tally.apps and (last := tally.reconciled_at or tally.created_at):
            if now >= (stalls_at := last + patience):
                stalled[server] = True
                findings.append(_explain_stall(each))
            elif stalls_at < next_stall:
                next_stall = stalls_at
    return Handovers(
        advanced,
        unconfirmed,
        frozenset(overdue),
        stalled,
        tuple(nudges),
        tuple(seconds),
        merged([*findings, wake_at(next_stall)]),
    )
