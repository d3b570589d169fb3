"""Where plan, snapshot, simulate and split get their fleet, and the flags that they share."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import replace

from ballast.cli.options import tell
from ballast.files.contents import read
from ballast.files.documents import MAX_BYTES
from ballast.files.listings import Listing
from ballast.model.errors import BadInput
from ballast.model.placement import MAX_SHARDS
from ballast.model.plan import Fleet
from ballast.model.words import counted

if TYPE_CHECKING:
    from ballast.model.snapshot import Snapshot

MOST_WARNINGS = 10

File = Annotated[
    str | None,
    typer.Argument(
        metavar="[FILE]",
        help="A Fleet file, or kubectl's or argocd's output; - is standard input. Default: the "
        "live cluster.",
        show_default=False,
    ),
]
Shards = Annotated[
    int | None,
    typer.Option("--shards", min=1, max=MAX_SHARDS, metavar="N", help="What if there were N."),
]
MaxLoadPercent = Annotated[
    int | None,
    typer.Option(
        "--max-load-percent",
        min=100,
        max=1000,
        metavar="N",
        help="What if the bound were N% of a shard's fair share.",
    ),
]
IgnorePins = Annotated[
    bool,
    typer.Option("--ignore-pins", help="Let pinned clusters move, hand-set shards included."),
]


@contextmanager
def contents_of(file: str) -> Iterator[Fleet | Listing | list[dict[str, Any]]]:
    """An error in the block is the file's, and names it."""
    try:
        yield read(_bytes(file))
    except BadInput as error:
        raise BadInput(f"{'standard input' if file == '-' else file}: {error}") from None


def load_fleet(
    file: str | None,
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
    assumed_shards: int | None,
) -> Fleet:
    if file is None:
        from ballast.cli.live import read_snapshot

        return _discovered(read_snapshot(kubeconfig, context, namespace), assumed_shards)
    with contents_of(file) as found:
        if isinstance(found, Fleet):
            return found
        if isinstance(found, Listing):
            fleet = found.fleet(assumed_shards)
            for caveat in found.caveats(fleet, assumed_shards is not None):
                tell(f"note: {caveat}")
            return fleet
        from ballast.discovery.offline import snapshot_of

        return _discovered(snapshot_of(found, namespace), assumed_shards)


def adjusted(fleet: Fleet, max_load_percent: int | None, ignore_pins: bool) -> Fleet:
    if ignore_pins:
        fleet = replace(fleet, clusters=tuple(replace(c, pin=None) for c in fleet.clusters))
    return replace(fleet, max_load_percent=max_load_percent or fleet.max_load_percent)


def _bytes(file: str) -> bytes:
    """One byte more than the limit at most, which is enough to refuse the file."""
    try:
        if file == "-":
            return sys.stdin.buffer.read(MAX_BYTES + 1)
        with Path(file).open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None


def _discovered(snapshot: "Snapshot", assumed_shards: int | None) -> Fleet:
    from ballast.planning.whatif.fleet_terms import pods_of
    from ballast.planning.whatif.live_fleet import fleet_of

    fleet, problems = fleet_of(snapshot, time.time(), assumed_shards)
    for problem in problems[:MOST_WARNINGS]:
        tell(f"{'note' if problem.advice else 'warning'}: {problem}")
    if len(problems) > MOST_WARNINGS:
        tell(f"... and {counted(len(problems) - MOST_WARNINGS, 'more warning')}")
    pods = pods_of(fleet, fleet.shards)
    if pods and not pods.measured and any(each.usage for each in snapshot.scrapes.values()):
        tell(
            "note: memory is only estimated, since the pods are building caches or syncing, or "
            "run with GOGC=off. If they are busy, try again in a minute."
        )
    if not fleet.clusters and any(each.secrets for each in snapshot.unlisted):
        tell(f"warning: Argo CD skips every cluster of namespace {snapshot.namespace}.")
    elif not fleet.clusters:
        tell(f"warning: namespace {snapshot.namespace} has no clusters. Name Argo CD's with -n.")
    elif not any(cluster.apps for cluster in fleet.clusters):
        tell("warning: no Applications were found, so all clusters look equally small.")
    return fleet
