"""Guests that mean harm, and what holds a VMM that they have taken over."""

import contextlib
import os
import socket
import stat
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest
from e2b import Sandbox
from harness import fork, hold, run, wait_until
from world import ONE, inside

MIB = 1 << 20


def status_of(process):
    return dict(
        line.split(":\t", 1) for line in (process / "status").read_text().splitlines() if ":\t" in line
    )


@pytest.fixture
def unharmed(server):
    """Checks that a neighbour can still work, be paused and be forked, and that the server has not grown."""
    neighbour = Sandbox.create("tools", timeout=3600)
    hold(neighbour, 1)
    memory, before = run(neighbour, "probe ask sum"), server.memory_kib("RssAnon")

    def check():
        neighbour.pause()
        (child,) = fork(neighbour.connect())
        assert run(child, "probe fill /own 1 1 && sync && probe ask sum", timeout=0) == memory
        assert server.memory_kib("RssAnon") < before + (16 << 10)

    return check


@pytest.mark.one_node
def test_a_vmm_is_confined(server, sandbox):
    neighbour = Sandbox.create("tools")
    own, other = (Path(f"/proc/{server.processes()[it.sandbox_id]}") for it in (sandbox, neighbour))
    (user,) = set(status_of(own)["Uid"].split())
    assert int(user) >= 1 << 30 and user not in status_of(other)["Uid"]
    for thread in map(status_of, (own / "task").iterdir()):
        assert {int(thread[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
        assert (thread["NoNewPrivs"], thread["Seccomp"], thread["Groups"].strip()) == ("1", "2", "")
        assert set(thread["Uid"].split() + thread["Gid"].split()) == {user}
    for kind in "mnt", "pid", "net", "ipc", "uts":
        assert len({(process / "ns" / kind).readlink() for process in (own, other, Path("/proc/self"))}) == 3
    assert status_of(own)["THP_enabled"] == "0"
    assert (own / "environ").read_text().count("=") == 1

    root = own / "root"
    assert " ".join(sorted(os.listdir(root / "vm"))) == "changes control disk image log memory state.in"
    assert not any((root / name).exists() for name in ("proc", "sys", "root", "bin/sh", "etc/passwd"))
    assert not os.path.lexists(f"{root}{server.home}")
    devices = {path.name for path in (root / "dev").rglob("*") if not path.is_dir()}
    assert devices - {"kvm"} == {"null", "urandom", "tun"}
    mounts = [line.split() for line in (own / "mountinfo").read_text().splitlines()]
    writable = {point for _, _, _, _, point, options, *_ in mounts if options.startswith("rw")}
    assert {"/vm", "/vm/changes"} <= writable <= {"/vm", "/vm/changes", "/vm/disk", "/vm/memory"}

    groups = [Path(path) for path in server.vm_records()[sandbox.sandbox_id]["group"]["directories"]]
    assert all((group / "cgroup.procs").read_text().split() == [own.name] for group in groups)
    names = ["cpu.max", "cpu.cfs_quota_us", "memory.max", "memory.limit_in_bytes", "pids.max"]
    limits = [
        int((group / name).read_text().split()[0])
        for name in names
        for group in groups
        if (group / name).exists()
    ]
    assert limits == [200_000, 1536 * MIB, 97]


@pytest.mark.one_node
def test_a_vmms_user_can_change_nothing_that_others_share(server, sandbox):
    process = Path(f"/proc/{server.processes()[sandbox.sandbox_id]}")
    user, cell = int(status_of(process)["Uid"].split()[0]), os.open(process / "root/vm", os.O_RDONLY)

    def can(command):
        options = {
            "user": user,
            "group": user,
            "extra_groups": [],
            "pass_fds": [cell],
            "capture_output": True,
        }
        return subprocess.run(["sh", "-c", command], cwd=f"/proc/self/fd/{cell}", **options).returncode == 0

    first_page = "head -c 4096 memory"
    try:
        before = subprocess.check_output(first_page, shell=True, cwd=process / "root/vm")
        assert can("echo x > own && ln -s /etc/passwd link")
        for command in (
            "echo x 1<> memory",
            ": > memory",
            "echo x 1<> image",
            "rm -f log",
            "touch ../new",
            "cat link",
        ):
            assert not can(command), command
        assert subprocess.check_output(first_page, shell=True, cwd=process / "root/vm") == before
        assert stat.S_ISFIFO((process / "root/vm/log").stat().st_mode)
    finally:
        os.close(cell)


@pytest.mark.one_node
def test_the_host_looks_for_no_partitions_on_a_guests_disk(server, sandbox):
    if server.disk_export != "ublk":
        pytest.skip("only ublk's disks are block devices of the host")
    table = struct.pack("<4xB3xII48xH", 0x83, 2048, 2048, 0xAA55)
    sandbox.files.write("/table", table)
    disk = "/dev/$(grep -l 0 /sys/block/vd?/ro | cut -d / -f 4)"
    run(sandbox, f"dd if=/table of={disk} bs=1 seek=446 conv=notrunc,fsync")
    sandbox.pause()
    sandbox.connect()
    devices = set(Path("/dev").glob("ublkb*")) - server.foreign_devices
    (written,) = (it for it in devices if it.open("rb").read(512).endswith(table))
    assert [it for it in devices if it.name.startswith(f"{written.name}p")] == []


@pytest.mark.heavy
@pytest.mark.one_node
def test_a_fork_bomb_a_disk_filler_and_a_console_flood_harm_nobody(server, unharmed):
    bomb, flood = (
        Sandbox.create("tools", timeout=3600, memory_mb=256, request_timeout=600) for _ in range(2)
    )
    filler = Sandbox.connect(server.cli("start", "tools", "--detach", "--memory", "256", "--disk", "64"))
    assert "No space left" in run(filler, "cat /dev/zero 2>&1 > /all || true", timeout=0)
    run(filler, "(while :; do rm /all; cat /dev/zero > /all; sync; done) > /dev/null 2>&1 &")
    run(flood, "yes flood > /dev/ttyS0 2> /dev/null &")
    run(bomb, "(sleep 1; f() { f | f & }; f) > /dev/null 2>&1 &")
    counters = Path(f"/proc/{server.processes()[flood.sandbox_id]}/io")
    wait_until(lambda: int(counters.read_text().split("syscw:")[1].split()[0]) > 20_000)

    unharmed()
    assert server.storage()["unsealedBytes"] < (64 + 16) * MIB, "rewriting takes no more room"
    assert sum(path.lstat().st_size for path in (server.home / "run/vms" / flood.sandbox_id).iterdir()) < 8192
    flood.pause()


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_an_impostor_in_the_agents_place_harms_nobody(server, unharmed):
    def is_replaced(sandbox):
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
        with contextlib.closing(HTTPConnection("127.0.0.1", server.port, timeout=5)) as connection:
            connection.request("GET", "/health", headers=headers)
            with contextlib.suppress(TimeoutError):
                return connection.getresponse().status != 204
        return True

    def try_everything(manner):
        sandbox = Sandbox.create("tools", timeout=3600)
        run(sandbox, f"(sleep 1; probe impersonate {manner}) > /dev/null 2>&1 &")
        wait_until(lambda: is_replaced(sandbox))
        path = f"/sandboxes/{sandbox.sandbox_id}"
        calls = [("GET", "metrics", None), ("POST", "pause", {"memory": False}), ("GET", "logs", None)]
        replies = pool.map(lambda call: server.api(call[0], f"{path}/{call[1]}", call[2]), calls)
        assert [reply.status for reply in replies] == [503, 503, 200]
        assert sandbox.pause(), "a pause needs no agent"
        return path, pool.submit(server.api, "POST", f"{path}/resume")

    with ThreadPoolExecutor(16) as pool:
        (_, garbage), (_, endless), (path, silent) = pool.map(
            try_everything, ["garbage", "endless", "silent"]
        )
        unharmed()
        assert [garbage.result().status, endless.result().status] == [500, 500]
        assert server.api("DELETE", path).status == 204 and silent.result().status in (404, 500)


@pytest.mark.heavy
def test_disk_and_network_keep_to_their_rates(server, world):
    """A limit cannot be beaten however quick the host, so these lower bounds measure no speed."""

    def seconds(command):
        stamps = run(
            sandbox, f"cat /proc/uptime; {command} > /dev/null 2>&1; cat /proc/uptime", timeout=0
        ).split()
        return float(stamps[2]) - float(stamps[0])

    def send():
        with listener.accept()[0] as client:
            client.sendall(bytes(MIB))

    settings = "disk-rate = '2MiB'\nnetwork-rate = '256KiB'"
    with server.reloaded_with(settings), world.run(lambda: socket.create_server((ONE, 0))) as listener:
        sandbox = Sandbox.create("tools", timeout=3600)
        threading.Thread(target=send, daemon=True).start()
        # Each may use a second's worth at once. Firecracker allows two: it refills only once it has run out.
        assert seconds("dd if=/dev/zero of=/file bs=256k count=40 oflag=direct") > 2.5
        assert seconds(f"probe follow {ONE}:{listener.getsockname()[1]}") > 2.5
        vmm = server.processes()[sandbox.sandbox_id]
        rules = inside(
            f"/proc/{vmm}/ns/net", lambda: subprocess.check_output(["nft", "list", "ruleset"], text=True)
        )
        assert 'iifname "tap0" limit rate over 256 kbytes/second drop' in rules
        sandbox.kill()
