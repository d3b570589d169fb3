"""A report as a DNS zone, through which clients find the controller's pods.

_shards._tcp          SRV, A, AAAA   the shards that are not critical, by weight
shards                A, AAAA        the same shards
shard-N               A, AAAA        one shard's pod
_owner._tcp.SECRET    SRV            the shard that runs the cluster of that Secret
"""

import random
from collections.abc import Sequence

import dns.name
import dns.rdata
import dns.rrset
from dns.rdatatype import RdataType

from ballast.model.report import Report, ShardReport
from ballast.model.state import Health

_TTL = 5
_SRV_PRIORITY = 1
_MAX_SRV_WEIGHT = 65535
_Records = list[dns.rrset.RRset]


def _weighted_order(shards: Sequence[ShardReport], rng: random.Random) -> list[ShardReport]:
    """Shuffle the shards so that each comes first with a chance in proportion to its weight."""
    return sorted(shards, key=lambda s: rng.expovariate(s.weight) if s.weight else float("inf"))


class Zone:
    """The names under `origin`, as of one report. `weight_scale` multiplies the SRV weights."""

    def __init__(self, report: Report, origin: dns.name.Name, weight_scale: int) -> None:
        self.report = report
        self.origin = origin
        self._weight_scale = weight_scale
        usable = [shard for shard in report.shards if shard.health is not Health.CRITICAL]
        # The shards behind each name that has SRV records, and each that has addresses.
        self._services = {"_shards._tcp": usable}
        self._hosts = {"_shards._tcp": usable, "shards": usable}
        self._hosts |= {f"shard-{shard.shard}": [shard] for shard in report.shards}
        by_number = {shard.shard: shard for shard in report.shards}
        # A cluster without a Secret goes by its own name. Such clusters come first, so that a
        # Secret of the same name replaces the entry.
        for cluster in sorted(report.clusters, key=lambda each: bool(each.secrets)):
            owners = [by_number[cluster.applied]] if cluster.applied in by_number else []
            for name in cluster.secrets or (cluster.name.lower(),):
                self._services[f"_owner._tcp.{name}"] = owners
        # Every parent of a name must exist too. A resolver that is told otherwise may conclude
        # that no name below that parent exists (RFC 8020).
        self._names = {"@", "ns"}
        for name in (*self._services, *self._hosts):
            while name:
                self._names.add(name)
                name = name.partition(".")[2]
        self._parsed: dict[tuple[RdataType, str], dns.rdata.Rdata] = {}

    def _record(self, name: dns.name.Name, kind: RdataType, text: str) -> dns.rrset.RRset:
        """Return one record, in a set of its own.

        With a set for each, records keep their order, and a truncated answer keeps those that fit.
        """
        if (kind, text) not in self._parsed:
            data = dns.rdata.from_text("IN", kind, text, self.origin, relativize=False)
            # An SRV record is kept as plain bytes, because dnspython would compress its target,
            # which RFC 2782 forbids.
            self._parsed[kind, text] = data.to_generic() if kind is RdataType.SRV else data
        return dns.rrset.from_rdata(name, _TTL, self._parsed[kind, text])

    def _addresses(self, name: dns.name.Name, shards: Sequence[ShardReport]) -> _Records:
        return [
            self._record(name, RdataType.AAAA if ":" in address else RdataType.A, address)
            for address in dict.fromkeys(each for shard in shards for each in shard.addresses)
        ]

    def soa(self) -> dns.rrset.RRset:
        """Return the zone's SOA record."""
        return self._record(self.origin, RdataType.SOA, f"ns hostmaster 1 3600 600 86400 {_TTL}")

    def look_up(
        self, name: dns.name.Name, kind: RdataType, rng: random.Random
    ) -> tuple[_Records, _Records] | None:
        """Return the answer and the additional records, or None if there is no such name."""
        label = name.relativize(self.origin).to_text().lower()
        if label not in self._names:
            return None
        if label == "@":
            apex = [self.soa(), self._record(self.origin, RdataType.NS, "ns")]
            return [each for each in apex if kind in (each.rdtype, RdataType.ANY)], []
        if kind in (RdataType.SRV, RdataType.ANY) and label in self._services:
            answer, additional = [], []
            for shard in _weighted_order(self._services[label], rng):
                weight = min(_MAX_SRV_WEIGHT, shard.weight * self._weight_scale)
                host = f"shard-{shard.shard}"
                text = f"{_SRV_PRIORITY} {weight} {shard.port} {host}"
                answer.append(self._record(name, RdataType.SRV, text))
                additional += self._addresses(dns.name.Name([host]) + self.origin, [shard])
            return answer, additional
        addresses = self._addresses(name, _weighted_order(self._hosts.get(label, []), rng))
        return [each for each in addresses if kind in (each.rdtype, RdataType.ANY)], []
