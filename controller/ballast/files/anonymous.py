"""A Fleet with nothing left that says whose it is."""

from collections.abc import Iterable

from msgspec.structs import replace

from ballast.model.names import LOCAL_NAME, LOCAL_SERVER
from ballast.model.plan import Fleet, FleetCluster


def anonymized(fleet: Fleet) -> Fleet:
    """Names become serial numbers: a hash could be matched against guesses.

    UIDs stay. They are random, and Argo CD's placements cannot be reproduced without them.
    """
    names = _numbered("cluster", (cluster.server for cluster in fleet.clusters))
    groups = _numbered("group", (cluster.group or "" for cluster in fleet.clusters))
    spaces = _numbered("namespace", (name for c in fleet.clusters for name in c.namespaces))

    def disguised(cluster: FleetCluster) -> FleetCluster:
        local = cluster.server == LOCAL_SERVER
        return replace(
            cluster,
            name=LOCAL_NAME if local else names[cluster.server],
            server=LOCAL_SERVER if local else f"https://{names[cluster.server]}.example",
            argocd_name="" if cluster.argocd_name == "" else None,
            group=groups.get(cluster.group or ""),
            namespaces={spaces.get(name, ""): apps for name, apps in cluster.namespaces.items()},
        )

    return replace(fleet, clusters=tuple(map(disguised, fleet.clusters)))


def _numbered(noun: str, names: Iterable[str]) -> dict[str, str]:
    """Numbers that sort as the names do, since the planner breaks ties by that order."""
    ordered = sorted(set(names) - {""})
    width = len(str(len(ordered)))
    return {name: f"{noun}-{number:0{width}}" for number, name in enumerate(ordered, 1)}
