"""Keeps the members of a group on different shards, as far as there are shards."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice, takewhile

from ballast.placement.assignment import NEARLY_EMPTY, Assignment, Step

# One cluster may be this many times the load to shed before several smaller ones go instead.
OVERSHOOT = 1.5

Eligible = Callable[[int], bool]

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

# The part of its load that a shard must lose, with the other shard ending no higher.
CUT = 0.1
ROUNDING = 1e-9

# Parts of the fair share. A new shard was added to take load. One that has lost a large cluster
# only needs to get clear of being nearly empty, since later arrivals fill it for nothing.
NEW_SHARD_AIM = 0.86
TOP_UP_AIM = 0.6
# This close to the aim, a shard takes only what others have to spare.
NEAR_ENOUGH = 0.06


def shed(assignment: Assignment, shard: int, eligible: Eligible) -> None:
    if not can_shed(assignment, shard):
        return
    candidates = _Candidates(assignment, shard, eligible)
    while assignment.total[shard] > assignment.shed_target[shard]:
        step = _next_to_shed(assignment, shard, candidates)
        if step is None:
            return
        candidates.move(*step)


def can_shed(assignment: Assignment, shard: int) -> bool:
    """False if no shard that its clusters are allowed has room even for the lightest of them."""
    there = assignment.movable[shard]
    return bool(there) and any(
        _most_room(assignment, shard, allowed) >= assignment.loads[there[0]]
        for allowed in assignment.allowed_sets(shard)
    )


def _most_room(assignment: Assignment, shard: int, allowed: frozenset[int] | None) -> float:
    others = (s for s in assignment.roomiest() if s != shard and (allowed is None or s in allowed))
    return next(map(assignment.room, others), 0)


class _Candidates:
    """Room elsewhere only shrinks, so a cluster that has nowhere to go is looked at once."""

    def __init__(self, assignment: Assignment, shard: int, eligible: Eligible) -> None:
        self._assignment, self._shard, self._eligible = assignment, shard, eligible
        self._load = assignment.loads.__getitem__
        self._left = assignment.movable[shard].copy()
        self._room = cache(partial(_most_room, assignment, shard))

    def heaviest_up_to(self, load: float) -> Step | None:
        end = bisect_right(self._left, min(load, self._room(None)), key=self._load)
        for position in reversed(range(end)):
            if step := self._step(self._left[position]):
                return step
            del self._left[position]
        return None

    def lightest_from(self, load: float) -> Step | None:
        start = bisect_left(self._left, load, key=self._load)
        while start < len(self._left) and self._load(self._left[start]) <= self._room(None):
            if step := self._step(self._left[start]):
                return step
            del self._left[start]
        return None

    def total_up_to(self, load: float) -> int:
        light = self._left[: bisect_right(self._left, load, key=self._load)]
        return sum(map(self._load, filter(self._eligible, light)))

    def move(self, index: int, shard: int) -> None:
        del self._left[bisect_left(self._left, index)]
        self._assignment.move(index, shard)
        self._room.cache_clear()

    def _step(self, index: int) -> Step | None:
        assignment, load = self._assignment, self._load(index)
        if load <= self._room(assignment.items[index].allowed) and self._eligible(index):
            for shard in assignment.roomiest():
                if assignment.room(shard) < load:
                    break
                if assignment.may_go(index, shard):
                    return index, shard
        return None


def _next_to_shed(assignment: Assignment, shard: int, candidates: _Candidates) -> Step | None:
    wanted = assignment.total[shard] - assignment.shed_target[shard]
    excess = assignment.total[shard] - assignment.limit[shard]
    lighter = candidates.heaviest_up_to(wanted)
    if excess <= 0:
        # The bound is met, so going on is only worth it if no other shard gets near its own.
        if lighter is None:
            return None
        index, target = lighter
        after = assignment.total[target] + assignment.loads[index]
        return lighter if after <= assignment.shed_target[target] else None
    if lighter and assignment.loads[lighter[0]] >= excess:
        return lighter
    enough = candidates.lightest_from(excess)
    if lighter is None or enough is None:
        return lighter or enough
    if assignment.loads[enough[0]] <= OVERSHOOT * wanted or candidates.total_up_to(wanted) < excess:
        return enough
    return lighter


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


def cut_peaks(assignment: Assignment) -> None:
    fullest = sorted(assignment.bound, key=assignment.pressure, reverse=True)
    for shard in fullest:
        # With more shards than work, a giant sets its own bound, which then proves nothing.
        giant_is_peak = shard == fullest[0] and assignment.giants[shard]
        if giant_is_peak or assignment.total[shard] > assignment.bound[shard]:
            assignment.play(min(_cuts(assignment, shard), key=assignment.disruption, default=[]))


def _cuts(assignment: Assignment, shard: int) -> Iterator[list[Step]]:
    least = CUT * assignment.total[shard] - ROUNDING
    ceiling = (1 - CUT) * assignment.pressure(shard) + ROUNDING
    fits_alone = ceiling * assignment.top_weight
    large = [
        index
        for index in assignment.up_from(assignment.unpinned(shard), least)
        if assignment.loads[index] <= fits_alone
    ]
    for partner in assignment.roomiest() if large else ():
        capacity = assignment.weight[partner] * assignment.intake[partner]
        most = ceiling * capacity - assignment.total[partner]
        if most < least:
            continue
        there = assignment.unpinned(partner)
        for index in large:
            load = assignment.loads[index]
            if load <= most and assignment.may_go(index, partner):
                yield [(index, partner)]
            elif assignment.allows(index, partner) and shard in assignment.intake:
                for other in assignment.up_from(there, load - most):
                    if load - assignment.loads[other] < least:
                        break
                    if assignment.may_swap(index, other):
                        yield [(index, partner), (other, shard)]
                        break


def new_shards(assignment: Assignment) -> list[int]:
    """Those that are nearly empty, and have nothing but what this plan has given them."""
    return [
        shard
        for shard in assignment.intake
        if assignment.nearly_empty(shard)
        and all(map(assignment.has_moved, assignment.movable[shard]))
    ]


def fill_new(assignment: Assignment, new: Iterable[int]) -> None:
    for shard in new:
        _fill(assignment, shard, NEW_SHARD_AIM)


def top_up(assignment: Assignment) -> None:
    for shard in assignment.intake:
        if assignment.nearly_empty(shard):
            _fill(assignment, shard, TOP_UP_AIM)


def _fill(assignment: Assignment, shard: int, aim: float) -> None:
    share = assignment.fair[shard] * assignment.intake[shard]

    @cache
    def offer(donor: int) -> Sequence[int]:
        there = assignment.movable[donor]
        if not assignment.confined_load(donor):
            return there
        return [index for index in there if assignment.allows(index, shard)]

    donors = [each for each, clusters in assignment.movable.items() if clusters and each != shard]
    donors.sort(key=assignment.pressure)
    while donors and (wanted := aim * share - assignment.total[shard]) > 0:
        donor = donors.pop()
        if wanted > NEAR_ENOUGH * share or assignment.overloaded(donor):
            most = assignment.room(shard)
        else:
            most = wanted if assignment.total[donor] > assignment.fair[donor] else 0
        most = min(most, assignment.total[donor] - NEARLY_EMPTY * assignment.fair[donor])
        steps = _donation(assignment, offer(donor), donor, shard, wanted, most)
        if steps := steps or _trade(assignment, donor, shard, wanted, most):
            assignment.play(steps)
            insort(donors, donor, key=assignment.pressure)


def _donation(
    assignment: Assignment, offer: Sequence[int], donor: int, shard: int, wanted: float, most: float
) -> list[Step]:
    """The heaviest cluster that the donor can spare, or failing that its lightest."""
    ideal = min(wanted, most, assignment.total[donor] - assignment.fair[donor])
    for index in chain(
        assignment.down_from(offer, ideal),
        takewhile(lambda index: assignment.loads[index] <= most, assignment.up_from(offer, ideal)),
    ):
        load = assignment.loads[index]
        if assignment.may_go(index, shard) and _evens_out(assignment, donor, shard, load):
            return [(index, shard)]
    return []


def _trade(
    assignment: Assignment, donor: int, shard: int, wanted: float, most: float
) -> list[Step]:
    """Where the shard has its part of a group, it gives a light member for a heavier one."""
    if not assignment.members:
        return []
    items, loads = assignment.items, assignment.loads
    lightest = {
        items[index].group: index
        for index in reversed(assignment.movable[shard])
        if items[index].group is not None and assignment.allows(index, donor)
    }
    trades = [
        (abs(gain - wanted), index, back)
        for index in (assignment.movable[donor] if donor in assignment.intake else ())
        if (back := lightest.get(items[index].group)) is not None
        and (gain := loads[index] - loads[back]) <= most
        and gain >= LEAST_RETURN * (loads[index] + loads[back])
        and _evens_out(assignment, donor, shard, gain)
        and assignment.allows(index, shard)
        and assignment.affords_swap(index, back)
    ]
    if not trades:
        return []
    _, index, back = min(trades)
    return [(index, shard), (back, donor)]


def _evens_out(assignment: Assignment, donor: int, shard: int, load: int) -> bool:
    return assignment.pressure(donor, -load / 2) > assignment.pressure(shard, load / 2) + 1e-9


class _Crowd:
    """The members of one group on one shard that could leave it."""

    def __init__(self) -> None:
        # Both run from light to heavy.
        self.moving_anyway: list[int] = []
        self.others: list[int] = []

    def __bool__(self) -> bool:
        return bool(self.moving_anyway or self.others)

    def pop(self, loads: Sequence[int], ideal: float) -> int:
        """The heaviest of at most this load, or failing that the lightest."""
        members = self.moving_anyway or self.others
        return members.pop(max(0, bisect_right(members, ideal, key=loads.__getitem__) - 1))


def spread_groups(assignment: Assignment, new: Collection[int]) -> None:
    """Light members go, but a new shard gets ones that add up to its share."""
    if not assignment.members:
        return
    groups: defaultdict[str, defaultdict[int, _Crowd]] = defaultdict(lambda: defaultdict(_Crowd))
    for shard in assignment.fair:
        for index in assignment.unpinned(shard):
            group = assignment.items[index].group
            if group is not None and assignment.members[group][shard] > 1:
                free = assignment.has_moved(index) and index not in assignment.shares.seats
                crowd = groups[group][shard]
                (crowd.moving_anyway if free else crowd.others).append(index)
    due = Counter({shard: _members_due(assignment, groups, shard) for shard in new})
    for group, crowds in groups.items():
        _spread(assignment, assignment.members[group], crowds, due)


def _members_due(assignment: Assignment, groups: Iterable[str], shard: int) -> int:
    counts = (assignment.members[group] for group in groups)
    return sum(max(0, count.total() // len(assignment.fair) - count[shard]) for count in counts)


def _spread(
    assignment: Assignment, count: Counter[int], crowds: dict[int, _Crowd], due: Counter[int]
) -> None:
    def crowding(shard: int) -> tuple[int, float]:
        return count[shard], assignment.pressure(shard)

    sources = sorted(crowds, key=crowding)
    while sources:
        source = sources.pop()
        better = [shard for shard in assignment.intake if count[shard] < count[source] - 1]
        if not better:
            return
        ideal = _ideal_load(assignment, min(better, key=crowding), due)
        while crowds[source]:
            index = crowds[source].pop(assignment.loads, ideal)
            if allowed := [
                shard
                for shard in better
                if assignment.allows(index, shard) and assignment.affords(index, shard)
            ]:
                target = assignment.least_bad(index, allowed)
                assignment.move(index, target)
                due[target] -= 1
                insort(sources, source, key=crowding)
                break


def _ideal_load(assignment: Assignment, shard: int, due: Counter[int]) -> float:
    aim = NEW_SHARD_AIM * assignment.fair[shard] * assignment.intake[shard]
    return (aim - assignment.total[shard]) / due[shard] if due[shard] > 0 else 0
