"""The two quick ways to resume, a kept VM and an overlay, give the same sandbox as a plain restore."""

import os
import select
import signal
from pathlib import Path

import pytest
from e2b import Sandbox
from harness import hold, run, start, stopped, wait_until
from world import ONE, PORT

pytestmark = pytest.mark.one_node
PAGE, MIB = 1 << 12, 1 << 20
# A balloon would change free pages behind a capture's back.
FLAGS = "--keep-paused", "60s", "--memory-return", "false"


@pytest.fixture(scope="module")
def keeping(server):
    with server.restarted_with(*FLAGS):
        yield server


def vmm(server, sandbox):
    return server.processes(with_spares=True).get(sandbox.sandbox_id)


def file_of(server, sandbox, name):
    return (server.home / "run/vms" / sandbox.sandbox_id / name).resolve()


def pause(server, sandbox):
    sandbox.pause()
    wait_until(lambda: server.api("GET", "/aenv/v1/node").json["keptVms"] == 1)


def pause_and_lose_the_vmm(server, sandbox):
    pause(server, sandbox)
    os.kill(vmm(server, sandbox), signal.SIGKILL)
    wait_until(lambda: not (server.home / "run/vms" / sandbox.sandbox_id).is_symlink())


def pages_unlike_the_capture(server, sandbox):
    """The address of each page in which a kept VM's memory differs from what its pause has stored."""
    process, inode = Path(f"/proc/{vmm(server, sandbox)}"), file_of(server, sandbox, "memory").name
    (mapping,) = (line for line in (process / "maps").read_text().splitlines() if line.split()[4] == inode)
    first, end = (int(address, 16) for address in mapping.split()[0].split("-"))
    with (
        # On a slow host the reading could outlast the minute after which the server ends a kept VM.
        stopped(server.workers()[-1]),
        (process / "mem").open("rb", 0) as memory,
        file_of(server, sandbox, "changes").open("rb", 0) as stored,
    ):
        assert end - first == os.fstat(stored.fileno()).st_size
        memory.seek(first)
        pages = []
        for offset in range(0, end - first, MIB):
            live, saved = memory.read(MIB), stored.read(MIB)
            assert len(live) == len(saved) == MIB, "a read was cut short"
            if live != saved:
                pages += [
                    offset + at for at in range(0, MIB, PAGE) if live[at : at + PAGE] != saved[at : at + PAGE]
                ]
        return pages


@pytest.mark.heavy
def test_every_page_of_a_resumed_guest_is_its_captures(keeping):
    sandbox = Sandbox.connect(keeping.cli("start", "-d", "tools", "--memory", "192"))
    hold(sandbox)
    files = [file_of(keeping, sandbox, "memory")]
    # The second change is too large for an overlay, and for the VMM's dump. The sandbox gets its own
    # file, and then overlays on that.
    for number, mib in enumerate([1, 36, 1]):
        run(sandbox, f"yes {number} | head -c {mib}m > /dev/shm/{number}; probe ask {number}", timeout=0)
        pause_and_lose_the_vmm(keeping, sandbox)
        sandbox.connect()
        files.append(file_of(keeping, sandbox, "memory"))
        pause(keeping, sandbox)
        assert pages_unlike_the_capture(keeping, sandbox) == []
        sandbox.connect()
    assert files[0] == files[1] != files[2] == files[3]
    assert run(sandbox, "probe ask notes") == "0 1 2"


@pytest.mark.heavy
def test_a_kept_vm_loses_its_connections_takes_new_rules_and_may_die(keeping, world):
    sandbox = Sandbox.create("tools", timeout=3600)
    hold(sandbox)
    own = vmm(keeping, sandbox)
    world.greeter.forget()
    talk = "echo early; until [ -e /go ]; do sleep 0.1; done; echo late; sleep 600"
    process, _ = start(sandbox, f"({talk}) | (nc {ONE} {PORT}; touch /ended)")
    peer = world.greeter.clients.get()
    assert peer.recv(100) == b"early\n"
    pause(keeping, sandbox)
    with pytest.raises(Exception, match="while the request was in flight"):
        process.wait()
    run(sandbox.connect(), "touch /go; until [ -e /ended ]; do sleep 0.1; done")
    assert select.select([peer], [], [], 0)[0] == [], "the guest's write got a reset"

    pause(keeping, sandbox)
    sandbox.update_network({"deny_out": [ONE]})
    sandbox.connect()
    assert "refused" in run(sandbox, f"probe ask kept > /dev/null; probe dial {ONE}:{PORT}")
    assert vmm(keeping, sandbox) == own

    pause(keeping, sandbox)
    keeping.stop(signal.SIGKILL)
    keeping.start(*FLAGS)
    assert run(sandbox.connect(), "probe ask notes") == "kept" and vmm(keeping, sandbox) != own


@pytest.mark.heavy
def test_no_cpu_quota_can_charge_a_guest_for_its_pause(sandbox):
    assert run(sandbox, "cat /sys/fs/cgroup/cpu.max") == "100000 100000"
    assert (
        run(sandbox, "grep -h nr_periods /sys/fs/cgroup/cpu.stat /sys/fs/cgroup/init/cpu.stat").split()
        == ["nr_periods", "0"] * 2
    )
