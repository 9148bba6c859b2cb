"""A server whose store is a bucket in MinIO."""

import contextlib
import itertools
import json
import mmap
import os
import shutil
import subprocess
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import certificates
import minio
import pytest
from e2b import SandboxException
from far import end_all_vms, restart_with_empty_cache, serving_from_s3
from harness import fork, hold, run, wait_until
from images import pull_noise
from proxy import Proxy
from world import DOMAIN

pytestmark = [pytest.mark.vmm_neutral, pytest.mark.one_node]
MIB = 1 << 20


@pytest.fixture(scope="module")
def far_server(server, s3, tools, tmp_path_factory):
    with serving_from_s3(server, s3, "some/prefix", tools, tmp_path_factory.mktemp("far")) as far:
        yield far


@pytest.fixture
def far(far_server, s3):
    far_server.settle()
    s3.log.clear()
    yield far_server
    end_all_vms(far_server)


def grown(archive, directory, mib):
    """The base image, with this much noise in its one layer."""
    with tarfile.open(archive) as saved:
        saved.extractall(directory)
    with tarfile.open(directory / "layer.tar", "a") as tar, open("/dev/urandom", "rb") as noise:
        for number in range(mib // 32):
            info = tarfile.TarInfo(f"usr/lib/noise-{number}")
            info.size = 32 * MIB
            tar.addfile(info, noise)
    digest = subprocess.check_output(["sha256sum", directory / "layer.tar"], text=True).split()[0]
    (directory / "config.json").write_text(json.dumps({"rootfs": {"diff_ids": [f"sha256:{digest}"]}}))
    return directory


@pytest.mark.timeout(1800)
@pytest.mark.slow
def test_python_starts_on_a_little_of_its_image_and_sooner_the_second_time(far, s3, target, tmp_path):
    def start_python(image):
        restart_with_empty_cache(far)
        # So that what is counted is the image's, and not the blank's.
        run(far.create("tools"), "true")
        waits = far.storage()["waits"]
        s3.log.clear()
        sandbox = far.create(image)
        assert run(sandbox, "python3 -c 'print(6 * 7)'", timeout=0) == "42"
        waits = far.storage()["waits"] - waits
        sandbox.kill()
        return sum(exchange.size for exchange in s3.seen("GET", "/layers/")), waits

    base = target / "base.tar"
    for name, archive in {"base": base, "huge": grown(base, tmp_path, 3072)}.items():
        far.cli("pull", f"docker-archive:{archive}", "--name", name)
        far.settle()
        assert len(s3.seen("PUT", "partNumber")) > 1, "it went up in parts"
        fetched, first_waits = start_python(name)
        wait_until(lambda: s3.seen("PUT", "/traces/"))
        prefetched, later_waits = start_python(name)
        print(f"{name}: {fetched} bytes and {first_waits} waits, then {prefetched} and {later_waits}")
        assert max(fetched, prefetched) <= 32 * MIB and later_waits <= first_waits / 3

        far.kill_all()
        far.stop()
        far.start()
        s3.log.clear()
        run(far.create(name), "python3 -c pass", timeout=0)
        assert sum(exchange.size for exchange in s3.seen("GET", "/layers/")) < fetched / 4, (
            "the cache is kept"
        )


@pytest.mark.slow
def test_images_of_ten_times_the_cache_run_at_once_within_its_bound(far, probe, tmp_path):
    def watch_cache():
        while not finished.wait(0.01):
            sizes.append(sum(path.stat().st_blocks * 512 for path in (far.home / "cache").iterdir()))

    images = dict(pull_noise(far, probe, tmp_path / f"noise-{number}", 20) for number in range(4))
    sizes, finished = [], threading.Event()
    with far.restarted_with("--cache-size", "8MiB"), ThreadPoolExecutor(5) as pool:
        pool.submit(watch_cache)
        try:
            checksums = list(
                pool.map(lambda name: run(far.create(name), "probe sum /noise", timeout=0), images)
            )
        finally:
            finished.set()
        far.kill_all()
    assert checksums == list(images.values()) and 7 * MIB < max(sizes) <= 8 * MIB


@pytest.mark.slow
def test_no_damaged_read_reaches_a_guest(far, s3, probe, tmp_path):
    image, checksum = pull_noise(far, probe, tmp_path / "damaged", 8)
    far.settle()
    s3.log.clear()
    unread, its_checksum = pull_noise(far, probe, tmp_path / "unread", 2)
    far.settle()
    its_layer = max(s3.seen("PUT", "/layers/"), key=lambda exchange: exchange.size).path
    paused = far.create("tools")
    hold(paused, 4)
    memory = run(paused, "probe ask sum")
    paused.pause()
    restart_with_empty_cache(far)

    faults = itertools.chain(
        ["stall"], itertools.cycle(["corrupt", None, "truncate", None, "refuse", None, None])
    )
    with s3.injecting(lambda request: next(faults) if request.command == "GET" else None):
        assert run(paused.connect(), "probe ask sum") == memory
        assert run(far.create(image), "probe sum /noise", timeout=0) == checksum

    sandbox = far.create(unread)
    run(sandbox, "probe sum /bin/probe")
    with s3.injecting(lambda request: "corrupt" if request.path == its_layer else None):
        assert "Input/output error" in run(sandbox, "probe sum /noise 2>&1 || true", timeout=0)
    assert run(sandbox, "probe sum /noise", timeout=0) == its_checksum, "and the damage was not cached"
    sandbox.kill()
    assert far.ending(sandbox)["reason"] == "lost", "what it did after that error proves nothing"


def test_a_sandbox_whose_memory_cannot_be_read_is_lost(far, s3):
    sandbox = far.create("tools")
    hold(sandbox, 32)
    sandbox.pause()
    restart_with_empty_cache(far)
    run(sandbox.connect(), "probe ask notes")
    with s3.injecting(lambda request: "corrupt" if "/layers/" in request.path else None):
        # Any page may be the first that is read.
        with contextlib.suppress(SandboxException):
            run(sandbox, "probe ask sum > /dev/null 2>&1 &")
        ending = far.ending(sandbox)
    assert ending["reason"] == "lost" and "on its memory, a read failed" in ending["detail"]


def test_stalled_reads_hold_up_no_cached_read_of_the_same_image(far, s3, probe, tmp_path):
    def read_drive(offset):
        """As a VMM does, but past the host's cache, which would join the reads into one."""
        with mmap.mmap(-1, 4096) as page:
            os.preadv(drive, [page], offset)
            return page[:]

    def stall(request):
        """Not the guests' memory, of which any page may be needed for the first time."""
        if request.command == "GET" and request.path.startswith(noise):
            recovered.wait()

    image, checksum = pull_noise(far, probe, tmp_path / "stalled", 16)
    restart_with_empty_cache(far)
    noise = max(s3.seen("PUT", "/layers/"), key=lambda upload: upload.size).path.partition("?")[0]
    stalled, other = far.create(image), far.create(image)
    cached = run(other, "probe sum /bin/probe")
    run(stalled, "probe sum /bin/probe")
    drive = os.open(far.home / "run/vms" / stalled.sandbox_id / "image", os.O_RDONLY | os.O_DIRECT)
    # More than FUSE has threads. The offset lies within the noise.
    count, offset, recovered = 100, 15 * MIB, threading.Event()
    with open(drive), ThreadPoolExecutor(count + 1) as pool, s3.injecting(stall):
        try:
            waits = far.storage()["waits"]
            reading = pool.submit(run, stalled, "probe sum /noise", timeout=0, request_timeout=0)
            wait_until(lambda: far.storage()["waits"] > waits)
            pages = [pool.submit(read_drive, offset) for _ in range(count)]
            wait_until(lambda: far.storage()["waits"] > waits + count)

            os.posix_fadvise(drive, 0, 0, os.POSIX_FADV_DONTNEED)
            again = "echo new > /new; sync; echo 3 > /proc/sys/vm/drop_caches; probe sum /bin/probe"
            assert run(other, again, timeout=120) == cached
            assert not any(read.done() for read in (reading, *pages))
        finally:
            recovered.set()
        assert reading.result() == checksum
        assert {page.result() for page in pages} == {read_drive(offset)}


def test_an_outage_loses_nothing_and_kills_no_sandbox(far, s3, probe, soak, tmp_path):
    image, checksum = pull_noise(far, probe, tmp_path / "outage", 4)
    restart_with_empty_cache(far)
    reader, writer = far.create(image), far.create("tools")
    hold(writer)
    run(writer, "probe ask before")
    run(reader, "probe sum /bin/probe")
    with ThreadPoolExecutor(2) as pool:
        with s3.injecting(lambda request: "refuse"):
            reading = pool.submit(run, reader, "probe sum /noise", timeout=0, request_timeout=0)
            writer.set_timeout(3600)
            wait_until(lambda: far.storage()["uploadError"])
            saving = pool.submit(
                far.cli, "snapshot", "create", writer.sandbox_id, "--name", "saved", "--wait"
            )
            wait_until(lambda: far.api("GET", "/aenv/v1/templates/saved").status == 200)
            time.sleep(60 if soak else 5)
            assert not reading.done() and not saving.done()
            assert far.api("GET", "/aenv/v1/templates/saved").json["durable"] is False
        assert reading.result() == checksum
    assert far.api("GET", f"/aenv/v1/templates/{saving.result()}").json["durable"]
    assert [run(box, "probe ask notes") for box in (writer, far.create("saved"))] == ["before"] * 2
    uploads = [exchange.path for exchange in s3.seen("PUT", "/layers/")]
    assert len(uploads) == len(set(uploads)), "each went up once"


def test_writes_wait_for_uploads(far, s3):
    with far.restarted_with("--staging-size", "32MiB"), ThreadPoolExecutor(1) as pool:
        sandbox = far.create("tools")
        with s3.injecting(lambda request: "refuse" if request.command != "GET" else None):
            run(sandbox, "probe fill /first 20 1", timeout=0)
            sandbox.create_snapshot(mode="filesystem")
            writing = pool.submit(run, sandbox, "probe fill /second 20 2 && sync", timeout=0)
            wait_until(lambda: far.storage()["unsealedBytes"] > 10 * MIB)
            time.sleep(1)
            status = far.storage()
            assert not writing.done() and status["unsealedBytes"] + status["stagedBytes"] <= 33 * MIB
        writing.result()
        run(sandbox, "probe fill /third 20 3 && sync", timeout=0)
        far.kill_all()


@pytest.mark.slow
def test_an_empty_home_on_the_same_bucket_gets_everything_back(far, s3, world):
    sandbox = far.create("tools", metadata={"job": "x"})
    hold(sandbox)
    run(sandbox, "probe ask snapshot; echo kept > /file")
    far.cli("snapshot", "create", sandbox.sandbox_id, "--name", "moved")
    far.cli("snapshot", "create", sandbox.sandbox_id, "--name", "moved", "--wait")
    far.cli("snapshot", "rm", far.cli("snapshot", "create", sandbox.sandbox_id))
    fork(sandbox)[0].kill()
    run(sandbox, "probe ask paused")
    sandbox.pause()
    far.settle()
    before = far.cli("template", "list"), far.cli("ls")

    far.stop()
    shutil.rmtree(far.home)
    usual = far.env
    far.env = usual | {
        "AWS_ENDPOINT_URL": f"http://{DOMAIN}:{s3.server_port}",
        "AWS_S3_ADDRESSING_STYLE": "virtual",
    }
    far.start()
    far.env = usual
    assert far.cli("template", "list") == "[]"
    assert json.loads(far.cli("store", "reindex"))["sandboxes"] == 1
    assert (far.cli("template", "list"), far.cli("ls")) == before and s3.log[-1].host.startswith("bucket.")
    assert json.loads(far.cli("store", "reindex")) == {"templates": 0, "sandboxes": 0, "damaged": 0}

    collected = json.loads(far.cli("store", "gc", "--grace", "0"))
    assert collected["deleted"] > 0
    assert json.loads(far.cli("store", "status"))["storedBytes"] == collected["keptBytes"] > 1 << 20
    far.cli("resume", sandbox.sandbox_id)
    assert run(sandbox, "probe ask notes; echo; cat /file").split() == ["snapshot", "paused", "kept"]
    assert run(far.create("moved"), "probe ask notes") == "snapshot"
    far.cli("store", "check")


def test_a_store_that_cannot_be_used_is_named_with_its_cause(far, tmp_path):
    def refusal(**changes):
        return far.refusal(
            "serve", "--listen", "127.0.0.1:0", env=far.env | changes | {"AENV_HOME": str(tmp_path)}
        )

    assert "set AWS_ACCESS_KEY_ID" in refusal(AWS_SECRET_ACCESS_KEY="")
    assert "SignatureDoesNotMatch" in refusal(AWS_SECRET_ACCESS_KEY="wrong")
    assert "NoSuchBucket" in refusal(AENV_STORE="s3://missing")
    # AWS answers in these ways, and MinIO does not.
    for status, code, remedy in [
        (301, "PermanentRedirect", "AWS_REGION"),
        (400, "AuthorizationHeaderMalformed", "AWS_REGION"),
        (400, "ExpiredToken", "expired"),
        (403, "AccessDenied", "policy"),
    ]:
        reply = status, {}, f"<Error><Code>{code}</Code></Error>".encode()
        with Proxy(None) as aws, aws.injecting(lambda _, reply=reply: reply):
            assert remedy in refusal(AWS_ENDPOINT_URL=f"http://{aws.address}")


def test_a_store_is_reached_by_a_profile_a_private_certificate_or_a_role(far, s3, world, tmp_path):
    def store(**variables):
        env = dict.fromkeys(far.env, "") | {"AENV_HOME": str(tmp_path), "HOME": str(tmp_path)}
        env = {name: value for name, value in env.items() if value or name.startswith("AWS_")}
        checks = far.try_cli("doctor", env=env | {"AENV_STORE": "s3://bucket/other", **variables}).stdout
        return next(check["detail"] for check in json.loads(checks) if check["name"] == "store")

    key, secret = minio.LOGIN.values()
    own = certificates.self_signed(tmp_path, "own", "IP:127.0.0.1")
    with Proxy(s3.upstream, tls=certificates.serving(own)) as secure:
        (tmp_path / ".aws").mkdir()
        (tmp_path / ".aws/config").write_text(f"[profile lab]\nendpoint_url = https://{secure.address}")
        keys = f"[lab]\naws_access_key_id = {key}\naws_secret_access_key = {secret}"
        (tmp_path / ".aws/credentials").write_text(keys)
        assert "AWS_CA_BUNDLE" in store(AWS_PROFILE="lab")
        assert "can be read" in store(AWS_PROFILE="lab", AWS_CA_BUNDLE=str(own[0]))

    seen = []
    (tmp_path / "token").write_text("token")
    role = {
        "AccessKeyId": key,
        "SecretAccessKey": secret,
        "Token": "session",
        "Expiration": "2999-01-01T00:00:00Z",
    }
    # MinIO knows no such session, so the reply is that of a store which does.
    with (
        Proxy(None) as agent,
        agent.injecting(lambda _: (200, {}, json.dumps(role).encode())),
        s3.injecting(lambda request: seen.append(request.headers) or (404, {})),
    ):
        detail = store(
            AENV_S3_CREDENTIALS="instance-role",
            AWS_CONTAINER_CREDENTIALS_FULL_URI=f"http://{agent.address}/keys",
            AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=str(tmp_path / "token"),
            AWS_CA_BUNDLE=str(own[0]),
            AWS_ENDPOINT_URL_S3=f"http://{DOMAIN}:{s3.server_port}",
            AWS_S3_ADDRESSING_STYLE="virtual",
        )
    assert "can be read" in detail and any(
        (it["Host"], it["X-Amz-Security-Token"]) == (f"bucket.{DOMAIN}:{s3.server_port}", "session")
        for it in seen
    )


def test_parts_are_equal_and_an_object_that_fails_blocks_no_other(far, s3):
    def refuse_last_step(request):
        if request.command == "POST" and "uploadId=" in request.path:
            return 400, {}, b"<Error><Code>InvalidPart</Code></Error>"

    def is_durable(snapshot):
        return far.api("GET", f"/aenv/v1/templates/{snapshot}").json["durable"]

    def snapshot(command):
        run(sandbox := far.create("tools"), command)
        return far.cli("snapshot", "create", sandbox.sandbox_id, "--no-memory")

    with s3.injecting(refuse_last_step):
        large = snapshot(f"head -c {27 * MIB} /dev/urandom >/noise")
        wait_until(lambda: "InvalidPart" in (far.storage().get("uploadError") or ""))
        small = snapshot("touch /small")
        wait_until(lambda: is_durable(small))
        assert not is_durable(large) and s3.seen("DELETE", "uploadId=")
    far.settle()
    assert is_durable(large)
    assert {put.size for put in s3.seen("PUT", "partNumber=") if "partNumber=4" not in put.path} == {8 * MIB}


@pytest.mark.slow
def test_a_single_nodes_volume_outlasts_its_home(server, s3, tools, tmp_path):
    with serving_from_s3(server, s3, "volumes", tools, tmp_path / "home") as lone:
        lone.cli("volume", "create", "data")
        sandbox = lone.create("tools", volume_mounts={"/data": "data"})
        run(sandbox, "mkdir /data/a; probe fill /data/a/large 3 1; mv /data/a /data/b")
        digest = run(sandbox, "probe sum /data/b/large")
        sandbox.pause()
        lone.settle()
        writer = lone.create("tools", volume_mounts={"/data": "data"})
        run(writer, "echo synced | dd of=/data/last conv=fsync")
        writer.kill()
        lone.stop()
        shutil.rmtree(lone.home)
        lone.start()
        assert json.loads(lone.cli("store", "reindex"))["volumes"] == 1
        assert run(lone.attach(sandbox.sandbox_id), "probe sum /data/b/large; cat /data/last").split() == [
            *digest.split(),
            "synced",
        ]


@pytest.mark.long
def test_changes_to_a_volume_wait_through_an_outage_and_do_not_fail_for_it(far, s3):
    """The catalog takes each change at once, so a later attempt finds its own work done."""
    volume = far.api("POST", "/volumes", {"name": "data"}).json["volumeID"]
    sandbox = far.create("tools", volume_mounts={"/data": "data"})
    changes = "mkdir new", "mv old new", "ln old new", "ln -s old new", "set -C; echo text >new"
    run(sandbox, "cd /data; for n in 0 1 2 3 4; do mkdir $n; touch $n/old; done")
    with ThreadPoolExecutor(len(changes)) as pool:
        with s3.injecting(lambda request: (403, {})):
            jobs = [
                pool.submit(run, sandbox, f"cd /data/{n}; {it}", timeout=0) for n, it in enumerate(changes)
            ]
            wait_until(lambda: all("new" in far.cli("volume", "list", "data", f"/{n}") for n in range(5)))
            # The guest asks again after five seconds.
            wait(jobs, timeout=12)
            assert not any(job.done() for job in jobs), [job.exception() for job in jobs if job.done()]
        assert [job.result() for job in jobs] == [""] * len(changes)
    assert run(sandbox, "cat /data/4/new") == "text"
    far.api("DELETE", f"/volumes/{volume}")
