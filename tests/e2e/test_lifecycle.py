"""Deadlines, retention, captures of the disk alone, repeated requests, logs and metrics."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from e2b import GuestUnresponsiveException, Sandbox, SandboxException
from harness import fork, hold, run, wait_until
from neighbours import freeze_agent


def detail(server, sandbox):
    return server.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json


def test_a_capture_of_the_disk_alone_keeps_unsynced_files_and_no_process(server, sandbox):
    hold(sandbox)
    run(sandbox, "probe ask before; echo one > /file; echo '192.0.2.1 mine' >> /etc/hosts")
    snapshot = sandbox.create_snapshot(mode="filesystem").snapshot_id
    assert run(sandbox, "echo two >> /file; probe ask notes") == "before", "it runs on, and can write"

    # A later capture of its memory must still have the pages that changed before.
    sandbox.pause()
    assert run(sandbox.connect(), "probe ask notes; echo three >> /file") == "before"
    sandbox.pause(keep_memory=False)
    assert detail(server, sandbox)["pauseMode"] == "filesystem"
    look = "cat /file; tail -1 /etc/hosts; pidof probe || true"
    assert run(sandbox.connect(), look).split() == ["one", "two", "three", "192.0.2.1", "mine"]
    assert run(Sandbox.create(snapshot), look).split() == ["one", "192.0.2.1", "mine"]
    reply = server.api("POST", "/v2/sandboxes", {"templateID": snapshot, "diskSizeMB": 100})
    assert reply.status == 400 and "a disk of 20480 MiB" in reply.json["message"]


@pytest.mark.vmm_neutral
def test_a_deadline_kills_or_pauses(server):
    killed, paused = Sandbox.create("tools"), Sandbox.create("tools", lifecycle={"on_timeout": "pause"})
    request = {"templateID": "tools", "autoPause": True, "autoPauseMemory": False}
    rebooted = Sandbox.connect(server.api("POST", "/v2/sandboxes", request).json["sandboxID"])
    for sandbox in killed, paused, rebooted:
        sandbox.files.write("/file", "kept")
        sandbox.set_timeout(1)
    modes = ["filesystem", "full"]
    wait_until(lambda: [box.get("pauseMode") for box in server.api("GET", "/v2/sandboxes").json] == modes)
    with pytest.raises(SandboxException, match="is paused"):
        paused.create_snapshot(mode="filesystem")
    assert [sandbox.connect().files.read("/file") for sandbox in (paused, rebooted)] == ["kept"] * 2


@pytest.mark.vmm_neutral
def test_long_timeouts_and_the_first_versions_routes(server):
    def post(route, body):
        return server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/{route}", body).status

    def days_left():
        return round((sandbox.get_info().end_at - datetime.now(UTC)) / timedelta(days=1))

    sandbox = Sandbox.create("tools", timeout=7 * 86400)
    assert (post("refreshes", {"duration": 60}), days_left()) == (204, 7)
    assert (post("refreshes", {"duration": 2**32 - 1}), days_left()) == (204, 49710)
    assert (post("timeout", {"timeout": 86400}), days_left()) == (204, 1)
    assert [post(route, {}) for route in ("resume", "pause", "refreshes")] == [409, 204, 404]
    assert (post("resume", {"timeout": 2 * 86400}), days_left()) == (201, 2)


@pytest.mark.vmm_neutral
def test_a_paused_sandbox_goes_when_its_retention_ends(server, sandbox):
    sandbox.set_paused_retention(3600)
    assert detail(server, sandbox)["expiresAt"] is None
    (kept,) = fork(sandbox)
    sandbox.pause(), kept.pause()
    left = datetime.fromisoformat(detail(server, kept)["expiresAt"]) - datetime.now(UTC)
    assert timedelta(minutes=50) < left <= timedelta(hours=1)

    retention = f"/sandboxes/{sandbox.sandbox_id}/paused-retention"
    assert server.api("PUT", retention, {"pausedRetentionSeconds": 1}).status == 204
    wait_until(lambda: detail(server, sandbox).get("code") == 404)
    kept.set_paused_retention(None)
    assert detail(server, kept)["expiresAt"] is None


@pytest.mark.vmm_neutral
def test_a_request_with_an_idempotency_key_runs_once(server):
    def post(path, body, key):
        return server.api("POST", path, body, headers={"Idempotency-Key": key})

    assert post("/v2/sandboxes", {"templateID": "missing"}, "create").status == 404, "which frees the key"
    with ThreadPoolExecutor(3) as pool:
        replies = list(
            pool.map(lambda _: post("/v2/sandboxes", {"templateID": "tools"}, "create").json, range(3))
        )
    assert replies[0] == replies[1] == replies[2]
    server.stop(signal.SIGKILL)
    server.start()
    assert post("/v2/sandboxes", b'{ "templateID":"tools" }', "create").json == replies[0]
    other = post("/v2/sandboxes", {"templateID": "tools", "timeout": 9}, "create")
    assert (other.status, other.json["error_code"]) == (422, "idempotency_request_mismatch")

    for route in "fork", "snapshots":
        first, second = (post(f"/sandboxes/{replies[0]['sandboxID']}/{route}", {}, route) for _ in range(2))
        assert (first.status, first.json) == (201, second.json)
    assert len(server.api("GET", "/v2/sandboxes").json) == 2


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_a_pause_that_needs_the_agent_is_refused_while_it_is_stuck(server, sandbox):
    vmm = server.processes()[sandbox.sandbox_id]
    os.kill(vmm, signal.SIGSTOP)
    with ThreadPoolExecutor(2) as pool:
        bodies = [{"requireHealthyGuest": True}, {"memory": False}]
        replies = pool.map(
            lambda body: server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", body), bodies
        )
        assert [reply.status for reply in replies] == [503, 503]
    os.kill(vmm, signal.SIGCONT)
    assert run(sandbox, "echo alive") == "alive"


@pytest.mark.vmm_neutral
def test_logs(server, sandbox):
    def messages(of, query=""):
        entries = server.api("GET", f"/v2/sandboxes/{of.sandbox_id}/logs?{query}").json["logs"]
        return [entry["message"].split(": ")[-1] for entry in entries]

    run(sandbox, "true")
    sandbox.pause()
    assert messages(sandbox) == ["created", "paused"]
    whole = ["created", "/bin/bash -l -c true", "exit status 0", "paused", "resumed"]
    assert messages(sandbox.connect()) == whole
    assert messages(sandbox, "direction=backward&limit=2") == ["resumed", "paused"]
    assert (messages(sandbox, "search=exit"), messages(sandbox, "level=warn")) == (["exit status 0"], [])

    lines = server.api("GET", f"/sandboxes/{sandbox.sandbox_id}/logs").json["logs"]
    assert json.loads(lines[0]["line"]) == {"level": "info", "logger": "server", "message": "created"}
    last = int(datetime.fromisoformat(lines[-1]["timestamp"]).timestamp() * 1000)
    assert messages(sandbox, f"cursor={last - 1}") == ["resumed"]
    assert messages(*fork(sandbox)) == ["created"], "not its parent's"


@pytest.mark.vmm_neutral
def test_metrics_follow_what_the_guest_uses(server, sandbox):
    before = sandbox.get_metrics()[-1]
    hold(sandbox, 32)
    run(sandbox, "probe fill /file 16 1; sync")
    history = wait_until(lambda: len(samples := sandbox.get_metrics()) > 1 and samples)
    assert 30 <= history[-1].mem_used - before.mem_used >> 20 < 64 and 900 < before.mem_total >> 20 < 1024
    assert 16 <= history[-1].disk_used - before.disk_used >> 20 < 20 and 19 <= before.disk_total >> 30 <= 20
    assert 0 < history[0].cpu_used_pct <= 100
    assert sandbox.get_metrics(end=datetime.now(UTC) - timedelta(hours=1)) == []

    latest = server.api("GET", f"/sandboxes/metrics?sandbox_ids={sandbox.sandbox_id},gone").json["sandboxes"]
    assert list(latest) == [sandbox.sandbox_id]
    sandbox.pause()
    assert sandbox.get_metrics() == [] and sandbox.get_info().state == "paused"


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_a_sandbox_whose_agent_was_stuck_at_its_pause_says_so_and_starts_from_its_disk(server, sandbox):
    run(sandbox, "echo kept >/file; sync")
    freeze_agent(server, sandbox, 9999)
    sandbox.pause()
    assert server.describe(sandbox)["envdUnresponsiveAtPause"]
    with pytest.raises(GuestUnresponsiveException, match="memory=false"):
        sandbox.connect()
    assert run(sandbox.connect(on_resume="reboot"), "cat /file") == "kept"
    assert not server.describe(sandbox)["envdUnresponsiveAtPause"]


@pytest.mark.vmm_neutral
def test_an_sdk_starts_the_mcp_gateway_that_its_template_has(server, sandbox):
    sandbox.files.write("/bin/mcp-gateway", '#!/bin/sh\necho "$@" >/arguments')
    run(sandbox, "chmod +x /bin/mcp-gateway")
    template = sandbox.create_snapshot().snapshot_id
    assert run(server.create(template, mcp={"time": {}}), "cat /arguments") == '--config {"time": {}}'
    server.cli("template", "delete", template)
