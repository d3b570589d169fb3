"""`ballast split`"""

import re
from typing import Annotated

import typer

from ballast import __version__
from ballast.cli.fleets import File, IgnorePins, Shards, adjusted, load_fleet
from ballast.cli.options import Context, Format, Kubeconfig, Namespace, Output, show
from ballast.model.errors import BadInput
from ballast.planning.whatif.sharing import share_cluster
from ballast.planning.whatif.split import divide_cluster
from ballast.views.split import sharing_text, split_text


def split(
    cluster: Annotated[
        str, typer.Argument(metavar="CLUSTER", help="The cluster's name or server URL.")
    ],
    into: Annotated[
        int | None,
        typer.Option(
            "--into", min=2, max=100, metavar="N", help="Divide it into N aliases, by namespace."
        ),
    ] = None,
    file: File = None,
    shards: Shards = None,
    ignore_pins: IgnorePins = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    namespace: Namespace = None,
    members: Annotated[
        str | None,
        typer.Option(metavar="0,1,2", help="The shards that share it, home first. Default: all."),
    ] = None,
    image: Annotated[
        str, typer.Option(metavar="NAME", help="Ballast's image, for the sidecar.")
    ] = f"argocd-ballast:{__version__}",
) -> None:
    """Show how shards could share one large cluster, or divide it into aliases. Changes nothing."""
    if members is not None and (into or not re.fullmatch(r"[0-9]{1,3}(, ?[0-9]{1,3})*", members)):
        raise BadInput("write --members as shard numbers, such as 0,1,2, and without --into")
    fleet = adjusted(load_fleet(file, kubeconfig, context, namespace, shards), None, ignore_pins)
    if into is None:
        numbers = [int(each) for each in members.split(",")] if members else None
        shared = share_cluster(fleet, cluster, numbers, shards, image)
        return show(output, shared, lambda: sharing_text(shared))
    result = divide_cluster(fleet, cluster, into, shards)
    return show(output, result, lambda: split_text(result))
