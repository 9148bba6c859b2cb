"""Real nodes, each in a network namespace, behind a balancer that sends each request to a random one."""

import contextlib
import os
import secrets
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import minio
from harness import Server, slots, wait_until
from postgres import Postgres
from world import NETWORK, inside, ip, unshare

BRIDGE, SUBNET = "nodes", "192.168.77"
LEASE_SECONDS = 10
BALANCER = """
defaults
    mode http
    option abortonclose
    timeout connect 10s
    timeout client 1h
    timeout server 1h
listen nodes
    bind 127.0.0.1:{port}
    balance random(1)
    retries 20
    option redispatch 1
"""


def route_loopback(link):
    Path(f"/proc/sys/net/ipv4/conf/{link}/route_localnet").write_text("1")


class Node(Server):
    """It has no loopback of its own, so it reaches what a test serves on 127.0.0.1."""

    def __init__(self, cluster, number):
        self.name = f"node{number}"
        env = cluster.env | {"AENV_NODE_NAME": self.name}
        lane = cluster.vmm, cluster.disk_export
        super().__init__(cluster.program, cluster.home / self.name, *lane, env, f"{SUBNET}.{10 + number}")
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.connect).result()
        ip(f"link set {self.name} master {BRIDGE} up")
        self.wrapper = ["nsenter", f"--net={self.namespace}"]

    def connect(self):
        unshare(NETWORK)
        self.descriptor = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.namespace = f"/proc/{os.getpid()}/fd/{self.descriptor}"
        ip(
            f"link add eth0 type veth peer name {self.name} netns {os.getpid()}",
            f"address add {self.host}/24 dev eth0",
            "link set eth0 up",
            f"route add default via {SUBNET}.1",
        )
        route_loopback("eth0")

    def close(self):
        ip(f"link delete {self.name}")
        os.close(self.descriptor)

    @property
    def key(self):
        return self.env["AENV_API_KEY"]

    @property
    def is_up(self):
        return self.process is not None and self.process.poll() is None

    def slots(self):
        return inside(self.namespace, slots)

    def blank_layers(self):
        """The store cannot be read from here, and the cache's files are not counted anyway."""
        return set()

    def die(self):
        """As if its power were cut, but for its disk."""
        processes = self.processes(with_spares=True).values()
        with self.outlasting_workers():
            for how in signal.SIGSTOP, signal.SIGKILL:
                for process in processes:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process, how)
        self.process.wait()

    @contextlib.contextmanager
    def cut_off_from(self, port):
        """Its packets vanish, with no word to their sender."""
        chain = f"type filter hook output priority 0; tcp dport {port} drop;"
        subprocess.run([*self.wrapper, "nft", f"table ip cut {{ chain out {{ {chain} }}; }}"], check=True)
        try:
            yield
        finally:
            subprocess.run([*self.wrapper, "nft", "delete table ip cut"], check=True)


class Cluster(Server):
    """Stands in for one server."""

    def __init__(self, program, home, vmm, disk_export, postgres, s3, count):
        env = {"AENV_CATALOG": postgres.url, "AENV_API_KEY": f"e2b_{secrets.token_hex(20)}"}
        # The lab host's one emulated CPU can keep a node from its heartbeats for long.
        lease = 6 * LEASE_SECONDS if vmm == "firecracker" else LEASE_SECONDS
        env |= {"AENV_LEASE": f"{lease}s", "AENV_SPARES": "1", **minio.environment(s3, "cluster")}
        super().__init__(program, home, vmm, disk_export, env)
        self.postgres, self.s3 = postgres, s3
        self.env["AENV_DOMAIN"] = f"localhost:{self.port}"
        self.nodes = [Node(self, number) for number in range(count)]
        # So that the command line finds the balancer.
        for name, text in ("secrets/api-key", env["AENV_API_KEY"]), ("run/url", self.url):
            (home / name).parent.mkdir(parents=True)
            (home / name).write_text(text)
        servers = "".join(f"    server {node.name} {node.host}:{node.port}\n" for node in self.nodes)
        (home / "balancer").write_text(BALANCER.format(port=self.port) + servers)

    def each(self, work):
        with ThreadPoolExecutor(len(self.nodes)) as threads:
            return list(threads.map(work, [node for node in self.nodes if node.is_up]))

    def start(self, *flags):
        for node in self.nodes:
            if not node.is_up:
                node.launch(*flags)
        for node in self.nodes:
            node.wait_until_ready()
        self.wait_until_whole()

    def wait_until_whole(self):
        """Until each knows that all take work."""
        wait_until(
            lambda: all(self.states(node) == ["ready"] * len(self.nodes) for node in self.nodes), self.states
        )

    def states(self, asked=None):
        reply = (asked or self).api("GET", "/aenv/v1/nodes")
        return [node["state"] for node in reply.json] if reply.status == 200 else reply.json

    def stop(self, how=signal.SIGTERM):
        return min(self.each(lambda node: node.stop(how)), default=0)

    def reload(self):
        for node in self.nodes:
            if (self.home / "config.toml").exists():
                (node.home / "config.toml").write_text((self.home / "config.toml").read_text())
            node.reload()

    def owner(self, sandbox):
        """The node that runs its VM."""
        [owner] = [node for node in self.nodes if sandbox.sandbox_id in node.processes(with_spares=True)]
        return owner

    def others(self, node):
        return [other for other in self.nodes if other is not node]

    def settle(self):
        """And until no node holds on to what it has uploaded."""
        self.each(Node.settle)
        held = "SELECT id FROM sandboxes WHERE is_paused AND node IS NOT NULL"
        held += " UNION SELECT id FROM templates WHERE staged_on IS NOT NULL"
        wait_until(lambda: not self.postgres.ask(held), lambda: self.postgres.ask(held))

    def stored_bytes(self):
        self.settle()
        return sum(put.size for put in self.s3.seen("PUT", "/cluster/") if "/traces/" not in put.path)

    def catalog_bytes(self):
        return subprocess.check_output(["pg_dump", self.postgres.url])

    def drop_spares(self):
        self.each(Node.drop_spares)

    def slots(self):
        return [slot for node in self.nodes for slot in node.slots()]

    def processes(self, with_spares=False):
        return {role: pid for node in self.nodes for role, pid in node.processes(with_spares).items()}

    def memory_kib(self, field, role="serve"):
        return max(node.memory_kib(field, role) for node in self.nodes)

    def footprint(self):
        return dict(sum((Counter(node.footprint()) for node in self.nodes), Counter()))

    def wait_until_gone(self):
        for node in self.nodes:
            node.wait_until_gone()


@contextlib.contextmanager
def running(program, home, lane, s3, count=3):
    ip(f"link add {BRIDGE} type bridge", f"address add {SUBNET}.1/24 dev {BRIDGE}", f"link set {BRIDGE} up")
    route_loopback(BRIDGE)
    # Guests reach the world through this namespace, as through a router.
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    nat = f'type nat hook postrouting priority 100; ip saddr {SUBNET}.0/24 oifname "world" masquerade;'
    subprocess.run(["nft", f"table ip {BRIDGE} {{ chain out {{ {nat} }}; }}"], check=True)
    with contextlib.ExitStack() as stack:
        stack.callback(subprocess.run, ["nft", f"delete table ip {BRIDGE}"], check=True)
        stack.callback(ip, f"link delete {BRIDGE}")
        cluster = Cluster(program, home, *lane, stack.enter_context(Postgres()), s3, count)
        for node in cluster.nodes:
            stack.callback(node.close)
        cluster.process = stack.enter_context(subprocess.Popen(["haproxy", "-q", "-f", home / "balancer"]))
        stack.callback(cluster.process.kill)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
        cluster.wait_until_gone()
