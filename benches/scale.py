"""How the catalog, garbage collection and reindexing grow with the number of templates.

The records and manifests have the real form, but are written here directly. Their layers are empty files,
which none of the measured work reads.
"""

import contextlib
import json
import os
import secrets
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from server import Server, running, timed

SHAPE = {"vcpus": 1, "memory_mib": 1024, "disk_mib": 20480}
ENDED = {"ended": {"at": {"secs_since_epoch": 0, "nanos_since_epoch": 0}}}
SHARED_LAYERS = [secrets.token_hex(12) for _ in range(5)]


def template(number: int) -> tuple[str, dict[str, Any]]:
    """One was made every second."""
    key, made = secrets.token_hex(12), time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(number))
    return key, {"id": key, "snapshot": key, "shape": SHAPE, "source": "image", "created_at": made}


def fill_catalog(home: Path, numbers: range) -> None:
    with contextlib.closing(sqlite3.connect(home / "catalog/catalog.db")) as catalog, catalog:
        catalog.execute("PRAGMA cache_size = -2000000")
        for number in numbers:
            key, record = template(number)
            row = key, json.dumps(record), number * 10**9, number
            catalog.execute(
                "INSERT INTO templates (id, record, created_at, used_at) VALUES (?, ?, ?, ?)", row
            )
            catalog.execute("INSERT INTO names VALUES ('default', ?, ?)", (f"task-{number}", key))


def measure_catalog(program: str, home: Path, count: int) -> dict[str, float]:
    """Medians over five starts. Names and pages are drawn from the whole catalog."""

    def median_ms(server: Server, path: Callable[[int], str], repeats: int) -> float:
        paths = [path(100 + secrets.randbelow(count - 100)) for _ in range(repeats)]
        return 1000 * statistics.median(
            timed(lambda: server.call("GET", paths.pop()))[0] for _ in range(repeats)
        )

    runs = []
    for _ in range(5):
        with running(program, home) as server:
            lookup = median_ms(server, lambda number: f"/aenv/v1/templates/task-{number}", 300)
            page = median_ms(server, lambda number: f"/aenv/v1/templates?nextToken={number * 10**9:020}", 100)
            runs.append((lookup, page, 1000 * server.start_seconds, server.peak_mib()))
    names = "lookup, ms", "page of 100, ms", "start, ms", "memory, MiB"
    return dict(zip(names, map(statistics.median, zip(*runs, strict=True)), strict=True))


def fill_store(store: Path, count: int) -> None:
    """Each image has five shared layers and one of its own. Every tenth has been deleted."""

    def put(key: str, document: dict[str, Any] | None) -> None:
        (store / key).write_text(json.dumps({"version": 1, **document}) if document else "")
        os.utime(store / key, (0, 0))

    for number in range(count):
        (key, record), own = template(number), secrets.token_hex(12)
        layers = [{"id": layer, "size": 1 << 28} for layer in (*SHARED_LAYERS, own)]
        image = {"layers": layers, "defaults": {"env": {"PATH": "/usr/bin:/bin"}}}
        holder = {"template": {**record, "names": [f"task-{number}"]}} if number % 10 else ENDED
        put(f"layers/{own}", None)
        put(f"manifests/{key}", {"shape": SHAPE, "image": image, "disk": [], "memory": None})
        put(f"roots/{key}", {"manifests": [key], "holder": holder})


def measure_job(program: str, home: Path, job: str) -> tuple[dict[str, float], Any]:
    """Other work on the machine disturbs the server's CPU time less than the time that passes."""
    with running(program, home) as server:
        before = server.cpu_seconds()
        seconds, reply = timed(lambda: server.call("POST", f"/aenv/v1/store/{job}"))
        figures = {"s": seconds, "CPU s": server.cpu_seconds() - before, "MiB": server.peak_mib()}
    return {f"{job}, {unit}": figure for unit, figure in figures.items()}, reply


def measure_store(program: str, home: Path, count: int) -> dict[str, float]:
    with running(program, home):
        fill_store(home / "store", count)
    reindex, added = measure_job(program, home, "reindex")
    collection, objects = measure_job(program, home, "gc")
    assert (added["templates"], objects["deleted"]) == (count * 9 // 10, count * 3 // 10), (added, objects)
    return reindex | collection


def show(heading: str, results: dict[int, dict[str, float]]) -> None:
    small, large = results.values()
    print(f"\n{heading:28}" + "".join(f"{count:>12,}" for count in results) + f"{'ratio':>8}")
    for name in small:
        print(f"{name:28}{small[name]:12.2f}{large[name]:12.2f}{large[name] / small[name]:8.2f}", flush=True)


def compare_catalogs(program: str, root: Path) -> None:
    filled, results = 0, {}
    with running(program, root):
        pass
    for count in 1_000, 1_500_000:
        fill_catalog(root, range(filled, count))
        filled, results[count] = count, measure_catalog(program, root, count)
    show("Templates", results)


def compare_stores(program: str, root: Path) -> None:
    show(
        "Manifests", {count: measure_store(program, root / str(count), count) for count in (15_000, 150_000)}
    )


def main(program: str, *chosen: str) -> None:
    parts = {"catalog": compare_catalogs, "store": compare_stores}
    if unknown := set(chosen) - set(parts):
        sys.exit(f"unknown part {unknown.pop()}: choose among {' and '.join(parts)}")
    for name in chosen or parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](program, Path(directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
