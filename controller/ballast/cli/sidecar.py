"""`ballast sidecar`"""

import socket
from pathlib import Path
from typing import Annotated

import typer

from ballast.cli.logs import LogFormat, LogLevel, configure
from ballast.cli.options import address
from ballast.model.errors import BadInput
from ballast.model.split import parse_sharings


def _ordinal() -> int:
    host = socket.gethostname().partition(".")[0]
    if not (number := host.rpartition("-")[2]).isdecimal():
        raise BadInput(f"the host name {host!r} does not end in a pod's ordinal. Give --shard.")
    return int(number)


def sidecar(
    directory: Annotated[
        Path,
        typer.Option("--dir", metavar="DIR", help="Where to write the controller's kubeconfig."),
    ],
    split: Annotated[
        list[str],
        typer.Option(
            metavar="NAME=SERVER@0,1,2", help="A cluster and its shards, home first. Repeatable."
        ),
    ],
    shard: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="This pod's shard. Default: the host name's ordinal."
        ),
    ] = None,
    kubeconfig: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Has the API server's address and CA. Default: the pod's."
        ),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Where to serve /healthz and /metrics. Off without it."
        ),
    ] = None,
) -> None:
    """Experimental: run beside a controller pod, so that shards can share one cluster."""
    import asyncio

    from ballast.sidecar import identity
    from ballast.sidecar.masks import Masks
    from ballast.sidecar.serve import serve

    masks = Masks(parse_sharings(split), _ordinal() if shard is None else shard)
    probes = address("--listen", listen) if listen else None
    upstream = identity.of_kubeconfig(kubeconfig) if kubeconfig else identity.of_the_pod()
    configure(LogLevel.INFO, LogFormat.TEXT)
    asyncio.run(serve(directory, upstream, masks, probes))
