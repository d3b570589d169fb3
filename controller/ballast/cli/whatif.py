"""The commands that change nothing and need no install: doctor, plan, snapshot, simulate, split."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import replace
from typer import Argument, Exit, Option

from ballast import __version__
from ballast.cli.options import Output, OutputFormat, show, tell
from ballast.decide.targets import Targets
from ballast.files.contents import read
from ballast.files.documents import MAX_BYTES
from ballast.files.fleet import anonymized
from ballast.files.listings import Listing
from ballast.model.fleet import Fleet, Plan, Strategy
from ballast.model.messages import BadInput, counted
from ballast.model.names import Access
from ballast.model.placement import MAX_SHARDS
from ballast.model.signals import Signals
from ballast.model.snapshot import Snapshot
from ballast.views.simulation import chart, simulation_text
from ballast.views.tables import spread, spread_table
from ballast.views.whatif import diagnosis_text, fleet_table, plan_text, sharing_text, split_text
from ballast.whatif import plan as whatif
from ballast.whatif.fleet import fleet_of
from ballast.whatif.simulate import Shape, run
from ballast.whatif.split import divide_cluster, share_cluster
from ballast.whatif.survey import survey

MOST_WARNINGS = 10

_file_argument = partial(Argument, metavar="[FILE]", show_default=False)
_number_option = partial(Option, metavar="N")

File = Annotated[
    str | None,
    _file_argument(
        help="A Fleet file, or kubectl's or argocd's output; - is standard input. Default: the "
        "live cluster."
    ),
]
KubectlFile = Annotated[
    str | None,
    _file_argument(help="kubectl's output; - is standard input. Default: the live cluster."),
]
Shards = Annotated[int | None, _number_option(min=1, max=MAX_SHARDS, help="What if there were N.")]
MaxLoadPercent = Annotated[
    int | None,
    _number_option(min=100, max=1000, help="What if the bound were N% of a shard's fair share."),
]
IgnorePins = Annotated[
    bool, Option("--ignore-pins", help="Let pinned clusters move, hand-set shards included.")
]


class _Subject(NamedTuple):
    """The fleet that a command is asked about."""

    fleet: Fleet
    # The operator's own, for a fleet that was discovered and that no what-if has changed.
    targets: Targets | None = None


@contextmanager
def _contents_of(file: str) -> Iterator[Fleet | Listing | list[dict[str, Any]]]:
    """Yield what the file holds, and put its name before any BadInput that the block raises."""
    try:
        yield read(_bytes(file))
    except BadInput as error:
        raise BadInput(f"{'standard input' if file == '-' else file}: {error}") from None


def _load(file: str | None, access: Access, assumed_shards: int | None) -> _Subject:
    """Return the fleet in the file or, without one, in the live cluster."""
    if file is None:
        from ballast.cli.live import read_snapshot, with_api

        return _discovered(with_api(access, read_snapshot), assumed_shards)
    with _contents_of(file) as found:
        if isinstance(found, Fleet):
            return _Subject(found)
        if isinstance(found, Listing):
            fleet = found.fleet(assumed_shards)
            for caveat in found.caveats(fleet, assumed_shards is not None):
                tell(f"note: {caveat}")
            return _Subject(fleet)
        from ballast.discovery.offline import snapshot_of

        return _discovered(snapshot_of(found, access.namespace), assumed_shards)


def _what_if(
    subject: _Subject, shards: int | None, max_load_percent: int | None, ignore_pins: bool
) -> _Subject:
    """Return the subject as the flags would have it. `make_plan` takes the shard count itself."""
    fleet = subject.fleet
    if ignore_pins:
        fleet = replace(fleet, clusters=tuple(replace(c, pin=None) for c in fleet.clusters))
    if max_load_percent and max_load_percent != fleet.max_load_percent:
        # Another bound ends the plan that is under way. A cluster that opts out still goes.
        clusters = tuple(c if c.immovable else replace(c, target=None) for c in fleet.clusters)
        fleet = replace(fleet, clusters=clusters, max_load_percent=max_load_percent)
    return subject if fleet == subject.fleet and shards in (None, fleet.shards) else _Subject(fleet)


def _bytes(file: str) -> bytes:
    """Return the file's bytes up to one past the limit, which is enough to refuse it."""
    try:
        if file == "-":
            return sys.stdin.buffer.read(MAX_BYTES + 1)
        with Path(file).open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None


def _discovered(snapshot: Snapshot, assumed_shards: int | None) -> _Subject:
    """Return the snapshot's fleet, after telling the user of whatever bears on a plan for it."""
    seen = survey(snapshot, time.time(), assumed_shards)
    fleet, problems = fleet_of(seen.assessment, snapshot), seen.problems
    for problem in problems[:MOST_WARNINGS]:
        tell(f"{'note' if problem.advice else 'warning'}: {problem}")
    if len(problems) > MOST_WARNINGS:
        tell(f"... and {counted(len(problems) - MOST_WARNINGS, 'more warning')}")
    pods = seen.assessment.memory.pods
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
    return _Subject(fleet, seen.assessment.targets)


def plan(
    access: Access,
    file: File = None,
    shards: Shards = None,
    strategy: Annotated[
        Strategy, Option("--strategy", help="Who places the clusters.")
    ] = Strategy.BALLAST,
    compare: Annotated[
        bool, Option("--compare", help="Set Ballast beside Argo CD's three algorithms.")
    ] = False,
    signals: Annotated[
        bool, Option("--signals", help="Show how evenly each measure of cost is spread.")
    ] = False,
    max_load_percent: MaxLoadPercent = None,
    ignore_pins: IgnorePins = False,
    output: Output = OutputFormat.TABLE,
) -> None:
    """Show where each cluster would go, and what would move. Changes nothing."""
    subject = _load(file, access, shards)
    fleet, targets = _what_if(subject, shards, max_load_percent, ignore_pins)
    result = whatif.make_plan(fleet, strategy, shards, targets)
    if compare:
        notes = tuple(dict.fromkeys([*result.notes, *whatif.stand_in_note(fleet)]))
        comparison = whatif.compare(fleet, shards, targets)
        result = replace(result, comparison=comparison, notes=notes)
    if signals:
        _show_with_signals(output, fleet, result)
    else:
        show(output, result, lambda: plan_text(result))


def _show_with_signals(output: OutputFormat, fleet: Fleet, result: Plan) -> None:
    target = {cluster.server: cluster.shard for cluster in result.clusters}
    spreads = spread(
        (
            (target[c.server], Signals(c.apps, c.resources, c.cached_objects, c.reconcile_seconds))
            for c in fleet.clusters
            if c.server in target
        ),
        (row.shard for row in result.shards if row.state == "Active" or row.after.clusters),
    )
    document = {**msgspec.to_builtins(result), "signals": spreads}
    show(output, document, lambda: f"{plan_text(result)}\n\n{spread_table(spreads)}")


def snapshot(
    access: Access,
    file: File = None,
    anonymize: Annotated[
        bool, Option("--anonymize", help="Replace names, servers, groups and namespaces.")
    ] = False,
    shards: Annotated[
        int | None,
        _number_option(
            min=1, max=MAX_SHARDS, help="The shard count, only where it cannot be discovered."
        ),
    ] = None,
    output: Output = OutputFormat.YAML,
) -> None:
    """Print the fleet as a Fleet file, which holds no credentials."""
    fleet = _load(file, access, shards).fleet
    if anonymize:
        fleet = anonymized(fleet)
    show(output, fleet, lambda: fleet_table(fleet))


def simulate(
    access: Access,
    file: Annotated[
        str | None, _file_argument(help="A Fleet file or kubectl's output; - is standard input.")
    ] = None,
    shape: Annotated[
        Shape | None,
        Option("--shape", help="A built-in fleet. Default, without FILE or --live: tiered."),
    ] = None,
    live: Annotated[bool, Option("--live", help="Start from the live fleet.")] = False,
    seed: Annotated[int, _number_option(min=0, help="The first run's seed.")] = 1,
    runs: Annotated[int, _number_option(min=1, max=1000, help="Histories to replay.")] = 3,
    drift_steps: Annotated[
        int, _number_option(min=0, max=1000, help="Steps in which sizes wander.")
    ] = 20,
    svg: Annotated[
        Path | None, Option("--svg", metavar="FILE", help="Also draw a chart in this file.")
    ] = None,
    shards: Shards = None,
    max_load_percent: MaxLoadPercent = None,
    ignore_pins: IgnorePins = False,
    output: Output = OutputFormat.TABLE,
) -> None:
    """Replay seeded changes of shards, clusters and Applications under every strategy."""
    live = live or (file is None and any(access))
    if sum([file is not None, shape is not None, live]) > 1:
        raise BadInput("give only one fleet: a FILE, a --shape or the live one")
    subject: Shape | Fleet = shape or Shape.TIERED
    if live or file is not None:
        subject = _load(file, access, shards).fleet

    def adjust(fleet: Fleet) -> Fleet:
        fleet = _what_if(_Subject(fleet), shards, max_load_percent, ignore_pins).fleet
        return replace(fleet, shards=shards or fleet.shards)

    result = run(subject, range(seed, seed + runs), drift_steps, adjust)
    if svg:
        try:
            svg.write_text(chart(result), encoding="utf-8")
        except OSError as error:
            raise BadInput(f"{svg}: cannot be written: {error.strerror}") from None
    show(output, result, lambda: simulation_text(result))


def split(
    access: Access,
    cluster: Annotated[str, Argument(metavar="CLUSTER", help="The cluster's name or server URL.")],
    into: Annotated[
        int | None, _number_option(min=2, max=100, help="Divide it into N aliases, by namespace.")
    ] = None,
    file: File = None,
    shards: Shards = None,
    ignore_pins: IgnorePins = False,
    output: Output = OutputFormat.TABLE,
    members: Annotated[
        str | None,
        Option(metavar="0,1,2", help="The shards that share it, home first. Default: all usable."),
    ] = None,
    image: Annotated[
        str, Option(metavar="NAME", help="Ballast's image, for the sidecar.")
    ] = f"argocd-ballast:{__version__}",
) -> None:
    """Show how shards could share one large cluster, or divide it into aliases. Changes nothing."""
    if members is not None and (into or not re.fullmatch(r"[0-9]{1,3}(, ?[0-9]{1,3})*", members)):
        raise BadInput("write --members as shard numbers, such as 0,1,2, and without --into")
    subject = _load(file, access, shards)
    fleet, targets = _what_if(subject, shards, None, ignore_pins)
    unsplit = whatif.make_plan(fleet, Strategy.BALLAST, shards, targets)
    if into is None:
        numbers = [int(each) for each in members.split(",")] if members else None
        shared = share_cluster(fleet, unsplit, cluster, numbers, image)
        return show(output, shared, lambda: sharing_text(shared))
    result = divide_cluster(fleet, unsplit, cluster, into)
    return show(output, result, lambda: split_text(result))


def doctor(
    access: Access,
    file: KubectlFile = None,
    output: Output = OutputFormat.TABLE,
) -> None:
    """Find what would keep Ballast from working, and how to mend it. Changes nothing."""
    from ballast.discovery.offline import snapshot_of
    from ballast.whatif.doctor import diagnose
    from ballast.whatif.evidence import LiveFacts, Shell

    if file is None:
        from ballast.cli.examine import examine
        from ballast.cli.live import with_api

        snapshot, live = with_api(access, examine)
    else:
        with _contents_of(file) as found:
            if not isinstance(found, list):
                raise BadInput(
                    "it lists clusters, but not the controller or the Secrets. Give doctor "
                    "kubectl's output, or give this file to `ballast plan`"
                )
            snapshot, live = snapshot_of(found, access.namespace), LiveFacts()
    shell = Shell(snapshot.namespace, access.context, access.kubeconfig)
    diagnosis = diagnose(snapshot, live, shell, time.time())
    show(output, diagnosis, lambda: diagnosis_text(diagnosis))
    raise Exit(0 if diagnosis.ok else 1)
