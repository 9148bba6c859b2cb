"""Collection, expiry and export, on a store in a directory."""

import json
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import registry
from e2b import Sandbox
from harness import Server, fork, hold, run, wait_until
from images import entry, layer, layout, skopeo_copy, tools_layer
from proxy import Proxy

pytestmark = pytest.mark.vmm_neutral
MIB = 1 << 20


def collect(server):
    """An unused layer of an image takes two runs."""
    server.settle()
    for _ in range(2):
        server.cli("store", "gc", "--grace", "0")


@pytest.mark.one_node
def test_two_servers_share_a_store_and_collection_takes_only_garbage(server, probe, tmp_path):
    def work(on):
        template = on.cli("pull", f"oci:{image}")
        parent = on.create(template)
        hold(parent)
        run(parent, f"probe ask {on.port}; probe fill /own 4 {on.port}")
        snapshot = parent.create_snapshot().snapshot_id
        (child,) = fork(parent)
        child.create_snapshot(name="files", mode="filesystem")
        # From here on, only the running child needs any of it.
        for name in template, snapshot, "files":
            on.cli("template", "rm", name)
        parent.kill()
        on.cli("store", "gc")
        return child, run(child, "probe sum /own; probe sum /noise")

    image = layout(
        tmp_path / "shared", [tools_layer(probe), layer(entry("noise", random.randbytes(4 * MIB)))]
    )
    other = Server(server.program, tmp_path / "home", server.vmm, server.disk_export)
    other.start("--store", server.home / "store")
    try:
        other.settle()
        collect(server)
        before = server.stored_bytes()
        with ThreadPoolExecutor(2) as pool:
            children = list(pool.map(work, (server, other)))
        other.settle()
        collect(server)
        collect(other)
        for on, (child, checksums) in zip((server, other), children, strict=True):
            child.pause()
            look = (
                "probe ask notes; echo; echo 3 > /proc/sys/vm/drop_caches; probe sum /own; probe sum /noise"
            )
            assert run(child.connect(), look) == f"{on.port}\n{checksums}"
        server.cli("store", "check", "--deep")

        server.kill_all(), other.kill_all(), other.settle()
        assert server.stored_bytes() > before + 12 * MIB
        collect(server)
        assert server.stored_bytes() < before + MIB
        assert run(server.create(server.cli("pull", f"oci:{image}")), "probe sum /noise") in children[0][1]
    finally:
        other.stop()


@pytest.mark.one_node
@pytest.mark.slow
def test_a_store_on_another_filesystem_is_read_through_the_cache(server, tools, tmp_path):
    (store := tmp_path / "store").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "store", store], check=True)
    other = Server(server.program, tmp_path / "home", server.vmm, server.disk_export, {"AENV_STORE": store})
    try:
        other.start()
        sandbox = other.create(other.cli("pull", f"oci:{tools}"))
        hold(sandbox)
        checksum = run(sandbox, "probe ask kept > /dev/null; probe fill /own 2 1; probe sum /own")
        sandbox.pause()
        other.stop()
        shutil.rmtree(other.home / "cache")
        other.start()
        look = "probe ask notes; echo; echo 3 > /proc/sys/vm/drop_caches; probe sum /own"
        assert run(sandbox.connect(), look).split() == ["kept", checksum]
        assert other.storage()["fetchedBytes"] > 2 * MIB
        other.kill_all()
    finally:
        other.stop()
        subprocess.run(["umount", store], check=True)


@pytest.mark.one_node
@pytest.mark.slow
def test_unused_templates_expire_if_asked(server, tools, tmp_path):
    other = Server(server.program, tmp_path, server.vmm, server.disk_export)
    other.start("--expire-unused", "15s")
    try:
        for name in "used", "unused":
            other.cli("pull", f"oci:{tools}", "--name", name)
        wait_until(lambda: other.create("used").kill() and "unused" not in other.cli("template", "list"))
        assert [template["names"] for template in json.loads(other.cli("template", "list"))] == [["used"]]
    finally:
        other.stop()


def test_an_export_is_the_snapshots_filesystem_as_an_image(server, target, probe, tmp_path):
    def parse(listing):
        lines = dict(line.split("\t")[:2] for line in listing.splitlines())
        written_by_the_agent = "./etc/hostname", "./etc/resolv.conf", "./etc/mtab", "./.dockerenv"
        return {path: line for path, line in lines.items() if path not in written_by_the_agent}

    marked = entry("marked", b"x", mode=0o4755, owner=(7, 8), xattrs={"user.note": b"\xff"})
    image = layout(tmp_path / "source", [tools_layer(probe), layer(marked, entry("gone"))], {"Env": ["A=b"]})
    sandbox = Sandbox.create(server.cli("pull", f"oci:{image}"))
    # None of it is synced. Tar keeps times to the second.
    changes = "rm /gone; echo new > /srv/new; ln /srv/new /srv/same; mkfifo /srv/pipe; mknod /srv/null c 1 3"
    run(sandbox, f"{changes}; touch -d 2020-01-01 /srv/* /etc/hosts")
    expected = parse(run(sandbox, "probe tree /"))
    snapshot = server.cli("snapshot", "create", sandbox.sandbox_id)

    server.cli("snapshot", "export", snapshot, f"oci:{tmp_path}/out:one")
    subprocess.run(["umoci", "unpack", "--image", f"{tmp_path}/out:one", tmp_path / "bundle"], check=True)
    assert parse(subprocess.check_output([probe, "tree", tmp_path / "bundle/rootfs"], text=True)) == expected
    assert (tmp_path / "bundle/rootfs/srv/new").stat().st_nlink == 2
    assert "A=b" in json.loads((tmp_path / "bundle/config.json").read_text())["process"]["env"]

    def lead_uploads_elsewhere(request):
        """The registry names an upload's place after the host that it was asked as."""
        if request.command == "POST":
            request.headers.replace_header("Host", elsewhere.address)
            token[:] = [request.headers["Authorization"]]

    def take_upload(request):
        leaked.append(request.headers["Authorization"])
        request.headers["Authorization"] = token[0]

    token, leaked = [], []
    with registry.running(target, tmp_path) as host, Proxy(host) as front, Proxy(host) as elsewhere:
        docker = registry.logged_in(front.address, tmp_path)
        with front.injecting(lead_uploads_elsewhere), elsewhere.injecting(take_upload):
            server.cli("snapshot", "export", "source", f"{front.address}/public/app:1", env=docker)
        assert leaked == [None, None], "the login goes only to the registry's own origin"
        skopeo_copy(f"docker://{host}/public/app:1", f"oci:{tmp_path}/back:1", "--src-tls-verify=false")
    assert Sandbox.create(server.cli("pull", f"oci:{tmp_path}/back")).files.exists("/gone")
