"""What a rollback, a layer and an idle policy cost, and what the last one saves."""

import argparse
import io
import json
import os
import statistics
import tarfile
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from pathlib import Path
from urllib.request import Request, urlopen

from server import MIB, PORT, Server, compare, timed, with_base

ROUNDS = 20
LAYER_MIB = 200
# Each sandbox has a call under way for this long in each period.
ACTIVE_SECONDS, PERIOD_SECONDS = 6, 300
MEASURED_SECONDS = 75
IDLE_SECONDS = 2


def settled_ms(server: Server, work: Callable[[], object]) -> float:
    server.settle()
    return 1000 * timed(work)[0]


def rollback(server: Server) -> None:
    sandbox, resumes, rollbacks = server.create(), [], []
    request = {"snapshotID": server.call("POST", f"/sandboxes/{sandbox}/snapshots")["snapshotID"]}
    for _ in range(ROUNDS):
        server.act(sandbox, "pause")
        resumes.append(settled_ms(server, lambda: server.act(sandbox, "resume")))
        path = f"/aenv/v1/sandboxes/{sandbox}/rollback"
        rollbacks.append(settled_ms(server, partial(server.call, "POST", path, request)))
    compare("rollback", statistics.median(rollbacks), statistics.median(resumes), "ms", "a resume")
    server.kill_all()


def add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    archive.addfile(entry, io.BytesIO(content))


def pull_toolkit(server: Server) -> None:
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        for number in range(10 * LAYER_MIB):
            add(archive, f"opt/toolkit/{number // 50}/{number}", os.urandom(MIB // 10))
    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(path := Path(directory, "toolkit.tar"), mode="w") as archive:
            add(archive, "layer.tar", layer.getvalue())
            rootfs = {"type": "layers", "diff_ids": [f"sha256:{sha256(layer.getvalue()).hexdigest()}"]}
            add(
                archive,
                "config",
                json.dumps({"os": "linux", "architecture": "amd64", "rootfs": rootfs}).encode(),
            )
            add(
                archive, "manifest.json", json.dumps([{"Config": "config", "Layers": ["layer.tar"]}]).encode()
            )
        server.cli("pull", f"docker-archive:{path}", "--name", "toolkit")


def layers(server: Server) -> None:
    """Each start is of a template of its own, which so never becomes warm."""
    pull_toolkit(server)
    times: dict[str, list[float]] = {"": [], "toolkit": [], "toolkit:/opt/more": []}
    for _ in range(ROUNDS):
        for layer, own in times.items():
            name = server.cli(
                "pull", f"docker-archive:{os.environ['BASE_IMAGE']}", "--name", uuid.uuid4().hex
            )
            request = {"templateID": name.strip(), "layers": layer.split()}
            own.append(settled_ms(server, partial(server.call, "POST", "/v2/sandboxes", request)))
            server.kill_all()
    plain, over_root, at_path = map(statistics.median, times.values())
    compare(f"a start with {LAYER_MIB} MiB over the root", over_root, plain, "ms", "one without")
    compare(f"a start with {LAYER_MIB} MiB at a path", at_path, plain, "ms", "one without")


def command_ms(server: Server, sandbox: str, *argv: str) -> float:
    """On a connection of its own, so that threads can."""
    url = f"http://127.0.0.1:{PORT}/aenv/v1/sandboxes/{sandbox}/commands"
    key, offset, began = uuid.uuid4().hex, None, time.perf_counter()
    while True:
        body = json.dumps({"key": key, "argv": argv, "offset": offset}).encode()
        reply = json.load(urlopen(Request(url, body, {"X-API-KEY": server.key})))
        if reply["exit"]:
            assert reply["exit"]["code"] == 0, reply
            return 1000 * (time.perf_counter() - began)
        offset = reply["offset"]


def mean_mib(server: Server, count: int, idle: int | None) -> float:
    """Over a part of a period, in which they take their turns evenly."""
    request = {"templateID": "base", "timeout": 86400, "idleSeconds": idle}
    sandboxes = []
    for _ in range(count):
        sandboxes.append(server.call("POST", "/v2/sandboxes", request)["sandboxID"])
        # Emulated guests that all fall asleep at once would keep the cores busy for minutes.
        while idle and server.call("GET", "/aenv/v1/node")["vms"] > 10:
            time.sleep(0.1)
    began, samples, calls = time.monotonic(), [], []
    with ThreadPoolExecutor(count) as pool:
        for turn, sandbox in enumerate(sandboxes[: count * MEASURED_SECONDS // PERIOD_SECONDS]):
            due = turn * PERIOD_SECONDS / count
            time.sleep(max(0, began + due - time.monotonic()))
            calls.append(pool.submit(command_ms, server, sandbox, "sleep", str(ACTIVE_SECONDS)))
            # Only once as many fall asleep as wake.
            if due > 2 * (ACTIVE_SECONDS + IDLE_SECONDS) and turn % 4 == 0:
                samples.append(pool.submit(server.used_bytes))
    for call in calls:
        call.result()
    assert idle or server.call("GET", "/aenv/v1/node")["vms"] == count, "memory ran short: lower --count"
    server.kill_all()
    return statistics.mean(sample.result() for sample in samples) / MIB


def waking(server: Server) -> None:
    sandbox, asleep, awake = server.create(), [], []
    server.call("PUT", f"/aenv/v1/sandboxes/{sandbox}/idle", {"idleSeconds": 1})
    for _ in range(ROUNDS):
        while not server.call("GET", f"/sandboxes/{sandbox}").get("asleep"):
            time.sleep(0.1)
        server.settle()
        asleep.append(command_ms(server, sandbox, "true"))
        awake.append(command_ms(server, sandbox, "true"))
    compare(
        "a command that wakes", statistics.median(asleep), statistics.median(awake), "ms", "one that need not"
    )
    server.kill_all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument(
        "--count", type=int, default=200, help="of sandboxes that idle; with 0, that is left out"
    )
    options = parser.parse_args()
    with with_base(options.program) as server:
        for measure in rollback, layers, waking:
            measure(server)
        if options.count:
            with_policy, without = (mean_mib(server, options.count, idle) for idle in (IDLE_SECONDS, None))
            compare(f"{options.count} with an idle policy", with_policy, without, "MiB", "as many without")


if __name__ == "__main__":
    main()
