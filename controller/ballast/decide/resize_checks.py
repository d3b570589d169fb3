"""Whether the variable may be held above the replicas, and what to tell of that."""

from ballast.decide.applications import ApplicationPlan
from ballast.decide.argocd import Owners
from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.handover import Handovers
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.targets import Targets
from ballast.decide.topology import Topology
from ballast.model.decision import NOTHING, Findings, problem
from ballast.model.messages import counted, some
from ballast.model.names import LOCAL_SERVER, REPLICAS_VARIABLE
from ballast.model.placement import Algorithm
from ballast.model.policy import ScalingMode
from ballast.model.problems import Cause
from ballast.model.snapshot import Controller, Snapshot
from ballast.model.state import Change, Resize


def workload_obstacle(controller: Controller, held: bool = False, restarts: bool = True) -> str:
    """`held`: the variable is at a ceiling. `restarts`: it has to change."""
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
    if restarts and not controller.literal:
        return f"{REPLICAS_VARIABLE} comes from valueFrom or envFrom. Make it a literal"
    if restarts and not workload.rolls_itself:
        return f"{workload.ref} is updated OnDelete or by partition. Use a plain RollingUpdate"
    if controller.count != workload.replicas and not held:
        return f"{REPLICAS_VARIABLE} and the replica count differ. Set both to one number"
    if workload.owner and resource is None:
        return f"ArgoCD {workload.owner} cannot be read. Give Ballast the right to watch it"
    if resource and resource.obstacle:
        return f"in {resource.ref}, {resource.obstacle}"
    return ""


def cannot_be_recorded(inputs: Inputs, assessed: AssessedCluster) -> bool:
    refusal = inputs.snapshot.refusals.get(assessed.cluster.server)
    if assessed.required_write is Change.RECORD and refusal and refusal.definite:
        return True
    # One that is being released is about to be left to Argo CD's algorithm.
    restriction = assessed.restriction
    return restriction is not None and restriction.unwritable and not assessed.required_write


def cluster_obstacle(
    inputs: Inputs,
    shards: Shards,
    clusters: Clusters,
    targets: Targets,
    resize: Resize,
    restarts: bool,
) -> str:
    """While pods believe two counts, a cluster has one owner only if both give the same."""
    source, to = resize.source, resize.to
    if to > source and not restarts:
        return ""
    after = Owners(inputs.snapshot, resize.variable, to)
    changing, departing = range(min(source, to), max(source, to)), range(to, source)
    controller, displaced, kept, orphaned = inputs.snapshot.controller, [], [], False
    leaves_ceiling = controller and (controller.count or 0) > source and resize.variable == to
    for each in clusters:
        cluster, allowed = each.cluster, each.settings.allowed_shards
        if cannot_be_recorded(inputs, each):
            orphaned |= each.applied is None or each.owner.guessed
            # Argo CD may go by any one of a server's Secrets.
            named = any(secret.shard in changing for secret in cluster.secrets)
            afterwards = after.of(cluster, ask=False)
            if (
                named
                or each.owner.guessed
                or afterwards.guessed
                or afterwards.shard != each.applied
            ):
                displaced.append(cluster.name)
        elif (each.restriction and targets.placement.shards.get(cluster.server) in departing) or (
            allowed and min(allowed) in departing
        ):
            kept.append(cluster.name)
    # Leaving the ceiling is the only way to give such an orphan an owner.
    if displaced and not (orphaned and leaves_ceiling):
        return (
            f"{some(displaced)} cannot be recorded in place and would change owner. Give each a "
            "Secret that Ballast manages and may write"
        )
    for cluster in inputs.snapshot.clusters:
        if inputs.snapshot.wished_splits.get(cluster.server, (0,))[0] in departing:
            return f"spec.split makes a departing shard the home of {cluster.name}. Choose another"
    if kept:
        return f"a pin or hold keeps {some(kept)} on a departing shard. Remove it"
    if shards.drains.by_people.issuperset(range(to)):
        return "every shard that would remain is drained. Undo one of those drains"
    if not inputs.spec.moves.max_per_interval and any(c.applied in departing for c in clusters):
        return "spec.moves.maxPerInterval is 0, so no shard can be drained. Raise it"
    return ""


def unfinished(
    inputs: Inputs,
    shards: Shards,
    clusters: Clusters,
    handovers: Handovers,
    application_plan: ApplicationPlan,
    to: int,
) -> str:
    # A StatefulSet does not roll past an unready pod. It removes one, but not two.
    present = [each for each in shards.each if each.pod or each.number < to]
    unready = [str(shard.number) for shard in present if not shard.ready]
    if len(unready) > 1 or not all(shard.ready for shard in shards.each[:to]):
        return f"shard {some(unready)} must be ready"
    if staying := [each.cluster.name for each in clusters if (each.applied or 0) >= to]:
        return f"{some(staying)} must leave the departing shards"
    for server, parts in application_plan.parts.items():
        leaving = [part for part in parts if to <= part.shard < len(shards.each)]
        if leaving and (any(p.apps for p in leaving) or any(p.unconfirmed for p in parts)):
            name = clusters.by_server[server].cluster.name
            return f"the members that stay must take over the Applications of {name}"
    if unwritten := sum(bool(each.required_write or each.record.intent) for each in clusters):
        return f"the shard of {counted(unwritten, 'cluster')} must be written"
    policy = inputs.snapshot.policy
    offers = policy.status.admission.shards if policy and policy.status.admission else ()
    if any(each.usable and each.shard >= to for each in offers):
        return "admission must stop handing out the departing shards"
    unconfirmed = [
        clusters.by_server[server].cluster.name
        for server, handover in handovers.unconfirmed.items()
        if to < len(shards.each) and handover.may_be_from(range(to, len(shards.each)))
    ]
    return f"the handover of {some(unconfirmed)} must be confirmed" if unconfirmed else ""


def _local_obstacle(snapshot: Snapshot) -> str:
    """Also while it is unused, since its first Application needs no new Secret."""
    argo, known = snapshot.argo, (*snapshot.clusters, *snapshot.unlisted)
    if argo.local_lingers or not any(c.server == LOCAL_SERVER and not c.secrets for c in known):
        return ""
    disproved = snapshot.state is not None and snapshot.state.disproved is argo.algorithm
    if argo.algorithm is Algorithm.CONSISTENT_HASHING:
        cause = "consistent hashing"
    elif disproved or not argo.algorithm_known:
        cause = "the pods' algorithm, which Ballast cannot see,"
    else:
        return ""
    return (
        f"{cause} may put the local cluster on a pod that does not exist. Give it a cluster "
        "Secret, or use the legacy algorithm"
    )


def ceiling_obstacle(inputs: Inputs, clusters: Clusters) -> str:
    """Under a ceiling, whatever has no shard in a Secret may hash to a missing pod."""
    controller = inputs.snapshot.controller
    if not inputs.spec.scaling.ceiling or controller is None:
        return ""
    if controller.dynamic:
        return "with dynamic distribution the pods do not read the variable. Use a StatefulSet"
    if controller.workload.owner:
        return (
            "argocd-operator sets the variable and the replicas from one field. Remove the ceiling"
        )
    if exposed := [
        each.cluster.name
        for each in clusters
        if each.cluster.secrets and not each.explicit and cannot_be_recorded(inputs, each)
    ]:
        return (
            f"Ballast may not write the shard of {some(exposed)}, which Argo CD may then put on a "
            "pod that does not exist. Give each a Secret that Ballast manages and may write"
        )
    return _local_obstacle(inputs.snapshot)


def explain_ceiling(inputs: Inputs, topology: Topology, obstacle: str) -> Findings:
    spec, controller = inputs.spec, inputs.snapshot.controller
    if not (ceiling := spec.scaling.ceiling) or controller is None:
        return NOTHING
    held = topology.ceiling == ceiling
    if obstacle:
        verdict = "is in effect, and is not safe" if held else "is refused"
        return problem(Cause.CEILING_REFUSED, inputs.policy, f"its ceiling {verdict}: {obstacle}.")
    if not held and not (spec.scaling.mode is ScalingMode.AUTO and spec.writes):
        message = (
            "its ceiling is not in effect. Once Ballast has recorded every cluster's shard, set "
            f"{REPLICAS_VARIABLE}={ceiling} in {controller.workload.ref}. With scaling mode Auto, "
            "Ballast does that."
        )
        return problem(Cause.CEILING_NOT_IN_EFFECT, inputs.policy, message, advice=True)
    if held and not spec.writes:
        message = (
            "its ceiling is in effect, and is not safe: while Ballast writes nothing, a cluster "
            "without a shard may get no owner. Let Ballast write, or first set "
            f"{REPLICAS_VARIABLE} to the replica count."
        )
        return problem(Cause.CEILING_REFUSED, inputs.policy, message)
    if not inputs.snapshot.admission:
        message = (
            "under its ceiling, a new cluster has no owner until Ballast gives it a shard, so new "
            "clusters depend on Ballast being up. The chart's value admission.enabled ends that."
        )
        return problem(Cause.ADMISSION_OFF, inputs.policy, message, advice=True)
    return NOTHING
