"""Chooses which kinds are read, and says whether what has been read is the whole picture.

Some kinds are always read. They hold Argo CD's settings and the policy, which decide what else is
read: whether Applications are read in one namespace or in all, and whether AppProjects, Nodes and
the ArgoCD resource are needed. The commands list these kinds once, and the operator watches them.
"""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any

from ballast.discovery import inventory as kinds
from ballast.discovery.inventory import Inventory, Kind
from ballast.kube.api import Api, ApiError
from ballast.kube.reflector import Reflector, Source, pages, read_page
from ballast.model.messages import BallastError
from ballast.model.names import SECRET_TYPE_LABEL
from ballast.model.objects import Ref
from ballast.model.policy import ScalingMode
from ballast.model.problems import Cause, Problem

# What these kinds hold decides which others are read.
_SETTINGS = (kinds.POLICY, kinds.CONFIGMAP, kinds.STATEFULSET, kinds.DEPLOYMENT)
# The fleet can be planned without these kinds. The scaling mode Auto then only recommends.
_OPTIONAL = (kinds.ARGO_RESOURCE,)


def _base_sources(namespace: str) -> list[Source]:
    """Return what is always read."""
    # The server filters the Secrets, so that no other kind of Secret reaches this process.
    secrets = Source(kinds.SECRET, namespace, f"{SECRET_TYPE_LABEL}=cluster")
    # The operator stores a plan before it writes the plan's first Secret. A command reads the
    # Secrets before the state, so that it never finds a move without the plan that made it.
    return [secrets, *(Source(kind, namespace) for kind in (*_SETTINGS, kinds.POD))]


def _dependent_sources(inventory: Inventory) -> list[Source]:
    """Return what else must be read, by the settings that the inventory holds."""
    namespace = inventory.namespace
    spec = inventory.spec()
    workload, _ = inventory.workload()
    if set(inventory.argo().app_namespaces) - {namespace}:
        sources = [Source(kinds.APPLICATION, None), Source(kinds.PROJECT, namespace)]
    else:
        sources = [Source(kinds.APPLICATION, namespace)]
    if spec.weights.node_label:
        sources.append(Source(kinds.NODE, None, spec.weights.node_label))
    if workload and workload.owner and spec.scaling.mode is ScalingMode.AUTO:
        sources.append(Source(kinds.ARGO_RESOURCE, namespace))
    return sources


def _unreadable(source: Source, error: ApiError) -> Problem:
    """Return the problem, with its remedy, for a list or a watch that fails."""
    kind = source.kind
    about = Ref("Namespace", source.namespace) if source.namespace else Ref("Scope", "cluster-wide")
    if error.code == 403:
        role = "Role" if source.namespace else "ClusterRole"
        message = f"listing {kind.plural} is forbidden. Grant list and watch on them in a {role}."
        if kind is kinds.PROJECT or (kind is kinds.APPLICATION and not source.namespace):
            message += (
                " Argo CD's application.namespaces makes that necessary. With the chart, set "
                "rbac.applicationsInAnyNamespace=true."
            )
        return Problem(Cause.FORBIDDEN, about, message)
    if error.code == 404:
        remedy = "`ballast crd | kubectl apply -f -`" if kind is kinds.POLICY else "Argo CD's CRDs"
        name = f"{kind.plural}.{kind.api_version.partition('/')[0]}"
        about = Ref("CustomResourceDefinition", name)
        return Problem(Cause.MISSING_CRD, about, f"it is not installed. Install {remedy}.")
    if error.refusal:
        suspect = "spec.weights.nodeLabel" if kind is kinds.NODE else "any proxy on the way"
        message = f"listing {kind.plural} is refused ({error}). Check {suspect}."
        return Problem(Cause.REQUEST_REFUSED, about, message)
    return Problem(Cause.API_UNAVAILABLE, about, f"{kind.plural} cannot be read: {error}")


# For the commands


async def read_once(api: Api) -> Inventory:
    """List every kind once, or raise. Neither a ShardPolicy nor its CRD need exist."""
    inventory, unread = await read_what_can_be(api)
    if unread:
        raise BallastError(str(next(iter(unread.values()))))
    return inventory


async def read_what_can_be(api: Api) -> tuple[Inventory, dict[Source, Problem]]:
    """List every kind once. Return the records, and why each forbidden or absent kind is unread.

    Any other failure, such as an outage, is raised.
    """
    inventory = Inventory(api.namespace)
    unread = {}

    async def read(source: Source) -> None:
        kind = source.kind
        try:
            async for page in pages(functools.partial(read_page, api, source)):
                for identity, record, flaw in page.read(kind):
                    inventory.put(kind, kind.key(identity), record, flaw)
        except ApiError as error:
            if kind in _OPTIONAL:
                return
            # Without the right to list it, a kind that does not exist is forbidden like any other.
            # So only its API group shows that the ShardPolicy's CRD is absent.
            if kind is kinds.POLICY and await api.find(f"/apis/{kind.api_version}") is None:
                return
            unread[source] = _unreadable(source, error)
            if error.code not in (403, 404):
                raise BallastError(str(unread[source])) from None

    for source in _base_sources(api.namespace):
        await read(source)
    for source in _dependent_sources(inventory):
        await read(source)
    return inventory, unread


# For the operator


class Watches:
    """Runs a `Reflector` for each kind that is needed, with these callbacks, on one inventory."""

    def __init__(
        self, api: Api, on_record: Callable[[Kind, Any, Any], None], on_health: Callable[[], None]
    ) -> None:
        self._api = api
        self._on_record = on_record
        self._on_health = on_health
        self.inventory = Inventory(api.namespace, time.time)
        self._running: dict[Kind, tuple[Reflector, asyncio.Task[None]]] = {}
        self._rewound = False

    def rewound(self) -> None:
        """Have every kind listed afresh, since etcd was restored from a backup.

        A watch from a version that is now in the future would just stay silent.
        """
        self._rewound = True
        self._on_health()

    def __contains__(self, kind: Kind) -> bool:
        return kind in self._running

    def __getitem__(self, kind: Kind) -> Reflector:
        return self._running[kind][0]

    def adjust(self, tasks: asyncio.TaskGroup) -> None:
        """Start and stop reflectors to match Argo CD's settings and the policy."""
        wanted = _base_sources(self._api.namespace)
        if all(kind in self._running and self[kind].listed for kind in _SETTINGS):
            wanted += _dependent_sources(self.inventory)
        else:
            wanted += [reflector.source for reflector, _ in self._running.values()]
        for kind, (reflector, task) in list(self._running.items()):
            if self._rewound or reflector.source not in wanted:
                task.cancel()
                del self._running[kind]
                self.inventory.flaws[kind].clear()
                if kind is kinds.ARGO_RESOURCE:
                    # A decision does not wait for this kind, so it must not find an old record.
                    self.inventory.argo_resources.clear()
        self._rewound = False
        for source in wanted:
            if source.kind not in self._running:
                reflector = Reflector(
                    self._api, source, self.inventory, self._on_record, self._on_health
                )
                self._running[source.kind] = reflector, tasks.create_task(reflector.run())

    def failing(self) -> bool:
        """Return whether a needed kind cannot be read. A list that is under way is no failure."""
        trouble = self.trouble()
        return trouble is not None and trouble.reason is not Cause.LISTING

    def trouble(self) -> Problem | None:
        """Return why the view is not whole, if it is not. A lasting cause is preferred."""
        reflectors = [each for each, _ in self._running.values()]
        needed = [each for each in reflectors if each.source.kind not in _OPTIONAL]
        if problems := [_unreadable(each.source, each.error) for each in needed if each.error]:
            return min(problems, key=lambda problem: not problem.reason.lasting)
        listing = any(not each.listed and not each.error for each in reflectors)
        if listing or self._rewound or kinds.APPLICATION not in self._running:
            about = Ref("Namespace", self._api.namespace)
            return Problem(Cause.LISTING, about, "Ballast is still reading the fleet.")
        return None
