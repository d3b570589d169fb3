"""Finds the clusters whose Applications are shared among shards, and whether that is safe yet.

`spec.split` names a cluster's members, of which the first is its home. The cluster's Secret stays
on home, and a sidecar in every controller pod lets each member see its own part. The other members
that cache the cluster are its guests.

An Application may leave home only while the policy, the Secret and every sidecar agree, since it
could otherwise have two owners or none. This stage checks that, and says what is still to be done.
applications.py then places the Applications.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.model.decision import NOTHING, Findings, cluster_problem, merged, problem
from ballast.model.messages import quoted, some
from ballast.model.objects import App, Pod
from ballast.model.placement import Item
from ballast.model.problems import Cause
from ballast.model.report import Restriction
from ballast.model.sharing import OWNER, PRESERVED, Sharing
from ballast.model.snapshot import Cluster, Controller, Snapshot
from ballast.placement.shares import takes_work


class SharedCluster(Struct, frozen=True):
    """A cluster that the policy or a running sidecar shares."""

    cluster: Cluster
    # The members as the pods' sidecars have them or, until any does, as the policy names them.
    sharing: Sharing
    # By namespace/name.
    apps: Mapping[str, App]
    # Every precondition holds. Otherwise each Application belongs at home.
    ready: bool
    # The members whose sidecar has them cache the cluster, other than the shard in its Secret.
    guests: tuple[int, ...]
    # The shards whose pod may be working on an Application that is given to it.
    able: frozenset[int | None]
    # By member: the fraction of the cluster's load that the other clusters are planned around.
    fractions: Mapping[int, float]

    def guest_items(self, load: int, mib: int) -> Iterator[Item]:
        """Yield a fixed item for each guest, with its part of the load and all of the memory."""
        for shard in self.guests:
            # No server ends in a slash, so this key cannot be a cluster's.
            key = f"{self.cluster.server}#{shard}/"
            yield Item(key, self.part_of(load, shard), shard, fixed_shard=shard, memory=mib)

    def part_of(self, load: int, shard: int) -> int:
        """Return the shard's part of the cluster's load, which is at least 1."""
        return max(1, round(load * self.fractions.get(shard, 0)))


class SharedClusters(Struct, frozen=True):
    """Every shared cluster of the fleet."""

    by_server: Mapping[str, SharedCluster]
    findings: Findings


def find_shared(inputs: Inputs, shards: Shards, clusters: Clusters) -> SharedClusters:
    """Return the shared clusters, with a problem for each that cannot be shared as asked."""
    by_server, findings = {}, []
    for server in sorted(inputs.snapshot.splits):
        if assessed := clusters.by_server.get(server):
            by_server[server], found = _assess(inputs.snapshot, shards, assessed)
            findings.append(found)
        elif server in inputs.snapshot.wanted_members:
            message = f"spec.split names {quoted(server, 200)}, which is no cluster's server."
            findings.append(problem(Cause.SPLIT_WAITING, inputs.policy, message, advice=True))
    return SharedClusters(by_server, merged(findings))


def _assess(
    snapshot: Snapshot, shards: Shards, assessed: AssessedCluster
) -> tuple[SharedCluster, Findings]:
    """Return how one cluster is shared, and what the user must still do about it."""
    cluster = assessed.cluster
    server = cluster.server
    count = len(shards.each)
    sharing = Sharing(server, _name_in_argocd(cluster), snapshot.splits[server])
    away = sum(app.traits.owner is not None for app in snapshot.shared[server].values())

    ready, findings = False, NOTHING
    if not (members := snapshot.wanted_members.get(server)):
        release = f"Run `ballast release --split` for the {away:,} that are away, and then remove"
        message = (
            f"sidecars share the Applications of {cluster.name}, and spec.split does not. "
            f"{release if away else 'Remove'} the sidecar, with its volume and the controller's "
            "flag --kubeconfig."
        )
        # This is only advice, since it is a step of the documented way to turn sharing off.
        findings = cluster_problem(Cause.SPLIT_WAITING, cluster, message, advice=True)
    elif cause := next(_obstacles(snapshot, assessed, replace(sharing, shards=members), count), ""):
        message = f"{cluster.name} is not shared yet: {cause}."
        # Nothing is at risk before an Application has left home.
        findings = cluster_problem(Cause.SPLIT_WAITING, cluster, message, advice=not away)
    else:
        ready = True
        if sharing.home >= count:
            message = (
                f"new Applications of {cluster.name} have no owner at first: {_no_home(sharing)}."
            )
            findings = cluster_problem(Cause.SPLIT_WAITING, cluster, message)

    caching = [
        shard.number
        for shard in shards.each
        if shard.pod and (running := _sharing_in(shard.pod, server))
        if shard.number in running.shards and running.name == sharing.name
    ]
    shared = SharedCluster(
        cluster,
        sharing,
        snapshot.shared[server],
        ready,
        guests=tuple(number for number in caching if number != assessed.applied),
        able=frozenset((*caching, sharing.home, assessed.applied)),
        fractions=_fractions(shards, sharing) if ready else {sharing.home: 1},
    )
    return shared, findings


def _fractions(shards: Shards, sharing: Sharing) -> dict[int, float]:
    """Return each member's fraction of the load, by weight. If none takes work, home has it all."""
    slots = [shards.each[number].slot for number in sharing.shards if number < len(shards.each)]
    weights = {slot.shard: slot.weight for slot in slots if takes_work(slot)} or {sharing.home: 1}
    return {shard: weight / sum(weights.values()) for shard, weight in weights.items()}


def _sharing_in(pod: Pod, server: str) -> Sharing | None:
    """Return how the pod's sidecar shares the cluster, if it does and is in working order."""
    sidecar = pod.container.sidecar
    sharings = sidecar.sharings if sidecar and not sidecar.defect else ()
    return next((each for each in sharings if each.server == server), None)


def _name_in_argocd(cluster: Cluster) -> str:
    return cluster.secrets[-1].cluster_name if cluster.secrets else cluster.name


# The preconditions


def _obstacles(
    snapshot: Snapshot, assessed: AssessedCluster, wished: Sharing, count: int
) -> Iterator[str]:
    """Yield what keeps the cluster from being shared as `wished`, each with its remedy.

    Argo CD's version is not checked, since Ballast halts on one that is known not to work.
    """
    controller = snapshot.controller
    if controller is None or controller.workload.ref.kind != "StatefulSet":
        yield "only a StatefulSet's pods keep their shard numbers. Run the controller as one"
        return
    if (home := snapshot.splits[wished.server][0]) != wished.home:
        yield (
            f"its sidecars have shard {home} for its home. Once no Application is away from there, "
            "remove the sidecar, wait for the Secret to name the new home, and add it again"
        )
    # A missing home is no obstacle by itself. Sidecars that agree hide its Applications from every
    # pod, so those must be allowed to fail over to the other members.
    has_home = wished.home < count
    in_sidecars = list(_obstacles_in_sidecars(controller, wished))
    if min(wished.shards) >= count or (not has_home and in_sidecars):
        yield _no_home(wished)
    secrets = assessed.cluster.secrets
    if len(secrets) != 1:
        yield f"it has {len(secrets)} Secrets. Give it exactly one"
    elif has_home and secrets[0].shard != wished.home:
        movable = assessed.restriction in (None, Restriction.PINNED)
        remedy = "Ballast moves it there" if movable else f"Set its data.shard to {wished.home}"
        yield f"its Secret does not name its home, shard {wished.home}. {remedy}"
    yield from in_sidecars
    generated = any(app.traits.generated for app in snapshot.shared[wished.server].values())
    if generated and not snapshot.argo.preserves_owners:
        yield (
            f"ApplicationSets own some of its Applications, and would strip {OWNER}. Add it to "
            f"{PRESERVED} in argocd-cmd-params-cm, and restart the ApplicationSet controller"
        )


def _obstacles_in_sidecars(controller: Controller, wished: Sharing) -> Iterator[str]:
    """Yield what is wrong with the sidecar of each pod, and with that of the pod template.

    The template counts too, since its next pod may start at any time.
    """
    sidecars = [(each.pod.name, each.pod.container.sidecar, each.shard) for each in controller.pods]
    sidecars.append((str(controller.workload.ref), controller.workload.container.sidecar, None))
    if lacking := [name for name, sidecar, _ in sidecars if sidecar is None]:
        yield f"the sidecar is missing from {some(lacking)}. `ballast split` prints how to add it"
    for name, sidecar, shard in sidecars:
        if sidecar is None:
            continue
        if sidecar.defect:
            yield f"in {name}, {sidecar.defect}"
        elif wished not in sidecar.sharings:
            yield (
                f"the sidecar of {name} lacks --split={wished}. Once no Application is away from "
                "home, give it that in place of any other for this cluster"
            )
        elif shard is not None and sidecar.shard not in (None, str(shard)):
            yield f"the sidecar of {name} takes itself for another shard. Remove its --shard"


def _no_home(sharing: Sharing) -> str:
    return f"its home, shard {sharing.home}, does not exist. Add shards, or choose another home"


# Which pods run an Application


def misowned(snapshot: Snapshot, cluster: Cluster, applied: int) -> Counter[tuple[int, ...]]:
    """Count the Applications that several pods run, or none, by the shards of those pods.

    `applied` is the shard of the cluster's Secret. While a member's pod is missing, Applications
    that no pod runs are left out, since that is a matter of health.
    """
    present = {each.shard for each in snapshot.pods}
    all_present = present >= {applied, *snapshot.splits[cluster.server]}
    found = Counter[tuple[int, ...]]()
    annotations = Counter(app.traits.owner for app in snapshot.shared[cluster.server].values())
    for annotation, count in annotations.items():
        runners = tuple(sorted(_runners(snapshot, cluster, applied, annotation)))
        if len(runners) > 1 or (all_present and not runners):
            found[runners] += count
    return found


def _runners(
    snapshot: Snapshot, cluster: Cluster, applied: int, annotation: str | None
) -> Iterator[int]:
    """Yield the shard of each pod that runs the cluster's Applications with this annotation.

    The pod must see the cluster, through the Secret or through its sidecar, and its sidecar must
    not hide the Application.
    """
    for each in snapshot.pods:
        sharing = _sharing_in(each.pod, cluster.server)
        sees = each.shard == applied or (sharing and sharing.name == _name_in_argocd(cluster))
        hidden = sharing and sharing.owner(annotation) != each.shard
        if each.shard is not None and sees and not hidden:
            yield each.shard
