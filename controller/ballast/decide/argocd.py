"""Where stock Argo CD runs a cluster, and how sure Ballast can be of that.

A Secret that names a shard settles it, except that Argo CD takes a number past its last shard for
0. For a cluster whose Secret names none, the best evidence is the pods' own metrics, the next best
is Argo CD's algorithm if all of its inputs are known, and anything else is a guess. The algorithms
here give the same results as Argo CD's, which tests/data/argocd-placements.json records.
"""

import functools
import hashlib
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import product

from msgspec import Struct

from ballast.model.names import LOCAL_SERVER
from ballast.model.placement import Algorithm, Registration
from ballast.model.snapshot import Cluster, Scrape, Snapshot

# These two are Argo CD's own, for its consistent hashing.
_POINTS_PER_SHARD = 1000
_LOAD_FACTOR = 1.25

# A pod's metrics show an Application at the latest this long after its creation.
LISTED_SECONDS = 10

# By server: the shards whose pods say that they run it.
Claimants = Mapping[str, tuple[int, ...]]


def assign(
    algorithm: Algorithm, registrations: Sequence[Registration], shards: int
) -> dict[str, int]:
    """Return the shard that the algorithm gives each server.

    `registrations` must include the clusters whose Secrets name a shard, since Argo CD counts those
    too when it places the others.
    """
    if shards <= 1:
        return {each.server: 0 for each in registrations}
    ranked = sorted(registrations, key=lambda each: (each.uid, each.server))
    if algorithm is Algorithm.LEGACY:
        return {each.server: _legacy_shard(each.uid, shards) for each in ranked}
    if algorithm is Algorithm.ROUND_ROBIN:
        return {each.server: rank % shards for rank, each in enumerate(ranked)}
    return _bounded_load_hashing(ranked, shards)


def _legacy_shard(uid: str, shards: int) -> int:
    """Return the UID's FNV-1a hash modulo the shard count, or 0 for a cluster without a UID."""
    digest = 2166136261
    for byte in uid.encode():
        digest = (digest ^ byte) * 16777619 % 2**32
    return digest % shards if uid else 0


def _position(key: str) -> int:
    """Return the key's position on Argo CD's hash ring."""
    return int.from_bytes(hashlib.blake2b(key.encode()).digest()[:8], "little")


@functools.lru_cache(maxsize=3)
def _ring(shards: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the sorted positions on Argo CD's hash ring, and the shard at each."""
    # Argo CD joins the two numbers with nothing between, so some collide. The last one wins.
    points = product(range(shards), range(_POINTS_PER_SHARD))
    circle = sorted({_position(f"{shard}{point}"): shard for shard, point in points}.items())
    positions, owners = zip(*circle, strict=True)
    return positions, owners


def _bounded_load_hashing(ranked: Sequence[Registration], shards: int) -> dict[str, int]:
    """Give each cluster the first shard from its position on the ring that is not yet full."""
    positions, owners = _ring(shards)
    booked = [0] * shards
    booked_in_all = 0
    placed = {}
    for each in ranked:
        # Argo CD asks whether a shard is full now, not whether this cluster would fit.
        limit = math.ceil(((booked_in_all + 1) // shards or 1) * _LOAD_FACTOR)
        start = bisect_right(positions, _position(each.uid))
        clockwise = (owners[at % len(owners)] for at in range(start, start + len(owners)))
        shard = next(shard for shard in clockwise if booked[shard] < limit)
        placed[each.server] = shard
        booked[shard] += each.apps
        booked_in_all += each.apps
    return placed


class Certainty(Enum):
    """How a cluster's owner is known."""

    # From the Secret, or from an algorithm whose every input is known.
    CERTAIN = auto()
    # From the pods' metrics, where those tell what the algorithm does not.
    CLAIMED = auto()
    GUESSED = auto()


class Owner(Struct, frozen=True, gc=False):
    """The shard whose pod runs a cluster."""

    # None means that no pod owns the cluster or, with GUESSED, that its owner is unknown.
    shard: int | None
    certainty: Certainty
    # The pods run it on another shard than the algorithm in their settings gives.
    contradicts: bool = False

    @property
    def guessed(self) -> bool:
        return self.certainty is Certainty.GUESSED


@functools.cache
def _certain_owner(shard: int | None) -> Owner:
    """Return an Owner that all the clusters of one shard share, which saves memory."""
    return Owner(shard, Certainty.CERTAIN)


def heard(snapshot: Snapshot) -> dict[int, Scrape]:
    """Return the last scrape of each pod that answered it, by shard.

    A pod beyond the shard count is included, since it may be acting as a second shard 0.
    """
    scrapes = ((each.shard, snapshot.scrapes.get(each.pod.name)) for each in snapshot.pods)
    return {n: each for n, each in scrapes if n is not None and each and not each.failures}


def claimants(snapshot: Snapshot) -> Claimants:
    """Return the shards whose pods say that they run each cluster, by server."""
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
    """Return the shard that Argo CD reads from the cluster's Secrets, if they name one."""
    return cluster.secrets[-1].shard if cluster.secrets else None


def _has_one_uid(cluster: Cluster) -> bool:
    """Return whether it is known which UID Argo CD hashes for the cluster."""
    return len(cluster.secrets) <= 1 and all(secret.uid for secret in cluster.secrets)


class Owners:
    """Tells which pod runs each cluster of a snapshot.

    The pods believe that there are `believed` shards, of which `count` have a pod. `agreed` is
    False while some pods believe another number, as they do during a rollout.
    """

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
        """Return whether this is a disabled local cluster, which shard 0 goes on running."""
        return self._argo.local_lingers and cluster.server == LOCAL_SERVER

    def _can_compute(self, cluster: Cluster) -> bool:
        """Return whether every input that the algorithm needs for the cluster is known."""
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
        """Return the owner that Argo CD's algorithm would give the cluster if it had no shard."""
        if self.believed <= 1 or self._lingers(cluster):
            return Owner(0, Certainty.CERTAIN if self.agreed else Certainty.GUESSED)
        if cluster.secrets and not cluster.secrets[-1].uid:
            return Owner(None, Certainty.GUESSED)
        if self._argo.algorithm is Algorithm.LEGACY:
            # Only this algorithm can place a cluster without a look at the rest of the fleet.
            shard = _legacy_shard(_registration(cluster).uid, self.believed)
        else:
            shard = self._assigned[cluster.server]
        certain = self.agreed and self._can_compute(cluster)
        certainty = Certainty.CERTAIN if certain else Certainty.GUESSED
        return Owner(shard if shard < self.count else None, certainty)

    def _by_claims(self, cluster: Cluster, computed: Owner) -> Owner:
        """Return the owner by the pods' metrics or, where they say nothing, the `computed` one."""
        scrapes, claims = self._claims
        claiming = claims.get(cluster.server, ())
        if len(claiming) == 1 and claiming[0] < self.count:
            if computed == Owner(claiming[0], Certainty.CERTAIN):
                return computed
            return Owner(claiming[0], Certainty.CLAIMED, contradicts=not computed.guessed)
        if claiming:
            return Owner(min(claiming) if min(claiming) < self.count else None, Certainty.GUESSED)
        would_show = self._argo.would_show(cluster)
        listed_at = cluster.tally.created_at + LISTED_SECONDS
        silent = {n for n, each in scrapes.items() if would_show and each.at > listed_at}
        if claims and silent.issuperset(range(self.count)):
            return Owner(None, Certainty.CLAIMED)
        return Owner(computed.shard, Certainty.GUESSED) if computed.shard in silent else computed

    def of(self, cluster: Cluster, ask: bool = True) -> Owner:
        """Return the cluster's owner. Without `ask`, the running pods' metrics do not count."""
        if (shard := written_shard(cluster)) is None:
            computed = self.by_default(cluster)
            return self._by_claims(cluster, computed) if ask else computed
        if shard >= self.believed:
            # A pod that has yet to restart may still run it.
            return Owner(0, Certainty.CERTAIN if self.agreed else Certainty.GUESSED)
        return _certain_owner(shard if 0 <= shard < self.count else None)
