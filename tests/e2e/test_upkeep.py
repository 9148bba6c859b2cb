"""Servers that share a store, and what a collection takes besides deleted records."""

import json
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import minio
import overlaybd
import pytest
import registry
from e2b import Sandbox
from harness import Server, edit, hold, run, stopped, wait_until
from images import entry, layer, layout, pull_noise

pytestmark = [pytest.mark.vmm_neutral, pytest.mark.one_node]
NOTHING = {"templates": 0, "sandboxes": 0, "damaged": 0}
LOOK = "echo 3 > /proc/sys/vm/drop_caches; probe ask notes; echo; cat /file"


@pytest.fixture
def start(server, tmp_path):
    """Starts servers of the test's own, by default on one store."""

    def start(name, env=None):
        env = env or {"AENV_STORE": tmp_path / "store"}
        servers.append(Server(server.program, tmp_path / name, server.vmm, server.disk_export, env))
        servers[-1].start()
        return servers[-1]

    servers = []
    yield start
    for own in servers:
        if own.process.poll() is None:
            own.kill_all()
            own.stop()


def store(server, *arguments):
    return json.loads(server.cli("store", *arguments))


def collect(server):
    """An unused layer of an image takes two runs."""
    for _ in range(2):
        store(server, "gc", "--grace", "0")


def connect(server, sandbox_id):
    return Sandbox.connect(sandbox_id, timeout=3600, **server.sdk_options())


def start_sized(server, *size):
    return connect(server, server.cli("start", "-d", "tools", *size))


def blanks(server):
    """The shapes of those in the store."""
    server.settle()
    roots = [json.loads(path.read_text()) for path in (server.home / "store/roots").glob("?" * 48)]
    manifests = [
        server.home / "store/manifests" / it["manifests"][0] for it in roots if it["holder"] == "blank"
    ]
    return [json.loads(path.read_text())["shape"] for path in manifests]


@pytest.mark.slow
def test_reindex_leaves_a_live_server_its_records_and_a_stopped_one_its_data(start, tools):
    first, second = start("first"), start("second")
    first.cli("pull", f"oci:{tools}", "--name", "tools")
    sandbox = first.create("tools")
    hold(sandbox)
    run(sandbox, "probe ask both; echo kept > /file")
    sandbox.create_snapshot(name="saved")
    sandbox.pause()
    first.settle()
    assert store(second, "reindex") == NOTHING
    assert store(second, "check")["notInCatalog"] == 3

    first.stop()
    assert store(second, "reindex") == {"templates": 2, "sandboxes": 1, "damaged": 0}
    adopted = connect(second, sandbox.sandbox_id)
    run(adopted, "probe ask second")
    adopted.pause()
    for name in "tools", "saved":
        second.cli("template", "rm", name)
    collect(second)
    assert store(second, "reindex") == NOTHING, "what the adopter has deleted stays deleted"

    first.start()
    assert store(second, "forget") == {"released": 0}, "its server has come back"
    collect(second)
    store(first, "check", "--deep")
    for box in sandbox.connect(), first.create("saved"):
        assert run(box, LOOK).split() == ["both", "kept"]
    first.kill_all()
    for name in "tools", "saved":
        first.cli("template", "rm", name)
    collect(first)
    store(second, "check", "--deep")
    assert run(adopted.connect(), LOOK).split() == ["both", "second", "kept"]


def test_check_finds_a_record_without_its_root_and_a_collection_writes_that_again(server, tmp_path):
    def pull(name):
        server.cli("pull", f"oci:{layout(tmp_path / name, [layer(entry(name))])}", "--name", name)
        template = server.api("GET", f"/aenv/v1/templates/{name}").json["templateID"]
        return template, server.manifest_file(template), server.home / "store/roots" / template

    def problems():
        report = server.try_cli("store", "check")
        assert report.returncode == 1
        return dict(problem.split(": ", 1) for problem in json.loads(report.stdout)["problems"])

    ended, _, its_root = pull("ended")
    edit(
        its_root,
        lambda root: root.update(holder={"ended": {"at": {"secs_since_epoch": 0, "nanos_since_epoch": 0}}}),
    )
    gone, *its_files = pull("gone")
    for path in its_files:
        path.unlink()
    try:
        found = problems()
        assert "aenv store gc" in found[ended] and "manifest" in found[gone] and len(found) == 2
        store(server, "gc")
        assert list(problems()) == [gone]
    finally:
        for name in "ended", "gone":
            server.cli("template", "rm", name)
    store(server, "check")


@pytest.mark.long
def test_a_collection_spares_a_layer_that_is_dated_long_before_its_root_lands(start, s3, tools):
    def delay_documents(request):
        if request.command == "PUT" and any(
            shelf in request.path for shelf in ("/conversions/", "/manifests/")
        ):
            reached.set()
            collected.wait()

    uploader, collector = (start(name, minio.environment(s3, "slow")) for name in ("uploader", "collector"))
    uploader.settle(), collector.settle()
    reached, collected = threading.Event(), threading.Event()
    with s3.injecting(delay_documents):
        try:
            uploader.cli("pull", f"oci:{tools}", "--name", "tools")
            wait_until(reached.is_set)
            # With no grace period, the layer is as old as one that took hours to go up.
            store(collector, "gc", "--grace", "0")
        finally:
            collected.set()
    uploader.settle()
    store(collector, "check", "--deep")


@pytest.mark.slow
def test_unused_blanks_are_collected_and_their_descendants_go_on(server):
    def sizes():
        return {shape["disk_mib"] for shape in blanks(server)} & {71, 72, 73}

    killed, running = start_sized(server, "--disk", "71"), start_sized(server, "--disk", "72")
    paused = start_sized(server, "--disk", "73", "--memory", "201")
    for box in running, paused:
        hold(box)
        run(box, "probe ask before; echo kept > /file")
    killed.kill()
    paused.pause()
    assert sizes() == {71, 72, 73}
    collect(server)
    assert sizes() == {72}, "only the one under a VM stays"
    running.pause()
    collect(server)
    assert sizes() == set()
    store(server, "check", "--deep")
    for box in running, paused:
        assert run(box.connect(), LOOK).split() == ["before", "kept"]
    assert run(start_sized(server, "--disk", "71"), "echo again") == "again"


@pytest.mark.slow
def test_a_server_keeps_few_blanks_however_many_sizes_it_is_asked_for(server):
    first = start_sized(server, "--disk", "100")
    run(first, "echo kept > /file")
    for mib in range(101, 125):
        start_sized(server, "--disk", str(mib)).kill()
    wait_until(lambda: sum(100 <= shape["disk_mib"] < 125 for shape in blanks(server)) <= 16)
    collect(server)
    first.pause()
    assert run(first.connect(), "echo 3 > /proc/sys/vm/drop_caches; cat /file") == "kept"


@pytest.mark.slow
def test_a_kill_during_a_blanks_boot_leaks_no_vm_and_wastes_no_boot(start, tools):
    def booting():
        return set(server.processes(with_spares=True)) - before

    server = start("home", {"AENV_SPARES": "0"})
    server.cli("pull", f"oci:{tools}", "--name", "tools")
    server.settle()
    roots = set((server.home / "store/roots").iterdir())
    sandbox = start_sized(server, "--memory", "203")
    sandbox.pause(keep_memory=False)
    server.settle()
    # Its resume needs a new blank once the server has lost that one.
    (blank,) = set((server.home / "store/roots").glob("?" * 48)) - roots
    blank.unlink()
    server.stop()
    server.start()
    before = set(server.processes())
    with ThreadPoolExecutor(1) as pool:
        resuming = pool.submit(
            server.api, "POST", f"/sandboxes/{sandbox.sandbox_id}/connect", {"timeout": 60}
        )
        (boot,) = wait_until(booting)
        with stopped(server.processes(with_spares=True)[boot]):
            sandbox.kill()
        assert resuming.result().status == 404
    wait_until(lambda: not booting() and blank.exists(), lambda: f"{booting()} still runs, or made no blank")


@pytest.mark.parametrize("is_silent", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_server_starts_during_an_outage_and_runs_what_it_has(start, s3, tools, is_silent):
    def fail(request):
        is_silent and recovered.wait()
        return "refuse"

    far, recovered = start("far", minio.environment(s3, f"outage-{is_silent}")), threading.Event()
    far.cli("pull", f"oci:{tools}", "--name", "tools")
    sandbox = far.create("tools")
    hold(sandbox)
    run(sandbox, "probe ask before; echo kept > /file")
    sandbox.pause()
    far.stop()
    with s3.injecting(fail):
        try:
            far.start()
            assert run(sandbox.connect(), LOOK).split() == ["before", "kept"]
            new = far.create("tools")
            run(new, "echo new > /file")
            far.reload()
            far.stop(signal.SIGKILL)
            far.start()
            new.pause()
        finally:
            recovered.set()
    far.settle()
    collect(far)
    store(far, "check", "--deep")
    assert run(new.connect(), "cat /file") == "new"


@pytest.mark.slow
def test_the_parts_of_an_upload_that_was_cut_short_are_freed(start, s3, probe, tmp_path):
    def refuse_to_end(request):
        return "refuse" if "uploadId" in request.path and request.command != "PUT" else None

    def uploads(method):
        return {
            exchange.path.partition("uploadId=")[2].partition("&")[0]
            for exchange in s3.seen(method, "uploadId")
        }

    far = start("far", minio.environment(s3, "parts"))
    far.settle()
    s3.log.clear()
    with s3.injecting(refuse_to_end):
        pull_noise(far, probe, tmp_path / "noise", 10)
        wait_until(lambda: far.storage()["uploadError"])
    far.settle()
    assert uploads("DELETE") and uploads("PUT") == uploads("DELETE") | uploads("POST")

    # This time its server never comes back.
    with s3.injecting(refuse_to_end):
        pull_noise(far, probe, tmp_path / "other noise", 10)
        wait_until(lambda: far.storage()["uploadError"])
        far.stop()
    collector = start("collector", minio.environment(s3, "parts"))
    collect(collector)
    assert len(uploads("PUT") - uploads("DELETE") - uploads("POST")) == 1, "its hold keeps it"
    for path in (s3.bucket / "parts/holds").iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    collect(collector)
    assert uploads("PUT") == uploads("DELETE") | uploads("POST")


def test_logins_and_layer_templates_that_nothing_needs_are_collected(server, target, tmp_path):
    def names():
        return {name for template in json.loads(server.cli("template", "list")) for name in template["names"]}

    subprocess.run(
        ["mkfs.ext4", "-q", "-b", "4096", tmp_path / "disk", "1M"], check=True, capture_output=True
    )
    disk = (tmp_path / "disk").read_bytes()
    blob = overlaybd.zstd_zfile(overlaybd.lsmt(disk, bytes(len(disk))))
    image = layout(tmp_path / "lazy", [blob], compressions=["plain"], annotate=overlaybd.annotations)
    logins = server.home / "secrets/registries"
    with registry.running(target, tmp_path) as host:
        registry.push(image, f"{host}/private/lazy", "--preserve-digests", "--dest-compress=false")
        before = set(logins.glob("*"))
        server.cli("pull", f"{host}/private/lazy", "--name", "lazy", env=registry.logged_in(host, tmp_path))
    (login,) = set(logins.glob("*")) - before

    extra, before = layout(tmp_path / "extra", [layer(entry("file", b"added"))]), names()
    server.cli("pull", f"oci:{extra}", "--name", "layer-of-mine")
    sandbox = start_sized(server, "--layer", f"oci:{extra}")
    (automatic,) = names() - before - {"layer-of-mine"}
    store(server, "gc")
    assert automatic in names(), "it was used just now"
    collect(server)
    assert names() - before == {"layer-of-mine"} and login.exists()
    for name in "lazy", "layer-of-mine":
        server.cli("template", "rm", name)
    collect(server)
    assert not login.exists()
    assert sandbox.files.read("/file") == "added"
    store(server, "check", "--deep")
