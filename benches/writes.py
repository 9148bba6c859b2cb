"""What a guest's writes add to a capture."""

import os
import statistics
import sys
from collections.abc import Callable
from functools import partial

from server import MIB, Server, compare, timed, with_base

ROUNDS = 5
SOURCE = os.urandom(MIB) * 512
TO_DISK = "yes | dd of=/big bs=1M count=1024 iflag=fullblock oflag=direct status=none"
TO_MEMORY = """
mount -o remount,size=600M /dev/shm
yes | dd of=/dev/shm/big bs=1M count=512 iflag=fullblock status=none
"""


def median_ms(measure: Callable[[], float]) -> float:
    return 1000 * statistics.median(measure() for _ in range(ROUNDS))


def capture(server: Server, action: str, script: str) -> float:
    sandbox = server.create()
    server.run(sandbox, script)
    server.settle()
    # A host that is itself a VM may have given its free pages away, and the first to use them would pay.
    copy(server)
    seconds = server.act(sandbox, action)
    server.kill_all()
    server.settle()
    return seconds


def copy(server: Server) -> float:
    """From memory to a new file beside the server's own, with no sync."""
    path = server.home / "copy"
    with path.open("wb", buffering=0) as file:
        view = memoryview(SOURCE)
        seconds, _ = timed(
            lambda: [file.write(view[start : start + MIB]) for start in range(0, len(view), MIB)]
        )
    path.unlink()
    return seconds


def main() -> None:
    with with_base(sys.argv[1]) as server:
        for action in "pause", "snapshots":
            idle = median_ms(partial(capture, server, action, "true"))
            written = median_ms(partial(capture, server, action, TO_DISK))
            compare(
                f"{action.removesuffix('s')} after 1 GiB of direct writes",
                written,
                idle,
                "ms",
                "the idle one",
            )
        changed = median_ms(lambda: capture(server, "pause", TO_MEMORY))
        compare("pause after 512 MiB changed", changed, median_ms(lambda: copy(server)), "ms", "a copy")


if __name__ == "__main__":
    main()
