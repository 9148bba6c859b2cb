"""Guests leave the host's network safe. The host is the suite's namespace, and the peers are its own."""

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path

import pytest
from e2b import Sandbox
from harness import run, slots, start, wait_until
from world import HOST, NETWORK, ONE, PORT, inside, ip, unshare

pytestmark = [pytest.mark.vmm_neutral, pytest.mark.one_node, pytest.mark.usefixtures("world")]
OTHER_PORT = PORT + 1
IP_FORWARD = Path("/proc/sys/net/ipv4/ip_forward")
TABLE_SIZE = 4096
SHARE = TABLE_SIZE // 64


def nft(*arguments):
    return subprocess.check_output(["nft", *arguments], text=True)


def dial(sandbox, count=1):
    """The greeter keeps its end of each connection open."""
    return run(sandbox, "probe dial " + f"{ONE}:{PORT} " * count, timeout=0).split()


def datagram_socket(address, port=0):
    bound = socket.socket(type=socket.SOCK_DGRAM)
    bound.bind((address, port))
    return bound


def has_input(receiver, within=0):
    return bool(select.select([receiver], [], [], within)[0])


@contextlib.contextmanager
def neighbour(link, addresses):
    """Runs code in a network behind the host's interface `link`, which has the range `addresses`."""

    def populate(host):
        unshare(NETWORK)
        ip(
            f"link add eth0 type veth peer name {link} netns {host}",
            "address add 198.19.0.2/30 dev eth0",
            "link set eth0 up",
            "link set lo up",
            "route add default via 198.19.0.1",
            f"route add local {addresses} dev lo",
        )
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    with ThreadPoolExecutor(1) as thread:
        namespace = thread.submit(populate, threading.get_native_id()).result()
    try:
        ip(
            f"address add 198.19.0.1/30 dev {link}",
            f"link set {link} up",
            f"route add {addresses} via 198.19.0.2",
        )
        yield lambda work: inside(f"/proc/self/fd/{namespace}", work)
    finally:
        ip(f"link delete {link}")
        os.close(namespace)


def test_a_flush_of_the_firewall_opens_no_way_to_the_host(server, sandbox):
    def wait_for_a_round():
        def sent():
            lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
            return sum(int(line.split(":")[1].split()[1]) for line in lines if "aenv" in line)

        before = sent()
        wait_until(lambda: sent() > before + 6)

    later, broadcast = "203.0.113.2", "203.0.113.255"
    attempts = [f"dial {HOST}", *(f"datagram {address}" for address in (HOST, later, broadcast))]
    attempts = "".join(f"timeout 1 probe {attempt}:{OTHER_PORT}; " for attempt in attempts)
    with datagram_socket("", OTHER_PORT) as datagrams, socket.create_server(("", OTHER_PORT)) as listener:
        run(sandbox, f"(while :; do {attempts} done) > /dev/null 2>&1 &")
        server.drop_spares()
        server.stop(signal.SIGKILL)
        try:
            nft("flush ruleset")
            ip(f"address add {later}/32 dev world")
            wait_for_a_round()
        finally:
            ip(f"address delete {later}/32 dev world")
            server.start()
        assert not has_input(datagrams) and not has_input(listener)

        for flush in "flush ruleset", "flush table ip {}":
            table = re.search(r"aenv-\d+", nft("list tables"))[0]
            nft(flush.format(table))
            wait_until(lambda: "masquerade" in nft("list ruleset"))
        assert not has_input(datagrams) and not has_input(listener)
    assert dial(sandbox) == [HOST]


def test_the_host_routes_between_its_other_networks_only_if_its_operator_says_so(server, world):
    def is_routed():
        sender.sendto(b"hello", (ONE, OTHER_PORT))
        return has_input(receiver, within=0.5) and receiver.recv(10) == b"hello"

    def routing_rules():
        return subprocess.check_output(["ip", "rule"], text=True)

    with contextlib.ExitStack() as stack:
        stack.callback(IP_FORWARD.write_text, IP_FORWARD.read_text())
        server.stop()
        IP_FORWARD.write_text("0")
        untouched = routing_rules()
        server.start()
        office = stack.enter_context(neighbour("office", "198.51.100.0/24"))
        sender = stack.enter_context(office(lambda: datagram_socket("198.51.100.1")))
        receiver = stack.enter_context(world.run(lambda: datagram_socket(ONE, OTHER_PORT)))
        world.run(lambda: ip(f"route add 198.51.100.0/24 via {HOST}"))
        stack.callback(world.run, lambda: ip("route delete 198.51.100.0/24"))

        # Guests reach a network that came after the server, but it reaches no other.
        sandbox = Sandbox.create("tools", timeout=3600)
        with office(lambda: socket.create_server(("198.51.100.1", PORT))) as listener:
            sandbox.commands.run(f"probe dial 198.51.100.1:{PORT}", background=True).disconnect()
            assert has_input(listener, within=180)
        assert dial(sandbox) == [HOST] and not is_routed()
        # As a VPN's rule would, this one comes before the server's.
        ip("rule add priority 100 lookup main")
        assert not is_routed()
        ip("rule delete priority 100")

        server.stop(signal.SIGKILL)
        nft("flush ruleset")
        was_routed = is_routed()
        server.start()
        assert not was_routed and not is_routed() and dial(sandbox) == [HOST]

        # As Docker does when it starts.
        IP_FORWARD.write_text("1")
        wait_until(is_routed)
        server.reload()
        assert is_routed()
        IP_FORWARD.write_text("0")
        assert dial(sandbox) == [HOST] and not is_routed()

        sandbox.kill()
        server.stop()
        left = routing_rules(), Path("/proc/sys/net/ipv4/conf/office/forwarding").read_text()
        Path("/proc/sys/net/ipv4/conf/office/forwarding").write_text("1")
        server.start()
        assert left == (untouched, "0\n")
        assert is_routed(), "an interface that forwarded before goes on doing so"


@pytest.fixture
def small_table(server, tmp_path):
    """The size is the machine's, so only what the server reads of it changes, in the suite's own mounts."""
    setting = "/proc/sys/net/netfilter/nf_conntrack_max"
    (tmp_path / "size").write_text(f"{TABLE_SIZE}\n")
    server.stop()
    subprocess.run(["mount", "--bind", tmp_path / "size", setting], check=True)
    server.start()
    yield
    server.kill_all()
    server.stop()
    subprocess.run(["umount", setting], check=True)
    server.start()


@pytest.mark.usefixtures("small_table")
def test_a_guest_has_a_share_of_the_connection_table(server, world):
    greedy, modest = (Sandbox.create("tools", timeout=3600) for _ in range(2))
    assert dial(greedy, SHARE + 6) == [HOST] * SHARE + ["refused"] * 6
    greedy.update_network({"deny_out": ["192.0.2.1"]})
    server.reload()
    assert dial(greedy) == ["refused"] and dial(modest) == [HOST]
    world.greeter.forget()
    wait_until(lambda: dial(greedy) == [HOST])


@pytest.mark.usefixtures("small_table")
def test_all_guests_together_leave_half_of_the_connection_table(world, request):
    """To the host, a guest is an address behind a link of the server's device group."""
    # No exchange may be forgotten while the test counts them. This setting is the namespace's own.
    timeout = Path("/proc/sys/net/netfilter/nf_conntrack_udp_timeout")
    request.addfinalizer(partial(timeout.write_text, timeout.read_text()))
    timeout.write_text("600")
    with (
        neighbour("crowd", "198.18.0.0/22") as crowd,
        world.run(lambda: datagram_socket(ONE, OTHER_PORT)) as peer,
    ):
        ip("link set crowd group " + re.search(r"aenv-(\d+)", nft("list tables"))[1])
        wait_until(lambda: Path("/proc/sys/net/ipv4/conf/crowd/forwarding").read_text() != "0\n")
        Path("/proc/sys/net/ipv4/conf/crowd/forwarding").write_text("1")
        wait_until(lambda: b"crowd" not in subprocess.check_output(["ip", "rule"]))

        def connect(guests, each):
            """How many connections got through."""
            admitted = 0
            for guest in guests:
                for port in range(2000, 2000 + each):
                    with datagram_socket(str(IPv4Address("198.18.0.0") + guest), port) as sender:
                        sender.sendto(b"hello", (ONE, OTHER_PORT))
                    while has_input(peer):
                        admitted += len(peer.recv(1))
            return admitted

        admitted = crowd(lambda: connect(range(1, 21), SHARE))
        assert TABLE_SIZE // 8 < admitted <= TABLE_SIZE // 4 + 20 * SHARE // 16
        assert crowd(lambda: connect([21], 2)) == 2, "heavy users leave room for the others"
        admitted += 2 + crowd(lambda: connect(range(22, 422), 4))
        assert TABLE_SIZE // 3 < admitted <= TABLE_SIZE // 2


def test_the_host_forgets_the_connections_of_a_guest_that_is_gone(server, sandbox, world):
    world.greeter.forget()
    start(sandbox, f"probe follow {ONE}:{PORT}")
    server.drop_spares()
    sandbox.kill()
    wait_until(lambda: not slots())
    with world.greeter.clients.get() as peer, pytest.raises(ConnectionResetError):
        peer.settimeout(180)
        peer.sendall(b"anyone there?")
        peer.recv(1)
