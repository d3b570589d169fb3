"""Where stock Argo CD runs a cluster, with or without a shard in its Secret, and how surely."""

import functools
from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from ballast.model.health import Scrape
from ballast.model.names import LOCAL_SERVER
from ballast.model.placement import Algorithm, Registration
from ballast.model.snapshot import Cluster, Snapshot
from ballast.planning.argocd.algorithms import assign

# A pod has listed an Application by the time that it is this old.
LISTED_SECONDS = 10

# By server: the shards whose pods say that they run it.
Claimants = Mapping[str, tuple[int, ...]]


class Basis(Enum):
    # From the Secret, or from an algorithm whose every input is known.
    CERTAIN = auto()
    # From the pods' metrics, where they tell more than that.
    CLAIMED = auto()
    GUESSED = auto()


class Owner(Struct, frozen=True, gc=False):
    # None: no pod owns it or, if that is guessed, there is nothing to go by.
    shard: int | None
    basis: Basis
    # The pods run it elsewhere than Argo CD's algorithm, as Ballast sees it, would have to.
    contradicts: bool = False

    @property
    def guessed(self) -> bool:
        return self.basis is Basis.GUESSED


@functools.cache
def _certainly(shard: int | None) -> Owner:
    return Owner(shard, Basis.CERTAIN)


def heard(snapshot: Snapshot) -> dict[int, Scrape]:
    """By shard, each pod whose last scrape worked. One beyond the count may be a second shard 0."""
    scrapes = ((each.shard, snapshot.scrapes.get(each.pod.name)) for each in snapshot.pods)
    return {n: each for n, each in scrapes if n is not None and each and not each.failures}


def claimants(snapshot: Snapshot) -> Claimants:
    return _by_server(tuple((n, each.sample.claimed) for n, each in heard(snapshot).items()))


@functools.lru_cache(maxsize=1)
def _by_server(claims: tuple[tuple[int, frozenset[str]], ...]) -> Claimants:
    by_server: dict[str, tuple[int, ...]] = {}
    for shard, servers in claims:
        alone = (shard,)
        for server in servers:
            by_server[server] = by_server.get(server, ()) + alone
    return by_server


def _registration(cluster: Cluster) -> Registration:
    # Of several Secrets for one server Argo CD uses the last that it saw, which cannot be known.
    # After a restart that is the last by name.
    uid = cluster.secrets[-1].uid if cluster.secrets else ""
    return Registration(cluster.server, uid, cluster.apps_by_url)


def written_shard(cluster: Cluster) -> int | None:
    """With one, a cluster's owner depends on no other cluster and on no pod's word."""
    return cluster.secrets[-1].shard if cluster.secrets else None


def _has_one_uid(cluster: Cluster) -> bool:
    return len(cluster.secrets) <= 1 and all(secret.uid for secret in cluster.secrets)


class Owners:
    """Argo CD's view, for pods that believe in `believed` shards of which `count` exist."""

    def __init__(self, snapshot: Snapshot, believed: int, count: int, agreed: bool = True) -> None:
        self._snapshot, self._argo = snapshot, snapshot.argo
        self.believed, self.count, self.agreed = believed, count, agreed

    @functools.cached_property
    def _registered(self) -> list[Cluster]:
        known = (*self._snapshot.clusters, *self._snapshot.unlisted)
        return [each for each in known if not self._lingers(each)]

    @functools.cached_property
    def _assigned(self) -> dict[str, int]:
        return assign(self._argo.algorithm, [*map(_registration, self._registered)], self.believed)

    @functools.cached_property
    def _ranks_are_known(self) -> bool:
        return all(map(_has_one_uid, self._registered))

    @functools.cached_property
    def _claims(self) -> tuple[dict[int, Scrape], Claimants]:
        snapshot = self._snapshot
        return ({}, {}) if snapshot.claims_pending else (heard(snapshot), claimants(snapshot))

    def _lingers(self, cluster: Cluster) -> bool:
        return self._argo.local_lingers and cluster.server == LOCAL_SERVER

    def _can_compute(self, cluster: Cluster) -> bool:
        state = self._snapshot.state
        if not self._argo.algorithm_known or (state and state.disproved is self._argo.algorithm):
            return False
        if not cluster.secrets:
            # Every algorithm places the local cluster first.
            return True
        if self._argo.algorithm is Algorithm.ROUND_ROBIN:
            return self._ranks_are_known
        # Under consistent hashing each pod goes by its own, dated counts of Applications.
        return self._argo.algorithm is Algorithm.LEGACY and _has_one_uid(cluster)

    def by_default(self, cluster: Cluster) -> Owner:
        """Its owner if its Secrets named no shard."""
        if self.believed <= 1 or self._lingers(cluster):
            return Owner(0, Basis.CERTAIN if self.agreed else Basis.GUESSED)
        if cluster.secrets and not cluster.secrets[-1].uid:
            return Owner(None, Basis.GUESSED)
        if self._argo.algorithm is Algorithm.LEGACY:
            # The one algorithm that needs no look at the rest of the fleet.
            shard = assign(Algorithm.LEGACY, [_registration(cluster)], self.believed)[
                cluster.server
            ]
        else:
            shard = self._assigned[cluster.server]
        basis = Basis.CERTAIN if self.agreed and self._can_compute(cluster) else Basis.GUESSED
        return Owner(shard if shard < self.count else None, basis)

    def _by_claims(self, cluster: Cluster, computed: Owner) -> Owner:
        """What the pods say outranks what their settings suggest."""
        scrapes, claims = self._claims
        claiming = claims.get(cluster.server, ())
        if len(claiming) == 1 and claiming[0] < self.count:
            agrees = computed == Owner(claiming[0], Basis.CERTAIN)
            return computed if agrees else Owner(claiming[0], Basis.CLAIMED, not computed.guessed)
        if claiming:
            return Owner(min(claiming) if min(claiming) < self.count else None, Basis.GUESSED)
        would_show = self._argo.would_show(cluster)
        listed_at = cluster.tally.created_at + LISTED_SECONDS
        silent = {n for n, each in scrapes.items() if would_show and each.at > listed_at}
        if claims and silent.issuperset(range(self.count)):
            return Owner(None, Basis.CLAIMED)
        return Owner(computed.shard, Basis.GUESSED) if computed.shard in silent else computed

    def of(self, cluster: Cluster, ask: bool = True) -> Owner:
        """`ask` is whether the running pods' word counts."""
        if (shard := written_shard(cluster)) is None:
            computed = self.by_default(cluster)
            return self._by_claims(cluster, computed) if ask else computed
        if shard >= self.believed:
            # A pod that has yet to restart may still run it.
            return Owner(0, Basis.CERTAIN if self.agreed else Basis.GUESSED)
        return _certainly(shard if 0 <= shard < self.count else None)
