"""Joins cluster Secrets and Applications into the clusters of a snapshot.

A cluster is one server URL, however many Secrets name it. An Application names its cluster by that
URL or by a Secret's `data.name`. Applications with the same destination, namespace and project
share a Route, and arrive here already summed as one Tally for each Route. The Router finds each
route's server as Argo CD would, and builds a Cluster from the server's Secrets and tallies. A route
that leads nowhere becomes a Problem, and counts as no load.

Building 5,000 clusters takes 50 ms or more, so the Router keeps its results between snapshots. Each
call of `Router.route` works only on what has changed:

1. Index the Secrets and tallies that changed.
2. Resolve again each route whose tally changed, or that names a Secret that changed.
3. Rebuild the cluster of each server that the first two steps touched.

Every other Cluster stays the same object, which lets later stages reuse their results for it.
"""

import functools
import re
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import TypeVar

from msgspec import Struct
from wcmatch import fnmatch

from ballast.discovery.applications import combined
from ballast.discovery.credentials import shown, with_stand_ins
from ballast.model.messages import quoted
from ballast.model.names import LOCAL_NAME, LOCAL_SERVER
from ballast.model.objects import ClusterSecret, Ref, Route, Tally
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import ArgoSettings, Cluster

K = TypeVar("K")
V = TypeVar("V")
_SERVER = attrgetter("server")


class Routed(Struct, frozen=True):
    """The Router's result. The clusters are sorted by server."""

    clusters: tuple[Cluster, ...]
    problems: list[Problem]
    # Clusters that Argo CD knows and that are no load. They still hold a rank in its algorithms.
    unlisted: tuple[Cluster, ...]


class _Unroutable(Exception):
    """Why Argo CD sends a route's Applications to no cluster, and the remedy."""


class Router:
    """Keeps the clusters up to date as Secrets and Applications change.

    `projects` gives each AppProject's source namespaces. It and `argo` are fixed for a Router's
    life, so a change of either calls for a new Router.
    """

    def __init__(
        self, namespace: str, projects: Mapping[str, tuple[str, ...]], argo: ArgoSettings
    ) -> None:
        self._namespace = namespace
        self.projects = dict(projects)
        self.argo = argo

        # The Secrets as of the last call: by their own name, by data.server and by data.name.
        self._secrets: dict[str, ClusterSecret] = {}
        self._by_server: dict[str, dict[str, ClusterSecret]] = {}
        self._by_name: dict[str, dict[str, ClusterSecret]] = {}
        self._faulty: dict[str, ClusterSecret] = {}

        # The tallies of the namespaces that Argo CD reads: by route, and by the URL or name that
        # the route gives as its destination.
        self._tallies: dict[Route, Tally] = {}
        self._by_destination: dict[str, dict[Route, Tally]] = {}

        # Each route has either a server, or a reason why it has none.
        self.server_of: dict[Route, str] = {}
        self._unroutable: dict[Route, str] = {}

        # For each URL that has a credential: the one with a stand-in, which its Cluster has.
        self.stand_ins: dict[str, str] = {}
        self._behind: dict[str, str] = {}

        # Both lists are sorted by server.
        self._listed: list[Cluster] = []
        self._unlisted: list[Cluster] = []

        if argo.local_enabled or argo.local_lingers:
            # The local cluster needs no Secret. A nameless placeholder keeps it in the index.
            self._by_server[LOCAL_SERVER] = {"": ClusterSecret("", "", cluster_name=LOCAL_NAME)}
            self._rebuild(LOCAL_SERVER)

    def route(
        self, secrets: Mapping[str, ClusterSecret], tallies: Mapping[Route, Tally | None]
    ) -> Routed:
        """Bring the clusters up to date, and return them all.

        `secrets` has every cluster Secret. `tallies` has only those that changed since the last
        call, with None for a route whose last Application has gone.
        """
        stale_routes: set[Route] = set()
        stale_servers: set[str] = set()

        for secret, present in self._take_secret_changes(secrets):
            self._index_secret(secret, present)
            stale_servers.add(secret.server)
            stale_routes.update(self._by_destination.get(secret.server, ()))
            stale_routes.update(self._by_destination.get(secret.cluster_name, ()))
        for route, tally in tallies.items():
            if self._is_read(route.namespace):
                self._index_tally(route, tally)
                stale_routes.add(route)

        for route in stale_routes:
            old_server = self.server_of.get(route)
            self._resolve(route)
            # The URL that a route names counts in `apps_by_url`, even if it leads nowhere.
            stale_servers.add(route.server)
            stale_servers.update(filter(None, (old_server, self.server_of.get(route))))

        for server in stale_servers:
            self._rebuild(server)
        return Routed(tuple(self._listed), self._problems(), tuple(self._unlisted))

    def routes_to(self, server: str) -> Iterator[Route]:
        """Yield the routes that lead to a server, whether by its URL or by a name."""
        server = self._behind.get(server, server)
        names = [secret.cluster_name for secret in self._by_server.get(server, {}).values()]
        for destination in dict.fromkeys([server, *names]):
            for route in self._by_destination.get(destination, ()):
                if self.server_of.get(route) == server:
                    yield route

    # Step 1: index what changed

    def _take_secret_changes(
        self, secrets: Mapping[str, ClusterSecret]
    ) -> list[tuple[ClusterSecret, bool]]:
        """Remember `secrets`, and return each record that has come (True) or gone (False).

        An edited Secret gives two: its old record goes, and then its new one comes.
        """
        changes = []
        for name, secret in secrets.items():
            # Records are immutable, so the same object means that nothing has changed.
            if (old := self._secrets.get(name)) is not secret:
                if old:
                    changes.append((old, False))
                changes.append((secret, True))
                self._secrets[name] = secret
        if len(self._secrets) > len(secrets):
            deleted = self._secrets.keys() - secrets.keys()
            changes += [(self._secrets.pop(name), False) for name in deleted]
        return changes

    def _index_secret(self, secret: ClusterSecret, present: bool) -> None:
        """Add a Secret to the indexes, or remove it from them."""
        if secret.server == LOCAL_SERVER and not self.argo.local_enabled:
            return
        entry = secret if present else None
        self._faulty.pop(secret.name, None)
        if present and _fault(secret):
            self._faulty[secret.name] = secret
        # Argo CD files Secrets without a server under the empty URL, which holds a rank.
        if secret.ranked or not secret.defect:
            _put(self._by_server, secret.server, secret.name, entry)
        if not secret.defect:
            _put(self._by_name, secret.cluster_name, secret.name, entry)

    def _is_read(self, namespace: str) -> bool:
        """Return whether Argo CD reads the Applications of a namespace at all."""
        patterns = self.argo.app_namespaces
        return namespace == self._namespace or namespace_matches(namespace, patterns)

    def _index_tally(self, route: Route, tally: Tally | None) -> None:
        self._tallies.pop(route, None)
        if tally is not None:
            self._tallies[route] = tally
        _put(self._by_destination, route.server.rstrip("/") or route.cluster_name, route, tally)

    # Step 2: find each route's server

    def _resolve(self, route: Route) -> None:
        """Record the server that a route now leads to, or why it leads to none."""
        self.server_of.pop(route, None)
        self._unroutable.pop(route, None)
        if route in self._tallies:
            try:
                self.server_of[route] = self._find_server(route)
            except _Unroutable as why:
                self._unroutable[route] = str(why)

    def _find_server(self, route: Route) -> str:
        """Return the server that Argo CD sends a route's Applications to, or raise _Unroutable."""
        allowed = self.projects.get(route.project, ())
        if route.namespace != self._namespace and not namespace_matches(route.namespace, allowed):
            raise _Unroutable(
                f"AppProject {quoted(route.project)} does not allow its namespace. Add "
                f"{route.namespace} to that project's spec.sourceNamespaces."
            )
        if route.server and route.cluster_name:
            raise _Unroutable("spec.destination has both a server and a name. Remove one.")
        if route.cluster_name:
            return self._server_named(route.cluster_name)
        if not route.server:
            raise _Unroutable("spec.destination has neither a server nor a name. Set one.")
        server = route.server.rstrip("/")
        if not server or server not in self._by_server:
            raise _Unroutable(
                f"no cluster has the server {quoted(shown(server), 200)}. Add that cluster to "
                "Argo CD, or correct spec.destination.server."
            )
        return server

    def _server_named(self, name: str) -> str:
        match [secret.server for secret in self._by_name.get(name, {}).values()]:
            case [server]:
                return server
            case [] if name == LOCAL_NAME and LOCAL_SERVER in self._by_server:
                return LOCAL_SERVER
            case []:
                raise _Unroutable(
                    f"no cluster has the name {quoted(shown(name))}. Add that cluster to Argo CD, "
                    "or correct spec.destination.name."
                )
        raise _Unroutable(
            f"several Secrets have the name {quoted(shown(name))}. Rename all but one, or use "
            "spec.destination.server."
        )

    # Step 3: build the clusters

    def _rebuild(self, server: str) -> None:
        """Replace a server's Cluster in the sorted lists, or remove it if its Secrets have gone."""
        url = self.stand_ins.pop(server, server)
        if self._behind.get(url, server) == server:
            self._behind.pop(url, None)
            self._remove(url)
        if server in self._by_server:
            cluster = self._cluster(server)
            if cluster.server != server:
                # A Secret whose credential has changed takes over the stand-in that it had.
                self._remove(cluster.server)
                self.stand_ins[server], self._behind[cluster.server] = cluster.server, server
            insort(self._listed if self._is_load(cluster) else self._unlisted, cluster, key=_SERVER)

    def _remove(self, server: str) -> None:
        for clusters in (self._listed, self._unlisted):
            at = bisect_left(clusters, server, key=_SERVER)
            if at < len(clusters) and clusters[at].server == server:
                del clusters[at]

    def _cluster(self, server: str) -> Cluster:
        # The local cluster's placeholder has no name, and is left out.
        secrets = tuple(each for name, each in sorted(self._by_server[server].items()) if name)
        name = (secrets[0].cluster_name or secrets[0].name) if secrets else LOCAL_NAME
        tally = combined([self._tallies[route] for route in self.routes_to(server)])
        # Argo CD's consistent hashing counts Applications by their exact destination.server. So
        # the empty URL gets all of those that go by a name.
        candidates = self._by_destination.get(server, {}) if server else self._tallies
        apps_by_url = sum(each.apps for route, each in candidates.items() if route.server == server)
        # The oldest Secret gives the stand-ins, so that a second one does not rename the cluster.
        label = min(secrets, key=attrgetter("created_at")).name if secrets else ""
        url, name = with_stand_ins(server, label), with_stand_ins(name, label)
        return Cluster(url, name if server else "", secrets, tally, apps_by_url)

    def _is_load(self, cluster: Cluster) -> bool:
        """Return whether a cluster gives a shard any work, and so belongs in the plan."""
        if not cluster.server:
            return False
        if not cluster.secrets:
            return cluster.tally.apps > 0
        return not (self.argo.skips_clusters and all(each.skipped for each in cluster.secrets))

    def _problems(self) -> list[Problem]:
        """Return a problem for each faulty Secret, and one for each reason that routes fail."""
        by_reason = defaultdict(list)
        for route, why in self._unroutable.items():
            by_reason[why].append(self._tallies[route])
        faulty = [secret for _, secret in sorted(self._faulty.items())]
        return [
            *(Problem(Cause.INVALID_SECRET, secret.ref, _fault(secret)) for secret in faulty),
            *(_unroutable_problem(combined(each), why) for why, each in sorted(by_reason.items())),
        ]


def _put(index: dict[str, dict[K, V]], group: str, key: K, value: V | None) -> None:
    """Set `index[group][key]`. None removes the key, and the group with its last key."""
    if value is not None:
        index.setdefault(group, {})[key] = value
    elif key in index.get(group, ()):
        del index[group][key]
        if not index[group]:
            del index[group]


def _fault(secret: ClusterSecret) -> str:
    """Return what to report about a Secret: its defect, a likely slip in its URL, or ""."""
    if secret.server != secret.server.strip():
        return (
            "data.server starts or ends with white space, which Argo CD takes as part of "
            "the URL. Write it again without; `echo` needs -n."
        )
    return secret.defect


def _unroutable_problem(tally: Tally, why: str) -> Problem:
    """Return one problem for all the Applications in `tally`, filed under the first of them."""
    first, *others = sorted(tally.examples)
    message = f"it counts as no load, since {why}"
    if others:
        message += f" The same goes for {', '.join(others)}"
    if unnamed := tally.apps - len(tally.examples):
        message += f" and {unnamed:,} more"
    if others:
        message += "."
    return Problem(Cause.INVALID_DESTINATION, Ref("Application", first), message, advice=True)


@functools.lru_cache(maxsize=4096)
def namespace_matches(namespace: str, patterns: tuple[str, ...]) -> bool:
    """Return whether a namespace matches any of Argo CD's patterns.

    Each pattern is a glob or a /regular expression/. A broken one matches nothing.
    """
    for pattern in patterns:
        try:
            if len(pattern) > 1 and pattern.startswith("/") and pattern.endswith("/"):
                if re.search(pattern[1:-1], namespace):
                    return True
            elif fnmatch.fnmatch(namespace, pattern, flags=fnmatch.BRACE | fnmatch.CASE):
                return True
        except Exception:  # Too many braces, repeats or groups each raise a different type.
            continue
    return False
