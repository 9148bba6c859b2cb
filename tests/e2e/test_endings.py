"""Why a sandbox ended, and that any can be ended."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
from e2b import NotFoundException, Sandbox, SandboxException
from harness import Server, filled, hold, run, small_disk, wait_until
from projects import project

MIB = 1 << 20


def later(sandbox, command):
    run(sandbox, f"(sleep 1; {command}) > /dev/null 2>&1 &")


@pytest.mark.heavy
def test_each_reason_is_kept_and_told_to_a_late_caller(server):
    def listed(**query):
        query["metadata"] = urlencode({"job": "reasons"})
        return server.api("GET", f"/aenv/v1/sandboxes?{urlencode(query)}")

    ways = {
        "killed": lambda sandbox: sandbox.kill(),
        "timeout": lambda sandbox: sandbox.set_timeout(1),
        "guest_crash": lambda sandbox: later(sandbox, "echo c > /proc/sysrq-trigger"),
        "lost": lambda sandbox: os.kill(server.processes()[sandbox.sandbox_id], signal.SIGKILL),
    }
    *doomed, alive = (
        Sandbox.create("tools", timeout=3600, metadata={"job": "reasons", "way": way})
        for way in [*ways, "none"]
    )
    # As `pkill qemu` would. The VMM must not exit as if its guest had asked.
    os.kill(server.processes()[alive.sandbox_id], signal.SIGTERM)
    for sandbox, end in zip(doomed, ways.values(), strict=True):
        end(sandbox)
    for sandbox, reason in zip(doomed, ways, strict=True):
        ending = server.ending(sandbox)
        assert ending["reason"] == reason, ending
        assert server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause").json["reason"] == reason
        with pytest.raises(SandboxException, match=f"reason: {reason}"):
            run(sandbox, "true")
        with pytest.raises(NotFoundException):
            sandbox.connect()

    assert [own["metadata"]["way"] for own in listed(reason="Lost,timeout").json] == ["lost", "timeout"]
    assert [own["sandboxID"] for own in listed(state="running").json] == [alive.sandbox_id]
    first = listed(limit=3, order="asc")
    both = first.json + listed(order="asc", nextToken=first.headers["X-Next-Token"]).json
    assert [own.get("reason") for own in both] == [*ways, None]
    assert json.loads(server.cli("ls", "--all", "--metadata", "job=reasons")) == both[::-1]
    assert "guest_crash" in server.cli("ls", "--all", "--output", "table")
    assert "use killed or" in listed(reason="boredom").json["message"]
    with project(server) as other:
        assert other.api("GET", "/aenv/v1/sandboxes").json == []
        assert "reason" not in other.api("GET", f"/aenv/v1/sandboxes/{doomed[0].sandbox_id}").json


@pytest.mark.heavy
def test_a_guest_with_no_process_to_kill_for_memory_ends_for_that_reason(server):
    sandbox = Sandbox.create("tools", timeout=3600, memory_mb=256, request_timeout=600)
    later(sandbox, "echo -1000 > /proc/self/oom_score_adj; exec tail /dev/zero")
    assert server.ending(sandbox)["reason"] == "guest_out_of_memory"


@pytest.mark.vmm_neutral
def test_an_ending_is_forgotten_in_its_time(server, sandbox):
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.kill()
    assert server.ending(sandbox)["reason"] == "killed"
    with server.reloaded_with("keep-ended = '1s'"):
        wait_until(lambda: server.api("GET", f"/aenv/v1/sandboxes/{sandbox.sandbox_id}").status == 404)
    nodes = {node.id: node for node in server.client.tree("tools").nodes}
    founder = nodes[nodes[snapshot].parent_id]
    assert (founder.id, founder.kind, nodes[founder.parent_id].kind) == (
        sandbox.sandbox_id,
        "gone",
        "template",
    )


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("stuck", "verb"), [("vmm", "pause"), ("volume-server", "pause"), ("volume-server", "resume")]
)
@pytest.mark.one_node
@pytest.mark.long
def test_a_sandbox_that_is_stuck_in_a_transition_can_be_deleted(server, sandbox, stuck, verb):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    sandbox.pause()
    wait_until(lambda: sandbox.sandbox_id not in server.processes())
    if verb == "pause":
        # With nothing to flush, a pause reaches the memory's file, whose attributes a read has made stale.
        sandbox.connect()
        with (server.home / "run/vms" / sandbox.sandbox_id / "memory").open("rb") as memory:
            os.pread(memory.fileno(), 1, 900 * MIB)
    process = server.processes()[sandbox.sandbox_id if stuck == "vmm" else stuck]
    os.kill(process, signal.SIGSTOP)
    with ThreadPoolExecutor(3) as pool:
        try:
            calls = [pool.submit(server.api, "POST", f"{path}/{verb}") for _ in range(2)]
            with pytest.raises(TimeoutError):
                calls[0].result(2)
            assert pool.submit(server.api, "DELETE", path).result(120).status == 204
        finally:
            if stuck != "vmm":
                os.kill(process, signal.SIGCONT)
    assert [call.result().status for call in calls] == [404, 404]
    assert server.api("GET", path).status == 404


@pytest.mark.heavy
@pytest.mark.one_node
def test_a_pause_on_a_full_disk_fails_and_the_guest_runs_on(server, tools, tmp_path):
    with small_disk(tmp_path, 768) as home:
        small = Server(server.program, home, server.vmm, server.disk_export)
        small.start()
        try:
            sandbox = small.create(small.cli("pull", f"oci:{tools}"))
            hold(sandbox, 48)
            memory = run(sandbox, "probe ask sum")
            # Room to begin, and then none at all.
            for room in 80 * MIB, 0:
                small.settle()
                with filled(home, but=room):
                    reply = small.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause")
                    assert reply.status == 500, reply
                    assert run(sandbox, f"probe ask {room}; probe ask sum") == memory
            assert "disk is full" in reply.json["message"]
            sandbox.pause()
            assert run(sandbox.connect(), "probe ask notes; echo; probe ask sum") == f"{80 * MIB} 0\n{memory}"
            with filled(home):
                assert sandbox.kill()
        finally:
            small.stop()
