"""Reads `argocd cluster list -o json` and `argocd admin cluster stats` as a Fleet.

Neither gives the shard count or says who set a shard. A Listing makes assumptions in their place,
and can state them.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from ballast.discovery.credentials import server_url, shown
from ballast.discovery.wire import Wire
from ballast.files.fleet import without_credentials
from ballast.model.fleet import MAX_CLUSTERS, Fleet, FleetCluster, new_fleet
from ballast.model.memory import BUILT_IN_KINDS, Costs
from ballast.model.messages import BadInput, counted, quoted, some
from ballast.model.names import LOCAL_SERVER
from ballast.model.placement import MAX_SHARDS, Reason

_Count = Annotated[int, Meta(ge=0, le=10**9)]


class _Cache(Wire):
    resources_count: _Count = 0
    apis_count: _Count = 0


class _Info(Wire):
    applications_count: _Count = 0
    cache_info: _Cache = field(default_factory=_Cache)


class _Entry(Wire):
    """One cluster of a listing. Its `config`, which may hold a credential, is never read."""

    server: str
    name: str = ""
    shard: Annotated[int, Meta(lt=MAX_SHARDS)] | None = None
    info: _Info = field(default_factory=_Info)


class Listing(Struct, frozen=True):
    """The clusters that the argocd CLI printed."""

    entries: list[_Entry]
    # True if the CLI worked the shards out, and false if they are those that the Secrets name.
    computed: bool
    # Some rows are blank, as when the CLI is given --shard.
    filtered: bool = False

    def fleet(self, assumed_shards: int | None) -> Fleet:
        """Return the listing as a Fleet. `assumed_shards` is used if no cluster shows a shard."""
        by_server = {server_url(each.server): each for each in self.entries}
        rows = Counter(server_url(each.server) for each in self.entries)
        # Several Secrets of one server give rows that agree.
        if differing := [e for e in self.entries if e.info != by_server[server_url(e.server)].info]:
            server = server_url(differing[0].server)
            raise BadInput(
                f"{rows[server]} rows have the server {quoted(shown(server), 200)}, and their "
                "counts differ. If the servers were masked, give each row one of its own"
            )
        if self.computed and not any(each.info.applications_count for each in self.entries):
            raise BadInput(
                "no cluster shows any Application, so the counts are missing. The argocd CLI takes "
                "them from Redis: check that it reaches that, or use kubectl's output"
            )
        clusters = without_credentials([self._cluster(*row) for row in by_server.items()])
        clusters = tuple(sorted(clusters, key=lambda each: each.server))
        named = [each.shard for each in clusters if each.shard is not None]
        count = max(named) + 1 if named else assumed_shards
        if not count:
            raise BadInput("no cluster names a shard, so the shard count is unknown. Give --shards")
        # The local cluster is left out if it has neither a Secret nor Applications.
        return new_fleet(count, tuple(c for c in clusters if c.apps or not c.immovable))

    def _cluster(self, server: str, entry: _Entry) -> FleetCluster:
        apps = entry.info.applications_count
        cache = entry.info.cache_info
        shard = entry.shard if entry.shard is not None and entry.shard >= 0 else None
        # Only a shard of its own shows that the local cluster has a Secret.
        immovable = server == LOCAL_SERVER and (self.computed or shard is None)
        kinds = max(0, cache.apis_count - BUILT_IN_KINDS)
        return FleetCluster(
            name=entry.name,
            server=server,
            apps=apps,
            uid="" if immovable else None,
            shard=shard,
            unplaced=Reason.OWNER_UNKNOWN if shard is None and not immovable else None,
            immovable=immovable,
            cached_objects=cache.resources_count or None,
            estimated_mib=round(Costs().of_cluster(apps, kinds, cache.resources_count)),
        )

    def caveats(self, fleet: Fleet, count_given: bool) -> Iterator[str]:
        """Yield a warning for each thing that the listing does not tell, with what is assumed."""
        if any(each.shard is not None for each in self.entries):
            if not count_given:
                yield (
                    f"the highest shard that is shown makes it {counted(fleet.shards, 'shard')}. "
                    "If there are more, give --shards."
                )
            yield (
                "every shard counts as movable, though Ballast keeps a hand-set one unless "
                "spec.adoptExisting is set."
            )
        if self.computed:
            yield (
                "the argocd CLI works SHARD out from its own --replicas and --sharding-method. "
                "Unless those were the controller's, the clusters run elsewhere."
            )
        if self.filtered:
            yield "some rows have no server, as with --shard, so clusters are missing."
        if any(each.immovable for each in fleet.clusters):
            yield "nothing shows that the local cluster has a Secret, so it counts as immovable."
        if idle := [each.name for each in fleet.clusters if not each.apps]:
            yield (
                f"no Applications are shown for {some(idle)}. Argo CD also shows none for a "
                "cluster that no pod has lately reported on."
            )


def _entry(raw: Any, place: str) -> _Entry:
    """Convert one cluster of a listing. `place` names it in an error."""
    try:
        entry = msgspec.convert(raw, _Entry, strict=False)
        (entry.name + entry.server).encode()
    except msgspec.ValidationError as error:
        raise BadInput(f"{place}: {error}") from None
    except UnicodeEncodeError:
        raise BadInput(f"{place}: holds half of a Unicode surrogate pair") from None
    if not server_url(entry.server.strip()):
        raise BadInput(f"{place}: its server is empty. Remove it")
    return entry


def _check_length(rows: list[Any]) -> None:
    if len(rows) > MAX_CLUSTERS:
        raise BadInput(f"lists {len(rows):,} clusters, and the limit is {MAX_CLUSTERS:,}")


def cluster_list(documents: list[Any]) -> Listing | None:
    """Return the listing if the documents are Argo CD's Cluster objects, from its CLI or API."""
    rows = documents
    match documents:
        case [list(items)] | [{"items": list(items)}]:
            rows = items
    first = rows[0] if rows else None
    if not isinstance(first, dict) or "server" not in first or "kind" in first or "apps" in first:
        return None
    _check_length(rows)
    entries = [_entry(row, f"cluster {number}") for number, row in enumerate(rows, start=1)]
    return Listing(entries, computed=False)


# A pasted table may follow a prompt, a fence or a few warnings, of up to this many characters.
_HEADER_WITHIN = 4096
_STATS_HEADER = re.compile(
    r"^\s*SERVER\s+SHARD\s+CONNECTION\s.*RESOURCES\sCOUNT[^\S\n]*$", re.MULTILINE
)
_LIST_HEADER = re.compile(r"^\s*SERVER\s+NAME\s+VERSION\s+STATUS\s", re.MULTILINE)
# CONNECTION is empty for a cluster that no pod has reported on.
_ROW = re.compile(r"\S+ -?[0-9]+( [A-Za-z]+)?( [0-9]+){3}")


def cluster_stats(text: str) -> Listing | None:
    """Return the listing if the text is the table that `argocd admin cluster stats` prints."""
    if _LIST_HEADER.search(text, endpos=_HEADER_WITHIN):
        raise BadInput("this table has no counts. Give `argocd cluster list` the flag -o json")
    if not (header := _STATS_HEADER.search(text, endpos=_HEADER_WITHIN)):
        return None
    lines = text[header.end() :].split("\n")
    _check_length(lines)
    entries = []
    filtered = False
    for number, line in enumerate(lines, start=text.count("\n", 0, header.end()) + 1):
        match line.split():
            case [] | ["```"]:
                pass
            case ["0", "0", "0", "0"]:
                filtered = True
            case [server, shard, *_, apps, objects] as cells if _ROW.fullmatch(" ".join(cells)):
                info = {"applicationsCount": apps, "cacheInfo": {"resourcesCount": objects}}
                row = {"server": server, "shard": shard, "info": info}
                entries.append(_entry(row, f"line {number}"))
            case _:
                raise BadInput(
                    f"line {number}: this is no row of the table, which has a server, a shard, a "
                    "connection and three whole numbers. Mend it, or remove it"
                )
    if filtered and not entries:
        raise BadInput(
            "every row of the table is blank. Argo CD prints that when --shard matches no cluster, "
            "or an Application's destination is unknown. Use `argocd cluster list -o json`"
        )
    if not entries:
        raise BadInput("the table has no rows")
    return Listing(entries, computed=True, filtered=filtered)
