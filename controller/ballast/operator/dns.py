"""An authoritative DNS server for one zone, over UDP and TCP. `views/zone.py` has the records.

It shares its event loop with the Lease, so the work and the memory that a client can cause have
limits.
"""

import asyncio
import contextlib
import random
import socket
from collections.abc import AsyncIterator
from typing import Any, cast

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.opcode
from dns.opcode import Opcode
from dns.rcode import Rcode
from dns.rdataclass import RdataClass
from dns.rdatatype import RdataType

from ballast.operator.http import LatestReport
from ballast.views.zone import Zone

_HEADER_BYTES = 12
# A query has one question. Thousands, with compressed names, would hold up the Lease.
_MAX_QUERY_BYTES = 2048
_PLAIN_UDP_BYTES = 512
_MAX_UDP_BYTES = 8192
_MAX_TCP_BYTES = 65535
TCP_IDLE_SECONDS = 10
MAX_TCP_CLIENTS = 100


def _refusal_of_unreadable(packet: bytes) -> bytes:
    """Return a bare header with an error, so that the client need not wait (RFC 1035, 4.1.1)."""
    flags = int.from_bytes(packet[2:4])
    opcode = dns.opcode.from_flags(flags)
    response = dns.message.Message(id=int.from_bytes(packet[:2]))
    response.flags = dns.flags.QR | (flags & dns.flags.RD)
    response.set_opcode(opcode)
    response.set_rcode(Rcode.FORMERR if opcode == Opcode.QUERY else Rcode.NOTIMP)
    return response.to_wire()


class Responder:
    """Answers queries from the latest report."""

    def __init__(self, latest: LatestReport, origin: dns.name.Name, weight_scale: int) -> None:
        self._latest = latest
        self._origin = origin
        self._scale = weight_scale
        self._zone: Zone | None = None
        self._rng = random.Random()

    def _fill(self, query: dns.message.Message, response: dns.message.Message) -> Rcode:
        """Put the records that answer `query` into `response`, and return the response code."""
        if query.opcode() != Opcode.QUERY:
            return Rcode.NOTIMP
        if len(query.question) != 1:
            return Rcode.FORMERR
        if query.edns > 0:
            return Rcode.BADVERS
        (question,) = query.question
        ours = question.rdclass == RdataClass.IN and question.name.is_subdomain(self._origin)
        if not ours or question.rdtype in (RdataType.AXFR, RdataType.IXFR):
            return Rcode.REFUSED
        if not (report := self._latest.fleet):
            return Rcode.SERVFAIL
        if self._zone is None or self._zone.report is not report:
            self._zone = Zone(report, self._origin, self._scale)
        found = self._zone.look_up(question.name, question.rdtype, self._rng)
        response.flags |= dns.flags.AA
        response.answer, response.additional = found or ([], [])
        if not response.answer:
            response.authority = [self._zone.soa()]
        return Rcode.NOERROR if found else Rcode.NXDOMAIN

    def respond(self, packet: bytes, over_tcp: bool) -> bytes | None:
        """Return the answer to a packet, or None if it is no query.

        A response gets no answer, or two servers could keep answering each other for ever.
        """
        if len(packet) < _HEADER_BYTES or int.from_bytes(packet[2:4]) & dns.flags.QR:
            return None
        if len(packet) > _MAX_QUERY_BYTES:
            return _refusal_of_unreadable(packet)
        try:
            query = dns.message.from_wire(packet)
        except (dns.exception.DNSException, ValueError):
            return _refusal_of_unreadable(packet)
        response = dns.message.make_response(query, our_payload=_MAX_UDP_BYTES, pad=0)
        if query.ednsflags & dns.flags.DO:
            # Nothing is signed, but the bit is echoed (RFC 3225).
            response.want_dnssec()
        response.set_rcode(self._fill(query, response))
        udp_limit = min(_MAX_UDP_BYTES, max(_PLAIN_UDP_BYTES, query.payload))
        limit = _MAX_TCP_BYTES if over_tcp else udp_limit
        # TC is set when answers are left out, but not for additional records (RFC 2181, 9).
        return response.to_wire(max_size=limit, prefer_truncation=True)


class _Udp(asyncio.DatagramProtocol):
    def __init__(self, responder: Responder) -> None:
        self._responder = responder

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.DatagramTransport, transport)

    def datagram_received(self, data: bytes, addr: Any) -> None:
        # asyncio would queue without limit what the network does not take. The client asks again.
        if self._transport.get_write_buffer_size():  # type: ignore[attr-defined]
            return
        if answer := self._responder.respond(data, over_tcp=False):
            self._transport.sendto(answer, addr)


@contextlib.asynccontextmanager
async def serve_dns(responder: Responder, host: str, port: int) -> AsyncIterator[None]:
    """Serve DNS on a port, by TCP and UDP, inside the `async with`. No host means every address."""
    clients: set[asyncio.StreamWriter] = set()

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one TCP client until it hangs up or idles. A message starts with its length."""
        if len(clients) >= MAX_TCP_CLIENTS:
            writer.close()
            return
        clients.add(writer)
        # With no buffer, the deadline also covers a client that does not read.
        writer.transport.set_write_buffer_limits(0)
        try:
            while True:
                async with asyncio.timeout(TCP_IDLE_SECONDS):
                    packet = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
                    if not (answer := responder.respond(packet, over_tcp=True)):
                        break
                    writer.write(len(answer).to_bytes(2) + answer)
                    await writer.drain()
                # A client that keeps sending must not starve the Lease.
                await asyncio.sleep(0)
        except (asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            # Nothing awaits this task, and asyncio would log its cancellation as an error.
            pass
        finally:
            clients.discard(writer)
            writer.transport.abort()

    with contextlib.ExitStack() as stack:
        tcp = await asyncio.start_server(converse, host or None, port)
        stack.callback(tcp.close)
        # UDP uses the same addresses as TCP, of which there may be one for each IP family.
        for listener in tcp.sockets:
            bound = stack.enter_context(socket.socket(listener.family, socket.SOCK_DGRAM))
            if listener.family == socket.AF_INET6:
                bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
            bound.bind(listener.getsockname())
            udp, _ = await asyncio.get_running_loop().create_datagram_endpoint(
                lambda: _Udp(responder), sock=bound
            )
            stack.callback(udp.abort)
        yield
        for writer in clients:
            writer.close()
