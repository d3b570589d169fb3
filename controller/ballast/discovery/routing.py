"""Counts each Application for the cluster that Argo CD would send it to."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter

from msgspec import Struct
from wcmatch import fnmatch

from ballast.discovery.applications import combined
from ballast.model.memo import Memo
from ballast.model.names import LOCAL_NAME, LOCAL_SERVER
from ballast.model.objects import ClusterSecret, Ref, Route, Tally
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import ArgoSettings, Cluster
from ballast.model.words import quoted

# A server, its Secrets, the sums of its routes, and its Applications by exact URL.
_Parts = tuple[str, list[ClusterSecret], list[Tally], int]
ClusterMemo = Memo[_Parts, tuple[Cluster, bool]]


class Routed(Struct, frozen=True):
    clusters: tuple[Cluster, ...]
    server_of: Mapping[Route, str]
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


def _server(route: Route, known: Mapping[str, object], named: Mapping[str, list[str]]) -> str:
    if route.server and route.cluster_name:
        raise _Unroutable("spec.destination has both a server and a name. Remove one.")
    if route.server:
        if (server := route.server.rstrip("/")) not in known:
            raise _Unroutable(
                f"no cluster has the server {quoted(server, 200)}. Add that cluster to Argo CD, "
                "or correct spec.destination.server."
            )
        return server
    if not route.cluster_name:
        raise _Unroutable("spec.destination has neither a server nor a name. Set one.")
    match named.get(route.cluster_name, []):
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


def _cluster(parts: _Parts) -> tuple[Cluster, bool]:
    """Also says whether it is weighed."""
    server, group, tallies, by_url = parts
    name = (group[0].cluster_name or group[0].name) if group else LOCAL_NAME
    cluster = Cluster(server, name, tuple(group), combined(tallies), by_url)
    return cluster, not all(each.skipped for each in group) if group else cluster.tally.apps > 0


def route_applications(
    namespace: str,
    secrets: Iterable[ClusterSecret],
    tallies: Mapping[Route, Tally],
    projects: Mapping[str, tuple[str, ...]],
    argo: ArgoSettings,
    memo: ClusterMemo | None = None,
) -> Routed:
    problems = []
    by_server: dict[str, list[ClusterSecret]] = {LOCAL_SERVER: []} if argo.local_enabled else {}
    named, serverless = defaultdict(list), []
    for secret in sorted(secrets, key=attrgetter("name")):
        if secret.defect:
            problems.append(Problem(Cause.INVALID_SECRET, secret.ref, secret.defect))
            if secret.ranked:
                serverless.append(secret)
        elif argo.local_enabled or secret.server != LOCAL_SERVER:
            by_server.setdefault(secret.server, []).append(secret)
            named[secret.cluster_name].append(secret.server)
            if secret.server != secret.server.strip():
                message = (
                    "data.server starts or ends with white space, which Argo CD takes as part of "
                    "the URL. Write it again without; `echo` needs -n."
                )
                problems.append(Problem(Cause.INVALID_SECRET, secret.ref, message))

    server_of, counted, refused = {}, defaultdict(list), defaultdict(list)
    by_url: dict[str, int] = defaultdict(int)
    for route, tally in tallies.items():
        foreign = route.namespace != namespace
        if foreign and not namespace_matches(route.namespace, argo.app_namespaces):
            continue
        by_url[route.server] += tally.apps
        try:
            if foreign and not namespace_matches(route.namespace, projects.get(route.project, ())):
                raise _Unroutable(
                    f"AppProject {quoted(route.project)} does not allow its namespace. Add "
                    f"{route.namespace} to that project's spec.sourceNamespaces."
                )
            server = server_of[route] = _server(route, by_server, named)
            counted[server].append(tally)
        except _Unroutable as why:
            refused[str(why)].append(tally)
    problems += [_unroutable(combined(group), why) for why, group in sorted(refused.items())]

    listed: list[Cluster] = []
    # Argo CD files Secrets without a server under the empty URL, which holds a rank.
    unlisted = [Cluster("", "", tuple(serverless), apps_by_url=by_url[""])] if serverless else []
    memo = memo or ClusterMemo()
    for server in sorted(by_server):
        parts = server, by_server[server], counted[server], by_url[server]
        cluster, weighed = memo.get(server, parts, _cluster)
        (listed if weighed else unlisted).append(cluster)
    memo.keep_only(by_server.keys())
    return Routed(tuple(listed), server_of, problems, tuple(unlisted))
