"""Much data, absent readers and full memory."""

import hashlib
import io
import json
import random
import socket
import struct
from pathlib import Path

import pytest
from e2b import CommandExitException, Sandbox
from harness import run, start, wait_until

pytestmark = pytest.mark.vmm_neutral
MIB = 1 << 20


class Noise(io.RawIOBase):
    """A file in which no two mebibytes are alike, and which is never in memory whole."""

    def __init__(self, mib):
        block = random.Random(1).randbytes(MIB - 8)
        self.blocks, self.rest = (struct.pack("Q", number) + block for number in range(mib)), b""
        self.digest = hashlib.sha1()

    def readable(self):
        return True

    def readinto(self, buffer):
        self.rest = self.rest or memoryview(next(self.blocks, b""))
        chunk, self.rest = self.rest[: len(buffer)], self.rest[len(buffer) :]
        buffer[: len(chunk)] = chunk
        self.digest.update(chunk)
        return len(chunk)


@pytest.mark.slow
def test_a_file_larger_than_the_servers_memory_goes_up_and_down(server, sandbox):
    mib = 1024
    Path(f"/proc/{server.processes()['serve']}/clear_refs").write_text("5")
    sent, received = Noise(mib), hashlib.sha1()
    sandbox.files.write("/big", sent, use_octet_stream=True, request_timeout=0)
    assert sandbox.files.get_info("/big").size == mib * MIB
    for chunk in sandbox.files.read("/big", format="stream", request_timeout=0):
        received.update(chunk)
    assert received.digest() == sent.digest.digest()
    assert server.memory_kib("VmHWM") < 200 << 10


@pytest.mark.one_node
@pytest.mark.slow
def test_yes_grows_nothing_whether_its_reader_stalls_or_leaves(server, sandbox):
    def written():
        return int(run(sandbox, "awk '/wchar/ { print $2 }' /proc/$(pidof yes)/io 2> /dev/null || echo 0"))

    def memory_kib():
        return server.memory_kib("VmRSS") + int(run(sandbox, "awk '/RssAnon/ { print $2 }' /proc/1/status"))

    before = memory_kib()
    token = server.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json["envdAccessToken"]
    message = json.dumps({"process": {"cmd": "/bin/yes", "args": ["y" * 4000]}}).encode()
    head = f"POST /process.Process/Start HTTP/1.1\r\nHost: test\r\nE2b-Sandbox-Id: {sandbox.sandbox_id}\r\n"
    head += f"X-Access-Token: {token}\r\nContent-Length: {5 + len(message)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as stalled:
        stalled.sendall(head.encode() + struct.pack(">BI", 0, len(message)) + message)
        wait_until(lambda: MIB < written() == written() == written())
        assert memory_kib() < before + (8 << 10)
        held_at = written()

    wait_until(lambda: written() > held_at + 64 * MIB)
    assert memory_kib() < before + (8 << 10)


def test_a_workload_that_exhausts_memory_dies_and_the_agent_answers():
    sandbox = Sandbox.create("tools", cpu_count=2, memory_mb=256)
    bystander, _ = start(sandbox, "echo ready; exec sleep 1000")
    with pytest.raises(CommandExitException, match="code 137"):
        run(sandbox, "exec tail /dev/zero", timeout=0)
    assert [process.pid for process in sandbox.commands.list()] == [bystander.pid]
    assert run(sandbox, "echo alive") == "alive"
