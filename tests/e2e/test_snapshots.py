"""Capture and restore: pause, resume, fork and snapshot."""

import json
import time
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException
from harness import edit, fork, hold, run, wait_until

MIB = 1 << 20
# Makes the next read come from the disk's layers, not from the guest's memory.
FORGET = "echo 3 > /proc/sys/vm/drop_caches"


@pytest.mark.one_node
def test_rounds_of_pause_and_resume_keep_every_file_and_all_memory(server, sandbox, pytestconfig):
    rounds = pytestconfig.getoption("--rounds")
    hold(sandbox)
    for number in range(rounds):
        run(sandbox, f"probe ask {number} && echo {number} > /round-{number:02} && sync")
        assert sandbox.pause()
        sandbox.connect()
    numbers = [str(number) for number in range(rounds)]
    assert run(sandbox, "probe ask notes").split() == numbers
    assert run(sandbox, f"{FORGET} && cat /round-*").split() == numbers
    manifest = json.loads(server.manifest_file(sandbox.sandbox_id).read_text())
    assert len(manifest["disk"]) <= 18 and len(manifest["memory"]["layers"]) <= 18, (
        "deep stacks are compacted"
    )


@pytest.mark.one_node
@pytest.mark.vmm_neutral
def test_the_memory_of_an_idle_sandbox_is_compacted_too(server, sandbox):
    """It changes the same few pages each time, so a layer can hide all of an earlier one."""
    depths = [0]
    while len(depths) < 2 or depths[-1] >= depths[-2]:
        assert len(depths) < 60, depths
        assert sandbox.pause()
        depths.append(
            len(json.loads(server.manifest_file(sandbox.sandbox_id).read_text())["memory"]["layers"])
        )
        sandbox.connect()


@pytest.mark.heavy
def test_forks_of_forks_inherit_their_own_line_and_nothing_else(sandbox):
    def note(box, name):
        run(box, f"probe ask {name} && echo {name} >> /line && sync")

    hold(sandbox)
    note(sandbox, "root")
    left, right = fork(sandbox, 2)
    note(left, "left")
    note(right, "right")
    note(sandbox, "later")
    (grandchild,) = fork(left)
    left.kill()
    note(grandchild, "leaf")

    for box, line in [(sandbox, "root later"), (right, "root right"), (grandchild, "root left leaf")]:
        seen = run(
            box,
            f"probe ask notes; echo; {FORGET}; echo $(cat /line); echo $E2B_SANDBOX_ID",
        )
        assert seen.splitlines() == [line, line, box.sandbox_id]


@pytest.mark.vmm_neutral
def test_a_snapshot_outlives_its_sandbox_and_its_children_outlive_it():
    origin = Sandbox.create("tools", envs={"KEPT": "yes"})
    hold(origin)
    run(origin, "probe ask before && echo before > /file")
    snapshot = origin.create_snapshot(name="Checkpoint")
    run(origin, "probe ask after && echo after > /file")
    origin.kill()
    assert [found.snapshot_id for found in Sandbox.list_snapshots(origin.sandbox_id).next_items()] == [
        snapshot.snapshot_id
    ]

    children = [Sandbox.create(snapshot.snapshot_id), Sandbox.create("checkpoint:default")]
    with pytest.raises(SandboxException, match="1 vCPUs, 1024 MiB"):
        Sandbox.create("checkpoint", memory_mb=512)
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert not Sandbox.delete_snapshot(snapshot.snapshot_id)
    for child in children:
        assert run(child, "echo $(probe ask notes) $(cat /file) $KEPT") == "before before yes"


@pytest.mark.vmm_neutral
def test_a_paused_sandbox_forks_without_waking(server, sandbox):
    sandbox.files.write("/file", "kept")
    sandbox.pause()
    (child,) = fork(sandbox)
    assert child.files.read("/file") == "kept"
    assert sandbox.sandbox_id not in server.processes()


def test_a_restored_guest_has_the_hosts_time(sandbox):
    def check_clock(box):
        # The guest stamps a new file between our two readings, however slow the call is.
        before = time.time()
        box.files.write("/stamp", "x")
        after = time.time()
        assert before - 1 < box.files.get_info("/stamp").modified_time.timestamp() < after + 1

    check_clock(sandbox)
    run(sandbox, "date -s '2001-01-01 00:00'")
    sandbox.pause()
    (child,) = fork(sandbox)
    check_clock(child)
    check_clock(sandbox.connect())


def test_forks_draw_different_random_bytes(sandbox):
    run(sandbox, "probe random")
    draws = [run(box, "probe random") for box in [*fork(sandbox, 3), sandbox]]
    assert len(set(draws)) == 4


@pytest.mark.heavy
def test_a_snapshot_stores_only_what_changed(server, sandbox, soak):
    mib = 100 if soak else 32

    def stored_by_snapshot(box):
        before = server.stored_bytes()
        snapshot = box.create_snapshot(request_timeout=300).snapshot_id
        stored, told = (
            server.stored_bytes() - before,
            server.api("GET", f"/aenv/v1/templates/{snapshot}").json,
        )
        assert told["durable"] and stored - MIB < told["memoryBytes"] + told["diskBytes"] < stored + 16 * MIB
        return stored, snapshot

    run(sandbox, f"probe fill /dev/shm/big {mib} 1 && probe fill /on-disk 4 1 && sync", timeout=0)
    size, first = stored_by_snapshot(sandbox)
    assert size > (mib + 4) * MIB

    # Once in the VM that wrote the pages, and once in one that has them from the snapshot's file.
    for box in sandbox, Sandbox.create(first, timeout=3600):
        before = run(box, "probe sum /dev/shm/big && probe fill /dev/shm/big 1 2", timeout=0)
        size, second = stored_by_snapshot(box)
        assert MIB < size < 16 * MIB
    assert (
        before
        != run(Sandbox.create(second), "probe sum /dev/shm/big", timeout=0)
        == run(sandbox, "probe sum /dev/shm/big", timeout=0)
    )


@pytest.mark.heavy
def test_a_child_that_zeroes_or_frees_memory_changes_it_for_no_one_else(server, sandbox):
    def private_bytes(box):
        status = Path(f"/proc/{server.processes()[box.sandbox_id]}/status").read_text()
        return int(status.split("RssAnon:")[1].split()[0]) << 10

    hold(sandbox, 48)
    original = run(sandbox, "probe ask sum")
    snapshot = sandbox.create_snapshot().snapshot_id
    zeroing, freeing, sibling = (Sandbox.create(snapshot, timeout=3600) for _ in range(3))

    zeroed = run(zeroing, "probe ask zero && probe ask sum")
    assert zeroed != original
    run(freeing, "probe ask zero")
    holding = private_bytes(freeing)
    run(freeing, "probe ask free")
    # Only once the balloon has returned the pages has the VMM had its chance to damage the shared file.
    wait_until(lambda: private_bytes(freeing) < holding - 16 * MIB)

    for box in sandbox, sibling, Sandbox.create(snapshot):
        assert run(box, "probe ask sum") == original
    assert run(fork(zeroing)[0], "probe ask sum") == zeroed, "zeros must hide the inherited bytes"


@pytest.mark.one_node
def test_a_failed_pause_loses_nothing(server, sandbox):
    hold(sandbox)
    for shelf in "layers", "states", "manifests", "roots":
        run(sandbox, f"probe ask {shelf} && echo {shelf} >> /file && sync")
        server.settle()
        path = server.home / "staging" / shelf
        away = path.rename(path.with_suffix(".away"))
        try:
            with pytest.raises(SandboxException, match=f"staging/{shelf}"):
                sandbox.pause()
        finally:
            away.rename(path)
    sandbox.pause()
    seen = run(sandbox.connect(), f"probe ask notes; echo; {FORGET}; cat /file")
    assert seen.split() == ["layers", "states", "manifests", "roots"] * 2


@pytest.mark.vmm_neutral
@pytest.mark.one_node
def test_memory_from_another_kind_of_host_is_refused_and_the_disk_still_starts(server, sandbox):
    run(sandbox, "echo kept > /file && touch /dev/shm/lost && sync")
    sandbox.pause()
    edit(
        server.manifest_file(sandbox.sandbox_id),
        lambda manifest: manifest["memory"]["platform"].update(cpu="other"),
    )

    with pytest.raises(SandboxException, match="memory=false"):
        sandbox.connect()
    server.cli("resume", "--no-memory", sandbox.sandbox_id)
    assert run(sandbox, "cat /file; ls /dev/shm") == "kept"
