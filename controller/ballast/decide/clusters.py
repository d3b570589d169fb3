"""Assesses each cluster by itself: its last write, its settings, who set its shard and its load.

Most clusters are the same from one decision to the next, and assessing thousands again is the
costliest part of one. So all that the assessment of a cluster may read is first gathered as its
`ClusterFacts`, and an assessment is used again for as long as those are equal and none of its
deadlines has passed.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide import ownership
from ballast.decide.argocd import Certainty, Owner, Owners, written_shard
from ballast.decide.health import Shards
from ballast.decide.inputs import ClusterFacts, FleetFacts, Inputs, ShardFacts
from ballast.decide.other_writers import Undone, explain_undoing, predict_undoing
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
from ballast.model.report import Restriction
from ballast.model.settings import Override, Settings
from ballast.model.signals import Signals
from ballast.model.snapshot import Cluster
from ballast.model.state import Change, ClusterRecord, Intent, past

# A Secret that is deleted and made again within this time gets its old shard back.
DEPARTED_SECONDS = 24 * 3600
MAX_DEPARTED = 1000

# A request that has not landed by now never will.
INTENT_SECONDS = 600

# A remembered signal follows the measured one only once they differ by this part, so that noise
# changes neither the plan nor the state.
DEADBAND = 0.1


class AssessedCluster(Struct, frozen=True, gc=False):
    """One cluster, and all that can be said of it without a look at the others."""

    cluster: Cluster
    secret_names: tuple[str, ...]
    # What is to be remembered of it, and its last write if this decision is the first to see that.
    record: ClusterRecord
    landed: Landed | None
    settings: Settings
    signals: Signals
    # Where Argo CD runs it. `applied` is `owner.shard`, and `explicit` says its Secrets name it.
    owner: Owner
    applied: int | None
    explicit: bool
    # The shard that planning starts from, or None if it must be given one. That is where it runs,
    # unless a required write is about to change that.
    baseline: int | None
    baseline_is_guessed: bool
    # Why Ballast may not choose its shard, if it may not.
    restriction: Restriction | None
    # What must be written even if the plan leaves it on its baseline.
    required_write: Change | None
    # Its Secrets whose shard another tool is expected to undo.
    undone: tuple[Undone, ...]
    findings: Findings
    # For the cache: these facts give this assessment for valid_from <= now < valid_until.
    facts: ClusterFacts
    valid_from: float
    valid_until: float

    @property
    def moves_when_written(self) -> bool:
        """Whether its required write may give it another owner, even where the plan does not."""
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


def assess_clusters(inputs: Inputs, topology: Topology, shards: Shards, cache: Cache) -> Clusters:
    """Assess every cluster that has changed since the cache was last used, and sum them up."""
    snapshot, spec, now = inputs.snapshot, inputs.spec, inputs.now
    states = tuple(ShardFacts(s.record.health, s.usable, s.draining) for s in shards.each)
    whole = topology.believed <= topology.count
    ceiling = bool(spec.scaling.ceiling) or topology.ceiling > topology.count
    fleet = FleetFacts(spec, states, topology.desired, whole, ceiling)
    owners = Owners(snapshot, topology.believed, topology.count, topology.agreed)
    entries = Entries(spec.discovery.clusters)
    finder = _FactFinder(inputs, owners)
    earlier = cache.by_server if cache.premises == (fleet, finder.premises) else {}
    # While pods disagree on the count, a released cluster could get two owners, or none.
    default_owners = owners if topology.agreed else None
    by_server = {}
    for cluster in snapshot.clusters:
        each = earlier.get(cluster.server)
        if not (
            each and each.valid_from <= now < each.valid_until and finder.same(each.facts, cluster)
        ):
            each = _assess(finder.of(cluster), fleet, entries, now, default_owners)
        by_server[cluster.server] = each
    cache.premises, cache.by_server = (fleet, finder.premises), by_server

    every = by_server.values()
    restricted = [(e.cluster, e.restriction, e.owner) for e in every if e.restriction]
    # Where these run matters, and no Secret says it. A cluster that is placed, repaired or
    # restored gets its shard wherever it runs.
    unrecorded = [e for e in every if not e.explicit and e.required_write in (None, Change.RECORD)]
    guessed = [each.cluster.name for each in unrecorded if each.owner.guessed]
    telling = [e for e in every if e.findings is not NOTHING or e.undone or e.landed]
    undone = [pair for each in telling for pair in each.undone]
    findings = merged(
        [
            *[each.findings for each in telling],
            ownership.explain_immovable(inputs.policy, restricted),
            ownership.explain_guesses(inputs.policy, guessed),
            *explain_undoing(undone, writing=spec.writes and snapshot.policy is not None),
            check_unused(inputs.policy, spec, snapshot.clusters, topology.desired),
        ]
    )
    asks = any(
        each.required_write or each.owner.certainty is not Certainty.CERTAIN for each in unrecorded
    )
    contradicted = any(each.owner.contradicts for each in unrecorded)
    disproved = snapshot.argo.algorithm if contradicted else inputs.previous.disproved
    landed = tuple(each.landed for each in telling if each.landed)
    absent = frozenset(inputs.previous.clusters).difference(by_server)
    return Clusters(by_server, absent, landed, asks, disproved, findings)


class _FactFinder:
    """Gathers each cluster's facts from one snapshot."""

    def __init__(self, inputs: Inputs, owners: Owners) -> None:
        self._snapshot = snapshot = inputs.snapshot
        self._owners, self._records = owners, inputs.previous.clusters
        # A cluster without a record is new, unless there is no state: then Ballast itself is.
        self._newcomer = ClusterRecord(arriving=snapshot.state is not None and inputs.spec.writes)
        self.premises = owners.believed, owners.count, owners.agreed, snapshot.admission
        self._overrides: dict[str, tuple[Override, ...]] = defaultdict(tuple)
        for override in snapshot.overrides:
            self._overrides[override.server] += (override,)
        self._homes = {server: members[0] for server, members in snapshot.splits.items()}
        self._objects: dict[str, float] = {}
        self._seconds: dict[str, float] = {}
        # Where pods are read only for their memory, a scrape must not change any cluster's facts.
        scrapes = snapshot.scrapes.values() if inputs.spec.scrapes else ()
        for scrape in sorted(scrapes, key=lambda each: each.at):
            self._objects.update(scrape.objects)
            self._seconds.update(scrape.reconcile_seconds)
        self._named = set(self._overrides).union(
            snapshot.refusals, snapshot.written, self._objects, self._seconds, self._homes
        )

    def of(self, cluster: Cluster) -> ClusterFacts:
        """Return the cluster's facts."""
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
        """Return whether `facts`, from a finder with the same premises, are still the cluster's."""
        server = cluster.server
        if facts.plain and server not in self._named:
            return facts.cluster == cluster and facts.record == self._records.get(
                server, self._newcomer
            )
        return facts == self.of(cluster)


def _assess(
    facts: ClusterFacts,
    fleet: FleetFacts,
    entries: Entries,
    now: float,
    default_owners: Owners | None,
) -> AssessedCluster:
    """Assess one cluster.

    `default_owners` tells where it would run without a shard. It is None while that cannot be told.
    """
    cluster, discovery = facts.cluster, fleet.spec.discovery
    record = _welcome_back(cluster, facts.record.as_of(now), fleet)
    record, landed, news = _follow_intent(facts, record, now)

    declared = read_declared(cluster, entries, discovery.parameters)
    written = ownership.has_our_shard(cluster, record)
    accepted = accept(cluster, declared, record.settings, written, fleet.desired)
    record = replace(record, settings=accepted.last_good)
    settings, overridden = apply_overrides(
        cluster, accepted.settings, facts.overrides, discovery, now
    )
    if facts.home is not None:
        settings = with_value(settings, "pin", facts.home, "home in spec.split")
    gone = check_shards_exist(cluster, settings, fleet.desired)

    owned = ownership.resolve_ownership(facts, record, settings, fleet, now, default_owners)
    owned = ownership.restrict(owned, settings, fleet, now)
    record = _with_signals(facts, owned.record, fleet.spec.scrapes)
    seen_on = owned.baseline if facts.admission and record.shard is None else None
    record = replace(record, seen_on=seen_on)

    false_pins = ownership.explain_false_pins(cluster)
    findings = merged((news, accepted.findings, overridden, gone, false_pins, owned.findings))
    # Three things keep an assessment from being used again. A record that has changed may bear
    # the time. An override can become valid with no deadline. And where a cluster that opts out
    # would go depends on the other clusters.
    opting_out = written and not ownership.is_enabled(settings, fleet.spec)
    lasts = record == facts.record and not facts.overrides and not opting_out
    return AssessedCluster(
        cluster=cluster,
        secret_names=tuple(secret.name for secret in cluster.secrets),
        record=facts.record if lasts else record,
        landed=landed,
        settings=settings,
        signals=_signals(cluster, record, fleet.spec.scrapes),
        owner=facts.owner,
        applied=facts.owner.shard,
        explicit=bool(cluster.secrets)
        and all(secret.shard == facts.owner.shard is not None for secret in cluster.secrets),
        baseline=owned.baseline,
        baseline_is_guessed=owned.guessed,
        restriction=owned.restriction,
        required_write=owned.required_write,
        undone=predict_undoing(cluster, owned.restriction, fleet.spec, facts.admission),
        findings=findings,
        facts=facts,
        valid_from=now,
        valid_until=findings.wake_at if lasts else now,
    )


# The last write


def _follow_intent(
    facts: ClusterFacts, record: ClusterRecord, now: float
) -> tuple[ClusterRecord, Landed | None, Findings]:
    """Find out whether the record's intent has landed, whichever replica sent it.

    Return the record after that, the write if this is the first sight of it, and any news.
    """
    cluster, intent = facts.cluster, record.intent
    if intent is None:
        return record, None, NOTHING
    hits = [secret.shard == intent.value for secret in cluster.secrets]
    if (hits and all(hits)) or facts.written_at == intent.at:
        landed = Landed(cluster.name, cluster.server, intent, cluster.tally.apps)
        return record.landed(intent, now, cluster.tally), landed, _announce(cluster, intent)
    if any(hits):
        # It is half written. `resolve_ownership` has it finished.
        return record, None, NOTHING
    refused = facts.refusal is not None and facts.refusal.definite
    if refused or now >= intent.at + INTENT_SECONDS:
        return replace(record, intent=None), None, NOTHING
    return record, None, wake_at(intent.at + INTENT_SECONDS)


def _announce(cluster: Cluster, intent: Intent) -> Findings:
    """Return the Event that tells of a write that has landed."""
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


# Signals of load


def _with_signals(facts: ClusterFacts, record: ClusterRecord, scraping: bool) -> ClusterRecord:
    """Return the record with the cluster's latest signals of load."""
    objects = _steadied(record.cached_objects, facts.cached_objects)
    seconds = _steadied(record.reconcile_seconds, facts.reconcile_seconds)
    return replace(
        record,
        resources=_steadied(record.resources, facts.cluster.tally.resources or None),
        cached_objects=objects if scraping else None,
        reconcile_seconds=seconds if scraping else None,
    )


def _steadied(remembered: float | None, measured: float | None) -> float | None:
    """Return the measured value if it is far from the remembered one, and else that one."""
    if measured is None:
        return remembered
    measured = round(measured, 2)
    if remembered is not None and abs(measured - remembered) <= max(0.01, DEADBAND * remembered):
        return remembered
    return measured


def _signals(cluster: Cluster, record: ClusterRecord, scraping: bool) -> Signals:
    if apps := cluster.tally.apps:
        return Signals(apps, record.resources, record.cached_objects, record.reconcile_seconds)
    # Argo CD builds no cache for a cluster without Applications, so these are true zeros.
    return Signals(0, 0, 0, 0) if scraping else Signals(0, 0)


# Clusters whose Secrets have gone


def departed_records(inputs: Inputs, absent: Set[str]) -> dict[str, ClusterRecord]:
    """Return the records to keep of the `absent` servers, the latest to leave first.

    A Secret that has gone may only be being replaced, and should then get its old shard back.
    """
    departed = []
    for server in absent:
        record = inputs.previous.clusters[server]
        if record.intent or record.last_shard is not None:
            gone_at = past(record.gone_at or inputs.now, inputs.now)
            departed.append((gone_at, server, replace(record, gone_at=gone_at, target=None)))
    return {
        server: record
        for gone_at, server, record in sorted(departed, reverse=True)[:MAX_DEPARTED]
        if inputs.now < gone_at + DEPARTED_SECONDS
    }


def last_departure(inputs: Inputs, absent: Set[str]) -> float:
    """Return when a cluster last left. Rebalancing waits for a while after that.

    A Secret that is away for a moment then sets off no moves.
    """
    known, before = inputs.previous.clusters, inputs.previous.departure_at
    left = any(known[server].gone_at is None for server in absent)
    # A steady trickle of departures must leave time for moves.
    rested = inputs.now >= before + 2 * inputs.spec.moves.settle_seconds
    return inputs.now if left and rested else before


def _welcome_back(cluster: Cluster, record: ClusterRecord, fleet: FleetFacts) -> ClusterRecord:
    """Return the record of a cluster that was gone, with its old shard only if that takes work."""
    if record.gone_at is None:
        return record
    usable = [number for number, shard in enumerate(fleet.shards) if shard.usable]
    blank = all(secret.shard_text is None for secret in cluster.secrets)
    if blank and record.shard not in usable:
        record = replace(record, shard=None, intent=None, arriving=fleet.spec.writes)
    return replace(record, gone_at=None)
