"""`ballast simulate`"""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from ballast.cli.fleets import IgnorePins, MaxLoadPercent, Shards, adjusted, load_fleet
from ballast.cli.options import Context, Format, Kubeconfig, Namespace, Output, show
from ballast.model.errors import BadInput
from ballast.model.plan import Fleet
from ballast.planning.whatif.histories import Shape
from ballast.planning.whatif.simulate import run
from ballast.views.chart import chart
from ballast.views.simulation import simulation_text


def simulate(
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE]",
            help="A Fleet file or kubectl's output; - is standard input.",
            show_default=False,
        ),
    ] = None,
    shape: Annotated[
        Shape | None,
        typer.Option("--shape", help="A built-in fleet. Default, without FILE or --live: tiered."),
    ] = None,
    live: Annotated[bool, typer.Option("--live", help="Start from the live fleet.")] = False,
    seed: Annotated[
        int, typer.Option("--seed", min=0, metavar="N", help="The first run's seed.")
    ] = 1,
    runs: Annotated[
        int, typer.Option("--runs", min=1, max=1000, metavar="N", help="Histories to replay.")
    ] = 3,
    drift_steps: Annotated[
        int,
        typer.Option(
            "--drift-steps", min=0, max=1000, metavar="N", help="Steps in which sizes wander."
        ),
    ] = 20,
    svg: Annotated[
        Path | None, typer.Option("--svg", metavar="FILE", help="Also draw a chart in this file.")
    ] = None,
    shards: Shards = None,
    max_load_percent: MaxLoadPercent = None,
    ignore_pins: IgnorePins = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    namespace: Namespace = None,
) -> None:
    """Replay seeded changes of shards, clusters and Applications under every strategy."""
    live = live or (file is None and any((kubeconfig, context, namespace)))
    if sum([file is not None, shape is not None, live]) > 1:
        raise BadInput("give only one fleet: a FILE, a --shape or the live one")
    subject: Shape | Fleet = shape or Shape.TIERED
    if live or file is not None:
        subject = load_fleet(file, kubeconfig, context, namespace, shards)

    def adjust(fleet: Fleet) -> Fleet:
        fleet = adjusted(fleet, max_load_percent, ignore_pins)
        return replace(fleet, shards=shards or fleet.shards)

    result = run(subject, range(seed, seed + runs), drift_steps, adjust)
    if svg:
        try:
            svg.write_text(chart(result), encoding="utf-8")
        except OSError as error:
            raise BadInput(f"{svg}: cannot be written: {error.strerror}") from None
    show(output, result, lambda: simulation_text(result))
