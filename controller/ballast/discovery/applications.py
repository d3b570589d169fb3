"""Decodes Applications and AppProjects, and keeps the Applications summed by destination.

There may be 100,000 Applications, and each changes whenever Argo CD reconciles it. So this is
Ballast's hot path, and it is written for speed and memory. Each Application is trimmed to a small
App record. Those that must go to the same cluster share a Route, and AppIndex keeps one Tally, or
sum, for each Route. Most later stages see only the tallies.
"""

import functools
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import datetime
from itertools import compress
from operator import attrgetter, not_, or_

import msgspec
from msgspec import field
from msgspec.structs import replace

from ballast.discovery.credentials import cluster_name, server_url
from ballast.discovery.wire import Identity, Named, Wire, go_true, seconds
from ballast.model.names import REFRESH, SKIP_RECONCILE, kind_name
from ballast.model.objects import App, Route, Tally, Traits
from ballast.model.sharing import OWNER

# Decoding


class _Annotations(Wire):
    skip: str | None = field(default=None, name=SKIP_RECONCILE)
    owner: str | None = field(default=None, name=OWNER)
    refresh: str | None = field(default=None, name=REFRESH)


class _OwnerKind(Wire):
    kind: str | None = None


class _AppMetadata(Identity):
    creation_timestamp: datetime | None = None
    deletion_timestamp: str | None = None
    annotations: _Annotations | None = None
    owner_references: list[_OwnerKind] | None = None


class _Destination(Wire):
    server: str | None = None
    name: str | None = None
    namespace: str | None = None


class _Spec(Wire):
    project: str | None = None
    destination: _Destination | None = None


class _Unread(Wire):
    """An object whose presence matters, and whose content does not."""


class _Resource(msgspec.Struct, frozen=True, gc=False):
    group: str | None = None
    kind: str | None = None


class _SyncResult(Wire):
    # Only here are an Application's hooks listed.
    resources: list[_Resource] | None = None


class _Operation(Wire):
    phase: str | None = None
    sync_result: _SyncResult | None = None


class _Condition(Wire):
    type: str | None = None
    message: str | None = None


class _Status(Wire):
    reconciled_at: datetime | None = None
    operation_state: _Operation | None = None
    conditions: list[_Condition] | None = None
    resources: list[_Resource] | None = None


class _Application(Wire):
    metadata: _AppMetadata
    spec: _Spec | None = None
    status: _Status | None = None
    operation: _Unread | None = None


_decode = msgspec.json.Decoder(_Application).decode
_NO_ANNOTATIONS = _Annotations()
_NO_SPEC = _Spec()
_NO_STATUS = _Status()
_NO_OPERATION = _Operation()
_NO_DESTINATION = _Destination()
_NO_ERRORS = (False, False, False)


# These caches let Applications share equal values, which saves memory.
_shared_seconds = functools.lru_cache(maxsize=1024)(seconds)
_shared_traits = functools.lru_cache(maxsize=8192)(Traits)


@functools.lru_cache(maxsize=32_768)
def _route(namespace: str, project: str, server: str, name: str) -> Route:
    """Return a Route with credentials masked. The cache lets Applications share one object."""
    # A trailing slash is kept: Argo CD's consistent hashing does not count such an Application.
    url = server_url(server) + ("/" if server.endswith("/") else "")
    return Route(namespace, project or "default", url, cluster_name(name))


@functools.lru_cache(maxsize=8192)
def _kinds(resources: frozenset[_Resource]) -> frozenset[str]:
    """Return the names of these kinds. The cache lets Applications share one set."""
    return frozenset(kind_name(each.group or "", each.kind or "") for each in resources)


# The route of the Applications that Argo CD skips. They are no load, so it has no tally. Their
# kinds still count as managed, since they may be resumed.
_SKIPPED = _route("-", "", "", "")

# What a pod says of an Application whose cluster is not its own, or whose Secret it has yet to see.
_DISOWNED = re.compile(
    r'controller is configured to ignore cluster|NotFound desc = cluster ".*" not found'
    r"|there are no clusters with this name"
)


def _errors(conditions: list[_Condition]) -> tuple[bool, bool, bool]:
    """Return the traits `comparison_failed`, `own_error` and `disowned`.

    An Application has an error of its own, or is disowned if its error comes from a pod
    that did not have the cluster.
    """
    failed = any(each.type == "ComparisonError" for each in conditions)
    disowned = any(_DISOWNED.search(each.message or "") for each in conditions)
    invalid = any(each.type == "InvalidSpecError" for each in conditions)
    return failed, (failed or invalid) and not disowned, disowned


def decode_application(raw: bytes) -> tuple[Identity, App]:
    """Return an Application's identity and record."""
    try:
        application = _decode(raw)
    except msgspec.ValidationError:
        # Argo CD cannot read such an Application either. It is reported as having no destination.
        identity = msgspec.json.decode(raw, type=Named).metadata
        return identity, App(_route(identity.namespace, "", "", ""))
    metadata = application.metadata
    annotations = metadata.annotations or _NO_ANNOTATIONS
    status = application.status or _NO_STATUS
    operation = status.operation_state or _NO_OPERATION
    kinds = frozenset(status.resources or ())
    if operation.sync_result and operation.sync_result.resources:
        kinds = kinds.union(operation.sync_result.resources)
    if annotations.skip and go_true(annotations.skip):
        return metadata, App(_SKIPPED, traits=Traits(kinds=_kinds(kinds)))
    spec = application.spec or _NO_SPEC
    destination = spec.destination or _NO_DESTINATION
    # The project is added after the look-up. AppIndex drops most projects, so they must not
    # multiply the cache's entries.
    cached = _route(metadata.namespace, "", destination.server or "", destination.name or "")
    route = Route(cached.namespace, spec.project or "default", cached.server, cached.cluster_name)
    failed, own_error, disowned = _errors(status.conditions) if status.conditions else _NO_ERRORS
    busy = (
        application.operation is not None
        or metadata.deletion_timestamp is not None
        or operation.phase in ("Running", "Terminating")
    )
    owners = metadata.owner_references
    # The arguments are positional because keywords are slower.
    traits = _shared_traits(
        failed,
        busy,
        own_error,
        disowned,
        annotations.owner and sys.intern(annotations.owner[:10]),
        annotations.refresh is not None,
        any(each.kind == "ApplicationSet" for each in owners) if owners else False,
        _kinds(kinds),
    )
    return metadata, App(
        route,
        sys.intern(destination.namespace or ""),
        _shared_seconds(metadata.creation_timestamp),
        _shared_seconds(status.reconciled_at),
        len(status.resources or ()),
        traits,
    )


class _ProjectSpec(Wire):
    source_namespaces: tuple[str, ...] | None = None


class _Project(Wire):
    metadata: Identity
    spec: _ProjectSpec = field(default_factory=_ProjectSpec)


def decode_project(raw: bytes) -> tuple[Identity, tuple[str, ...]]:
    """Return an AppProject's identity, and the namespaces whose Applications may use it."""
    project = msgspec.json.decode(raw, type=_Project)
    return project.metadata, project.spec.source_namespaces or ()


# Tallies

# How many Applications a tally names.
_EXAMPLES = 3
_tallied_fields = attrgetter("traits", "resources", "reconciled_at", "created_at")
_tallied_traits = attrgetter("own_error", "busy", "comparison_failed", "disowned")


def _unless(values: Iterable[float], flags: Iterable[bool]) -> Iterator[float]:
    """Yield the values whose flag is false."""
    return compress(values, map(not_, flags))


def _tally(apps: Mapping[str, App]) -> Tally:
    """Return the sum of some Applications, given by key. There must be at least one."""
    traits, resources, reconciled, created = zip(*map(_tallied_fields, apps.values()), strict=True)
    own_error, busy, failed, disowned = zip(*map(_tallied_traits, traits), strict=True)
    # The examples are the Applications that are cheapest to refresh. One with an error of its own
    # is an example only if all have one.
    cheapest = sorted(zip(own_error, busy, failed, resources, apps, strict=True))[:_EXAMPLES]
    all_have_errors = all(own_error)
    compared = list(filter(None, _unless(reconciled, map(or_, failed, own_error))))
    return Tally(
        apps=len(apps),
        busy=sum(busy),
        resources=sum(resources),
        reconciled_at=max(reconciled),
        compared_at=max(compared, default=0),
        created_at=min(_unless(created, own_error), default=0),
        examples=tuple(key for has_error, *_, key in cheapest if all_have_errors or not has_error),
        own_errors=sum(own_error),
        uncompared=len(apps) - len(compared),
        disowned=tuple(sorted(compress(apps, disowned))[:_EXAMPLES]),
    )


def _only_reconciled(before: App, app: App) -> bool:
    """Return whether nothing changed but for a later reconciliation.

    That is true of nearly every event, and such a change needs no new sum.
    """
    later = app.reconciled_at >= before.reconciled_at > 0
    return later and replace(before, reconciled_at=app.reconciled_at) == app


def _with_reconciliation(tally: Tally, app: App) -> Tally:
    """Return the tally with the reconciliation time of one of its Applications taken in."""
    compared_at = 0 if app.traits.comparison_failed or app.traits.own_error else app.reconciled_at
    return replace(
        tally,
        reconciled_at=max(tally.reconciled_at, app.reconciled_at),
        compared_at=max(tally.compared_at, compared_at),
    )


def combined(tallies: Collection[Tally]) -> Tally:
    """Return the sum of several tallies."""
    if len(tallies) <= 1:
        return next(iter(tallies), Tally())
    with_witnesses = [each for each in tallies if each.witnesses] or tallies
    return Tally(
        apps=sum(each.apps for each in tallies),
        busy=sum(each.busy for each in tallies),
        resources=sum(each.resources for each in tallies),
        reconciled_at=max(each.reconciled_at for each in tallies),
        compared_at=max(each.compared_at for each in tallies),
        created_at=min(each.created_at for each in with_witnesses),
        examples=tuple(sorted(key for each in with_witnesses for key in each.examples)[:_EXAMPLES]),
        own_errors=sum(each.own_errors for each in tallies),
        uncompared=sum(each.uncompared for each in tallies),
        disowned=tuple(sorted(name for each in tallies for name in each.disowned)[:_EXAMPLES]),
    )


# The index

_FAR_AHEAD_SECONDS = 3600


class AppIndex:
    """The store of Applications, by namespace/name, with a tally for each route.

    A tally is summed again only if its route has changed, and only when it is next read. `home` is
    Argo CD's own namespace.
    """

    def __init__(self, home: str, clock: Callable[[], float] = lambda: math.inf) -> None:
        self._home = home
        self._clock = clock
        self._by_key: dict[str, App] = {}
        self._apps = defaultdict[Route, dict[str, App]](dict)
        self._tallies: dict[Route, Tally] = {}
        # The routes whose tallies must be summed again before anyone reads them.
        self._stale: set[Route] = set()
        # The routes that have changed since the last call of `take_changes`.
        self._unreported: set[Route] = set()
        # How many Applications manage each set of kinds.
        self._kinds = Counter[frozenset[str]]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_key)

    def get(self, key: str) -> App | None:
        return self._by_key.get(key)

    def _to_keep(self, app: App, before: App | None) -> App:
        """Return the record to store, corrected by the clock and by the one that it replaces."""
        route = app.route
        # In Argo CD's own namespace every project is allowed, so one tally serves them all.
        project = "" if route.namespace == self._home else route.project
        route = _route(route.namespace, project, route.server, route.cluster_name)
        # A time from a clock that was far ahead would hide every later one of the cluster.
        plausible = app.reconciled_at < self._clock() + _FAR_AHEAD_SECONDS
        reconciled_at = app.reconciled_at if plausible else 0
        resources, traits = app.resources, app.traits
        if before:
            earlier = before.traits
            if traits.comparison_failed and not resources:
                # A failed comparison empties status.resources, so the earlier ones stand.
                known = earlier.kinds
                kinds = known if traits.kinds <= known else known | traits.kinds
                resources, traits = before.resources, replace(traits, kinds=kinds)
            # Ballast never changes the owner without asking for a refresh, so someone else did.
            overruled = traits.owner != earlier.owner and not traits.refreshing
            overruled_at = self._clock() if overruled else earlier.overruled_at
            if overruled_at:
                traits = replace(traits, overruled_at=overruled_at)
        return App(route, app.target_namespace, app.created_at, reconciled_at, resources, traits)

    def put(self, key: str, app: App | None) -> None:
        """Store an Application's record, or remove it if `app` is None."""
        before = self._by_key.get(key)
        app = app and self._to_keep(app, before)
        if app == before:
            return
        if not (app and before and app.traits.kinds is before.traits.kinds):
            self._count_kinds(before, -1)
            self._count_kinds(app, 1)
        if before and (not app or app.route != before.route):
            self._stale.add(before.route)
            self._unreported.add(before.route)
            del self._by_key[key], self._apps[before.route][key]
            if not self._apps[before.route]:
                del self._apps[before.route]
        if app:
            self._by_key[key] = self._apps[app.route][key] = app
            self._unreported.add(app.route)
            if before and app.route not in self._stale and _only_reconciled(before, app):
                self._tallies[app.route] = _with_reconciliation(self._tallies[app.route], app)
            else:
                self._stale.add(app.route)

    def _count_kinds(self, app: App | None, change: int) -> None:
        if app:
            self._kinds[app.traits.kinds] += change
            if not self._kinds[app.traits.kinds]:
                del self._kinds[app.traits.kinds]

    def managed_kinds(self) -> frozenset[str]:
        """Return the kinds that any Application manages."""
        return frozenset[str]().union(*self._kinds)

    def _fresh_tallies(self) -> Mapping[Route, Tally]:
        """Sum the stale routes again, and return the index's own dict of all tallies."""
        for route in self._stale:
            if route != _SKIPPED and (apps := self._apps.get(route)):
                self._tallies[route] = _tally(apps)
            else:
                self._tallies.pop(route, None)
        self._stale = set()
        return self._tallies

    def tallies(self) -> dict[Route, Tally]:
        """Return the tally of every route."""
        return dict(self._fresh_tallies())

    def take_changes(self) -> dict[Route, Tally | None]:
        """Return the tallies that changed since the last call, with None for an emptied route.

        Each change is given only once, so there can be only one caller: the Router's owner.
        """
        tallies = self._fresh_tallies()
        changes = {route: tallies.get(route) for route in self._unreported}
        self._unreported = set()
        return changes

    def mark_all_changed(self) -> None:
        """Make the next `take_changes` return every tally, as a new Router needs."""
        self._unreported = set(self._apps)

    def on_route(self, route: Route) -> Mapping[str, App]:
        """Return a route's Applications by key."""
        return self._apps.get(route, {})

    def annotated(self) -> dict[str, App]:
        """Return the Applications, of any cluster, whose annotation names an owning shard."""
        return {key: app for key, app in self._by_key.items() if app.traits.owner is not None}
