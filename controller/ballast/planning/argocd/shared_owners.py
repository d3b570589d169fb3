"""Which pods run a shared cluster's Applications, by the sidecars that they really have."""

from collections import Counter
from collections.abc import Iterator

from ballast.model.objects import Pod
from ballast.model.snapshot import Cluster, Snapshot
from ballast.model.split import Sharing


def sharing_in(pod: Pod, server: str) -> Sharing | None:
    sidecar = pod.container.sidecar
    sharings = sidecar.sharings if sidecar and not sidecar.defect else ()
    return next((each for each in sharings if each.server == server), None)


def name_in_argocd(cluster: Cluster) -> str:
    return cluster.secrets[-1].cluster_name if cluster.secrets else cluster.name


def _runners(
    snapshot: Snapshot, cluster: Cluster, applied: int, annotation: str | None
) -> Iterator[int]:
    for member in snapshot.pods:
        number, sharing = member.shard, sharing_in(member.pod, cluster.server)
        if number is None or (sharing and sharing.owner(annotation) != number):
            continue
        if number == applied or (sharing and sharing.name == name_in_argocd(cluster)):
            yield number


def misowned(snapshot: Snapshot, cluster: Cluster, applied: int) -> Counter[tuple[int, ...]]:
    """How many Applications each set of pods runs, where that is not exactly one pod.

    Those that only wait for a missing pod are left out, since that is a matter of health.
    """
    present = {member.shard for member in snapshot.pods}
    whole = present >= {applied, *snapshot.splits[cluster.server]}
    found = Counter[tuple[int, ...]]()
    annotations = Counter(app.owner for app in snapshot.shared[cluster.server].values())
    for annotation, count in annotations.items():
        runners = tuple(sorted(_runners(snapshot, cluster, applied, annotation)))
        if len(runners) > 1 or (whole and not runners):
            found[runners] += count
    return found
