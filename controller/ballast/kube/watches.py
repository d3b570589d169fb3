"""Which kinds are read, and whether what has been read is the whole picture."""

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

# The rest depends on what these say.
SETTINGS = (kinds.POLICY, kinds.CONFIGMAP, kinds.STATEFULSET, kinds.DEPLOYMENT)
# Without it Auto only recommends; the fleet can still be planned.
OPTIONAL = (kinds.ARGO_RESOURCE,)


def base_sources(namespace: str) -> list[Source]:
    # The server filters the Secrets, so that no other kind of Secret reaches this process.
    secrets = Source(kinds.SECRET, namespace, f"{SECRET_TYPE_LABEL}=cluster")
    return [*(Source(kind, namespace) for kind in (*SETTINGS, kinds.POD)), secrets]


def dependent_sources(inventory: Inventory) -> list[Source]:
    namespace, spec, (workload, _) = inventory.namespace, inventory.spec(), inventory.workload()
    if set(inventory.argo().app_namespaces) - {namespace}:
        sources = [Source(kinds.APPLICATION, None), Source(kinds.PROJECT, namespace)]
    else:
        sources = [Source(kinds.APPLICATION, namespace)]
    if spec.weights.node_label:
        sources.append(Source(kinds.NODE, None, spec.weights.node_label))
    if workload and workload.owner and spec.scaling.mode is ScalingMode.AUTO:
        sources.append(Source(kinds.ARGO_RESOURCE, namespace))
    return sources


def unreadable(source: Source, error: ApiError) -> Problem:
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


async def read_once(api: Api) -> Inventory:
    """One look for the CLI, which needs no ShardPolicy and no install."""
    inventory, unread = await read_what_can_be(api)
    if unread:
        raise BallastError(str(next(iter(unread.values()))))
    return inventory


async def _serves(api: Api, kind: Kind) -> bool:
    """Without the right to list it, a kind that does not exist is forbidden like any other."""
    return await api.find(f"/apis/{kind.api_version}") is not None


async def read_what_can_be(api: Api) -> tuple[Inventory, dict[Source, Problem]]:
    """Also gives why each of the other kinds cannot be read. An outage is an error."""
    inventory, unread = Inventory(api.namespace), {}

    async def read(source: Source) -> None:
        kind = source.kind
        try:
            async for page in pages(functools.partial(read_page, api, source)):
                for identity, record, flaw in page.read(kind):
                    inventory.put(kind, kind.key(identity), record, flaw)
        except ApiError as error:
            if kind not in OPTIONAL and (kind is not kinds.POLICY or await _serves(api, kind)):
                unread[source] = unreadable(source, error)
                if error.code not in (403, 404):
                    raise BallastError(str(unread[source])) from None

    for source in base_sources(api.namespace):
        await read(source)
    for source in dependent_sources(inventory):
        await read(source)
    return inventory, unread


class Watches:
    def __init__(
        self,
        api: Api,
        on_record: Callable[[Kind, Any, Any], None],
        on_standing: Callable[[], None],
    ) -> None:
        self._api, self._on_record, self._on_standing = api, on_record, on_standing
        self.inventory = Inventory(api.namespace, time.time)
        self._running: dict[Kind, tuple[Reflector, asyncio.Task[None]]] = {}
        self._rewound = False

    def rewound(self) -> None:
        """etcd was restored. A watch from a version that is now in the future just stays silent."""
        self._rewound = True
        self._on_standing()

    def __contains__(self, kind: Kind) -> bool:
        return kind in self._running

    def __getitem__(self, kind: Kind) -> Reflector:
        return self._running[kind][0]

    def adjust(self, tasks: asyncio.TaskGroup) -> None:
        """Start and stop reflectors to match Argo CD's settings and the policy."""
        wanted = base_sources(self._api.namespace)
        if all(kind in self._running and self[kind].listed for kind in SETTINGS):
            wanted += dependent_sources(self.inventory)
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
                    self._api, source, self.inventory, self._on_record, self._on_standing
                )
                self._running[source.kind] = reflector, tasks.create_task(reflector.run())

    def failing(self) -> bool:
        trouble = self.trouble()
        return trouble is not None and trouble.reason is not Cause.LISTING

    def trouble(self) -> Problem | None:
        """Why the view is not whole. A lasting cause comes before a transient one."""
        needed = [each for each, _ in self._running.values() if each.source.kind not in OPTIONAL]
        problems = [unreadable(each.source, each.error) for each in needed if each.error]
        if problems:
            return min(problems, key=lambda problem: not problem.reason.lasting)
        optional = [self[kind] for kind in OPTIONAL if kind in self._running]
        listing = [each for each in needed + optional if not each.listed and not each.error]
        if listing or self._rewound or kinds.APPLICATION not in self._running:
            about = Ref("Namespace", self._api.namespace)
            return Problem(Cause.LISTING, about, "Ballast is still reading the fleet.")
        return None
