"""What sharing one cluster's Applications would gain and cost, and how to set it up."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import field
from msgspec.structs import replace

from ballast.model.errors import BadInput
from ballast.model.lookup import the_one_named
from ballast.model.names import API_VERSION, LOCAL_SERVER
from ballast.model.plan import Fleet, FleetCluster, PlannedShard, Strategy, Summary
from ballast.model.policy import Record
from ballast.model.split import OWNER, PRESERVED, Sharing, parse_sharings
from ballast.model.words import quoted
from ballast.planning.whatif.fleet_terms import mib_of
from ballast.planning.whatif.plan import make_plan
from ballast.planning.whatif.split import starting_from

FOLDER, PORT = "/var/run/ballast", 8089
SIDECAR_MIB = 60


class Proposal(Record, frozen=True):
    api_version: str
    kind: str
    name: str
    server: str
    members: tuple[int, ...]
    unsplit: Summary
    split: Summary
    shards: tuple[PlannedShard, ...]
    # What each member but home pays for its cache of the cluster, at most.
    cache_mib: int = field(name="cacheMiB")
    policy: dict[str, Any]
    helm_values: dict[str, Any]
    kustomize_patches: list[dict[str, Any]]
    caveats: tuple[str, ...]


def _argocd_name(cluster: FleetCluster) -> str:
    return cluster.name if cluster.argocd_name is None else cluster.argocd_name


def _sharing(cluster: FleetCluster, members: tuple[int, ...]) -> Sharing:
    sharing = Sharing(cluster.server, _argocd_name(cluster), members)
    if "redacted-" in str(sharing) or parse_sharings([str(sharing)]) != (sharing,):
        raise BadInput(
            f"the sidecar's --split flag cannot name cluster {quoted(cluster.name)}. Give it a "
            "plain name, and a server URL that holds no credential."
        )
    return sharing


def _part_name(name: str, shard: int | None) -> str:
    return f"{name} (shard {shard})"


def as_parts(cluster: FleetCluster, apps: Mapping[int, int]) -> list[FleetCluster]:
    """One immovable cluster for each member, with its Applications and the whole cache."""
    measured = cluster.memory_mib is not None
    return [
        FleetCluster(
            name=_part_name(cluster.name, shard),
            server=f"{cluster.server}#{shard}" if position else cluster.server,
            apps=count,
            uid=cluster.uid,
            shard=shard,
            immovable=True,
            load=cluster.load and round(cluster.load * count / max(1, cluster.apps)),
            memory_mib=cluster.memory_mib,
            estimated_mib=None if measured else mib_of(cluster),
            argocd_name=None if position else _argocd_name(cluster),
            shared_by=() if position else cluster.shared_by,
        )
        for position, (shard, count) in enumerate(apps.items())
    ]


def pod_parts(sharings: Sequence[Sharing], image: str) -> dict[str, Any]:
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
    """Only a merge adds to a list that may not exist, and only JSON Patch appends a flag."""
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


def _caveats(cluster: FleetCluster, home: int) -> Iterator[str]:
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
    fleet: Fleet, wanted: str, members: Sequence[int] | None, shards: int | None, image: str
) -> Proposal:
    parted = (each for each in fleet.clusters if each.name == _part_name(wanted, each.shard))
    cluster = next(parted, None) or the_one_named(fleet.clusters, wanted, "ballast snapshot")
    count, server = shards or fleet.shards, cluster.server.partition("#")[0]
    if any(each.server.startswith(f"{server}#") for each in fleet.clusters):
        raise BadInput(f"cluster {quoted(wanted)} is shared already. See `ballast explain`.")
    unsplit = make_plan(fleet, Strategy.BALLAST, shards)
    planned = next(each for each in unsplit.clusters if each.server == cluster.server)
    home = planned.previous_shard if planned.previous_shard in range(count) else planned.shard
    members = tuple(members or sorted(range(count), key=lambda shard: shard != home))
    if len(members) < 2 or len(set(members)) < len(members) or max(members) >= count:
        raise BadInput(
            f"sharing takes two or more different shards, and the fleet has {count}, "
            "numbered from 0. Change --members, or give --shards."
        )
    each, more = divmod(cluster.apps, len(members))
    parts = as_parts(cluster, {shard: each + (at < more) for at, shard in enumerate(members)})
    others = tuple(other for other in fleet.clusters if other is not cluster)
    plan = make_plan(replace(fleet, clusters=(*others, *parts)), Strategy.BALLAST, shards)
    before = {row.shard: row for row in unsplit.shards}
    sharings = [_sharing(other, other.shared_by) for other in others if len(other.shared_by) > 1]
    sharings.append(_sharing(cluster, members))
    pod = pod_parts(sharings, image)
    return Proposal(
        API_VERSION,
        "Sharing",
        cluster.name,
        cluster.server,
        members,
        unsplit=unsplit.summary,
        split=plan.summary,
        shards=tuple(starting_from(before.get(row.shard), row) for row in plan.shards),
        cache_mib=mib_of(cluster),
        policy={"split": [{"server": s.server, "shards": list(s.shards)} for s in sharings]},
        helm_values={"controller": pod, "configs": {"params": {PRESERVED: OWNER}}},
        kustomize_patches=_kustomization(pod),
        caveats=tuple(_caveats(cluster, members[0])),
    )
