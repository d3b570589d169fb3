"""The clusters in the solver's order, as lists of numbers that are quick to sum and search."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from msgspec import Struct

from ballast.model.placement import Item

Measure = Callable[[Item], int]


class Lineup(Struct, frozen=True):
    """From light to heavy. A cluster is known by its index in these lists."""

    items: Sequence[Item]
    # By the first measure, which need not be the items' own `load`.
    loads: Sequence[int]
    second: Sequence[int] | None
    # The clusters that have a pin, allowed shards or a group.
    ruled: Sequence[int]


def ruled_among(items: Sequence[Item]) -> list[int]:
    return [
        index
        for index, item in enumerate(items)
        if item.pin is not None or item.allowed is not None or item.group is not None
    ]


def line_up(items: Iterable[Item], first: Measure, second: Measure | None) -> Lineup:
    ordered = sorted(items, key=attrgetter("key"))
    ordered.sort(key=first)
    sizes = list(map(second, ordered)) if second else None
    return Lineup(ordered, list(map(first, ordered)), sizes, ruled_among(ordered))
