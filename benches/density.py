"""Promised memory over the host's that is used, by sandboxes that have worked and then idled."""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from server import MIB, Server, bytes_of, with_base

COUNT = 24
PROMISED_MIB = 1024
IDLE_SECONDS = 60
WORK = """
dd if=/dev/zero of=/dev/null bs=256M count=1 status=none
yes | head -c 16M >/own
[ "$(cat /usr/bin/* /usr/lib/x86_64-linux-gnu/*.so* 2>/dev/null | head -c 64M | wc -c)" = 67108864 ]
"""


def report(server: Server, name: str) -> None:
    """A page counts once, however many of the processes map it. Their page tables count too."""
    time.sleep(IDLE_SECONDS)
    assert server.call("GET", "/aenv/v1/node")["vms"] == COUNT, "some were put to sleep: use a larger host"
    used = 0
    for process in server.processes():
        with contextlib.suppress(OSError):
            used += bytes_of(process / "smaps_rollup", "Pss") + bytes_of(process / "status", "VmPTE")
    each = used / MIB / COUNT
    print(f"overcommit, {name}: {PROMISED_MIB / each:.1f} times, at {each:.1f} MiB each", flush=True)


def work(server: Server) -> list[str]:
    sandboxes = [server.create() for _ in range(COUNT)]
    with ThreadPoolExecutor(2) as workers:
        list(workers.map(lambda sandbox: server.run(sandbox, WORK), sandboxes))
    return sandboxes


def main() -> None:
    with with_base(sys.argv[1]) as server:
        sandboxes = work(server)
        report(server, "idle")
        for sandbox in sandboxes:
            server.act(sandbox, "pause")
            server.act(sandbox, "resume")
        report(server, "paused and resumed")
    with with_base(sys.argv[1], "--memory-return", "false") as server:
        work(server)
        report(server, "with no memory return")


if __name__ == "__main__":
    main()
