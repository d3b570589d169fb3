"""Health and weights in a running operator, as dig, HAProxy and an HTTP client see them."""

import socket
import subprocess
from contextlib import ExitStack

import dns.message
import dns.query
import pytest

from ballast.demo.api import path_of
from ballast.demo.argocd import pod_ip
from ballast.demo.processes import LOOPBACK, free_port
from tests.support.metrics_pod import MetricsPod
from tests.support.peers import peer
from tests.support.processes import Process
from tests.support.waiting import consistently, eventually

SHARDS = "_shards._tcp.ballast.internal"
UNPACED = {"maxPerInterval": 100, "cooldownSeconds": 0, "settleSeconds": 0}
HAPROXY = """
global
    stats socket ipv4@127.0.0.1:{admin}
defaults
    timeout connect 1s
    timeout client 5s
    timeout server 5s
resolvers ballast
    nameserver ballast tcp@127.0.0.1:{dns}
    accepted_payload_size 65535
    timeout resolve 200ms
    hold obsolete 1s
backend shards
    server-template shard {slots} _shards._tcp.ballast.internal resolvers ballast init-addr none
"""


@pytest.fixture
def dns_port():
    return free_port()


@pytest.fixture
def start(start_operator, dns_port):
    def start_with_dns(*flags, wait="/readyz"):
        return start_operator("--dns-listen", f"{LOOPBACK}:{dns_port}", *flags, wait=wait)

    return start_with_dns


@pytest.fixture
def dig(dns_port):
    command = [peer("dig"), "-r", f"@{LOOPBACK}", "-p", str(dns_port), "+time=10"]
    return lambda *args: subprocess.check_output([*command, *args], text=True, timeout=60)


@pytest.fixture
def haproxy(dns_port, tmp_path, show_log):
    """`haproxy(slots)` starts it, and gives a function for its usable servers' weights."""
    program, admin = peer("haproxy"), free_port()

    def weights():
        try:
            with socket.create_connection((LOOPBACK, admin), 10) as connection:
                connection.sendall(b"show servers state\n")
                _, header, *lines = connection.makefile().read().strip().splitlines()
        except ConnectionRefusedError:
            return {}
        rows = [dict(zip(header.split()[1:], line.split(), strict=True)) for line in lines]
        return {r["srv_addr"]: int(r["srv_uweight"]) for r in rows if r["srv_op_state"] == "2"}

    with ExitStack() as stack:

        def run(slots):
            config = tmp_path / "haproxy.cfg"
            config.write_text(HAPROXY.format(admin=admin, dns=dns_port, slots=slots))
            command = [program, "-db", "-f", config]
            show_log(stack.enter_context(Process(command, tmp_path / "haproxy.log")))
            return weights

        yield run


def shards_of(operator):
    return operator.get("/v1/shards").json()["shards"]


def test_a_shard_goes_through_every_state_with_one_weight_everywhere(argocd, start, dig):
    controller = argocd.install(shards=3)
    argocd.add_clusters({f"c{n}": 1 for n in range(9)}, shard={f"c{n}": n % 3 for n in range(9)})
    own = [{"shard": 0, "weights": {"passing": 11}}]
    argocd.set_policy(adoptExisting=True, moves=UNPACED, shardSettings=own)
    operator = start()

    def expect(health, weight, clusters):
        weights = {0: 11, 1: weight, 2: 10}

        def agreed():
            over_http = shards_of(operator)
            assert (over_http[1]["health"], over_http[1]["clusters"]) == (health, clusters)
            assert {row["shard"]: row["weight"] for row in over_http} == weights
            published = argocd.shard_configmaps()
            assert {n: int(each["data"]["weight"]) for n, each in published.items()} == weights
            assert published[1]["data"]["health"] == health
            assert {n: operator.metric("ballast_shard_weight", shard=n) for n in weights} == weights
            assert sorted(dig("+short", "SRV", SHARDS).splitlines()) == sorted(
                f"1 {each} {controller.metrics_port} shard-{n}.ballast.internal."
                for n, each in weights.items()
                if each
            )

        eventually(agreed)
        owner = argocd.shards()["c1"]
        assert operator.get("/v1/clusters/c1").json()["shard"] == owner
        (record,) = dig("+short", "SRV", "_owner._tcp.c1.ballast.internal").splitlines()
        assert record.endswith(f" shard-{owner}.ballast.internal.")

    expect("passing", 10, clusters=3)
    controller.set_pod(1, ready=False)
    expect("warning", 5, clusters=3)
    argocd.set_policy(health={"graceSeconds": 1})
    expect("critical", 0, clusters=0)
    assert operator.metric("ballast_reassignments_total", reason="ShardCritical") == 3
    controller.set_pod(1)
    expect("passing", 10, clusters=3)
    controller.set_pod(1, crashed="Error")
    expect("warning", 5, clusters=3)
    eventually(lambda: "(exit code 2)" in argocd.events("ShardWarning")[-1]["message"])

    before = argocd.versions()
    controller.set_pod(0, ready=False, seconds_ago=60)
    eventually(lambda: shards_of(operator)[0]["clusters"] == 0)
    eventually(lambda: operator.metric("ballast_moves_pending") == 0)
    assert argocd.versions() != before
    before = argocd.versions()
    controller.set_pod(2, ready=False, seconds_ago=60)
    eventually(lambda: operator.metric("ballast_frozen") == 1 and argocd.events("Frozen"))
    consistently(lambda: argocd.versions() == before, seconds=1)


def test_haproxys_weights_follow_health(argocd, start, haproxy):
    controller = argocd.install(shards=3)
    argocd.set_policy(weights={"passing": 10, "warning": 1})
    start("--dns-weight-scale", "256")
    weights = haproxy(slots=3)
    first, second, third = map(pod_ip, range(3))
    eventually(lambda: weights() == {first: 10, second: 10, third: 10})
    controller.set_pod(1, ready=False)
    eventually(lambda: weights() == {first: 10, second: 1, third: 10})
    argocd.set_policy(health={"graceSeconds": 0})
    eventually(lambda: weights() == {first: 10, third: 10})
    controller.set_pod(1)
    eventually(lambda: weights() == {first: 10, second: 10, third: 10})


def test_a_hundred_shards_arrive_whole(argocd, start, dig, haproxy):
    argocd.install(shards=100)
    argocd.set_policy()
    start()
    whole = dig("+tcp", "SRV", SHARDS)
    assert "flags: qr aa rd;" in whole and "ANSWER: 100, AUTHORITY: 0, ADDITIONAL: 101" in whole
    for size in ("+noedns", "+bufsize=1232"):
        assert "flags: qr aa tc rd;" in dig("+ignore", size, "SRV", SHARDS)
    # Told so by the TC bit, dig asks again over TCP.
    assert len(set(dig("+short", "SRV", SHARDS).splitlines())) == 100
    assert set(dig("+short", "A", "shards.ballast.internal").split()) == set(
        map(pod_ip, range(100))
    )
    # Without the scale factor, HAProxy takes a weight of 10 for 1.
    weights = haproxy(slots=100)
    eventually(lambda: weights() == dict.fromkeys(map(pod_ip, range(100)), 1))


def test_no_plan_and_malformed_input_get_errors_and_leave_the_operator_running(
    argocd, start, dig, dns_port
):
    argocd.install(shards=2)
    argocd.add_cluster("one", data={"name": "twin"})
    argocd.add_cluster("two", data={"name": "twin"})
    argocd.add_cluster("odd", data={"name": "eu/pr\u00f6d 1"})
    operator = start("--dns-zone", "Shards.Example.", wait="/healthz")
    name = "_shards._tcp.shards.example"
    assert "status: SERVFAIL" in dig("SRV", name) and "status: REFUSED" in dig("SRV", SHARDS)
    assert operator.get("/v1/shards").status == operator.get("/v1/clusters/one").status == 503
    argocd.set_policy()
    operator.wait_for("/readyz")

    statuses = {"one": 200, "twin": 409, "nobody": 404, "%ff%00": 404, "eu%2Fpr%C3%B6d%201": 200}
    statuses["https%3A%2F%2Fone.invalid"] = 200
    assert {each: operator.get(f"/v1/clusters/{each}").status for each in statuses} == statuses

    def exchange(port, data):
        with socket.create_connection((LOOPBACK, port), 30) as connection:
            connection.sendall(data)
            return connection.recv(100)

    for request, status in {
        b"\x16\x03\x01 not HTTP\r\n\r\n": b" 400 ",
        b"GET /" + b"a" * 9000 + b" HTTP/1.1\r\n\r\n": b" 400 ",
        b"GET /v1/shards HTTP/1.1\r\nHost: x\r\nContent-Length: -1\r\n\r\n": b" 400 ",
        b"DELETE /v1/clusters/one HTTP/1.1\r\nHost: x\r\n\r\n": b" 405 ",
    }.items():
        assert status in exchange(operator.port, request)

    query = dns.message.make_query(name, "SRV")
    scraps = [b"", b"\0", b"\xff" * 600, query.to_wire()[:20], query.to_wire()[:12] + b"\xc0\x0c"]
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        for scrap in scraps:
            udp.sendto(scrap, (LOOPBACK, dns_port))
            exchange(dns_port, len(scrap).to_bytes(2) + scrap)
    with (
        socket.create_connection((LOOPBACK, dns_port), 30) as unfinished,
        socket.create_connection((LOOPBACK, dns_port), 30) as pipelined,
    ):
        unfinished.sendall(b"\xff\xffhalf")
        pipelined.sendall(query.to_wire(prepend_length=True) * 2)
        for _ in range(2):
            assert len(dns.query.receive_tcp(pipelined)[0].answer[0]) == 2
        assert len(dig("+short", "SRV", name).splitlines()) == 2
        assert operator.get("/readyz").status == 200 and operator.stop() == 0
    assert "Traceback" not in operator.log()


def test_node_labels_and_the_probe_set_weights(argocd, plane, start_operator, request):
    controller = argocd.install(shards=3)
    label = f"example.com/{argocd.namespace}"
    nodes = [f"{argocd.namespace}-{shard}" for shard in range(3)]
    for shard, labels in enumerate([{label: "2.5"}, {label: "large"}, {}]):
        plane.api.create(path_of("nodes"), {"metadata": {"name": nodes[shard], "labels": labels}})
        request.addfinalizer(lambda n=nodes[shard]: plane.api.delete(path_of("nodes", n)))
        controller.start_pod(shard, node=nodes[shard])
    probe = {"enabled": True, "intervalSeconds": 1, "failureThreshold": 2}
    argocd.set_policy(weights={"nodeLabel": label, "warning": 4}, health={"probe": probe})

    with ExitStack() as stack:
        pods = [
            stack.enter_context(MetricsPod(pod_ip(shard), controller.metrics_port))
            for shard in range(3)
        ]
        operator = start_operator(wait="/readyz")

        def weights():
            return [row["weight"] for row in shards_of(operator)]

        eventually(lambda: weights() == [25, 10, 10])
        eventually(lambda: "'large'" in argocd.events("InvalidNodeLabel")[0]["message"])
        plane.api.patch(path_of("nodes", nodes[2]), {"metadata": {"labels": {label: "3"}}})
        eventually(lambda: weights() == [25, 10, 30])
        pods[0].status = 500
        eventually(lambda: weights() == [10, 10, 30])
        assert "HTTP 500" in shards_of(operator)[0]["detail"]
        pods[0].status = 200
        plane.api.patch(path_of("nodes", nodes[2]), {"metadata": {"labels": {label: None}}})
        eventually(lambda: weights() == [25, 10, 10])
        assert {path for pod in pods for path in pod.requests} == {"/metrics"}


def test_a_restarted_pod_moves_nothing_and_argo_cds_heartbeat_is_left_alone(argocd, start_operator):
    controller = argocd.install(shards=3, shape="dynamic")
    argocd.add_clusters({"a": 1, "b": 1, "c": 1}, shard={"a": 0, "b": 1, "c": 2})
    argocd.set_policy(adoptExisting=True, moves=UNPACED)
    operator = start_operator(wait="/readyz")
    before = argocd.versions()
    controller.start_pod(1, ready=False)
    controller.set_pod(1, ready=False, seconds_ago=60)
    heartbeat = argocd.get("configmaps", "argocd-app-controller-shard-cm")
    eventually(lambda: argocd.shard_configmaps()[1]["data"]["health"] == "warning")
    consistently(lambda: argocd.versions() == before, seconds=1)
    assert argocd.get("configmaps", "argocd-app-controller-shard-cm") == heartbeat
    controller.set_pod(1)
    eventually(lambda: shards_of(operator)[1]["health"] == "passing")
    assert argocd.versions() == before


def test_a_cluster_that_brings_down_its_next_shard_goes_back_and_is_held(argocd, start_operator):
    controller = argocd.install(shards=3)
    argocd.add_cluster("poison", apps=1, shard=0)
    argocd.set_policy(adoptExisting=True, moves=UNPACED, health={"graceSeconds": 0})
    operator = start_operator(wait="/readyz")
    controller.set_pod(0, ready=False, crashed="Error")
    eventually(lambda: operator.metric("ballast_reassignments_total", reason="ShardCritical"))
    refuge = argocd.shards()["poison"]
    controller.set_pod(0)
    controller.set_pod(refuge, ready=False, crashed="Error")
    eventually(lambda: operator.metric("ballast_clusters_held", reason="Quarantined") == 1)
    eventually(lambda: argocd.events("Quarantined", about="poison"))
    eventually(lambda: argocd.shards()["poison"] == 0 != refuge)
