"""Memory under work like training: tasks on a shared base run their tests, and pause at every step."""

import argparse
import io
import os
import statistics
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server import MIB, Server, bytes_of, running

PROMISED_MIB = 1024
IDLE_SECONDS = 60
SAMPLE_SECONDS = 10
TESTS = """
import numpy

def test_solves():
    matrix = numpy.random.default_rng({seed}).random((50, 50))
    assert numpy.allclose(matrix @ numpy.linalg.solve(matrix, numpy.ones(50)), 1)

def test_sorts():
    assert (numpy.diff(numpy.sort(numpy.random.default_rng({seed}).random(100_000))) >= 0).all()
"""


def import_tasks(server: Server, count: int) -> list[str]:
    with tarfile.open(os.environ["SCIENCE_IMAGE"]) as image:
        layer = image.extractfile("layer.tar")
        assert layer
        base = server.upload(layer.read())
    names = [f"task-{number}" for number in range(count)]
    for number, name in enumerate(names):
        with tarfile.open(fileobj=(own := io.BytesIO()), mode="w") as archive:
            files = {"test_task.py": TESTS.format(seed=number).encode(), "data": os.urandom(MIB)}
            for path, content in files.items():
                entry = tarfile.TarInfo(f"task/{path}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        server.call(
            "POST", "/aenv/v1/images", {"name": name, "layers": [base, server.upload(own.getvalue())]}
        )
    return names


def sample(server: Server) -> tuple[float, float]:
    """The MiB that are promised to running sandboxes, and those that are used."""
    return server.call("GET", "/aenv/v1/node")["vms"] * PROMISED_MIB, server.used_bytes() / MIB


def idle_overcommit(server: Server, name: str) -> float:
    time.sleep(IDLE_SECONDS)
    promised, used = sample(server)
    print(f"overcommit, idle {name}: {promised / used:.1f} times, with {used:.0f} MiB used", flush=True)
    return promised / used


def pause_and_resume(server: Server, sandbox: str) -> None:
    server.act(sandbox, "pause")
    # The model thinks for longer than a paused sandbox's VM is kept.
    while (server.home / "run/vms" / sandbox).exists():
        time.sleep(0.1)
    server.act(sandbox, "resume")


def step(server: Server, sandbox: str) -> None:
    pause_and_resume(server, sandbox)
    server.run(sandbox, "cat /task/test_task.py >>/task/log")


def report_untouched(server: Server, template: str) -> None:
    sandbox = server.create(template)
    pause_and_resume(server, sandbox)
    time.sleep(SAMPLE_SECONDS)
    memory = (server.home / "run/vms" / sandbox / "memory").resolve().name
    for process in server.processes():
        if f" {memory} " in (process / "maps").read_text():
            anonymous = bytes_of(process / "status", "RssAnon") / MIB
            print(f"private memory of a resumed sandbox's VMM: {anonymous:.1f} MiB", flush=True)
    server.kill_all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--count", type=int, default=48)
    parser.add_argument("--images", type=int, default=12)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    samples, done = list[tuple[float, float]](), threading.Event()
    with tempfile.TemporaryDirectory() as home, running(options.program, Path(home)) as server:

        def keep_sampling() -> None:
            while not done.wait(SAMPLE_SECONDS):
                samples.append(sample(server))

        tasks = import_tasks(server, options.images)
        report_untouched(server, tasks[0])
        sandboxes = [server.create(tasks[number % len(tasks)]) for number in range(options.count)]
        threading.Thread(target=keep_sampling, daemon=True).start()
        with ThreadPoolExecutor(2) as workers:
            list(
                workers.map(lambda sandbox: server.run(sandbox, "cd /task; python3 -m pytest -q"), sandboxes)
            )
            before = idle_overcommit(server, "after the tests")
            list(workers.map(lambda sandbox: step(server, sandbox), sandboxes * options.steps))
        after = idle_overcommit(server, "after the steps")
        done.set()
        server.kill_all()
    promised, used = zip(*samples, strict=True)
    print(f"overcommit after the steps: {after / before:.2f} times that before")
    print(f"overcommit, at the mean: {statistics.mean(promised) / statistics.mean(used):.1f} times")
    print(f"peak memory: {max(used):.0f} MiB")


if __name__ == "__main__":
    main()
