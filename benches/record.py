"""What the record costs a command: its round trip on one build, against that on a build that keeps no record.

The two take turns. Each round runs its commands back to back, so that the work in the background counts too.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from server import compare, running, timed

ROUNDS = 4
SECONDS = 15


def round_trip_ms(program: str, home: Path) -> float:
    with running(program, home) as server:
        if not server.call("GET", "/aenv/v1/templates"):
            server.cli("pull", f"docker-archive:{os.environ['BASE_IMAGE']}", "--name", "base")
        sandbox = server.create()
        for _ in range(50):
            server.run_program(sandbox, "true")
        server.settle()
        times, end = [], time.monotonic() + SECONDS
        while time.monotonic() < end:
            times.append(timed(lambda: server.run_program(sandbox, "true"))[0])
        server.kill_all()
    return 1000 * statistics.mean(times)


def main(*programs: str) -> None:
    with tempfile.TemporaryDirectory() as own, tempfile.TemporaryDirectory() as other:
        homes = list(zip(programs, map(Path, (own, other)), strict=True))
        rounds = [[round_trip_ms(program, home) for program, home in homes] for _ in range(ROUNDS)]
    for with_record, without in rounds:
        compare("a command, in one round", with_record, without, "ms", "one with no record")
    with_record, without = map(statistics.median, zip(*rounds, strict=True))
    compare("a command", with_record, without, "ms", "one with no record")


if __name__ == "__main__":
    main(*sys.argv[1:])
