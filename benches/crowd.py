"""What many sandboxes, running or paused, do to the server."""

import contextlib
import json
import secrets
import sqlite3
import statistics
import sys

from server import Server, compare, timed, with_base

RUNNING = 200
PAUSED = 10_000
REALLY_PAUSED = 1000
INSERT = "INSERT INTO sandboxes (id, record, started_at, is_paused) VALUES (?, ?, ?, TRUE)"


def creates(server: Server) -> None:
    """Each figure is the median of the nine around its place."""
    times = []
    for _ in range(RUNNING + 4):
        server.settle()
        times.append(1000 * timed(server.create)[0])
    tenth, last = (statistics.median(times[place - 5 : place + 4]) for place in (10, RUNNING))
    compare(f"the {RUNNING}th create", last, tenth, "ms", "the 10th")
    server.kill_all()


def pause_more(server: Server, count: int) -> int:
    """Returns the two servers' memory afterwards."""
    for _ in range(count):
        server.act(server.create(), "pause")
    server.settle()
    server.call("DELETE", "/aenv/v1/node/spares")
    assert len(list(server.processes())) <= 3, "a paused sandbox has a process"
    return int(server.call("GET", "/aenv/v1/node")["serverBytes"])


def page_ms(server: Server) -> float:
    return 1000 * statistics.median(timed(lambda: server.call("GET", "/v2/sandboxes"))[0] for _ in range(200))


def paused(server: Server) -> None:
    before, few = pause_more(server, 100), page_ms(server)
    # Many, because a pool of threads that grows once adds megabytes.
    each = (pause_more(server, REALLY_PAUSED - 100) - before) / (REALLY_PAUSED - 100)
    print(f"a paused sandbox: {each / 1024:.1f} KiB of the servers' memory")

    # The rest are copies of a real record, because a list reads nothing else.
    with contextlib.closing(sqlite3.connect(server.home / "catalog/catalog.db")) as catalog:
        record, started_at = catalog.execute("SELECT record, started_at FROM sandboxes").fetchone()
        with catalog:
            for key in (f"copy{secrets.token_hex(10)}" for _ in range(PAUSED - REALLY_PAUSED)):
                row = key, json.dumps(json.loads(record) | {"id": key}), started_at
                catalog.execute(INSERT, row)
        compare(f"a page with {PAUSED} paused", page_ms(server), few, "ms", "one with 100")
        with catalog:
            catalog.execute("DELETE FROM sandboxes WHERE id LIKE 'copy%'")


def main() -> None:
    for measure in paused, creates:
        with with_base(sys.argv[1]) as server:
            measure(server)


if __name__ == "__main__":
    main()
