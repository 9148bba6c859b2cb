"""What is left when a sandbox is lost, and when the catalog fails in the middle of a change."""

import contextlib
import json
import os
import signal
import sqlite3

import pytest
from harness import hold, run, wait_until

pytestmark = [pytest.mark.one_node, pytest.mark.vmm_neutral]


@contextlib.contextmanager
def failing(server, *triggers):
    with contextlib.closing(sqlite3.connect(server.home / "catalog/catalog.db", timeout=60)) as catalog:
        for number, trigger in enumerate(triggers):
            catalog.execute(
                f"CREATE TRIGGER fault{number} {trigger} BEGIN SELECT RAISE(FAIL, 'injected'); END"
            )
        try:
            yield catalog
        finally:
            for number in range(len(triggers)):
                catalog.execute(f"DROP TRIGGER fault{number}")


def commit_after_all(catalog, state, **fields):
    """As when a change times out, and reaches the database all the same."""
    change = "UPDATE sandboxes SET is_paused = ?, record = json_set(record, '$.state', json(?))"
    with catalog:
        catalog.execute(change, [state == "paused", json.dumps({state: fields})])


def test_a_lost_sandbox_names_its_last_capture_or_else_its_template(server, sandbox):
    fresh = server.create("tools")
    hold(sandbox)
    run(sandbox, "probe ask paused")
    sandbox.pause()
    run(sandbox.connect(), "probe ask later")
    for own in sandbox, fresh:
        os.kill(server.processes()[own.sandbox_id], signal.SIGKILL)
    assert (
        server.ending(fresh)["lastSnapshotID"]
        == server.api("GET", "/aenv/v1/templates/tools").json["templateID"]
    )
    rescued = server.ending(sandbox)["lastSnapshotID"]
    server.cli("store", "gc", "--grace", "0")
    assert run(server.create(rescued), "probe ask notes") == "paused"
    server.cli("snapshot", "rm", rescued)


def test_a_sandbox_that_is_lost_to_damaged_memory_keeps_its_disk(server, sandbox):
    hold(sandbox, 32)
    run(sandbox, "echo kept > /file; sync")
    sandbox.pause()
    memory = json.loads(server.manifest_file(sandbox.sandbox_id).read_text())["memory"]
    with (server.home / "store/layers" / memory["layers"][-1]).open("r+b") as layer:
        # Most of the layer is the noise that the probe holds.
        middle = os.fstat(layer.fileno()).st_size // 2
        os.pwrite(layer.fileno(), bytes([os.pread(layer.fileno(), 1, middle)[0] ^ 1]), middle)
    sandbox.connect()
    with pytest.raises(Exception, match="."):
        run(sandbox, "probe ask sum")
    ending = server.ending(sandbox)
    assert ending["reason"] == "lost"
    assert run(server.create(ending["lastSnapshotID"]), "cat /file; pidof probe || true") == "kept"
    server.kill_all()
    server.cli("snapshot", "rm", ending["lastSnapshotID"])
    server.cli("store", "gc", "--grace", "0")


@pytest.mark.parametrize("how", ["reload", "crash"])
def test_a_pause_that_fails_but_commits_does_not_cost_the_guest_its_later_work(server, sandbox, how):
    hold(sandbox)
    repair = "BEFORE UPDATE OF record ON sandboxes WHEN NOT NEW.is_paused"
    with failing(server, "BEFORE INSERT ON events", repair) as catalog:
        assert server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause").status == 500
        commit_after_all(catalog, "paused", since="2026-01-01T00:00:00Z", kept="everything")
        assert server.describe(sandbox)["state"] == "paused"
        run(sandbox, "probe ask later")
        if how == "reload":
            server.reload()
        else:
            server.stop(signal.SIGKILL)
            server.start()
    wait_until(
        lambda: server.describe(sandbox)["state"] == "running" or sandbox.sandbox_id not in server.processes()
    )
    assert run(sandbox.connect(), "probe ask notes") == "later"


def test_a_resume_that_fails_but_commits_leaves_the_pause_whole_after_a_crash(server, sandbox):
    hold(sandbox)
    run(sandbox, "probe ask kept")
    sandbox.pause()
    repair = "BEFORE UPDATE OF record ON sandboxes WHEN NEW.is_paused"
    with failing(server, "BEFORE INSERT ON events", repair) as catalog:
        assert server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/connect", {"timeout": 600}).status == 500
        commit_after_all(catalog, "running", deadline="2999-01-01T00:00:00Z")
        assert server.describe(sandbox)["state"] == "running"
        server.stop(signal.SIGKILL)
    server.start()
    assert run(sandbox.connect(), "probe ask notes") == "kept"


def test_a_kill_that_the_catalog_refuses_answers_and_is_recorded_once_it_can_be(server, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    with failing(server, "BEFORE INSERT ON endings"):
        for _ in range(2):
            reply = server.api("DELETE", path)
            assert (reply.status, "not recorded yet" in reply.json["message"]) == (503, True)
        assert sandbox.sandbox_id not in server.processes()
        assert server.api("POST", f"{path}/pause").json["reason"] == "killed"
    assert server.ending(sandbox)["reason"] == "killed"


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_kill_that_the_catalog_refuses_outlasts_a_crash(server, sandbox, is_paused):
    if is_paused:
        sandbox.pause()
    with failing(server, "BEFORE INSERT ON endings"):
        assert server.api("DELETE", f"/sandboxes/{sandbox.sandbox_id}").status == 503
        server.stop(signal.SIGKILL)
    server.start()
    assert server.ending(sandbox)["reason"] == "killed"
    wait_until(lambda: not list((server.home / "run/unrecorded-1").iterdir()))
