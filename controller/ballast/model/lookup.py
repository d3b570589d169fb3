"""Finds the cluster that a user means."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Protocol, TypeVar

from ballast.model.errors import BadInput
from ballast.model.words import quoted, some


class Named(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def server(self) -> str: ...


T = TypeVar("T", bound=Named)


def named(clusters: Sequence[T], wanted: str) -> list[T]:
    """By server URL, else by Argo CD name, else by Secret name. Names need not be unique."""
    return (
        [each for each in clusters if each.server == wanted.rstrip("/")]
        or [each for each in clusters if each.name == wanted]
        or [each for each in clusters if wanted in getattr(each, "secrets", ())]
    )


def the_one_named(clusters: Sequence[T], wanted: str, listing: str) -> T:
    """`listing` is the command that lists the clusters."""
    found = named(clusters, wanted)
    if len(found) > 1:
        servers = some([each.server for each in found])
        raise BadInput(f"{len(found)} clusters are named {quoted(wanted)}. Use a server: {servers}")
    if not found:
        near = get_close_matches(wanted, [each.name for each in clusters], n=1)
        hint = f"Did you mean {quoted(near[0])}?" if near else f"`{listing}` lists them."
        raise BadInput(f"there is no cluster {quoted(wanted)}. {hint}")
    return found[0]
