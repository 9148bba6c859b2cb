"""What the record costs a command: its round trip on one build, against that on a build that keeps no record.

Both servers run at once and take short turns, because a host's speed drifts by more than the difference.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from server import PORT, Server, compare, running, timed

SANDBOXES = 4
TURNS = 8
# The record reaches the catalog once a second, so a turn includes that work.
SECONDS = 3


def round_trips_ms(server: Server, sandbox: str) -> list[float]:
    times, end = [], time.monotonic() + SECONDS
    while time.monotonic() < end:
        times.append(1000 * timed(lambda: server.run_program(sandbox, "true"))[0])
    return times


def main(*programs: str) -> None:
    with contextlib.ExitStack() as stack:
        times: dict[Server, list[float]] = {}
        for port, program in enumerate(programs, PORT):
            home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = stack.enter_context(running(program, home, "--spares=0", port=port))
            server.cli("pull", f"docker-archive:{os.environ['BASE_IMAGE']}", "--name", "base")
            times[server] = []
        for _ in range(SANDBOXES):
            sandboxes = [(server, server.create()) for server in times]
            for server, sandbox in sandboxes:
                round_trips_ms(server, sandbox)
                server.settle()
            for _ in range(TURNS):
                sandboxes.reverse()
                for server, sandbox in sandboxes:
                    times[server] += round_trips_ms(server, sandbox)
            for server in times:
                server.kill_all()
    own, other = times.values()
    for name, average in ("median", statistics.median), ("mean", statistics.mean):
        compare(
            f"a command, as the {name} of {len(own)}",
            average(own),
            average(other),
            "ms",
            "one with no record",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
