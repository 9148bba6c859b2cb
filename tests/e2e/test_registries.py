"""Registries as users have them. Behind each fault is a real registry."""

import base64
import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import certificates
import ecr
import overlaybd
import pytest
import registry
from harness import wait_until
from images import digest, entry, layer, layout
from projects import project
from proxy import Proxy
from world import HOST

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

    content, leaked, token, ranges = random.randbytes(300_000), [], [], []
    push_layers(proxy, tmp_path, "public/app", content)

    def fault(request):
        if "/blobs/" not in request.path or not (fault := next(faults, None)):
            return None
        token[:] = [request.headers["Authorization"]]
        ranges.append(request.headers["Range"])
        if fault == "expire":
            return request.headers.replace_header("Authorization", "Bearer expired")
        return (307, {"Location": f"http://{cdn.address}{request.path}"}) if fault == "redirect" else fault

    faults = iter(["refuse", "expire", (429, {"Retry-After": "1"}), (503, {}), None, "truncate", "redirect"])
    with Proxy(proxy.upstream) as cdn, cdn.injecting(serve_openly), proxy.injecting(fault):
        assert content_of(server, server.cli("pull", f"{proxy.address}/public/app")) == content
    assert leaked == [None] and ranges[-1].startswith("bytes=15"), "the layer goes on from its middle"

    said = json.dumps({"errors": [{"code": "TOOMANYREQUESTS", "message": "100 pulls in 6 hours"}]}).encode()
    with proxy.injecting(lambda request: (429, {"Retry-After": "21600"}, said)):
        refusal = server.refusal("pull", f"{proxy.address}/public/app")
    assert "rate limit" in refusal and "100 pulls in 6 hours" in refusal


def test_a_failure_that_may_pass_is_tried_again_and_says_so(server, proxy, tmp_path):
    push_layers(proxy, tmp_path, "public/app", b"content")

    def challenge(request):
        if "Authorization" not in request.headers:
            realm = f"http://{tokens.address}/token"
            return 401, {"WWW-Authenticate": f'Bearer realm="{realm}",scope="repository:public/app:pull"'}

    faults = iter([(429, {}), "refuse"])
    tokens = Proxy(registry.token_service_of(proxy.upstream))
    with tokens, proxy.injecting(challenge), tokens.injecting(lambda request: next(faults, None)):
        server.cli("pull", f"{proxy.address}/public/app")
    assert not list(faults)
    reply = server.api("POST", "/v2/sandboxes", {"templateID": "127.0.0.1:1/app"})
    assert (reply.status, reply.headers["Should-Retry"]) == (503, "true")


@pytest.mark.one_node
def test_a_pull_on_first_use_takes_the_projects_login_or_else_the_servers(server, proxy, tmp_path):
    push_layers(proxy, tmp_path, "private/app", b"private")
    image, (user, password) = f"{proxy.address}/private/app", registry.LOGIN.split(":", 1)

    def status(team):
        return team.api("POST", "/v2/sandboxes", {"templateID": image}).status

    with project(server) as red, project(server) as blue:
        env = {"AENV_API_KEY": red.key}
        server.cli("login", f"https://{proxy.address}/", "-u", user, input=f"\ufeff{password}\r\n", env=env)
        assert json.loads(red.cli("login")) == [{"registry": proxy.address}] and blue.cli("login") == "[]"
        assert (status(red), status(blue)) == (201, 404)
        red.cli("logout", proxy.address)
        assert "aenv login" in red.refusal("pull", image)

        (own := server.home / "secrets/docker").mkdir()
        registry.logged_in(proxy.address, own)
        assert status(blue) == 201
        shutil.rmtree(own)


@pytest.mark.one_node
def test_a_tag_is_checked_without_a_counted_pull_and_followed_when_it_moves(server, proxy, tmp_path):
    image = f"{proxy.address}/public/moving"
    push_layers(proxy, tmp_path, "public/moving", b"old")

    def content():
        found = content_of(server, image)
        server.kill_all()
        return found

    with server.reloaded_with("tag-check-interval = 1"):
        assert content() == b"old"
        proxy.log.clear()
        server.cli("pull", image, "--name", "pinned")
        wait_until(lambda: content() == b"old" and len(proxy.seen("HEAD", "/manifests/")) > 2)
        assert not proxy.seen("GET", "/manifests/")
        push_layers(proxy, tmp_path / "next", "public/moving", b"new")
        wait_until(lambda: content() == b"new")
    assert content_of(server, "pinned") == b"old"


@pytest.mark.one_node
def test_a_private_certificate_is_trusted_as_docker_would(server, proxy, world, tmp_path):
    push_layers(proxy, tmp_path, "public/app", b"content")
    own, client = (certificates.self_signed(tmp_path, name, f"IP:{HOST}") for name in ("own", "client"))
    token = registry.token(proxy.upstream, "public/app")

    def log_in(request):
        request.headers["Authorization"] = f"Bearer {token}"

    def pull(front):
        with front.injecting(log_in):
            return server.try_cli("pull", f"{front.address}/public/app").stderr

    with (
        Proxy(proxy.upstream, HOST, certificates.serving(own)) as secure,
        Proxy(proxy.upstream, HOST, certificates.serving(own, client[0])) as mutual,
        Proxy(proxy.upstream, HOST) as plain,
    ):
        assert "certs.d" in pull(secure) and "--insecure-registry" in pull(plain)
        (directory := tmp_path / "certs.d" / mutual.address).mkdir(parents=True)
        for name, file in {"ca.crt": own[0], "me.cert": client[0], "me.key": client[1]}.items():
            (directory / name).write_text("\ufeff" + file.read_text(), newline="\r\n")
        listed = [secure.address, plain.address]
        with server.reloaded_with(f"registry-certs = '{directory.parent}'\ninsecure-registry = {listed}"):
            assert [pull(front) for front in (mutual, secure, plain)] == [""] * 3


def test_a_registry_with_basic_auth(server, target, tmp_path):
    with registry.running(target, tmp_path, basic_auth=True) as host:
        registry.push(layout(tmp_path / "app", [layer(entry("basic"))]), f"{host}/app")
        assert "aenv login" in server.refusal("pull", f"{host}/app")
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


@pytest.mark.one_node
def test_a_mirror_may_have_a_prefix_a_login_and_a_token_service(server, proxy, tmp_path):
    push_layers(proxy, tmp_path, "hub/library/prefixed", b"mirrored")
    login = registry.LOGIN.replace("pass:", "pass%3A")
    with server.reloaded_with(f"registry-mirror = ['http://{login}@{proxy.address}/v2/hub']"):
        assert content_of(server, "prefixed:latest") == b"mirrored"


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
    assert all("task-4" in it.path or it.path == "/v2/" for it in proxy.log)
    assert content_of(server, "task-4") == b"4"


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


@pytest.mark.one_node
@pytest.mark.long
def test_reads_outlast_ecrs_password_and_follow_its_redirect_once(server, target, probe, tmp_path):
    root, disk = tmp_path / "root", tmp_path / "disk"
    root.mkdir()
    for name in "first", "second":
        (root / name).write_bytes(random.randbytes(3 << 20))
    shutil.copy(probe, root / "probe")
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", "-d", root, disk, "16M"], check=True)
    blob = overlaybd.zstd_zfile(overlaybd.lsmt(disk.read_bytes(), bytes(16 << 20)))
    image = layout(tmp_path / "image", [blob], compressions=["plain"], annotate=overlaybd.annotations)
    logins, redirects = ["AWS:first"], []

    def basic(login):
        return f"Basic {base64.b64encode(login.encode()).decode()}"

    def as_ecr(request):
        """It refuses an expired password with a bare 403, and keeps its blobs behind signed URLs."""
        if (given := request.headers["Authorization"]) != basic(logins[-1]):
            return (403, {}) if given else (401, {"WWW-Authenticate": 'Basic realm="ecr"'})
        if digest(blob) in request.path:
            redirects.append(request.path)
            return 307, {"Location": f"http://{cdn.address}{request.path}?signed={len(logins)}"}
        request.headers.replace_header("Authorization", basic(registry.LOGIN))

    def as_s3(request):
        request.headers["Authorization"] = basic(registry.LOGIN)
        return None if request.path.endswith(f"={len(logins)}") else (403, {})

    def reads_right(name):
        expected = subprocess.check_output([probe, "sum", root / name], text=True).strip()
        return server.cli("exec", sandbox, "/probe", "sum", f"/{name}") == expected

    with (
        registry.running(target, tmp_path, basic_auth=True) as host,
        Proxy(host) as front,
        Proxy(host) as cdn,
        front.injecting(as_ecr),
        cdn.injecting(as_s3),
        ecr.serving("secret", lambda: logins[-1]) as endpoint,
        pytest.MonkeyPatch.context() as patch,
    ):
        registry.push(image, f"{host}/lazy", *AS_IT_IS)
        patch.setenv("AWS_ENDPOINT_URL_ECR", endpoint)
        with server.restarted_with():
            patch.undo()
            keys = {"AWS_ACCESS_KEY_ID": "AKIA", "AWS_SECRET_ACCESS_KEY": "secret"}
            server.cli("login", front.address, "--aws-region", "eu-west-1", env=keys)
            sandbox = server.cli("start", "-d", f"{front.address}/lazy")
            assert reads_right("first") and len(redirects) < len(cdn.log) / 2
            logins.append("AWS:second")
            assert reads_right("second") and cdn.seen("GET", "signed=2")
            server.kill_all()
            server.cli("logout", front.address)
