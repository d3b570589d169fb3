"""Ballast's sidecar in a controller pod's spec."""

import itertools
import posixpath
from collections.abc import Iterable

from msgspec.structs import replace

from ballast.discovery.wire import cluster_name, server_url
from ballast.model.errors import BadInput
from ballast.model.split import Sidecar, parse_sharings


def _values(words: list[str], flag: str) -> list[str]:
    return [
        following if word == flag else word.removeprefix(f"{flag}=")
        for word, following in itertools.pairwise([*words, ""])
        if word == flag or word.startswith(f"{flag}=")
    ]


def find_sidecar(commands: Iterable[list[str]], controller: list[str]) -> Sidecar | None:
    """Each of `commands` is one container's command and arguments."""
    words = next(
        (each for each in commands if "sidecar" in each and _values(each, "--split")), None
    )
    if words is None:
        return None
    try:
        typed = parse_sharings(text.replace("$$", "$") for text in _values(words, "--split"))
    except BadInput as error:
        return Sidecar((), defect=f"the sidecar's {error}")
    sharings = tuple(
        replace(s, server=server_url(s.server), name=cluster_name(s.name)) for s in typed
    )
    wanted, defect = posixpath.join(*_values(words, "--dir")[-1:], "kubeconfig"), ""
    if [*map(posixpath.normpath, _values(controller, "--kubeconfig")[-1:])] != [
        posixpath.normpath(wanted)
    ]:
        defect = f"the controller does not use the sidecar. Give it the flag --kubeconfig={wanted}"
    return Sidecar(sharings, next(reversed(_values(words, "--shard")), None), defect)
