"""The repairs that balance the first measure, by local search on an Assignment.

The solver runs them again and again, until none moves anything:

    spread_groups        Puts the members of a group on different shards.
    fill_new, top_up     Give work to shards that have far too little.
    relieve_within_both  Sheds from overloaded shards, where the second bound allows that.
    relieve_overloaded   Sheds what is left, and exchanges clusters where none fits elsewhere.
    cut_peaks            Takes any large gain that the limited search for exchanges has missed.

A function here that returns steps leaves the Assignment as it found it, though it may try moves
and take them back.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice, takewhile

from ballast.placement.assignment import NEARLY_EMPTY, Assignment, Step

# Comparisons of floats allow for this much error.
_ROUNDING = 1e-9
# A swap that fills, or relief that ends short of the limit, must gain this part of what it moves.
_LEAST_RETURN = 0.10
# A new shard was added to take load, so it is filled to this part of its fair share.
_NEW_SHARD_AIM = 0.86


# Spreading groups.


class _Leavers:
    """The members of one group on one shard that could leave it."""

    def __init__(self) -> None:
        # Both lists run from light to heavy.
        self.moving_anyway: list[int] = []
        self.others: list[int] = []

    def __bool__(self) -> bool:
        return bool(self.moving_anyway or self.others)

    def pop(self, loads: Sequence[int], ideal: float) -> int:
        """Remove and return the heaviest member of at most this load, or else the lightest.

        Members that move anyway are used up first.
        """
        members = self.moving_anyway or self.others
        return members.pop(max(0, bisect_right(members, ideal, key=loads.__getitem__) - 1))


def spread_groups(assignment: Assignment, new: Collection[int]) -> None:
    """Even out each group's members over the shards, as far as rules and capacities allow.

    Light members move, except that a `new` shard gets ones that add up to most of its share.
    """
    if not assignment.members:
        return
    groups: dict[str, dict[int, _Leavers]] = defaultdict(lambda: defaultdict(_Leavers))
    for shard in assignment.fair:
        for index in assignment.unpinned(shard):
            group = assignment.items[index].group
            if group is not None and assignment.members[group][shard] > 1:
                free = assignment.has_moved(index) and index not in assignment.shares.seats
                there = groups[group][shard]
                (there.moving_anyway if free else there.others).append(index)
    due = Counter({shard: _members_due(assignment, groups, shard) for shard in new})
    for group, leavers in groups.items():
        _spread_group(assignment, assignment.members[group], leavers, due)


def _members_due(assignment: Assignment, groups: Iterable[str], shard: int) -> int:
    """Return how many more members of these groups an even spread would give the shard."""
    counts = (assignment.members[group] for group in groups)
    return sum(max(0, count.total() // len(assignment.fair) - count[shard]) for count in counts)


def _spread_group(
    assignment: Assignment, count: Counter[int], leavers: dict[int, _Leavers], due: Counter[int]
) -> None:
    """Move one group's members from its most crowded shards to ones with at least two fewer.

    `count` is the assignment's own count of members by shard, so it follows each move. `due` has
    the number of members that each new shard still expects.
    """

    def crowding(shard: int) -> tuple[int, float]:
        return count[shard], assignment.pressure(shard)

    sources = sorted(leavers, key=crowding)
    while sources:
        source = sources.pop()
        better = [shard for shard in assignment.intake if count[shard] < count[source] - 1]
        if not better:
            return
        ideal = _ideal_load(assignment, min(better, key=crowding), due)
        while leavers[source]:
            index = leavers[source].pop(assignment.loads, ideal)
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
    """Return the load that the shard's next member should have. 0 asks for the lightest."""
    aim = _NEW_SHARD_AIM * assignment.fair[shard] * assignment.intake[shard]
    return (aim - assignment.total[shard]) / due[shard] if due[shard] > 0 else 0


# Filling shards that are new or nearly empty.

# A shard that has lost a large cluster is filled only to this part of its fair share. That is clear
# of being nearly empty, and later arrivals fill the rest without any move.
_TOP_UP_AIM = 0.6
# Within this part of a fair share from its aim, a shard takes only what others have to spare.
_NEAR_ENOUGH = 0.06


def new_shards(assignment: Assignment) -> list[int]:
    """Return the nearly empty shards whose movable clusters have all come with this plan."""
    return [
        shard
        for shard in assignment.intake
        if assignment.nearly_empty(shard)
        and all(map(assignment.has_moved, assignment.movable[shard]))
    ]


def fill_new(assignment: Assignment, new: Iterable[int]) -> None:
    """Fill each of the `new` shards to most of its fair share."""
    for shard in new:
        _fill(assignment, shard, _NEW_SHARD_AIM)


def top_up(assignment: Assignment) -> None:
    """Fill each nearly empty shard until it is clear of being nearly empty."""
    for shard in assignment.intake:
        if assignment.nearly_empty(shard):
            _fill(assignment, shard, _TOP_UP_AIM)


def _fill(assignment: Assignment, shard: int, aim: float) -> None:
    """Move clusters to the shard, from the fullest ones, until it has `aim` of its fair share.

    No donor is left nearly empty.
    """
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
        # `most` is the most load that this donor may give in one step.
        if wanted > _NEAR_ENOUGH * share or assignment.overloaded(donor):
            most = assignment.room(shard)
        else:
            most = wanted if assignment.total[donor] > assignment.fair[donor] else 0
        most = min(most, assignment.total[donor] - NEARLY_EMPTY * assignment.fair[donor])
        steps = _donation(assignment, offer(donor), donor, shard, wanted, most)
        if steps := steps or _swap_members(assignment, donor, shard, wanted, most):
            assignment.play(steps)
            insort(donors, donor, key=assignment.pressure)


def _donation(
    assignment: Assignment, offer: Sequence[int], donor: int, shard: int, wanted: float, most: float
) -> list[Step]:
    """Return a move of one cluster on `offer` to the shard, or nothing if none will do.

    The choice is the heaviest that is `wanted` and that the donor has beyond its fair share, or
    else the lightest that is no more than `most`.
    """
    ideal = min(wanted, most, assignment.total[donor] - assignment.fair[donor])
    for index in chain(
        assignment.down_from(offer, ideal),
        takewhile(lambda index: assignment.loads[index] <= most, assignment.up_from(offer, ideal)),
    ):
        load = assignment.loads[index]
        if assignment.may_go(index, shard) and _evens_out(assignment, donor, shard, load):
            return [(index, shard)]
    return []


def _swap_members(
    assignment: Assignment, donor: int, shard: int, wanted: float, most: float
) -> list[Step]:
    """Return a swap of one of the shard's group members for a heavier one of the donor, or nothing.

    This fills a shard that already has its part of a group, and so may take no further member.
    """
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
        and gain >= _LEAST_RETURN * (loads[index] + loads[back])
        and _evens_out(assignment, donor, shard, gain)
        and assignment.allows(index, shard)
        and assignment.affords_swap(index, back)
    ]
    if not trades:
        return []
    _, index, back = min(trades)
    return [(index, shard), (back, donor)]


def _evens_out(assignment: Assignment, donor: int, shard: int, load: int) -> bool:
    """Return whether moving this load from the donor lowers the sum of squared loads, by weight."""
    return assignment.pressure(donor, -load / 2) > assignment.pressure(shard, load / 2) + _ROUNDING


# Shedding: single moves to shards that have room.

# One cluster may be this many times the load to shed before several smaller ones go instead.
_OVERSHOOT = 1.5

# Says of a cluster, by its index, whether a search may move it.
_Eligible = Callable[[int], bool]


def relieve_within_both(assignment: Assignment) -> None:
    """Shed from overloaded shards, with only those moves that keep to the second bound too."""
    if assignment.second:
        assignment.enforces_second = True
        for shard in filter(assignment.overloaded, assignment.fair):
            _shed(assignment, shard, lambda _: True)
        assignment.enforces_second = False


def _shed(assignment: Assignment, shard: int, eligible: _Eligible) -> None:
    """Move eligible clusters to shards that have room, until the shard is at its shed target.

    This stops early if no suitable move is left.
    """
    if not _can_shed(assignment, shard):
        return
    candidates = _Candidates(assignment, shard, eligible)
    while assignment.total[shard] > assignment.shed_target[shard]:
        step = _next_to_shed(assignment, shard, candidates)
        if step is None:
            return
        candidates.move(*step)


def _can_shed(assignment: Assignment, shard: int) -> bool:
    """Return whether any shard open to this shard's clusters has room for the lightest of them.

    This is only a quick test: True does not promise a move.
    """
    there = assignment.movable[shard]
    return bool(there) and any(
        _most_room(assignment, shard, allowed) >= assignment.loads[there[0]]
        for allowed in assignment.allowed_sets(shard)
    )


def _most_room(assignment: Assignment, shard: int, allowed: frozenset[int] | None) -> float:
    """Return the most room on any other shard among the `allowed`, or 0 if there is none."""
    others = (s for s in assignment.roomiest() if s != shard and (allowed is None or s in allowed))
    return next(map(assignment.room, others), 0)


class _Candidates:
    """The clusters that may yet leave a shard that is shedding.

    Room elsewhere only shrinks meanwhile, so a cluster that has nowhere to go is dropped for good.
    """

    def __init__(self, assignment: Assignment, shard: int, eligible: _Eligible) -> None:
        self._assignment = assignment
        self._eligible = eligible
        self._load = assignment.loads.__getitem__
        self._left = assignment.movable[shard].copy()
        self._room = cache(partial(_most_room, assignment, shard))

    def heaviest_up_to(self, load: float) -> Step | None:
        """Return a move for the heaviest cluster of at most this load that has somewhere to go."""
        end = bisect_right(self._left, min(load, self._room(None)), key=self._load)
        for position in reversed(range(end)):
            if step := self._step(self._left[position]):
                return step
            del self._left[position]
        return None

    def lightest_from(self, load: float) -> Step | None:
        """Return a move for the lightest cluster of at least this load that has somewhere to go."""
        start = bisect_left(self._left, load, key=self._load)
        while start < len(self._left) and self._load(self._left[start]) <= self._room(None):
            if step := self._step(self._left[start]):
                return step
            del self._left[start]
        return None

    def total_up_to(self, load: float) -> int:
        """Return the summed load of the eligible clusters that each have at most this load."""
        light = self._left[: bisect_right(self._left, load, key=self._load)]
        return sum(map(self._load, filter(self._eligible, light)))

    def move(self, index: int, shard: int) -> None:
        del self._left[bisect_left(self._left, index)]
        self._assignment.move(index, shard)
        self._room.cache_clear()

    def _step(self, index: int) -> Step | None:
        """Return the cluster's move to the roomiest shard that can take it, if there is one."""
        assignment = self._assignment
        load = self._load(index)
        if load <= self._room(assignment.items[index].allowed) and self._eligible(index):
            for shard in assignment.roomiest():
                if assignment.room(shard) < load:
                    break
                if assignment.may_go(index, shard):
                    return index, shard
        return None


def _next_to_shed(assignment: Assignment, shard: int, candidates: _Candidates) -> Step | None:
    """Return the next move off a shard that is shedding, or None if it should stop.

    One cluster that brings the shard within its limit is preferred, unless that is far too heavy
    and lighter ones add up to enough.
    """
    wanted = assignment.total[shard] - assignment.shed_target[shard]
    excess = assignment.total[shard] - assignment.limit[shard]
    lighter = candidates.heaviest_up_to(wanted)
    if excess <= 0:
        # The limit is met, so a further move must not take its receiver near its own limit.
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
    if (
        assignment.loads[enough[0]] <= _OVERSHOOT * wanted
        or candidates.total_up_to(wanted) < excess
    ):
        return enough
    return lighter


# Relief: shedding and exchanges together. It is full if it brings the shard within its limit and
# takes no other over its own, and otherwise partial.

# Exchanges are looked for with this many other shards, and for about this many clusters.
PARTNERS = 8
_SAMPLE = 12
# Partial relief must gain this part of a fair share.
LEAST_GAIN = 0.02
# Noise alone would keep clusters moving where a share holds fewer than _FEW_CLUSTERS, or where
# confined ones put the bound out of reach. There, moves must gain _CLEAR_GAIN of the slack.
_FEW_CLUSTERS = 4
_CLEAR_GAIN = 0.9


def relieve_overloaded(assignment: Assignment) -> None:
    """Bring each overloaded shard within its limit, or nearer if that is worth the moves."""
    fullest = sorted(assignment.fair, key=assignment.pressure, reverse=True)
    # Confined clusters can only go round the same few shards, so the others clear out first.
    for shard in fullest:
        if assignment.confined_overload(shard):
            _shed(assignment, shard, assignment.is_unconfined)
    for shard in fullest:
        if assignment.overloaded(shard):
            assignment.play(_relief(assignment, shard))


def _relief(assignment: Assignment, shard: int) -> list[Step]:
    """Return steps that give the shard full relief, or else partial relief, or else nothing.

    Clusters that move anyway are tried first.
    """
    pools: list[_Eligible] = [lambda _: True]
    if any(map(assignment.has_moved, assignment.movable[shard])):
        pools.insert(0, assignment.has_moved)
    fallback: list[Step] = []
    for eligible in pools:
        steps = _search(assignment, shard, eligible)
        enough = not _still_over(assignment, shard, steps)
        if enough and (full := _cheapest_full_relief(assignment, shard, steps, eligible)):
            return full
        if steps and not fallback:
            fallback = _partial_relief(assignment, shard, steps, eligible)
    return fallback


def _search(assignment: Assignment, shard: int, eligible: _Eligible) -> list[Step]:
    """Return steps that get the shard as near to its limit as they can, whatever they cost."""
    start = assignment.mark()
    _shed(assignment, shard, eligible)
    while assignment.overloaded(shard):
        if not (steps := _best_exchange(assignment, _exchanges(assignment, shard, eligible))):
            break
        assignment.play(steps)
        _shed(assignment, shard, eligible)
    return assignment.rewind(start)


def _cheapest_full_relief(
    assignment: Assignment, shard: int, steps: list[Step], eligible: _Eligible
) -> list[Step]:
    """Return these steps, or an exchange that also gives full relief and disrupts less.

    The steps stand if they move no more than the shard has to shed. Otherwise whatever is within
    the noise is ruled out, which may leave nothing.
    """
    if assignment.disruption(steps) <= assignment.total[shard] - assignment.shed_target[shard]:
        return steps
    sufficient = (
        each
        for each in [steps, *_exchanges(assignment, shard, eligible)]
        if not _still_over(assignment, shard, each) and not _within_noise(assignment, shard, each)
    )
    return min(sufficient, key=assignment.disruption, default=[])


def _partial_relief(
    assignment: Assignment, shard: int, steps: list[Step], eligible: _Eligible
) -> list[Step]:
    """Return these steps if they are worthwhile, or else the best single exchange that is."""
    free = eligible == assignment.has_moved and _gain(assignment, shard, steps) > 0
    if free or _worthwhile(assignment, shard, steps):
        return steps
    exchanges = _exchanges(assignment, shard, eligible)
    return _best_exchange(
        assignment, (each for each in exchanges if _worthwhile(assignment, shard, each))
    )


def _exchanges(assignment: Assignment, shard: int, eligible: _Eligible) -> Iterator[list[Step]]:
    """Yield ways to hand one of the shard's clusters to a partner that may have no room for it.

    The partner either gives a cluster back, or sheds clusters of its own to other shards.
    """
    excess = assignment.total[shard] - assignment.limit[shard]
    here = assignment.movable[shard]
    heavier = list(islice(filter(eligible, assignment.up_from(here, excess)), _SAMPLE))
    lighter = list(islice(filter(eligible, assignment.down_from(here, excess - _ROUNDING)), 2))
    others = (
        each
        for each in assignment.roomiest()
        if each != shard
        and assignment.intake[each] == 1
        and any(assignment.allows(i, each) for i in heavier + lighter)
    )
    for partner in list(islice(others, PARTNERS)):
        gap = assignment.pressure(shard) - assignment.pressure(partner)
        # Shifting this much load would leave the two shards with the same pressure.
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
                    _shed(assignment, partner, eligible)
                yield assignment.rewind(start)


def _stuck(assignment: Assignment, shard: int) -> bool:
    """Return whether the shard is overloaded, and no other has room for any of its clusters."""
    return assignment.overloaded(shard) and not _can_shed(assignment, shard)


def _best_exchange(assignment: Assignment, exchanges: Iterable[list[Step]]) -> list[Step]:
    """Return the cheapest of the exchanges that help most, or nothing if none helps."""
    best: list[Step] = []
    best_score = (0.0, 0)
    for steps in exchanges:
        score = (_overload_change(assignment, steps), _moved_load(assignment, steps))
        if score < best_score:
            best, best_score = steps, score
    return best


def _worthwhile(assignment: Assignment, shard: int, steps: Sequence[Step]) -> bool:
    """Return whether the steps gain enough, for the shard's size and for the load they move."""
    least = max(LEAST_GAIN * assignment.fair[shard], _LEAST_RETURN * _moved_load(assignment, steps))
    return _gain(assignment, shard, steps) > least and not _within_noise(assignment, shard, steps)


def _within_noise(assignment: Assignment, shard: int, steps: Sequence[Step]) -> bool:
    """Return whether the next reading of the loads could reverse what the steps gain."""
    slack = assignment.bound[shard] - assignment.fair[shard]
    shards = _load_changes(assignment, steps).keys()
    involved = [assignment.movable[each] for each in shards]
    load = sum(map(assignment.movable_load, shards))
    large = max(assignment.fair[shard] / _FEW_CLUSTERS, slack)
    few_and_large = assignment.disruption(steps) > slack and load > large * sum(map(len, involved))
    out_of_reach = assignment.confined_overload(shard) and _still_over(assignment, shard, steps)
    return (
        bool(few_and_large or out_of_reach)
        and _gain(assignment, shard, steps) < _CLEAR_GAIN * slack
        # An imbalance that this plan's own moves have caused is not noise.
        and not any(map(assignment.has_moved, chain(*involved)))
    )


def _gain(assignment: Assignment, shard: int, steps: Sequence[Step]) -> float:
    """Return how far below this shard's present load the worst shard involved would end.

    Shards are compared by pressure, and the difference is given as load on this shard.
    """
    after = _still_over(assignment, shard, steps) or [
        assignment.pressure(each, delta) for each, delta in _load_changes(assignment, steps).items()
    ]
    return (assignment.pressure(shard) - max(after)) * assignment.weight[shard]


def _still_over(assignment: Assignment, shard: int, steps: Sequence[Step]) -> list[float]:
    """Return the pressure of each shard that the steps would leave over its limit.

    Only this shard and those that gain load count. An empty list means full relief.
    """
    return [
        assignment.pressure(each, delta)
        for each, delta in {shard: 0, **_load_changes(assignment, steps)}.items()
        if (delta > 0 or each == shard) and assignment.total[each] + delta > assignment.limit[each]
    ]


def _overload_change(assignment: Assignment, steps: Sequence[Step]) -> float:
    """Return how the steps would change the sum of squared overloads, by weight.

    An exchange is made only if it lowers that sum, so exchanges cannot go on for ever.
    """
    change = 0.0
    for shard, delta in _load_changes(assignment, steps).items():
        over = assignment.total[shard] - assignment.bound[shard]
        change += (max(0, over + delta) ** 2 - max(0, over) ** 2) / assignment.weight[shard]
    return round(change, 9)


def _load_changes(assignment: Assignment, steps: Sequence[Step]) -> Counter[int]:
    """Return what the steps would add to each shard's load."""
    change: Counter[int] = Counter()
    for index, target in dict(steps).items():
        change[assignment.at[index]] -= assignment.loads[index]
        change[target] += assignment.loads[index]
    return change


def _moved_load(assignment: Assignment, steps: Sequence[Step]) -> int:
    """Return the load that the steps would move, whether or not the plan moves it already."""
    return sum(
        assignment.loads[index] for index, to in dict(steps).items() if to != assignment.at[index]
    )


# Cutting peaks.

# A cut is one move or swap that takes at least this part of its load off a shard.
_CUT = 0.1


def cut_peaks(assignment: Assignment) -> None:
    """Make the least disruptive cut, if there is one, for each shard that is over its bound."""
    fullest = sorted(assignment.bound, key=assignment.pressure, reverse=True)
    for shard in fullest:
        # With more shards than work, a giant sets its own bound, which then proves nothing.
        giant_is_peak = shard == fullest[0] and assignment.giants[shard]
        if giant_is_peak or assignment.total[shard] > assignment.bound[shard]:
            assignment.play(min(_cuts(assignment, shard), key=assignment.disruption, default=[]))


def _cuts(assignment: Assignment, shard: int) -> Iterator[list[Step]]:
    """Yield moves and swaps that take _CUT of the shard's load off it, giants included.

    The other shard must end no higher than the level that such a cut reaches.
    """
    least = _CUT * assignment.total[shard] - _ROUNDING
    ceiling = (1 - _CUT) * assignment.pressure(shard) + _ROUNDING
    fits_alone = ceiling * assignment.top_weight
    large = [
        index
        for index in assignment.up_from(assignment.unpinned(shard), least)
        if assignment.loads[index] <= fits_alone
    ]
    for partner in assignment.roomiest() if large else ():
        offered_weight = assignment.weight[partner] * assignment.intake[partner]
        most = ceiling * offered_weight - assignment.total[partner]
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
