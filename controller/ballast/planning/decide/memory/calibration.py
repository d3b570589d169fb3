"""Makes the clusters of each pod add up to what that pod uses.

A pod gives one figure for many clusters. What the pods' errors have in common corrects the costs,
and so tells clusters apart by their kinds, objects and Applications. The rest scales a pod's own.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace

from ballast.model.memory import Costs, Footprint

# Standard deviations: of each cost, as a part of its default; of one cluster; of one reading.
COST_DOUBT = (0.3, 0.5, 2.0, 0.7, 1.0)
CLUSTER_DOUBT, READING_DOUBT = 0.2, 0.03
# Whatever a pod reports, no cost or cluster falls under this part of its default.
LEAST = 0.1
MOST_BASE = 1.3


class Member(Struct, frozen=True, gc=False):
    apps: int
    footprint: Footprint


class Reading(Struct, frozen=True):
    mib: float
    # By server: the clusters whose caches that memory holds.
    members: Mapping[str, Member]

    def clusters_mib(self, costs: Costs) -> float:
        return sum(each.footprint.size(costs, each.apps) for each in self.members.values())


def _quantities(reading: Reading) -> list[float]:
    """How many times the pod pays each of the costs."""
    rows = [
        [f.factor * n for n in (1, f.added_kinds, each.apps, f.objects)]
        for each in reading.members.values()
        for f in [each.footprint]
    ]
    return [1, *map(sum, zip([0] * 4, *rows, strict=True))]


def corrected_costs(costs: Costs, readings: Sequence[Reading], fleet_apps: int) -> Costs:
    """Least squares that stay near the present costs, taken one pod at a time."""
    defaults, values = astuple(Costs()), list(astuple(costs))
    listed, span = costs.of_empty_pod(fleet_apps) - costs.base, range(len(values))
    doubts = [doubt * default for doubt, default in zip(COST_DOUBT, defaults, strict=True)]
    doubts[0] += listed
    spread = [[doubts[row] ** 2 * (row == column) for column in span] for row in span]
    for reading in readings:
        paid = _quantities(reading)
        sizes = (each.footprint.size(costs, each.apps) for each in reading.members.values())
        noise = (READING_DOUBT * reading.mib) ** 2 + sum((CLUSTER_DOUBT * s) ** 2 for s in sizes)
        pull = [sum(spread[row][n] * paid[n] for n in span) for row in span]
        variance = noise + sum(pull[n] * paid[n] for n in span)
        error = reading.mib - listed - sum(values[n] * paid[n] for n in span)
        values = [values[n] + pull[n] * error / variance for n in span]
        spread = [[spread[r][c] - pull[r] * pull[c] / variance for c in span] for r in span]
    # A base that is too high hides what a move adds, so only an empty pod can raise it far.
    empty = [reading.mib - listed for reading in readings if not reading.members]
    values[0] = min(values[0], max(costs.base, MOST_BASE * defaults[0] + listed, *empty))
    floors = [LEAST * defaults[0] - listed, *(LEAST * each for each in defaults[1:])]
    return Costs(*(float(f"{max(pair):.3g}") for pair in zip(values, floors, strict=True)))


def _times(footprint: Footprint, ratio: float) -> Footprint:
    return replace(footprint, factor=float(f"{max(LEAST, footprint.factor * ratio):.3g}"))


def scaled(reading: Reading, costs: Costs, base: int) -> dict[str, Footprint]:
    ratio = (reading.mib - base) / (reading.clusters_mib(costs) or 1)
    return {server: _times(each.footprint, ratio) for server, each in reading.members.items()}


def kept(member: Member, before: Costs, after: Costs) -> Footprint:
    """The same size under other costs. What other pods read says nothing against a measurement."""
    footprint, apps = member.footprint, member.apps or 1
    return _times(footprint, footprint.size(before, apps) / footprint.size(after, apps))
