"""`ballast split`"""

from typing import Annotated

import typer

from ballast.cli.fleets import File, IgnorePins, Shards, adjusted, load_fleet
from ballast.cli.options import Context, Format, Kubeconfig, Namespace, Output, show
from ballast.planning.whatif.split import divide_cluster
from ballast.views.split import split_text


def split(
    cluster: Annotated[
        str, typer.Argument(metavar="CLUSTER", help="The cluster's name or server URL.")
    ],
    into: Annotated[
        int, typer.Option("--into", min=2, max=100, metavar="N", help="How many aliases.")
    ],
    file: File = None,
    shards: Shards = None,
    ignore_pins: IgnorePins = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    namespace: Namespace = None,
) -> None:
    """Show how to divide one large cluster among shards, by namespace. Changes nothing."""
    fleet = adjusted(load_fleet(file, kubeconfig, context, namespace, shards), None, ignore_pins)
    result = divide_cluster(fleet, cluster, into, shards)
    show(output, result, lambda: split_text(result))
