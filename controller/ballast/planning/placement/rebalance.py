"""Brings a shard that is over its bound back under it, moving as little as will do."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice, takewhile

from ballast.planning.placement.assignment import Assignment, Eligible, Step

# One cluster may be this many times the load to shed before several smaller ones go instead.
OVERSHOOT = 1.5
# Exchanges are looked for among this many other shards, and this many clusters of each.
PARTNERS = 8
SAMPLE = 12
# Moves that cannot reach the bound must gain this much of a fair share, and of the load moved.
LEAST_GAIN = 0.02
LEAST_RETURN = 0.10
# Moving a syncing or lately moved cluster counts as moving this many times its load.
COSTLY_FACTOR = 10


def rebalance(assignment: Assignment, shard: int) -> None:
    """Try clusters that move anyway, then cheap ones, then all, until it is cheap to do."""
    pools: list[Eligible] = [assignment.cheap_to_move]
    if any(map(assignment.has_moved, assignment.movable[shard])):
        pools.insert(0, assignment.has_moved)
    if assignment.any_costly:
        pools.append(lambda _: True)
    wanted = assignment.total[shard] - assignment.shed_target[shard]
    complete: list[list[Step]] = []
    partial: list[Step] = []
    for eligible in pools:
        start = assignment.mark()
        _shed(assignment, shard, eligible)
        while assignment.overloaded(shard):
            if not (steps := _best(assignment, _exchanges(assignment, shard, eligible))):
                break
            assignment.play(steps)
            _shed(assignment, shard, eligible)
        steps = assignment.rewind(start)
        if not _still_over(assignment, shard, steps):
            complete.append(_cheapest(assignment, shard, steps, eligible))
            if _disruption(assignment, complete[-1]) <= COSTLY_FACTOR * wanted:
                break
        elif steps and not partial:
            if eligible == assignment.has_moved or _worthwhile(assignment, shard, steps):
                partial = steps
            else:
                # What helps most costs too much, but something cheaper may still be worth it.
                exchanges = _exchanges(assignment, shard, eligible)
                partial = _best(
                    assignment, (s for s in exchanges if _worthwhile(assignment, shard, s))
                )
    assignment.play(
        min(complete, key=lambda steps: _disruption(assignment, steps), default=partial)
    )


def _worthwhile(assignment: Assignment, shard: int, steps: Sequence[Step]) -> bool:
    worst = max(_still_over(assignment, shard, steps), default=0)
    gain = (assignment.pressure(shard) - worst) * assignment.weight[shard]
    return gain > max(LEAST_GAIN * assignment.fair[shard], LEAST_RETURN * _cost(assignment, steps))


def _still_over(assignment: Assignment, shard: int, steps: Sequence[Step]) -> list[float]:
    """The pressure on this shard, and on those that gain, where the steps leave it too high."""
    return [
        assignment.pressure(each, delta)
        for each, delta in {shard: 0, **_change(assignment, steps)}.items()
        if (delta > 0 or each == shard) and assignment.total[each] + delta > assignment.limit[each]
    ]


def _cheapest(
    assignment: Assignment, shard: int, steps: list[Step], eligible: Eligible
) -> list[Step]:
    """These steps, unless they overshoot and an exchange does as well for less."""
    if _disruption(assignment, steps) <= assignment.total[shard] - assignment.shed_target[shard]:
        return steps
    others = (
        s for s in _exchanges(assignment, shard, eligible) if not _still_over(assignment, shard, s)
    )
    return min([steps, *others], key=lambda each: _disruption(assignment, each))


def _shed(assignment: Assignment, shard: int, eligible: Eligible) -> None:
    """Move single clusters to shards with room for them."""
    while assignment.total[shard] > assignment.shed_target[shard]:
        step = _next_to_shed(assignment, shard, eligible)
        if step is None:
            return
        assignment.move(*step)


def _next_to_shed(assignment: Assignment, shard: int, eligible: Eligible) -> Step | None:
    wanted = assignment.total[shard] - assignment.shed_target[shard]
    excess = assignment.total[shard] - assignment.limit[shard]

    @cache
    def reach(allowed: frozenset[int] | None) -> float:
        others = (
            s for s in assignment.roomiest() if s != shard and (allowed is None or s in allowed)
        )
        return next(map(assignment.room, others), 0)

    most_room = reach(None)

    def steps(candidates: Iterator[int]) -> Iterator[Step]:
        for index in takewhile(lambda index: assignment.loads[index] <= most_room, candidates):
            if assignment.loads[index] > reach(assignment.items[index].allowed):
                continue
            if eligible(index) and (target := _destination(assignment, index)) is not None:
                yield index, target

    lighter = next(steps(assignment.down_from(shard, min(wanted, most_room))), None)
    if excess <= 0:
        # The bound is met, so going on is only worth it if no other shard gets near its own.
        if lighter is None:
            return None
        index, target = lighter
        return (
            lighter
            if assignment.total[target] + assignment.loads[index] <= assignment.shed_target[target]
            else None
        )
    if lighter and assignment.loads[lighter[0]] >= excess:
        return lighter
    enough = next(steps(assignment.up_from(shard, excess)), None)
    if lighter is None or enough is None:
        return lighter or enough
    lighter_total = sum(
        assignment.loads[i] for i in assignment.down_from(shard, wanted) if eligible(i)
    )
    if lighter_total < excess or assignment.loads[enough[0]] <= OVERSHOOT * wanted:
        return enough
    return lighter


def _destination(assignment: Assignment, index: int) -> int | None:
    with_room = takewhile(
        lambda shard: assignment.room(shard) >= assignment.loads[index], assignment.roomiest()
    )
    return next((shard for shard in with_room if assignment.may_go(index, shard)), None)


def _best(assignment: Assignment, exchanges: Iterable[list[Step]]) -> list[Step]:
    """The cheapest of the exchanges that help most, or nothing if none helps."""
    best: list[Step] = []
    best_score = (0.0, 0)
    for steps in exchanges:
        score = (_harm(assignment, steps), _cost(assignment, steps))
        if score < best_score:
            best, best_score = steps, score
    return best


def _exchanges(assignment: Assignment, shard: int, eligible: Eligible) -> Iterator[list[Step]]:
    """Ways to hand a cluster to a shard that has no room for it."""
    excess = assignment.total[shard] - assignment.limit[shard]
    heavier = list(islice(filter(eligible, assignment.up_from(shard, excess)), SAMPLE))
    lighter = list(islice(filter(eligible, assignment.down_from(shard, excess - 1e-9)), 2))
    others = (
        each
        for each in assignment.roomiest()
        if assignment.intake[each] == 1
        and any(assignment.may_go(i, each) for i in heavier + lighter)
    )
    for partner in list(islice(others, PARTNERS)):
        gap = assignment.pressure(shard) - assignment.pressure(partner)
        levelling = gap / (1 / assignment.weight[shard] + 1 / assignment.weight[partner])
        if levelling <= 0:
            continue
        for index in heavier + lighter:
            if not assignment.may_go(index, partner):
                continue
            if assignment.intake.get(shard) == 1:
                ideal = assignment.loads[index] - levelling
                for near in (
                    assignment.up_from(partner, ideal),
                    assignment.down_from(partner, ideal),
                ):
                    for other in islice(filter(eligible, near), 1):
                        if assignment.may_go(other, shard):
                            yield [(index, partner), (other, shard)]
            if index in heavier[:2] or index in lighter:
                # The partner makes room by shedding clusters of its own.
                start = assignment.mark()
                assignment.move(index, partner)
                if assignment.overloaded(partner):
                    _shed(assignment, partner, eligible)
                yield assignment.rewind(start)


def _change(assignment: Assignment, steps: Sequence[Step]) -> Counter[int]:
    """What the steps would add to each shard's load."""
    change: Counter[int] = Counter()
    for index, target in dict(steps).items():
        change[assignment.at[index]] -= assignment.loads[index]
        change[target] += assignment.loads[index]
    return change


def _cost(assignment: Assignment, steps: Sequence[Step]) -> int:
    return sum(
        assignment.loads[index] for index, to in dict(steps).items() if to != assignment.at[index]
    )


def _disruption(assignment: Assignment, steps: Sequence[Step]) -> int:
    """The load that the steps add to the plan. What moves anyway is free, and going back a gain."""
    return sum(
        assignment.loads[index]
        * (1 if assignment.cheap_to_move(index) else COSTLY_FACTOR)
        * ((to != assignment.items[index].shard) - assignment.has_moved(index))
        for index, to in dict(steps).items()
    )


def _harm(assignment: Assignment, steps: Sequence[Step]) -> float:
    """How the steps change the sum of squared overloads. Each exchange lowers it, so they end."""
    harm = 0.0
    for shard, delta in _change(assignment, steps).items():
        over = assignment.total[shard] - assignment.bound[shard]
        harm += (max(0, over + delta) ** 2 - max(0, over) ** 2) / assignment.weight[shard]
    return round(harm, 9)
