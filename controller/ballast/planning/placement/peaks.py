"""The last resort for a shard over its bound: every single move and swap, giants included.

Relief tries only a sample. This search tries all, and is still quick, because at most ten clusters
of a shard are large enough to take a tenth off it.
"""

from collections.abc import Iterator

from ballast.planning.placement.assignment import Assignment, Step

# The part of its load that a shard must lose, with the other shard ending no higher.
CUT = 0.1
ROUNDING = 1e-9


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
