"""Going back in place, and the lineage that comes of it."""

import json

import aenv
import pytest
from e2b import Sandbox
from harness import fork, hold, run

STATE = "cat /file; probe ask notes"


def advance(sandbox, word):
    run(sandbox, f"echo -n {word}, >> /file; probe ask {word}")


@pytest.mark.heavy
def test_a_rollback_restores_memory_and_disk_under_the_same_id_and_tokens(server):
    sandbox = server.create("tools", envs={"OWN": "kept"}, network={"allow_public_traffic": False})
    hold(sandbox)
    advance(sandbox, "one")
    snapshot, before = sandbox.create_snapshot(), server.describe(sandbox)
    advance(sandbox, "two")
    server.cli("rollback", sandbox.sandbox_id[:12], snapshot.snapshot_id[:12])
    assert run(sandbox, f"{STATE}; echo $OWN $E2B_SANDBOX_ID") == f"one,onekept {sandbox.sandbox_id}"
    assert server.describe(sandbox) == before

    # It needs the snapshot no longer.
    advance(sandbox, "three")
    server.cli("snapshot", "rm", snapshot.snapshot_id)
    sandbox.pause()
    assert run(sandbox.connect(), STATE) == "one,three,one three"


@pytest.mark.vmm_neutral
def test_a_rollback_keeps_the_state_and_a_refused_one_loses_nothing(server, sandbox):
    hold(sandbox)
    advance(sandbox, "one")
    snapshot = sandbox.create_snapshot()
    advance(sandbox, "two")
    small = server.api("POST", "/v2/sandboxes", {"templateID": "tools", "diskSizeMB": 64}).json["sandboxID"]
    unfit = server.cli("snapshot", "create", small, "--no-memory")
    assert "a disk of 64 MiB" in server.refusal("rollback", sandbox.sandbox_id, unfit)
    with pytest.raises(aenv.Error, match="404.*nowhere"):
        server.client.rollback(sandbox, "nowhere")
    assert run(sandbox, STATE) == "one,two,one two"

    sandbox.pause()
    server.client.rollback(sandbox, snapshot)
    assert server.describe(sandbox)["state"] == "paused"
    assert run(sandbox.connect(), STATE) == "one,one"
    server.client.rollback(sandbox, "tools")
    assert run(sandbox, "ls /file /dev/shm/probe 2>/dev/null | wc -l") == "0"


@pytest.mark.vmm_neutral
def test_the_tree_follows_snapshots_rollbacks_and_forks_and_outlasts_deletions(server, sandbox):
    def shape(of):
        return {node.id: (node.kind, node.parent_id, node.state) for node in server.client.tree(of).nodes}

    tools, root = server.api("GET", "/aenv/v1/templates/tools").json["templateID"], sandbox.sandbox_id
    first, second = (sandbox.create_snapshot().snapshot_id for _ in range(2))
    server.client.rollback(sandbox, first)
    third = sandbox.create_snapshot(name="third-state").snapshot_id
    (child,), copy, stranger = fork(sandbox), server.create(second), server.create("tools")
    child.kill()
    copy.pause()
    expected = {
        tools: ("template", None, None),
        root: ("sandbox", tools, "running"),
        first: ("snapshot", root, None),
        second: ("snapshot", first, None),
        third: ("snapshot", first, None),
        child.sandbox_id: ("fork", root, "ended"),
        copy.sandbox_id: ("sandbox", second, "paused"),
    }
    assert shape(sandbox) == shape("third-state") == shape(child) == expected
    assert server.cli("tree", root[:12], "--output", "table").splitlines()[1:] == [
        f"└─ sandbox {root}  running, rolled back to {first}",
        f"   ├─ snapshot {first}",
        f"   │  ├─ snapshot {second}",
        f"   │  │  └─ sandbox {copy.sandbox_id}  paused",
        f"   │  └─ snapshot {third}  third-state",
        f"   └─ fork {child.sandbox_id}  ended",
    ]
    everything = {node["id"] for node in json.loads(server.cli("tree"))["nodes"]}
    assert {root, third, stranger.sandbox_id} <= everything & shape("tools").keys()
    assert child.sandbox_id not in everything

    Sandbox.delete_snapshot(first)
    assert shape(copy) == expected | {first: ("gone", root, None)}
    assert "was found" in server.refusal("tree", "nowhere")


@pytest.mark.vmm_neutral
def test_a_template_that_is_gone_stays_at_the_top_after_a_rollback_to_it(server, tools):
    sandbox = server.create(server.cli("pull", f"oci:{tools}", "--name", "brief"))
    server.client.rollback(sandbox, "brief")
    snapshot = sandbox.create_snapshot()
    server.cli("template", "rm", "brief")
    (gone,) = (node for node in server.client.tree(snapshot).nodes if node.kind == "gone")
    assert [node.parent_id for node in server.client.tree(snapshot).nodes] == [None, gone.id, gone.id]


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.vmm_neutral
@pytest.mark.timeout(3600)
def test_one_call_forks_256(server, sandbox):
    run(sandbox, "echo inherited > /file")
    ids = server.cli("fork", sandbox.sandbox_id, "-n", "256").split()
    assert len(set(ids)) == 256
    # Each has answered its wake. The emulated timers of so many guests leave commands little of two cores.
    assert {server.cli("exec", id, "cat", "/file") for id in ids[::51]} == {"inherited"}
    for _ in range(3):
        server.kill_all()
