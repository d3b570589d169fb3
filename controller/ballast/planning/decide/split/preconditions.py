"""What must hold before an Application is given to any shard but its cluster's home."""

from collections.abc import Iterator

from ballast.model.report import Restriction
from ballast.model.snapshot import Controller, Snapshot
from ballast.model.split import OWNER, PRESERVED, Sharing
from ballast.model.words import some
from ballast.planning.decide.clusters.assess import Assessed


def homeless(sharing: Sharing) -> str:
    return f"its home, shard {sharing.home}, does not exist. Add shards, or choose another home"


def _of_the_secret(assessed: Assessed, sharing: Sharing, has_home: bool) -> Iterator[str]:
    secrets = assessed.cluster.secrets
    if len(secrets) != 1:
        yield f"it has {len(secrets)} Secrets. Give it exactly one"
    elif has_home and secrets[0].shard != sharing.home:
        free = assessed.restriction in (None, Restriction.PINNED)
        remedy = "Ballast moves it there" if free else f"Set its data.shard to {sharing.home}"
        yield f"its Secret does not name its home, shard {sharing.home}. {remedy}"


def _of_the_pods(controller: Controller, sharing: Sharing) -> Iterator[str]:
    """The template counts too, since its next pod may start at any time."""
    runs = [
        (member.pod.name, member.pod.container.sidecar, member.shard) for member in controller.pods
    ]
    runs.append((str(controller.workload.ref), controller.workload.container.sidecar, None))
    if lacking := [name for name, sidecar, _ in runs if sidecar is None]:
        yield f"the sidecar is missing from {some(lacking)}. `ballast split` prints how to add it"
    for name, sidecar, shard in runs:
        if sidecar is None:
            continue
        if sidecar.defect:
            yield f"in {name}, {sidecar.defect}"
        elif sharing not in sidecar.sharings:
            yield (
                f"the sidecar of {name} lacks --split={sharing}. Once no Application is away from "
                "home, give it that in place of any other for this cluster"
            )
        elif shard is not None and sidecar.shard not in (None, str(shard)):
            yield f"the sidecar of {name} takes itself for another shard. Remove its --shard"


def obstacles(
    snapshot: Snapshot, assessed: Assessed, sharing: Sharing, count: int
) -> Iterator[str]:
    """Ballast has halted already on a version that is known not to work."""
    controller = snapshot.controller
    if controller is None or controller.workload.ref.kind != "StatefulSet":
        yield "only a StatefulSet's pods keep their shard numbers. Run the controller as one"
        return
    if (home := snapshot.splits[sharing.server][0]) != sharing.home:
        yield (
            f"its sidecars have shard {home} for its home. Once no Application is away from there, "
            "remove the sidecar, wait for the Secret to name the new home, and add it again"
        )
    of_the_pods = list(_of_the_pods(controller, sharing))
    if min(sharing.shards) >= count or (sharing.home >= count and of_the_pods):
        yield homeless(sharing)
    # Sidecars that agree hide a missing home's Applications from every pod, so those fail over.
    yield from _of_the_secret(assessed, sharing, sharing.home < count)
    yield from of_the_pods
    generated = any(app.generated for app in snapshot.shared[sharing.server].values())
    if generated and not snapshot.argo.preserves_owners:
        yield (
            f"ApplicationSets own some of its Applications, and would strip {OWNER}. Add it to "
            f"{PRESERVED} in argocd-cmd-params-cm, and restart the ApplicationSet controller"
        )
