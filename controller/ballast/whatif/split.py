"""The two proposals of `ballast split` for a cluster that is too large for one shard.

Argo CD gives a shard whole clusters. `divide_cluster` gets around that with aliases: several
Secrets whose URLs differ but reach the same cluster, each for some of its namespaces.
`share_cluster` keeps the one Secret, and has a sidecar show each of several pods only a part of its
Applications. Each sets the plan for the changed fleet beside `unsplit`, the plan for the fleet as
it is.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ballast.model.fleet import (
    Carried,
    Fleet,
    FleetCluster,
    FleetPart,
    Plan,
    PlannedShard,
    Strategy,
    Summary,
)
from ballast.model.memory import MibRecord
from ballast.model.messages import BadInput, counted, quoted, some
from ballast.model.names import (
    API_VERSION,
    LOCAL_SERVER,
    NAMESPACE_PATTERN,
    SECRET_TYPE_LABEL,
    named,
    the_one_named,
)
from ballast.model.placement import Item, Slot
from ballast.model.policy import Record
from ballast.model.sharing import OWNER, PRESERVED, Sharing
from ballast.placement import place
from ballast.whatif.fleet import load_of_part, member_of, mib_of, part_name, resized
from ballast.whatif.plan import make_plan

_ALIAS_CAVEATS = (
    "Copy `config` from the original Secret into each alias, and rotate it in all of them.",
    "Point each Application's spec.destination at its alias, in Git or its ApplicationSet.",
    "Cluster generators make an Application for every alias that they match. Exclude the aliases "
    "before you create them.",
    "AppProject destinations and RBAC rules must allow each alias.",
    "An alias sees only its namespaces. An Application with resources in another alias's "
    "namespace fails, and a new namespace must be added to one alias.",
    'Cluster-scoped resources need clusterResources: "true". Each alias with it caches them all.',
    "Never remove an alias while one of its Applications is being deleted: Argo CD then leaves "
    "the resources behind.",
    "Argo CD does not document aliases. The query suffix is a workaround that its users report "
    "(argoproj/argo-cd issue 2288), so try it on one namespace first.",
)

FOLDER, PORT = "/var/run/ballast", 8089
SIDECAR_MIB = 60


class Alias(Record, frozen=True):
    """One more Secret for the cluster, which covers some of its namespaces."""

    name: str
    server: str
    apps: int
    shard: int
    namespaces: tuple[str, ...]


class AliasProposal(Record, frozen=True):
    """What `ballast split --into` prints."""

    api_version: str
    kind: str
    name: str
    server: str
    aliases: tuple[Alias, ...]
    # Applications that name no namespace, and so stay with the original.
    remaining_apps: int
    unsplit: Summary
    split: Summary
    shards: tuple[PlannedShard, ...]
    # The shards that would still have a cluster too large for the bound.
    oversized_shards: tuple[int, ...]
    secrets: tuple[dict[str, Any], ...]
    caveats: tuple[str, ...]


def _whole_cluster(fleet: Fleet, unsplit: Plan, wanted: str) -> FleetCluster:
    """Return the cluster that the user means, or raise BadInput if it cannot be split."""
    whole = named(fleet.clusters, wanted)
    parts = [each for each in fleet.clusters if each.name == part_name(wanted, each.shard)]
    if any(each.part for each in whole) or (parts and not whole):
        raise BadInput(f"cluster {quoted(wanted)} is shared already. See `ballast explain`.")
    cluster = the_one_named(fleet.clusters, wanted, "ballast snapshot")
    if all(each.server != cluster.server for each in unsplit.clusters):
        raise BadInput(f"no pod is known to own cluster {quoted(wanted)}. Run `ballast doctor`.")
    return cluster


def divide_cluster(fleet: Fleet, unsplit: Plan, wanted: str, into: int) -> AliasProposal:
    """Return a division of the `wanted` cluster's namespaces among `into` aliases."""
    cluster = _whole_cluster(fleet, unsplit, wanted)
    counts = {
        ns: apps for ns, apps in cluster.namespaces.items() if NAMESPACE_PATTERN.fullmatch(ns)
    }
    if len(counts) < into:
        remedy = f"Use --into {len(counts)} or fewer"
        if len(counts) < 2:
            remedy = "It takes two. In a Fleet file they are the cluster's `namespaces`"
        raise BadInput(
            f"cluster {quoted(cluster.name)} has {counted(len(counts), 'destination namespace')}, "
            f"too few for {into} aliases. {remedy}"
        )
    remaining = cluster.apps - sum(counts.values())
    if remaining < 0:
        raise BadInput(
            f"cluster {quoted(cluster.name)}: its namespaces add up to {sum(counts.values()):,} "
            f"Applications, but apps is {cluster.apps:,}. Correct one of them"
        )
    groups = _groups(counts, into)
    parts = [
        _alias_cluster(cluster, number, sum(counts[name] for name in group))
        for number, group in enumerate(groups, 1)
    ]
    others = [each for each in fleet.clusters if each is not cluster]
    names, servers = {part.name for part in parts}, {part.server for part in parts}
    if taken := [each.name for each in others if each.name in names or each.server in servers]:
        raise BadInput(f"aliases of {quoted(cluster.name)} exist already: {some(taken)}")
    rest = replace(
        _with_apps(cluster, remaining), load=load_of_part(cluster, remaining), apps_by_url=None
    )
    plan = _plan_after_split(replace(fleet, clusters=(*others, rest, *parts)), unsplit)
    target = {each.server: each.shard for each in plan.clusters}
    aliases = tuple(
        Alias(part.name, part.server, part.apps, target[part.server], group)
        for part, group in zip(parts, groups, strict=True)
    )
    return AliasProposal(
        API_VERSION,
        "Split",
        cluster.name,
        cluster.server,
        aliases,
        remaining,
        unsplit=unsplit.summary,
        split=plan.summary,
        shards=plan.shards,
        oversized_shards=tuple(sorted({target[server] for server in plan.oversized})),
        secrets=tuple(_secret(cluster, n, alias) for n, alias in enumerate(aliases, 1)),
        caveats=(*_alias_caveats(cluster, remaining, counts, into), *_ALIAS_CAVEATS),
    )


def _plan_after_split(changed: Fleet, unsplit: Plan) -> Plan:
    """Return the plan for the changed fleet, with each shard's present figures from `unsplit`.

    The new plan's own figures for the present would show the cluster as split already.
    """
    plan = make_plan(changed, Strategy.BALLAST, unsplit.count)
    before = {row.shard: row for row in unsplit.shards}
    return replace(plan, shards=tuple(_starting_from(before.get(r.shard), r) for r in plan.shards))


def _starting_from(before: PlannedShard | None, row: PlannedShard) -> PlannedShard:
    """Return a shard's row of the changed plan, with the present figures from the unchanged one."""
    if before and before.memory and row.memory:
        row = replace(row, memory=replace(row.memory, mib=before.memory.mib))
    return replace(row, before=before.before if before else Carried())


def _with_apps(cluster: FleetCluster, apps: int) -> FleetCluster:
    """Return the cluster with `apps` Applications. With none it has no cache, and so no memory."""
    if not apps:
        return replace(cluster, apps=0, memory_mib=None, estimated_mib=None)
    return resized(cluster, apps)


def _groups(counts: Mapping[str, int], into: int) -> list[tuple[str, ...]]:
    """Return the namespaces in groups of even load, the heaviest group first."""
    items = [Item(name, max(1, apps)) for name, apps in counts.items()]
    owner = place(items, [Slot(number) for number in range(into)], 100).shards
    groups = [tuple(sorted(name for name in counts if owner[name] == n)) for n in range(into)]
    # An alias with no namespaces would be one for the whole cluster.
    return sorted(filter(None, groups), key=lambda group: (-sum(counts[n] for n in group), group))


def _alias_cluster(cluster: FleetCluster, number: int, apps: int) -> FleetCluster:
    """Return one alias as a cluster of the Fleet."""
    share = _with_apps(cluster, apps)
    return FleetCluster(
        name=f"{cluster.name}-part-{number}",
        server=f"{cluster.server}{'&' if '?' in cluster.server else '?'}part={number}",
        apps=apps,
        load=load_of_part(cluster, apps),
        allowed_shards=cluster.allowed_shards,
        memory_mib=share.memory_mib,
        estimated_mib=share.estimated_mib,
    )


def _secret(cluster: FleetCluster, number: int, alias: Alias) -> dict[str, Any]:
    """Return an alias's Secret, without credentials."""
    slug = re.sub(r"[^a-z0-9]+", "-", f"cluster-{cluster.name.lower()}")[:200].rstrip("-")
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": f"{slug}-part-{number}", "labels": {SECRET_TYPE_LABEL: "cluster"}},
        "stringData": {
            "name": alias.name,
            "server": alias.server,
            "namespaces": ",".join(alias.namespaces),
        },
    }


def _alias_caveats(
    cluster: FleetCluster, remaining: int, counts: Mapping[str, int], into: int
) -> Iterator[str]:
    if remaining:
        yield (
            f"The original keeps {counted(remaining, 'Application')} without a destination "
            "namespace. While it has any, its shard still caches the whole cluster."
        )
    largest = min(counts, key=lambda name: (-counts[name], name))
    if counts[largest] > 1.1 * sum(counts.values()) / into:
        yield (
            f"Namespace {largest} alone has {counted(counts[largest], 'Application')}, and "
            "cannot be divided, so the aliases are uneven."
        )
    if cluster.server == LOCAL_SERVER:
        yield (
            "An alias of the local cluster does not use the controller's service account. Its "
            "`config` needs a token and the cluster's CA."
        )


class SharingProposal(MibRecord, frozen=True):
    """What `ballast split` prints for sharing a cluster."""

    api_version: str
    kind: str
    name: str
    server: str
    members: tuple[int, ...]
    unsplit: Summary
    split: Summary
    shards: tuple[PlannedShard, ...]
    # What each member but home pays for its cache of the cluster, at most.
    cache_mib: int
    policy: dict[str, Any]
    helm_values: dict[str, Any]
    kustomize_patches: list[dict[str, Any]]
    caveats: tuple[str, ...]


def _sharing(cluster: FleetCluster, members: tuple[int, ...]) -> Sharing:
    """Return the value of the sidecar's --split flag, or raise BadInput if there is none."""
    sharing = Sharing(cluster.server, cluster.name_in_argocd, members)
    if not sharing.fits_the_flag:
        raise BadInput(
            f"the sidecar's --split flag cannot name cluster {quoted(cluster.name)}. Give it a "
            "plain name, and a server URL that holds no credential."
        )
    return sharing


def pod_parts(sharings: Sequence[Sharing], image: str) -> dict[str, Any]:
    """Return what the controller's pod needs for the sidecar, under argo-helm's keys."""
    mounts = [{"name": "ballast", "mountPath": FOLDER}]
    probe = {"httpGet": {"path": "/healthz", "port": PORT}}
    sidecar = {
        "name": "ballast-sidecar",
        "image": image,
        "restartPolicy": "Always",
        # The kubelet would expand $(NAME).
        "args": [
            "sidecar",
            f"--dir={FOLDER}",
            f"--listen=:{PORT}",
            *(f"--split={each}".replace("$", "$$") for each in sharings),
        ],
        "volumeMounts": mounts,
        "startupProbe": probe | {"periodSeconds": 1, "failureThreshold": 60},
        "readinessProbe": probe | {"periodSeconds": 5},
        "livenessProbe": probe | {"timeoutSeconds": 10},
        "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}},
        "securityContext": {
            "runAsNonRoot": True,
            "readOnlyRootFilesystem": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return {
        "initContainers": [sidecar],
        "volumes": [{"name": "ballast", "emptyDir": {}}],
        "volumeMounts": mounts,
        "extraArgs": [f"--kubeconfig={FOLDER}/kubeconfig"],
    }


def _kustomization(parts: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the same changes as Kustomize patches.

    It takes two, since only a merge adds to a list that may not exist, and only JSON Patch appends
    a flag.
    """
    pod = "/spec/template/spec"
    values = {
        f"{pod}/volumes/-": parts["volumes"][0],
        f"{pod}/containers/0/volumeMounts/-": parts["volumeMounts"][0],
        f"{pod}/containers/0/args/-": parts["extraArgs"][0],
    }
    operations = [{"op": "add", "path": path, "value": value} for path, value in values.items()]
    target = {"kind": "StatefulSet", "name": "argocd-application-controller"}
    merge = {
        "apiVersion": "apps/v1",
        "kind": target["kind"],
        "metadata": {"name": target["name"]},
        "spec": {"template": {"spec": {"initContainers": parts["initContainers"]}}},
    }
    return [{"target": target, "patch": patch} for patch in (merge, operations)]


def _sharing_caveats(cluster: FleetCluster, home: int) -> Iterator[str]:
    if cluster.server == LOCAL_SERVER and cluster.uid == "":
        yield f"The local cluster needs a Secret first, with the name {cluster.name}."
    yield (
        f"If ApplicationSets own any of its Applications, add {OWNER} to {PRESERVED} in "
        "argocd-cmd-params-cm. The Helm values do."
    )
    yield "Each Helm list, and that key, replaces yours. Add back what you have there."
    if cluster.shard != home:
        yield f"It is not on its home yet. If Ballast may not move it, set data.shard: {home}."
    yield f"Apply step 2 once its Secret names shard {home}, or it gets two owners or none."
    yield "Adding the sidecar restarts every controller pod, and takes Kubernetes 1.29 or later."
    yield "To undo it, run `ballast release --split` before you remove the sidecar."


def share_cluster(
    fleet: Fleet, unsplit: Plan, wanted: str, members: Sequence[int] | None, image: str
) -> SharingProposal:
    """Return how the `members`, or else all shards, would share the `wanted` cluster."""
    cluster = _whole_cluster(fleet, unsplit, wanted)
    count = unsplit.count
    planned = next(each for each in unsplit.clusters if each.server == cluster.server)
    home = planned.previous_shard if planned.previous_shard in range(count) else planned.shard
    usable = [row.shard for row in unsplit.shards if row.state == "Active"]
    home = home if home in usable else planned.shard
    members = tuple(members or sorted(usable, key=lambda shard: shard != home))
    if len(members) < 2 or len(set(members)) < len(members) or set(members) - set(usable):
        raise BadInput(
            "sharing takes two or more different shards that are neither drained nor down, and the "
            f"fleet has {len(usable)}, numbered from 0. Change --members, or give --shards."
        )
    shared, parts = replace(cluster, shared_by=members), []
    for position, shard in enumerate(members):
        apps = cluster.apps // len(members) + (position < cluster.apps % len(members))
        load = load_of_part(cluster, apps) or apps
        parts.append(member_of(shared, shard, apps, FleetPart(apps, load, load or 1), not position))
    # While sidecars are being added, the fleet has guests of this cluster already.
    others = [
        each
        for each in fleet.clusters
        if each is not cluster and not (each.part and each.server.startswith(f"{cluster.server}#"))
    ]
    plan = _plan_after_split(replace(fleet, clusters=(*others, *parts)), unsplit)
    sharings = [_sharing(other, other.shared_by) for other in others if len(other.shared_by) > 1]
    sharings.append(_sharing(cluster, members))
    pod = pod_parts(sharings, image)
    return SharingProposal(
        API_VERSION,
        "Sharing",
        cluster.name,
        cluster.server,
        members,
        unsplit=unsplit.summary,
        split=plan.summary,
        shards=plan.shards,
        cache_mib=mib_of(cluster),
        policy={"split": [{"server": s.server, "shards": list(s.shards)} for s in sharings]},
        helm_values={"controller": pod, "configs": {"params": {PRESERVED: OWNER}}},
        kustomize_patches=_kustomization(pod),
        caveats=tuple(_sharing_caveats(cluster, members[0])),
    )
