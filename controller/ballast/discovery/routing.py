"""Counts each Application for the cluster that Argo CD would send it to."""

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
from ballast.model.messages import quoted
from ballast.model.names import LOCAL_NAME, LOCAL_SERVER
from ballast.model.objects import ClusterSecret, Ref, Route, Tally
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import ArgoSettings, Cluster

K = TypeVar("K")
V = TypeVar("V")
_SERVER = attrgetter("server")


class Routed(Struct, frozen=True):
    clusters: tuple[Cluster, ...]
    problems: list[Problem]
    # Registered with Argo CD, but not weighed. They still hold a rank in its algorithms.
    unlisted: tuple[Cluster, ...]


@functools.lru_cache(maxsize=4096)
def namespace_matches(namespace: str, patterns: tuple[str, ...]) -> bool:
    """Each pattern is a glob or a /regular expression/. A broken one matches nothing."""
    for pattern in patterns:
        try:
            if len(pattern) > 1 and pattern.startswith("/") and pattern.endswith("/"):
                if re.search(pattern[1:-1], namespace):
                    return True
            elif fnmatch.fnmatch(namespace, pattern, flags=fnmatch.BRACE | fnmatch.CASE):
                return True
        except Exception:  # Too many braces, repeats or groups each raise their own kind.
            continue
    return False


class _Unroutable(Exception):
    pass


def _server(
    route: Route, known: Mapping[str, object], named: Mapping[str, dict[str, ClusterSecret]]
) -> str:
    if route.server and route.cluster_name:
        raise _Unroutable("spec.destination has both a server and a name. Remove one.")
    if route.server:
        if not (server := route.server.rstrip("/")) or server not in known:
            raise _Unroutable(
                f"no cluster has the server {quoted(server, 200)}. Add that cluster to Argo CD, "
                "or correct spec.destination.server."
            )
        return server
    if not route.cluster_name:
        raise _Unroutable("spec.destination has neither a server nor a name. Set one.")
    match [secret.server for secret in named.get(route.cluster_name, {}).values()]:
        case [server]:
            return server
        case [] if route.cluster_name == LOCAL_NAME and LOCAL_SERVER in known:
            return LOCAL_SERVER
        case []:
            raise _Unroutable(
                f"no cluster has the name {quoted(route.cluster_name)}. Add that cluster to "
                "Argo CD, or correct spec.destination.name."
            )
    raise _Unroutable(
        f"several Secrets have the name {quoted(route.cluster_name)}. Rename all but one, or "
        "use spec.destination.server."
    )


def _unroutable(tally: Tally, why: str) -> Problem:
    first, *others = sorted(tally.examples)
    rest = tally.apps - len(tally.examples)
    also = f" The same goes for {', '.join(others)}" if others else ""
    also += (f" and {rest:,} more" if rest else "") + ("." if others else "")
    message = f"it counts as no load, since {why}{also}"
    return Problem(Cause.INVALID_DESTINATION, Ref("Application", first), message)


def _defect(secret: ClusterSecret) -> str:
    if secret.server != secret.server.strip():
        return (
            "data.server starts or ends with white space, which Argo CD takes as part of "
            "the URL. Write it again without; `echo` needs -n."
        )
    return secret.defect


def _news(known: Mapping[K, V], now: Mapping[K, V]) -> dict[K, V | None]:
    news: dict[K, V | None] = {key: each for key, each in now.items() if known.get(key) is not each}
    added = sum(key not in known for key in news)
    return news | dict.fromkeys(known.keys() - now.keys() if len(known) + added > len(now) else ())


def _follow(
    known: dict[K, V], news: Mapping[K, V | None]
) -> Iterator[tuple[K, V | None, V | None]]:
    """Each key with its old and its new value, once `known` has that."""
    for key, after in news.items():
        before = known.pop(key, None)
        if after is not None:
            known[key] = after
        yield key, before, after


def _file(index: dict[str, dict[K, V]], under: str, key: K, value: V | None) -> None:
    """None takes the key out."""
    if value is not None:
        index.setdefault(under, {})[key] = value
    elif index.get(under, {}).pop(key, None) is not None and not index[under]:
        del index[under]


class Router:
    """For one set of rules. It works again only on servers whose Secrets or sums have changed."""

    def __init__(
        self, namespace: str, projects: Mapping[str, tuple[str, ...]], argo: ArgoSettings
    ) -> None:
        self._namespace, self.projects, self.argo = namespace, dict(projects), argo
        self._secrets: dict[str, ClusterSecret] = {}
        self._tallies: dict[Route, Tally] = {}
        self._by_server: dict[str, dict[str, ClusterSecret]] = {}
        self._by_name: dict[str, dict[str, ClusterSecret]] = {}
        self._faulty: dict[str, ClusterSecret] = {}
        # Routes by the URL or name that they give. Then why each has no server, or which it has.
        self._addressed: dict[str, dict[Route, Tally]] = {}
        self._refused: dict[Route, str] = {}
        self.server_of: dict[Route, str] = {}
        # Both are sorted by server.
        self._listed: list[Cluster] = []
        self._unlisted: list[Cluster] = []
        if argo.local_enabled or argo.local_lingers:
            # An entry that no Secret can take out, since the local cluster needs none.
            self._by_server[LOCAL_SERVER] = {"": ClusterSecret("", "", cluster_name=LOCAL_NAME)}
            self._assemble(LOCAL_SERVER)

    def _note_secret(self, secret: ClusterSecret, present: bool) -> Iterator[Route]:
        """Gives the routes that may lead elsewhere now."""
        kept = secret if present else None
        if secret.server == LOCAL_SERVER and not self.argo.local_enabled:
            return
        self._faulty.pop(secret.name, None)
        if present and _defect(secret):
            self._faulty[secret.name] = secret
        # Argo CD files Secrets without a server under the empty URL, which holds a rank.
        if secret.ranked or not secret.defect:
            _file(self._by_server, secret.server, secret.name, kept)
        if not secret.defect:
            _file(self._by_name, secret.cluster_name, secret.name, kept)
            yield from self._addressed.get(secret.server, ())
            yield from self._addressed.get(secret.cluster_name, ())

    def _reroute(self, route: Route) -> Iterator[str]:
        """Gives the servers whose sums that changes."""
        yield route.server
        self._refused.pop(route, None)
        if (before := self.server_of.pop(route, None)) is not None:
            yield before
        if route not in self._tallies:
            return
        allowed = self.projects.get(route.project, ())
        try:
            if route.namespace != self._namespace and not namespace_matches(
                route.namespace, allowed
            ):
                raise _Unroutable(
                    f"AppProject {quoted(route.project)} does not allow its namespace. Add "
                    f"{route.namespace} to that project's spec.sourceNamespaces."
                )
            server = self.server_of[route] = _server(route, self._by_server, self._by_name)
        except _Unroutable as why:
            self._refused[route] = str(why)
        else:
            yield server

    def _assemble(self, server: str) -> None:
        for clusters in (self._listed, self._unlisted):
            at = bisect_left(clusters, server, key=_SERVER)
            if at < len(clusters) and clusters[at].server == server:
                del clusters[at]
        if server not in self._by_server:
            return
        secrets = tuple(each for name, each in sorted(self._by_server[server].items()) if name)
        name = (secrets[0].cluster_name or secrets[0].name) if secrets else LOCAL_NAME
        tally = combined([self._tallies[route] for route in self.routes_to(server)])
        routes = self._addressed.get(server, {}) if server else self._tallies
        by_url = sum(
            each.apps
            for route, each in routes.items()
            if route.server == server and self._handled(route)
        )
        skipped = self.argo.skips_clusters and all(each.skipped for each in secrets)
        weighed = not skipped if secrets else tally.apps > 0
        cluster = Cluster(server, name if server else "", secrets, tally, by_url)
        insort(self._listed if weighed and server else self._unlisted, cluster, key=_SERVER)

    def routes_to(self, server: str) -> Iterator[Route]:
        names = [secret.cluster_name for secret in self._by_server.get(server, {}).values()]
        for address in dict.fromkeys([server, *names]):
            for route in self._addressed.get(address, ()):
                if self.server_of.get(route) == server:
                    yield route

    def _handled(self, route: Route) -> bool:
        home = route.namespace == self._namespace
        return home or namespace_matches(route.namespace, self.argo.app_namespaces)

    def _problems(self) -> list[Problem]:
        refused = defaultdict(list)
        for route, why in self._refused.items():
            refused[why].append(self._tallies[route])
        faulty = [secret for _, secret in sorted(self._faulty.items())]
        return [
            *(Problem(Cause.INVALID_SECRET, secret.ref, _defect(secret)) for secret in faulty),
            *(_unroutable(combined(group), why) for why, group in sorted(refused.items())),
        ]

    def route(
        self, secrets: Mapping[str, ClusterSecret], tallies: Mapping[Route, Tally | None]
    ) -> Routed:
        """From every Secret, and the sums that changed since the last call. None: it has gone."""
        routes, servers = set[Route](), set[str]()
        for _, before, after in _follow(self._secrets, _news(self._secrets, secrets)):
            for secret, present in ((before, False), (after, True)):
                if secret:
                    routes.update(self._note_secret(secret, present))
                    servers.add(secret.server)
        for route, _, tally in _follow(self._tallies, tallies):
            if self._handled(route):
                address = route.server.rstrip("/") or route.cluster_name
                _file(self._addressed, address, route, tally)
                routes.add(route)
        for route in routes:
            servers.update(self._reroute(route))
        for server in servers:
            self._assemble(server)
        return Routed(tuple(self._listed), self._problems(), tuple(self._unlisted))
