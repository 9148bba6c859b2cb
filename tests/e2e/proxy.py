"""Stands before a real S3 server or registry, to count what passes and to inject faults."""

import contextlib
import threading
from collections import namedtuple
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

Exchange = namedtuple("Exchange", "method host path size")


class Proxy(ThreadingHTTPServer):
    """`fault` gets each request, may change it, and names what is to go wrong with it, if anything."""

    request_queue_size = 128

    def __init__(self, upstream, host="127.0.0.1", tls=None):
        super().__init__((host, 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.upstream, self.address, self.log = upstream, f"{host}:{self.server_port}", []
        self.fault = lambda request: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def handle_error(self, *_):
        """Clients hang up when they have had enough."""

    @contextlib.contextmanager
    def injecting(self, fault):
        self.fault = fault
        try:
            yield
        finally:
            self.fault = lambda request: None

    def seen(self, method, part):
        return [exchange for exchange in self.log if exchange.method == method and part in exchange.path]


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        """A client tries TLS first, which looks like a bad request."""

    def forward(self):
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self)
        if isinstance(fault, tuple):
            status, headers, body = (*fault, b"")[:3]
            return self.answer(status, headers, body, len(body))
        if fault in ("refuse", "stall"):
            self.close_connection = True
            return fault == "stall" and self.rfile.read(1)

        with contextlib.closing(HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, request, dict(self.headers))
            response = upstream.getresponse()
            body = bytearray(response.read())
        self.server.log.append(
            Exchange(self.command, self.headers["Host"], self.path, len(request) + len(body))
        )
        length = len(body)
        if fault == "corrupt":
            body[length // 2] ^= 1
        elif fault == "truncate":
            self.close_connection, body = True, body[: length // 2]
        own = ("content-length", "transfer-encoding", "connection")
        headers = {name: value for name, value in response.getheaders() if name.lower() not in own}
        self.answer(response.status, headers, body, length)

    def answer(self, status, headers, body, length):
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
