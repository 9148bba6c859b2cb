"""What guests can reach. Every peer is a host of the test's own."""

import json
import os
import select
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import ALL_TRAFFIC, CommandExitException, Sandbox
from harness import fork, run, slots, start, wait_until
from world import HOST, HOST_MIRROR, MIRROR, ONE, PORT, PRIVATE, THREE, TWO, inside

pytestmark = pytest.mark.usefixtures("world")
ALLOWLIST = {"allow_out": ["ONE.test", "*.wild.test"], "deny_out": [ALL_TRAFFIC]}


def dial(sandbox, *hosts):
    """For each host: `open`, `refused`, or `unknown` if the name does not resolve."""
    outcomes = run(sandbox, "probe dial " + " ".join(f"{host}:{PORT}" for host in hosts)).splitlines()
    return ["open" if outcome[0].isdigit() else outcome for outcome in outcomes]


def follow(sandbox, world, host):
    """Both ends of a connection on which the guest only reads."""
    world.greeter.forget()
    process, _ = start(sandbox, f"probe follow {host}:{PORT}")
    return process, world.greeter.clients.get()


def namespace(server, sandbox):
    return f"/proc/{server.processes()[sandbox.sandbox_id]}/ns/net"


def in_namespace(server, sandbox, *command):
    return subprocess.check_output(["nsenter", f"--net={namespace(server, sandbox)}", *command], text=True)


@pytest.mark.one_node
def test_by_default_the_world_is_open_and_the_host_and_private_ranges_are_not(sandbox):
    assert run(sandbox, f"probe dial one.test:{PORT} {TWO}:{PORT}").split() == [HOST, HOST], "through NAT"
    assert dial(sandbox, HOST, PRIVATE, "10.9.0.1", "rebound.wild.test") == ["refused"] * 4
    assert dial(sandbox, MIRROR, HOST_MIRROR, "no-such.test") == ["open", "open", "unknown"]

    sandbox.update_network({"allow_out": [HOST, PRIVATE]})
    assert dial(sandbox, HOST, PRIVATE) == ["refused"] * 2, "only the operator opens these"


@pytest.mark.vmm_neutral
def test_ping_and_answers_too_long_for_a_datagram(sandbox, world):
    assert "1 packets received" in run(sandbox, f"ping -c 1 {ONE}")
    # The C library asks again over TCP.
    assert run(sandbox, "probe resolve many.test") == "60"


@pytest.mark.vmm_neutral
def test_a_guest_reaches_no_other_sandbox_even_if_the_slots_range_is_open(server):
    with server.restarted_with("--open-range", "169.254.192.0/18"):
        sandbox, other = Sandbox.create("tools"), Sandbox.create("tools")
        (link,) = json.loads(in_namespace(server, other, "ip", "-json", "address", "show", "uplink"))
        address = link["addr_info"][0]["local"]
        with inside(namespace(server, other), lambda: socket.create_server((address, PORT))) as listener:
            run(sandbox, f"timeout 2 probe dial {address}:{PORT} || true")
            assert select.select([listener], [], [], 0)[0] == []
        sandbox.kill(), other.kill()


@pytest.mark.vmm_neutral
@pytest.mark.one_node
def test_the_installed_rules_refuse_link_local_addresses(server, sandbox):
    """Read, not tried: no test sends anything to a metadata address."""

    def rules(listing, chain):
        found = (item.get("rule", {}) for item in json.loads(listing)["nftables"])
        return [json.dumps(rule["expr"]) for rule in found if rule.get("chain") == chain]

    sandbox.update_network({"allow_out": ["169.254.0.0/16"]})
    link_local, refuse = '{"prefix": {"addr": "169.254.0.0", "len": 16}}', '{"goto": {"target": "refuse"}}'
    own = in_namespace(server, sandbox, "nft", "--json", "list", "ruleset")
    opened, closed = rules(own, "fence")
    assert "169.254" not in opened and link_local in closed and '{"target": "deny"}' in closed
    assert refuse in rules(own, "deny")[-1]
    before_any_accept = "".join(rules(own, "forward")).split('"accept"')[0]
    assert '{"jump": {"target": "fence"}}' in before_any_accept

    last_on_host = rules(subprocess.check_output(["nft", "--json", "list", "ruleset"]), "forward")[-1]
    assert link_local in last_on_host and refuse in last_on_host


@pytest.mark.vmm_neutral
def test_rules_on_addresses_and_ranges(world):
    sandbox = Sandbox.create("tools", allow_internet_access=False)
    assert dial(sandbox, ONE, MIRROR, "secret.one.test") == ["refused", "refused", "unknown"]
    assert "secret" not in world.queries.read_text(), "a query is a way out too"

    sandbox.update_network({"deny_out": ["203.0.113.0/24", "::/0"], "allow_out": [TWO]})
    assert dial(sandbox, "one.test", TWO, MIRROR) == ["refused", "open", "open"]
    with pytest.raises(CommandExitException):
        run(sandbox, f"probe datagram {ONE}:{PORT}")
    assert sandbox.get_info().network["allow_out"] == [TWO]
    sandbox.update_network({})
    assert dial(sandbox, ONE) == ["open"]


@pytest.mark.vmm_neutral
def test_rules_on_domains():
    sandbox = Sandbox.create("tools", network=ALLOWLIST)
    assert dial(sandbox, ONE, "one.test", "a.wild.test") == ["refused", "open", "open"]
    assert dial(sandbox, "three.test", THREE, "rebound.wild.test") == ["unknown", "refused", "refused"]
    sandbox.files.write("/etc/resolv.conf", f"nameserver {TWO}")
    assert dial(sandbox, "alias.wild.test") == ["open"], "whichever resolver it asks"

    denier = Sandbox.create("tools", network={"deny_out": ["one.test", "*.wild.test"]})
    assert dial(denier, "one.test", "a.wild.test", "detour.test") == ["unknown"] * 3
    assert dial(denier, ONE, "three.test") == ["refused", "open"]


@pytest.mark.vmm_neutral
def test_tightening_cuts_what_it_forbids_and_nothing_else(sandbox, world):
    (kept, kept_peer), (cut, cut_peer) = (follow(sandbox, world, host) for host in ("one.test", "three.test"))
    sandbox.update_network(ALLOWLIST)
    cut_peer.sendall(b"too late\n")
    assert cut.wait().stdout.splitlines()[1:] == ["connection reset"]
    with pytest.raises(ConnectionResetError):
        cut_peer.recv(1)

    kept_peer.sendall(b"still here\n")
    assert next(iter(kept))[0] == "still here\n"
    sandbox.update_network({"deny_out": ["*.test"]})
    assert kept.wait().stdout.endswith("connection reset\n"), "even one on which nothing is sent"


@pytest.mark.vmm_neutral
def test_rules_and_what_they_resolved_to_outlive_a_crash_a_pause_and_a_fork(server, world):
    sandbox = Sandbox.create("tools", network=ALLOWLIST, timeout=3600)
    process, peer = follow(sandbox, world, "a.wild.test")
    process.disconnect()
    server.stop(signal.SIGKILL)
    server.start()
    process = sandbox.commands.connect(process.pid)
    peer.sendall(b"still here\n")
    assert next(iter(process))[0] == "still here\n"

    expected = ["open", "refused", "open"]
    assert dial(sandbox, TWO, THREE, "one.test") == expected
    sandbox.pause()
    for restored in *fork(sandbox), sandbox.connect():
        assert dial(restored, TWO, THREE, "one.test") == expected


@pytest.mark.one_node
@pytest.mark.vmm_neutral
def test_a_lookup_that_finds_no_resolver_is_answered_by_the_next(server, sandbox):
    def counter(snmp, protocol, name):
        rows = (row for row in map(str.split, snmp.splitlines()) if row[0] == f"{protocol}:")
        return int(dict(zip(*rows, strict=True))[name])

    vmm = server.processes()[sandbox.sandbox_id]
    lookups = (
        "until [ -e /stop ]; do probe resolve one.test > /dev/null || touch /failed; done; touch /stopped"
    )
    run(sandbox, f"echo 'options attempts:5 timeout:5' >> /etc/resolv.conf; ({lookups}) > /dev/null 2>&1 &")
    # With the server down, nothing starts another egress process.
    egress = server.processes(with_spares=True)["egress-server"]
    server.stop(signal.SIGKILL)
    os.kill(egress, signal.SIGKILL)
    try:
        wait_until(lambda: counter(Path(f"/proc/{vmm}/net/snmp").read_text(), "Udp", "NoPorts"))
    finally:
        server.start()
    assert run(sandbox, "touch /stop; until [ -e /stopped ]; do sleep 0.1; done; ls /failed || true") == ""
    assert counter(run(sandbox, "cat /proc/net/snmp"), "Icmp", "InDestUnreachs") == 0, "it was refused"


@pytest.mark.one_node
@pytest.mark.vmm_neutral
def test_calls_succeed_though_the_egress_process_dies_before_it_answers(server, sandbox):
    def requests_waiting(pid):
        listeners = subprocess.check_output(["ss", "-Hxlp"], text=True).splitlines()
        return sum(int(line.split()[2]) for line in listeners if f"pid={pid}," in line)

    def cut_off(call):
        server.drop_spares()
        egress = server.processes(with_spares=True)["egress-server"]
        os.kill(egress, signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(call)
            try:
                wait_until(lambda: requests_waiting(egress))
            finally:
                os.kill(egress, signal.SIGKILL)
            return outcome.result()

    cut_off(lambda: sandbox.update_network(ALLOWLIST))
    created = cut_off(lambda: Sandbox.create("tools", network=ALLOWLIST))
    for guest in sandbox, created:
        assert dial(guest, "one.test", "three.test", THREE) == ["open", "unknown", "refused"]


@pytest.mark.heavy
@pytest.mark.one_node
def test_a_reused_slot_carries_no_connection_of_the_old_sandbox(server, sandbox, world):
    def send_datagram(sender):
        process = sender.commands.run(f"probe datagram {ONE}:{PORT}", background=True)
        return process, world.datagrams.recvfrom(100)[1]

    _, old_place = send_datagram(sandbox)
    _, old_stream = follow(sandbox, world, ONE)
    server.drop_spares()
    slot = wait_until(lambda: len(slots()) == 1 and slots())
    sandbox.kill()
    wait_until(lambda: not slots())

    # The same slot, addresses and ports: to the host's NAT this looks like the old conversation.
    process, new_place = send_datagram(Sandbox.create("tools"))
    server.drop_spares()
    wait_until(lambda: slots() == slot)
    world.datagrams.sendto(b"for the old one", old_place)
    world.datagrams.sendto(b"for the new one", new_place)
    assert process.wait().stdout == "for the new one"
    old_stream.sendall(b"anyone there?")
    with pytest.raises(ConnectionResetError):
        old_stream.recv(1)


@pytest.mark.vmm_neutral
def test_a_forged_source_goes_nowhere(sandbox, world):
    # The resolver's answer would go to the forged address, and carry the question out.
    run(sandbox, f"ip address add {THREE}/32 dev eth0; ip route add 169.254.77.1 dev eth0 src {THREE}")
    run(sandbox, "timeout 1 nslookup forged.test || true")
    run(sandbox, "ip route delete 169.254.77.1")
    assert dial(sandbox, "honest.test") == ["unknown"]
    assert "honest" in world.queries.read_text() and "forged" not in world.queries.read_text()


@pytest.mark.vmm_neutral
@pytest.mark.one_node
def test_egress_outlives_a_flush_of_the_firewall_and_dockers_policy(server, sandbox):
    # As Docker leaves it, after a reload. This is the suite's own namespace.
    table = "table ip filter { chain FORWARD { type filter hook forward priority 0; policy drop; }; }"
    subprocess.run(["nft", f"flush ruleset; {table}"], check=True)
    wait_until(lambda: subprocess.check_output(["iptables", "--list-rules"]).count(b"aenv+") == 2)
    assert dial(sandbox, ONE, HOST) == ["open", "refused"]
    server.stop()
    assert b"aenv" not in subprocess.check_output(["nft", "list", "ruleset"])
    subprocess.run(["nft", "delete table ip filter"], check=True)
    server.start()


@pytest.mark.one_node
@pytest.mark.vmm_neutral
def test_guests_pass_a_last_rule_that_rejects_all(server, sandbox):
    for rule in f"-d {TWO} -j REJECT", "-j REJECT":
        subprocess.run(["iptables", "--append", "FORWARD", *rule.split()], check=True)
    try:
        wait_until(lambda: dial(sandbox, ONE, TWO, HOST) == ["open", "refused", "refused"])
    finally:
        subprocess.run(["nft", "delete table ip filter"], check=True)


@pytest.mark.vmm_neutral
def test_doctor_notices_a_firewall_that_drops_forwarded_packets(server):
    def expect(status, rules):
        subprocess.run(["nft", rules], check=True)
        checks = json.loads(server.try_cli("doctor").stdout)
        check = next(check for check in checks if check["name"] == "forwarding")
        assert check["status"] == status, check["detail"]

    chain = "type filter hook forward priority 0; reject;"
    try:
        expect("warning", f"table ip other {{ chain forward {{ {chain} }}; }}")
        expect("warning", 'insert rule ip other forward iifname "aenv*" accept')
        expect("ok", 'insert rule ip other forward oifname "aenv*" accept')
    finally:
        expect("ok", "delete table ip other")
