"""Judges whether a resize, or a ceiling, is safe. `resize.py` explains what makes them unsafe.

An obstacle is something that a person must remove, and no resize runs while there is one. A
precondition is something that Ballast's own work or the pods will meet, and the resize waits for
it. Each check returns its finding as a part of a message, or "" if it has none.

A `goal` is the patch that the resize would send. "The variable" is ARGOCD_CONTROLLER_REPLICAS.
"""

from ballast.decide.applications import ApplicationPlan
from ballast.decide.argocd import Owners
from ballast.decide.assessment import Assessment
from ballast.decide.clusters import AssessedCluster
from ballast.decide.sizing import Sizing
from ballast.model.decision import NOTHING, Findings, Scale, problem
from ballast.model.messages import counted, some
from ballast.model.names import LOCAL_SERVER, REPLICAS_VARIABLE
from ballast.model.placement import Algorithm
from ballast.model.policy import ScalingMode
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import Controller, Snapshot
from ballast.model.state import Change


def restarts_pods(goal: Scale) -> bool:
    """Return whether the patch changes the variable, which restarts every pod."""
    return goal.controller.count != goal.variable


def find_obstacle(assessment: Assessment, sizing: Sizing, goal: Scale) -> str:
    """Return the first obstacle to the goal, with its remedy."""
    controller, current = goal.controller, assessment.topology.desired
    restarts, held = restarts_pods(goal), bool(assessment.topology.ceiling)
    if cause := workload_obstacle(controller, held, sets_variable=restarts or not goal.ceiling):
        return cause
    if goal.shards == current and not restarts:
        return ""
    if any(each.reason is Cause.OUTDATED_CRD for each in assessment.inputs.snapshot.problems):
        return "the CRD is out of date, and may be hiding a part of spec.scaling. Upgrade it"
    if (restarts or controller.resource) and (cause := _ceiling_obstacle(assessment)):
        return cause
    if sizing.asked and goal.shards < min(current, sizing.least):
        if assessment.targets.question.killed:
            return "a pod was lately killed for memory. The resize starts once it has been well"
        least = counted(sizing.least, "shard")
        return f"the clusters' memory takes {least}. Raise the pods' limit first"
    if goal.shards > current and not restarts:
        # Adding pods under a ceiling takes no cluster from its owner.
        return ""
    return _owner_obstacle(assessment, goal) or _drain_obstacle(assessment, goal)


def workload_obstacle(controller: Controller, held: bool, sets_variable: bool) -> str:
    """Return why a patch would not resize this controller as it should.

    `held` says that the variable is at a ceiling, and so may differ from the replicas.
    `sets_variable` says that a resize has to change the variable, and so must roll the pods.
    """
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
    if sets_variable and not controller.literal:
        return f"{REPLICAS_VARIABLE} comes from valueFrom or envFrom. Make it a literal"
    if sets_variable and not workload.rolls_itself:
        return f"{workload.ref} is updated OnDelete or by partition. Use a plain RollingUpdate"
    if controller.count != workload.replicas and not held:
        return f"{REPLICAS_VARIABLE} and the replica count differ. Set both to one number"
    if workload.owner and resource is None:
        return f"ArgoCD {workload.owner} cannot be read. Give Ballast the right to watch it"
    if resource and resource.obstacle:
        return f"in {resource.ref}, {resource.obstacle}"
    return ""


def _cannot_be_recorded(snapshot: Snapshot, assessed: AssessedCluster) -> bool:
    """Return whether Ballast is unable to write the cluster's shard into its Secrets."""
    refusal = snapshot.refusals.get(assessed.cluster.server)
    if assessed.required_write is Change.RECORD and refusal and refusal.definite:
        return True
    # A cluster that is being released is judged after that write, which leaves it to Argo CD.
    restriction = assessed.restriction
    return restriction is not None and restriction.unwritable and not assessed.required_write


def _owner_obstacle(assessment: Assessment, goal: Scale) -> str:
    """Name the clusters that cannot be recorded, and that the resize may give another owner.

    While the pods go by two counts, such a cluster has one owner only if both counts give the same.
    """
    snapshot, current = assessment.inputs.snapshot, assessment.topology.desired
    unrecorded = [each for each in assessment.clusters if _cannot_be_recorded(snapshot, each)]
    leaves_ceiling = (goal.controller.count or 0) > current and goal.variable == goal.shards
    if leaves_ceiling and any(each.applied is None or each.owner.guessed for each in unrecorded):
        # One of them may be an orphan, and only leaving the ceiling can give it an owner.
        return ""
    owners_after = Owners(snapshot, goal.variable, goal.shards)
    added_or_removed = range(min(current, goal.shards), max(current, goal.shards))
    displaced = []
    for each in unrecorded:
        # Argo CD may go by any one of a server's Secrets.
        named = any(secret.shard in added_or_removed for secret in each.cluster.secrets)
        after = owners_after.of(each.cluster, ask=False)
        if named or each.owner.guessed or after.guessed or after.shard != each.applied:
            displaced.append(each.cluster.name)
    if not displaced:
        return ""
    return (
        f"{some(displaced)} cannot be recorded in place and would change owner. Give each a "
        "Secret that Ballast manages and may write"
    )


def _drain_obstacle(assessment: Assessment, goal: Scale) -> str:
    """Return why the departing shards cannot be emptied onto the remaining ones."""
    snapshot, clusters = assessment.inputs.snapshot, assessment.clusters
    departing = range(goal.shards, assessment.topology.desired)
    for cluster in snapshot.clusters:
        # The first member of a shared cluster is its home.
        if snapshot.wanted_members.get(cluster.server, (0,))[0] in departing:
            return f"spec.split makes a departing shard the home of {cluster.name}. Choose another"
    kept = []
    for each in clusters:
        target = assessment.targets.placement.shards.get(each.cluster.server)
        allowed = each.settings.allowed_shards
        held = each.restriction and target in departing
        confined = allowed and min(allowed) in departing
        if (held or confined) and not _cannot_be_recorded(snapshot, each):
            kept.append(each.cluster.name)
    if kept:
        return f"a pin or hold keeps {some(kept)} on a departing shard. Remove it"
    if assessment.shards.drains.by_people.issuperset(range(goal.shards)):
        return "every shard that would remain is drained. Undo one of those drains"
    budget = assessment.inputs.spec.moves.max_per_interval
    if not budget and any(each.applied in departing for each in clusters):
        return "spec.moves.maxPerInterval is 0, so no shard can be drained. Raise it"
    return ""


def unmet_precondition(assessment: Assessment, applications: ApplicationPlan, goal: Scale) -> str:
    """Return the first thing that has yet to happen before the patch is safe to send."""
    shards, clusters, to = assessment.shards.each, assessment.clusters, goal.shards
    departing = range(to, len(shards))
    # A StatefulSet does not roll past an unready pod. It removes one, but not two.
    present = [shard for shard in shards if shard.pod or shard.number < to]
    unready = [str(shard.number) for shard in present if not shard.ready]
    if len(unready) > 1 or not all(shard.ready for shard in shards[:to]):
        return f"shard {some(unready)} must be ready"
    if staying := [each.cluster.name for each in clusters if (each.applied or 0) >= to]:
        return f"{some(staying)} must leave the departing shards"
    for server, parts in applications.parts.items():
        leaving = [part for part in parts if part.shard in departing]
        if leaving and (any(p.apps for p in leaving) or any(p.unconfirmed for p in parts)):
            name = clusters.by_server[server].cluster.name
            return f"the members that stay must take over the Applications of {name}"
    if unwritten := sum(bool(each.required_write or each.record.intent) for each in clusters):
        return f"the shard of {counted(unwritten, 'cluster')} must be written"
    policy = assessment.inputs.snapshot.policy
    offers = policy.status.admission.shards if policy and policy.status.admission else ()
    if any(each.usable and each.shard >= to for each in offers):
        return "admission must stop handing out the departing shards"
    unconfirmed = [
        clusters.by_server[server].cluster.name
        for server, handover in assessment.handovers.unconfirmed.items()
        if departing and handover.may_be_from(departing)
    ]
    return f"the handover of {some(unconfirmed)} must be confirmed" if unconfirmed else ""


def manifest_caution(assessment: Assessment) -> Problem | None:
    """Return advice if Ballast may resize a controller whose count a manifest sets too."""
    controller, mode = assessment.inputs.snapshot.controller, assessment.inputs.spec.scaling.mode
    if not (controller and (workload := controller.workload).installer) or mode != ScalingMode.AUTO:
        return None
    message = (
        f"the field manager {workload.installer} applies it. After a resize, an upgrade or a "
        "rollback with another count fails half done, or undoes the resize. Give each upgrade the "
        "live count, unless Argo CD applies it and ignores the count: see docs/guides/scaling.md."
    )
    return Problem(Cause.COUNT_IN_MANIFEST, workload.ref, message, advice=True)


def explain_ceiling(assessment: Assessment) -> Findings:
    """Return the problem with the policy's ceiling, if it is unsafe or not yet in effect."""
    inputs, spec = assessment.inputs, assessment.inputs.spec
    ceiling, controller = spec.scaling.ceiling, inputs.snapshot.controller
    if not ceiling or controller is None:
        return NOTHING
    held = assessment.topology.ceiling == ceiling
    if obstacle := _ceiling_obstacle(assessment):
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


def _ceiling_obstacle(assessment: Assessment) -> str:
    """Return why the policy's ceiling cannot work, or may leave some cluster without a pod."""
    snapshot, controller = assessment.inputs.snapshot, assessment.inputs.snapshot.controller
    if not assessment.inputs.spec.scaling.ceiling or controller is None:
        return ""
    if controller.dynamic:
        return "with dynamic distribution the pods do not read the variable. Use a StatefulSet"
    if controller.workload.owner:
        return (
            "argocd-operator sets the variable and the replicas from one field. Remove the ceiling"
        )
    if exposed := [
        each.cluster.name
        for each in assessment.clusters
        if each.cluster.secrets and not each.explicit and _cannot_be_recorded(snapshot, each)
    ]:
        return (
            f"Ballast may not write the shard of {some(exposed)}, which Argo CD may then put on a "
            "pod that does not exist. Give each a Secret that Ballast manages and may write"
        )
    return _local_obstacle(snapshot)


def _local_obstacle(snapshot: Snapshot) -> str:
    """Return why a ceiling may orphan the local cluster, if that has no Secret to name a shard.

    The legacy and round-robin algorithms put it on shard 0, whatever the count. Under any other,
    it is in danger even while it is unused, since its first Application needs no new Secret.
    """
    argo, known = snapshot.argo, (*snapshot.clusters, *snapshot.unlisted)
    if argo.local_lingers or not any(c.server == LOCAL_SERVER and not c.secrets for c in known):
        return ""
    # The pods' metrics have shown that they do not run the algorithm that their settings name.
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
