"""Each cluster by itself: its last write, its settings, who owns its shard, and what it costs."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from ballast.model.cluster_record import Change, ClusterRecord
from ballast.model.decision import Landed
from ballast.model.findings import NOTHING, Findings, merged
from ballast.model.memo import Memo
from ballast.model.placement import Algorithm
from ballast.model.policy import ClusterEntry
from ballast.model.report import Restriction, Signals
from ballast.model.settings import Settings
from ballast.model.snapshot import Cluster
from ballast.model.table import Table
from ballast.planning.argocd.owners import Basis, Owner, Owners
from ballast.planning.decide.clusters.departures import welcome_back
from ballast.planning.decide.clusters.facts import ClusterFacts, FactFinder, FleetFacts, ShardFacts
from ballast.planning.decide.clusters.ownership import has_our_shard, is_enabled, resolve_ownership
from ballast.planning.decide.clusters.recovery import recover
from ballast.planning.decide.clusters.restrictions import (
    advise,
    explain_false_pins,
    explain_guesses,
    restrict,
)
from ballast.planning.decide.clusters.signals import read_signals
from ballast.planning.decide.clusters.undoing import Undone, explain_undoing, foresee
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.shards.health import Shards
from ballast.planning.decide.shards.topology import Topology
from ballast.planning.settings import resolve
from ballast.planning.settings.entries import Entries
from ballast.planning.settings.values import with_value


class Assessed(Struct, frozen=True, gc=False):
    cluster: Cluster
    secret_names: tuple[str, ...]
    record: ClusterRecord
    landed: Landed | None
    settings: Settings
    signals: Signals
    # Where Argo CD runs it, and whether that is because its Secrets say so.
    owner: Owner
    applied: int | None
    explicit: bool
    # Where planning starts from. None: it must be given a shard.
    baseline: int | None
    baseline_is_guessed: bool
    restriction: Restriction | None
    # What must be written even if it does not move.
    required_write: Change | None
    undone: tuple[Undone, ...]
    findings: Findings
    facts: ClusterFacts
    # The same facts give the same result from the first time until, but not at, the second.
    valid_from: float
    valid_until: float

    @property
    def moves_when_written(self) -> bool:
        """Even with no change of plan, its required write may give it another owner."""
        if self.required_write is Change.RELEASE:
            return self.baseline_is_guessed or self.baseline != self.applied
        return self.required_write is Change.RECORD and self.baseline_is_guessed


class Clusters(Struct, frozen=True):
    # By server, in the snapshot's order. A stage that asks this for a column, and does not walk
    # the fleet, works only on the clusters that have changed.
    table: Table[Assessed]
    # The servers that have a stored record and are no longer in the fleet.
    absent: frozenset[str]
    landed: tuple[Landed, ...]
    # Only the pods can tell for sure where some of them run.
    asks_pods: bool
    disproved: Algorithm | None
    findings: Findings

    @property
    def by_server(self) -> Mapping[str, Assessed]:
        return self.table.rows

    def __iter__(self) -> Iterator[Assessed]:
        return iter(self.by_server.values())


class Assessments:
    """Those of the last decision."""

    def __init__(self) -> None:
        self.entries = Memo[tuple[ClusterEntry, ...], Entries]()
        self.clusters = Memo[tuple[FleetFacts, object], Table[Assessed]]()


def _assess(
    facts: ClusterFacts, fleet: FleetFacts, entries: Entries, now: float, released: Owners | None
) -> Assessed:
    cluster, discovery = facts.cluster, fleet.spec.discovery
    recovered = recover(facts, welcome_back(cluster, facts.record.as_of(now), fleet), now)
    record = recovered.record

    declared = resolve.read_declared(cluster, entries, discovery.parameters)
    written = has_our_shard(cluster, record)
    accepted = resolve.accept(cluster, declared, record.settings, written, fleet.desired)
    record = record.accepting(accepted.last_good)
    settings, overridden = resolve.apply_overrides(
        cluster, accepted.settings, facts.overrides, discovery, now
    )
    if facts.home is not None:
        settings = with_value(settings, "pin", facts.home, "home in spec.split")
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
    record = record.seen(owned.baseline if facts.admission and record.shard is None else None)

    false_pins = explain_false_pins(cluster)
    findings = merged(
        (recovered.findings, accepted.findings, overridden, gone, false_pins, owned.findings)
    )
    # A record that changes may be stamped with the time. An override's validity changes with no
    # deadline, and where a cluster that opts out would go depends on the other clusters.
    opting_out = written and not is_enabled(settings, fleet.spec)
    lasts = record == facts.record and not facts.overrides and not opting_out
    return Assessed(
        cluster=cluster,
        secret_names=tuple(secret.name for secret in cluster.secrets),
        record=facts.record if lasts else record,
        landed=recovered.landed,
        settings=settings,
        signals=signals,
        owner=facts.owner,
        applied=facts.owner.shard,
        explicit=bool(cluster.secrets)
        and all(secret.shard == facts.owner.shard is not None for secret in cluster.secrets),
        baseline=owned.baseline,
        baseline_is_guessed=owned.guessed,
        restriction=owned.restriction,
        required_write=owned.required_write,
        undone=foresee(cluster, owned.restriction, fleet.spec, facts.admission),
        findings=findings,
        facts=facts,
        valid_from=now,
        valid_until=findings.wake_at if lasts else now,
    )


def assess_clusters(
    inputs: Inputs, topology: Topology, shards: Shards, cache: Assessments
) -> Clusters:
    snapshot, spec, now = inputs.snapshot, inputs.spec, inputs.now
    states = tuple(
        ShardFacts(
            each.record, each.usable, each.draining, each.pod.crashed_at if each.pod else None
        )
        for each in shards.each
    )
    whole = topology.believed <= topology.count
    ceiling = bool(spec.scaling.ceiling) or topology.ceiling > topology.count
    fleet = FleetFacts(spec, states, topology.desired, whole, ceiling)
    owners = Owners(snapshot, topology.believed, topology.count, topology.agreed)
    entries = cache.entries.get(None, spec.discovery.clusters, Entries)
    finder = FactFinder(inputs, owners)
    earlier = cache.clusters.find(None, (fleet, finder.premises)) or Table({})
    # Pods that disagree on the count would give a released cluster two owners, or none.
    released = owners if topology.agreed else None
    by_server, changed = {}, []
    for cluster in snapshot.clusters:
        each = earlier.rows.get(cluster.server)
        if not (
            each and each.valid_from <= now < each.valid_until and finder.same(each.facts, cluster)
        ):
            each = _assess(finder.of(cluster), fleet, entries, now, released)
            changed.append(cluster.server)
        by_server[cluster.server] = each
    table = cache.clusters.put(None, (fleet, finder.premises), Table(by_server, earlier, changed))

    held = table.where(lambda each: each.restriction).values()
    restricted = [(e.cluster, e.restriction, e.owner) for e in held if e.restriction]
    # A new cluster, and one whose shard is put back, get theirs wherever they are.
    left = table.where(
        lambda e: not e.explicit and e.required_write in (None, Change.RECORD)
    ).values()
    guessed = [each.cluster.name for each in left if each.owner.guessed]
    telling = table.where(lambda e: e.findings is not NOTHING or e.undone or e.landed).values()
    undone = [pair for each in telling for pair in each.undone]
    findings = merged(
        [
            *[each.findings for each in telling],
            advise(inputs.policy, restricted),
            explain_guesses(inputs.policy, guessed),
            *explain_undoing(undone, writing=spec.writes and snapshot.policy is not None),
            resolve.check_unused(inputs.policy, spec, snapshot.clusters, topology.desired),
        ]
    )
    asks = any(each.required_write or each.owner.basis is not Basis.CERTAIN for each in left)
    contradicted = any(each.owner.contradicts for each in left)
    disproved = snapshot.argo.algorithm if contradicted else inputs.previous.disproved
    landed = tuple(each.landed for each in telling if each.landed)
    absent = frozenset(inputs.previous.clusters).difference(by_server)
    return Clusters(table, absent, landed, asks, disproved, findings)
