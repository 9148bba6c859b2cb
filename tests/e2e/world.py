"""Hosts for guests to reach, in a namespace of their own. The server's has no other neighbour."""

import contextlib
import ctypes
import os
import queue
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from harness import wait_until

MOUNTS, NETWORK = 0x20000, 0x40000000
PORT = 7000
# Those for documentation stand in for the internet.
HOST, ONE, TWO, THREE = (f"203.0.113.{number}" for number in (1, 11, 12, 13))
PRIVATE = "10.9.0.5"
# The suite's server opens this range.
HOST_MIRROR, MIRROR = "10.8.0.1", "10.8.0.5"
NAMES = {"one.test": ONE, "a.wild.test": TWO, "three.test": THREE, "rebound.wild.test": PRIVATE}
# Every name under it is this host.
DOMAIN = "box.test"


def unshare(kind):
    """Moves the calling thread into a new namespace."""
    assert ctypes.CDLL(None).unshare(kind) == 0


def inside(namespace, work):
    """Runs `work` in a network namespace, where the sockets that it makes stay."""

    def enter():
        with open(namespace) as handle:
            assert ctypes.CDLL(None).setns(handle.fileno(), NETWORK) == 0
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter).result()


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Greeter:
    """Tells each client the address that it seems to come from, and keeps the connection for the test."""

    def __init__(self):
        self.listener, self.clients = socket.create_server(("", PORT)), queue.Queue()
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        while True:
            client, (address, _) = self.listener.accept()
            self.clients.put(client)
            # The test, or the guest, may have closed it already.
            with contextlib.suppress(OSError):
                client.sendall(f"{address}\n".encode())

    def forget(self):
        while not self.clients.empty():
            self.clients.get().close()


class World:
    def __init__(self, directory):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.populate, threading.get_native_id()).result()
        ip(
            *(f"address add {own}/24 dev world" for own in (HOST, HOST_MIRROR, "10.9.0.1")),
            "link set world up",
        )
        self.on_host = Greeter()

        # On loopback, as systemd's is. The suite has its own mounts, so the machine's file is untouched.
        self.queries, self.hosts = directory / "queries", directory / "hosts"
        self.hosts.touch()
        records = [f"--host-record={name},{address}" for name, address in NAMES.items()]
        records += [f"--host-record=many.test,192.0.2.{number}" for number in range(60)]
        options = "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/#/ --bind-interfaces"
        options += f" --listen-address=127.0.0.53 --log-queries --address=/{DOMAIN}/127.0.0.1"
        command = [
            "dnsmasq",
            *options.split(),
            "--cname=alias.wild.test,three.test",
            "--cname=detour.test,one.test",
            f"--addn-hosts={self.hosts}",
            *records,
        ]
        self.dns = subprocess.Popen(command, stderr=self.queries.open("w"))
        (directory / "resolv.conf").write_text("nameserver 127.0.0.53\n")
        subprocess.run(["mount", "--bind", directory / "resolv.conf", "/etc/resolv.conf"], check=True)
        wait_until(lambda: "started" in self.queries.read_text())

    def populate(self, outside):
        """The namespace has no route to guests, so what arrives was translated."""
        unshare(NETWORK)
        self.namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        addresses = (f"address add {own}/24 dev eth0" for own in (ONE, TWO, THREE, PRIVATE, MIRROR))
        ip(
            f"link add eth0 type veth peer name world netns {outside}",
            *addresses,
            "link set eth0 up",
            "link set lo up",
        )
        self.greeter, self.datagrams = Greeter(), socket.socket(type=socket.SOCK_DGRAM)
        self.datagrams.bind((ONE, PORT))

    def run(self, work):
        return inside(f"/proc/self/fd/{self.namespace}", work)

    @contextlib.contextmanager
    def naming(self, addresses):
        """Gives more names an address, for a while."""

        def load(text):
            loads = self.queries.read_text().count(f"read {self.hosts}")
            self.hosts.write_text(text)
            self.dns.send_signal(signal.SIGHUP)
            wait_until(lambda: self.queries.read_text().count(f"read {self.hosts}") > loads)

        load("".join(f"{address} {name}\n" for name, address in addresses.items()))
        try:
            yield
        finally:
            load("")

    def close(self):
        os.close(self.namespace)
        self.dns.terminate()
        self.dns.wait()
