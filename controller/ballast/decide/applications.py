"""Places the Applications of each shared cluster on its members, and paces their moves.

This does for Applications what targets.py and pacing.py do for clusters, with the same solver and
the same gates, and with a budget of their own. Nothing is stored of a single Application: its
annotation is the only record of its shard. Every move also asks for a refresh, and the move counts
as unconfirmed until a pod has answered that.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide import gates
from ballast.decide.assessment import Assessment
from ballast.decide.gates import BATCH_IS_FULL, BATCH_SIZE, Allowance, Delay, delay
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.sharing import SharedCluster
from ballast.decide.watchdog import explain_stalled_members
from ballast.model.decision import NOTHING, Findings, merged, notice, problem, watch
from ballast.model.messages import counted
from ballast.model.placement import Item, Reason
from ballast.model.problems import Cause
from ballast.model.report import Part, Wait, Waiting
from ballast.model.sharing import ApplicationMove
from ballast.model.state import Health
from ballast.placement import place

# An Application's move builds no cache, so one move of the budget stands for this many of them.
_APPS_PER_MOVE = 20
# Since their moves are so cheap, a member's bound is only this percentage of its fair share.
_MAX_LOAD_PERCENT = 102
# An Application whose annotation another writer has changed is left where it is for this long.
_OVERRULED_SECONDS = 6 * 3600


class ApplicationPlan(Struct, frozen=True):
    """What one decision does about the Applications of shared clusters."""

    # By server: what each member has and is to have, and why the first move that waits does so.
    parts: Mapping[str, tuple[Part, ...]]
    waiting: Mapping[str, Waiting]
    application_moves: tuple[ApplicationMove, ...]
    # When Applications were moved under the budget, and how many.
    spent: tuple[tuple[float, int], ...]
    findings: Findings


def plan_applications(assessment: Assessment) -> ApplicationPlan:
    """Return the moves of Applications that may be made now, and each member's part."""
    inputs, shards = assessment.inputs, assessment.shards
    policy = inputs.spec.moves
    # A time that is more than an interval ahead comes from a wrong clock, and is forgotten.
    latest = inputs.now + policy.interval_seconds
    stored = inputs.previous.app_moves
    recent = [
        (at, count)
        for at, count in stored
        if gates.counts_against_budget(inputs, at) and at <= latest
    ]
    allowance = Allowance(inputs, _APPS_PER_MOVE * policy.max_per_interval, "Application", recent)
    left_before = allowance.left

    parts, waiting = {}, {}
    moves: list[ApplicationMove] = []
    findings = [_explain_refusal(inputs)]
    planned = _planned_loads(assessment) if assessment.shared.by_server else Counter()
    for server, shared in assessment.shared.by_server.items():
        targets = _place_applications(assessment, shared, planned)
        parts[server] = tuple(_parts(shared, targets, assessment.loads.by_server[server]))
        sent, delays = _pace(assessment, shared, targets, allowance, BATCH_SIZE - len(moves))
        moves += sent
        if delays:
            waiting[server] = next(iter(delays))
        findings += [*delays.values(), *explain_stalled_members(inputs, shared)]
        if sent:
            where = "among its shards" if shared.ready else "home"
            verb = "Trying again to move" if inputs.snapshot.applications_forbidden else "Moving"
            message = f"{verb} {counted(len(sent), 'Application')} of {shared.cluster.name} {where}"
            findings.append(notice("ApplicationsMoved", message))
        # A drain ends only when the moves are confirmed, which the Applications' status shows.
        if any(part.unconfirmed for part in parts[server]) and any(s.draining for s in shards.each):
            findings.append(watch(server))

    # Old entries are dropped only beside a new one, so that a quiet fleet saves no state.
    charged = left_before - allowance.left
    spent = (*recent, (inputs.now, charged)) if charged else stored
    return ApplicationPlan(parts, waiting, tuple(moves), spent, merged(findings))


def after_sidecar_restarts(assessment: Assessment) -> Iterator[str]:
    """Yield the shared Applications of each member whose sidecar has just come back.

    A pod could write nothing while its sidecar was away, and does not try all of that again.
    """
    inputs = assessment.inputs
    for shard in assessment.shards.each if inputs.spec.moves.nudge and inputs.spec.writes else ():
        before, at = inputs.previous.shards.get(shard.number), shard.record.sidecar_restarted_at
        for shared in assessment.shared.by_server.values():
            if before and at > before.sidecar_restarted_at:
                apps, owner = shared.apps.items(), shared.sharing.owner
                yield from (key for key, app in apps if owner(app.traits.owner) == shard.number)


# Where each Application should be


def _planned_loads(assessment: Assessment) -> Counter[int]:
    """Return each shard's load once every cluster is at its target."""
    placed = assessment.targets.placement.shards
    loads = Counter[int]()
    for item in assessment.targets.items:
        loads[placed[item.key] if item.fixed_shard is None else item.fixed_shard] += item.load
    return loads


def _place_applications(
    assessment: Assessment, shared: SharedCluster, planned: Counter[int]
) -> dict[str, int]:
    """Return the member that each Application should be on, given each shard's `planned` load."""
    sharing, shards = shared.sharing, assessment.shards.each
    if not shared.ready:
        return dict.fromkeys(shared.apps, sharing.home)
    members = [shards[number] for number in sharing.shards if number < len(shards)]

    # What a member carries for other clusters is one fixed item, weighed in Applications.
    load = assessment.loads.by_server[sharing.server]
    others = planned - Counter({n: shared.part_of(load, n) for n in (sharing.home, *shared.guests)})
    apps_per_load = max(1, len(shared.apps)) / load
    items = [
        Item(str(each.number), apps, each.number, fixed_shard=each.number)
        for each in members
        if (apps := round(others[each.number] * apps_per_load))
    ]
    usable = {each.number for each in members if each.usable}
    for key, app in shared.apps.items():
        here = sharing.owner(app.traits.owner)
        overruled = assessment.inputs.now < app.traits.overruled_at + _OVERRULED_SECONDS
        fixed_shard = here if overruled and here in usable else None
        shard = here if here < len(shards) else None
        items.append(Item(key, 1, shard, fixed_shard, reluctant=app.traits.busy))
    # Every member has the cluster's cache already, so Applications may leave a pod that keeps being
    # killed as they leave any dead one.
    slots = [
        replace(each.slot, emptying=Reason.SHARD_CRITICAL)
        if each.record.looping and each.record.health is Health.CRITICAL
        else each.slot
        for each in members
    ]
    placed = place(items, slots, _MAX_LOAD_PERCENT).shards
    return {key: placed[key] for key in shared.apps}


def _parts(shared: SharedCluster, targets: Mapping[str, int], load: int) -> Iterator[Part]:
    """Yield each member's Part. While the cluster is not shared, leave out those not involved."""
    sharing, apps = shared.sharing, shared.apps.values()
    current = Counter(sharing.owner(app.traits.owner) for app in apps)
    unconfirmed = Counter(sharing.owner(app.traits.owner) for app in apps if app.traits.refreshing)
    target = Counter(targets.values())
    per_app = load / max(1, len(apps))
    for n in sharing.shards:
        if shared.ready or n == sharing.home or n in shared.guests or current[n]:
            loads = round(per_app * current[n]), round(per_app * target[n])
            yield Part(n, current[n], target[n], *loads, unconfirmed[n])


# Which of them move now


def _pace(
    assessment: Assessment,
    shared: SharedCluster,
    targets: Mapping[str, int],
    allowance: Allowance,
    space: int,
) -> tuple[list[ApplicationMove], dict[Waiting, Findings]]:
    """Return at most `space` moves that may be made now, and each reason for which others wait.

    The Applications of dead shards go first. The moves are taken off `allowance`.
    """
    inputs, shards, sharing = assessment.inputs, assessment.shards, shared.sharing
    sources = {
        key: here
        for key, app in shared.apps.items()
        # While the cluster is not shared, an annotation is removed even if it stands for home.
        if (here := sharing.owner(app.traits.owner)) != targets[key]
        or (app.traits.owner and not shared.ready)
    }
    moves: list[ApplicationMove] = []
    delays = {}
    for key in sorted(sources, key=lambda key: (not _is_dead(shards, sources[key]), key)):
        app, here, to = shared.apps[key], sources[key], targets[key]
        # Going home, or off a shard that is gone, is right whatever else is wrong. Such a repair
        # waits for no freeze, rollout or settling, and is outside the budget.
        repair = not shared.ready or here >= len(shards.each)
        unattended = _is_dead(shards, here) or here not in shared.able
        wait = (
            gates.delay_for_policy(inputs)
            or gates.delay_for_refusal(inputs, inputs.snapshot.applications_forbidden)
            or gates.delay_for_refusal(inputs, inputs.snapshot.application_refusals.get(key))
            or _delay_of_move(assessment, to, repair, unattended)
        )
        if not wait and not repair and allowance.left <= 0:
            wait = allowance.used_up
        if not wait and app.traits.busy and not unattended:
            wait = delay(Wait.SYNCING, "a sync or a deletion is running", watch(sharing.server))
        if not wait and len(moves) >= space:
            wait = BATCH_IS_FULL
        if wait:
            delays[wait.waiting] = wait.findings
            continue
        annotation = None if to == sharing.home else str(to)
        moves.append(ApplicationMove(key, app.traits.owner, annotation, forced=unattended))
        if not repair:
            allowance.left -= 1
    return moves, delays


def _delay_of_move(assessment: Assessment, to: int, repair: bool, unattended: bool) -> Delay | None:
    """Return why the shards allow no move to `to` yet. An `unattended` Application has no pod."""
    if to >= len(assessment.shards.each):
        return delay(Wait.TARGET_UNREADY, f"shard {to} does not exist")
    shard = assessment.shards.each[to]
    wait = None if repair else gates.delay_for_fleet(assessment)
    if not (wait or repair or unattended):
        wait = gates.delay_for_settling(assessment, shard, name_the_time=False)
    return wait or gates.delay_for_pod(shard)


def _is_dead(shards: Shards, number: int) -> bool:
    return number >= len(shards.each) or shards.each[number].record.health is Health.CRITICAL


def _explain_refusal(inputs: Inputs) -> Findings:
    """Return one problem for all the patches of Applications that fail, if any do."""
    snapshot = inputs.snapshot
    refusals = snapshot.application_refusals
    if snapshot.applications_forbidden:
        refusals = {"an Application": snapshot.applications_forbidden}
    # Without spec.split the chart takes the right to patch away, and SplitWaiting says what to run.
    if not refusals or not snapshot.wanted_members:
        return NOTHING
    which = min(refusals)
    message = (
        f"the patch of {which} fails ({refusals[which].message}), and is retried. Check any "
        "admission policy, and Ballast's right to patch Applications: the chart grants it with "
        "policy.spec.split."
    )
    return problem(Cause.WRITE_REFUSED, inputs.policy, message)
