"""A disk of 16 layers as the VMM gets it, against qemu-storage-daemon's export of as many qcow2 files."""

import contextlib
import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from server import MIB, compare, with_base

LAYERS = 16
BLOCK = 64 << 10
# A part of the disk that its idle guest does not use.
START, SIZE = 10_300 * MIB, 256 * MIB
ROUNDS = 3
JOBS = {
    "4 KiB random read": ("randread", "4k"),
    "1 MiB sequential read": ("read", "1m"),
    "4 KiB random write": ("randwrite", "4k"),
    "1 MiB sequential write": ("write", "1m"),
}


def write_layer(disk: Path, number: int) -> None:
    """Every sixteenth block. The buffer is aligned, for a block device's sake."""
    descriptor = os.open(disk, os.O_WRONLY | os.O_DIRECT)
    with mmap.mmap(-1, BLOCK) as block:
        block.write(os.urandom(BLOCK))
        for offset in range(START + number * BLOCK, START + SIZE, LAYERS * BLOCK):
            os.pwrite(descriptor, block, offset)
    os.close(descriptor)


def fio(disk: Path, pattern: str, size: str) -> float:
    """MiB a second, of one thread that waits for each request, as a VMM's does."""
    options = f"--name=job --direct=1 --rw={pattern} --bs={size} --offset={START} --size={SIZE} --runtime=3"
    options += " --time_based --ioengine=psync --fallocate=none --output-format=json"
    (job,) = json.loads(subprocess.check_output(["fio", f"--filename={disk}", *options.split()]))["jobs"]
    return float(job["read"]["bw_bytes"] + job["write"]["bw_bytes"]) / MIB


@contextlib.contextmanager
def ours(program: str, export: str) -> Iterator[Path]:
    with with_base(program, "--disk-export", export) as server:
        sandbox = server.create()
        disk = (server.home / "run/vms" / sandbox / "disk").resolve()
        for number in range(LAYERS):
            write_layer(disk, number)
            server.act(sandbox, "snapshots")
        server.settle()
        yield disk


@contextlib.contextmanager
def exported(image: Path, mountpoint: Path) -> Iterator[Path]:
    mountpoint.touch()
    drive = f"driver=qcow2,node-name=top,file.driver=file,file.filename={image}"
    export = f"type=fuse,id=export,node-name=top,mountpoint={mountpoint},writable=on"
    with subprocess.Popen(["qemu-storage-daemon", "--blockdev", drive, "--export", export]) as daemon:
        try:
            while not mountpoint.stat().st_size and daemon.poll() is None:
                time.sleep(0.01)
            yield mountpoint
        finally:
            daemon.terminate()


@contextlib.contextmanager
def peer() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        directory, backing = Path(name), list[str]()
        for number in range(LAYERS + 1):
            image = directory / f"{number}.qcow2"
            subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", *backing, image, "20G"], check=True)
            backing = ["-F", "qcow2", "-b", str(image)]
            with exported(image, directory / "disk") as disk:
                if number < LAYERS:
                    write_layer(disk, number)
                else:
                    yield disk


def measure(disk: Path, other: Path) -> Iterator[tuple[str, float, float]]:
    for name, job in JOBS.items():
        rounds = [(fio(disk, *job), fio(other, *job)) for _ in range(ROUNDS)]
        yield name, statistics.median(own for own, _ in rounds), statistics.median(its for _, its in rounds)


def main() -> None:
    for export in ["fuse", *(["ublk"] if Path("/dev/ublk-control").exists() else [])]:
        with ours(sys.argv[1], export) as disk, peer() as other:
            for name, own, its in measure(disk, other):
                compare(f"{name} over {export}", own, its, "MiB/s", "qemu-storage-daemon's")


if __name__ == "__main__":
    main()
