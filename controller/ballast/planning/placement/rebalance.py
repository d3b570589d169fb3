"""Brings a shard that is over its bound back under it, moving as little as will do."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from ballast.planning.placement.assignment import Assignment, Step
from ballast.planning.placement.shed import Eligible, can_shed, shed

# Exchanges are looked for among this many other shards, and this many clusters of each.
PARTNERS = 8
SAMPLE = 12
# Moves that cannot reach the bound must gain this much of a fair share, and of the load moved.
LEAST_GAIN = 0.02
LEAST_RETURN = 0.10
# Noise alone would keep clusters moving where a share holds fewer than this many, or where allowed
# shards put the bound out of reach. There, moves must gain most of the slack above the share.
FEW_CLUSTERS = 4
CLEAR_GAIN = 0.9


def relieve_overloaded(assignment: Assignment) -> None:
    fullest = sorted(assignment.fair, key=assignment.pressure, reverse=True)
    # Confined clusters can only go round the same few shards, so the others clear out first.
    for shard in fullest:
        if assignment.confined_overload(shard):
            shed(assignment, shard, assignment.may_go_anywhere)
    for shard in fullest:
        if assignment.overloaded(shard):
            assignment.play(_relief(assignment, shard))


def _relief(assignment: Assignment, shard: int) -> list[Step]:
    """A cure if there is one, or else what helps. Clusters that move anyway are tried first."""
    pools: list[Eligible] = [lambda _: True]
    if any(map(assignment.has_moved, assignment.movable[shard])):
        pools.insert(0, assignment.has_moved)
    partial: list[Step] = []
    for eligible in pools:
        steps = _attempt(assignment, shard, eligible)
        cures = not _still_over(assignment, shard, steps)
        if cures and (cure := _cheapest_cure(assignment, shard, steps, eligible)):
            return cure
        if steps and not partial:
            partial = _worthwhile_help(assignment, shard, steps, eligible)
    return partial


def _attempt(assignment: Assignment, shard: int, eligible: Eligible) -> list[Step]:
    """The steps that get the shard as near to its bound as the search can, whatever they cost."""
    start = assignment.mark()
    shed(assignment, shard, eligible)
    while assignment.overloaded(shard):
        if not (steps := _best(assignment, _exchanges(assignment, shard, eligible))):
            break
        assignment.play(steps)
        shed(assignment, shard, eligible)
    return assignment.rewind(start)


def _cheapest_cure(
    assignment: Assignment, shard: int, steps: list[Step], eligible: Eligible
) -> list[Step]:
    """These steps, or an exchange that does as well for less. Nothing if all chase noise."""
    if assignment.disruption(steps) <= assignment.total[shard] - assignment.shed_target[shard]:
        return steps
    cures = (
        each
        for each in [steps, *_exchanges(assignment, shard, eligible)]
        if not _still_over(assignment, shard, each) and not _chases_noise(assignment, shard, each)
    )
    return min(cures, key=assignment.disruption, default=[])


def _worthwhile_help(
    assignment: Assignment, shard: int, steps: list[Step], eligible: Eligible
) -> list[Step]:
    """These steps if they repay their cost, or else the best single exchange that does."""
    free = eligible == assignment.has_moved and _gain(assignment, shard, steps) > 0
    if free or _worthwhile(assignment, shard, steps):
        return steps
    exchanges = _exchanges(assignment, shard, eligible)
    return _best(assignment, (each for each in exchanges if _worthwhile(assignment, shard, each)))


def _worthwhile(assignment: Assignment, shard: int, steps: Sequence[Step]) -> bool:
    least = max(LEAST_GAIN * assignment.fair[shard], LEAST_RETURN * _cost(assignment, steps))
    return _gain(assignment, shard, steps) > least and not _chases_noise(assignment, shard, steps)


def _chases_noise(assignment: Assignment, shard: int, steps: Sequence[Step]) -> bool:
    """Whether the next reading of the loads could reverse what the steps gain."""
    slack = assignment.bound[shard] - assignment.fair[shard]
    involved = [assignment.movable[each] for each in _change(assignment, steps)]
    load = sum(map(assignment.movable_load, _change(assignment, steps)))
    large = max(assignment.fair[shard] / FEW_CLUSTERS, slack)
    coarse = assignment.disruption(steps) > slack and load > large * sum(map(len, involved))
    hemmed_in = assignment.confined_overload(shard) and bool(_still_over(assignment, shard, steps))
    return (
        (coarse or hemmed_in)
        and _gain(assignment, shard, steps) < CLEAR_GAIN * slack
        # What this plan has put on a shard is no noise.
        and not any(map(assignment.has_moved, chain(*involved)))
    )


def _gain(assignment: Assignment, shard: int, steps: Sequence[Step]) -> float:
    """How far below this shard's present load the worst shard involved ends."""
    after = _still_over(assignment, shard, steps) or [
        assignment.pressure(each, delta) for each, delta in _change(assignment, steps).items()
    ]
    return (assignment.pressure(shard) - max(after)) * assignment.weight[shard]


def _still_over(assignment: Assignment, shard: int, steps: Sequence[Step]) -> list[float]:
    """The pressure on this shard, and on those that gain, where the steps leave it too high."""
    return [
        assignment.pressure(each, delta)
        for each, delta in {shard: 0, **_change(assignment, steps)}.items()
        if (delta > 0 or each == shard) and assignment.total[each] + delta > assignment.limit[each]
    ]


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
    here = assignment.movable[shard]
    heavier = list(islice(filter(eligible, assignment.up_from(here, excess)), SAMPLE))
    lighter = list(islice(filter(eligible, assignment.down_from(here, excess - 1e-9)), 2))
    others = (
        each
        for each in assignment.roomiest()
        if each != shard
        and assignment.intake[each] == 1
        and any(assignment.allows(i, each) for i in heavier + lighter)
    )
    for partner in list(islice(others, PARTNERS)):
        gap = assignment.pressure(shard) - assignment.pressure(partner)
        levelling = gap / (1 / assignment.weight[shard] + 1 / assignment.weight[partner])
        about_as_full = gap * assignment.weight[shard] < LEAST_GAIN * assignment.fair[shard]
        if gap <= 0 or (about_as_full and _stuck(assignment, partner)):
            continue
        for index in heavier + lighter:
            if not assignment.allows(index, partner):
                continue
            if assignment.intake.get(shard) == 1:
                ideal = assignment.loads[index] - levelling
                there = assignment.movable[partner]
                for near in (assignment.up_from(there, ideal), assignment.down_from(there, ideal)):
                    for other in filter(eligible, near):
                        if assignment.may_swap(index, other):
                            yield [(index, partner), (other, shard)]
                            break
            if (index in heavier[:2] or index in lighter) and assignment.may_go(index, partner):
                # The partner makes room by shedding clusters of its own.
                start = assignment.mark()
                assignment.move(index, partner)
                if assignment.overloaded(partner):
                    shed(assignment, partner, eligible)
                yield assignment.rewind(start)


def _stuck(assignment: Assignment, shard: int) -> bool:
    return assignment.overloaded(shard) and not can_shed(assignment, shard)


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


def _harm(assignment: Assignment, steps: Sequence[Step]) -> float:
    """How the steps change the sum of squared overloads. Each exchange lowers it, so they end."""
    harm = 0.0
    for shard, delta in _change(assignment, steps).items():
        over = assignment.total[shard] - assignment.bound[shard]
        harm += (max(0, over + delta) ** 2 - max(0, over) ** 2) / assignment.weight[shard]
    return round(harm, 9)
