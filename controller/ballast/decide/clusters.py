"""Each cluster by itself: its last write, its settings, who owns its shard, and what it costs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set

from msgspec import Struct

from ballast.decide.argocd import Certainty, Owner, Owners, written_shard
from ballast.decide.health import Shards
from ballast.decide.inputs import ClusterFacts, FleetFacts, Inputs, ShardFacts
from ballast.decide.other_writers import Undone, explain_undoing, foresee
from ballast.decide.ownership import (
    advise,
    explain_false_pins,
    explain_guesses,
    has_our_shard,
    is_enabled,
    resolve_ownership,
    restrict,
)
from ballast.decide.settings import (
    Entries,
    accept,
    apply_overrides,
    check_shards_exist,
    check_unused,
    read_declared,
    with_value,
)
from ballast.decide.topology import Topology
from ballast.model.decision import NOTHING, Findings, Landed, merged, notice, wake_at
from ballast.model.messages import counted
from ballast.model.placement import Algorithm
from ballast.model.report import Restriction, Signals
from ballast.model.settings import Override, Settings
from ballast.model.snapshot import Cluster
from ballast.model.state import Change, ClusterRecord, Intent

# A Secret that is deleted and made again within this time gets its old shard back.
DEPARTED_SECONDS = 24 * 3600
MAX_DEPARTED = 1000

# A request that has not landed by now never will.
INTENT_SECONDS = 600

# A remembered signal follows the measured one only once it is this far off.
DEADBAND = 0.1


class FactFinder:
    """Gathers each cluster's facts from one snapshot."""

    def __init__(self, inputs: Inputs, owners: Owners) -> None:
        self._snapshot = snapshot = inputs.snapshot
        self._owners, self._records = owners, inputs.previous.clusters
        self._newcomer = ClusterRecord(arriving=snapshot.state is not None and inputs.spec.writes)
        self.premises = owners.believed, owners.count, owners.agreed, snapshot.admission
        self._overrides: dict[str, tuple[Override, ...]] = defaultdict(tuple)
        for override in snapshot.overrides:
            self._overrides[override.server] += (override,)
        self._homes = {server: members[0] for server, members in snapshot.splits.items()}
        self._objects: dict[str, float] = {}
        self._seconds: dict[str, float] = {}
        # Pods that are read for their memory alone must not have every cluster assessed again.
        scrapes = snapshot.scrapes.values() if inputs.spec.scrapes else ()
        for scrape in sorted(scrapes, key=lambda each: each.at):
            self._objects.update(scrape.objects)
            self._seconds.update(scrape.reconcile_seconds)
        self._named = set(self._overrides).union(
            snapshot.refusals, snapshot.written, self._objects, self._seconds, self._homes
        )

    def of(self, cluster: Cluster) -> ClusterFacts:
        server, snapshot = cluster.server, self._snapshot
        return ClusterFacts(
            cluster,
            self._records.get(server, self._newcomer),
            self._owners.of(cluster),
            self._overrides.get(server, ()),
            snapshot.refusals.get(server),
            snapshot.written.get(server),
            self._objects.get(server),
            self._seconds.get(server),
            snapshot.admission,
            self._homes.get(server),
            plain=server not in self._named and written_shard(cluster) is not None,
        )

    def same(self, facts: ClusterFacts, cluster: Cluster) -> bool:
        """Whether these, from a finder with the same premises, are still the cluster's."""
        server = cluster.server
        if facts.plain and server not in self._named:
            return facts.cluster == cluster and facts.record == self._records.get(
                server, self._newcomer
            )
        return facts == self.of(cluster)


def welcome_back(cluster: Cluster, record: ClusterRecord, fleet: FleetFacts) -> ClusterRecord:
    """A Secret that is made again gets its old shard only if that shard takes work."""
    if record.gone_at is None:
        return record
    usable = [number for number, shard in enumerate(fleet.shards) if shard.usable]
    blank = all(secret.shard_text is None for secret in cluster.secrets)
    if blank and record.shard not in usable:
        return record.returned().starting_over(arriving=fleet.spec.writes)
    return record.returned()


def departed_records(inputs: Inputs, absent: Set[str]) -> dict[str, ClusterRecord]:
    """Those that are worth keeping, the latest first."""
    known = inputs.previous.clusters
    departed = [
        (record.gone_at or 0, server, record)
        for server in absent
        if (record := known[server].departed(inputs.now)).intent or record.last_shard is not None
    ]
    return {
        server: record
        for gone_at, server, record in sorted(departed, reverse=True)[:MAX_DEPARTED]
        if inputs.now < gone_at + DEPARTED_SECONDS
    }


def last_departure(inputs: Inputs, absent: Set[str]) -> float:
    """Rebalancing settles after it, so that a Secret that is away for a moment sets off none."""
    known, before = inputs.previous.clusters, inputs.previous.departure_at
    left = any(known[server].gone_at is None for server in absent)
    # A steady trickle of departures must leave time for moves.
    rested = inputs.now >= before + 2 * inputs.spec.moves.settle_seconds
    return inputs.now if left and rested else before


class Recovered(Struct, frozen=True):
    record: ClusterRecord
    landed: Landed | None
    findings: Findings


def recover(facts: ClusterFacts, record: ClusterRecord, now: float) -> Recovered:
    cluster, intent = facts.cluster, record.intent
    if intent is None:
        return Recovered(record, None, NOTHING)
    hits = [secret.shard == intent.value for secret in cluster.secrets]
    if (hits and all(hits)) or facts.written_at == intent.at:
        landed = Landed(cluster.name, intent, cluster.tally.apps)
        return Recovered(
            record.landed(intent, now, cluster.tally), landed, _announce(cluster, intent)
        )
    if any(hits):
        return Recovered(record, None, NOTHING)
    refused = facts.refusal is not None and facts.refusal.definite
    if refused or now >= intent.at + INTENT_SECONDS:
        return Recovered(record.intending(None), None, NOTHING)
    return Recovered(record, None, wake_at(intent.at + INTENT_SECONDS))


def _announce(cluster: Cluster, intent: Intent) -> Findings:
    name, apps = cluster.name, counted(cluster.tally.apps, "Application")
    detail = f"; {intent.detail}" if intent.detail else ""
    if intent.moves:
        source = "no shard" if intent.source is None else f"shard {intent.source}"
        target = f"shard {intent.to}"
        if intent.guessed and intent.change is Change.RELEASE:
            target = "the shard that Argo CD chooses"
        elif intent.guessed:
            source = "an unknown shard"
        message = f"Moved {name} ({apps}) from {source} to {target}: {intent.reason}{detail}"
        if intent.during_sync:
            return notice("Moved", f"{message}; a sync was still running", warning=True)
        return notice("Moved", message)
    if intent.change is Change.RELEASE:
        return notice("Released", f"Removed the shard of {name}, which stays on shard {intent.to}")
    if intent.change is Change.PLACE:
        return notice("Placed", f"Placed {name} ({apps}) on shard {intent.to}{detail}")
    if intent.change is Change.RECORD:
        message = f"Recorded {name} on shard {intent.to}, where it already runs{detail}"
        return notice("Pinned", message) if detail else NOTHING
    if intent.change is Change.RESTORE:
        return notice("Restored", f"Restored shard {intent.to} on {name}{detail}")
    return notice("Aligned", f"Gave every Secret of {name} the same shard, {intent.to}{detail}")


def _steadied(remembered: float | None, measured: float | None) -> float | None:
    if measured is None:
        return remembered
    measured = round(measured, 2)
    if remembered is not None and abs(measured - remembered) <= max(0.01, DEADBAND * remembered):
        return remembered
    return measured


def read_signals(
    facts: ClusterFacts, record: ClusterRecord, scraping: bool
) -> tuple[Signals, ClusterRecord]:
    tally = facts.cluster.tally
    measured = (
        _steadied(record.resources, tally.resources or None),
        _steadied(record.cached_objects, facts.cached_objects) if scraping else None,
        _steadied(record.reconcile_seconds, facts.reconcile_seconds) if scraping else None,
    )
    if tally.apps:
        return Signals(tally.apps, *measured), record.measured(*measured)
    # Argo CD builds no cache for a cluster without Applications: that is a true zero.
    return Signals(0, 0, 0, 0) if scraping else Signals(0, 0), record.measured(*measured)


class AssessedCluster(Struct, frozen=True, gc=False):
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
    """Every cluster's assessment, and what they come to together."""

    # In the snapshot's order.
    by_server: Mapping[str, AssessedCluster]
    # The servers that have a stored record and are no longer in the fleet.
    absent: frozenset[str]
    # The writes that this decision is the first to see in the Secrets.
    landed: tuple[Landed, ...]
    # Only the pods' metrics can tell for sure where some of the clusters run.
    asks_pods: bool
    # The algorithm that the pods' settings name, if their metrics have contradicted it.
    disproved: Algorithm | None
    findings: Findings

    def __iter__(self) -> Iterator[AssessedCluster]:
        return iter(self.by_server.values())


class Cache:
    """The last decision's assessments, to be used again for the clusters that have not changed.

    Only one decision at a time may use it.
    """

    def __init__(self) -> None:
        # What all of those assessments were made under.
        self.premises: object = None
        self.by_server: Mapping[str, AssessedCluster] = {}


def _assess(
    facts: ClusterFacts, fleet: FleetFacts, entries: Entries, now: float, released: Owners | None
) -> AssessedCluster:
    cluster, discovery = facts.cluster, fleet.spec.discovery
    recovered = recover(facts, welcome_back(cluster, facts.record.as_of(now), fleet), now)
    record = recovered.record

    declared = read_declared(cluster, entries, discovery.parameters)
    written = has_our_shard(cluster, record)
    accepted = accept(cluster, declared, record.settings, written, fleet.desired)
    record = record.accepting(accepted.last_good)
    settings, overridden = apply_overrides(
        cluster, accepted.settings, facts.overrides, discovery, now
    )
    if facts.home is not None:
        settings = with_value(settings, "pin", facts.home, "home in spec.split")
    gone = check_shards_exist(cluster, settings, fleet.desired)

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
    return AssessedCluster(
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


def assess_clusters(inputs: Inputs, topology: Topology, shards: Shards, cache: Cache) -> Clusters:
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
    entries = Entries(spec.discovery.clusters)
    finder = FactFinder(inputs, owners)
    earlier = cache.by_server if cache.premises == (fleet, finder.premises) else {}
    # Pods that disagree on the count would give a released cluster two owners, or none.
    released = owners if topology.agreed else None
    by_server = {}
    for cluster in snapshot.clusters:
        each = earlier.get(cluster.server)
        if not (
            each and each.valid_from <= now < each.valid_until and finder.same(each.facts, cluster)
        ):
            each = _assess(finder.of(cluster), fleet, entries, now, released)
        by_server[cluster.server] = each
    cache.premises, cache.by_server = (fleet, finder.premises), by_server

    every = by_server.values()
    restricted = [(e.cluster, e.restriction, e.owner) for e in every if e.restriction]
    # A new cluster, and one whose shard is put back, get theirs wherever they are.
    left = [e for e in every if not e.explicit and e.required_write in (None, Change.RECORD)]
    guessed = [each.cluster.name for each in left if each.owner.guessed]
    telling = [e for e in every if e.findings is not NOTHING or e.undone or e.landed]
    undone = [pair for each in telling for pair in each.undone]
    findings = merged(
        [
            *[each.findings for each in telling],
            advise(inputs.policy, restricted),
            explain_guesses(inputs.policy, guessed),
            *explain_undoing(undone, writing=spec.writes and snapshot.policy is not None),
            check_unused(inputs.policy, spec, snapshot.clusters, topology.desired),
        ]
    )
    asks = any(each.required_write or each.owner.basis is not Certainty.CERTAIN for each in left)
    contradicted = any(each.owner.contradicts for each in left)
    disproved = snapshot.argo.algorithm if contradicted else inputs.previous.disproved
    landed = tuple(each.landed for each in telling if each.landed)
    absent = frozenset(inputs.previous.clusters).difference(by_server)
    return Clusters(by_server, absent, landed, asks, disproved, findings)
