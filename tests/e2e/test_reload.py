"""A reload is invisible to clients."""

import contextlib
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest
from harness import free_port, hold, run, start, wait_until

pytestmark = [pytest.mark.one_node, pytest.mark.vmm_neutral]


def test_a_command_outlasts_two_reloads_and_its_worker_then_exits(server, sandbox):
    first = server.workers()[-1]
    script = "echo started; until [ -e /done ]; do sleep 0.2; done; echo finished"
    with contextlib.closing(HTTPConnection(server.host, server.port)) as idle:
        idle.request("GET", "/health")
        idle.getresponse().read()
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(
                server.cli, "exec", "-n", sandbox.sandbox_id, "sh", "-c", f"touch /up; {script}"
            )
            wait_until(lambda: sandbox.files.exists("/up"))
            try:
                server.reload()
                process, _ = start(sandbox, script)
                server.reload()
                assert first in server.workers()
            finally:
                sandbox.files.write("/done", "")
        assert running.result().split() == process.wait().stdout.split() == ["started", "finished"]

        idle.request("GET", f"/sandboxes/{sandbox.sandbox_id}", headers={"X-API-KEY": server.key})
        reply = idle.getresponse()
        assert (reply.status, reply.headers["Connection"]) == (200, "close")
    wait_until(lambda: first not in server.workers())


def test_a_stream_of_the_old_worker_keeps_its_sandbox_awake_and_ends_with_it(server):
    sandbox = server.create("tools")
    process, _ = start(sandbox, "probe hold 0")
    server.reload()
    sleeper = server.create("tools")
    for own in sandbox, sleeper:
        server.client.set_idle(own.sandbox_id, 1)
    for _ in range(2):
        wait_until(lambda: server.describe(sleeper).get("asleep"))
        run(sleeper, "true")
    assert not server.describe(sandbox).get("asleep")
    sandbox.kill()
    with pytest.raises(Exception, match="killed|not found|ended|closed"):
        process.wait()


def test_no_call_fails_however_it_meets_a_reload(server, sandbox):
    def repeat(call):
        count = 0
        while not is_over.is_set() or count == 0:
            call()
            count += 1

    def cycle():
        own = server.create("tools")
        own.pause()
        assert run(own.connect(), "echo back") == "back"
        (child,) = own.fork(count=1, timeout=3600)
        assert child.kill() and own.kill()

    def extend():
        assert server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/timeout", {"timeout": 3600}).status == 204

    is_over = threading.Event()
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(repeat, call) for call in (cycle, extend, lambda: run(sandbox, "true"))]
        try:
            for _ in range(8):
                server.reload()
        finally:
            is_over.set()
    for job in jobs:
        job.result()


def test_an_unreadable_manifest_stops_no_reload_and_no_start(server, sandbox):
    hold(sandbox)
    run(sandbox, "probe ask kept")
    sandbox.pause()
    manifest = server.manifest_file(sandbox.sandbox_id)
    sandbox.connect()
    whole = manifest.read_bytes()
    manifest.write_text("{")
    try:
        server.reload()
        server.stop(signal.SIGKILL)
        server.start()
        sandbox.pause()
        assert run(sandbox.connect(), "probe ask notes") == "kept"
    finally:
        manifest.write_bytes(whole)


def test_a_reload_moves_to_a_new_address_and_one_that_is_taken_changes_nothing(server, tmp_path):
    def answers(host, port):
        with contextlib.suppress(ConnectionError), socket.create_connection((host, port)) as connection:
            connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            return b" 204 " in connection.recv(100)

    settings, log, port = server.home / "config.toml", tmp_path / "log", free_port()
    server.stop()
    try:
        settings.write_text(f'listen = "127.0.0.1:{port}"')
        with log.open("w") as stderr:
            server.launch(stderr=stderr, listens=False)
        wait_until(lambda: answers("127.0.0.1", port))
        with socket.create_server(("127.0.0.1", 0)) as taken:
            settings.write_text(f'listen = "127.0.0.1:{taken.getsockname()[1]}"')
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: "not reloading: cannot listen" in log.read_text())
        assert answers("127.0.0.1", port) and not answers("127.0.0.2", port)
        settings.write_text(f'listen = "0.0.0.0:{port}"')
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: answers("127.0.0.2", port))
    finally:
        settings.unlink()
        server.stop()
        server.start()
