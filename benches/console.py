"""How long the console's requests take with 100,000 sandboxes, half of them paused and half ended.

The rows are copies of two real ones, with other IDs and metadata.
"""

import contextlib
import json
import secrets
import sqlite3
import statistics
import sys
from functools import partial

from server import timed, with_base

COUNT, JOBS = 100_000, 100
REQUESTS = {
    "the first page": "sandboxes?limit=50",
    "the count of all": "sandboxes/count",
    "a search for a job": "sandboxes?limit=50&search=job%3Drun-7",
    "a search that finds nothing": "sandboxes?limit=50&search=nothing",
    "one job": "job?value=run-7",
    "the list of jobs": "jobs",
}


def fill(catalog: sqlite3.Connection) -> None:
    paused, started_at = catalog.execute("SELECT record, started_at FROM sandboxes").fetchone()
    ended, ended_at = catalog.execute("SELECT record, ended_at FROM endings").fetchone()
    compact = partial(json.dumps, separators=(",", ":"))
    for number in range(COUNT):
        key = secrets.token_hex(12)
        record = json.loads(ended if number % 2 else paused)
        sandbox = record.get("sandbox", record)
        sandbox.update(id=key, started_at=json.loads(paused)["started_at"])
        sandbox["settings"]["metadata"] = {"job": f"run-{number // 2 % JOBS}", "attempt": str(number)}
        if number % 2:
            row = key, compact(record), started_at, ended_at
            catalog.execute("INSERT INTO endings VALUES (?, ?, 'default', ?, ?, NULL)", row)
        else:
            insert = "INSERT INTO sandboxes (id, record, started_at, is_paused) VALUES (?, ?, ?, TRUE)"
            catalog.execute(insert, (key, compact(record), started_at))


def main(program: str) -> None:
    with with_base(program) as server:
        server.create()
        server.kill_all()
        server.act(server.create(), "pause")
        with contextlib.closing(sqlite3.connect(server.home / "catalog/catalog.db", timeout=60)) as catalog:
            with catalog:
                fill(catalog)
            for name, path in REQUESTS.items():
                times = [timed(partial(server.call, "GET", f"/aenv/v1/{path}"))[0] for _ in range(5)]
                print(f"{name:32}{1000 * statistics.median(times):8.0f} ms", flush=True)
            with catalog:
                catalog.execute("DELETE FROM sandboxes WHERE founder IS NULL")


if __name__ == "__main__":
    main(*sys.argv[1:])
