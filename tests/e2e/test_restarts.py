"""What outlives the server."""

import os
import signal
import socket
import subprocess

import pytest
from e2b import Sandbox
from harness import fork, hold, run, wait_until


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


def test_a_reload_and_a_crash_leave_the_same_vm_running(server, sandbox):
    hold(sandbox)
    run(sandbox, "probe ask one && echo one > /file && sync")
    sandbox.create_snapshot()
    # A template that has become hot has a VM of its own for a moment.
    before = wait_until(lambda: len(processes := server.processes()) == 3 and processes)

    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")
        connection.recv(1000)
        server.process.send_signal(signal.SIGHUP)
        assert connection.recv(1) == b"", "the old program is gone"
    server.wait_until_ready()
    run(sandbox, "probe ask two")
    assert server.processes() == before

    server.stop(signal.SIGKILL)
    server.start()
    assert server.processes() == {**before, "serve": server.process.pid}
    sandbox.pause()
    assert (
        run(sandbox.connect(), "probe ask notes; echo 3 > /proc/sys/vm/drop_caches; cat /file")
        == "one twoone"
    )


def test_a_paused_sandbox_outlives_the_volume_server(server, sandbox):
    sandbox.files.write("/file", "kept")
    sandbox.pause()
    (running,) = fork(sandbox)
    running.pause()
    manifest = server.manifest_file(running.sandbox_id)
    running.connect()
    # As a power cut may leave it. The next server must start all the same.
    manifest.write_text("")
    old = server.processes()["volume-server"]

    os.kill(old, signal.SIGKILL)
    wait_until(lambda: server.processes().get("volume-server", old) != old)
    server.wait_until_ready()

    assert not running.is_running()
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
