import secrets
import socket
from typing import Annotated

import typer

from ballast.cli.logs import LogFormat, LogLevel, configure
from ballast.cli.options import Context, Kubeconfig, Namespace, address
from ballast.model.errors import BadInput


def run(
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    namespace: Namespace = None,
    listen: Annotated[
        str, typer.Option(help="Where to serve HTTP. :PORT is every address.", metavar="HOST:PORT")
    ] = "127.0.0.1:8080",
    dns_listen: Annotated[
        str | None, typer.Option(help="Where to serve DNS. Off without it.", metavar="HOST:PORT")
    ] = None,
    dns_zone: Annotated[str, typer.Option(help="The DNS zone.", metavar="NAME")] = (
        "ballast.internal"
    ),
    dns_weight_scale: Annotated[
        int, typer.Option(help="Multiplies SRV weights. Use 256 for HAProxy.", min=1, max=65535)
    ] = 1,
    identity: Annotated[
        str | None,
        typer.Option(help="This replica's name in the Lease. Must be unique.", metavar="NAME"),
    ] = None,
    lease_seconds: Annotated[
        int, typer.Option(help="How long a silent leader keeps the Lease.", min=2, max=600)
    ] = 15,
    log_level: Annotated[LogLevel, typer.Option(help="The least that is logged.")] = LogLevel.INFO,
    log_format: Annotated[LogFormat, typer.Option(help="The log's format.")] = LogFormat.TEXT,
) -> None:
    """Run the operator for one Argo CD namespace."""
    import asyncio

    import dns.exception
    import dns.name

    from ballast.kube.config import Access
    from ballast.operator import Options, operate

    try:
        zone = dns.name.from_text(dns_zone)
    except dns.exception.DNSException as error:
        raise BadInput(f"--dns-zone {dns_zone!r} is no domain name: {error}") from None
    options = Options(
        access=Access(kubeconfig, context, namespace),
        listen=address("--listen", listen),
        dns_listen=address("--dns-listen", dns_listen) if dns_listen else None,
        dns_zone=zone,
        dns_weight_scale=dns_weight_scale,
        identity=identity or f"{socket.gethostname()}_{secrets.token_hex(4)}",
        lease_seconds=lease_seconds,
    )
    configure(log_level, log_format)
    asyncio.run(operate(options))
