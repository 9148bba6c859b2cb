"""What a hostile or careless caller does to those beside it."""

import contextlib
import hashlib
import socket
from http.client import HTTPConnection

from harness import run, wait_until

MIB = 1 << 20


def freeze_agent(server, sandbox, seconds):
    """Its cgroup freezes it, for this much of the guest's time."""
    group = "/sys/fs/cgroup/frozen"
    script = f"mkdir {group}; echo 1 > {group}/cgroup.procs; echo 1 > {group}/cgroup.freeze"
    script += f"; httpd -p 8000; sleep {seconds}; echo 0 > {group}/cgroup.freeze"
    run(sandbox, f"(until [ -e /freeze ]; do sleep 0.1; done; sleep 0.5; {script}) > /dev/null 2>&1 &")
    with contextlib.suppress(Exception):
        # Its reply may come too late.
        sandbox.files.write("/freeze", "", request_timeout=10)

    def is_frozen():
        connection = HTTPConnection(server.host, server.port, timeout=1)
        with contextlib.closing(connection), contextlib.suppress(TimeoutError):
            connection.request(
                "GET", "/", headers={"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": 8000}
            )
            return connection.getresponse().status == 404

    wait_until(is_frozen)


def frozen_snapshot(server, sandbox, seconds, api=None):
    api = api or server.api
    freeze_agent(server, sandbox, seconds)
    # A snapshot of a running sandbox would first wait for its agent.
    path = f"/sandboxes/{sandbox.sandbox_id}"
    assert api("POST", f"{path}/pause").status == 204
    snapshot = api("POST", f"{path}/snapshots", {}).json["snapshotID"]
    assert api("DELETE", path).status == 204
    return snapshot


@contextlib.contextmanager
def slow_uploads(server, key, count):
    """Uploads of layers and of builds' files that have sent their first bytes, and no more."""
    with contextlib.ExitStack() as stack:
        for number in range(count):
            digest = hashlib.sha256(bytes([number])).hexdigest()
            for path in f"layers/sha256:{digest}", f"uploads/{digest[:40]}":
                connection = stack.enter_context(socket.create_connection((server.host, server.port)))
                head = f"PUT /aenv/v1/{path} HTTP/1.1\r\nHost: test\r\nX-API-KEY: {key}\r\n"
                connection.sendall(f"{head}Content-Length: {MIB}\r\n\r\n".encode() + bytes(100))
        yield


@contextlib.contextmanager
def leaving_free(server, mib, at_least=0):
    """Limits memory to what running sandboxes use and this much more, of which 64 MiB are the reserve."""
    limit = max(server.api("GET", "/aenv/v1/node").json["privateBytes"] // MIB + mib, at_least)
    with server.reloaded_with(f'memory-limit = "{limit}MiB"'):
        yield limit


def was_evicted(api, sandbox):
    return "short of memory" in str(api("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs").json)
