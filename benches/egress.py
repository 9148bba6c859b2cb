"""What the egress proxy adds to a request that gets a secret, against the same request on its direct way."""

import contextlib
import json
import os
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from server import with_base

ADDRESS, NAME = "10.8.0.1", "api.test"
# The rules send port 443 through the proxy, and no other.
PORTS = 443, 8443
# The guest takes turns on two open connections, and leaves the medians of their round trips in a file.
CLIENT = f"""
import json, socket, ssl, statistics, time
tls = ssl._create_unverified_context()
peers = [socket.create_connection(("{ADDRESS}", port)) for port in {PORTS}]
peers = [tls.wrap_socket(peer, server_hostname="{NAME}") for peer in peers]
times = [[], []]
for _ in range(2000):
    for peer, own in zip(peers, times):
        began = time.perf_counter()
        peer.sendall(b"GET / HTTP/1.1\\r\\nHost: {NAME}\\r\\n\\r\\n")
        assert peer.recv(999).startswith(b"HTTP/1.1 204")
        own.append(1000 * (time.perf_counter() - began))
json.dump([statistics.median(own) for own in times], open("/tmp/medians", "w"))
"""


def answer(listener: socket.socket, tls: ssl.SSLContext) -> None:
    with tls.wrap_socket(listener.accept()[0], server_side=True) as client, contextlib.suppress(OSError):
        while client.recv(999):
            client.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")


@contextlib.contextmanager
def site() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory:
        pem = Path(directory, "site.pem")
        new = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={NAME} -addext subjectAltName=DNS:{NAME}"
        new += f" -addext basicConstraints=CA:FALSE -out {pem} -keyout {pem}"
        subprocess.run(new.split(), check=True, capture_output=True)
        os.environ["SSL_CERT_FILE"] = str(pem)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(pem)
        subprocess.run(["ip", "address", "add", ADDRESS, "dev", "lo"], check=True)
        for port in PORTS:
            threading.Thread(
                target=answer, args=(socket.create_server((ADDRESS, port)), tls), daemon=True
            ).start()
        yield


def main() -> None:
    with site(), with_base(sys.argv[1], f"--open-range={ADDRESS}") as server:
        server.call("POST", "/secrets", {"name": "key", "value": "sesame"})
        rules = {NAME: [{"transform": {"headers": {"Authorization": "Bearer ${e2b.secrets.key}"}}}]}
        server.call("PUT", f"/sandboxes/{(sandbox := server.create())}/network", {"rules": rules})
        server.settle()
        server.run_program(sandbox, "python3", "-c", CLIENT)
        headers = {"E2b-Sandbox-Id": sandbox, "X-Access-Token": server.tokens[sandbox]}
        proxied, direct = json.loads(server.request("GET", "/files?path=/tmp/medians", None, headers))
    print(
        f"a request through the proxy: {proxied:.2f} ms, "
        f"{proxied - direct:.2f} ms more than directly ({direct:.2f})"
    )


if __name__ == "__main__":
    main()
