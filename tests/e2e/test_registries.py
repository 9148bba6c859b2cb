"""Registries as users have them. Behind each fault is a real registry."""

import json
import os
import random
import signal
import subprocess
from pathlib import Path

import overlaybd
import pytest
import registry
from images import digest, entry, layer, layout
from proxy import Proxy

pytestmark = pytest.mark.vmm_neutral
# As overlaybd's own converter wrote it. It is not this project's to carry.
HELLO = Path(os.environ.get("OVERLAYBD_HELLO_LAYOUT", Path(__file__).parents[3] / "shared/overlaybd-hello"))
AS_IT_IS = ["--preserve-digests", "--dest-compress=false"]


@pytest.fixture
def proxy(target, tmp_path):
    with registry.running(target, tmp_path) as host, Proxy(host) as proxy:
        yield proxy


def push_layers(proxy, directory, name, *contents):
    """Each content is a layer that holds it as /content."""
    tars = [layer(entry("content", content)) for content in contents]
    registry.push(layout(directory / name, tars), f"{proxy.upstream}/{name}")


def content_of(server, template):
    return server.create(template).files.read("/content", format="bytes")


def test_a_pull_outlasts_limits_expiry_redirects_and_broken_transfers(server, proxy, tmp_path):
    def serve_openly(request):
        """As a CDN does, to which the registry's token must not go."""
        leaked.append(request.headers["Authorization"])
        request.headers["Authorization"] = token[0]

    content, leaked, token = random.randbytes(300_000), [], []
    push_layers(proxy, tmp_path, "public/app", content)

    def fault(request):
        if "/blobs/" not in request.path or not (fault := next(faults, None)):
            return None
        token[:] = [request.headers["Authorization"]]
        if fault == "expire":
            return request.headers.replace_header("Authorization", "Bearer expired")
        return (307, {"Location": f"http://{cdn.address}{request.path}"}) if fault == "redirect" else fault

    faults = iter(["refuse", "expire", (429, {"Retry-After": "1"}), (503, {}), None, "truncate", "redirect"])
    with Proxy(proxy.upstream) as cdn, cdn.injecting(serve_openly), proxy.injecting(fault):
        assert content_of(server, server.cli("pull", f"{proxy.address}/public/app")) == content
    assert leaked == [None]

    with proxy.injecting(lambda request: (429, {"Retry-After": "21600"})):
        assert "rate limit" in server.refusal("pull", f"{proxy.address}/public/app")


def test_a_registry_with_basic_auth(server, target, tmp_path):
    with registry.running(target, tmp_path, basic_auth=True) as host:
        registry.push(layout(tmp_path / "app", [layer(entry("basic"))]), f"{host}/app")
        assert "docker login" in server.refusal("pull", f"{host}/app")
        assert server.cli("pull", f"{host}/app", env=registry.logged_in(host, tmp_path)).startswith(host)


def test_a_credential_helper(server, proxy, tmp_path):
    push_layers(proxy, tmp_path, "private/app", b"private")
    login = json.dumps(dict(zip(("Username", "Secret"), registry.LOGIN.split(":", 1), strict=True)))
    helper = tmp_path / "docker-credential-test"
    helper.write_text(f"#!/bin/sh\n[ $1,$(cat) = get,{proxy.address} ] && echo '{login}'")
    helper.chmod(0o755)
    env = {"DOCKER_CONFIG": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    for config in {"credsStore": "test"}, {"credsStore": "absent", "credHelpers": {proxy.address: "test"}}:
        (tmp_path / "config.json").write_text(json.dumps(config))
        server.cli("pull", f"{proxy.address}/private/app", env=env)


def test_mirrors_serve_docker_hubs_short_names(server, proxy, tmp_path):
    """The suite has no route to the Hub itself."""
    push_layers(proxy, tmp_path, "library/short", b"mirrored")
    with server.restarted_with("--registry-mirror", f"http://127.0.0.1:1,http://{proxy.address}"):
        assert content_of(server, server.cli("pull", "short")) == b"mirrored"
        server.kill_all()


def test_a_list_converts_a_shared_layer_once_and_can_be_run_again(server, proxy, tmp_path):
    shared = random.randbytes(1 << 20)
    for number in range(4):
        push_layers(proxy, tmp_path, f"public/task-{number}", shared, str(number).encode())
    lines = [
        "# tasks",
        "",
        *(f"{proxy.address}/public/task-{number} Task-{number} # why" for number in range(5)),
    ]
    (tmp_path / "list").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())

    first = server.try_cli("pull", "--from-file", tmp_path / "list")
    assert (first.returncode, sorted(first.stdout.split())) == (1, [f"task-{number}" for number in range(4)])
    assert "line 7" in first.stderr and "1 of 5" in first.stderr
    assert 1 <= len([exchange for exchange in proxy.log if exchange.size > len(shared)]) <= len(server.nodes)

    push_layers(proxy, tmp_path, "public/task-4", shared, b"4")
    proxy.log.clear()

    def interrupt(request):
        if "/blobs/" in request.path:
            client.kill()
            return "truncate"

    command = [server.program, "pull", "--from-file", tmp_path / "list"]
    with proxy.injecting(interrupt), subprocess.Popen(command) as client:
        assert client.wait() == -signal.SIGKILL
    assert len(server.cli("pull", "--from-file", tmp_path / "list").split()) == 5
    assert all("task-4" in exchange.path for exchange in proxy.log) and content_of(server, "task-4") == b"4"


@pytest.mark.skipif(not HELLO.exists(), reason="overlaybd's hello-world image is not here")
def test_overlaybds_own_sample_runs_from_a_registry(server, proxy):
    registry.push(f"{HELLO}:latest", f"{proxy.upstream}/public/hello", *AS_IT_IS)
    sandbox = server.cli("start", "-d", server.cli("pull", f"{proxy.address}/public/hello"))
    assert "Hello from Docker!" in server.cli("exec", sandbox, "/hello")
    assert "push it to one" in server.refusal("pull", f"oci:{HELLO}")


def test_an_overlaybd_image_is_read_by_ranges_and_never_stored(server, proxy, probe, tmp_path):
    root, disk, noise = tmp_path / "root", tmp_path / "disk", random.randbytes(3 << 20)
    root.mkdir()
    (root / "noise").write_bytes(noise)
    (root / "other").write_bytes(random.randbytes(1 << 20))
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "-d", root, disk, "16M"], check=True)
    lower = disk.read_bytes()
    subprocess.run(["debugfs", "-w", "-R", f"write {probe} probe", disk], check=True, capture_output=True)
    layers = [overlaybd.lsmt(lower, bytes(len(lower))), overlaybd.lsmt(disk.read_bytes(), lower)]
    blobs = [overlaybd.zstd_zfile(plain) for plain in layers]
    for name, content in {"private/lazy": blobs, "private/unchecked": layers}.items():
        image = layout(tmp_path / name, content, compressions=["plain"], annotate=overlaybd.annotations)
        registry.push(image, f"{proxy.upstream}/{name}", *AS_IT_IS)

    stored, login = server.stored_bytes(), registry.logged_in(proxy.address, tmp_path)
    sandbox = server.cli("start", "-d", server.cli("pull", f"{proxy.address}/private/lazy", env=login))
    server.cli("exec", sandbox, "/probe", "random")
    assert sum(exchange.size for exchange in proxy.seen("GET", digest(blobs[0]))) < len(noise) / 3
    assert server.stored_bytes() < stored + 100_000

    def reads_right(name):
        expected = subprocess.check_output([probe, "sum", root / name], text=True).strip()
        return server.cli("exec", sandbox, "/probe", "sum", f"/{name}") == expected

    faults = iter(["corrupt", None, "truncate", "refuse", (403, {})])
    with proxy.injecting(lambda request: next(faults, None)):
        assert reads_right("other") and not list(faults)
    with proxy.injecting(lambda request: request.headers.__delitem__("Range")):
        assert reads_right("noise")
    assert len([exchange for exchange in proxy.log if exchange.size == len(blobs[0])]) in (1, 2)
    assert "checksums" in server.refusal("pull", f"{proxy.address}/private/unchecked", env=login)
