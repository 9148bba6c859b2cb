"""aenv beside Docker with runc, gVisor, and CRIU, on one host and with one image."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from containers import RUNTIMES, Docker, Runtime, engine, unpack
from server import MIB, Server, bytes_of, timed, with_base

T = TypeVar("T")
COPIES = 16
IDLE_SECONDS = 30
WARM = """
import asyncio, http.server, json, signal, sqlite3, unittest
state = [json.dumps({"number": number}) for number in range(100_000)]
open("/dev/shm/warm", "w").close()
signal.pause()
"""
UNTIL_WARM = "until [ -e /dev/shm/warm ]; do sleep 0.2; done"


def at_once(work: Callable[[T], str], inputs: Iterable[T]) -> list[str]:
    with ThreadPoolExecutor(1000) as pool:
        return list(pool.map(work, inputs))


def report(peer: str, name: str, samples: list[float], unit: str = "ms") -> None:
    print(
        f"{peer}: {name}: {statistics.median(samples) * (1000 if unit == 'ms' else 1):.1f} {unit}", flush=True
    )


def host_memory() -> tuple[int, int]:
    """What the host cannot drop, kernel included, and the pages of files that are mapped."""
    available, mapped, shared = (
        bytes_of(Path("/proc/meminfo"), it) for it in ("MemAvailable", "Mapped", "Shmem")
    )
    return -available, mapped - shared


def starts(
    peer: str, start: Callable[[], str], remove: Callable[[str], object], options: argparse.Namespace
) -> None:
    remove(start())
    times = []
    for _ in range(options.rounds):
        time.sleep(options.rest)
        seconds, started = timed(start)
        times.append(seconds)
        remove(started)
    report(peer, "to the first command", times)
    time.sleep(IDLE_SECONDS)
    before = host_memory()
    seconds, burst = timed(lambda: at_once(lambda _: start(), range(options.burst)))
    report(peer, f"burst of {options.burst}", [seconds])
    time.sleep(IDLE_SECONDS)
    grown = sum(max(now - then, 0) for then, now in zip(before, host_memory(), strict=True))
    report(peer, "memory of an idle one", [grown / MIB / options.burst], "MiB")
    for started in burst:
        remove(started)


def own_checkpoints(server: Server, options: argparse.Namespace) -> None:
    def answering(sandbox: str) -> str:
        server.run_program(sandbox, "true")
        return sandbox

    def warm() -> str:
        sandbox = server.create()
        server.run_program(sandbox, "sh", "-c", f'python3 -c "$0" >/dev/null 2>&1 & {UNTIL_WARM}', WARM)
        time.sleep(options.rest)
        return sandbox

    def once() -> tuple[float, float]:
        pause = server.act(sandbox := warm(), "pause")
        time.sleep(options.rest)
        assert server.call("GET", "/aenv/v1/node")["keptVms"] == 0
        return pause, server.act(sandbox, "resume") + timed(lambda: answering(sandbox))[0]

    def fork(sandbox: str) -> list[str]:
        children = server.call("POST", f"/sandboxes/{sandbox}/fork", {"count": COPIES, "timeout": 3600})
        return at_once(answering, (child["sandbox"]["sandboxID"] for child in children))

    pauses, resumes = zip(*(once() for _ in range(options.rounds)), strict=True)
    report("aenv", "checkpoint", list(pauses))
    report("aenv", "restore, to a command", list(resumes))
    server.kill_all()
    source = warm()
    report("aenv", f"{COPIES} copies", [timed(lambda: fork(source))[0]])


def checkpoints(peer: str, runtime: Runtime, options: argparse.Namespace) -> None:
    def checkpoint() -> tuple[float, str]:
        runtime.run(container := runtime.start(), "sh", "-c", UNTIL_WARM)
        time.sleep(options.rest)
        seconds, path = timed(lambda: runtime.checkpoint(container))
        runtime.remove(container)
        return seconds, path

    def once() -> tuple[float, float]:
        saving, path = checkpoint()
        time.sleep(options.rest)
        restoring, container = timed(lambda: runtime.restore(path))
        runtime.remove(container)
        return saving, restoring

    saves, restores = zip(*(once() for _ in range(options.rounds)), strict=True)
    report(peer, "checkpoint", list(saves))
    report(peer, "restore, to a command", list(restores))
    saving, path = checkpoint()
    restoring, _ = timed(lambda: at_once(runtime.restore, [path] * COPIES))
    report(peer, f"{COPIES} copies", [saving + restoring])


def measure_own(options: argparse.Namespace) -> None:
    with with_base(options.program) as server:

        def start() -> str:
            server.run_program(sandbox := server.create(), "true")
            return sandbox

        starts("aenv", start, lambda sandbox: server.call("DELETE", f"/sandboxes/{sandbox}"), options)
        own_checkpoints(server, options)


def measure_engine(options: argparse.Namespace, image: Path) -> None:
    with tempfile.TemporaryDirectory() as work, engine(Path(work), image) as socket:
        for name in RUNTIMES:
            docker = Docker(socket, name)
            starts(f"Docker with {name}", docker.start, docker.remove, options)


def measure_runtimes(options: argparse.Namespace, image: Path) -> None:
    with tempfile.TemporaryDirectory() as work:
        unpack(image, root := Path(work, "root"))
        for name, peer in ("runsc", "runsc"), ("runc", "runc with CRIU"):
            (bundle := Path(work, name)).mkdir()
            with closing(Runtime(name, bundle, root, ["python3", "-c", WARM])) as runtime:
                checkpoints(peer, runtime, options)


def main() -> None:
    parts = ["aenv", "docker", "runtimes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--burst", type=int, default=16)
    parser.add_argument("--rest", type=float, default=5, help="seconds before each measure")
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    options = parser.parse_args()
    image = Path(os.environ["BASE_IMAGE"])
    if "aenv" in options.only:
        measure_own(options)
    if "docker" in options.only:
        measure_engine(options, image)
    if "runtimes" in options.only:
        measure_runtimes(options, image)


if __name__ == "__main__":
    main()
