"""A real registry that demands tokens as Docker Hub does, with a small token service of our own."""

import base64
import contextlib
import json
import re
import socket
import subprocess
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from harness import free_port, wait_until
from images import skopeo_copy

PROGRAM = "registry/usr/bin/docker-registry"
LOGIN = "someone:pass:word"
# The same, with bcrypt.
HTPASSWD = "someone:$2y$04$abcdefghijklmnopqrstuu7govE5p0NSk1WUEk5C2Qm3hpPC6VJ66"


def encode(content):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    return base64.urlsafe_b64encode(content).decode().rstrip("=")


def token_service(key, certificate):
    """Anyone may pull `public/*` and `library/*`. Everything else takes the login."""
    chain = ["".join(certificate.read_text().splitlines()[1:-1])]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            logged_in = self.headers["Authorization"] == "Basic " + base64.b64encode(LOGIN.encode()).decode()
            scopes = [scope.split(":") for scope in parse_qs(urlsplit(self.path).query).get("scope", [])]
            access = [
                {"type": kind, "name": name, "actions": actions.split(",") if logged_in else ["pull"]}
                for kind, name, actions in scopes
                if logged_in or name.startswith(("public/", "library/"))
            ]
            claims = {
                "iss": "test",
                "aud": "test",
                "nbf": 0,
                "exp": int(time.time()) + 3600,
                "access": access,
            }
            signed = f"{encode({'alg': 'RS256', 'typ': 'JWT', 'x5c': chain})}.{encode(claims)}"
            signature = subprocess.check_output(
                ["openssl", "dgst", "-sha256", "-sign", key], input=signed.encode()
            )
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"token": f"{signed}.{encode(signature)}"}).encode())

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Handler)


@contextlib.contextmanager
def running(target, root, basic_auth=False):
    """Yields the registry's host and port. Its blobs are under `root`."""
    program = target / PROGRAM
    key, certificate, port = root / "key.pem", root / "certificate.pem", free_port()
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tokens = token_service(key, certificate)
    threading.Thread(target=tokens.serve_forever, daemon=True).start()
    realm = f"http://127.0.0.1:{tokens.server_port}/token"
    config = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(root)}},
        "http": {"addr": f"127.0.0.1:{port}"},
        "auth": {
            "token": {"realm": realm, "service": "test", "issuer": "test", "rootcertbundle": str(certificate)}
        },
    }
    if basic_auth:
        (root / "htpasswd").write_text(HTPASSWD)
        config["auth"] = {"htpasswd": {"realm": "test", "path": str(root / "htpasswd")}}
    (root / "config.yml").write_text(json.dumps(config))

    def is_listening():
        assert process.poll() is None, "the registry exited"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with tokens, subprocess.Popen([program, "serve", root / "config.yml"]) as process:
        try:
            wait_until(is_listening)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()
            tokens.shutdown()


def ask(host, path):
    with contextlib.closing(HTTPConnection(host)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.headers, response.read()


def token_service_of(host):
    return re.search(r'realm="http://(.*?)/', ask(host, "/v2/")[0]["WWW-Authenticate"])[1]


def token(host, repository):
    return json.loads(ask(token_service_of(host), f"/token?scope=repository:{repository}:pull")[1])["token"]


def logged_in(host, directory):
    """The environment in which Docker has the login."""
    (directory / "config.json").write_text(
        json.dumps({"auths": {host: {"auth": base64.b64encode(LOGIN.encode()).decode()}}})
    )
    return {"DOCKER_CONFIG": str(directory)}


def push(image, destination, *flags):
    skopeo_copy(
        f"oci:{image}", f"docker://{destination}", "--dest-tls-verify=false", "--dest-creds", LOGIN, *flags
    )
