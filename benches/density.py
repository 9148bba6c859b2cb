"""Promised memory over the host's that is used, by sandboxes that have worked and then idled."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

from server import MIB, Server, with_base

PROMISED_MIB = 1024
IDLE_SECONDS = 60
WORK = """
dd if=/dev/zero of=/dev/null bs=256M count=1 status=none
yes | head -c 16M >/own
[ "$(cat /usr/bin/* /usr/lib/x86_64-linux-gnu/*.so* 2>/dev/null | head -c 64M | wc -c)" = 67108864 ]
"""


def report(server: Server, count: int, name: str) -> None:
    time.sleep(IDLE_SECONDS)
    assert server.call("GET", "/aenv/v1/node")["vms"] == count, "some were put to sleep: lower --count"
    each = server.used_bytes() / MIB / count
    print(f"overcommit, {name}: {PROMISED_MIB / each:.1f} times, at {each:.1f} MiB each", flush=True)


def work(server: Server, count: int) -> list[str]:
    sandboxes = [server.create() for _ in range(count)]
    with ThreadPoolExecutor(2) as workers:
        list(workers.map(lambda sandbox: server.run(sandbox, WORK), sandboxes))
    return sandboxes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--memory-return", choices=["true", "false"], help="only this one")
    options = parser.parse_args()
    count = options.count
    if options.memory_return != "false":
        with with_base(options.program) as server:
            sandboxes = work(server, count)
            report(server, count, "idle")
            for sandbox in sandboxes:
                server.act(sandbox, "pause")
                server.act(sandbox, "resume")
            report(server, count, "paused and resumed")
    if options.memory_return != "true":
        with with_base(options.program, "--memory-return", "false") as server:
            work(server, count)
            report(server, count, "with no memory return")


if __name__ == "__main__":
    main()
