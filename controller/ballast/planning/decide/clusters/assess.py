"""Each cluster by itself: its last write, its settings, who owns its shard, and what it costs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec import Struct

from ballast.model.decision import Landed
from ballast.model.findings import Findings, merged
from ballast.model.memo import Memo
from ballast.model.policy import ClusterEntry
from ballast.model.report import Restriction, Signals
from ballast.model.settings import Override, Settings
from ballast.model.snapshot import Cluster
from ballast.model.state import Change, ClusterRecord
from ballast.planning.argocd.owners import Owners
from ballast.planning.decide.clusters.departures import welcome_back
from ballast.planning.decide.clusters.facts import ClusterFacts, FleetFacts
from ballast.planning.decide.clusters.ownership import has_our_shard, is_enabled, resolve_ownership
from ballast.planning.decide.clusters.recovery import recover
from ballast.planning.decide.clusters.restrictions import advise, restrict
from ballast.planning.decide.clusters.signals import read_signals
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.shards.health import Shards
from ballast.planning.decide.shards.topology import Topology
from ballast.planning.settings import resolve
from ballast.planning.settings.entries import Entries


class Assessed(Struct, frozen=True, gc=False):
    cluster: Cluster
    secret_names: tuple[str, ...]
    record: ClusterRecord
    landed: Landed | None
    settings: Settings
    signals: Signals
    # Where Argo CD runs it, and whether that is because its Secrets say so.
    applied: int | None
    explicit: bool
    # Where planning starts from. None: it must be given a shard.
    baseline: int | None
    restriction: Restriction | None
    # What must be written even if it does not move.
    required_write: Change | None
    findings: Findings
    # The same facts give the same result from the first time until, but not at, the second.
    valid_from: float
    valid_until: float


class Clusters(Struct, frozen=True):
    # In the snapshot's order.
    by_server: Mapping[str, Assessed]
    landed: tuple[Landed, ...]
    findings: Findings

    def __iter__(self) -> Iterator[Assessed]:
        return iter(self.by_server.values())


class Cache:
    """What one decision leaves for the next. One decision at a time may use it."""

    def __init__(self) -> None:
        self.entries = Memo[tuple[ClusterEntry, ...], Entries]()
        # A change of the fleet's facts starts a new memo of the clusters.
        self.clusters = Memo[FleetFacts, Memo[ClusterFacts, Assessed]]()


def _assess(
    facts: ClusterFacts, fleet: FleetFacts, entries: Entries, now: float, released: Owners | None
) -> Assessed:
    cluster, discovery = facts.cluster, fleet.spec.discovery
    recovered = recover(facts, welcome_back(cluster, facts.record, fleet), now)
    record = recovered.record

    declared = resolve.read_declared(cluster, entries, discovery.parameters)
    managed = has_our_shard(cluster, record)
    accepted = resolve.accept(cluster, declared, record.settings, managed, fleet.desired)
    record = record.accepting(accepted.last_good)
    settings, overridden = resolve.apply_overrides(
        cluster, accepted.settings, facts.overrides, discovery, now
    )
    gone = resolve.check_shards_exist(cluster, settings, fleet.desired)

    owned = resolve_ownership(
        facts,
        record,
        settings,
        fleet,
        now,
        lambda: released.by_default(cluster) if released else None,
    )
    owned = restrict(cluster, owned, settings, fleet, now)
    signals, record = read_signals(facts, owned.record, fleet.spec.scrapes)

    findings = merged((recovered.findings, accepted.findings, overridden, gone, owned.findings))
    # A record that changes may be stamped with the time. An override's validity changes with no
    # deadline, and where a cluster that opts out would go depends on the other clusters.
    opting_out = managed and not is_enabled(settings, fleet.spec)
    lasts = record == facts.record and not facts.overrides and not opting_out
    return Assessed(
        cluster=cluster,
        secret_names=tuple(secret.name for secret in cluster.secrets),
        record=record,
        landed=recovered.landed,
        settings=settings,
        signals=signals,
        applied=facts.applied,
        explicit=bool(cluster.secrets)
        and all(secret.shard == facts.applied is not None for secret in cluster.secrets),
        baseline=owned.baseline,
        restriction=owned.restriction,
        required_write=owned.required_write,
        findings=findings,
        valid_from=now,
        valid_until=findings.wake_at if lasts else now,
    )


def _facts(inputs: Inputs, owners: Owners) -> Iterator[ClusterFacts]:
    snapshot, records = inputs.snapshot, inputs.previous.clusters
    newcomer = ClusterRecord(arriving=snapshot.state is not None and inputs.spec.writes)
    overrides: dict[str, tuple[Override, ...]] = defaultdict(tuple)
    for override in snapshot.overrides:
        overrides[override.server] += (override,)
    objects: dict[str, float] = {}
    seconds: dict[str, float] = {}
    for scrape in sorted(snapshot.scrapes.values(), key=lambda each: each.at):
        objects.update(scrape.objects)
        seconds.update(scrape.reconcile_seconds)
    for cluster in snapshot.clusters:
        server = cluster.server
        yield ClusterFacts(
            cluster,
            records.get(server, newcomer),
            owners.of(cluster),
            overrides.get(server, ()),
            snapshot.refusals.get(server),
            snapshot.written.get(server),
            objects.get(server),
            seconds.get(server),
        )


def assess_clusters(inputs: Inputs, topology: Topology, shards: Shards, cache: Cache) -> Clusters:
    snapshot, spec, now = inputs.snapshot, inputs.spec, inputs.now
    fleet = FleetFacts(spec, shards.each, topology.desired)
    owners = Owners(snapshot, topology.believed, topology.count)
    entries = cache.entries.get(None, spec.discovery.clusters, Entries)
    memo = cache.clusters.get(None, fleet, lambda _: Memo())
    # Pods that disagree on the count would give a released cluster two owners, or none.
    released = owners if topology.agreed else None
    by_server = {}
    for facts in _facts(inputs, owners):
        server = facts.cluster.server
        assessed = memo.find(server, facts)
        if assessed is None or not assessed.valid_from <= now < assessed.valid_until:
            assessed = memo.put(server, facts, _assess(facts, fleet, entries, now, released))
        by_server[server] = assessed
    memo.keep_only(by_server.keys())

    every = by_server.values()
    restricted = [(each.cluster, each.restriction) for each in every if each.restriction]
    findings = merged(
        [
            *[each.findings for each in every],
            advise(inputs.policy, restricted),
            resolve.check_unused(inputs.policy, spec, snapshot.clusters, topology.desired),
        ]
    )
    return Clusters(by_server, tuple(each.landed for each in every if each.landed), findings)
