"""Which clusters are shared, by which shards, and what each member is to carry."""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec import Struct

from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.model.decision import Findings, cluster_problem, merged, problem
from ballast.model.messages import quoted, some
from ballast.model.objects import App, Pod
from ballast.model.placement import Item
from ballast.model.problems import Cause
from ballast.model.report import Restriction
from ballast.model.sharing import OWNER, PRESERVED, Sharing
from ballast.model.snapshot import Cluster, Controller, Snapshot
from ballast.placement.shares import takes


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


def homeless(sharing: Sharing) -> str:
    return f"its home, shard {sharing.home}, does not exist. Add shards, or choose another home"


def _of_the_secret(assessed: AssessedCluster, sharing: Sharing, has_home: bool) -> Iterator[str]:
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
    snapshot: Snapshot, assessed: AssessedCluster, sharing: Sharing, count: int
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


class SharedCluster(Struct, frozen=True):
    cluster: Cluster
    # As the pods run it or, until they do, as the policy wishes.
    sharing: Sharing
    apps: Mapping[str, App]
    # Every precondition holds. Otherwise each Application belongs at home.
    ready: bool
    # The members other than home that cache it, which they do once their sidecar runs.
    guests: tuple[int, ...]
    # The shards whose pod may be working on an Application that is given to it.
    able: frozenset[int | None]
    # By member: the part of its load that the other clusters are planned around.
    fractions: Mapping[int, float]

    def guest_items(self, load: int, mib: int) -> Iterator[Item]:
        for shard in self.guests:
            # No server ends in a slash, so these keys are nobody's.
            key = f"{self.cluster.server}#{shard}/"
            yield Item(key, self.part_of(load, shard), shard, pin=shard, memory=mib)

    def part_of(self, load: int, shard: int) -> int:
        return max(1, round(load * self.fractions.get(shard, 0)))


class SharedClusters(Struct, frozen=True):
    by_server: Mapping[str, SharedCluster]
    findings: Findings


def _fractions(shards: Shards, sharing: Sharing, ready: bool) -> dict[int, float]:
    slots = [shards.each[n].slot for n in sharing.shards if ready and n < len(shards.each)]
    weights = {slot.shard: slot.weight for slot in slots if takes(slot)} or {sharing.home: 1}
    return {shard: weight / sum(weights.values()) for shard, weight in weights.items()}


def _share(
    inputs: Inputs, shards: Shards, assessed: AssessedCluster
) -> tuple[SharedCluster, Findings]:
    cluster, snapshot = assessed.cluster, inputs.snapshot
    running = {
        shard.number: sharing
        for shard in shards.each
        if shard.pod and (sharing := sharing_in(shard.pod, cluster.server))
    }
    name, apps = name_in_argocd(cluster), snapshot.shared[cluster.server]
    sharing = Sharing(cluster.server, name, snapshot.splits[cluster.server])
    away = sum(app.owner is not None for app in apps.values())
    if members := snapshot.wished_splits.get(cluster.server):
        wished = Sharing(cluster.server, name, members)
        cause = next(obstacles(snapshot, assessed, wished, len(shards.each)), "")
        told = f"{cluster.name} is not shared yet: {cause}."
    else:
        first = f"Run `ballast release --split` for the {away:,} that are away, and then remove"
        cause = told = (
            f"sidecars share the Applications of {cluster.name}, and spec.split does not. "
            f"{first if away else 'Remove'} the sidecar."
        )
    hosts = [n for n, each in running.items() if n in each.shards and each.name == name]
    shared = SharedCluster(
        cluster,
        sharing,
        apps,
        ready=not cause,
        guests=tuple(n for n in hosts if n != assessed.applied),
        able=frozenset((*hosts, sharing.home, assessed.applied)),
        fractions=_fractions(shards, sharing, not cause),
    )
    if not cause and sharing.home >= len(shards.each):
        told = f"new Applications of {cluster.name} have no owner at first: {homeless(sharing)}."
        return shared, cluster_problem(Cause.SPLIT_WAITING, cluster, told)
    # Nothing is at risk before an Application has left home, nor on the documented way out.
    advice = not (away and members)
    findings = [cluster_problem(Cause.SPLIT_WAITING, cluster, told, advice)] if cause else []
    return shared, merged(findings)


def find_splits(inputs: Inputs, shards: Shards, clusters: Clusters) -> SharedClusters:
    by_server, findings = {}, []
    for server in sorted(inputs.snapshot.splits):
        if assessed := clusters.by_server.get(server):
            by_server[server], found = _share(inputs, shards, assessed)
            findings.append(found)
        elif server in inputs.snapshot.wished_splits:
            message = f"spec.split names {quoted(server, 200)}, which is no cluster's server."
            findings.append(problem(Cause.SPLIT_WAITING, inputs.policy, message, advice=True))
    return SharedClusters(by_server, merged(findings))
