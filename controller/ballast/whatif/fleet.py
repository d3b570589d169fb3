"""Between the Fleet format and the planner's Question, in both directions.

`fleet_of` writes an assessment down as a Fleet, which is what `ballast snapshot` prints.
`question_of` reads a Fleet back as the Question that it was made from, so that a snapshot plans
as the cluster that it came from does. A what-if changes the Fleet between the two.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ballast.decide.argocd import assign, written_shard
from ballast.decide.assessment import Assessment
from ballast.decide.clusters import AssessedCluster
from ballast.decide.sharing import SharedCluster
from ballast.decide.targets import Question
from ballast.model.fleet import (
    NO_MEMORY_FACTS,
    Fleet,
    FleetCluster,
    FleetMemory,
    FleetShard,
    Unlisted,
    new_fleet,
)
from ballast.model.memory import Costs, PodLimits, mostly_measured, priority_of
from ballast.model.messages import BadInput, counted, quoted
from ballast.model.names import LOCAL_SERVER
from ballast.model.placement import Algorithm, Item, Priority, Reason, Registration, Slot
from ballast.model.report import Restriction
from ballast.model.snapshot import Snapshot
from ballast.model.state import Target

_COSTS = Costs()


# From a Fleet to a Question


def question_of(fleet: Fleet, shards: int) -> Question:
    """Return the planner's Question for the fleet on so many shards."""
    now = shards_now(fleet)
    by_algorithm = hashed(fleet, fleet.argocd_algorithm, shards) if _any_afloat(fleet) else {}
    items, under_way, due, opting_out = [], {}, {}, {}
    for each in fleet.clusters:
        server, pin = each.server, each.pin
        shard = now[server] if now[server] in range(shards) else None
        if pin is not None and pin >= shards:
            raise BadInput(
                f"cluster {quoted(each.name)} is pinned to shard {pin}, which does not exist with "
                f"{counted(shards, 'shard')}. Change its pin, or plan with --ignore-pins"
            )
        # At another count the operator would plan afresh.
        target = each.target if shards == fleet.shards else None
        target = target if target and target.shard in range(shards) else None
        if each.immovable and each.unplaced and each.shard is None and shards == fleet.shards:
            continue
        if each.immovable and target:
            opting_out[server], due[server] = shard, target.reason
            shard = pin = target.shard
        elif each.immovable:
            # Argo CD gives shard 0 whatever names a shard past the last.
            shard = pin = by_algorithm[server] if each.shard is None else shard or 0
        else:
            if each.held and pin is None:
                pin = shard
            if target:
                under_way[server] = target
            if each.unplaced or (shard is None and each.shard is not None):
                due[server] = each.unplaced or Reason.SHARD_GONE
        allowed = None if each.allowed_shards is None else frozenset(each.allowed_shards)
        mib = mib_of(each) if fleet.memory.enabled else 0
        load = each.expected_load or each.planned_load
        items.append(Item(server, load, shard, pin, allowed, each.group, each.busy, mib))

    pods, slots = pods_of(fleet, shards), _slots(fleet, shards)
    unready = {each.shard for each in fleet.shard_settings if each.unready or each.critical}
    return Question(
        items=items,
        slots=list(map(pods.with_capacity, slots)) if pods else slots,
        max_load_percent=fleet.max_load_percent,
        priority=pods.priority if pods else Priority.LOAD_ALONE,
        unready=frozenset(shard for shard in unready if shard < shards),
        under_way=under_way,
        due=due,
        opting_out=opting_out,
        parts=frozenset(each.server for each in fleet.clusters if is_part(each)),
    )


def is_afloat(cluster: FleetCluster) -> bool:
    """Return whether only Argo CD's algorithm decides where the cluster runs."""
    return cluster.immovable and cluster.shard is None


def _any_afloat(fleet: Fleet) -> bool:
    return any(map(is_afloat, fleet.clusters))


def shards_now(fleet: Fleet) -> dict[str, int | None]:
    """Return the shard that runs each cluster now, by server."""
    default = hashed(fleet, fleet.argocd_algorithm, fleet.shards) if _any_afloat(fleet) else {}
    return {
        each.server: default[each.server] if is_afloat(each) and not each.unplaced else each.shard
        for each in fleet.clusters
    }


def hashed(fleet: Fleet, algorithm: Algorithm, shards: int) -> dict[str, int]:
    """Return the shard that one of Argo CD's algorithms gives each cluster, by server."""

    def uid(cluster: FleetCluster) -> str:
        if cluster.uid is not None:
            return cluster.uid
        local = cluster.server == LOCAL_SERVER
        return "" if local else hashlib.sha256(cluster.server.encode()).hexdigest()

    registrations = [
        Registration(c.server, uid(c), c.apps if c.apps_by_url is None else c.apps_by_url)
        for c in fleet.clusters
    ]
    # No server ends in a slash, so these keys are nobody's.
    registrations += [Registration(f"{c.uid}/", c.uid, c.apps_by_url) for c in fleet.unlisted]
    return assign(algorithm, registrations, shards)


def _slots(fleet: Fleet, shards: int) -> list[Slot]:
    given = {each.shard: each for each in fleet.shard_settings}
    return [
        Slot(
            each.shard,
            fleet.default_weight if each.weight is None else each.weight,
            each.intake,
            _emptying(each),
            keeps_largest=each.out_of_memory,
        )
        for each in (given.get(shard) or FleetShard(shard) for shard in range(shards))
    ]


def _emptying(setting: FleetShard) -> Reason | None:
    if setting.critical or setting.drain:
        return Reason.SHARD_CRITICAL if setting.critical else Reason.DRAIN
    # A killed shard has an intake only while so many pods fail that it is not emptied.
    return Reason.OUT_OF_MEMORY if setting.out_of_memory and setting.intake is None else None


def pods_of(fleet: Fleet, shards: int) -> PodLimits | None:
    """Return what the fleet says of the pods' memory, or None if it turns memory off."""
    given = fleet.memory
    if not given.enabled:
        return None
    own = {each.shard: each.limit_mib for each in fleet.shard_settings}
    limits = {n: mib for n in range(shards) if (mib := own.get(n) or given.limit_mib)}
    measured = mostly_measured(
        (mib_of(each), each.memory_mib is not None)
        for each in fleet.clusters
        if not _is_guest(each)
    )
    base = given.base_mib
    if base is None:
        base = _COSTS.of_empty_pod(sum(cluster.apps for cluster in fleet.clusters))
    priority = priority_of(measured, bool(limits))
    return PodLimits(measured, priority, base, limits, given.limit_percent)


def mib_of(cluster: FleetCluster) -> int:
    """Return what the cluster adds to its pod, by the best figure that the Fleet has."""
    known = cluster.estimated_mib if cluster.memory_mib is None else cluster.memory_mib
    return round(_COSTS.of_cluster(cluster.apps)) if known is None else known


# Changes that a what-if makes


def afresh(fleet: Fleet) -> Fleet:
    """Return the fleet without the plan that is under way, which a change of the bound ends."""
    clusters = (c if c.immovable else replace(c, target=None) for c in fleet.clusters)
    return replace(fleet, clusters=tuple(clusters))


def resized(cluster: FleetCluster, apps: int) -> FleetCluster:
    """Return the cluster with that many Applications, and its memory scaled as an estimate's."""
    ratio = _COSTS.of_cluster(apps or 1) / _COSTS.of_cluster(cluster.apps or 1)
    return replace(
        cluster,
        apps=apps,
        memory_mib=cluster.memory_mib and round(cluster.memory_mib * ratio),
        estimated_mib=cluster.estimated_mib and round(cluster.estimated_mib * ratio),
    )


def load_of_part(cluster: FleetCluster, apps: int) -> int | None:
    """Return the load of so many of the cluster's Applications. None: it is their number."""
    return cluster.load and round(cluster.load * apps / max(1, cluster.apps))


def part_name(name: str, shard: int | None) -> str:
    return f"{name} (shard {shard})"


def guest_of(cluster: FleetCluster, shard: int, apps: int) -> FleetCluster:
    """Return the part of a shared cluster that a member other than its home runs.

    It stands in a Fleet as an immovable cluster with its own Applications and the whole cache.
    """
    return FleetCluster(
        name=part_name(cluster.name, shard),
        server=f"{cluster.server}#{shard}",
        apps=apps,
        uid=cluster.uid,
        shard=shard,
        immovable=True,
        load=load_of_part(cluster, apps),
        memory_mib=cluster.memory_mib,
        estimated_mib=None if cluster.memory_mib is not None else mib_of(cluster),
    )


def home_of(cluster: FleetCluster, members: tuple[int, ...], apps: int) -> FleetCluster:
    """Return the part of a shared cluster that its home, the first of the members, runs."""
    return replace(
        guest_of(cluster, members[0], apps),
        server=cluster.server,
        argocd_name=cluster.name_in_argocd,
        shared_by=members,
    )


def _is_guest(cluster: FleetCluster) -> bool:
    return cluster.immovable and cluster.server.endswith(f"#{cluster.shard}")


def is_part(cluster: FleetCluster) -> bool:
    """Return whether this is what `home_of` or `guest_of` made of a shared cluster."""
    home = (
        cluster.immovable
        and cluster.shared_by
        and cluster.name.endswith(part_name("", cluster.shard))
    )
    return bool(home) or _is_guest(cluster)


# From an assessment to a Fleet


def fleet_of(assessment: Assessment, snapshot: Snapshot) -> Fleet:
    """Return the Fleet that asks the same Question as the operator's assessment of the snapshot."""
    spec, question = assessment.inputs.spec, assessment.targets.question
    memory = _memory(assessment, snapshot)
    own_limits = assessment.memory.pods.limits if assessment.memory.pods else {}
    settings = (
        _setting(slot, question, spec.weights.passing, {} if memory.limit_mib else own_limits)
        for slot in question.slots
    )
    fleet = replace(
        new_fleet(
            len(question.slots), tuple(sorted(_clusters(assessment), key=lambda c: c.server))
        ),
        max_load_percent=spec.max_load_percent,
        default_weight=spec.weights.passing,
        ceiling=assessment.topology.ceiling or None,
        memory=memory,
        argocd_algorithm=snapshot.argo.algorithm,
        shard_settings=tuple(each for each in settings if each != FleetShard(each.shard)),
        unlisted=tuple(
            Unlisted(each.secrets[-1].uid if each.secrets else "", each.apps_by_url)
            for each in snapshot.unlisted
        ),
    )
    return _set_afloat(fleet, assessment, snapshot)


def _memory(assessment: Assessment, snapshot: Snapshot) -> FleetMemory:
    """Return only what the Applications do not tell. Limits that differ are left to each shard."""
    if (pods := assessment.memory.pods) is None:
        return FleetMemory(enabled=False)
    limits = {pods.limits.get(shard.number) for shard in assessment.shards.each}
    if not pods.limits and snapshot.controller and not assessment.inputs.snapshot.controller:
        # The survey has set aside a controller whose shard count cannot be trusted.
        limits = {snapshot.controller.workload.container.memory_limit_mib}
    usual = _COSTS.of_empty_pod(sum(each.signals.applications for each in assessment.clusters))
    memory = FleetMemory(
        base_mib=pods.base if pods.measured or pods.base != usual else None,
        limit_mib=limits.pop() if len(limits) == 1 else None,
        limit_percent=pods.limit_percent,
    )
    return NO_MEMORY_FACTS if memory == NO_MEMORY_FACTS else memory


def _setting(
    slot: Slot, question: Question, default_weight: int, limits: Mapping[int, int]
) -> FleetShard:
    critical = slot.emptying is Reason.SHARD_CRITICAL
    return FleetShard(
        slot.shard,
        weight=None if slot.weight == default_weight else slot.weight,
        intake=None if slot.emptying is Reason.OUT_OF_MEMORY else slot.intake,
        drain=slot.emptying is Reason.DRAIN,
        critical=critical,
        out_of_memory=slot.keeps_largest,
        limit_mib=limits.get(slot.shard),
        unready=slot.shard in question.unready and not critical,
    )


def _clusters(assessment: Assessment) -> Iterator[FleetCluster]:
    items = {item.key: item for item in assessment.targets.question.items}
    for server, assessed in assessment.clusters.by_server.items():
        cluster = _cluster(assessment, assessed, items.get(server))
        shared = assessment.shared.by_server.get(server)
        yield from _parts(cluster, shared) if shared else [cluster]


def _parts(cluster: FleetCluster, shared: SharedCluster) -> Iterator[FleetCluster]:
    """Yield what each member of a shared cluster runs now, with the load that it is to get."""
    sharing = shared.sharing
    apps = Counter(sharing.owner(app.owner) for app in shared.apps.values())

    def expecting(part: FleetCluster, shard: int) -> FleetCluster:
        return replace(part, expected_load=shared.part_of(cluster.planned_load, shard))

    for guest in shared.guests:
        yield expecting(guest_of(cluster, guest, apps[guest]), guest)
    home = home_of(cluster, sharing.shards, cluster.apps - sum(apps[n] for n in shared.guests))
    if not shared.ready or cluster.shard != sharing.home:
        # Until the sharing is in effect, the cluster itself is planned like any pinned one.
        sizes = {"apps": home.apps, "load": home.load, "estimated_mib": home.estimated_mib}
        home = replace(cluster, shared_by=sharing.shards, **sizes)
    yield expecting(home, sharing.home)


def _cluster(assessment: Assessment, assessed: AssessedCluster, item: Item | None) -> FleetCluster:
    """Return one cluster of the Fleet. It has no `item` if Ballast may not give it an owner."""
    cluster, restriction, signals = assessed.cluster, assessed.restriction, assessed.signals
    question, count = assessment.targets.question, assessment.topology.count
    server, apps = cluster.server, cluster.tally.apps
    secret = cluster.secrets[-1] if cluster.secrets else None
    load = assessment.loads.by_server[server]
    mib, measured = assessment.memory.sizes[server], server in assessment.memory.measured

    # A hand-set shard is a pin, which --ignore-pins can lift.
    pinned = restriction is not None and (restriction is Restriction.PINNED or restriction.hand_set)
    shard, unplaced = assessed.baseline, question.due.get(server)
    target = question.under_way.get(server)
    if item is None:
        unplaced = Reason.OWNER_UNKNOWN if assessed.owner.guessed else Reason.NO_OWNER
    elif server in question.opting_out and shard is not None:
        target = Target(shard, Reason.OPT_OUT)
        shard, unplaced = assessed.applied, None
    elif shard is None and unplaced in (Reason.SHARD_GONE, Reason.INVALID_SHARD):
        # The number is kept, since a what-if with more shards would make it valid again.
        shard = next((s.shard for s in cluster.secrets if (s.shard or 0) >= count), None)
        unplaced = None if shard is not None and unplaced is Reason.SHARD_GONE else unplaced
    immovable = item is None or bool(restriction and restriction.unwritable and not pinned)
    allowed = assessed.settings.allowed if not restriction or not (pinned or immovable) else None
    return FleetCluster(
        name=cluster.name,
        argocd_name="" if secret and not secret.cluster_name else None,
        server=server,
        apps=apps,
        # A Secret that never was in a cluster has no UID yet.
        uid=(secret.uid or None) if secret else "",
        shard=shard,
        unplaced=unplaced,
        target=None if immovable and server not in question.opting_out else target,
        pin=item.fixed_shard if item and pinned else None,
        held=restriction in (Restriction.HELD, Restriction.QUARANTINED),
        load=None if load == max(1, apps) else load,
        immovable=immovable,
        # The operator ignores shards that do not exist, and has reported them.
        allowed_shards=tuple(sorted(allowed)) if allowed and min(allowed) < count else None,
        group=assessed.settings.group,
        busy=bool(item and item.reluctant),
        apps_by_url=None if cluster.apps_by_url == apps else cluster.apps_by_url,
        resources=signals.resources,
        cached_objects=signals.cached_objects,
        reconcile_seconds=signals.reconcile_seconds,
        namespaces=dict(
            sorted(assessment.inputs.snapshot.target_namespaces.get(server, {}).items())
        ),
        memory_mib=mib if measured else None,
        estimated_mib=None if measured or mib in (0, round(_COSTS.of_cluster(apps))) else mib,
    )


def _set_afloat(fleet: Fleet, assessment: Assessment, snapshot: Snapshot) -> Fleet:
    """Return the fleet with no shard on the immovable clusters that Argo CD's algorithm places.

    A what-if with another shard count then moves them as Argo CD would.
    """
    # While pods hash over shards that do not exist, the algorithm does not say who runs what.
    in_step = snapshot.controller is None or snapshot.controller.count == fleet.shards
    unnamed = {
        each.cluster.server
        for each in assessment.clusters
        if each.restriction and written_shard(each.cluster) is None
    }
    if not unnamed or not in_step or snapshot.argo.local_lingers:
        return fleet
    default = hashed(fleet, fleet.argocd_algorithm, fleet.shards)

    def afloat(each: FleetCluster) -> bool:
        return each.immovable and each.server in unnamed and each.shard == default[each.server]

    clusters = (replace(c, shard=None) if afloat(c) and not c.target else c for c in fleet.clusters)
    return replace(fleet, clusters=tuple(clusters))
