"""Applications, trimmed to a few fields and summed by route, and AppProjects."""

import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime
from itertools import compress
from operator import attrgetter, not_, or_

import msgspec
from msgspec import field
from msgspec.structs import replace

from ballast.discovery.wire import Identity, Named, Wire, cluster_name, go_true, seconds, server_url
from ballast.model.names import REFRESH, SKIP_RECONCILE
from ballast.model.objects import App, Route, Tally
from ballast.model.sharing import OWNER

FAR_AHEAD = 3600
EXAMPLES = 3
# What a pod says when it is handed an Application of a cluster that is no longer its own.
_DISOWNED = "controller is configured to ignore cluster"


class _Annotations(Wire):
    skip: str | None = field(default=None, name=SKIP_RECONCILE)
    owner: str | None = field(default=None, name=OWNER)
    refresh: str | None = field(default=None, name=REFRESH)


class _Owner(Wire):
    kind: str | None = None


class _Metadata(Identity):
    creation_timestamp: datetime | None = None
    deletion_timestamp: str | None = None
    annotations: _Annotations | None = None
    owner_references: list[_Owner] | None = None


class _Destination(Wire):
    server: str | None = None
    name: str | None = None
    namespace: str | None = None


class _Spec(Wire):
    project: str | None = None
    destination: _Destination | None = None


class _Unread(Wire):
    pass


class _Operation(Wire):
    phase: str | None = None


class _Condition(Wire):
    type: str | None = None
    message: str | None = None


class _Status(Wire):
    reconciled_at: datetime | None = None
    operation_state: _Operation | None = None
    conditions: list[_Condition] | None = None
    resources: list[_Unread] | None = None


class _Application(Wire):
    metadata: _Metadata
    spec: _Spec | None = None
    status: _Status | None = None
    operation: _Unread | None = None


_decode = msgspec.json.Decoder(_Application).decode
_summed = attrgetter(
    "mute", "busy", "comparison_failed", "disowned", "resources", "reconciled_at", "created_at"
)
_NO_MARKS = _Annotations()
_NO_SPEC, _NO_STATUS, _NO_DESTINATION = _Spec(), _Status(), _Destination()


# So that the Applications of one second share one number.
_shared_seconds = functools.lru_cache(maxsize=1024)(seconds)


@functools.lru_cache(maxsize=32_768)
def _route(namespace: str, project: str, server: str, name: str) -> Route:
    """Cached, so that the Applications of a cluster share one record."""
    # A trailing slash is kept: Argo CD's consistent hashing does not count such an Application.
    url = server_url(server) + ("/" if server.endswith("/") else "")
    return Route(namespace, project or "default", url, cluster_name(name))


def _errors(conditions: list[_Condition]) -> tuple[bool, bool, bool]:
    """Whether its comparison failed, it has an error of its own, and a former owner left one."""
    failed = any(each.type == "ComparisonError" for each in conditions)
    disowned = any(_DISOWNED in (each.message or "") for each in conditions)
    invalid = any(each.type == "InvalidSpecError" for each in conditions)
    return failed, (failed or invalid) and not disowned, disowned


def decode_application(raw: bytes) -> tuple[Identity, App | None]:
    """None for an Application that no shard handles."""
    try:
        application = _decode(raw)
    except msgspec.ValidationError:
        # Argo CD cannot read it either. It is reported as having no destination.
        named = msgspec.json.decode(raw, type=Named).metadata
        return named, App(_route(named.namespace, "", "", ""), "", 0, 0, False, False, 0)
    metadata = application.metadata
    marks, owners = metadata.annotations or _NO_MARKS, metadata.owner_references
    if marks.skip and go_true(marks.skip):
        return metadata, None
    spec, status = application.spec or _NO_SPEC, application.status or _NO_STATUS
    to = spec.destination or _NO_DESTINATION
    # Most projects are not kept, so they must not multiply the cache's entries.
    known = _route(metadata.namespace, "", to.server or "", to.name or "")
    phase = status.operation_state and status.operation_state.phase
    failed, mute, disowned = _errors(status.conditions) if status.conditions else (False,) * 3
    return metadata, App(
        Route(known.namespace, spec.project or "default", known.server, known.cluster_name),
        sys.intern(to.namespace or ""),
        _shared_seconds(metadata.creation_timestamp),
        _shared_seconds(status.reconciled_at),
        failed,
        application.operation is not None
        or metadata.deletion_timestamp is not None
        or phase in ("Running", "Terminating"),
        len(status.resources or ()),
        mute,
        disowned,
        marks.owner and sys.intern(marks.owner[:10]),
        marks.refresh is not None,
        any(each.kind == "ApplicationSet" for each in owners) if owners else False,
    )


def _tally(apps: Mapping[str, App]) -> Tally:
    columns = zip(*map(_summed, apps.values()), strict=True)
    mute, busy, failed, disowned, resources, reconciled, created = columns
    cheapest = sorted(zip(mute, busy, failed, resources, apps, strict=True))[:EXAMPLES]
    return Tally(
        apps=len(apps),
        busy=sum(busy),
        resources=sum(resources),
        reconciled_at=max(reconciled),
        compared_at=max(compress(reconciled, map(not_, map(or_, failed, mute))), default=0),
        created_at=min(compress(created, map(not_, mute)), default=0),
        examples=tuple(each[-1] for each in cheapest if each[0] == cheapest[0][0]),
        mute=sum(mute),
        disowned=tuple(sorted(compress(apps, disowned))[:EXAMPLES]),
    )


def _only_reconciled(before: App, app: App) -> bool:
    """Nearly every event, and one that needs no new sum."""
    later = app.reconciled_at >= before.reconciled_at
    return later and replace(before, reconciled_at=app.reconciled_at) == app


def _reconciled(tally: Tally, app: App) -> Tally:
    compared_at = 0 if app.comparison_failed or app.mute else app.reconciled_at
    return replace(
        tally,
        reconciled_at=max(tally.reconciled_at, app.reconciled_at),
        compared_at=max(tally.compared_at, compared_at),
    )


def combined(tallies: Collection[Tally]) -> Tally:
    if len(tallies) <= 1:
        return next(iter(tallies), Tally())
    telling = [each for each in tallies if each.witnesses] or tallies
    return Tally(
        apps=sum(each.apps for each in tallies),
        busy=sum(each.busy for each in tallies),
        resources=sum(each.resources for each in tallies),
        reconciled_at=max(each.reconciled_at for each in tallies),
        compared_at=max(each.compared_at for each in tallies),
        created_at=min(each.created_at for each in telling),
        examples=tuple(sorted(name for each in telling for name in each.examples)[:EXAMPLES]),
        mute=sum(each.mute for each in tallies),
        disowned=tuple(sorted(name for each in tallies for name in each.disowned)[:EXAMPLES]),
    )


class AppIndex:
    """Applications by namespace/name. A sum is made again only for routes that changed."""

    def __init__(self, home: str, clock: Callable[[], float] = lambda: math.inf) -> None:
        self._home, self._clock = home, clock
        self._by_key: dict[str, App] = {}
        self._apps = defaultdict[Route, dict[str, App]](dict)
        self._tallies: dict[Route, Tally] = {}
        # The routes whose sums must be made again, and those that `news` has yet to give.
        self._changed: set[Route] = set()
        self._untold: set[Route] = set()

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_key)

    def get(self, key: str) -> App | None:
        return self._by_key.get(key)

    def _kept(self, app: App, before: App | None) -> App:
        route = app.route
        # At home every project is allowed, so a cluster needs one sum and not one for each.
        project = "" if route.namespace == self._home else route.project
        route = _route(route.namespace, project, route.server, route.cluster_name)
        # A failed comparison empties status.resources.
        resources = app.resources or (before.resources if before and app.comparison_failed else 0)
        # A time from a clock that was far ahead would hide every later one of the cluster.
        reconciled_at = app.reconciled_at if app.reconciled_at < self._clock() + FAR_AHEAD else 0
        overruled_at = before.overruled_at if before else 0
        if before and app.owner != before.owner and not app.refreshing:
            # Ballast never changes the owner without asking for a refresh.
            overruled_at = self._clock()
        return replace(
            app,
            route=route,
            resources=resources,
            reconciled_at=reconciled_at,
            overruled_at=overruled_at,
        )

    def put(self, key: str, app: App | None) -> None:
        before = self._by_key.get(key)
        app = app and self._kept(app, before)
        if app == before:
            return
        if before and (not app or app.route != before.route):
            self._changed.add(before.route)
            self._untold.add(before.route)
            del self._by_key[key], self._apps[before.route][key]
            if not self._apps[before.route]:
                del self._apps[before.route]
        if app:
            self._by_key[key] = self._apps[app.route][key] = app
            self._untold.add(app.route)
            if before and app.route not in self._changed and _only_reconciled(before, app):
                self._tallies[app.route] = _reconciled(self._tallies[app.route], app)
            else:
                self._changed.add(app.route)

    def _summed(self) -> Mapping[Route, Tally]:
        for route in self._changed:
            if apps := self._apps.get(route):
                self._tallies[route] = _tally(apps)
            else:
                self._tallies.pop(route, None)
        self._changed = set()
        return self._tallies

    def tallies(self) -> dict[Route, Tally]:
        return dict(self._summed())

    def news(self) -> dict[Route, Tally | None]:
        """For one reader: the sums that changed since its last call. None: there is none now."""
        tallies, untold, self._untold = self._summed(), self._untold, set()
        return {route: tallies.get(route) for route in untold}

    def retell(self) -> None:
        """To a new reader, every sum is news."""
        self._untold = set(self._apps)

    def keyed_on(self, route: Route) -> Mapping[str, App]:
        return self._apps.get(route, {})

    def on(self, route: Route) -> Collection[App]:
        return self.keyed_on(route).values()

    def annotated(self) -> dict[str, App]:
        """Those that name an owner, on whatever cluster."""
        return {key: app for key, app in self._by_key.items() if app.owner is not None}


class _ProjectSpec(Wire):
    source_namespaces: tuple[str, ...] | None = None


class _Project(Wire):
    metadata: Identity
    spec: _ProjectSpec = field(default_factory=_ProjectSpec)


def decode_project(raw: bytes) -> tuple[Identity, tuple[str, ...]]:
    """The namespaces whose Applications may use the project."""
    project = msgspec.json.decode(raw, type=_Project)
    return project.metadata, project.spec.source_namespaces or ()
