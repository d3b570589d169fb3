"""Converts an assessment to a Fleet, and a Fleet to the planner's Question.

`fleet_of` writes an assessment down as a Fleet, which is what `ballast snapshot` prints.
`question_of` reads a Fleet back as the Question that it was made from, so that a snapshot plans
as the cluster that it came from does. A what-if changes the Fleet between the two.
"""

import hashlib
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ballast.decide.applications import plan_applications
from ballast.decide.argocd import assign, written_shard
from ballast.decide.assessment import Assessment
from ballast.decide.clusters import AssessedCluster
from ballast.decide.sharing import SharedCluster
from ballast.decide.targets import Question
from ballast.model.capacity import GoSettings, PodMemory, Pods, allowance
from ballast.model.fleet import (
    NO_MEMORY_FACTS,
    Fleet,
    FleetCluster,
    FleetMemory,
    FleetPart,
    FleetShard,
    Unlisted,
    new_fleet,
)
from ballast.model.memory import Costs, mostly_measured
from ballast.model.messages import BadInput, counted, quoted
from ballast.model.names import LOCAL_SERVER
from ballast.model.placement import Algorithm, Item, Reason, Registration, Slot
from ballast.model.report import Part, Restriction
from ballast.model.snapshot import Snapshot
from ballast.model.state import Target
from ballast.placement.capacity import mib_by_shard

_COSTS = Costs()
_ALLOWANCE = allowance(_COSTS.of_cluster(1), None)


# From a Fleet to a Question


def question_of(fleet: Fleet, shards: int) -> Question:
    """Return the planner's Question for the fleet on so many shards."""
    now = shards_now(fleet)
    by_algorithm = _by_default(fleet, shards)
    items, under_way, due, opting_out = [], {}, {}, {}
    for each in fleet.clusters:
        if each.part and not each.part.expected_load:
            continue
        server, fixed = each.server, each.pin
        shard = now[server] if now[server] in range(shards) else None
        if fixed is not None and fixed >= shards:
            raise BadInput(
                f"cluster {quoted(each.name)} is pinned to shard {fixed}, which does not exist "
                f"with {counted(shards, 'shard')}. Change its pin, or plan with --ignore-pins"
            )
        if not each.immovable:
            fixed = shard if each.held else fixed
            # At another shard count the operator would plan afresh.
            if each.target and shards == fleet.shards:
                under_way[server] = each.target
            if each.unplaced:
                due[server] = each.unplaced
            elif shard is None and each.shard is not None:
                due[server] = Reason.INVALID_SHARD if each.shard < 0 else Reason.SHARD_GONE
        elif each.unplaced and shard is None:
            # No pod owns it, and Ballast may not give it one.
            continue
        elif each.target:
            opting_out[server], due[server] = shard, each.target.reason
            shard = fixed = each.target.shard if shards == fleet.shards else by_algorithm[server]
        else:
            # Argo CD runs a cluster on shard 0 if its Secret names a shard past the last.
            shard = fixed = by_algorithm[server] if each.shard is None else shard or 0
        allowed = None if each.allowed_shards is None else frozenset(each.allowed_shards)
        mib = mib_of(each) if fleet.memory.enabled else 0
        load = each.part.expected_load if each.part else each.planned_load
        items.append(Item(server, load, shard, fixed, allowed, each.group, each.busy, mib))

    pods, slots = pods_of(fleet, shards), _slots(fleet, shards)
    unready = {each.shard for each in fleet.shard_settings if each.unready or each.critical}
    return Question(
        items=items,
        slots=pods.with_capacities(slots, mib_by_shard(items)) if pods else slots,
        max_load_percent=fleet.max_load_percent,
        unready=frozenset(shard for shard in unready if shard < shards),
        killed=frozenset(n for n, pod in (pods.each if pods else {}).items() if pod.killed),
        under_way=under_way,
        due=due,
        opting_out=opting_out,
        parts=frozenset(each.server for each in fleet.clusters if each.part),
    )


def is_afloat(cluster: FleetCluster) -> bool:
    """Return whether only Argo CD's algorithm decides where the cluster runs."""
    return cluster.immovable and cluster.shard is None


def _by_default(fleet: Fleet, shards: int) -> dict[str, int]:
    """Return where the fleet's algorithm puts each cluster, or {} if no cluster depends on that."""
    needed = any(each.immovable and (each.shard is None or each.target) for each in fleet.clusters)
    return hashed(fleet, fleet.argocd_algorithm, shards) if needed else {}


def shards_now(fleet: Fleet) -> dict[str, int | None]:
    """Return the shard that runs each cluster now, by server."""
    default = _by_default(fleet, fleet.shards)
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
    # No server ends in a slash, so these keys cannot be a cluster's.
    registrations += [Registration(f"{c.uid}/", c.uid, c.apps_by_url) for c in fleet.unlisted]
    return assign(algorithm, registrations, shards)


def _slots(fleet: Fleet, shards: int) -> list[Slot]:
    given = {each.shard: each for each in fleet.shard_settings}
    return [
        Slot(
            each.shard,
            fleet.default_weight if each.weight is None else each.weight,
            0 if each.out_of_memory or each.crash_looping else each.intake,
            _emptying(each),
        )
        for each in (given.get(shard) or FleetShard(shard) for shard in range(shards))
    ]


def _emptying(setting: FleetShard) -> Reason | None:
    if setting.critical or setting.drain:
        return Reason.SHARD_CRITICAL if setting.critical else Reason.DRAIN
    return Reason.OUT_OF_MEMORY if setting.isolating else None


def pods_of(fleet: Fleet, shards: int) -> Pods | None:
    """Return what the fleet says of the pods' memory, or None if it turns memory off."""
    given = fleet.memory
    if not given.enabled:
        return None
    usual = PodMemory(given.limit_mib, GoSettings(given.gogc, given.go_mem_limit_mib))
    own = {each.shard: _pod_of(each, usual) for each in fleet.shard_settings}
    pods = {shard: own.get(shard, usual) for shard in range(shards)}
    # A shared cluster counts once, by the part that its home runs.
    once = (each for each in fleet.clusters if each.shared_by or not each.part)
    measured = mostly_measured((mib_of(each), each.memory_mib is not None) for each in once)
    base = given.base_mib
    if base is None:
        base = _COSTS.of_empty_pod(sum(cluster.apps for cluster in fleet.clusters))
    expected = _ALLOWANCE if given.expected_burst_mib is None else given.expected_burst_mib
    expected = max(expected, given.burst_mib)
    return Pods(
        measured=measured,
        base=base,
        each=pods,
        usual=usual,
        limit_percent=given.limit_percent,
        shown_burst=given.burst_mib,
        expected_burst=expected,
        assumed_burst=max(expected, given.fatal_burst_mib),
        fatal_limit=given.fatal_limit_mib,
    )


def _pod_of(setting: FleetShard, usual: PodMemory) -> PodMemory:
    """Return a shard's pod, which is as the `usual` one in all that its setting leaves out."""

    def own(mib: int | None, default: int | None) -> int | None:
        return default if mib is None else mib or None

    gc_percent = usual.go.gc_percent if setting.gogc is None else setting.gogc
    return PodMemory(
        limit=own(setting.limit_mib, usual.limit),
        go=GoSettings(gc_percent, own(setting.go_mem_limit_mib, usual.go.limit_mib)),
        stray=setting.stray_mib,
        peak=setting.peak_mib,
        confirmed=not setting.unconfirmed,
        killed=setting.out_of_memory or setting.crash_looping,
        looping=setting.crash_looping,
    )


def mib_of(cluster: FleetCluster) -> int:
    """Return what the cluster adds to its pod, by the best figure that the Fleet has."""
    known = cluster.estimated_mib if cluster.memory_mib is None else cluster.memory_mib
    return round(_COSTS.of_cluster(cluster.apps)) if known is None else known


# Changes that a what-if makes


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
    """Return the load of `apps` of the cluster's Applications, or None if it is their number."""
    return cluster.load and round(cluster.load * apps / max(1, cluster.apps))


def part_name(name: str, shard: int | None) -> str:
    return f"{name} (shard {shard})"


def member_of(
    cluster: FleetCluster, shard: int, apps: int, part: FleetPart, home: bool
) -> FleetCluster:
    """Return what one member runs of a shared cluster. Only the `home` keeps the cluster's server.

    It stands in a Fleet as an immovable cluster with its own Applications and the whole cache.
    """
    return FleetCluster(
        name=part_name(cluster.name, shard),
        server=cluster.server if home else f"{cluster.server}#{shard}",
        apps=apps,
        uid=cluster.uid,
        shard=shard,
        immovable=True,
        load=load_of_part(cluster, apps),
        group=cluster.group if home else None,
        memory_mib=cluster.memory_mib,
        estimated_mib=None if cluster.memory_mib is not None else mib_of(cluster),
        argocd_name=cluster.name_in_argocd if home else None,
        shared_by=cluster.shared_by if home else (),
        part=part,
    )


# From an assessment to a Fleet


def fleet_of(assessment: Assessment, snapshot: Snapshot) -> Fleet:
    """Return the Fleet that asks the same Question as the operator's assessment of the snapshot."""
    spec, question = assessment.inputs.spec, assessment.targets.question
    clusters = tuple(sorted(_clusters(assessment), key=lambda each: each.server))
    settings = (
        _with_pod(_setting(slot, question, spec.weights.passing), assessment.memory.pods)
        for slot in question.slots
    )
    fleet = replace(
        new_fleet(len(question.slots), clusters),
        max_load_percent=spec.max_load_percent,
        default_weight=spec.weights.passing,
        ceiling=assessment.topology.ceiling or None,
        memory=_memory(assessment, snapshot),
        argocd_algorithm=snapshot.argo.algorithm,
        shard_settings=tuple(each for each in settings if each != FleetShard(each.shard)),
        unlisted=tuple(
            Unlisted(each.secrets[-1].uid if each.secrets else "", each.apps_by_url)
            for each in snapshot.unlisted
        ),
    )
    return _set_afloat(fleet, assessment, snapshot)


def _memory(assessment: Assessment, snapshot: Snapshot) -> FleetMemory:
    """Return what all pods' memory has in common, leaving out what `pods_of` would assume."""
    if (pods := assessment.memory.pods) is None:
        return FleetMemory(enabled=False)
    limit, go = pods.usual.limit, pods.usual.go
    if snapshot.controller and not assessment.inputs.snapshot.controller:
        # The survey has set aside a controller whose shard count cannot be trusted.
        container = snapshot.controller.workload.container
        limit, go = container.memory_limit_mib, container.go
    usual = _COSTS.of_empty_pod(sum(each.signals.applications for each in assessment.clusters))
    memory = FleetMemory(
        base_mib=pods.base if pods.measured or pods.base != usual else None,
        limit_mib=limit,
        limit_percent=pods.limit_percent,
        go_mem_limit_mib=go.limit_mib,
        gogc=go.gc_percent,
        burst_mib=pods.shown_burst,
        expected_burst_mib=None if pods.expected_burst == _ALLOWANCE else pods.expected_burst,
        fatal_burst_mib=pods.assumed_burst if pods.assumed_burst > pods.expected_burst else 0,
        fatal_limit_mib=pods.fatal_limit,
    )
    return NO_MEMORY_FACTS if memory == NO_MEMORY_FACTS else memory


def _setting(slot: Slot, question: Question, default_weight: int) -> FleetShard:
    critical = slot.emptying is Reason.SHARD_CRITICAL
    return FleetShard(
        slot.shard,
        weight=None if slot.weight == default_weight else slot.weight,
        intake=None if slot.shard in question.killed else slot.intake,
        drain=slot.emptying is Reason.DRAIN,
        critical=critical,
        isolating=slot.emptying is Reason.OUT_OF_MEMORY,
        unready=slot.shard in question.unready and not critical,
    )


def _with_pod(setting: FleetShard, pods: Pods | None) -> FleetShard:
    """Return the setting with all that sets the shard's pod apart, as `_pod_of` reads it back."""
    if pods is None:
        return setting
    pod, usual = pods.of(setting.shard), pods.usual
    return replace(
        setting,
        out_of_memory=pod.killed,
        crash_looping=pod.looping,
        limit_mib=None if pod.limit == usual.limit else pod.limit or 0,
        go_mem_limit_mib=None if pod.go.limit_mib == usual.go.limit_mib else pod.go.limit_mib or 0,
        gogc=None if pod.go.gc_percent == usual.go.gc_percent else pod.go.gc_percent,
        peak_mib=pod.peak,
        stray_mib=pod.stray,
        unconfirmed=not pod.confirmed and pods.measured,
    )


def _clusters(assessment: Assessment) -> Iterator[FleetCluster]:
    items = {item.key: item for item in assessment.targets.question.items}
    parts = plan_applications(assessment).parts
    for server, assessed in assessment.clusters.by_server.items():
        cluster = _placed(_described(assessment, assessed), assessment, assessed, items.get(server))
        shared = assessment.shared.by_server.get(server)
        yield from _members(cluster, shared, parts[server]) if shared else [cluster]


def _described(assessment: Assessment, assessed: AssessedCluster) -> FleetCluster:
    """Return the cluster with its names and its costs. `_placed` adds its shard."""
    cluster = assessed.cluster
    signals = assessment.loads.signals[cluster.server]
    server, apps = cluster.server, cluster.tally.apps
    secret = cluster.secrets[-1] if cluster.secrets else None
    load = assessment.loads.by_server[server]
    mib, measured = assessment.memory.sizes[server], server in assessment.memory.measured
    namespaces = assessment.inputs.snapshot.target_namespaces.get(server, {})
    return FleetCluster(
        name=cluster.name,
        argocd_name="" if secret and not secret.cluster_name else None,
        server=server,
        apps=apps,
        # A Secret that never was in a cluster has no UID yet.
        uid=(secret.uid or None) if secret else "",
        load=None if load == max(1, apps) else load,
        group=assessed.settings.group,
        apps_by_url=None if cluster.apps_by_url == apps else cluster.apps_by_url,
        resources=signals.resources,
        cached_objects=signals.cached_objects,
        reconcile_seconds=signals.reconcile_seconds,
        namespaces=dict(sorted(namespaces.items())),
        memory_mib=mib if measured else None,
        estimated_mib=None if measured or mib in (0, round(_COSTS.of_cluster(apps))) else mib,
    )


def _placed(
    cluster: FleetCluster, assessment: Assessment, assessed: AssessedCluster, item: Item | None
) -> FleetCluster:
    """Return the cluster with where it is and what binds it, as `question_of` reads those back."""
    question, count = assessment.targets.question, assessment.topology.count
    restriction, due = assessed.restriction, question.due.get(cluster.server)
    # A number past the last shard is kept, since a what-if with more shards would make it valid.
    beyond = next((s.shard for s in assessed.cluster.secrets if (s.shard or 0) >= count), None)
    if item is None:
        why = Reason.OWNER_UNKNOWN if assessed.owner.guessed else Reason.NO_OWNER
        return replace(cluster, shard=beyond, unplaced=why, immovable=True)
    if due is Reason.OPT_OUT and item.shard is not None:
        target = Target(item.shard, due)
        return replace(cluster, shard=assessed.applied, target=target, immovable=True)
    if restriction and restriction.unwritable and not restriction.hand_set:
        return replace(cluster, shard=item.shard, immovable=True)

    shard = beyond if due in (Reason.SHARD_GONE, Reason.INVALID_SHARD) else item.shard
    held = restriction in (Restriction.HELD, Restriction.QUARANTINED)
    # A hand-set shard is a pin too, which --ignore-pins can lift.
    pin = None if held else item.fixed_shard
    # The operator ignores allowed shards that do not exist, and has reported them.
    allowed = item.allowed if item.allowed and min(item.allowed) < count else None
    if allowed and pin is not None and pin not in allowed:
        # A pin from an override outranks them, and a Fleet may not have both.
        allowed = None
    return replace(
        cluster,
        shard=shard,
        unplaced=None if due is Reason.SHARD_GONE and shard is not None else due,
        target=None if restriction else question.under_way.get(cluster.server),
        pin=pin,
        held=held,
        allowed_shards=tuple(sorted(allowed)) if allowed else None,
        busy=item.reluctant,
    )


def _members(
    cluster: FleetCluster, shared: SharedCluster, parts: Iterable[Part]
) -> Iterator[FleetCluster]:
    """Yield an entry for each member of a shared cluster that has its cache or Applications."""
    cluster = replace(cluster, shared_by=shared.sharing.shards)
    # Until the sharing is in effect, the cluster stays whole and its guests only cache it. But if
    # its Secret gives it no owner, the guests' parts are all that runs, so they count.
    ownerless = cluster.immovable and cluster.unplaced is not None
    by_shard = {part.shard: part for part in parts if shared.ready or ownerless}

    def member(shard: int, home: bool) -> FleetCluster:
        part = by_shard.get(shard, Part(shard, 0, 0, 0, 0, 0))
        expected = shared.part_of(cluster.planned_load, shard)
        planned = FleetPart(part.target_apps, part.target_load, expected)
        return member_of(cluster, shard, part.apps, planned, home)

    yield from (member(shard, home=False) for shard in shared.guests)
    for shard, part in by_shard.items():
        if shard not in shared.able and (part.apps or part.target_apps):
            # This member's pod is missing, so it holds no cache.
            unplanned = FleetPart(part.target_apps, part.target_load, expected_load=0)
            entry = member_of(cluster, shard, part.apps, unplanned, home=False)
            yield replace(entry, memory_mib=None, estimated_mib=0)
    home = member(shared.sharing.home, home=True)
    if not shared.ready:
        yield cluster
    elif cluster.shard == home.shard:
        yield home
    else:
        # Its home does not exist, so its Secret is placed like that of any other cluster.
        yield replace(
            cluster,
            apps=home.apps,
            load=home.load,
            estimated_mib=home.estimated_mib,
            part=home.part,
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
