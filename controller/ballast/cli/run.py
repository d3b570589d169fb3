"""The commands that start a process, `run`, `sidecar` and `demo`, and `crd` for installing.

The sidecar runs beside every controller pod and must stay small, so nothing that only the operator
needs may be imported at the top of this module.
"""

import logging
import secrets
import signal
import socket
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from ballast.model.messages import BadInput
from ballast.model.names import Access
from ballast.model.sharing import parse_sharings
from ballast.views.text import printable


class _LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class _LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class _OneLineFormatter(logging.Formatter):
    """Keeps a message on one line, so that a name in it cannot pose as another record."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def _configure_logging(level: _LogLevel, form: _LogFormat) -> None:
    """Log to standard error, with times in UTC. Libraries log only warnings and worse."""
    from pythonjsonlogger.json import JsonFormatter

    fields = "%(asctime)s %(levelname)s %(message)s"
    stamp = "%Y-%m-%dT%H:%M:%SZ"
    formatter: logging.Formatter = _OneLineFormatter(fields, stamp)
    if form is _LogFormat.JSON:
        renamed = {"asctime": "time", "levelname": "level"}
        formatter = JsonFormatter(fields, stamp, rename_fields=renamed)
    formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("ballast").setLevel(level.upper())
    # kopf repeats at every retry what Ballast's own watches have already said.
    logging.getLogger("kopf").setLevel("DEBUG" if level is _LogLevel.DEBUG else "CRITICAL")


def _address(flag: str, text: str) -> tuple[str, int]:
    """Return the host and the port in a flag's value. An IPv6 host may be in brackets."""
    host, colon, port = text.rpartition(":")
    if not colon or not port.isdecimal() or not 0 < int(port) < 65536:
        raise BadInput(f"{flag} {text!r} is no address. Write HOST:PORT, such as 127.0.0.1:8080.")
    return host.strip("[]"), int(port)


def run(
    access: Access,
    listen: Annotated[
        str, Option(help="Where to serve HTTP. :PORT is every address.", metavar="HOST:PORT")
    ] = "127.0.0.1:8080",
    dns_listen: Annotated[
        str | None, Option(help="Where to serve DNS. Off without it.", metavar="HOST:PORT")
    ] = None,
    dns_zone: Annotated[str, Option(help="The DNS zone.", metavar="NAME")] = ("ballast.internal"),
    dns_weight_scale: Annotated[
        int, Option(help="Multiplies SRV weights. Use 256 for HAProxy.", min=1, max=65535)
    ] = 1,
    identity: Annotated[
        str | None,
        Option(help="This replica's name in the Lease. Must be unique.", metavar="NAME"),
    ] = None,
    lease_seconds: Annotated[
        int, Option(help="How long a silent leader keeps the Lease.", min=2, max=600)
    ] = 15,
    log_level: Annotated[_LogLevel, Option(help="The least that is logged.")] = _LogLevel.INFO,
    log_format: Annotated[_LogFormat, Option(help="The log's format.")] = _LogFormat.TEXT,
) -> None:
    """Run the operator for one Argo CD namespace."""
    import asyncio

    import dns.exception
    import dns.name

    from ballast.operator.process import Options, operate

    try:
        zone = dns.name.from_text(dns_zone)
    except dns.exception.DNSException as error:
        raise BadInput(f"--dns-zone {dns_zone!r} is no domain name: {error}") from None
    options = Options(
        access=access,
        listen=_address("--listen", listen),
        dns_listen=_address("--dns-listen", dns_listen) if dns_listen else None,
        dns_zone=zone,
        dns_weight_scale=dns_weight_scale,
        identity=identity or f"{socket.gethostname()}_{secrets.token_hex(4)}",
        lease_seconds=lease_seconds,
    )
    _configure_logging(log_level, log_format)
    asyncio.run(operate(options))


def _ordinal() -> int:
    """Return the number at the end of the host name, which is a StatefulSet pod's shard."""
    host = socket.gethostname().partition(".")[0]
    if not (number := host.rpartition("-")[2]).isdecimal():
        raise BadInput(f"the host name {host!r} does not end in a pod's ordinal. Give --shard.")
    return int(number)


def sidecar(
    directory: Annotated[
        Path,
        Option("--dir", metavar="DIR", help="Where to write the controller's kubeconfig."),
    ],
    split: Annotated[
        list[str],
        Option(
            metavar="NAME=SERVER@0,1,2", help="A cluster and its shards, home first. Repeatable."
        ),
    ],
    shard: Annotated[
        int | None,
        Option(min=0, metavar="N", help="This pod's shard. Default: the host name's ordinal."),
    ] = None,
    kubeconfig: Annotated[
        Path | None,
        Option(metavar="FILE", help="Has the API server's address and CA. Default: the pod's."),
    ] = None,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Where to serve /healthz and /metrics. Off without it."),
    ] = None,
) -> None:
    """Experimental: run beside a controller pod, so that shards can share one cluster."""
    import asyncio

    from ballast.sidecar import identity
    from ballast.sidecar.masks import Masks
    from ballast.sidecar.proxy import serve

    masks = Masks(parse_sharings(split), _ordinal() if shard is None else shard)
    probes = _address("--listen", listen) if listen else None
    upstream = (
        identity.upstream_of_kubeconfig(kubeconfig) if kubeconfig else identity.upstream_of_pod()
    )
    _configure_logging(_LogLevel.INFO, _LogFormat.TEXT)
    asyncio.run(serve(directory, upstream, masks, probes))


def demo(
    keep: Annotated[
        bool, Option("--keep", help="Stay up afterwards, to explore, until Ctrl-C.")
    ] = False,
) -> None:
    """Watch the operator balance a fleet on a throwaway local control plane."""
    from ballast.demo.tour import tour

    # However the demo is ended, it unwinds and removes its folder.
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    tour(keep)


def crd() -> None:
    """Print this release's ShardPolicy CRD, for kubectl apply."""
    from ballast.views.crd import manifest_text

    print(manifest_text(), end="")
