"""The one cost by which placements are compared, and the price of moving a cluster.

A shard's *excess* in a measure is how far it is over its target, as a part of its share. Its cost
is the sum of its squared excesses, so the worse one weighs most, whichever measure it is in. A
shard that has too little bulk has an excess of that too.

What a change *gains* is how far it lowers the square root of the summed cost of the shards that it
touches. That is again a part of a share, so it can be set against the bulk that the change moves.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from ballast.placement.assignment import SHARE, Assignment, Measure

# Being over a bound costs this much by itself, so that even a slight excess is worth a small move.
_OVER = 0.002
# Two shards whose fullness differs by less than this have nothing to gain from each other.
_SLOPE = 0.04
# The price of a cluster that moves anyway, as a part of the usual.
_MOVES_ANYWAY = 0.02

# A cluster that goes to another shard, and one that comes back in its place or else None.
Trade = tuple[int, int | None]


def shifts_of(sizes: Sequence[int], trades: Iterable[Trade]) -> list[int]:
    """Return how much each trade takes from its giver to its taker."""
    return [sizes[index] - (0 if back is None else sizes[back]) for index, back in trades]


def fare(assignment: Assignment, index: int, source: int, to: int) -> float:
    """Return how much more bulk the plan moves, in shares, if the cluster goes on to shard `to`.

    `source` is where the plan has it so far. Sending it back to its origin gives a negative result.
    """
    # A giant may be many shares, but no move costs more than rebuilding one whole pod's caches.
    origin, bulk = assignment.origin[index], min(1, assignment.bulk[index] / SHARE)
    if source == to:
        return 0
    return bulk if source == origin else -bulk if to == origin else _MOVES_ANYWAY * bulk


class Costs:
    """Each shard's cost and fullness in these measures. Call `update` for a shard that changes.

    With `least`, a shard also has a cost if it holds under that fraction of the bulk it offers.
    """

    def __init__(
        self, assignment: Assignment, measures: Sequence[Measure], least: float = 0
    ) -> None:
        self._assignment = assignment
        self._least = least
        self.measures = measures
        self.of: dict[int, float] = {}
        # Each fullness is paired with its shard, which settles ties.
        self.fullness: dict[int, tuple[float, int]] = {}
        self.over = set[int]()
        self.emptiest_first = list(assignment.weight)
        self.update(assignment.weight)

    def update(self, shards: Iterable[int]) -> None:
        """Work out anew the cost and the fullness of these shards."""
        for shard in shards:
            cost = self._too_little(shard, (0,))[0] if self._least else 0
            fullness = 0.0
            self.over.discard(shard)
            for measure in self.measures:
                total = measure.total[shard]
                fullness = max(fullness, measure.fullness(shard))
                if total > measure.target[shard]:
                    cost += self._too_much(measure, shard, (0,))[0]
                    if total > measure.bound[shard]:
                        self.over.add(shard)
            self.of[shard] = cost
            self.fullness[shard] = fullness, shard
        self.emptiest_first.sort(key=self.fullness.__getitem__)

    def gains(self, trades: Sequence[Trade], giver: int, taker: int) -> list[float]:
        """Return what each of these trades between two shards would gain."""
        parts = []
        for measure in self.measures:
            shifts = shifts_of(measure.sizes, trades)
            parts.append(self._too_much(measure, taker, shifts))
            parts.append(self._too_much(measure, giver, [-each for each in shifts]))
        if self._least:
            shifts = shifts_of(self._assignment.bulk, trades)
            parts.append(self._too_little(taker, shifts))
            parts.append(self._too_little(giver, [-each for each in shifts]))
        before = root(self.of, (giver, taker))
        return [before - after for after in map(math.sqrt, map(sum, zip(*parts, strict=True)))]

    def beyond(self, shard: int, share: bool = False) -> float:
        """Return about how much bulk the shard has beyond its targets, or with `share` its shares.

        The result is negative if the shard is under them in every measure.
        """
        assignment = self._assignment
        parts = [
            (each.total[shard] - (each.share if share else each.target)[shard])
            / (fair.share[shard] or 1)
            for each, fair in zip(self.measures, assignment.measures, strict=True)
        ]
        return assignment.bulk_share[shard] * max(parts)

    def has_slope(self, giver: int, taker: int) -> bool:
        """Return whether the taker is noticeably less full, in a measure that the giver exceeds."""
        return any(
            each.total[giver] > each.target[giver]
            and each.fullness(giver) > each.fullness(taker) + _SLOPE
            for each in self.measures
        )

    def _too_much(self, measure: Measure, shard: int, shifts: Sequence[int]) -> list[float]:
        """Return the shard's cost in one measure, after each of these changes of its total."""
        total = measure.total[shard]
        excess, room = total - measure.target[shard], measure.bound[shard] - total
        scale = (measure.share[shard] or 1) ** -2
        return [
            0 if (over := excess + each) <= 0 else scale * over * over + _OVER * (each > room)
            for each in shifts
        ]

    def _too_little(self, shard: int, shifts: Sequence[int]) -> list[float]:
        """Return the shard's cost for too little bulk, after each of these changes of its bulk."""
        assignment = self._assignment
        lack = self._least * assignment.offered(shard) - assignment.bulk_total[shard]
        scale = assignment.bulk_share[shard] ** -2
        return [0 if each >= lack else scale * (lack - each) ** 2 for each in shifts]


def root(costs: Mapping[int, float], shards: Iterable[int]) -> float:
    """Return the square root of these shards' summed cost."""
    return math.sqrt(sum(map(costs.__getitem__, shards)))
