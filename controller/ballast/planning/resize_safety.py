"""What rules a resize out, and what must happen before its patch. "" means nothing."""

from collections.abc import Sequence

from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.report import Hold
from ballast.model.snapshot import Controller
from ballast.model.state import Change
from ballast.model.words import counted, some
from ballast.planning.argocd.owners import Fallback
from ballast.planning.health import Shards
from ballast.planning.turn import Case, Turn

UNWRITABLE = (Hold.NO_SECRET, Hold.IMMUTABLE, Hold.UNMANAGED, Hold.CONTESTED, Hold.CONFLICT)


def workload_obstacle(controller: Controller) -> str:
    workload, resource = controller.workload, controller.resource
    if controller.dynamic:
        return (
            "with dynamic distribution, pods keep the count that they started with. Scale and "
            "restart them yourself, or use a StatefulSet"
        )
    if workload.ref.kind != "StatefulSet":
        return "a Deployment's pods have no shard numbers. Use a StatefulSet"
    if controller.one_identity:
        return "ARGOCD_CONTROLLER_SHARD gives every pod the same shard. Remove it"
    if not controller.literal:
        return f"{REPLICAS_VARIABLE} comes from valueFrom or envFrom. Make it a literal"
    if not workload.rolls_itself:
        return f"{workload.ref} is updated OnDelete or by partition. Use a plain RollingUpdate"
    if controller.count != workload.replicas:
        return f"{REPLICAS_VARIABLE} and the replica count differ. Set both to one number"
    if workload.owner and resource is None:
        return f"ArgoCD {workload.owner} cannot be read. Give Ballast the right to watch it"
    if resource and resource.obstacle:
        return f"in {resource.ref}, {resource.obstacle}"
    return ""


def _unwritable(turn: Turn, case: Case) -> bool:
    refusal = turn.snapshot.refusals.get(case.cluster.server)
    if case.need is Change.PIN and refusal and refusal.definite:
        return True
    # One that is being released is about to be left to Argo CD's algorithm.
    return case.hold in UNWRITABLE and not case.need


def cluster_obstacle(turn: Turn, cases: Sequence[Case], source: int, to: int) -> str:
    """While pods believe two counts, a cluster has one owner only if both give the same."""
    after = Fallback(turn.snapshot, to, to)
    changing, departing = range(min(source, to), max(source, to)), range(to, source)
    displaced, pinned = [], []
    for case in cases:
        cluster, allowed = case.cluster, case.settings.allowed_shards
        if _unwritable(turn, case):
            # Argo CD may go by any one of a server's Secrets.
            named = any(secret.shard in changing for secret in cluster.secrets)
            if named or after.owner(cluster) != case.applied:
                displaced.append(cluster.name)
        elif (case.hold and case.target in departing) or (allowed and min(allowed) in departing):
            pinned.append(cluster.name)
    if displaced:
        return (
            f"{some(displaced)} cannot be pinned and would change owner. Give each a Secret "
            "that Ballast manages and may write"
        )
    if pinned:
        return f"a pin or hold keeps {some(pinned)} on a departing shard. Remove it"
    if turn.drains.issuperset(range(to)):
        return "every shard that would remain is drained. Undo one of those drains"
    if not turn.spec.moves.max_per_interval and any(c.applied in departing for c in cases):
        return "spec.moves.maxPerInterval is 0, so no shard can be drained. Raise it"
    return ""


def unfinished(cases: Sequence[Case], shards: Shards, to: int) -> str:
    # A StatefulSet does not roll past an unready pod. It removes one, but not two.
    unready = [str(shard.number) for shard in shards.each if not shard.ready]
    if len(unready) > 1 or not all(shard.ready for shard in shards.each[:to]):
        return f"shard {some(unready)} must be ready"
    if staying := [case.cluster.name for case in cases if (case.applied or 0) >= to]:
        return f"{some(staying)} must leave the departing shards"
    if unwritten := sum(bool(case.need or case.memory.intent) for case in cases):
        return f"the shard of {counted(unwritten, 'cluster')} must be written"
    departing = range(to, len(shards.each))
    unconfirmed = [
        case.cluster.name
        for case in cases
        if (handover := case.memory.handover) and case.unconfirmed and handover.source in departing
    ]
    return f"the handover of {some(unconfirmed)} must be confirmed" if unconfirmed else ""
