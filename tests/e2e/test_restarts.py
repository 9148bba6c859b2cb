"""What outlives the server."""

import contextlib
import ctypes
import itertools
import mmap
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import Sandbox
from harness import CAN_RESEND, SERVERS, fork, hold, run, wait_until

pytestmark = pytest.mark.one_node
MIB = 1 << 20


@pytest.mark.heavy
def test_a_shutdown_keeps_running_and_paused_sandboxes_and_snapshots(server, sandbox):
    hold(sandbox)
    run(sandbox, "probe ask snapshot")
    snapshot = sandbox.create_snapshot().snapshot_id
    paused = Sandbox.create(snapshot)
    run(paused, "probe ask paused")
    paused.pause()
    run(sandbox, "probe ask running")

    # As `pkill aenv` would.
    os.kill(server.processes()["volume-server"], signal.SIGTERM)
    assert server.stop() == 0
    server.wait_until_gone()
    server.start()

    assert run(sandbox, "probe ask notes") == "snapshot running", "it wakes on its next call"
    assert not paused.is_running()
    assert run(paused.connect(), "probe ask notes") == "snapshot paused"
    assert run(Sandbox.create(snapshot), "probe ask notes") == "snapshot"


@pytest.mark.vmm_neutral
def test_a_shutdown_stops_the_clock_of_a_sleeping_sandbox(server):
    sleeper = server.create("tools", metadata={"aenv.idle": "1"})
    wait_until(lambda: server.describe(sleeper).get("asleep"))
    assert server.stop() == 0
    server.wait_until_gone()
    server.start()
    assert server.describe(sleeper)["state"] == "paused", "it has time left, and no deadline"
    assert run(sleeper, "echo awake") == "awake"


@pytest.mark.vmm_neutral
def test_a_new_worker_finds_the_base_snapshots_in_the_store(server):
    server.settle()
    before = server.blank_layers()
    server.reload()
    server.settle()
    assert before and server.blank_layers() == before


def test_a_reload_and_a_crash_leave_the_same_vm_running(server, sandbox):
    hold(sandbox)
    run(sandbox, "probe ask one && echo one > /file && sync")
    sandbox.create_snapshot()
    # A template that has become hot has a VM of its own for a moment.
    before = wait_until(lambda: len(processes := server.processes()) == len(SERVERS) + 1 and processes)

    server.reload()
    run(sandbox, "probe ask two")
    assert server.processes() == {**before, "serve": server.workers()[-1]} != before

    server.stop(signal.SIGKILL)
    server.start()
    assert server.processes() == {**before, "supervisor": server.process.pid, "serve": server.workers()[0]}
    sandbox.pause()
    assert (
        run(sandbox.connect(), "probe ask notes; echo 3 > /proc/sys/vm/drop_caches; cat /file")
        == "one twoone"
    )


@pytest.mark.vmm_neutral
@pytest.mark.one_node
def test_no_signal_is_lost_or_fatal_during_a_reload_and_bad_settings_prevent_one(server, sandbox, tmp_path):
    log, settings = tmp_path / "log", server.home / "config.toml"
    server.stop()
    try:
        with log.open("w") as stderr:
            server.start(stderr=stderr)
        settings.write_text("domain = 'a.test'\ntls-cert = 'none.pem'\ntls-key = 'none.pem'")
        assert "none.pem" in server.try_cli("serve", "--check").stderr
        settings.write_text("spares = 'many'")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "line 1, spares" in log.read_text())
        run(sandbox, "echo kept > /dev/shm/note")

        settings.unlink()
        while log.read_text().count("reloading;") < 3:
            assert server.process.poll() is None
            server.process.send_signal(signal.SIGHUP)
            time.sleep(0.001)
        assert server.stop() == 0 and sandbox.sandbox_id not in server.processes()
    finally:
        settings.unlink(missing_ok=True)
        server.stop()
        server.start()
    assert run(sandbox, "cat /dev/shm/note") == "kept"


@pytest.mark.heavy
def test_a_deadline_and_a_token_outlive_a_crash_and_a_vm_that_died_meanwhile_is_lost(server, sandbox):
    doomed, path = Sandbox.create("tools", timeout=3600), f"/sandboxes/{sandbox.sandbox_id}"
    before, vmm = server.api("GET", path).json, server.processes()[doomed.sandbox_id]
    server.stop(signal.SIGKILL)
    os.kill(vmm, signal.SIGKILL)
    wait_until(lambda: doomed.sandbox_id not in server.processes())
    server.start()
    assert server.api("GET", path).json == before and server.ending(doomed)["reason"] == "lost"
    run(sandbox, "(sleep 1; echo c > /proc/sysrq-trigger) > /dev/null 2>&1 &")
    assert server.ending(sandbox)["reason"] == "guest_crash", "its console was adopted too"


@pytest.mark.skipif(not CAN_RESEND, reason="a takeover needs Linux 6.9")
def test_a_guest_writes_on_through_the_deaths_of_volume_servers(server, sandbox):
    hold(sandbox, 4)
    memory = run(sandbox, "probe ask sum")
    sandbox.pause()
    sandbox.connect()
    # Each file is flushed, and its sum is taken from the guest's cache.
    loop = "n=0; until [ -e /stop ]; do n=$((n+1)); probe fill /f$n 1 $n; probe sum /f$n; sync; done; echo $n"
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(run, sandbox, f"set -e; {loop}", timeout=0, request_timeout=0)
        for role in "volume-server", "volume-keeper", "volume-server", "volume-server":
            drafted = server.storage()["unsealedBytes"]
            wait_until(lambda drafted=drafted: server.storage()["unsealedBytes"] > drafted + (1 << 20))
            server.kill_helper(role)
            time.sleep(0.5)
        run(sandbox, "touch /stop")
        *sums, count = writing.result().split()
    read_back = f"echo 3 > /proc/sys/vm/drop_caches; for n in $(seq {count}); do probe sum /f$n; done"
    for guest in sandbox, *fork(sandbox):
        assert run(guest, f"{read_back}; probe ask sum", timeout=0).split() == [*sums, memory]


@pytest.mark.skipif(not CAN_RESEND, reason="a takeover needs Linux 6.9")
@pytest.mark.heavy
def test_no_request_fails_because_its_volume_server_dies_while_the_kernel_copies_it(server, sandbox):
    """The host writes the disk, because an emulated guest is too slow to keep large requests under way."""

    def write_and_read(offset):
        with mmap.mmap(-1, MIB) as written, mmap.mmap(-1, MIB) as read:
            while not finished.is_set():
                written[:] = os.urandom(16) * (MIB // 16)
                assert os.pwrite(disk, written, offset) == os.preadv(disk, [read], offset) == MIB
                assert read[:] == written[:]

    disk = os.open(server.home / "run/vms" / sandbox.sandbox_id / "disk", os.O_RDWR | os.O_DIRECT)
    finished = threading.Event()
    with open(disk), ThreadPoolExecutor(8) as pool:
        # The guest's filesystem has nothing this far in.
        clients = [pool.submit(write_and_read, (15_000 + number) * MIB) for number in range(8)]
        try:
            for _ in range(12):
                # A daemon takes commands only once it has taken over.
                server.storage()
                server.kill_helper("volume-server")
        finally:
            finished.set()
        for client in clients:
            client.result()
    assert run(sandbox, "echo alive") == "alive"


@contextlib.contextmanager
def suspended(pid):
    """SIGSTOP would not do: when a stopped process's parent dies, the kernel sends it SIGHUP."""
    ptrace, attach, detach = ctypes.CDLL(None).ptrace, 16, 17
    assert ptrace(attach, pid, None, None) == 0
    os.waitpid(pid, 0)
    try:
        yield
    finally:
        ptrace(detach, pid, None, None)


@pytest.mark.vmm_neutral
@pytest.mark.skipif(not CAN_RESEND, reason="a takeover needs Linux 6.9")
def test_a_server_stops_though_its_volume_server_dies_while_it_shuts_down(server):
    processes = server.processes()
    daemon = processes["volume-server"]
    with suspended(processes["volume-keeper"]):
        server.process.terminate()
        # The daemon has accepted the request to shut down, and waits for the FD holder.
        wait_until(lambda: Path(f"/proc/{daemon}/wchan").read_text().startswith("unix_stream"))
        server.kill_helper("volume-server")
    assert server.process.wait() == 0
    server.wait_until_gone()
    server.start()


@pytest.mark.heavy
def test_without_a_successor_running_sandboxes_are_lost_and_paused_ones_are_not(server, sandbox):
    sandbox.files.write("/file", "kept")
    sandbox.pause()
    (running,) = fork(sandbox)
    running.pause()
    manifest = server.manifest_file(running.sandbox_id)
    # The host has yet to write this back, and a VMM that exits waits for that.
    run(running.connect(), "dd if=/dev/zero of=/unflushed bs=4k count=1 oflag=direct")
    # As a power cut may leave it. The next server must start all the same.
    manifest.write_text("")
    helpers = [pid for role, pid in server.processes().items() if role.startswith("volume-")]
    (server.home / "run/url").unlink()

    for how, pid in itertools.product([signal.SIGSTOP, signal.SIGKILL], helpers):
        os.kill(pid, how)
    wait_until((server.home / "run/url").exists)
    server.wait_until_ready()

    assert server.ending(running)["reason"] == "lost"
    manifest.unlink()
    assert sandbox.connect().files.read("/file") == "kept"


@pytest.mark.vmm_neutral
def test_a_server_whose_log_is_closed_still_stops_in_order(server):
    server.stop()
    server.start(stderr=subprocess.PIPE)
    server.process.stderr.close()
    assert server.stop(signal.SIGINT) == 0
    server.wait_until_gone()
    server.start()


@pytest.mark.vmm_neutral
def test_a_second_server_is_kept_out_of_the_home(server):
    assert "another server uses" in server.refusal("serve", "--listen", "127.0.0.1:0")
