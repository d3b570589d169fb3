"""Whether the variable may be held above the replicas, and what to tell of that."""

from ballast.model.findings import NOTHING, Findings, problem
from ballast.model.names import LOCAL_SERVER, REPLICAS_VARIABLE
from ballast.model.placement import Algorithm
from ballast.model.policy import ScalingMode
from ballast.model.problems import Cause
from ballast.model.snapshot import Snapshot
from ballast.model.words import some
from ballast.planning.decide.clusters.assess import Clusters
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.scaling.preconditions import cannot_be_recorded
from ballast.planning.decide.shards.topology import Topology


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
