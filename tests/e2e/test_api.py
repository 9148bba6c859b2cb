"""The control plane."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import images
import pytest
from e2b import (
    AuthenticationException,
    NotFoundException,
    Sandbox,
    SandboxException,
    SandboxQuery,
    SandboxState,
)
from harness import edit, run


def test_the_lane_is_what_it_claims(server, sandbox):
    info = server.api("GET", "/aenv/v1/info").json
    assert (info["vmm"], info["diskExport"]) == (server.vmm, server.disk_export)
    assert server.vmm in os.readlink(f"/proc/{server.processes()[sandbox.sandbox_id]}/exe")
    assert (server.home / "run/vms" / sandbox.sandbox_id / "disk").is_block_device() == (
        server.disk_export == "ublk"
    )


@pytest.mark.vmm_neutral
def test_get_list_and_kill():
    def ids(**query):
        pages, found = Sandbox.list(SandboxQuery(**query), limit=1), []
        while pages.has_next:
            found += [info.sandbox_id for info in pages.next_items()]
        return found

    metadata = {"a b&c": "100% =+ü"}
    first, second = Sandbox.create("tools", metadata=metadata), Sandbox.create("TOOLS")
    assert second.pause() and not second.pause()
    info = first.get_info()
    assert (info.name, info.state, info.metadata, info.memory_mb) == (
        "tools",
        SandboxState.RUNNING,
        metadata,
        1024,
    )
    assert ids() == [second.sandbox_id, first.sandbox_id]
    assert ids(metadata=metadata) == [first.sandbox_id]
    assert ids(state=[SandboxState.PAUSED]) == [second.sandbox_id]

    for sandbox in first, second:
        assert sandbox.kill() and not sandbox.kill() and not sandbox.is_running()
        with pytest.raises(NotFoundException):
            sandbox.connect()


@pytest.mark.vmm_neutral
def test_a_sandbox_of_another_size(server):
    box = server.cli("start", "-d", "tools", "--cpu", "2", "--memory", "256", "--disk", "64")
    server.cli("pause", box)
    sandbox = Sandbox.connect(box)
    cpus, memory_kib = run(sandbox, "nproc; awk '/MemTotal/ { print $2 }' /proc/meminfo").split()
    assert cpus == "2" and 128 << 10 < int(memory_kib) < 256 << 10
    assert "No space left" in run(sandbox, "probe fill /big 70 1 2>&1 || true", timeout=0)


@pytest.mark.heavy
def test_a_write_past_the_disks_size_fails_and_spoils_no_capture(sandbox):
    past_the_end = "for d in /dev/vd?; do dd if=/dev/zero of=$d bs=4k seek=9999999 count=1 conv=fsync; done"
    assert "Input/output error" in run(sandbox, f"({past_the_end}) 2>&1 || true")
    assert sandbox.pause()


@pytest.mark.vmm_neutral
def test_racing_requests_take_turns(server, sandbox):
    def post(verb):
        return server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/{verb}", {"timeout": 3600}).status

    sandbox.files.write("/file", "kept")
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(post, ["pause"] * 4)) == [204, 409, 409, 409]
        assert sorted(pool.map(post, ["connect"] * 4)) == [200, 200, 200, 201]
        assert set(pool.map(post, ["pause", "connect", "snapshots"] * 2)) <= {200, 201, 204, 409}
    assert sandbox.connect().files.read("/file") == "kept"


@pytest.mark.vmm_neutral
def test_a_wrong_key_and_an_unknown_template(server):
    with pytest.raises(AuthenticationException, match="API key is missing or wrong"):
        Sandbox.create("tools", api_key="e2b_" + "0" * 40)
    with pytest.raises(SandboxException, match="no-such-thing.* was not found.*aenv pull"):
        Sandbox.create("no-such-thing")
    for method, path in [
        ("GET", "/v2/sandboxes"),
        ("POST", "/aenv/v1/pulls"),
        ("GET", "/nowhere"),
        ("PUT", "/snapshots"),
    ]:
        assert server.api(method, path, key="").status == 401
    assert server.api("GET", "/v2/sandboxes").json == []


@pytest.mark.one_node
@pytest.mark.heavy
def test_a_start_that_fails_halfway_says_why_and_leaves_nothing(server, tmp_path):
    image = images.layout(tmp_path, [images.layer(images.entry("doomed"))])
    server.cli("pull", f"oci:{image}", "--name", "doomed")
    template = json.loads(server.cli("template", "list"))[-1]["templateID"]
    path = server.manifest_file(template)
    (layer,) = json.loads(path.read_text())["image"]["layers"]

    # First the guest finds damage, as it mounts; then the volume server does.
    edit(path, lambda manifest: manifest["image"]["layers"][0].update(size=4096))
    with pytest.raises(SandboxException, match="mount /dev/vd.1 as erofs"):
        Sandbox.create("doomed")
    os.truncate(server.home / "store/layers" / layer["id"], 600)
    with pytest.raises(SandboxException, match=f"{layer['id']}: damaged layer"):
        Sandbox.create("doomed")
    assert json.loads(server.cli("ls")) == []

    report = server.try_cli("store", "check")
    assert report.returncode == 1 and f"{template}: the layer {layer['id']}" in report.stdout
    server.cli("template", "rm", "doomed")
