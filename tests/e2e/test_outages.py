"""Sandboxes wait out an outage, a full staging area and a full disk, and can be ended meanwhile."""

import contextlib
import json
import mmap
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from far import end_all_vms, restart_with_empty_cache, serving_from_s3
from harness import CAN_RESEND, Server, hold, run, small_disk, wait_until
from images import pull_noise

pytestmark = [pytest.mark.one_node, pytest.mark.heavy]
MIB = 1 << 20
# As a VMM does once the kernel has stopped reading ahead for it. SIGKILL alone does not end such a fault.
FAULT_WITHOUT_READ_AHEAD = """
import mmap, os, sys
memory = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
memory.madvise(mmap.MADV_RANDOM)
memory[:: 1 << 16]
"""


@pytest.fixture(scope="module")
def far_server(server, s3, tools, tmp_path_factory):
    with serving_from_s3(server, s3, "outages", tools, tmp_path_factory.mktemp("far")) as far:
        yield far


@pytest.fixture
def far(far_server):
    yield far_server
    end_all_vms(far_server)


def pull_to_store(far, s3, probe, directory, mib):
    """Also returns the path of the layer that has the noise."""
    far.settle()
    s3.log.clear()
    image, checksum = pull_noise(far, probe, directory, mib)
    far.settle()
    return image, checksum, max(s3.seen("PUT", "/layers/"), key=lambda it: it.size).path.partition("?")[0]


def patiently(sandbox, command):
    return run(sandbox, command, timeout=0, request_timeout=0)


def wait_for_waiters(server, count=1):
    wait_until(lambda: server.storage()["requestsWaiting"] >= count, server.storage)


def kill_and_see_it_gone(server, sandbox):
    vmm = server.processes()[sandbox.sandbox_id]
    vm = (server.home / "run/vms" / sandbox.sandbox_id).resolve().name
    assert server.api("DELETE", f"/sandboxes/{sandbox.sandbox_id}").status == 204
    traces = (f"/proc/{vmm}", *(server.home / "run" / it / vm for it in ("vms", "volumes/ledgers")))
    wait_until(lambda: not any(map(os.path.exists, traces)), patience=60)
    assert server.ending(sandbox)["reason"] == "killed"


def test_stalled_reads_hold_up_no_other_fetch_and_no_kill(far, s3, probe, tmp_path):
    def read_drive(offset):
        with (
            mmap.mmap(-1, 4096) as page,
            contextlib.suppress(OSError),
            open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as drive,
        ):
            os.preadv(drive.fileno(), [page], offset)

    image, _, layer = pull_to_store(far, s3, probe, tmp_path / "stalled", 16)
    other_image, checksum, _ = pull_to_store(far, s3, probe, tmp_path / "other", 2)
    restart_with_empty_cache(far)
    stalled, other = far.create(image), far.create(other_image)
    run(stalled, "probe sum /bin/probe")
    # More than the store gets threads. A ublk device queues fewer, so there only the guest reads.
    count = 300 if far.disk_export == "fuse" else 0
    path = far.home / "run/vms" / stalled.sandbox_id / "image"
    with ThreadPoolExecutor(count + 1) as pool, s3.injecting(lambda it: it.path == layer and "stall"):
        pool.submit(patiently, stalled, "probe sum /noise")
        wait_for_waiters(far)
        # The offsets lie within the noise.
        reads = [pool.submit(read_drive, 8 * MIB + number * 16384) for number in range(count)]
        wait_for_waiters(far, count)
        assert run(other, "probe sum /noise", timeout=120) == checksum
        assert not any(read.done() for read in reads)
        kill_and_see_it_gone(far, stalled)
        wait_until(lambda: far.storage()["requestsWaiting"] == 0)


def test_of_two_that_wait_for_the_same_memory_one_is_killed_and_one_goes_on(far, s3):
    parent = far.create("tools")
    hold(parent, 16)
    memory, snapshot = run(parent, "probe ask sum"), parent.create_snapshot().snapshot_id
    parent.kill()
    restart_with_empty_cache(far)
    doomed, survivor = far.create(snapshot), far.create(snapshot)
    with ThreadPoolExecutor(2) as pool:
        # As S3 answers credentials that have expired.
        with s3.injecting(lambda request: (400, {})):
            file = far.home / "run/vms" / doomed.sandbox_id / "memory"
            process = subprocess.Popen([sys.executable, "-c", FAULT_WITHOUT_READ_AHEAD, file])
            wait_for_waiters(far)
            process.kill()
            process.wait(60)

            pool.submit(patiently, doomed, "probe ask sum")
            wait_for_waiters(far)
            reading = pool.submit(patiently, survivor, "probe ask sum")
            kill_and_see_it_gone(far, doomed)
            assert not reading.done()
        assert reading.result() == memory


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_a_start_in_an_outage_is_told_to_come_back_and_a_missing_layer_is_damage(far, s3, probe, tmp_path):
    def refuse(request):
        """All of the image's layer, and all but the indexes of the paused sandbox's."""
        start = int(request.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        return (request.path == layer or 0 < start < sizes.get(request.path, 0) - MIB // 4) and (503, {})

    image, _, layer = pull_to_store(far, s3, probe, tmp_path / "away", 4)
    paused = far.create("tools")
    hold(paused, 4)
    memory = run(paused, "probe ask sum")
    s3.log.clear()
    paused.pause()
    restart_with_empty_cache(far)
    sizes = Counter()
    for upload in s3.seen("PUT", "/layers/"):
        sizes[upload.path.partition("?")[0]] += upload.size
    starts = {"/v2/sandboxes": {"templateID": image}, f"/sandboxes/{paused.sandbox_id}/resume": {}}
    with s3.injecting(refuse), ThreadPoolExecutor(2) as pool:
        created, resumed = pool.map(lambda start: far.api("POST", *start), starts.items())
    assert (created.status, "a registry is not available" in created.json["message"]) == (503, True), created
    assert (resumed.status, "volumes are not available" in resumed.json["message"]) == (503, True), resumed
    assert run(paused.connect(), "probe ask sum") == memory

    sandbox = far.create(image)
    with s3.injecting(lambda request: request.path == layer and (404, {})):
        assert "Input/output error" in patiently(sandbox, "probe sum /noise 2>&1 || true")
    sandbox.kill()
    assert far.ending(sandbox)["reason"] == "lost"


@pytest.mark.skipif(not CAN_RESEND, reason="the kernel cannot send FUSE requests again")
def test_a_volume_server_takes_over_without_the_store(far, s3, probe, tmp_path):
    image, checksum, _ = pull_to_store(far, s3, probe, tmp_path / "takeover", 2)
    sandbox = far.create(image)
    run(sandbox, "echo kept > /file; sync")
    with ThreadPoolExecutor(1) as pool:
        with s3.injecting(lambda request: "refuse"):
            shutil.rmtree(far.home / "cache")
            far.kill_helper("volume-server")
            wait_until(lambda: far.api("GET", "/aenv/v1/store").status == 200, patience=60)
            command = "echo 3 > /proc/sys/vm/drop_caches; probe sum /noise; cat /file"
            reading = pool.submit(patiently, sandbox, command)
            wait_for_waiters(far)
        assert reading.result().split() == [checksum, "kept"]
    sandbox.pause()
    assert run(sandbox.connect(), "cat /file") == "kept"


@pytest.mark.long
def test_sandboxes_write_more_than_staging_holds(far):
    def collect():
        return json.loads(far.cli("store", "gc", "--grace", "0"))["keptBytes"]

    def read_back(sandbox):
        return patiently(sandbox, "echo 3 > /proc/sys/vm/drop_caches; probe sum /file")

    with far.restarted_with("--staging-size", "16MiB"):
        before, sandboxes = collect(), {far.create("tools"): mib for mib in (10, 36)}
        sums = [
            patiently(own, f"probe fill /file {mib} {mib}; probe sum /file; sync")
            for own, mib in sandboxes.items()
        ]
        idle, writer = sandboxes
        assert far.storage()["unsealedBytes"] <= 17 * MIB and collect() > before + 28 * MIB
        far.cli("store", "check")
        if CAN_RESEND:
            far.kill_helper("volume-server")
        assert read_back(idle) == sums[0]
        copy = far.create(snapshot := writer.create_snapshot(mode="filesystem").snapshot_id)
        writer.kill()
        collect()
        assert read_back(copy) == sums[1]

        far.kill_all()
        far.cli("snapshot", "rm", snapshot)
        wait_until(lambda: collect() < before + 8 * MIB)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_readers_and_writers_outlast_an_outage_of_six_minutes(far, s3, probe, tmp_path):
    image, checksum, _ = pull_to_store(far, s3, probe, tmp_path / "long", 4)
    resumed = far.create("tools")
    hold(resumed, 16)
    memory = run(resumed, "probe ask sum")
    resumed.pause()
    restart_with_empty_cache(far, "--staging-size", "16MiB")
    reader, writer = far.create(image), far.create("tools")
    resumed.connect(timeout=3600)
    written = run(
        writer,
        "probe fill /dev/shm/file 40 1; probe sum /dev/shm/file",
    )
    work = {
        reader: "probe sum /noise",
        resumed: "probe ask sum",
        writer: "cp /dev/shm/file /file; sync; echo 3 > /proc/sys/vm/drop_caches; probe sum /file",
    }
    with ThreadPoolExecutor(3) as pool:
        with s3.injecting(lambda request: "stall"):
            calls = [pool.submit(patiently, *each) for each in work.items()]
            time.sleep(360)
            assert not any(call.done() for call in calls)
        assert [call.result() for call in calls] == [checksum, memory, written]
    for sandbox in work:
        sandbox.kill()
        assert far.ending(sandbox)["reason"] == "killed"


@contextlib.contextmanager
def kept_full(directory):
    """Something else takes every byte that becomes free in a running server's home, whose ballast is gone."""

    def fill():
        for step in 1 << 24, 1 << 20, 1 << 12:
            with contextlib.suppress(OSError):
                while True:
                    os.posix_fallocate(file.fileno(), filler.stat().st_size, step)

    def keep_filling():
        while not finished.wait(0.005):
            fill()

    filler, finished = directory / "filler", threading.Event()
    with filler.open("wb") as file, ThreadPoolExecutor(1) as pool:
        try:
            fill()
            pool.submit(keep_filling)
            wait_until(lambda: (directory / "run/volumes/ballast").stat().st_size == 0)
            wait_until(lambda: shutil.disk_usage(directory).free == 0)
            yield lambda: filler.stat().st_size
        finally:
            finished.set()
            filler.unlink()


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_space_can_be_freed_on_a_disk_that_is_kept_full(server, tools, probe, tmp_path):
    def frees(mib, action):
        before = taken()
        action()
        wait_until(lambda: taken() > before + mib * MIB, lambda: f"only {taken() - before} bytes", 60)

    def delete_and_collect(template):
        assert small.api("DELETE", f"/templates/{template}").status == 204
        # An image's layers take two runs.
        for _ in range(2):
            small.cli("store", "gc", "--grace", "0")

    (home := tmp_path / "home").mkdir()
    with small_disk(home, 768):
        small = Server(server.program, home, server.vmm, server.disk_export)
        small.start()
        try:
            image = small.cli("pull", f"oci:{tools}")
            templates = [pull_noise(small, probe, tmp_path / f"noise-{number}", 4)[0] for number in range(3)]
            writer, doomed = small.create(image), small.create(image)
            checksum = run(writer, "probe fill /dev/shm/file 8 1; probe sum /dev/shm/file")
            run(doomed, "probe fill /file 8 1; sync")
            small.settle()
            with ThreadPoolExecutor(1) as pool:
                with kept_full(home) as taken:
                    command = (
                        "cp /dev/shm/file /file; sync; echo 3 > /proc/sys/vm/drop_caches; probe sum /file"
                    )
                    writing = pool.submit(patiently, writer, command)
                    wait_for_waiters(small)
                    frees(3, lambda: delete_and_collect(templates[0]))
                    frees(4, doomed.kill)
                assert writing.result() == checksum
            writer.kill()
            assert [small.ending(sandbox)["reason"] for sandbox in (writer, doomed)] == ["killed"] * 2

            # The disk fills before this image is uploaded, and the deletions come after it.
            away = (home / "store/layers").rename(home / "away")
            stuck, _ = pull_noise(small, probe, tmp_path / "stuck", 8)
            with kept_full(home) as taken:
                away.rename(home / "store/layers")
                frees(3, lambda: delete_and_collect(templates[1]))
                assert small.storage()["uploadsWaiting"]
                frees(7, lambda: small.api("DELETE", f"/templates/{stuck}"))
                small.settle()
                for _ in range(2):
                    assert small.stop() == 0
                    small.start()
                frees(3, lambda: delete_and_collect(templates[2]))
            small.cli("store", "check")
        finally:
            small.stop()
