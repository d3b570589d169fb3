"""One step of a resize, and how to tell how far the controller has come."""

import math

from msgspec import Struct
from msgspec.structs import replace

from ballast.model.conditions import Condition, Resizing, condition
from ballast.model.decision import Scale
from ballast.model.findings import Findings
from ballast.model.names import REPLICAS_VARIABLE
from ballast.model.objects import ArgoResource, Workload
from ballast.model.snapshot import Controller
from ballast.model.state import PendingResize, Phase, Resize
from ballast.model.words import counted
from ballast.planning.decide.clusters.assess import Clusters
from ballast.planning.decide.clusters.handover import Handovers
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.scaling.recommend import Sizing
from ballast.planning.decide.shards.health import Shards
from ballast.planning.decide.shards.topology import Topology
from ballast.planning.decide.split.units import Units
from ballast.planning.decide.targets import Targets

# A patch with no answer may land until the API server's own request timeout.
IN_FLIGHT_SECONDS = 60
BEFORE_PATCH = (Phase.PREPARING, Phase.WAITING_FOR_SYNCS)


class ResizeStep(Struct, frozen=True):
    recommended: int
    pending: PendingResize | None
    resize: Resize | None
    # None unless the policy asks for Auto.
    condition: Condition | None
    scale: Scale | None
    # A drain for the resize starts or ends, so the targets must be worked out again.
    plan_is_stale: bool
    findings: Findings

    def at(self, resize: Resize | None) -> "ResizeStep":
        return replace(self, resize=resize)

    def wanting(self, pending: PendingResize | None) -> "ResizeStep":
        return replace(self, pending=pending)

    def finding(self, findings: Findings) -> "ResizeStep":
        return replace(self, findings=self.findings + findings)

    def saying(self, reason: Resizing, message: str) -> "ResizeStep":
        return replace(self, condition=condition(reason, message))

    def replanning(self) -> "ResizeStep":
        return replace(self, plan_is_stale=True)


class Scene(Struct, frozen=True):
    inputs: Inputs
    topology: Topology
    shards: Shards
    clusters: Clusters
    handovers: Handovers
    targets: Targets
    units: Units
    sizing: Sizing
    ceiling_obstacle: str


def patched_object(controller: Controller) -> ArgoResource | Workload:
    return controller.resource or controller.workload


def _asked(controller: Controller) -> tuple[int | None, int | None]:
    """The replicas and the variable that the patched object asks for."""
    if controller.resource:
        return controller.resource.shards, controller.resource.shards
    return controller.workload.replicas, controller.count


def is_patched(controller: Controller, resize: Resize) -> bool:
    return _asked(controller) == (resize.to, resize.variable)


def is_at_rest(scene: Scene, controller: Controller) -> bool:
    """It asks for the count that there is, and does not contradict itself."""
    topology = scene.topology
    return _asked(controller) == (topology.desired, topology.ceiling or topology.desired)


def restarts_pods(controller: Controller, resize: Resize) -> bool:
    return controller.count != resize.variable


def described(resize: Resize, resizing: str, setting: str) -> str:
    if resize.source == resize.to:
        return f"{setting} {REPLICAS_VARIABLE} to {resize.variable}"
    return f"{resizing} from {resize.source} to {counted(resize.to, 'shard')}"


def in_flight_until(inputs: Inputs, resize: Resize | None) -> float:
    """Until then the count may be about to change, so the departing shards must stay empty."""
    controller = inputs.snapshot.controller
    if resize is None or resize.phase not in (Phase.PATCHING, Phase.ROLLING_OUT):
        return 0
    if resize.phase is Phase.ROLLING_OUT and controller and controller.workload.owner:
        # argocd-operator may pass the count on at any time.
        revoked = controller.resource and controller.resource.shards != resize.to
        if controller.workload.replicas == resize.source and not revoked:
            return math.inf
    return resize.since + IN_FLIGHT_SECONDS


def only_sheds_unready_pods(scene: Scene, controller: Controller, to: int, variable: int) -> bool:
    """Going to that count undoes a scale-up that has not finished, and restarts no other pod."""
    ready = {member.shard: member.count for member in controller.pods if member.pod.ready}
    return (
        is_at_rest(scene, controller)
        and all(ready.get(shard) == variable for shard in range(to))
        and any(shard not in ready for shard in range(to, scene.topology.desired))
    )
