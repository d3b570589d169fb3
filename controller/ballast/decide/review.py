"""Change control: gives a plan its ID, and holds it unchanged for its approval and its windows.

With `rebalance.approval: Manual` or `rebalance.windows`, the fleet is *gated*. Some moves may then
wait for days while others must go now, so the solver's one answer is taken apart:

1. The *due* moves are those that someone asked for, or that keep a cluster owned and safe. They are
   worked out with every other cluster staying where it is, so they never count on a gated move.
2. The *plan* is what would balance the fleet after that. It is stored whole, and each decision only
   asks whether it still holds. One that does not is withdrawn with the cause, and is never amended.

A resize to a recommendation is a plan too, which resize.py proposes. There is one plan at a time.
An ungated fleet has no such fixed plan: targets.py may amend its moves, and the ID only names them.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import mmh3
from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.clusters import Clusters
from ballast.decide.inputs import Inputs
from ballast.decide.lasting import Lasting
from ballast.decide.targets import (
    Question,
    Targets,
    Total,
    evens_out,
    follow,
    layout_of,
    shard_totals,
    solve,
)
from ballast.model.decision import Findings, merged, notice, problem, wake_at
from ballast.model.messages import timestamp
from ballast.model.placement import Item, Slot
from ballast.model.policy import Approval
from ballast.model.problems import Cause
from ballast.model.state import PlannedMove, PlanRecord, Target, Withdrawal
from ballast.model.windows import defect, open_until

# Figures drift, so a plan is unsafe only if it would raise the worst excess by more than this
# factor, and needless only once every shard is this far within its bounds.
_HARMFUL, _WELL_WITHIN = 1.02, 0.97
# A plan that nobody has approved gives way to one that ends better by this factor.
_OUTGROWN = 1.25


class Review(Struct, frozen=True):
    """The plan in force, and whether it may run now."""

    plan: PlanRecord | None
    # The last plan that was given up, until another is approved.
    withdrawn: Withdrawal | None
    # Whether a window is open, and when that changes.
    is_open: bool
    changes_at: float
    # The clusters that move even outside a window, since they finish an exchange.
    finishing: frozenset[str]
    findings: Findings

    @property
    def next_opening(self) -> str:
        """A clause that says when the next window opens, for as long as none is open."""
        if self.changes_at == math.inf:
            return "no window opens soon"
        return f"the next window opens at {timestamp(self.changes_at)}"


class Proposal(Struct, frozen=True):
    """The targets of a decision, and what became of the stored plan's moves."""

    targets: Targets
    # The stored plan of moves, with those that have been made marked as done. None if it is over.
    stored: PlanRecord | None = None
    # Why that plan is withdrawn, or "" if it goes on.
    withdrawal_cause: str = ""


# The targets of a gated fleet


def propose(inputs: Inputs, clusters: Clusters, question: Question) -> Proposal:
    """Return the solver's targets or, in a gated fleet, the due moves and the plan beside them."""
    plan = inputs.previous.plan or _inherited(inputs, clusters, question)
    if not (inputs.spec.rebalance.gated or (plan and plan.moves)):
        return Proposal(solve(question))
    stored = {
        key: each for key, each in question.under_way.items() if not each.reason.only_balances
    }
    ungated = solve(replace(question, under_way=stored))
    due = _due_moves(ungated)
    rest = _after(question, due)
    fresh = solve(rest) if due.reasons or due.stranded else ungated

    shard_of = {item.key: item.shard for item in rest.items}
    moves = {
        server: replace(move, done=move.done or shard_of.get(server) == move.to)
        for server, move in (plan.moves.items() if plan else ())
    }
    left = {server: move for server, move in moves.items() if not move.done and server in shard_of}
    if not (plan and left):
        return Proposal(_joined(question, due, fresh))
    plan = replace(plan, moves=moves)
    if flaw := _flaw_in_premises(inputs, clusters, rest, plan.layout, left):
        return Proposal(_joined(question, due, fresh), plan, flaw)
    targets = {server: Target(move.to, move.reason) for server, move in left.items()}
    planned, objections = follow(replace(rest, under_way=targets))
    begun = len(left) < len(moves)
    flaw = _flaw_in_outcome(clusters, planned, objections, fresh, begun)
    if not (flaw or begun or with_approval(inputs, plan).approved) and _outgrown(planned, fresh):
        flaw = "the fleet has changed so much that another plan would do far better"
    return Proposal(_joined(question, due, fresh if flaw else planned), plan, flaw)


def _inherited(inputs: Inputs, clusters: Clusters, question: Question) -> PlanRecord | None:
    """Return the plan that release 0.1.0 left half done, so that it is finished as it stands.

    That release stored only each cluster's target, and not `desired`.
    """
    if inputs.previous.desired:
        return None
    open_shards = {slot.shard for slot in question.slots if not slot.emptying}
    moves = {
        server: PlannedMove(each.baseline, target.shard, target.reason)
        for server, each in clusters.by_server.items()
        if (target := each.record.target) and target.shard in open_shards
        if target.reason.only_balances
        and each.baseline in open_shards
        and each.baseline is not None
    }
    return replace(new_plan(inputs.now, moves), layout=_plain_layout(question)) if moves else None


def _due_moves(ungated: Targets) -> Targets:
    """Return the moves that no gate holds, as they must be if no other cluster moves."""
    due = {key for key, why in ungated.reasons.items() if not why.only_balances}.union(
        ungated.stranded
    )
    if due and not due.issuperset(ungated.reasons):
        items = [
            item
            if item.key in due or item.fixed_shard is not None
            else replace(item, fixed_shard=item.shard)
            for item in ungated.question.items
        ]
        ungated = solve(replace(ungated.question, items=items))
    reasons = {key: why for key, why in ungated.reasons.items() if not why.only_balances}
    return replace(ungated, reasons=reasons)


def _after(question: Question, due: Targets) -> Question:
    """Return the question as it will be once the due moves are made. No plan may alter those."""

    def settled(item: Item) -> Item:
        if item.key not in due.reasons and item.fixed_shard is None:
            return item
        shard = due.placement.shards[item.key] if item.key in due.reasons else item.shard
        return replace(item, shard=shard, fixed_shard=shard)

    items = list(map(settled, question.items))
    return replace(question, items=items, under_way={}, due={}, opting_out={})


def _joined(question: Question, due: Targets, planned: Targets) -> Targets:
    """Return the due moves and the planned ones as the one answer to the question."""
    reasons = {**planned.reasons, **due.reasons}
    stranded = {key: mib for key, mib in due.stranded.items() if key not in planned.reasons}
    return replace(
        planned,
        question=question,
        items=question.items,
        reasons=reasons,
        stranded={**planned.stranded, **stranded},
        kinds=frozenset(reasons.values()),
        gated=frozenset(planned.reasons.keys() - due.reasons.keys()),
    )


def _plain_layout(question: Question) -> str:
    """Return the layout without the weights, which any restart of a pod changes for a while."""
    slots = [Slot(each.shard, emptying=each.emptying) for each in question.slots]
    return layout_of(replace(question, slots=slots))


def _flaw_in_premises(
    inputs: Inputs,
    clusters: Clusters,
    question: Question,
    layout: str,
    left: Mapping[str, PlannedMove],
) -> str:
    """Return what has changed that the moves which are `left` were made for, or "" if nothing."""
    if inputs.spec.suspend:
        return "the policy was suspended"
    if _plain_layout(question) != layout:
        return "the shards or the bound have changed, or a pod has failed"
    for item in (item for item in question.items if item.key in left):
        name = clusters.by_server[item.key].cluster.name
        if item.shard != left[item.key].source:
            return f"{name} has left shard {left[item.key].source} for another reason"
        if item.fixed_shard is not None:
            return f"Ballast may no longer move {name}"
    return ""


def _flaw_in_outcome(
    clusters: Clusters, planned: Targets, objections: Mapping[str, str], fresh: Targets, begun: bool
) -> str:
    """Return why the planned moves are no longer safe or, until they have begun, of no use."""
    if planned.placement.shards == fresh.placement.shards:
        return ""
    for server, objection in sorted(objections.items()):
        return f"{clusters.by_server[server].cluster.name} {objection}"
    totals = list(shard_totals(planned))
    worst_now, worst_after = _worst(totals)
    gains = evens_out(totals) or worst_after < worst_now
    if not begun and (not gains or (worst_now < _WELL_WITHIN and not fresh.reasons)):
        return "it is no longer worth making"
    return "it would now overload a shard" if worst_after > _HARMFUL * max(1, worst_now) else ""


def _outgrown(planned: Targets, fresh: Targets) -> bool:
    """Return whether the planned moves would leave the fullest shard far fuller than fresh ones."""
    _, after_planned = _worst(shard_totals(planned))
    return after_planned > _OUTGROWN and after_planned > _OUTGROWN * _worst(shard_totals(fresh))[1]


def _worst(totals: Iterable[Total]) -> tuple[float, float]:
    """Return the largest ratio of a total to its bound: now, and after the moves."""
    parts = [(t.now / t.bound, t.after / t.bound) for t in totals if t.share]
    return max((now for now, _ in parts), default=0), max((then for _, then in parts), default=0)


# The plan, and its gates


def new_plan(now: float, moves: Mapping[str, PlannedMove], shards: int = 0) -> PlanRecord:
    """Return a plan with a new ID, which no earlier approval can name, even of the same moves."""
    digest = mmh3.hash(repr((now, sorted(moves), shards)), signed=False)
    # It starts with a letter, or YAML could take it for a number.
    return PlanRecord(f"{'abcdef'[digest % 6]}{digest >> 4:07x}", dict(moves), shards)


def with_approval(inputs: Inputs, plan: PlanRecord) -> PlanRecord:
    """Return the plan, marked as approved if the policy asks for approval and names it."""
    control = inputs.spec.rebalance
    return replace(
        plan, approved=control.approval is Approval.MANUAL and control.approved == plan.id
    )


def withdraw(plan: PlanRecord, cause: str) -> tuple[Withdrawal, Findings]:
    """Return the record of giving the plan up, and the Event that tells of it."""
    message = f"Plan {plan.id} is withdrawn: {cause}"
    return Withdrawal(plan.id, cause), notice("PlanWithdrawn", message, warning=plan.approved)


def review_plan(inputs: Inputs, proposal: Proposal, lasting: Lasting) -> Review:
    """Return the plan in force after this decision, and the state of the windows."""
    control, withdrawn = inputs.spec.rebalance, inputs.previous.withdrawn
    findings = list(_explain_windows(inputs))
    if proposal.stored and proposal.withdrawal_cause:
        withdrawn, told = withdraw(proposal.stored, proposal.withdrawal_cause)
        findings.append(told)
    if plan := _next_plan(inputs, proposal, lasting):
        plan = with_approval(inputs, plan)
        withdrawn = None if plan.approved and not proposal.withdrawal_cause else withdrawn
    if withdrawn and withdrawn.id == control.approved and control.approval is Approval.MANUAL:
        remedy = f"Review plan {plan.id}" if plan else "Any new plan needs its own approval"
        message = (
            f"the approved plan {withdrawn.id} was stopped, since {withdrawn.cause}. {remedy}."
        )
        findings.append(problem(Cause.PLAN_WITHDRAWN, inputs.policy, message, advice=True))

    is_open, changes_at = open_until(control.windows, inputs.now)
    finishing = frozenset(_finishing(plan, proposal.targets) if plan and not is_open else ())
    if control.windows:
        # The search for the next change looks only so far ahead, so it is made again daily.
        findings.append(wake_at(min(changes_at, inputs.now + 86400)))
    return Review(plan, withdrawn, is_open, changes_at, finishing, merged(findings))


def _next_plan(inputs: Inputs, proposal: Proposal, lasting: Lasting) -> PlanRecord | None:
    """Return the stored plan if it goes on, or else a new one if the moves are settled."""
    before, targets = inputs.previous.plan, proposal.targets
    if proposal.stored and not proposal.withdrawal_cause:
        return proposal.stored
    if before and before.shards and inputs.spec.rebalance.gated:
        return before
    if not inputs.spec.rebalance.gated:
        settled = not (lasting.provisional or inputs.spec.suspend)
        balances = settled and any(why.only_balances for why in targets.kinds)
        if before and not before.moves and (balances or (targets.resumed and targets.reasons)):
            return PlanRecord(before.id)
        return new_plan(inputs.now, {}) if balances else None
    if not targets.gated or lasting.provisional or inputs.spec.suspend:
        return None
    moves = {
        item.key: PlannedMove(
            item.shard, targets.placement.shards[item.key], targets.reasons[item.key]
        )
        for item in targets.items
        if item.key in targets.gated and item.shard is not None
    }
    return replace(new_plan(inputs.now, moves), layout=_plain_layout(targets.question))


def _explain_windows(inputs: Inputs) -> Iterator[Findings]:
    for position, window in enumerate(inputs.spec.rebalance.windows):
        if cause := defect(window):
            message = f"nothing is rebalanced, since in spec.rebalance.windows[{position}] {cause}."
            yield problem(Cause.INVALID_WINDOW, inputs.policy, message)


def _finishing(plan: PlanRecord, targets: Targets) -> Iterator[str]:
    """Yield the clusters whose moves would finish an exchange that the plan has begun.

    A shard is in the middle of one while the plan has left it with more, in load or in memory, than
    it had before and than it will have in the end. Enough of its planned moves must follow to mend
    that. Moves to the shard that is furthest below its final total come first.
    """
    moves = [(item, plan.moves[item.key]) for item in targets.items if item.key in plan.moves]
    for measure in ("load", "memory"):
        so_far, in_the_end = Counter[int](), Counter[int]()
        for item, move in moves:
            change = {move.source: -getattr(item, measure), move.to: getattr(item, measure)}
            in_the_end.update(change)
            so_far.update(change if move.done else {})
        left = [(item, move) for item, move in moves if not move.done]
        for item, move in sorted(
            left, key=lambda each: so_far[each[1].to] - in_the_end[each[1].to]
        ):
            if so_far[move.source] > max(0, in_the_end[move.source]):
                so_far[move.source] -= getattr(item, measure)
                yield item.key


# When it will be over

# A guess at how long a pod takes to be replaced, and a new owner to be seen at work.
_STEP_SECONDS = 30


def estimate_end(inputs: Inputs, start: float, moves: int, pods: int, gated: bool) -> float | None:
    """Return about when so many moves, and then the restart of so many pods, will be over.

    It goes by the budget and, for `gated` work, by the windows. None means never, or not soon.
    """
    pace = inputs.spec.moves
    if moves and not pace.max_per_interval:
        return None
    rounds = math.ceil(moves / pace.max_per_interval) if moves else 0
    windows = inputs.spec.rebalance.windows if gated else ()
    for _ in range(100):
        is_open, until = open_until(windows, start)
        if is_open:
            last_at = start + max(0, rounds - 1) * pace.interval_seconds
            if last_at < until:
                return 60 * math.ceil((last_at + _STEP_SECONDS * (1 + pods)) / 60)
            rounds -= math.ceil((until - start) / pace.interval_seconds)
        if (start := until) == math.inf:
            break
    return None
