"""Places a shared cluster's Applications on its members, and paces their moves.

The annotations are the only record. A refresh that is still asked for is an unconfirmed handover.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.assessment import Assessment
from ballast.decide.gates import (
    BATCH,
    BATCH_IS_FULL,
    FROZEN,
    ROLLOUT,
    Delay,
    delay,
    delay_by_policy,
    delay_for_pod,
    refused_until,
)
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.sharing import SharedCluster
from ballast.decide.topology import Topology
from ballast.decide.watchdog import patience_of
from ballast.model.decision import (
    Findings,
    cluster_problem,
    merged,
    notice,
    problem,
    wake_at,
    watch,
)
from ballast.model.messages import counted
from ballast.model.placement import Item
from ballast.model.problems import Cause
from ballast.model.report import Part, Wait, Waiting
from ballast.model.sharing import ApplicationMove
from ballast.model.snapshot import Refusal
from ballast.model.state import Health
from ballast.placement import place

# An Application's move builds no cache, so one move of the budget stands for this many.
APPS_A_MOVE = 20
# For the same reason the members are kept nearly level.
LEVEL_PERCENT = 102
# An Application whose annotation another writer has changed is left where it is for so long.
OVERRULED_SECONDS = 6 * 3600


class ApplicationPlan(Struct, frozen=True):
    # By server.
    parts: Mapping[str, tuple[Part, ...]]
    waiting: Mapping[str, Waiting]
    application_moves: tuple[ApplicationMove, ...]
    # When Applications were moved within the budget's window, and how many.
    spent: tuple[tuple[float, int], ...]
    findings: Findings


def _is_dead(shards: Shards, number: int) -> bool:
    return number >= len(shards.each) or shards.each[number].record.health is Health.CRITICAL


def _targets(
    shared: SharedCluster, shards: Shards, load: int, beside: Counter[int], now: float
) -> dict[str, int]:
    """`beside` is the load that each member has from other clusters."""
    sharing = shared.sharing
    if not shared.ready:
        return dict.fromkeys(shared.apps, sharing.home)
    members = [shards.each[number] for number in sharing.shards if number < len(shards.each)]
    worth = max(1, len(shared.apps)) / load
    items = [
        Item(f"{each.number}", round(beside[each.number] * worth), each.number, pin=each.number)
        for each in members
        if round(beside[each.number] * worth)
    ]
    working = {each.number for each in members if each.usable}
    for key, app in shared.apps.items():
        here = sharing.owner(app.owner)
        pin = here if here in working and now < app.overruled_at + OVERRULED_SECONDS else None
        shard = here if here < len(shards.each) else None
        items.append(Item(key, 1, shard, pin=pin, reluctant=app.busy))
    slots = [replace(each.slot, keeps_largest=False) for each in members]
    placed = place(items, slots, LEVEL_PERCENT).shards
    return {key: placed[key] for key in shared.apps}


def _parts(shared: SharedCluster, targets: Mapping[str, int], load: int) -> Iterator[Part]:
    owners = [(shared.sharing.owner(app.owner), app) for app in shared.apps.values()]
    now, after = Counter(shard for shard, _ in owners), Counter(targets.values())
    unconfirmed = Counter(shard for shard, app in owners if app.refreshing)
    each = load / max(1, len(owners))
    for shard in shared.sharing.shards:
        if shared.ready or shard == shared.sharing.home or shard in shared.guests or now[shard]:
            apps, target = now[shard], after[shard]
            yield Part(
                shard, apps, target, round(each * apps), round(each * target), unconfirmed[shard]
            )


def _explain_stalls(inputs: Inputs, shared: SharedCluster) -> Iterator[Findings]:
    """The cluster as a whole looks well while any one member works."""
    newest: dict[int, float] = {}
    for app in shared.apps.values() if shared.ready and (patience := patience_of(inputs)) else ():
        if not app.mute:
            shard = shared.sharing.owner(app.owner)
            newest[shard] = max(newest.get(shard, 0), app.reconciled_at or app.created_at)
    for shard, at in sorted(newest.items()) if len(newest) > 1 else ():
        if inputs.now < at + patience:
            yield wake_at(at + patience)
        else:
            message = (
                f"shard {shard} reconciles none of its part of {shared.cluster.name}. Check that "
                "pod and its sidecar."
            )
            yield cluster_problem(Cause.STALLED, shared.cluster, message)
            yield watch(shared.cluster.server)


class _Pacer:
    def __init__(self, inputs: Inputs, topology: Topology, shards: Shards) -> None:
        self._inputs, self._topology, self._shards = inputs, topology, shards
        policy = inputs.spec.moves
        self.spent = [
            (at, count)
            for at, count in inputs.previous.app_moves
            if at - policy.interval_seconds <= inputs.now < at + policy.interval_seconds
        ]
        self._allowed = APPS_A_MOVE * policy.max_per_interval
        self._left = self._allowed - sum(count for _, count in self.spent)
        self.application_moves: list[ApplicationMove] = []
        self.charged = 0

    def _refused(self, refusal: Refusal | None) -> Delay | None:
        now = self._inputs.now
        if refusal and now < (retry_at := refusal.due(now)):
            return refused_until(retry_at)
        return None

    def _delay_of_a_choice(self, to: int, failover: bool) -> Delay | None:
        inputs, shard = self._inputs, self._shards.each[to]
        if self._shards.frozen:
            return FROZEN
        if self._topology.rollout.advancing:
            return ROLLOUT
        changed_at = max(self._topology.count_since, shard.record.returned_at)
        if not failover and inputs.now < (until := changed_at + inputs.spec.moves.settle_seconds):
            return delay(Wait.SETTLING, "the fleet settles", wake_at(until))
        if self._left <= 0:
            interval = inputs.spec.moves.interval_seconds
            grows_at = min((at for at, _ in self.spent), default=inputs.now) + interval
            budget = f"the budget is {counted(self._allowed, 'Application')} in {interval} s"
            return delay_for_pod(shard) or delay(Wait.BUDGET, budget, wake_at(grows_at))
        return None

    def move(self, shared: SharedCluster, key: str, to: int) -> Delay | None:
        """Going home is right whatever else is wrong, so it waits only for the home pod."""
        app, sharing = shared.apps[key], shared.sharing
        here = sharing.owner(app.owner)
        repairs = not shared.ready or here >= len(self._shards.each)
        dead = _is_dead(self._shards, here) or here not in shared.able
        wait = (
            delay_by_policy(self._inputs)
            or self._refused(self._inputs.snapshot.applications_forbidden)
            or self._refused(self._inputs.snapshot.application_refusals.get(key))
        )
        if to >= len(self._shards.each):
            return wait or delay(Wait.TARGET_UNREADY, f"shard {to} does not exist")
        paced = None if repairs else self._delay_of_a_choice(to, dead)
        if wait := wait or paced or delay_for_pod(self._shards.each[to]):
            return wait
        if app.busy and not dead:
            return delay(
                Wait.SYNCING, "a sync or a deletion is running", watch(shared.cluster.server)
            )
        if len(self.application_moves) >= BATCH:
            return BATCH_IS_FULL
        self.application_moves.append(
            ApplicationMove(key, app.owner, None if to == sharing.home else str(to), dead)
        )
        self._left -= not repairs
        self.charged += not repairs
        return None


def _explain_refusal(inputs: Inputs) -> Iterator[Findings]:
    snapshot = inputs.snapshot
    refused = sorted(snapshot.application_refusals.items())
    if snapshot.applications_forbidden:
        refused = [("an Application", snapshot.applications_forbidden)]
    # The chart takes the right away with spec.split, and SplitWaiting then says what to run.
    for which, refusal in refused[:1] if inputs.snapshot.wished_splits else ():
        message = (
            f"the patch of {which} fails "
            f"({refusal.message}), and is retried. Check any admission "
            "policy, and Ballast's right to patch Applications: the chart grants it with "
            "policy.spec.split."
        )
        yield problem(Cause.WRITE_REFUSED, inputs.policy, message)


def plan_applications(assessment: Assessment) -> ApplicationPlan:
    inputs, topology, shards = assessment.inputs, assessment.topology, assessment.shards
    loads, splits, plan = assessment.loads, assessment.shared, assessment.targets
    pacer, parts, waiting = _Pacer(inputs, topology, shards), {}, {}
    findings = list(_explain_refusal(inputs))
    planned = Counter[int]()
    for item in plan.items if splits.by_server else ():
        planned[item.pin if item.pin is not None else plan.placement.shards[item.key]] += item.load
    for server, shared in splits.by_server.items():
        load, home = loads.by_server[server], shared.sharing.home
        own = Counter({n: shared.part_of(load, n) for n in (home, *shared.guests)})
        targets = _targets(shared, shards, load, planned - own, inputs.now)
        parts[server], sent = tuple(_parts(shared, targets, load)), len(pacer.application_moves)
        moving = [
            key
            for key, app in shared.apps.items()
            if shared.sharing.owner(app.owner) != targets[key] or (app.owner and not shared.ready)
        ]
        moving.sort(
            key=lambda k: (not _is_dead(shards, shared.sharing.owner(shared.apps[k].owner)), k)
        )
        delays = {
            wait.waiting: wait for key in moving if (wait := pacer.move(shared, key, targets[key]))
        }
        findings += [*(each.findings for each in delays.values()), *_explain_stalls(inputs, shared)]
        if delays:
            waiting[server] = next(iter(delays))
        if count := len(pacer.application_moves) - sent:
            where = "among its shards" if shared.ready else "home"
            verb = "Trying again to move" if inputs.snapshot.applications_forbidden else "Moving"
            message = f"{verb} {counted(count, 'Application')} of {shared.cluster.name} {where}"
            findings.append(notice("ApplicationsMoved", message))
        if any(part.unconfirmed for part in parts[server]) and any(s.draining for s in shards.each):
            findings.append(watch(server))
    # Old entries are dropped only beside a new one, so that a quiet fleet saves no state.
    spent = (
        (*pacer.spent, (inputs.now, pacer.charged)) if pacer.charged else inputs.previous.app_moves
    )
    return ApplicationPlan(parts, waiting, tuple(pacer.application_moves), spent, merged(findings))
