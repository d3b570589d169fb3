"""The DNS server's answers, packet in and packet out."""

import asyncio
import random
from collections import Counter

import dns.flags
import dns.message
import dns.name
import dns.opcode
import pytest
from dns.rcode import Rcode

from ballast.demo.argocd import pod_ip
from ballast.demo.processes import LOOPBACK, free_port
from ballast.operator.dns import Responder, serve_dns
from ballast.operator.http import LatestReport
from tests.support.world import World

SHARDS = "_shards._tcp.ballast.internal."


def responder_for(world, scale=1):
    latest = LatestReport()
    if world:
        latest.show(world.run(0))
    return Responder(latest, dns.name.from_text("ballast.internal"), scale)


def send(responder, query, tcp=False):
    wire = responder.respond(query.to_wire(), tcp)
    return dns.message.from_wire(wire, one_rr_per_rrset=True)


def ask(responder, name, kind="SRV", tcp=False, **options):
    return send(responder, dns.message.make_query(name, kind, **options), tcp)


def texts(section):
    return sorted(str(records[0]) for records in section)


@pytest.fixture
def world():
    """Shard 0 is passing and dual-stack, 1 is warning, and 2 is critical."""
    world = World(3, moves={"maxPerInterval": 0})
    world.add_all({"prod.eu": 1, "stuck": 1}, shard={"prod.eu": 1, "stuck": 2})
    world.set_pod(0, addresses=("127.0.1.1", "::1"))
    world.set_pod(2, ready=False)
    world.run(300)
    world.set_pod(1, crash="Error")
    return world


@pytest.fixture
def server(world):
    return responder_for(world)


def test_the_shard_list_has_each_shard_that_is_not_critical_with_its_addresses(server):
    reply = ask(server, SHARDS)
    assert texts(reply.answer) == [
        "1 10 8082 shard-0.ballast.internal.",
        "1 5 8082 shard-1.ballast.internal.",
    ]
    assert texts(reply.additional) == ["127.0.1.1", "127.0.1.2", "::1"]
    assert dns.flags.to_text(reply.flags) == "QR AA RD"


def test_a_cluster_has_one_owner_even_on_a_critical_shard(server):
    owner = ask(server, "_OWNER._tcp.Prod.EU.ballast.internal")
    assert texts(owner.answer) == ["1 5 8082 shard-1.ballast.internal."]
    assert str(owner.question[0].name) == "_OWNER._tcp.Prod.EU.ballast.internal."
    stuck = ask(server, "_owner._tcp.stuck.ballast.internal")
    assert texts(stuck.answer) == ["1 0 8082 shard-2.ballast.internal."]


def test_targets_and_the_list_have_addresses_of_both_families(server):
    assert texts(ask(server, "shard-0.ballast.internal", "A").answer) == ["127.0.1.1"]
    for name in ("shard-0.ballast.internal", "shards.ballast.internal", SHARDS):
        assert texts(ask(server, name, "AAAA").answer) == ["::1"]


def test_the_lists_addresses_come_in_weighted_random_order(server):
    server._rng.seed(1)
    firsts = Counter(str(ask(server, SHARDS, "A").answer[0][0]) for _ in range(600))
    assert firsts.keys() == {"127.0.1.1", "127.0.1.2"} and 360 < firsts["127.0.1.1"] < 440


def test_weight_zero_is_listed_last(world):
    world.set_policy(weights={"warning": 0})
    server = responder_for(world)
    assert {tuple(r[0].weight for r in ask(server, SHARDS).answer) for _ in range(20)} == {(10, 0)}


@pytest.mark.parametrize(("scale", "weights"), [(256, [1280, 2560]), (10_000, [50_000, 65_535])])
def test_the_scale_factor_multiplies_weights_up_to_the_fields_limit(world, scale, weights):
    assert sorted(r[0].weight for r in ask(responder_for(world, scale), SHARDS).answer) == weights


def test_srv_targets_are_not_compressed(server):
    wire = server.respond(dns.message.make_query(SHARDS, "SRV").to_wire(), False)
    assert dns.name.from_text("shard-1.ballast.internal").to_wire() in wire


@pytest.mark.parametrize(
    ("name", "kind", "code"),
    [
        ("shard-9", "A", Rcode.NXDOMAIN),
        ("_owner._tcp.nobody", "SRV", Rcode.NXDOMAIN),
        (r"_shards\._tcp", "SRV", Rcode.NXDOMAIN),
        ("shard-1", "AAAA", Rcode.NOERROR),
        ("_shards._tcp", "TXT", Rcode.NOERROR),
        ("_tcp", "SRV", Rcode.NOERROR),
        ("eu", "A", Rcode.NOERROR),
    ],
)
def test_a_denial_tells_no_name_from_no_data_and_says_how_long_it_holds(server, name, kind, code):
    reply = ask(server, f"{name}.ballast.internal", kind)
    assert (reply.rcode(), reply.answer) == (code, [])
    assert reply.authority[0][0].minimum == 5


@pytest.mark.parametrize(
    "question",
    [
        ("example.invalid", "A", "IN"),
        ("notballast.internal", "A", "IN"),
        (".", "NS", "IN"),
        ("ballast.internal", "AXFR", "IN"),
        (SHARDS, "SRV", "CH"),
    ],
)
def test_what_is_not_ours_is_refused_without_recursion(server, question):
    reply = send(server, dns.message.make_query(*question))
    assert reply.rcode() == Rcode.REFUSED and dns.flags.to_text(reply.flags) == "QR RD"


def test_no_plan_is_a_failure_and_not_an_empty_fleet(world):
    assert ask(responder_for(None), SHARDS).rcode() == Rcode.SERVFAIL
    world.inventory.policies.put("default", None)
    assert ask(responder_for(world), SHARDS).rcode() == Rcode.SERVFAIL


def test_edns_is_answered_in_kind(server):
    assert ask(server, SHARDS, use_edns=False).edns == -1
    assert ask(server, SHARDS, use_edns=0).edns == 0
    assert ask(server, SHARDS, want_dnssec=True).ednsflags & dns.flags.DO
    future = ask(server, SHARDS, use_edns=1)
    assert (future.rcode(), future.edns, future.answer) == (Rcode.BADVERS, 0, [])


@pytest.mark.parametrize("shards", [1, 10, 11, 26, 27, 100, 200])
def test_tc_is_set_exactly_when_the_answer_is_cut(shards):
    server = responder_for(World(shards))
    for kind in ("SRV", "A"):
        for payload in (None, 100, 1232, 65535):
            query = dns.message.make_query(SHARDS, kind, payload=payload)
            reply = send(server, query)
            assert len(reply.wire) <= min(8192, max(512, payload or 0))
            assert bool(reply.flags & dns.flags.TC) == (len(reply.answer) < shards)
        assert len(ask(server, SHARDS, kind, tcp=True).answer) == shards


def test_the_largest_fleet_fits_in_one_tcp_answer():
    world = World(1000)
    for shard in range(1000):
        world.set_pod(shard, addresses=(pod_ip(shard),))
    reply = ask(responder_for(world), SHARDS, tcp=True)
    assert len(reply.answer) == 1000 and not reply.flags & dns.flags.TC


def test_other_operations_and_odd_questions_get_their_own_codes(server):
    query = dns.message.make_query(SHARDS, "SRV")
    query.set_opcode(dns.opcode.NOTIFY)
    assert send(server, query).rcode() == Rcode.NOTIMP
    assert send(server, dns.message.Message()).rcode() == Rcode.FORMERR
    query = dns.message.make_query(SHARDS, "SRV")
    cut = dns.message.from_wire(server.respond(query.to_wire()[:-3], False))
    assert (cut.id, cut.rcode()) == (query.id, Rcode.FORMERR)


def test_a_response_or_a_scrap_gets_no_reply(server):
    assert server.respond(ask(server, SHARDS).wire, False) is None
    assert server.respond(b"\0" * 11, False) is None


def test_every_damaged_query_gets_a_reply_with_its_id(server):
    rng = random.Random(6)
    whole = dns.message.make_query(SHARDS, "SRV", use_edns=0, id=7).to_wire()
    for _ in range(3000):
        packet = bytearray(whole[: rng.choice([len(whole), rng.randint(12, len(whole))])])
        for _ in range(rng.randint(1, 3)):
            packet[rng.randrange(len(packet))] = rng.randrange(256)
        packet[2] &= 0x7F
        reply = server.respond(bytes(packet), False)
        assert reply[:2] == packet[:2] and reply[2] & 0x80


def test_in_observe_mode_the_owner_is_the_shard_that_really_runs_it(world):
    world.set_policy(mode="Observe")
    (record,) = ask(responder_for(world), "_owner._tcp.stuck.ballast.internal").answer
    assert world.cluster("stuck").applied == 2 != world.cluster("stuck").target
    assert str(record[0].target).startswith("shard-2.")


def test_tcp_turns_away_clients_over_its_limit_and_closes_idle_ones(server, monkeypatch):
    monkeypatch.setattr("ballast.operator.dns.MAX_TCP_CLIENTS", 1)
    monkeypatch.setattr("ballast.operator.dns.TCP_IDLE_SECONDS", 3600)
    query, port = dns.message.make_query(SHARDS, "SRV").to_wire(prepend_length=True), free_port()

    async def main():
        async with asyncio.timeout(60), serve_dns(server, LOOPBACK, port):
            first, to_first = await asyncio.open_connection(LOOPBACK, port)
            to_first.write(query)
            await first.readexactly(int.from_bytes(await first.readexactly(2)))
            second, to_second = await asyncio.open_connection(LOOPBACK, port)
            assert await second.read() == b""
            monkeypatch.setattr("ballast.operator.dns.TCP_IDLE_SECONDS", 0.05)
            to_first.write(query)
            # It returns only once the server hangs up.
            await first.read()
            to_first.close()
            to_second.close()

    asyncio.run(main())


def test_the_zone_names_its_server_as_its_soa_does(server):
    reply = ask(server, "ballast.internal", "NS")
    assert texts(reply.answer) == ["ns.ballast.internal."] and reply.flags & dns.flags.AA
    assert str(ask(server, "ballast.internal", "SOA").answer[0][0].mname) == "ns.ballast.internal."
    assert ask(server, "ns.ballast.internal", "A").rcode() == Rcode.NOERROR


def test_a_query_of_thousands_of_questions_is_refused_unread(server):
    query = dns.message.make_query(SHARDS, "SRV")
    query.question *= 5000
    reply = send(server, query, tcp=True)
    assert (reply.id, reply.rcode(), reply.question) == (query.id, Rcode.FORMERR, [])
