"""A report as a DNS zone."""

import random
from collections.abc import Sequence

import dns.name
import dns.rdata
import dns.rrset
from dns.rdatatype import RdataType

from ballast.model.report import Report, ShardReport
from ballast.model.state import Health

TTL = 5
PRIORITY = 1
MAX_WEIGHT = 65535
Records = list[dns.rrset.RRset]


def _weighted_order(shards: Sequence[ShardReport], rng: random.Random) -> list[ShardReport]:
    """Each comes first with a chance in proportion to its weight."""
    return sorted(shards, key=lambda s: rng.expovariate(s.weight) if s.weight else float("inf"))


class Zone:
    def __init__(self, report: Report, origin: dns.name.Name, weight_scale: int) -> None:
        self.report, self.origin, self._scale = report, origin, weight_scale
        usable = [shard for shard in report.shards if shard.health is not Health.CRITICAL]
        self._services = {"_shards._tcp": usable}
        self._hosts = {"_shards._tcp": usable, "shards": usable}
        self._hosts |= {f"shard-{shard.shard}": [shard] for shard in report.shards}
        by_number = {shard.shard: shard for shard in report.shards}
        # A cluster without a Secret goes by its name, unless a Secret has that name.
        for cluster in sorted(report.clusters, key=lambda each: bool(each.secrets)):
            owner = cluster.applied
            owners = [by_number[owner]] if owner in by_number else []
            for name in cluster.secrets or (cluster.name.lower(),):
                self._services[f"_owner._tcp.{name}"] = owners
        # A name with names below it exists too, or a resolver could deny them all (RFC 8020).
        self._names = {"@", "ns"}
        for name in (*self._services, *self._hosts):
            while name:
                self._names.add(name)
                name = name.partition(".")[2]
        self._parsed: dict[tuple[RdataType, str], dns.rdata.Rdata] = {}

    def _record(self, name: dns.name.Name, kind: RdataType, text: str) -> dns.rrset.RRset:
        if (kind, text) not in self._parsed:
            data = dns.rdata.from_text("IN", kind, text, self.origin, relativize=False)
            # As plain bytes, since dnspython would compress an SRV target. RFC 2782 forbids that.
            self._parsed[kind, text] = data.to_generic() if kind is RdataType.SRV else data
        # One set for each record, so that the order holds and a cut answer keeps what fits.
        return dns.rrset.from_rdata(name, TTL, self._parsed[kind, text])

    def _addresses(self, name: dns.name.Name, shards: Sequence[ShardReport]) -> Records:
        return [
            self._record(name, RdataType.AAAA if ":" in address else RdataType.A, address)
            for address in dict.fromkeys(each for shard in shards for each in shard.addresses)
        ]

    def soa(self) -> dns.rrset.RRset:
        return self._record(self.origin, RdataType.SOA, f"ns hostmaster 1 3600 600 86400 {TTL}")

    def look_up(
        self, name: dns.name.Name, kind: RdataType, rng: random.Random
    ) -> tuple[Records, Records] | None:
        """The answer and the additional records, or None if there is no such name."""
        label = name.relativize(self.origin).to_text().lower()
        if label not in self._names:
            return None
        if label == "@":
            apex = [self.soa(), self._record(self.origin, RdataType.NS, "ns")]
            return [each for each in apex if kind in (each.rdtype, RdataType.ANY)], []
        if kind in (RdataType.SRV, RdataType.ANY) and label in self._services:
            answer, additional = [], []
            for shard in _weighted_order(self._services[label], rng):
                weight, host = min(MAX_WEIGHT, shard.weight * self._scale), f"shard-{shard.shard}"
                text = f"{PRIORITY} {weight} {shard.port} {host}"
                answer.append(self._record(name, RdataType.SRV, text))
                additional += self._addresses(dns.name.Name([host]) + self.origin, [shard])
            return answer, additional
        addresses = self._addresses(name, _weighted_order(self._hosts.get(label, []), rng))
        return [each for each in addresses if kind in (each.rdtype, RdataType.ANY)], []
