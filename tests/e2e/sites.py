"""Web sites and a SOCKS proxy in the world, for the egress proxy to reach."""

import contextlib
import json
import shutil
import socket
import socketserver
import ssl
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import images
from certificates import certificate
from world import ONE, THREE, TWO

# The first two share an address, as sites behind a CDN do. The last one's certificate is not trusted.
API, OTHER, IMPOSTOR = "api.site.test", "other.site.test", "impostor.site.test"
NAMES = {API: ONE, OTHER: ONE, IMPOSTOR: TWO, "socks.site.test": THREE}


def server_tls(directory, name, authority=None):
    extensions = ["-addext", "subjectAltName=DNS:*.site.test", "-addext", "basicConstraints=CA:FALSE"]
    signer = ["-CA", authority[0], "-CAkey", authority[1]] if authority else []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate(directory, name, *extensions, *signer))
    return context


def curl_image(root, probe, authority):
    """The image `tools`, with curl and with the suite's authority as the system's only one."""
    trust = images.layer(images.entry("etc/ssl/certs/ca-certificates.crt", authority[0].read_bytes()))
    return images.layout(
        root, [images.tools_layer(probe), images.host_layer([Path(shutil.which("curl"))]), trust]
    )


class Site(BaseHTTPRequestHandler):
    """Notes each request, and answers with its host. It never repeats a header."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.sites.requests.append((self.path, self.headers, body))
        if self.path == "/stream":
            self.start(200, {"Connection": "close"}, b"first\n")
            self.server.sites.go_on.wait()
            self.wfile.write(b"last\n")
        elif self.path == "/redirect":
            self.start(307, {"Location": f"https://{OTHER}/", "Content-Length": 0})
        elif self.headers["Upgrade"]:
            self.start(101, {"Connection": "upgrade", "Upgrade": "echo"})
            self.wfile.write(self.rfile.readline())
            self.close_connection = True
        else:
            status = self.server.sites.statuses.pop(0) if self.server.sites.statuses else 200
            reply = self.server.sites.reply or f"{self.headers['Host']}\n".encode()
            self.start(status, {"Content-Length": len(reply)}, reply)

    do_POST = do_TRACE = do_GET

    def start(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Socks(socketserver.StreamRequestHandler):
    """Notes each login and target, which a real proxy would not tell."""

    rbufsize = 0

    def text(self):
        return self.rfile.read(self.rfile.read(1)[0])

    def handle(self):
        self.rfile.read(1), self.text(), self.wfile.write(b"\5\2")
        login = self.rfile.read(1), self.text().decode(), self.text().decode()
        self.wfile.write(b"\1\0")
        host = self.text().decode() if self.rfile.read(4)[3] == 3 else socket.inet_ntoa(self.rfile.read(4))
        [port] = struct.unpack("!H", self.rfile.read(2))
        self.server.sites.tunnels.append((*login[1:], host, port))
        with socket.create_connection((NAMES.get(host, host), port)) as target:
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            threading.Thread(target=copy, args=(self.connection, target), daemon=True).start()
            copy(target, self.connection)


def copy(source, target):
    with contextlib.suppress(OSError):
        while chunk := source.recv(1 << 16):
            target.sendall(chunk)


class Listener(ThreadingHTTPServer):
    def get_request(self):
        client, address = super().get_request()
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self.tls.wrap_socket(client, True, False) if self.tls else client, address

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)

    def handle_error(self, *_):
        """Refused clients reset their connections."""


class Sites:
    def __init__(self):
        self.requests, self.tunnels, self.statuses, self.reply = [], [], [], None
        self.go_on = threading.Event()

    def header(self, name):
        """That of each request since the last call."""
        requests, self.requests[:] = list(self.requests), []
        return [headers[name] for _, headers, _ in requests]

    def posted(self):
        return [json.loads(body) for _, _, body in self.requests]


@contextlib.contextmanager
def serving(world, directory, authority):
    sites, trusted = Sites(), server_tls(directory, "site", authority)

    def listen(address, handler, tls):
        # Its threads stay in the world's namespace.
        listener = Listener(address, handler)
        listener.sites, listener.tls = sites, tls
        threading.Thread(target=listener.serve_forever, args=(0.02,), daemon=True).start()
        return listener

    with contextlib.ExitStack() as stack:
        stack.enter_context(world.naming(NAMES))
        for place in [
            ((ONE, 80), Site, None),
            ((ONE, 8080), Site, None),
            ((ONE, 443), Site, trusted),
            ((TWO, 443), Site, server_tls(directory, "impostor")),
            ((THREE, 1080), Socks, trusted),
        ]:
            listener = stack.enter_context(world.run(lambda place=place: listen(*place)))
            stack.callback(listener.shutdown)
        stack.callback(sites.go_on.set)
        yield sites
