"""Reaching a guest's ports."""

import os
import shutil
import socket
import ssl
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import images
import pytest
import websockets.sync.client
from certificates import certificate
from e2b import Sandbox
from harness import fork, run, start
from world import DOMAIN, HOST

ANY, LOOPBACK, LOOPBACK_6 = 8001, 8002, 8003


def serve(sandbox):
    start(sandbox, f"mkfifo /tmp/fifo; probe serve 0.0.0.0:{ANY} 127.0.0.1:{LOOPBACK} [::1]:{LOOPBACK_6}")
    return sandbox


def send(server, headers, path="/", method="GET", body=None):
    connection = HTTPConnection("127.0.0.1", server.port)
    connection.request(method, path, body, headers)
    return connection.getresponse()


def fetch(server, sandbox, port, headers=()):
    response = send(server, {"Host": sandbox.get_host(port), **dict(headers)})
    return response.status, response.read().decode()


@pytest.mark.vmm_neutral
def test_any_port_by_host_and_by_header(server, sandbox):
    serve(sandbox)
    assert sandbox.get_host(ANY) == f"{ANY}-{sandbox.sandbox_id}.localhost:{server.port}"
    for port in ANY, LOOPBACK, LOOPBACK_6:
        status, seen = fetch(server, sandbox, port, {"X-API-KEY": server.key, "X-Access-Token": "its own"})
        assert status == 200 and f"host: {sandbox.get_host(port)}" in seen
        assert "its own" in seen and server.key not in seen

    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": LOOPBACK}
    response = send(server, headers, "/v2/sandboxes?a=%20", "POST", "a body")
    seen = response.read().decode()
    assert seen.startswith("POST /v2/sandboxes?a=%20 ") and seen.endswith("a body")
    assert response.headers["Set-Cookie"] == "a=1"

    status, message = fetch(server, sandbox, 9)
    assert status == 502 and "port is not open" in message
    sandbox.pause()
    status, message = fetch(server, sandbox, ANY)
    assert status == 502 and "was not found" in message


@pytest.mark.vmm_neutral
@pytest.mark.parametrize("port", [ANY, LOOPBACK])
def test_events_and_websockets_are_not_held_back(server, sandbox, port):
    events = send(server, {"Host": serve(sandbox).get_host(port)}, "/events")
    # The response cannot go on before it is fed.
    assert events.readline() == b"data: first\n"
    run(sandbox, "echo second > /tmp/fifo")
    assert events.read() == b"\ndata: second\n\n"

    stream = socket.create_connection(("127.0.0.1", server.port))
    with websockets.sync.client.connect(f"ws://{sandbox.get_host(port)}/socket", sock=stream) as websocket:
        for message in "héllo", b"\x00\xff":
            websocket.send(message)
            assert websocket.recv() == message
        sandbox.kill()
        with pytest.raises(websockets.ConnectionClosedError):
            websocket.recv()


@pytest.mark.vmm_neutral
def test_private_ports_hidden_loopback_and_a_masked_host(server):
    network = {
        "allow_public_traffic": False,
        "expose_localhost_ports": False,
        "mask_request_host": "app:${PORT}",
    }
    sandbox = serve(Sandbox.create("tools", network=network))
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    status, seen = fetch(server, sandbox, ANY, token)
    assert status == 200 and f"\nhost: app:{ANY}" in seen and sandbox.traffic_access_token not in seen
    assert fetch(server, sandbox, ANY)[0] == 403
    assert fetch(server, sandbox, LOOPBACK, token)[0] == 502

    (child,) = fork(sandbox)
    assert fetch(server, child, ANY, token)[0] == 403
    assert fetch(server, child, ANY, {"E2B-Traffic-Access-Token": child.traffic_access_token})[0] == 200
    sandbox.pause()
    assert fetch(server, sandbox.connect(), ANY, token)[0] == 200


@pytest.mark.vmm_neutral
def test_traffic_resumes_a_sandbox_that_asked_for_it(server):
    lifecycle, network = {"on_timeout": "pause", "auto_resume": True}, {"allow_public_traffic": False}
    sandbox = serve(Sandbox.create("tools", lifecycle=lifecycle, network=network))
    sandbox.pause()
    assert fetch(server, sandbox, ANY)[0] == 403 and sandbox.get_info().state == "paused"
    assert fetch(server, sandbox, ANY, {"E2B-Traffic-Access-Token": sandbox.traffic_access_token})[0] == 200
    sandbox.pause()
    assert run(sandbox, "echo awake") == "awake"
    sandbox.pause(keep_memory=False)
    assert not sandbox.is_running(), "its services are gone"


PROGRAM = """
from urllib.request import urlopen
from e2b import Sandbox
sandbox = Sandbox.create("tools")
sandbox.files.write("/file", "hello")
next(iter(sandbox.commands.run("probe serve 127.0.0.1:80", background=True)))
assert b"x-forwarded-proto: https" in urlopen("https://" + sandbox.get_host(80)).read()
print(urlopen(sandbox.download_url("/file")).read().decode())
sandbox.kill()
"""


@pytest.mark.vmm_neutral
@pytest.mark.one_node
def test_with_tls_and_a_wildcard_name_the_url_and_the_key_are_enough(server, world, tmp_path):
    def run_program(authority):
        env = {"E2B_API_URL": f"https://api.{DOMAIN}:{server.port}", "E2B_API_KEY": server.key}
        env |= {"SSL_CERT_FILE": authority, "PATH": os.environ["PATH"]}
        return subprocess.check_output([sys.executable, "-c", PROGRAM], env=env, text=True)

    authority = server.home / f"ca-{DOMAIN}.pem"
    with server.restarted_with("--domain", f"{DOMAIN}:{server.port}", "--tls-generate"):
        trusted = ssl.create_default_context(cafile=authority)
        trusted.verify_flags |= ssl.VERIFY_X509_STRICT
        assert run_program(authority) == "hello\n"

        remote = HTTPConnection("127.0.0.1", server.port, source_address=(HOST, 0))
        remote.request("GET", "/health")
        assert b"needs TLS" in remote.getresponse().read()

        server.stop()
        server.start("--domain", DOMAIN, "--tls-generate")
        trusted.wrap_socket(
            socket.create_connection(("127.0.0.1", server.port)), server_hostname=DOMAIN
        ).close()

    def openssl(name, *options):
        files = [
            "-keyout",
            tmp_path / f"{name}.key",
            "-out",
            tmp_path / f"{name}.pem",
            "-subj",
            f"/CN={name}",
        ]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        subprocess.run(["openssl", "req", "-x509", *key, *files, *options], check=True, capture_output=True)
        return tmp_path / f"{name}.pem", tmp_path / f"{name}.key"

    authority, its_key = openssl("ca")
    extensions = ["-addext", f"subjectAltName=DNS:*.{DOMAIN}", "-addext", "basicConstraints=CA:FALSE"]
    certificate, key = openssl("leaf", "-CA", authority, "-CAkey", its_key, *extensions)
    certificate.write_bytes(b"\xef\xbb\xbf" + certificate.read_bytes().replace(b"\n", b"\r\n"))
    with server.restarted_with(
        "--domain", f"{DOMAIN}:{server.port}", "--tls-cert", certificate, "--tls-key", key
    ):
        assert run_program(authority) == "hello\n"
    mismatched = ["--home", tmp_path, "--domain", DOMAIN, "--tls-cert", certificate, "--tls-key", its_key]
    assert "must be the key of" in server.refusal("serve", *mismatched)


@pytest.mark.vmm_neutral
def test_a_port_that_speaks_tls(server, tmp_path):
    openssl = images.layout(tmp_path / "image", [images.host_layer([Path(shutil.which("openssl"))])])
    server.cli("pull", f"oci:{openssl}", "--name", "openssl")
    metadata = {"aenv.layers": "openssl"}
    sandbox = server.create("tools", network={"https_ports": [8443]}, metadata=metadata)
    sandbox.files.write("/own.pem", "".join(file.read_text() for file in certificate(tmp_path, "own")))
    run(
        sandbox,
        "cd /; echo hello >page; >/dev/null 2>&1 openssl s_server -accept 8443 -cert own.pem -WWW &"
        "until netstat -tln | grep -q 8443; do sleep 0.1; done",
    )
    route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8443"}
    with urlopen(Request(f"{server.url}/page", headers=route)) as reply:
        assert reply.read() == b"hello\n"
    server.cli("template", "delete", "openssl")


@pytest.mark.vmm_neutral
def test_a_download_takes_a_range(sandbox):
    sandbox.files.write("/digits", "0123456789")

    def download(wanted):
        try:
            reply = urlopen(Request(sandbox.download_url("/digits"), headers={"Range": f"bytes={wanted}"}))
        except HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.headers["Content-Range"], reply.read().decode()

    assert [download(wanted) for wanted in ("2-4", "8-99", "-30", "10-", "0-0,5-6")] == [
        (206, "bytes 2-4/10", "234"),
        (206, "bytes 8-9/10", "89"),
        (206, "bytes 0-9/10", "0123456789"),
        (416, "bytes */10", ""),
        (200, None, "0123456789"),
    ]
