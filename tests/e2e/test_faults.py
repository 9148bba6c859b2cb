"""Nothing that was acknowledged is lost, and nothing is left behind, whatever fails."""

import contextlib
import json
import os
import re
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import minio
import pytest
import stacks
from faults import Trial
from harness import SERVERS, Server, hold, run, slots, small_disk, wait_until
from images import entry, layer, layout
from model import Client
from projects import Project
from world import HOST_MIRROR

pytestmark = [pytest.mark.timeout(3 * 3600), pytest.mark.one_node]
KINDS = "sandbox.lifecycle.created", "sandbox.lifecycle.killed"


@pytest.fixture
def victim(server, s3, tools, tmp_path, tmp_path_factory):
    """Its disk can be filled, and its cache is small enough that guests do read from the store."""
    with small_disk(tmp_path, 1024) as home:
        env = minio.environment(s3, "faults") | {"AENV_CACHE_SIZE": "128MiB", "AENV_KEEP_PAUSED": "1s"}
        victim = Server(server.program, home, server.vmm, server.disk_export, env)
        victim.start()
        try:
            kit = layout(tmp_path_factory.mktemp("kit"), [layer(entry("kit", b"here"))])
            victim.cli("pull", f"oci:{kit}", "--name", "kit")
            sandbox = victim.create(victim.cli("pull", f"oci:{tools}", "--name", "tools"))
            hold(sandbox, 1)
            run(sandbox, "truncate -s 1M /steps; touch /log")
            sandbox.create_snapshot(name="origin")
            sandbox.kill()
            sandbox = stacks.start(victim, tmp_path_factory.mktemp("stack"), stacks.TALKING)
            sandbox.create_snapshot(name="services")
            sandbox.kill()
            yield victim
        finally:
            if victim.process.poll() is not None:
                victim.start()
            victim.stop()


@pytest.fixture
def receiver(world):
    """A webhook's server, at an address of this host's that the suite's servers have opened."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            receiver.events.add((event["sandbox_id"], event["type"]))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer((HOST_MIRROR, 0), Handler) as receiver:
        receiver.events, receiver.url = set(), f"http://{HOST_MIRROR}:{receiver.server_port}"
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield receiver
        receiver.shutdown()


def holdings(server):
    """After a collection."""
    server.drop_spares()
    wait_until(lambda: not slots())
    server.settle()
    for _ in range(2):
        server.cli("store", "gc", "--grace", "0")
    return server.footprint() | {"descriptors": descriptors(server)}


def stored(s3):
    """The size of each object. Traces grow with use, and chunks that a crash has left stay for an hour."""
    objects = (
        path for path in (s3.bucket / "faults").glob("*/*") if path.parent.name not in ("traces", "chunks")
    )
    return {
        f"{path.parent.name}/{path.name}": sum(
            part.stat().st_size for part in path.rglob("*") if part.is_file()
        )
        for path in objects
    }


def forget_what_lapses(server, s3, earlier):
    """Removes the roots that would lapse only after the test. `earlier` are the objects from before it."""
    server.reload()
    server.settle()
    for root in (s3.bucket / "faults/roots").iterdir():
        document = (root / "xl.meta").read_bytes()
        # It lasts for an hour. Its root has the name of its manifest, which a sandbox's root never has.
        is_own_manifest = (s3.bucket / "faults/manifests" / root.name).exists()
        is_warm_memory = is_own_manifest and b'"running_sandbox"' in document
        # A starting worker makes another base snapshot if the store answers late. It lasts for a week.
        is_base_snapshot = b'"holder":"blank","until":{' in document
        if is_warm_memory or (is_base_snapshot and f"roots/{root.name}" not in earlier):
            shutil.rmtree(root)


def descriptors(server):
    """Those that stay open. Periodic work, such as a check of the firewall, has others for a moment."""
    earlier = set(open_files(server))
    time.sleep(3)
    lasting = earlier & set(open_files(server))
    return Counter((role, re.sub("[0-9a-f]{4,}", "", target)) for role, _, target in lasting)


def open_files(server):
    """But for TCP connections, which are pooled."""
    connections = {f"socket:[{line.split()[9]}]" for line in Path("/proc/net/tcp").read_text().splitlines()}
    for role, pid in server.processes().items():
        for descriptor in Path(f"/proc/{pid}/fd").iterdir() if role in SERVERS else ():
            with contextlib.suppress(OSError):
                if (target := os.readlink(descriptor)) not in connections:
                    yield role, descriptor.name, target


@pytest.mark.heavy
def test_a_seeded_run_of_calls_and_faults(victim, receiver, s3, tools, pytestconfig, soak, tmp_path_factory):
    is_nested = victim.vmm == "firecracker"
    operations = pytestconfig.getoption("--operations") or (5000 if soak and not is_nested else 0)
    operations, every = (operations, 25) if operations else (48, 4)
    neighbour = Project(victim)
    neighbour.cli("pull", f"oci:{tools}", "--name", "tools")
    seed, directory = pytestconfig.getoption("--fault-seed"), tmp_path_factory.mktemp("images")
    trial = Trial(victim, s3, seed, neighbour, directory, has_long_outage=operations >= 5000)
    clients = [Client(trial, f"client{number}") for number in range(3)]
    # Only the worker that has started a helper waits for it, and the run ends with another worker.
    victim.reload()
    before, objects = holdings(victim), stored(s3)
    victim.cli("volume", "create", "shared")
    hook = {"name": "all", "url": receiver.url, "events": list(KINDS), "signatureSecret": "sesame"}
    webhook = victim.api("POST", "/events/webhooks", hook).json["id"]

    with ThreadPoolExecutor(len(clients) + 1) as pool:
        jobs = [pool.submit(trial.work, client, operations, every) for client in clients]
        for job in as_completed([*jobs, pool.submit(trial.disturb, operations // every, every)]):
            job.result()
        list(pool.map(Client.finish, clients))
    print(f"{trial.operations} operations and {trial.faults} faults: {dict(trial.count)}")
    assert trial.operations >= operations and trial.faults == operations // every
    kinds = "roll_back", "append", "doze", "pause_job", "stack", "services", "diff", "share"
    assert all(trial.count[kind] for kind in kinds)
    for client in clients:
        assert all(
            victim.cli("volume", "cat", "shared", f"{name}/done") == "one\ntwo" for name in client.shared
        )
    owed = {(sandbox, kind) for client in clients for sandbox in client.ended for kind in KINDS}
    wait_until(lambda: owed <= receiver.events, lambda: owed - receiver.events, patience=900)
    victim.cli("volume", "delete", "shared")
    victim.api("DELETE", f"/events/webhooks/{webhook}")

    # What a call made whose reply was cut off.
    victim.kill_all()
    for template in victim.api("GET", "/aenv/v1/templates").json:
        if not template["names"]:
            victim.api("DELETE", f"/templates/{template['templateID']}")
    forget_what_lapses(victim, s3, objects)
    # A cached conversion may have gone. The check that follows finds any loss of what is needed.
    wait_until(
        lambda: holdings(victim) == before and stored(s3).items() <= objects.items(),
        lambda: (before, holdings(victim), dict(stored(s3).items() - objects.items())),
    )
    victim.cli("store", "check", "--deep")
    if operations >= 5000:
        # What a capture staged before it was cut short stays for ten minutes.
        wait_until(lambda: not list((victim.home / "staging").glob("*/*")), patience=1800)


@pytest.mark.slow
@pytest.mark.vmm_neutral
def test_the_servers_memory_is_flat_over_a_thousand_pauses(server, sandbox):
    def memory_after(cycles):
        for _ in range(cycles):
            sandbox.pause()
            sandbox.connect(timeout=3600)
        server.settle()
        return [server.memory_kib("RssAnon", role) for role in ("serve", "volume-server")]

    # Caches and pools of threads, which have a fixed size, fill first.
    warm, samples = memory_after(700), [memory_after(250) for _ in range(2)]
    print(f"KiB of the server and the volume server: {warm}, then {samples}")
    for before, after in zip(warm, samples[-1], strict=True):
        assert after < before + 2048
